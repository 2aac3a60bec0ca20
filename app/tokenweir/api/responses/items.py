"""A Responses request's input items, read into a conversation's messages."""

from base64 import b64decode, b64encode
from collections.abc import Sequence
from contextlib import suppress
from typing import Annotated, Literal

from pydantic import BeforeValidator

from tokenweir.api.content import ContentPart, JsonText, as_parts, join_texts
from tokenweir.api.responses.tools import flat_name, free_text_arguments
from tokenweir.api.wire import Wire
from tokenweir.decoding.events import ToolCall
from tokenweir.errors import RequestError
from tokenweir.prompt.conversation import Message

SEND_THE_HISTORY = "tokenweir stores nothing, so send the whole history as `input`"
_PACKED = "tokenweir:"
_HOSTED_ENDINGS = ("_call", "_output", "_tools", "_request", "_response", "compaction")

Parts = Annotated[list[ContentPart], BeforeValidator(as_parts)]


def pack_reasoning(text: str) -> str:
    """Some clients send back only `encrypted_content`. It is the same text, and no secret."""
    return _PACKED + b64encode(text.encode()).decode()


class Item(Wire):
    type: str = "message"
    role: Literal["system", "developer", "user", "assistant"] | None = None
    content: Parts = []
    summary: Parts = []
    encrypted_content: str = ""
    call_id: str = ""
    name: str = ""
    namespace: str | None = None
    arguments: JsonText = "{}"
    input: str = ""
    output: Parts = []

    def read(self, is_newest: bool, param: str) -> Message | None:
        if self.type == "message" and self.role:
            return Message(self.role, _text(self.content, is_newest, f"{param}.content"))
        if self.type == "reasoning":
            return Message("assistant", reasoning=_text(self.content) or self._unpacked() or _text(self.summary))
        if self.type in ("function_call", "custom_tool_call"):
            arguments = self.arguments if self.type == "function_call" else free_text_arguments(self.input)
            return Message("assistant", calls=[ToolCall(self.call_id, flat_name(self.namespace, self.name), arguments)])
        if self.type in ("function_call_output", "custom_tool_call_output"):
            return Message("tool", _text(self.output), call_id=self.call_id)
        if self.type.endswith(_HOSTED_ENDINGS):  # of a tool that only another provider could run
            return None
        raise RequestError(
            f"`{param}` is not a message with a role, reasoning or a call: {SEND_THE_HISTORY}", param=param
        )

    def _unpacked(self) -> str:
        if self.encrypted_content.startswith(_PACKED):
            with suppress(ValueError):
                return b64decode(self.encrypted_content.removeprefix(_PACKED)).decode()
        return ""


def read_items(items: Sequence[Item]) -> list[Message]:
    """The reasoning, text and calls of one turn are separate items, and become one message again."""
    newest = max((position for position, item in enumerate(items) if item.role == "user"), default=None)
    turns: list[list[Message]] = []
    for position, item in enumerate(items):
        message = item.read(position == newest, f"input[{position}]")
        if message and turns and message.role == turns[-1][0].role == "assistant":
            turns[-1].append(message)
        elif message and (message.role != "assistant" or message.text or message.reasoning or message.calls):
            turns.append([message])
    return [parts[0] if len(parts) == 1 else _one_turn(parts) for parts in turns]


def _one_turn(parts: list[Message]) -> Message:
    text, reasoning = join_texts(part.text for part in parts), join_texts(part.reasoning for part in parts)
    return Message("assistant", text, reasoning, [call for part in parts for call in part.calls])


def _text(parts: Sequence[ContentPart], is_newest: bool = False, param: str = "") -> str:
    return join_texts(part.as_text(is_newest, param) for part in parts)
