"""An HTTP/1.1 transport for httpx that costs little per read. httpcore's spends more on a token than all the rest.

A body can be iterated like any other. It can also be pumped: the socket's read callback then hands the bytes straight
to their consumer, and no task is woken for them.
"""

import asyncio
import ssl
from collections import defaultdict
from collections.abc import AsyncIterator, Callable
from functools import cached_property
from typing import Any, TypeVar, cast

import httptools
import httpx

T = TypeVar("T")

IDLE_SECONDS = 4.0  # vLLM closes an idle connection after 5
LAST_BYTES_SECONDS = 1.0
MAX_UNREAD = 65_536

_Origin = tuple[str, str, int]


class _Connection(asyncio.Protocol):
    """A socket that serves one request at a time. It stops reading while its consumer is behind."""

    def __init__(self) -> None:
        self.is_open = True
        self.timer: asyncio.TimerHandle | None = None
        self._loop = asyncio.get_running_loop()
        self._chunks: list[bytes] = []
        self.on_body = self._chunks.append
        self._parser = httptools.HttpResponseParser(self)
        self._expect_response()

    def _expect_response(self) -> None:
        self.status = 0
        self.headers: list[tuple[bytes, bytes]] = []
        self.has_answered = False
        self.is_complete = False
        self.is_reusable = False
        self._waiter: asyncio.Future[Any] | None = None
        self._consume: Callable[[bytes], Any] | None = None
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
            return
        self._unread += len(data)
        if self._unread > MAX_UNREAD and self.is_open:
            self._transport.pause_reading()

    def connection_lost(self, exc: Exception | None) -> None:
        is_framed = any(name.lower() in (b"content-length", b"transfer-encoding") for name, _ in self.headers)
        self.is_complete |= bool(self.status and self.is_open and not is_framed and exc is None)
        self.is_open = False
        if self._waiter:
            self._hand_over(self._waiter)

    def on_message_begin(self) -> None:
        self.headers = []
        self.has_answered = True

    def on_header(self, name: bytes, value: bytes) -> None:
        self.headers.append((name, value))

    def on_headers_complete(self) -> None:
        status = self._parser.get_status_code()
        if status >= 200:
            self.status = status
            self._wake(None)

    def on_message_complete(self) -> None:
        self.is_complete = bool(self.status)
        self.is_reusable = self.is_complete and self._parser.should_keep_alive()

    async def ask(self, head: bytes, content: bytes) -> None:
        """Send a request, and wait for the head of the response."""
        self._expect_response()
        if self.is_open and not self._transport.is_closing():
            self._transport.writelines((head, content))
        await self.pump(bytes)

    def pump(self, consume: Callable[[bytes], T | None]) -> "asyncio.Future[T | None]":
        """Feed the body to `consume` until that returns something. The future has that, or None at the body's end."""
        waiter = self._waiter = self._loop.create_future()
        self._consume = consume
        if self._unread > MAX_UNREAD and self.is_open:
            self._transport.resume_reading()
        self._unread = 0
        self._hand_over(waiter)
        return waiter

    def close(self) -> None:
        self.is_open = False
        self._consume = None
        self._transport.abort()

    def _hand_over(self, waiter: "asyncio.Future[Any]") -> None:
        if self._chunks and self._consume and not waiter.done():
            data = b"".join(self._chunks)
            self._chunks.clear()
            try:
                result = self._consume(data)
            except Exception as error:  # it belongs to the task that waits, not to the event loop
                return self._wake(error)
            if result is not None:
                return self._wake(result)
        if self.is_complete:
            return self._wake(None)
        if not self.is_open:
            return self._wake(httpx.ReadError(self._problem))
        return None

    def _wake(self, result: object) -> None:
        waiter = self._waiter
        self._waiter = self._consume = None
        if waiter is None or waiter.done():
            return
        if isinstance(result, Exception):
            waiter.set_exception(result)
        else:
            waiter.set_result(result)


