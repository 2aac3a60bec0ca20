"""Reading request bodies, within the memory and the time that they may take."""

import asyncio
import time
from collections import Counter, defaultdict

from tokenweir.api.resent import ResentParts
from tokenweir.api.wire import W
from tokenweir.config import ServerConfig
from tokenweir.errors import RequestError
from tokenweir.server.connection import Connection
from tokenweir.server.workers import LIGHT_BYTES, Workload

# Bodies up to this size share one allowance, and larger ones another, so that those cannot keep these waiting.
SMALL_BODY_BYTES = 1 << 20
BODIES_IN_MEMORY = 2  # each allowance, in units of `max_body_bytes`
BODY_SECONDS = 30  # and one more for each `BODY_BYTES_PER_SECOND` that have come
BODY_BYTES_PER_SECOND = 16_384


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


class Uploads:
    """The memory that the bodies of all requests share."""

    def __init__(self) -> None:
        self.resent = ResentParts()
        self._small = _Allowance()
        self._large = _Allowance()

    def open(self, connection: Connection, settings: ServerConfig, work: Workload) -> "Upload":
        return Upload(self, connection, settings, work)

    def allowance_for(self, size: int) -> _Allowance:
        if size <= SMALL_BODY_BYTES:
            return self._small
        return self._large


class Upload:
    """A request's body, which counts against an allowance until it is closed.

    Its first `LIGHT_BYTES` are free, since the server buffers as much for any connection. So a light request never
    waits, and an upload that sends little holds nothing. The rest waits unread for room.
    """

    def __init__(self, uploads: Uploads, connection: Connection, settings: ServerConfig, work: Workload) -> None:
        self._uploads = uploads
        self._connection = connection
        self._settings = settings
        self._work = work
        self._limit = settings.max_body_bytes
        self._allowance: _Allowance | None = None
        self._borrowed = 0

    async def read(self, schema: type[W], ping_interval: float = 0) -> W:
        """Receive the body and parse it. From then on, the connection notices if its client leaves."""
        chunks = await self._receive()
        self._connection.watch(ping_interval, self._settings.shutdown_grace)
        self._work.weigh_bytes(sum(map(len, chunks)))
        return await self._work.run(self._parse, chunks, schema)

    def close(self) -> None:
        self._keep_only(0)

    def _parse(self, chunks: list[bytes], schema: type[W]) -> W:
        body = b"".join(chunks)
        chunks.clear()  # or the body would be in memory twice
        return self._uploads.resent.parse(body, schema, self._connection.caller.owner)

    async def _receive(self) -> list[bytes]:
        limit = self._limit
        _check_encoding(self._connection.headers.get("content-encoding", ""))
        room = max(limit, SMALL_BODY_BYTES + 1)  # for one that does not say how long it is
        declared = self._connection.headers.get("content-length", "")
        if declared.isdecimal():
            room = int(declared.lstrip("0")[:19] or 0)
            if room > limit:
                raise _too_large(limit)
        if room <= LIGHT_BYTES and self._connection.has_whole_body:  # as nearly always
            body, _ = await self._connection.read()
            return [body]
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
        return chunks

    async def _borrow(self, size: int) -> None:
        allowance = self._uploads.allowance_for(size)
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
