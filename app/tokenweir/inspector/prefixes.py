"""Lost prefixes: where a prompt parts from its conversation's last one, and why.

A server reads again all of a prompt from the first id that differs from what it has cached: the last prompt, and the
reply to it. The ids tell where that is. To tell why, each request leaves an `Outline`, with a digest of each thing that
its prompt was made of. If the ids part although no digest differs, the client changed nothing, and the template did.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from hashlib import blake2b
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from tokenweir.decoding.events import Turn
from tokenweir.generation.job import Job
from tokenweir.generation.results import ReplyResult
from tokenweir.memory.arguments import canonical_calls
from tokenweir.memory.keys import digest_of
from tokenweir.model.vocabulary import Vocabulary
from tokenweir.prompt.conversation import Conversation, Message

Cause = Literal["tools", "settings", "edit", "reasoning", "tokenizer", "template"]
_TOKENS_QUOTED = 12


# These two are dataclasses, so that pydantic can read them when the Chat view sends them back.
@dataclass(frozen=True, slots=True)
class MessageDigest:
    """What tells one message from another. Reasoning stands apart, since it may come and go."""

    role: str
    said: str
    reasoning: str


@dataclass(frozen=True, slots=True)
class Outline:
    """What a prompt was made of. Once it has been answered, the reply is its last message."""

    messages: list[MessageDigest]
    tools: str
    settings: str


class Parting(Struct, frozen=True):
    """Where a prompt stops repeating the last one and its reply."""

    position: int  # how many tokens the two share
    lost: int  # how many more the last one had
    was: str  # the text from there on
    now: str
    cause: Cause
    reason: str


def outline_of(conversation: Conversation, reply: Turn | None = None) -> Outline:
    messages = list(conversation.messages)
    if reply:
        messages.append(Message("assistant", reply.text, reply.reasoning, reply.calls))
    settings = conversation.template_kwargs, conversation.effort, conversation.documents, conversation.answer_schema
    return Outline(list(map(_digest_message, messages)), _digest(list(conversation.tools)), _digest(settings))


def _digest_message(message: Message) -> MessageDigest:
    if message.role == "assistant":  # a reply has no name, and some clients give it one as they send it back
        message = replace(message, name=None)
    said = digest_of(message), canonical_calls(message.calls)
    return MessageDigest(message.role, _digest(said), _digest(message.reasoning.strip()))


def _digest(value: object) -> str:
    return blake2b(repr(value).encode(), digest_size=8).hexdigest()


def repeatable_ids(reply: ReplyResult, job: Job) -> int:
    """How many of a reply's ids the next prompt should repeat.

    A template may end a past turn with another token than the model did. And a reply that was cut short may hold ids
    that the client never got, so none of those is expected.
    """
    if reply.outcome and reply.ids and reply.ids[-1] in job.codec.end_ids:
        return len(reply.ids) - 1
    return 0


def kinship(last: Outline, outline: Outline) -> int:
    """How many messages of an earlier request and its reply are in this history. It is 0 for another conversation's.

    A conversation goes on from a request if it holds the reply. If that was edited, it has at least grown longer.
    """
    history = {message.said for message in outline.messages if message.role not in ("system", "developer")}
    has_grown = (
        len(outline.messages) > len(last.messages) and outline.messages[len(last.messages) - 1].role == "assistant"
    )
    if has_grown or last.messages[-1].said in history:
        return len(history.intersection(message.said for message in last.messages))
    return 0


def find_parting(
    vocabulary: Vocabulary, last_ids: Sequence[int], last: Outline, ids: Sequence[int], outline: Outline
) -> Parting | None:
    """None if the prompt begins with all of `last_ids`."""
    position = 0
    for old, new in zip(last_ids, ids, strict=False):
        if old != new:
            break
        position += 1
    if position == len(last_ids):
        return None
    was = vocabulary.spell(last_ids[position : position + _TOKENS_QUOTED])
    now = vocabulary.spell(ids[position : position + _TOKENS_QUOTED])
    cause, reason = _why(last, outline, is_same_text=bool(now) and (was.startswith(now) or now.startswith(was)))
    return Parting(position, len(last_ids) - position, was, now, cause, reason)


def _why(last: Outline, outline: Outline, is_same_text: bool) -> tuple[Cause, str]:
    """Where several things have changed, the one that usually comes first in a prompt is named."""
    if outline.tools != last.tools:
        return "tools", "The tools have changed, or their order has."
    if outline.settings != last.settings:
        return (
            "settings",
            "The reasoning effort, the template's arguments, the documents or the answer's schema changed.",
        )
    pairs = list(enumerate(zip(last.messages, outline.messages, strict=False), 1))
    for number, (old, new) in pairs:
        if old.said != new.said:
            return "edit", f"The history was edited: message {number} ({new.role}) is not what it was."
    if len(outline.messages) < len(last.messages):
        return "edit", f"The history was edited: it now ends at message {len(outline.messages)}."
    for number, (old, new) in pairs:
        if old.reasoning != new.reasoning:
            return "reasoning", f"The client left out or changed the reasoning of message {number}."
    if is_same_text:
        return "tokenizer", "The text is the same, but it was cut into other tokens."
    return "template", "The client changed nothing: the template writes an earlier turn differently now."
