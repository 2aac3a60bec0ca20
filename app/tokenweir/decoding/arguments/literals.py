"""Literals that are nearly JSON: Python's, and those with bare keys and strings between quote tokens."""

import re
from collections.abc import Callable
from functools import partial

from tokenweir.decoding.arguments.json_value import JsonWriter, quoted, scalar
from tokenweir.decoding.arguments.schema import Parameters
from tokenweir.decoding.grammar import CallGrammar
from tokenweir.decoding.markers import MAX_BLANK, Markers, Match
from tokenweir.decoding.tape import NOTHING, Reading, Tape

_SPACE = re.compile(r"\s*")
_BARE_KEY = re.compile(r".[^:=,{}()<\n]{0,255}", re.DOTALL)
_KEY_SEGMENT = re.compile(r"(?::(?:[A-Za-z_@][\w.@/-]{0,63})?)?")
_PART_OF_QUOTE = re.compile(r"[<>|]")
_STRING_PREFIX = re.compile("[rRufb]?")
_KEYWORD_AFTER_QUOTE = re.compile(r"""['"]{1,3} {0,4}\w{0,64}""")
_IN_PARENTHESES = r"\((?:[^()<\n]|\([^()<\n]{0,64}+\)?){0,128}+\)?"  # as in `dict(a=1)`, which is passed on as a string
_BARE_VALUE = re.compile(rf".(?:[^,}}\]()<\n]|{_IN_PARENTHESES}){{0,255}}+", re.DOTALL)
_UNESCAPED = re.compile(r"""[^'"\\]*""")
_AFTER_QUOTE = {count: re.compile(rf"""['"]{{{count}}}\s{{0,{MAX_BLANK}}}""") for count in (1, 3)}
_HEX = "[0-9a-fA-F]"
_CODE_POINT = re.compile(rf"\\(?:u[dD][89abAB]{_HEX}{{2}}\\u{_HEX}{{4}}|u{_HEX}{{4}}|x{_HEX}{{2}}|U000{_HEX}{{5}})")
_LONGEST_ESCAPE = 12
_ESCAPES = {"n": "\n", "t": "\t", "r": "\r", "b": "\b", "f": "\f", "\n": "", **{c: c for c in "\\'\"/"}}


