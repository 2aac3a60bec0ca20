"""One tag for each argument, with its value written raw. The type comes from the tag, or from the tool's schema.

Nothing in a raw value is escaped, so a tag inside one is either part of a file that the model is writing, or structure
that has slipped. What follows the tag decides which, and where both readings are valid the file wins. But a value that
holds tags is believed only if the call around it is sound. If a required key is missing, a key comes twice or a closer
is out of place, the value has most likely swallowed structure. The object is then left open, which makes the call
malformed.
"""

import re
from collections.abc import Callable

from tokenweir.decoding.arguments.json_value import JsonWriter, quoted, read_json
from tokenweir.decoding.arguments.literals import LiteralReader
from tokenweir.decoding.arguments.meaning import NOT_JSON, may_spell, parsed, typed
from tokenweir.decoding.arguments.schema import ANY_TYPE, Parameters
from tokenweir.decoding.format import JSON_QUOTES
from tokenweir.decoding.grammar import CallGrammar
from tokenweir.decoding.markers import Match
from tokenweir.decoding.tape import BLANK, NOTHING, Reading, Tape

MAX_UNTYPED = 4096
MAX_DEPTH = 32  # of tags within tags; deeper ones are text
_LONGEST_TAG = 16
_LONGEST_BREAK = len("\r\n")
_MISSPELT_TAG = re.compile(r"<|[^<>]*>")
_LINE = re.compile(r"\s{0,8}[^\n]{0,128}")
_REMAINS_OF_TAG = re.compile(r"(?:>|<[^\s<>]*)\Z")
_STRING = frozenset({"string"})


