"""A chat completion request."""

import sys
from collections.abc import Sequence
from typing import Annotated, Any, ClassVar, Literal

from msgspec.structs import replace
from pydantic import AfterValidator, AliasChoices, BeforeValidator, Field, WithJsonSchema

from tokenweir.api.chat.encoder import ChatEncoder, ReasoningStyle
from tokenweir.api.content import ContentPart, JsonText, as_parts, join_texts
from tokenweir.api.sampling import SamplingRequest, TokenLimit, TopLogprobs
from tokenweir.api.wire import Encoder, Wire, without_nulls
from tokenweir.decoding.events import ToolCall
from tokenweir.errors import RequestError
from tokenweir.generation.job import Job
from tokenweir.generation.request import GenerationRequest, ToolChoice
from tokenweir.prompt.conversation import Conversation, Effort, Message


def _function_tool(tool: dict[str, Any]) -> dict[str, Any]:
    """The tool stays a plain dict, since its keys reach the model in the client's order."""
    if tool.get("type") not in (None, "function"):
        raise ValueError("only tools of type `function` are served on this route")
    function = without_nulls(tool["function"]) if isinstance(tool.get("function"), dict) else {}
    if not (isinstance(function.get("name"), str) and function["name"]):
        raise ValueError('a tool looks like {"type": "function", "function": {"name": ..., "parameters": ...}}')
    if not (isinstance(function.get("parameters", {}), dict) and isinstance(function.get("description", ""), str)):
        raise ValueError("a function's `parameters` must be an object, and its `description` a string")
    if tool.get("strict") is True:  # where the Responses API has it
        function["strict"] = True
    if not isinstance(function.get("strict", False), bool):
        raise ValueError("a function's `strict` must be true or false")
    return {"type": "function", "function": function}


_FUNCTION = {
    "type": "object",
    "properties": {"name": {"type": "string"}, "description": {"type": "string"}, "parameters": {"type": "object"}},
    "required": ["name"],
}
_TOOL = {
    "type": "object",
    "properties": {"type": {"const": "function"}, "function": _FUNCTION},
    "required": ["function"],
}
ChatTool = Annotated[dict[str, Any], AfterValidator(_function_tool), WithJsonSchema(_TOOL)]


class Function(Wire):
    name: str
    arguments: JsonText = "{}"


class PastCall(Wire):
    id: str = ""
    function: Function


class ChatMessage(Wire):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | Annotated[list[ContentPart], BeforeValidator(as_parts)] = ""
    name: str | None = None
    refusal: str = ""
    reasoning_content: str = ""
    reasoning: str = ""
    tool_calls: list[PastCall] = Field(default_factory=list)
    tool_call_id: str | None = None
    function_call: Any = None

    def read(self, is_newest: bool, position: int) -> Message:
        if self.function_call:
            raise RequestError("`function_call` is not supported: use `tool_calls`", param=f"messages[{position}]")
        text, reasoning = self.content, self.reasoning_content or self.reasoning
        if isinstance(text, list):
            reasoning = reasoning or join_texts(part.as_reasoning() for part in text)
            text = join_texts(part.as_text(is_newest, f"messages[{position}].content") for part in text)
        calls = [ToolCall(call.id, call.function.name, call.function.arguments) for call in self.tool_calls]
        return Message(self.role, text or self.refusal, reasoning, calls, self.tool_call_id, self.name)


class ToolList(Wire):
    tools: list[ChatTool] = Field(default_factory=list)


class ChatFields(ToolList):
    """All that goes into the prompt."""

    messages: Annotated[list[ChatMessage], Field(min_length=1)]
    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict)
    reasoning_effort: Effort | None = None
    add_generation_prompt: bool = True
    continue_final_message: bool = False

    def conversation(self, effort: Effort | None = None) -> Conversation:
        ending: Literal["reply", "closed"] = "reply" if self.add_generation_prompt else "closed"
        return Conversation(
            _read_messages(self.messages),
            self.tools,
            self.chat_template_kwargs,
            self.reasoning_effort or effort,
            "continue" if self.continue_final_message else ending,
        )


def _read_messages(messages: Sequence[ChatMessage]) -> list[Message]:
    newest = max((position for position, message in enumerate(messages) if message.role == "user"), default=None)
    return [message.read(position == newest, position) for position, message in enumerate(messages)]


_BUDGET_SPELLINGS = ("thinking_token_budget", "reasoning_budget_tokens", "thinking_budget_tokens", "thinking_budget")


class Name(Wire):
    name: str


class NamedTool(Wire):
    function: Name


class AllowedTools(Wire):
    mode: Literal["auto", "required"] = "auto"
    tools: list[NamedTool]


class SomeTools(Wire):
    allowed_tools: AllowedTools


class ReasoningOptions(Wire):
    effort: Effort | None = None
    max_tokens: int | None = None


class ChatRequest(SamplingRequest, ChatFields):
    refused: ClassVar[dict[str, str]] = SamplingRequest.refused | {
        "audio": "tokenweir makes only text",
        "web_search_options": "there are no hosted tools",
        "moderation": "there is no moderation model",
        "functions": "use `tools`",
        "function_call": "use `tool_choice`",
        "chat_template": "only the operator can set a template",
        "documents": "pass them in `chat_template_kwargs`",
        "echo": "use `return_prompt_text`",
    }

    max_completion_tokens: TokenLimit | None = None
    modalities: list[Literal["text"]] = Field(default_factory=list)
    logprobs: bool = False
    top_logprobs: TopLogprobs = 0
    tool_choice: Literal["none", "auto", "required"] | NamedTool | SomeTools = "auto"
    parallel_tool_calls: bool = True
    reasoning: ReasoningOptions = ReasoningOptions()
    thinking_token_budget: Annotated[int | None, Field(validation_alias=AliasChoices(*_BUDGET_SPELLINGS))] = None
    include_reasoning: bool = True
    separate_reasoning: bool = True
    stream_reasoning: bool = True

    def generation(self) -> GenerationRequest:
        if self.top_logprobs and not self.logprobs:
            raise RequestError("`top_logprobs` needs `logprobs: true`", param="top_logprobs")
        budget = self.reasoning.max_tokens if self.thinking_token_budget is None else self.thinking_token_budget
        return replace(
            self.common(),
            source=self.conversation(self.reasoning.effort),
            max_tokens=self.max_completion_tokens or self.max_tokens,
            tool_choice=self._tool_choice(),
            thinking_budget=sys.maxsize if budget is not None and budget < 0 else budget,
            top_logprobs=self.top_logprobs if self.logprobs else None,
        )

    def encoder(self, job: Job) -> Encoder:
        return ChatEncoder(self, job, self._reasoning_style())

    def _tool_choice(self) -> ToolChoice:
        choice = self.tool_choice
        if isinstance(choice, NamedTool):
            return ToolChoice("required", [choice.function.name], parallel=False)
        if isinstance(choice, SomeTools):
            names = [tool.function.name for tool in choice.allowed_tools.tools]
            return ToolChoice(choice.allowed_tools.mode, names, self.parallel_tool_calls)
        return ToolChoice(choice, None, self.parallel_tool_calls)

    def _reasoning_style(self) -> ReasoningStyle:
        if not self.include_reasoning:
            return "hidden"
        if not self.separate_reasoning:
            return "in content"
        return "streamed" if self.stream_reasoning else "at once"
