"""Writing into a reply: the markers that the gateway adds, and mends where the model's JSON went wrong.

The rules
---------
1. What the client has been sent is never taken back. So a mend starts from the JSON that the walker has accepted,
   which is always the start of some valid value.
2. The model chooses, and the gateway only spells. A key or a value comes from the model, on a side leg that the client
   never sees. The gateway adds only what the schema leaves no choice about, such as a closing brace.
3. The reply's ids stay one sequence that reads as what the client got. A mend is written over the model's own ids, in
   the format's syntax, so the model goes on as if it had written that, and so does the next turn's prompt.
4. Nothing here does I/O. A mender is a generator: it yields a move (`moves.py`), and is sent its result.

One mend, from the fault to the resumed stream
----------------------------------------------
A strict tool takes `seats`, an integer of at most 12, and an optional `note`. The model writes:

    <tool_call>{"name": "book", "arguments": {"seats": 40, "note": "by the

The fault. The decoder gives the arguments as JSON text, and `CallCheck` feeds that to its walker. `{"seats":` is
accepted, and streams. `40` is held, since a number can be judged only when it ends. At the comma the walker reports a
fault of the kind "value". The check answers `Refuse`, which ends the leg, and `Plan._mend_call` hands that to
`CallMender.mend`.

Asking again. `_mended` starts from the accepted text. Its walker awaits a value, so `_next_piece` calls `_ask_value`.
That has `_spell` write the reply up to the gap in the format's own syntax, and yields an `Ask`: a side leg from there,
under a grammar made from the schema of `seats` alone. Nothing would end a bare number, so that grammar asks for an
array of one item. The model answers `[12]`, and the 12 is checked like any other value.

What follows. If the model were left to go on after `12`, it might add a digit. So `_wants_more` yields a `Pick` between
`,` and `}`, which is a second side leg, and the model takes the comma. There is no `Pick` where the schema leaves no
choice: if `note` were required, the comma would have to follow, and if no key were left, the brace.

Writing. `_rewrite` yields a `Write` of the whole call so far:

    <tool_call>{"name": "book", "arguments": {"seats": 12,

`Output.write` keeps the model's ids as far as they spell this, takes back the rest, and adds new ones, which are marked
as the gateway's. A decoder cannot go back, so it reads the call again from its start. `expect_rewrite` has told the
check to drop what comes twice, so the client gets only ` 12`.

Resuming. `mend` returns, and the plan yields a `Run`. That leg's prompt ends with the comma, and it has no grammar. The
model writes `"note": "by the window"}`, which streams as before. The client has seen a short pause, and valid JSON.
The server has seen four requests: the first leg, the two side legs, and this one.

Where that does not do
----------------------
- After three faults in one call, the model is no longer left to go on, but asked for the rest piece by piece.
- A fault inside a string that has already streamed leaves no place for a grammar to start. `_ask_afresh` asks for the
  whole value again, and believes it only if it starts with what was sent.
- A call to a tool that may not be called has shown the client nothing. It is taken back whole, and `open_call` has the
  model pick a name.
- Where no schema is enforced, only broken JSON is mended, and only if the model then says the same (`_mend_syntax`).
"""

import json
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

from msgspec import Struct

from tokenweir.checking.schema import Node
from tokenweir.checking.walker import Container, Fault, Walker, complaint_about
from tokenweir.codec import Codec
from tokenweir.decoding.arguments.json_value import KEYWORDS, quoted
from tokenweir.decoding.decoder import CallOrigin
from tokenweir.decoding.events import CallEnd
from tokenweir.decoding.format import Calls, Start, written
from tokenweir.decoding.writing import (
    AT_KEY,
    AT_STRING,
    AT_VALUE,
    BEFORE_MEMBER,
    Plain,
    call_closing,
    call_opening,
    section_closing,
    write_arguments,
)
from tokenweir.errors import RequestError
from tokenweir.generation.checks import AnswerCheck, CallCheck, OpenCall, Refuse
from tokenweir.generation.moves import (
    Ask,
    BrokenPromiseError,
    ConstraintRejected,
    CutOffError,
    IgnoredConstraintError,
    Moves,
    Pick,
    Write,
    Written,
)
from tokenweir.generation.output import Output
from tokenweir.generation.request import Requirements, can_be_written
from tokenweir.generation.results import Mend, MendKind
from tokenweir.upstream.interface import JsonSchema

