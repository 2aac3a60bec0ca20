"""SGLang, through `/generate`, whether its events repeat the ids so far or hold only the new ones."""

import json
import re
from dataclasses import replace
from typing import Any

import msgspec

from tokenweir.upstream.endpoint import Endpoint
from tokenweir.upstream.interface import Batch, Constraint, JsonSchema, Leg, OneOf, TokenLogprobs, known
from tokenweir.upstream.remote import EventReader, ModelCard, RemoteUpstream, ServerError

_Scored = tuple[float | None, int, Any]  # a logprob, an id, and maybe its text
_BYTES_PER_ID = 16
_LONG_EVENT = 1024


class _Meta(msgspec.Struct, gc=False):
    completion_tokens: int = 0
    cached_tokens: int | None = None
    finish_reason: dict[str, Any] | None = None
    output_token_logprobs: list[_Scored] | None = None
    output_top_logprobs: list[list[_Scored] | None] | None = None


class _Event(msgspec.Struct, gc=False):
    output_ids: msgspec.Raw = msgspec.Raw()
    meta_info: _Meta | None = None
    error: Any = None


class _Info(msgspec.Struct):
    tokenizer_path: str | None = None
    max_req_input_len: int | None = None


_decode = msgspec.json.Decoder(_Event).decode


class Sglang(RemoteUpstream):
    kind = "sglang"
    route = "/generate"
    health_route = "/ready"  # its /health generates a token
    extensions = frozenset({"min_tokens", "priority", "cache_salt", "regex", "ebnf"})

    @classmethod
    async def describe(cls, endpoint: Endpoint, card: ModelCard) -> ModelCard:
        model = await endpoint.ask("/model_info", _Info) or await endpoint.ask("/get_model_info", _Info) or _Info()
        server = await endpoint.ask("/server_info", _Info) or _Info()
        context_length = min(filter(None, (card.context_length, server.max_req_input_len)), default=None)
        return replace(card, source=model.tokenizer_path or card.source, context_length=context_length)

    def body(self, leg: Leg) -> dict[str, Any]:
        sampling = leg.sampling
        parameters = {
            "max_new_tokens": leg.max_tokens,
            "min_new_tokens": sampling.min_tokens,
            "ignore_eos": sampling.ignore_eos,
            "stop_token_ids": sorted(leg.stop_ids),
            "top_k": sampling.top_k or -1,
            "repetition_penalty": sampling.repetition_penalty,
            **sampling.common_fields,
            **({} if sampling.seed is None else {"sampling_seed": sampling.seed}),
            **({"logit_bias": sampling.logit_bias} if sampling.logit_bias else {}),
            **(_constraint(leg.constraint) if leg.constraint else {}),
        }
        return {
            "input_ids": leg.prompt,
            "sampling_params": parameters,
            "stream": True,
            **sampling.extensions,
            **({"lora_path": self.card.name} if self.card.is_adapter else {}),
            **({} if leg.top_logprobs is None else {"return_logprob": True, "top_logprobs_num": leg.top_logprobs}),
        }

    def reader(self, leg: Leg) -> EventReader:
        return _Reader()


def _constraint(constraint: Constraint) -> dict[str, Any]:
    if isinstance(constraint, JsonSchema):
        return {"json_schema": json.dumps(constraint.schema)}
    if isinstance(constraint, OneOf):
        escaped = (re.sub(r"[\\.^$*+?()\[\]{}|]", r"\\\g<0>", choice) for choice in constraint.choices)
        return {"regex": f"({'|'.join(escaped)})"}
    return {constraint.field: constraint.value}


class _Reader(EventReader):
    """In both of the server's modes the new ids are the last ones, and the running total says how many."""

    def __init__(self) -> None:
        self._seen = 0

    def read(self, events: list[bytes], batch: Batch) -> None:
        for event in map(_parse, events):
            self._read_one(event, batch)

    def _read_one(self, event: _Event, batch: Batch) -> None:
        if event.error is not None:
            raise ServerError(event.error)
        if (meta := event.meta_info) is None:
            return
        if (count := meta.completion_tokens - self._seen) > 0:
            batch.ids += _last_ids(event.output_ids, count)
            self._seen += count
            if batch.logprobs is not None:
                batch.logprobs += _last_logprobs(meta, count)
        batch.cached_tokens = meta.cached_tokens or 0
        if meta.finish_reason:
            if meta.finish_reason.get("type") not in ("stop", "length"):
                raise ServerError({"message": "it aborted the request"} | meta.finish_reason)
            batch.finish = meta.finish_reason["type"]


def _parse(event: bytes) -> _Event:
    """From the end, since even to skip over the whole reply so far would cost more than all the rest."""
    meta_at = event.rfind(b'"meta_info":') if len(event) > _LONG_EVENT else -1
    ids_at = event.rfind(b"[", 0, max(meta_at, 0))
    if ids_at < 0 or not event.endswith((b'"output_ids":', b'"output_ids": '), 0, ids_at):
        return _decode(event)
    parsed = _decode(b"{" + event[meta_at:])
    parsed.output_ids = msgspec.Raw(memoryview(event)[ids_at : event.rindex(b"]", ids_at, meta_at) + 1])
    return parsed


def _last_ids(array: msgspec.Raw, count: int) -> list[int]:
    """Parse only the end of the array, which may hold the whole reply."""
    tail = bytes(memoryview(array)[-_BYTES_PER_ID * count - 2 : -1]).lstrip(b"[").split(b",")
    if len(tail) < count:
        raise ValueError("it holds fewer ids than it counts")
    return list(map(int, tail[-count:]))


def _last_logprobs(meta: _Meta, count: int) -> list[TokenLogprobs]:
    chosen, tops = (meta.output_token_logprobs or [])[-count:], (meta.output_top_logprobs or [])[-count:]
    if len(chosen) < count:
        return [TokenLogprobs()] * count
    return [
        TokenLogprobs(known(logprob), [(token, known(value)) for value, token, _ in top or ()])
        for (logprob, _, _), top in zip(chosen, tops if len(tops) == count else [None] * count, strict=True)
    ]
