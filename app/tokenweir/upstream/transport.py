"""An HTTP/1.1 transport for httpx that costs little per read. httpcore's spends more on a token than all the rest.

A body can be iterated like any other. It can also be pumped: the event loop's callbacks then hand the bytes straight
to their consumer, and no task is woken for them. A request whose answer is to be pumped goes to a `Target`, which httpx
has spelled once for all such requests.
"""

import asyncio
import ssl
import time
from collections import defaultdict, deque
from collections.abc import AsyncIterator, Callable
from contextlib import suppress
from functools import cached_property, partial
from typing import Any, NamedTuple, TypeVar, cast

import httptools
import httpx

T = TypeVar("T")

IDLE_SECONDS = 4.0  # vLLM closes an idle connection after 5
_EXPIRY_SLACK = 0.1  # seconds, so that the timer does not ring for each of many
MAX_UNREAD = 65_536
_SMALL_READ = 4096
_EVENT_END = b"\n\n"
_EVENT_AND_CHUNK_END = b"\n\n\r\n"

_Origin = tuple[str, str, int]


class Target(NamedTuple):
    """Where a request goes, and how its head starts."""

    origin: _Origin
    tls_name: str
    connect_timeout: float | None
    head: bytes
    keeps_alive: bool

    @classmethod
    def of(cls, request: httpx.Request) -> "Target":
        url = request.url
        host = url.raw_host.decode()
        headers = request.headers.raw
        first_line = b"%s %s HTTP/1.1" % (request.method.encode(), url.raw_path)
        return cls(
            (url.scheme, host, url.port or (443 if url.scheme == "https" else 80)),
            request.extensions.get("sni_hostname", host),
            request.extensions.get("timeout", {}).get("connect"),
            b"\r\n".join([first_line, *map(b": ".join, headers), b""]),
            (b"Connection", b"close") not in headers,
        )


class _Inbox:
    """What one turn of the event loop has read from all connections. No timer holds it.

    Code that runs between two system calls finds the processor's caches cold. So these reads are parsed and decoded
    one after another, once the last has been made.
    """

    def __init__(self) -> None:
        self.reads: list[tuple[_Socket, bytes]] = []

    def empty(self) -> None:
        reads = self.reads
        self.reads = []
        for connection, data in reads:
            connection.parse(data)


