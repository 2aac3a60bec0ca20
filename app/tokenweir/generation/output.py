"""A reply so far: its ids, the one decoder that runs across all its legs, and what the client is still to get."""

from collections import deque
from collections.abc import Sequence
from typing import Literal

from tokenweir.decoding.decoder import Clearance, Decoder
from tokenweir.decoding.events import CallEnd, CallOutcome, CallStart, Event, Folding, Text, Turn
from tokenweir.generation.checks import Check, Pass, Refuse
from tokenweir.generation.request import GenerationRequest
from tokenweir.generation.results import Mend, Provenance, Step
from tokenweir.model.vocabulary import Vocabulary
from tokenweir.upstream.interface import ScoredToken, TokenLogprobs

_MOST_UNFOLDED = 64  # events. Folded, they take a tenth of the memory
WRITTEN_BY_GATEWAY = TokenLogprobs(0.0)


class Output:
    """The ids of one reply, and their events.

    The ids after `kept` have shown the client nothing, so they can simply be taken back. So can those of a call that
    is still open, if it is then written anew up to where the client's copy has got.
    """

    def __init__(self, decoder: Decoder, vocabulary: Vocabulary, choice: int, request: GenerationRequest) -> None:
        self.decoder = decoder
        self.ids: list[int] = []
        self.logprobs: list[TokenLogprobs] = []  # one for each id, if they are asked for
        self.kept = 0
        self.thinking_tokens = 0  # counted only while ids are added one by one
        self.call_outcomes: list[CallOutcome] = []  # of the calls as the client got them
        self.provenance = Provenance(decoder, self.ids)
        self._vocabulary = vocabulary
        self.choice = choice
        self._id_report = request.id_report
        self._keeps_logprobs = request.keeps_logprobs or request.top_logprobs is not None
        self._pairer: _LogprobPairer | None = None
        if request.top_logprobs is not None:
            self._pairer = _LogprobPairer(vocabulary)
        self._unjudged: deque[Event] = deque()  # those that came after a refusal
        self._events: list[Event] = []
        self._open_call_from: int | None = None
        self._reported = 0
        self._folding = Folding()
        self._unfolded: list[Event] = []

    @property
    def turn(self) -> Turn:
        """All that the client has been given."""
        self._fold()
        return self._folding.turn

    def add_all(self, ids: list[int], check: Check | None) -> Refuse | None:
        """Add generated ids at once. That is quicker, but `kept` is then only as exact as the events are."""
        self.ids += ids
        events = self.decoder.feed(ids)
        if not (events or self._unjudged):
            return None
        if check and (len(events) != 1 or self._unjudged or not check.lets_by(events[0])):
            return self.judge(events, check)
        if events:
            self._events += events
            if check is None or events[-1].tokens.stop > self.kept:
                self.kept = events[-1].tokens.stop
        return None

    def clearance(self, check: Check | None) -> Clearance | None:
        """Which ids the client may get before they are added. None may, if it gets more than their text."""
        if self._id_report != "none" or self._keeps_logprobs or self._unjudged:
            return None
        clearance = self.decoder.clearance()
        if clearance and check and not check.lets_by(clearance.sample):
            return None
        return clearance

    def add_sent(self, ids: list[int], check: Check | None) -> None:
        """Add ids whose text the client already has, since the `clearance` covered them."""
        self.ids += ids
        event = self.decoder.feed_cleared(ids)
        if event is None:
            return
        if check:
            is_passed = check.lets_by(event)
            assert is_passed
        self.kept = event.tokens.stop
        self._unfolded.append(event)

    def add(self, token: int, logprobs: TokenLogprobs, check: Check | None) -> Refuse | None:
        decoder = self.decoder
        phase = decoder.phase
        self.ids.append(token)
        if self._keeps_logprobs:
            self.logprobs.append(logprobs)
        if phase == "reasoning":
            self.thinking_tokens += 1
        refusal = self.judge(decoder.feed(token), check)
        # The markers around the reasoning give no event, but there is no going back over them.
        if decoder.phase not in (phase, "answer") and not (refusal or decoder.stopped):
            self.kept = decoder.token_count
        return refusal

    def finish(self, reason: Literal["stop", "length"], check: Check | None) -> Refuse | None:
        return self.judge(self.decoder.finish(reason), check)

    def judge(self, events: Sequence[Event], check: Check | None) -> Refuse | None:
        """Pass on what the check lets through, up to its first refusal. The rest waits for the next call."""
        unjudged = self._unjudged
        unjudged += events
        while unjudged:
            event = unjudged.popleft()
            if check is None:
                self.show([event])
                continue
            verdict = check.judge(event)
            if isinstance(verdict, Pass):
                self.show(verdict.events)
                for reason in verdict.rewordings:
                    self.note_mend(Mend("reading", reason, event.tokens.start, ()))
            elif isinstance(verdict, Refuse):
                self.show(verdict.passed)
                return verdict
        return None

    def show(self, events: Sequence[Event]) -> None:
        for event in events:
            self._events.append(event)
            self.kept = max(self.kept, event.tokens.stop)
            if isinstance(event, CallStart):
                origins = self.decoder.call_origins
                self._open_call_from = self._reported
                if event.index < len(origins):
                    self._open_call_from = origins[event.index].tokens
            elif isinstance(event, CallEnd):
                self._open_call_from = None
                self.call_outcomes.append(event.outcome)

    def note_mend(self, mend: Mend) -> None:
        self.provenance.mends.append(mend)

    def note_inexact(self) -> None:
        """Some ids are not the very ones that were sampled."""
        self.provenance.is_exact = False

    def write(self, ids: list[int], at: int, check: Check | None) -> tuple[int, list[int], Refuse | None]:
        """Put these ids in place of all from position `at` on. Any that are there already stay the model's.

        Return the first position that changed, the ids that were taken back, and any refusal.
        """
        same = 0
        for old, new in zip(self.ids[at:], ids, strict=False):
            if old != new:
                break
            same += 1
        changed = at + same
        taken_back = self.ids[changed:]
        logprobs = self.logprobs[at:changed] + [WRITTEN_BY_GATEWAY] * (len(ids) - same)
        written = {position for position in self.provenance.written if position < changed}
        self.rewind(at)
        self.provenance.written = written | set(range(changed, at + len(ids)))
        if self._keeps_logprobs:
            self.logprobs += logprobs
        refusal = self.add_all(ids, check)
        if check is None:
            self.kept = len(self.ids)
        return changed, taken_back, refusal

    def rewind(self, count: int | None = None, decoder: Decoder | None = None) -> None:
        """Keep only so many ids, or the `kept` ones. Another decoder may take over."""
        if count is None:
            count = self.kept
        self._unjudged.clear()
        self.kept = min(self.kept, count)
        if decoder or count < len(self.ids) or self.decoder.stopped:
            self.decoder = self.provenance.decoder = decoder or self.decoder
            del self.ids[count:]
            self._replay()

    def drop_unfinished_character(self) -> None:
        """End the ids on a whole character. A token may also hold whole ones, so other ids for those take its place."""
        self.note_inexact()
        unfinished = self.decoder.unfinished_bytes
        count = len(self.ids)
        tail = b""
        while len(tail) < unfinished:
            count -= 1
            tail = self._vocabulary.token_bytes.get(self.ids[count], b"") + tail
        self.ids[count:] = self._vocabulary.ids_for(tail[:-unfinished])
        if self._keeps_logprobs:
            self.logprobs += [TokenLogprobs()] * (len(self.ids) - len(self.logprobs))
        self._replay()
        if self.kept > count:
            self.kept = len(self.ids)
        if self._reported > count:
            self._reported = len(self.ids)

    def end(self) -> None:
        """The reply is over. What the decoder still holds is dropped, and a call that is open stays unfinished."""
        self.decoder.finish("stop")
        self.kept = count = self.decoder.token_count
        if self._open_call_from is not None:
            self.show([CallEnd(range(count, count), len(self.call_outcomes), "unfinished")])

    def take_step(self) -> Step:
        """All that is new for the client."""
        step = Step(self.choice, self._events, [])
        self._unfolded += self._events
        self._events = []
        if len(self._unfolded) > _MOST_UNFOLDED:
            self._fold()
        if self._id_report != "none":
            final = self.kept
            if self._open_call_from is not None:  # a mend may yet write that call anew
                final = min(final, self._open_call_from)
            step.ids = self.ids[self._reported : final]
            if self._id_report == "live":
                step.provenance = self.provenance
            self._reported = max(self._reported, final)
        if self._pairer:
            settled = self.decoder.settled_tokens
            step.events, step.logprobs = self._pairer.release(step.events, settled, self.ids, self.logprobs)
        return step

    def _fold(self) -> None:
        """Bring `turn` up to date."""
        self._folding.add(self._unfolded)
        self._unfolded.clear()

    def _replay(self) -> None:
        """Bring the decoder to the end of the ids. It cannot go back, so it reads them all again."""
        count = len(self.ids)
        del self.logprobs[count:]
        self.provenance.written = {position for position in self.provenance.written if position < count}
        self.provenance.revision += 1
        self.decoder.reset()
        self.decoder.feed(self.ids)


