"""A cache for encoding long prompts. Each turn of a conversation repeats nearly all of the one before it."""

import re
from collections.abc import Callable, Iterable
from itertools import pairwise

from tokenweir.model.vocabulary import any_of

SHORTEST_CACHED = 16_384
GENERATION_CHARACTERS = 1 << 23


class PassageCache:
    """A tokenizer starts afresh at each of the `seams`, so the passages between them can be encoded one by one.

    The cache has two generations. When the younger is full the older is dropped, which needs no lock between threads.
    """

    def __init__(self, encode: Callable[[str], list[int]], added: Iterable[str], seams: Iterable[str]) -> None:
        self._encode = encode
        self._added, self._seams = re.compile(any_of(added)), frozenset(seams)
        self._younger: dict[str, list[int]] = {}
        self._older: dict[str, list[int]] = {}
        self._size = 0
        self._numbers: dict[int, int] = {}  # one object for each id, which takes a fifth of the memory

    def encode(self, text: str) -> list[int]:
        if len(text) < SHORTEST_CACHED:
            return self._encode(text)
        cuts = [found.start() for found in self._added.finditer(text) if found[0] in self._seams]
        ids: list[int] = []
        for start, end in pairwise([0, *cuts, len(text)]):
            passage = text[start:end]
            ids += self._younger.get(passage) or self._remember(passage)
        return ids

    def _remember(self, passage: str) -> list[int]:
        ids = self._older.get(passage) or [self._numbers.setdefault(token, token) for token in self._encode(passage)]
        if self._size > GENERATION_CHARACTERS:
            self._older, self._younger, self._size = self._younger, {}, 0
        self._younger[passage] = ids
        self._size += len(passage) + 100  # what an entry itself takes
        return ids
