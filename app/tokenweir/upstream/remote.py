"""What all model servers over HTTP share: how they are examined, and how they are asked.

Each kind of server is a subclass of `RemoteUpstream`. Its class methods examine a server, and an instance serves one
model on it.
"""

import asyncio
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import groupby
from pathlib import Path
from typing import Any, ClassVar, Literal, TypeVar

import msgspec

from tokenweir.errors import (
    RequestError,
    SetupError,
    UpstreamError,
)
from tokenweir.model.files import ModelFiles
from tokenweir.model.ids import encode_json
from tokenweir.model.images import Vision
from tokenweir.model.source import NAME_THE_MODEL
from tokenweir.model.template import ChatTemplate
from tokenweir.upstream.endpoint import QUERY_SECONDS, Endpoint
from tokenweir.upstream.interface import Leg, LegRequest, TokenLogprobs
from tokenweir.upstream.refusals import BAD_REQUEST_STATUSES, ServerError, failure_of, is_not_loaded, refusal_of
from tokenweir.upstream.stream import EventReader, EventStream
from tokenweir.upstream.transport import UpstreamResponse
from tokenweir.upstream.tuning import PROBE_CHATS, ProbeChat, ServerPrompt, Tuning
from tokenweir.waiting import in_worker

T = TypeVar("T")

_UNABLE = re.compile(r"not support|is-embedding|not compatible", re.IGNORECASE)
_ABOUT_DIMENSIONS = re.compile(r"dimension|matryoshka", re.IGNORECASE)
_TOO_LARGE = re.compile(r"too large to process")  # llama.cpp calls that a 500
Eviction = Literal["none", "idle", "any"]  # which other models a server may unload to make room for one
ROUTED_EMBEDDING_FIELDS = frozenset({"input", "encoding_format", "dimensions"})
MANY_IMAGES = 1_000_000  # for a server that states no limit


class ListedModel(msgspec.Struct):
    """An entry of a server's `/v1/models`."""

    id: str
    owned_by: str | None = None
    root: str | None = None
    parent: str | None = None
    max_model_len: int | None = None
    context_window: int | None = None
    meta: dict[str, Any] | None = None
    aliases: list[str] | None = None
    status: Any = None


class ModelList(msgspec.Struct):
    data: list[ListedModel]


@dataclass(frozen=True)
class ModelCard:
    """A model as a server describes it. Two cards that differ may be of different models."""

    name: str
    source: str | None = None  # the hub id or folder of its tokenizer
    context_length: int | None = None
    is_adapter: bool = False
    aliases: tuple[str, ...] = ()  # other names that the server takes for it
    is_routed: bool = False  # there is a router in between
    is_dormant: bool = field(default=False, compare=False)  # any question about it would make the server load it
    ranks: int = 1
    tuning: Tuning = field(default_factory=Tuning)
    is_unsettled: bool = False  # a trial had no clear result, and is to be made again
    refuses_min_p: bool = False
    fingerprint: str = ""  # whatever else tells its files apart, where it has no `source`
    vision: Vision = field(default_factory=Vision)
    image_marker: str = ""  # what the server wants in an image's place, if not the model's own placeholder
    props: Mapping[str, Any] | None = field(default=None, compare=False, repr=False)  # llama-server's own `/props`


class Tokenized(msgspec.Struct):
    """The answer of a server's `/tokenize`."""

    tokens: list[int]


