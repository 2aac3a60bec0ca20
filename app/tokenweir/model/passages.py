"""A cache for encoding long prompts. Each turn of a conversation repeats nearly all of the one before it."""

import re
from collections.abc import Callable, Collection, Iterable

from tokenweir.model.vocabulary import any_of

SHORTEST_PASSAGE = 8192
GENERATION_CHARACTERS = 1 << 23
_KEY_CHARACTERS = 128  # from each end: to hash a whole passage costs far more than to compare it

_Key = tuple[int, str, str]
_Entry = tuple[str, list[int]]


class PassageCache:
    """A tokenizer starts afresh at each of the `seams`, so the passages between them can be encoded one by one.

    The cache has two generations. When the younger is full the older is dropped, which needs no lock between threads.
    """

    def __init__(self, encode: Callable[[str], list[int]], added: Collection[str], seams: Iterable[str]) -> None:
        self._encode = encode
        self._added = re.compile(any_of(added))
        # Seen from the middle of a text, a seam is certain only if no other added token could reach into it.
        inner = {token[start : start + 2] for token in added for start in range(1, len(token))}
        self._seams = {seam for seam in seams if seam[1:] and inner.isdisjoint((seam[0], seam[:2]))}
        self._younger: dict[_Key, _Entry] = {}
        self._older: dict[_Key, _Entry] = {}
        self._size = 0
        self._numbers: dict[int, int] = {}  # one object for each id, which takes a fifth of the memory

    def encode(self, text: str) -> list[int]:
        ids: list[int] = []
        start = 0
        while end := self._next_seam(text, start + SHORTEST_PASSAGE):
            ids += self._passage_ids(text, start, end)
            start = end
        ids += self._encode(text[start:])
        return ids

    def _next_seam(self, text: str, start: int) -> int | None:
        for found in self._added.finditer(text, start):
            if found[0] in self._seams:
                return found.start()
        return None

    def _passage_ids(self, text: str, start: int, end: int) -> list[int]:
        key = end - start, text[start : start + _KEY_CHARACTERS], text[end - _KEY_CHARACTERS : end]
        entry = self._younger.get(key) or self._older.get(key)
        if entry is None or not text.startswith(entry[0], start):
            passage = text[start:end]
            entry = passage, [self._numbers.setdefault(token, token) for token in self._encode(passage)]
        if self._younger.get(key) is not entry:
            if self._size > GENERATION_CHARACTERS:
                self._older, self._younger, self._size = self._younger, {}, 0
            self._younger[key] = entry
            self._size += end - start
        return entry[1]
