"""All the waiting that a reply needs. Each leg runs on a replica, under a deadline, and no faster than the client."""

import asyncio
import time
from contextlib import closing, suppress
from functools import partial

from msgspec import Struct
from msgspec.structs import replace

from tokenweir.config import ServerConfig
from tokenweir.errors import ConstraintRefusedError, UpstreamError
from tokenweir.generation.legs import LegReader
from tokenweir.generation.moves import (
    BrokenPromiseError,
    ConstraintRejected,
    Ended,
    Halted,
    IgnoredConstraintError,
    RunEnd,
)
from tokenweir.generation.output import Output
from tokenweir.generation.reply import Encode, Reply
from tokenweir.generation.results import ReplyResult, Sink, Step
from tokenweir.routing.failover import Failover
from tokenweir.routing.replicas import Replica
from tokenweir.upstream.interface import Batch, Leg
from tokenweir.waiting import Interruptible, in_worker

USAGE_SECONDS = 1.0  # how long a server gets to tell its usage, once a leg has brought all that is wanted


class LegCounts(Struct):
    """What is learnt of a leg as its batches come."""

    first_token_at: float | None = None
    prompt_tokens: int | None = None  # by the server's count, and without the reply's own ids
    cached_tokens: int | None = None
    weight_versions: dict[str, None] = {}  # a trainer may change them in mid reply


class Driver:
    """Drives one reply to its end."""

    def __init__(self, reply: Reply, failover: Failover, settings: ServerConfig) -> None:
        self.reply = reply
        self.failover = failover
        # Of the first leg that brought a token. A later one would count as cached what this reply has just sent.
        self.counts = LegCounts()
        self._settings = settings
        self._weight_versions: dict[str, None] = {}
        self._has_begun = False  # whether the sink has had a step
        self._advice = ""  # of the last server, should it have ignored a constraint

    async def run(self, sink: Sink) -> None:
        """Send the sink every step. The last one has the outcome, and nothing else."""
        reply = self.reply
        try:
            wanted = reply.advance()
            while wanted is not None:
                if isinstance(wanted, Encode):
                    wanted = reply.advance(await in_worker(None, wanted.ids))
                    continue
                if self._has_begun:  # until then, a failure can still get its own status
                    await _send(reply.output.take_step(), sink)
                wanted = reply.advance(await self._attempt(wanted, sink))
            step = reply.output.take_step()
            await _send(step, sink)
            await _send(Step(step.choice, [], [], outcome=reply.outcome, provenance=step.provenance), sink)
        except IgnoredConstraintError as error:
            raise BrokenPromiseError(f"{error}. {self._advice}") from None
        finally:
            reply.close()

    def result(self) -> ReplyResult:
        reply = self.reply
        output = reply.output
        count = len(output.ids)
        if reply.outcome:
            count = output.kept
        return ReplyResult(
            outcome=reply.outcome,
            turn=output.turn,
            call_outcomes=output.call_outcomes,
            ids=output.ids[:count],
            logprobs=output.logprobs[:count],
            written=sorted(position for position in output.provenance.written if position < count),
            is_exact=output.provenance.is_exact,
            mends=output.provenance.mends,
            slips=output.decoder.slips,
            readings=output.decoder.readings,
            loops=reply.loops,
            decoder=output.decoder.setup,
            attempts=self.failover.attempts,
            failovers=self.failover.count,
            first_token_at=self.counts.first_token_at,
            cached_tokens=self.counts.cached_tokens,
            weight_versions=list(self._weight_versions),
            replica=self.failover.replica,
        )

    async def _attempt(self, reader: LegReader, sink: Sink) -> RunEnd:
        try:
            return await self.failover.attempt(partial(self._run_leg, reader, sink))
        except ConstraintRefusedError as error:
            return ConstraintRejected(str(error))

    async def _run_leg(self, reader: LegReader, sink: Sink, replica: Replica) -> RunEnd:
        assert replica.upstream  # it has been examined
        self._advice = replica.upstream.constraint_advice
        leg = reader.leg
        if replica.upstream.needs_whole_characters(leg):
            leg = reader.from_whole_character()
        rank = self.failover.rank_on(replica)
        if rank is not None or self.failover.count:
            leg = replace(leg, rank=rank, is_failover=self.failover.has_moved_to(replica))
        output = self.reply.output
        with closing(RunningLeg(replica, leg, self.reply.ids_in(leg), reader, output, sink, self._settings)) as running:
            if self.counts.first_token_at is None:
                self.counts = running.counts
            try:
                end = await running.read_to_end()
            finally:
                self._has_begun |= running.has_sent_step
                self._weight_versions |= running.counts.weight_versions
                if self.counts.first_token_at is not None:
                    self.failover.persist()
            spare_ids = self._ids_before_usage(running, leg, end)
            if spare_ids is not None:
                self._has_begun |= isinstance(end, Ended)
                if self._has_begun:  # the client need not wait for the usage too
                    await _send(output.take_step(), sink)
                await running.wait_for_usage(spare_ids)
            await running.halt()
            return end

    def _ids_before_usage(self, running: "RunningLeg", leg: Leg, end: RunEnd) -> int | None:
        """How many more ids to put up with, if the server is about to end the leg by itself.

        That is worth a wait, since it then tells its usage, and keeps its connection.
        """
        if running.is_finished:
            return None
        if leg.constraint:  # a grammar that is complete allows only white space and the end
            needs_usage = self.counts is running.counts and self.counts.cached_tokens is None
            if needs_usage and isinstance(end, Halted | Ended):
                return 2
            return None
        output = self.reply.output
        has_ended_its_turn = output.decoder.stop_reason is None and output.decoder.token_count == len(output.ids)
        if has_ended_its_turn and isinstance(end, Ended):
            return 0
        return None


