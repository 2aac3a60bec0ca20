"""Past calls and their results, reshaped into what a template can render."""

import hashlib
import re
from collections import defaultdict, deque
from collections.abc import Iterator, Mapping, Sequence
from itertools import chain, count, groupby

from msgspec.structs import replace

from tokenweir.decoding.events import ToolCall
from tokenweir.prompt.capabilities import SHORT_ID, TemplateCapabilities
from tokenweir.prompt.conversation import SYSTEM_ROLES, Message, paragraphs

ID_PARTS = {"hash": "[a-zA-Z0-9]{9}", "name": "(?P<name>.*)", "index": "[0-9]+"}


def fit_calls(messages: Sequence[Message], capabilities: TemplateCapabilities) -> list[Message]:
    if not _has_tool_use(messages):
        return list(messages)
    fitted: list[Message] = []
    ids = _CallIds(capabilities)
    for turn, results in _exchanges(messages):
        strays = results
        if turn and turn.calls:
            answers, strays = _pair(turn.calls, results)
            turn = ids.fit(turn)
            answers = {at: _as_answer(result, turn.calls[at], capabilities) for at, result in answers.items()}
            if not capabilities.shows_result_ids:  # then only its place ties a result to its call
                answers = dict(sorted(answers.items()))
            fitted += _lay_out(turn, answers, capabilities)
        elif turn:
            fitted.append(turn)
        fitted += [_as_stray(result, capabilities) for result in strays]
    return fitted


def fit_notes(messages: Sequence[Message], capabilities: TemplateCapabilities) -> list[Message]:
    """Put a system message from inside a tool loop into the result beside it, where it can have no turn of its own.

    As a user's message it would end the loop, and many templates would then drop the loop's reasoning.
    """
    if not _has_tool_use(messages):
        return list(messages)
    fitted: list[Message] = []
    for is_note, group in groupby(messages, key=lambda message: message.role in SYSTEM_ROLES):
        run = list(group)
        if not is_note and run[0].role == "tool":  # no note can stand between calls and their results
            start = len(fitted)
            while start and fitted[start - 1].role in SYSTEM_ROLES:
                start -= 1
            if start and (fitted[start - 1].calls or fitted[start - 1].role == "tool"):
                run[0] = replace(run[0], text=paragraphs(*(note.text for note in fitted[start:]), run[0].text))
                del fitted[start:]
        has_own_turn = all(message.role in capabilities.roles_in_tool_loop for message in run)
        if is_note and fitted and fitted[-1].role == "tool" and not has_own_turn:
            last = fitted[-1]
            fitted[-1] = replace(last, text=paragraphs(last.text, *(note.text for note in run)))
        else:
            fitted += run
    return fitted


def _has_tool_use(messages: Sequence[Message]) -> bool:
    return any(message.calls or message.role == "tool" for message in messages)


class _CallIds:
    """A new id depends only on the calls before it, so the next turn's prompt starts with the same tokens."""

    def __init__(self, capabilities: TemplateCapabilities) -> None:
        self._form, self._may_repeat = capabilities.call_id_form, capabilities.repeated_ids
        self._numbers = count()
        self._used: set[str] = set()

    def fit(self, turn: Message) -> Message:
        if self._may_repeat and not self._form:
            return turn
        return replace(turn, calls=[ToolCall(self._id_for(call), call.name, call.arguments) for call in turn.calls])

    def _id_for(self, call: ToolCall) -> str:
        number, call_id = next(self._numbers), call.id
        if not self._has_form(call) or (call_id in self._used and not self._may_repeat):
            digest = hashlib.sha256(str(number).encode()).hexdigest()[:9]
            call_id = (self._form or SHORT_ID).format(hash=digest, name=call.name, index=number)
        self._used.add(call_id)
        return call_id

    def _has_form(self, call: ToolCall) -> bool:
        if self._form is None:
            return True
        pattern = re.sub(r"\\{(\w+)\\}", lambda hole: ID_PARTS[hole[1]], re.escape(self._form))
        match = re.fullmatch(pattern, call.id)
        return match is not None and match.groupdict().get("name", call.name) == call.name


def _exchanges(messages: Sequence[Message]) -> list[tuple[Message | None, list[Message]]]:
    """Each message with the results that follow it. Results may also come before any message."""
    exchanges: list[tuple[Message | None, list[Message]]] = [(None, [])]
    for message in messages:
        if message.role == "tool":
            exchanges[-1][1].append(message)
        else:
            exchanges.append((message, []))
    return exchanges


def _pair(calls: Sequence[ToolCall], results: Sequence[Message]) -> tuple[dict[int, Message], list[Message]]:
    """The results that answer a call, by that call's position, and those that answer none."""
    if [call.id for call in calls] == [result.call_id for result in results]:
        return dict(enumerate(results)), []
    waiting: defaultdict[str | None, deque[int]] = defaultdict(deque)
    for position, call in enumerate(calls):
        waiting[call.id].append(position)
    # Ids are matched first, so that a result with no id takes only a call that no other result names.
    by_id: list[int | None] = []
    for result in results:
        if waiting[result.call_id]:
            by_id.append(waiting[result.call_id].popleft())
        else:
            by_id.append(None)
    unanswered = sorted(chain.from_iterable(waiting.values()), reverse=True)
    answers, strays = {}, []
    for result, at in zip(results, by_id, strict=True):
        if at is not None:
            answers[at] = result
        elif unanswered and not result.call_id:
            answers[unanswered.pop()] = result
        else:
            strays.append(result)
    return answers, strays


def _as_answer(result: Message, call: ToolCall, capabilities: TemplateCapabilities) -> Message:
    if not capabilities.renders_results:
        return as_user_text(result)
    name = result.name
    if not (name or capabilities.unnamed_results):
        name = call.name
    if (call.id, name) == (result.call_id, result.name):
        return result
    return replace(result, call_id=call.id, name=name)


def _as_stray(result: Message, capabilities: TemplateCapabilities) -> Message:
    # A template that is strict about ids or names would have none to write.
    lenient = (
        capabilities.renders_results
        and capabilities.stray_results
        and capabilities.unnamed_results
        and not capabilities.call_id_form
    )
    if lenient and result.call_id:
        return result
    return as_user_text(result)


def as_user_text(result: Message) -> Message:
    return Message("user", f"Tool result:\n{result.text}")


def _lay_out(turn: Message, answers: Mapping[int, Message], capabilities: TemplateCapabilities) -> Iterator[Message]:
    if turn.text and turn.reasoning and not capabilities.reasoning_beside_both:
        turn = replace(turn, text=paragraphs(turn.reasoning, turn.text), reasoning="")
    if not capabilities.text_beside_calls and turn.text.strip():
        yield replace(turn, calls=(), reasoning="")
        turn = replace(turn, text="")
    if capabilities.parallel_calls:
        yield turn
        yield from answers.values()
        return
    for at, call in enumerate(turn.calls):
        if at == 0:  # the text and the reasoning go with the first call
            yield replace(turn, calls=[call])
        else:
            yield Message("assistant", calls=[call])
        if at in answers:
            yield answers[at]
