"""A Responses request."""

import re
from collections.abc import Mapping, Set
from functools import cached_property
from typing import Annotated, Any, ClassVar, Literal, Self

from msgspec.structs import replace
from pydantic import BeforeValidator, Field, PrivateAttr

from tokenweir.api.content import ThinkingBudget, no_limit_if_negative
from tokenweir.api.history import hosted_refusal, tidied
from tokenweir.api.responses.compaction import summary_request, with_room_for_summary
from tokenweir.api.responses.items import History, Item, ReasoningEffort, TextOptions
from tokenweir.api.responses.tools import Callee, ResponsesTool, flat_name
from tokenweir.api.sampling import StopStrings, TokenLimit
from tokenweir.api.wire import (
    ApiRequest,
    Json,
    Steps,
    Unread,
    Wire,
    find_unread_in,
    validate,
    with_sampling_fields,
    without_nulls,
)
from tokenweir.decoding.decoder import Stop
from tokenweir.errors import RequestError
from tokenweir.generation.request import GenerationRequest, ToolChoice
from tokenweir.prompt.conversation import Conversation, Message
from tokenweir.routing.replicas import Pool
from tokenweir.upstream.sampling import Sampling, TokenId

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
_ITEM_ID = re.compile(r"[a-z]+_([0-9a-f]{24})(i?)[0-9]+")


def response_id_in(item: str) -> str | None:
    found = _ITEM_ID.fullmatch(item)
    if found is None:
        return None
    return f"resp_{found[1]}"


def is_input_id(item: str) -> bool:
    found = _ITEM_ID.fullmatch(item)
    return bool(found and found[2])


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

    @property
    def function_name(self) -> str:
        """A tool of OpenAI's own is known by its type."""
        return flat_name(self.namespace, self.name) or self.type

    def is_hosted(self, callees: Mapping[str, Callee]) -> bool:
        return self.type not in ("function", "custom", "allowed_tools") and self.function_name not in callees


class ResponsesReasoning(ReasoningEffort):
    summary: str | None = None
    max_tokens: int | None = None

    @property
    def wants_summary(self) -> bool:
        return self.summary not in (None, "none")


class PromptCacheOptions(Wire):
    harmless: ClassVar[Set[str]] = {"mode", "ttl", "comparison_response_id"}

    prewarm: bool = False


class _Items(Wire):
    input: list[Item]


class _Tools(Wire):
    tools: list[ResponsesTool]