MAX_MENDS = 24  # in one reply. Each one replays it
FAULTS_BEFORE_TAKING_OVER = 3  # in one call or answer. The rest of it is then asked for piece by piece
VALUE_TEMPERATURES = (None, 0.7, 1.0)  # one for each try, where the server's grammar leaves part of a schema out
# A model that is forced into a syntax may not know how a string ends in it. A short one can still be asked for again.
WARY_LENGTH = 200
_NAME = "\0"  # stands in for a name, and is one that no tool or key has
_SYNTAX = re.compile(r"""[\s{}\[\],:="'\\]+""")
_KEYWORD = re.compile(r"\b(?:True|False|None)\b")
_STRING = re.compile(r'"((?:[^"\\]++|\\.)*+)"')


class MarkerWriter:
    """Writes a format's markers, without repeating what the prompt or the model has already written of them."""

    def __init__(self, codec: Codec, start: Start, output: Output) -> None:
        self.vocabulary = codec.vocabulary
        self._format = codec.format
        self._start = start
        self._output = output

    def close_reasoning(self, open_text: bool = False) -> Moves[None]:
        output = self._output
        if reasoning := self._format.reasoning:
            closer = written(reasoning.close)
            has_just_closed = output.ids and self._tail(len(output.ids)).rstrip().endswith(closer.strip())
            if output.decoder.phase == "reasoning" or has_just_closed:
                yield from self._append(closer)
        if open_text and self._format.text and output.decoder.phase != "answer":
            yield from self._append(written(self._format.text.open))

    def missing(self, marker: str, at: int) -> str:
        """The rest of a marker whose start may stand before this position. A control token is never cut."""
        cuts = [0]
        for piece in self.vocabulary.split(marker):
            if isinstance(piece, str):
                cuts += range(cuts[-1] + 1, cuts[-1] + len(piece) + 1)
            else:
                cuts.append(cuts[-1] + len(piece.text))
        tail = self._tail(at)
        for cut in reversed(cuts):
            start = marker[:cut].lstrip() or marker[:cut]  # the blanks before a marker may differ
            if tail.endswith(start):
                return marker[cut:]
        return marker

    def _append(self, marker: str) -> Moves[None]:
        end = len(self._output.ids)
        yield Write([self.missing(marker, end)], end)

    def _tail(self, at: int) -> str:
        own = self.vocabulary.spell(self._output.ids[max(at - 64, 0) : at])
        return self._start.markers + (self._start.prefill or "") + own


class _Gap(Struct, frozen=True):
    """A place just after the accepted JSON, where the model is to go on."""

    lead: str  # the JSON text up to it
    filler: str  # what stands in for the rest of that member, so that the text can be parsed


def _comma(container: Container) -> str:
    if container.count:
        return ", "
    return ""


def _value_gap(node: Node | None, lead: str) -> _Gap:
    if node and node.kinds == ["string"]:  # the opening quote is part of the gap
        return _Gap(lead, json.dumps(AT_STRING))
    return _Gap(lead, json.dumps(AT_VALUE))


def _key_gap(container: Container) -> _Gap:
    return _Gap(_comma(container) + '"', json.dumps(AT_KEY)[1:] + ": 0")


def _end_gap(walker: Walker) -> _Gap:
    """The gap that adds nothing to what has been accepted."""
    if walker.is_done:
        return _Gap("", "")
    if not walker.containers or walker.accepted.endswith(":"):
        return _value_gap(walker.awaited, "")
    container = walker.containers[-1]
    filler = _comma(container) + json.dumps(BEFORE_MEMBER)
    if container.closer == "}":
        filler += ": 0"
    return _Gap("", filler)


