"""vLLM, through `/v1/completions`. Its token route needs a flag on the server, and so serves only images."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal

import msgspec

from tokenweir.errors import UpstreamError
from tokenweir.model.folder import GENERATION_CONFIG_FIELDS
from tokenweir.model.images import Vision
from tokenweir.upstream.endpoint import Endpoint
from tokenweir.upstream.interface import Batch, Constraint, JsonSchema, Leg, OneOf, TokenLogprobs, known
from tokenweir.upstream.refusals import ServerError
from tokenweir.upstream.remote import (
    MANY_IMAGES,
    ROUTED_EMBEDDING_FIELDS,
    ModelCard,
    Relay,
    RemoteUpstream,
    tokenized_chats,
)
from tokenweir.upstream.sampling import Sampling
from tokenweir.upstream.stream import NO_IDS, EventReader
from tokenweir.upstream.tuning import PROBE_CHATS, Tuning, template_in

# It takes 128, its own among them. The gateway looks for all of them anyway; the highest are the control tokens.
MAX_STOP_IDS = 100
TOKEN_ROUTE = "/inference/v1/generate"
_NEEDS_FLAG = Vision("its vLLM has to be 0.28 or later, and started with --enable-scale-out")
# A white PNG of 32 by 32 pixels.
_PROBE_IMAGE = (
    "data:image/png;base64,"
    "iVBORw0KGgoAAAANSUhEUgAAACAAAAAgAQAAAABbAUdZAAAAD0lEQVR42mP4DwQMg5cAANrpf4Em8vpjAAAAAElFTkSuQmCC"
)
_RANK_LABEL = re.compile(rb'^vllm:num_requests_running\{.*\bengine="(\d+)"', re.MULTILINE)
_ID_DIGITS = 9
_LONG_EVENT = 4096
_ECHO = b'"prompt_token_ids":['
_FINISHES: dict[str, Literal["stop", "length"]] = {"stop": "stop", "length": "length", "repetition": "length"}


class _VllmLogprob(msgspec.Struct):
    token: str = ""  # as "token_id:N"
    token_id: int | None = None  # in its place, from 0.36 on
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


class CompletionEvent(msgspec.Struct, gc=False):
    """An event of a stream of completions."""

    choices: tuple[_Choice, ...] | None = None
    usage: _VllmUsage | None = None
    prompt_token_ids: list[int] | None = None  # on the token route, with its images expanded
    error: Any = None


class _ScoredChoice(msgspec.Struct):
    prompt_logprobs: list[dict[int, _VllmLogprob] | None]


class _Scores(msgspec.Struct):
    choices: tuple[_ScoredChoice]


class _TokenizerInfo(msgspec.Struct):
    chat_template: Any = None


class _Flags(_TokenizerInfo):
    default_chat_template_kwargs: dict[str, Any] | None = None


class _Manifest(msgspec.Struct):
    flags: _Flags


class _RenderFingerprint(msgspec.Struct):
    manifest: _Manifest


class _Rendered(msgspec.Struct):
    """A chat request as the server would run it."""

    token_ids: list[int]
    sampling_params: dict[str, Any]


class _RouterWorkers(msgspec.Struct):
    urls: list[str]


_decode = msgspec.json.Decoder(CompletionEvent).decode


class Vllm(RemoteUpstream):
    """A model or a LoRA adapter on vLLM."""

    kind = "vllm"
    route = "/v1/completions"
    features = frozenset({"structured_outputs", "regex", "grammar", "prompt_logprobs"})
    constraint_advice = (
        "Start it without --reasoning-parser: tokenweir needs no parser flag, and that one turns constraints off "
        "until the prompt has closed its reasoning. Or add --structured-outputs-config.enable_in_reasoning=True"
    )
    template_advice = (
        "Start it with --enable-tokenizer-info-endpoint, so that it tells its template, "
        "or set its template and switches as `chat_template` and `chat_template_kwargs`"
    )

    @classmethod
    async def check_generates(cls, endpoint: Endpoint) -> None:
        """Its /health is a 200 even while it sleeps or is paused."""
        try:
            response = await endpoint.fetch("/health_generate")
        except UpstreamError:  # it may only be busy with a long prompt
            return
        if response.status_code in (500, 503):
            raise UpstreamError(
                f"{endpoint.label} is asleep or paused: /health_generate answered {response.status_code}"
            )

    @classmethod
    async def describe(cls, endpoint: Endpoint, card: ModelCard) -> ModelCard:
        card = replace(card, tuning=await _tuning_of(endpoint, card))
        if await endpoint.try_asking("/list_workers", _RouterWorkers):  # vLLM's router, which picks the rank itself
            return replace(card, is_routed=True)
        metrics = await endpoint.try_asking("/metrics", bytes) or b""
        return replace(card, ranks=len(set(_RANK_LABEL.findall(metrics))) or 1)

    @classmethod
    def relay(cls, endpoint: Endpoint, card: ModelCard) -> Relay:
        if card.is_routed:
            return Relay(endpoint, card.name, cls.kind, {"/v1/embeddings": ROUTED_EMBEDDING_FIELDS})
        return Relay(endpoint, card.name, cls.kind)

    @classmethod
    async def try_images(cls, endpoint: Endpoint, card: ModelCard) -> ModelCard:
        """It does not say whether a model sees, but it counts an image's tokens only if so."""
        part = {"type": "image_url", "image_url": {"url": _PROBE_IMAGE}}
        asked = {"model": card.name, "messages": [{"role": "user", "content": [part]}]}
        counted = await endpoint.fetch("/tokenize", asked)
        if counted.status_code == 400:
            return card
        # Any other failure says nothing of the model, so until it is tried again, its template is believed.
        status = (await endpoint.fetch(TOKEN_ROUTE, {})).status_code
        if status in (401, 403, 404, 405):
            return replace(card, vision=_NEEDS_FLAG)
        is_clear = counted.is_success and status in (400, 422)
        return replace(card, vision=Vision(None, MANY_IMAGES), is_unsettled=not is_clear)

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

    def headers_for(self, leg: Leg) -> Mapping[str, str]:
        if leg.rank is None:
            return leg.headers
        return {"x-data-parallel-rank": str(leg.rank), **leg.headers}

    def status_of(self, error: ServerError) -> int:
        # Older versions label every exception in a stream 400, the engine's death too.
        if "EngineCore" in str(error):
            return 500
        return super().status_of(error)

    def body(self, leg: Leg) -> dict[str, Any]:
        sampling = leg.sampling
        if leg.images:  # the token route skips the server's defaults
            sampling = Sampling(self.sampling_defaults, **sampling)
        parameters, outer = sampling.for_server(self.kind)
        if not leg.images:
            outer.pop("mm_processor_kwargs", None)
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
            return CompletionReader(len(leg.prompt))
        return CompletionReader(None)


