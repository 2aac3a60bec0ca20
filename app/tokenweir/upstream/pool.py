"""The replicas of one model, and which of them a request should go to."""

from collections.abc import Mapping
from dataclasses import dataclass
from hashlib import blake2b

from tokenweir.upstream.interface import Upstream
from tokenweir.upstream.remote import ModelCard

# A conversation leaves its replica when that has more than SPILL_FACTOR × the idlest one's streams + SPILL_SLACK.
SPILL_FACTOR = 1.5
SPILL_SLACK = 8


@dataclass(eq=False)
class Replica:
    label: str
    upstream: Upstream
    card: ModelCard | None = None  # as its server listed it when it was last examined
    is_healthy: bool = True
    is_suspect: bool = False  # a request failed on it since its last health check
    streams: int = 0


class Pool:
    def __init__(self) -> None:
        self.replicas: dict[str, Replica] = {}

    @property
    def is_healthy(self) -> bool:
        return any(replica.is_healthy for replica in self.replicas.values())

    @property
    def context_length(self) -> int | None:
        """The shortest, since a reply may have to move to any replica."""
        return min(filter(None, (replica.upstream.context_length for replica in self.replicas.values())), default=None)

    def choose(self, affinity: bytes, failures: Mapping[Replica, int] = {}) -> Replica | None:
        """Rendezvous hashing: every gateway picks the same replica for a key, and losing one moves only its keys."""
        replicas = list(self.replicas.values())
        if len(replicas) <= 1:
            return replicas[0] if replicas else None

        def doubt(replica: Replica) -> tuple[int, bool, bool]:
            is_out = not replica.is_healthy
            return failures.get(replica, 0) + is_out, is_out, replica.is_suspect

        least_doubt = min(map(doubt, replicas))
        best = [replica for replica in replicas if doubt(replica) == least_doubt]
        busy = SPILL_FACTOR * min(replica.streams for replica in best) + SPILL_SLACK
        free = (replica for replica in best if replica.streams <= busy)
        return max(free, key=lambda replica: blake2b(affinity + replica.label.encode(), digest_size=8).digest())
