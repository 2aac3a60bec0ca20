"""A Messages request's turns, blocks and tools, read into a conversation's."""

import json
from collections.abc import Iterator, Mapping, Sequence, Set
from functools import cached_property
from typing import Annotated, Any, ClassVar, Literal

from msgspec.structs import replace
from pydantic import BeforeValidator, Field

from tokenweir.api.client_tools import anthropic_definition
from tokenweir.api.content import (
    Part,
    as_parts,
    as_result_parts,
    attachment_note,
    function_tool,
    image_part,
    labelled,
    message_of,
    resource_text,
    text_in_file,
)
from tokenweir.api.history import Toolbox, after_compaction, is_clients_note
from tokenweir.api.wire import Steps, TypedWire, Unread, Wire, validate
from tokenweir.decoding.events import ToolCall
from tokenweir.prompt.conversation import Effort, Message, Tool, join_texts, paragraphs

_IMAGES = ("image", "image_url")
_FILES = ("document", "resource")
_ATTACHMENTS = (*_FILES, "container_upload", "audio")


class MessagesTool(Wire):
    """A tool of the client's own, one that Anthropic defines and the client runs, or a hosted one."""

    harmless: ClassVar[Set[str]] = Wire.harmless | {"eager_input_streaming", "max_characters", "display_number"}
    neutral: ClassVar[Mapping[str, Any]] = {"allowed_callers": ["direct"]}

    type: str = "custom"
    name: str = ""
    description: str | None = None
    input_schema: dict[str, Any] | None = None
    input_examples: list[Any] = []
    strict: bool = False
    defer_loading: bool = False
    display_width_px: int | None = None
    display_height_px: int | None = None

    @property
    def is_hosted(self) -> bool:
        return self.type != "custom" and self.input_schema is None and anthropic_definition(self.type) is None

    def as_function(self) -> Tool:
        description = self.description or ""
        schema = self.input_schema
        if schema is None and (definition := anthropic_definition(self.type)):
            description = paragraphs(definition[0], description)
            schema = definition[1]
        if self.display_width_px:
            description += f" The screen is {self.display_width_px} by {self.display_height_px} pixels."
        if self.input_examples:
            examples = [json.dumps(example, ensure_ascii=False) for example in self.input_examples]
            description = paragraphs(description, join_texts(["Examples of its arguments:", *examples]))
        return function_tool(self.name, description or self.description, schema, self.strict)

    def find_unread(self, steps: Steps, found: Unread) -> None:
        if self.is_hosted:
            found.add(steps, f"{self.type} {self.name}")
        else:
            super().find_unread(steps, found)


def _defined_tool(change: Any) -> Any:
    """A change of tools holds a reference, a definition, or a definition inside a wrapper."""
    if not isinstance(change, dict):
        return change
    if change.get("type") == "tool_reference":
        return {"name": change.get("name")}
    return change.get("definition", change)


class ContentBlock(TypedWire):
    """A block of any type."""

    keys_read: ClassVar[Mapping[str, Set[str]]] = {
        "text": {"text"},
        "thinking": {"thinking"},
        "tool_use": {"id", "name", "input"},
        "tool_result": {"tool_use_id", "content", "is_error", "status"},
        "tool_reference": {"tool_name"},
        "tool_addition": {"tool"},
        "tool_removal": {"tool"},
        "compaction": {"content", "tool_changes"},
        "document": {"source", "title", "context"},
        "search_result": {"source", "title", "content"},
        "resource": {"resource"},
        **{kind: {"source", "image_url", "data"} for kind in _IMAGES},
    }
    harmless: ClassVar[Set[str]] = Wire.harmless | {
        *("signature", "encrypted_content", "caller", "parsed_output", "mimeType", "annotations", "_meta")
    }
    neutral: ClassVar[Mapping[str, Any]] = {"citations": {"enabled": False}}

    type: str = "text"
    text: str = ""
    thinking: str = ""
    id: str = ""
    name: str = ""
    input: Any = Field(default_factory=dict)
    tool_use_id: str | None = None
    tool_name: str = ""
    is_error: bool = False
    content: "Annotated[list[ContentBlock], BeforeValidator(as_result_parts)]" = Field(default_factory=list)
    source: Any = None
    title: Any = None
    context: Any = None
    image_url: Any = None
    data: Any = None  # an image, as MCP has it
    resource: Any = None
    status: Any = None
    tool: Annotated[MessagesTool | None, BeforeValidator(_defined_tool)] = None
    tool_changes: "list[ContentBlock] | None" = None

    @property
    def is_read(self) -> bool:
        if self.type in _FILES:
            return self._file is not None
        return self.type in self.keys_read

    def read(self, is_newest: bool, place: str) -> list[Part]:
        """Hosted tools' blocks, and reasoning that another provider redacted, hold nothing for this model."""
        if self.type == "text":
            return [self.text]
        if self.type in _IMAGES:
            return [image_part(self.source or self.image_url or self.data, is_newest, place)]
        if self.type == "search_result":
            return [labelled(title=self.title, source=self.source), *_read(self.content, False, f"{place}.content")]
        if self.type in _ATTACHMENTS:
            labels = labelled(title=self.title, context=self.context)
            if self._file is None:
                return [labels, attachment_note(self.type, is_newest, place)]
            return [labels, *_read(self._file, is_newest, f"{place}.source.content")]
        return [self.text or self.tool_name]

    def as_result(self, place: str, attachments: Sequence[Part] = ()) -> Message:
        has_failed = self.is_error or self.status == "failed"
        parts = _read(self.content, False, f"{place}.content")
        return message_of("tool", ["Error: " * has_failed, *parts, *attachments], call_id=self.tool_use_id)

    @cached_property
    def _file(self) -> "list[ContentBlock] | None":
        """The blocks that a document consists of, unless it is a PDF or is somewhere else."""
        match self.source:
            case {"type": "content", "content": content}:
                return validate({"content": content}, _Blocks).content
            case {"type": "text", "data": data}:
                text: str | None = str(data)
            case {"type": "base64", "data": data} if self.source.get("media_type") != "application/pdf":
                text = text_in_file(data)
            case _:
                text = resource_text(self.resource)
        if text is None:
            return None
        return [ContentBlock(text=text)]


