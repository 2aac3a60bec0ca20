"""Plain readings: the stage that gives a call's values the spelling that their schema asks for.

Every format's arguments leave the parser as JSON text, so this one stage serves them all. It passes that text on as it
comes, and holds only what a reading could still change:

    a number or keyword, until it is over
    a string where the schema does not take every string, for as long as it may be something else
    an object where a list is wanted
    a comma, and an optional key, until the value shows that the member stays

`arguments/meaning.py` says what a held value is. Where the text is not JSON, or too much is held, the rest of the call
is passed on as it was written. Like the parser, the reader is a generator that yields when it needs more text, so how
the text is cut cannot change the result.
"""

import re
from functools import partial
from typing import Any

from msgspec import Struct

from tokenweir.checking.places import Members, Place
from tokenweir.checking.schema import kind_of
from tokenweir.decoding.arguments.meaning import NOT_JSON, ReadingKind, Respelling, may_spell, parsed, plain_reading
from tokenweir.decoding.tape import Reading

MAX_HELD = 65_536  # characters
MAX_DEPTH = 32  # of lists and objects
MAX_REREADINGS = 3  # of a reading within a reading
_TELLING_START = 256  # characters of a string, by which it is plain whether it may be something else
_LONGEST_ESCAPE = 12

_SPACE = re.compile(r"[ \t\r\n]*")
_WORD = re.compile(r'[^ \t\r\n{}\[\],:"]*')
_UNESCAPED = re.compile(r'[^"\\]*')
_WITHIN_STRING = re.compile(r'(?:[^"\\]++|\\.)*+')
_NEITHER_STRING_NOR_BRACKET = re.compile(r'[^"{}\[\]]*')
_UNKNOWN: Any = object()  # stands for a value that was not held, or was left out


class PlainReading(Struct, frozen=True):
    """A value that the client got in another spelling than the model's."""

    position: int  # how many tokens come before the one that showed the value to be over
    kind: ReadingKind
    reason: str  # in words that quote none of the output


class _LeaveAloneError(Exception):
    """The rest of the text is to be passed on as it is."""


