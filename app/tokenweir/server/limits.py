"""What keeps one client from hurting the others: limits on open streams, bodies in memory, and the loop's time."""

import asyncio
import time
from collections import Counter, defaultdict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import TypeVar

from tokenweir.config import ServerConfig
from tokenweir.errors import RequestError
from tokenweir.server.access import Caller
from tokenweir.server.connection import Connection, shutting_down
from tokenweir.waiting import in_worker

T = TypeVar("T")

# A request below both of these is read and rendered in about the time that a thread takes to hand it back.
LIGHT_BYTES = 65_536
LIGHT_MESSAGES = 64  # some templates take time that grows with the square of their number
WORKERS = 4
# Bodies up to this size share one allowance, and larger ones another, so that those cannot keep these waiting.
SMALL_BODY_BYTES = 1 << 20
BODIES_IN_MEMORY = 2  # each allowance, in units of `max_body_bytes`
BODY_SECONDS = 30  # and one more for each `BODY_BYTES_PER_SECOND` that have come
BODY_BYTES_PER_SECOND = 16_384


class Traffic:
    """The requests in progress: how many streams they may have, and what becomes of them at shutdown."""

    def __init__(self) -> None:
        self.streams = 0
        self.is_draining = False
        self._open: dict[Connection, int] = {}  # with its number of streams
        self._by_owner: Counter[bytes] = Counter()

    def enter(self, connection: Connection, limit: int) -> None:
        if self.is_draining:
            raise shutting_down()
        self._check_room(connection.caller, 1, limit)
        self._open[connection] = 0

    def admit(self, connection: Connection, streams: int, limit: int) -> None:
        self._check_room(connection.caller, streams, limit)
        self._open[connection] = streams
        self.streams += streams
        self._by_owner[connection.caller.owner] += streams

    def leave(self, connection: Connection) -> None:
        streams = self._open.pop(connection, 0)
        self.streams -= streams
        self._by_owner[connection.caller.owner] -= streams

    def abort_all(self) -> None:
        for connection in self._open:
            connection.work.interrupt(shutting_down())

    def _check_room(self, caller: Caller, streams: int, limit: int) -> None:
        lowest_limit = min(limit, caller.max_streams or limit)
        if streams > lowest_limit:  # no wait would help, and SDKs retry a 429
            raise RequestError(f"`n` is over the limit of {lowest_limit} open streams (max_streams)", param="n")
        if self.streams + streams > limit:
            message = f"this would pass the limit of {limit} open streams (max_streams); try again shortly"
            raise RequestError(message, status=429, code="too_many_streams")
        if caller.max_streams and self._by_owner[caller.owner] + streams > caller.max_streams:
            message = f"this would pass this key's limit of {caller.max_streams} open streams; try again shortly"
            raise RequestError(message, status=429, code="too_many_streams")


class _Allowance:
    """Bytes that requests borrow. Each key's requests wait in a line of their own, first come first served.

    One key may borrow it all. But an upload can stall for minutes with its loan, so another key never waits for that:
    it can always have its equal share, or one body, even if that goes over the total.
    """

    def __init__(self) -> None:
        self._lent: Counter[bytes] = Counter()  # by owner, and only those that have a loan
        self._lines: defaultdict[bytes, asyncio.Lock] = defaultdict(asyncio.Lock)
        self._was_repaid = asyncio.Event()

    async def borrow(self, owner: bytes, size: int, total: int) -> None:
        async with self._lines[owner]:
            while not self._has_room(owner, size, total):
                self._was_repaid.clear()
                await self._was_repaid.wait()
            self._lent[owner] += size

    def repay(self, owner: bytes, size: int) -> None:
        self._lent[owner] -= size
        if not self._lent[owner]:
            del self._lent[owner]
        self._was_repaid.set()

    def _has_room(self, owner: bytes, size: int, total: int) -> bool:
        if owner not in self._lent or self._lent.total() + size <= total:
            return True
        return self._lent[owner] + size <= total // len(self._lent)


