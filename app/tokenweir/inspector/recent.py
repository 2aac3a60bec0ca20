"""The latest replies, which are kept in memory for the inspector where `recent_replies` asks for that."""

from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from tokenweir.codec import Codec
from tokenweir.generation.job import Job
from tokenweir.records import Record

MAX_IDS = 4_000_000  # in all the replies that are kept


@dataclass(frozen=True)
class RecentReply:
    """A record, with who may see it and what can read its ids."""

    record: Record
    owner: bytes
    codec: Codec


class RecentReplies:
    """The latest replies. Iteration gives the newest first."""

    def __init__(self) -> None:
        self._replies: deque[RecentReply] = deque()
        self._size = 0

    def __iter__(self) -> Iterator[RecentReply]:
        return reversed(self._replies)

    def add(self, records: Iterable[Record], job: Job) -> None:
        limit = job.settings.recent_replies
        for record in records:
            self._replies.append(RecentReply(record, job.request.owner, job.codec))
            self._size += record.size
        while len(self._replies) > limit or self._size > MAX_IDS:
            self._size -= self._replies.popleft().record.size