class RemoteUpstream(ABC):
    """One model on a server that is reached over HTTP."""

    kind: ClassVar[str]
    route: ClassVar[str]
    features: ClassVar[frozenset[str]] = frozenset()
    constraint_advice: ClassVar[str] = "Check that it is a recent version, and was started with its tokenizer"
    template_advice: ClassVar[str] = "Set its template and switches as `chat_template` and `chat_template_kwargs`"
    stream_headers: ClassVar[Mapping[str, str]] = {}
    halt_seconds: ClassVar[float] = 0
    dropped_fields: ClassVar[frozenset[str]] = frozenset()
    # It is described again so often, since a router can replace it with no gap that a health check would see.
    rounds_between_reviews: ClassVar[int] = 12

    def __init__(self, endpoint: Endpoint, card: ModelCard, files: ModelFiles) -> None:
        self.endpoint = endpoint
        self.card = card
        self.vocabulary = files.vocabulary
        tuning = card.tuning
        self.sampling_defaults = dict(tuning.sampling)
        self.default_max_tokens = tuning.max_tokens
        if not tuning.hides_model_defaults:
            self.sampling_defaults = {**files.sampling_defaults, **tuning.sampling}
            self.default_max_tokens = tuning.max_tokens or files.max_new_tokens

    @classmethod
    async def check_health(cls, endpoint: Endpoint) -> None:
        """Raises `UpstreamError` unless the server is healthy."""
        await endpoint.ask("/health", bytes)

    @classmethod
    async def check_generates(cls, endpoint: Endpoint) -> None:
        """The same, by a dearer check, for a server that passes the usual one and yet is silent or turns all away."""
        return

    @classmethod
    def card_of(cls, entry: ListedModel, base: ListedModel) -> ModelCard:
        """`base` is the model that an adapter is for, since the adapter's own root holds only its weights."""
        return ModelCard(entry.id, base.root, base.max_model_len, is_adapter=bool(entry.parent))

    @classmethod
    async def describe(cls, endpoint: Endpoint, card: ModelCard) -> ModelCard:
        """Fill in what the list of models leaves out. It is asked again and again, so it gives the model no work."""
        return card

    @classmethod
    async def probe(cls, endpoint: Endpoint, card: ModelCard) -> ModelCard:
        """Fill in what can be had only by making the model work, or by waking it."""
        return card

    @classmethod
    async def may_load(cls, endpoint: Endpoint, card: ModelCard, eviction: Eviction) -> bool:
        """Whether the server can load a dormant model without unloading another that has to stay."""
        return True

    @classmethod
    def spare_template(cls, card: ModelCard) -> str | None:
        """The template for a model whose files have none."""
        return card.tuning.template

    @classmethod
    def relay(cls, endpoint: Endpoint, card: ModelCard) -> "Relay":
        return Relay(endpoint, card.name, cls.kind)

    @classmethod
    async def try_images(cls, endpoint: Endpoint, card: ModelCard) -> ModelCard:
        """Fill in the `vision` that only a trial shows. It is asked only where the prompt has a place for an image."""
        return card

    @classmethod
    def fetch_files(cls, endpoints: Callable[[], list[Endpoint]], card: ModelCard, template: Path | None) -> ModelFiles:
        """The files of a model whose card has no `source`, from the server itself. Blocks."""
        raise SetupError(f"{endpoints()[0].label} does not name its tokenizer: {NAME_THE_MODEL}")

    @property
    def context_length(self) -> int | None:
        return self.card.context_length

    @property
    def vision(self) -> Vision:
        return self.card.vision

    async def is_awake(self) -> bool:
        return True  # a server that its operator has put to sleep turns a request away, and stays asleep

    @property
    def ranks(self) -> int:
        return self.card.ranks

    def template(self, named_tokens: Mapping[str, str]) -> ChatTemplate | None:
        """The server's own, if it tells it."""
        tuning = self.card.tuning
        if tuning.template is None:
            return None
        return ChatTemplate(tuning.template, named_tokens, tuning.tool_template)

    def needs_whole_characters(self, leg: Leg) -> bool:
        return False

    def passages(self, leg: Leg, placeholders: Sequence[str] = ()) -> Iterator[str]:
        """The prompt's text before, between and after its images, for a server that wants text or makes it.

        Such a server takes a control token's spelling for the token. So where ordinary tokens spell one, or one of the
        `placeholders`, a space of no width goes into it.
        """
        vocabulary = self.vocabulary
        edges = [0, *(edge for slot in leg.images for edge in (slot.start, slot.stop)), len(leg.prompt)]
        for start, stop in zip(edges[::2], edges[1::2], strict=True):
            texts = []
            for are_controls, ids in groupby(leg.prompt[start:stop], vocabulary.controls.__contains__):
                text = vocabulary.spell(list(ids))
                if not are_controls:
                    text = vocabulary.defused(text, placeholders)
                texts.append(text)
            yield "".join(texts)

    async def score(self, prompt: Sequence[int], count: int, salt: str | None) -> list[TokenLogprobs]:
        raise RequestError(f"`prompt_logprobs` cannot be honoured by {self.kind}", param="prompt_logprobs")

    async def ask_whole(self, route: str, body: dict[str, Any], shape: type[T]) -> T:
        try:
            return msgspec.json.decode(await post(self.endpoint, route, body), type=shape)
        except ServerError as error:
            raise self.explain(error, Leg((), 1), has_begun=False) from None
        except msgspec.DecodeError as error:
            raise UpstreamError("the model server's answer is of an unknown form", str(error)) from None

    def route_for(self, leg: Leg) -> str:
        return self.route

    def headers_for(self, leg: Leg) -> Mapping[str, str]:
        return {**leg.headers, **self.stream_headers}

    @abstractmethod
    def body(self, leg: Leg) -> dict[str, Any]: ...

    @abstractmethod
    def reader(self, leg: Leg) -> EventReader: ...

    def tokenize_body(self, text: str) -> dict[str, Any]:
        return {"model": self.card.name, "prompt": text, "add_special_tokens": False}

    async def tokenize(self, text: str) -> list[int] | None:
        """The server's own ids for a text, if it tells them."""
        answer = await self.endpoint.ask("/tokenize", Tokenized, self.tokenize_body(text))
        if answer is None:
            return None
        return answer.tokens

    def request(self, leg: Leg) -> LegRequest:
        return EventStream(self, leg)

    async def send(self, leg: Leg, consume: Callable[[bytes], T | None]) -> tuple[UpstreamResponse, T | None]:
        if leg.images:  # megabytes of base64
            content = await in_worker(None, lambda: encode_json(self.body(leg)))
        else:
            content = encode_json(self.body(leg))
        return await self.endpoint.stream(self.route_for(leg), content, self.headers_for(leg), consume)

    def second_try(self, leg: Leg, refusal: RequestError) -> Leg | None:
        """The leg to send at once in place of one that was refused, if that would help."""
        return None

    def status_of(self, error: ServerError) -> int:
        """The HTTP status that an error amounts to. Some servers give none, or a wrong one."""
        return error.status or 500

    def explain(self, error: ServerError, leg: Leg, has_begun: bool) -> RequestError:
        """Whose fault an error is. Once a token has come, the request was evidently good."""
        if has_begun:
            return failure_of(error, 500)
        status = self.status_of(error)
        if status in BAD_REQUEST_STATUSES:
            return refusal_of(error, leg)
        return failure_of(error, status)


