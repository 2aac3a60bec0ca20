"""A format read the other way: the text that a model would write for a call, or for the start of one."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from hashlib import sha256
from itertools import takewhile
from typing import Any

from tokenweir.decoding.format import JSON_QUOTES, Calls, Delimiters, Spellings, written


class Plain(str):
    """A key or a value. Unlike the format's own text, it stays ordinary tokens whatever it spells."""


# Arguments may hold one of these. They are then written up to it, and left open there.
BEFORE_MEMBER = "\0before member"  # as a key or an item: up to the end of the member before it
AT_KEY = "\0at key"  # as a key: up to its first character
AT_VALUE = "\0at value"  # as a value, likewise
AT_STRING = "\0at string"  # the same, for a format that states a value's type before it
_CUT = "\0cut"  # the fragment at which `write_arguments` stops


def call_opening(calls: Calls, name: str, index: int, follows: bool) -> str:
    """Everything before the arguments of call number `index`, which `follows` the one before it or starts afresh."""
    opens_section = calls.section_per_call or not follows
    if follows:
        separator = written(calls.separator)
    else:
        separator = ""
    if calls.section and opens_section:
        section = written(calls.section.open)
    else:
        section = ""
    head = written(calls.open) + (calls.envelope or "").partition("{arguments}")[0]
    return separator + section + _fill(head, name=name, index=str(index))


def call_closing(calls: Calls, name: str, index: int) -> str:
    """Everything after the arguments that is written whether or not another call follows."""
    if calls.section and calls.section_per_call:
        section = written(calls.section.close)
    else:
        section = ""
    tail = (calls.envelope or "").partition("{arguments}")[2] + written(calls.close)
    return _fill(tail, name=name, index=str(index)) + section


def section_closing(calls: Calls) -> str:
    """What is written after the last call's closing."""
    if calls.section and not calls.section_per_call:
        return written(calls.section.close)
    return ""


def write_calls(calls: Calls, made: Sequence[tuple[str, Mapping[str, Any]]]) -> str:
    """The whole text of some calls, each a name and its arguments."""
    parts = []
    for index, (name, arguments) in enumerate(made):
        parts.append(call_opening(calls, name, index, follows=index > 0))
        parts += write_arguments(calls, arguments)
        parts.append(call_closing(calls, name, index))
    return "".join(parts) + section_closing(calls)


def write_arguments(calls: Calls, arguments: Mapping[str, Any]) -> list[str]:
    """The arguments in fragments, of which some are `Plain`."""
    fragments: Iterator[str]
    if calls.arguments == "tags" and calls.parameter:
        fragments = _tags(calls, calls.parameter, arguments)
    elif calls.arguments == "literal" and calls.quote:
        fragments = _LiteralStyle(calls.quote).write(arguments)
    elif calls.arguments == "python":
        fragments = _PythonStyle().keywords(arguments)
    else:
        fragments = _JsonStyle().write(arguments)
    return list(takewhile(lambda fragment: fragment is not _CUT, fragments))


def _fill(marker: Spellings, **values: str) -> str:
    # The same call always gets the same id, or no two prompts that hold it would share a prefix.
    values = {"id": sha256(repr(values).encode()).hexdigest()[:9], "any": "", **values}
    return re.sub(r"\{(\w+)\}", lambda hole: values.get(hole[1], hole[0]), written(marker))


class _JsonStyle:
    """Writes JSON. The other bracketed syntaxes differ from it only in their scalars and punctuation."""

    comma = ", "

    def write(self, value: Any) -> Iterator[str]:
        if isinstance(value, Mapping):
            yield from self._members("{}", value, self.key_frame())
        elif isinstance(value, list):
            yield from self._items(value)
        elif value in (AT_VALUE, AT_STRING):
            yield _CUT
        else:
            yield from self.scalar(value)

    def key_frame(self) -> tuple[str, str]:
        """What stands before and after a key."""
        return '"', '": '

    def key(self, key: str, quote: str) -> str:
        if quote:
            return json.dumps(key, ensure_ascii=False)[1:-1]
        return key

    def scalar(self, value: Any) -> Iterator[str]:
        yield Plain(json.dumps(value, ensure_ascii=False))

    def _members(self, brackets: str, members: Mapping[str, Any], key_frame: tuple[str, str]) -> Iterator[str]:
        before, after = key_frame
        yield brackets[0]
        for position, (key, value) in enumerate(members.items()):
            if key == BEFORE_MEMBER:
                yield _CUT
            yield self.comma * bool(position) + before
            if key == AT_KEY:
                yield _CUT
            yield Plain(self.key(key, before))
            yield after
            yield from self.write(value)
        yield brackets[1]

    def _items(self, items: list[Any]) -> Iterator[str]:
        yield "["
        for position, item in enumerate(items):
            if item == BEFORE_MEMBER:
                yield _CUT
            yield self.comma * bool(position)
            yield from self.write(item)
        yield "]"


class _PythonStyle(_JsonStyle):
    def keywords(self, arguments: Mapping[str, Any]) -> Iterator[str]:
        return self._members("()", arguments, ("", "="))

    def key_frame(self) -> tuple[str, str]:
        return "'", "': "

    def key(self, key: str, quote: str) -> str:
        return super().key(key, quote).replace("'", "\\'")

    def scalar(self, value: Any) -> Iterator[str]:
        yield Plain(repr(value))


class _LiteralStyle(_JsonStyle):
    comma = ","

    def __init__(self, quote: Delimiters) -> None:
        self._quote = quote

    def key_frame(self) -> tuple[str, str]:
        return "", ":"

    def scalar(self, value: Any) -> Iterator[str]:
        if isinstance(value, str):
            yield from (written(self._quote.open), Plain(value), written(self._quote.close))
        else:
            yield from super().scalar(value)


def _tags(calls: Calls, parameter: Delimiters, members: Mapping[str, Any] | list[Any]) -> Iterator[str]:
    if isinstance(members, Mapping):
        pairs = list(members.items())
    else:
        pairs = [(calls.item_key or "", item) for item in members]
    for key, value in pairs:
        if BEFORE_MEMBER in (key, value):
            yield _CUT
        is_string = isinstance(value, str) and value != AT_VALUE
        if is_string:
            kind = calls.string_type
        elif calls.string_type == "true":
            kind = "false"
        else:
            kind = "json"
        yield from _around_key(parameter.open, key, kind)
        if calls.item_key and isinstance(value, Mapping | list):
            yield from _tags(calls, parameter, value)
        elif is_string and value != AT_STRING and calls.quote != JSON_QUOTES:
            yield Plain(value)
        else:
            yield from _JsonStyle().write(value)
        yield from _around_key(parameter.close, key, kind)


def _around_key(marker: Spellings, key: str, kind: str) -> Iterator[str]:
    before, has_key, after = written(marker).partition("{key}")
    yield _fill(before, type=kind)
    if has_key:
        if key == AT_KEY:
            yield _CUT
        yield Plain(key)
        yield _fill(after, type=kind, key=key)
