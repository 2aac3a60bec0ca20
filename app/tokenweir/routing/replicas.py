"""A model's replicas, the state of each, and which of them a request should go to."""

import asyncio
import logging
from collections import Counter, OrderedDict
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from hashlib import blake2b
from typing import Literal, Protocol

from msgspec import Struct

from tokenweir.codec import Codec
from tokenweir.config import ModelConfig
from tokenweir.errors import RequestError, UpstreamError
from tokenweir.model.ids import Ids
from tokenweir.model.images import Vision
from tokenweir.routing.activity import Activity, activity_at
from tokenweir.upstream.interface import Upstream
from tokenweir.upstream.remote import Eviction, Relay

log = logging.getLogger(__name__)

# A request passes over a replica that has more than SPILL_FACTOR × the idlest one's streams, plus some slack. A
# conversation that has its cache there puts up with much more, since to move is to have all of it read again.
SPILL_FACTOR = 1.5
SPILL_SLACK = 8
HOME_SLACK = 32
OPENINGS_COUNTED = 1024

# A server that was out of sight may have come back with another model, so only the first two states get requests.
State = Literal[
    "healthy",
    "unhealthy",  # it still lists the model, but its health check fails. It is asked only if no other can be
    "suspect",  # a request failed on it, and it is about to be examined again
    "loading",  # it is being examined: the model's files are loaded, and its tokenizer is compared
    "dormant",  # to examine it would make the server load the model, so that waits for a request
    "down",  # the server cannot be reached
    "failed",  # the model's files cannot be loaded, or are not the server's
]
_USABLE: tuple[State, ...] = ("healthy", "unhealthy")


class Preference(Struct, frozen=True):
    """What draws a request to one replica rather than another."""

    affinity: bytes = b""  # equal for requests that are likely to share a prefix
    home: str | None = None  # the label of the replica that answered its conversation last
    is_new: bool = False  # it opens a conversation, which memory will keep wherever it lands
    prompt: Ids | None = None


class OpenLeg(Protocol):
    """A request that a replica is answering."""

    rank: int | None

    @property
    def heard_at(self) -> float:
        """When it last got a token, on the monotonic clock."""

    def interrupt(self, error: UpstreamError) -> None:
        """Give up on the replica, as if it had failed with this error."""


class Watch(Protocol):
    """What keeps the replicas on one server up to date."""

    is_on_demand: bool  # the server is checked only when a request needs it

    def hurry(self) -> None:
        """Check the server now."""

    async def check(self, wanted: "ServedModel", eviction: Eviction) -> None:
        """Check the server now, and wait until this model's replica on it has been examined."""


@dataclass(eq=False)
class Replica:
    """One model on one server. Its `upstream` and `codec` are those of its last examination."""

    label: str
    watch: Watch | None = None  # the embedded engine needs none
    state: State = "loading"
    upstream: Upstream | None = None
    codec: Codec | None = None
    relay: Relay | None = None  # a model that only embeds has nothing else
    prompt_difference: str | None = None  # where our prompts part from the server's own, if they do
    aliases: tuple[str, ...] = ()  # its other names on its server
    is_doubted: bool = False  # it has turned a request away or fallen silent, which a health check may not show
    open_legs: set[OpenLeg] = field(default_factory=set)

    @cached_property
    def activity(self) -> Activity:
        return activity_at(self.label)

    @property
    def streams(self) -> int:
        return len(self.open_legs)

    @property
    def is_healthy(self) -> bool:
        return self.state in ("healthy", "suspect")

    def serves(self, codec: Codec | None) -> bool:
        """Servers that differ only in their templates or switches take each other's prompts."""
        if codec is None or codec is self.codec:
            return True
        return self.codec is not None and self.codec.untuned is codec.untuned

    def rank_for(self, affinity: bytes) -> int | None:
        """The data-parallel rank that a conversation stays on, unless that is far busier than another."""
        if self.upstream is None or self.upstream.ranks == 1:
            return None
        streams = Counter(leg.rank for leg in self.open_legs)
        ranks = range(self.upstream.ranks)
        busy = SPILL_FACTOR * min(streams[rank] for rank in ranks) + SPILL_SLACK
        free = (rank for rank in ranks if streams[rank] <= busy)
        return max(free, key=lambda rank: _weight(affinity, f"rank {rank}"))

    def note_failure(self, error: UpstreamError) -> None:
        log.warning("%s failed a request: %s", self.label, error.summary)
        if self.watch and error.status in (503, 504) and not self.is_doubted:
            self.is_doubted = True
            self.watch.hurry()
        if error.status not in (429, 503):  # one that is only full needs no examination
            self.examine_again()

    def examine_again(self) -> None:
        if self.watch and self.state in _USABLE:
            self.state = "suspect"
            self.watch.hurry()


