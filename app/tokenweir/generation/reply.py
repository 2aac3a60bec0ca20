"""One reply, as a machine with no I/O. It carries out the plan's moves, and asks its driver for what they need.

request = reply.advance()          a `Leg` to generate, an `Encode`, or None at the end
end = reply.take(batch)            for each batch of a leg, until it returns how the leg has ended
request = reply.advance(end)       or with the ids of an `Encode`, or with `Lost` if the replica failed
step = reply.take_step()           whenever the client can be sent what is new
"""

from collections.abc import Callable, Generator, Sequence
from itertools import repeat
from typing import Any, TypeVar

from msgspec import Struct
from msgspec.structs import replace

from tokenweir.checking.schema import Schema
from tokenweir.checking.walker import Walker
from tokenweir.decoding.detokenizer import Detokenizer
from tokenweir.decoding.events import FinishReason
from tokenweir.decoding.writing import Plain
from tokenweir.generation.checks import Refuse
from tokenweir.generation.moves import (
    Ask,
    CutOffError,
    Ended,
    Halted,
    IgnoredConstraintError,
    Looped,
    Lost,
    Move,
    Moves,
    Pick,
    Rejected,
    Run,
    RunEnd,
    Write,
    Written,
)
from tokenweir.generation.output import Output
from tokenweir.generation.steps import Outcome
from tokenweir.model.ids import Ids
from tokenweir.model.vocabulary import Piece, Vocabulary
from tokenweir.upstream.interface import Batch, Constraint, Leg, OneOf, TokenLogprobs

T = TypeVar("T")
_ANY_JSON = Schema({}, is_enforced=False)


class Encode(Struct, frozen=True):
    """A request for the ids of some text. It is the driver's job, since a tokenizer may be remote."""

    pieces: Sequence[Piece]


Requests = Generator[Leg | Encode, Any, T]


