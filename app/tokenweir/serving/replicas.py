"""The replicas of one model, and which of them a request should go to."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from hashlib import blake2b
from typing import Protocol

from tokenweir.codec import Codec
from tokenweir.config import ModelConfig
from tokenweir.errors import RequestError, UpstreamError
from tokenweir.upstream.interface import Upstream
from tokenweir.upstream.remote import ModelCard

# A conversation leaves its replica when that has more than SPILL_FACTOR × the idlest one's streams + SPILL_SLACK.
SPILL_FACTOR = 1.5
SPILL_SLACK = 8


class OpenLeg(Protocol):
    """A request that a replica is answering."""

    heard_at: float  # on the event loop's clock, when it last got a token; 0 before the first

    def interrupt(self, error: UpstreamError) -> None:
        """Give up on the replica, as if it had failed with this error."""


@dataclass(eq=False)
class Replica:
    label: str
    upstream: Upstream
    card: ModelCard | None = None  # as its server listed it when it was last examined
    is_healthy: bool = True
    is_suspect: bool = False  # a request failed on it since its last health check
    open_legs: set[OpenLeg] = field(default_factory=set)

    @property
    def streams(self) -> int:
        return len(self.open_legs)

    def note_failure(self) -> None:
        """A request has failed on it, so others are preferred until its next health check."""
        self.is_suspect = True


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


@dataclass(eq=False)
class ServedModel:
    name: str
    config: ModelConfig
    pool: Pool = field(default_factory=Pool)
    loaded_codec: Codec | None = None
    is_adapter: bool = False
    dormant_on: set[str] = field(default_factory=set)  # the servers that would load it if asked

    @property
    def codec(self) -> Codec:
        if self.loaded_codec is None:
            raise self.unavailable()
        return self.loaded_codec

    @property
    def can_be_served(self) -> bool:
        return self.pool.is_healthy or bool(self.dormant_on)

    @property
    def is_withdrawn(self) -> bool:
        """Only a server's list ever named it, and none does now."""
        return bool(self.config.upstreams) and not (self.config.name or self.pool.replicas or self.dormant_on)

    @property
    def context_length(self) -> int | None:
        return self.pool.context_length or (self.loaded_codec.files.context_length if self.loaded_codec else None)

    def unavailable(self) -> RequestError:
        message = f"{self.name} is still loading, or its model server is not ready; the gateway's log says which"
        return RequestError(message, status=503, code="model_unavailable")