class ValueReader:
    """Reads one JSON object or list, and respells the values in it that have a plain reading."""

    def __init__(self, place: Place, rereadings: int = 0) -> None:
        self.respellings: list[Respelling] = []
        self.is_passing = False  # whether text with no quote or backslash would come out at once, and change nothing
        self._rereadings = rereadings
        self._text = ""
        self._at = 0
        self._held: list[str] = []
        self._held_length = 0
        self._released: list[str] = []
        self._has_left_out = False  # the member that was read last
        self._reading = self._read(place)

    @property
    def is_holding(self) -> bool:
        return self._held_length > 0

    def lets_by(self, text: str) -> bool:
        """Whether the text would come out as it is, and change nothing. It then need not be fed."""
        if not self.is_passing:
            return False
        return ('"' not in text and "\\" not in text) or bool(_WITHIN_STRING.fullmatch(text))

    def feed(self, text: str) -> str:
        """Return the text that is no longer held."""
        self._text = text
        self._at = 0
        next(self._reading)
        released = "".join(self._released)
        self._released.clear()
        return released

    def finish(self) -> str:
        """Return what is still held, as it was written."""
        self._reading.close()
        return "".join(self._held)

    def _read(self, place: Place) -> Reading[None]:
        try:
            if (yield from self._next_character()) in "{[":
                yield from self._read_container(place, 0)
        except _LeaveAloneError:
            pass
        self.is_passing = True
        while True:
            self._release()
            self._released.append(self._text[self._at :])
            yield

    def _read_container(self, place: Place, depth: int) -> Reading[None]:
        if depth > MAX_DEPTH:
            raise _LeaveAloneError
        bracket = self._hold_character()
        self._release()
        if bracket == "{":
            yield from self._read_members(Members(place), depth)
        else:
            yield from self._read_items(place, depth)
        self._hold_character()
        self._release()

    def _read_items(self, place: Place, depth: int) -> Reading[None]:
        index = 0
        while (yield from self._next_character()) != "]":
            if index:
                yield from self._expect(",")
            self._release()
            yield from self._read_value(place.item(index), False, depth)
            index += 1

    def _read_members(self, members: Members, depth: int) -> Reading[None]:
        is_first = True
        has_any = False  # of the members so far, one has stayed
        while (yield from self._next_character()) != "}":
            if not is_first:
                yield from self._expect(",")
            if (yield from self._next_character()) != '"':
                raise _LeaveAloneError
            if not (is_first or has_any):  # the comma stood after a member that was left out
                self._drop(0)
            is_first = False
            if depth == 0 and members.are_none:
                yield from self._read_needless_member()
            else:
                yield from self._read_member(members, depth)
            has_any |= not self._has_left_out

    def _read_member(self, members: Members, depth: int) -> Reading[None]:
        key = yield from self._read_key(members.has_optional)
        is_optional = members.is_optional(key)
        if not is_optional:
            self._release()
        yield from self._expect(":")
        if not is_optional:
            self._release()
        value = yield from self._read_value(members.place(key), is_optional, depth)
        if value is not _UNKNOWN:
            members.note(key, value)

    def _read_needless_member(self) -> Reading[None]:
        """Some models give a tool with no parameters an empty key with an empty value. Any other member stays."""
        if (yield from self._read_key(may_be_optional=True)):
            raise _LeaveAloneError
        yield from self._expect(":")
        first = yield from self._next_character()
        start = len(self._held)
        if first == "{":
            yield from self._hold_object()
        elif first == '"':
            yield from self._hold_string()
        else:
            yield from self._hold_run(_WORD)
        if parsed("".join(self._held[start:])) not in ({}, "", None):
            raise _LeaveAloneError
        yield from self._leave_out(Respelling("left_out", "an empty key was written for a tool with no parameters"))

    def _read_key(self, may_be_optional: bool) -> Reading[str]:
        start = len(self._held)
        if may_be_optional:
            yield from self._hold_string()
            parts = self._held[start:]
        else:
            parts = [self._hold_character()]
            yield from self._stream_string(parts)
        key = parsed("".join(parts))
        if not isinstance(key, str):
            raise _LeaveAloneError
        return key

    def _read_value(self, place: Place, is_optional: bool, depth: int) -> Reading[Any]:
        """Return the value as the client gets it, if it was held."""
        first = yield from self._next_character()
        start = len(self._held)
        is_held = True
        if first == '"':
            is_held = yield from self._read_string(place, is_optional)
        elif first == "{" and place.wants_list:
            yield from self._hold_object()
        elif first in "{[":
            yield from self._read_container(place, depth + 1)
            is_held = False
        else:
            yield from self._hold_run(_WORD)
        self._has_left_out = False
        if not is_held:
            return _UNKNOWN
        value = yield from self._settle(start, place, is_optional)
        self._release()
        return value

    def _settle(self, start: int, place: Place, is_optional: bool) -> Reading[Any]:
        """Give the value that is held from `start` on its plain reading, if it needs one and has one."""
        text = "".join(self._held[start:])
        value = parsed(text)
        if value is NOT_JSON:
            raise _LeaveAloneError
        kind = kind_of(value)
        # Of the values whose kind is allowed, only a string can be another's spelling.
        if kind in place.kinds and (kind != "string" or place.accepts(value)):
            return value
        inner: list[Respelling] = []
        reading = plain_reading(text, place, is_optional, partial(self._reread, place, inner))
        if reading is None:
            return value
        if reading.kind == "left_out":
            yield from self._leave_out(reading)
            return _UNKNOWN
        self.respellings += [reading, *inner]
        self._drop(start)
        self._held.append(reading.text)
        return parsed(reading.text)

    def _leave_out(self, reading: Respelling) -> Reading[None]:
        """Drop the member that is held, with the comma before it."""
        if (yield from self._next_character()) not in ",}":  # without it, broken JSON could look whole
            raise _LeaveAloneError
        self.respellings.append(reading)
        self._drop(0)
        self._has_left_out = True

    def _reread(self, place: Place, respellings: list[Respelling], text: str) -> str:
        if self._rereadings >= MAX_REREADINGS:
            return text
        reader = ValueReader(place, self._rereadings + 1)
        text = reader.feed(text) + reader.finish()
        respellings[:] = reader.respellings
        return text

    def _read_string(self, place: Place, is_optional: bool) -> Reading[bool]:
        """Read a string that is a value. Return whether it was held to its end."""
        if "string" not in place.kinds and place.kinds:
            yield from self._hold_string()
            return True
        self._hold_character()
        if place.kinds and not place.takes_any_string and (yield from self._hold_while_in_doubt(place, is_optional)):
            return True
        yield from self._stream_string()
        return False

    def _hold_while_in_doubt(self, place: Place, is_optional: bool) -> Reading[bool]:
        """Hold a string while it may be a listed one, or spell another kind. Return whether it has ended so."""
        listed = [text.casefold() for text in place.listed_strings]
        longest = max(map(len, listed), default=0) * _LONGEST_ESCAPE
        kinds = set(place.kinds)
        if is_optional:
            kinds.add("null")
        body = ""
        while len(body) < _TELLING_START:
            if (yield from self._peek()) == '"':
                self._hold_character()
                return True
            body += self._hold_character()
            if body[-1] == "\\":
                yield from self._peek()
                body += self._hold_character()
            if len(body) > longest and not may_spell(body, kinds):
                return False
        yield from self._hold_rest_of_string()
        return True

    def _stream_string(self, copy: list[str] | None = None) -> Reading[None]:
        """Pass on the rest of a string. Unless a `copy` of it is wanted, most of its text need not come here."""
        self._release()
        is_escaped = False
        while True:
            start = self._at
            is_closed = False
            while self._at < len(self._text) and not is_closed:
                if not is_escaped and self._take(_UNESCAPED):
                    continue
                character = self._text[self._at]
                self._at += 1
                is_closed = character == '"' and not is_escaped
                is_escaped = character == "\\" and not is_escaped
            self._released.append(self._text[start : self._at])
            if copy is not None:
                copy.append(self._released[-1])
            if is_closed:
                return
            self.is_passing = copy is None and not is_escaped
            yield
            self.is_passing = False

    def _hold_string(self) -> Reading[None]:
        self._hold_character()
        yield from self._hold_rest_of_string()

    def _hold_rest_of_string(self) -> Reading[None]:
        while True:
            yield from self._hold_run(_UNESCAPED)
            if self._hold_character() == '"':
                return
            yield from self._peek()  # what the backslash escapes
            self._hold_character()

    def _hold_object(self) -> Reading[None]:
        self._hold_character()
        depth = 1
        while depth:
            yield from self._hold_run(_NEITHER_STRING_NOR_BRACKET)
            character = self._hold_character()
            if character == '"':
                yield from self._hold_rest_of_string()
            elif character in "{[":
                depth += 1
            else:
                depth -= 1

    def _expect(self, delimiter: str) -> Reading[None]:
        if (yield from self._next_character()) != delimiter:
            raise _LeaveAloneError
        self._hold_character()

    def _next_character(self) -> Reading[str]:
        """The next character that is not a space. It stays unread."""
        if self._at == len(self._text) or self._text[self._at] in " \t\r\n":
            yield from self._hold_run(_SPACE)
        return self._text[self._at]

    def _peek(self) -> Reading[str]:
        while self._at == len(self._text):
            yield
        return self._text[self._at]

    def _hold_run(self, pattern: re.Pattern[str]) -> Reading[None]:
        """Hold a run of like characters, and wait for the one that ends it."""
        while True:
            if run := self._take(pattern):
                self._held.append(run)
                self._held_length += len(run)
                self._check_room()
            if self._at < len(self._text):
                return
            yield

    def _hold_character(self) -> str:
        character = self._text[self._at]
        self._at += 1
        self._held.append(character)
        self._held_length += 1
        self._check_room()
        return character

    def _take(self, pattern: re.Pattern[str]) -> str:
        found = pattern.match(self._text, self._at)
        assert found  # each pattern also matches nothing
        self._at = found.end()
        return found[0]

    def _check_room(self) -> None:
        if self._held_length > MAX_HELD:
            raise _LeaveAloneError

    def _release(self) -> None:
        self._released += self._held
        self._held.clear()
        self._held_length = 0

    def _drop(self, start: int) -> None:
        del self._held[start:]
        self._held_length = sum(map(len, self._held))
