"""A chat completion request."""

from collections.abc import Mapping, Sequence, Set
from typing import Annotated, Any, ClassVar, Literal

from msgspec.structs import replace
from pydantic import (
    AfterValidator,
    AliasChoices,
    BeforeValidator,
    Field,
    ValidationInfo,
    WithJsonSchema,
    model_validator,
)
from pydantic.json_schema import SkipJsonSchema

from tokenweir.api.anthropic.messages import AnthropicMessage, Content
from tokenweir.api.anthropic.request import ThinkingConfig
from tokenweir.api.content import (
    ContentPart,
    InputGrammar,
    JsonText,
    ThinkingBudget,
    as_parts,
    as_result_parts,
    free_text_arguments,
    free_text_tool,
    message_of,
    no_limit_if_negative,
    read_parts,
)
from tokenweir.api.history import tidied
from tokenweir.api.sampling import OptionalLimit, SamplingRequest, TopLogprobs
from tokenweir.api.wire import Steps, Unread, Wire, find_unread_in, validate, without_nulls
from tokenweir.decoding.events import ToolCall
from tokenweir.errors import RequestError
from tokenweir.generation.request import GenerationRequest, ToolChoice
from tokenweir.prompt.conversation import Conversation, Effort, Message, Role, Tool, join_texts

ReasoningStyle = Literal["streamed", "at once", "in content", "hidden"]


def _function_tool(tool: dict[str, Any]) -> dict[str, Any]:
    """The tool stays a plain dict, since its keys reach the model in the client's order."""
    if tool.get("type") == "custom":
        return {**CustomTool.model_validate(tool.get("custom")).as_function(), "type": "custom"}
    if tool.get("type") not in (None, "function"):
        raise ValueError("only tools of type `function` and `custom` are served on this route")
    function = {}
    if isinstance(tool.get("function"), dict):
        function = without_nulls(tool["function"])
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


class CustomTool(Wire):
    """A tool that takes one text."""

    name: str
    description: str = ""
    format: dict[str, Any] = {}

    def as_function(self) -> Tool:
        grammar = validate(self.format.get("grammar") or {}, InputGrammar)
        return free_text_tool(self.name, self.description, grammar.syntax, grammar.definition)


class Function(Wire):
    harmless: ClassVar[Set[str]] = {"parsed_arguments"}

    name: str
    arguments: JsonText = "{}"


class CustomCall(Wire):
    name: str
    input: str = ""


class PastCall(Wire):
    harmless: ClassVar[Set[str]] = Wire.harmless | {"type", "index", "custom"}  # the last is read as a function

    id: str = ""
    function: Function

    @model_validator(mode="before")
    @classmethod
    def _custom_as_function(cls, call: Any) -> Any:
        if not (isinstance(call, dict) and call.get("custom")):
            return call
        custom = CustomCall.model_validate(call["custom"])
        return call | {"function": {"name": custom.name, "arguments": free_text_arguments(custom.input)}}


def _only_blocks(content: Any) -> Any:
    if isinstance(content, list):
        for part in content:
            if isinstance(part, dict) and part.get("type") in ("tool_use", "tool_result"):
                return content
    return []


def _content_parts(content: Any, info: ValidationInfo) -> Any:
    if info.data.get("role") in ("tool", "function") and not isinstance(content, str):
        return as_result_parts(content)
    return as_parts(content)


def _reasoning_text(details: Any) -> str:
    """OpenRouter's clients send reasoning back as a list of parts."""
    if not isinstance(details, list):
        return ""
    return "".join(str(part.get("text") or part.get("summary") or "") for part in details if isinstance(part, dict))


