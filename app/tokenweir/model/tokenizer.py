"""Text to ids, with a Hugging Face tokenizer."""

import copy
import re
import secrets
import threading
import time
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from functools import cached_property

from tokenizers import AddedToken, CompiledTokenizer, Tokenizer

from tokenweir.memo import Memo
from tokenweir.model.ids import Ids
from tokenweir.model.vocabulary import ControlToken, Piece, any_of

SHORTEST_PASSAGE = 8192
SHORTEST_FIRST_PASSAGE = 256  # since a system prompt and its tools start many conversations
MOST_COPIES = 8
IDLE_COPY_SECONDS = 600
_HINT_CHARACTERS = 128  # from each end of a passage
BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")
_BLANKS = "▁ \t\r\n"
_UNKNOWN_CHARACTER = "\U00013000"  # a hieroglyph: no vocabulary has it, and normalisers leave it alone


class PassageCache:
    """A tokenizer starts afresh at each of the `seams`, so the passages between them can be encoded one by one.

    A passage is found only in the `scope` that stored it.
    """

    def __init__(
        self, encode: Callable[[str, bytes], Sequence[int]], added: Collection[str], seams: Iterable[str]
    ) -> None:
        self._encode = encode
        self._added = re.compile(any_of(added))
        # Seen from the middle of a text, a seam is certain only if no other added token could reach into it.
        inner = {token[start : start + 2] for token in added for start in range(1, len(token))}
        self._seams = {seam for seam in seams if seam[1:] and inner.isdisjoint((seam[0], seam[:2]))}
        self._known: Memo[Ids] = Memo()

    def encode(self, text: str, scope: bytes) -> Ids:
        runs = []
        start = 0
        end = self._next_seam(text, SHORTEST_FIRST_PASSAGE)
        while end:
            runs.append(self.encode_as_one(text[start:end], scope))
            start = end
            end = self._next_seam(text, start + SHORTEST_PASSAGE)
        last = Ids.of(self._encode(text[start:], scope))
        if not runs:
            return last
        return Ids.joined([*runs, last])

    def encode_as_one(self, text: str, scope: bytes) -> Ids:
        """For a text that will come again as it is."""
        hint = scope, len(text), text[:_HINT_CHARACTERS], text[-_HINT_CHARACTERS:]
        ids = self._known.find(hint, text)
        if ids is None:
            ids = Ids.of(self._encode(text, scope))
            self._known.keep(hint, text, ids, len(text))
        return ids

    def _next_seam(self, text: str, start: int) -> int | None:
        for found in self._added.finditer(text, start):
            if found[0] in self._seams:
                return found.start()
        return None


class _OwnCopies:
    """A compiled tokenizer for each key that sends long texts.

    The library remembers words, and has no setting against that. One word is too quick to time, but a text with
    thousands of rare ones would show that another key has sent it. A copy takes a moment and some megabytes to make, so
    it is made in the background, and there are only so many.
    """

    def __init__(self, tokenizer: Tokenizer, shared: CompiledTokenizer) -> None:
        self._tokenizer = tokenizer
        self._shared = shared
        self._copies: dict[bytes, CompiledTokenizer] = {}
        self._used_at: dict[bytes, float] = {}  # also of a copy that is still being made
        self._lock = threading.Lock()

    def for_text(self, text: str, scope: bytes) -> CompiledTokenizer:
        owner = scope.partition(b"/")[0]
        if not owner:
            return self._shared
        with self._lock:
            if owner in self._used_at:
                self._used_at[owner] = time.monotonic()
            elif len(text) >= SHORTEST_PASSAGE and self._make_room():
                self._used_at[owner] = time.monotonic()
                threading.Thread(target=self._compile, args=(owner,), daemon=True).start()
            return self._copies.get(owner, self._shared)

    def _make_room(self) -> bool:
        for owner in list(self._copies):
            if time.monotonic() - self._used_at[owner] > IDLE_COPY_SECONDS:
                del self._copies[owner], self._used_at[owner]
        return len(self._used_at) < MOST_COPIES

    def _compile(self, owner: bytes) -> None:
        self._copies[owner] = self._tokenizer.compile()


