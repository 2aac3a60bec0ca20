"""The frame of a call: its markers, its name, and the JSON object that some formats put around it."""

import json
import re

from tokenweir.decoding.arguments.json_value import JsonWriter, is_json, quoted, read_json
from tokenweir.decoding.arguments.literals import LiteralReader
from tokenweir.decoding.arguments.python_string import PythonString
from tokenweir.decoding.arguments.schema import Parameters, ToolSchemas
from tokenweir.decoding.arguments.tags import TagReader
from tokenweir.decoding.events import CallOutcome
from tokenweir.decoding.grammar import CallGrammar
from tokenweir.decoding.markers import MAX_BLANK, Markers, Match
from tokenweir.decoding.tape import BLANK, Reading, Tape
from tokenweir.decoding.transcript import Opening, Stretch, Transcript

MAX_BEFORE_NAME = 65_536
_COMMAS = re.compile(rf"[\s,]{{0,{MAX_BLANK}}}")
_BRACE = re.compile(rf"\{{\s{{0,{MAX_BLANK}}}")
_WHY_NOT_COMPLETE = {
    "malformed": "a call's arguments are not JSON, or a slip leaves a value in doubt",
    "unfinished": "the output ends inside a call's arguments",
}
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
        self._needs_declared = False

    @property
    def in_value(self) -> bool:
        return self._arguments.in_value

    @property
    def is_between_calls(self) -> bool:
        """A call has just been closed. Another may follow, but so may prose."""
        return self._closer is not None and self._closer.end == self._tape.end and not self._grammar.section_open

    def read(self, opener: Match) -> Reading[bool]:
        """Read the calls that start at `opener`. If there is none, leave the tape as it was."""
        tape, grammar = self._tape, self._grammar
        self.is_reading = self.all_complete = True
        tape.bookmarks[self] = tape.at
        transcript = self._transcript
        self._opening = Opening(opener.start, in_reasoning=transcript.is_drafting() and transcript.drafts_in_reasoning)
        in_section = opener in grammar.section_open or (opener in grammar.sure_open and bool(grammar.section_open))
        if in_section:
            tape.at = opener.end
        else:
            tape.at = opener.start
        while in_section and opener.marker.is_distinct and (yield from tape.accept(grammar.section_open)):
            pass
        # An opener that may be prose needs a declared tool, and so does an inner tag on its own.
        self._is_distinct = opener.marker.is_distinct and in_section == bool(grammar.section_open)
        self._closer = None
        start = tape.at
        found = yield from self._read_call(grammar.open, grammar.bare_open)
        self.failed_at = max(tape.at, opener.start + 1)
        if not found and self._is_distinct:
            tape.at = start
            if not in_section:
                yield from tape.accept(grammar.sure_open or grammar.open)
            found = yield from self._read_other_syntax()
        if found:
            while (yield from self._read_next_call()):
                pass
        elif in_section and self._is_cut_in_header(start):
            tape.bookmarks[self] = tape.end
        transcript.check_draft()  # before going back, or the batching would decide whether it had outgrown
        tape.at = tape.bookmarks.pop(self, tape.at)
        self.is_reading = False
        closer = self._closer
        while closer:
            yield from tape.pass_over(closer)
            closer = yield from tape.ahead(grammar.surplus)
        return found

    def _is_cut_in_header(self, start: int) -> bool:
        """Whether the limit fell between a section's opener and the end of a header, which leaves only marker text."""
        tape = self._tape
        tape.at = start
        has_header = self._is_distinct and any(marker.is_distinct for marker in self._grammar.open.all)
        return has_header and not tape.ended_naturally and tape.ends_before(self._grammar.open)

    def _read_other_syntax(self) -> Reading[bool]:
        """Inside sure markers, read calls to declared tools that are written as other models write them."""
        tape = self._tape
        own = self._grammar
        is_list = yield from tape.accept(own.bracket)
        start = tape.at
        self._needs_declared = True
        count = 0
        for other in own.others:
            self._grammar = other
            tape.at = start
            while (yield from self._read_call(other.open, other.bare_open)):
                count += 1
                if other.section_close:
                    yield from tape.accept(other.close)
                tape.bookmarks[self] = tape.at
                self._opening = Opening(tape.at, follows=True)
                yield from tape.read(_COMMAS)
            if count:
                tape.note_slip("a call is written in another model's syntax", start)
                tape.at = tape.bookmarks.pop(self)
                if is_list and (yield from tape.peek(gap=BLANK)) == "]":
                    tape.at = tape.reach(BLANK) + 1
                break
        self._grammar = own
        self._needs_declared = False
        return count > 0

    def _read_next_call(self) -> Reading[bool]:
        tape, grammar = self._tape, self._grammar
        is_closed = yield from self._accept_closer(grammar.close, grammar.partial_close)
        if (yield from self._accept_closer(grammar.section_close, grammar.partial_section_close)):
            return False
        tape.bookmarks[self] = tape.at
        self._opening = Opening(tape.at, follows=True)
        is_separated = yield from tape.accept(grammar.separator)
        if tape.ends_before(grammar.section_close):
            del tape.bookmarks[self]
            self._drop_the_rest()
            return False
        if (yield from self._accept_closer(grammar.section_close)):
            del tape.bookmarks[self]
            return False
        # Some models put a second object between the first one's tags.
        shares_tags = grammar.calls.envelope is not None and bool(grammar.close) and not is_closed
        if not (grammar.section_open or is_separated or shares_tags):
            return False
        if shares_tags:
            return (yield from self._read_call(grammar.open, grammar.brace))
        return (yield from self._read_call(grammar.open, grammar.bare_open))

    def _accept_closer(self, closers: Markers, parts: Markers | None = None) -> Reading[bool]:
        """Take a closer, with any stray brackets before it, or else one of its `parts`."""
        tape = self._tape
        if not closers:
            return False
        found = (yield from tape.accept(closers)) or (yield from tape.accept(closers, _STRAY_BRACKETS))
        if not found and parts and not tape.ends_before(closers):
            found = yield from tape.accept(parts)
        if found:
            self._closer = found
        elif tape.ends_before(closers):
            self._drop_the_rest()
        return found is not None

    def _drop_the_rest(self) -> None:
        """The turn has ended, and all that is left is the beginning of a closer."""
        self._tape.at = self._tape.end
        self._closer = None  # or the text would go on from an earlier closer

    def _read_call(self, openers: Markers, bare_openers: Markers) -> Reading[bool]:
        tape = self._tape
        if self._tools.has_wide_names:
            wide = yield from tape.ahead(self._grammar.wide_open)
            if wide and wide.values["name"].strip() in self._tools:
                openers = self._grammar.wide_open
        header = yield from tape.accept(openers)
        if header is None and self._is_distinct:
            header = yield from self._accept_partial_header()
        if self._grammar.calls.envelope is None:
            return header is not None and (yield from self._read_after_header(header))
        if header is None and not (yield from tape.ahead(bare_openers)):
            return False
        while header and header.marker.is_distinct and (yield from tape.accept(openers)):
            pass
        return (yield from self._read_envelope())

    def _accept_partial_header(self) -> Reading[Match | None]:
        """Take a header that lacks one of its tags, if a declared name and the start of arguments bear it out."""
        tape, headers = self._tape, self._grammar.partial_open
        header = yield from tape.ahead(headers)
        if header and header.values["name"] in self._tools and (yield from tape.comes_before(headers, "{")):
            return (yield from tape.accept(headers))
        return None

    def _meant_by(self, name: str) -> str:
        if not self._is_distinct:  # what may be prose has to spell the name exactly
            return name
        meant = self._tools.meant_by(name)
        if meant != name:
            self._tape.note_slip("a tool's name differs in case, separators or namespace")
        return meant

    def _read_after_header(self, header: Match) -> Reading[bool]:
        tape, grammar = self._tape, self._grammar
        spelled = header.values["name"]
        name = self._meant_by(spelled.strip())
        is_declared = name in self._tools
        is_distinct = self._may_be_undeclared()
        while header.marker.is_distinct and grammar.close and (again := (yield from tape.ahead(grammar.open))):
            if again.values["name"] != spelled:
                break
            tape.at = again.end
        yield from tape.accept(grammar.header_end)
        if not (is_declared or is_distinct):
            return False
        # Where the header alone leaves a doubt, the start of the arguments has to bear it out.
        if not (is_declared and is_distinct) or header.marker.is_open_ended:
            starts = yield from tape.ahead(grammar.arguments_start)
            if not starts and not (is_declared and is_distinct and tape.ends_before(grammar.arguments_start)):
                return False
        self._begin(name, header.name_start, header.name_start + len(spelled))
        self._end((yield from self._read_arguments(name)))
        return True

    def _read_arguments(self, name: str) -> Reading[bool]:
        tape, grammar, writer = self._tape, self._grammar, self._arguments
        parameters = self._tools.parameters(name)
        first = yield from tape.peek(gap=BLANK)
        if grammar.calls.arguments == "tags" and first != "(":
            return (yield from TagReader(tape, writer, grammar, parameters).read())
        yield from tape.read(BLANK)
        if parameters.lacks_required(()) and (yield from tape.comes_before(grammar.surplus, "{")):
            tape.note_slip("a call is closed before its arguments")
            yield from tape.accept(grammar.surplus)
            yield from tape.read(BLANK)
        self._written_to = tape.at
        if (yield from tape.ahead(grammar.breaks)):
            writer.write("{}")
            return True
        if grammar.calls.arguments == "json" and first != "(":
            return (yield from self._read_member_value(writer, as_arguments=True))
        return (yield from LiteralReader(tape, writer, grammar, parameters).read(grammar.breaks))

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
                name = Stretch("name", self._meant_by(_name_in(value.text)), start + 1, tape.at - 1)
                if (yield from self._is_call(name.text, arguments is not None)):
                    return (name, arguments)
                return None
            else:
                others[key] = value.text
        return None

    def _is_call(self, name: str, has_arguments: bool) -> Reading[bool]:
        if self._is_distinct or name not in self._tools:
            return name in self._tools or (bool(name) and self._may_be_undeclared())
        # With no marker at all, an answer may happen to start with a tool's name.
        if has_arguments:
            return True
        member = yield from self._tape.ahead(self._grammar.member, _COMMAS)
        return member is None or member.values["key"] in self._grammar.envelope_keys

    def _read_enveloped_arguments(self, parameters: Parameters, others: dict[str, str]) -> Reading[bool]:
        tape, grammar, writer = self._tape, self._grammar, self._arguments

        def members() -> str:
            return ", ".join(f"{quoted(key)}: {value}" for key, value in others.items() if parameters.declares(key))

        while member := (yield from tape.accept(grammar.member, _COMMAS)):
            key = member.values["key"]
            if '"' in key:  # a quote is missing or doubled, so what follows is passed on as it is
                tape.at = member.start
                break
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
            unread = [
                value for key, value in others.items() if not (parameters.declares(key) or key in grammar.envelope_keys)
            ]
            are_arguments = unread and (parameters.lacks_required(others) or any("{" in value for value in unread))
            writer.write("{" + members())
            if not are_arguments:  # with no last bracket, the call is malformed
                writer.write("}")
            return True
        return (yield from read_json(tape, writer, grammar.breaks, opened="{"))

    def _read_member_value(self, writer: JsonWriter, as_arguments: bool = False) -> Reading[bool]:
        tape = self._tape
        yield from tape.read(BLANK)
        first = yield from tape.peek()
        if as_arguments and first == '"':  # encoded twice, as on the OpenAI wire
            is_closed = yield from PythonString(tape).read(writer.write)
        elif as_arguments and first == "n" and (yield from tape.peek(4)) == "null":
            is_closed = bool(tape.take(tape.at + 4))
        elif first == "'" or (first == "{" and (yield from tape.peek(gap=_BRACE)) == "'"):  # as Python prints it
            tape.note_slip("a call has Python's quotes, not JSON's")
            writer.in_value = True
            return (yield from LiteralReader(tape, writer, self._grammar, Parameters()).read(self._grammar.breaks))
        else:
            return (yield from read_json(tape, writer, self._grammar.breaks))
        if is_closed and not writer.text:
            writer.write("{}")
        return is_closed

    def _may_be_undeclared(self) -> bool:
        return self._is_distinct and not (self._needs_declared or self._transcript.is_drafting())

    def _begin(self, name: str, start: int, end: int) -> None:
        del self._tape.bookmarks[self]
        self._transcript.add(Stretch("name", name, start, end, self._opening))
        self._arguments, self._written_to, self._closer = JsonWriter(self._pass_on), self._tape.at, None

    def _pass_on(self, text: str) -> None:
        start = max(self._written_to, self._tape.flowed_to)
        self._transcript.add(Stretch("arguments", text, start, self._tape.at))
        self._written_to = self._tape.at

    def _end(self, is_closed: bool) -> None:
        outcome: CallOutcome
        if not is_closed:
            outcome = "unfinished"
        elif is_json(self._arguments.text):
            outcome = "complete"
        else:
            outcome = "malformed"
        if outcome != "complete":
            self._tape.note_slip(_WHY_NOT_COMPLETE[outcome])
        self.all_complete &= outcome == "complete"
        self._arguments = JsonWriter()
        self._transcript.add(Stretch(outcome, "", self._tape.at, self._tape.at))


def _name_in(value: str) -> str:
    """The name that some JSON text holds, or "" if it holds none."""
    if value.startswith('"') and is_json(value):
        return str(json.loads(value)).strip()
    return ""
