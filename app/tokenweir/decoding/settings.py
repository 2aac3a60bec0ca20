"""What a caller can ask of the decoder."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal


@dataclass(frozen=True, slots=True)
class Stop:
    """A string or a token id that ends the reply. A visible one stays in the text."""

    match: str | int
    visible: bool = False


@dataclass(frozen=True, slots=True)
class DecoderSettings:
    skip_special_tokens: bool = True
    special_replacements: Mapping[str, str] = field(default_factory=dict)  # a token's spelling, and what to show
    metaspace_escape: tuple[str, str] | None = None
    calls_in_reasoning: bool = True
    stop_scope: Literal["content", "all"] = "content"