Content = Annotated[list[ContentBlock], BeforeValidator(as_parts)]


class _Blocks(Wire):
    content: Content


class EffortConfig(Wire):
    effort: Effort | None = None


class AnthropicMessage(Wire):
    """A turn, which may hold tools' results beside what its own speaker says."""

    role: Literal["user", "assistant", "system"]
    content: Content = []
    clear_at: Literal["next_user_message", "never"] = "never"
    output_config: EffortConfig | None = None

    @property
    def is_from_user(self) -> bool:
        return self.role == "user" and any(block.type != "tool_result" for block in self.content)

    def find_unread(self, steps: Steps, found: Unread) -> None:
        if len(self.__pydantic_fields_set__) > 2 or "content" not in self.__pydantic_fields_set__:
            super().find_unread(steps, found)
            return
        for position, block in enumerate(self.content):  # the quick way, for a turn with only a role and content
            block.find_unread((*steps, "content", position), found)

    def read(self, is_newest: bool, place: str) -> Iterator[Message]:
        results = [(at, block) for at, block in enumerate(self.content) if block.type == "tool_result"]
        # A file beside a result is most often the tool's, and the client could not go on if it were refused.
        parts = _read(self.content, is_newest and not results, place)
        if results:
            attachments: list[Part] = []
            notes = [block.text for block in self.content if block.text]
            if all(map(is_clients_note, notes)):  # the user has not spoken, so all else belongs to the results
                attachments = [part for part in parts if part and part not in notes]
                parts = [*notes]
            *earlier, (last_at, last) = results
            yield from (block.as_result(f"{place}[{at}]") for at, block in earlier)
            yield last.as_result(f"{place}[{last_at}]", attachments)
            if not parts:
                return
        reasoning = join_texts(block.thinking for block in self.content)
        uses = (block for block in self.content if block.type == "tool_use")
        calls = [ToolCall(use.id, use.name, json.dumps(use.input, ensure_ascii=False)) for use in uses]
        message = message_of(self.role, parts, reasoning=reasoning, calls=calls)
        if message.text or self.role != "system":  # or it only changes a setting
            yield message


def read_turns(turns: Sequence[AnthropicMessage], toolbox: Toolbox) -> list[Message]:
    """The messages, each with the tools that it brings. `toolbox` is told of every change."""
    newest = next((at for at in reversed(range(len(turns))) if turns[at].is_from_user), None)
    last_user = next((at for at in reversed(range(len(turns))) if turns[at].role == "user"), -1)
    messages: list[Message] = []
    for position, turn in enumerate(turns):
        read = list(turn.read(position == newest, f"messages[{position}].content"))
        if turn.clear_at == "next_user_message" and position < last_user:
            read = []
        for block in turn.content:
            if block.type == "compaction" and block.content:  # one with no content has failed, and changes nothing
                messages = after_compaction(messages, [], join_texts(part.text for part in block.content))
                read = [message for message in read if message.text or message.reasoning or message.calls]
        if added := _change_tools(turn.content, toolbox):
            read = _with_tools(read, added)
        messages += read
    return messages


def _change_tools(blocks: Sequence[ContentBlock], toolbox: Toolbox) -> list[Tool]:
    """Returns the tools that the blocks find or add."""
    added = []
    for block in blocks:
        if block.type == "tool_reference":
            added += toolbox.load([block.tool_name])
        elif block.type == "tool_removal" and block.tool:
            toolbox.withdraw([block.tool.name])
        elif block.type == "tool_addition" and block.tool and not block.tool.is_hosted:
            if block.tool.model_fields_set != {"name"}:
                toolbox.declare(block.tool.as_function(), is_deferred=True)
            added += toolbox.load([block.tool.name])
        elif inner := block.tool_changes or block.content:
            added += _change_tools(inner, toolbox)
    return added


def _with_tools(messages: list[Message], tools: list[Tool]) -> list[Message]:
    """A turn's messages, of which the last result, or else the last message, brings the tools."""
    if not messages or messages[-1].role == "assistant":
        return [Message("system", added_tools=tools), *messages]
    results = [at for at, message in enumerate(messages) if message.role == "tool"]
    bearer = max(results, default=len(messages) - 1)
    return [*messages[:bearer], replace(messages[bearer], added_tools=tools), *messages[bearer + 1 :]]


def _read(blocks: Sequence[ContentBlock], is_newest: bool, place: str) -> list[Part]:
    return [part for at, block in enumerate(blocks) for part in block.read(is_newest, f"{place}[{at}]")]
