"""A conversation, in the one shape that every API is read into."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Literal, TypeVar

from msgspec import Struct

from tokenweir.decoding.events import ToolCall
from tokenweir.memo import Memo
from tokenweir.model.images import Image

T = TypeVar("T")
Role = Literal["system", "developer", "user", "assistant", "tool"]
Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
Tool = Mapping[str, Any]  # {"type": "function", "function": {"name", ...}}, with the keys in the client's order
SYSTEM_ROLES = ("system", "developer")
_HINT_CHARACTERS = 48  # from the end of a message


class Anchor(Struct, frozen=True, array_like=True):
    """A prompt as its template rendered it. Where a later one starts with the same text, the reply to it follows."""

    length: int
    digest: bytes


class Spelling(Struct, frozen=True, array_like=True):
    """How the model itself wrote a turn."""

    after: Anchor
    items: bytes  # its ids, as `Ids` holds them, without the one that ended the turn
    length: int
    text: str  # of those ids


class Message(Struct, frozen=True):
    """One message. If it has images, `parts` has them among its texts, and `text` has a note in place of each."""

    role: Role
    text: str = ""
    reasoning: str = ""
    calls: Sequence[ToolCall] = ()  # their arguments need not be JSON: clients send cut-off calls back
    call_id: str | None = None  # the call that a tool message answers
    name: str | None = None
    parts: Sequence[str | Image] = ()
    added_tools: Sequence[Tool] = ()  # tools that are found or added at this message, and not in `Conversation.tools`
    is_recalled: bool = False  # it is a turn that the gateway remembers
    spelling: Spelling | None = None

    @property
    def characters(self) -> int:
        """About how much text it holds, without any images or tools."""
        count = len(self.text) + len(self.reasoning) + len(self.call_id or "") + len(self.name or "")
        count += sum(len(call.id) + len(call.name) + len(call.arguments) for call in self.calls)
        if self.spelling:
            count += len(self.spelling.text) + len(self.spelling.items)
        return count


class Conversation(Struct, frozen=True):
    """All that goes into a prompt."""

    messages: Sequence[Message]
    tools: Sequence[Tool] = ()
    template_kwargs: Mapping[str, Any] = {}
    effort: Effort | None = None
    # "reply" adds the generation prompt, "continue" leaves the last message open, and "closed" does neither.
    ending: Literal["reply", "continue", "closed"] = "reply"
    documents: Sequence[Any] = ()
    # Only conversations of one scope share cached ids: a hit is quick, which would tell what another client has sent.
    cache_scope: bytes = b""
    answer_schema: Mapping[str, Any] | None = None  # what the reply has to meet, if it is to be JSON

    @property
    def all_tools(self) -> list[Tool]:
        """The tools that the model may call, one for each name. A later definition replaces an earlier one."""
        added = (tool for message in self.messages for tool in message.added_tools)
        by_name = {tool["function"]["name"]: tool for tool in (*self.tools, *added)}
        return list(by_name.values())

    @property
    def images(self) -> list[Image]:
        return [part for message in self.messages for part in message.parts if isinstance(part, Image)]


def for_each_message(messages: Iterable[Message], work: Callable[[Message], T], memo: Memo[T], scope: bytes) -> list[T]:
    """What `work` gives for each message. It is not done again for one that an earlier request of this scope had."""
    results = []
    for message in messages:
        call_id = message.call_id
        if message.calls:
            call_id = message.calls[0].id
        hint = scope, message.role, call_id, len(message.reasoning), len(message.text), message.text[-_HINT_CHARACTERS:]
        result = memo.find(hint, message)
        if result is None:
            result = work(message)
            if not (message.parts or message.added_tools):  # which are rare, and may be large
                memo.keep(hint, message, result, message.characters)
        results.append(result)
    return results


def join_texts(texts: Iterable[str]) -> str:
    """Parts are separate passages, so a line break goes between two that would otherwise run together."""
    joined: list[str] = []
    for text in filter(None, texts):
        if joined and not (joined[-1][-1].isspace() or text[0].isspace()):
            joined.append("\n")
        joined.append(text)
    return "".join(joined)


def left_out(kind: str) -> str:
    """Chat pages send the whole history each time, so an old attachment must not end the conversation.

    The note gives no reason, since it also stands for an image that is damaged, misplaced or one too many.
    """
    return f"[{kind} left out]"


def paragraphs(*texts: str) -> str:
    return "\n\n".join(filter(None, texts))
