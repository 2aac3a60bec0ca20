"""Which legs a reply takes. No I/O: the plan says what to do next, and looks at the output once that is done.

Every departure from a plain reply is the same move: halt the model, take back what the client has not seen, write
some of the format's own text, and go on, perhaps under a constraint.
"""

from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from msgspec import Struct

from tokenweir.codec import Codec
from tokenweir.decoding.decoder import Decoder
from tokenweir.decoding.events import CallStart, Event, Reasoning, Text
from tokenweir.decoding.format import Calls, Start, written
from tokenweir.decoding.writing import call_closing, call_opening
from tokenweir.generation.guards import ChoiceGuard, JsonGuard, ignored_constraint
from tokenweir.generation.output import Output, Screen
from tokenweir.generation.request import ToolChoice
from tokenweir.upstream.interface import Constraint, JsonSchema, OneOf

_NAME = "\0"
_NO_PARAMETERS = {"type": "object", "properties": {}, "additionalProperties": False}


class Write(Struct, frozen=True):
    text: str


class Run(Struct, frozen=True):
    """A leg. It halts early at an event that `screen` refuses, or as soon as `until` holds."""

    constraint: Constraint | None = None
    screen: Screen | None = None
    until: Callable[[], bool] | None = None


@dataclass(slots=True)
class Pick:
    """A leg on the side, in which the model writes one of the names after `lead`."""

    lead: str
    names: Sequence[str]
    picked: str = ""


Move = Write | Run | Pick


class Wishes(Struct, frozen=True):
    schemas: Mapping[str, Mapping[str, Any] | None]  # of the tools that may be called
    tool_choice: ToolChoice
    answer: Constraint | None
    thinking_budget: int | None
    ensure_answer: bool


