"""All that reaches into uvicorn's internals, for what ASGI cannot do. Its version is bounded for this module's sake.

- Limits on a request's head, which the app never sees until it is whole.
- Dropping a client that has stopped reading. To close a connection would wait for its unsent bytes.
- Serving a request that offers an upgrade, whose body the parser would otherwise skip.
- What uvicorn leaves out of RFC 9112: no chunks to an HTTP/1.0 client, and a 400 unless there is one `Host`.
- Writing a stream's frames with no task switch, which is a third of a token's cost.
- Hearing that a client has left, with no task to wait for that, also while a later request of its is queued.
- Draining: closing the listening socket, and each connection once it is neither sending nor receiving.
"""

import asyncio
import socket
import struct
import sys
import time
from collections.abc import Awaitable, Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from types import FrameType
from typing import Any

import httptools
import uvicorn
from uvicorn.protocols.http.flow_control import FlowControl
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol, RequestResponseCycle

from tokenweir.config import ServerConfig
from tokenweir.server.connection import SHORTCUTS, Shortcuts

MAX_HEAD_BYTES = 65_536
HEAD_SECONDS = 60  # from the connection's start, or from a later request's first byte
# While draining, a connection has this long to bring one more request. A proxy does not send a POST again if the
# connection closes under it, so one that it is about to use must not be closed.
QUIET_SECONDS = 1
_CHUNK = b"%x\r\n%b\r\n"
_STREAM_HEAD = b"HTTP/1.1 200 OK\r\n%b%btransfer-encoding: chunked\r\n\r\n"
_HEAD_TOO_LARGE = b"HTTP/1.1 431 Request Header Fields Too Large\r\nconnection: close\r\ncontent-length: 0\r\n\r\n"
_HEAD_TOO_SLOW = b"HTTP/1.1 408 Request Timeout\r\nconnection: close\r\ncontent-length: 0\r\n\r\n"


class Outbox:
    """The frames that one turn of the event loop makes for all streams. No timer holds them.

    Code that runs between two system calls finds the processor's caches cold. So they are written one after another,
    once the last has been made.
    """

    def __init__(self) -> None:
        self.chunks: list[tuple[asyncio.Transport, bytes]] = []

    def flush(self) -> None:
        chunks = self.chunks
        self.chunks = []
        for transport, chunk in chunks:
            if not transport.is_closing():
                transport.write(chunk)


@dataclass(slots=True)
class Response:
    """The `Shortcuts` of one request. What each token needs is kept right here, which spares misses in the cache."""

    cycle: RequestResponseCycle
    transport: asyncio.Transport
    flow: FlowControl
    outbox: Outbox
    is_chunked: bool
    has_cors: bool
    on_leaving: Callable[[Callable[[], None] | None], None]
    has_whole_body: bool = False

    def start(self, headers: Mapping[str, str], frames: bytes) -> bool:
        """The usual way passes the middleware, which adds headers for CORS, and says if the connection will close."""
        cycle = self.cycle
        if self.has_cors or not cycle.keep_alive or self.flow.write_paused or self.transport.is_closing():
            return False
        cycle.response_started = cycle.chunked_encoding = True
        cycle.waiting_for_100_continue = False
        servers = b"".join([b"%b: %b\r\n" % header for header in cycle.default_headers])
        own = "".join([f"{name}: {value}\r\n" for name, value in headers.items()])
        self.transport.write(_STREAM_HEAD % (servers, own.encode()) + _CHUNK % (len(frames), frames))
        return True

    def write(self, frames: bytes) -> bool:
        if self.flow.write_paused:
            return False
        if self.is_chunked:
            frames = _CHUNK % (len(frames), frames)
        outbox = self.outbox
        if not outbox.chunks:
            asyncio.get_running_loop().call_soon(outbox.flush)
        outbox.chunks.append((self.transport, frames))
        return True

    def flush(self) -> None:
        self.outbox.flush()


def _send_without_chunks(cycle: RequestResponseCycle) -> None:
    """For HTTP/1.0, where a stream ends with its connection. uvicorn knows only chunks, or a length told beforehand."""
    send: Callable[[Any], Awaitable[None]] = cycle.send

    async def send_as_expected(message: Any) -> None:
        cycle.expected_content_length = len(message.get("body", b""))
        await send(message)

    cycle.chunked_encoding = False
    cycle.send = send_as_expected  # type: ignore[method-assign]


