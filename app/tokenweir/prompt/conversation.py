"""A conversation, in the one shape that every API is read into."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal

from msgspec import Struct

from tokenweir.decoding.events import ToolCall

Role = Literal["system", "developer", "user", "assistant", "tool"]
Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
Tool = Mapping[str, Any]  # {"type": "function", "function": {"name", ...}}, with the keys in the client's order


class Message(Struct, frozen=True):
    role: Role
    text: str = ""
    reasoning: str = ""
    calls: Sequence[ToolCall] = ()  # their arguments need not be JSON: clients send cut-off calls back
    call_id: str | None = None  # the call that a tool message answers
    name: str | None = None


class Conversation(Struct, frozen=True):
    messages: Sequence[Message]
    tools: Sequence[Tool] = ()
    template_kwargs: Mapping[str, Any] = {}
    effort: Effort | None = None
    # "reply" adds the generation prompt, "continue" leaves the last message open, and "closed" does neither.
    ending: Literal["reply", "continue", "closed"] = "reply"


def paragraphs(*texts: str) -> str:
    return "\n\n".join(filter(None, texts))
