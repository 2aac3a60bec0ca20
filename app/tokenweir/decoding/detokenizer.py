"""Token ids to one ordered stream of whole characters and control tokens."""

import codecs
import re
import sys
from array import array
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any

from tokenweir.model.vocabulary import ControlToken, Vocabulary, look_up

_MANY = 8  # ids, from which on it pays to take them in runs


class Controls:
    """Where the control tokens stand in a stream of characters."""

    def __init__(self) -> None:
        self.at: dict[int, ControlToken] = {}
        self.offsets: list[int] = []

    def add(self, offset: int, token: ControlToken) -> None:
        self.at[offset] = token
        self.offsets.append(offset)


def split_characters(data: bytes) -> tuple[str, bytes]:
    """The whole characters, and the bytes after them that begin another."""
    text, used = codecs.utf_8_decode(data, "replace", False)
    return text, data[used:]


class Detokenizer:
    """Later stages count in characters of this stream. `tokens` turns such offsets back into tokens."""

    def __init__(
        self,
        vocabulary: Vocabulary,
        show: Callable[[ControlToken], str],
        escape: tuple[str, str] | None = None,
        continues: bool = False,
        controls: Controls | None = None,
    ) -> None:
        self.controls = controls or Controls()
        self.unknown_ids = 0
        self._vocabulary = vocabulary
        self._show = show
        self._escape = None
        if escape:
            self._escape = _MetaspaceEscape(*escape)
        self._is_first = not continues and vocabulary.first_token_drops != "nothing"
        self.partial = b""
        self._ends = array("I")  # the length of the stream after each token
        self._unsettled: set[int] = set()  # positions of the tokens that ended inside a character
        self._length = 0
        self._last_word_at = sys.maxsize  # where the newest token starts, if it is whole characters
        self.known_texts: Sequence[str | None] = ()  # by id
        self._choose_table()

    @property
    def inside_character(self) -> bool:
        return bool(self.partial or (self._escape and self._escape.held))

    def feed(self, ids: Sequence[int]) -> str:
        """The new characters. Those that spell a control token are noted in `controls`."""
        if len(ids) < _MANY:
            return "".join(map(self._feed_one, ids))
        # Runs of tokens that are whole characters are taken at once, and the tokens between them one by one.
        words: list[Any] = look_up(self._vocabulary.texts_by_id, ids, None)
        words.append(None)  # which ends the last run
        at = 0
        while at < len(ids):
            if words[at] is None or not self.known_texts:
                words[at] = self._decode(ids[at])
                at += 1
                continue
            end = words.index(None, at)
            offsets = list(accumulate(map(len, words[at:end]), initial=self._length))
            self._ends.fromlist(offsets[1:])
            self._last_word_at, self._length = offsets[-2:]
            at = end
        return "".join(words[:-1])

    def flush(self) -> str:
        """Give up on a character that is still unfinished."""
        text, self.partial = self.partial.decode(errors="replace"), b""
        if self._escape:
            text = self._escape.undo(text, final=True)
        if text:
            self._length += len(text)
            self._ends[-1] = self._length
            self._unsettled.discard(len(self._ends) - 1)
        return text

    def tokens(self, start: int, end: int) -> range:
        """The positions of the tokens that wrote the characters from `start` to `end`."""
        if self._last_word_at <= start < end:  # the usual case, which spares a search through cold memory
            stop = len(self._ends)
            return range(stop - 1, stop)
        stop = bisect_left(self._ends, end) + 1
        if start >= end:
            return range(stop, stop)
        return range(self.tokens_before(start), stop)

    def tokens_before(self, offset: int) -> int:
        """How many tokens have no part in the character at `offset`, nor in any later one."""
        count = bisect_right(self._ends, offset)
        while count - 1 in self._unsettled and self._ends[count - 1] == offset:
            count -= 1
        return count

    def _feed_one(self, token: int) -> str:
        if 0 <= token < len(self.known_texts) and (text := self.known_texts[token]) is not None:
            self._last_word_at = self._length
            self._length += len(text)
            self._ends.append(self._length)
            return text
        return self._decode(token)

    def _decode(self, token: int) -> str:
        """Take a token whose text cannot just be looked up."""
        flushed = ""
        if control := self._vocabulary.controls.get(token):
            flushed = self.flush()
            self.controls.add(self._length, control)
            self._is_first = self._is_first and not self._show(control)
            text = control.text
        elif (raw := self._vocabulary.token_bytes.get(token)) is None:
            self.unknown_ids += 1
            text = ""
        elif self._is_first or self._escape:
            text = self._with_spaces_restored(raw)
        else:
            text, self.partial = split_characters(self.partial + raw)
        if self.inside_character:
            self._unsettled.add(len(self._ends))
            self.known_texts = ()
        else:
            self._choose_table()
        self._last_word_at = sys.maxsize
        self._length += len(text)
        self._ends.append(self._length)
        return flushed + text

    def _choose_table(self) -> None:
        """A token's text can be looked up only where it does not depend on the tokens around it."""
        depends = self.partial or self._is_first or self._escape
        if depends:
            self.known_texts = ()
        else:
            self.known_texts = self._vocabulary.texts_by_id

    def _with_spaces_restored(self, raw: bytes) -> str:
        """The whole characters, without what SentencePiece does to spaces."""
        if self._is_first:
            self._is_first = False
            drops_all = self._vocabulary.first_token_drops == "all spaces"
            if drops_all:
                raw = raw.replace(b" ", b"")
            else:
                raw = raw.removeprefix(b" ")
        text, self.partial = split_characters(self.partial + raw)
        if self._escape:
            return self._escape.undo(text)
        return text


class _MetaspaceEscape:
    """Where U+2581 means a space, some vocabularies write a literal one as a prefix and a second character."""

    def __init__(self, prefix: str, escaped: str) -> None:
        self.held = ""
        self._prefix = prefix
        self._meanings = {prefix + escaped: "\u2581", prefix + prefix: prefix}
        self._pair = re.compile(f"{re.escape(prefix)}(?:{re.escape(escaped)}|{re.escape(prefix)}|\\Z)")

    def undo(self, text: str, final: bool = False) -> str:
        text, self.held = self.held + text, ""
        return self._pair.sub(lambda pair: self._meanings.get(pair[0]) or self._lone_prefix(final), text)

    def _lone_prefix(self, final: bool) -> str:
        """At the end of the text so far, the next character may still make a pair with it."""
        if final:
            return self._prefix
        self.held = self._prefix
        return ""
