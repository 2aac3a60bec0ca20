"""A walk through JSON text as it arrives, beside its schema.

The walker accepts text as soon as no continuation could make it the cause of an invalid value, and holds the rest:

    a comma, until what follows it is accepted       a key, until its colon
    a number or keyword, until it is over            a closing bracket, until nothing is missing
    a string that the schema restricts               an array or object that can only be judged whole
    in a call, all from an undeclared key on while a required one is missing, since it may stand in that one's place

So whatever has been accepted can always be completed to a valid value. At the first fault the walk is over, and a new
one can be `resumed` from the accepted text.
"""

import json
import re
from dataclasses import dataclass, field
from typing import Any, Literal

from msgspec import Struct

from tokenweir.checking.schema import Kind, Node, Schema, Shape
from tokenweir.decoding.arguments.json_value import is_json, scalar

MAX_HELD = 65_536  # characters. A longer value streams, and can then be found invalid but not mended
MAX_DEPTH = 128
MAX_WORD = 1024  # characters in a number, or in a run of whitespace
MAX_AFTER_STRAY_KEY = 4096  # characters. Beyond that, the key stays
_LONGEST_ESCAPE = 12

_LEXEME = re.compile(r'([ \t\r\n]*+)([{}\[\],:"]|[^ \t\r\n{}\[\],:"]*+)')
_HEX = "[0-9a-fA-F]"
STRING_BODY = re.compile(
    rf'(?:[^"\\\x00-\x1f]++|\\["\\/bfnrt]'
    rf"|\\u[dD][89abAB]{_HEX}{{2}}\\u[dD][c-fC-F]{_HEX}{{2}}|\\u(?![dD][89a-fA-F]){_HEX}{{4}})*+"
)
_ESCAPE_START = re.compile(rf"\\(?:u{_HEX}{{0,3}}|u[dD][89abAB]{_HEX}{{2}}(?:\\(?:u{_HEX}{{0,3}})?)?)?")
_KIND_BY_START: dict[str, Kind] = {"{": "object", "[": "array", '"': "string", "t": "boolean", "f": "boolean"}
_KIND_BY_START |= {"n": "null"}
_KIND_BY_START |= dict.fromkeys("-0123456789", "number")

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
        return [key for key in self.shape.required if key not in self.keys] if self.shape else []

    @property
    def unused_keys(self) -> list[str]:
        return [key for key in self.shape.declared if key not in self.keys] if self.shape else []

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

    With `may_reword`, a value that is invalid but has one plain reading is replaced by that. Strings are held for
    their first `wary_length` characters, even if nothing restricts them.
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
        return None if self._string == "streamed" else self.accepted + '"' * self._holds_quote

    @property
    def unaccepted(self) -> str:
        return "".join(self._held) + self._unread

    @property
    def is_done(self) -> bool:
        return self._expected == "nothing"

    @property
    def awaited(self) -> Node | None:
        """The schemas of the value that has to come next, if one has to."""
        return self._next_node() if self._expected == "value" else None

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
                at = self._read_string(text, at) if self._string else self._read_lexeme(text, at)
                self._check_room()
        except _FaultError as error:
            self._unread += text[at:]
            fault = error.fault
        return "".join(self._accepted[known:]), fault

    def extend_string(self, text: str) -> bool:
        """Accept the text, if it is all inside a string that streams. Return whether it was."""
        if self._string == "streamed" and not self._unread and STRING_BODY.fullmatch(text):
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
        return Fault("string" if self._string == "streamed" else "syntax", "the output ends before its JSON does")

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
        if kind == "string":
            self._string = "held" if self._held_value or self._with_stray_key else "streamed"
        else:
            self.containers.append(Container("}" if kind == "object" else "]", shape))
            self._expected = "first key" if kind == "object" else "first item"
        self._accept()

    def _read_word(self, word: str) -> None:
        kind = self._kind_of_value(word)
        if scalar(word) != word:
            raise self._not_json(word)
        self._begin_value(kind)
        self._hold(word)
        self._end_value()

    def _read_delimiter(self, delimiter: str) -> None:
        container = self.containers[-1] if self.containers else None
        if delimiter == ":" and self._expected == "colon":
            self._hold(delimiter)
            self._expected = "value"
            self._accept()
        elif container and delimiter == "," and self._expected == "comma":
            self._release_quote()
            self._hold(delimiter)
            self._expected = "key" if container.closer == "}" else "value"
        elif container and delimiter == container.closer and self._expected in ("comma", "first key", "first item"):
            self._release_quote()
            if self.schema.is_enforced and not container.may_close:
                lacking = container.missing_keys
                raise _FaultError("missing", f"{lacking[0]!r} is required" if lacking else "there are too few items")
            self._hold(delimiter)
            self.containers.pop()
            self._end_value()
        else:
            raise self._not_json(delimiter)

    def _read_string(self, text: str, at: int) -> int:
        found = STRING_BODY.match(text, at)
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
        if container.shape and self.schema.is_enforced:
            if key in container.keys:
                raise _FaultError("key", f"{key[:100]!r} is there twice")
            if not container.shape.allows(key):
                raise _FaultError("key", f"{key[:100]!r} is not a key that may be there")
            if self._doubts_keys and container.missing_keys and key not in container.shape.declared:
                self._with_stray_key = self._with_stray_key or container
        container.keys.add(key)
        container.key = key
        if container is self._with_stray_key and not container.missing_keys:
            self._with_stray_key = None

    def _kind_of_value(self, lexeme: str) -> Kind:
        kind = _KIND_BY_START.get(lexeme[0])
        if kind is None or self._expected not in ("value", "first item") or len(self.containers) >= MAX_DEPTH:
            raise self._not_json(lexeme)
        return kind

    def _next_node(self) -> Node | None:
        if not self.containers:
            return self.schema.root
        container = self.containers[-1]
        if container.shape is None:
            return None
        return (
            container.shape.member(container.key) if container.closer == "}" else container.shape.item(container.count)
        )

    def _begin_value(self, kind: Kind) -> Shape | None:
        """Decide whether the value streams or is held. Return its shape, if its members are to be checked."""
        node = self._next_node()
        if node is None:
            return None
        shape = node.shape(kind) if kind in node.kinds else None
        if not self.schema.is_enforced:
            if kind == "string" and shape is None and {"array", "object"} & set(node.kinds):
                self._hold_value(node, MAX_HELD)
            return shape
        self._check_place()
        if shape is None and kind in ("object", "array"):
            raise _FaultError("value", f"an {kind} is not allowed there")
        if shape is None or kind not in ("object", "array", "string"):
            self._hold_value(node, MAX_HELD)
        elif shape.is_judged_whole:
            longest = (shape.longest_string + 1) * _LONGEST_ESCAPE if kind == "string" else MAX_HELD
            self._hold_value(node, min(longest, MAX_HELD), fails_beyond=longest < MAX_HELD)
        elif kind == "string" and self._wary_length:
            self._hold_value(node, self._wary_length)
        return None if self._held_value else shape

    def _check_place(self) -> None:
        array = self.containers[-1] if self.containers else None
        if array and array.shape and array.closer == "]" and not array.shape.has_room_for(array.count):
            raise _FaultError("value", "there are too many items")

    def _hold_value(self, node: Node, room: int, fails_beyond: bool = False) -> None:
        self._held_value = _HeldValue(
            node, len(self._held), len(self.containers), self._held_length + room, fails_beyond
        )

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
        self._expected = "comma" if self.containers else "nothing"
        if not self._holds_quote:
            self._accept()

    def _judge(self, held: _HeldValue) -> None:
        text = "".join(self._held[held.start :])
        is_enforced = self.schema.is_enforced
        complaint = complaint_about(text, held.node) if is_enforced else "a string is not allowed there"
        if complaint is None:
            return
        reading = _plain_reading(text, held.node, is_enforced) if self._may_reword else None
        if reading is not None:
            self._held[held.start :] = [reading]
            self.rewordings.append(complaint)
        elif is_enforced:
            raise _FaultError("value", complaint)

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
            room = MAX_HELD if self._string or self._with_stray_key else MAX_WORD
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
        self._string = "streamed" if self._string else None
        self._accept()

    def _not_json(self, text: str) -> _FaultError:
        is_in_doubt = self._string == "streamed" or (self._holds_quote and text not in '",:]}')
        return _FaultError("string" if is_in_doubt else "syntax", f"{text[:40]!r} cannot stand there in JSON")


def complaint_about(text: str, node: Node) -> str | None:
    """Why some JSON text is invalid at a place, if it is."""
    try:
        return node.complaint(json.loads(text))
    except (ValueError, RecursionError) as error:
        return str(error)


def _plain_reading(text: str, node: Node, is_enforced: bool) -> str | None:
    """What an invalid value plainly means, as JSON text. Unless the schema is enforced, that is only to unwrap it."""
    value: Any = json.loads(text) if text[0] in '"[' else None
    if isinstance(value, str):  # JSON inside a string
        reading = value.strip()
        if not is_json(reading):
            return None
        if not is_enforced:
            kind = _KIND_BY_START[reading[0]]
            return reading if kind in ("array", "object") and kind in node.kinds else None
    elif isinstance(value, list):  # an item twice, where they have to be unique
        items = {json.dumps(item, ensure_ascii=False): None for item in value}
        reading = f"[{', '.join(items)}]"
    elif _KIND_BY_START[text[0]] == "number":  # such as a postcode
        reading = f'"{text}"'
    else:
        return None
    return None if complaint_about(reading, node) else reading