class TagReader:
    """Reads a call's tags. Each of its readings returns whether the model ended what was being read."""

    def __init__(self, tape: Tape, writer: JsonWriter, grammar: CallGrammar, parameters: Parameters) -> None:
        self._tape = tape
        self._writer = writer
        self._grammar = grammar
        self._parameters = parameters
        self._keys: list[str] = []  # of the tags that are open
        self._given: set[str] = set()
        self._quoted_keys: set[str] = set()  # whose openers have turned out to be a value's text
        self._quoted_calls = 0  # that the value being read has begun to quote, and not closed
        self._after_false_closers: list[str] = []  # what followed each closer that was taken for text
        self._tags_in_values = 0  # the format's own, which were taken for text
        self._ends_in_closer = False  # whether the newest value ends with a closer that was taken so
        self._is_irregular = False  # a key came twice, or a value had no closer
        self._is_in_doubt = False

    def read(self) -> Reading[bool]:
        """The object stays open until the call ends, since more tags may follow."""
        tape, writer, grammar = self._tape, self._writer, self._grammar
        before = "{"
        while (tag := (yield from self._next_tag())) and tag in grammar.parameter_open:
            if not (yield from self._read_member(tag, before, self._parameters)):
                return False
            before = ", "
        if tag is None:
            if not tape.ends_before(grammar.after_value):
                return (yield from read_json(tape, writer, grammar.breaks))  # the model wrote no tags at all
            is_blank = not tape.take(tape.end).strip()
            if not (tape.ended_naturally and is_blank and (self._parameters.is_empty or self._given)):
                return False
        if self._is_in_doubt or self._has_swallowed_a_key() or self._has_swallowed_structure(tag):
            return True  # with no last bracket, the call is malformed
        if tag and self._parameters.lacks_required(self._given) and (yield from self._arguments_go_on(tag)):
            return True
        if not self._given:
            writer.write("{")
        writer.write("}")
        return True

    def _has_swallowed_structure(self, closer: Match | None) -> bool:
        if not self._tags_in_values:
            return False
        if self._ends_in_closer and (closer is None or closer not in self._grammar.close):
            return True
        return self._is_irregular or self._parameters.lacks_required(self._given)

    def _arguments_go_on(self, closer: Match) -> Reading[bool]:
        """Whether a value's closer comes before the next call does, so that the call's closer came too early."""
        tape, grammar = self._tape, self._grammar
        start = tape.bookmarks[self] = tape.at
        tape.at = closer.end
        tag = yield from tape.within(MAX_UNTYPED, tape.read_until(grammar.after_early_close, tape.take, True))
        tape.at = start
        del tape.bookmarks[self]
        return tag is not None and tag in grammar.parameter_close

    def _next_tag(self) -> Reading[Match | None]:
        while (yield from self._tape.accept(self._grammar.surplus_parameter_close)):
            pass
        return (yield from self._tape.ahead(self._grammar.after_value))

    def _has_swallowed_a_key(self) -> bool:
        """Whether a closer that was taken for text more likely stood before an opener that is missing or misspelt."""
        if not self._after_false_closers:
            return False
        named = {word for text in self._after_false_closers for word in _words_in_tag(text)}
        is_named = not named.isdisjoint(self._parameters.not_among(self._given))
        return is_named or self._parameters.lacks_required(self._given)

    def _read_member(self, tag: Match, before: str, parameters: Parameters, is_item: bool = False) -> Reading[bool]:
        key = tag.values["key"]
        self._tape.at = tag.end
        self._tape.note_if_slipped(tag)
        self._writer.write(before if is_item else f"{before}{quoted(key)}: ")
        self._writer.in_value = True
        self._is_in_doubt |= ("<" in key or ">" in key) and not parameters.declares(key)
        if not self._keys:
            self._is_irregular |= key in self._given
            self._given.add(key)
        tags_before = self._tags_in_values
        yield from self._pass_opener(tag)
        if tag.marker.is_last_resort and self._grammar.value_open:  # its missing tag may be there after all, misspelt
            self._is_in_doubt |= bool(_MISSPELT_TAG.match((yield from self._tape.peek(_LONGEST_TAG))))
        types = self._stated_types(tag) or parameters.types(key)
        self._keys.append(key)
        if brackets := (yield from self._nested_brackets(types)):
            is_closed = yield from self._read_nested(brackets, parameters.within(key))
        else:
            is_closed = yield from self._read_value(types, parameters)
        self._keys.pop()
        self._is_in_doubt |= self._tags_in_values > tags_before and types.isdisjoint({"string", "array", "object"})
        return is_closed

    def _pass_opener(self, tag: Match) -> Reading[None]:
        """Go to the start of the value, past the opener and any repetition of it."""
        tape, grammar = self._tape, self._grammar
        key = tag.values["key"]
        opener: Match | None = tag
        while opener and opener.values.get("key", key) == key:
            tape.at = opener.end
            padding = opener.marker.padding_after
            # Only an opener tells that the tags have Windows' line breaks: before a closer, \r may be the value's own.
            tape.has_crlf = padding.startswith("\n") and (yield from tape.peek()) == "\r"
            if tape.has_crlf:
                padding = padding.replace("\n", "\r\n")
            yield from tape.skip_exactly(padding)
            opener = None
            if not grammar.nested_tags:
                opener = yield from tape.ahead(grammar.repeated_open, NOTHING)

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
        if "array" in types and (has_items or "object" not in types):
            return "[]"
        return "{}"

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

    def _read_value(self, types: frozenset[str], parameters: Parameters) -> Reading[bool]:
        tape, writer, grammar = self._tape, self._writer, self._grammar
        key = self._keys[-1]
        if grammar.calls.quote == JSON_QUOTES and (yield from tape.peek()) == '"':
            is_closed = yield from read_json(tape, writer, grammar.literal_ends)
            return is_closed and (yield from self._read_raw(writer.write))
        if (yield from tape.accept(grammar.quote_open, NOTHING)):
            value = _RawValue(writer, _STRING)
            if closer := (yield from tape.read_until(grammar.quote_close, lambda end: value.add(tape.take(end)), True)):
                tape.at = closer.end
        elif "string" not in types and (yield from tape.peek(gap=BLANK)) in ("{", "["):
            is_closed = yield from LiteralReader(tape, writer, grammar, parameters.within(key)).read(
                grammar.literal_ends
            )
            return is_closed and (yield from self._read_raw(writer.write))
        else:
            value = _RawValue(writer, types)
        if not (yield from self._read_raw(value.add)):
            value.release()
            return False
        value.close(parameters, key)
        return True

    def _read_raw(self, write: Callable[[str], None]) -> Reading[bool]:
        """Read up to the end of a value. Nothing is escaped, so any tag may be part of it."""
        tape, writer = self._tape, self._writer
        text = _Gathered()
        self._quoted_calls = 0
        closer_end = None

        def use(end: int) -> None:
            part = tape.take(end)
            text.parts.append(part)
            write(part)

        while tag := (yield from tape.read_until(self._grammar.value_ends, use, True)):
            start = tape.bookmarks[self] = tape.at
            writer.in_value = False
            end = yield from self._end_of_value(tag, text)
            del tape.bookmarks[self]
            if end is not None:
                tape.note_if_slipped(tag)
                self._ends_in_closer = closer_end is not None and start - closer_end <= _LONGEST_BREAK
                tape.at = end
                return True
            self._tags_in_values += 1
            if tag in self._grammar.early_close or tag in self._grammar.parameter_close:
                closer_end = tag.end
            tape.at = start
            writer.in_value = True
            use(tag.start + 1)
        return False

    def _end_of_value(self, tag: Match, text: "_Gathered") -> Reading[int | None]:
        """If this tag ends the value, the offset from which to read on. It may leave the tape anywhere after that."""
        tape, grammar = self._tape, self._grammar
        is_on_own_line = tape.at < tag.start or text.last_character in "\n"
        tape.at = tag.end
        if tag in grammar.parameter_close:
            if (yield from self._is_real_closer(tag, text)):
                return tag.end
            return None
        if tag in grammar.early_close:
            is_real = not self._quoted_calls and (yield from self._ends_call())
            self._quoted_calls = max(self._quoted_calls - 1, 0)
        elif tag in grammar.early_open:
            is_real = (is_on_own_line or not grammar.has_tags_on_own_lines) and (yield from self._opens_next(tag))
        else:
            self._quoted_calls += bool((yield from tape.ahead(grammar.parameter_open)))
            return None
        if not is_real:
            return None
        tape.note_slip("a value has no closer", tag.start)
        self._is_irregular = True
        self._is_in_doubt |= text.ends_like_a_tag  # which may have been meant for one
        return tag.start

    def _is_real_closer(self, closer: Match, text: "_Gathered") -> Reading[bool]:
        tape, grammar = self._tape, self._grammar
        if closer.values.get("key", self._keys[-1]) != self._keys[-1]:
            return False
        if self._quoted_calls:
            while (yield from tape.accept(grammar.closers)):
                pass
            is_last = not (yield from tape.peek(gap=BLANK))
            self._is_in_doubt |= is_last
            return is_last
        if len(self._keys) > 1:
            following = grammar.nested_tags
        else:
            following = grammar.after_value
        if (yield from tape.ahead(following)) or tape.ends_before(following):
            return True
        if closer.marker.is_last_resort or text.holds(closer.marker.head.replace("/", "").rstrip(">")):
            return False
        if (yield from tape.accept(grammar.surplus_parameter_close)) and (yield from tape.ahead(following)):
            return True
        self._after_false_closers.append((yield from tape.read(_LINE)))
        return False

    def _ends_call(self) -> Reading[bool]:
        """Whether nothing but the end of the turn, or the next call, follows a call's closer."""
        tape, grammar = self._tape, self._grammar
        yield from tape.accept(grammar.section_close)
        yield from tape.accept(grammar.separator)
        if (yield from tape.ahead(grammar.openers)):
            return True
        return not (yield from tape.peek(gap=BLANK)) and tape.ended_naturally

    def _opens_next(self, tag: Match) -> Reading[bool]:
        """Whether an opener is that of a key that is still to come, and the next closer bears that out."""
        tape, grammar = self._tape, self._grammar
        key = tag.values["key"]
        if self._quoted_calls or key in self._given or key in self._quoted_keys or not self._parameters.declares(key):
            return False
        closer = yield from tape.within(MAX_UNTYPED, tape.read_until(grammar.parameter_close, tape.take, True))
        if closer is None:
            return True
        tape.at = closer.end
        following = yield from tape.ahead(grammar.after_value)
        if following:
            is_real = following.values.get("key") != key
        else:
            is_real = tape.ends_before(grammar.after_value)
        if not is_real:
            self._quoted_keys.add(key)
        return is_real


