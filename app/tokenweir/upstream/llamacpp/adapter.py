"""llama.cpp's server, through `/completion`."""

import codecs
import json
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import lru_cache
from hashlib import sha256
from pathlib import Path
from typing import Any
from urllib.parse import urlencode

import msgspec

from tokenweir.errors import RequestError, UpstreamError
from tokenweir.model.files import ModelFiles
from tokenweir.model.images import Vision
from tokenweir.model.template import ChatTemplate
from tokenweir.model.vocabulary import Vocabulary
from tokenweir.upstream.endpoint import QUERY_SECONDS, Endpoint, blocking_client
from tokenweir.upstream.interface import Batch, JsonSchema, Leg, OneOf, TokenLogprobs, known
from tokenweir.upstream.llamacpp.files import CHATML_MARKER, SamplingDefaults, fetch_files, servers_template
from tokenweir.upstream.llamacpp.router import has_room, load_state
from tokenweir.upstream.refusals import ServerError, is_not_loaded
from tokenweir.upstream.remote import MANY_IMAGES, Eviction, ListedModel, ModelCard, RemoteUpstream, Tokenized
from tokenweir.upstream.stream import NO_IDS, EventReader
from tokenweir.upstream.tuning import PROBE_CHATS, ProbeChat, ServerPrompt, Tuning, is_template

LOAD_SECONDS = 600.0
_RANDOM_SEED = 2**32 - 1
_BLIND = Vision("this model takes only text, or its llama-server was started without --mmproj")
_GGUF_FACTS = ("vocab_type", "n_vocab", "n_params", "size")


class _LlamaLogprob(msgspec.Struct):
    id: int
    logprob: float | None = None
    top_logprobs: list["_LlamaLogprob"] = []


class _Timings(msgspec.Struct):
    cache_n: int | None = None


class _Progress(msgspec.Struct):
    cache: int | None = None


class _LlamaEvent(msgspec.Struct, gc=False):
    content: str = ""
    tokens: list[int] | None = None
    tokens_predicted: int = 0
    tokens_evaluated: int | None = None
    completion_probabilities: list[_LlamaLogprob] | None = None
    stop: bool = False
    stop_type: str | None = None
    cache_n: int | None = msgspec.field(default=None, name="timings/cache_n")
    timings: _Timings | None = None
    prompt_progress: _Progress | None = None
    error: Any = None


class _Settings(msgspec.Struct):
    n_ctx: int | None = None
    params: SamplingDefaults = msgspec.field(default_factory=SamplingDefaults)


class _Applied(msgspec.Struct):
    prompt: str


class _Props(msgspec.Struct):
    default_generation_settings: _Settings
    chat_template: str = ""
    chat_template_tool_use: str | None = None
    modalities: dict[str, Any] = {}
    media_marker: str = "<__media__>"  # newer servers make up another at each start


class _Sleep(msgspec.Struct):
    is_sleeping: bool = False


_decode = msgspec.json.Decoder(_LlamaEvent).decode


