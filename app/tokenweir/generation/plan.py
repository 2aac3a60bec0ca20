"""Which legs a reply takes. The plan is a generator of moves, so it reads as if nothing had to be waited for.

A plain reply is one `Run`. Every departure from that has one form: halt the model, take back what the client has not
seen, write some of the format's own text, and go on, perhaps under a constraint.
"""

from collections.abc import Callable

from msgspec import Struct
from msgspec.structs import replace

from tokenweir.checking.schema import Node, Schema
from tokenweir.codec import Codec
from tokenweir.decoding.decoder import CallOrigin, Decoder
from tokenweir.decoding.events import CallEnd, CallStart
from tokenweir.decoding.format import Calls, Start
from tokenweir.decoding.writing import section_closing
from tokenweir.errors import RequestError, UpstreamError
from tokenweir.generation.checks import AnswerCheck, CallCheck, Check, ChoiceCheck, OnlyReasoning, Refuse, Unless
from tokenweir.generation.lines import LineCheck
from tokenweir.generation.mending import AnswerMender, CallMender, MarkerWriter
from tokenweir.generation.moves import (
    ConstraintRejected,
    CutOffError,
    Ended,
    Halted,
    IgnoredConstraintError,
    Looped,
    Moves,
    Run,
    RunEnd,
    Write,
)
from tokenweir.generation.output import Output
from tokenweir.generation.request import Requirements
from tokenweir.routing.failover import Lost
from tokenweir.upstream.interface import Constraint, JsonSchema, OneOf


class GoOn(Struct, frozen=True):
    """The gateway has written its part, and the model is to go on from there."""