async def tokenized_chats(endpoint: Endpoint, model: str) -> dict[ProbeChat, ServerPrompt]:
    """The server's own prompts, from a `/tokenize` that takes messages."""
    prompts: dict[ProbeChat, ServerPrompt] = {}
    for chat in PROBE_CHATS:
        answer = await endpoint.try_asking("/tokenize", Tokenized, chat.body(model))
        if answer and answer.tokens:
            prompts[chat] = answer.tokens
        elif not prompts:
            break
    return prompts


async def post(endpoint: Endpoint, route: str, body: object, headers: Mapping[str, str] = {}) -> bytes:
    """A whole answer, however long it takes. Raises `ServerError` for one that is no success."""
    response = await endpoint.fetch(route, body, patience=None, headers=headers)
    if not response.is_success:
        raise ServerError.of(response)
    return response.content


@dataclass(frozen=True)
class Relay:
    """One model on one server, for the requests that are passed on whole. Those need none of the model's files."""

    endpoint: Endpoint
    name: str
    kind: str  # of the server
    kept_fields: Mapping[str, frozenset[str]] = field(default_factory=dict)  # by route, where a router drops the rest

    async def ask(self, route: str, ability: str, body: Mapping[str, Any], headers: Mapping[str, str] = {}) -> bytes:
        try:
            return await post(self.endpoint, route, self.body(route, body), headers)
        except ServerError as error:
            status = error.status or 500
            if status == 400 and is_not_loaded(error):
                raise failure_of(error, 404) from None
            if status < 500 and "dimensions" in body and _ABOUT_DIMENSIONS.search(str(error)):
                raise RequestError(f"the model server refused `dimensions`: {error}", param="dimensions") from None
            if status in (404, 405, 501) or _UNABLE.search(str(error)):
                raise RequestError(f"this model cannot {ability}. Its server says: {error}", param="model") from None
            if status in BAD_REQUEST_STATUSES or _TOO_LARGE.search(str(error)):
                raise RequestError(f"the model server refused the request: {error}", code="upstream_error") from None
            raise failure_of(error, status) from None

    def body(self, route: str, given: Mapping[str, Any]) -> dict[str, Any]:
        for name in given:
            if name not in self.kept_fields.get(route, given):
                raise RequestError(f"`{name}` cannot be honoured: the model's router would drop it", param=name)
        return {**given, "model": self.name}

    async def only_embeds(self) -> bool:
        """Whether a model that cannot chat is of use all the same."""
        for route, body in (("/v1/embeddings", {"input": "a"}), ("/v1/rerank", {"query": "a", "documents": ["a"]})):
            with suppress(RequestError, TimeoutError):
                async with asyncio.timeout(QUERY_SECONDS):
                    return bool(await self.ask(route, "", body))
        return False