class _Socket(asyncio.Protocol):
    """A socket that serves one request at a time. It stops reading while its consumer is behind."""

    def __init__(self, inbox: _Inbox) -> None:
        self._inbox = inbox
        self.is_open = True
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
        self._is_between_chunks = False  # of a stream of events
        self._unread = 0
        self._problem = "the connection was closed"

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)

    def data_received(self, data: bytes) -> None:
        inbox = self._inbox
        inbox.reads.append((self, data))
        if not self.status or len(data) >= _SMALL_READ:  # a first token is waited for, and a large read is work enough
            inbox.empty()
        elif len(inbox.reads) == 1:
            self._loop.call_soon(inbox.empty)

    def parse(self, data: bytes) -> None:
        ends_chunk = data.endswith(_EVENT_AND_CHUNK_END)
        if ends_chunk and self._is_between_chunks and self._consume and self._waiter and not self._waiter.done():
            # Nearly every read is one whole chunk. That would leave the parser as it is, so it need not go through it.
            size, _, rest = data.partition(b"\r\n")
            if size.lower() == b"%x" % (len(rest) - 2):
                self._give(self._consume, rest[:-2])
                return
        try:
            self._parser.feed_data(data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade) as error:
            self._problem = f"the answer is not HTTP: {error}"
            self.close()
        # If the body so far ends with the event, the line break after that was the chunk's own.
        self._is_between_chunks = ends_chunk and bool(self._chunks) and self._chunks[-1].endswith(_EVENT_END)
        if self._waiter is not None:
            self._hand_over()
            return
        self._unread += len(data)
        if self._unread > MAX_UNREAD and self.is_open:
            self._transport.pause_reading()

    def connection_lost(self, exc: Exception | None) -> None:
        """The event loop calls it in a later turn than any read, so none is left in the inbox."""
        is_framed = any(name.lower() in (b"content-length", b"transfer-encoding") for name, _ in self.headers)
        self.is_complete |= bool(self.status and self.is_open and not is_framed and exc is None)
        self.is_open = False
        self._hand_over()

    def on_message_begin(self) -> None:
        self.headers = []
        self.has_answered = True

    def on_header(self, name: bytes, value: bytes) -> None:
        self.headers.append((name, value))

    def on_headers_complete(self) -> None:
        status = self._parser.get_status_code()
        if status >= 200:
            self.status = status
            if status >= 300 or self._consume is None:
                self._wake(None)

    def on_message_complete(self) -> None:
        self.is_complete = bool(self.status)
        self.is_reusable = self.is_complete and self._parser.should_keep_alive()

    def ask(
        self, head: bytes, content: bytes, consume: Callable[[bytes], T | None] | None
    ) -> "asyncio.Future[T | None]":
        """Send a request, and wait for the head of the response. With `consume`, go on to pump that of a success."""
        self._expect_response()
        if self.is_open and not self._transport.is_closing():
            self._transport.write(head + content)
        return self.pump(consume)

    def pump(self, consume: Callable[[bytes], T | None] | None) -> "asyncio.Future[T | None]":
        """Feed the body to `consume` until that returns something. The future has that, or None at the body's end."""
        waiter = self._waiter = self._loop.create_future()
        self._consume = consume
        if self._unread > MAX_UNREAD and self.is_open:
            self._transport.resume_reading()
        self._unread = 0
        self._hand_over()
        return waiter

    def close(self) -> None:
        self.is_open = False
        self._consume = None
        self._transport.abort()

    def close_for_writing(self) -> bool:
        """Return whether the server could be told so. TLS has no way to."""
        if not (self.is_open and self._transport.can_write_eof()) or self._transport.is_closing():
            return False
        self._transport.write_eof()
        return True

    def _hand_over(self) -> None:
        """Give what has been read to the consumer, if there is one."""
        if self._chunks and self._consume and self._waiter and not self._waiter.done():
            data = b"".join(self._chunks)
            self._chunks.clear()
            self._give(self._consume, data)
        if self.is_complete:
            self._wake(None)
        elif not self.is_open:
            self._wake(httpx.ReadError(self._problem))

    def _give(self, consume: Callable[[bytes], object], data: bytes) -> None:
        try:
            result = consume(data)
        except Exception as error:  # it belongs to the task that waits, not to the event loop
            self._wake(error)
            return
        if result is not None:
            self._wake(result)

    def _wake(self, result: object) -> None:
        waiter = self._waiter
        self._waiter = self._consume = None
        if waiter is None or waiter.done():
            return
        if isinstance(result, Exception):
            waiter.set_exception(result)
        else:
            waiter.set_result(result)


class _IdleSockets:
    """The open connections to one server that no request is using. One timer closes those that have waited too long."""

    def __init__(self) -> None:
        self._sockets: deque[tuple[float, _Socket]] = deque()  # each with the time when it expires, oldest first
        self._timer: asyncio.TimerHandle | None = None

    def add(self, connection: _Socket) -> None:
        self._sockets.append((time.monotonic() + IDLE_SECONDS, connection))
        if self._timer is None:
            self._timer = asyncio.get_running_loop().call_later(IDLE_SECONDS, self._expire)

    def take(self) -> _Socket | None:
        while self._sockets:
            _, connection = self._sockets.pop()
            if connection.is_open:
                return connection
        return None

    def close(self) -> None:
        while connection := self.take():
            connection.close()
        if self._timer:
            self._timer.cancel()
            self._timer = None

    def _expire(self) -> None:
        self._timer = None
        now = time.monotonic()
        while self._sockets and self._sockets[0][0] <= now + _EXPIRY_SLACK:
            _, connection = self._sockets.popleft()
            connection.close()
        if self._sockets:
            self._timer = asyncio.get_running_loop().call_later(self._sockets[0][0] - now, self._expire)


