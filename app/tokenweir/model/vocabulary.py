"""What each token id stands for, whichever file or server it was read from."""

import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, groupby
from operator import itemgetter
from typing import Literal, Protocol, TypeVar


@dataclass(frozen=True, slots=True)
class ControlToken:
    """A token added to the vocabulary to stand for a marker. Only a `special` one is hidden from the text."""

    id: int
    text: str
    special: bool


Piece = str | ControlToken
T = TypeVar("T")


class Tokenizer(Protocol):
    @property
    def is_remote(self) -> bool:
        """Whether encoding waits for a server, and so has to stay off the event loop."""

    def encode(self, text: str) -> list[int]:
        """The tokenizer's own ids, with no BOS added. A control token's spelling becomes that token."""

    def encode_prompt(self, text: str, cache_scope: bytes = b"") -> Sequence[int]:
        """Like `encode`, but only an exact spelling becomes a control token, and the ids may be cached in the scope."""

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
    def texts_by_id(self) -> list[str | None]:
        """`whole_texts` for the way of a token, where a list touches half as much cold memory as a dict."""
        return list(map(self.whole_texts.get, range(max(self.token_bytes, default=0) + 1)))

    @cached_property
    def _latin_by_id(self) -> list[str]:
        """Each token's bytes as Latin-1, since strings are joined much faster. For most, that is their own text."""
        table = []
        for token, text in enumerate(self.texts_by_id):
            if text is None or not text.isascii():
                text = self.token_bytes.get(token, b"").decode("latin-1")
            table.append(text)
        return table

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

    def defused(self, text: str, others: Sequence[str] = ()) -> str:
        """The text with a space of no width inside each control token's spelling, and inside each of the `others`."""
        for pattern in (self._control_spellings, re.compile(any_of(others))):
            while pattern.search(text) and (broken := pattern.sub(_broken, text)) != text:  # spellings may overlap
                text = broken
        return text

    def encode_continuation(self, pieces: Sequence[Piece]) -> list[int]:
        """The ids of text that goes on from other text, so that SentencePiece must not put a space before it."""
        text = "".join(map(_text_of, pieces))
        is_ambiguous = [piece for piece in self.split(text) if not isinstance(piece, str)] != [
            piece for piece in pieces if not isinstance(piece, str)
        ]

        def encode(lead: str) -> list[int]:
            if is_ambiguous:
                return self.tokenizer.encode_pieces([lead, *pieces])
            return self.tokenizer.encode(lead + text)

        ids = encode("")
        if self.spell(ids) == text:
            return ids
        after_break = encode("\n")
        endings = (after_break[start:] for start in (1, 2))
        return next((ending for ending in endings if self.spell(ending) == text), ids)

    def spelled_by(self, ids: Sequence[int], pieces: Sequence[Piece]) -> tuple[int, list[Piece]]:
        """How many of the ids spell the start of the pieces, in whole characters, and the pieces after those."""
        spellings = [_text_of(piece).encode() for piece in pieces]
        starts = list(accumulate(map(len, spellings), initial=0))
        controls = {start: piece for start, piece in zip(starts, pieces, strict=False) if not isinstance(piece, str)}
        inside_controls = {
            at for start, piece in controls.items() for at in range(start, start + len(piece.text.encode()))
        }
        text = b"".join(spellings)
        count = done = end = 0
        for position, token in enumerate(ids, 1):
            raw = self.token_bytes.get(token, b"")
            if token in self.controls:
                is_same = text.startswith(raw, end) and (end in controls or not self.controls[token].special)
            else:
                is_same = text.startswith(raw, end) and inside_controls.isdisjoint(range(end, end + len(raw)))
            if not is_same:
                break
            end += len(raw)
            if text[end : end + 1] < b"\x80" or text[end] >= 0xC0:
                count, done = position, end
        rest: list[Piece] = []
        for start, spelling, piece in zip(starts, spellings, pieces, strict=False):
            if start + len(spelling) > done:
                rest.append(piece if start >= done else spelling[done - start :].decode())
        return count, rest

    def ids_named(self, text: str | None) -> set[int]:
        """The id of the one token that is spelled so, or no id."""
        if not text:
            return set()
        ids = self.tokenizer.encode(text)
        if len(ids) == 1:
            return set(ids)
        return set()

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
        if raw and raw in parts:
            return [parts[raw]]
        return [parts[bytes([byte])] for byte in raw]

    def spell(self, ids: Sequence[int]) -> str:
        """The raw text of some ids, control tokens included."""
        return "".join(look_up(self._latin_by_id, ids, "")).encode("latin-1").decode(errors="replace")


def look_up(table: Sequence[T], ids: Sequence[int], unknown: T) -> list[T]:
    """Each id's entry. A server may send an id that the vocabulary lacks."""
    if len(ids) > 1 and min(ids) >= 0:
        with suppress(IndexError):
            return list(itemgetter(*ids)(table))
    return [table[token] if 0 <= token < len(table) else unknown for token in ids]


def _text_of(piece: Piece) -> str:
    if isinstance(piece, str):
        return piece
    return piece.text


def _broken(spelling: re.Match[str]) -> str:
    text = spelling[0]
    if len(text.strip()) > 1:
        return f"{text[0]}\u200b{text[1:]}"
    return text


def any_of(spellings: Iterable[str]) -> str:
    """A regex for the longest of some strings, shaped as a tree so that thousands cost as little as a few."""
    words = sorted(set(spellings))
    if len(words) <= 1:
        if words:
            return re.escape(words[0])
        return "(?!)"
    groups = groupby(filter(None, words), key=lambda word: word[0])
    branches = "|".join(re.escape(first) + any_of(word[1:] for word in group) for first, group in groups)
    if words[0]:
        return f"(?:{branches})"
    return f"(?:{branches})?"
