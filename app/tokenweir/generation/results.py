"""What generation hands on: a step whenever a reply has grown, and one frozen result at the end."""

from collections.abc import Sequence
from typing import Literal, Protocol

from msgspec import Struct

from tokenweir.decoding.decoder import Decoder, DecoderSetup, Slip
from tokenweir.decoding.events import CallArguments, CallOutcome, Event, FinishReason, Reasoning, Text, Turn
from tokenweir.decoding.readings import PlainReading
from tokenweir.generation.job import Job
from tokenweir.routing.failover import Attempt
from tokenweir.routing.replicas import Replica
from tokenweir.upstream.interface import ScoredToken, TokenLogprobs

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


class Usage(Struct, frozen=True):
    """A request's token counts."""

    prompt_tokens: int
    completion_tokens: int = 0
    reasoning_tokens: int = 0
    cached_tokens: int = 0

    @property
    def total_tokens(self) -> int:
        return self.prompt_tokens + self.completion_tokens


class ReplyResult(Struct, frozen=True, kw_only=True):
    """One reply, as far as it got."""

    outcome: Outcome | None  # None unless it reached its end
    turn: Turn  # all that the client was given
    call_outcomes: list[CallOutcome]  # of those of its calls that have ended
    ids: list[int]  # with the one that ended it
    logprobs: Sequence[TokenLogprobs]  # one for each id, where they were asked for
    written: list[int]  # the positions of the ids that the gateway wrote
    is_exact: bool  # the others are the very ids that were sampled
    mends: list[Mend]
    slips: list[Slip]
    readings: list[PlainReading]
    loops: int  # repetitions that `loop_limit` ended
    decoder: DecoderSetup
    attempts: Sequence[Attempt]
    failovers: int
    first_token_at: float | None  # on the monotonic clock
    cached_tokens: int | None  # None if the server has not told
    weight_versions: Sequence[str]  # that the servers have named, in order
    replica: Replica | None  # that answered last


class Result(Struct, frozen=True):
    """All that came of a job. Encoders, memory, records and telemetry read this, and nothing that still changes."""

    job: Job  # as it was run in the end
    replies: Sequence[ReplyResult]  # by choice
    usage: Usage
    unenforced: Sequence[str] = ()  # the keywords of schemas that could not be enforced
    spare_attempts: Sequence[Attempt] = ()  # those that it took to find an image that the server refuses

    @property
    def attempts(self) -> list[Attempt]:
        return [*self.spare_attempts, *(attempt for reply in self.replies for attempt in reply.attempts)]


class Provenance(Struct):
    """How a reply's ids have come about so far. Only the inspector's live view looks at it before the end."""

    decoder: Decoder
    ids: list[int]  # all so far, even those that may be taken back
    revision: int = 0  # how often some have been
    is_exact: bool = True
    written: set[int] = set()
    mends: list[Mend] = []


class Step(Struct, gc=False):
    """What one read from the upstream added to one reply."""

    choice: int
    events: list[Event]
    ids: list[int]
    logprobs: list[list[ScoredToken]] | None = None  # for each event, the text tokens whose last visible byte it holds
    outcome: Outcome | None = None  # on a reply's last step
    provenance: Provenance | None = None  # where the request's `id_report` is "live"
    usage: Usage | None = None  # so far, where the request wants that or has images
    result: Result | None = None  # on the last step of all

    def extend(self, later: "Step") -> None:
        self.events += later.events
        self.ids += later.ids
        self.outcome = later.outcome
        if later.logprobs:
            self.logprobs = self.logprobs or []
            self.logprobs += later.logprobs


class FrameWriter(Protocol):
    def write(self, frames: bytes) -> bool:
        """Add to a client's stream within this turn of the event loop, or return False if the client is behind."""


class Wrapping(Struct, frozen=True):
    """What makes a text a frame of a client's stream."""

    frame: bytes  # with `%b` in the place of the text, as a JSON string
    writer: FrameWriter


class Sink(Protocol):
    """Where a job's steps go."""

    async def begin(self, job: Job) -> None:
        """Expect this job's steps. It is called again, before any step, if the job has had to lose an image."""

    def take(self, step: Step) -> bool:
        """Return whether more may follow at once. If not, `drain` has to be awaited first."""

    async def drain(self) -> None: ...

    def wrapping(self, choice: int, sample: Text | Reasoning | CallArguments) -> Wrapping | None:
        """How to send the text of events like this one with no step, or None if it takes only steps.

        It is asked only after a step has been taken.
        """
        return None


class NoClient(Sink):
    """A sink for a job of which only the result is wanted."""

    async def begin(self, job: Job) -> None:
        pass

    def take(self, step: Step) -> bool:
        return True

    async def drain(self) -> None:
        pass
