"""Literals that are nearly JSON: Python's, and those with bare keys and strings between quote tokens."""

import re
from collections.abc import Callable

from tokenweir.decoding.arguments.json_value import JsonWriter, quoted, scalar
from tokenweir.decoding.grammar import CallGrammar
from tokenweir.decoding.markers import MAX_BLANK, Markers
from tokenweir.decoding.tape import NOTHING, Reading, Tape

_SPACE = re.compile(r"\s*")
_BARE_KEY = re.compile(r".[^:=,{}()<\n]{0,255}", re.DOTALL)
_IN_PARENTHESES = r"\((?:[^()<\n]|\([^()<\n]{0,64}+\)?){0,128}+\)?"  # as in `dict(a=1)`, which is passed on as a string
_BARE_VALUE = re.compile(rf".(?:[^,}}\]()<\n]|{_IN_PARENTHESES}){{0,255}}+", re.DOTALL)
_UNESCAPED = re.compile(r"""[^'"\\]*""")
_AFTER_QUOTE = {count: re.compile(rf"""['"]{{{count}}}\s{{0,{MAX_BLANK}}}""") for count in (1, 3)}
_HEX = "[0-9a-fA-F]"
_CODE_POINT = re.compile(rf"\\(?:u[dD][89abAB]{_HEX}{{2}}\\u{_HEX}{{4}}|u{_HEX}{{4}}|x{_HEX}{{2}}|U000{_HEX}{{5}})")
_LONGEST_ESCAPE = 12
_ESCAPES = {"n": "\n", "t": "\t", "r": "\r", "b": "\b", "f": "\f", "\n": "", **{c: c for c in "\\'\"/"}}


def read_literal(tape: Tape, writer: JsonWriter, grammar: CallGrammar, breaks: Markers | None = None) -> Reading[bool]:
    """Read one bracketed value, and return whether the model ended it. Outermost parentheses hold keywords."""
    closers: list[str] = []
    comma = ""  # written late, since Python allows one before a closing bracket
    quoting = grammar if grammar.calls.arguments == "literal" else None
    while True:
        yield from tape.skip(_SPACE)
        if not (character := (yield from tape.peek())):
            return False
        if character not in "{}])\"',:" and (yield from tape.ahead(breaks or grammar.breaks, NOTHING)):
            return True
        if character in "}])":
            tape.at, comma, writer.in_value = tape.at + 1, "", False
            writer.write(closers.pop() if closers else character)
        elif character == ",":
            tape.at, comma, writer.in_value = tape.at + 1, ", ", closers[-1:] == ["]"]
        elif character in ":=":
            tape.at, writer.in_value = tape.at + 1, True
            writer.write(": ")
        elif character in "{[(" and not (quoting and (yield from tape.ahead(quoting.quote_open, NOTHING))):
            is_object = character == "{" or (character == "(" and not closers)
            tape.at, writer.in_value = tape.at + 1, not is_object
            closers.append("}" if is_object else "]")
            writer.write(comma + ("{" if is_object else "["))
            comma = ""
        else:
            writer.write(comma)
            comma = ""
            if not (yield from _read_atom(tape, writer, quoting)):
                return False
        if not closers:
            return True


def _read_atom(tape: Tape, writer: JsonWriter, quoting: CallGrammar | None) -> Reading[bool]:
    """A string, a bare key or a scalar."""
    if quoting and (yield from tape.accept(quoting.quote_open, NOTHING)):
        writer.write('"')
        closer = yield from tape.read_until(quoting.quote_close, lambda end: writer.write_escaped(tape.take(end)), True)
        if closer is None:
            return False
        tape.at = closer.end
    elif (yield from tape.peek()) in "'\"":
        writer.write('"')
        if not (yield from read_python_string(tape, writer.write_escaped)):
            return False
    else:
        word = (yield from tape.read(_BARE_VALUE if writer.in_value else _BARE_KEY)).strip()
        writer.write((writer.in_value and scalar(word)) or quoted(word))
        return tape.at < tape.end
    writer.write('"')
    writer.in_value = False
    return True


def read_python_string(tape: Tape, write: Callable[[str], None]) -> Reading[bool]:
    """Write the text of the string that starts here, and return whether it was closed. JSON strings read the same."""
    quote = yield from tape.peek()
    if (yield from tape.peek(2)) == quote * 2 and (yield from tape.peek(3)) == quote * 3:
        quote *= 3
    tape.at += len(quote)
    while True:
        write(tape.take(tape.reach(_UNESCAPED)))
        character = yield from tape.peek()
        if not character:
            return False
        if character == "\\":
            write((yield from _read_escape(tape)))
        elif character == quote[0] and (yield from _is_closing(tape, quote)):
            tape.at += len(quote)
            return True
        elif character in "'\"":
            write(tape.take(tape.at + 1))


def _is_closing(tape: Tape, quote: str) -> Reading[bool]:
    """Some templates do not escape quotes, so one ends its string only before punctuation that can follow a string."""
    if (yield from tape.peek(len(quote))) != quote:
        return False
    return (yield from tape.peek(gap=_AFTER_QUOTE[len(quote)])) in ",:)]}<"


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
