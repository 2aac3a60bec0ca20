"""vLLM, through `/v1/completions`. Its token route needs a flag on the server, and so serves only images."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Literal

import msgspec

from tokenweir.errors import UpstreamError
from tokenweir.model.images import Vision
from tokenweir.upstream.endpoint import Endpoint
from tokenweir.upstream.interface import Batch, Constraint, JsonSchema, Leg, OneOf, TokenLogprobs, known
from tokenweir.upstream.refusals import ServerError
from tokenweir.upstream.remote import MANY_IMAGES, ModelCard, RemoteUpstream
from tokenweir.upstream.stream import EventReader

# It takes 128, its own among them. The gateway looks for all of them anyway; the highest are the control tokens.
MAX_STOP_IDS = 100
TOKEN_ROUTE = "/inference/v1/generate"
_NEEDS_FLAG = Vision("its vLLM has to be 0.28 or later, and started with --enable-scale-out")
# A white PNG of 32 by 32 pixels.
_PROBE_IMAGE = (
    "data:image/png;base64,"
    "iVBORw0KGgoAAAANSUhEUgAAACAAAAAgAQAAAABbAUdZAAAAD0lEQVR42mP4DwQMg5cAANrpf4Em8vpjAAAAAElFTkSuQmCC"
)
_LONG_EVENT = 4096
_ECHO = b'"prompt_token_ids":['
_FINISHES: dict[str, Literal["stop", "length"]] = {"stop": "stop", "length": "length", "repetition": "length"}


class _VllmLogprob(msgspec.Struct):
    token: str = ""
    logprob: float | None = None
    top_logprobs: list["_VllmLogprob"] = []


class _Logprobs(msgspec.Struct):
    content: list[_VllmLogprob] | None = None  # on the token route
    token_logprobs: list[float | None] = []
    top_logprobs: list[dict[str, float] | None] = []  # each token is spelled "token_id:N"


class _Choice(msgspec.Struct, gc=False):
    token_ids: list[int] | None = None
    text: str | None = None
    finish_reason: str | None = None
    logprobs: _Logprobs | None = None


class _PromptDetails(msgspec.Struct):
    cached_tokens: int | None = None


class _VllmUsage(msgspec.Struct):
    prompt_tokens: int | None = None
    prompt_tokens_details: _PromptDetails | None = None


class _VllmEvent(msgspec.Struct, gc=False):
    choices: tuple[_Choice, ...] | None = None
    usage: _VllmUsage | None = None
    prompt_token_ids: list[int] | None = None  # on the token route, with its images expanded
    error: Any = None


class _ScoredChoice(msgspec.Struct):
    prompt_logprobs: list[dict[int, _VllmLogprob] | None]


class _Scores(msgspec.Struct):
    choices: tuple[_ScoredChoice]


_decode = msgspec.json.Decoder(_VllmEvent).decode


class Vllm(RemoteUpstream):
    """A model or a LoRA adapter on vLLM."""

    kind = "vllm"
    route = "/v1/completions"
    features = frozenset({"structured_outputs", "regex", "grammar", "prompt_logprobs"})
    constraint_advice = (
        "Start it without --reasoning-parser: tokenweir needs no parser flag, and that one turns constraints off "
        "until the prompt has closed its reasoning. Or add --structured-outputs-config.enable_in_reasoning=True"
    )

    @classmethod
    async def try_images(cls, endpoint: Endpoint, card: ModelCard) -> ModelCard:
        """It does not say whether a model sees, but it counts an image's tokens only if so."""
        part = {"type": "image_url", "image_url": {"url": _PROBE_IMAGE}}
        asked = {"model": card.name, "messages": [{"role": "user", "content": [part]}]}
        if not (await endpoint.fetch("/tokenize", asked)).is_success:
            return card
        has_route = (await endpoint.fetch(TOKEN_ROUTE, {})).status_code in (400, 422)
        if not has_route:
            return replace(card, vision=_NEEDS_FLAG)
        return replace(card, vision=Vision(None, MANY_IMAGES))

    async def score(self, prompt: Sequence[int], count: int, salt: str | None) -> list[TokenLogprobs]:
        body = {"model": self.card.name, "prompt": prompt, "max_tokens": 1, "prompt_logprobs": count}
        if salt:
            body["cache_salt"] = salt
        entries = (await self.ask_whole(self.route, body, _Scores)).choices[0].prompt_logprobs
        if len(entries) != len(prompt):
            raise UpstreamError("the model server scored another number of tokens than it was sent")
        scores = []
        for token, entry in zip(prompt, entries, strict=True):
            logprobs = {other: known(scored.logprob) for other, scored in (entry or {}).items()}
            likeliest = sorted(logprobs.items(), key=lambda pair: -pair[1])[:count]
            scores.append(TokenLogprobs(known(logprobs.get(token)), likeliest))
        return scores

    def route_for(self, leg: Leg) -> str:
        if leg.images:
            return TOKEN_ROUTE
        return self.route

    def status_of(self, error: ServerError) -> int:
        # Older versions label every exception in a stream 400, the engine's death too.
        if "EngineCore" in str(error):
            return 500
        return super().status_of(error)

    def body(self, leg: Leg) -> dict[str, Any]:
        parameters, outer = leg.sampling.for_server(self.kind)
        parameters["max_tokens"] = leg.max_tokens
        parameters["stop_token_ids"] = sorted(leg.stop_ids)[-MAX_STOP_IDS:]
        if leg.top_logprobs is not None:
            parameters["logprobs"] = leg.top_logprobs
        if leg.constraint:
            parameters["structured_outputs"] = _structured_outputs(leg.constraint)
        body = {"model": self.card.name, "return_token_ids": True, "stream": True, **outer}
        body["stream_options"] = {"include_usage": True}
        if leg.images:
            images = [{"type": "image_url", "url": slot.image.data_url} for slot in leg.images]
            return {**body, "token_ids": leg.prompt, "content_parts": images, "sampling_params": parameters}
        if leg.top_logprobs is not None:
            body["return_tokens_as_token_ids"] = True
        return {**body, "prompt": leg.prompt, **parameters}

    def reader(self, leg: Leg) -> EventReader:
        if leg.images:
            return _VllmReader(len(leg.prompt))
        return _VllmReader(None)


