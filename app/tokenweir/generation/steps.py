"""What generation hands to an API's encoder."""

from collections.abc import Sequence
from dataclasses import dataclass

from msgspec import Struct

from tokenweir.decoding.decoder import Decoder
from tokenweir.decoding.events import CallOutcome, Event, FinishReason
from tokenweir.upstream.interface import TokenLogprobs

Scored = tuple[int, TokenLogprobs]  # an id, and its logprobs


class Outcome(Struct, frozen=True):
    finish_reason: FinishReason
    stop_reason: str | int | None  # the client's stop that ended the reply
    reasoning_tokens: int
    cached_tokens: int
    calls: Sequence[CallOutcome]
    unknown_ids: int


@dataclass(slots=True)
class Origin:
    """How a reply's ids came about, for the token view. All its steps share one."""

    decoder: Decoder
    written: set[int]  # the positions of the ids that the gateway wrote


class Step(Struct, gc=False):
    """What one read from the upstream added to one reply."""

    choice: int
    events: list[Event]
    ids: list[int]
    logprobs: list[list[Scored]] | None = None  # for each event, the text tokens whose last visible byte it holds
    outcome: Outcome | None = None  # on a reply's last step
    origin: Origin | None = None

    def extend(self, later: "Step") -> None:
        self.events += later.events
        self.ids += later.ids
        self.outcome = later.outcome
        if later.logprobs:
            self.logprobs = self.logprobs or []
            self.logprobs += later.logprobs


class Usage(Struct, frozen=True):
    prompt_tokens: int
    completion_tokens: int
    reasoning_tokens: int
    cached_tokens: int