async def _tuning_of(endpoint: Endpoint, card: ModelCard) -> Tuning:
    """With no flag, it tells only its prompts. Its sampling defaults apply all the same."""
    tuning = Tuning(prompts=await tokenized_chats(endpoint, card.name))
    flags = _Flags()
    if fingerprint := await endpoint.try_asking("/inference/v1/render_fingerprint", _RenderFingerprint):
        flags = fingerprint.manifest.flags
    info = await endpoint.try_asking("/tokenizer_info", _TokenizerInfo) or _TokenizerInfo()
    template = template_in(info.chat_template) or template_in(flags.chat_template)
    tuning = replace(tuning, template=template, template_kwargs=flags.default_chat_template_kwargs or {})

    rendered = await endpoint.try_asking("/v1/chat/completions/render", _Rendered, PROBE_CHATS[0].body(card.name))
    if rendered is None:
        return tuning
    given = rendered.sampling_params
    max_tokens = given.get("max_tokens", 16)  # it leaves out what equals the default of its own class
    if max_tokens and len(rendered.token_ids) + max_tokens == card.context_length:
        max_tokens = None
    sampling = {name: given[name] for name in GENERATION_CONFIG_FIELDS if name in given}
    return replace(tuning, sampling=sampling, max_tokens=max_tokens, hides_model_defaults=True)


def _structured_outputs(constraint: Constraint) -> Any:
    if isinstance(constraint, JsonSchema):
        return {"json": constraint.schema}
    if isinstance(constraint, OneOf):
        return {"choice": constraint.choices}
    if constraint.field == "structured_outputs":
        return constraint.value
    return {constraint.field: constraint.value}