class LlamaCpp(RemoteUpstream):
    """A model on llama-server, alone or behind its router."""

    kind = "llamacpp"
    route = "/completion"
    features = frozenset({"grammar"})
    stream_headers = {"Connection": "close"}  # it promises keep-alive, and then closes the socket  # noqa: RUF012
    # It notices a closed socket only with its next token. Until then the request holds its slot, so the next would get
    # another, and have its whole prompt read again.
    halt_seconds = 2.0
    rounds_between_reviews = 1  # it can restart between two checks

    @classmethod
    def card_of(cls, entry: ListedModel, base: ListedModel) -> ModelCard:
        is_routed = entry.status is not None
        meta = base.meta or {}
        if is_routed:  # what a router says of a model depends on whether it happens to be loaded
            meta = {}
        return ModelCard(
            entry.id,
            base.root,
            base.max_model_len or meta.get("n_ctx"),
            aliases=tuple(entry.aliases or ()),
            is_routed=is_routed,
            is_dormant=is_routed and load_state(entry) != "loaded",
            fingerprint=repr([meta.get(fact) for fact in _GGUF_FACTS]),
        )

    @classmethod
    async def describe(cls, endpoint: Endpoint, card: ModelCard) -> ModelCard:
        query = {"model": card.name}
        patience = QUERY_SECONDS
        if card.is_dormant:
            patience = LOAD_SECONDS
        elif card.is_routed:
            query["autoload"] = "false"
        response = await endpoint.fetch(f"/props?{urlencode(query)}", patience=patience)
        if response.status_code == 401:  # its list of models needs no key
            raise endpoint.wrong_key()
        if response.status_code == 400 and is_not_loaded(ServerError.of(response)):
            raise UpstreamError(f"{endpoint.label} has not loaded {card.name!r}")
        page = endpoint.answer_in(response, "/props", dict[str, Any])
        try:
            props = msgspec.convert(page, _Props)
        except msgspec.ValidationError:
            return replace(card, tuning=Tuning(hides_model_defaults=True))
        settings = props.default_generation_settings
        sampling: dict[str, Any] = settings.params.by_name()
        if settings.params.seed not in (None, -1, _RANDOM_SEED):
            sampling["seed"] = settings.params.seed
        template = None
        if is_template(props.chat_template):  # and not the name of one that it has built in
            template = props.chat_template
        vision = _BLIND
        if props.modalities.get("vision"):
            vision = Vision(None, MANY_IMAGES, needs_placeholder=False)
        return replace(
            card,
            context_length=settings.n_ctx or card.context_length,  # of one slot
            fingerprint=card.fingerprint + sha256(props.chat_template.encode()).hexdigest(),
            vision=vision,
            image_marker=props.media_marker,
            props=page,
            tuning=Tuning(
                template=template,
                tool_template=props.chat_template_tool_use,
                sampling=sampling,
                hides_model_defaults=True,  # it has its own for every field, and reads the GGUF's
            ),
        )

    @classmethod
    async def probe(cls, endpoint: Endpoint, card: ModelCard) -> ModelCard:
        """To be asked for a prompt wakes a server that sleeps."""
        prompts: dict[ProbeChat, ServerPrompt] = {}
        for chat in PROBE_CHATS:
            applied = await endpoint.try_asking("/apply-template", _Applied, chat.body(card.name), LOAD_SECONDS)
            if applied is None:
                continue
            asked = {"model": card.name, "content": applied.prompt, "add_special": True}
            if tokenized := await endpoint.try_asking("/tokenize", Tokenized, asked):
                prompts[chat] = tokenized.tokens
        return replace(card, tuning=replace(card.tuning, prompts=prompts))

    @classmethod
    def spare_template(cls, card: ModelCard) -> str | None:
        if CHATML_MARKER in (card.tuning.template or ""):  # which it reports for any model that has none
            return None
        return card.tuning.template

    @classmethod
    async def may_load(cls, endpoint: Endpoint, card: ModelCard, eviction: Eviction) -> bool:
        return await has_room(endpoint, card.name, eviction)

    @classmethod
    def fetch_files(cls, endpoints: Callable[[], list[Endpoint]], card: ModelCard, template: Path | None) -> ModelFiles:
        return fetch_files(blocking_client(endpoints), card.name, chat_template=template)

    async def is_awake(self) -> bool:
        """It sleeps when it has been idle, its router unloads models, and any request for generation undoes both."""
        query = urlencode({"model": self.card.name, "autoload": "false"})
        props = await self.endpoint.ask(f"/props?{query}", _Sleep)
        return props is not None and not props.is_sleeping

    def template(self, named_tokens: Mapping[str, str]) -> ChatTemplate | None:
        tuning = self.card.tuning
        return servers_template(tuning.template, tuning.tool_template, self.vocabulary, named_tokens)

    def route_for(self, leg: Leg) -> str:
        if leg.is_failover and self.card.is_routed:  # it may have unloaded the model since it was last asked
            return f"{self.route}?autoload=false"
        return self.route

    def status_of(self, error: ServerError) -> int:
        if is_not_loaded(error):
            return 404
        return super().status_of(error)

    def needs_whole_characters(self, leg: Leg) -> bool:
        return True

    def tokenize_body(self, text: str) -> dict[str, Any]:
        return {"model": self.card.name, "content": text, "add_special": False}

    def body(self, leg: Leg) -> dict[str, Any]:
        parameters, _ = leg.sampling.for_server(self.kind)
        body = {
            "model": self.card.name,
            "prompt": leg.prompt,
            "n_probs": 0,
            **parameters,
            "return_tokens": True,
            "stream": True,
            "response_fields": ["stop", "stop_type", "tokens_predicted", "timings/cache_n"],  # not the whole prompt
        }
        if leg.has_own_limit:  # or the server's -n applies, which it does not tell
            body["n_predict"] = leg.max_tokens
        if leg.images:
            body["prompt"] = self._with_images(leg)
        if "seed" in parameters:
            body["seed"] = parameters["seed"] % _RANDOM_SEED
        elif "seed" in leg.sampling:  # set to none, which beats the server's --seed
            body["seed"] = _RANDOM_SEED
        if "logit_bias" in parameters:
            body["logit_bias"] = list(parameters["logit_bias"].items())
        if leg.top_logprobs is not None:
            body["n_probs"] = max(leg.top_logprobs, 1)
        if leg.may_be_halted:
            body["return_progress"] = True
        if isinstance(leg.constraint, JsonSchema):
            body["json_schema"] = leg.constraint.schema
        elif isinstance(leg.constraint, OneOf):
            literals = (json.dumps(choice, ensure_ascii=False) for choice in leg.constraint.choices)
            body["grammar"] = f"root ::= {' | '.join(literals)}"
        elif leg.constraint:
            body["grammar"] = leg.constraint.value
        return body

    def _with_images(self, leg: Leg) -> dict[str, Any]:
        """Beside images it takes only text, to which it adds the BOS itself."""
        marker = self.card.image_marker
        text = marker.join(self.passages(leg, [marker])).removeprefix(self.vocabulary.spell(self.vocabulary.prefix_ids))
        return {"prompt_string": text, "multimodal_data": [slot.image.base64 for slot in leg.images]}

    def explain(self, error: ServerError, leg: Leg, has_begun: bool) -> RequestError:
        if leg.images and "Failed to tokenize" in str(error):  # it has restarted unseen, and has another marker
            return UpstreamError("the model server did not know its marker for images", str(error))
        return super().explain(error, leg, has_begun)

    def reader(self, leg: Leg) -> EventReader:
        return _LlamaReader(self.vocabulary, leg.stop_ids)


