"""One tag for each argument, with its value written raw. The type comes from the tag, or from the tool's schema."""

from collections.abc import Callable

from tokenweir.decoding.arguments.json_value import KEYWORDS, JsonWriter, is_json, quoted, read_json, scalar
from tokenweir.decoding.arguments.literals import read_literal
from tokenweir.decoding.arguments.schema import ANY_TYPE, Parameters
from tokenweir.decoding.format import JSON_QUOTES
from tokenweir.decoding.grammar import CallGrammar
from tokenweir.decoding.markers import Match
from tokenweir.decoding.tape import BLANK, NOTHING, Reading, Tape

MAX_UNTYPED = 4096
MAX_DEPTH = 32  # of tags within tags; deeper ones are text
_STRING = frozenset({"string"})
_TYPE_BY_FIRST_CHARACTER = {
    **dict.fromkeys("-0123456789", "number"),
    **dict.fromkeys("tTfF", "boolean"),
    **dict.fromkeys("nN", "null"),
    "{": "object",
    "[": "array",
}


class TagReader:
    """Each of its readings returns whether the model ended what was being read."""

    def __init__(self, tape: Tape, writer: JsonWriter, grammar: CallGrammar) -> None:
        self._tape, self._writer, self._grammar = tape, writer, grammar
        self._keys: list[str] = []  # of the tags that are open

    def read(self, parameters: Parameters) -> Reading[bool]:
        """The object stays open until the call ends, since more tags may follow."""
        tape, writer, grammar = self._tape, self._writer, self._grammar
        is_first = True
        while (tag := (yield from tape.ahead(grammar.after_value))) and tag in grammar.parameter_open:
            if not (yield from self._read_member(tag, "{" if is_first else ", ", parameters)):
                return False
            is_first = False
        if tag is None:
            if not tape.ends_before(grammar.after_value):
                return (yield from read_json(tape, writer, grammar.breaks))  # the model wrote no tags at all
            is_blank = not tape.take(tape.end).strip()
            if not (tape.ended_naturally and is_blank and (parameters.is_empty or not is_first)):
                return False
        writer.write("{}" if is_first else "}")
        return True

    def _read_member(self, tag: Match, before: str, parameters: Parameters, is_item: bool = False) -> Reading[bool]:
        self._tape.at, key = tag.end, tag.values["key"]
        self._writer.write(before if is_item else f"{before}{quoted(key)}: ")
        self._writer.in_value = True
        yield from self._tape.skip_exactly(tag.marker.padding_after)
        types = self._stated_types(tag) or parameters.types(key)
        self._keys.append(key)
        if brackets := (yield from self._nested_brackets(types)):
            is_closed = yield from self._read_nested(brackets, parameters.within(key))
        else:
            is_closed = yield from self._read_value(types)
        self._keys.pop()
        return is_closed

    def _stated_types(self, tag: Match) -> frozenset[str] | None:
        if "type" not in tag.values:
            return None
        return _STRING if tag.values["type"] == self._grammar.calls.string_type else ANY_TYPE - _STRING

    def _nested_brackets(self, types: frozenset[str]) -> Reading[str | None]:
        """The JSON brackets of the value that starts here, if it is an array or an object made of tags."""
        grammar = self._grammar
        if not grammar.nested_tags or types.isdisjoint({"array", "object"}) or len(self._keys) > MAX_DEPTH:
            return None
        tag = yield from self._tape.ahead(grammar.nested_tags)
        if tag is None or (tag in grammar.parameter_close and "string" in types):
            return None
        has_items = tag in grammar.parameter_close or tag.values["key"] == grammar.calls.item_key
        return "[]" if "array" in types and (has_items or "object" not in types) else "{}"

    def _read_nested(self, brackets: str, members: Parameters) -> Reading[bool]:
        self._writer.write(brackets[0])
        comma = ""
        while (tag := (yield from self._tape.ahead(self._grammar.nested_tags))) and tag in self._grammar.parameter_open:
            if not (yield from self._read_member(tag, comma, members, is_item=brackets == "[]")):
                return False
            comma = ", "
        if tag:
            self._tape.at = tag.end
            self._writer.write(brackets[1])
            return True
        return (yield from self._read_raw(self._writer.write))

    def _read_value(self, types: frozenset[str]) -> Reading[bool]:
        tape, writer, grammar = self._tape, self._writer, self._grammar
        if grammar.calls.quote == JSON_QUOTES and (yield from tape.peek()) == '"':
            is_closed = yield from read_json(tape, writer, grammar.value_ends)
            return is_closed and (yield from self._read_raw(writer.write))
        if (yield from tape.accept(grammar.quote_open, NOTHING)):
            value = _RawValue(writer, _STRING)
            if closer := (yield from tape.read_until(grammar.quote_close, lambda end: value.add(tape.take(end)), True)):
                tape.at = closer.end
        elif "string" not in types and (yield from tape.peek(gap=BLANK)) in ("{", "["):
            is_closed = yield from read_literal(tape, writer, grammar, grammar.value_ends)
            return is_closed and (yield from self._read_raw(writer.write))
        else:
            value = _RawValue(writer, types)
        if not (yield from self._read_raw(value.add)):
            value.release()
            return False
        value.close()
        return True

    def _read_raw(self, write: Callable[[str], None]) -> Reading[bool]:
        """Read up to the end of a value. Nothing is escaped, so a closing tag may be part of it."""
        tape, writer = self._tape, self._writer
        while closer := (yield from tape.read_until(self._grammar.value_ends, lambda end: write(tape.take(end)), True)):
            start = tape.bookmarks[self] = tape.at
            tape.at, writer.in_value = closer.end, False
            is_real = yield from self._ends_value(closer)
            del tape.bookmarks[self]
            if is_real:
                return True
            tape.at, writer.in_value = start, True
            write(tape.take(closer.start + 1))
        return False

    def _ends_value(self, closer: Match) -> Reading[bool]:
        tape, grammar = self._tape, self._grammar
        if closer not in grammar.parameter_close:
            # The value's own closer is missing, which is plain only if the call's is the last thing in the turn.
            yield from tape.accept(grammar.section_close)
            return not (yield from tape.peek(gap=BLANK)) and tape.ended_naturally
        if closer.values.get("key", self._keys[-1]) != self._keys[-1]:
            return False
        following = grammar.nested_tags if len(self._keys) > 1 else grammar.after_value
        return bool((yield from tape.ahead(following))) or tape.ends_before(following)


class _RawValue:
    """A value is held only while it may still be something other than a string."""

    def __init__(self, writer: JsonWriter, types: frozenset[str]) -> None:
        self._writer, self._types = writer, types
        self._held: str | None = ""
        if types == _STRING:
            self.release()

    def add(self, text: str) -> None:
        if self._held is None:
            self._writer.write_escaped(text)
        else:
            self._held += text
            if not self._may_be_typed(self._held):
                self.release()

    def release(self) -> None:
        """Take it for a string."""
        if self._held is not None:
            self._writer.write(quoted(self._held)[:-1])
            self._held = None

    def close(self) -> None:
        word = (self._held or "").strip()
        if typed := scalar(word) or (word if is_json(word) else None):
            self._writer.write(typed)
        else:
            self.release()
            self._writer.write('"')

    def _may_be_typed(self, held: str) -> bool:
        word = held.strip()
        if len(held) > MAX_UNTYPED:
            return False
        if not word or "string" not in self._types:
            return True
        kind = _TYPE_BY_FIRST_CHARACTER.get(word[0])
        if kind not in self._types:
            return False
        if kind == "number":
            return not word.strip("0123456789+-.eE")
        return kind in ("object", "array") or any(keyword.startswith(word) for keyword in KEYWORDS)
