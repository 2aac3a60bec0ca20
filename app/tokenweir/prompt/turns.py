"""Roles and their order, reshaped into what a template allows. Text moves as little as it can, and none is lost."""

from collections.abc import Sequence
from itertools import takewhile

from msgspec.structs import replace

from tokenweir.prompt.conversation import Message, paragraphs
from tokenweir.prompt.habits import Habits, Kind

# Said in place of a turn that the template insists on. Some templates refuse an empty one.
USER_FILLER = Message("user", "Continue.")
ASSISTANT_FILLER = Message("assistant", "Understood.")

SYSTEM_ROLES = ("system", "developer")


def fit_system(messages: Sequence[Message], habits: Habits) -> list[Message]:
    if not habits.developer_role:
        messages = [replace(message, role="system") if message.role == "developer" else message for message in messages]
    head = _leading_system(messages)
    rest = list(messages[len(head) :])
    if not habits.late_system:  # it stays in its place: moved to the top, it would change the cached prefix
        rest = [Message("user", message.text) if message.role == "system" else message for message in rest]
    ends_with_user = bool(rest) and rest[-1].role == "user"
    if head and not (habits.system_role and (habits.system_in_tool_loop or ends_with_user)):
        opening = rest[:1] if rest and rest[0].role == "user" else []
        return [replace(_merged(head + opening), role="user"), *rest[len(opening) :]]
    if not habits.repeated_system and sum(message.role == "system" for message in head) > 1:
        head = [_merged(head)]
    return head + rest


def fit_order(messages: Sequence[Message], habits: Habits) -> list[Message]:
    if not habits.empty_messages:
        messages = [message for message in messages if message.text or message.calls or message.role == "tool"]
    if not messages or not (habits.without_user or any(message.role == "user" for message in messages)):
        head = _leading_system(messages)
        messages = [*head, USER_FILLER, *messages[len(head) :]]
    if not habits.refused_steps:
        return list(messages)
    turns: list[list[Message]] = []  # the messages of one turn are merged
    previous: Kind = "start"
    for message in messages:
        kind = _kind(message)
        if kind and (previous, kind) in habits.refused_steps:
            if turns and turns[-1][-1].role == message.role and _can_merge(previous, kind, habits):
                turns[-1].append(message)
                previous = kind
                continue
            turns.append([ASSISTANT_FILLER if kind == "user" else USER_FILLER])
        turns.append([message])
        previous = kind or previous
    return [_merged(turn) for turn in turns]


def with_system_text(messages: Sequence[Message], text: str) -> list[Message]:
    if messages and messages[0].role in SYSTEM_ROLES:
        return [replace(messages[0], text=paragraphs(messages[0].text, text)), *messages[1:]]
    return [Message("system", text), *messages]


def _leading_system(messages: Sequence[Message]) -> list[Message]:
    return list(takewhile(lambda message: message.role in SYSTEM_ROLES, messages))


def _kind(message: Message) -> Kind | None:
    match message.role:
        case "user":
            return "user"
        case "tool":
            return "result"
        case "assistant":
            return "calls" if message.calls else "answer"
    return None


def _can_merge(previous: Kind, kind: Kind, habits: Habits) -> bool:
    if (previous, kind) == ("answer", "calls"):
        return habits.text_beside_calls and habits.reasoning_beside_both
    return previous == kind != "calls"


def _merged(messages: Sequence[Message]) -> Message:
    if len(messages) == 1:
        return messages[0]
    text = paragraphs(*(message.text for message in messages))
    return replace(messages[-1], text=text, reasoning=paragraphs(*(message.reasoning for message in messages)))
