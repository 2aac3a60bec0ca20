"""What the gateway asks of a model server, and what it gets back."""

from collections.abc import AsyncGenerator, Callable, Mapping, Sequence
from typing import Any, Literal, Protocol, TypeVar

from msgspec import Struct

from tokenweir.model.images import ImageSlot, Vision

T = TypeVar("T")
UNKNOWN_LOGPROB = -9999.0


class Sampling(Struct, frozen=True):
    """How tokens are chosen.

    The defaults leave the model's distribution as it is. Adapters send them all, since servers' defaults differ.
    """

    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    seed: int | None = None
    logit_bias: Mapping[int, float] = {}
    ignore_eos: bool = False
    min_tokens: int = 0
    # Fields that only some servers know, by their name in the request. See `Upstream.extensions`.
    extensions: Mapping[str, Any] = {}
    own_fields: Mapping[str, Any] = {}  # the same, but a server that lacks one is asked without it

    @property
    def common_fields(self) -> dict[str, float]:
        """Those that every server takes under these names."""
        names = ("temperature", "top_p", "min_p", "presence_penalty", "frequency_penalty")
        return {name: getattr(self, name) for name in names}


class JsonSchema(Struct, frozen=True):
    """A constraint: the output is JSON that meets this schema."""

    schema: Mapping[str, Any]


class OneOf(Struct, frozen=True):
    """A constraint: the output is one of these texts."""

    choices: Sequence[str]


class Native(Struct, frozen=True):
    """A client's constraint in one server's own terms. Only an upstream that lists `field` as an extension gets it."""

    field: str
    value: Any


Constraint = JsonSchema | OneOf | Native


class Leg(Struct, frozen=True):
    """One request to an upstream."""

    prompt: Sequence[int]
    max_tokens: int
    sampling: Sampling = Sampling()
    stop_ids: frozenset[int] = frozenset()
    constraint: Constraint | None = None
    top_logprobs: int | None = None  # None asks for no logprobs at all
    images: Sequence[ImageSlot] = ()
    headers: Mapping[str, str] = {}  # for tracing
    may_be_halted: bool = False  # so its usage is wanted before its end, if the server can tell it
    greedy: Callable[[], bool] | None = None  # asked before each token, by an engine that runs in this process


class TokenLogprobs(Struct, frozen=True):
    """How likely a token was, and its rivals."""

    logprob: float = UNKNOWN_LOGPROB
    top: Sequence[tuple[int, float]] = ()  # ids and their logprobs, likeliest first


def known(logprob: float | None) -> float:
    """A logprob from a server. JSON has no minus infinity, so servers write null."""
    return UNKNOWN_LOGPROB if logprob is None else logprob


class Batch(Struct, gc=False):
    """What one read from the upstream brought. On a `stop`, the id that ended the leg is among the ids."""

    ids: list[int]
    logprobs: list[TokenLogprobs] | None = None  # one for each id
    finish: Literal["stop", "length"] | None = None
    cached_tokens: int | None = None  # None until the server tells
    prompt_tokens: int | None = None  # the server's own count, which only images make differ from ours
    is_exact: bool = True  # if not, some ids are only a spelling of the text that the server sent
    uncounted_tokens: int = 0  # generated but not among the ids, and with no text to show


class Upstream(Protocol):
    """One model on one server."""

    @property
    def kind(self) -> str: ...

    @property
    def context_length(self) -> int | None: ...

    @property
    def extensions(self) -> frozenset[str]:
        """The optional request fields that it honours: `min_tokens`, and keys of `Sampling.extensions`."""

    @property
    def constraint_advice(self) -> str:
        """What its operator can do, should it ignore a constraint."""

    @property
    def vision(self) -> Vision: ...

    async def score(self, prompt: Sequence[int], count: int, salt: str | None) -> list[TokenLogprobs]:
        """The logprobs of each of a prompt's ids. Only an upstream with the extension `prompt_logprobs` is asked."""

    def needs_whole_characters(self, leg: Leg) -> bool:
        """Whether it would fail if this leg's prompt ended inside a character."""

    def generate(self, leg: Leg, take: Callable[[Batch], T | None]) -> AsyncGenerator[T, None]:
        """Hand each batch to `take` as it arrives, up to one with a `finish`.

        While `take` returns None, no task is woken. Anything else that it returns is yielded, and nothing more is
        read until the generator is resumed. Closing the generator cancels the work.

        Raises `UpstreamError` if another attempt may succeed, and a plain `RequestError` if not.
        """