async def _send(step: Step, sink: Sink) -> None:
    has_news = step.events or step.ids or step.outcome or step.provenance
    if has_news and not sink.take(step):
        await sink.drain()


class _Congested:
    """The client is behind, so the leg has to wait."""


class RunningLeg:
    """One request to one replica. It is made when that starts, and dropped when it ends."""

    def __init__(
        self,
        replica: Replica,
        leg: Leg,
        own_ids: int,
        reader: LegReader,
        output: Output,
        sink: Sink,
        settings: ServerConfig,
    ) -> None:
        assert replica.upstream
        self.counts = LegCounts()
        self._heard_at = 0.0  # when the last batch with a token came
        self.rank = leg.rank
        self.has_sent_step = False
        self.is_finished = False  # by the server's own word
        self._replica = replica
        self._own_ids = own_ids  # in its prompt, after the request's
        self._reader = reader
        self._output = output
        self._sink = sink
        self._settings = settings
        self._lane = reader.lane(sink)
        self._request = replica.upstream.request(leg)
        self._waiting = Interruptible()
        self._waiting_since: float | None = None  # None while it waits for the client instead
        self._patience = settings.first_token_timeout
        self._timer: asyncio.Handle | None = None
        replica.open_legs.add(self)

    @property
    def heard_at(self) -> float:
        """When the last token came."""
        if self._lane:
            return max(self._heard_at, self._lane.sent_at)
        return self._heard_at

    async def read_to_end(self) -> RunEnd:
        """This task wakes only when the leg ends, or the client is behind. Nothing is read while it waits for that."""
        with self._waiting:
            while True:
                self._wait_for_upstream()
                try:
                    end = await self._request.read(self._take, self._lane)
                finally:
                    if self._lane:
                        self._lane.close()
                if not isinstance(end, _Congested):
                    assert end  # a leg's last batch always ends it
                    return end
                self._waiting_since = None
                await self._sink.drain()

    async def wait_for_usage(self, spare_ids: int) -> None:
        def take(batch: Batch) -> bool | None:
            nonlocal spare_ids
            self._count(batch)
            spare_ids -= len(batch.ids)
            return spare_ids < 0 or None

        self._patience = USAGE_SECONDS
        with suppress(UpstreamError), self._waiting:
            self._wait_for_upstream()
            await self._request.read(take)

    async def halt(self) -> None:
        self._waiting_since = None
        await self._request.halt()

    def interrupt(self, error: UpstreamError) -> None:
        """Give up on the replica, unless it is the client that is being waited for."""
        if self._waiting_since is not None:
            self._waiting.interrupt(error)

    def close(self) -> None:
        self._request.close()
        self._replica.open_legs.discard(self)
        if self._timer:
            self._timer.cancel()

    def _take(self, batch: Batch) -> RunEnd | _Congested | None:
        """A token's way from the upstream to the client. It runs in a callback of the event loop, and in no task."""
        if batch.cached_tokens is not None or batch.prompt_tokens is not None or batch.weight_version:
            self._count(batch)
        if batch.ids:
            now = time.monotonic()
            if not self._heard_at:
                self.counts.first_token_at = now
                self._patience = self._settings.token_timeout
            self._heard_at = now
        lane = self._lane
        if lane:
            lane.close()
        end = self._reader.take(batch)
        if end:
            self.is_finished = bool(batch.finish)
            return end
        step = self._output.take_step()
        # The first step goes even if it is empty, since it starts the client's stream.
        is_first = not self.has_sent_step
        if step.events or step.ids or step.provenance or is_first:
            self.has_sent_step = True
            if not self._sink.take(step):
                return _Congested()
            if lane and (is_first or len(batch.ids) == 1):  # a server that keeps sending several will go on so
                lane.open()
        return None

    def _count(self, batch: Batch) -> None:
        if batch.weight_version:
            self.counts.weight_versions[batch.weight_version] = None
        if batch.cached_tokens is not None:
            self.counts.cached_tokens = batch.cached_tokens
        if batch.prompt_tokens is not None and self.counts.prompt_tokens is None:
            self.counts.prompt_tokens = batch.prompt_tokens - self._own_ids

    def _wait_for_upstream(self) -> None:
        self._waiting_since = time.monotonic()
        if self._timer:
            self._timer.cancel()
        self._timer = asyncio.get_running_loop().call_soon(self._check_deadline)  # once the request has been sent

    def _check_deadline(self) -> None:
        """A token only moves the deadline. The timer finds that out when it rings, which costs next to nothing."""
        if self._waiting_since is None:
            return
        remaining = max(self._waiting_since, self.heard_at) + self._patience - time.monotonic()
        if remaining > 0:
            delay = min(remaining, self._settings.token_timeout)  # which applies from the first token on
            self._timer = asyncio.get_running_loop().call_later(delay, self._check_deadline)
        else:
            self.interrupt(UpstreamError(f"the model server sent no token for {self._patience:g} s", status=504))
