"""Who is let in, and how urgently: limits on open streams, each key's quotas, and its priority."""

import asyncio
from collections import Counter
from collections.abc import Sequence

from tokenweir.errors import RequestError
from tokenweir.server.access import Caller
from tokenweir.server.connection import Connection, shutting_down
from tokenweir.server.quotas import Grant, Quotas
from tokenweir.upstream.sampling import FIELD_NAMED


class Traffic:
    """The requests in progress: how many streams they may have, and what becomes of them at shutdown."""

    def __init__(self, quotas: Quotas) -> None:
        self.quotas = quotas
        self.streams = 0
        self.is_draining = False  # requests on connections that are still open are served meanwhile
        self._is_closed = False
        self._open: dict[Connection, int] = {}  # with its number of streams
        self._by_owner: Counter[bytes] = Counter()
        self._grants: dict[Connection, Grant] = {}

    def enter(self, connection: Connection, limit: int) -> None:
        if self._is_closed:
            raise shutting_down()
        self._check_room(connection.caller, 1, limit)
        self._open[connection] = 0

    async def admit(self, connection: Connection, streams: int, prompt_tokens: int, limit: int) -> None:
        self._check_room(connection.caller, streams, limit)
        self._count(connection, streams)
        if grant := await self.quotas.admit(connection.caller, streams, prompt_tokens):
            self._grants[connection] = grant
            connection.answer_headers = grant.headers

    async def release(self, connection: Connection, tokens: int) -> None:
        """End a request's streams. Once this returns, its client may open the next through any gateway."""
        if update := self._release(connection, tokens):
            await asyncio.shield(update)

    def leave(self, connection: Connection, tokens: int = 0) -> None:
        """`tokens` are those that it took, unless it has been released already."""
        if connection in self._open:
            self._release(connection, tokens)
            del self._open[connection]

    def abort_all(self) -> None:
        self._is_closed = True
        for connection in self._open:
            connection.work.interrupt(shutting_down())

    def _release(self, connection: Connection, tokens: int) -> "asyncio.Task[None] | None":
        self._count(connection, 0)
        if grant := self._grants.pop(connection, None):
            return self.quotas.settle(grant, tokens)
        return None

    def _count(self, connection: Connection, streams: int) -> None:
        more = streams - self._open[connection]
        self._open[connection] = streams
        self.streams += more
        self._by_owner[connection.caller.owner] += more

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


def allowed_priority(own: int, asked: int | None, servers: Sequence[str]) -> int | None:
    """The priority to send for a key that has its `own`. A request may ask for a later turn, and never a sooner one.

    Both are on the servers' own scale. None means that these servers do not schedule by priority.
    """
    if not set(servers) <= set(FIELD_NAMED["priority"].servers):
        return None
    if asked is None:
        return own
    if set(servers) == {"vllm"}:  # it serves low numbers first
        return max(own, asked)
    if set(servers) == {"sglang"}:
        return min(own, asked)
    return own
