"""A decoder that notes down what it does, for the token view. Ordinary replies never make one."""

from dataclasses import dataclass, field

from tokenweir.decoding.decoder import Decoder
from tokenweir.decoding.events import Event
from tokenweir.decoding.transcript import Stretch


@dataclass(slots=True)
class Trace:
    text: str = ""  # what was added to the stream of characters, in which the parts' offsets count
    parsed: list[Stretch] = field(default_factory=list)
    released: list[Stretch] = field(default_factory=list)  # what the stops let through


class TracingDecoder(Decoder):
    def __init__(self, like: Decoder) -> None:
        """It has the other's grammar, tools and stops, and starts from the beginning of the reply."""
        vars(self).update(vars(like))
        self.reset()

    def reset(self) -> None:
        super().reset()
        self._trace, self._length = Trace(), 0

    @property
    def cut_at(self) -> int | None:
        """The offset just after the stop string that ended the reply."""
        if self._stops and self._stops.matched is not None:
            return self._stops.matched_at
        return None

    def take_trace(self) -> Trace:
        trace, self._trace = self._trace, Trace()
        return trace

    def tokens_of(self, start: int, end: int) -> range:
        return self._detokenizer.tokens(start, end)

    def _flow_for(self, text: str) -> None:
        """Every token has to visit the stages, to be seen there."""

    def _report(self, parts: list[Stretch]) -> list[Event]:
        tape = self._parser.tape
        self._trace.text += tape.text[self._length - tape.base :]
        self._trace.parsed += parts
        self._length = tape.end
        return super()._report(parts)

    def _events(self, parts: list[Stretch]) -> list[Event]:
        self._trace.released += parts
        return super()._events(parts)
