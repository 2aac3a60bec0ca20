"""A walk through JSON text as it arrives, beside its schema.

The promise
-----------
What a client has been sent cannot be taken back. So the walker keeps one promise: **the text that it has accepted can
still be completed to a valid value.** Then, whatever the model writes next, a mend can cut the reply back to the
accepted text and have the model choose again. Holding everything to the end would keep the promise too, but nothing
would stream. The walker therefore accepts text as soon as no continuation could make it the cause of a fault.

Each character is in one of three places, and only ever moves to the left:

    accepted                  held                         unread
    may be sent               read, but still in doubt     the start of a word or an escape, which cannot be read yet

What is held, and until when
----------------------------
    a comma             until what follows it is accepted, since the object may have no key left to offer
    a key               until its colon, by when it is known to be allowed and new
    a number or word    until it is over: 1 may become 100
    a closing bracket   until nothing is missing
    a closing quote     until a delimiter follows: in "say "hi"" the second quote was not meant to close the string
    a string            whole, if the schema restricts it. Otherwise it streams
    an array or object  whole, if a later part can make an earlier one wrong, as under `uniqueItems` or an open union
    an undeclared key   with all after it, while a required key is missing: it may be that key under another name

Every hold has a cap. Past it the text streams on, and a fault that then shows can be reported but not mended.

One example
-----------
The schema asks for `seats`, an integer of at most 12, and allows a string `note`.

    the model writes      newly accepted     held afterwards
    {"no                  {                  "no
    te": "by the          "note": "by the
     window"               window            "
    , "seats": 4          ", "seats":        the space; 4 is unread
    0}                    nothing            the fault: 40 is greater than the maximum of 12

The walk is over at its first fault. The client has `{"note": "by the window", "seats":`, and `awaited` is the schema of
the value that is due. The mender asks the model for such a value, and goes on with a walker that is `resumed` from the
accepted text and that value.

How it works
------------
It is a pushdown automaton. `containers` is the stack of open arrays and objects, `_expected` says which lexeme may come
next, and `_string` says what becomes of the string that is open, if one is. The first character of a value tells its
kind, and `_begin_value` then asks `schema.py` for the `Shape` of that kind, which decides between two ways:

- The value is checked member by member. Its container has the shape, and each member gets the same decision.
- The value is held, and judged when it is over. Containers inside it have no shape, and only their syntax is checked.

The walker never decides by itself that a value is valid: a held value goes to the validator, and so does the whole
value at its end. Text is read once, so the work for a token does not grow with the value. Most tokens lie inside a
string that streams, and take the short cut of `extend_string`.
"""

import json
import re
from dataclasses import dataclass, field
from typing import Literal

from msgspec import Struct

from tokenweir.checking.schema import KIND_BY_START, Kind, Node, Schema, Shape

MAX_HELD = 65_536  # characters. A longer value streams, and can then be found invalid but not mended
MAX_DEPTH = 128
MAX_WORD = 1024  # characters in a number, or in a run of whitespace
MAX_AFTER_STRAY_KEY = 4096  # characters. Beyond that, the key stays
_LONGEST_ESCAPE = 12

_LEXEME = re.compile(r'([ \t\r\n]*+)([{}\[\],:"]|[^ \t\r\n{}\[\],:"]*+)')
_WORD = re.compile(r"true|false|null|-?(?:0|[1-9][0-9]*)(?:\.[0-9]+)?(?:[eE][+-]?[0-9]+)?")
_BEFORE_ITEM = re.compile(r"\s*+[\[,]\s*+(?!\])")
_HEX = "[0-9a-fA-F]"
_STRING_BODY = re.compile(
    rf'(?:[^"\\\x00-\x1f]++|\\["\\/bfnrt]'
    rf"|\\u[dD][89abAB]{_HEX}{{2}}\\u[dD][c-fC-F]{_HEX}{{2}}|\\u(?![dD][89a-fA-F]){_HEX}{{4}})*+"
)
_ESCAPE_START = re.compile(rf"\\(?:u{_HEX}{{0,3}}|u[dD][89abAB]{_HEX}{{2}}(?:\\(?:u{_HEX}{{0,3}})?)?)?")

