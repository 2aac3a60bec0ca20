"""A key's limits on streams, requests and tokens, which hold across all the gateways that share a Valkey.

A rate is a bucket that holds one minute's allowance, and fills again evenly. It is kept as one number, its debt: the
seconds until it is full. To take from it adds to the debt, and a request is let in if that stays within a minute. A
reply's own tokens are taken when it ends, so a reply is never cut, and the next request waits for them instead.

A stream is a lease in the store, which its gateway renews. If the gateway is killed, the lease runs out.

Each gateway keeps the same accounts itself. They decide alone where there is no Valkey, and while that is down.
"""

import asyncio
import math
import secrets
import time
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from hashlib import sha256
from typing import Any, Protocol, runtime_checkable

from msgspec import Struct

from tokenweir.errors import RequestError
from tokenweir.memory.stores import Store, StoreError
from tokenweir.server.access import Caller

MINUTE = 60.0
LEASE_SECONDS = 15.0
RENEWALS_IN_A_LEASE = 5
_ROUNDING = 0.001  # seconds. Without it, N sixtieths might not fit into a minute

# Both scripts go by the store's clock, so the gateways' own need not agree. KEYS are the leases and the debts.
_PRELUDE = """
local time = redis.call('TIME')
local now = time[1] + time[2] / 1e6
local function debt(bucket)
    return math.max((redis.call('HGET', KEYS[2], bucket) or 0) - now, 0)
end
local function take(bucket, seconds)
    if seconds == 0 then return end
    redis.call('HSET', KEYS[2], bucket, string.format('%.6f', now + debt(bucket) + seconds))
    redis.call('EXPIRE', KEYS[2], math.ceil(math.max(debt('requests'), debt('tokens'))) + 1)
end
local function hold(leases, seconds)
    for lease in string.gmatch(leases, '%S+') do redis.call('ZADD', KEYS[1], now + seconds, lease) end
    redis.call('EXPIRE', KEYS[1], math.ceil(seconds))
end
"""
_ADMIT = f"""{_PRELUDE}
local leases, lease_seconds, most_other_streams = ARGV[1], tonumber(ARGV[2]), tonumber(ARGV[3])
local request_seconds, token_seconds = tonumber(ARGV[4]), tonumber(ARGV[5])
redis.call('ZREMRANGEBYSCORE', KEYS[1], '-inf', now)
local streams, requests, tokens = redis.call('ZCARD', KEYS[1]), debt('requests'), debt('tokens')
local function fits(owed, seconds)
    return seconds == 0 or owed + math.min(seconds, {MINUTE}) <= {MINUTE + _ROUNDING}
end
local is_admitted = streams <= most_other_streams and fits(requests, request_seconds) and fits(tokens, token_seconds)
if is_admitted then
    hold(leases, lease_seconds)
    take('requests', request_seconds)
    take('tokens', token_seconds)
end
return {{is_admitted and 1 or 0, tostring(requests), tostring(tokens)}}
"""
_UPDATE = f"""{_PRELUDE}
hold(ARGV[1], tonumber(ARGV[2]))
for lease in string.gmatch(ARGV[3], '%S+') do redis.call('ZREM', KEYS[1], lease) end
take('tokens', tonumber(ARGV[4]))
"""


@runtime_checkable
class SharedStore(Protocol):
    """A store that several gateways use, and that can count for them."""

    async def run_script(self, script: str, keys: Sequence[bytes], args: Sequence[bytes | str | float]) -> Any: ...


class _Bucket:
    """One rate, as this gateway knows it."""

    def __init__(self) -> None:
        self._full_at = 0.0

    @property
    def debt(self) -> float:
        return max(self._full_at - time.monotonic(), 0)

    @debt.setter
    def debt(self, seconds: float) -> None:
        self._full_at = time.monotonic() + seconds

    def wait_for(self, seconds: float) -> float:
        """How long until so much can be taken. More than the bucket holds can be taken when it is full."""
        if not seconds:
            return 0
        return max(self.debt + min(seconds, MINUTE) - MINUTE - _ROUNDING, 0)


@dataclass
class _Account:
    """What one key has taken."""

    requests: _Bucket = field(default_factory=_Bucket)
    tokens: _Bucket = field(default_factory=_Bucket)
    leases: set[str] = field(default_factory=set)  # of this gateway's open streams
    ended: set[str] = field(default_factory=set)  # leases that the store may still hold


class Grant(Struct, frozen=True):
    """What one request was let in with."""

    caller: Caller
    leases: Sequence[str]
    tokens: int
    headers: dict[str, str]  # for its answer