class ChatMessage(Wire):
    """A message. Some clients fill its `content` with Anthropic's blocks, which are then read as there."""

    harmless: ClassVar[Set[str]] = Wire.harmless | {"annotations", "parsed", "id"}

    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: str | Annotated[list[ContentPart], BeforeValidator(_content_parts)] = Field("", union_mode="left_to_right")
    blocks: SkipJsonSchema[Annotated[Content, BeforeValidator(_only_blocks)]] = Field(
        default_factory=list, validation_alias="content"
    )
    name: str | None = None
    refusal: str = ""
    reasoning_content: str = ""
    reasoning: str = ""
    reasoning_details: Annotated[str, BeforeValidator(_reasoning_text)] = ""
    tool_calls: list[PastCall] = Field(default_factory=list)
    tool_call_id: str | None = None
    function_call: Function | None = None

    @property
    def is_from_user(self) -> bool:
        return self.role == "user" and not (self.blocks and all(block.type == "tool_result" for block in self.blocks))

    def find_unread(self, steps: Steps, found: Unread) -> None:
        if self.__pydantic_extra__:
            self.report(self.__pydantic_extra__, steps, found)
        if not isinstance(self.content, str):
            find_unread_in(self.blocks or self.content, (*steps, "content"), found)
        if self.tool_calls:
            find_unread_in(self.tool_calls, (*steps, "tool_calls"), found)

    def read(self, is_newest: bool, position: int) -> list[Message]:
        role: Role = "tool"
        if self.role != "function":
            role = self.role
        reasoning = self.reasoning_content or self.reasoning or self.reasoning_details
        calls = [ToolCall(call.id, call.function.name, call.function.arguments) for call in self.tool_calls]
        if self.function_call:
            calls.append(ToolCall(f"call_{position}", self.function_call.name, self.function_call.arguments))
        if isinstance(self.content, str):
            return [Message(role, self.content or self.refusal, reasoning, calls, self.tool_call_id, self.name)]
        place = f"messages[{position}].content"
        if self.blocks:
            speaker: Literal["user", "assistant"] = "user"
            if role == "assistant":
                speaker = "assistant"
            turn = AnthropicMessage(role=speaker, content=self.blocks)
            *results, last = turn.read(is_newest, place)
            return [*results, replace(last, reasoning=last.reasoning or reasoning, calls=last.calls or calls)]
        reasoning = reasoning or join_texts(part.as_reasoning() for part in self.content)
        parts = [*read_parts(self.content, is_newest, place), self.refusal]
        return [message_of(role, parts, reasoning=reasoning, calls=calls, call_id=self.tool_call_id, name=self.name)]


class ToolList(Wire):
    tools: list[ChatTool] = Field(default_factory=list)


class ReasoningOptions(Wire):
    effort: Effort | None = None
    max_tokens: int | None = None
    enabled: bool | None = None
    exclude: bool = False


class ChatFields(ToolList):
    """All that goes into the prompt."""

    messages: Annotated[list[ChatMessage], Field(min_length=1)]
    functions: list[Annotated[ChatTool, BeforeValidator(lambda function: {"function": function})]] = Field(
        default_factory=list
    )
    tools_as_sent: SkipJsonSchema[Any] = Field(default=(), validation_alias="tools")
    documents: list[Any] = Field(default_factory=list)
    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict)
    reasoning_effort: Effort | None = None
    reasoning: ReasoningOptions = ReasoningOptions()
    thinking: Annotated[ThinkingConfig | Any, Field(union_mode="left_to_right")] = None
    enable_thinking: Any = None
    add_generation_prompt: bool = True
    continue_final_message: bool = False

    def conversation(self) -> Conversation:
        ending: Literal["reply", "continue", "closed"] = "reply"
        if self.continue_final_message:
            ending = "continue"
        elif not self.add_generation_prompt:
            ending = "closed"
        switch = self.enable_thinking
        kwargs = self.chat_template_kwargs
        if self.reasoning.enabled is not None:
            switch = self.reasoning.enabled
        if isinstance(self.thinking, bool):
            switch = self.thinking
        elif isinstance(self.thinking, ThinkingConfig):
            kwargs = self.thinking.template_kwargs | kwargs
            if "type" in self.thinking.model_fields_set:
                switch = self.thinking.type != "disabled"
        effort = self.reasoning_effort or self.reasoning.effort
        if effort is None and switch is False:
            effort = "none"
        elif effort is None and switch is True:
            kwargs = {"enable_thinking": True} | kwargs
        tools = [tool | {"type": "function"} for tool in (*self.tools, *self.functions)]
        return Conversation(_read_messages(self.messages), tools, kwargs, effort, ending, self.documents)

    def find_unread(self, steps: Steps, found: Unread) -> None:
        super().find_unread(steps, found)
        for position, tool in enumerate(self.tools_as_sent):
            if len(tool) > 2 or "type" not in tool:  # its type, and the definition under that name, are read whole
                others = {key: tool[key] for key in tool if key not in ("type", "function", "custom", "strict")}
                self.report(without_nulls(others), ("tools", position), found)
        if not isinstance(self.thinking, ThinkingConfig | bool | None):
            found.add(("thinking",))
        if not isinstance(self.enable_thinking, bool | None):
            found.add(("enable_thinking",))


