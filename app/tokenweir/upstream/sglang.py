"""SGLang, through `/generate`, whether its events repeat the ids so far or hold only the new ones."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeVar

import msgspec
from msgspec import structs

from tokenweir.errors import ContextOverflowError, RequestError, SetupError
from tokenweir.model.files import ModelFiles
from tokenweir.model.images import Vision
from tokenweir.upstream.endpoint import GENERATION_SECONDS, Endpoint
from tokenweir.upstream.interface import Batch, Constraint, JsonSchema, Leg, OneOf, TokenLogprobs, known
from tokenweir.upstream.refusals import ServerError
from tokenweir.upstream.remote import (
    MANY_IMAGES,
    ROUTED_EMBEDDING_FIELDS,
    ListedModel,
    ModelCard,
    Relay,
    RemoteUpstream,
    tokenized_chats,
)
from tokenweir.upstream.sampling import SAMPLING_FIELDS, Sampling
from tokenweir.upstream.stream import NO_IDS, EventReader
from tokenweir.upstream.tuning import PROBE_CHATS, Tuning, template_in

T = TypeVar("T")
_Scored = tuple[float | None, int, Any]  # a logprob, an id, and maybe its text
LARGEST_RESERVE = 256
_MODEL_DEFAULTS = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")
_CONTEXT = re.compile(r"context length (?:of|is) (\d+)")
_INPUT_COUNT = re.compile(r"(\d+) tokens from the input")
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


class _ModelInfo(msgspec.Struct):
    tokenizer_path: str | None = None
    has_image_understanding: bool | None = None
    preferred_sampling_params: dict[str, Any] | str | None = None
    disaggregation_mode: str | None = None


class _ServerInfo(msgspec.Struct):
    max_req_input_len: int | None = None
    revision: str | None = None
    chat_template: str | None = None  # a path, or the name of one that it has built in
    default_chat_template_kwargs: dict[str, Any] | None = None
    sampling_defaults: str | None = None
    speculative_algorithm: str | None = None
    disaggregation_mode: str | None = None
    dp_size: int | None = None


class _ChatUsage(msgspec.Struct):
    prompt_tokens: int


class _ChatAnswer(msgspec.Struct):
    usage: _ChatUsage


_decode = msgspec.json.Decoder(_SglangEvent).decode


class Sglang(RemoteUpstream):
    """A model or a LoRA adapter on SGLang."""

    kind = "sglang"
    route = "/generate"
    features = frozenset({"regex", "ebnf", "grammar", "prompt_logprobs"})
    template_advice = (
        "Mount its --chat-template file at the same path here, "
        "or set its template and switches as `chat_template` and `chat_template_kwargs`"
    )

    def __init__(self, endpoint: Endpoint, card: ModelCard, files: ModelFiles) -> None:
        # Of a model's defaults, its own chat route takes only these.
        defaults = {name: value for name, value in files.sampling_defaults.items() if name in _MODEL_DEFAULTS}
        if card.refuses_min_p:
            defaults.pop("min_p", None)
        super().__init__(endpoint, card, replace(files, sampling_defaults=defaults))
        # /generate applies the server's preferred values by itself, but skips the model's.
        self._skipped = {
            name: value for name, value in self.sampling_defaults.items() if name not in card.tuning.sampling
        }

    @classmethod
    async def check_health(cls, endpoint: Endpoint) -> None:
        # Its /health generates a token, but older versions have nothing else.
        if await endpoint.ask("/ready", bytes) is None:
            await endpoint.ask("/health", bytes)

    @classmethod
    def card_of(cls, entry: ListedModel, base: ListedModel) -> ModelCard:
        card = super().card_of(entry, base)
        if card.is_adapter:
            return replace(card, aliases=(f"{base.id}:{entry.id}",))
        return card

    @classmethod
    async def describe(cls, endpoint: Endpoint, card: ModelCard) -> ModelCard:
        model = await _info(endpoint, "model_info", _ModelInfo)
        server = await _info(endpoint, "server_info", _ServerInfo)
        role = model.disaggregation_mode or server.disaggregation_mode
        if role in ("prefill", "decode") and not card.is_routed:
            raise SetupError(f"{endpoint.label} is a {role} worker, which cannot answer alone: give its router's URL")
        vision = Vision()
        if model.has_image_understanding:
            vision = Vision(None, MANY_IMAGES)
        return replace(
            card,
            source=model.tokenizer_path or card.source,
            context_length=min(filter(None, (card.context_length, server.max_req_input_len)), default=None),
            vision=vision,
            ranks=server.dp_size or 1,
            refuses_min_p=bool(server.speculative_algorithm),
            tuning=replace(_tuning_of(model, server), prompts=await tokenized_chats(endpoint, card.name)),
        )

    @classmethod
    def relay(cls, endpoint: Endpoint, card: ModelCard) -> Relay:
        if card.is_adapter:
            return _AdapterRelay(endpoint, card.name, cls.kind)
        return Relay(endpoint, card.name, cls.kind)

    async def score(self, prompt: Sequence[int], count: int, salt: str | None) -> list[TokenLogprobs]:
        body: dict[str, Any] = {"input_ids": prompt, "sampling_params": {"max_new_tokens": 0}, **self._adapter_field()}
        body |= {"return_logprob": True, "logprob_start_len": 0, "top_logprobs_num": count, **_salt_fields(salt)}
        meta = (await self.ask_whole(self.route, body, _SglangEvent)).meta_info or _Meta()
        return _logprobs(meta.input_token_logprobs or [], meta.input_top_logprobs or [], len(prompt))

    def second_try(self, leg: Leg, refusal: RequestError) -> Leg | None:
        """It refuses a limit that may not fit, by a count that only it knows: of images, and of a reserve for drafts.

        The refusal gives that count, and the leg is sent again with the limit that does fit.
        """
        words = str(refusal)
        if "min_p is not supported" in words and "min_p" not in leg.sampling:  # behind a router, which hides drafts
            return structs.replace(leg, sampling=leg.sampling.replaced(min_p=0))
        context = _CONTEXT.search(words)
        used = _INPUT_COUNT.search(words)
        if context and used:
            room = int(context[1]) - int(used[1]) - 1
        elif isinstance(refusal, ContextOverflowError):  # in words that give no count
            room = (self.context_length or 0) - len(leg.prompt) - LARGEST_RESERVE
        else:
            return None
        if not 0 < room < leg.max_tokens:
            return None
        sampling = leg.sampling
        if sampling["min_tokens"] > room:
            sampling = sampling.replaced(min_tokens=room)
        return structs.replace(leg, max_tokens=room, sampling=sampling)

    def needs_whole_characters(self, leg: Leg) -> bool:
        return bool(leg.images)

    def status_of(self, error: ServerError) -> int:
        # Older versions give an error in a stream no code.
        if error.status is None and _BAD_REQUEST.search(str(error)):
            return 400
        return super().status_of(error)

    def body(self, leg: Leg) -> dict[str, Any]:
        parameters, outer = Sampling(self._skipped, **leg.sampling).for_server(self.kind)
        parameters["max_new_tokens"] = leg.max_tokens  # never null: a router drops that, which leaves 128
        parameters["stop_token_ids"] = sorted(leg.stop_ids)
        if parameters.get("top_k") == 0:  # its word for no limit
            parameters["top_k"] = -1
        if leg.constraint:
            parameters |= _constraint(leg.constraint)
        body = {"sampling_params": parameters, "stream": True, **outer, **self._adapter_field()}
        body |= _salt_fields(leg.sampling["cache_salt"])
        if leg.rank is not None:
            body["routed_dp_rank"] = body["data_parallel_rank"] = leg.rank  # the second is its name in older versions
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


class SglangRouter(Sglang):
    """SGLang behind its router, which passes on only the routes and the fields that it knows."""

    dropped_fields = frozenset({"logit_bias"})
    template_advice = RemoteUpstream.template_advice

    @classmethod
    async def is_at(cls, endpoint: Endpoint) -> bool:
        """It calls itself only `local`."""
        return await endpoint.ask("/get_model_info", dict[str, Any]) is not None

    @classmethod
    def card_of(cls, entry: ListedModel, base: ListedModel) -> ModelCard:
        return replace(super().card_of(entry, base), is_routed=True)

    @classmethod
    async def describe(cls, endpoint: Endpoint, card: ModelCard) -> ModelCard:
        return replace(await super().describe(endpoint, card), ranks=1)  # it picks the rank itself

    @classmethod
    async def probe(cls, endpoint: Endpoint, card: ModelCard) -> ModelCard:
        """The router hides its workers' settings. A refusal tells their context, and a usage their prompts' lengths."""
        if card.context_length is None:
            # One that is set to cut the limit does generate, so a grammar ends that at once.
            too_much = {"input_ids": [0], "sampling_params": {"max_new_tokens": 2**30, "regex": "a"}}
            response = await endpoint.fetch(cls.route, too_much, GENERATION_SECONDS)
            endpoint.answer_in(response, cls.route, bytes)  # raises if it is not ready
            if context := _CONTEXT.search(response.text):
                card = replace(card, context_length=int(context[1]))
        prompts = dict(card.tuning.prompts)
        for chat in PROBE_CHATS:
            if chat not in prompts:
                body = {**chat.body(card.name), "max_tokens": 1}
                if answer := await endpoint.try_asking("/v1/chat/completions", _ChatAnswer, body, GENERATION_SECONDS):
                    prompts[chat] = answer.usage.prompt_tokens
        return replace(card, tuning=replace(card.tuning, prompts=prompts))

    @classmethod
    def relay(cls, endpoint: Endpoint, card: ModelCard) -> Relay:
        kept = {"/v1/embeddings": ROUTED_EMBEDDING_FIELDS, "/v1/rerank": frozenset({"query", "documents"})}
        return Relay(endpoint, card.name, cls.kind, kept)

    def body(self, leg: Leg) -> dict[str, Any]:
        body = super().body(leg)
        parameters = body["sampling_params"]
        if isinstance(parameters.get("sampling_seed"), int):
            parameters["sampling_seed"] %= 2**63  # it takes none below 0
        return body


class _AdapterRelay(Relay):
    """SGLang takes no notice of an adapter's name in `model`, and would answer for the base model."""

    def body(self, route: str, given: Mapping[str, Any]) -> dict[str, Any]:
        if route != "/v1/embeddings":
            raise RequestError("SGLang cannot rerank with an adapter", param="model")
        return {**super().body(route, given), "lora_path": self.name}


