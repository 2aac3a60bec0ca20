"""Where entries are kept: in memory or SQLite for one gateway, and Valkey for several. To read an entry renews it."""

import asyncio
import logging
import sqlite3
import time
from abc import ABC, abstractmethod
from collections import Counter, OrderedDict
from collections.abc import Awaitable, Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TypeVar

from tokenweir.config import ServerConfig
from tokenweir.errors import RequestError, SetupError

log = logging.getLogger(__name__)

T = TypeVar("T")
_PRAGMAS = """
    PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL; PRAGMA temp_store = MEMORY; PRAGMA secure_delete = ON;
"""
_SCHEMA = """
    CREATE TABLE IF NOT EXISTS entries (key BLOB PRIMARY KEY, expires REAL NOT NULL, value_id INTEGER NOT NULL);
    CREATE INDEX IF NOT EXISTS by_expiry ON entries (expires);
    CREATE TABLE IF NOT EXISTS "values" (id INTEGER PRIMARY KEY, value BLOB NOT NULL);
    CREATE TRIGGER IF NOT EXISTS tidy AFTER DELETE ON entries BEGIN DELETE FROM "values" WHERE id = old.value_id; END;
"""  # values have a table of their own, so that to renew an entry does not write it again
_BYTES_PER_ENTRY = 300  # in memory, besides its value
_KEYS_IN_ONE_QUERY = 500
_EVICTED_AT_ONCE = 8
_SWEEP_SECONDS = 60
_CONNECTIONS = 32  # to Valkey, however many replies end at once


class StoreError(RequestError):
    """The store is slow, full or down."""

    def __init__(self) -> None:
        message = "the store of responses cannot be reached; the gateway's log says why"
        super().__init__(message, status=503, code="store_unavailable")


class Store(ABC):
    """Bytes under keys, with expiry. Each call raises `StoreError` rather than outlast the timeout."""

    def __init__(self, settings: ServerConfig) -> None:
        self.failures: Counter[str] = Counter(dict.fromkeys(("get", "put", "delete"), 0))
        self._expiry = settings.store_expiry
        self._timeout = settings.store_timeout
        self._problem: str | None = None

    async def get(self, keys: Sequence[bytes]) -> list[bytes | None]:
        return await self._guarded("get", self._get(keys)) if keys else []

    async def put(self, entries: Mapping[bytes, bytes], overwrite: bool = False) -> list[bytes | None]:
        """Return what was already there under each key."""
        return await self._guarded("put", self._put(entries, overwrite)) if entries else []

    async def renew(self, keys: Sequence[bytes]) -> None:
        """Renew entries without the cost of reading them."""
        if keys:
            await self._guarded("get", self._renew(keys))

    async def delete(self, *keys: bytes) -> bool:
        """Return whether any was there."""
        return await self._guarded("delete", self._delete(keys))

    @abstractmethod
    async def close(self) -> None: ...

    @abstractmethod
    async def _get(self, keys: Sequence[bytes]) -> list[bytes | None]: ...

    @abstractmethod
    async def _put(self, entries: Mapping[bytes, bytes], overwrite: bool) -> list[bytes | None]: ...

    @abstractmethod
    async def _renew(self, keys: Sequence[bytes]) -> None: ...

    @abstractmethod
    async def _delete(self, keys: Sequence[bytes]) -> bool: ...

    async def _guarded(self, operation: str, call: Awaitable[T]) -> T:
        try:
            async with asyncio.timeout(self._timeout):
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


