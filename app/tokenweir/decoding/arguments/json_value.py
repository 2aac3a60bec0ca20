"""JSON: the writer that every reader puts its result into, and the reader for arguments that are JSON already."""

import re
from collections.abc import Callable
from json.encoder import encode_basestring

import msgspec

from tokenweir.decoding.arguments.python_string import PythonString
from tokenweir.decoding.markers import Markers
from tokenweir.decoding.tape import BLANK, NOTHING, Flow, Reading, Tape

_NUMBER = re.compile(r"-?(?:0|[1-9][0-9]*)(?:\.[0-9]+)?(?:[eE][+-]?[0-9]+)?")
_PYTHON_NUMBER = re.compile(
    r"(?:\+|(?P<minus>-))?(?=\.?[0-9])(?P<whole>0|[1-9](?:_?[0-9])*)?"
    r"(?:\.(?P<fraction>(?:[0-9](?:_?[0-9])*)?))?(?P<exponent>[eE][+-]?[0-9]+)?"
)
# Anything but plain characters and whole short escapes, of which code is full.
_SIGN_IN_STRING = re.compile(r'\A(?:[^"\\\x00-\x1f]++|\\["\\/bfnrt])*+.', re.DOTALL)
KEYWORDS = {"true": "true", "false": "false", "null": "null", "True": "true", "False": "false", "None": "null"}


class JsonWriter:
    """Collects the JSON text of one value, and may pass each part on as it comes."""

    def __init__(self, pass_on: Callable[[str], None] | None = None) -> None:
        self.parts: list[str] = []
        self.in_value = False  # whether the model's next token is part of a value, not of the structure around it
        self.string_flow = None
        if pass_on:
            self.string_flow = Flow("arguments", _SIGN_IN_STRING, self.parts)
        self._pass_on = pass_on

    @property
    def text(self) -> str:
        return "".join(self.parts)

    def write(self, text: str) -> None:
        if text:
            self.parts.append(text)
            if self._pass_on:
                self._pass_on(text)

    def write_escaped(self, text: str) -> None:
        """Write a stretch of a string, without quotes."""
        self.write(encode_basestring(text)[1:-1])


def quoted(text: str) -> str:
    return encode_basestring(text)


def scalar(word: str, wants_integer: Callable[[], bool] = bool) -> str | None:
    """The JSON for a number or a keyword, in JSON's spelling or Python's. A number keeps all its digits."""
    if not _NUMBER.fullmatch(word):
        parts = _PYTHON_NUMBER.fullmatch(word)
        if parts is None:
            return KEYWORDS.get(word)
        if parts["fraction"] is None:
            fraction = ""
        else:
            fraction = f".{parts['fraction'] or 0}"
        word = f"{parts['minus'] or ''}{parts['whole'] or 0}{fraction}{parts['exponent'] or ''}".replace("_", "")
    whole, point, fraction = word.partition(".")
    if point and not fraction.strip("0") and wants_integer():
        return whole
    return word


def is_json(text: str) -> bool:
    try:
        msgspec.json.decode(text, type=msgspec.Raw)
    except (ValueError, RecursionError):
        return False
    return True


_BARE = re.compile(r"[\sa-z0-9_.+A-EG-MO-SU-Z-]*")  # up to a letter that may start True, False or None
_WORD = re.compile(r"\w{0,8}")
_STRING_BODY = re.compile(r"""(?:[^"\\\x00-\x1f]++|\\[^'\x00-\x1f])*+""")
_BEFORE_VALUE = frozenset(":[(,{")
_PYTHON_SLIP = "a value inside JSON is spelled as Python spells it"


def read_json(tape: Tape, writer: JsonWriter, breaks: Markers, opened: str = "") -> Reading[bool]:
    """Pass a value on as written, but for what has one plain spelling in JSON.

    That is a raw control character in a string, and Python's keywords, quotes and tuples. Return whether the model
    ended the value, properly or by one of the `breaks` outside a string.
    """
    brackets = list(opened)  # a parenthesis becomes "(," once a comma shows that it is a tuple's
    previous = ""  # the last punctuation, if only whitespace has come since
    while True:
        if bare := tape.take(tape.reach(_BARE)):
            writer.write(bare)
            if not bare.isspace():
                previous = ""
        if tape.at == tape.end:
            if tape.ended:
                return False
            yield
            continue
        character = tape.text[tape.at - tape.base]
        if character in ",}]" and not brackets:
            return True
        if character not in '{}]",:' and (yield from tape.ahead(breaks, NOTHING)):
            return True
        if character in "TFN":
            yield from _read_word(tape, writer)
        elif character == "'" and previous in _BEFORE_VALUE:
            if not (yield from _read_python_string(tape, writer)):
                return False
        elif character == "(" and previous in _BEFORE_VALUE:
            tape.note_slip(_PYTHON_SLIP)
            tape.at += 1
            writer.write("[")
            brackets.append("(")
        elif character in ",)" and brackets and brackets[-1] in ("(", "(,"):
            yield from _read_in_tuple(tape, writer, brackets, is_empty=previous == "(")
        else:
            writer.write(tape.take(tape.at + 1))
            if character in "{[":
                brackets.append(character)
            elif character in "}]":
                brackets.pop()
            elif character == '"' and not (yield from _read_string(tape, writer)):
                return False
            if character in '}]"' and not brackets:
                return True
        previous = character
        writer.in_value = character == ":" or (character in "[(," and bool(brackets) and brackets[-1] != "{")


def _read_word(tape: Tape, writer: JsonWriter) -> Reading[None]:
    word = yield from tape.read(_WORD)
    if word in KEYWORDS:
        tape.note_slip(_PYTHON_SLIP, tape.at - len(word))
    writer.write(KEYWORDS.get(word, word))


def _read_python_string(tape: Tape, writer: JsonWriter) -> Reading[bool]:
    tape.note_slip(_PYTHON_SLIP)
    string = PythonString(tape)
    writer.write('"')
    is_closed = yield from string.read(writer.write_escaped)
    # With a quote of its own kind inside, it may have run on into the next value. Left open, the call is malformed.
    if is_closed and not string.inner_quotes:
        writer.write('"')
    return is_closed


def _read_in_tuple(tape: Tape, writer: JsonWriter, brackets: list[str], is_empty: bool) -> Reading[None]:
    """Read a comma or the closing parenthesis."""
    if tape.take(tape.at + 1) == ",":
        brackets[-1] = "(,"
        if (yield from tape.peek(gap=BLANK)) != ")":  # JSON allows no comma there
            writer.write(",")
    elif brackets.pop() == "(," or is_empty:
        writer.write("]")
    else:
        writer.write(")")  # `(1)` may mean a list or a number, so it stays malformed


def _read_string(tape: Tape, writer: JsonWriter) -> Reading[bool]:
    while True:
        writer.write(tape.take(tape.reach(_STRING_BODY)))
        rest = tape.text[tape.at - tape.base : tape.at - tape.base + 2]
        if rest.startswith('"'):
            writer.write(tape.take(tape.at + 1))
            return True
        if rest == "\\'":  # JSON has no such escape
            tape.note_slip(_PYTHON_SLIP)
            tape.at += 2
            writer.write("'")
        elif rest not in ("", "\\"):  # a raw control character, or a backslash before one
            writer.write_escaped(tape.take(tape.at + 1))
        elif tape.ended:
            writer.write(tape.take(tape.end))
            return False
        else:
            tape.offer(writer.string_flow)
            yield
