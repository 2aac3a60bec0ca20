"""The ids of one reply so far, and the one decoder that runs across all its legs."""

from collections.abc import Callable
from typing import Literal

from tokenweir.decoding.decoder import Decoder
from tokenweir.decoding.events import Event, Text
from tokenweir.generation.logprobs import LogprobPairer
from tokenweir.generation.steps import Origin, Step
from tokenweir.model.vocabulary import Vocabulary
from tokenweir.upstream.interface import TokenLogprobs

Screen = Callable[[Event], Event | None]  # passes an event, perhaps trimmed, or refuses it
WRITTEN_BY_GATEWAY = TokenLogprobs(0.0)
_NO_TEXT = Text(range(0), "")


class Output:
    """Ids up to `kept` are final. Those after it have shown the client nothing, so they can still be taken back."""

    def __init__(self, decoder: Decoder, vocabulary: Vocabulary, choice: int, with_logprobs: bool) -> None:
        self.decoder = decoder
        self.ids: list[int] = []
        self.kept = 0
        self.refused: Event | None = None
        self.thinking_tokens = 0  # counted only while ids are added one by one
        self._vocabulary, self._choice = vocabulary, choice
        self._logprobs: list[TokenLogprobs] = []
        self._pairer = LogprobPairer(vocabulary) if with_logprobs else None
        self._events: list[Event] = []
        self._reported = 0
        self._origin = Origin(decoder, set())

    def add_all(self, ids: list[int]) -> None:
        self.ids += ids
        if events := self.decoder.feed(ids):
            self._events += events
            self.kept = events[-1].tokens.stop

    def add(self, token: int, logprobs: TokenLogprobs, screen: Screen | None) -> None:
        decoder, phase = self.decoder, self.decoder.phase
        self.ids.append(token)
        if self._pairer:
            self._logprobs.append(logprobs)
        self.thinking_tokens += phase == "reasoning"
        has_shown = self._pass(decoder.feed(token), screen)
        if screen and phase != "reasoning" and decoder.stop_reason and not (self.refused or decoder.call_outcomes):
            # A stop in prose that is not wanted anyway must not end the reply.
            self.refused = None if screen(_NO_TEXT) else _NO_TEXT
        has_crossed = decoder.phase != phase and decoder.phase != "answer" and not (self.refused or decoder.stopped)
        if has_shown or has_crossed:
            self.kept = decoder.token_count

    def write(self, ids: list[int]) -> None:
        """Add ids that the model did not generate."""
        for token in ids:
            self._origin.written.add(len(self.ids))
            self.add(token, WRITTEN_BY_GATEWAY, None)
        self.kept = len(self.ids)

    def finish(self, reason: Literal["stop", "length"], screen: Screen | None = None) -> None:
        if self._pass(self.decoder.finish(reason), screen):
            self.kept = self.decoder.token_count

    def rewind(self, decoder: Decoder | None = None) -> None:
        """Go back to the last kept id, with another decoder if one is given."""
        if decoder or self.kept < len(self.ids) or self.decoder.stopped:
            self.decoder = self._origin.decoder = decoder or self.decoder
            self._replay(self.kept)
        self.refused = None

    def drop_unfinished_character(self) -> None:
        """A token may also hold whole characters, which are perhaps out. Other ids for those take its place."""
        if not (unfinished := self.decoder.unfinished_bytes):
            return
        count, tail = len(self.ids), b""
        while len(tail) < unfinished:
            count -= 1
            tail = self._vocabulary.token_bytes.get(self.ids[count], b"") + tail
        self.ids[count:] = self._vocabulary.ids_for(tail[:-unfinished])
        self._logprobs += [TokenLogprobs()] * (len(self.ids) - len(self._logprobs)) if self._pairer else []
        self._replay(len(self.ids))
        if self.kept > count:
            self.kept = self._reported = len(self.ids)

    def take_step(self) -> Step:
        events, self._events = self._events, []
        step = Step(self._choice, events, self.ids[self._reported : self.kept], None, None, self._origin)
        self._reported = self.kept
        if self._pairer:
            step.events, step.logprobs = self._pairer.release(
                events, self.decoder.settled_tokens, self.ids, self._logprobs
            )
        return step

    def _pass(self, events: list[Event], screen: Screen | None) -> bool:
        """Return whether any event was passed."""
        count = len(self._events)
        for event in events:
            if (passed := screen(event) if screen else event) is None:
                self.refused = event
                break
            self._events.append(passed)
        return len(self._events) > count

    def _replay(self, count: int) -> None:
        del self.ids[count:], self._logprobs[count:]
        self.decoder.reset()
        self.decoder.feed(self.ids)
