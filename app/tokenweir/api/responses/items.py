"""A Responses request's input items, read into a conversation's messages."""

import json
from base64 import b64decode, b64encode
from collections.abc import Mapping, Sequence, Set
from contextlib import suppress
from typing import Annotated, Any, ClassVar, Literal

from msgspec.structs import replace
from pydantic import BeforeValidator, Field, ValidationInfo

from tokenweir.api.content import (
    ContentPart,
    JsonText,
    as_parts,
    as_result_parts,
    free_text_arguments,
    message_of,
    read_parts,
    text_of,
)
from tokenweir.api.history import Toolbox, after_compaction
from tokenweir.api.responses.tools import TOOL_SEARCH, Callee, ResponsesTool, arguments_in, as_functions, flat_name
from tokenweir.api.sampling import NamedSchema
from tokenweir.api.wire import Json, Steps, TypedWire, Unread, Wire
from tokenweir.decoding.events import ToolCall
from tokenweir.errors import RequestError
from tokenweir.prompt.conversation import SYSTEM_ROLES, Effort, Message, Tool, join_texts, left_out
from tokenweir.upstream.interface import JsonSchema

_PACKED = "tokenweir:"
_PLAIN_MESSAGE = frozenset({"type", "id", "status", "role", "content"})
_CALL = {"call_id", "name", "namespace"}

Parts = Annotated[list[ContentPart], BeforeValidator(as_parts)]


def pack(text: str) -> str:
    """Text as an item's `encrypted_content`, which clients send back as it is. It is no secret, and needs no store."""
    return _PACKED + b64encode(text.encode()).decode()


def _unpack(content: str) -> str:
    """Nothing, for what another provider has really encrypted."""
    if content.startswith(_PACKED):
        with suppress(ValueError):
            return b64decode(content.removeprefix(_PACKED)).decode()
    return ""


class TextFormat(NamedSchema):
    """The shape of the answer."""

    type: Literal["text", "json_object", "json_schema"] = "text"
    name: Any = "answer"
    description: Any = None
    strict: Any = False

    def echo(self) -> Json:
        if self.type == "json_schema":
            return self.model_dump(by_alias=True, include=set(TextFormat.model_fields))
        return {"type": self.type}

    def answer(self) -> JsonSchema | None:
        if self.type == "text":
            return None
        if self.schema_ and isinstance(self.description, str):
            return JsonSchema({"description": self.description} | self.schema_)
        return self.constraint()


class TextOptions(Wire):
    neutral: ClassVar[Mapping[str, Any]] = {"verbosity": "medium"}

    format: TextFormat = TextFormat()


class ReasoningEffort(Wire):
    effort: Effort | None = None


class ToolUpdate(Wire):
    """How a `configuration_update` changes the tools."""

    replace: list[ResponsesTool] | None = None
    add: list[ResponsesTool] = []
    remove: list[ResponsesTool] = []


def _output_parts(output: Any, info: ValidationInfo) -> Any:
    if info.data.get("type") == "shell_call_output" and isinstance(output, list):
        output = list(map(_shell_output, output))
    return as_result_parts(output)


def _shell_output(result: Any) -> Any:
    """One command's result as a terminal would show it, since JSON would escape every line."""
    match result:
        case {"outcome": {"type": "timeout"}}:
            ending = "[timed out]"
        case {"outcome": {"exit_code": code}}:
            ending = f"[exit code {code}]"
        case _:
            return result
    return join_texts([str(result.get("stdout") or ""), str(result.get("stderr") or ""), ending])


