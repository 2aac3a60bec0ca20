"""What a request asks for, held against what its model and that model's servers can do."""

import re
from collections.abc import Sequence
from typing import Any

from tokenweir.codec import Codec
from tokenweir.decoding.markers import PLACEHOLDERS
from tokenweir.errors import RequestError
from tokenweir.generation.plan import Wishes
from tokenweir.generation.request import GenerationRequest
from tokenweir.prompt.conversation import Conversation, Tool
from tokenweir.serving.replicas import ServedModel
from tokenweir.upstream.interface import Native, Sampling


def checked_wishes(model: ServedModel, request: GenerationRequest, tools: Sequence[Tool]) -> Wishes:
    choice, config = request.tool_choice, model.config
    if tools and model.codec.format.calls is None:
        raise RequestError(f"{model.name} cannot be given tools: {model.codec.recognition.reason}", param="tools")
    schemas = {tool["function"]["name"]: tool["function"].get("parameters") for tool in tools}
    if choice.allowed is not None and choice.mode != "none":
        if unknown := [name for name in choice.allowed if name not in schemas]:
            raise RequestError(f"`tool_choice` names {unknown[0]!r}, which is not in `tools`", param="tool_choice")
        schemas = {name: schemas[name] for name in choice.allowed}
    if not schemas and (choice.mode == "required" or (choice.allowed is not None and choice.mode != "none")):
        raise RequestError("`tool_choice` asks for a call, but there is no tool to call", param="tool_choice")
    if choice.mode == "required" or choice.allowed is not None:
        for name in schemas:  # the gateway may have to write it, and it has to stay a name
            if not re.fullmatch(PLACEHOLDERS["name"], name) or model.codec.vocabulary.split(name) != [name]:
                raise RequestError(f"a call to {name!r} cannot be forced: use letters, digits, _ and -", param="tools")
    budget = config.thinking_budget if request.thinking_budget is None else request.thinking_budget
    is_chat = isinstance(request.source, Conversation)
    return Wishes(schemas, choice, request.answer, budget if is_chat else None, config.ensure_answer and is_chat)


def checked_sampling(model: ServedModel, request: GenerationRequest) -> Sampling:
    fields: dict[str, Any] = {**model.codec.files.sampling_defaults, **request.sampling}
    fields["top_k"] = max(fields.get("top_k", 0), 0)  # -1 is the other way to turn it off
    sampling = Sampling(**fields)
    check_ids(model.codec, list(sampling.logit_bias), "logit_bias")
    needed = [*sampling.extensions, *["min_tokens"] * bool(sampling.min_tokens)]
    if isinstance(request.answer, Native):
        needed.append(request.answer.field)
    for name in needed:
        for replica in model.pool.replicas.values():
            if name not in replica.upstream.extensions:
                raise RequestError(f"`{name}` cannot be honoured by {replica.upstream.kind}", param=name)
    return sampling


def check_ids(codec: Codec, ids: Sequence[int], param: str) -> None:
    if (unknown := next((token for token in ids if token not in codec.vocabulary.token_bytes), None)) is not None:
        raise RequestError(f"`{param}` holds the id {unknown}, which is not in the model's vocabulary", param=param)