class HuggingFaceTokenizer:
    is_remote = False

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self.compiled = tokenizer.compile()
        self._copies = _OwnCopies(tokenizer, self.compiled)
        # A normalized token is found only after the others, and one that looks at its left depends on that side.
        added = [token for token in self.compiled.added_tokens.values() if not token.normalized]
        seams = [token.content for token in added if token.special and not (token.lstrip or token.single_word)]
        self._passages = PassageCache(self._encode_passage, [token.content for token in added], seams)
        # The tokens that a normaliser could make of other text. A plain word means only what it spells.
        self._forgeable: dict[str, ControlToken] = {}
        if tokenizer.normalizer is not None:
            for token, entry in self.compiled.added_tokens.items():
                word = entry.content.strip(_BLANKS)
                if word and (entry.special or not word.isalnum()) and not BYTE_TOKEN.fullmatch(word):
                    self._forgeable[entry.content] = ControlToken(token, entry.content, entry.special)
        self._forgeable_ids = {control.id for control in self._forgeable.values()}
        self._forgeable_spellings = re.compile(f"({any_of(self._forgeable)})")

    def encode(self, text: str) -> list[int]:
        return self.compiled.encode(text, add_special_tokens=False).ids

    def encode_prompt(self, text: str, cache_scope: bytes = b"") -> Ids:
        return self._passages.encode(text, cache_scope)

    def _encode_passage(self, text: str, scope: bytes) -> list[int]:
        """The ids of a text, with only those control tokens that it spells exactly.

        A normaliser runs after the client's text was masked, and may make `<think>` of `＜think＞` or `<THINK>`.
        Looking at the ids catches that whatever the normaliser does.
        """
        ids = self._copies.for_text(text, scope).encode(text, add_special_tokens=False).ids
        if not self._forgeable:
            return ids
        found = Counter(filter(self._forgeable_ids.__contains__, ids))
        spelled = Counter(self._forgeable[spelling].id for spelling in self._forgeable_spellings.findall(text))
        if found <= spelled:
            return ids
        parts = self._forgeable_spellings.split(text)
        return self.encode_pieces([self._forgeable.get(part, part) for part in parts if part])

    def encode_pieces(self, pieces: Sequence[Piece]) -> list[int]:
        return self._literal.encode(pieces)

    @cached_property
    def _literal(self) -> "_LiteralTokenizer":
        """Compiled on first use: it takes as much time and memory again, and many models never need it."""
        return _LiteralTokenizer(self._tokenizer, self.compiled)


class _LiteralTokenizer:
    """A copy of a tokenizer in which no control token can be spelled, and a secret stand-in marks the place of one.

    The pieces are thus encoded as one text, and the tokenizer itself decides what happens beside a control token:
    which whitespace it swallows, and whether the text after it gets SentencePiece's leading space.
    """

    def __init__(self, tokenizer: Tokenizer, original: CompiledTokenizer) -> None:
        added = original.added_tokens
        # Runs of whitespace are added tokens too in some vocabularies, and they are the ordinary way to write those.
        self._controls = {token: entry.content for token, entry in added.items() if entry.content.strip(_BLANKS)}
        secret = secrets.token_hex(12)
        self._stand_ins = {token: f"\0{secret}{entry.lstrip:d}{entry.rstrip:d}" for token, entry in added.items()}
        one_of_each = {self._stand_ins[token]: entry for token, entry in added.items()}
        tokenizer = copy.copy(tokenizer)
        # Only special tokens can be switched off.
        tokenizer.add_tokens([AddedToken(text, special=True) for text in self._controls.values()])
        tokenizer.add_tokens(
            [
                AddedToken(text, lstrip=entry.lstrip, rstrip=entry.rstrip, normalized=False)
                for text, entry in one_of_each.items()
            ]
        )
        self._compiled = tokenizer.compile()
        self._stand_in_ids = {text: self._ids(text)[0] for text in one_of_each}
        self._unknown_ids = set(self._ids(_UNKNOWN_CHARACTER))

    def encode(self, pieces: Sequence[Piece]) -> list[int]:
        text = "".join(piece if isinstance(piece, str) else self._stand_ins[piece.id] for piece in pieces)
        ids = self._ids(text)
        # The model's own vocabulary may hold a control token as well, and find it in the normalised text.
        # Only its "unknown" token and its byte tokens have a right to be there unspelled.
        spelled = set()
        for token in self._controls.keys() & ids:
            spelling = self._controls[token]
            if spelling in text or not (token in self._unknown_ids or BYTE_TOKEN.fullmatch(spelling)):
                spelled.add(token)
        if spelled:
            ids = [part for token in ids for part in (self._letters(token) if token in spelled else (token,))]
        at = -1
        for piece in pieces:
            if isinstance(piece, ControlToken):
                at = ids.index(self._stand_in_ids[self._stand_ins[piece.id]], at + 1)
                ids[at] = piece.id
        return ids

    def _ids(self, text: str) -> list[int]:
        return self._compiled.encode(text, add_special_tokens=False, encode_special_tokens=True).ids

    def _letters(self, token: int) -> Iterator[int]:
        for letter in self._controls[token]:
            known = self._compiled.token_to_id(letter)
            if known is None:  # its bytes, without any space that the tokenizer puts before a text
                yield from self._ids(letter)[-len(letter.encode()) :]
            else:
                yield known
