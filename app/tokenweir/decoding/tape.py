"""The parser's input, read as if all of it were there.

A reader is a generator that yields when it needs more input than has arrived, and is resumed when more does. So it can
be written top to bottom, and what it decides cannot depend on how the input was cut into batches.
"""

import re
from collections.abc import Callable, Generator
from typing import Literal, TypeVar

from msgspec import Struct

from tokenweir.decoding.detokenizer import Controls
from tokenweir.decoding.markers import LINE_BREAKS, MAX_BLANK, Marker, Markers, Match, Undecided
from tokenweir.model.vocabulary import Piece

T = TypeVar("T")
Reading = Generator[None, None, T]

BLANK = re.compile(rf"\s{{0,{MAX_BLANK}}}")
NOTHING = re.compile("")
_LINE_BREAKS = re.compile(f"[{LINE_BREAKS}]*")


class Flow(Struct, frozen=True, gc=False):
    """A waiting reader's word that it would pass on any text without a `sign` as it is, and then wait again."""

    kind: Literal["reasoning", "text", "arguments"]
    sign: re.Pattern[str]
    gathered: list[str] | None = None  # where it would keep that text


class Tape:
    """The output's characters, and a place in them. What the prompt holds of the turn lies before offset 0."""

    def __init__(self, lead: list[Piece], controls: Controls) -> None:
        self.text = ""
        self.end = 0
        starts = []
        for piece in lead:
            if isinstance(piece, str):
                self.text += piece
            else:
                starts.append((len(self.text), piece))
                self.text += piece.text
        self.base = self.at = -len(self.text)
        for start, control in starts:
            controls.add(self.base + start, control)
        self.controls, self.control_offsets = controls.at, controls.offsets
        self.bookmarks: dict[object, int] = {}  # places that a reader may come back to
        self.undecided: Undecided | None = None  # what the waiting reader waits for
        self.slips: dict[tuple[int, str], None] = {}  # in order, each with its offset; they quote no output
        self.flow: Flow | None = None  # only while nothing is held back
        self.flowed_to = self.base  # the end of the last text that went by the reader
        self.has_crlf = False  # whether the tags around the value being read have \r\n for their line breaks
        self.ended = False
        self.ended_naturally = False

    @property
    def needed_from(self) -> int:
        return min((self.at, *self.bookmarks.values()))

    def extend(self, text: str) -> None:
        """Add new characters, and let go of those that no reader can come back to."""
        self.flow = None
        if self.bookmarks:
            start = self.needed_from
        else:
            start = self.at
        self.text = self.text[start - self.base :] + text
        self.base = start
        self.end += len(text)

    def offer(self, flow: Flow | None) -> None:
        """For a reader that is about to wait."""
        self.flow = None
        if self.at == self.end and not self.bookmarks:
            self.flow = flow

    def let_by(self, length: int) -> None:
        """Move past so many new characters, which the offered `flow` has taken with no visit to the reader."""
        self.text = ""
        self.flowed_to = self.base = self.at = self.end = self.end + length

    def note_slip(self, what: str, at: int | None = None) -> None:
        if at is None:
            at = self.at
        self.slips[at, what] = None

    def note_if_slipped(self, found: Match) -> None:
        if found.is_slipped:
            self.note_slip("a marker is misspelt, or lacks a part", found.start)

    def take(self, end: int) -> str:
        start, self.at = self.at, end
        return self.text[start - self.base : end - self.base]

    def reach(self, pattern: re.Pattern[str]) -> int:
        """The offset up to which the text that has arrived matches, from here on."""
        found = pattern.match(self.text, self.at - self.base)
        if found:
            return found.end() + self.base
        return self.at

    def peek(self, count: int = 1, gap: re.Pattern[str] = NOTHING) -> Reading[str]:
        """The next characters after a gap. They are fewer only at the end of the turn."""
        while (start := self.reach(gap)) + count > self.end and not self.ended:
            yield
        return self.text[start - self.base : start - self.base + count]

    def read(self, pattern: re.Pattern[str]) -> Reading[str]:
        """Take a run of bounded length, once it is over."""
        yield from self.peek(gap=pattern)
        return self.take(self.reach(pattern))

    def skip(self, pattern: re.Pattern[str]) -> Reading[None]:
        """Drop a run of any length."""
        self.at = self.reach(pattern)
        while self.at == self.end and not self.ended:
            yield
            self.at = self.reach(pattern)

    def ahead(self, markers: Markers, gap: re.Pattern[str] = BLANK) -> Reading[Match | None]:
        """The marker that comes next, if one does."""
        while isinstance(found := markers.match(self, self.reach(gap), self.ended), Undecided):
            self.undecided = found
            yield
        self.undecided = None
        return found

    def accept(self, markers: Markers, gap: re.Pattern[str] = BLANK) -> Reading[Match | None]:
        if found := (yield from self.ahead(markers, gap)):
            self.at = found.end
            self.note_if_slipped(found)
        return found

    def ends_before(self, markers: Markers, gap: re.Pattern[str] = BLANK) -> bool:
        """Whether the turn has ended here, or in the middle of one of these markers."""
        start = self.reach(gap)
        return self.ended and (start == self.end or isinstance(markers.match(self, start, False), Undecided))

    def pass_over(self, found: Match) -> Reading[None]:
        """Drop a marker, the line breaks after it, and any other whitespace that its spelling has there."""
        self.at = found.end
        self.note_if_slipped(found)
        yield from self.skip(_LINE_BREAKS)
        yield from self.skip_exactly(found.padding_after.lstrip(LINE_BREAKS))

    def skip_exactly(self, padding: str) -> Reading[None]:
        for character in padding:
            if (yield from self.peek()) != character:
                return
            self.at += 1

    def comes_before(self, markers: Markers, character: str) -> Reading[bool]:
        """Whether one of these markers comes next, and then this character. The tape stays where it is."""
        found = yield from self.ahead(markers)
        if found is None:
            return False
        start = self.bookmarks[found.marker] = self.at
        self.at = found.end
        following = yield from self.peek(gap=BLANK)
        self.at = start
        del self.bookmarks[found.marker]
        return following == character

    def read_until(
        self, markers: Markers, use: Callable[[int], object], in_value: bool = False, flow: Flow | None = None
    ) -> Reading[Match | None]:
        """Have `use` take the text up to a marker, or to the end, as soon as each stretch of it is certain.

        The tape stops before the marker's padding: any line breaks, or in a value just what the spelling has.
        """
        paddings = ""
        if markers:
            paddings = markers.padding_before + LINE_BREAKS
        while True:
            found = markers.search(self, self.at, self.ended)
            if self.ended and not self.ended_naturally and (cut := self._cut_marker(markers, found)):
                if (end := self._before_padding(cut.start, cut.marker, in_value)) > self.at:
                    use(end)
                self.at = self.end
                return None
            if isinstance(found, Match):
                end = self._before_padding(found.start, found.marker, in_value)
            elif found:
                end = self._before_padding(found.start, markers, in_value)
            elif self.text[-1:] in paddings and paddings and not self.ended:  # a marker may follow this whitespace
                end = self._before_padding(self.end, markers, in_value)
            else:
                end = self.end
            if end > self.at:
                use(end)
            if isinstance(found, Match):
                self.undecided = None
                return found
            if self.ended:
                self.undecided = None
                return None
            self.undecided = found
            self.offer(flow)
            yield

    def within(self, length: int, reading: Reading[T]) -> Reading[T | None]:
        """Read on, but give up after so many characters."""
        limit = self.at + length
        try:
            next(reading)
            while self.at <= limit:
                yield
                next(reading)
        except StopIteration as done:
            if self.at <= limit:
                result: T = done.value
                return result
        self.at = limit
        return None

    def _cut_marker(self, markers: Markers, found: Match | Undecided | None) -> Undecided | None:
        """The marker that the limit has cut, if one of its own tokens shows that it was one."""
        cut = markers.search(self, self.at, False)
        has_token = cut and cut.marker.has_token and self.control_offsets and self.control_offsets[-1] >= cut.start
        is_first = cut and (found is None or found.marker.is_last_resort or found.start > cut.start)
        if isinstance(cut, Undecided) and has_token and is_first:
            return cut
        return None

    def _before_padding(self, end: int, marker: Marker | Markers, in_value: bool) -> int:
        """Where the text stops, if a marker starts at `end`."""
        padding = marker.padding_before
        longest = len(padding)
        if not in_value:
            padding += LINE_BREAKS
            longest = MAX_BLANK
        elif self.has_crlf:
            padding = padding.replace("\n", "\r\n")
            longest = len(padding)
        if end == self.at or self.text[end - self.base - 1] not in padding:
            return end
        start = max(self.at, end - longest)
        return start + len(self.text[start - self.base : end - self.base].rstrip(padding))
