"""Just enough HTTP/2 to answer smg's gRPC calls. A gRPC library would cost more per token than the gateway does."""

import asyncio
import struct
from collections.abc import Callable

import hpack

DATA, HEADERS, RST_STREAM, SETTINGS, PING, WINDOW_UPDATE = 0, 1, 3, 4, 6, 8
END_STREAM, ACK, END_HEADERS = 1, 1, 4
INITIAL_WINDOW_SIZE = 4  # the number of that setting

PREFACE_SIZE, FRAME_HEAD_SIZE, MAX_FRAME_SIZE = 24, 9, 16_384
DEFAULT_WINDOW, WIDE_WINDOW = 65_535, 2**30


def _header_block(headers: dict[str, str]) -> bytes:
    """Never indexed, so the same bytes serve on any connection."""
    return hpack.Encoder().encode([hpack.NeverIndexedHeaderTuple(*header) for header in headers.items()])


RESPONSE_HEAD = _header_block({":status": "200", "content-type": "application/grpc"})
STATUS_OK = _header_block({"grpc-status": "0"})
STATUS_UNIMPLEMENTED = _header_block({"grpc-status": "12"})


def _frame(kind: int, flags: int, stream_id: int, payload: bytes = b"") -> bytes:
    return struct.pack(">IBI", len(payload) << 8 | kind, flags, stream_id) + payload


class Call:
    """One request and its response, which goes out as fast as flow control allows."""

    def __init__(self, connection: "Connection", stream_id: int, path: str, window: int) -> None:
        self._connection, self._id = connection, stream_id
        self.path, self.window = path, window
        self._frames = [_frame(HEADERS, END_HEADERS, stream_id, RESPONSE_HEAD)]
        self._unsent = b""
        self._trailers: bytes | None = None

    def send(self, events: bytes, *, last: bool) -> None:
        self._unsent += events
        self._trailers = STATUS_OK if last else None
        self.flush()

    def refuse(self) -> None:
        self._trailers = STATUS_UNIMPLEMENTED
        self.flush()

    def flush(self) -> None:
        connection = self._connection
        if self._id not in connection.calls:
            return
        while (size := min(len(self._unsent), self.window, connection.window, MAX_FRAME_SIZE)) > 0:
            self._frames.append(_frame(DATA, 0, self._id, self._unsent[:size]))
            self._unsent = self._unsent[size:]
            self.window -= size
            connection.window -= size
        if self._trailers and not self._unsent:
            self._frames.append(_frame(HEADERS, END_HEADERS | END_STREAM, self._id, self._trailers))
            del connection.calls[self._id]
        connection.transport.write(b"".join(self._frames))
        self._frames.clear()

    @property
    def blocked(self) -> bool:
        return bool(self._unsent)


class Connection(asyncio.Protocol):
    """Hands each call to `serve` once its request has arrived. No answer depends on the request's body."""

    def __init__(self, serve: Callable[[Call], None]) -> None:
        self.calls: dict[int, Call] = {}
        self.window = self._call_window = DEFAULT_WINDOW
        self._serve = serve
        self._headers = hpack.Decoder()
        self._received = bytearray()
        self._next_frame = PREFACE_SIZE
        self._uncredited = 0

    def connection_made(self, transport: asyncio.Transport) -> None:
        self.transport = transport
        # Wide windows, so that a long prompt never waits for this side.
        transport.write(_frame(SETTINGS, 0, 0, struct.pack(">HI", INITIAL_WINDOW_SIZE, WIDE_WINDOW)))
        transport.write(_frame(WINDOW_UPDATE, 0, 0, WIDE_WINDOW.to_bytes(4)))

    def connection_lost(self, error: Exception | None) -> None:
        self.calls.clear()

    def data_received(self, data: bytes) -> None:
        self._received += data
        while (start := self._next_frame + FRAME_HEAD_SIZE) <= len(self._received):
            size_and_kind, flags, stream_id = struct.unpack_from(">IBI", self._received, self._next_frame)
            end = start + (size_and_kind >> 8)
            if end > len(self._received):
                break
            self._on_frame(size_and_kind & 0xFF, flags, stream_id, bytes(self._received[start:end]))
            del self._received[:end]
            self._next_frame = 0

    def _on_frame(self, kind: int, flags: int, stream_id: int, payload: bytes) -> None:
        if kind == HEADERS:
            path = dict(self._headers.decode(payload))[":path"]
            self.calls[stream_id] = Call(self, stream_id, path, self._call_window)
        elif kind == DATA:
            self._credit(len(payload))
            if flags & END_STREAM:
                self._serve(self.calls[stream_id])
        elif kind == WINDOW_UPDATE:
            self._widen(stream_id, int.from_bytes(payload))
        elif kind == RST_STREAM:
            self.calls.pop(stream_id, None)
        elif kind == SETTINGS and not flags & ACK:
            self._apply(dict(struct.iter_unpack(">HI", payload)))
        elif kind == PING and not flags & ACK:
            self.transport.write(_frame(PING, ACK, 0, payload))

    def _credit(self, size: int) -> None:
        self._uncredited += size
        if self._uncredited > WIDE_WINDOW // 2:
            self.transport.write(_frame(WINDOW_UPDATE, 0, 0, self._uncredited.to_bytes(4)))
            self._uncredited = 0

    def _apply(self, settings: dict[int, int]) -> None:
        self.transport.write(_frame(SETTINGS, ACK, 0))
        growth = settings.get(INITIAL_WINDOW_SIZE, self._call_window) - self._call_window
        self._call_window += growth
        for call in self.calls.values():
            call.window += growth
        self._resume()

    def _widen(self, stream_id: int, growth: int) -> None:
        if stream_id == 0:
            self.window += growth
        elif stream_id in self.calls:
            self.calls[stream_id].window += growth
        self._resume()

    def _resume(self) -> None:
        for call in [call for call in self.calls.values() if call.blocked]:
            call.flush()
