"""The decoder: ids in, events out, through the detokenizer, the parser, the stops and the plain readings."""

import re
import secrets
from collections.abc import Iterable, Mapping
from functools import cached_property, partial
from itertools import groupby
from operator import attrgetter
from typing import Any, Literal

from msgspec import Struct
from msgspec.structs import force_setattr, replace

from tokenweir.decoding.arguments.schema import ToolSchemas
from tokenweir.decoding.detokenizer import Controls, Detokenizer
from tokenweir.decoding.events import (
    CallArguments,
    CallEnd,
    CallOutcome,
    CallStart,
    Event,
    FinishReason,
    Reasoning,
    Text,
    ToolCall,
    Turn,
)
from tokenweir.decoding.format import Format, Start
from tokenweir.decoding.grammar import Grammar
from tokenweir.decoding.parser import Parser, Phase
from tokenweir.decoding.readings import PlainReading, ValueReader
from tokenweir.decoding.stops import StopMatcher
from tokenweir.decoding.tape import Flow
from tokenweir.decoding.transcript import Stretch
from tokenweir.model.vocabulary import ControlToken, Piece, Vocabulary


class Stop(Struct, frozen=True):
    """A string or a token id that ends the reply. A visible one stays in the text."""

    match: str | int
    visible: bool = False


class CallOrigin(Struct, frozen=True):
    """Where a call starts, so that it can be written anew from there."""

    tokens: int  # how many began before it
    follows: bool  # it goes on from the call before it, with a separator in place of a section's opener
    in_reasoning: bool = False


class Slip(Struct, frozen=True):
    """A departure from the format, in words that quote none of the output."""

    position: int  # how many tokens come before it
    what: str


class DecoderSettings(Struct, frozen=True):
    """The operator's choices of how a model's output is read."""

    skip_special_tokens: bool = True
    special_replacements: Mapping[str, str] = {}  # a token's spelling, and what to show
    metaspace_escape: tuple[str, str] | None = None
    calls_in_reasoning: bool = True
    stop_scope: Literal["content", "all"] = "content"
    plain_readings: bool = True  # whether a value that breaks its schema only by its spelling is respelled


class DecoderSetup(Struct, frozen=True):
    """All that a decoder was made from, but for the vocabulary. It is plain data, so that a record can hold it."""

    format: Format
    start: Start
    settings: DecoderSettings
    tools: list[Mapping[str, Any]]
    stops: list[Stop]
    end_ids: list[int]
    revision: int = 1  # of the decoder. The first had no plain readings, and no setting to say so

    def __post_init__(self) -> None:
        if self.revision == 1:
            force_setattr(self, "settings", replace(self.settings, plain_readings=False))


class Clearance(Struct, frozen=True, gc=False):
    """The decoder's word on which ids it would now pass on untouched, and then give the same word again."""

    sample: Text | Reasoning | CallArguments  # the kind of event that each would be, with no text
    vocabulary: Vocabulary  # an id has to be one of its ordinary tokens.
    sign: re.Pattern[str]  # In its text, neither this pattern may be found,
    stop_sign: re.Pattern[str] | None  # nor this


_REVISION = 2
_NO_TOKENS = range(0)
_SCOPES = {"content": ("text",), "all": ("text", "reasoning", "arguments")}
_kind_of = attrgetter("kind")