class _Mender(ABC):
    """What mending a call and mending an answer share: finding out from the model how the JSON should go on."""

    def __init__(self, markers: MarkerWriter, output: Output) -> None:
        self._markers = markers
        self._output = output

    @abstractmethod
    def _spell(self, walker: Walker, gap: _Gap) -> tuple[list[str], int]:
        """The text of the reply up to a gap, and the position among the ids at which that text starts."""

    @property
    def _has_bare_numbers(self) -> bool:
        return True

    @property
    def _has_mends_left(self) -> bool:
        return sum(mend.kind != "reading" for mend in self._output.provenance.mends) < MAX_MENDS

    def _check_mendable(self, fault: Fault) -> None:
        if fault.kind == "whole":
            raise BrokenPromiseError(f"the output turned out invalid only after it had been sent: {fault.reason}")
        if not self._has_mends_left:
            raise BrokenPromiseError(f"the model's output needs more than the limit of {MAX_MENDS} mends")

    def _note(self, fault: Fault, written: Written) -> None:
        kind: MendKind = "syntax"
        if fault.kind != "string" and fault.kind != "whole":
            kind = fault.kind
        self._output.note_mend(Mend(kind, fault.reason, written.position, written.taken_back))

    def _mended(self, walker: Walker, fault: Fault, takes_over: bool) -> Moves[tuple[Walker, str]]:
        """A walker that has accepted the mend too, and the comma to write after it, if one has to be."""
        if walker.has_overflowed:
            raise BrokenPromiseError(f"a value that was too long to hold back turned out invalid: {fault.reason}")
        if fault.kind == "string" or walker.sound_text is None:
            walker = yield from self._ask_afresh(walker)
            return walker, ""
        walker = walker.resumed(walker.sound_text)
        if not walker.is_done:
            piece = yield from self._next_piece(walker, fault)
            walker = walker.resumed(walker.accepted + piece)
        while not walker.is_done:
            # A model that wanted 40 and got 4 would add the 0, so a number has to be followed by something.
            is_open_number = self._has_bare_numbers and walker.accepted[-1].isdigit()
            if not (takes_over or is_open_number):
                break
            if not takes_over and (yield from self._wants_more(walker)):
                return walker, ","
            piece = yield from self._next_piece(walker, None)
            walker = walker.resumed(walker.accepted + piece)
        return walker, ""

    def _next_piece(self, walker: Walker, fault: Fault | None) -> Moves[str]:
        """JSON text in place of what the fault was about. With no fault, the next step of the shortest way out."""
        if node := walker.awaited:
            lead = ""
            if walker.containers:
                lead = " "
            return lead + (yield from self._ask_value(walker, node, lead))
        container = walker.containers[-1]
        shape = container.shape
        if container.closer == "}":
            keys = container.missing_keys
            if fault and fault.kind == "key":  # the model wanted a key, so it may have any that is left
                keys = container.unused_keys
            if keys:
                key = yield from self._pick_key(walker, keys)
                return f"{_comma(container)}{quoted(key)}:"
        elif shape and shape.has_room_for(container.count):
            is_item_due = not container.may_close or (fault and fault.kind == "value")
            if is_item_due:
                lead = _comma(container)
                return lead + (yield from self._ask_value(walker, shape.item(container.count), lead))
        if not container.may_close:
            raise BrokenPromiseError("no value can meet the schema")
        return container.closer

    def _wants_more(self, walker: Walker) -> Moves[bool]:
        container = walker.containers[-1]
        shape = container.shape
        if not container.may_close:
            return True
        if container.closer == "}" and not container.unused_keys:
            return False
        if container.closer == "]" and not (shape and shape.has_room_for(container.count)):
            return False
        lead, at = self._spell(walker, _end_gap(walker))
        closed, _ = self._spell(walker, _Gap("", ""))
        closer = _added(lead, closed)[:1] or container.closer  # a Python call's is not JSON's
        choice: int = yield Pick(lead, at, [",", closer])
        return choice == 0

    def _pick_key(self, walker: Walker, keys: list[str]) -> Moves[str]:
        container = walker.containers[-1]
        lead, at = self._spell(walker, _key_gap(container))

        def spelled(key: str) -> str:
            gap = _value_gap(None, f"{_comma(container)}{quoted(key)}: ")
            with_key, _ = self._spell(walker, gap)
            return _added(lead, with_key)

        return (yield from self._pick(lead, at, keys, spelled))

    def _pick(self, lead: list[str], at: int, names: Sequence[str], with_sequel: Callable[[str], str]) -> Moves[str]:
        """Have the model choose a name. `with_sequel` gives a name's spelling with the text that follows it."""
        if len(names) == 1:
            return names[0]
        choices = []
        for name in names:
            if name and not any(other != name and other.startswith(name) for other in names):
                choices.append(name)
                continue
            # The model would rather go on to the longer name than end its turn, so offer what really follows.
            first_piece = self._markers.vocabulary.split(with_sequel(name))[0]
            if isinstance(first_piece, str):
                choices.append(first_piece)
            else:
                choices.append(name)
        choice: int = yield Pick(lead, at, choices)
        return names[choice]

    def _ask_value(self, walker: Walker, node: Node, lead: str) -> Moves[str]:
        """A valid value from the model, as JSON text."""
        if not node.kinds:
            raise BrokenPromiseError("no value can meet the schema")
        text, at = self._spell(walker, _value_gap(node, lead))
        # Under a bare number's grammar, only the end of the turn could end the number, and the model would add digits.
        is_wrapped = "number" in node.kinds and bool(walker.containers)
        grammars = node.grammars()
        if is_wrapped:
            grammars = [_in_array(grammar) for grammar in grammars]
        complaint = None
        for temperature in VALUE_TEMPERATURES:
            value = yield from self._ask(text, at, grammars, temperature)
            if value is None:
                raise IgnoredConstraintError
            readings = [value]
            if is_wrapped and value[0] == "[":
                readings.insert(0, value[1:-1].strip())
            complaints = [complaint_about(reading, node) for reading in readings]
            if None in complaints:
                return readings[complaints.index(None)]
            complaint = complaints[0]
        raise IgnoredConstraintError(f"or it cannot enforce this part of the schema: {complaint}")

    def _ask(
        self, lead: list[str], at: int, grammars: list[Any], temperature: float | None, max_tokens: int | None = None
    ) -> Moves[str | None]:
        """A JSON value under the first of the grammars that the server takes. Those that it rejects are removed."""
        while True:
            constraint = None
            if grammars:
                constraint = JsonSchema(grammars[0])
            answer: str | ConstraintRejected | None = yield Ask(lead, at, constraint, temperature, max_tokens)
            if not isinstance(answer, ConstraintRejected):
                return answer
            del grammars[0]

    def _ask_afresh(self, walker: Walker) -> Moves[Walker]:
        """Mend a fault inside a string that has streamed. No grammar can start there, so all is asked for again."""
        root = walker.schema.root
        blank = walker.resumed("")
        lead, at = self._spell(blank, _end_gap(blank))
        value = yield from self._ask(lead, at, root.grammars(), temperature=0)
        whole = value and _continued(walker.accepted, value)
        if not whole or complaint_about(whole, root):
            raise CutOffError  # to close the string where it is would be to guess its value
        return walker.resumed(whole)