class _BadHostError(Exception):
    """An HTTP/1.1 request has no `Host`, or several."""


class Protocol(HttpToolsProtocol):
    """One client's socket."""

    def __init__(self, settings: Callable[[], ServerConfig], outbox: Outbox, **arguments: Any) -> None:
        super().__init__(**arguments)
        self._settings = settings
        self._outbox = outbox
        self._head_bytes: int | None = 0  # None while a body is being read
        self._head_timer: asyncio.TimerHandle | None = None
        self._send_timer: asyncio.TimerHandle | None = None
        self._tell_of_leaving: Callable[[], None] | None = None
        self._plain_head: bytes | None = None  # of a request that has offered an upgrade
        self._served: RequestResponseCycle | None = None  # `cycle` is the last one read, which may be queued
        self._quiet_since: float | None = None  # while draining

    @property
    def is_busy(self) -> bool:
        is_serving = self.cycle is not None and not self.cycle.response_complete
        return is_serving or bool(self._head_bytes) or self.transport.get_write_buffer_size() > 0

    def close_if_quiet(self) -> None:
        """Called again and again while draining."""
        now = time.monotonic()
        if self._quiet_since is None or self.is_busy:
            self._quiet_since = now
        elif now - self._quiet_since >= QUIET_SECONDS:
            self.transport.close()

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._time_head()

    def connection_lost(self, exc: Exception | None) -> None:
        for timer in (self._head_timer, self._send_timer):
            if timer:
                timer.cancel()
        if self._served and not self._served.response_complete:
            self._served.disconnected = True
            self._served.message_event.set()
        super().connection_lost(exc)
        if self._tell_of_leaving:
            self._tell_of_leaving()

    def data_received(self, data: bytes) -> None:
        """A head is fed in pieces that fit its limit, so that the parser never gathers more."""
        while data and not self.transport.is_closing():
            if self._head_bytes is None:
                piece = data
            elif self._head_bytes < MAX_HEAD_BYTES:
                piece = data[: MAX_HEAD_BYTES - self._head_bytes]
                self._head_bytes += len(piece)
            else:
                self._refuse(_HEAD_TOO_LARGE)
                return
            data = self._feed(piece) + data[len(piece) :]
        if self._head_bytes and self._head_timer is None:
            self._time_head()

    def _feed(self, data: bytes) -> bytes:
        """Return what has to be fed again."""
        self._unset_keepalive_if_required()
        try:
            self.parser.feed_data(data)
        except httptools.HttpParserError as error:
            if isinstance(error.__context__, _BadHostError):
                self.send_400_response("An HTTP/1.1 request needs one Host header.")
            else:
                self.send_400_response("Invalid HTTP request received.")
        except httptools.HttpParserUpgrade as upgrade:
            # The parser has taken the body for another protocol. A new one reads the request without the offer.
            head = self._plain_head
            self._plain_head = None
            if head is None:  # CONNECT
                self.send_400_response("Invalid HTTP request received.")
                return b""
            self.parser = httptools.HttpRequestParser(self)
            self._head_bytes = 0
            return head + data[upgrade.args[0] :]
        return b""

    def on_headers_complete(self) -> None:
        self._head_bytes = None
        if self._head_timer:
            self._head_timer.cancel()
            self._head_timer = None
        if self.parser.should_upgrade():
            lines = [b": ".join(header) for header in self.headers if header[0] != b"upgrade"]
            first = b"%s %s HTTP/%s" % (self.parser.get_method(), self.url, self.parser.get_http_version().encode())
            is_offer = len(lines) < len(self.headers)
            self._plain_head = b"\r\n".join([first, *lines, b"", b""]) if is_offer else None
            return
        is_http_1_0 = self.parser.get_http_version() == "1.0"
        if not is_http_1_0 and [name for name, _ in self.headers].count(b"host") != 1:
            raise _BadHostError
        super().on_headers_complete()
        if is_http_1_0:
            _send_without_chunks(self.cycle)
        has_cors = bool(self._settings().cors_origins)
        self._response = Response(
            self.cycle, self.transport, self.flow, self._outbox, not is_http_1_0, has_cors, self._on_leaving
        )
        shortcuts: Shortcuts = self._response
        self.scope["extensions"] = {SHORTCUTS: shortcuts}  # type: ignore[dict-item]

    def _start_asgi_task(self, cycle: RequestResponseCycle, app: Any) -> None:
        self._served = cycle
        super()._start_asgi_task(cycle, app)

    def _on_leaving(self, tell: Callable[[], None] | None) -> None:
        self._tell_of_leaving = tell
        if tell and self.transport.is_closing():
            self.loop.call_soon(tell)
        elif tell:
            self.flow.resume_reading()  # a large body has paused it, and only a read finds the socket closed

    def on_message_complete(self) -> None:
        self._head_bytes = 0
        if not self.parser.should_upgrade():
            self._response.has_whole_body = True
            super().on_message_complete()

    def _time_head(self) -> None:
        self._head_timer = self.loop.call_later(HEAD_SECONDS, self._refuse, _HEAD_TOO_SLOW)

    def _refuse(self, response: bytes) -> None:
        if self._head_bytes and (self.cycle is None or self.cycle.response_complete):
            self.transport.write(response)
        self.transport.close()

    def pause_writing(self) -> None:
        super().pause_writing()
        self._check_reader(sys.maxsize)

    def resume_writing(self) -> None:
        super().resume_writing()
        if self._send_timer:
            self._send_timer.cancel()

    def _check_reader(self, unsent_before: int) -> None:
        """Drop the client if it has taken nothing since the last look. One that is only slow has."""
        unsent = self.transport.get_write_buffer_size() + _unsent_by_kernel(self.transport)
        if unsent == unsent_before:
            self.transport.abort()
        else:
            self._send_timer = self.loop.call_later(self._settings().send_timeout, self._check_reader, unsent)


