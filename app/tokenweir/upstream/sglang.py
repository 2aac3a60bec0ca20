"""SGLang, through `/generate`, whether its events repeat the ids so far or hold only the new ones."""

import json
import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, TypeVar

import msgspec

from tokenweir.errors import ContextOverflowError, RequestError
from tokenweir.model.images import Vision
from tokenweir.upstream.endpoint import Endpoint
from tokenweir.upstream.interface import Batch, Constraint, JsonSchema, Leg, OneOf, TokenLogprobs, known
from tokenweir.upstream.refusals import ServerError
from tokenweir.upstream.remote import MANY_IMAGES, ModelCard, RemoteUpstream
from tokenweir.upstream.stream import EventReader

T = TypeVar("T")
_Scored = tuple[float | None, int, Any]  # a logprob, an id, and maybe its text
LARGEST_RESERVE = 256
_BAD_REQUEST = re.compile(
    r"context length|(must|should) (not )?(be|has|have)|invalid|not supported|only one of"
    r"|out.of.vocab|failed to compile",
    re.IGNORECASE,
)
_BYTES_PER_ID = 16
_LONG_EVENT = 1024


class _Meta(msgspec.Struct, gc=False):
    completion_tokens: int = 0
    prompt_tokens: int | None = None
    cached_tokens: int | None = None
    weight_version: str | int | None = None
    input_token_logprobs: list[_Scored] | None = None
    input_top_logprobs: list[list[_Scored] | None] | None = None
    finish_reason: dict[str, Any] | None = None
    output_token_logprobs: list[_Scored] | None = None
    output_top_logprobs: list[list[_Scored] | None] | None = None


class _SglangEvent(msgspec.Struct, gc=False):
    output_ids: msgspec.Raw = msgspec.Raw()
    meta_info: _Meta | None = None
    error: Any = None


class _Info(msgspec.Struct):
    tokenizer_path: str | None = None
    max_req_input_len: int | None = None
    has_image_understanding: bool | None = None


_decode = msgspec.json.Decoder(_SglangEvent).decode


class Sglang(RemoteUpstream):
    """A model or a LoRA adapter on SGLang."""

    kind = "sglang"
    route = "/generate"
    features = frozenset({"regex", "ebnf", "grammar", "prompt_logprobs"})
    _keeps_reserve = False  # of the context, as it does for the drafts of speculative decoding

    @classmethod
    async def check_health(cls, endpoint: Endpoint) -> None:
        # Its /health generates a token, but older versions have nothing else.
        if await endpoint.ask("/ready", bytes) is None:
            await endpoint.ask("/health", bytes)

    @classmethod
    async def describe(cls, endpoint: Endpoint, card: ModelCard) -> ModelCard:
        model = await endpoint.ask("/model_info", _Info) or await endpoint.ask("/get_model_info", _Info) or _Info()
        server = await endpoint.ask("/server_info", _Info) or _Info()
        context_length = min(filter(None, (card.context_length, server.max_req_input_len)), default=None)
        vision = Vision()
        if model.has_image_understanding:
            vision = Vision(None, MANY_IMAGES)
        return replace(card, source=model.tokenizer_path or card.source, context_length=context_length, vision=vision)

    async def score(self, prompt: Sequence[int], count: int, salt: str | None) -> list[TokenLogprobs]:
        body: dict[str, Any] = {"input_ids": prompt, "sampling_params": {"max_new_tokens": 0}, **self._adapter_field()}
        body |= {"return_logprob": True, "logprob_start_len": 0, "top_logprobs_num": count, **_salt_fields(salt)}
        meta = (await self.ask_whole(self.route, body, _SglangEvent)).meta_info or _Meta()
        return _logprobs(meta.input_token_logprobs or [], meta.input_top_logprobs or [], len(prompt))

    def second_try(self, leg: Leg, refusal: RequestError) -> Leg | None:
        """It refuses a limit that may not fit, by a count that only it knows. Such a leg is sent again with none."""
        if not isinstance(refusal, ContextOverflowError):
            return None
        had_limit = self._limit(leg) is not None
        self._keeps_reserve = True
        if had_limit and self._limit(leg) is None:
            return leg
        return None

    def _limit(self, leg: Leg) -> int | None:
        """None leaves it to the gateway, which counts too."""
        room = (self.context_length or 0) - len(leg.prompt)
        is_tight = bool(leg.images) or leg.max_tokens + LARGEST_RESERVE > room
        if self._keeps_reserve and is_tight:
            return None
        return leg.max_tokens

    def needs_whole_characters(self, leg: Leg) -> bool:
        return bool(leg.images)

    def status_of(self, error: ServerError) -> int:
        # Older versions give an error in a stream no code.
        if error.status is None and _BAD_REQUEST.search(str(error)):
            return 400
        return super().status_of(error)

    def body(self, leg: Leg) -> dict[str, Any]:
        parameters, outer = leg.sampling.for_server(self.kind)
        parameters["max_new_tokens"] = self._limit(leg)
        parameters["stop_token_ids"] = sorted(leg.stop_ids)
        if parameters.get("top_k") == 0:  # its word for no limit
            parameters["top_k"] = -1
        if leg.constraint:
            parameters |= _constraint(leg.constraint)
        body = {"sampling_params": parameters, "stream": True, **outer, **self._adapter_field()}
        body |= _salt_fields(leg.sampling["cache_salt"])
        if leg.top_logprobs is not None:
            body |= {"return_logprob": True, "top_logprobs_num": leg.top_logprobs}
        if leg.images:
            return self._with_images(leg) | body
        return {"input_ids": leg.prompt} | body

    def _adapter_field(self) -> dict[str, str]:
        if self.card.is_adapter:
            return {"lora_path": self.card.name}
        return {}

    def _with_images(self, leg: Leg) -> dict[str, Any]:
        """Beside images, some models fail on ids, and for the others it turns them into text itself."""
        placeholder = self.vocabulary.spell(leg.prompt[leg.images[0].start : leg.images[0].stop])
        text = placeholder.join(self.passages(leg, [placeholder, "<image>"]))
        bos = self.vocabulary.spell(self.vocabulary.prefix_ids)
        return {"text": text.removeprefix(bos), "image_data": [slot.image.data_url for slot in leg.images]}

    def reader(self, leg: Leg) -> EventReader:
        return _SglangReader()


