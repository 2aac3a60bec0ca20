"""What all model servers over HTTP share: a POST that is answered with a stream of JSON events."""

import re
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, cast

import httpx
import msgspec

from tokenweir.errors import ContextOverflowError, RequestError, UpstreamError
from tokenweir.model.vocabulary import Vocabulary
from tokenweir.upstream.endpoint import Endpoint
from tokenweir.upstream.interface import Batch, Leg
from tokenweir.upstream.sse import EventSplitter

_OVERFLOW = re.compile(r"maximum (context|model) length|exceeds the available context|longer than the model's context")


@dataclass(frozen=True)
class ModelCard:
    """A model as a server lists it."""

    name: str
    source: str | None = None  # the hub id or folder of its tokenizer
    context_length: int | None = None
    is_adapter: bool = False
    is_dormant: bool = False  # any question about it would make the server load it


class EventReader(ABC):
    """Reads the events of one leg."""

    @abstractmethod
    def read(self, events: list[bytes], batch: Batch) -> None:
        """Add what the events hold to the batch, and set its `finish` once nothing more is to come."""

    def end(self, batch: Batch) -> None:  # noqa: B027
        """The stream is over."""


class ServerError(Exception):
    """What a server said had gone wrong, in whichever shape."""

    def __init__(self, error: Any, status: int = 500) -> None:
        details = error if isinstance(error, dict) else {"message": error}
        super().__init__(str(details.get("message") or details.get("detail") or error)[:1000])
        code = details.get("code") or details.get("status_code")
        self.status = code if status == 500 and isinstance(code, int) else status


class Tokenized(msgspec.Struct):
    tokens: list[int]


class RemoteUpstream(ABC):
    kind: ClassVar[str]
    route: ClassVar[str]
    health_route: ClassVar[str] = "/health"
    extensions: ClassVar[frozenset[str]] = frozenset()
    needs_whole_characters: ClassVar[bool] = False
    stream_headers: ClassVar[Mapping[str, str]] = {}

    def __init__(self, endpoint: Endpoint, card: ModelCard, vocabulary: Vocabulary) -> None:
        self.endpoint, self.card, self.vocabulary = endpoint, card, vocabulary

    @property
    def context_length(self) -> int | None:
        return self.card.context_length

    @classmethod
    async def describe(cls, endpoint: Endpoint, card: ModelCard) -> ModelCard:
        """Fill in what the list of models leaves out."""
        return card

    @abstractmethod
    def body(self, leg: Leg) -> dict[str, Any]: ...

    @abstractmethod
    def reader(self, leg: Leg) -> EventReader: ...

    def tokenize_body(self, text: str) -> dict[str, Any]:
        return {"model": self.card.name, "prompt": text, "add_special_tokens": False}

    async def tokenize(self, text: str) -> list[int] | None:
        answer = await self.endpoint.ask("/tokenize", Tokenized, self.tokenize_body(text))
        return answer.tokens if answer else None

    async def generate(self, leg: Leg) -> AsyncGenerator[Batch, None]:
        try:
            response = await self._open(leg)
            try:
                reader, splitter = self.reader(leg), EventSplitter()
                async for data in cast(httpx.AsyncByteStream, response.stream):
                    if events := splitter.feed(data):
                        batch = Batch([], None if leg.top_logprobs is None else [])
                        try:
                            reader.read(events, batch)
                        except (ServerError, ValueError):
                            if batch.ids:  # what came before the fault is good
                                yield batch
                            raise
                        yield batch
                        if batch.finish:
                            return
                    if splitter.is_done:
                        break
                reader.end(batch := Batch([]))
                if not batch.finish:
                    raise UpstreamError("the model server's stream ended with no finish reason")
                yield batch
            finally:
                await response.aclose()
        except ServerError as error:
            raise self._explain(error, leg) from error
        except httpx.HTTPError as error:
            raise UpstreamError(f"the connection to the model server failed: {error}") from error
        except ValueError as error:
            raise UpstreamError(f"the model server sent an event that cannot be read: {error}") from error

    async def _open(self, leg: Leg) -> httpx.Response:
        request = self.endpoint.request(
            self.route, msgspec.json.encode(self.body(leg)), {**leg.headers, **self.stream_headers}
        )
        response = await self.endpoint.client.send(request, stream=True)
        if response.is_success:
            return response
        try:
            await response.aread()
            answer = response.json()
        except ValueError:
            answer = response.text or response.reason_phrase
        finally:
            await response.aclose()
        raise ServerError(answer.get("error", answer) if isinstance(answer, dict) else answer, response.status_code)

    def _explain(self, error: ServerError, leg: Leg) -> RequestError:
        if not 400 <= error.status < 500:
            return UpstreamError(f"the model server failed with status {error.status}", str(error))
        if _OVERFLOW.search(str(error)):
            return ContextOverflowError(len(leg.prompt), min(self.context_length or len(leg.prompt), len(leg.prompt)))
        # A wrong key or model name between the gateway and its upstream is not the client's to mend.
        status = {400: 400, 413: 400, 422: 400, 429: 429}.get(error.status, 502)
        return RequestError(f"the model server refused the request: {error}", status=status, code="upstream_error")