class Plan:
    """The moves of one reply. It looks at the `output` that they have produced, and only a move adds to that."""

    def __init__(
        self,
        requirements: Requirements,
        codec: Codec,
        start: Start,
        output: Output,
        decoder_without_tools: Callable[[], Decoder],
    ) -> None:
        self._requirements = requirements
        self._codec = codec
        self._format = codec.format
        self._output = output
        self._decoder_without_tools = decoder_without_tools
        self._markers = MarkerWriter(codec, start, output)
        self._prefill = ""
        if start.prefill and output.decoder.phase == "answer":
            self._prefill = start.prefill

    def moves(self) -> Moves[None]:
        requirements = self._requirements
        if self._format.calls and requirements.functions:
            wants_answer = yield from self._with_tools(self._format.calls)
        elif requirements.answer:
            wants_answer = yield from self._think()
        elif requirements.line_limits:
            if isinstance((yield Run(LineCheck(requirements.line_limits))), Refuse):
                raise CutOffError
            wants_answer = False
        else:
            yield from self._run_freely(None)
            wants_answer = False
        if wants_answer and requirements.answer:
            yield from self._force_answer(requirements.answer)

    # Reasoning

    def _think(self) -> Moves[bool]:
        """Let the model reason, if it wants to, and no further. Return whether the reply goes on."""
        decoder = self._output.decoder
        yield from self._run_freely(OnlyReasoning(), lambda: decoder.phase in ("thought", "answer"))
        return not self._is_stopped_in_reasoning()

    def _is_stopped_in_reasoning(self) -> bool:
        """A client's stop ends the reply only there. In prose that is not wanted anyway, it must not."""
        decoder = self._output.decoder
        return decoder.stop_reason is not None and decoder.phase == "reasoning"

    def _run_freely(self, check: Check | None, until: Callable[[], bool] | None = None) -> Moves[RunEnd]:
        """Run with no constraint. Reasoning is closed if it outlasts its budget or the turn, or if it loops."""
        output = self._output
        decoder = output.decoder
        budget = None
        ensures_answer = False
        if self._format.reasoning:
            budget = self._requirements.thinking_budget
            ensures_answer = self._requirements.ensure_answer

        def is_over_budget() -> bool:
            is_spent = budget is not None and output.thinking_tokens >= budget
            return is_spent and decoder.phase == "reasoning" and not decoder.inside_character

        def ends_unanswered() -> bool:
            has_ended = decoder.finish_reason == "stop" and decoder.stop_reason is None
            return ensures_answer and has_ended and decoder.phase == "reasoning"

        def is_time_to_halt() -> bool:
            return is_over_budget() or bool(until and until())

        for has_reopened in (False, True):  # a model may open its reasoning again
            # The end of the turn releases what the decoder held back, which has to stay held if the turn goes on.
            run = Run(check, until)
            if ensures_answer:
                run = replace(run, check=Unless(ends_unanswered, check))
            if budget is not None:
                run = replace(run, until=is_time_to_halt)
            end: RunEnd = yield run
            if not (isinstance(end, Looped) or ends_unanswered() or (isinstance(end, Halted) and is_over_budget())):
                return end
            ensures_answer = False
            output.rewind()
            yield from self._markers.close_reasoning(open_text=has_reopened)
        last_end: RunEnd = yield Run(check, until)
        if isinstance(last_end, Looped):
            raise CutOffError
        return last_end

    # Calls

    def _with_tools(self, calls: Calls) -> Moves[bool]:
        """Run a reply that may or must call tools. Return whether an answer is still to be written."""
        output = self._output
        check = CallCheck(self._requirements, output.decoder)
        mender = CallMender(self._markers, self._codec, calls, self._requirements, check, output)
        state: RunEnd | GoOn
        if self._requirements.tool_choice.mode == "required":
            if not (yield from self._think()):
                return False
            output.rewind()
            yield from self._markers.close_reasoning()
            state = yield from self._force_call(calls, check, mender, CallOrigin(len(output.ids), follows=False))
        else:
            state = yield from self._run_freely(check)

        while True:
            if isinstance(state, GoOn):
                state = yield from self._go_on(check)
            elif isinstance(state, Refuse) and state.fault:
                state = yield from self._mend_call(calls, check, mender, state)
            else:  # the turn has ended, or the check wants no more of it
                break
        if isinstance(state, Refuse) and check.count:
            yield from self._drop_surplus(calls, check, state)
        return not (check.count or check.call or self._is_stopped_in_reasoning())

    def _go_on(self, check: CallCheck) -> Moves[RunEnd]:
        """Let the model go on from what the gateway has written of a call."""
        end = yield from self._run_freely(check)
        if isinstance(end, Ended) and check.call:  # the decoder has found no call in what the gateway began
            return self._output.judge([CallEnd(range(0), check.count, "unfinished")], check) or end
        return end

    def _mend_call(self, calls: Calls, check: CallCheck, mender: CallMender, refusal: Refuse) -> Moves[RunEnd | GoOn]:
        """Put a call's name or arguments right. What is written for that may be refused in its turn."""
        if isinstance(refusal.event, CallStart):
            origin = mender.take_back_name(refusal)
            return (yield from self._force_call(calls, check, mender, origin))
        next_refusal = yield from mender.mend(refusal)
        return next_refusal or GoOn()

    def _force_call(
        self, calls: Calls, check: CallCheck, mender: CallMender, origin: CallOrigin
    ) -> Moves[RunEnd | GoOn]:
        """Have the model pick a tool, and open a call to it. JSON gets a first try under the server's grammar."""
        call, refusal = yield from mender.open_call(origin)
        if refusal:
            return refusal
        if calls.arguments != "json":
            return GoOn()
        end = yield from self._run_under(call.walker.schema.root, check, until=lambda: check.call is None)
        if isinstance(end, Lost | ConstraintRejected):
            return GoOn()  # with no grammar, and the check keeps it valid
        if not isinstance(end, Halted):
            return end
        yield from mender.close_call(call)
        if self._requirements.tool_choice.parallel:
            return GoOn()
        return Ended()

    def _drop_surplus(self, calls: Calls, check: CallCheck, refusal: Refuse) -> Moves[None]:
        """End the reply before a call or some text that follows all the calls that were wanted."""
        output = self._output
        event = refusal.event
        if not isinstance(event, CallStart):
            output.rewind(max(event.tokens.start, output.kept))
            return
        origin = output.decoder.call_origins[event.index]
        output.rewind(origin.tokens)
        if origin.follows and section_closing(calls):
            yield Write([self._markers.missing(section_closing(calls), origin.tokens)], origin.tokens, check)

    def _run_under(self, node: Node, check: Check, until: Callable[[], bool]) -> Moves[RunEnd]:
        """Run under the server's grammar for a schema, loosened as far as the server needs."""
        end: RunEnd = ConstraintRejected("the schema allows any value")
        for grammar in node.grammars():
            end = yield Run(check, until, JsonSchema(grammar))
            if not isinstance(end, ConstraintRejected):
                break
        return end

    # Answers

    def _force_answer(self, answer: Constraint) -> Moves[None]:
        output = self._output
        if self._requirements.functions:  # what looks like a call is now part of the answer
            output.rewind(decoder=self._decoder_without_tools())
        else:
            output.rewind()
        yield from self._markers.close_reasoning(open_text=True)
        if self._requirements.answer_schema:
            yield from self._force_json(self._requirements.answer_schema)
        elif isinstance(answer, OneOf):
            yield from self._force_choice(answer)
        else:
            yield from self._force_native(answer)

    def _force_json(self, schema: Schema) -> Moves[None]:
        output = self._output
        check = AnswerCheck(schema, self._prefill)
        mender = AnswerMender(self._markers, check, output)

        def is_done() -> bool:
            return check.walker.is_done

        end: RunEnd | GoOn = GoOn()
        if not check.shown.strip():  # a server's grammar can only start at the beginning
            end = yield from self._run_under(schema.root, check, is_done)
        while not is_done():
            fault = None
            if isinstance(end, Refuse):
                fault = end.fault
            elif isinstance(end, Ended):
                passed, fault = check.finish()
                output.show(passed)
            if fault and self._was_cut():
                raise CutOffError
            if fault:
                refusal = yield from mender.mend(fault)
                end = refusal or GoOn()
            elif not is_done():
                end = yield Run(check, is_done)

    def _force_choice(self, answer: OneOf) -> Moves[None]:
        check = ChoiceCheck(answer.choices)
        end: RunEnd = yield Run(check, constraint=answer)
        while isinstance(end, Lost) and not check.is_done:
            self._output.rewind()
            end = yield Run(check, constraint=OneOf(check.endings))
        if isinstance(end, ConstraintRejected):
            raise RequestError(end.cause, code="upstream_error")
        if not check.is_done and self._was_cut():
            raise CutOffError
        if not check.is_done:
            raise IgnoredConstraintError
        if isinstance(end, Refuse):
            self._output.rewind()

    def _was_cut(self) -> bool:
        """Whether the limit or a client's stop ended the output. Half a character is then no fault of the server's."""
        decoder = self._output.decoder
        return decoder.stop_reason is not None or decoder.finish_reason == "length"

    def _force_native(self, answer: Constraint) -> Moves[None]:
        """A constraint in a server's own terms cannot be checked here, nor resumed once part of it has been shown."""
        output = self._output
        start = len(output.ids)
        end: RunEnd = yield Run(constraint=answer)
        while isinstance(end, Lost) and output.kept <= start:
            output.rewind(start)
            end = yield Run(constraint=answer)
        if isinstance(end, ConstraintRejected):
            raise RequestError(end.cause, code="upstream_error")
        if isinstance(end, Lost):
            raise UpstreamError(end.cause)