class Decoder:
    """Turns the ids of one reply into events. The result is the same however the ids are batched."""

    def __init__(
        self,
        grammar: Grammar,
        start: Start = Start(),
        *,
        tools: Iterable[Mapping[str, Any]] = (),
        end_ids: Iterable[int] = (),
        stops: Iterable[Stop | str | int] = (),
        settings: DecoderSettings = DecoderSettings(),
    ) -> None:
        self._grammar = grammar
        self._start = start
        self._settings = settings
        self._given_stops = [_as_stop(stop) for stop in stops]
        self._end_ids = list(end_ids)
        if not isinstance(tools, ToolSchemas):
            tools = ToolSchemas(tools)
        self._tools = tools
        self._reads_values = settings.plain_readings and bool(self._tools)
        self._stop_strings: dict[str, bool] = {}
        self._stop_tokens: dict[int, Stop | None] = dict.fromkeys(self._end_ids)
        shown = dict(settings.special_replacements)
        for stop in self._given_stops:
            if isinstance(stop.match, int):
                control = grammar.vocabulary.controls.get(stop.match)
                self._stop_tokens[stop.match] = stop
            elif control := grammar.vocabulary.controls_by_text.get(stop.match):
                self._stop_tokens[control.id] = stop
            if isinstance(stop.match, str) and stop.match:
                self._stop_strings[stop.match] = stop.visible
            if control and stop.visible:
                shown.setdefault(control.text, control.text)
        self._stop_ids = frozenset(self._stop_tokens)
        self._show = partial(_show, shown, settings.skip_special_tokens)
        self.reset()

    def reset(self) -> None:
        """Go back to the start of the reply."""
        self.stopped = False
        self.finish_reason: FinishReason | None = None
        self.stop_reason: str | int | None = None  # the caller's stop that ended the reply
        self.token_count = 0  # of the ids fed, those up to the one that completed a stop
        self.reasoning_tokens = 0
        self.call_outcomes: list[CallOutcome] = []
        self.call_origins: list[CallOrigin] = []
        self.readings: list[PlainReading] = []
        self._reader: ValueReader | None = None  # of the open call's arguments
        self._read_to = 0  # the offset from which that reader holds them
        self._reasoning_end = 0
        for stage in ("_detokenizer", "_parser", "_stops"):
            vars(self).pop(stage, None)

    def prepare(self) -> None:
        """Make the stages now. Otherwise they are made when they are first needed."""
        _ = self._detokenizer, self._stops

    @cached_property
    def _parser(self) -> Parser:
        in_reasoning = self._settings.calls_in_reasoning
        return Parser(self._grammar, self._start, Controls(), self._tools, self._show, in_reasoning)

    @cached_property
    def _detokenizer(self) -> Detokenizer:
        """It notes its control tokens after those of the prompt, which the parser has put in."""
        escape = self._settings.metaspace_escape
        continues = bool(self._start.prefill)
        return Detokenizer(self._grammar.vocabulary, self._show, escape, continues, self._parser.controls)

    @cached_property
    def _stops(self) -> StopMatcher | None:
        if not self._stop_strings:
            return None
        return StopMatcher(self._stop_strings, _SCOPES[self._settings.stop_scope])

    @property
    def setup(self) -> DecoderSetup:
        return DecoderSetup(
            format=self._grammar.format,
            start=self._start,
            settings=self._settings,
            tools=list(self._tools),
            stops=self._given_stops,
            end_ids=self._end_ids,
            revision=_REVISION,
        )

    @property
    def stop_ids(self) -> frozenset[int]:
        return self._stop_ids

    @property
    def phase(self) -> Phase:
        return self._parser.phase

    @property
    def in_structure(self) -> bool:
        """Whether the next token belongs to a call's markers, name or keys, rather than to a value or to prose."""
        return self._parser.in_structure

    @property
    def inside_character(self) -> bool:
        return self._detokenizer.inside_character

    @property
    def unfinished_bytes(self) -> int:
        """How many of the last bytes begin a character."""
        return len(self._detokenizer.partial)

    @property
    def unknown_ids(self) -> int:
        """How many ids had no entry in the vocabulary, and so gave no text."""
        return self._detokenizer.unknown_ids

    @property
    def slips(self) -> list[Slip]:
        """Where the output departed from its format."""
        return [Slip(self._detokenizer.tokens_before(max(at, 0)), what) for at, what in self._parser.tape.slips]

    @property
    def settled_tokens(self) -> int:
        """How many tokens, from the first on, have nothing left that is held back."""
        if self.stopped:
            return self.token_count
        held_from = self._parser.tape.needed_from
        if self._stops and self._stops.held_from is not None:
            held_from = self._stops.held_from
        if self._reader and self._reader.is_holding:
            held_from = min(held_from, self._read_to)
        return self._detokenizer.tokens_before(held_from)

    def feed(self, ids: int | Iterable[int]) -> list[Event]:
        """Take one id or several. Those after a stop are ignored: `token_count` tells how many were taken."""
        if self.stopped:
            return []
        if isinstance(ids, list):
            batch = ids
        elif isinstance(ids, Iterable):
            batch = list(ids)
        else:
            batch = [ids]
        if stop_ids := self._stop_ids.intersection(batch):
            return self._feed_to_stop(batch, min(map(batch.index, stop_ids)))
        self.token_count += len(batch)
        text = self._detokenizer.feed(batch)
        if not text:  # the ids have only begun a character
            return []
        if len(batch) == 1 and (flow := self._flow_for(text)):
            return [self._pass_on(flow, text)]
        return self._report(self._parser.feed(text))

    def finish(self, reason: Literal["stop", "length"] = "stop") -> list[Event]:
        """End the reply, and release what was held back. After `length`, no missing closer is taken as meant."""
        return self._finish(reason, naturally=reason == "stop")

    def clearance(self) -> Clearance | None:
        """None while any stage holds something back, or has to see each token."""
        flow = self._flow_for("")
        if flow is None or not self._detokenizer.known_texts:
            return None
        if not self._grammar.vocabulary.controls.keys() >= self._stop_ids:  # an ordinary token ends the reply
            return None
        stop_sign = None
        if self._stops:
            stop_sign = self._stops.sign_in(flow.kind)
        sample = self._event_in(flow, _NO_TOKENS, "")
        return Clearance(sample, self._grammar.vocabulary, flow.sign, stop_sign)

    def feed_cleared(self, ids: list[int]) -> Event | None:
        """Like `feed`, for ids that the present `clearance` covers. If they only begin a character, it is None."""
        flow = self._parser.tape.flow
        assert flow
        self.token_count += len(ids)
        if text := self._detokenizer.feed(ids):
            return self._pass_on(flow, text)
        return None

    def _flow_for(self, text: str) -> Flow | None:
        """The parser's flow, if every stage would pass this new text on untouched, as they do most."""
        tape = self._parser.tape
        flow = tape.flow
        if flow is None or flow.sign.search(text):
            return None
        if tape.control_offsets and tape.control_offsets[-1] >= tape.end:
            return None
        if self._stops and not self._stops.lets_by(flow.kind, text):
            return None
        if self._reader and not self._reader.is_passing:
            return None
        return flow

    def _pass_on(self, flow: Flow, text: str) -> Event:
        """The event of new text that needs no visit to the stages."""
        tape = self._parser.tape
        tokens = self._detokenizer.tokens(tape.end, tape.end + len(text))
        tape.let_by(len(text))
        if flow.gathered is not None:
            flow.gathered.append(text)
        elif flow.kind == "reasoning":
            self._count_reasoning(tokens)
        return self._event_in(flow, tokens, text)

    def _count_reasoning(self, tokens: range) -> None:
        """A token that two events share counts once."""
        self.reasoning_tokens += tokens.stop - max(tokens.start, self._reasoning_end)
        self._reasoning_end = tokens.stop

    def _event_in(self, flow: Flow, tokens: range, text: str) -> Text | Reasoning | CallArguments:
        if flow.kind == "text":
            return Text(tokens, text)
        if flow.kind == "reasoning":
            return Reasoning(tokens, text)
        return CallArguments(tokens, len(self.call_outcomes), text)

    def _feed_to_stop(self, ids: list[int], position: int) -> list[Event]:
        token, stop = ids[position], self._stop_tokens[ids[position]]
        self.token_count += position + 1
        visible_ids = ids[: position + bool(stop and stop.visible)]
        events = self._report(self._parser.feed(self._detokenizer.feed(visible_ids)))
        events += self._finish("stop", naturally=stop is None or token in self._grammar.vocabulary.controls)
        if stop and self.stop_reason is None:
            self.stop_reason = stop.match
        return events

    def _finish(self, reason: Literal["stop", "length"], naturally: bool) -> list[Event]:
        if self.stopped:
            return []
        events = self._report(self._parser.finish(self._detokenizer.flush(), naturally))
        if self._stops and not self.stopped:
            events += self._events(self._stops.flush())
        self._conclude(self.finish_reason or reason)
        return events

    def _report(self, parts: list[Stretch]) -> list[Event]:
        if not parts:
            return []
        stops = self._stops
        if stops is None:
            return self._events(parts)
        events = self._events(stops.feed(parts))
        if stops.matched is not None:
            self.stop_reason = stops.matched
            self.token_count = self._detokenizer.tokens(stops.matched_at, stops.matched_at).stop
            if len(self.call_origins) > len(self.call_outcomes):
                events += self._events([Stretch("unfinished", "", stops.matched_at, stops.matched_at)])
            self._conclude("stop")
        return events

    def _conclude(self, reason: FinishReason) -> None:
        has_calls = self.call_outcomes and "unfinished" not in self.call_outcomes
        self.finish_reason = reason
        if reason == "stop" and has_calls:
            self.finish_reason = "tool_calls"
        self.stopped = True
        self._parser.close()

    def _events(self, parts: list[Stretch]) -> list[Event]:
        reader = self._reader
        if reader and len(parts) == 1 and parts[0].kind == "arguments" and reader.lets_by(parts[0].text):
            part = parts[0]  # the middle of a long string, as most of a call is
            return [CallArguments(self._detokenizer.tokens(part.start, part.end), len(self.call_outcomes), part.text)]
        if self._reads_values:
            parts = self._with_readings(parts)
        if len(parts) == 1:
            return [self._event(parts[0])]
        if not parts:
            return []
        return [self._event(_joined(list(run))) for _, run in groupby(parts, _kind_of)]

    def _with_readings(self, parts: list[Stretch]) -> list[Stretch]:
        """The stretches, with each call's arguments as its `ValueReader` gives them."""
        passed = []
        for part in parts:
            reader = self._reader
            if reader and part.kind == "arguments":
                if released := self._read_arguments(reader, part):
                    passed.append(released)
                continue
            if reader:  # the call is over
                if rest := reader.finish():
                    passed.append(Stretch("arguments", rest, self._read_to, part.end))
                self._reader = None
            if part.kind == "name" and part.text in self._tools:
                self._reader = ValueReader(self._tools.place(part.text))
            passed.append(part)
        return passed

    def _read_arguments(self, reader: ValueReader, part: Stretch) -> Stretch | None:
        """The stretch that this one releases, which may begin with what was held."""
        if not reader.is_holding:
            self._read_to = part.start
        text = reader.feed(part.text)
        if reader.respellings:
            position = self._detokenizer.tokens_before(max(part.end - 1, 0))
            self.readings += [PlainReading(position, each.kind, each.reason) for each in reader.respellings]
            reader.respellings.clear()
        if not text:
            return None
        start = self._read_to
        self._read_to = part.start
        return Stretch("arguments", text, start, part.end)

    def _event(self, part: Stretch) -> Event:
        tokens = self._detokenizer.tokens(part.start, part.end)
        match part.kind:
            case "text":
                return Text(tokens, part.text)
            case "reasoning":
                self._count_reasoning(tokens)
                return Reasoning(tokens, part.text)
            case "arguments":
                return CallArguments(tokens, len(self.call_outcomes), part.text)
            case "name":
                before = 0
                if part.opening.at > 0:
                    before = self._detokenizer.tokens(0, part.opening.at).stop
                self.call_origins.append(CallOrigin(before, part.opening.follows, part.opening.in_reasoning))
                return CallStart(tokens, len(self.call_outcomes), f"call_{secrets.token_hex(12)}", part.text)
            case outcome:
                self.call_outcomes.append(outcome)
                return CallEnd(tokens, len(self.call_outcomes) - 1, outcome)


