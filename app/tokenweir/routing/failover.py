"""Trying again after a replica has failed: which one is asked next, after what pause, and when to give up."""

import asyncio
import secrets
import time
from collections.abc import Awaitable, Callable
from typing import TypeVar

from msgspec import Struct
from msgspec.structs import replace

from tokenweir.codec import Codec
from tokenweir.config import ServerConfig
from tokenweir.errors import RequestError, UpstreamError
from tokenweir.routing.replicas import Preference, Replica, ServedModel

T = TypeVar("T")

PAUSES = (0, 0, 0.5, 1.5, 3, 5)  # seconds before asking a replica, by how often it has failed this reply
TRIES_BEFORE_START = 2  # of each replica: until there is something to lose, the client is better off told


class Attempt(Struct, frozen=True):
    """One request to a replica. Its times are on the monotonic clock."""

    replica: str  # its label
    started_at: float
    ended_at: float
    failure: str | None  # fit for a log


class Lost(Struct, frozen=True):
    """The replica failed, and another attempt is worth making."""

    cause: str


class Failover:
    """The attempts that one reply takes, or one question whose answer comes whole."""

    def __init__(
        self,
        model: ServedModel,
        codec: Codec | None,
        preference: Preference,
        settings: ServerConfig,
        tries_of_each: int = TRIES_BEFORE_START,
    ) -> None:
        self.attempts: list[Attempt] = []
        self.replica: Replica | None = None  # that was asked last
        self.count = 0  # of the times that it tried again
        self._model = model
        self._codec = codec
        self._preference = preference
        self._max_attempts = settings.max_attempts
        self._tries_of_each: int | None = tries_of_each
        self._failures: dict[Replica | None, int] = {}
        self._ranks: dict[Replica, int | None] = {}

    def rank_on(self, replica: Replica) -> int | None:
        """The same for all of a reply's legs, so that each finds the last in the cache."""
        if replica in self._failures:  # the rank itself may be at fault
            return None
        if replica not in self._ranks:
            self._ranks[replica] = replica.rank_for(self._preference.affinity)
        return self._ranks[replica]

    def has_moved_to(self, replica: Replica) -> bool:
        """Whether this replica is asked because another has failed."""
        return any(other not in (None, replica) for other in self._failures)

    def persist(self) -> None:
        """Tokens have come, so from now on only `max_attempts` ends the trying."""
        self._tries_of_each = None

    async def attempt(self, work: Callable[[Replica], Awaitable[T]]) -> T | Lost:
        """Do the work on the best replica. A failure is raised only if there is to be no other attempt."""
        replica = None
        failure = None
        started_at = time.monotonic()
        try:
            replica = self.replica = await self._model.choose(self._codec, self._preference, self._failures)
            self._preference = replace(self._preference, home=replica.label, is_new=False)  # for a reply's other legs
            await replica.activity.begin(self._preference.prompt)
            return await work(replica)
        except UpstreamError as error:
            failure = error.summary
            pause = self._pause_after(replica, error)
            if pause is None:
                raise
            lost = Lost(str(error))
        except RequestError:
            failure = "the model server refused the request"
            raise
        finally:
            if replica:
                replica.activity.end()
                self.attempts.append(Attempt(replica.label, started_at, time.monotonic(), failure))
        self.count += 1
        await asyncio.sleep(pause)
        return lost

    def _pause_after(self, replica: Replica | None, error: UpstreamError) -> float | None:
        """Note a failure. Return the seconds to wait before the next attempt, or None if there is to be none."""
        if replica:
            replica.note_failure(error)
        self._failures[replica] = self._failures.get(replica, 0) + 1
        total = sum(self._failures.values())
        if total >= self._max_attempts:
            return None
        if replica and replica.watch and replica.watch.is_on_demand and total == 1 and error.status != 429:
            replica.examine_again()  # it has probably been scaled to zero, and the next choice waits for it
            return 0
        tries = min((self._failures.get(other, 0) for other in self._model.candidates(self._codec)), default=total)
        if self._tries_of_each is not None:
            all_have_refused = error.is_refusal and tries > 0  # each would only say the same again
            if all_have_refused or tries >= self._tries_of_each:
                return None
        return PAUSES[min(tries, len(PAUSES) - 1)]


async def ask(
    model: ServedModel, question: Callable[[Replica], Awaitable[T]], settings: ServerConfig, codec: Codec | None = None
) -> T:
    """Put a question whose answer comes whole to one replica, and if that fails, to each of the others."""
    seconds = settings.first_token_timeout

    async def in_time(replica: Replica) -> T:
        try:
            async with asyncio.timeout(seconds):
                return await question(replica)
        except TimeoutError:
            raise UpstreamError(f"the model server sent no answer for {seconds:g} s", status=504) from None

    failover = Failover(model, codec, Preference(secrets.token_bytes(8)), settings, tries_of_each=1)
    while True:
        answer = await failover.attempt(in_time)
        if not isinstance(answer, Lost):
            return answer
