"""What all model servers over HTTP share: how they are examined, and a POST that is answered with JSON events.

Each kind of server is a subclass of `RemoteUpstream`. Its class methods examine a server, and an instance serves one
model on it.
"""

import asyncio
import re
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import groupby
from pathlib import Path
from typing import Any, ClassVar, Generic, TypeVar

import httpx
import msgspec

from tokenweir.errors import (
    ConstraintRefusedError,
    ContextOverflowError,
    ImageRefusedError,
    RequestError,
    SetupError,
    UpstreamError,
)
from tokenweir.model.files import ModelFiles
from tokenweir.model.ids import encode_json
from tokenweir.model.images import Vision
from tokenweir.model.source import NAME_THE_MODEL
from tokenweir.model.vocabulary import Vocabulary
from tokenweir.upstream.endpoint import QUERY_SECONDS, Endpoint
from tokenweir.upstream.interface import Batch, Leg, TokenLogprobs
from tokenweir.upstream.transport import Answer
from tokenweir.waiting import in_worker

T = TypeVar("T")

MAX_EVENT_BYTES = 1 << 27
LAST_BYTES_SECONDS = 1.0
_WITHOUT_DATA = (b":", b"\r", b"event:", b"id:", b"retry:")
_OVERFLOW = re.compile(r"maximum (context|model) length|exceeds the available context|longer than the model's context")
_ABOUT_IMAGES = re.compile(r"image|bitmap|multimodal|media", re.IGNORECASE)
_IMAGE_LIMIT = re.compile(r"at most (\d+) image|exceeds limit (\d+)", re.IGNORECASE)
_UNABLE = re.compile(r"not support|is-embedding|not compatible", re.IGNORECASE)
_TOO_LARGE = re.compile(r"too large to process")  # llama.cpp calls that a 500
MANY_IMAGES = 1_000_000  # for a server that states no limit
_RETRY_AFTER = re.compile(r"[\w ,:]{1,40}", re.ASCII)  # seconds, or a date


class ListedModel(msgspec.Struct):
    """An entry of a server's `/v1/models`."""

    id: str
    owned_by: str | None = None
    root: str | None = None
    parent: str | None = None
    max_model_len: int | None = None
    meta: dict[str, Any] | None = None
    status: Any = None


@dataclass(frozen=True)
class ModelCard:
    """A model as a server describes it. Two cards that differ may be of different models."""

    name: str
    source: str | None = None  # the hub id or folder of its tokenizer
    context_length: int | None = None
    is_adapter: bool = False
    is_dormant: bool = False  # any question about it would make the server load it
    fingerprint: str = ""  # whatever else tells its files apart, where it has no `source`
    vision: Vision = field(default_factory=Vision)
    image_marker: str = ""  # what the server wants in an image's place, if not the model's own placeholder


class Tokenized(msgspec.Struct):
    """The answer of a server's `/tokenize`."""

    tokens: list[int]


class ServerError(Exception):
    """What a server said had gone wrong, in whichever shape. Its `status` is None if the server gave none."""

    def __init__(self, error: Any, status: int | None = None, retry_after: str = "") -> None:
        details = error if isinstance(error, dict) else {"message": error}
        super().__init__(str(details.get("message") or details.get("detail") or error)[:1000])
        code = details.get("code") or details.get("status_code")
        self.status = code if status in (None, 500) and isinstance(code, int) else status
        self.retry_after = retry_after if _RETRY_AFTER.fullmatch(retry_after) else None

    @classmethod
    def of(cls, response: httpx.Response) -> "ServerError":
        """The error in a response that has been read."""
        try:
            answer = response.json()
        except ValueError:
            answer = response.text or response.reason_phrase
        error = answer.get("error", answer) if isinstance(answer, dict) else answer
        return cls(error, response.status_code, response.headers.get("retry-after", ""))


class EventReader(ABC):
    """Reads the events of one leg."""

    @abstractmethod
    def read(self, events: list[bytes], batch: Batch) -> None:
        """Add what the events hold to the batch, and set its `finish` once nothing more is to come."""

    def end(self, batch: Batch) -> None:  # noqa: B027
        """Add what was kept back, since the stream is over."""