FaultKind = Literal[
    "name",  # of a tool that may not be called
    "key",  # one that the object may not have
    "value",  # an invalid one
    "missing",  # a key or an item, where its object or array closes
    "syntax",  # not JSON, or the end of the turn
    "string",  # the same, where it may mean that a string which has been sent was not over
    "whole",  # found only in the whole value, after its cause was sent
]
# What may come next. After an opening bracket, so may the closing one.
_Expected = Literal["value", "first item", "key", "first key", "colon", "comma", "nothing"]
_AFTER_COMMA: dict[str, _Expected] = {"}": "key", "]": "value"}


class Fault(Struct, frozen=True):
    """Why the output cannot go on as the model wrote it."""

    kind: FaultKind
    reason: str  # for a person. It may quote the output, so it stays out of logs and metrics


@dataclass(slots=True)
class Container:
    """An array or object that is open. It has a `shape` if its members are checked one by one."""

    closer: str
    shape: Shape | None
    count: int = 0  # of the members that are over
    keys: set[str] = field(default_factory=set)
    key: str = ""  # the newest

    @property
    def missing_keys(self) -> list[str]:
        if self.shape is None:
            return []
        return [key for key in self.shape.required if key not in self.keys]

    @property
    def unused_keys(self) -> list[str]:
        if self.shape is None:
            return []
        return [key for key in self.shape.declared if key not in self.keys]

    @property
    def may_close(self) -> bool:
        if self.closer == "}":
            return not self.missing_keys
        return self.shape is None or self.count >= self.shape.min_items


class _HeldValue(Struct):
    """A value that is held until it is over, or outgrows `room`."""

    node: Node
    start: int  # in the list of held parts
    depth: int
    room: int
    fails_beyond: bool  # no valid value is longer


class _FaultError(Exception):
    def __init__(self, kind: FaultKind, reason: str) -> None:
        self.fault = Fault(kind, reason)