class Item(TypedWire):
    """An input item of any type."""

    keys_read: ClassVar[Mapping[str, Set[str]]] = {
        "message": {"role", "content"},
        "agent_message": {"author", "content"},
        "reasoning": {"content", "summary", "encrypted_content"},
        "function_call": {*_CALL, "arguments"},
        "custom_tool_call": {*_CALL, "input"},
        "tool_search_call": {"call_id", "execution", "arguments"},
        "shell_call": {"call_id", "action"},
        "local_shell_call": {"call_id", "action"},
        "apply_patch_call": {"call_id", "operation"},
        "function_call_output": {*_CALL, "output"},
        "custom_tool_call_output": {*_CALL, "output"},
        "shell_call_output": {"call_id", "output"},
        "local_shell_call_output": {"call_id", "output"},
        "apply_patch_call_output": {"call_id", "output"},
        "tool_search_output": {"call_id", "execution", "tools"},
        "additional_tools": {"role", "tools"},
        "configuration_update": {"reasoning", "text", "tools"},
        "current_time_reminder": {"current_time"},
        "compaction": {"encrypted_content"},
        "compaction_trigger": set(),
    }
    harmless: ClassVar[Set[str]] = Wire.harmless | {
        *("id", "status", "phase", "caller", "created_by", "recipient", "parsed_arguments"),
        *("environment", "max_output_length", "internal_chat_message_metadata_passthrough"),
    }

    type: str = "message"
    id: Any = None
    status: Any = None
    role: Literal["system", "developer", "user", "assistant"] | None = None
    content: Parts = Field(default_factory=list)
    summary: Parts = Field(default_factory=list)
    encrypted_content: str = ""
    call_id: str = ""
    name: str = ""
    namespace: str | None = None
    arguments: JsonText = "{}"
    input: str = ""
    action: Json | str | None = None
    operation: Json | None = None
    output: Annotated[list[ContentPart], BeforeValidator(_output_parts)] = Field(default_factory=list)
    author: str = ""
    execution: str = "server"
    tools: list[ResponsesTool] | ToolUpdate | None = None
    reasoning: ReasoningEffort | None = None
    text: TextOptions | str | None = None
    current_time: str = ""

    @property
    def is_read(self) -> bool:
        """Any other belongs to a tool that only another provider could run, or is in that provider's cipher."""
        if self.type == "tool_search_call":
            return self.execution == "client"
        if self.type == "compaction":
            return bool(_unpack(self.encrypted_content))
        return self.type in self.keys_read

    def find_unread(self, steps: Steps, found: Unread) -> None:
        if self.type != "message" or not self.__pydantic_fields_set__ <= _PLAIN_MESSAGE:
            super().find_unread(steps, found)
            return
        for position, part in enumerate(self.content):
            part.find_unread((*steps, "content", position), found)

    def read(self, is_newest: bool, place: str) -> Message | None:
        match self.type:
            case "message" if self.role:
                return message_of(self.role, read_parts(self.content, is_newest, f"{place}.content"))
            case "agent_message":
                sender = self.author and f"Message from {self.author}:"
                return message_of("user", [sender, *read_parts(self.content, False, f"{place}.content")])
            case "reasoning":
                reasoning = _text(self.content) or _unpack(self.encrypted_content) or _text(self.summary)
                return Message("assistant", reasoning=reasoning)
            case "function_call":
                return self._call(flat_name(self.namespace, self.name), self.arguments)
            case "custom_tool_call":
                return self._call(flat_name(self.namespace, self.name), free_text_arguments(self.input))
            case "tool_search_call" if self.execution == "client":
                return self._call(TOOL_SEARCH, self.arguments)
            case "shell_call" | "local_shell_call" | "apply_patch_call":
                arguments = self.operation or self.action or {}
                if isinstance(arguments, dict):
                    arguments = json.dumps(arguments_in(arguments), ensure_ascii=False)
                return self._call(self.type.removesuffix("_call"), arguments)
            case "function_call_output" | "custom_tool_call_output" | "shell_call_output" | "local_shell_call_output":
                return message_of("tool", read_parts(self.output, False, f"{place}.output"), call_id=self._call_id)
            case "apply_patch_call_output":
                outcome = str(self.status or "completed").capitalize() + "."
                return Message("tool", join_texts([outcome, _text(self.output)]), call_id=self.call_id)
            case "tool_search_output" if self.execution == "client" and not isinstance(self.tools, ToolUpdate):
                names = ", ".join(tool["function"]["name"] for _, tool in as_functions(self.tools or []))
                return Message("tool", f"These tools can now be called: {names or 'none'}", call_id=self.call_id)
            case "current_time_reminder":
                return Message("system", f"The time is now {self.current_time}.")
            case "compaction":  # another provider's
                return Message("user", left_out("earlier conversation"))
        if self.type == "message" or (self.content and not self.is_read):  # someone's words would be lost
            message = f"`{place}` of type {self.type[:40]!r} is no message with a role, reasoning or call"
            raise RequestError(message, param=place)
        return None

    @property
    def _call_id(self) -> str:
        """The output of a `local_shell` call has it as its `id`."""
        if self.type == "local_shell_call_output":
            return self.call_id or str(self.id or "")
        return self.call_id

    def _call(self, name: str, arguments: str) -> Message:
        return Message("assistant", calls=[ToolCall(self.call_id, name, arguments)])


