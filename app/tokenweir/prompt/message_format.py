"""Messages as the plain data that a template reads. Templates disagree on how a few fields are spelled."""

import json
from collections.abc import Iterator, Sequence
from typing import Any, Literal

from msgspec import Struct

from tokenweir.decoding.events import ToolCall
from tokenweir.prompt.conversation import Message, Tool

_PLAIN = json.JSONDecoder()


class MessageFormat(Struct, frozen=True):
    """How one template wants its messages."""

    content: Literal["string", "parts"] = "string"
    reasoning: Literal["field", "part"] = "field"
    arguments: Literal["object", "string", "either"] = "object"
    needs_tool_list: bool = False  # even an empty one
    needs_reasoning: bool = False  # likewise, in each of the assistant's messages
    image_mark: str | None = None  # what stands in a message's text where the template is to get an image
    images_in_results: bool = True  # if not, the mark stays in a result's text

    def variables(self, messages: Sequence[Message], tools: Sequence[Tool]) -> dict[str, Any]:
        listed = None
        if tools or self.needs_tool_list:
            listed = list(tools)
        return {"messages": [self._message(message) for message in messages], "tools": listed}

    def _message(self, message: Message) -> dict[str, Any]:
        entry: dict[str, Any] = {"role": message.role, "content": message.text}
        takes_images = self.images_in_results or message.role != "tool"
        if message.reasoning and self.reasoning == "part":
            entry["content"] = [_part("thinking", message.reasoning), _part("text", message.text)]
        elif self.image_mark and self.image_mark in message.text and takes_images:
            entry["content"] = list(_parts_with_images(message.text.split(self.image_mark)))
        elif self.content == "parts":
            entry["content"] = [_part("text", message.text)]
        if message.reasoning or (self.needs_reasoning and message.role == "assistant"):
            entry["reasoning_content"] = entry["thinking"] = entry["reasoning"] = message.reasoning
        if message.calls:
            entry["tool_calls"] = [self._call(call) for call in message.calls]
        if message.call_id is not None:
            entry["tool_call_id"] = message.call_id
        if message.name is not None:
            entry["name"] = message.name
        return entry

    def _call(self, call: ToolCall) -> dict[str, Any]:
        arguments: object = call.arguments or "{}"
        if self.arguments == "object":
            arguments = arguments_object(call)
        elif self.arguments == "either" and (parsed := parse_object(call.arguments)) is not None:
            arguments = parsed
        return {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": arguments}}


def parse_object(text: str, decoder: json.JSONDecoder = _PLAIN) -> Any:
    """None if the text is not a JSON object."""
    text = text.strip()
    try:
        value, end = decoder.raw_decode(text)
    except (ValueError, RecursionError):
        return None
    if text[0] == "{" and end == len(text):
        return value
    return None


def arguments_object(call: ToolCall) -> dict[str, Any]:
    """Arguments that are cut off, or are not an object, are wrapped in one, so that the model sees what it wrote."""
    parsed: dict[str, Any] | None = parse_object(call.arguments.strip() or "{}")
    if parsed is None:
        return {"arguments": call.arguments}
    return parsed


def _parts_with_images(passages: list[str]) -> Iterator[dict[str, str]]:
    for position, passage in enumerate(passages):
        if position:
            yield {"type": "image"}
        if passage:
            yield _part("text", passage)


def _part(kind: str, text: str) -> dict[str, str]:
    return {"type": kind, kind: text}
