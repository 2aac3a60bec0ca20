"""One tag for each argument, with its value written raw. The type comes from the tag, or from the tool's schema."""

from collections.abc import Callable
from functools import partial

from tokenweir.decoding.arguments.json_value import read_json
from tokenweir.decoding.arguments.literals import read_literal
from tokenweir.decoding.arguments.schema import ANY_TYPE, Parameters
from tokenweir.decoding.arguments.writer import KEYWORDS, JsonWriter, is_json, quoted, scalar
from tokenweir.decoding.format import JSON_QUOTES
from tokenweir.decoding.grammar import CallGrammar
from tokenweir.decoding.markers import Match
from tokenweir.decoding.tape import BLANK, NOTHING, Reading, Tape

MAX_UNTYPED = 4096
_STRING = frozenset({"string"})
_TYPE_BY_FIRST_CHARACTER = {
    **dict.fromkeys("-0123456789", "number"),
    **dict.fromkeys("tTfF", "boolean"),
    **dict.fromkeys("nN", "null"),
    "{": "object",
    "[": "array",
}


def read_tags(tape: Tape, writer: JsonWriter, grammar: CallGrammar, parameters: Parameters) -> Reading[bool]:
    """Return whether the model ended the call. The object stays open until then, since more tags may follow."""
    is_first = True
    while (tag := (yield from tape.ahead(grammar.after_value))) and tag in grammar.parameter_open:
        tape.at, key = tag.end, tag.values["key"]
        writer.write(("{" if is_first else ", ") + quoted(key) + ": ")
        is_first, writer.in_value = False, True
        yield from tape.skip_exactly(tag.marker.padding_after)
        if not (yield from _read_value(tape, writer, grammar, key, _types(tag, grammar) or parameters.types(key))):
            return False
    if tag is None:
        if not tape.ends_before(grammar.after_value):
            return (yield from read_json(tape, writer, grammar.breaks))  # the model wrote no tags at all
        is_blank = not tape.take(tape.end).strip()
        if not (tape.ended_naturally and is_blank and (parameters.is_empty or not is_first)):
            return False
    writer.write("{}" if is_first else "}")
    return True


def _types(tag: Match, grammar: CallGrammar) -> frozenset[str] | None:
    if "type" not in tag.values:
        return None
    return _STRING if tag.values["type"] == grammar.calls.string_type else ANY_TYPE - _STRING


def _read_value(tape: Tape, writer: JsonWriter, grammar: CallGrammar, key: str, types: frozenset[str]) -> Reading[bool]:
    read_rest = partial(_read_raw, tape, writer, grammar, key)
    if grammar.calls.quote == JSON_QUOTES and (yield from tape.peek()) == '"':
        return (yield from read_json(tape, writer, grammar.value_ends)) and (yield from read_rest(writer.write))
    if (yield from tape.accept(grammar.quote_open, NOTHING)):
        value = _RawValue(writer, _STRING)
        if closer := (yield from tape.read_until(grammar.quote_close, lambda end: value.add(tape.take(end)), True)):
            tape.at = closer.end
    elif "string" not in types and (yield from tape.peek(gap=BLANK)) in ("{", "["):
        is_closed = yield from read_literal(tape, writer, grammar, grammar.value_ends)
        return is_closed and (yield from read_rest(writer.write))
    else:
        value = _RawValue(writer, types)
    if not (yield from read_rest(value.add)):
        value.release()
        return False
    value.close()
    return True


def _read_raw(
    tape: Tape, writer: JsonWriter, grammar: CallGrammar, key: str, write: Callable[[str], None]
) -> Reading[bool]:
    """Read up to the end of a value. Nothing is escaped, so a closing tag may be part of it."""
    while closer := (yield from tape.read_until(grammar.value_ends, lambda end: write(tape.take(end)), True)):
        start = tape.bookmarks[writer] = tape.at
        tape.at, writer.in_value = closer.end, False
        is_real = closer.values.get("key", key) == key and (yield from _ends_value(tape, grammar, closer))
        del tape.bookmarks[writer]
        if is_real:
            return True
        tape.at, writer.in_value = start, True
        write(tape.take(closer.start + 1))
    return False


def _ends_value(tape: Tape, grammar: CallGrammar, closer: Match) -> Reading[bool]:
    if closer in grammar.parameter_close:  # what follows has to be something that can follow a value
        return bool((yield from tape.ahead(grammar.after_value))) or tape.ends_before(grammar.after_value)
    # The value's own closer is missing, which is plain only if the call's is the last thing in the turn.
    yield from tape.accept(grammar.section_close)
    return not (yield from tape.peek(gap=BLANK)) and tape.ended_naturally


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