class CompletionReader(EventReader):
    """Reads one leg. The finish reason is passed on only with the usage, which comes in an event after it.

    Nearly all events are plain: they bring one id and no other news. Once one has been parsed, the next are known by
    their end, which is the same but for the id. No text can pass for it, since the quotes in a string are escaped.

        {"id":"cmpl-1", ... "text":" the","finish_reason":null,"stop_reason":null,"token_ids":[279]}]}
    """

    def __init__(self, unexpanded_length: int | None, decode: Callable[[bytes], CompletionEvent] = _decode) -> None:
        self._decode = decode
        self._unexpanded_length = unexpanded_length  # of a prompt with images
        self._finish: Literal["stop", "length"] | None = None
        self._has_ids = False
        self._before_id = b""  # in the last event that was parsed, from its finish reason on
        self._after_id: bytes | None = None  # None unless that event was plain

    def read(self, events: list[bytes], batch: Batch) -> None:
        ids = batch.ids
        for event in events:
            if (token := self.read_lone(event)) is not None:
                ids.append(token)
                continue
            self._after_id = None
            if len(event) > _LONG_EVENT and self._unexpanded_length is None:
                event = _without_prompt(event)
            count = len(ids)
            self._read_one(self._decode(event), batch)
            has_only_ids = batch.logprobs is None and not self._unexpanded_length and self._decode is _decode
            if has_only_ids and len(ids) == count + 1 and not self._finish:
                self._note_end_of(event)

    def read_lone(self, event: bytes) -> int | None:
        start, _, rest = event.rpartition(b"[")
        digits, _, end = rest.partition(b"]")
        if end == self._after_id and digits.isdigit() and len(digits) <= _ID_DIGITS and start.endswith(self._before_id):
            return int(digits)
        return None

    def _note_end_of(self, event: bytes) -> None:
        start, _, rest = event.rpartition(b"[")
        finish_at = start.rfind(b'"finish_reason"')
        if finish_at >= 0 and start.rstrip().endswith(b'"token_ids":'):
            self._before_id = start[finish_at:]
            self._after_id = rest.partition(b"]")[2]

    def _read_one(self, event: CompletionEvent, batch: Batch) -> None:
        if event.error is not None:
            raise ServerError(event.error)
        if self._unexpanded_length:
            self._count_prompt(event, batch)
        for choice in event.choices or ():
            if choice.token_ids:
                self._has_ids = True
                batch.ids += choice.token_ids
                if batch.logprobs is not None:
                    batch.logprobs += _logprobs(choice.logprobs or _Logprobs(), len(choice.token_ids))
            elif choice.text and not (self._has_ids and (choice.token_ids == [] or choice.finish_reason)):
                raise ServerError(f"{NO_IDS}, so it is too old, or a proxy has dropped the field for them")
            if choice.finish_reason:
                if choice.finish_reason not in _FINISHES:
                    raise ServerError(f"it ended the request with {choice.finish_reason!r}")
                self._finish = _FINISHES[choice.finish_reason]
        if self._finish and event.usage:
            if details := event.usage.prompt_tokens_details:
                batch.cached_tokens = details.cached_tokens
            if not event.choices:  # with --enable-force-include-usage, those before it lack the cached count
                self.end(batch)

    def _count_prompt(self, event: CompletionEvent, batch: Batch) -> None:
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
        return [TokenLogprobs(known(scored.logprob), _ranked(_rivals(scored))) for scored in given.content]
    if len(given.token_logprobs) != count:
        return [TokenLogprobs()] * count
    tops = given.top_logprobs
    if len(tops) != count:
        tops = [None] * count
    return [
        TokenLogprobs(known(logprob), _ranked(top or {}))
        for logprob, top in zip(given.token_logprobs, tops, strict=True)
    ]


def _rivals(scored: _VllmLogprob) -> dict[str, float]:
    return {top.token or str(top.token_id): known(top.logprob) for top in scored.top_logprobs}


def _ranked(top: dict[str, float]) -> list[tuple[int, float]]:
    pairs = ((int(token.removeprefix("token_id:")), logprob) for token, logprob in top.items())
    return sorted(pairs, key=lambda pair: -pair[1])
