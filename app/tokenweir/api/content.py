"""What the APIs' messages and tools have in common. Of content that comes in parts, only text is served."""

import json
from collections.abc import Iterable
from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from tokenweir.api.wire import Wire, without_nulls
from tokenweir.errors import RequestError
from tokenweir.prompt.conversation import Tool

_TEXT_PARTS = {"text", "input_text", "output_text", "refusal", "reasoning_text", "summary_text"}
_REASONING_PARTS = {"thinking", "reasoning"}


def _as_json_text(value: Any) -> str:
    """Some clients send an object where its JSON text belongs."""
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


JsonText = Annotated[str, BeforeValidator(_as_json_text)]


def as_parts(content: Any) -> Any:
    """A string is a text part. An object is one part that lacks its list, or else a tool's result."""
    if isinstance(content, dict):
        content = [content] if content.keys() in ({"type", "text"}, {"type", "image_url"}) else _as_json_text(content)
    parts = [content] if isinstance(content, str) else content
    return [{"text": part} if isinstance(part, str) else part for part in parts] if isinstance(parts, list) else parts


class ContentPart(Wire):
    """A part of a message's content, in either of OpenAI's APIs."""

    type: str = "text"
    text: str = ""
    refusal: str = ""
    thinking: "Annotated[list[ContentPart], BeforeValidator(as_parts)]" = Field(default_factory=list)

    def as_text(self, is_newest: bool, param: str) -> str:
        if self.type in _TEXT_PARTS:
            return self.text or self.refusal
        return "" if self.type in _REASONING_PARTS else attachment_note(self.type, is_newest, param)

    def as_reasoning(self) -> str:
        return join_texts(part.text for part in [*self.thinking, self]) if self.type in _REASONING_PARTS else ""


def join_texts(texts: Iterable[str]) -> str:
    """Parts are separate passages, so a line break goes between two that would otherwise run together."""
    joined: list[str] = []
    for text in filter(None, texts):
        if joined and not (joined[-1][-1].isspace() or text[0].isspace()):
            joined.append("\n")
        joined.append(text)
    return "".join(joined)


def attachment_note(part_type: str, is_newest: bool, param: str) -> str:
    """Chat pages send the whole history each time, so an old image must not end the conversation."""
    kind = next((kind for kind in ("image", "audio", "video") if kind in part_type), "file")
    if is_newest:
        raise RequestError(f"{kind} input is not served: tokenweir takes only text", param=param)
    return f"[{kind} left out: this model can read only text]"


def function_tool(name: str, description: str | None, parameters: dict[str, Any] | None, strict: bool = False) -> Tool:
    if not name:
        raise RequestError("every tool needs a `name`", param="tools")
    function = without_nulls({"name": name, "description": description, "parameters": parameters})
    return {"type": "function", "function": function | {"strict": True} if strict else function}