class Quotas:
    """Lets the requests of keys that have limits in, or tells them when to come back."""

    def __init__(self, store: Store | None) -> None:
        self._shared: SharedStore | None = None
        if isinstance(store, SharedStore):
            self._shared = store
        self._is_store_down = False  # so that no request waits for it; the renewals find out when it is back
        self._accounts: defaultdict[bytes, _Account] = defaultdict(_Account)
        self._updates: set[asyncio.Task[None]] = set()

    async def admit(self, caller: Caller, streams: int, prompt_tokens: int) -> Grant | None:
        """Raises a 429 if the request has to wait. A key with nothing to account for gets no grant."""
        leases = []
        if self._shared and caller.max_streams:  # `Traffic` counts this gateway's own
            leases = [secrets.token_hex(8) for _ in range(streams)]
        if not (leases or caller.requests_per_minute or caller.tokens_per_minute):
            return None
        account = self._accounts[caller.owner]
        request_seconds = _seconds_for(1, caller.requests_per_minute)
        token_seconds = _seconds_for(prompt_tokens, caller.tokens_per_minute)
        is_admitted = await self._ask_store(caller, leases, request_seconds, token_seconds)
        request_wait = account.requests.wait_for(request_seconds)
        token_wait = account.tokens.wait_for(token_seconds)
        if is_admitted is None:
            is_admitted = not (request_wait or token_wait)
        if not is_admitted:
            raise _refusal(caller, account, request_wait, token_wait)
        account.requests.debt += request_seconds
        account.tokens.debt += token_seconds
        account.leases.update(leases)
        return Grant(caller, leases, prompt_tokens, _rate_headers(caller, account))

    def settle(self, grant: Grant, tokens: int) -> "asyncio.Task[None] | None":
        """End a request that took so many tokens in all. The store is told by the task, if one is needed."""
        owner = grant.caller.owner
        account = self._accounts[owner]
        token_seconds = _seconds_for(tokens - grant.tokens, grant.caller.tokens_per_minute)
        account.tokens.debt += token_seconds
        account.leases.difference_update(grant.leases)
        account.ended.update(grant.leases)
        if not self._shared or self._is_store_down or not (grant.leases or token_seconds):
            return None
        update = asyncio.create_task(self._update(owner, (), token_seconds))
        self._updates.add(update)
        update.add_done_callback(self._updates.discard)
        return update

    async def renew_leases(self) -> None:
        """Runs until it is cancelled. It also puts back the leases that a store has lost in a restart."""
        while self._shared:
            await asyncio.sleep(LEASE_SECONDS / RENEWALS_IN_A_LEASE)
            for owner, account in list(self._accounts.items()):
                if account.leases or account.ended or self._is_store_down:
                    await self._update(owner, list(account.leases), 0)

    async def close(self) -> None:
        await asyncio.gather(*self._updates)

    async def _ask_store(
        self, caller: Caller, leases: list[str], request_seconds: float, token_seconds: float
    ) -> bool | None:
        """Whether the store lets the request in, or None if it has no say. The account takes its debts over."""
        if not self._shared or self._is_store_down:
            return None
        account = self._accounts[caller.owner]
        most_other_streams = (caller.max_streams or 2**31) - len(leases)
        arguments: list[str | float] = [
            " ".join(leases),
            LEASE_SECONDS,
            most_other_streams,
            request_seconds,
            token_seconds,
        ]
        try:
            is_admitted, requests, tokens = await self._shared.run_script(_ADMIT, _keys_of(caller.owner), arguments)
        except StoreError:
            self._is_store_down = True
            return None
        except asyncio.CancelledError:  # the client has left, and the script may have run
            account.ended.update(leases)
            raise
        account.requests.debt = float(requests)
        account.tokens.debt = float(tokens)
        return bool(is_admitted)

    async def _update(self, owner: bytes, renewed: Sequence[str], token_seconds: float) -> None:
        assert self._shared
        account = self._accounts[owner]
        ended = list(account.ended)
        arguments: list[str | float] = [" ".join(renewed), LEASE_SECONDS, " ".join(ended), token_seconds]
        try:
            await self._shared.run_script(_UPDATE, _keys_of(owner), arguments)
        except StoreError:
            self._is_store_down = True
            account.ended.clear()  # or they would pile up; they run out by themselves
            return
        self._is_store_down = False
        account.ended.difference_update(ended)
        # A stream may have ended meanwhile, and its release have overtaken this renewal.
        if revived := set(renewed) - account.leases:
            account.ended |= revived
            await self._update(owner, (), 0)


def _keys_of(owner: bytes) -> list[bytes]:
    name = sha256(owner).hexdigest()[:32].encode()
    return [b"leases:" + name, b"debts:" + name]


def _seconds_for(count: int, per_minute: int | None) -> float:
    if per_minute is None:
        return 0
    return MINUTE * count / per_minute


def _refusal(caller: Caller, account: _Account, request_wait: float, token_wait: float) -> RequestError:
    wait = max(request_wait, token_wait)
    if caller.max_streams and not wait:
        message = f"this would pass this key's limit of {caller.max_streams} open streams; try again shortly"
        return RequestError(message, status=429, code="too_many_streams")
    limit = f"{caller.tokens_per_minute} tokens"
    if request_wait > token_wait:
        limit = f"{caller.requests_per_minute} requests"
    message = f"this would pass this key's limit of {limit} a minute; try again in {wait:.1f} s"
    error = RequestError(message, status=429, code="rate_limit_exceeded")
    error.headers = {"Retry-After": str(math.ceil(wait)), "retry-after-ms": str(math.ceil(1000 * wait))}
    error.headers |= _rate_headers(caller, account)
    return error


def _rate_headers(caller: Caller, account: _Account) -> dict[str, str]:
    rates = {
        "requests": (caller.requests_per_minute, account.requests.debt),
        "tokens": (caller.tokens_per_minute, account.tokens.debt),
    }
    headers = {}
    for unit, (limit, debt) in rates.items():
        if limit:
            headers[f"x-ratelimit-limit-{unit}"] = str(limit)
            headers[f"x-ratelimit-remaining-{unit}"] = str(max(int(limit * (1 - debt / MINUTE) + 1e-6), 0))
            headers[f"x-ratelimit-reset-{unit}"] = f"{debt:.3f}s"
    return headers
