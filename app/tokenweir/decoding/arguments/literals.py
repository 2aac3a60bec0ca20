"""Literals that are nearly JSON: Python's, and those with bare keys and strings between quote tokens."""

import re
from functools import partial

from tokenweir.decoding.arguments.json_value import JsonWriter, quoted, scalar
from tokenweir.decoding.arguments.python_string import PythonString
from tokenweir.decoding.arguments.schema import Parameters
from tokenweir.decoding.grammar import CallGrammar
from tokenweir.decoding.markers import Markers, Match
from tokenweir.decoding.tape import NOTHING, Reading, Tape

_LONGEST_KEY = 256
_SPACE = re.compile(r"\s*")
_BARE_KEY = re.compile(r".[^:=,{}()<\n]{0,255}", re.DOTALL)
_KEY_SEGMENT = re.compile(r"(?::(?:[A-Za-z_@][\w.@/-]{0,63})?)?")
_PART_OF_QUOTE = re.compile(r"[<>|]")
_STRING_PREFIX = re.compile("[rRufb]?")
_IN_PARENTHESES = r"\((?:[^()<\n]|\([^()<\n]{0,64}+\)?){0,128}+\)?"  # as in `dict(a=1)`, which is passed on as a string
_BARE_VALUE = re.compile(rf".(?:[^,}}\]()<\n]|{_IN_PARENTHESES}){{0,255}}+", re.DOTALL)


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
        while len(key) <= _LONGEST_KEY:
            after = yield from tape.peek(2, gap=_KEY_SEGMENT)
            segment = tape.text[tape.at - tape.base : tape.reach(_KEY_SEGMENT) - tape.base]
            if not segment or (declares(key.strip()) and not declares(key + segment)):
                break
            if after.startswith("="):
                # Where a colon is what follows a key, `a:b=c` may well be the key `a` with a bare value.
                is_in_key = declares(key + segment) or self._grammar.calls.arguments == "python"
            else:
                is_in_key = after.startswith(":") and after != ":/"
            if not is_in_key:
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
