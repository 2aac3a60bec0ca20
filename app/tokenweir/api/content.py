"""What the APIs' messages and tools have in common."""

import json
import re
from collections.abc import Iterable, Sequence
from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from tokenweir.api.wire import Wire, without_nulls
from tokenweir.errors import RequestError
from tokenweir.model.images import Image, read_image
from tokenweir.prompt.conversation import Message, Role, Tool, join_texts, left_out, paragraphs
from tokenweir.prompt.message_format import parse_object

_TEXT_PARTS = {"text", "input_text", "output_text", "refusal", "reasoning_text", "summary_text"}
_REASONING_PARTS = {"thinking", "reasoning", "redacted_thinking"}
_IMAGE_PARTS = {"image_url", "input_image", "image"}
_FREE_TEXT = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}
_INPUT_START = re.compile(r'\s*\{\s*"input"\s*:\s*"')
_WHOLE_ESCAPES = re.compile(
    r'(?:[^"\\]++|\\["\\/bfnrt]|\\u(?i:d[89ab][0-9a-f]{2})\\u(?i:d[c-f][0-9a-f]{2})|\\u(?i:(?!d[89a-f])[0-9a-f]{4}))*+'
)
_LONGEST_UNDECIDED = 64

Part = str | Image


def _as_json_text(value: Any) -> str:
    """Some clients send an object where its JSON text belongs."""
    if isinstance(value, str):
        return value
    return json.dumps(value, ensure_ascii=False)


JsonText = Annotated[str, BeforeValidator(_as_json_text)]


def as_parts(content: Any) -> Any:
    """A string is a text part. An object is one part that lacks its list, or else a tool's result."""
    if isinstance(content, dict) and content.keys() in ({"type", "text"}, {"type", "image_url"}):
        return [content]
    if isinstance(content, dict | str):
        return [{"text": _as_json_text(content)}]
    if isinstance(content, list):
        return list(map(_as_part, content))
    return content


def _as_part(part: Any) -> Any:
    if isinstance(part, str):
        return {"text": part}
    return part


class ContentPart(Wire):
    """A part of a message's content, in either of OpenAI's APIs."""

    type: str = "text"
    text: str = ""
    refusal: str = ""
    thinking: "Annotated[list[ContentPart], BeforeValidator(as_parts)]" = Field(default_factory=list)
    image_url: Any = None
    source: Any = None

    def read(self, is_newest: bool, place: str) -> Part:
        if self.type in _TEXT_PARTS:
            return self.text or self.refusal
        if self.type in _IMAGE_PARTS:
            return image_part(self.image_url or self.source, is_newest, place)
        if self.type in _REASONING_PARTS:
            return ""
        return attachment_note(self.type, is_newest, place)

    def as_reasoning(self) -> str:
        if self.type not in _REASONING_PARTS:
            return ""
        return join_texts(part.text for part in [*self.thinking, self])


def read_parts(parts: Sequence[ContentPart], is_newest: bool, place: str) -> list[Part]:
    return [part.read(is_newest, f"{place}[{position}]") for position, part in enumerate(parts)]


def image_part(source: Any, is_newest: bool, place: str) -> Image:
    """`source` is a URL, or an object that has one, or one that has base64 as its `data`."""
    if isinstance(source, dict):
        source = source.get("url") or source.get("data")
    if not isinstance(source, str):
        source = ""
    return read_image(source, place, is_newest)


def message_of(role: Role, parts: Sequence[Part], **fields: Any) -> Message:
    """Templates have a place for images only in what users and tools say."""
    if role in ("user", "tool") and any(isinstance(part, Image) for part in parts):
        return Message(role, text_of(parts), parts=parts, **fields)
    return Message(role, text_of(parts), **fields)


def text_of(parts: Iterable[Part]) -> str:
    return join_texts(map(_as_text, parts))


def _as_text(part: Part) -> str:
    if isinstance(part, str):
        return part
    return left_out("image")


def attachment_note(part_type: str, is_newest: bool, place: str) -> str:
    kind = next((kind for kind in ("image", "audio", "video") if kind in part_type), "file")
    if is_newest:
        message = f"{kind} input is not served (a part of type {part_type[:40]!r}): tokenweir takes text and images"
        raise RequestError(message, param=place.rpartition("[")[0])
    return left_out(kind)


def function_tool(name: str, description: str | None, parameters: dict[str, Any] | None, strict: bool = False) -> Tool:
    if not name:
        raise RequestError("every tool needs a `name`", param="tools")
    function = without_nulls({"name": name, "description": description, "parameters": parameters})
    if strict:
        function["strict"] = True
    return {"type": "function", "function": function}


class InputGrammar(Wire):
    """What a custom tool's text has to look like."""

    syntax: str = ""
    definition: str = ""


def free_text_tool(name: str, description: str, syntax: str, grammar: str) -> Tool:
    """A `custom` tool takes one text, and no model's format has a way to call that but as a function."""
    rule = grammar and f"It follows this {syntax} grammar:\n{grammar}"
    return function_tool(name, paragraphs(description, "Pass the text itself as the string `input`.", rule), _FREE_TEXT)


def free_text_arguments(text: str) -> str:
    return json.dumps({"input": text}, ensure_ascii=False)


def free_text(arguments: str) -> str:
    """What a model meant as a custom tool's input, even if it gave the one string another name."""
    parsed = parse_object(arguments) or {}
    text = parsed.get("input")
    if len(parsed) == 1:
        (text,) = parsed.values()
    if not isinstance(text, str):
        return arguments
    return text.encode(errors="replace").decode()


class FreeTextStream:
    """Takes the string `input` out of arguments that are still arriving."""

    def __init__(self) -> None:
        self.text: list[str] = []
        self._unread = ""
        self._has_started = False

    def feed(self, arguments: str) -> str:
        if len(self._unread) > _LONGEST_UNDECIDED:  # the string is over, or the arguments have another shape
            return ""
        self._unread += arguments
        if not self._has_started and (start := _INPUT_START.match(self._unread)):
            self._has_started = True
            self._unread = self._unread[start.end() :]
        if not (self._has_started and (run := _WHOLE_ESCAPES.match(self._unread))):
            return ""
        self._unread = self._unread[run.end() :]
        self.text.append(json.loads(f'"{run[0]}"', strict=False))
        return self.text[-1]

    def rest(self, arguments: str) -> str:
        """What is still to be sent, now that the arguments are whole."""
        streamed = "".join(self.text)
        whole = free_text(arguments)
        if not whole.startswith(streamed):
            return ""
        return whole.removeprefix(streamed)
