"""The frame of a call: its markers, its name, and the JSON object that some formats put around it."""

import json
import re

from tokenweir.decoding.arguments.json_value import JsonWriter, is_json, quoted, read_json
from tokenweir.decoding.arguments.literals import read_literal, read_python_string
from tokenweir.decoding.arguments.schema import Parameters, ToolSchemas
from tokenweir.decoding.arguments.tags import TagReader
from tokenweir.decoding.events import CallOutcome
from tokenweir.decoding.grammar import CallGrammar
from tokenweir.decoding.markers import MAX_BLANK, Markers, Match
from tokenweir.decoding.tape import BLANK, Reading, Tape
from tokenweir.decoding.transcript import Opening, Stretch, Transcript

MAX_BEFORE_NAME = 65_536
_COMMAS = re.compile(rf"[\s,]{{0,{MAX_BLANK}}}")
_STRAY_BRACKETS = re.compile(rf"[\s}}\]),;]{{0,{MAX_BLANK}}}")


class CallReader:
    """Reads calls. Until a name is known the tape is bookmarked, so that what is no call can be read as text."""

    def __init__(self, grammar: CallGrammar, tools: ToolSchemas, tape: Tape, transcript: Transcript) -> None:
        self.is_reading = False
        self.all_complete = True  # of the calls in the last `read`
        self.failed_at = 0
        self._grammar, self._tools, self._tape, self._transcript = grammar, tools, tape, transcript
        self._arguments = JsonWriter()
        self._opening = Opening(0)
        self._written_to = 0
        self._closer: Match | None = None
        self._is_distinct = False

    @property
    def in_value(self) -> bool:
        return self._arguments.in_value

    def read(self, opener: Match) -> Reading[bool]:
        """Read the calls that start at `opener`. If there is none, leave the tape as it was."""
        tape, grammar = self._tape, self._grammar
        self.is_reading = self.all_complete = True
        tape.bookmarks[self] = tape.at
        self._opening = Opening(opener.start, in_reasoning=self._transcript.is_drafting())
        in_section = opener in grammar.section_open
        tape.at = opener.end if in_section else opener.start
        # An opener that may be prose needs a declared tool, and so does an inner tag on its own.
        self._is_distinct = opener.marker.is_distinct and in_section == bool(grammar.section_open)
        self._closer = None
        if found := (yield from self._read_call(grammar.open, grammar.bare_open)):
            while (yield from self._read_next_call()):
                pass
        else:
            self.failed_at = max(tape.at, opener.start + 1)
        self._transcript.check_draft()  # before going back, or the batching would decide whether it had outgrown
        tape.at = tape.bookmarks.pop(self, tape.at)
        self.is_reading = False
        if self._closer:
            yield from tape.pass_over(self._closer)
        return found

    def _read_next_call(self) -> Reading[bool]:
        tape, grammar = self._tape, self._grammar
        is_closed = yield from self._accept_closer(grammar.close)
        if (yield from self._accept_closer(grammar.section_close)):
            return False
        tape.bookmarks[self] = tape.at
        self._opening = Opening(tape.at, follows=True)
        is_separated = yield from tape.accept(grammar.separator)
        if tape.ends_before(grammar.section_close) or (yield from self._accept_closer(grammar.section_close)):
            del tape.bookmarks[self]
            return False
        # Some models put a second object between the first one's tags.
        shares_tags = grammar.calls.envelope is not None and bool(grammar.close) and not is_closed
        if not (grammar.section_open or is_separated or shares_tags):
            return False
        return (yield from self._read_call(grammar.open, grammar.brace if shares_tags else grammar.bare_open))

    def _accept_closer(self, closers: Markers) -> Reading[bool]:
        tape = self._tape
        if not closers:
            return False
        found = (yield from tape.accept(closers)) or (yield from tape.accept(closers, _STRAY_BRACKETS))
        if found:
            self._closer = found
        elif tape.ends_before(closers):
            tape.at = tape.end
        return found is not None

    def _read_call(self, openers: Markers, bare_openers: Markers) -> Reading[bool]:
        header = yield from self._tape.accept(openers)
        if self._grammar.calls.envelope is None:
            return header is not None and (yield from self._read_after_header(header))
        if header is None and not (yield from self._tape.ahead(bare_openers)):
            return False
        return (yield from self._read_envelope())

    def _read_after_header(self, header: Match) -> Reading[bool]:
        tape, grammar, name = self._tape, self._grammar, header.values["name"]
        is_declared, is_distinct = name in self._tools, self._may_be_undeclared()
        if not (is_declared or is_distinct):
            return False
        # Where the header alone leaves a doubt, the start of the arguments has to bear it out.
        if not (is_declared and is_distinct) or header.marker.is_open_ended:
            starts = yield from tape.ahead(grammar.arguments_start)
            if not starts and not (is_declared and is_distinct and tape.ends_before(grammar.arguments_start)):
                return False
        self._begin(name, header.name_start, header.name_start + len(name))
        self._end((yield from self._read_arguments(name)))
        return True

    def _read_arguments(self, name: str) -> Reading[bool]:
        tape, grammar, writer = self._tape, self._grammar, self._arguments
        if grammar.calls.arguments == "tags":
            return (yield from TagReader(tape, writer, grammar).read(self._tools.parameters(name)))
        yield from tape.read(BLANK)
        self._written_to = tape.at
        if (yield from tape.ahead(grammar.breaks)):
            writer.write("{}")
            return True
        if grammar.calls.arguments == "json":
            return (yield from self._read_member_value(writer, as_arguments=True))
        return (yield from read_literal(tape, writer, grammar))

    def _read_envelope(self) -> Reading[bool]:
        tape, grammar = self._tape, self._grammar
        others: dict[str, str] = {}  # members that are arguments, should the tool know them and no others come
        head = yield from tape.within(MAX_BEFORE_NAME, self._read_to_name(others))
        if head is None:
            return False
        name, early_arguments = head
        self._begin(name.text, name.start, name.end)
        if early_arguments is not None:
            self._transcript.add(early_arguments)
            self._arguments.parts.append(early_arguments.text)
            self._end(True)
        else:
            self._end((yield from self._read_enveloped_arguments(self._tools.parameters(name.text), others)))
        while (yield from tape.accept(grammar.member, _COMMAS)):
            yield from self._read_member_value(JsonWriter())
        if tape.ends_before(grammar.member, _COMMAS):
            tape.at = tape.end
        elif (yield from tape.peek(gap=_COMMAS)) == "}":
            tape.at = tape.reach(_COMMAS) + 1
        return True

    def _read_to_name(self, others: dict[str, str]) -> Reading[tuple[Stretch, Stretch | None] | None]:
        """The name, and the arguments if they came before it."""
        tape, grammar = self._tape, self._grammar
        arguments = None
        if not (yield from tape.accept(grammar.brace)):
            return None
        while member := (yield from tape.accept(grammar.member, _COMMAS)):
            key, value = member.values["key"], JsonWriter()
            if key not in grammar.envelope_keys and not self._may_be_undeclared():
                return None
            yield from tape.read(BLANK)
            start = tape.at
            if not (yield from self._read_member_value(value, as_arguments=key in grammar.argument_keys)):
                return None
            if key in grammar.argument_keys:
                arguments = Stretch("arguments", value.text, start, tape.at)
            elif key in grammar.name_keys:
                name = Stretch("name", _name_in(value.text), start + 1, tape.at - 1)
                return (name, arguments) if (yield from self._is_call(name.text, arguments is not None)) else None
            else:
                others[key] = value.text
        return None

    def _is_call(self, name: str, has_arguments: bool) -> Reading[bool]:
        if self._is_distinct or name not in self._tools:
            return name in self._tools or (bool(name) and self._may_be_undeclared())
        # With no marker at all, an answer may happen to start with a tool's name.
        member = None if has_arguments else (yield from self._tape.ahead(self._grammar.member, _COMMAS))
        return member is None or member.values["key"] in self._grammar.envelope_keys

    def _read_enveloped_arguments(self, parameters: Parameters, others: dict[str, str]) -> Reading[bool]:
        tape, grammar, writer = self._tape, self._grammar, self._arguments

        def members() -> str:
            return ", ".join(f"{quoted(key)}: {value}" for key, value in others.items() if parameters.declares(key))

        while member := (yield from tape.accept(grammar.member, _COMMAS)):
            key = member.values["key"]
            yield from tape.read(BLANK)
            self._written_to = tape.at
            if key in grammar.argument_keys and (not parameters.declares(key) or (yield from tape.peek()) == "{"):
                return (yield from self._read_member_value(writer, as_arguments=True))
            if parameters.declares(key) and (key not in grammar.envelope_keys or key in grammar.argument_keys):
                others.pop(key, None)  # the arguments were written beside the name
                others[key], self._written_to = "", member.start
                writer.write("{" + members())
                return (yield from read_json(tape, writer, grammar.breaks, opened="{"))
            yield from self._read_member_value(value := JsonWriter())
            others[key] = value.text
        if tape.ends_before(grammar.member, _COMMAS):
            return False
        if (yield from tape.peek(gap=_COMMAS)) == "}" or (yield from tape.ahead(grammar.breaks)):
            writer.write(f"{{{members()}}}")
            return True
        return (yield from read_json(tape, writer, grammar.breaks, opened="{"))

    def _read_member_value(self, writer: JsonWriter, as_arguments: bool = False) -> Reading[bool]:
        tape = self._tape
        yield from tape.read(BLANK)
        first = yield from tape.peek()
        if as_arguments and first == '"':  # encoded twice, as on the OpenAI wire
            is_closed = yield from read_python_string(tape, writer.write)
        elif as_arguments and first == "n" and (yield from tape.peek(4)) == "null":
            is_closed = bool(tape.take(tape.at + 4))
        else:
            return (yield from read_json(tape, writer, self._grammar.breaks))
        if is_closed and not writer.text:
            writer.write("{}")
        return is_closed

    def _may_be_undeclared(self) -> bool:
        return self._is_distinct and not self._transcript.is_drafting()

    def _begin(self, name: str, start: int, end: int) -> None:
        del self._tape.bookmarks[self]
        self._transcript.add(Stretch("name", name, start, end, self._opening))
        self._arguments, self._written_to, self._closer = JsonWriter(self._pass_on), self._tape.at, None

    def _pass_on(self, text: str) -> None:
        self._transcript.add(Stretch("arguments", text, self._written_to, self._tape.at))
        self._written_to = self._tape.at

    def _end(self, is_closed: bool) -> None:
        outcome: CallOutcome = "unfinished"
        if is_closed:
            outcome = "complete" if is_json(self._arguments.text) else "malformed"
        self.all_complete &= outcome == "complete"
        self._arguments = JsonWriter()
        self._transcript.add(Stretch(outcome, "", self._tape.at, self._tape.at))


def _name_in(value: str) -> str:
    """The name that some JSON text holds, or "" if it holds none."""
    return json.loads(value).strip() if value.startswith('"') and is_json(value) else ""
