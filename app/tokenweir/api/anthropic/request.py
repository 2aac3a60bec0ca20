"""A Messages request."""

import json
import re
from collections.abc import Iterator, Sequence
from typing import Annotated, Any, ClassVar, Literal

from msgspec.structs import replace
from pydantic import BeforeValidator, Field

from tokenweir.api.content import Part, as_parts, attachment_note, function_tool, image_part, message_of, text_of
from tokenweir.api.sampling import NamedSchema, StopStrings
from tokenweir.api.wire import ApiRequest, Wire, validate, with_sampling_fields
from tokenweir.decoding.decoder import Stop
from tokenweir.decoding.events import ToolCall
from tokenweir.errors import RequestError
from tokenweir.generation.request import GenerationRequest, ToolChoice
from tokenweir.prompt.conversation import Conversation, Effort, Message, join_texts

# Claude Code starts its system text with this line. It differs in each request, and would defeat the prefix cache.
_BILLING_LINE = re.compile(r"\Ax-anthropic-billing-header:.*\n*")
_ATTACHMENTS = {"document", "container_upload"}


class ContentBlock(Wire):
    """A block of any type."""

    type: str = "text"
    text: str = ""
    thinking: str = ""
    id: str = ""
    name: str = ""
    input: Any = {}
    tool_use_id: str | None = None
    tool_name: str = ""
    is_error: bool = False
    content: "Content" = []
    source: Any = None
    image_url: Any = None
    status: Any = None
    tool: Any = None

    def read(self, is_newest: bool, place: str) -> list[Part]:
        """Hosted tools' blocks, and reasoning that another provider redacted, hold nothing for this model."""
        if self.type == "document" and isinstance(self.source, dict) and self.source.get("type") == "text":
            return [str(self.source.get("data", ""))]
        if self.type in ("image", "image_url"):
            return [image_part(self.source or self.image_url, is_newest, place)]
        if self.type in _ATTACHMENTS:
            return [attachment_note(self.type, is_newest, place)]
        if self.type == "search_result":
            return [text_of(_read(self.content, False, f"{place}.content"))]
        return [self.text or self.tool_name]

    def as_result(self, place: str) -> Message:
        has_failed = self.is_error or self.status == "failed"
        parts = _read(self.content, False, f"{place}.content")
        return message_of("tool", ["Error: " * has_failed, *parts], call_id=self.tool_use_id)

    @property
    def added_tool(self) -> Any:
        """The tool that a `tool_addition` defines. One that is only referred to is among the request's tools."""
        if self.type != "tool_addition" or not isinstance(self.tool, dict):
            return None
        tool = self.tool.get("definition", self.tool)
        if isinstance(tool, dict) and "input_schema" in tool:
            return tool
        return None


Content = Annotated[list[ContentBlock], BeforeValidator(as_parts)]


class AnthropicMessage(Wire):
    """A turn, which may hold tools' results beside what its own speaker says."""

    role: Literal["user", "assistant", "system"]
    content: Content = []

    @property
    def is_from_user(self) -> bool:
        return self.role == "user" and any(block.type != "tool_result" for block in self.content)

    def read(self, is_newest: bool, place: str) -> Iterator[Message]:
        results = [
            block.as_result(f"{place}[{at}]") for at, block in enumerate(self.content) if block.type == "tool_result"
        ]
        yield from results
        if results and len(results) == len(self.content):
            return
        reasoning = join_texts(block.thinking for block in self.content)
        uses = (block for block in self.content if block.type == "tool_use")
        calls = [ToolCall(use.id, use.name, json.dumps(use.input, ensure_ascii=False)) for use in uses]
        message = message_of(self.role, _read(self.content, is_newest, place), reasoning=reasoning, calls=calls)
        if message.text or self.role != "system":  # or it only changes a setting
            yield message


def read_messages(system: Sequence[ContentBlock], turns: Sequence[AnthropicMessage]) -> list[Message]:
    instructions = join_texts(_BILLING_LINE.sub("", block.text) for block in system)
    messages = []
    if instructions:
        messages.append(Message("system", instructions))
    newest = max((position for position, turn in enumerate(turns) if turn.is_from_user), default=None)
    for position, turn in enumerate(turns):
        messages += turn.read(position == newest, f"messages[{position}].content")
    return messages


def _read(blocks: Sequence[ContentBlock], is_newest: bool, place: str) -> list[Part]:
    return [part for at, block in enumerate(blocks) for part in block.read(is_newest, f"{place}[{at}]")]


class MessagesTool(Wire):
    type: str = "custom"  # any other is a tool that Anthropic hosts or defines, and has no schema to show
    name: str = ""
    description: str | None = None
    input_schema: dict[str, Any] | None = None
    strict: bool = False


class MessagesToolChoice(Wire):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool = False

    def read(self) -> ToolChoice:
        parallel = not self.disable_parallel_tool_use
        if self.type == "tool":
            return ToolChoice("required", [self.name], parallel=False)
        if self.type == "any":
            return ToolChoice("required", None, parallel)
        return ToolChoice(self.type, None, parallel)


class ThinkingConfig(Wire):
    type: str
    budget_tokens: Annotated[int, Field(ge=0)] | None = None


class OutputConfig(Wire):
    effort: Effort | None = None
    format: NamedSchema | None = None


@with_sampling_fields("messages")
class MessagesRequest(ApiRequest):
    """The body of `/v1/messages`."""

    unasked_effort: ClassVar[Effort | None] = "none"

    messages: Annotated[list[AnthropicMessage], Field(min_length=1)]
    system: Content = []
    tools: list[MessagesTool] = []
    tool_choice: MessagesToolChoice = MessagesToolChoice()
    thinking: ThinkingConfig | None = None
    output_config: OutputConfig = OutputConfig()
    output_format: NamedSchema | None = None
    max_tokens: Annotated[int, Field(ge=0)] | None = None  # 0 only warms the server's cache
    stop_sequences: StopStrings = []
    mcp_servers: list[Any] = []

    def conversation(self) -> Conversation:
        messages = read_messages(self.system, self.messages)
        added = filter(None, (block.added_tool for turn in self.messages for block in turn.content))
        by_name = {tool.name: tool for tool in [*self.tools, *(validate(tool, MessagesTool) for tool in added)]}
        own = (tool for tool in by_name.values() if tool.type == "custom")
        tools = [function_tool(tool.name, tool.description, tool.input_schema, tool.strict) for tool in own]
        conversation = Conversation(messages, tools, effort=self._effort())
        if not messages or messages[-1].role != "assistant" or messages[-1].calls:
            return conversation
        if messages[-1].text or messages[-1].reasoning:  # a prefill
            return replace(conversation, ending="continue")
        return replace(conversation, messages=messages[:-1])

    def generation(self) -> GenerationRequest:
        if self.mcp_servers:
            raise RequestError("`mcp_servers` is not supported: there are no hosted tools", param="mcp_servers")
        request = GenerationRequest(
            self.conversation(),
            max_tokens=self.max_tokens,
            sampling=self.sampling(),
            stops=[Stop(stop) for stop in self.stop_sequences],
            tool_choice=self.tool_choice.read(),
        )
        if shape := self.output_config.format or self.output_format:
            request = replace(request, answer=shape.constraint())
        if self.thinking:
            request = replace(request, thinking_budget=self.thinking.budget_tokens)
        return request

    def _effort(self) -> Effort | None:
        if self.thinking is None:
            return self.output_config.effort
        if self.thinking.type == "disabled":
            return "none"
        return self.output_config.effort or "medium"