class Walker:
    """Checks one JSON value. What follows its end is ignored.

    With `may_reword`, an invalid value is put right on the spot if `_reworded` knows how. Strings are held for their
    first `wary_length` characters, even if nothing restricts them. If the schema is not enforced, only syntax counts.
    """

    def __init__(self, schema: Schema, may_reword: bool = False, wary_length: int = 0) -> None:
        self.schema = schema
        self.containers: list[Container] = []
        self.rewordings: list[str] = []  # the reason for each
        self.has_overflowed = False  # a value that had to be held was too long for that
        self._may_reword = may_reword
        self._wary_length = wary_length
        self._expected: _Expected = "value"
        self._accepted: list[str] = []
        self._held: list[str] = []
        self._held_length = 0
        self._held_value: _HeldValue | None = None
        self._unread = ""  # the start of a word or an escape; after a fault, all from there on
        self._string: Literal["key", "held", "streamed"] | None = None
        self._key_start = 0
        self._doubts_keys = may_reword
        self._with_stray_key: Container | None = None  # the object from whose undeclared key on all is held
        self._holds_quote = False  # of a streamed string: if no delimiter follows, it was not meant to close it

    def resumed(self, text: str) -> "Walker":
        """A new walk that has accepted this text, which has to be valid and to end between two lexemes."""
        walker = Walker(self.schema, self._may_reword, self._wary_length)
        walker._doubts_keys = False
        _, fault = walker.feed(text)
        if not fault:
            _, fault = walker.settle()
        walker._doubts_keys = self._doubts_keys
        if fault:
            raise ValueError(fault.reason)
        return walker

    @property
    def accepted(self) -> str:
        return "".join(self._accepted)

    @property
    def sound_text(self) -> str | None:
        """The accepted text, made to end between two lexemes. None if it ends inside a string."""
        if self._string == "streamed":
            return None
        if self._holds_quote:
            return self.accepted + '"'
        return self.accepted

    @property
    def unaccepted(self) -> str:
        return "".join(self._held) + self._unread

    @property
    def is_done(self) -> bool:
        return self._expected == "nothing"

    @property
    def awaited(self) -> Node | None:
        """The schemas of the value that has to come next, if one has to."""
        if self._expected != "value":
            return None
        return self._next_node()

    def feed(self, text: str) -> tuple[str, Fault | None]:
        """Return the text that is newly accepted, and the fault that came after it, if any."""
        if self.extend_string(text):
            return text, None
        known = len(self._accepted)
        text = self._unread + text
        self._unread = ""
        at = 0
        fault = None
        try:
            while at < len(text) and not self.is_done:
                at = self._read(text, at)
                self._check_room()
        except _FaultError as error:
            self._unread += text[at:]
            fault = error.fault
        return "".join(self._accepted[known:]), fault

    def extend_string(self, text: str) -> bool:
        """Accept the text, if it is all inside a string that streams. Return whether it was."""
        if self._string == "streamed" and not self._unread and _STRING_BODY.fullmatch(text):
            self._accepted.append(text)
            return True
        return False

    def settle(self) -> tuple[str, Fault | None]:
        """Like `feed`, for the news that the last word or string is over."""
        known = len(self._accepted)
        word = self._unread
        try:
            if word and not self._string:
                self._unread = ""
                self._read_word(word)
        except _FaultError as error:
            return "", error.fault
        self._release_quote()
        return "".join(self._accepted[known:]), None

    def early_end(self) -> Fault:
        """The fault, if the text is to end here."""
        reason = "the output ends before its JSON does"
        if self._string == "streamed":
            return Fault("string", reason)
        return Fault("syntax", reason)

    def _read(self, text: str, at: int) -> int:
        """Read one lexeme, or one stretch of a string, and return where the next starts."""
        if self._string:
            return self._read_string(text, at)
        return self._read_lexeme(text, at)

    def _read_lexeme(self, text: str, at: int) -> int:
        found = _LEXEME.match(text, at)
        assert found  # it matches anything
        space, lexeme = found.groups()
        if space:  # in a step of its own, so that a fault leaves `at` where the unread text starts
            self._hold(space)
            return at + len(space)
        if lexeme in '{["':
            self._read_opener(lexeme)
        elif lexeme in ",:]}":
            self._read_delimiter(lexeme)
        elif found.end() < len(text):
            self._read_word(lexeme)
        else:
            self._kind_of_value(lexeme)  # prose need not be awaited
            self._unread = lexeme
        return found.end()

    def _read_opener(self, opener: str) -> None:
        if opener == '"' and self._expected in ("key", "first key"):
            self._string = "key"
            self._key_start = len(self._held)
            self._hold(opener)
            return
        kind = self._kind_of_value(opener)
        shape = self._begin_value(kind)
        self._hold(opener)
        if kind == "object":
            self.containers.append(Container("}", shape))
            self._expected = "first key"
        elif kind == "array":
            self.containers.append(Container("]", shape))
            self._expected = "first item"
        elif self._held_value or self._with_stray_key:
            self._string = "held"
        else:
            self._string = "streamed"
        self._accept()

    def _read_word(self, word: str) -> None:
        kind = self._kind_of_value(word)
        if not _WORD.fullmatch(word):
            raise self._not_json(word)
        self._begin_value(kind)
        self._hold(word)
        self._end_value()

    def _read_delimiter(self, delimiter: str) -> None:
        if not self.containers:
            raise self._not_json(delimiter)
        container = self.containers[-1]
        if delimiter == ":" and self._expected == "colon":
            self._hold(delimiter)
            self._expected = "value"
            self._accept()
        elif delimiter == "," and self._expected == "comma":
            self._release_quote()
            self._hold(delimiter)
            self._expected = _AFTER_COMMA[container.closer]
        elif delimiter == container.closer and self._expected in ("comma", "first key", "first item"):
            self._release_quote()
            self._check_complete(container)
            self._hold(delimiter)
            self.containers.pop()
            self._end_value()
        else:
            raise self._not_json(delimiter)

    def _check_complete(self, container: Container) -> None:
        if container.may_close:
            return
        if container.missing_keys:
            raise _FaultError("missing", f"{container.missing_keys[0]!r} is required")
        raise _FaultError("missing", "there are too few items")

    def _read_string(self, text: str, at: int) -> int:
        found = _STRING_BODY.match(text, at)
        assert found
        if found[0]:
            self._hold(found[0])
            if self._string == "streamed":
                self._accept()
            return found.end()
        if text[at] == '"':
            self._close_string()
            return at + 1
        if not _ESCAPE_START.fullmatch(text, at):
            raise self._not_json(text[at : at + 2])
        self._unread = text[at:]
        return len(text)

    def _close_string(self) -> None:
        role = self._string
        self._string = None
        self._hold('"')
        if role == "key":
            self._check_key(json.loads("".join(self._held[self._key_start :])))
            self._expected = "colon"
        else:
            self._holds_quote = role == "streamed" and bool(self.containers)
            self._end_value()

    def _check_key(self, key: str) -> None:
        container = self.containers[-1]
        if key in container.keys and self.schema.is_enforced:
            # The validator would see only the last of the two, and some clients take the first.
            reason = f"{key[:100]!r} is there twice"
            if container.shape is None:  # it is within a held value, which is asked for again as a whole
                raise _FaultError("value", reason)
            raise _FaultError("key", reason)
        if container.shape:
            if not container.shape.allows(key):
                raise _FaultError("key", f"{key[:100]!r} is not a key that may be there")
            if self._doubts_keys and container.missing_keys and key not in container.shape.declared:
                self._with_stray_key = self._with_stray_key or container
        container.keys.add(key)
        container.key = key
        if container is self._with_stray_key and not container.missing_keys:
            self._with_stray_key = None

    def _kind_of_value(self, lexeme: str) -> Kind:
        kind = KIND_BY_START.get(lexeme[0])
        if kind is None or self._expected not in ("value", "first item") or len(self.containers) >= MAX_DEPTH:
            raise self._not_json(lexeme)
        return kind

    def _next_node(self) -> Node | None:
        if not self.containers:
            return self.schema.root
        container = self.containers[-1]
        if container.shape is None:
            return None
        if container.closer == "}":
            return container.shape.member(container.key)
        return container.shape.item(container.count)

    def _begin_value(self, kind: Kind) -> Shape | None:
        """Decide whether the value streams or is held. Return its shape, if its members are to be checked."""
        node = self._next_node()
        if node is None or not self.schema.is_enforced:
            return None
        shape = None
        if kind in node.kinds:
            shape = node.shape(kind)
        self._check_place()
        if shape is None and kind in ("object", "array"):
            raise _FaultError("value", f"an {kind} is not allowed there")
        if shape is None or kind not in ("object", "array", "string"):
            self._hold_value(node, MAX_HELD)
        elif shape.is_judged_whole and kind == "string":
            longest = (shape.longest_string + 1) * _LONGEST_ESCAPE
            self._hold_value(node, min(longest, MAX_HELD), fails_beyond=longest < MAX_HELD)
        elif shape.is_judged_whole:
            self._hold_value(node, MAX_HELD)
        elif kind == "string" and self._wary_length:
            self._hold_value(node, self._wary_length)
        else:
            return shape
        return None

    def _check_place(self) -> None:
        if not self.containers:
            return
        array = self.containers[-1]
        if array.shape and array.closer == "]" and not array.shape.has_room_for(array.count):
            raise _FaultError("value", "there are too many items")

    def _hold_value(self, node: Node, room: int, fails_beyond: bool = False) -> None:
        room += self._held_length
        self._held_value = _HeldValue(node, len(self._held), len(self.containers), room, fails_beyond)

    def _end_value(self) -> None:
        held = self._held_value
        if held and held.depth == len(self.containers):
            self._held_value = None
            self._judge(held)
        elif not self.containers and self.schema.is_enforced:
            complaint = complaint_about(self.accepted + "".join(self._held), self.schema.root)
            if complaint:
                raise _FaultError("whole", complaint)
        if self.containers:
            self.containers[-1].count += 1
            self._expected = "comma"
        else:
            self._expected = "nothing"
        if not self._holds_quote:
            self._accept()

    def _judge(self, held: _HeldValue) -> None:
        text = "".join(self._held[held.start :])
        complaint = complaint_about(text, held.node)
        if complaint is None:
            return
        reworded = _reworded(text)
        if not self._may_reword or reworded is None or complaint_about(reworded, held.node):
            raise _FaultError("value", complaint)
        self._held[held.start :] = [reworded]
        self.rewordings.append(complaint)

    def _hold(self, text: str) -> None:
        self._held.append(text)
        self._held_length += len(text)

    def _accept(self) -> None:
        if self._held_length > MAX_AFTER_STRAY_KEY:
            self._with_stray_key = None
        if self._held_value is None and self._with_stray_key is None:
            self._accepted += self._held
            self._held.clear()
            self._held_length = 0

    def _release_quote(self) -> None:
        if self._holds_quote:
            self._holds_quote = False
            self._accept()

    def _check_room(self) -> None:
        held = self._held_value
        if held is None and self._string == "held":  # only for the sake of a stray key
            if self._held_length > MAX_AFTER_STRAY_KEY:
                self._stream_on()
        elif held is None:
            room = MAX_WORD
            if self._string or self._with_stray_key:
                room = MAX_HELD
            if self._held_length + len(self._unread) > room:
                raise _FaultError("syntax", "a key, a number or a blank has no end")
        elif self._held_length > held.room:
            if held.fails_beyond:
                raise _FaultError("value", "the string is too long")
            if self._string != "key":
                self.has_overflowed |= held.room >= MAX_HELD
                self._stream_on()

    def _stream_on(self) -> None:
        self._held_value = self._with_stray_key = None
        if self._string:
            self._string = "streamed"
        self._accept()

    def _not_json(self, text: str) -> _FaultError:
        reason = f"{text[:40]!r} cannot stand there in JSON"
        if self._string == "streamed" or (self._holds_quote and text not in '",:]}'):
            return _FaultError("string", reason)
        return _FaultError("syntax", reason)


def complaint_about(text: str, node: Node) -> str | None:
    """Why some JSON text is invalid at a place, if it is."""
    try:
        return node.complaint(json.loads(text))
    except (ValueError, RecursionError) as error:
        return str(error)


def _reworded(text: str) -> str | None:
    """The one obvious repair of an invalid value, as JSON text. The decoder has tried its plain readings."""
    kind = KIND_BY_START[text[0]]
    if kind == "number":  # such as a postcode
        return f'"{text}"'
    if kind != "array":
        return None
    try:
        return _without_repeats(text)  # the items may have to be unique
    except ValueError:  # a number of thousands of digits
        return None


def _without_repeats(array: str) -> str:
    """The items keep their spelling. Written anew, a long number would be rounded, and 1e999 would not be JSON."""
    spellings: dict[str, str] = {}
    end = 0
    while before := _BEFORE_ITEM.match(array, end):
        item, end = json.JSONDecoder().raw_decode(array, before.end())
        spellings.setdefault(json.dumps(item), array[before.end() : end])
    return f"[{', '.join(spellings.values())}]"