class _LlamaReader(EventReader):
    def __init__(self, vocabulary: Vocabulary, stop_ids: frozenset[int]) -> None:
        self._vocabulary = vocabulary
        self._stop_ids = stop_ids
        self._seen = 0
        # The server has end tokens of its own choosing. Only the next event tells whether a special token was one.
        self._held: _LlamaEvent | None = None

    def read(self, events: list[bytes], batch: Batch) -> None:
        for event in map(_decode, events):
            self._read_one(event, batch)

    def read_lone(self, event: bytes) -> int | None:
        try:
            parsed = _decode(event)
            (token,) = parsed.tokens or []
        except ValueError:
            return None
        has_news = parsed.stop or parsed.prompt_progress or parsed.error is not None
        if has_news or not self._seen or self._held or parsed.tokens_predicted != self._seen + 1:
            return None
        if self._may_be_an_end_token(parsed):
            return None
        self._seen += 1
        return token

    def _read_one(self, event: _LlamaEvent, batch: Batch) -> None:
        if event.error is not None:
            raise ServerError(event.error)
        if event.tokens_evaluated:
            batch.prompt_tokens = event.tokens_evaluated
        if event.prompt_progress:
            batch.cached_tokens = event.prompt_progress.cache
            return
        if event.content and not (event.tokens or (event.stop and (self._seen or self._held))):
            raise ServerError(f"{NO_IDS}, as forks such as ik_llama.cpp do: use llama.cpp's own llama-server")
        if not (event.tokens or event.stop):
            return
        held = self._held
        self._held = None
        if held and event.stop_type != "eos":
            self._add(held, batch)
        if event.stop:
            batch.finish = "stop"
            if event.stop_type == "limit":
                batch.finish = "length"
            batch.cached_tokens = (event.timings or event).cache_n
            batch.uncounted_tokens = max(event.tokens_predicted - self._seen, 0)
        elif self._may_be_an_end_token(event):
            self._held = event
        else:
            self._add(event, batch)

    def _may_be_an_end_token(self, event: _LlamaEvent) -> bool:
        assert event.tokens
        control = self._vocabulary.controls.get(event.tokens[-1])
        return bool(control and control.special and control.id not in self._stop_ids and not event.content)

    def _add(self, event: _LlamaEvent, batch: Batch) -> None:
        ids = event.tokens or []
        missing = event.tokens_predicted - self._seen - len(ids)
        self._seen += len(ids) + max(missing, 0)
        if missing > 0:
            count = missing + len(ids)
            ids = fill_gap(self._vocabulary, event.content, ids, missing)
            batch.is_exact &= len(ids) == count and "\ufffd" not in event.content
        batch.ids += ids
        if batch.logprobs is not None:
            given = [_logprobs(scored) for scored in event.completion_probabilities or ()][: len(ids)]
            batch.logprobs += [TokenLogprobs()] * (len(ids) - len(given)) + given


