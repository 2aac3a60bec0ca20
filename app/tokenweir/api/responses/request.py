"""A Responses request."""

from functools import cached_property
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, PrivateAttr

from tokenweir.api.responses.encoder import ResponseFrames, ResponsesEncoder
from tokenweir.api.responses.items import Callee, Item, as_functions, flat_name, read_items, read_tools
from tokenweir.api.sampling import NamedSchema, Penalty, Probability, Temperature, TokenLimit, sampling_fields
from tokenweir.api.wire import ApiRequest, Encoder, Json, Wire, validate, without_nulls
from tokenweir.errors import ContextOverflowError, RequestError
from tokenweir.generation.job import Job
from tokenweir.generation.request import GenerationRequest, ToolChoice
from tokenweir.prompt.conversation import Conversation, Effort, Message, Tool
from tokenweir.upstream.interface import Sampling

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
    return [{"role": "user", "content": given}] if isinstance(given, str) else given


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
        return self.model_dump(by_alias=True) if self.type == "json_schema" else {"type": self.type}


class TextOptions(Wire):
    format: TextFormat = TextFormat()


class ReasoningEffort(Wire):
    effort: Effort | None = None


class _Items(Wire):
    input: list[Item]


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
    temperature: Temperature | None = None
    top_p: Probability | None = None
    presence_penalty: Penalty | None = None
    frequency_penalty: Penalty | None = None
    top_logprobs: Literal[0] = 0
    prompt_cache_key: str | None = None
    cache_salt: str | None = None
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
        messages = [Message("system", self.instructions)] if self.instructions else []
        messages += read_items(self._items, len(self._earlier))
        if not messages:
            raise RequestError("`input` is needed", param="input")
        tools = [function for _, function in self._functions.values()]
        extensions = {"cache_salt": self.cache_salt} if self.cache_salt else None
        return GenerationRequest(
            Conversation(messages, tools, self.chat_template_kwargs, self.reasoning.effort),
            max_tokens=self.max_output_tokens,
            sampling=sampling_fields(extensions=extensions, **{name: getattr(self, name) for name in _ECHOED_SAMPLING}),
            tool_choice=self._tool_choice(),
            answer=None if self.text.format.type == "text" else self.text.format.constraint(),
            affinity=self.prompt_cache_key,
        )

    def encoder(self, job: Job) -> Encoder:
        callees = {name: callee for name, (callee, _) in self._functions.items()}
        return ResponsesEncoder(ResponseFrames(self._echo(job.model.name, job.sampling)), job, callees)

    def refusal_as_stream(self, error: RequestError) -> bytes:
        """Codex compacts its history only on this event. To it, a 400 is just an invalid request."""
        if not (self.stream and isinstance(error, ContextOverflowError)):
            return b""
        frames = ResponseFrames(self._echo(self.model or "", Sampling()))
        return frames.start() + frames.fail(error)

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

    def _echo(self, model: str, sampling: Sampling) -> Json:
        """What a response repeats of its request, with the defaults that were used."""
        choice: Any = self.tool_choice
        if isinstance(choice, ChosenTool):
            choice = choice.model_dump(exclude_unset=True) | ({"mode": choice.mode} if choice.tools else {})
        absent = {"type": "function", "description": None, "parameters": None, "strict": False}
        tools = [
            absent | without_nulls(tool) if tool.get("type") in (None, "function") else tool for tool in self.tools
        ]
        return {
            "model": model,
            "tools": tools,
            "tool_choice": choice,
            "text": {"format": self.text.format.echo()},
            "reasoning": {"effort": self.reasoning.effort, "summary": None},
            "truncation": "disabled",
            "service_tier": "default",
            **{name: getattr(self, name) for name in _ECHOED},
            **{
                name: getattr(sampling, name) if getattr(self, name) is None else getattr(self, name)
                for name in _ECHOED_SAMPLING
            },
        }
