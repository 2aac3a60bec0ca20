"""What the decoder reports, and those reports folded into a whole message."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Literal

from msgspec import Struct

CallOutcome = Literal["complete", "malformed", "unfinished"]
FinishReason = Literal["stop", "length", "tool_calls"]


class _DecoderEvent(Struct, frozen=True, gc=False):
    tokens: range  # the positions, in the output, of the tokens that it came from


class Reasoning(_DecoderEvent, frozen=True):
    text: str


class Text(_DecoderEvent, frozen=True):
    text: str


class CallStart(_DecoderEvent, frozen=True):
    index: int
    id: str
    name: str


class CallArguments(_DecoderEvent, frozen=True):
    """The next stretch of a call's arguments, as JSON text."""

    index: int
    text: str


class CallEnd(_DecoderEvent, frozen=True):
    """A `malformed` call was closed by the model, but its arguments are not JSON. An `unfinished` one was cut off."""

    index: int
    outcome: CallOutcome

    @property
    def complete(self) -> bool:
        return self.outcome != "unfinished"


Event = Reasoning | Text | CallStart | CallArguments | CallEnd


class ToolCall(Struct, frozen=True):
    id: str
    name: str
    arguments: str


@dataclass(frozen=True, slots=True)
class Turn:
    reasoning: str = ""
    text: str = ""
    calls: list[ToolCall] = field(default_factory=list)


class Folding:
    """A turn that is being put together from its events."""

    def __init__(self) -> None:
        self._reasoning: list[str] = []
        self._text: list[str] = []
        self._calls: list[tuple[CallStart, list[str]]] = []

    def add(self, events: Iterable[Event]) -> None:
        for event in events:
            if type(event) is Text:
                self._text.append(event.text)
            elif type(event) is Reasoning:
                self._reasoning.append(event.text)
            elif type(event) is CallArguments:
                self._calls[-1][1].append(event.text)
            elif type(event) is CallStart:
                self._calls.append((event, []))

    @property
    def turn(self) -> Turn:
        calls = [ToolCall(start.id, start.name, "".join(arguments)) for start, arguments in self._calls]
        return Turn("".join(self._reasoning), "".join(self._text), calls)


def fold(events: Iterable[Event]) -> Turn:
    folding = Folding()
    folding.add(events)
    return folding.turn