class Reply:
    """`plain_leg` is the one leg that it takes if nothing has to be forced, mended or asked again."""

    def __init__(
        self, plain_leg: Leg, moves: Moves[None], output: Output, vocabulary: Vocabulary, loop_limit: int | None = None
    ) -> None:
        self.output = output
        self.outcome: Outcome | None = None
        self.loops = 0
        self.take: Callable[[Batch], RunEnd | None] = _no_leg  # the reader of the leg that is open
        self.take_step = output.take_step
        self._plain_leg = plain_leg
        self._vocabulary = vocabulary
        self._loop_limit = loop_limit
        self._run = Run()
        self._loop_finder: LoopFinder | None = None
        self._goes_by_token = False
        self._uncounted_tokens = 0
        self._requests = self._carry_out(moves)

    @property
    def token_count(self) -> int:
        return self.output.decoder.token_count + self._uncounted_tokens

    def advance(self, answer: RunEnd | list[int] | None = None) -> Leg | Encode | None:
        """Take the answer to the last request, and return the next."""
        try:
            return self._requests.send(answer)
        except StopIteration:
            return None

    def from_whole_character(self, leg: Leg) -> Leg:
        """The open leg, for a server that cannot go on from inside a character."""
        if self.take != self._take_for_run or not self.output.decoder.unfinished_bytes:
            return leg
        self.output.drop_unfinished_character()
        return self._leg(self.output.ids, leg.constraint)

    def ids_in(self, leg: Leg) -> int:
        """How many ids a leg's prompt has after the request's own."""
        return len(leg.prompt) - len(self._plain_leg.prompt)

    def close(self) -> None:
        """Let go of a reply that may not have reached its end, so that its prompt is freed at once."""
        self._requests.close()
        self.output.fold()

    def _carry_out(self, moves: Moves[None]) -> Requests[None]:
        is_cut_off = False
        result = None
        try:
            while True:
                result = yield from self._make(moves.send(result))
        except StopIteration:
            pass
        except CutOffError:
            is_cut_off = True
        finally:
            moves.close()
            self.take = _no_leg
            self._run = Run()
        self._conclude(is_cut_off)

    def _make(self, move: Move) -> Requests[Any]:
        match move:
            case Run():
                return self._make_run(move)
            case Write():
                return self._make_write(move)
            case Pick():
                return self._make_pick(move)
            case Ask():
                return self._make_ask(move)

    def _conclude(self, is_cut_off: bool) -> None:
        output = self.output
        output.end()
        decoder = output.decoder
        calls = output.call_outcomes
        reason: FinishReason = "tool_calls" if calls and "unfinished" not in calls else "stop"
        self.outcome = Outcome(
            "length" if is_cut_off else reason,
            decoder.stop_reason,
            decoder.reasoning_tokens,
            calls,
            decoder.unknown_ids,
        )

    # Legs of the reply itself

    def _make_run(self, run: Run) -> Requests[RunEnd]:
        output = self.output
        self._run = run
        self._loop_finder = LoopFinder(self._loop_limit) if self._loop_limit else None
        watches_tokens = run.until or self._loop_finder or (run.check and not run.check.takes_batches)
        self._goes_by_token = bool(watches_tokens) or self._plain_leg.top_logprobs is not None
        start = len(output.ids)
        end: RunEnd | None = output.judge((), run.check) or self._end_so_far()
        while end is None:
            if len(output.ids) >= max(self._plain_leg.max_tokens, 1):
                end = output.finish("length", run.check) or Ended()
                break
            self.take = self._take_for_run
            end = yield self._leg(output.ids, run.constraint)
            if isinstance(end, Lost) and (run.constraint is None or len(output.ids) == start):
                end = None  # a failover is just the same leg again, with the ids so far in its prompt
        if isinstance(end, Ended) and output.decoder.finish_reason == "length":
            raise CutOffError
        if isinstance(end, Looped):
            self.loops += 1
            if output.decoder.phase != "reasoning":
                output.finish("length", run.check)
                raise CutOffError
        return end

    def _end_so_far(self) -> RunEnd | None:
        if self._run.until and self._run.until():
            return Halted()
        return Ended() if self.output.decoder.stopped else None

    def _leg(self, ids: list[int], constraint: Constraint | None) -> Leg:
        plain = self._plain_leg
        if not plain.max_tokens:  # the server is only to read the prompt, and not all take a limit of 0
            return replace(plain, max_tokens=1)
        if not (ids or constraint):
            return replace(plain, may_be_halted=True) if self._run.until else plain
        sampling = replace(plain.sampling, min_tokens=max(plain.sampling.min_tokens - len(ids), 0))
        if constraint:
            sampling = replace(sampling, min_tokens=0, ignore_eos=False)
        prompt = Ids.joined([plain.prompt, ids])
        room = plain.max_tokens - len(ids)
        return replace(
            plain, prompt=prompt, max_tokens=room, sampling=sampling, constraint=constraint, may_be_halted=True
        )

    def _take_for_run(self, batch: Batch) -> RunEnd | None:
        output = self.output
        if batch.uncounted_tokens or not batch.is_exact:
            output.origin.is_exact = False
        room = self._plain_leg.max_tokens - len(output.ids)
        if len(batch.ids) > room:  # from a server that was given no limit
            batch = Batch(batch.ids[:room], batch.logprobs, "length")
        end = self._take_by_token(batch) if self._goes_by_token else output.add_all(batch.ids, self._run.check)
        if end:
            return end
        if output.decoder.stopped:
            return Ended()
        if not batch.finish:
            return None
        self._uncounted_tokens = batch.uncounted_tokens
        return output.finish(batch.finish, self._run.check) or Ended()

    def _take_by_token(self, batch: Batch) -> Refuse | Halted | Looped | None:
        """If the model is halted, the rest of the batch is dropped."""
        output = self.output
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

    # Text of our own

    def _make_write(self, write: Write) -> Requests[Written]:
        ids = yield from self._ids_for(write.text, write.at)
        if write.at + len(ids) > self._plain_leg.max_tokens:
            raise CutOffError
        self._uncounted_tokens = 0
        return Written(*self.output.write(ids, write.at, write.check))

    def _ids_for(self, text: Sequence[str], at: int) -> Requests[list[int]]:
        """The ids of some text that starts at this position. As far as the model's own spell it, they are kept."""
        vocabulary = self._vocabulary
        pieces: list[Piece] = []
        for fragment in text:
            pieces += [str(fragment)] if isinstance(fragment, Plain) else vocabulary.split(fragment)
        own = self.output.ids[at:]
        count, rest = vocabulary.spelled_by(own, pieces)
        new: list[int] = (yield Encode(rest)) if rest else []
        return own[:count] + new

    # Side legs

    def _make_pick(self, pick: Pick) -> Requests[int]:
        def is_decided(text: str) -> bool:
            return not any(choice.startswith(text) and choice != text for choice in pick.choices)

        def new_reader() -> _SideReader:
            return _SideReader(self._vocabulary, lambda said, _: is_decided("".join(said).lstrip()))

        leg = yield from self._side_leg(pick.lead, pick.at, OneOf(pick.choices))
        reader, end = yield from self._read_side_leg(leg, new_reader)
        text = "".join(reader.said).lstrip()
        if made := [choice for choice in pick.choices if text.startswith(choice)]:
            return pick.choices.index(max(made, key=len))
        if reader.is_cut_off:
            raise CutOffError
        raise IgnoredConstraintError(end.cause if isinstance(end, Rejected) else "")

    def _make_ask(self, ask: Ask) -> Requests[str | Rejected | None]:
        walker = Walker(_ANY_JSON)

        def new_reader() -> _SideReader:
            nonlocal walker
            walker = Walker(_ANY_JSON)
            return _SideReader(self._vocabulary, lambda _, new: walker.feed(new)[1] is not None or walker.is_done)

        leg = yield from self._side_leg(ask.lead, ask.at, ask.constraint)
        if ask.temperature is not None:  # with the client's seed, another try would only repeat the last
            leg = replace(leg, sampling=replace(leg.sampling, temperature=ask.temperature, seed=None))
        leg = replace(leg, max_tokens=min(leg.max_tokens, ask.max_tokens or leg.max_tokens))
        reader, end = yield from self._read_side_leg(leg, new_reader)
        if isinstance(end, Rejected):
            return end
        if isinstance(end, Ended) and not reader.is_cut_off:
            walker.settle()
        if reader.is_cut_off and not (walker.is_done or ask.max_tokens):
            raise CutOffError
        return walker.accepted.strip() if walker.is_done else None

    def _side_leg(self, lead: Sequence[str], at: int, constraint: Constraint | None) -> Requests[Leg]:
        ids = self.output.ids[:at] + (yield from self._ids_for(lead, at))
        if len(ids) >= self._plain_leg.max_tokens:
            raise CutOffError
        return replace(self._leg(ids, constraint), top_logprobs=None, greedy=None)

    def _read_side_leg(
        self, leg: Leg, new_reader: Callable[[], "_SideReader"]
    ) -> Requests[tuple["_SideReader", RunEnd]]:
        """The client has seen nothing of a side leg, so after a failure it starts afresh."""
        while True:
            reader = new_reader()
            self.take = lambda batch, reader=reader: reader.take(batch, leg)  # type: ignore[misc]
            end = yield leg
            if not isinstance(end, Lost):
                return reader, end


def _no_leg(batch: Batch) -> None:
    raise RuntimeError("the reply has no leg open")


class _SideReader:
    """Reads a side leg as plain text. `has_enough` is asked with all the text so far, and with the newest."""

    def __init__(self, vocabulary: Vocabulary, has_enough: Callable[[list[str], str], bool]) -> None:
        self.said: list[str] = []
        self.is_cut_off = False
        self._detokenizer = Detokenizer(vocabulary, lambda token: token.text, continues=True)
        self._has_enough = has_enough

    def take(self, batch: Batch, leg: Leg) -> Halted | Ended | None:
        for token in batch.ids:
            if token in leg.stop_ids:
                return Ended()
            self.said.append(self._detokenizer.feed([token]))
            if self._has_enough(self.said, self.said[-1]):
                return Halted()
        self.is_cut_off = batch.finish == "length" or len(self.said) >= leg.max_tokens
        return Ended() if batch.finish or self.is_cut_off else None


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
            self._repeated = self._key_length if self._period else 0
        self._last_seen[key] = len(ids)
        # To quote an earlier passage is no loop, so the repetition has to cover a whole period.
        return self._repeated >= max(self._limit, self._period)
