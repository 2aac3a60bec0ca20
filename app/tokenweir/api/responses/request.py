"""A Responses request."""

from functools import cached_property
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, PrivateAttr

from tokenweir.api.responses.items import Callee, Item, as_functions, flat_name, read_items, read_tools
from tokenweir.api.sampling import NamedSchema, TokenLimit
from tokenweir.api.wire import ApiRequest, Json, Wire, validate, with_sampling_fields, without_nulls
from tokenweir.errors import RequestError
from tokenweir.generation.request import GenerationRequest, ToolChoice
from tokenweir.prompt.conversation import Conversation, Effort, Message, Tool
from tokenweir.upstream.interface import JsonSchema
from tokenweir.upstream.sampling import Sampling

_REFUSED = {
    "conversation": "use `previous_response_id`, or send the whole history as `input`",
    "background": "a response is made while its client waits",
    "prompt": "no prompts are stored, so send it as `instructions`",
}
_ECHOED = (
    *("instructions", "max_output_tokens", "parallel_tool_calls", "metadata", "previous_response_id", "store"),
    *("background", "top_logprobs", "max_tool_calls", "safety_identifier", "prompt_cache_key"),
)
_ECHOED_SAMPLING = ("temperature", "top_p", "presence_penalty", "frequency_penalty")


def _as_items(given: Any) -> Any:
    if isinstance(given, str):
        return [{"role": "user", "content": given}]
    return given


class ChosenTool(Wire):
    """A `tool_choice` that names tools."""

    type: str
    name: str = ""
    namespace: str | None = None
    mode: Literal["auto", "required"] = "auto"
    tools: list["ChosenTool"] = []


class TextFormat(NamedSchema):
    """The shape of the answer."""

    type: Literal["text", "json_object", "json_schema"] = "text"
    name: Any = "answer"
    description: Any = None
    strict: Any = False

    def echo(self) -> Json:
        if self.type == "json_schema":
            return self.model_dump(by_alias=True)
        return {"type": self.type}

    def answer(self) -> JsonSchema | None:
        if self.type == "text":
            return None
        return self.constraint()


class TextOptions(Wire):
    format: TextFormat = TextFormat()


class ReasoningEffort(Wire):
    effort: Effort | None = None


class _Items(Wire):
    input: list[Item]


@with_sampling_fields("responses")
class ResponsesRequest(ApiRequest):
    """Its `input` and `tools` stay as they were sent, since they are also stored and echoed."""

    input: Annotated[list[Json], BeforeValidator(_as_items)] = Field(default_factory=list)
    instructions: str | None = None
    tools: list[Json] = Field(default_factory=list)
    tool_choice: Literal["none", "auto", "required"] | ChosenTool = "auto"
    parallel_tool_calls: bool = True
    text: TextOptions = TextOptions()
    reasoning: ReasoningEffort = ReasoningEffort()
    max_output_tokens: TokenLimit | None = None
    top_logprobs: Literal[0] = 0
    prompt_cache_key: str | None = None
    chat_template_kwargs: dict[str, Any] = {}
    metadata: dict[str, Any] = {}
    max_tool_calls: Any = None
    safety_identifier: Any = None
    store: bool = True
    previous_response_id: str | None = None
    conversation: Any = None
    background: bool = False
    prompt: Any = None

    _earlier: list[Json] = PrivateAttr(default_factory=list)  # the items of the responses that it goes on from

    def with_stored(self, earlier: list[Json], resolved: list[Json]) -> Self:
        """The request after its chain's items, with each reference in its input `resolved`."""
        whole = self.model_copy(update={"input": resolved})
        whole._earlier = earlier
        return whole

    def generation(self) -> GenerationRequest:
        if name := next((name for name in _REFUSED if getattr(self, name)), None):
            raise RequestError(f"`{name}` is not supported: {_REFUSED[name]}", param=name)
        messages = read_items(self._items, len(self._earlier))
        if self.instructions:
            messages.insert(0, Message("system", self.instructions))
        if not messages:
            raise RequestError("`input` is needed", param="input")
        tools = [function for _, function in self._functions.values()]
        return GenerationRequest(
            Conversation(messages, tools, self.chat_template_kwargs, self.reasoning.effort),
            max_tokens=self.max_output_tokens,
            sampling=self.sampling(),
            tool_choice=self._tool_choice(),
            answer=self.text.format.answer(),
            affinity=self.prompt_cache_key,
        )

    @property
    def callees(self) -> dict[str, Callee]:
        """The tools as the client knows them, by the names that the model knows."""
        return {name: callee for name, (callee, _) in self._functions.items()}

    @cached_property
    def _items(self) -> list[Item]:
        return [item for items in (self._earlier, self.input) for item in validate({"input": items}, _Items).input]

    @cached_property
    def _functions(self) -> dict[str, tuple[Callee, Tool]]:
        """By the name that the model knows. Items can add tools to the request's own."""
        tools = read_tools(self.tools) + [tool for item in self._items for tool in item.added_tools]
        return {function["function"]["name"]: (callee, function) for callee, function in as_functions(tools)}

    def _tool_choice(self) -> ToolChoice:
        choice = self.tool_choice
        if isinstance(choice, str):
            return ToolChoice(choice, None, self.parallel_tool_calls)
        if choice.type == "allowed_tools":
            names = [flat_name(tool.namespace, tool.name) for tool in choice.tools if tool.name]
            return ToolChoice(choice.mode, names, self.parallel_tool_calls)
        return ToolChoice("required", [flat_name(choice.namespace, choice.name) or choice.type], parallel=False)

    def echo(self, model: str, sampling: Sampling) -> Json:
        """What a response repeats of its request, with the defaults that were used."""
        choice: Any = self.tool_choice
        if isinstance(choice, ChosenTool):
            choice = choice.model_dump(exclude_unset=True)
            if choice.get("tools"):
                choice.setdefault("mode", "auto")
        return {
            "model": model,
            "tools": list(map(_echoed_tool, self.tools)),
            "tool_choice": choice,
            "text": {"format": self.text.format.echo()},
            "reasoning": {"effort": self.reasoning.effort, "summary": None},
            "truncation": "disabled",
            "service_tier": "default",
            **{name: getattr(self, name) for name in _ECHOED},
            **{name: sampling[name] for name in _ECHOED_SAMPLING},
        }


def _echoed_tool(tool: Json) -> Json:
    if tool.get("type") not in (None, "function"):
        return tool
    return {"type": "function", "description": None, "parameters": None, "strict": False} | without_nulls(tool)