class AnswerMender(_Mender):
    """Mends a JSON answer."""

    def __init__(self, markers: MarkerWriter, check: AnswerCheck, output: Output) -> None:
        super().__init__(markers, output)
        self._check = check
        self._start = len(output.ids)
        self._prefill = check.shown
        self._faults = 0

    def mend(self, fault: Fault) -> Moves[Refuse | None]:
        self._check_mendable(fault)
        self._faults += 1
        check = self._check
        walker, comma = yield from self._mended(check.walker, fault, self._faults >= FAULTS_BEFORE_TAKING_OVER)
        text = walker.accepted + comma
        if not text.startswith(check.shown.rstrip()):
            raise BrokenPromiseError(f"the answer cannot go on from its prefill: {fault.reason}")
        check.restart()
        at = max(self._output.kept, self._start)
        written: Written = yield Write([Plain(text[len(check.shown) :])], at, check)
        self._note(fault, written)
        if walker.is_done and not written.refusal:  # a lone number, or text that the decoder holds back
            self._output.finish("stop", check)
            released, _ = check.finish()
            self._output.show(released)
        return written.refusal

    def _spell(self, walker: Walker, gap: _Gap) -> tuple[list[str], int]:
        return [Plain((walker.accepted + gap.lead)[len(self._prefill) :])], self._start


