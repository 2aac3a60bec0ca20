"""The waiting that a reply needs: it runs each leg on a replica, and owns deadlines, retries and back-pressure."""

import asyncio
import time
from collections import Counter
from contextlib import aclosing, suppress
from functools import partial
from typing import Protocol

from tokenweir.config import ServerConfig
from tokenweir.errors import ConstraintRefusedError, UpstreamError
from tokenweir.generation.moves import BrokenPromiseError, Ended, Halted, IgnoredConstraintError, Lost, Rejected, RunEnd
from tokenweir.generation.reply import Encode, Reply
from tokenweir.generation.steps import Attempt, ReplySummary, Step
from tokenweir.serving.replicas import Pool, Replica
from tokenweir.upstream.interface import Batch, Leg
from tokenweir.waiting import Interruptible, in_worker

PAUSES = (0, 0, 0.5, 1.5, 3, 5)  # seconds before asking a replica, by how often it has failed this reply
TRIES_BEFORE_START = 2  # of each replica: until there is something to lose, the client is better off told
USAGE_SECONDS = 1.0


class Sink(Protocol):
    """Where a reply's steps go."""

    def take(self, step: Step) -> bool:
        """Return whether more may follow at once. If not, `drain` has to be awaited first."""

    async def drain(self) -> None: ...


class _Congested:
    """The client is behind, so the leg has to wait."""