def _structured_outputs(constraint: Constraint) -> Any:
    if isinstance(constraint, JsonSchema):
        return {"json": constraint.schema}
    if isinstance(constraint, OneOf):
        return {"choice": constraint.choices}
    if constraint.field == "structured_outputs":
        return constraint.value
    return {constraint.field: constraint.value}


class _VllmReader(EventReader):
    """Reads one leg. The finish reason is passed on only with the usage, which comes in an event after it."""

    def __init__(self, unexpanded_length: int | None) -> None:
        self._unexpanded_length = unexpanded_length  # of a prompt with images
        self._finish: Literal["stop", "length"] | None = None

    def read(self, events: list[bytes], batch: Batch) -> None:
        if len(events[0]) > _LONG_EVENT and self._unexpanded_length is None:
            events[0] = _without_prompt(events[0])
        for event in map(_decode, events):
            if event.error is not None:
                raise ServerError(event.error)
            if self._unexpanded_length:
                self._count_prompt(event, batch)
            for choice in event.choices or ():
                if choice.token_ids:
                    batch.ids += choice.token_ids
                    if batch.logprobs is not None:
                        batch.logprobs += _logprobs(choice.logprobs or _Logprobs(), len(choice.token_ids))
                elif choice.text and choice.token_ids is None and not choice.finish_reason:
                    raise ServerError("it sends text without token ids, so it is too old")
                if choice.finish_reason:
                    if choice.finish_reason not in _FINISHES:
                        raise ServerError(f"it ended the request with {choice.finish_reason!r}")
                    self._finish = _FINISHES[choice.finish_reason]
            if self._finish and event.usage:
                if details := event.usage.prompt_tokens_details:
                    batch.cached_tokens = details.cached_tokens
                self.end(batch)

    def _count_prompt(self, event: _VllmEvent, batch: Batch) -> None:
        count = len(event.prompt_token_ids or ()) or (event.usage and event.usage.prompt_tokens)
        if count == self._unexpanded_length:  # an old version takes no notice of the field that holds them
            raise ServerError("it has left the images out, so it is too old for them")
        batch.prompt_tokens = count or batch.prompt_tokens

    def end(self, batch: Batch) -> None:
        batch.finish = self._finish


def _without_prompt(event: bytes) -> bytes:
    """The first event echoes the prompt's ids, and even to skip over a long one takes the parser milliseconds."""
    start = event.find(_ECHO)
    if start < 0:
        return event
    return event[: start + len(_ECHO)] + event[event.index(b"]", start) :]


def _logprobs(given: _Logprobs, count: int) -> list[TokenLogprobs]:
    if given.content and len(given.content) == count:
        rivals = ({top.token: known(top.logprob) for top in scored.top_logprobs} for scored in given.content)
        return [
            TokenLogprobs(known(scored.logprob), _ranked(top))
            for scored, top in zip(given.content, rivals, strict=True)
        ]
    if len(given.token_logprobs) != count:
        return [TokenLogprobs()] * count
    tops = given.top_logprobs
    if len(tops) != count:
        tops = [None] * count
    return [
        TokenLogprobs(known(logprob), _ranked(top or {}))
        for logprob, top in zip(given.token_logprobs, tops, strict=True)
    ]


def _ranked(top: dict[str, float]) -> list[tuple[int, float]]:
    pairs = ((int(token.removeprefix("token_id:")), logprob) for token, logprob in top.items())
    return sorted(pairs, key=lambda pair: -pair[1])
