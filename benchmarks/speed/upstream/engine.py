"""Stands in for inference: it gives one reply to every request, at the moments that a measure chooses."""

import asyncio
import time
from collections.abc import Callable
from typing import Protocol

from benchmarks.speed.model import Model
from benchmarks.speed.workload import Reply

STEP_SECONDS = 0.02
STREAMS_PER_STEP = 128


class Stream(Protocol):
    def send(self, events: bytes, *, last: bool) -> None: ...


class Wire(Protocol):
    """One kind of model server."""

    def events(self, reply: Reply, start: int, stop: int) -> bytes:
        """What the server sends for those tokens of the reply."""

    async def listen(self, model: Model, admit: Callable[[Stream], None]) -> tuple[asyncio.Server, str]:
        """The server and its URL. Each request to generate goes to `admit`."""


class Batch:
    """Streams that move through a reply together. Each gets the first `lead` tokens as soon as it asks."""

    def __init__(self, wire: Wire, reply: Reply, size: int, lead: int) -> None:
        self._wire, self._reply, self._size = wire, reply, size
        self._streams: list[Stream] = []
        self._opening = wire.events(reply, 0, lead)
        self._position = lead
        self.full: asyncio.Future[None] = asyncio.Future()

    @property
    def remaining(self) -> int:
        return len(self._reply) - self._position

    def admit(self, stream: Stream) -> None:
        stream.send(self._opening, last=not self.remaining)
        self._streams.append(stream)
        if len(self._streams) == self._size and not self.full.cancelled():
            self.full.set_result(None)

    def burst_to(self, position: int) -> None:
        """Send every stream all its tokens up to there in one write."""
        if position > self._position:
            self._send(self._streams, self._advance_to(position))

    async def pace(self, tokens: int, streams_per_step: int = STREAMS_PER_STEP) -> None:
        """Send each token in a write of its own. Streams beyond one step's worth take turns, so the load is level."""
        for _ in range(tokens):
            events = self._advance_to(self._position + 1)
            for first in range(0, self._size, streams_per_step):
                # A late step is not made up for: two tokens would share a read, and look cheaper.
                next_step = time.monotonic() + STEP_SECONDS
                self._send(self._streams[first : first + streams_per_step], events)
                await asyncio.sleep(next_step - time.monotonic())

    def _advance_to(self, position: int) -> bytes:
        start, self._position = self._position, position
        return self._wire.events(self._reply, start, position)

    def _send(self, streams: list[Stream], events: bytes) -> None:
        last = not self.remaining
        for stream in streams:
            stream.send(events, last=last)


class Engine:
    def __init__(self, wire: Wire) -> None:
        self._wire = wire

    def expect(self, reply: Reply, streams: int, lead: int) -> Batch:
        """The next requests join the batch that this returns."""
        self._batch = Batch(self._wire, reply, streams, lead)
        return self._batch

    def admit(self, stream: Stream) -> None:
        self._batch.admit(stream)
