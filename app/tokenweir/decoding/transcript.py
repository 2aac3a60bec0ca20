"""The parser's output: stretches of the stream, each with what it turned out to be."""

from bisect import bisect_left
from collections.abc import Callable
from typing import Literal

import msgspec

from tokenweir.decoding.events import CallOutcome
from tokenweir.decoding.tape import Tape
from tokenweir.model.vocabulary import ControlToken

MAX_DRAFT = 4096

Prose = Literal["reasoning", "text"]


class Opening(msgspec.Struct, frozen=True, gc=False):
    """The start of a call, with any separator or section opener. See `CallOrigin`."""

    at: int
    follows: bool = False
    in_reasoning: bool = False


class Stretch(msgspec.Struct, frozen=True, gc=False):
    """Some characters of the stream, and what they turned out to be."""

    kind: Prose | Literal["name", "arguments"] | CallOutcome
    text: str
    start: int
    end: int
    opening: Opening = Opening(0)  # for a name


class Transcript:
    """Collects the stretches. Those of a draft are held until it is kept or dropped, or outgrows `MAX_DRAFT`."""

    def __init__(self, tape: Tape, show: Callable[[ControlToken], str]) -> None:
        self._tape = tape
        self._show = show
        self.drafts_in_reasoning = False
        self._parts: list[Stretch] = []
        self._draft: list[Stretch] | None = None

    def add(self, part: Stretch) -> None:
        if self._draft is None:
            self._parts.append(part)
        else:
            self._draft.append(part)

    def add_prose(self, kind: Prose, end: int) -> None:
        """Take the tape up to `end`. Control tokens become text only here, after the parser has seen them."""
        tape, offsets = self._tape, self._tape.control_offsets
        if tape.at < 0:
            tape.at = min(end, 0)
        if offsets and offsets[-1] >= tape.at:
            for offset in offsets[bisect_left(offsets, tape.at) : bisect_left(offsets, end)]:
                token = tape.controls[offset]
                if (shown := self._show(token)) != token.text:
                    self._add_stretch(kind, offset)
                    tape.at = offset + len(token.text)
                    if shown:
                        self.add(Stretch(kind, shown, offset, tape.at))
        self._add_stretch(kind, end)

    def take(self) -> list[Stretch]:
        if self._draft:
            self.check_draft()
        parts, self._parts = self._parts, []
        return parts

    def open_draft(self, in_reasoning: bool) -> None:
        self.drafts_in_reasoning = in_reasoning
        self._draft = []
        self._tape.bookmarks[self] = self._tape.at

    def check_draft(self) -> None:
        if self._draft and self._tape.at - self._tape.bookmarks[self] > MAX_DRAFT:
            self.keep_draft()

    def is_drafting(self) -> bool:
        self.check_draft()
        return self._draft is not None

    def keep_draft(self) -> None:
        self._parts += self._draft or ()
        self._draft = None
        self._tape.bookmarks.pop(self, None)

    def drop_draft(self) -> None:
        """Forget the draft, and put the tape back to where it began."""
        self._draft = None
        self._tape.at = self._tape.bookmarks.pop(self)

    def _add_stretch(self, kind: Prose, end: int) -> None:
        tape = self._tape
        if (start := tape.at) < end:  # prose is never part of a draft
            self._parts.append(Stretch(kind, tape.take(end), start, end))
