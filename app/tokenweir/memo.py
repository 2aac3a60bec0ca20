"""What was worked out for one request, kept for the next. An agent sends its whole conversation again at each turn."""

from collections.abc import Hashable
from typing import Generic, TypeVar

V = TypeVar("V")

GENERATION_CHARACTERS = 1 << 23
_CHARACTERS_PER_ENTRY = 256  # about what an entry takes by itself


class Memo(Generic[V]):
    """Values, each with what it was worked out from. Threads can share it.

    To hash a long text costs far more than to compare it. So a value is looked up by a short `hint`, and is found only
    if what it was worked out from equals what is `given` now. A hint has to hold the scope in which the value may be
    found, since a quick answer would tell one client what another has sent.

    There are two generations. When the younger is full the older is dropped, which needs no lock.
    """

    def __init__(self) -> None:
        self._younger: dict[Hashable, tuple[object, V, int]] = {}
        self._older: dict[Hashable, tuple[object, V, int]] = {}
        self._size = 0

    def find(self, hint: Hashable, given: object) -> V | None:
        entry = self._younger.get(hint)
        if entry is None:
            entry = self._older.get(hint)
            if entry is None:
                return None
            self.keep(hint, *entry)
        if entry[0] == given:
            return entry[1]
        return None

    def keep(self, hint: Hashable, given: object, value: V, characters: int) -> None:
        if characters > GENERATION_CHARACTERS:
            return
        if self._size > GENERATION_CHARACTERS:
            self._older = self._younger
            self._younger = {}
            self._size = 0
        self._younger[hint] = given, value, characters
        self._size += characters + _CHARACTERS_PER_ENTRY

    def clear(self) -> None:
        self._younger = {}
        self._older = {}
        self._size = 0
