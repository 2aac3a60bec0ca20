"""An HTTP/1.1 transport for httpx that costs little per read. httpcore's spends more on a token than all the rest."""

import asyncio
import ssl
from collections import defaultdict
from collections.abc import AsyncIterator
from functools import cached_property
from typing import Self, cast

import httptools
import httpx

IDLE_SECONDS = 4.0  # vLLM closes an idle connection after 5
MAX_UNREAD = 65_536

_Origin = tuple[str, str, int]


class _Connection(asyncio.Protocol):
    """Serves one exchange at a time, and is the iterator over its body. It stops reading while its reader is behind."""

    def __init__(self) -> None:
        self.is_open = True
        self.expiry: asyncio.TimerHandle | None = None
        self._loop = asyncio.get_running_loop()
        self._chunks: list[bytes] = []
        self.on_body = self._chunks.append
        self._parser = httptools.HttpResponseParser(self)
        self._expect_response()

    def _expect_response(self) -> None:
        self.status = 0
        self.headers: list[tuple[bytes, bytes]] = []
        self.is_reusable = self._is_complete = False
        self._waiter: asyncio.Future[bytes] | None = None
        self._unread = 0
        self._problem = "the connection was closed"

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)

    def data_received(self, data: bytes) -> None:
        try:
            self._parser.feed_data(data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade) as error:
            self._problem = f"the answer is not HTTP: {error}"
            self.close()
        if self._waiter:
            self._hand_over(self._waiter)
        else:
            self._unread += len(data)
            if self._unread > MAX_UNREAD and self.is_open:
                self._transport.pause_reading()

    def connection_lost(self, exc: Exception | None) -> None:
        is_framed = any(name.lower() in (b"content-length", b"transfer-encoding") for name, _ in self.headers)
        self._is_complete |= bool(self.status and self.is_open and not is_framed and exc is None)
        self.is_open = False
        if self._waiter:
            self._hand_over(self._waiter)

    def on_message_begin(self) -> None:
        self.headers = []

    def on_header(self, name: bytes, value: bytes) -> None:
        self.headers.append((name, value))

    def on_headers_complete(self) -> None:
        if (status := self._parser.get_status_code()) >= 200:
            self.status = status
            waiter, self._waiter = self._waiter, None
            if waiter and not waiter.done():
                waiter.set_result(b"")

    def on_message_complete(self) -> None:
        self._is_complete = bool(self.status)
        self.is_reusable = self._is_complete and self._parser.should_keep_alive()

    async def exchange(self, message: bytes) -> None:
        """Send a request, and wait for the head of the response."""
        self._expect_response()
        if self.is_open and not self._transport.is_closing():
            self._transport.write(message)
        await anext(self)

    def __aiter__(self) -> Self:
        return self

    def __anext__(self) -> "asyncio.Future[bytes]":
        self._waiter = waiter = self._loop.create_future()
        if self._unread or self._is_complete or not self.is_open:
            self._hand_over(waiter)
            self.discard_unread()
        return waiter

    def discard_unread(self) -> None:
        self._chunks.clear()
        if self._unread > MAX_UNREAD and self.is_open:
            self._transport.resume_reading()
        self._unread = 0

    def close(self) -> None:
        self.is_open = False
        self._transport.abort()

    def _hand_over(self, waiter: "asyncio.Future[bytes]") -> None:
        if waiter.done():  # cancelled
            pass
        elif self._chunks:
            waiter.set_result(b"".join(self._chunks))
            self._chunks.clear()
        elif self._is_complete:
            waiter.set_exception(StopAsyncIteration)
        elif not self.is_open:
            waiter.set_exception(httpx.ReadError(self._problem))
        else:
            return
        self._waiter = None


class _Body(httpx.AsyncByteStream):
    def __init__(self, connection: _Connection, idle: list[_Connection] | None, timeout: float | None) -> None:
        self._connection, self._idle, self._timeout = connection, idle, timeout

    def __aiter__(self) -> AsyncIterator[bytes]:
        return self._connection if self._timeout is None else self._timed()

    async def _timed(self) -> AsyncIterator[bytes]:
        try:
            while data := await asyncio.wait_for(anext(self._connection, b""), self._timeout):
                yield data
        except TimeoutError:
            raise httpx.ReadTimeout("timed out reading the answer") from None

    async def aclose(self) -> None:
        connection, idle = self._connection, self._idle
        if idle is None or not (connection.is_open and connection.is_reusable):
            connection.close()
            return
        connection.discard_unread()
        idle.append(connection)
        connection.expiry = asyncio.get_running_loop().call_later(IDLE_SECONDS, _expire, idle, connection)


def _expire(idle: list[_Connection], connection: _Connection) -> None:
    idle.remove(connection)
    connection.close()


class Transport(httpx.AsyncBaseTransport):
    """Opens as many connections as there are requests."""

    def __init__(self) -> None:
        self._idle: defaultdict[_Origin, list[_Connection]] = defaultdict(list)

    @cached_property
    def _tls(self) -> ssl.SSLContext:
        return httpx.create_ssl_context()

    async def handle_async_request(self, request: httpx.Request) -> httpx.Response:
        url, timeouts = request.url, request.extensions.get("timeout", {})
        origin = url.scheme, url.raw_host.decode(), url.port or (443 if url.scheme == "https" else 80)
        headers, read_timeout = request.headers.raw, timeouts.get("read")
        head = [b"%s %s HTTP/1.1" % (request.method.encode(), url.raw_path), *map(b": ".join, headers)]
        message = b"\r\n".join([*head, b"", await request.aread()])
        while True:
            reused = self._take_idle(origin)
            connection = reused or await self._connect(origin, request, timeouts.get("connect"))
            try:
                await asyncio.wait_for(connection.exchange(message), read_timeout)
            except BaseException as error:
                connection.close()
                if isinstance(error, TimeoutError):
                    raise httpx.ReadTimeout("timed out waiting for an answer") from None
                if not (reused and isinstance(error, httpx.ReadError)):  # else the server closed it while it was idle
                    raise
            else:
                idle = None if (b"Connection", b"close") in headers else self._idle[origin]
                body = _Body(connection, idle, read_timeout)
                return httpx.Response(connection.status, headers=connection.headers, stream=body)

    async def aclose(self) -> None:
        for origin in self._idle:
            while connection := self._take_idle(origin):
                connection.close()

    def _take_idle(self, origin: _Origin) -> _Connection | None:
        idle = self._idle[origin]
        while idle:
            connection = idle.pop()
            if connection.expiry:
                connection.expiry.cancel()
            if connection.is_open:
                return connection
        return None

    async def _connect(self, origin: _Origin, request: httpx.Request, timeout: float | None) -> _Connection:
        scheme, host, port = origin
        tls = self._tls if scheme == "https" else None
        name = request.extensions.get("sni_hostname", host) if tls else None
        try:
            async with asyncio.timeout(timeout):
                loop = asyncio.get_running_loop()
                return (await loop.create_connection(_Connection, host, port, ssl=tls, server_hostname=name))[1]
        except TimeoutError:
            raise httpx.ConnectTimeout("timed out connecting") from None
        except OSError as error:
            raise httpx.ConnectError(str(error)) from error