def read_pieces(grammar: Grammar, start: Start, tools: Iterable[Mapping[str, Any]], pieces: Iterable[Piece]) -> Turn:
    """The turn that some text and control tokens spell. That needs no ids, and so no tokenizer."""
    controls = Controls()
    parser = Parser(grammar, start, controls, ToolSchemas(tools), partial(_show, {}, False), calls_in_reasoning=True)
    texts = []
    length = 0
    for piece in pieces:
        if isinstance(piece, str):
            texts.append(piece)
        else:
            controls.add(length, piece)
            texts.append(piece.text)
        length += len(texts[-1])
    prose: dict[str, list[str]] = {"reasoning": [], "text": []}
    calls: list[list[str]] = []  # each a name, and then its arguments
    for part in parser.finish("".join(texts), naturally=True):
        if part.kind == "name":
            calls.append([])
        if part.kind in prose:
            prose[part.kind].append(part.text)
        else:
            calls[-1].append(part.text)
    made = [ToolCall("", name, "".join(arguments)) for name, *arguments in calls]
    return Turn("".join(prose["reasoning"]), "".join(prose["text"]), made)


def _as_stop(given: Stop | str | int) -> Stop:
    if isinstance(given, Stop):
        return given
    return Stop(given)


def _joined(run: list[Stretch]) -> Stretch:
    """Neighbouring stretches of one kind, as one."""
    first = run[0]
    return Stretch(first.kind, "".join([part.text for part in run]), first.start, run[-1].end, first.opening)


def _show(replacements: Mapping[str, str], skip_special: bool, token: ControlToken) -> str:
    if token.text in replacements:
        return replacements[token.text]
    if token.special and skip_special:
        return ""
    return token.text