class CallMender(_Mender):
    """Opens calls, and mends them."""

    def __init__(
        self,
        markers: MarkerWriter,
        codec: Codec,
        calls: Calls,
        requirements: Requirements,
        check: CallCheck,
        output: Output,
    ) -> None:
        super().__init__(markers, output)
        self._codec = codec
        self._calls = calls
        self._requirements = requirements
        self._check = check
        self._call: OpenCall | None = None

    @property
    def _has_bare_numbers(self) -> bool:
        return self._calls.arguments != "tags"

    def take_back_name(self, refusal: Refuse) -> CallOrigin:
        """Take back a call of which the client has seen nothing, and return where another can start."""
        assert refusal.fault
        self._check_mendable(refusal.fault)
        output = self._output
        origin = output.decoder.call_origins[self._check.count]
        self._note(refusal.fault, Written(origin.tokens, output.ids[origin.tokens :], None))
        return origin

    def open_call(self, origin: CallOrigin) -> Moves[tuple[OpenCall, Refuse | None]]:
        """Have the model pick a tool, and write the start of a call to it."""
        calls = self._calls
        index = self._check.count
        names = [name for name in self._requirements.allowed_names if can_be_written(name, self._codec)]
        if not names:
            message = "the model called no declared tool, and none can be forced: use letters, digits, _ and - in names"
            raise RequestError(message, param="tools")
        before, _, after = self._opening(_NAME, index, origin).partition(_NAME)
        sequel = after or {"python": "(", "literal": "{"}.get(calls.arguments, "")
        name = yield from self._pick([before], origin.tokens, names, lambda name: name + sequel)

        if calls.arguments == "json":
            call = self._call = self._check.begin(name, origin, 0)
            opened = yield from self._rewrite(call, call.walker)
            return call, opened.refusal
        call = self._call = self._check.begin(name, origin, WARY_LENGTH)
        shape = call.walker.schema.root.shape("object")
        takes_no_arguments = not (shape.declared or shape.is_judged_whole or shape.allows(_NAME))
        if takes_no_arguments:
            opened = yield from self._rewrite(call, call.walker.resumed("{}"))
            return call, opened.refusal
        # Start the arguments off, or the model may go on with the name, or with prose.
        stop_at = BEFORE_MEMBER
        if shape.required or (calls.arguments == "tags" and not after):
            stop_at = AT_KEY
        starter = write_arguments(calls, {stop_at: 0})
        opened = yield from self._rewrite(call, call.walker, starter)
        return call, opened.refusal

    def close_call(self, call: OpenCall) -> Moves[None]:
        """Write the markers after a call's arguments, in place of whatever else their last token holds."""
        self._call = call
        text, at = self._spell(call.walker, _end_gap(call.walker))
        if not self._requirements.tool_choice.parallel:
            text.append(section_closing(self._calls))
        self._check.expect_rewrite(call, call.walker)
        yield Write(text, at, self._check)

    def mend(self, refusal: Refuse) -> Moves[Refuse | None]:
        call = self._call = self._check.call
        fault = refusal.fault
        assert call and fault
        if not call.walker.schema.is_enforced:
            assert isinstance(refusal.event, CallEnd)
            return (yield from self._mend_syntax(call, refusal.event, fault))
        self._check_mendable(fault)
        call.faults += 1
        walker, comma = yield from self._mended(call.walker, fault, call.faults >= FAULTS_BEFORE_TAKING_OVER)
        written = yield from self._rewrite(call, walker, [comma])
        self._note(fault, written)
        return written.refusal

    def _mend_syntax(self, call: OpenCall, end: CallEnd, fault: Fault) -> Moves[Refuse | None]:
        """Where nothing is enforced, the model is asked once more, and believed only if it says the same."""
        output = self._output
        shown = call.walker.accepted
        meant = shown + "".join(call.broken or [call.walker.unaccepted])
        blank = call.walker.resumed("")
        lead, at = self._spell(blank, _end_gap(blank))
        limit = 2 * (end.tokens.stop - at) + 16
        value = None
        if self._has_mends_left and can_be_written(call.name, self._codec):
            value = yield from self._ask(lead, at, [{"type": "object"}], temperature=0, max_tokens=limit)
        whole = None
        if value and _says_the_same(meant, value):
            whole = _continued(shown, value)
        if whole is None or whole.lstrip()[0] != "{":
            output.show(self._check.pass_as_written(call, end))
            return None
        written = yield from self._rewrite(call, call.walker.resumed(whole))
        self._note(fault, written)
        return written.refusal

    def _rewrite(self, call: OpenCall, walker: Walker, sequel: Sequence[str] = ()) -> Moves[Written]:
        """Write the call anew, up to where the walker stands. The client then gets what it lacks of that."""
        check = self._check
        text, at = self._spell(walker, _end_gap(walker))
        check.expect_rewrite(call, walker)
        written: Written = yield Write([*text, *sequel], at, check)
        if check.call:  # the decoder may still hold all that was written
            end = len(self._output.ids)
            self._output.show(check.events_for(call, "", range(end, end)))
        return written

    def _opening(self, name: str, index: int, origin: CallOrigin) -> str:
        opening = call_opening(self._calls, name, index, origin.follows)
        reasoning = self._codec.format.reasoning
        if origin.in_reasoning and reasoning:  # or the decoder would take it for a draft again
            opening = written(reasoning.close) + call_opening(self._calls, name, index, follows=False).lstrip()
        return self._markers.missing(opening, origin.tokens)

    def _spell(self, walker: Walker, gap: _Gap) -> tuple[list[str], int]:
        call = self._call
        assert call
        calls = self._calls
        origin = call.origin
        text = [self._opening(call.name, call.index, origin), *self._spell_arguments(walker, gap)]
        if walker.is_done:
            text.append(call_closing(calls, call.name, call.index))
        return text, origin.tokens

    def _spell_arguments(self, walker: Walker, gap: _Gap) -> list[str]:
        if self._calls.arguments == "json":
            return [Plain(walker.accepted + gap.lead)]
        closers = "".join(container.closer for container in reversed(walker.containers))
        arguments = json.loads(walker.accepted + gap.lead + gap.filler + closers)
        if not isinstance(arguments, dict):
            return []
        return write_arguments(self._calls, arguments)


