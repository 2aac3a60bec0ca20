"""Checks on a reply's events. Each event is passed on, held, or refused, and a refusal halts the model."""

import re
import secrets
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from msgspec import Struct

from tokenweir.checking.schema import Schema
from tokenweir.checking.walker import Fault, Walker
from tokenweir.decoding.decoder import CallOrigin, Decoder
from tokenweir.decoding.events import CallArguments, CallEnd, CallOutcome, CallStart, Event, Reasoning, Text
from tokenweir.errors import RequestError
from tokenweir.generation.request import Requirements

_LEXEME = re.compile(r'\s*+(?:"(?:[^"\\]++|\\.)*+"|[{}\[\],:]|[^\s{}\[\],:"]++(?=.))', re.DOTALL)
_PROSE = (Text, Reasoning)


class Pass(Struct, gc=False):
    """The client gets these events: usually the one judged, perhaps reworded, or with some that were held."""

    events: list[Event]
    rewordings: Sequence[str] = ()  # the reason for each


class Hold(Struct, frozen=True):
    """The client gets nothing for now."""


class Refuse(Struct, frozen=True):
    """The model has to halt. With a `fault` there is something to mend, and without one the event is just unwanted."""

    event: Event
    fault: Fault | None = None
    passed: Sequence[Event] = ()  # what was good before it


Verdict = Pass | Hold | Refuse
HOLD = Hold()


class Check(ABC):
    """Judges the events of one or more legs."""

    takes_batches = False  # if not, ids are decoded one by one, so that the model is halted at the very token

    @abstractmethod
    def judge(self, event: Event) -> Verdict: ...

    def lets_by(self, event: Event) -> bool:
        """Pass an event at once, if it is of the usual kind that needs no verdict. If not, it has yet to be judged.

        If one with no text passes, so must all of its kind that the decoder's `Clearance` covers.
        """
        return False


class OnlyReasoning(Check):
    """Refuses the start of the answer."""

    def judge(self, event: Event) -> Verdict:
        if isinstance(event, Reasoning):
            return Pass([event])
        return Refuse(event)


class Unless(Check):
    """Another check, or none, but everything is refused while a condition holds."""

    def __init__(self, condition: Callable[[], bool], otherwise: Check | None) -> None:
        self._condition = condition
        self._otherwise = otherwise

    def judge(self, event: Event) -> Verdict:
        if self._condition():
            return Refuse(event)
        if self._otherwise:
            return self._otherwise.judge(event)
        return Pass([event])


class ChoiceCheck(Check):
    """The text has to be one of some choices."""

    def __init__(self, choices: Sequence[str]) -> None:
        self._choices = choices
        self._text = ""

    @property
    def is_done(self) -> bool:
        return self._text.strip() in map(str.strip, self._choices)

    @property
    def endings(self) -> list[str]:
        """What is still to come of each choice that the text so far begins."""
        start = self._text.lstrip()
        if not start:
            return list(self._choices)
        return [choice.lstrip()[len(start) :] for choice in self._choices if choice.lstrip().startswith(start)]

    def judge(self, event: Event) -> Verdict:
        if not isinstance(event, Text):
            return Refuse(event)
        text = self._text + event.text
        if not any(choice.strip().startswith(text.strip()) for choice in self._choices):
            return Refuse(event)
        self._text = text
        return Pass([event])


