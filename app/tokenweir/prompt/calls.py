"""Past calls and their results, reshaped into what a template can render."""

import hashlib
import re
from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import count

from tokenweir.decoding.events import ToolCall
from tokenweir.prompt.conversation import Message, paragraphs
from tokenweir.prompt.habits import Habits

Result = tuple[Message, int | None]  # with the position of the call that it answers


def fit_calls(messages: Sequence[Message], habits: Habits) -> list[Message]:
    fitted: list[Message] = []
    numbers = count()
    for turn, results in _exchanges(messages):
        if turn and not turn.calls and not results:
            fitted.append(turn)
            continue
        paired = _pair(turn.calls if turn else (), results)
        if turn and habits.call_id_form:
            turn = replace(turn, calls=[_with_id(call, habits.call_id_form, next(numbers)) for call in turn.calls])
        calls = turn.calls if turn else ()
        paired = [(_fit_result(result, None if at is None else calls[at], habits), at) for result, at in paired]
        fitted += _lay_out(turn, paired, habits) if turn else [result for result, _ in paired]
    return fitted


def _exchanges(messages: Sequence[Message]) -> list[tuple[Message | None, list[Message]]]:
    """Each message with the results that follow it. Results may also come before any message."""
    exchanges: list[tuple[Message | None, list[Message]]] = [(None, [])]
    for message in messages:
        if message.role == "tool":
            exchanges[-1][1].append(message)
        else:
            exchanges.append((message, []))
    return exchanges


def _pair(calls: Sequence[ToolCall], results: Sequence[Message]) -> list[Result]:
    """By id, and by order for the results that have none."""
    waiting: defaultdict[str | None, deque[int]] = defaultdict(deque)
    for position, call in enumerate(calls):
        waiting[call.id].append(position)
    found = [waiting[result.call_id].popleft() if waiting[result.call_id] else None for result in results]
    unanswered = iter(sorted(position for positions in waiting.values() for position in positions))
    return [
        (result, next(unanswered, None) if at is None and not result.call_id else at)
        for result, at in zip(results, found, strict=True)
    ]


def _with_id(call: ToolCall, form: str, number: int) -> ToolCall:
    """A new id depends only on the call's place in the conversation, so the next turn gets the same prefix."""
    pattern = re.escape(form).replace(r"\{hash\}", "[a-zA-Z0-9]{9}").replace(r"\{index\}", "[0-9]+")
    if re.fullmatch(pattern.replace(r"\{name\}", re.escape(call.name)), call.id):
        return call
    digest = hashlib.sha256(str(number).encode()).hexdigest()[:9]
    return ToolCall(form.format(hash=digest, name=call.name, index=number), call.name, call.arguments)


def _fit_result(result: Message, call: ToolCall | None, habits: Habits) -> Message:
    if call is None:
        # A template that is strict about ids or names has none to write for such a result.
        as_it_is = habits.stray_results and habits.unnamed_results and result.call_id and not habits.call_id_form
        return result if as_it_is and habits.renders_results else as_user_text(result)
    if not habits.renders_results:
        return as_user_text(result)
    name = result.name if habits.unnamed_results else result.name or call.name
    return result if (call.id, name) == (result.call_id, result.name) else replace(result, call_id=call.id, name=name)


def as_user_text(result: Message) -> Message:
    return Message("user", f"<tool_response>\n{result.text}\n</tool_response>")


def _lay_out(turn: Message, results: Sequence[Result], habits: Habits) -> Iterator[Message]:
    if turn.calls and turn.text and turn.reasoning and not habits.reasoning_beside_both:
        turn = replace(turn, text=paragraphs(turn.reasoning, turn.text), reasoning="")
    if turn.calls and not habits.text_beside_calls and turn.text.strip():
        yield replace(turn, calls=())
        turn = Message("assistant", calls=turn.calls)
    answers = {at: result for result, at in results if at is not None}
    if habits.parallel_calls or len(turn.calls) < 2:
        yield turn
        yield from answers.values()
    else:
        for at, call in enumerate(turn.calls):
            yield Message("assistant", calls=[call]) if at else replace(turn, calls=[call])
            if at in answers:
                yield answers[at]
    yield from (result for result, at in results if at is None)