def _words_in_tag(text: str) -> list[str]:
    if "<" in text or ">" in text:
        return re.findall(r"[\w.-]+", text)
    return []


class _Gathered:
    """A raw value's text so far, for the rare look back."""

    def __init__(self) -> None:
        self.parts: list[str] = []
        self._found: set[str] = set()
        self._searched = 0

    @property
    def last_character(self) -> str:
        if self.parts:
            return self.parts[-1][-1]
        return ""

    @property
    def ends_like_a_tag(self) -> bool:
        return bool(_REMAINS_OF_TAG.search("".join(self.parts[-64:]).rstrip()[-64:]))

    def holds(self, word: str) -> bool:
        """Each part is searched about once."""
        if word in "".join(self.parts[max(self._searched - len(word), 0) :]):
            self._found.add(word)
        self._searched = len(self.parts)
        return word in self._found


class _RawValue:
    """A value is held only while it may still be something other than a string."""

    def __init__(self, writer: JsonWriter, types: frozenset[str]) -> None:
        self._writer = writer
        self._types = types
        self._is_held = True
        self._start = ""  # all of the text, unless it is long
        if types == _STRING:
            self.release()

    def add(self, text: str) -> None:
        if self._is_held:
            self._start += text
            if not self._may_be_typed():
                self.release()
            return
        if len(self._start) <= MAX_UNTYPED:
            self._start += text
        self._writer.write_escaped(text)

    def release(self) -> None:
        """Take it for a string."""
        if self._is_held:
            self._writer.write(quoted(self._start)[:-1])
            self._is_held = False

    def close(self, parameters: Parameters, key: str) -> None:
        text = None
        if self._is_held:
            text = typed(self._start, parameters.place(key), may_be_string="string" in self._types)
        if text:
            self._writer.write(text)
            value = parsed(text)
        else:
            self.release()
            self._writer.write('"')
            value = self._start
        if value is not NOT_JSON and len(self._start) <= MAX_UNTYPED:
            parameters.note(key, value)

    def _may_be_typed(self) -> bool:
        if len(self._start) > MAX_UNTYPED:
            return False
        return "string" not in self._types or may_spell(self._start, self._types)
