"""Reading one leg's batches: into the reply itself, or, for a side leg that the client never sees, into plain text."""

from collections.abc import Callable
from itertools import repeat
from typing import Protocol

from msgspec.structs import replace

from tokenweir.decoding.detokenizer import Detokenizer
from tokenweir.generation.checks import Refuse
from tokenweir.generation.lane import Lane
from tokenweir.generation.moves import Ended, Halted, Looped, Run, RunEnd
from tokenweir.generation.output import Output
from tokenweir.generation.results import Sink
from tokenweir.model.ids import Ids
from tokenweir.model.vocabulary import Vocabulary
from tokenweir.upstream.interface import Batch, Constraint, Leg, TokenLogprobs


class LegReader(Protocol):
    """A leg that a reply wants generated, and what reads its batches."""

    leg: Leg

    def take(self, batch: Batch) -> RunEnd | None:
        """Return how the leg has ended, or None if more is wanted."""

    def from_whole_character(self) -> Leg:
        """The leg, for a server that cannot go on from inside a character."""

    def lane(self, sink: Sink) -> Lane | None:
        """The short way to that sink, unless each token has to be looked at."""


def leg_after(plain: Leg, ids: list[int], constraint: Constraint | None) -> Leg:
    """The leg that goes on after these ids of a reply. `plain` is the one that would start it."""
    if not plain.max_tokens:  # the server is only to read the prompt, and not all take a limit of 0
        return replace(plain, max_tokens=1)
    if not (ids or constraint):
        return plain
    sampling = plain.sampling
    if sampling["min_tokens"]:
        sampling = sampling.replaced(min_tokens=max(sampling["min_tokens"] - len(ids), 0))
    if constraint and (sampling["min_tokens"] or sampling["ignore_eos"]):  # a grammar that is complete has to end
        sampling = sampling.replaced(min_tokens=0, ignore_eos=False)
    prompt = Ids.joined([plain.prompt, ids])
    room = plain.max_tokens - len(ids)
    return replace(plain, prompt=prompt, max_tokens=room, sampling=sampling, constraint=constraint, may_be_halted=True)


class RunReader:
    """Reads a leg of the reply itself into its `Output`, under the check of the `Run` that it belongs to."""

    def __init__(self, plain: Leg, run: Run, output: Output, loop_finder: "LoopFinder | None") -> None:
        if run.until:
            plain = replace(plain, may_be_halted=True)
        self.leg = leg_after(plain, output.ids, run.constraint)
        self.uncounted_tokens = 0  # that the server generated, but gave no id for
        self._plain = plain
        self._run = run
        self._output = output
        self._loop_finder = loop_finder
        watches_tokens = run.until or loop_finder or (run.check and not run.check.takes_batches)
        self._goes_by_token = bool(watches_tokens) or plain.top_logprobs is not None

    def take(self, batch: Batch) -> RunEnd | None:
        output = self._output
        if batch.uncounted_tokens or not batch.is_exact:
            output.note_inexact()
        room = self._plain.max_tokens - len(output.ids)
        if len(batch.ids) > room:  # from a server that was given no limit
            batch = Batch(batch.ids[:room], batch.logprobs, "length")
        if self._goes_by_token:
            end = self._take_by_token(batch)
        else:
            end = output.add_all(batch.ids, self._run.check)
        if end:
            return end
        if output.decoder.stopped:
            return Ended()
        if not batch.finish:
            return None
        self.uncounted_tokens = batch.uncounted_tokens
        return output.finish(batch.finish, self._run.check) or Ended()

    def from_whole_character(self) -> Leg:
        if self._output.decoder.unfinished_bytes:
            self._output.drop_unfinished_character()
            self.leg = leg_after(self._plain, self._output.ids, self._run.constraint)
        return self.leg

    def lane(self, sink: Sink) -> Lane | None:
        if self._goes_by_token:
            return None
        return Lane(self._output, self._run.check, self._plain.max_tokens, sink)

    def _take_by_token(self, batch: Batch) -> Refuse | Halted | Looped | None:
        """If the model is halted, the rest of the batch is dropped."""
        output = self._output
        run = self._run
        for token, logprobs in zip(batch.ids, batch.logprobs or repeat(TokenLogprobs()), strict=False):
            if refusal := output.add(token, logprobs, run.check):
                return refusal
            if output.decoder.stopped:
                break
            if run.until and run.until():
                return Halted()
            if self._loop_finder and self._loop_finder.add(token) and not output.decoder.inside_character:
                return Looped()
        return None


class SideReader:
    """Reads a side leg as plain text. `has_enough` is asked with all the text so far, and with the newest."""

    def __init__(self, leg: Leg, vocabulary: Vocabulary, has_enough: Callable[[list[str], str], bool]) -> None:
        self.leg = leg
        self.said: list[str] = []
        self.is_cut_off = False
        self._detokenizer = Detokenizer(vocabulary, lambda token: token.text, continues=True)
        self._has_enough = has_enough

    def take(self, batch: Batch) -> Halted | Ended | None:
        for token in batch.ids:
            if token in self.leg.stop_ids:
                return Ended()
            self.said.append(self._detokenizer.feed([token]))
            if self._has_enough(self.said, self.said[-1]):
                return Halted()
        self.is_cut_off = batch.finish == "length" or len(self.said) >= self.leg.max_tokens
        if batch.finish or self.is_cut_off:
            return Ended()
        return None

    def from_whole_character(self) -> Leg:
        return self.leg  # the gateway has written its last characters

    def lane(self, sink: Sink) -> None:
        return None


class LoopFinder:
    """Finds a passage that is repeated exactly and without a break, for `limit` tokens. Each token costs the same.

    The last few tokens are looked up to see where they last stood, which gives a period to test the next ones by.
    """

    _KEY_LENGTH = 8

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._ids: list[int] = []
        self._last_seen: dict[int, int] = {}
        self._key_length = min(self._KEY_LENGTH, limit)
        self._period = 0
        self._repeated = 0  # how many of the last tokens equal those a period before

    def add(self, token: int) -> bool:
        """Return whether the model is looping."""
        ids = self._ids
        ids.append(token)
        key = hash(tuple(ids[-self._key_length :]))
        if self._period and ids[-1 - self._period] == token:
            self._repeated += 1
        else:
            self._period = len(ids) - self._last_seen.get(key, len(ids))
            self._repeated = 0
            if self._period:
                self._repeated = self._key_length
        self._last_seen[key] = len(ids)
        # To quote an earlier passage is no loop, so the repetition has to cover a whole period.
        return self._repeated >= max(self._limit, self._period)