@dataclass(eq=False)
class ServedModel:
    """A name that clients can ask for. During a rolling update, its replicas serve different models."""

    name: str
    config: ModelConfig
    watches: list[Watch]  # of all the servers that may have it
    replicas: list[Replica] = field(default_factory=list)
    is_adapter: bool = False
    # For the latest openings, how many conversations have begun with each on each replica.
    _starts: OrderedDict[bytes, Counter[str]] = field(default_factory=OrderedDict)

    @property
    def codec(self) -> Codec | None:
        """The one that new requests get: that of the most replicas in service."""
        if len(self.replicas) == 1:
            return self.replicas[0].codec
        votes: Counter[Codec] = Counter()
        for replica in self.replicas:
            if replica.codec:
                votes[replica.codec] += {"healthy": 1000, "suspect": 1000, "unhealthy": 1}.get(replica.state, 0)
        models: Counter[Codec] = Counter()
        for codec, count in votes.items():
            models[codec.untuned] += count
        # In a tie, a server that is tuned wins over one that may only have kept its tuning to itself.
        return max(
            votes, key=lambda codec: (models[codec.untuned], votes[codec], codec is not codec.untuned), default=None
        )

    @property
    def can_be_served(self) -> bool:
        if any(watch.is_on_demand for watch in self.watches):
            return True
        return any(replica.is_healthy or replica.state == "dormant" for replica in self.replicas)

    @property
    def is_withdrawn(self) -> bool:
        """Whether only a server's list ever named it, and none does now."""
        return bool(self.config.upstreams) and not (self.config.name or self.replicas)

    @property
    def context_length(self) -> int | None:
        codec = self.codec
        if codec is None:
            return None
        return Pool(self, codec).context_length

    @property
    def default_max_tokens(self) -> int | None:
        codec = self.codec
        if codec is None:
            return None
        return Pool(self, codec).default_max_tokens

    @property
    def takes_images(self) -> bool:
        codec = self.codec
        return codec is not None and Pool(self, codec).vision.limit > 0

    def pool(self) -> "Pool":
        codec = self.codec
        if codec is None and self.has_usable_replica():
            raise RequestError(f"{self.name} only embeds or reranks: it has no chat template", param="model")
        if codec is None:
            raise self.unavailable()
        return Pool(self, codec)

    def candidates(self, codec: Codec | None) -> list[Replica]:
        """Those that can be used, or probably will be in a moment."""
        states = (*_USABLE, "suspect")
        return [replica for replica in self.replicas if replica.serves(codec) and replica.state in states]

    async def choose(
        self, codec: Codec | None, preference: Preference, failures: Mapping[Replica | None, int]
    ) -> Replica:
        replicas = [replica for replica in self.candidates(codec) if replica.state != "suspect"]
        if not replicas:
            await self.wake(codec, failures)
            replicas = self.candidates(codec)  # one that is suspect again has only just been examined
        if not replicas:
            raise UpstreamError("no model server is available for this model", status=503)
        if not preference.is_new or len(replicas) == 1:
            return best_replica(replicas, preference.affinity, failures, preference.home)
        starts = self._starts.setdefault(preference.affinity, Counter())
        self._starts.move_to_end(preference.affinity)
        if len(self._starts) > OPENINGS_COUNTED:
            self._starts.popitem(last=False)
        replica = best_replica(replicas, preference.affinity, failures, starts=starts)
        starts[replica.label] += 1
        return replica

    def has_usable_replica(self, codec: Codec | None = None) -> bool:
        return any(replica.state in _USABLE and replica.serves(codec) for replica in self.replicas)

    async def wake(self, codec: Codec | None = None, failed: Collection[Replica | None] = ()) -> None:
        """Have its servers checked now. Return once a replica can be used, or none is left to hope for.

        A server that would have to unload another model is asked last, and never in place of one that has `failed`.
        While one of this model's servers is down, its requests displace only models that are idle.
        """
        await self._check_all(codec)
        eviction: Eviction = "any"
        if any(replica.state == "down" for replica in self.replicas):
            eviction = "idle"
        for replica in list(self.replicas):
            is_failover = any(other not in (None, replica) for other in failed)
            if replica.watch and replica.state == "dormant" and not (is_failover or self.has_usable_replica(codec)):
                await replica.watch.check(self, eviction)

    async def _check_all(self, codec: Codec | None) -> None:
        checks = [asyncio.ensure_future(watch.check(self, "none")) for watch in self.watches]
        try:
            for check in asyncio.as_completed(checks):
                await check
                if self.has_usable_replica(codec):
                    return
        finally:
            for check in checks:
                check.cancel()

    def unavailable(self) -> RequestError:
        message = f"{self.name} is still loading, or its model server is not ready; the gateway's log says which"
        return RequestError(message, status=503, code="model_unavailable")