class RemoteUpstream(ABC):
    """One model on a server that is reached over HTTP."""

    kind: ClassVar[str]
    route: ClassVar[str]
    extensions: ClassVar[frozenset[str]] = frozenset()
    own_sampling_fields: ClassVar[frozenset[str]] = frozenset()  # none changes the wire or reaches the server's files
    constraint_advice: ClassVar[str] = "Check that it is a recent version, and was started with its tokenizer"
    stream_headers: ClassVar[Mapping[str, str]] = {}

    def __init__(self, endpoint: Endpoint, card: ModelCard, vocabulary: Vocabulary) -> None:
        self.endpoint = endpoint
        self.card = card
        self.vocabulary = vocabulary

    @classmethod
    async def check_health(cls, endpoint: Endpoint) -> None:
        """Raises `UpstreamError` unless the server is healthy."""
        await endpoint.ask("/health", bytes)

    @classmethod
    def card_of(cls, entry: ListedModel, base: ListedModel) -> ModelCard:
        """`base` is the model that an adapter is for, since the adapter's own root holds only its weights."""
        return ModelCard(entry.id, base.root, base.max_model_len, is_adapter=bool(entry.parent))

    @classmethod
    async def describe(cls, endpoint: Endpoint, card: ModelCard) -> ModelCard:
        """Fill in what the list of models leaves out."""
        return card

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

    def own_fields(self, leg: Leg) -> dict[str, Any]:
        return {name: value for name, value in leg.sampling.own_fields.items() if name in self.own_sampling_fields}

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
                text = vocabulary.spell(ids)
                texts.append(text if are_controls else vocabulary.defused(text, placeholders))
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

    @abstractmethod
    def body(self, leg: Leg) -> dict[str, Any]: ...

    @abstractmethod
    def reader(self, leg: Leg) -> EventReader: ...

    def tokenize_body(self, text: str) -> dict[str, Any]:
        return {"model": self.card.name, "prompt": text, "add_special_tokens": False}

    async def tokenize(self, text: str) -> list[int] | None:
        """The server's own ids for a text, if it tells them."""
        answer = await self.endpoint.ask("/tokenize", Tokenized, self.tokenize_body(text))
        return answer.tokens if answer else None

    async def generate(self, leg: Leg, take: Callable[[Batch], T | None]) -> AsyncGenerator[T, None]:
        stream = _EventStream(self.reader(leg), leg.top_logprobs is not None, take)
        try:
            answer, result = await self._open(leg, stream.feed)
            try:
                if not answer.is_success:
                    response = answer.as_response()
                    await response.aread()
                    raise ServerError.of(response)
                while True:
                    if result is None and not stream.is_finished:
                        result = stream.end()
                    if result is not None and result is not _OVER:
                        yield result
                    if stream.fault:
                        raise stream.fault
                    if stream.is_finished:
                        break
                    result = await answer.pump(stream.feed)
            finally:
                # To close the socket is how a server is told to stop. One that has finished is worth a short wait.
                answer.release(LAST_BYTES_SECONDS if stream.is_finished else 0)
        except ServerError as error:
            raise self.explain(error, leg, stream.has_begun) from None
        except httpx.HTTPError as error:
            raise UpstreamError(f"the connection to the model server failed: {error}") from None
        except _UnreadableError as error:
            raise UpstreamError(f"the model server sent an event that cannot be read: {error}") from None
        finally:
            stream.fault = None  # its traceback holds this frame, and with it the prompt

    async def _open(self, leg: Leg, consume: Callable[[bytes], T | None]) -> tuple[Answer, T | None]:
        def encode() -> bytes:
            return encode_json(self.body(leg))

        content = await in_worker(None, encode) if leg.images else encode()
        return await self.endpoint.stream(self.route_for(leg), content, {**leg.headers, **self.stream_headers}, consume)

    def status_of(self, error: ServerError) -> int:
        """The HTTP status that an error amounts to. Some servers give none, or a wrong one."""
        return error.status or 500

    def explain(self, error: ServerError, leg: Leg, has_begun: bool) -> RequestError:
        """Whose fault an error is. Once a token has come, the request was evidently good."""
        status = 500 if has_begun else self.status_of(error)
        if status not in (400, 413, 422):
            return failure_of(error, status)
        if _OVERFLOW.search(str(error)):
            return ContextOverflowError.in_servers_words(str(error))
        if leg.images and _ABOUT_IMAGES.search(str(error)):
            limit = _IMAGE_LIMIT.search(str(error))
            return ImageRefusedError(str(error), int(limit[1] or limit[2]) if limit else None)
        refusal = ConstraintRefusedError if leg.constraint else RequestError
        return refusal(f"the model server refused the request: {error}", code="upstream_error")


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

    async def ask(self, route: str, ability: str, body: Mapping[str, Any], headers: Mapping[str, str] = {}) -> bytes:
        try:
            return await post(self.endpoint, route, {**body, "model": self.name}, headers)
        except ServerError as error:
            status = error.status or 500
            if status in (404, 405, 501) or _UNABLE.search(str(error)):
                raise RequestError(f"this model cannot {ability}. Its server says: {error}", param="model") from None
            if status in (400, 413, 422) or _TOO_LARGE.search(str(error)):
                raise RequestError(f"the model server refused the request: {error}", code="upstream_error") from None
            raise failure_of(error, status) from None

    async def only_embeds(self) -> bool:
        """Whether a model that cannot chat is of use all the same."""
        for route, body in (("/v1/embeddings", {"input": "a"}), ("/v1/rerank", {"query": "a", "documents": ["a"]})):
            with suppress(RequestError, TimeoutError):
                async with asyncio.timeout(QUERY_SECONDS):
                    return bool(await self.ask(route, "", body))
        return False


