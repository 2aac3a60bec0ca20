"""A Messages request."""

import json
import re
from collections.abc import Iterator, Sequence
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from tokenweir.api.anthropic.encoder import MessagesEncoder
from tokenweir.api.content import as_parts, attachment_note, function_tool, join_texts
from tokenweir.api.sampling import NamedSchema, Probability, StopStrings, Temperature, TokenLimit, TopK, sampling_fields
from tokenweir.api.wire import ApiRequest, Encoder, Wire
from tokenweir.decoding.decoder import Stop
from tokenweir.decoding.events import ToolCall
from tokenweir.errors import RequestError
from tokenweir.generation.job import Job
from tokenweir.generation.request import GenerationRequest, ToolChoice
from tokenweir.prompt.conversation import Conversation, Effort, Message

# Claude Code starts its system text with this line. It differs in each request, and would defeat the prefix cache.
_BILLING_LINE = re.compile(r"\Ax-anthropic-billing-header:.*\n*")
_ATTACHMENTS = {"image", "document", "container_upload"}


class ContentBlock(Wire):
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

    def as_text(self, is_newest: bool, param: str) -> str:
        """Hosted tools' blocks, and reasoning that another provider redacted, hold nothing for this model."""
        source = self.source if isinstance(self.source, dict) else {}
        if self.type == "document" and source.get("type") == "text":
            return str(source.get("data", ""))
        if self.type in _ATTACHMENTS:
            return attachment_note(self.type, is_newest, param)
        inner = self.content if self.type == "search_result" else []
        return self.text or self.tool_name or _text(inner)


Content = Annotated[list[ContentBlock], BeforeValidator(as_parts)]


class AnthropicMessage(Wire):
    role: Literal["user", "assistant", "system"]
    content: Content

    @property
    def is_from_user(self) -> bool:
        return self.role == "user" and any(block.type != "tool_result" for block in self.content)

    def read(self, is_newest: bool, param: str) -> Iterator[Message]:
        results = [block for block in self.content if block.type == "tool_result"]
        for result in results:
            yield Message("tool", "Error: " * result.is_error + _text(result.content), call_id=result.tool_use_id)
        if len(results) < len(self.content) or not results:
            reasoning = join_texts(block.thinking for block in self.content)
            uses = (block for block in self.content if block.type == "tool_use")
            calls = [ToolCall(use.id, use.name, json.dumps(use.input, ensure_ascii=False)) for use in uses]
            yield Message(self.role, _text(self.content, is_newest, param), reasoning, calls)


def read_messages(system: Sequence[ContentBlock], turns: Sequence[AnthropicMessage]) -> list[Message]:
    instructions = join_texts(_BILLING_LINE.sub("", block.text) for block in system)
    messages = [Message("system", instructions)] if instructions else []
    newest = max((position for position, turn in enumerate(turns) if turn.is_from_user), default=None)
    for position, turn in enumerate(turns):
        messages += turn.read(position == newest, f"messages[{position}].content")
    return messages


def _text(blocks: Sequence[ContentBlock], is_newest: bool = False, param: str = "") -> str:
    return join_texts(block.as_text(is_newest, param) for block in blocks)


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
        return ToolChoice("required" if self.type == "any" else self.type, None, parallel)


class ThinkingConfig(Wire):
    type: str
    budget_tokens: Annotated[int, Field(ge=0)] | None = None


class OutputConfig(Wire):
    effort: Effort | None = None
    format: NamedSchema | None = None


class MessagesRequest(ApiRequest):
    messages: Annotated[list[AnthropicMessage], Field(min_length=1)]
    system: Content = []
    tools: list[MessagesTool] = []
    tool_choice: MessagesToolChoice = MessagesToolChoice()
    thinking: ThinkingConfig | None = None
    output_config: OutputConfig = OutputConfig()
    output_format: NamedSchema | None = None
    max_tokens: TokenLimit | None = None
    stop_sequences: StopStrings = []
    temperature: Temperature | None = None
    top_p: Probability | None = None
    top_k: TopK | None = None
    mcp_servers: list[Any] = []

    def conversation(self) -> Conversation:
        messages = read_messages(self.system, self.messages)
        own = (tool for tool in self.tools if tool.type == "custom")
        tools = [function_tool(tool.name, tool.description, tool.input_schema, tool.strict) for tool in own]
        is_prefilled = messages[-1].role == "assistant" and not messages[-1].calls
        if is_prefilled and not (messages[-1].text or messages[-1].reasoning):
            messages, is_prefilled = messages[:-1], False
        return Conversation(messages, tools, effort=self._effort(), ending="continue" if is_prefilled else "reply")

    def generation(self) -> GenerationRequest:
        if self.mcp_servers:
            raise RequestError("`mcp_servers` is not supported: there are no hosted tools", param="mcp_servers")
        shape = self.output_config.format or self.output_format
        return GenerationRequest(
            self.conversation(),
            max_tokens=self.max_tokens,
            sampling=sampling_fields(temperature=self.temperature, top_p=self.top_p, top_k=self.top_k),
            stops=[Stop(stop) for stop in self.stop_sequences],
            tool_choice=self.tool_choice.read(),
            answer=shape.constraint() if shape else None,
            thinking_budget=self.thinking.budget_tokens if self.thinking else None,
        )

    def encoder(self, job: Job) -> Encoder:
        return MessagesEncoder(job)

    def _effort(self) -> Effort | None:
        if self.thinking is None:
            return self.output_config.effort
        return "none" if self.thinking.type == "disabled" else self.output_config.effort or "medium"
