"""One reply, as a machine with no I/O. It carries out the plan's moves, and asks its driver for what they need.

wanted = reply.advance()           a `LegReader` whose leg is to be generated, an `Encode`, or None at the end
end = wanted.take(batch)           for each batch of that leg, until it returns how the leg has ended
wanted = reply.advance(end)        or with the ids of an `Encode`, or with `Lost` if the replica failed
step = reply.output.take_step()    whenever the client can be sent what is new
"""

from collections.abc import Callable, Generator, Sequence
from typing import Any, TypeVar

from msgspec import Struct
from msgspec.structs import replace

from tokenweir.checking.schema import Schema
from tokenweir.checking.walker import Walker
from tokenweir.decoding.events import FinishReason
from tokenweir.decoding.writing import Plain
from tokenweir.generation.legs import LegReader, LoopFinder, RunReader, SideReader, leg_after
from tokenweir.generation.moves import (
    Ask,
    ConstraintRejected,
    CutOffError,
    Ended,
    Halted,
    IgnoredConstraintError,
    Looped,
    Move,
    Moves,
    Pick,
    Run,
    RunEnd,
    Write,
    Written,
)
from tokenweir.generation.output import Output
from tokenweir.generation.results import Outcome
from tokenweir.model.vocabulary import Piece, Vocabulary
from tokenweir.routing.failover import Lost
from tokenweir.upstream.interface import Constraint, Leg, OneOf

T = TypeVar("T")
_ANY_JSON = Schema({}, is_enforced=False)


class Encode(Struct, frozen=True):
    """A request for the ids of some text. It is the driver's job, since a tokenizer may be remote."""

    pieces: Sequence[Piece]
    vocabulary: Vocabulary

    def ids(self) -> list[int]:
        """May block."""
        return self.vocabulary.encode_continuation(self.pieces)


Requests = Generator[LegReader | Encode, Any, T]


class Reply:
    """`plain_leg` is the one leg that it takes if nothing has to be forced, mended or asked again."""

    def __init__(
        self, plain_leg: Leg, moves: Moves[None], output: Output, vocabulary: Vocabulary, loop_limit: int | None = None
    ) -> None:
        self.output = output
        self.outcome: Outcome | None = None
        self.loops = 0
        self._plain_leg = plain_leg
        self._vocabulary = vocabulary
        self._loop_limit = loop_limit
        self._uncounted_tokens = 0
        self._requests = self._carry_out(moves)

    @property
    def token_count(self) -> int:
        return self.output.decoder.token_count + self._uncounted_tokens

    def advance(self, answer: RunEnd | list[int] | None = None) -> LegReader | Encode | None:
        """Take the answer to the last request, and return the next."""
        try:
            return self._requests.send(answer)
        except StopIteration:
            return None

    def ids_in(self, leg: Leg) -> int:
        """How many ids a leg's prompt has after the request's own."""
        return len(leg.prompt) - len(self._plain_leg.prompt)

    def close(self) -> None:
        """Let go of a reply that may not have reached its end, so that its prompt is freed at once."""
        self._requests.close()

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
        reason: FinishReason = "stop"
        if is_cut_off:
            reason = "length"
        elif calls and "unfinished" not in calls:
            reason = "tool_calls"
        self.outcome = Outcome(reason, decoder.stop_reason, decoder.reasoning_tokens, calls, decoder.unknown_ids)

    # Legs of the reply itself

    def _make_run(self, run: Run) -> Requests[RunEnd]:
        output = self.output
        loop_finder = None
        if self._loop_limit:
            loop_finder = LoopFinder(self._loop_limit)
        start = len(output.ids)
        end: RunEnd | None = output.judge((), run.check) or self._end_so_far(run)
        while end is None:
            if len(output.ids) >= max(self._plain_leg.max_tokens, 1):
                end = output.finish("length", run.check) or Ended()
                break
            reader = RunReader(self._plain_leg, run, output, loop_finder)
            end = yield reader
            self._uncounted_tokens = reader.uncounted_tokens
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

    def _end_so_far(self, run: Run) -> RunEnd | None:
        if run.until and run.until():
            return Halted()
        if self.output.decoder.stopped:
            return Ended()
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
            if isinstance(fragment, Plain):
                pieces.append(str(fragment))
            else:
                pieces += vocabulary.split(fragment)
        own = self.output.ids[at:]
        count, rest = vocabulary.spelled_by(own, pieces)
        if not rest:
            return own[:count]
        new: list[int] = yield Encode(rest, vocabulary)
        return own[:count] + new

    # Side legs

    def _make_pick(self, pick: Pick) -> Requests[int]:
        def is_decided(text: str) -> bool:
            return not any(choice.startswith(text) and choice != text for choice in pick.choices)

        leg = yield from self._side_leg(pick.lead, pick.at, OneOf(pick.choices))

        def new_reader() -> SideReader:
            return SideReader(leg, self._vocabulary, lambda said, _: is_decided("".join(said).lstrip()))

        reader, end = yield from _read_side_leg(new_reader)
        text = "".join(reader.said).lstrip()
        if made := [choice for choice in pick.choices if text.startswith(choice)]:
            return pick.choices.index(max(made, key=len))
        if reader.is_cut_off:
            raise CutOffError
        if isinstance(end, ConstraintRejected):
            raise IgnoredConstraintError(end.cause)
        raise IgnoredConstraintError

    def _make_ask(self, ask: Ask) -> Requests[str | ConstraintRejected | None]:
        leg = yield from self._side_leg(ask.lead, ask.at, ask.constraint)
        if ask.temperature is not None:  # with the client's seed, another try would only repeat the last
            leg = replace(leg, sampling=leg.sampling.replaced(temperature=ask.temperature, seed=None))
        leg = replace(leg, max_tokens=min(leg.max_tokens, ask.max_tokens or leg.max_tokens))
        walker = Walker(_ANY_JSON)

        def new_reader() -> SideReader:
            nonlocal walker
            walker = Walker(_ANY_JSON)
            return SideReader(leg, self._vocabulary, lambda _, new: walker.feed(new)[1] is not None or walker.is_done)

        reader, end = yield from _read_side_leg(new_reader)
        if isinstance(end, ConstraintRejected):
            return end
        if isinstance(end, Ended) and not reader.is_cut_off:
            walker.settle()
        if reader.is_cut_off and not (walker.is_done or ask.max_tokens):
            raise CutOffError
        if not walker.is_done:
            return None
        return walker.accepted.strip()

    def _side_leg(self, lead: Sequence[str], at: int, constraint: Constraint | None) -> Requests[Leg]:
        ids = self.output.ids[:at] + (yield from self._ids_for(lead, at))
        if len(ids) >= self._plain_leg.max_tokens:
            raise CutOffError
        return replace(leg_after(self._plain_leg, ids, constraint), top_logprobs=None, greedy=None)


def _read_side_leg(new_reader: Callable[[], SideReader]) -> Requests[tuple[SideReader, RunEnd]]:
    """The client has seen nothing of a side leg, so after a failure it starts afresh."""
    while True:
        reader = new_reader()
        end = yield reader
        if not isinstance(end, Lost):
            return reader, end
