"""What each token id stands for, whichever file or server it was read from."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby
from typing import Literal, Protocol


@dataclass(frozen=True, slots=True)
class ControlToken:
    """A token added to the vocabulary to stand for a marker. Only a `special` one is hidden from the text."""

    id: int
    text: str
    special: bool


Piece = str | ControlToken


class Tokenizer(Protocol):
    @property
    def is_remote(self) -> bool:
        """Whether encoding waits for a server, and so has to stay off the event loop."""

    def encode(self, text: str) -> list[int]:
        """The tokenizer's own ids, with no BOS added. A control token's spelling becomes that token."""

    def encode_pieces(self, pieces: Sequence[Piece]) -> list[int]:
        """Like `encode`, but a string stays ordinary tokens whatever it spells."""


@dataclass(frozen=True, eq=False)
class Vocabulary:
    tokenizer: Tokenizer
    token_bytes: Mapping[int, bytes]  # control tokens too, as they are spelled
    controls: Mapping[int, ControlToken]
    # SentencePiece puts a space before the text, and its decoders take it off the first token again.
    first_token_drops: Literal["nothing", "one space", "all spaces"] = "nothing"
    prefix_ids: tuple[int, ...] = ()  # what the tokenizer puts before a text that has no template: BOS, if any

    @cached_property
    def whole_texts(self) -> dict[int, str]:
        """The text of each ordinary token that is well-formed on its own."""
        texts = ((token, raw.decode(errors="replace")) for token, raw in self.token_bytes.items())
        return {token: text for token, text in texts if "\ufffd" not in text and token not in self.controls}

    @cached_property
    def controls_by_text(self) -> dict[str, ControlToken]:
        return {control.text: control for control in self.controls.values()}

    @cached_property
    def _control_spellings(self) -> re.Pattern[str]:
        return re.compile(f"({any_of(self.controls_by_text)})")

    @cached_property
    def _longest_spelling(self) -> int:
        return max(map(len, self.controls_by_text), default=0)

    def split(self, text: str) -> list[Piece]:
        """Cut trusted text into control tokens and the strings between them."""
        parts = enumerate(self._control_spellings.split(text))
        return [self.controls_by_text[part] if index % 2 else part for index, part in parts if part]

    def ids_named(self, text: str | None) -> set[int]:
        """The id of the one token that is spelled so, or no id."""
        ids = self.tokenizer.encode(text) if text else []
        return set(ids) if len(ids) == 1 else set()

    def spells_control_at(self, text: str, index: int) -> bool:
        """Whether that character is part of a control token's spelling."""
        start, longest = max(index - self._longest_spelling, 0), self._longest_spelling
        while (found := self._control_spellings.search(text, start, index + longest)) and found.start() <= index:
            if found.end() > index:
                return True
            start = found.start() + 1
        return False

    def ids_for(self, raw: bytes) -> list[int]:
        """Some ids with just these bytes, which need not be whole characters. It searches the whole vocabulary."""
        parts = {part: token for token, part in self.token_bytes.items() if part in raw and token not in self.controls}
        return [parts[raw]] if raw and raw in parts else [parts[bytes([byte])] for byte in raw]

    def spell(self, ids: Iterable[int]) -> str:
        """The raw text of some ids, control tokens included."""
        return b"".join(self.token_bytes.get(token, b"") for token in ids).decode(errors="replace")


def any_of(spellings: Iterable[str]) -> str:
    """A regex for the longest of some strings, shaped as a tree so that thousands cost as little as a few."""
    words = sorted(set(spellings))
    if len(words) <= 1:
        return re.escape(words[0]) if words else "(?!)"
    groups = groupby(filter(None, words), key=lambda word: word[0])
    branches = "|".join(re.escape(first) + any_of(word[1:] for word in group) for first, group in groups)
    return f"(?:{branches})" if words[0] else f"(?:{branches})?"
