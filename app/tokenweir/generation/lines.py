"""The limits that an editor sets on a suggestion of code: how far it may be outdented, and how long it may take."""

import time

from tokenweir.decoding.events import Event, Text
from tokenweir.generation.checks import Check, Pass, Refuse, Verdict
from tokenweir.generation.request import LineLimits


class LineCheck(Check):
    """Passes the text up to the place where a limit is reached, and refuses the rest."""

    def __init__(self, limits: LineLimits) -> None:
        self._limits = limits
        self._started_at: float | None = None
        self._indent: int | None = None  # of the line so far, or None once that has begun with other text

    def judge(self, event: Event) -> Verdict:
        assert isinstance(event, Text)  # a raw prompt's reply is nothing else
        self._started_at = self._started_at or time.monotonic()
        end = self._end_in(event.text)
        if end is None:
            return Pass([event])
        if end == 0:
            return Refuse(event)
        return Refuse(event, passed=[Text(event.tokens, event.text[:end])])

    def _end_in(self, text: str) -> int | None:
        limits = self._limits
        assert self._started_at
        is_late = limits.seconds and time.monotonic() - self._started_at > limits.seconds
        for position, character in enumerate(text):
            if character == "\n" and is_late:
                return position + 1
            if character == "\n":  # an empty line ends no block
                self._indent = 0
            elif self._indent is None or character == "\r":
                continue
            elif character in " \t":
                self._indent += 1
            elif self._indent < limits.indent:
                return position
            else:
                self._indent = None
        return None
