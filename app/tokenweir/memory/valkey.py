"""The store in a Valkey server, which several gateways can share."""

import logging
import math
import re
import time
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any
from urllib.parse import parse_qs, urlsplit

import valkey
from valkey.asyncio import BlockingConnectionPool, Valkey
from valkey.asyncio.client import Pipeline
from valkey.exceptions import ReadOnlyError, ResponseError, ValkeyError

from tokenweir.config import ServerConfig
from tokenweir.errors import SetupError
from tokenweir.memory.stores import BYTES_PER_ENTRY, NO_ROOM, Store, size_of

log = logging.getLogger(__name__)

PREFIX = b"tokenweir:"
_CONNECTIONS = 32  # however many replies end at once
_USABLE = 0.7  # of `maxmemory`. The rest is for the allocator and for buffers, so that the server itself evicts nothing
_LOOK_SECONDS = 60  # between two looks at `maxmemory`
_OPTIONS = (
    *("db", "username", "password", "client_name", "lib_name", "lib_version", "protocol", "health_check_interval"),
    *("max_connections", "timeout", "retry_on_timeout", "socket_timeout", "socket_connect_timeout", "socket_keepalive"),
)
_TLS_OPTIONS = (
    *("ssl_ca_certs", "ssl_ca_data", "ssl_certfile", "ssl_keyfile"),
    *("ssl_cert_reqs", "ssl_check_hostname", "ssl_ciphers"),
)

# A server that is full evicts with no regard to owners, so we keep it from filling. That takes a ledger for each owner:
# a hash of its entries' sizes, with their total, and a queue of their keys by expiry. A read renews only the entry,
# so the queue is corrected when that entry reaches its head.
_LEDGER = """
local owners, writer = KEYS[1], ARGV[1]
local function sizes(owner) return owners .. ':sizes:' .. owner end
local function queue(owner) return owners .. ':queue:' .. owner end

local function drop(owner, key)
    local size = tonumber(redis.call('HGET', sizes(owner), key)) or 0
    if size > 0 then
        redis.call('HDEL', sizes(owner), key)
        redis.call('HINCRBY', sizes(owner), 'total', -size)
    end
    redis.call('ZREM', queue(owner), key)
    return redis.call('DEL', key), size
end
"""
_DELETE = """
local deleted = 0
for i = 2, #KEYS do deleted = deleted + drop(writer, KEYS[i]) end
return deleted
"""
_MAKE_ROOM = """
local limit, size = tonumber(ARGV[2]), tonumber(ARGV[3])
local held, total = {[writer] = size}, size
for _, owner in ipairs(redis.call('SMEMBERS', owners)) do
    local amount = tonumber(redis.call('HGET', sizes(owner), 'total')) or 0
    if amount == 0 then redis.call('SREM', owners, owner) end
    held[owner] = (held[owner] or 0) + amount
    total = total + amount
end

-- Nobody is cut to less than the writer would hold.
local least = 0
for _, amount in pairs(held) do least = least + math.min(amount, size) end
if least > limit then return 0 end

while total > limit do
    local largest, most = writer, 0
    for owner, amount in pairs(held) do
        if amount > most and (owner ~= writer or amount > size) then largest, most = owner, amount end
    end
    local head = redis.call('ZRANGE', queue(largest), 0, 0, 'WITHSCORES')
    if not head[1] then  -- the server has evicted the queue itself
        redis.call('DEL', sizes(largest))
        break
    end
    local expires = redis.call('PEXPIRETIME', head[1])
    if expires > tonumber(head[2]) then
        redis.call('ZADD', queue(largest), expires, head[1])
    else
        local _, freed = drop(largest, head[1])
        held[largest], total = most - freed, total - freed
    end
end
return 1
"""
_ENTER = """
local lifetime, overhead = ARGV[2], tonumber(ARGV[3])
for i = 2, #KEYS do
    local size = redis.call('STRLEN', KEYS[i]) + overhead
    local before = tonumber(redis.call('HGET', sizes(writer), KEYS[i])) or 0
    redis.call('HSET', sizes(writer), KEYS[i], size)
    redis.call('HINCRBY', sizes(writer), 'total', size - before)
    redis.call('ZADD', queue(writer), redis.call('PEXPIRETIME', KEYS[i]), KEYS[i])
end
redis.call('SADD', owners, writer)
for _, key in ipairs({owners, sizes(writer), queue(writer)}) do redis.call('PEXPIRE', key, lifetime) end
"""