class AnswerCheck(Check):
    """The text has to be JSON that meets a schema, together with the client's `prefill`.

    An event passes only whole, so what has been shown always ends where a token does, and can be gone on from.
    """

    def __init__(self, schema: Schema, prefill: str) -> None:
        self._schema = schema
        self._shown = [prefill]
        if fault := self.restart():
            if self.walker.accepted.strip():
                raise RequestError(
                    f"the prefill cannot begin an answer in that schema: {fault.reason}", param="messages"
                )
            self._shown = []  # it is only a lead-in
            self.restart()

    @property
    def shown(self) -> str:
        return "".join(self._shown)

    def restart(self) -> Fault | None:
        """Forget all that has not been shown."""
        self.walker = Walker(self._schema)
        self._waiting: deque[Text] = deque()
        accepted, fault = self.walker.feed(self.shown)
        self._unclaimed = len(accepted) - len(self.shown)  # characters that are accepted, and not yet shown
        return fault

    def judge(self, event: Event) -> Verdict:
        if self.walker.is_done:
            return Refuse(event)
        if not isinstance(event, Text):
            return Refuse(event, Fault("syntax", "the answer is not JSON"))
        self._waiting.append(event)
        accepted, fault = self.walker.feed(event.text)
        passed = self._release(accepted)
        if fault:
            return Refuse(event, fault, passed)
        if passed:
            return Pass(passed)
        return HOLD

    def finish(self) -> tuple[list[Event], Fault | None]:
        """The model has ended its turn. Return what that releases, and the fault if the value is not whole."""
        if self.walker.is_done:
            return [], None
        accepted, fault = self.walker.settle()
        passed = self._release(accepted)
        if self.walker.is_done:
            return passed, None
        return passed, fault or self.walker.early_end()

    def _release(self, accepted: str) -> list[Event]:
        self._unclaimed += len(accepted)
        passed: list[Event] = []
        while self._waiting and self._unclaimed > 0:
            event = self._waiting[0]
            if len(event.text) > self._unclaimed:
                if not self.walker.is_done:
                    break
                event = Text(event.tokens, event.text[: self._unclaimed])  # the last token holds more than the value
            self._waiting.popleft()
            self._unclaimed -= len(event.text)
            self._shown.append(event.text)
            passed.append(event)
        return passed


class _Repetition:
    """Drops the JSON that the decoder reads again from a call that was written anew.

    It counts lexemes, since the format may have changed the spaces and escapes.
    """

    def __init__(self, known: str) -> None:
        self.remaining = len(_LEXEME.findall(known + " "))
        self._unread = ""

    def after(self, text: str) -> str:
        """What is new in the text."""
        text = self._unread + text
        at = 0
        while self.remaining and (found := _LEXEME.match(text, at)):
            self.remaining -= 1
            at = found.end()
        if self.remaining:
            self._unread = text[at:]
            return ""
        self._unread = ""
        return text[at:]


@dataclass(slots=True)
class OpenCall:
    """The call that is being checked. Its walker's accepted text is what the client has, or is about to get."""

    index: int
    name: str
    origin: CallOrigin
    walker: Walker
    is_shown: bool = True  # its name
    unsent: str = ""  # accepted text that a mend has added
    faults: int = 0
    repetition: _Repetition | None = None
    broken: list[str] | None = None  # where nothing is enforced: all from a syntax fault on, held to the call's end