def _added(start: list[str], whole: list[str]) -> str:
    """The text by which one spelling of the reply goes beyond another."""
    return "".join(whole)[len("".join(start)) :]


def _in_array(grammar: dict[str, Any]) -> dict[str, Any]:
    item = {keyword: value for keyword, value in grammar.items() if keyword != "$defs"}
    array = {"type": "array", "items": item, "minItems": 1, "maxItems": 1}
    if "$defs" in grammar:  # references start at the root
        array["$defs"] = grammar["$defs"]
    return array


def _continued(shown: str, value: str) -> str | None:
    """The value, spelled so that it starts with the text that has been shown. None if it starts otherwise."""
    visible = len("".join(shown.split()))
    ends = [0, *(found.end() for found in re.finditer(r"\S", value))]
    if visible >= len(ends):
        return None
    trailing_blanks = len(shown) - len(shown.rstrip())
    for start in (ends[visible] + trailing_blanks, ends[visible]):
        try:
            if json.loads(shown + value[start:]) == json.loads(value):
                return shown + value[start:]
        except ValueError:
            continue
    return None


def _says_the_same(broken: str, value: str) -> bool:
    """Whether some JSON differs from a broken attempt only in its syntax."""

    def substance(text: str) -> str:
        return _SYNTAX.sub("", _KEYWORD.sub(lambda word: KEYWORDS[word[0]], text))

    unescaped = broken.replace("\\", "")
    strings_stand = all(string.replace("\\", "") in unescaped for string in _STRING.findall(value))
    return strings_stand and substance(broken) == substance(value)