class ValkeyStore(Store):
    """A Valkey server, or Redis 7 or later. Its own `maxmemory` limits its size."""

    def __init__(self, settings: ServerConfig) -> None:
        super().__init__(settings)
        self._milliseconds = max(round(self._expiry * 1000), 1)
        self._max_bytes = 0  # none
        self._looked_at = -math.inf
        try:
            options = _client_options(settings.store)
            self._new_pool = partial(
                BlockingConnectionPool.from_url, settings.store, max_connections=_CONNECTIONS, **options
            )
            self._client = Valkey.from_pool(self._new_pool())
            _refuse_a_cluster(settings.store, options | {"socket_timeout": self._timeout})
        except ValueError:  # whose message may hold the password
            raise SetupError("`store` is not a valid URL, such as valkey://:PASSWORD@host:6379/0") from None
        self._former_client: Valkey | None = None

    async def run_script(self, script: str, keys: Sequence[bytes], args: Sequence[bytes | str | float]) -> Any:
        """Run a Lua script in one atomic step, and return its result. Its `KEYS` get the prefix of all our keys."""
        return await self._guarded("script", self._evaluate(script, keys, args))

    async def close(self) -> None:
        await self._client.aclose()
        if self._former_client:
            await self._former_client.aclose()

    async def _get(self, keys: Sequence[bytes]) -> list[bytes | None]:
        def read(commands: Pipeline) -> None:
            for key in keys:
                commands.getex(PREFIX + key, px=self._milliseconds)

        return await self._send(read)

    async def _put(self, entries: Mapping[bytes, bytes], overwrite: bool, owner: bytes) -> list[bytes | None]:
        limit = await self._limit()
        if limit and not await self._evaluate(
            _LEDGER + _MAKE_ROOM, [b"owners"], [owner, limit, size_of(entries.values())]
        ):
            raise ValueError(f"{NO_ROOM} (maxmemory)")

        def write(commands: Pipeline) -> None:
            for key, value in entries.items():
                commands.set(PREFIX + key, value, px=self._milliseconds, nx=not overwrite, get=True)
            if limit:
                arguments = owner, self._milliseconds, BYTES_PER_ENTRY
                _add_script(commands, _LEDGER + _ENTER, [b"owners", *entries], arguments)

        answers = await self._send(write)
        return answers[: len(entries)]

    async def _renew(self, keys: Sequence[bytes]) -> None:
        def renew(commands: Pipeline) -> None:
            for key in keys:
                commands.pexpire(PREFIX + key, self._milliseconds)

        await self._send(renew)

    async def _delete(self, keys: Sequence[bytes], owner: bytes) -> bool:
        if await self._limit():
            return bool(await self._evaluate(_LEDGER + _DELETE, [b"owners", *keys], [owner]))
        (deleted,) = await self._send(lambda commands: commands.delete(*[PREFIX + key for key in keys]))
        return bool(deleted)

    async def _limit(self) -> int:
        """The bytes that our entries may take, or 0 if the server names no limit."""
        if time.monotonic() > self._looked_at + _LOOK_SECONDS:
            with suppress(ResponseError):  # this user may not be allowed to ask
                memory = await self._client.info("memory")
                self._max_bytes = int(memory.get("maxmemory", 0) * _USABLE)
            self._looked_at = time.monotonic()
        return self._max_bytes

    async def _evaluate(self, script: str, keys: Sequence[bytes], args: Sequence[bytes | str | float]) -> Any:
        (result,) = await self._send(lambda commands: _add_script(commands, script, keys, args))
        return result

    async def _send(self, add_commands: Callable[[Pipeline], object]) -> list[Any]:
        """Send some commands in one round trip, and return their answers."""

        def attempt() -> Awaitable[list[Any]]:
            commands = self._client.pipeline(transaction=False)
            add_commands(commands)
            return commands.execute()

        client = self._client
        try:
            with suppress(ReadOnlyError):
                return await attempt()
            if client is self._client:
                await self._connect_anew()
            return await attempt()
        except ResponseError as error:  # the client quotes the command, and with it a conversation
            raise OSError(str(error).rpartition("caused error: ")[2]) from None

    async def _connect_anew(self) -> None:
        """A primary that was demoted keeps its connections. New ones go to wherever the name leads now.

        Other calls may still be using the old client, so it stays open until it is replaced in its turn.
        """
        oldest = self._former_client
        self._former_client = self._client
        self._client = Valkey.from_pool(self._new_pool())
        if oldest:
            await oldest.aclose()


def _add_script(commands: Pipeline, script: str, keys: Sequence[bytes], args: Sequence[Any]) -> None:
    """The script is sent whole, since a server forgets those that it has when it restarts or fails over."""
    commands.execute_command("EVAL", script, len(keys), *[PREFIX + key for key in keys], *args)


def _client_options(url: str) -> dict[str, Any]:
    """What the client needs besides the URL. It would take a mistyped one, and then fail each call."""
    parts = urlsplit(url)
    given = parse_qs(parts.query, keep_blank_values=True)
    has_tls = parts.scheme in ("valkeys", "rediss")
    for name in given:
        if name in _TLS_OPTIONS and not has_tls:
            raise SetupError(f"the option `{name}` in `store` needs a URL that starts with valkeys:// or rediss://")
        if name not in _OPTIONS + _TLS_OPTIONS:
            if "@" in parts.query:  # then this is the rest of a password
                raise ValueError
            known = ", ".join(_OPTIONS + _TLS_OPTIONS)
            raise SetupError(f"the URL in `store` has the unknown option `{name}`. The options are {known}")
    if not re.fullmatch(r"/?\d*/?", parts.path):
        raise ValueError
    checking = given.get("ssl_cert_reqs", ["required"])[0]
    if checking not in ("required", "optional", "none"):
        raise SetupError("the option `ssl_cert_reqs` in `store` should be required, optional or none")
    if has_tls and checking != "none":
        return {"ssl_check_hostname": True}
    return {}


def _refuse_a_cluster(url: str, options: dict[str, Any]) -> None:
    """A server that cannot be reached does not stop the start, since the gateway can serve without it."""
    try:
        with valkey.Valkey.from_url(url, **options) as client:
            facts: Any = client.info("cluster")
    except (ValkeyError, OSError) as error:
        log.warning("the store could not be checked: %s", error)
        return
    if facts.get("cluster_enabled"):
        raise SetupError(
            "`store` names a node of a cluster, which is not supported. Use a server with cluster mode off"
        )