class MemoryStore(Store):
    """The default. It never waits, so it needs no thread. When it is full, the longest unused go."""

    def __init__(self, settings: ServerConfig) -> None:
        super().__init__(settings)
        self._max_bytes = settings.store_max_bytes
        self._size = 0
        self._entries: OrderedDict[bytes, tuple[float, bytes]] = OrderedDict()  # with their expiry, and in its order

    async def close(self) -> None:
        pass

    async def _get(self, keys: Sequence[bytes]) -> list[bytes | None]:
        self._make_room(0)
        expires = time.time() + self._expiry
        values = [self._entries[key][1] if key in self._entries else None for key in keys]
        for key, value in zip(keys, values, strict=True):
            if value is not None:
                self._entries[key] = expires, value
                self._entries.move_to_end(key)
        return values

    async def _put(self, entries: Mapping[bytes, bytes], overwrite: bool) -> list[bytes | None]:
        _checked_size(entries, self._max_bytes)
        known = await self._get(list(entries))
        for (key, value), old in zip(entries.items(), known, strict=True):
            if overwrite or old is None:
                self._drop(key)
                self._make_room(len(value) + _BYTES_PER_ENTRY)
                self._entries[key] = time.time() + self._expiry, value
                self._size += len(value) + _BYTES_PER_ENTRY
        return known

    async def _renew(self, keys: Sequence[bytes]) -> None:
        await self._get(keys)

    async def _delete(self, keys: Sequence[bytes]) -> bool:
        self._make_room(0)
        return sum(map(self._drop, keys)) > 0

    def _drop(self, key: bytes) -> bool:
        entry = self._entries.pop(key, None)
        self._size -= len(entry[1]) + _BYTES_PER_ENTRY if entry else 0
        return entry is not None

    def _make_room(self, size: int) -> None:
        """Whatever has expired goes in any case."""
        now = time.time()
        while self._entries:
            key, (expires, _) = next(iter(self._entries.items()))
            if expires > now and self._size + size <= self._max_bytes:
                return
            self._drop(key)


def _checked_size(entries: Mapping[bytes, bytes], limit: int) -> int:
    size = sum(map(len, entries.values()))
    if size > limit:
        raise ValueError("an entry is larger than store_max_bytes")
    return size


class SqliteStore(Store):
    """A database in a file. One thread does all its work. When it is full, the longest unused go."""

    def __init__(self, settings: ServerConfig) -> None:
        super().__init__(settings)
        self._max_bytes = settings.store_max_bytes
        self._worker = ThreadPoolExecutor(1, thread_name_prefix="store")
        self._swept_at = 0.0
        try:
            Path(settings.store).touch(0o600)
            self._database = sqlite3.connect(settings.store, self._timeout, check_same_thread=False)
            self._database.executescript(_PRAGMAS + _SCHEMA)
        except (OSError, sqlite3.Error) as error:
            raise SetupError(f"the store {settings.store} cannot be opened: {error}") from None

    async def close(self) -> None:
        await self._in_turn(self._database.close)

    async def _get(self, keys: Sequence[bytes]) -> list[bytes | None]:
        return await self._in_turn(lambda: self._read(keys))

    async def _put(self, entries: Mapping[bytes, bytes], overwrite: bool) -> list[bytes | None]:
        return await self._in_turn(lambda: self._write(entries, overwrite))

    async def _renew(self, keys: Sequence[bytes]) -> None:
        await self._in_turn(lambda: self._postpone(keys))

    async def _delete(self, keys: Sequence[bytes]) -> bool:
        return await self._in_turn(lambda: self._erase(keys))

    def _postpone(self, keys: Sequence[bytes]) -> None:
        now = time.time()
        rows = [(now + self._expiry, key, now) for key in keys]
        with self._database as database:
            database.executemany("UPDATE entries SET expires = ? WHERE key = ? AND expires > ?", rows)

    def _erase(self, keys: Sequence[bytes]) -> bool:
        """`secure_delete` zeroes the pages, but the write-ahead file has their old contents until it is emptied."""
        now = time.time()
        with self._database as database:
            database.execute("DELETE FROM entries WHERE expires <= ?", (now,))
            deleted = database.executemany("DELETE FROM entries WHERE key = ?", [(key,) for key in keys]).rowcount
        is_busy, _, _ = database.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchone()
        if is_busy:
            raise OSError("another program is reading the file, so what was deleted is still in its write-ahead file")
        return deleted > 0

    def _in_turn(self, work: Callable[[], T]) -> Awaitable[T]:
        return asyncio.get_running_loop().run_in_executor(self._worker, work)

    def _read(self, keys: Sequence[bytes]) -> list[bytes | None]:
        found: dict[bytes, bytes] = {}
        now = time.time()
        with self._database as database:
            for start in range(0, len(keys), _KEYS_IN_ONE_QUERY):
                some = keys[start : start + _KEYS_IN_ONE_QUERY]
                condition = f"key IN ({','.join('?' * len(some))}) AND +expires > ?"  # the plus keeps it off that index
                query = f'SELECT key, value FROM entries JOIN "values" ON id = value_id WHERE {condition}'
                if rows := database.execute(query, (*some, now)).fetchall():
                    found.update(rows)
                    database.execute(
                        f"UPDATE entries SET expires = ? WHERE {condition}", (now + self._expiry, *some, now)
                    )
        return [found.get(key) for key in keys]

    def _write(self, entries: Mapping[bytes, bytes], overwrite: bool) -> list[bytes | None]:
        size = _checked_size(entries, self._max_bytes)
        known = self._read(list(entries))
        with self._database as database:
            self._make_room(size)
            for (key, value), old in zip(entries.items(), known, strict=True):
                if overwrite or old is None:
                    database.execute("DELETE FROM entries WHERE key = ?", (key,))
                    value_id = database.execute('INSERT INTO "values" (value) VALUES (?)', (value,)).lastrowid
                    database.execute(
                        "INSERT INTO entries VALUES (?, ?, ?)", (key, time.time() + self._expiry, value_id)
                    )
        return known

    def _make_room(self, size: int) -> None:
        execute = self._database.execute
        if time.time() > self._swept_at + _SWEEP_SECONDS:
            self._swept_at = time.time()
            execute("DELETE FROM entries WHERE expires < ?", (self._swept_at,))
        pages = "pragma_page_count, pragma_freelist_count, pragma_page_size"
        used = f"SELECT (page_count - freelist_count) * page_size FROM {pages}"
        evict = "DELETE FROM entries WHERE key IN (SELECT key FROM entries ORDER BY expires LIMIT ?)"
        while execute(used).fetchone()[0] + size > self._max_bytes and execute(evict, (_EVICTED_AT_ONCE,)).rowcount:
            pass


