"""Dynamo's front end, through `/v1/completions`. It takes vLLM's names, and streams ids in an extension of its own."""

from dataclasses import replace
from typing import Any

import msgspec

from tokenweir.upstream.endpoint import GENERATION_SECONDS, Endpoint
from tokenweir.upstream.interface import Constraint, JsonSchema, Leg, OneOf
from tokenweir.upstream.remote import ListedModel, ModelCard, RemoteUpstream
from tokenweir.upstream.stream import EventReader
from tokenweir.upstream.tuning import PROBE_CHATS, ProbeChat, ServerPrompt, Tuning
from tokenweir.upstream.vllm import CompletionEvent, CompletionReader

MAX_STOP_IDS = 32  # the gateway looks for all of them anyway


class _Extension(msgspec.Struct):
    prompt_token_ids: list[int] | None = None
    completion_token_ids: list[int] | None = None


class _DynamoEvent(CompletionEvent, gc=False):
    nvext: _Extension | None = None


class _AnswerWithPrompt(msgspec.Struct):
    nvext: _Extension


_decode = msgspec.json.Decoder(_DynamoEvent).decode


class Dynamo(RemoteUpstream):
    """A model behind Dynamo's front end, whichever engine its workers run."""

    kind = "dynamo"
    route = "/v1/completions"
    features = frozenset({"regex", "grammar"})
    dropped_fields = frozenset({"logit_bias"})

    @classmethod
    def card_of(cls, entry: ListedModel, base: ListedModel) -> ModelCard:
        """It tells no path, but a model's name is its hub id unless the operator has chosen another."""
        card = ModelCard(entry.id, context_length=entry.context_window, is_routed=True)
        if "/" in entry.id:
            return replace(card, source=entry.id)
        return card

    @classmethod
    async def probe(cls, endpoint: Endpoint, card: ModelCard) -> ModelCard:
        """It tells its prompt only beside a reply."""
        prompts: dict[ProbeChat, ServerPrompt] = {}
        for chat in PROBE_CHATS:
            body = {**chat.body(card.name), "max_tokens": 1, "nvext": {"extra_fields": ["prompt_token_ids"]}}
            answer = await endpoint.try_asking("/v1/chat/completions", _AnswerWithPrompt, body, GENERATION_SECONDS)
            if answer and answer.nvext.prompt_token_ids:
                prompts[chat] = answer.nvext.prompt_token_ids
        return replace(card, tuning=Tuning(prompts=prompts))

    def body(self, leg: Leg) -> dict[str, Any]:
        parameters, outer = leg.sampling.for_server(self.kind)
        body = {
            "model": self.card.name,
            "prompt": leg.prompt,
            "max_tokens": leg.max_tokens,
            **parameters,
            "stop_token_ids": sorted(leg.stop_ids)[-MAX_STOP_IDS:],
            "stream": True,
            "stream_options": {"include_usage": True},
            "nvext": {"extra_fields": ["completion_token_ids"], **outer},
        }
        if leg.top_logprobs is not None:
            body |= {"logprobs": leg.top_logprobs, "return_tokens_as_token_ids": True}
        if leg.constraint:
            body |= _guidance(leg.constraint)
        return body

    def reader(self, leg: Leg) -> EventReader:
        return CompletionReader(None, _as_vllms)


def _guidance(constraint: Constraint) -> dict[str, Any]:
    if isinstance(constraint, JsonSchema):
        return {"guided_json": constraint.schema}
    if isinstance(constraint, OneOf):
        return {"guided_choice": constraint.choices}
    return {f"guided_{constraint.field}": constraint.value}


def _as_vllms(data: bytes) -> CompletionEvent:
    event = _decode(data)
    if event.choices and event.nvext:
        event.choices[0].token_ids = event.nvext.completion_token_ids
    return event