def _salt_fields(salt: str | None) -> dict[str, str]:
    if not salt:
        return {}
    return {"cache_salt": salt, "extra_key": salt}  # the second is its name in older versions


def _constraint(constraint: Constraint) -> dict[str, Any]:
    if isinstance(constraint, JsonSchema):
        return {"json_schema": json.dumps(constraint.schema)}
    if isinstance(constraint, OneOf):
        escaped = (re.sub(r"[\\.^$*+?()\[\]{}|]", r"\\\g<0>", choice) for choice in constraint.choices)
        return {"regex": f"({'|'.join(escaped)})"}
    if constraint.field == "grammar":
        return {"ebnf": constraint.value}
    return {constraint.field: constraint.value}


class _SglangReader(EventReader):
    """Reads one leg. An event's lists hold either all tokens so far or only the new ones, beside a running total."""

    def __init__(self) -> None:
        self._seen = 0

    def read(self, events: list[bytes], batch: Batch) -> None:
        for event in map(_parse, events):
            self._read_one(event, batch)

    def _read_one(self, event: _SglangEvent, batch: Batch) -> None:
        if event.error is not None:
            raise ServerError(event.error)
        if (meta := event.meta_info) is None:
            return
        total = meta.completion_tokens
        count = total - self._seen
        if count > 0:
            batch.ids += _new_ids(bytes(event.output_ids), count, total)
            self._seen = total
            if batch.logprobs is not None:
                batch.logprobs += _new_logprobs(meta, count, total)
        batch.cached_tokens = meta.cached_tokens
        batch.prompt_tokens = meta.prompt_tokens
        if meta.weight_version is not None:
            batch.weight_version = str(meta.weight_version)
        if meta.finish_reason:
            if meta.finish_reason.get("type") not in ("stop", "length"):
                raise ServerError({"message": "it aborted the request"} | meta.finish_reason)
            batch.finish = meta.finish_reason["type"]


def _parse(event: bytes) -> _SglangEvent:
    """Parse an event from its end, since even to skip over the whole reply so far would cost more than all the rest."""
    if len(event) <= _LONG_EVENT:
        return _decode(event)
    meta_at = event.rfind(b'"meta_info":')
    ids_at = event.rfind(b"[", 0, max(meta_at, 0))
    if ids_at < 0 or not event.endswith((b'"output_ids":', b'"output_ids": '), 0, ids_at):
        return _decode(event)
    parsed = _decode(b"{" + event[meta_at:])
    parsed.output_ids = msgspec.Raw(memoryview(event)[ids_at : event.rindex(b"]", ids_at, meta_at) + 1])
    return parsed


def _new_items(items: list[T], count: int, total: int) -> list[T]:
    """The `count` items up to the running total. A list of all so far may have grown since that was taken."""
    return items[:total][-count:]


def _new_ids(array: bytes, count: int, total: int) -> list[int]:
    """Like `_new_items`, but only the end of the array is parsed, since it may hold the whole reply."""
    wanted = count + max(array.count(b",") + 1 - total, 0)
    tail = array[-_BYTES_PER_ID * wanted - 2 : -1].lstrip(b"[").split(b",")
    if len(tail) < wanted:
        raise ValueError("it holds fewer ids than it counts")
    return list(map(int, tail[-wanted:][:count]))


def _new_logprobs(meta: _Meta, count: int, total: int) -> list[TokenLogprobs]:
    chosen = _new_items(meta.output_token_logprobs or [], count, total)
    return _logprobs(chosen, _new_items(meta.output_top_logprobs or [], count, total), count)


def _logprobs(chosen: list[_Scored], tops: list[list[_Scored] | None], count: int) -> list[TokenLogprobs]:
    if len(chosen) != count:
        return [TokenLogprobs()] * count
    if len(tops) != count:
        tops = [None] * count
    return [
        TokenLogprobs(known(logprob), [(token, known(value)) for value, token, _ in top or ()])
        for (logprob, _, _), top in zip(chosen, tops, strict=True)
    ]
