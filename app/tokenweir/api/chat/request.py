"""A chat completion request."""

import sys
from typing import Annotated, ClassVar, Literal

from msgspec.structs import replace
from pydantic import AliasChoices, Field

from tokenweir.api.body import Wire
from tokenweir.api.chat.encoder import ChatEncoder
from tokenweir.api.chat.messages import ChatFields
from tokenweir.api.chat.reasoning import ReasoningStyle
from tokenweir.api.sampling import SamplingRequest, TokenLimit, TopLogprobs
from tokenweir.api.wire import Encoder
from tokenweir.errors import RequestError
from tokenweir.generation.job import Job
from tokenweir.generation.request import GenerationRequest, ToolChoice
from tokenweir.prompt.conversation import Effort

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