def failure_of(error: ServerError, status: int) -> RequestError:
    """An error that is not the client's to mend."""
    if status in (404, 429, 503):  # another replica may well have the model, or room
        summary = f"the model server turned the request away with status {status}"
        refusal = UpstreamError(summary, str(error), status=502 if status == 404 else status, is_refusal=True)
        refusal.headers = {"Retry-After": error.retry_after} if error.retry_after else {}
        return refusal
    if 400 <= status < 500:  # such as a wrong key between the gateway and its upstream
        return RequestError(f"the model server refused the request: {error}", status=502, code="upstream_error")
    return UpstreamError(f"the model server failed with status {status}", str(error))


class _UnreadableError(Exception):
    """An event is not what its kind of server sends."""


_OVER: Any = object()  # ends the pumping when the taker has nothing to say


class _EventStream(Generic[T]):
    """A leg's server-sent events, turned into batches for `take`. It runs in the transport's callbacks."""

    def __init__(self, reader: EventReader, with_logprobs: bool, take: Callable[[Batch], T | None]) -> None:
        self.has_begun = False
        self.is_finished = False
        self.fault: Exception | None = None  # raised only once the ids before it have been taken
        self._reader = reader
        self._with_logprobs = with_logprobs
        self._take = take
        self._partial = bytearray()

    def feed(self, data: bytes) -> T | None:
        # Nearly always, a read is one whole event.
        is_one_event = data[:7] == b"data: {" and data.find(b"\n") == len(data) - 2 and data[-1] == 10
        events = [data[6:]] if is_one_event and not self._partial else self._split(data)
        if not events:
            return None
        batch = Batch([], [] if self._with_logprobs else None)
        try:
            self._reader.read(events, batch)
        except (ServerError, ValueError) as error:
            self.fault = error if isinstance(error, ServerError) else _UnreadableError(str(error))
            if not batch.ids:
                return _OVER  # type: ignore[no-any-return]
        if batch.ids:
            self.has_begun = True
        result = self._take(batch)
        if batch.finish or self.fault:
            self.is_finished = bool(batch.finish)
            return _OVER if result is None else result
        return result

    def end(self) -> T | None:
        batch = Batch([])
        self._reader.end(batch)
        if not batch.finish:
            raise UpstreamError("the model server's stream ended with no finish reason")
        self.is_finished = True
        return self._take(batch)

    def _split(self, data: bytes) -> list[bytes]:
        """The data of the events that are now whole. Any stray line is among them, so that it is not overlooked.

        They are split as bytes: U+2028 ends a line of text, but may stand inside an event.
        """
        if self._partial or data[-1:] != b"\n":
            data = self._whole_lines(data)
        events = data[6:-2].split(b"\n\ndata: ")  # as servers write them
        if data[:6] != b"data: " or data[-2:] != b"\n\n" or b"\n" in b"".join(events):
            lines = filter(None, data.split(b"\n"))
            events = [line.removeprefix(b"data:") for line in lines if not line.startswith(_WITHOUT_DATA)]
        if events and len(events[-1]) < 10 and events[-1].strip() == b"[DONE]":
            events.pop()
        return events

    def _whole_lines(self, data: bytes) -> bytes:
        end = data.rfind(b"\n") + 1
        if end:
            lines = b"".join((self._partial, data[:end]))
            self._partial[:] = data[end:]
            return lines
        self._partial += data
        if len(self._partial) > MAX_EVENT_BYTES:
            raise _UnreadableError("it has no end")
        return b""
