"""Carries a leg through the failure of its replica, by asking again with the ids so far."""

import asyncio
import logging
import math
import time
from collections import Counter
from collections.abc import AsyncGenerator, Callable

from tokenweir.config import ServerConfig
from tokenweir.errors import UpstreamError
from tokenweir.generation.watchdog import Watchdog
from tokenweir.serving.replicas import Pool, Replica
from tokenweir.upstream.interface import Batch, Leg, Upstream

log = logging.getLogger(__name__)

PAUSES = (0, 0, 0.5, 1.5, 3, 5)  # seconds before asking a replica, by how often it has failed this reply
TRIES_BEFORE_START = 2  # of each replica: until there is something to lose, the client is better off told
USAGE_SECONDS = 1.0


class Failover:
    """One for each reply, since attempts are counted across its legs."""

    def __init__(self, pool: Pool, affinity: bytes, settings: ServerConfig) -> None:
        self.watchdog = Watchdog()
        self.count = 0
        self.first_token_at: float | None = None
        self.is_winding_up = False  # the reply is whole, and only the server's usage is awaited
        self._pool, self._affinity, self._settings = pool, affinity, settings
        self._failures: Counter[Replica] = Counter()

    async def run(
        self, next_leg: Callable[[Upstream], Leg], can_retry: Callable[[], bool]
    ) -> AsyncGenerator[Batch, None]:
        self.is_winding_up = False
        replica, watchdog, token_timeout = self._choose(), self.watchdog, self._settings.token_timeout
        while (leg := next_leg(replica.upstream)).max_tokens > 0:
            batches = replica.upstream.generate(leg)
            replica.open_legs.add(watchdog)
            try:
                with watchdog:
                    watchdog.watch(self._settings.first_token_timeout)
                    async for batch in batches:
                        watchdog.watched = None
                        watchdog.heard_at = asyncio.get_running_loop().time()
                        if self.first_token_at is None and batch.ids:
                            self.first_token_at = time.monotonic()
                        yield batch
                        if batch.finish:
                            break
                        patience = USAGE_SECONDS if self.is_winding_up else token_timeout
                        watchdog.watch(patience if batch.ids else None)
                return
            except UpstreamError as error:
                if self.is_winding_up:
                    return
                failure = error
            finally:
                replica.open_legs.discard(watchdog)
                await batches.aclose()
            replica = await self._recover(replica, failure, can_retry())
            del failure  # its traceback holds this frame, and with it the prompt
        yield Batch([], finish="length")

    def _choose(self) -> Replica:
        replica = self._pool.choose(self._affinity, self._failures)
        if replica is None:
            raise UpstreamError("no model server is available for this model", status=503)
        return replica

    async def _recover(self, failed: Replica, error: UpstreamError, can_retry: bool) -> Replica:
        log.warning("%s failed a request: %s", failed.label, error.summary)
        failed.note_failure()
        self._failures[failed] += 1
        tries = self._failures[self._choose()]
        is_hopeless = self.first_token_at is None and tries >= TRIES_BEFORE_START
        if not can_retry or is_hopeless or self._failures.total() >= self._settings.max_attempts:
            raise error
        self.count += 1
        with self.watchdog:
            self.watchdog.watch(math.inf)
            await asyncio.sleep(PAUSES[min(tries, len(PAUSES) - 1)])
        return self._choose()
