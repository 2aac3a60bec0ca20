"""JSON, passed on as written. The reader only finds where it ends, and escapes raw control characters."""

import re

from tokenweir.decoding.arguments.writer import JsonWriter
from tokenweir.decoding.markers import Markers
from tokenweir.decoding.tape import NOTHING, Reading, Tape

_BARE = re.compile(r"[\s\w.+-]*")
_STRING_BODY = re.compile(r'(?:[^"\\\x00-\x1f]++|\\[^\x00-\x1f])*+')


def read_json(tape: Tape, writer: JsonWriter, breaks: Markers, opened: str = "") -> Reading[bool]:
    """Return whether the model ended the value, properly or by one of the `breaks` outside a string."""
    brackets = list(opened)
    while True:
        writer.write(tape.take(tape.reach(_BARE)))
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
        writer.write(tape.take(tape.at + 1))
        if character in "{[":
            brackets.append(character)
        elif character in "}]":
            brackets.pop()
        elif character == '"' and not (yield from _read_string(tape, writer)):
            return False
        if character in '}]"' and not brackets:
            return True
        writer.in_value = character == ":" or (character in "[," and brackets[-1:] == ["["])


def _read_string(tape: Tape, writer: JsonWriter) -> Reading[bool]:
    while True:
        writer.write(tape.take(tape.reach(_STRING_BODY)))
        rest = tape.text[tape.at - tape.base : tape.at - tape.base + 2]
        if rest.startswith('"'):
            writer.write(tape.take(tape.at + 1))
            return True
        if rest not in ("", "\\"):  # a raw control character, or a backslash before one
            writer.write_escaped(tape.take(tape.at + 1))
        elif tape.ended:
            writer.write(tape.take(tape.end))
            return False
        else:
            yield
