"""A Responses request's tools and input items, read into a conversation's."""

from base64 import b64decode, b64encode
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from tokenweir.api.content import (
    ContentPart,
    InputGrammar,
    JsonText,
    as_parts,
    free_text_arguments,
    free_text_tool,
    function_tool,
    message_of,
    read_parts,
    text_of,
)
from tokenweir.api.wire import Wire, validate
from tokenweir.decoding.events import ToolCall
from tokenweir.errors import RequestError
from tokenweir.prompt.conversation import Message, Tool, join_texts, paragraphs

_PACKED = "tokenweir:"
_HOSTED_ENDINGS = ("_call", "_output", "_tools", "_request", "_response", "compaction")
TOOL_SEARCH = "tool_search"

Parts = Annotated[list[ContentPart], BeforeValidator(as_parts)]
CallType = Literal["function_call", "custom_tool_call", "tool_search_call"]


class ResponsesTool(Wire):
    """A tool of any type, or a namespace of them."""

    type: str = "function"
    name: str = ""
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool = False
    format: InputGrammar = InputGrammar()
    execution: str = "server"
    tools: list["ResponsesTool"] = []


@dataclass(frozen=True, slots=True)
class Callee:
    """A tool as the client knows it."""

    name: str
    namespace: str | None = None
    call_type: CallType = "function_call"


def flat_name(namespace: str | None, name: str) -> str:
    if not namespace:
        return name
    return f"{namespace.rstrip('_')}__{name}"


def as_functions(tools: Sequence[ResponsesTool], group: ResponsesTool | None = None) -> Iterator[tuple[Callee, Tool]]:
    """Hosted tools are skipped, since a refusal would end an agent's run."""
    group = group or ResponsesTool()
    namespace = group.name or None
    for tool in tools:
        name = flat_name(namespace, tool.name)
        description = paragraphs(group.description or "", tool.description or "")
        if tool.type == "namespace":
            yield from as_functions(tool.tools, tool)
        elif tool.type == "function":
            yield Callee(tool.name, namespace), function_tool(name, description or None, tool.parameters, tool.strict)
        elif tool.type == "custom":
            function = free_text_tool(name, description, tool.format.syntax, tool.format.definition)
            yield Callee(tool.name, namespace, "custom_tool_call"), function
        elif tool.type == TOOL_SEARCH and tool.execution == "client":
            function = function_tool(TOOL_SEARCH, description or None, tool.parameters)
            yield Callee(TOOL_SEARCH, None, "tool_search_call"), function


def pack_reasoning(text: str) -> str:
    """Some clients send back only `encrypted_content`. It is the same text, and no secret."""
    return _PACKED + b64encode(text.encode()).decode()


class Item(Wire):
    """An input item of any type."""

    type: str = "message"
    role: Literal["system", "developer", "user", "assistant"] | None = None
    content: Parts = Field(default_factory=list)
    summary: Parts = Field(default_factory=list)
    encrypted_content: str = ""
    call_id: str = ""
    name: str = ""
    namespace: str | None = None
    arguments: JsonText = "{}"
    input: str = ""
    output: Parts = Field(default_factory=list)
    author: str = ""
    execution: str = "server"
    tools: list[Any] = Field(default_factory=list)

    @property
    def added_tools(self) -> list[ResponsesTool]:
        if self.type in ("additional_tools", "tool_search_output"):
            return read_tools(self.tools)
        return []

    def read(self, is_newest: bool, place: str) -> Message | None:
        match self.type:
            case "message" if self.role:
                return message_of(self.role, read_parts(self.content, is_newest, f"{place}.content"))
            case "agent_message":
                sender = self.author and f"Message from {self.author}:"
                return message_of("user", [sender, *read_parts(self.content, False, f"{place}.content")])
            case "reasoning":
                return Message("assistant", reasoning=_text(self.content) or self._unpacked() or _text(self.summary))
            case "function_call":
                return self._call(flat_name(self.namespace, self.name), self.arguments)
            case "custom_tool_call":
                return self._call(flat_name(self.namespace, self.name), free_text_arguments(self.input))
            case "function_call_output" | "custom_tool_call_output":
                return message_of("tool", read_parts(self.output, False, f"{place}.output"), call_id=self.call_id)
            case "tool_search_call" if self.execution == "client":
                return self._call(TOOL_SEARCH, self.arguments)
            case "tool_search_output" if self.execution == "client":
                names = ", ".join(tool["function"]["name"] for _, tool in as_functions(self.added_tools))
                return Message("tool", f"These tools can now be called: {names or 'none'}", call_id=self.call_id)
        # These belong to a tool that only another provider could run, or say nothing to a model.
        if self.type.endswith(_HOSTED_ENDINGS) or self.type == "configuration_update":
            return None
        raise RequestError(
            f"`{place}` of type {self.type[:40]!r} is no message with a role, reasoning or call", param=place
        )

    def _call(self, name: str, arguments: str) -> Message:
        return Message("assistant", calls=[ToolCall(self.call_id, name, arguments)])

    def _unpacked(self) -> str:
        if self.encrypted_content.startswith(_PACKED):
            with suppress(ValueError):
                return b64decode(self.encrypted_content.removeprefix(_PACKED)).decode()
        return ""


class _Tools(Wire):
    tools: list[ResponsesTool]


def read_tools(tools: list[Any]) -> list[ResponsesTool]:
    return validate({"tools": tools}, _Tools).tools


def read_items(items: Sequence[Item], first_own: int) -> list[Message]:
    """The reasoning, text and calls of one turn are separate items, and become one message again.

    Those before `first_own` come from stored responses.
    """
    newest = max((position for position, item in enumerate(items) if item.role == "user"), default=-1)
    turns: list[list[Message]] = []
    for position, item in enumerate(items):
        message = item.read(position == newest >= first_own, f"input[{position - first_own}]")
        if message and turns and message.role == turns[-1][0].role == "assistant":
            turns[-1].append(message)
        elif message and (message.role != "assistant" or message.text or message.reasoning or message.calls):
            turns.append([message])
    return list(map(_one_turn, turns))


def _one_turn(parts: list[Message]) -> Message:
    if len(parts) == 1:
        return parts[0]
    text = join_texts(part.text for part in parts)
    reasoning = join_texts(part.reasoning for part in parts)
    return Message("assistant", text, reasoning, [call for part in parts for call in part.calls])


def _text(parts: Sequence[ContentPart]) -> str:
    return text_of(read_parts(parts, False, ""))