@with_sampling_fields("openai")
class ResponsesRequest(ApiRequest):
    """Its `input` and `tools` stay as they were sent, since they are also stored and echoed."""

    harmless: ClassVar[Set[str]] = ApiRequest.harmless | {"stream_options"}
    neutral: ClassVar[Mapping[str, Any]] = {"truncation": "disabled", "n": 1}
    limit_fields: ClassVar[Set[str]] = {"max_output_tokens"}

    input: Annotated[list[Json], BeforeValidator(_as_items)] = Field(default_factory=list)
    instructions: str | None = None
    tools: list[Json] = Field(default_factory=list)
    tool_choice: Literal["none", "auto", "required"] | ChosenTool = "auto"
    parallel_tool_calls: bool = True
    text: TextOptions = TextOptions()
    reasoning: ResponsesReasoning = ResponsesReasoning()
    thinking_token_budget: ThinkingBudget = None
    stop: StopStrings = Field(default_factory=list)
    stop_token_ids: Annotated[list[TokenId], Field(max_length=1024)] = Field(default_factory=list)
    include_stop_str_in_output: bool = False
    no_stop_trim: bool = False
    skip_special_tokens: bool | None = None
    include: list[Any] = Field(default_factory=list)
    prompt_cache_options: PromptCacheOptions = PromptCacheOptions()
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

    @property
    def is_compaction(self) -> bool:
        return self._history.asks_for_summary

    @property
    def callees(self) -> dict[str, Callee]:
        """The tools as the client knows them, by the names that the model knows."""
        return self._history.callees

    def read_conversation(self) -> Conversation:
        history = self._history
        messages = history.messages
        if self.instructions:
            messages.insert(0, Message("system", self.instructions))
        if not messages:
            raise RequestError("`input` is needed", param="input")
        history.toolbox.require(self._tool_choice().allowed or ())
        messages = history.toolbox.without_withdrawn(tidied(messages))
        effort = history.effort or self.reasoning.effort
        return Conversation(messages, history.toolbox.first_tools(), self.chat_template_kwargs, effort)

    def generation(self) -> GenerationRequest:
        if name := next((name for name in _REFUSED if getattr(self, name)), None):
            raise RequestError(f"`{name}` is not supported: {_REFUSED[name]}", param=name)
        is_visible = self.include_stop_str_in_output or self.no_stop_trim
        stops: list[str | int] = [*self.stop, *self.stop_token_ids]
        request = GenerationRequest(
            self.read_conversation(),
            max_tokens=self.max_output_tokens,
            sampling=self.sampling(),
            stops=[Stop(stop, is_visible) for stop in stops],
            tool_choice=self._tool_choice(),
            answer=(self._history.format or self.text.format).answer(),
            thinking_budget=no_limit_if_negative(self.thinking_token_budget, self.reasoning.max_tokens),
            skip_special_tokens=self.skip_special_tokens,
            affinity=self.prompt_cache_key,
        )
        origin = {"follows": self._last_response(), "may_be_followed": True}
        if self.is_compaction:
            return replace(summary_request(request), **origin)
        self._refuse_hosted_tools()
        request = replace(request, **origin)
        if self.prompt_cache_options.prewarm:
            return replace(request, max_tokens=0)
        return request

    def fitted(self, request: GenerationRequest, pool: Pool) -> GenerationRequest:
        if self.is_compaction:
            return with_room_for_summary(request, pool)
        return request

    def find_unread(self, steps: Steps, found: Unread) -> None:
        super().find_unread(steps, found)
        for position, tool in enumerate(self._tools):
            if tool.is_read:
                tool.find_unread(("tools", position), found)
            else:
                found.add(("tools", position), str(position))
        find_unread_in(self._own_items, ("input",), found)
        for position, name in enumerate(self.include):
            if name != "reasoning.encrypted_content":  # which is always there
                found.add(("include", position))

    @cached_property
    def _own_items(self) -> list[Item]:
        return validate({"input": self.input}, _Items).input

    @cached_property
    def _tools(self) -> list[ResponsesTool]:
        return validate({"tools": self.tools}, _Tools).tools

    @cached_property
    def _history(self) -> History:
        earlier = validate({"input": self._earlier}, _Items).input
        return History(self._tools, [*earlier, *self._own_items], len(earlier))

    def _last_response(self) -> str | None:
        """The id of the response that wrote the history's last turn or summary, if that item has kept its own id."""
        for item in reversed([*self._earlier, *self.input]):
            kind = str(item.get("type"))
            if item.get("role") == "assistant" or kind in ("reasoning", "compaction") or kind.endswith("_call"):
                name = str(item.get("id"))
                if is_input_id(name):
                    return None
                return response_id_in(name)
        return None

    def _refuse_hosted_tools(self) -> None:
        choice = self.tool_choice
        hosted = [tool.type for tool in self._tools if not tool.is_read]
        if isinstance(choice, ChosenTool):
            chosen = choice.tools or [choice]
            if all(tool.is_hosted(self.callees) for tool in chosen):
                raise hosted_refusal(chosen[0].type, "tool_choice")
        if hosted and not self.callees and choice != "none":
            raise hosted_refusal(hosted[0], "tools")

    def _tool_choice(self) -> ToolChoice:
        choice = self.tool_choice
        if isinstance(choice, str):
            return ToolChoice(choice, None, self.parallel_tool_calls)
        if choice.type == "allowed_tools":
            names = [tool.function_name for tool in choice.tools if not tool.is_hosted(self.callees)]
            return ToolChoice(choice.mode, names, self.parallel_tool_calls)
        return ToolChoice("required", [choice.function_name], parallel=False)

    def echo(self, model: str, sampling: Sampling) -> Json:
        """What a response repeats of its request, with the defaults that were used."""
        choice: Any = self.tool_choice
        if isinstance(choice, ChosenTool):
            choice = choice.model_dump(exclude_unset=True)
            if choice.get("tools"):
                choice.setdefault("mode", "auto")
        summary = None
        if self.reasoning.wants_summary:
            summary = self.reasoning.summary
        return {
            "model": model,
            "tools": list(map(_echoed_tool, self.tools)),
            "tool_choice": choice,
            "text": {"format": self.text.format.echo()},
            "reasoning": {"effort": self.reasoning.effort, "summary": summary},
            "truncation": "disabled",
            "service_tier": "default",
            **{name: getattr(self, name) for name in _ECHOED},
            **{name: sampling[name] for name in _ECHOED_SAMPLING},
        }


class CompactRequest(ResponsesRequest):
    """The body of `/v1/responses/compact`."""

    stream: Literal[False] = False
    store: Literal[False] = False

    @property
    def is_compaction(self) -> bool:
        return True

    @property
    def whole_input(self) -> list[Json]:
        return [*self._earlier, *self.input]


def _echoed_tool(tool: Json) -> Json:
    if tool.get("type") not in (None, "function"):
        return tool
    return {"type": "function", "description": None, "parameters": None, "strict": False} | without_nulls(tool)