class UpstreamResponse(httpx.AsyncByteStream):
    """A response whose head has come. `idle` is the pool to which its connection returns, if it may be used again."""

    def __init__(self, connection: _Socket, idle: _IdleSockets | None) -> None:
        self.is_success = connection.status < 300
        self.pump = connection.pump
        self._connection = connection
        self._idle = idle
        self._timeout: float | None = None
        self._is_released = False

    def as_response(self, read_timeout: float | None = None) -> httpx.Response:
        self._timeout = read_timeout
        return httpx.Response(self._connection.status, headers=self._connection.headers, stream=self)

    async def __aiter__(self) -> AsyncIterator[bytes]:
        while data := await self._read():
            yield data

    async def _read(self) -> bytes | None:
        try:
            async with asyncio.timeout(self._timeout):
                return await self.pump(bytes)
        except TimeoutError:
            raise httpx.ReadTimeout("timed out reading the answer") from None

    async def aclose(self) -> None:
        """Closing a body before its end closes the socket, which is how a server is told to stop."""
        self.release(patience=0)

    async def hang_up(self, patience: float) -> None:
        """Tell the server to stop, and wait until it has noticed, which it shows by closing its end."""
        self._idle = None
        if self._connection.close_for_writing():
            with suppress(httpx.ReadError, TimeoutError):
                async with asyncio.timeout(patience):
                    await self.pump(lambda _: None)

    def release(self, patience: float) -> None:
        """Give the connection back once the body has ended, and close it if that takes too long."""
        if self._is_released:
            return
        self._is_released = True
        connection = self._connection
        if self._idle is None or not (patience or connection.is_complete):
            connection.close()
            return
        ending = connection.pump(lambda _: None)
        if ending.done():
            self._keep(ending)
        else:
            timer = asyncio.get_running_loop().call_later(patience, connection.close)
            ending.add_done_callback(lambda _: timer.cancel())
            ending.add_done_callback(self._keep)

    def _keep(self, ending: "asyncio.Future[None]") -> None:
        connection = self._connection
        if ending.exception() or self._idle is None or not (connection.is_open and connection.is_reusable):
            connection.close()
        else:
            self._idle.add(connection)


class Transport(httpx.AsyncBaseTransport):
    """A pool that opens as many connections as there are requests."""

    def __init__(self) -> None:
        self._idle: defaultdict[_Origin, _IdleSockets] = defaultdict(_IdleSockets)
        self._inbox = _Inbox()

    @cached_property
    def _tls(self) -> ssl.SSLContext:
        return httpx.create_ssl_context()

    async def handle_async_request(self, request: httpx.Request) -> httpx.Response:
        timeout = request.extensions.get("timeout", {}).get("read")
        try:
            async with asyncio.timeout(timeout):
                answer, _ = await self.send(Target.of(request), b"", await request.aread(), None)
        except TimeoutError:
            raise httpx.ReadTimeout("timed out waiting for an answer") from None
        return answer.as_response(timeout)

    async def send(
        self, target: Target, more_headers: bytes, content: bytes, consume: Callable[[bytes], T | None] | None
    ) -> tuple[UpstreamResponse, T | None]:
        """With `consume`, a success is pumped from its first byte on, and what ended that is returned with it."""
        head = b"%b%b\r\n" % (target.head, more_headers)
        idle = self._idle[target.origin]
        reused = idle.take()
        while True:
            connection = reused or await self._connect(target)
            try:
                result = await connection.ask(head, content, consume)
            except BaseException as error:
                connection.close()
                # The server may have closed it just as it was taken. That cannot be so of a new connection.
                if not (reused and isinstance(error, httpx.ReadError)) or reused.has_answered:
                    raise
                reused = None
            else:
                return UpstreamResponse(connection, idle if target.keeps_alive else None), result

    async def aclose(self) -> None:
        for idle in self._idle.values():
            idle.close()

    async def _connect(self, target: Target) -> _Socket:
        scheme, host, port = target.origin
        tls = self._tls if scheme == "https" else None
        name = target.tls_name if tls else None
        try:
            async with asyncio.timeout(target.connect_timeout):
                loop = asyncio.get_running_loop()
                protocol = partial(_Socket, self._inbox)
                _, connection = await loop.create_connection(protocol, host, port, ssl=tls, server_hostname=name)
                return connection
        except TimeoutError:
            raise httpx.ConnectTimeout("timed out connecting") from None
        except OSError as error:
            raise httpx.ConnectError(str(error)) from error
