"""Limits on open streams, for the gateway and for each key."""

from collections import Counter

from tokenweir.errors import RequestError
from tokenweir.server.access import Caller
from tokenweir.server.connection import Connection, shutting_down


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