class Plan:
    def __init__(
        self, wishes: Wishes, codec: Codec, start: Start, output: Output, decoder_without_tools: Callable[[], Decoder]
    ) -> None:
        self._wishes, self._start, self._output = wishes, start, output
        self._format, self._vocabulary = codec.format, codec.vocabulary
        self._decoder_without_tools = decoder_without_tools
        self._ensure_answer = wishes.ensure_answer or bool(wishes.answer) or wishes.tool_choice.mode == "required"

    def moves(self) -> Iterator[Move]:
        wishes, output, calls = self._wishes, self._output, self._format.calls
        if calls and wishes.tool_choice.mode == "required":
            yield from self._think()
            yield from self._force_calls(calls)
        elif wishes.answer and not wishes.schemas:
            yield from self._think()
            yield from self._force_answer(wishes.answer)
        else:
            is_screened = wishes.answer or wishes.tool_choice.allowed is not None
            yield from self._run_freely(self._allowed if is_screened else None, self._enough_calls())
            if calls and isinstance(output.refused, CallStart) and output.refused.index == 0:
                yield from self._force_calls(calls)
            elif wishes.answer and not output.decoder.call_outcomes:
                yield from self._force_answer(wishes.answer)

    def _think(self) -> Iterator[Move]:
        """Let the model reason, if it wants to, and no further."""
        yield from self._run_freely(_only_reasoning, lambda: self._output.decoder.phase in ("thought", "answer"))

    def _run_freely(self, screen: Screen | None, until: Callable[[], bool] | None) -> Iterator[Move]:
        """Run with no constraint, and close the reasoning if it outlasts its budget or the turn."""
        output, budget = self._output, self._wishes.thinking_budget
        if self._format.reasoning is None or (budget is None and not self._ensure_answer):
            yield Run(None, screen, until)
            return

        def is_over_budget() -> bool:
            is_spent = budget is not None and output.thinking_tokens >= budget
            return is_spent and output.decoder.phase == "reasoning" and not output.decoder.inside_character

        def ends_unanswered() -> bool:
            return self._ensure_answer and output.decoder.finish_reason == "stop" and self._is_still_reasoning()

        def keeps_open(event: Event) -> Event | None:
            return None if ends_unanswered() else screen(event) if screen else event

        for is_second_close in (False, True):  # a model may open its reasoning again
            yield Run(None, keeps_open, lambda: is_over_budget() or bool(until and until()))
            if not (ends_unanswered() or (is_over_budget() and not output.decoder.stopped and not output.refused)):
                return
            self._ensure_answer = False
            yield from self._close_reasoning(open_text=is_second_close)
        yield Run(None, screen, until)

    def _is_still_reasoning(self) -> bool:
        return self._output.decoder.phase == "reasoning" and self._output.decoder.stop_reason is None

    def _close_reasoning(self, open_text: bool = False, decoder: Decoder | None = None) -> Iterator[Move]:
        output, reasoning, text = self._output, self._format.reasoning, self._format.text
        output.rewind(decoder)
        if reasoning:
            closer = written(reasoning.close)
            has_just_closed = output.ids and self._tail().rstrip().endswith(closer.strip())
            if output.decoder.phase == "reasoning" or has_just_closed:
                yield Write(self._missing(closer))
        if open_text and text and output.decoder.phase != "answer":
            yield Write(self._missing(written(text.open)))

    def _force_answer(self, answer: Constraint) -> Iterator[Move]:
        decoder = self._decoder_without_tools() if self._wishes.schemas else None
        yield from self._close_reasoning(open_text=True, decoder=decoder)
        if isinstance(answer, JsonSchema):
            yield from self._run_json(answer.schema)
        elif isinstance(answer, OneOf):
            yield Run(answer, guard := ChoiceGuard(answer.choices))
            if not guard.is_done:
                raise ignored_constraint()
        else:
            yield Run(answer)

    def _force_calls(self, calls: Calls) -> Iterator[Move]:
        output, schemas = self._output, self._wishes.schemas
        while True:
            wanted = output.refused.name if isinstance(output.refused, CallStart) else ""
            yield from self._close_reasoning()
            index = len(output.decoder.call_outcomes)
            name = wanted if wanted in schemas else (yield from self._pick(calls, index))
            schema = {"type": "object", **(schemas[name] or _NO_PARAMETERS)}
            yield Write(self._missing(call_opening(calls, name, index) + _arguments_opening(calls, schema)))
            if calls.arguments != "json":
                yield Run(None, self._only_calls, self._enough_calls())
                return
            excess = yield from self._run_json(schema)
            if output.decoder.call_outcomes[index:] != ["complete"] or not self._wishes.tool_choice.parallel:
                return
            output.rewind()
            yield Write(call_closing(calls, name, index).removeprefix(excess))
            yield Run(None, lambda event: None)
            if not (isinstance(output.refused, CallStart) and output.refused.name in schemas):
                return

    def _pick(self, calls: Calls, index: int) -> Generator[Move, None, str]:
        names = list(self._wishes.schemas)
        if len(names) == 1:
            return names[0]
        yield (pick := Pick(self._missing(call_opening(calls, _NAME, index).partition(_NAME)[0]), names))
        return pick.picked

    def _run_json(self, schema: Mapping[str, Any]) -> Generator[Move, None, str]:
        """Return what the value's last token holds after the value."""
        output, guard = self._output, JsonGuard(schema)
        start = len(output.ids)
        yield Run(JsonSchema(schema), guard, lambda: guard.is_done)
        if guard.is_unfinished:
            raise ignored_constraint()
        return self._vocabulary.spell(output.ids[start : output.kept]).lstrip()[guard.length :]

    def _allowed(self, event: Event) -> Event | None:
        if isinstance(event, CallStart) and self._wishes.tool_choice.allowed is not None:
            return event if event.name in self._wishes.schemas else None
        return None if self._wishes.answer and isinstance(event, Text) else event

    def _only_calls(self, event: Event) -> Event | None:
        return None if isinstance(event, Text | Reasoning) else self._allowed(event)

    def _enough_calls(self) -> Callable[[], bool] | None:
        if self._wishes.tool_choice.parallel or not self._wishes.schemas:
            return None
        return lambda: bool(self._output.decoder.call_outcomes)

    def _tail(self) -> str:
        return self._start.markers + (self._start.prefill or "") + self._vocabulary.spell(self._output.ids[-64:])

    def _missing(self, text: str) -> str:
        """The rest of a marker whose start is already there. A control token is written whole or not at all."""
        tail, done, cuts = self._tail(), 0, [0]
        for piece in self._vocabulary.split(text):
            ends = range(1, len(piece) + 1) if isinstance(piece, str) else [len(piece.text)]
            cuts += [done + end for end in ends]
            done = cuts[-1]
        return text[max(cut for cut in cuts if tail.endswith(text[:cut].lstrip() or text[:cut])) :]


def _only_reasoning(event: Event) -> Event | None:
    return event if isinstance(event, Reasoning) else None


def _arguments_opening(calls: Calls, schema: Mapping[str, Any]) -> str:
    """Arguments that are not JSON cannot be constrained, so start them off, or the model may go on with the name."""
    if calls.arguments == "tags" and calls.parameter and written(calls.open).endswith("{name}"):
        has_parameters = schema.get("properties") != {}
        return written(calls.parameter.open).partition("{key}")[0] if has_parameters else written(calls.close)
    return {"python": "(", "literal": "{"}.get(calls.arguments, "")
