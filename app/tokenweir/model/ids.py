"""A prompt's ids, in the form in which a server is sent them."""

from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from typing import Any

import msgspec


class Ids(Sequence[int]):
    """Ids as the items of a JSON array. They become numbers only for whoever reads them, and most are never read.

    To join a long prompt from lists and write that as JSON would take a sixth of the time to its first token.
    """

    def __init__(self, items: bytes, length: int) -> None:
        self.items = items
        self._length = length

    @classmethod
    def of(cls, ids: Sequence[int]) -> "Ids":
        if type(ids) is Ids:  # `isinstance` is slow for an abstract base's class
            return ids
        return cls(msgspec.json.encode(ids)[1:-1], len(ids))

    @classmethod
    def joined(cls, runs: Iterable[Sequence[int]]) -> "Ids":
        packed = list(map(cls.of, runs))
        items = b",".join([run.items for run in packed if run.items])
        return cls(items, sum([run._length for run in packed]))

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[int]:
        return iter(self._numbers)

    def __getitem__(self, index: Any) -> Any:
        return self._numbers[index]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Sequence) and self._numbers == list(other)

    def __repr__(self) -> str:
        return f"[{self.items.decode()}]"

    @cached_property
    def _numbers(self) -> list[int]:
        numbers: list[int] = msgspec.json.decode(b"[%b]" % self.items)
        return numbers


def _as_json(value: object) -> msgspec.Raw:
    if not isinstance(value, Ids):
        raise NotImplementedError
    return msgspec.Raw(b"[%b]" % value.items)


encode_json = msgspec.json.Encoder(enc_hook=_as_json).encode  # of data that may hold `Ids`
