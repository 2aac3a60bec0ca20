"""What the gateway asks of a model server, and what it gets back."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, Protocol, TypeVar

from msgspec import Struct, field

from tokenweir.model.images import ImageSlot, Vision
from tokenweir.upstream.sampling import Sampling

T = TypeVar("T")
UNKNOWN_LOGPROB = -9999.0


class JsonSchema(Struct, frozen=True):
    """A constraint: the output is JSON that meets this schema."""

    schema: Mapping[str, Any]


class OneOf(Struct, frozen=True):
    """A constraint: the output is one of these texts."""

    choices: Sequence[str]


class Native(Struct, frozen=True):
    """A client's constraint in one server's own terms. Only an upstream with `field` as a feature gets it."""

    field: str
    value: Any


Constraint = JsonSchema | OneOf | Native


class Leg(Struct, frozen=True):
    """What is asked of an upstream in one request."""

    prompt: Sequence[int]
    max_tokens: int
    sampling: Sampling = field(default_factory=Sampling)
    stop_ids: frozenset[int] = frozenset()
    constraint: Constraint | None = None
    top_logprobs: int | None = None  # None asks for no logprobs at all
    images: Sequence[ImageSlot] = ()
    headers: Mapping[str, str] = {}  # the client's own, and those that give a router the conversation's key
    rank: int | None = None  # of a server with several data-parallel ranks
    has_own_limit: bool = True  # if not, nobody has set one, and `max_tokens` is only what there is room for
    is_failover: bool = False  # so no server may load a model for it
    may_be_halted: bool = False  # so its usage is wanted before its end, if the server can tell it
    greedy: Callable[[], bool] | None = None  # asked before each token, by an engine that runs in this process


class TokenLogprobs(Struct, frozen=True):
    """How likely a token was, and its rivals."""

    logprob: float = UNKNOWN_LOGPROB
    top: Sequence[tuple[int, float]] = ()  # ids and their logprobs, likeliest first


ScoredToken = tuple[int, TokenLogprobs]  # an id, and its logprobs


def known(logprob: float | None) -> float:
    """A logprob from a server. JSON has no minus infinity, so servers write null."""
    if logprob is None:
        return UNKNOWN_LOGPROB
    return logprob


class Batch(Struct, gc=False):
    """What one read from the upstream brought. On a `stop`, the id that ended the leg is among the ids."""

    ids: list[int]
    logprobs: list[TokenLogprobs] | None = None  # one for each id
    finish: Literal["stop", "length"] | None = None
    cached_tokens: int | None = None  # None until the server tells
    prompt_tokens: int | None = None  # the server's own count, which only images make differ from ours
    is_exact: bool = True  # if not, some ids are only a spelling of the text that the server sent
    uncounted_tokens: int = 0  # generated but not among the ids, and with no text to show
    weight_version: str | None = None  # of the model, where the server names one


class ShortWay(Protocol):
    """A way to the client for an id that comes alone."""

    def send(self, token: int) -> bool:
        """Return False if this id has to come in a batch."""


class LegRequest(Protocol):
    """The request that carries one leg. It is sent by the first `read`, and has to be closed."""

    async def read(self, take: Callable[[Batch], T | None], lane: ShortWay | None = None) -> T | None:
        """Hand each batch to `take` as it arrives, until that returns something, which is then returned.

        No task is woken in between, and nothing is read between two calls. The result is None once the batch with the
        `finish` has been taken. Raises `UpstreamError` if another attempt may succeed, and a plain `RequestError` if
        not.

        An id that comes alone, with no other news, may go to the `lane` first. If that sends it, it is in no batch.
        """

    async def halt(self) -> None:
        """No more is wanted. Return once another request could find this one's prompt in the server's cache."""

    def close(self) -> None:
        """Cancel whatever work is left."""


class Upstream(Protocol):
    """One model on one server."""

    @property
    def kind(self) -> str: ...

    @property
    def context_length(self) -> int | None: ...

    @property
    def features(self) -> frozenset[str]:
        """What it can do beyond sampling: `prompt_logprobs`, and the fields of the `Native` constraints it knows."""

    @property
    def dropped_fields(self) -> frozenset[str]:
        """The sampling fields that its kind of server has, but that a router in between would not pass on."""

    @property
    def sampling_defaults(self) -> Mapping[str, Any]:
        """What it uses for the sampling fields that a leg leaves out, as far as that is known."""

    @property
    def default_max_tokens(self) -> int | None:
        """The limit for a request that sets none."""

    @property
    def ranks(self) -> int:
        """How many data-parallel ranks it has, each with a prefix cache of its own."""

    @property
    def constraint_advice(self) -> str:
        """What its operator can do, should it ignore a constraint."""

    @property
    def vision(self) -> Vision: ...

    async def score(self, prompt: Sequence[int], count: int, salt: str | None) -> list[TokenLogprobs]:
        """The logprobs of each of a prompt's ids. Only an upstream with the feature `prompt_logprobs` is asked."""

    async def is_awake(self) -> bool:
        """Whether it has the model in memory. To ask does not wake it."""

    def needs_whole_characters(self, leg: Leg) -> bool:
        """Whether it would fail if this leg's prompt ended inside a character."""

    def request(self, leg: Leg) -> LegRequest: ...