def _logprobs(scored: _LlamaLogprob) -> TokenLogprobs:
    return TokenLogprobs(known(scored.logprob), [(top.id, known(top.logprob)) for top in scored.top_logprobs])


def fill_gap(vocabulary: Vocabulary, content: str, reported: list[int], missing: int) -> list[int]:
    """All the ids of an event whose `content` also holds the text of `missing` tokens before the reported ones.

    The server streams no id for a token that ends inside a character. Its text and its count tell which it was.
    """
    text = content.encode()
    own = b"".join(vocabulary.token_bytes.get(token, b"") for token in reported)
    fragments, longest = _fragments(vocabulary)
    if text.endswith(own):
        text = text[: len(text) - len(own)]
        if (dropped := _split(text, missing, fragments, longest)) is not None:
            return dropped + reported
    elif not all(token in vocabulary.controls for token in reported):
        reported = []
    # The server has replaced ill-formed bytes, so the ids are beyond recovery. Keep the text.
    return [fragments[byte] for byte in (bytes([value]) for value in text) if byte in fragments] + reported


@lru_cache(maxsize=16)
def _fragments(vocabulary: Vocabulary) -> tuple[dict[bytes, int], int]:
    """The tokens that are single bytes or hold part of a character, and the length of the longest."""
    whole, controls = vocabulary.whole_texts, vocabulary.controls
    tokens = vocabulary.token_bytes.items()
    fragments = {raw: token for token, raw in tokens if token not in controls and (len(raw) == 1 or token not in whole)}
    return fragments, max(map(len, fragments), default=0)


def _split(text: bytes, count: int, fragments: dict[bytes, int], longest: int) -> list[int] | None:
    """Exactly `count` tokens that spell the text, each of which ends inside a character."""
    paths: dict[int, list[int]] = {0: []}  # by how many bytes they spell
    for _ in range(count):
        paths = {
            end: [*path, fragments[text[start:end]]]
            for start, path in paths.items()
            for end in range(start + 1, min(start + longest, len(text)) + 1)
            if text[start:end] in fragments and codecs.utf_8_decode(text[:end], "replace", False)[1] < end
        }
        if not paths:
            break
    return paths.get(len(text))