class History:
    """What a request's tools and items come to, when they are read in order."""

    def __init__(self, tools: Sequence[ResponsesTool], items: Sequence[Item], first_own: int) -> None:
        """The items before `first_own` come from stored responses."""
        self.toolbox = Toolbox()
        self.callees: dict[str, Callee] = {}  # by the names that the model knows
        self.effort: Effort | None = None
        self.format: TextFormat | None = None
        self.asks_for_summary = False
        self._turns: list[list[Message]] = []  # the reasoning, text and calls of one turn are separate items
        self._has_begun = False  # someone has spoken, so new tools no longer belong at the prompt's start
        self._can_search = False

        self._declare(tools)
        newest = max((position for position, item in enumerate(items) if item.role == "user"), default=-1)
        for position, item in enumerate(items):
            if item.type == "compaction_trigger":
                self.asks_for_summary = True
            elif item.type == "compaction" and item.is_read:
                self._compact(_unpack(item.encrypted_content))
            else:
                message = item.read(position == newest >= first_own, f"input[{position - first_own}]")
                self._add(self._with_changes(item, message))

    @property
    def messages(self) -> list[Message]:
        return list(map(_one_turn, self._turns))

    def _add(self, message: Message | None) -> None:
        if message is None:
            return
        if self._turns and message.role == self._turns[-1][0].role == "assistant":
            self._turns[-1].append(message)
        elif message.role != "assistant" or message.text or message.reasoning or message.calls:
            self._turns.append([message])
        if message.role not in SYSTEM_ROLES:
            self._has_begun = True
        if message.role == "user":  # the conversation has gone on after a trigger that came to nothing
            self.asks_for_summary = False

    def _compact(self, summary: str) -> None:
        """A client leaves before the summary what it wants kept. After a trigger, all that it summed up is there."""
        roles: Sequence[str] = (*SYSTEM_ROLES, "user")
        if self.asks_for_summary:
            roles = SYSTEM_ROLES
        before = self.messages
        kept = [message for message in before if message.role in roles]
        self._turns = [[message] for message in after_compaction(before, kept, summary)]
        self._has_begun = True
        self.asks_for_summary = False

    def _with_changes(self, item: Item, message: Message | None) -> Message | None:
        """Apply the settings that an item changes. Its message, if need be a new one, gets the tools that it brings."""
        if item.type == "configuration_update":
            if item.reasoning:
                self.effort = item.reasoning.effort or self.effort
            if isinstance(item.text, TextOptions) and "format" in item.text.model_fields_set:
                self.format = item.text.format
        if item.tools is None or "tools" not in item.keys_read.get(item.type, ()):
            return message
        added = []
        if isinstance(item.tools, ToolUpdate):
            added = self._update(item.tools)
        elif item.type == "additional_tools" and not self._has_begun:
            self._declare(item.tools)
        else:
            added = self._load(item.tools)
        if not added:
            return message
        return replace(message or Message("system"), added_tools=added)

    def _declare(self, tools: Sequence[ResponsesTool]) -> None:
        """A deferred tool is held back only if the model has a way to find it."""
        if any(tool.type == TOOL_SEARCH and tool.is_read for tool in tools):
            self._can_search = True
        for callee, function in as_functions(tools):
            self.callees[function["function"]["name"]] = callee
            self.toolbox.declare(function, callee.is_deferred and self._can_search)

    def _load(self, tools: Sequence[ResponsesTool]) -> list[Tool]:
        names = []
        for tool in tools:
            if tool.is_bare and (known := self._named_by([tool])):
                names += known
                continue
            for callee, function in as_functions([tool]):
                names.append(function["function"]["name"])
                self.callees[names[-1]] = callee
                self.toolbox.declare(function, is_deferred=True)
        return self.toolbox.load(names)

    def _update(self, update: ToolUpdate) -> list[Tool]:
        if update.replace is not None:
            self.toolbox.withdraw(self.callees)
        self.toolbox.withdraw(self._named_by(update.remove))
        return self._load([*(update.replace or []), *update.add])

    def _named_by(self, references: Sequence[ResponsesTool]) -> list[str]:
        """A reference names one tool, or a whole namespace."""
        named = {flat_name(tool.namespace, tool.name) or tool.type for tool in references}
        return [name for name, callee in self.callees.items() if name in named or callee.namespace in named]


def _one_turn(parts: list[Message]) -> Message:
    if len(parts) == 1:
        return parts[0]
    text = join_texts(part.text for part in parts)
    reasoning = join_texts(part.reasoning for part in parts)
    return Message("assistant", text, reasoning, [call for part in parts for call in part.calls])


def _text(parts: Sequence[ContentPart]) -> str:
    return text_of(read_parts(parts, False, ""))
