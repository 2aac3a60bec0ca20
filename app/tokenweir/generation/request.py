"""What a client wants generated, whichever API it asked through."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal

from msgspec import Struct

from tokenweir.decoding.decoder import Stop
from tokenweir.prompt.conversation import Conversation
from tokenweir.upstream.interface import Constraint

RawPrompt = str | Sequence[int]


class ToolChoice(Struct, frozen=True):
    mode: Literal["none", "auto", "required"] = "auto"
    allowed: Sequence[str] | None = None  # None is any tool
    parallel: bool = True


class GenerationRequest(Struct, frozen=True):
    source: Conversation | Sequence[RawPrompt]
    n: int = 1  # replies for each prompt
    max_tokens: int | None = None
    sampling: Mapping[str, Any] = {}  # the fields of `Sampling` that the client set
    stops: Sequence[Stop] = ()
    tool_choice: ToolChoice = ToolChoice()
    answer: Constraint | None = None  # on the text, and never on the reasoning before it
    thinking_budget: int | None = None
    top_logprobs: int | None = None
    skip_special_tokens: bool | None = None
    affinity: str | None = None  # requests with the same key go to the same replica