class ValkeyStore(Store):
    """A Valkey server, or Redis 7 or later. Its own `maxmemory` limits its size."""

    _PREFIX = b"tokenweir:"

    def __init__(self, settings: ServerConfig) -> None:
        from valkey.asyncio import BlockingConnectionPool, Valkey  # slow to import, and few gateways need it

        super().__init__(settings)
        self._milliseconds = max(round(self._expiry * 1000), 1)
        try:
            pool = BlockingConnectionPool.from_url(settings.store, max_connections=_CONNECTIONS)
            self._client = Valkey.from_pool(pool)
        except ValueError:  # whose message may hold the password
            raise SetupError("`store` is not a valid URL, such as valkey://:PASSWORD@host:6379/0") from None

    async def close(self) -> None:
        await self._client.aclose()

    async def _get(self, keys: Sequence[bytes]) -> list[bytes | None]:
        commands = self._client.pipeline(transaction=False)
        for key in keys:
            commands.getex(self._PREFIX + key, px=self._milliseconds)
        return list(await commands.execute())

    async def _put(self, entries: Mapping[bytes, bytes], overwrite: bool) -> list[bytes | None]:
        commands = self._client.pipeline(transaction=False)
        for key, value in entries.items():
            commands.set(self._PREFIX + key, value, px=self._milliseconds, nx=not overwrite, get=True)
        try:
            return list(await commands.execute())
        except Exception as error:  # the client quotes the command, and with it a conversation
            raise OSError(str(error).rpartition("caused error: ")[2]) from None

    async def _renew(self, keys: Sequence[bytes]) -> None:
        commands = self._client.pipeline(transaction=False)
        for key in keys:
            commands.pexpire(self._PREFIX + key, self._milliseconds)
        await commands.execute()

    async def _delete(self, keys: Sequence[bytes]) -> bool:
        return bool(await self._client.delete(*[self._PREFIX + key for key in keys]))


def open_store(settings: ServerConfig) -> Store | None:
    if settings.store == "off":
        return None
    if settings.store == "memory":
        return MemoryStore(settings)
    return ValkeyStore(settings) if "://" in settings.store else SqliteStore(settings)
