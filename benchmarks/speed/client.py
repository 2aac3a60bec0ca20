"""The load client. While the clock runs it only stores bytes; `checks` reads them afterwards."""

import asyncio
import time

import httptools

from benchmarks.speed import HOST, BenchError
from benchmarks.speed.workload import FIRST_WORD

REQUEST_HEAD = b"POST /v1/chat/completions HTTP/1.1\r\nHost: %b\r\nContent-Type: application/json\r\n" % HOST.encode()


class Client(asyncio.Protocol):
    """One kept-alive connection, with one request on it at a time."""

    def __init__(self, api_key: str | None) -> None:
        self._head = REQUEST_HEAD
        if api_key:
            self._head += b"Authorization: Bearer %b\r\n" % api_key.encode()
        self._parser = httptools.HttpResponseParser(self)
        self._done: asyncio.Future[bytes] | None = None

    @classmethod
    async def connect(cls, port: int, api_key: str | None) -> "Client":
        _, client = await asyncio.get_running_loop().create_connection(lambda: cls(api_key), HOST, port)
        return client

    def ask(self, request: bytes) -> asyncio.Future[bytes]:
        """The response's body, once it has ended. Before that, `first_word` gives the seconds until text came."""
        message = b"%bContent-Length: %d\r\n\r\n%b" % (self._head, len(request), request)
        self._done = asyncio.Future()
        self.first_word: asyncio.Future[float] = asyncio.Future()
        self._body = bytearray()
        self.arrivals: list[float] = []
        self._asked_at = time.perf_counter()
        self._transport.write(message)
        return self._done

    @property
    def body(self) -> bytes:
        return bytes(self._body)

    def close(self) -> None:
        if self._done:
            self._done.cancel()
        self._transport.close()

    def connection_made(self, transport: asyncio.Transport) -> None:
        self._transport = transport

    def connection_lost(self, error: Exception | None) -> None:
        self._fail("the connection closed before the reply ended")

    def data_received(self, data: bytes) -> None:
        self.arrivals.append(time.perf_counter())
        if not self.first_word.done() and FIRST_WORD.encode() in data:
            self.first_word.set_result(time.perf_counter() - self._asked_at)
        self._parser.feed_data(data)

    def on_body(self, body: bytes) -> None:
        self._body += body

    def on_message_complete(self) -> None:
        if (status := self._parser.get_status_code()) != 200:
            self._fail(f"HTTP {status}: {self._body[:300].decode(errors='replace')}")
        elif self._done and not self._done.done():
            self._done.set_result(bytes(self._body))

    def _fail(self, reason: str) -> None:
        if self._done and not self._done.done():
            self._done.set_exception(BenchError(reason))