class Pool(Struct, frozen=True):
    """The replicas of a model that take a codec's ids. A reply moves only among these."""

    model: ServedModel
    codec: Codec

    @property
    def context_length(self) -> int | None:
        """The shortest, since a reply may have to move to any replica."""
        lengths = [upstream.context_length for upstream in self.upstreams()]
        return min(filter(None, lengths), default=self.codec.files.context_length)

    @property
    def default_max_tokens(self) -> int | None:
        return min(filter(None, (upstream.default_max_tokens for upstream in self.upstreams())), default=None)

    def upstreams(self) -> list[Upstream]:
        replicas = tuple(self.model.replicas)  # a worker thread may be asking
        return [replica.upstream for replica in replicas if replica.serves(self.codec) and replica.upstream]

    @property
    def vision(self) -> Vision:
        """What all its replicas can do."""
        visions = [upstream.vision for upstream in self.upstreams()]
        if not visions:
            return Vision()
        for vision in visions:
            if vision.refusal:
                return vision
        if self.codec.image_placeholder is None and any(vision.needs_placeholder for vision in visions):
            return Vision("the model's template has no place for one, so set its `image_placeholder` in the config")
        return Vision(None, min(self.model.config.max_images, *(vision.limit for vision in visions)))


def best_replica(
    replicas: list[Replica],
    affinity: bytes,
    failures: Mapping[Replica | None, int],
    home: str | None = None,
    starts: Mapping[str, int] = {},
) -> Replica:
    """A conversation's home, or else by rendezvous hashing: all gateways pick one replica for a key, and losing one
    moves only its keys. `starts` counts the conversations with this opening on each, so that many of them spread out.
    """
    if len(replicas) == 1:
        return replicas[0]

    def doubt(replica: Replica) -> tuple[int, bool]:
        is_out = replica.state != "healthy"
        return failures.get(replica, 0) + is_out, is_out

    least_doubt = min(map(doubt, replicas))
    best = [replica for replica in replicas if doubt(replica) == least_doubt]
    busy = SPILL_FACTOR * min(replica.streams for replica in best)
    for replica in best:
        if replica.label == home and replica.streams <= busy + HOME_SLACK:
            return replica
    free = [replica for replica in best if replica.streams <= busy + SPILL_SLACK]
    crowded = min(starts.get(replica.label, 0) for replica in free) + SPILL_SLACK
    free = [replica for replica in free if starts.get(replica.label, 0) < crowded]
    return max(free, key=lambda replica: _weight(affinity, replica.label))


def _weight(affinity: bytes, label: str) -> bytes:
    return blake2b(affinity + label.encode(), digest_size=8).digest()