class Driver:
    """Drives one reply to its end."""

    def __init__(self, reply: Reply, pool: Pool, affinity: bytes, settings: ServerConfig) -> None:
        self.reply = reply
        self.heard_at = 0.0  # when the last token came
        self.cached_tokens: int | None = None  # of the first leg: a later one would count what this reply has cached
        self.prompt_tokens: int | None = None  # by the server's count
        self._pool = pool
        self._affinity = affinity
        self._settings = settings
        self._attempts: list[Attempt] = []
        self._failures: Counter[Replica | None] = Counter()
        self._failovers = 0
        self._first_token_at: float | None = None
        self._has_begun = False  # whether the sink has had a step
        self._is_first_leg = True
        self._advice = ""
        # Of the leg that is open:
        self._waiting = Interruptible()
        self._waiting_since: float | None = None  # None while it waits for the client instead
        self._patience = 0.0
        self._timer: asyncio.TimerHandle | None = None
        self._end: RunEnd | None = None
        self._is_finished = False  # by the server's own word
        self._spare_ids = 0  # that may still come while its usage is awaited
        self._extra_ids = 0  # in its prompt, after the request's own

    def summary(self) -> ReplySummary:
        reply = self.reply
        output = reply.output
        return ReplySummary(
            reply.outcome,
            output.ids[: output.kept],
            output.logprobs,
            output.origin,
            self._first_token_at,
            self._failovers,
            self._attempts,
            reply.loops,
        )

    async def run(self, sink: Sink) -> None:
        """Send the sink every step. The last one has the outcome, and nothing else."""
        reply = self.reply
        self._sink = sink
        try:
            request = reply.advance()
            while request is not None:
                if isinstance(request, Encode):
                    request = reply.advance(await self._encode(request))
                    continue
                if self._has_begun:  # until then, a failure can still get its own status
                    await self._send(reply.take_step())
                request = reply.advance(await self._try(request))
            step = reply.take_step()
            await self._send(step)
            await self._send(Step(step.choice, [], [], outcome=reply.outcome, origin=step.origin))
        except IgnoredConstraintError as error:
            raise BrokenPromiseError(f"{error}. {self._advice}") from None
        finally:
            reply.close()
            del self._sink

    def interrupt(self, error: UpstreamError) -> None:
        """Give up on the leg's replica, unless it is the client that is being waited for."""
        if self._waiting_since is not None:
            self._waiting.interrupt(error)

    async def _send(self, step: Step) -> None:
        if (step.events or step.ids or step.outcome or step.origin) and not self._sink.take(step):
            await self._sink.drain()

    async def _encode(self, request: Encode) -> list[int]:
        vocabulary = self._pool.codec.vocabulary
        return await in_worker(None, partial(vocabulary.encode_continuation, request.pieces))

    async def _try(self, leg: Leg) -> RunEnd:
        """One attempt at a leg. If it fails and another is worth making, the result is `Lost`."""
        replica = None
        failure = None
        started_at = time.monotonic()
        try:
            replica = await self._pool.model.choose(self._pool.codec, self._affinity, self._failures)
            return await self._stream(replica, leg)
        except ConstraintRefusedError as error:
            failure = "the model server refused the constraint"
            return Rejected(str(error))
        except UpstreamError as error:
            failure = error.summary
            pause = self._pause_after(replica, error)
            if pause is None:
                raise
            lost = Lost(str(error))
        finally:
            if replica:
                self._attempts.append(Attempt(replica.label, started_at, time.monotonic(), failure))
        self._failovers += 1
        await asyncio.sleep(pause)
        return lost

    def _pause_after(self, replica: Replica | None, error: UpstreamError) -> float | None:
        """Note a failure. Return the seconds to wait before the next attempt, or None if there is to be none."""
        if replica:
            replica.note_failure(error)
        self._failures[replica] += 1
        total = self._failures.total()
        tries = min((self._failures[other] for other in self._pool.model.candidates(self._pool.codec)), default=total)
        allowed_tries = 1 if error.is_refusal else TRIES_BEFORE_START
        is_hopeless = self._first_token_at is None and tries >= allowed_tries
        if is_hopeless or total >= self._settings.max_attempts:
            return None
        return PAUSES[min(tries, len(PAUSES) - 1)]

    async def _stream(self, replica: Replica, leg: Leg) -> RunEnd:
        upstream = replica.upstream
        assert upstream  # it has been examined
        if upstream.needs_whole_characters(leg):
            leg = self.reply.from_whole_character(leg)
        self._advice = upstream.constraint_advice
        self._end = None
        self._extra_ids = self.reply.ids_in(leg)
        replica.open_legs.add(self)
        try:
            async with aclosing(upstream.generate(leg, self._take)) as pauses:
                with self._waiting:
                    self._wait_for_upstream(self._settings.first_token_timeout)
                    async for pause in pauses:
                        if not isinstance(pause, _Congested):
                            break
                        self._waiting_since = None
                        await self._sink.drain()
                        self._wait_for_upstream(self._patience)
                assert not isinstance(pause, _Congested)  # a leg's last batch always ends it
                end = self._end = pause
                if self._server_ends_soon(end, leg):
                    self._has_begun = self._has_begun or isinstance(end, Ended)
                    if self._has_begun:
                        await self._send(self.reply.take_step())
                    with suppress(UpstreamError), self._waiting:
                        self._wait_for_upstream(USAGE_SECONDS)
                        await anext(pauses, None)
                return end
        finally:
            self._is_first_leg = self._first_token_at is None
            replica.open_legs.discard(self)
            if self._timer:
                self._timer.cancel()

    def _take(self, batch: Batch) -> RunEnd | _Congested | None:
        """A token's way from the upstream to the client. It runs in a callback of the event loop, and in no task."""
        if self._is_first_leg and batch.cached_tokens is not None:
            self.cached_tokens = batch.cached_tokens
        if batch.prompt_tokens is not None and self.prompt_tokens is None:
            self.prompt_tokens = batch.prompt_tokens - self._extra_ids
        if self._end:  # only the usage is awaited
            self._spare_ids -= len(batch.ids)
            return self._end if batch.finish or self._spare_ids < 0 else None
        if batch.ids:
            self._waiting_since = self.heard_at = time.monotonic()
            self._patience = self._settings.token_timeout
            if self._first_token_at is None:
                self._first_token_at = self.heard_at
        end = self.reply.take(batch)
        if end:
            self._is_finished = bool(batch.finish)
            return end
        step = self.reply.take_step()
        if step.events or step.ids or step.origin or not self._has_begun:
            self._has_begun = True
            if not self._sink.take(step):
                return _Congested()
        return None

    def _server_ends_soon(self, end: RunEnd, leg: Leg) -> bool:
        """Whether the server is about to end the leg by itself. It then tells its usage, and keeps its connection."""
        output = self.reply.output
        if self._is_finished:
            return False
        if leg.constraint:
            self._spare_ids = 2
            return isinstance(end, Halted | Ended) and self._is_first_leg and self.cached_tokens is None
        self._spare_ids = 0
        decoder = output.decoder
        return isinstance(end, Ended) and decoder.stop_reason is None and decoder.token_count == len(output.ids)

    def _wait_for_upstream(self, patience: float) -> None:
        self._waiting_since = time.monotonic()
        self._patience = patience
        if self._timer:
            self._timer.cancel()
        self._check_deadline()

    def _check_deadline(self) -> None:
        """A token only moves the deadline. The timer finds that out when it rings, which costs next to nothing."""
        if self._waiting_since is None:
            return
        remaining = self._waiting_since + self._patience - time.monotonic()
        if remaining > 0:
            delay = min(remaining, self._settings.token_timeout)  # which applies from the first token on
            self._timer = asyncio.get_running_loop().call_later(delay, self._check_deadline)
        else:
            self.interrupt(UpstreamError(f"the model server sent no token for {self._patience:g} s", status=504))
