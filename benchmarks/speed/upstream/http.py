"""Just enough of an HTTP/1.1 server to pass for a model server."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, ClassVar

import httptools
import msgspec

from benchmarks.speed import HOST
from benchmarks.speed.model import CONTEXT_LENGTH, NAME, Model
from benchmarks.speed.upstream.engine import Stream

RELAYED_ROUTE = "/v1/chat/completions"  # the relay passes the client's request on as it is
STREAM_HEAD = b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\nTransfer-Encoding: chunked\r\n\r\n"


def _chunk(data: bytes) -> bytes:
    return b"%x\r\n%b\r\n" % (len(data), data)


STREAM_END = _chunk(b"data: [DONE]\n\n") + _chunk(b"")


def event(payload: object) -> bytes:
    """A server-sent event, in an HTTP chunk of its own."""
    return _chunk(b"data: %b\n\n" % msgspec.json.encode(payload))


class HttpWire(ABC):
    owner: ClassVar[str]
    route: ClassVar[str]

    @abstractmethod
    def opening(self, request: bytes) -> bytes:
        """The events that come before the first token."""

    def pages(self, model: Model) -> dict[str, Any]:
        """What a gateway may ask about the server, by route."""
        card = {"id": NAME, "owned_by": self.owner, "root": str(model.folder), "max_model_len": CONTEXT_LENGTH}
        return {"/v1/models": {"object": "list", "data": [card]}, "/health": {}}

    async def listen(self, model: Model, admit: Callable[[Stream], None]) -> tuple[asyncio.Server, str]:
        pages, loop = self.pages(model), asyncio.get_running_loop()
        server = await loop.create_server(lambda: _Connection(self, pages, admit), HOST, 0, backlog=4096)
        return server, f"http://{HOST}:{server.sockets[0].getsockname()[1]}"


class _Connection(asyncio.Protocol):
    def __init__(self, wire: HttpWire, pages: dict[str, Any], admit: Callable[[Stream], None]) -> None:
        self._wire, self._pages, self._admit = wire, pages, admit
        self._parser = httptools.HttpRequestParser(self)

    def connection_made(self, transport: asyncio.Transport) -> None:
        self._transport = transport

    def data_received(self, data: bytes) -> None:
        self._parser.feed_data(data)

    def on_message_begin(self) -> None:
        self._route = ""
        self._body: list[bytes] = []

    def on_url(self, url: bytes) -> None:
        self._route += url.decode()

    def on_body(self, body: bytes) -> None:
        self._body.append(body)

    def on_message_complete(self) -> None:
        if self._route in (self._wire.route, RELAYED_ROUTE):
            self._unsent = STREAM_HEAD + self._wire.opening(b"".join(self._body))
            self._admit(self)
        elif self._route in self._pages:
            self._answer(b"200 OK", self._pages[self._route])
        else:
            self._answer(b"404 Not Found", {})

    def send(self, events: bytes, *, last: bool) -> None:
        if not self._transport.is_closing():
            self._transport.write(self._unsent + events + (STREAM_END if last else b""))
        self._unsent = b""

    def _answer(self, status: bytes, page: object) -> None:
        body = msgspec.json.encode(page)
        head = b"HTTP/1.1 %b\r\nContent-Type: application/json\r\nContent-Length: %d\r\n\r\n" % (status, len(body))
        self._transport.write(head + body)