async def _info(endpoint: Endpoint, page: str, shape: type[T]) -> T:
    """Older versions, and the router, have each page under another name."""
    return await endpoint.ask(f"/{page}", shape) or await endpoint.ask(f"/get_{page}", shape) or shape()


def _tuning_of(model: _ModelInfo, server: _ServerInfo) -> Tuning:
    preferred = model.preferred_sampling_params or {}
    if isinstance(preferred, str):  # older versions give the flag as it was typed
        preferred = dict(json.loads(preferred))
    rows = [row for row in SAMPLING_FIELDS if "sglang" in row.servers and row.name_in("sglang") in preferred]
    template = template_in(server.chat_template)
    return Tuning(
        revision=server.revision,
        template=template and template.strip("\n").replace("\\n", "\n"),  # as it reads the file itself
        template_kwargs=server.default_chat_template_kwargs or {},
        sampling={row.name: preferred[row.name_in("sglang")] for row in rows if not row.is_optional},
        max_tokens=preferred.get("max_new_tokens"),
        hides_model_defaults=server.sampling_defaults == "openai",
    )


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
        self._last: _Meta | None = None  # of the last event that `read` has had ids from

    def read(self, events: list[bytes], batch: Batch) -> None:
        for event in map(_parse, events):
            self._read_one(event, batch)

    def read_lone(self, event: bytes) -> int | None:
        last = self._last
        try:
            parsed = _parse(event)
            meta = parsed.meta_info
            if last is None or meta is None or meta.finish_reason or parsed.error is not None:
                return None
            has_news = meta.weight_version != last.weight_version or meta.cached_tokens != last.cached_tokens
            if has_news or meta.completion_tokens != self._seen + 1:
                return None
            (token,) = _new_ids(bytes(parsed.output_ids), 1, meta.completion_tokens)
        except ValueError:
            return None
        self._seen += 1
        return token

    def _read_one(self, event: _SglangEvent, batch: Batch) -> None:
        if event.error is not None:
            raise ServerError(event.error)
        if (meta := event.meta_info) is None:
            return
        total = meta.completion_tokens
        count = total - self._seen
        if count > 0:
            if not event.output_ids:
                raise ServerError(NO_IDS)
            batch.ids += _new_ids(bytes(event.output_ids), count, total)
            self._seen = total
            self._last = meta
            if batch.logprobs is not None:
                batch.logprobs += _new_logprobs(meta, count, total)
        batch.cached_tokens = meta.cached_tokens
        batch.prompt_tokens = meta.prompt_tokens
        if meta.weight_version is not None:
            batch.weight_version = str(meta.weight_version)
        if meta.finish_reason:
            if meta.finish_reason.get("type") not in ("stop", "length"):
                raise ServerError({"message": "it aborted the request"} | meta.finish_reason)
            if not (self._seen or event.output_ids):
                raise ServerError(NO_IDS)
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
