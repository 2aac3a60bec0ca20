"""The moves that a plan can make, and the result of each. The plan yields a move, and is sent its result."""

from collections.abc import Callable, Generator, Sequence
from typing import Any, TypeVar

from msgspec import Struct

from tokenweir.errors import RequestError
from tokenweir.generation.checks import Check, Refuse
from tokenweir.routing.failover import Lost
from tokenweir.upstream.interface import Constraint, JsonSchema

T = TypeVar("T")


class Run(Struct, frozen=True):
    """Have the model go on with the reply. The result is a `RunEnd`."""

    check: Check | None = None
    until: Callable[[], bool] | None = None  # asked after each token
    constraint: Constraint | None = None


class Ended(Struct, frozen=True):
    """The model ended its turn, or a client's stop did."""


class Halted(Struct, frozen=True):
    """The leg has brought all that was wanted of it."""


class Looped(Struct, frozen=True):
    """The model repeats itself."""


class ConstraintRejected(Struct, frozen=True):
    """The server would not take the constraint."""

    cause: str


# A plan hears of `Lost` only inside a constraint, since a server's grammar cannot resume.
RunEnd = Ended | Halted | Refuse | Looped | Lost | ConstraintRejected


class Write(Struct, frozen=True):
    """Put text of our own in place of the ids from position `at` on. The result is `Written`.

    The text comes in fragments. In one that is `Plain`, the spelling of a control token stays text.
    """

    text: Sequence[str]
    at: int
    check: Check | None = None


class Written(Struct, frozen=True):
    """What a `Write` changed."""

    position: int  # of the first id that is new
    taken_back: Sequence[int]
    refusal: Refuse | None


class Pick(Struct, frozen=True):
    """On a side leg, have the model go on from `lead` with one of some choices. The result is the index of that one.

    `lead` and `at` are as in a `Write`, but the reply stays as it is.
    """

    lead: Sequence[str]
    at: int
    choices: Sequence[str]


class Ask(Struct, frozen=True):
    """On a side leg, have the model write a JSON value after `lead`.

    The result is the value's text, `ConstraintRejected`, or None if the model wrote none within `max_tokens`.
    """

    lead: Sequence[str]
    at: int
    constraint: JsonSchema | None
    temperature: float | None = None  # in place of the request's
    max_tokens: int | None = None


Move = Run | Write | Pick | Ask
Moves = Generator[Move, Any, T]


class CutOffError(Exception):
    """The reply cannot be completed within its limits, and ends as `length`."""


class BrokenPromiseError(RequestError):
    """The output cannot be made to meet what the client required of it."""

    def __init__(self, reason: str) -> None:
        super().__init__(reason, status=502, code="upstream_error")


class IgnoredConstraintError(BrokenPromiseError):
    """A server's output did not meet the constraint that it was sent."""

    def __init__(self, detail: str = "") -> None:
        reason = "the model server ignored a constraint on its output"
        if detail:
            reason += f" ({detail})"
        super().__init__(reason)
