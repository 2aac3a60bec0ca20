"""llama.cpp's server, through `/completion`."""

import json
from dataclasses import replace
from typing import Any
from urllib.parse import urlencode

import msgspec

from tokenweir.model.vocabulary import Vocabulary
from tokenweir.upstream.endpoint import QUERY_SECONDS, Endpoint
from tokenweir.upstream.interface import Batch, JsonSchema, Leg, OneOf, TokenLogprobs, known
from tokenweir.upstream.llamacpp_gaps import fill_gap
from tokenweir.upstream.remote import EventReader, ModelCard, RemoteUpstream, ServerError

LOAD_SECONDS = 600.0
_RANDOM_SEED = 2**32 - 1


class _Scored(msgspec.Struct):
    id: int
    logprob: float | None = None
    top_logprobs: list["_Scored"] = []


class _Timings(msgspec.Struct):
    cache_n: int = 0


class _Event(msgspec.Struct, gc=False):
    content: str = ""
    tokens: list[int] | None = None
    tokens_predicted: int = 0
    completion_probabilities: list[_Scored] | None = None
    stop: bool = False
    stop_type: str | None = None
    cache_n: int = msgspec.field(default=0, name="timings/cache_n")
    timings: _Timings | None = None
    error: Any = None


class _Settings(msgspec.Struct):
    n_ctx: int | None = None


class _Props(msgspec.Struct):
    default_generation_settings: _Settings


_decode = msgspec.json.Decoder(_Event).decode


class LlamaCpp(RemoteUpstream):
    kind = "llamacpp"
    route = "/completion"
    needs_whole_characters = True
    stream_headers = {"Connection": "close"}  # it promises keep-alive, and then closes the socket  # noqa: RUF012

    @classmethod
    async def describe(cls, endpoint: Endpoint, card: ModelCard) -> ModelCard:
        patience = LOAD_SECONDS if card.is_dormant else QUERY_SECONDS
        props = await endpoint.ask(f"/props?{urlencode({'model': card.name})}", _Props, patience=patience)
        per_slot = props.default_generation_settings.n_ctx if props else None
        return replace(card, context_length=per_slot or card.context_length)

    def tokenize_body(self, text: str) -> dict[str, Any]:
        return {"model": self.card.name, "content": text, "add_special": False}

    def body(self, leg: Leg) -> dict[str, Any]:
        sampling = leg.sampling
        body = {
            "model": self.card.name,
            "prompt": leg.prompt,
            "n_predict": leg.max_tokens,
            "ignore_eos": sampling.ignore_eos,
            "top_k": sampling.top_k,
            "repeat_penalty": sampling.repetition_penalty,
            **sampling.common_fields,
            "seed": _RANDOM_SEED if sampling.seed is None else sampling.seed % _RANDOM_SEED,
            "logit_bias": list(sampling.logit_bias.items()),
            "n_probs": 0 if leg.top_logprobs is None else max(leg.top_logprobs, 1),
            "return_tokens": True,
            "stream": True,
            "response_fields": ["stop", "stop_type", "tokens_predicted", "timings/cache_n"],  # not the whole prompt
        }
        if isinstance(leg.constraint, JsonSchema):
            body["json_schema"] = leg.constraint.schema
        elif isinstance(leg.constraint, OneOf):
            literals = (json.dumps(choice, ensure_ascii=False) for choice in leg.constraint.choices)
            body["grammar"] = f"root ::= {' | '.join(literals)}"
        return body

    def reader(self, leg: Leg) -> EventReader:
        return _Reader(self.vocabulary, leg.stop_ids)


class _Reader(EventReader):
    def __init__(self, vocabulary: Vocabulary, stop_ids: frozenset[int]) -> None:
        self._vocabulary, self._stop_ids = vocabulary, stop_ids
        self._seen = 0
        # The server has end tokens of its own choosing. Only the next event tells whether a special token was one.
        self._held: _Event | None = None

    def read(self, events: list[bytes], batch: Batch) -> None:
        for event in map(_decode, events):
            self._read_one(event, batch)

    def _read_one(self, event: _Event, batch: Batch) -> None:
        if event.error is not None:
            raise ServerError(event.error)
        if not (event.tokens or event.stop):
            return
        held, self._held = self._held, None
        if held and event.stop_type != "eos":
            self._add(held, batch)
        if event.stop:
            batch.finish = "length" if event.stop_type == "limit" else "stop"
            batch.cached_tokens = event.timings.cache_n if event.timings else event.cache_n
            batch.uncounted_tokens = max(event.tokens_predicted - self._seen, 0)
        elif self._may_be_an_end_token(event):
            self._held = event
        else:
            self._add(event, batch)

    def _may_be_an_end_token(self, event: _Event) -> bool:
        control = self._vocabulary.controls.get(event.tokens[-1]) if event.tokens else None
        return bool(control and control.special and control.id not in self._stop_ids and not event.content)

    def _add(self, event: _Event, batch: Batch) -> None:
        ids = event.tokens or []
        missing = event.tokens_predicted - self._seen - len(ids)
        self._seen += len(ids) + max(missing, 0)
        if missing > 0:
            ids = fill_gap(self._vocabulary, event.content, ids, missing)
        batch.ids += ids
        if batch.logprobs is not None:
            given = [_logprobs(scored) for scored in event.completion_probabilities or ()][: len(ids)]
            batch.logprobs += [TokenLogprobs()] * (len(ids) - len(given)) + given


def _logprobs(scored: _Scored) -> TokenLogprobs:
    return TokenLogprobs(known(scored.logprob), [(top.id, known(top.logprob)) for top in scored.top_logprobs])
