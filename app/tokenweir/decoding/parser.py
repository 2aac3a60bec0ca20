"""The shape of a turn: reasoning, text and calls, in whatever order the format allows."""

import re
from collections.abc import Callable
from functools import partial
from typing import Literal

from tokenweir.decoding.arguments.schema import ToolSchemas
from tokenweir.decoding.calls import CallReader
from tokenweir.decoding.detokenizer import Controls
from tokenweir.decoding.format import Start
from tokenweir.decoding.grammar import Grammar
from tokenweir.decoding.markers import Markers, Match
from tokenweir.decoding.tape import BLANK, Flow, Reading, Tape
from tokenweir.decoding.transcript import Stretch, Transcript
from tokenweir.model.vocabulary import ControlToken

# "undecided": the model may still think. "thought": its reasoning is closed, and its answer has not begun.
Phase = Literal["undecided", "reasoning", "thought", "answer"]

_HEADER_WORD = re.compile(r" ?[\w?:]{0,32}(?:=[^\s<]{0,256})?")
_MAX_HEADER_WORDS = 8


class Parser:
    """Cuts one reply's characters into stretches of reasoning, text, names and arguments."""

    def __init__(
        self,
        grammar: Grammar,
        start: Start,
        controls: Controls,
        tools: ToolSchemas,
        show: Callable[[ControlToken], str],
        calls_in_reasoning: bool,
    ) -> None:
        self.phase: Phase = "thought"
        if grammar.format.reasoning:
            self.phase = "undecided"
        self.controls = controls
        self.tape = Tape([*grammar.vocabulary.split(start.markers), start.prefill or ""], controls)
        self._grammar = grammar
        self._transcript = Transcript(self.tape, show)
        self._calls = None
        self._boundaries = grammar.without_calls
        if grammar.calls and tools:
            self._calls = CallReader(grammar.calls, tools, self.tape, self._transcript)
            self._boundaries = grammar.with_calls
        self._in_reasoning = grammar.without_calls.in_reasoning
        if calls_in_reasoning:
            self._in_reasoning = self._boundaries.in_reasoning
        # Text that failed as a call is not tried again, so that no input is read more than twice.
        self._no_calls_before = 0
        if not start.prefill:
            self._no_calls_before = self.tape.at
        self._reading = self._read_turn()
        if self.tape.text:
            next(self._reading, None)

    @property
    def in_structure(self) -> bool:
        if self._calls is None:
            return False
        if self._calls.is_reading:
            return not (self._calls.in_value or self._calls.is_between_calls)
        opener = self.tape.undecided
        if opener is None or opener not in self._boundaries.call_openers:
            return False
        return 0 < len(opener.marker.head) <= self.tape.end - opener.start

    def feed(self, text: str) -> list[Stretch]:
        self.tape.extend(text)
        next(self._reading, None)
        return self._transcript.take()

    def finish(self, last: str, naturally: bool) -> list[Stretch]:
        self.tape.ended, self.tape.ended_naturally = True, naturally
        return self.feed(last)

    def close(self) -> None:
        """Let go of the suspended reader, which would otherwise keep this parser for the garbage collector."""
        self._reading.close()

    def _read_turn(self) -> Reading[None]:
        tape, grammar = self.tape, self._grammar
        expected, after_call = self._boundaries.before_answer, False
        while True:
            found = yield from tape.ahead(expected)
            if found is None or self._is_spent(found):
                if after_call and not (yield from tape.peek(gap=BLANK)):
                    return
                if not (yield from tape.peek()):
                    return
                self.phase, expected = "answer", self._boundaries.after_text
                if (found := (yield from self._read_text())) is None:
                    return
            after_call = False
            if found in grammar.reasoning_open:
                after_call = yield from self._read_reasoning(found)
            elif self._calls and found in self._boundaries.bare_in_text:
                after_call = (yield from self._read_draft(self._calls, found, self._boundaries.after_text)) is not None
                if not after_call:
                    self._transcript.add_prose("text", found.end)
                    expected = self._boundaries.in_text
            elif self._calls and found in self._boundaries.call_openers:
                after_call = yield from self._try_calls(self._calls, found)
            elif found in grammar.stray_headers:
                yield from self._skip_header(found)
            else:
                if self.phase == "answer" or found in grammar.text_open:
                    self.phase = "answer"
                else:
                    self.phase = "thought"
                yield from tape.pass_over(found)

    def _read_text(self) -> Reading[Match | None]:
        say = partial(self._transcript.add_prose, "text")
        markers = self._boundaries.in_text
        flow = Flow("text", markers.signs)
        while (found := (yield from self.tape.read_until(markers, say, flow=flow))) and self._is_spent(found):
            say(found.end)
        return found

    def _try_calls(self, calls: CallReader, opener: Match) -> Reading[bool]:
        self.phase = "answer"
        if (yield from calls.read(opener)):
            return True
        if opener.marker.is_distinct:
            self.tape.note_slip("a call was opened, but no tool's name can be read, so it is text", opener.start)
        self._no_calls_before = calls.failed_at
        return False

    def _read_reasoning(self, opener: Match) -> Reading[bool]:
        """Return whether it ended in calls."""
        tape = self.tape
        grammar = self._grammar
        say = partial(self._transcript.add_prose, "reasoning")
        self.phase = "reasoning"
        yield from tape.pass_over(opener)
        while again := (yield from tape.ahead(grammar.reasoning_open)):
            yield from tape.pass_over(again)
        flow = Flow("reasoning", self._in_reasoning.signs)
        while found := (yield from tape.read_until(self._in_reasoning, say, flow=flow)):
            if found in grammar.stray_headers:
                yield from self._skip_header(found)
                continue
            if found in grammar.text_open or found in grammar.reasoning_open:
                tape.note_slip("the reasoning has no closer", found.start)
                self.phase = "thought"
                return False
            if found in grammar.reasoning_close:
                self.phase = "thought"
                self._no_calls_before = min(self._no_calls_before, max(found.end, 0))
                yield from tape.pass_over(found)
                return False
            after = None
            if self._calls and not self._is_spent(found):
                after = yield from self._read_draft(self._calls, found, self._in_reasoning)
            if after == "answer":
                self.phase = after
                return True
            if after is None:
                say(found.end)
        return False

    def _skip_header(self, token: Match) -> Reading[None]:
        """Drop what is left of a header that became no marker: its known words, and any that a token ends."""
        tape = self.tape
        tape.at = token.end
        tape.note_slip("a header is garbled, and was dropped", token.start)
        for _ in range(_MAX_HEADER_WORDS):
            following = yield from tape.peek(gap=_HEADER_WORD)
            end = tape.reach(_HEADER_WORD)
            word = tape.text[tape.at - tape.base : end - tape.base].strip(" ?:")
            is_ended = end in tape.controls or not following
            if not (word in self._grammar.header_words or "=" in word or (is_ended and tape.at == token.end)):
                break
            tape.at = end
        yield from tape.skip_exactly(" ")

    def _read_draft(self, calls: CallReader, opener: Match, following: Markers) -> Reading[Phase | None]:
        """Read a call that may be only mentioned: one inside reasoning, or one with no marker after some text.

        It is real if the model ends its turn after it, or if it is too long to hold. Return the phase after it, or
        None if it is not real.
        """
        transcript = self._transcript
        openers = self._boundaries.call_openers
        is_closed = False
        transcript.open_draft(in_reasoning=self.phase == "reasoning")
        found: Match | None = opener
        while found and transcript.is_drafting():
            if found in self._grammar.reasoning_close:
                is_closed = True
                yield from self.tape.pass_over(found)
            elif not (found in openers and (yield from calls.read(found)) and calls.all_complete):
                break
            found = yield from self.tape.ahead(following)
        ends_turn = found is None and not (yield from self.tape.peek(gap=BLANK)) and self.tape.ended_naturally
        if ends_turn or not transcript.is_drafting():
            transcript.keep_draft()
            if ends_turn or is_closed:
                return "answer"
            return "reasoning"
        self._no_calls_before = max(self.tape.at, calls.failed_at)
        transcript.drop_draft()
        return None

    def _is_spent(self, found: Match) -> bool:
        return found.start < self._no_calls_before and found in self._boundaries.call_openers