def _read_messages(messages: Sequence[ChatMessage]) -> list[Message]:
    newest = len(messages) - 1
    while newest >= 0 and not messages[newest].is_from_user:
        newest -= 1
    read = []
    for position, message in enumerate(messages):
        read += message.read(position == newest, position)
    return tidied(read)


class Name(Wire):
    name: str


class NamedTool(Wire):
    harmless: ClassVar[Set[str]] = {"type"}

    function: Annotated[Name, Field(validation_alias=AliasChoices("function", "custom"))]


class AllowedTools(Wire):
    mode: Literal["auto", "required"] = "auto"
    tools: list[NamedTool]


class SomeTools(Wire):
    harmless: ClassVar[Set[str]] = {"type"}

    allowed_tools: AllowedTools


class ChatRequest(SamplingRequest, ChatFields):
    """The body of `/v1/chat/completions`."""

    refused: ClassVar[dict[str, str]] = SamplingRequest.refused | {
        "audio": "tokenweir makes only text",
        "web_search_options": "there are no hosted tools",
        "moderation": "there is no moderation model",
        "chat_template": "only the operator can set a template",
        "echo": "use `return_prompt_text`",
    }
    neutral: ClassVar[Mapping[str, Any]] = {**dict.fromkeys(refused, False), "verbosity": "medium"}
    limit_fields: ClassVar[Set[str]] = {"max_tokens", "max_completion_tokens"}
    tool_choice_fields: ClassVar[Set[str]] = {"tool_choice", "function_call"}

    max_completion_tokens: OptionalLimit = None
    modalities: list[Literal["text"]] = Field(default_factory=list)
    logprobs: bool = False
    top_logprobs: TopLogprobs = 0
    tool_choice: Literal["none", "auto", "required"] | NamedTool | SomeTools = "auto"
    parallel_tool_calls: bool = True
    function_call: Literal["none", "auto"] | Name | None = None
    thinking_token_budget: ThinkingBudget = None
    include_reasoning: bool = True
    separate_reasoning: bool = True
    stream_reasoning: bool = True

    def generation(self) -> GenerationRequest:
        if self.top_logprobs and not self.logprobs:
            raise RequestError("`top_logprobs` needs `logprobs: true`", param="top_logprobs")
        top_logprobs = None
        if self.logprobs:
            top_logprobs = self.top_logprobs
        return replace(
            self.common(),
            source=self.conversation(),
            max_tokens=self.max_completion_tokens or self.max_tokens,
            tool_choice=self._tool_choice(),
            thinking_budget=self._thinking_budget(),
            top_logprobs=top_logprobs,
        )

    @property
    def reasoning_style(self) -> ReasoningStyle:
        if self.reasoning.exclude or not self.include_reasoning:
            return "hidden"
        if not self.separate_reasoning:
            return "in content"
        if not self.stream_reasoning:
            return "at once"
        return "streamed"

    def _thinking_budget(self) -> int | None:
        budgets = [self.thinking_token_budget, self.reasoning.max_tokens]
        if isinstance(self.thinking, ThinkingConfig):
            budgets.append(self.thinking.budget_tokens)
        return no_limit_if_negative(*budgets)

    def _tool_choice(self) -> ToolChoice:
        choice = self.tool_choice
        if isinstance(self.function_call, Name):
            return ToolChoice("required", [self.function_call.name], parallel=False)
        if self.functions and not self.tools:  # that way of asking has room for one call
            return ToolChoice(self.function_call or "auto", None, parallel=False)
        if isinstance(choice, NamedTool):
            return ToolChoice("required", [choice.function.name], parallel=False)
        if isinstance(choice, SomeTools):
            names = [tool.function.name for tool in choice.allowed_tools.tools]
            return ToolChoice(choice.allowed_tools.mode, names, self.parallel_tool_calls)
        return ToolChoice(choice, None, self.parallel_tool_calls)