class LiteralReader:
    """Reads one bracketed value. Outermost parentheses hold keywords. `members` is the value's schema."""

    def __init__(self, tape: Tape, writer: JsonWriter, grammar: CallGrammar, members: Parameters) -> None:
        self._tape = tape
        self._writer = writer
        self._grammar = grammar
        self._has_quote_tokens = grammar.calls.arguments == "literal"
        self._closers: list[str] = []
        self._schemas = [members]  # of each container that is open
        self._key = ""
        self._given: set[str] = set()  # the outermost keys
        self._is_in_doubt = False
        self._loose: list[str] = []  # strings whose end had to be guessed

    def read(self, breaks: Markers) -> Reading[bool]:
        """Return whether the model ended the value."""
        tape, writer, closers = self._tape, self._writer, self._closers
        comma = ""  # written late, since Python allows one before a closing bracket
        while True:
            yield from tape.skip(_SPACE)
            if not (character := (yield from tape.peek())):
                return False
            if character not in "{}])\"',:" and (yield from tape.ahead(breaks, NOTHING)):
                return True
            if character in "}])":
                tape.at += 1
                self._close(character)
            elif character in ":=":
                tape.at += 1
                writer.in_value = True
                writer.write(": ")
                comma = ""
                continue
            elif character == ",":
                tape.at += 1
            else:
                writer.write(comma)
                comma = ""
                if character in "{[(" and not (yield from self._is_at_quote(self._grammar.quote_open)):
                    tape.at += 1
                    self._open(character)
                    continue
                if not (yield from self._read_atom()):
                    return False
            if not closers:
                return True
            comma = ", "  # even if the model leaves it out
            writer.in_value = closers[-1] == "]"

    def _open(self, bracket: str) -> None:
        is_object = bracket == "{" or (bracket == "(" and not self._closers)
        if self._closers:
            self._schemas.append(self._schemas[-1].within(self._key))
        self._key = ""
        self._writer.in_value = not is_object
        if is_object:
            self._closers.append("}")
            self._writer.write("{")
        else:
            self._closers.append("]")
            self._writer.write("[")

    def _close(self, bracket: str) -> None:
        if self._closers:
            closer = self._closers.pop()
        else:
            closer = bracket
        self._writer.in_value = False
        self._key = ""
        if self._closers:
            self._schemas.pop()
        elif self._is_in_doubt or self._has_swallowed_a_key():
            return  # with no last bracket, the call is malformed
        self._writer.write(closer)

    def _has_swallowed_a_key(self) -> bool:
        """Whether a string whose end was guessed holds a key that the call lacks, and so ran on too far."""
        if not self._loose:
            return False
        missing = self._schemas[0].not_among(self._given)
        return any(re.search(rf"""{re.escape(key)}['"]?\s*[:=]""", text) for key in missing for text in self._loose)

    def _is_at_quote(self, quote: Markers) -> Reading[Match | None]:
        if self._has_quote_tokens:
            return (yield from self._tape.ahead(quote, NOTHING))
        return None

    def _read_atom(self) -> Reading[bool]:
        """A string, a bare key or a scalar."""
        tape, writer = self._tape, self._writer
        is_key = not writer.in_value
        parts: list[str] = []

        def write(text: str) -> None:
            parts.append(text)
            writer.write_escaped(text)

        if opener := (yield from self._is_at_quote(self._grammar.quote_open)):
            tape.at = opener.end
            writer.write('"')
            closer = yield from tape.read_until(self._grammar.quote_close, lambda end: write(tape.take(end)), True)
            if closer is None:
                return False
            tape.at = closer.end
        elif (yield from tape.peek(gap=_STRING_PREFIX)) in ("'", '"'):
            is_raw = tape.take(tape.reach(_STRING_PREFIX)) in ("r", "R")
            writer.write('"')
            string = PythonString(tape, is_raw, lambda key: key in self._schemas[0].not_among(self._given))
            if not (yield from string.read(write)):
                return False
            if string.inner_quotes:
                text = "".join(parts)
                self._loose.append(text)
                self._is_in_doubt |= string.inner_quotes == 1 and text.strip("'\"") != text  # or its quote is doubled
        else:
            if is_key:
                yield from self._read_bare_key()
            else:
                yield from self._read_bare_value()
            return tape.at < tape.end
        writer.write('"')
        if is_key:
            self._note_key("".join(parts))
        return True

    def _read_bare_key(self) -> Reading[None]:
        """A key may hold colons, as `test:unit` does. What stands between two is then no value."""
        tape = self._tape
        declares = self._schemas[-1].declares
        key = yield from tape.read(_BARE_KEY)
        while (after := (yield from tape.peek(2, gap=_KEY_SEGMENT)))[:1] == ":" and after != ":/":
            segment = tape.text[tape.at - tape.base : tape.reach(_KEY_SEGMENT) - tape.base]
            if not segment or len(key) > 256 or (declares(key.strip()) and not declares(key + segment)):
                break
            key += tape.take(tape.at + len(segment))
        self._writer.write(quoted(key.strip()))
        self._note_key(key.strip())

    def _read_bare_value(self) -> Reading[None]:
        tape = self._tape
        word = yield from tape.read(_BARE_VALUE)
        closer = yield from self._is_at_quote(self._grammar.quote_close)
        if closer:  # only its opening quote is missing
            tape.at = closer.end
            yield from tape.peek()
        elif word.rstrip().endswith(("'", '"')) and word.count(word.rstrip()[-1]) == 1:  # likewise
            word = word.rstrip()[:-1]
        typed = None
        if not closer:
            typed = scalar(word.strip(), partial(self._schemas[-1].wants_integer, self._key))
        self._writer.write(typed or quoted(word.strip()))
        self._is_in_doubt |= not typed and self._has_quote_tokens and bool(_PART_OF_QUOTE.search(word))
        if not typed and "(" not in word:
            self._loose.append(word)

    def _note_key(self, key: str) -> None:
        self._key = key
        if len(self._closers) == 1:
            self._given.add(key)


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
