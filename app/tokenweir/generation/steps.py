"""What generation hands on: steps to an API's encoder, and a summary of each reply to the exchange."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

from msgspec import Struct

from tokenweir.decoding.decoder import Decoder
from tokenweir.decoding.events import CallOutcome, Event, FinishReason
from tokenweir.upstream.interface import TokenLogprobs

Scored = tuple[int, TokenLogprobs]  # an id, and its logprobs


MendKind = Literal["name", "key", "value", "missing", "syntax", "reading"]


class Mend(Struct, frozen=True):
    """A place where the model's output broke a promise to the client, and was put right."""

    kind: MendKind
    reason: str  # for a person; it may quote the output, so it stays out of logs and metrics
    position: int  # how many of the reply's ids come before it
    taken_back: Sequence[int]


class Outcome(Struct, frozen=True):
    """How a reply ended."""

    finish_reason: FinishReason
    stop_reason: str | int | None  # the client's stop that ended the reply
    reasoning_tokens: int
    calls: Sequence[CallOutcome]
    unknown_ids: int


@dataclass(slots=True)
class Origin:
    """How a reply's ids came about, for the token view and the records. It changes as the reply goes on."""

    decoder: Decoder
    ids: list[int]  # all so far, even those that may be taken back
    revision: int = 0  # how often some have been
    is_exact: bool = True  # those that the gateway did not write are the very ids that were sampled
    written: set[int] = field(default_factory=set)  # the positions of the ids that the gateway wrote
    mends: list[Mend] = field(default_factory=list)


class Step(Struct, gc=False):
    """What one read from the upstream added to one reply."""

    choice: int
    events: list[Event]
    ids: list[int]
    logprobs: list[list[Scored]] | None = None  # for each event, the text tokens whose last visible byte it holds
    outcome: Outcome | None = None  # on a reply's last step
    origin: Origin | None = None  # where the request's `id_report` is "live"

    def extend(self, later: "Step") -> None:
        self.events += later.events
        self.ids += later.ids
        self.outcome = later.outcome
        if later.logprobs:
            self.logprobs = self.logprobs or []
            self.logprobs += later.logprobs


class Attempt(Struct, frozen=True):
    """One request to a replica. Its times are on the monotonic clock."""

    replica: str  # its label
    started_at: float
    ended_at: float
    failure: str | None  # fit for a log


class ReplySummary(Struct, frozen=True):
    """All that is known of one reply, so far, for the log, the metrics and whatever else keeps account."""

    outcome: Outcome | None  # None unless it reached its end
    ids: Sequence[int]  # those that the client's reply is made of, with the id that ended it
    logprobs: Sequence[TokenLogprobs]  # one for each id, where they were asked for
    origin: Origin
    first_token_at: float | None
    failovers: int
    attempts: Sequence[Attempt] = ()
    loops: int = 0  # repetitions that `loop_limit` ended


class Usage(Struct, frozen=True):
    """A request's token counts."""

    prompt_tokens: int
    completion_tokens: int
    reasoning_tokens: int
    cached_tokens: int
