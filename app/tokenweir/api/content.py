"""What the APIs' messages and tools have in common."""

import json
import re
import sys
from base64 import b64decode
from collections.abc import Iterable, Mapping, Sequence, Set
from contextlib import suppress
from functools import cached_property
from typing import Annotated, Any, ClassVar
from urllib.parse import unquote_to_bytes

from pydantic import AliasChoices, BeforeValidator, Field

from tokenweir.api.wire import TypedWire, Wire, without_nulls
from tokenweir.errors import RequestError
from tokenweir.model.images import Image, read_image
from tokenweir.prompt.conversation import Message, Role, Tool, join_texts, left_out, paragraphs
from tokenweir.prompt.message_format import parse_object

_TEXT_PARTS = {"text", "input_text", "output_text", "refusal", "reasoning_text", "summary_text"}
_REASONING_PARTS = {"thinking", "reasoning", "redacted_thinking"}
_IMAGE_PARTS = {"image_url", "input_image", "image"}
_FILE_PARTS = {"file", "input_file", "resource"}
# A tool's own data may have a `type` too. A part is told from it by one of these keys, which hold a part's content.
_CONTENT_KEYS = {
    **dict.fromkeys(_TEXT_PARTS, ("text", "refusal")),
    **dict.fromkeys(_IMAGE_PARTS, ("image_url", "source", "data", "file_id")),
    **dict.fromkeys(_FILE_PARTS, ("file", "file_data", "file_id", "file_url", "resource")),
    **dict.fromkeys(("audio", "input_audio"), ("data", "input_audio", "audio_url")),
    **dict.fromkeys(("document", "search_result"), ("source",)),
    "audio_url": ("audio_url",),
    "video_url": ("video_url",),
    "encrypted_content": ("encrypted_content",),
    "tool_reference": ("tool_name",),
    "tool_result": ("tool_use_id",),
}
_FREE_TEXT = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}
_INPUT_START = re.compile(r'\s*\{\s*"input"\s*:\s*"')
_WHOLE_ESCAPES = re.compile(
    r'(?:[^"\\]++|\\["\\/bfnrt]|\\u(?i:d[89ab][0-9a-f]{2})\\u(?i:d[c-f][0-9a-f]{2})|\\u(?i:(?!d[89a-f])[0-9a-f]{4}))*+'
)
_LONGEST_UNDECIDED = 64
_BUDGET_SPELLINGS = ("thinking_token_budget", "reasoning_budget_tokens", "thinking_budget_tokens", "thinking_budget")

Part = str | Image
ThinkingBudget = Annotated[int | None, Field(validation_alias=AliasChoices(*_BUDGET_SPELLINGS))]


def no_limit_if_negative(*budgets: int | None) -> int | None:
    """The first budget that is set. A negative one lifts the limit, whatever the model's own is."""
    for budget in budgets:
        if budget is not None and budget < 0:
            return sys.maxsize
        if budget is not None:
            return budget
    return None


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


def as_result_parts(content: Any) -> Any:
    """A tool's result, in which whatever is no part is the tool's own data, and is shown as JSON."""
    if isinstance(content, str):
        return [{"text": content}]
    if isinstance(content, dict) and content.keys() <= {"content", "isError"} and not content.get("isError"):
        inner = content.get("content")  # of a whole MCP result
        if isinstance(inner, list) and any(map(_is_part, inner)):
            content = inner
    if _is_part(content):
        return [content]
    if isinstance(content, list) and (any(map(_is_part, content)) or all(isinstance(each, str) for each in content)):
        return list(map(_as_result_part, content))
    return [{"text": _as_json_text(content)}]


def _as_result_part(value: Any) -> Any:
    if _is_part(value):
        return value
    return {"text": _as_json_text(value)}


def _is_part(value: Any) -> bool:
    if not isinstance(value, dict):
        return False
    kind = value.get("type")
    if not isinstance(kind, str):
        return value.keys() == {"text"} and isinstance(value["text"], str)
    return any(key in value for key in _CONTENT_KEYS.get(kind, ()))


def text_in_file(data: Any) -> str | None:
    """The text of a file that is given as a `data:` URL or in base64, if it is a text file."""
    if not (isinstance(data, str) and data):
        return None
    header = ";base64"
    if data.startswith("data:"):
        header, _, data = data.partition(",")
    with suppress(ValueError):
        if header.endswith(";base64"):
            content = b64decode("".join(data.split()), validate=True)
        else:
            content = unquote_to_bytes(data)
        if content.startswith((b"\xff\xfe", b"\xfe\xff")):
            return content.decode("utf-16")
        if b"\0" not in content and not content.startswith(b"%PDF-") and "application/pdf" not in header:
            return content.decode("utf-8-sig")
    return None


def labelled(**labels: Any) -> str:
    """The lines that say what a document is, before its text."""
    return "".join(f"{name.capitalize()}: {value}\n" for name, value in labels.items() if value)


def resource_text(resource: Any) -> str | None:
    """The text of a file that an MCP tool has returned."""
    if not isinstance(resource, dict):
        return None
    text = resource.get("text")
    if not isinstance(text, str):
        text = text_in_file(resource.get("blob"))
    if text is None:
        return None
    return labelled(file=resource.get("uri")) + text


class ContentPart(TypedWire):
    """A part of a message's content, in either of OpenAI's APIs."""

    keys_read: ClassVar[Mapping[str, Set[str]]] = {
        **{kind: {"text", "refusal"} for kind in _TEXT_PARTS},
        **{kind: {"image_url", "source", "data"} for kind in _IMAGE_PARTS},
        **{kind: {"file", "file_data", "filename", "resource"} for kind in _FILE_PARTS},
        **{kind: {"text", "thinking"} for kind in ("thinking", "reasoning")},
    }
    harmless: ClassVar[Set[str]] = Wire.harmless | {
        *("annotations", "logprobs", "parsed", "signature", "mimeType", "_meta", "id", "index")
    }
    neutral: ClassVar[Mapping[str, Any]] = {"detail": "auto"}

    type: str = "text"
    text: str = ""
    refusal: str = ""
    thinking: "Annotated[list[ContentPart], BeforeValidator(as_parts)]" = Field(default_factory=list)
    image_url: Any = None
    source: Any = None
    data: Any = None  # an image, as MCP has it
    file: Any = None
    file_data: Any = None
    filename: Any = None
    resource: Any = None

    @property
    def is_read(self) -> bool:
        if self.type in _FILE_PARTS:
            return self._file_text is not None
        return self.type in self.keys_read

    def read(self, is_newest: bool, place: str) -> Part:
        if self.type in _TEXT_PARTS:
            return self.text or self.refusal
        if self.type in _IMAGE_PARTS:
            return image_part(self.image_url or self.source or self.data, is_newest, place)
        if self.type in _REASONING_PARTS:
            return ""
        if self.type in _FILE_PARTS and self._file_text is not None:
            return self._file_text
        return attachment_note(self.type, is_newest, place)

    @cached_property
    def _file_text(self) -> str | None:
        if self.resource:
            return resource_text(self.resource)
        file = self.file
        if not isinstance(file, dict):
            file = {"file_data": self.file_data, "filename": self.filename}
        text = text_in_file(file.get("file_data"))
        if text is None:
            return None
        return labelled(file=file.get("filename")) + text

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

    harmless: ClassVar[Set[str]] = {"type"}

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
