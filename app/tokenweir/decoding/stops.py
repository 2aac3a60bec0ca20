"""Stop strings: found across any cuts, and trimmed at the exact character."""

import re
from collections.abc import Sequence
from functools import lru_cache

from tokenweir.decoding.transcript import Stretch


class StopMatcher:
    """`strings` maps each stop to whether it is visible. Only parts of the given `kinds` are searched."""

    def __init__(self, strings: dict[str, bool], kinds: Sequence[str]) -> None:
        self.matched: str | None = None
        self.matched_at = 0  # the offset just after the stop
        self._strings, self._kinds = strings, kinds
        self._longest = max(map(len, strings))
        self._first_characters = _first_character_of(*strings)
        self._tail = ""  # the longest end of the text so far that begins a stop
        self._held: list[Stretch] = []  # the end of that tail that has not gone out
        self._kind = ""

    @property
    def held_from(self) -> int | None:
        if self._held:
            return self._held[0].start
        return None

    def lets_by(self, kind: str, text: str) -> bool:
        """Whether to feed it this would change nothing."""
        return kind == self._kind and (
            kind not in self._kinds or not (self._tail or self._first_characters.search(text))
        )

    def sign_in(self, kind: str) -> re.Pattern[str] | None:
        """What finds the possible start of a stop in text of this kind, if that is searched at all."""
        if kind in self._kinds:
            return self._first_characters
        return None

    def feed(self, parts: list[Stretch]) -> list[Stretch]:
        passed: list[Stretch] = []
        for part in parts:
            if part.kind != self._kind:
                passed += self.flush()
                self._kind = part.kind
            if part.kind not in self._kinds:
                passed.append(part)
                continue
            window = self._tail + part.text
            if not self._first_characters.search(window):
                passed.append(part)
                continue
            self._held.append(part)
            if found := [(window.find(stop) + len(stop), -len(stop), stop) for stop in self._strings if stop in window]:
                end, _, stop = min(found)
                return passed + self._cut(stop, len(window) - end)
            self._tail, hidden = self._ambiguous_tail(window)
            released, self._held = _split(self._held, hidden)
            passed += released
        return passed

    def flush(self) -> list[Stretch]:
        held, self._held, self._tail = self._held, [], ""
        return held

    def _cut(self, stop: str, excess: int) -> list[Stretch]:
        through_stop, _ = _split(self.flush(), excess)
        self.matched, self.matched_at = stop, through_stop[-1].end
        if self._strings[stop]:
            return through_stop
        return _split(through_stop, len(stop))[0]

    def _ambiguous_tail(self, window: str) -> tuple[str, int]:
        """The longest tail that begins any stop, and the length of the longest that begins a hidden one."""
        longest = ""
        for first in self._first_characters.finditer(window, max(len(window) - self._longest + 1, 0)):
            tail = window[first.start() :]
            visible = [is_visible for stop, is_visible in self._strings.items() if stop.startswith(tail)]
            if visible:
                longest = longest or tail
                if not all(visible):
                    return longest, len(tail)
        return longest, 0


@lru_cache(maxsize=64)
def _first_character_of(*stops: str) -> re.Pattern[str]:
    return re.compile(f"[{re.escape(''.join({stop[0] for stop in stops}))}]")


def _split(parts: list[Stretch], count: int) -> tuple[list[Stretch], list[Stretch]]:
    """Split off the last `count` characters."""
    index = len(parts)
    while index and count >= len(parts[index - 1].text) and count:
        index -= 1
        count -= len(parts[index].text)
    if not (index and count):
        return parts[:index], parts[index:]
    part = parts[index - 1]
    offset = min(part.start + len(part.text) - count, part.end - 1)  # replaced or escaped text outgrows its source
    before = Stretch(part.kind, part.text[:-count], part.start, max(offset, part.start + 1))
    return [*parts[: index - 1], before], [Stretch(part.kind, part.text[-count:], offset, part.end), *parts[index:]]
