"""One leg over HTTP: a POST whose answer is server-sent events, which become batches of ids."""

import io
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable
from itertools import repeat
from typing import Any, Protocol, TypeVar

import httpx

from tokenweir.errors import RequestError, UpstreamError
from tokenweir.upstream.interface import Batch, Leg, ShortWay
from tokenweir.upstream.refusals import ServerError
from tokenweir.upstream.transport import UpstreamResponse

T = TypeVar("T")

MAX_EVENT_BYTES = 1 << 27
LAST_BYTES_SECONDS = 1.0
NO_IDS = "it sends text without token ids"
_WITHOUT_DATA = (b":", b"\n", b"\r", b"event:", b"id:", b"retry:")
_OVER: Any = object()  # ends the pumping when the taker has nothing to say


class EventReader(ABC):
    """Reads the events of one leg."""

    @abstractmethod
    def read(self, events: list[bytes], batch: Batch) -> None:
        """Add what the events hold to the batch, and set its `finish` once nothing more is to come."""

    @abstractmethod
    def read_lone(self, event: bytes) -> int | None:
        """The id of an event that brings just one, and no other news. Any other event is left for `read`."""

    def end(self, batch: Batch) -> None:  # noqa: B027
        """Add what was kept back, since the stream is over."""


class Adapter(Protocol):
    """What a stream needs to know of its kind of server."""

    @property
    def halt_seconds(self) -> float:
        """How long it is worth waiting for a halted request to let go of its cache."""

    def send(self, leg: Leg, consume: Callable[[bytes], Any]) -> Awaitable[tuple[UpstreamResponse, Any]]: ...

    def reader(self, leg: Leg) -> EventReader: ...

    def explain(self, error: ServerError, leg: Leg, has_begun: bool) -> RequestError: ...

    def second_try(self, leg: Leg, refusal: RequestError) -> Leg | None: ...


class _UnreadableError(Exception):
    """An event is not what its kind of server sends."""


class EventStream:
    """A `LegRequest` to a server over HTTP. `_feed` and all below it run in the transport's callbacks."""

    def __init__(self, adapter: Adapter, leg: Leg) -> None:
        self._adapter = adapter
        self._leg = leg
        self._reader = adapter.reader(leg)
        self._with_logprobs = leg.top_logprobs is not None
        self._response: UpstreamResponse | None = None
        self._take: Callable[[Batch], Any] = bool
        self._lane: ShortWay | None = None
        self._has_begun = False
        self._is_finished = False
        self._fault: Exception | None = None  # raised only once the ids before it have been taken
        self._partial: bytearray | None = None  # a line whose end has not come

    async def read(self, take: Callable[[Batch], T | None], lane: ShortWay | None = None) -> T | None:
        self._take = take
        self._lane = lane
        try:
            result: T | None = await self._pump()
            return result
        except ServerError as error:
            refusal = self._adapter.explain(error, self._leg, self._has_begun)
        except httpx.HTTPError as error:
            raise UpstreamError(f"the connection to the model server failed: {error}") from None
        except _UnreadableError as error:
            raise UpstreamError(f"the model server sent an event that cannot be read: {error}") from None
        other_leg = self._adapter.second_try(self._leg, refusal)
        if other_leg is None:
            try:
                raise refusal
            finally:
                del refusal  # its traceback holds this frame, and with it the prompt
        self.close()
        self._leg = other_leg
        self._reader = self._adapter.reader(other_leg)
        return await self.read(take, lane)

    async def halt(self) -> None:
        if self._response and self._adapter.halt_seconds and not self._is_finished:
            await self._response.hang_up(self._adapter.halt_seconds)

    def close(self) -> None:
        """To close the socket is how a server is told to stop. One that has finished is worth a short wait."""
        if self._response and self._is_finished:
            self._response.release(LAST_BYTES_SECONDS)
        elif self._response:
            self._response.release(0)
        self._response = None
        self._partial = None
        # These lead back to the prompt, which would otherwise wait for the garbage collector.
        self._fault = None
        self._take = bool
        self._lane = None

    async def _pump(self) -> Any:
        while not self._fault:
            if self._is_finished:
                return None
            if self._response:
                result = await self._response.pump(self._feed)
            else:
                result = await self._send()
            if result is None:  # the body has ended
                result = self._end()
            if result is not None and result is not _OVER:
                return result
        raise self._fault

    async def _send(self) -> Any:
        self._response, result = await self._adapter.send(self._leg, self._feed)
        if not self._response.is_success:
            refusal = self._response.as_response()
            await refusal.aread()
            raise ServerError.of(refusal)
        return result

    def _feed(self, data: bytes) -> Any:
        # Nearly always, a read is one whole event.
        if data[:7] == b"data: {" and data.find(b"\n") == len(data) - 2 and data[-1] == 10 and not self._partial:
            event = data[6:-1]
            if self._lane and (token := self._reader.read_lone(event)) is not None:
                if self._lane.send(token):
                    return None
                return self._take(Batch([token]))
            events = [event]
        elif not (events := self._split(data)):
            return None
        batch = Batch([])
        if self._with_logprobs:
            batch.logprobs = []
        try:
            self._reader.read(events, batch)
        except ServerError as error:
            self._fault = error
        except ValueError as error:
            self._fault = _UnreadableError(str(error))
        if batch.ids:
            self._has_begun = True
        elif self._fault:
            return _OVER
        result = self._take(batch)
        if batch.finish or self._fault:
            self._is_finished = bool(batch.finish)
            if result is None:
                return _OVER
        return result

    def _end(self) -> Any:
        batch = Batch([])
        self._reader.end(batch)
        if not batch.finish:
            raise UpstreamError("the model server's stream ended with no finish reason")
        self._is_finished = True
        return self._take(batch)

    def _split(self, data: bytes) -> list[bytes]:
        """The data of the events that are now whole. Any stray line is among them, so that it is not overlooked.

        They are split as bytes: U+2028 ends a line of text, but may stand inside an event.
        """
        if self._partial or data[-1:] != b"\n":
            data = self._whole_lines(data)
        lines = io.BytesIO(data).readlines()  # which is several times as fast as `split`
        events = list(map(bytes.removeprefix, lines[::2], repeat(b"data: ")))
        # Servers write `data: `, the event and a blank line. The lengths add up only if all were written so.
        has_blank_lines = lines[1::2].count(b"\n") == len(events)
        if not has_blank_lines or len(data) != sum(map(len, events)) + len(b"data: \n") * len(events):
            events = [line.removeprefix(b"data:") for line in lines if not line.startswith(_WITHOUT_DATA)]
        if events and len(events[-1]) < 12 and events[-1].strip() == b"[DONE]":
            events.pop()
        return events

    def _whole_lines(self, data: bytes) -> bytes:
        partial = self._partial or bytearray()
        end = data.rfind(b"\n") + 1
        if end:
            self._partial = bytearray(data[end:]) or None
            return b"".join((partial, data[:end]))
        partial += data
        self._partial = partial
        if len(partial) > MAX_EVENT_BYTES:
            raise _UnreadableError("it has no end")
        return b""