class Intake:
    """Reads bodies, and does the work on them, within the memory and the time that a request may take."""

    def __init__(self) -> None:
        self._small = _Allowance()
        self._large = _Allowance()
        self._workers = ThreadPoolExecutor(WORKERS, thread_name_prefix="render")

    def body(self, connection: Connection, settings: ServerConfig) -> "_Body":
        return _Body(self, connection, settings.max_body_bytes)

    def allowance_for(self, size: int) -> _Allowance:
        return self._small if size <= SMALL_BODY_BYTES else self._large

    async def work(self, is_light: bool, function: Callable[[], T]) -> T:
        """Do light work at once, and any other in a thread, where it stops if its client leaves."""
        return function() if is_light else await in_worker(self._workers, function)


class _Body:
    """A request's body, which counts against an allowance until the block ends.

    Its first `LIGHT_BYTES` are free, since the server buffers as much for any connection. So a light request never
    waits, and an upload that sends little holds nothing. The rest waits unread for room.
    """

    def __init__(self, intake: Intake, connection: Connection, limit: int) -> None:
        self._intake = intake
        self._connection = connection
        self._limit = limit
        self._allowance: _Allowance | None = None
        self._borrowed = 0

    async def __aenter__(self) -> bytes:
        try:
            return await self._read()
        except BaseException:
            await self.__aexit__()
            raise

    async def __aexit__(self, *_: object) -> None:
        self._keep_only(0)

    async def _read(self) -> bytes:
        limit = self._limit
        _check_encoding(self._connection.headers.get("content-encoding", ""))
        room = max(limit, SMALL_BODY_BYTES + 1)  # for one that does not say how long it is
        declared = self._connection.headers.get("content-length", "")
        if declared.isdecimal():
            room = int(declared.lstrip("0")[:19] or 0)
            if room > limit:
                raise _too_large(limit)
        chunks = []
        size = 0
        has_more = True
        deadline = time.monotonic() + BODY_SECONDS
        while has_more:
            chunk, has_more = await self._next_chunk(deadline)
            chunks.append(chunk)
            size += len(chunk)
            deadline += len(chunk) / BODY_BYTES_PER_SECOND
            if size > limit:
                raise _too_large(limit)
            if size > LIGHT_BYTES and self._allowance is None:
                waiting_from = time.monotonic()
                await self._borrow(room)
                deadline += time.monotonic() - waiting_from  # that wait is not the client's fault
        self._keep_only(size)
        return await self._intake.work(size <= SMALL_BODY_BYTES, partial(b"".join, chunks))

    async def _borrow(self, size: int) -> None:
        allowance = self._intake.allowance_for(size)
        total = BODIES_IN_MEMORY * max(self._limit, SMALL_BODY_BYTES)
        await allowance.borrow(self._connection.caller.owner, size, total)
        self._allowance = allowance
        self._borrowed = size

    def _keep_only(self, size: int) -> None:
        if self._allowance and size < self._borrowed:
            self._allowance.repay(self._connection.caller.owner, self._borrowed - size)
            self._borrowed = size

    async def _next_chunk(self, deadline: float) -> tuple[bytes, bool]:
        if self._connection.has_whole_body:
            return await self._connection.read()
        try:
            async with asyncio.timeout(deadline - time.monotonic()):
                return await self._connection.read()
        except TimeoutError:
            pace = f"{BODY_SECONDS} s, and one more for each {BODY_BYTES_PER_SECOND} bytes"
            message = f"the request body came too slowly: the limit is {pace}"
            raise RequestError(message, status=408, code="timeout") from None


def _check_encoding(coding: str) -> None:
    if coding.lower() not in ("", "identity", "utf-8", "utf8"):  # some clients put their charset there
        message = f"the request body has `Content-Encoding: {coding[:40]}`; send it uncompressed"
        error = RequestError(message, status=415, code="unsupported_content_encoding")
        error.headers = {"accept-encoding": "identity"}
        raise error


def _too_large(limit: int) -> RequestError:
    message = f"the request body is over the limit of {limit} bytes (max_body_bytes)"
    return RequestError(message, status=413, code="request_too_large")