def _unsent_by_kernel(transport: asyncio.Transport) -> int:
    """The kernel's buffer can take megabytes, and asks for more only once much of that is gone."""
    if sys.platform != "linux":
        return 0
    import fcntl
    import termios

    answer = fcntl.ioctl(transport.get_extra_info("socket").fileno(), termios.TIOCOUTQ, bytes(4))
    count: int = struct.unpack("i", answer)[0]
    return count


def _accept_all(listener: socket.socket) -> Iterator[socket.socket]:
    with suppress(OSError):  # none is left
        while True:
            yield listener.accept()[0]


class Server(uvicorn.Server):
    """A uvicorn that leaves it to its owner what a signal means, and when to stop."""

    def __init__(self, options: uvicorn.Config, on_signal: Callable[[], None], should_stop: Callable[[], bool]) -> None:
        super().__init__(options)
        self._on_signal = on_signal
        self._should_stop = should_stop

    def stop_listening(self, listener: socket.socket) -> None:
        """Refuse new connections. Those that are open are still served, and their next response closes them."""
        self.server_state.lame_duck = True
        for connection in self.server_state.connections:
            connection.retire(within=0)
        # The kernel would reset the connections that it has accepted for us, and whose requests may have been sent.
        loop = asyncio.get_running_loop()
        with listener.dup() as last_handle:
            last_handle.setblocking(False)
            for server in self.servers:
                server.close()
            waiting = list(_accept_all(last_handle))
        for client in waiting:
            task: asyncio.Task[Any] = loop.create_task(loop.connect_accepted_socket(self._new_protocol, client))
            self.server_state.tasks.add(task)
            task.add_done_callback(self.server_state.tasks.discard)

    def close_quiet_connections(self) -> None:
        for connection in list(self.server_state.connections):
            if isinstance(connection, Protocol):
                connection.close_if_quiet()

    @property
    def is_busy(self) -> bool:
        return bool(self.server_state.connections or self.server_state.tasks)

    def _new_protocol(self) -> asyncio.Protocol:
        arguments = {"config": self.config, "server_state": self.server_state, "app_state": self.lifespan.state}
        return self.config.http_protocol_class(**arguments)

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        self._on_signal()

    async def on_tick(self, counter: int) -> bool:
        return self._should_stop() or await super().on_tick(counter)
