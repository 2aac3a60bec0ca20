"""A string in Python's quotes, which models write in Python calls and, by a slip, inside JSON."""

import re
from collections.abc import Callable

from tokenweir.decoding.markers import MAX_BLANK
from tokenweir.decoding.tape import Reading, Tape

_KEYWORD_AFTER_QUOTE = re.compile(r"""['"]{1,3} {0,4}\w{0,64}""")
_UNESCAPED = re.compile(r"""[^'"\\]*""")
_AFTER_QUOTE = {count: re.compile(rf"""['"]{{{count}}}\s{{0,{MAX_BLANK}}}""") for count in (1, 3)}
_HEX = "[0-9a-fA-F]"
_CODE_POINT = re.compile(rf"\\(?:u[dD][89abAB]{_HEX}{{2}}\\u{_HEX}{{4}}|u{_HEX}{{4}}|x{_HEX}{{2}}|U000{_HEX}{{5}})")
_LONGEST_ESCAPE = 12
_ESCAPES = {"n": "\n", "t": "\t", "r": "\r", "b": "\b", "f": "\f", "\n": "", **{c: c for c in "\\'\"/"}}


class PythonString:
    """Reads the string that starts here. JSON strings read the same.

    Some templates do not escape quotes, so one ends its string only before what can follow a string: punctuation, or
    a keyword that `is_next_key`.
    """

    def __init__(self, tape: Tape, is_raw: bool = False, is_next_key: Callable[[str], bool] = lambda _: False) -> None:
        self.inner_quotes = 0  # of its own kind, and not escaped
        self._tape = tape
        self._is_raw = is_raw
        self._is_next_key = is_next_key

    def read(self, write: Callable[[str], None]) -> Reading[bool]:
        """Write its text, and return whether it was closed."""
        tape = self._tape
        quote = yield from tape.peek()
        if (yield from tape.peek(2)) == quote * 2 and (yield from tape.peek(3)) == quote * 3:
            quote *= 3
        tape.at += len(quote)
        while True:
            write(tape.take(tape.reach(_UNESCAPED)))
            character = yield from tape.peek()
            if not character:
                return False
            if character == "\\" and self._is_raw:
                write(tape.take(tape.at + len((yield from tape.peek(2)))))
            elif character == "\\":
                write((yield from _read_escape(tape)))
            elif character == quote[0] and (yield from self._is_closing(quote)):
                tape.at += len(quote)
                return True
            elif character in "'\"":
                self.inner_quotes += character == quote
                write(tape.take(tape.at + 1))

    def _is_closing(self, quote: str) -> Reading[bool]:
        tape = self._tape
        if (yield from tape.peek(len(quote))) != quote:
            return False
        if (yield from tape.peek(gap=_AFTER_QUOTE[len(quote)])) in ",:)]}<":
            return True
        if (yield from tape.peek(gap=_KEYWORD_AFTER_QUOTE)) != "=":
            return False
        return self._is_next_key(
            tape.text[tape.at - tape.base : tape.reach(_KEYWORD_AFTER_QUOTE) - tape.base].strip("'\" ")
        )


def _read_escape(tape: Tape) -> Reading[str]:
    letter = (yield from tape.peek(2))[1:]
    if letter and letter in "uUx" and (code := _CODE_POINT.match((yield from tape.peek(_LONGEST_ESCAPE)))):
        tape.at += code.end()
        units = code[0].encode().decode("unicode_escape").encode("utf-16-le", "surrogatepass")
        return units.decode("utf-16-le", "replace")
    if letter in _ESCAPES:
        tape.at += 2
        return _ESCAPES[letter]
    return tape.take(tape.at + 1)  # like Python, keep a backslash that escapes nothing
