"""vLLM, through `/v1/completions`: unlike its token route, that needs no flag on the server."""

from typing import Any, Literal

import msgspec

from tokenweir.upstream.interface import Batch, Constraint, JsonSchema, Leg, OneOf, TokenLogprobs, known
from tokenweir.upstream.remote import EventReader, RemoteUpstream, ServerError

# It takes 128, its own among them. The gateway looks for all of them anyway; the highest are the control tokens.
MAX_STOP_IDS = 100
_LONG_EVENT = 4096
_ECHO = b'"prompt_token_ids":['
_FINISHES: dict[str, Literal["stop", "length"]] = {"stop": "stop", "length": "length", "repetition": "length"}


class _Logprobs(msgspec.Struct):
    token_logprobs: list[float | None] = []
    top_logprobs: list[dict[str, float] | None] = []  # each token is spelled "token_id:N"


class _Choice(msgspec.Struct, gc=False):
    token_ids: list[int] | None = None
    text: str | None = None
    finish_reason: str | None = None
    logprobs: _Logprobs | None = None


class _PromptDetails(msgspec.Struct):
    cached_tokens: int | None = None


class _Usage(msgspec.Struct):
    prompt_tokens_details: _PromptDetails | None = None


class _Event(msgspec.Struct, gc=False):
    choices: list[_Choice] | None = None
    usage: _Usage | None = None
    error: Any = None


_decode = msgspec.json.Decoder(_Event).decode


class Vllm(RemoteUpstream):
    """A model or a LoRA adapter on vLLM."""

    kind = "vllm"
    route = "/v1/completions"
    extensions = frozenset(
        {"min_tokens", "priority", "cache_salt", "bad_words", "allowed_token_ids", "structured_outputs", "regex"}
    )

    constraint_advice = (
        "Start it without --reasoning-parser: tokenweir needs no parser flag, and that one turns constraints off "
        "until the prompt has closed its reasoning. Or add --structured-outputs-config.enable_in_reasoning=True"
    )

    def status_of(self, error: ServerError) -> int:
        # Older versions label every exception in a stream 400, the engine's death too.
        return 500 if "EngineCore" in str(error) else super().status_of(error)

    def body(self, leg: Leg) -> dict[str, Any]:
        sampling = leg.sampling
        optional = {
            "seed": sampling.seed,
            "logit_bias": sampling.logit_bias or None,
            "logprobs": leg.top_logprobs,
            "return_tokens_as_token_ids": None if leg.top_logprobs is None else True,
            "structured_outputs": leg.constraint and _structured_outputs(leg.constraint),
        }
        return {
            "model": self.card.name,
            "prompt": leg.prompt,
            "max_tokens": leg.max_tokens,
            "min_tokens": sampling.min_tokens,
            "ignore_eos": sampling.ignore_eos,
            "stop_token_ids": sorted(leg.stop_ids)[-MAX_STOP_IDS:],
            "top_k": sampling.top_k,
            "repetition_penalty": sampling.repetition_penalty,
            **sampling.common_fields,
            **sampling.extensions,
            **{name: value for name, value in optional.items() if value is not None},
            "return_token_ids": True,
            "stream": True,
            "stream_options": {"include_usage": True},
        }

    def reader(self, leg: Leg) -> EventReader:
        return _Reader()


def _structured_outputs(constraint: Constraint) -> Any:
    if isinstance(constraint, JsonSchema):
        return {"json": constraint.schema}
    if isinstance(constraint, OneOf):
        return {"choice": constraint.choices}
    return {"regex": constraint.value} if constraint.field == "regex" else constraint.value


class _Reader(EventReader):
    """Reads one leg. The finish reason is passed on only with the usage, which comes in an event after it."""

    def __init__(self) -> None:
        self._finish: Literal["stop", "length"] | None = None

    def read(self, events: list[bytes], batch: Batch) -> None:
        if len(events[0]) > _LONG_EVENT:
            events[0] = _without_prompt(events[0])
        for event in map(_decode, events):
            if event.error is not None:
                raise ServerError(event.error)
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
                details = event.usage.prompt_tokens_details
                batch.cached_tokens = details.cached_tokens if details else None
                self.end(batch)

    def end(self, batch: Batch) -> None:
        batch.finish = self._finish


def _without_prompt(event: bytes) -> bytes:
    """The first event echoes the prompt's ids, and even to skip over a long one takes the parser milliseconds."""
    start = event.find(_ECHO)
    return event if start < 0 else event[: start + len(_ECHO)] + event[event.index(b"]", start) :]


def _logprobs(given: _Logprobs, count: int) -> list[TokenLogprobs]:
    if len(given.token_logprobs) != count:
        return [TokenLogprobs()] * count
    tops = given.top_logprobs if len(given.top_logprobs) == count else [None] * count
    return [
        TokenLogprobs(known(logprob), _ranked(top or {}))
        for logprob, top in zip(given.token_logprobs, tops, strict=True)
    ]


def _ranked(top: dict[str, float]) -> list[tuple[int, float]]:
    pairs = ((int(token.removeprefix("token_id:")), logprob) for token, logprob in top.items())
    return sorted(pairs, key=lambda pair: -pair[1])
