"""What a store of entries does, and the default one, which is in memory. To read an entry renews it.

Each entry has an owner. When a store is full, whoever holds the most loses their longest unused entries. So an owner
within an equal share loses nothing to another's traffic, and one who is alone may use all the room.
"""

import asyncio
import logging
import time
from abc import ABC, abstractmethod
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Awaitable, Iterable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, nullcontext
from typing import TypeVar

from msgspec import Struct

from tokenweir.config import ServerConfig
from tokenweir.errors import RequestError

log = logging.getLogger(__name__)

T = TypeVar("T")
BYTES_PER_ENTRY = 300  # besides its value
NO_ROOM = "an entry is larger than its key's share of the store"


class StoreError(RequestError):
    """The store is slow, full or down."""

    def __init__(self) -> None:
        message = "the store of responses cannot be reached; the gateway's log says why"
        super().__init__(message, status=503, code="store_unavailable")


class Store(ABC):
    """Bytes under keys, with expiry. Each call raises `StoreError` rather than outlast the timeout."""

    outlives_process = True  # so it may hold what another release has written

    def __init__(self, settings: ServerConfig) -> None:
        self.failures: Counter[str] = Counter(dict.fromkeys(("get", "put", "delete"), 0))
        self._expiry = settings.store_expiry
        self._timeout = settings.store_timeout
        self._problem: str | None = None

    async def get(self, keys: Sequence[bytes]) -> list[bytes | None]:
        if not keys:
            return []
        return await self._guarded("get", self._get(keys))

    async def put(
        self, entries: Mapping[bytes, bytes], overwrite: bool = False, owner: bytes = b""
    ) -> list[bytes | None]:
        """Return what was already there under each key."""
        if not entries:
            return []
        return await self._guarded("put", self._put(entries, overwrite, owner))

    async def renew(self, keys: Sequence[bytes]) -> None:
        """Renew entries without the cost of reading them."""
        if keys:
            await self._guarded("get", self._renew(keys))

    async def delete(self, *keys: bytes, owner: bytes = b"") -> bool:
        """Return whether any was there."""
        return await self._guarded("delete", self._delete(keys, owner))

    @abstractmethod
    async def close(self) -> None: ...

    @abstractmethod
    async def _get(self, keys: Sequence[bytes]) -> list[bytes | None]: ...

    @abstractmethod
    async def _put(self, entries: Mapping[bytes, bytes], overwrite: bool, owner: bytes) -> list[bytes | None]: ...

    @abstractmethod
    async def _renew(self, keys: Sequence[bytes]) -> None: ...

    @abstractmethod
    async def _delete(self, keys: Sequence[bytes], owner: bytes) -> bool: ...

    def _deadline(self) -> AbstractAsyncContextManager[object]:
        return asyncio.timeout(self._timeout)

    async def _guarded(self, operation: str, call: Awaitable[T]) -> T:
        try:
            async with self._deadline():
                result = await call
        except Exception as error:  # each client library has errors of its own
            self.failures[operation] += 1
            problem = str(error) or f"it took over {self._timeout:g} s (store_timeout)"
            if problem != self._problem:
                log.warning("the store failed a %s: %s", operation, problem)
            self._problem = problem
            raise StoreError from None
        if self._problem and operation == "put":
            log.info("the store works again")
            self._problem = None
        return result


def size_of(values: Iterable[bytes]) -> int:
    return sum(len(value) + BYTES_PER_ENTRY for value in values)


def to_write(entries: Mapping[bytes, bytes], known: Sequence[bytes | None], overwrite: bool) -> dict[bytes, bytes]:
    """Those of the entries that a `put` has to write, given what is there."""
    return {key: value for (key, value), old in zip(entries.items(), known, strict=True) if overwrite or old is None}


def evictions(holdings: Mapping[bytes, int], writer: bytes, size: int, limit: int) -> dict[bytes, int]:
    """How many bytes each owner has to give up, so that the writer can add `size`. The largest are cut to one level."""
    wanted = Counter(holdings)
    wanted[writer] += size
    if wanted.total() <= limit:
        return {}
    room = limit
    level = 0
    for position, amount in enumerate(sorted(wanted.values())):
        level = room // (len(wanted) - position)
        if amount > level:
            break
        room -= amount  # what a small owner leaves of its share goes to the rest
    if size > level:
        raise ValueError(f"{NO_ROOM} (store_max_bytes)")
    return {owner: amount - level for owner, amount in wanted.items() if amount > level}


class _Held(Struct, gc=False):
    """An entry in memory."""

    value: bytes
    owner: bytes
    expires: float


class MemoryStore(Store):
    """The default. It never waits, so it needs no thread."""

    outlives_process = False

    def __init__(self, settings: ServerConfig) -> None:
        super().__init__(settings)
        self._max_bytes = settings.store_max_bytes
        # All entries, and each owner's keys, are in the order of their last use.
        self._entries: OrderedDict[bytes, _Held] = OrderedDict()
        self._keys_of: defaultdict[bytes, OrderedDict[bytes, None]] = defaultdict(OrderedDict)
        self._holdings: Counter[bytes] = Counter()

    async def close(self) -> None:
        pass

    async def _get(self, keys: Sequence[bytes]) -> list[bytes | None]:
        self._drop_expired()
        expires = time.time() + self._expiry
        return [self._use(key, expires) for key in keys]

    async def _put(self, entries: Mapping[bytes, bytes], overwrite: bool, owner: bytes) -> list[bytes | None]:
        known = await self._get(list(entries))
        new = to_write(entries, known, overwrite)
        for holder, excess in evictions(self._holdings, owner, size_of(new.values()), self._max_bytes).items():
            while excess > 0:
                excess -= self._drop(next(iter(self._keys_of[holder])))
        for key, value in new.items():
            self._drop(key)
            self._entries[key] = _Held(value, owner, time.time() + self._expiry)
            self._keys_of[owner][key] = None
            self._holdings[owner] += size_of([value])
        return known

    async def _renew(self, keys: Sequence[bytes]) -> None:
        await self._get(keys)

    async def _delete(self, keys: Sequence[bytes], owner: bytes) -> bool:
        self._drop_expired()
        return sum(map(self._drop, keys)) > 0

    def _deadline(self) -> AbstractAsyncContextManager[object]:
        return nullcontext()

    def _use(self, key: bytes, expires: float) -> bytes | None:
        entry = self._entries.get(key)
        if entry is None:
            return None
        entry.expires = expires
        self._entries.move_to_end(key)
        self._keys_of[entry.owner].move_to_end(key)
        return entry.value

    def _drop(self, key: bytes) -> int:
        """Return the bytes that are freed."""
        entry = self._entries.pop(key, None)
        if entry is None:
            return 0
        size = size_of([entry.value])
        self._holdings[entry.owner] -= size
        del self._keys_of[entry.owner][key]
        if not self._keys_of[entry.owner]:
            del self._keys_of[entry.owner]
            del self._holdings[entry.owner]
        return size

    def _drop_expired(self) -> None:
        now = time.time()
        while self._entries:
            key, entry = next(iter(self._entries.items()))
            if entry.expires > now:
                return
            self._drop(key)
