"""The store in an SQLite file, which outlives its gateway."""

import asyncio
import sqlite3
import time
from collections.abc import Awaitable, Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

from tokenweir.config import ServerConfig
from tokenweir.errors import SetupError
from tokenweir.memory.stores import BYTES_PER_ENTRY, Store, T, evictions, size_of, to_write

_PRAGMAS = """
    PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL; PRAGMA temp_store = MEMORY; PRAGMA secure_delete = ON;
"""
# Values have a table of their own, so that to renew an entry does not write it again.
_SCHEMA = """
    CREATE TABLE IF NOT EXISTS entries (key BLOB PRIMARY KEY, expires REAL NOT NULL, value_id INTEGER NOT NULL);
    CREATE INDEX IF NOT EXISTS by_expiry ON entries (expires);
    CREATE TABLE IF NOT EXISTS "values" (id INTEGER PRIMARY KEY, value BLOB NOT NULL);
    CREATE TRIGGER IF NOT EXISTS tidy AFTER DELETE ON entries BEGIN DELETE FROM "values" WHERE id = old.value_id; END;
"""
# A file of 0.2.0 has only the tables above. Its entries count as those of one owner, the caller without a key.
_ADD_OWNERS = (
    "ALTER TABLE entries ADD owner BLOB NOT NULL DEFAULT x''",
    "ALTER TABLE entries ADD size INTEGER NOT NULL DEFAULT 0",
    f'UPDATE entries SET size = {BYTES_PER_ENTRY} + (SELECT length(value) FROM "values" WHERE id = value_id)',
    "CREATE INDEX by_owner ON entries (owner, expires)",
    "CREATE TABLE holdings (owner BLOB PRIMARY KEY, size INTEGER NOT NULL)",
    "INSERT INTO holdings SELECT owner, sum(size) FROM entries GROUP BY owner",
    """CREATE TRIGGER hold AFTER INSERT ON entries BEGIN
        INSERT INTO holdings VALUES (new.owner, new.size) ON CONFLICT (owner) DO UPDATE SET size = size + new.size;
    END""",
    """CREATE TRIGGER let_go AFTER DELETE ON entries BEGIN
        UPDATE holdings SET size = size - old.size WHERE owner = old.owner;
        DELETE FROM holdings WHERE owner = old.owner AND size = 0;
    END""",
    "PRAGMA user_version = 1",
)
_USED_BYTES = """
    SELECT (page_count - freelist_count) * page_size FROM pragma_page_count, pragma_freelist_count, pragma_page_size
"""
_KEYS_IN_ONE_QUERY = 500
_SWEEP_SECONDS = 60


class SqliteStore(Store):
    """A database in a file. One thread does all its work."""

    def __init__(self, settings: ServerConfig) -> None:
        super().__init__(settings)
        self._max_bytes = settings.store_max_bytes
        self._worker = ThreadPoolExecutor(1, thread_name_prefix="store")
        self._swept_at = 0.0
        try:
            Path(settings.store).touch(0o600)
            self._database = sqlite3.connect(settings.store, self._timeout, check_same_thread=False)
            self._database.executescript(_PRAGMAS + _SCHEMA)
            self._migrate()
        except (OSError, sqlite3.Error) as error:
            raise SetupError(f"the store {settings.store} cannot be opened: {error}") from None

    async def close(self) -> None:
        await self._in_turn(self._database.close)

    async def _get(self, keys: Sequence[bytes]) -> list[bytes | None]:
        return await self._in_turn(lambda: self._read(keys))

    async def _put(self, entries: Mapping[bytes, bytes], overwrite: bool, owner: bytes) -> list[bytes | None]:
        return await self._in_turn(lambda: self._write(entries, overwrite, owner))

    async def _renew(self, keys: Sequence[bytes]) -> None:
        await self._in_turn(lambda: self._postpone(keys))

    async def _delete(self, keys: Sequence[bytes], owner: bytes) -> bool:
        return await self._in_turn(lambda: self._erase(keys))

    def _in_turn(self, work: Callable[[], T]) -> Awaitable[T]:
        return asyncio.get_running_loop().run_in_executor(self._worker, work)

    def _migrate(self) -> None:
        with self._database as database:
            database.execute("BEGIN IMMEDIATE")  # two gateways may start at once
            (version,) = database.execute("PRAGMA user_version").fetchone()
            if version == 0:
                for statement in _ADD_OWNERS:
                    database.execute(statement)

    def _postpone(self, keys: Sequence[bytes]) -> None:
        now = time.time()
        rows = [(now + self._expiry, key, now) for key in keys]
        with self._database as database:
            database.executemany("UPDATE entries SET expires = ? WHERE key = ? AND expires > ?", rows)

    def _erase(self, keys: Sequence[bytes]) -> bool:
        """`secure_delete` zeroes the pages, but the write-ahead file has their old contents until it is emptied."""
        with self._database as database:
            self._sweep()
            deleted = database.executemany("DELETE FROM entries WHERE key = ?", [(key,) for key in keys]).rowcount
        is_busy, _, _ = database.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchone()
        if is_busy:
            raise OSError("another program is reading the file, so what was deleted is still in its write-ahead file")
        return deleted > 0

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
                    renewal = f"UPDATE entries SET expires = ? WHERE {condition}"
                    database.execute(renewal, (now + self._expiry, *some, now))
        return [found.get(key) for key in keys]

    def _write(self, entries: Mapping[bytes, bytes], overwrite: bool, owner: bytes) -> list[bytes | None]:
        known = self._read(list(entries))
        new = to_write(entries, known, overwrite)
        with self._database as database:
            self._make_room(owner, size_of(new.values()))
            for key, value in new.items():
                database.execute("DELETE FROM entries WHERE key = ?", (key,))
                value_id = database.execute('INSERT INTO "values" (value) VALUES (?)', (value,)).lastrowid
                row = key, time.time() + self._expiry, value_id, owner, size_of([value])
                database.execute("INSERT INTO entries VALUES (?, ?, ?, ?, ?)", row)
        return known

    def _sweep(self) -> None:
        self._swept_at = time.time()
        self._database.execute("DELETE FROM entries WHERE expires <= ?", (self._swept_at,))

    def _make_room(self, writer: bytes, size: int) -> None:
        execute = self._database.execute
        if time.time() > self._swept_at + _SWEEP_SECONDS:
            self._sweep()
        holdings = dict(execute("SELECT owner, size FROM holdings"))
        (used,) = execute(_USED_BYTES).fetchone()
        slack = max(used - sum(holdings.values()), 0)  # in pages that are not full
        for owner, excess in evictions(holdings, writer, size, self._max_bytes - slack).items():
            self._database.executemany("DELETE FROM entries WHERE key = ?", self._longest_unused(owner, excess))

    def _longest_unused(self, owner: bytes, wanted: int) -> list[tuple[bytes]]:
        """The keys of as many of an owner's entries as hold the wanted bytes."""
        keys = []
        query = "SELECT key, size FROM entries WHERE owner = ? ORDER BY expires"
        with closing(self._database.execute(query, (owner,))) as rows:
            for key, size in rows:
                keys.append((key,))
                wanted -= size
                if wanted <= 0:
                    break
        return keys
