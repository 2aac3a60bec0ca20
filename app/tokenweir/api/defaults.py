"""A model's `defaults`: what the operator has set for the requests that leave it out.

They are written as a chat request's fields, and hold in every API. So they are read as a chat request, and laid under
the client's request once both are in no API's words. That way it does not matter which of a setting's several
spellings each side has used.
"""

from collections.abc import Mapping
from functools import lru_cache
from typing import Any, TypeVar

import msgspec
from msgspec.structs import replace

from tokenweir.api.chat.request import ChatRequest
from tokenweir.api.wire import ApiRequest, PromptRequest, validate
from tokenweir.config import Config, ModelConfig
from tokenweir.errors import RequestError, SetupError
from tokenweir.generation.request import GenerationRequest
from tokenweir.prompt.conversation import Conversation
from tokenweir.prompt.thinking import LEVEL_VARIABLES, SWITCHES

A = TypeVar("A", bound=ApiRequest)

_THE_CLIENTS_OWN = ("model", "messages", "stream", "tools", "functions", "function_call")
# These shape the answer in one API's own way, so they hold only in an API that has the very same field.
_OF_THE_ANSWER = frozenset(
    {"n", "logprobs", "top_logprobs", "prompt_logprobs", "stream_options", "parallel_tool_calls"}
    | {"return_token_ids", "return_prompt_token_ids", "return_prompt_text"}
    | {"include_reasoning", "separate_reasoning", "stream_reasoning", "include_stop_str_in_output", "no_stop_trim"}
    | {"add_generation_prompt", "continue_final_message"}
)
_THINKING_VARIABLES = frozenset({*SWITCHES, *LEVEL_VARIABLES})


def check_defaults(config: Config) -> None:
    for position, model in enumerate(config.models):
        try:
            _read(model.defaults)
        except RequestError as error:
            raise SetupError(f"`models[{position}].defaults`: {error}") from None


def with_default_fields(asked: A, model: ModelConfig) -> A:
    """The request with the defaults that shape its answer."""
    if not model.defaults:
        return asked
    defaults, _ = _read(model.defaults)
    names = (defaults.model_fields_set & _OF_THE_ANSWER) - asked.model_fields_set
    return asked.model_copy(update={name: getattr(defaults, name) for name in names if _has_same_field(asked, name)})


def with_defaults(request: GenerationRequest, asked: PromptRequest, model: ModelConfig) -> GenerationRequest:
    """The request with the defaults that shape its replies. `asked` is what it was read from."""
    if model.defaults:
        request = _over(request, _read(model.defaults)[1], asked)
    effort = asked.unasked_effort
    conversation = request.conversation
    is_set_by_config = not _THINKING_VARIABLES.isdisjoint(model.chat_template_kwargs)
    if effort and conversation and not (is_set_by_config or _sets_thinking(conversation)):
        return replace(request, source=replace(conversation, effort=effort))
    return request


def _over(request: GenerationRequest, defaults: GenerationRequest, asked: PromptRequest) -> GenerationRequest:
    given = asked.model_fields_set
    changes: dict[str, Any] = {"sampling": {**defaults.sampling, **request.sampling}}
    for name in ("answer", "thinking_budget", "skip_special_tokens", "affinity"):
        if getattr(request, name) is None:
            changes[name] = getattr(defaults, name)
    if not request.stops:
        changes["stops"] = defaults.stops
    if defaults.max_tokens is not None and given.isdisjoint(asked.limit_fields):
        changes["max_tokens"] = defaults.max_tokens
    if request.tools and given.isdisjoint(asked.tool_choice_fields):
        parallel = request.tool_choice.parallel
        if "parallel_tool_calls" not in given:
            parallel = parallel and defaults.tool_choice.parallel
        changes["tool_choice"] = replace(defaults.tool_choice, parallel=parallel)
    if request.conversation and defaults.conversation:
        changes["source"] = _conversation_over(request.conversation, defaults.conversation)
    return replace(request, **changes)


def _conversation_over(conversation: Conversation, defaults: Conversation) -> Conversation:
    kwargs = defaults.template_kwargs
    effort = defaults.effort
    if _sets_thinking(conversation):  # in whichever spelling, and then no other may undo it
        kwargs = {name: value for name, value in kwargs.items() if name not in _THINKING_VARIABLES}
        effort = conversation.effort
    return replace(
        conversation,
        effort=effort,
        template_kwargs={**kwargs, **conversation.template_kwargs},
        documents=conversation.documents or defaults.documents,
    )


def _sets_thinking(conversation: Conversation) -> bool:
    return conversation.effort is not None or not _THINKING_VARIABLES.isdisjoint(conversation.template_kwargs)


def _has_same_field(asked: ApiRequest, name: str) -> bool:
    field = type(asked).model_fields.get(name)
    return field is not None and field.annotation == ChatRequest.model_fields[name].annotation


def _read(defaults: Mapping[str, Any]) -> tuple[ChatRequest, GenerationRequest]:
    return _read_json(msgspec.json.encode(defaults, enc_hook=float))  # YAML's numbers may be of a class of our own


@lru_cache(maxsize=256)
def _read_json(defaults: bytes) -> tuple[ChatRequest, GenerationRequest]:
    fields = msgspec.json.decode(defaults)
    for name in _THE_CLIENTS_OWN:
        if name in fields:
            raise RequestError(f"`{name}` is for each request to say")
    asked = validate({**fields, "messages": [{"role": "user"}]}, ChatRequest)
    request = asked.generation()
    if unknown := asked.model_extra:
        raise RequestError(f"`{min(unknown)}` is no field of a chat request")
    return asked, request
