"""The latest replies, which are kept in memory for the inspector where `recent_replies` asks for that."""

from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property

from tokenweir.codec import Codec
from tokenweir.decoding.events import Turn
from tokenweir.generation.results import Result
from tokenweir.inspector.prefixes import Outline, Parting, find_parting, kinship, outline_of, repeatable_ids
from tokenweir.records import Record

MAX_IDS = 4_000_000  # in all the replies that are kept


@dataclass(frozen=True, eq=False)
class RecentReply:
    """A record, with who may see it, what can read its ids, and what its prompt was made of."""

    record: Record
    owner: bytes
    codec: Codec
    turn: Turn
    outline: Outline | None  # None for a raw prompt
    repeatable: int  # how many of its ids the next prompt should repeat

    @cached_property
    def has_fault(self) -> bool:
        """Kept, since the list is asked for again and again."""
        return self.record.has_fault()

    def goes_by(self, wanted: str) -> bool:
        """Whether this is part of any id that a client was shown, or of the record's name."""
        known = self.record.id, self.record.response_id, self.record.name, *(call.id for call in self.turn.calls)
        return any(wanted in each for each in known)

    def parting_from(self, earlier: Iterable["RecentReply"]) -> Parting | None:
        """Where its prompt parts from the last one of its conversation, if that is among these, newest first."""
        if self.outline is None:
            return None
        asked = Outline(self.outline.messages[:-1], self.outline.tools, self.outline.settings)
        last = self._last_of_conversation(earlier, asked)
        if last is None or last.outline is None:
            return None
        last_ids = last.record.prompt_ids + last.record.output_ids[: last.repeatable]
        return find_parting(self.codec.vocabulary, last_ids, last.outline, self.record.prompt_ids, asked)

    def _last_of_conversation(self, earlier: Iterable["RecentReply"], asked: Outline) -> "RecentReply | None":
        """The one with most of this history. After an edit, memory knows only an older turn, so it just breaks ties."""
        record = self.record
        best = None
        best_rank = (0, True)
        for other in earlier:
            is_alike = other.owner == self.owner and other.record.model == record.model
            if other.outline and is_alike and other.record.session == record.session:
                rank = kinship(other.outline, asked), other.record.name == record.continues
                if rank > best_rank:
                    best = other
                    best_rank = rank
        return best


class RecentReplies:
    """The latest replies. Iteration gives the newest first."""

    def __init__(self) -> None:
        self._replies: deque[RecentReply] = deque()
        self._size = 0

    def __iter__(self) -> Iterator[RecentReply]:
        return reversed(self._replies)

    def add(self, records: Iterable[Record], result: Result) -> None:
        limit = result.job.settings.recent_replies
        if limit:
            for record in records:
                self._replies.append(_recent_reply(record, result))
                self._size += record.size
        while len(self._replies) > limit or self._size > MAX_IDS:
            self._size -= self._replies.popleft().record.size


def _recent_reply(record: Record, result: Result) -> RecentReply:
    job = result.job
    reply = result.replies[record.choice]
    outline = None
    if job.request.conversation:
        outline = outline_of(job.request.conversation, reply.turn)
    return RecentReply(record, job.request.owner, job.codec, reply.turn, outline, repeatable_ids(reply, job))