class CallCheck(Check):
    """Calls have to name a tool that may be called, and their arguments to be JSON that meets an enforced schema.

    It lasts for a whole reply. A mend makes the decoder read the call again, and what comes twice is dropped here.
    """

    def __init__(self, requirements: Requirements, decoder: Decoder) -> None:
        self.call: OpenCall | None = None
        self.count = 0  # of the calls that are over
        self._requirements = requirements
        self._decoder = decoder
        self._refuses_text = bool(requirements.answer) or requirements.tool_choice.mode == "required"
        self._rewritten_from = 0
        self._readings_told = 0  # of the decoder's
        self.takes_batches = not requirements.answer

    def judge(self, event: Event) -> Verdict:
        call = self.call
        if isinstance(event, Text | Reasoning):
            return self._judge_prose(event)
        if event.index < self.count:
            return HOLD
        if isinstance(event, CallStart):
            if call:  # it has been written anew
                return HOLD
            return self._judge_name(event)
        if call is None or call.walker.is_done:
            return HOLD
        if isinstance(event, CallArguments):
            return self._judge_arguments(call, event)
        return self._judge_end(call, event)

    def lets_by(self, event: Event) -> bool:
        call = self.call
        if call is None:
            return type(event) in _PROSE and not (self._refuses_text or self.count or self._rewritten_from)
        is_its_own = type(event) is CallArguments and event.index == call.index
        is_plain = call.is_shown and not (call.broken or call.unsent or call.repetition)
        return is_its_own and is_plain and call.walker.extend_string(event.text)  # type: ignore[union-attr]

    def begin(self, name: str, origin: CallOrigin, wary_length: int) -> OpenCall:
        """Expect a call that the gateway is about to open."""
        walker = Walker(self._requirements.schema_of(name, is_forced=True), may_reword=True, wary_length=wary_length)
        self.call = OpenCall(self.count, name, origin, walker, is_shown=False)
        return self.call

    def expect_rewrite(self, call: OpenCall, walker: Walker) -> None:
        """The call is about to be written anew, up to where this walker stands."""
        call.unsent += walker.accepted[len(call.walker.accepted) :]
        call.walker = walker
        call.repetition = _Repetition(walker.accepted)
        call.broken = None
        self._rewritten_from = call.origin.tokens
        # What is written anew is valid, so the decoder will find only the readings of earlier calls again.
        self._readings_told = sum(reading.position < call.origin.tokens for reading in self._decoder.readings)

    def events_for(self, call: OpenCall, text: str, tokens: range) -> list[Event]:
        """The events by which the client gets some more accepted text."""
        events: list[Event] = []
        if not call.is_shown:
            call.is_shown = True
            events.append(CallStart(tokens, call.index, f"call_{secrets.token_hex(12)}", call.name))
        if call.unsent or text:
            events.append(CallArguments(tokens, call.index, call.unsent + text))
            call.unsent = ""
        if call.walker.is_done:
            events.append(self._end(call, tokens, "complete"))
        return events

    def pass_as_written(self, call: OpenCall, end: CallEnd) -> list[Event]:
        """The events that end a call with no mend."""
        text = "".join(call.broken or [call.walker.unaccepted])
        events: list[Event] = []
        if text:
            events.append(CallArguments(end.tokens, call.index, text))
        events.append(self._end(call, end.tokens, end.outcome))
        return events

    def _end(self, call: OpenCall, tokens: range, outcome: CallOutcome) -> CallEnd:
        self.call = None
        self.count += 1
        return CallEnd(tokens, call.index, outcome)

    def _judge_prose(self, event: Text | Reasoning) -> Verdict:
        if event.tokens.stop <= self._rewritten_from:
            return HOLD
        if self.call:  # the decoder has found no call in what the gateway began
            if self.call.walker.is_done:
                return HOLD
            return Refuse(event, Fault("syntax", "the call goes on as text"))
        is_unwanted = self._refuses_text and (self.count or isinstance(event, Text))
        if is_unwanted or self._has_enough():
            return Refuse(event)
        return Pass([event])

    def _has_enough(self) -> bool:
        return self.count > 0 and not self._requirements.tool_choice.parallel

    def _judge_name(self, event: CallStart) -> Verdict:
        requirements = self._requirements
        if self._has_enough():
            return Refuse(event)
        if requirements.checks_names and event.name not in requirements.allowed_names:
            if self.count and event.name in requirements.functions:  # the client wants no more of what the model does
                return Refuse(event)
            return Refuse(event, Fault("name", f"{event.name[:100]!r} is not a tool that may be called"))
        walker = Walker(requirements.schema_of(event.name), may_reword=True)
        self.call = OpenCall(event.index, event.name, self._decoder.call_origins[event.index], walker)
        return Pass([event])

    def _judge_arguments(self, call: OpenCall, event: CallArguments) -> Verdict:
        if call.broken is not None:
            call.broken.append(event.text)
            return HOLD
        walker = call.walker
        text = event.text
        if call.repetition:
            text = call.repetition.after(text)
        reworded = len(walker.rewordings)
        accepted, fault = walker.feed(text)
        passed: list[Event] = []
        if accepted:
            passed = self.events_for(call, accepted, event.tokens)
        if fault and walker.schema.is_enforced:
            return Refuse(event, fault, passed)
        if fault:
            call.broken = [walker.unaccepted]
        if passed:
            return Pass(passed, self._new_readings(event) + walker.rewordings[reworded:])
        return HOLD

    def _new_readings(self, event: Event) -> list[str]:
        """The reasons for the decoder's plain readings up to this event, each once. They count as mends too."""
        untold = self._decoder.readings[self._readings_told :]
        reasons = [reading.reason for reading in untold if reading.position < event.tokens.stop]
        self._readings_told += len(reasons)
        return reasons

    def _judge_end(self, call: OpenCall, event: CallEnd) -> Verdict:
        """The decoder ends a call whose JSON has not ended."""
        decoder = self._decoder
        if not call.walker.schema.is_enforced:
            if event.outcome == "malformed":
                return Refuse(event, Fault("syntax", "the arguments are not JSON"))
            return Pass(self.pass_as_written(call, event))
        if event.outcome == "unfinished" and (decoder.finish_reason == "length" or decoder.stop_reason is not None):
            return Pass([self._end(call, event.tokens, "unfinished")])
        return Refuse(event, call.walker.early_end())