class _Body(httpx.AsyncByteStream):
    """A response's body. `idle` is the pool to which its connection returns, if it may be used again."""

    def __init__(self, connection: _Connection, idle: list[_Connection] | None, timeout: float | None) -> None:
        self.connection = connection
        self._idle = idle
        self._timeout = timeout
        self._is_released = False

    async def __aiter__(self) -> AsyncIterator[bytes]:
        while data := await self._read():
            yield data

    async def _read(self) -> bytes | None:
        try:
            async with asyncio.timeout(self._timeout):
                return await self.connection.pump(bytes)
        except TimeoutError:
            raise httpx.ReadTimeout("timed out reading the answer") from None

    async def aclose(self) -> None:
        """Closing a body before its end closes the socket, which is how a server is told to stop."""
        if not self._is_released:
            self.release(patience=0)

    def release(self, patience: float) -> None:
        """Give the connection back once the body has ended, and close it if that takes too long."""
        self._is_released = True
        connection = self.connection
        if self._idle is None or not (patience or connection.is_complete):
            connection.close()
            return
        ending = connection.pump(lambda _: None)
        if ending.done():
            self._keep(ending)
        else:
            connection.timer = asyncio.get_running_loop().call_later(patience, connection.close)
            ending.add_done_callback(self._keep)

    def _keep(self, ending: "asyncio.Future[None]") -> None:
        connection = self.connection
        if connection.timer:
            connection.timer.cancel()
        if ending.exception() or self._idle is None or not (connection.is_open and connection.is_reusable):
            connection.close()
            return
        self._idle.append(connection)
        connection.timer = asyncio.get_running_loop().call_later(IDLE_SECONDS, _expire, self._idle, connection)


def _expire(idle: list[_Connection], connection: _Connection) -> None:
    idle.remove(connection)
    connection.close()


async def pump(response: httpx.Response, consume: Callable[[bytes], T | None]) -> T | None:
    """Feed a streamed body to `consume` until that returns something, which is returned. At the body's end, None is."""
    return await cast(_Body, response.stream).connection.pump(consume)


def let_finish(response: httpx.Response) -> None:
    """All that was wanted of a body has been read. Its last bytes are on their way, and worth a connection."""
    cast(_Body, response.stream).release(LAST_BYTES_SECONDS)


class Transport(httpx.AsyncBaseTransport):
    """A pool that opens as many connections as there are requests."""

    def __init__(self) -> None:
        self._idle: defaultdict[_Origin, list[_Connection]] = defaultdict(list)

    @cached_property
    def _tls(self) -> ssl.SSLContext:
        return httpx.create_ssl_context()

    async def handle_async_request(self, request: httpx.Request) -> httpx.Response:
        url = request.url
        origin = url.scheme, url.raw_host.decode(), url.port or (443 if url.scheme == "https" else 80)
        if reused := self._take_idle(origin):
            try:
                return await self._ask(reused, origin, request)
            except httpx.ReadError:
                # The server may have closed it just as it was taken. That cannot be so of a new connection.
                if reused.has_answered:
                    raise
        return await self._ask(await self._connect(origin, request), origin, request)

    async def aclose(self) -> None:
        for origin in self._idle:
            while connection := self._take_idle(origin):
                connection.close()

    async def _ask(self, connection: _Connection, origin: _Origin, request: httpx.Request) -> httpx.Response:
        headers = request.headers.raw
        first_line = b"%s %s HTTP/1.1" % (request.method.encode(), request.url.raw_path)
        head = b"\r\n".join([first_line, *map(b": ".join, headers), b"", b""])
        timeout = request.extensions.get("timeout", {}).get("read")
        try:
            async with asyncio.timeout(timeout):
                await connection.ask(head, await request.aread())
        except BaseException as error:
            connection.close()
            if isinstance(error, TimeoutError):
                raise httpx.ReadTimeout("timed out waiting for an answer") from None
            raise
        idle = None if (b"Connection", b"close") in headers else self._idle[origin]
        return httpx.Response(connection.status, headers=connection.headers, stream=_Body(connection, idle, timeout))

    def _take_idle(self, origin: _Origin) -> _Connection | None:
        idle = self._idle[origin]
        while idle:
            connection = idle.pop()
            if connection.timer:
                connection.timer.cancel()
            if connection.is_open:
                return connection
        return None

    async def _connect(self, origin: _Origin, request: httpx.Request) -> _Connection:
        scheme, host, port = origin
        tls = self._tls if scheme == "https" else None
        name = request.extensions.get("sni_hostname", host) if tls else None
        try:
            async with asyncio.timeout(request.extensions.get("timeout", {}).get("connect")):
                loop = asyncio.get_running_loop()
                _, connection = await loop.create_connection(_Connection, host, port, ssl=tls, server_hostname=name)
                return connection
        except TimeoutError:
            raise httpx.ConnectTimeout("timed out connecting") from None
        except OSError as error:
            raise httpx.ConnectError(str(error)) from error