class _LogprobPairer:
    """Pairs logprobs with text. A token's goes out once, with the last of its bytes that the client sees.

    So text waits here while the rest of its last token is held back: that may yet be shown, or be trimmed.
    """

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._controls = vocabulary.controls
        self._waiting: deque[Event] = deque()
        self._paired = 0

    def release(
        self, events: list[Event], settled: int, ids: Sequence[int], logprobs: Sequence[TokenLogprobs]
    ) -> tuple[list[Event], list[list[ScoredToken]]]:
        """The events that can go out, and the tokens of each."""
        waiting = self._waiting
        waiting += events
        released: list[Event] = []
        scored: list[list[ScoredToken]] = []
        while waiting and not (isinstance(waiting[0], Text) and waiting[0].tokens.stop > settled):
            event = waiting.popleft()
            released.append(event)
            if isinstance(event, Text):
                scored.append(self._tokens_of(event, ids, logprobs))
            else:
                scored.append([])
        return released, scored

    def _tokens_of(self, event: Text, ids: Sequence[int], logprobs: Sequence[TokenLogprobs]) -> list[ScoredToken]:
        stop = event.tokens.stop
        if self._waiting and isinstance(self._waiting[0], Text):  # which may share its last token
            stop = min(stop, self._waiting[0].tokens.start)
        positions = range(max(event.tokens.start, self._paired), min(stop, len(ids)))
        self._paired = max(stop, self._paired)
        return [(ids[at], logprobs[at]) for at in positions if self._is_shown(ids[at], event)]

    def _is_shown(self, token: int, event: Text) -> bool:
        control = self._controls.get(token)
        return control is None or not control.special or control.text in event.text
