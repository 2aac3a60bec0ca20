"""One reply from start to end: the plan's moves, carried out against the model's replicas."""

import asyncio
from collections.abc import AsyncGenerator, Iterator
from contextlib import aclosing
from itertools import repeat

from msgspec.structs import replace

from tokenweir.decoding.events import Text
from tokenweir.generation.failover import Failover
from tokenweir.generation.guards import ignored_constraint
from tokenweir.generation.output import Output
from tokenweir.generation.plan import Move, Pick, Run, Write
from tokenweir.generation.steps import Outcome, ReplySummary, Step
from tokenweir.model.vocabulary import Vocabulary
from tokenweir.upstream.interface import Batch, Constraint, Leg, OneOf, TokenLogprobs, Upstream


class Reply:
    """`plain_leg` is the one leg that it takes if nothing has to be forced and nothing fails."""

    def __init__(
        self, plain_leg: Leg, moves: Iterator[Move], output: Output, failover: Failover, vocabulary: Vocabulary
    ) -> None:
        self.failover = failover
        self.outcome: Outcome | None = None
        self._plain_leg, self._moves, self._output, self._vocabulary = plain_leg, moves, output, vocabulary
        self._legs = 0
        self._cached_tokens = self._uncounted_tokens = 0

    @property
    def token_count(self) -> int:
        return self._output.decoder.token_count + self._uncounted_tokens

    def summary(self) -> ReplySummary:
        output, failover = self._output, self.failover
        ids = output.ids[: output.kept]
        return ReplySummary(
            self.outcome, ids, output._logprobs, output._origin, failover.first_token_at, failover.count
        )

    async def steps(self) -> AsyncGenerator[Step, None]:
        """The first comes with the upstream's first event, even if it is empty. The last has the outcome."""
        output, is_first = self._output, True
        for move in self._moves:
            if isinstance(move, Write):
                await self._write(move.text)
            elif isinstance(move, Pick):
                await self._pick(move)
            elif not (move.until and move.until()):
                async with aclosing(self._open(move)) as batches:
                    async for batch in batches:
                        if self._take(batch, move):
                            break
                        step = output.take_step()
                        if step.events or step.ids or is_first:
                            is_first = False
                            yield step
            if self._is_cut_off():
                break
        yield self._last_step()

    def _open(self, run: Run) -> AsyncGenerator[Batch, None]:
        output, start = self._output, len(self._output.ids)

        def next_leg(upstream: Upstream) -> Leg:
            if run.constraint:  # a server's grammar starts afresh with each request
                output.rewind()
            elif upstream.needs_whole_characters:
                output.drop_unfinished_character()
            return self._leg(output.ids, run.constraint)

        return self.failover.run(next_leg, lambda: run.constraint is None or output.kept <= start)

    def _leg(self, ids: list[int], constraint: Constraint | None) -> Leg:
        plain = self._plain_leg
        self._legs += 1
        if not (ids or constraint):
            return plain
        sampling = replace(plain.sampling, min_tokens=max(plain.sampling.min_tokens - len(ids), 0))
        if constraint:
            sampling = replace(sampling, min_tokens=0, ignore_eos=False)
        prompt, max_tokens = [*plain.prompt, *ids], plain.max_tokens - len(ids)
        return replace(plain, prompt=prompt, max_tokens=max_tokens, sampling=sampling, constraint=constraint)

    def _take(self, batch: Batch, run: Run) -> bool:
        """Return whether the leg is over."""
        output, decoder = self._output, self._output.decoder
        if batch.cached_tokens and self._legs == 1:
            self._cached_tokens = batch.cached_tokens
        if decoder.stopped:
            return bool(batch.finish or batch.ids)
        if not (run.screen or run.until or self._plain_leg.top_logprobs is not None):
            output.add_all(batch.ids)
        elif self._take_one_by_one(batch, run):
            return True
        if decoder.stopped:
            # After the model's own end token the server stops by itself, and then reports its cache hits.
            self.failover.is_winding_up = decoder.stop_reason is None and decoder.token_count == len(output.ids)
            return bool(batch.finish) or not self.failover.is_winding_up
        if not batch.finish:
            return False
        self._uncounted_tokens = batch.uncounted_tokens
        output.finish(batch.finish, run.screen)
        return True

    def _take_one_by_one(self, batch: Batch, run: Run) -> bool:
        """Return whether the leg was halted. The rest of the batch is then dropped."""
        output = self._output
        for token, logprobs in zip(batch.ids, batch.logprobs or repeat(TokenLogprobs()), strict=False):
            output.add(token, logprobs, run.screen)
            if output.refused or (run.until and run.until()):
                return True
            if output.decoder.stopped:
                break
        return False

    async def _write(self, text: str) -> None:
        ids = await self._encode(text)
        self._uncounted_tokens = 0
        if len(self._output.ids) + len(ids) > self._plain_leg.max_tokens:
            self._output.finish("length", lambda event: None if isinstance(event, Text) else event)
        else:
            self._output.write(ids)

    async def _pick(self, pick: Pick) -> None:
        before = self._output.ids + await self._encode(pick.lead)
        ids: list[int] = []

        def next_leg(_: Upstream) -> Leg:
            ids.clear()
            return self._leg(before, OneOf(pick.names))

        async with aclosing(self.failover.run(next_leg, lambda: True)) as batches:
            async for batch in batches:
                ids += batch.ids
                text = self._vocabulary.spell(ids).lstrip()
                could_go_on = any(name.startswith(text) and name != text for name in pick.names)
                if batch.finish or not could_go_on:
                    pick.picked = max((name for name in pick.names if text.startswith(name)), key=len, default="")
                    break
        if not pick.picked and batch.finish == "length":
            self._output.finish("length")
        elif not pick.picked:
            raise ignored_constraint()

    async def _encode(self, text: str) -> list[int]:
        encoder = self._vocabulary.tokenizer
        return await asyncio.to_thread(encoder.encode, text) if encoder.is_remote else encoder.encode(text)

    def _is_cut_off(self) -> bool:
        """Whether the client's limit or stop has ended the reply, whatever else the plan had in mind."""
        decoder = self._output.decoder
        return decoder.finish_reason == "length" or (decoder.stop_reason is not None and not self._output.refused)

    def _last_step(self) -> Step:
        output = self._output
        if not self._is_cut_off() and (output.refused or not output.decoder.stopped):
            output.rewind()
            output.finish("stop", lambda event: None)
        decoder = output.decoder
        output.kept = decoder.token_count
        step = output.take_step()
        step.outcome = self.outcome = Outcome(
            decoder.finish_reason or "stop",
            decoder.stop_reason,
            decoder.reasoning_tokens,
            self._cached_tokens,
            decoder.call_outcomes,
            decoder.unknown_ids,
        )
        return step
