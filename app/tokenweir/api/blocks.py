"""For the APIs that tell a reply as a series of blocks, each of which opens, grows and closes."""

from abc import abstractmethod
from dataclasses import dataclass, field
from typing import Literal

from tokenweir.api.wire import Encoder, Json, to_json
from tokenweir.decoding.events import CallEnd, CallStart, Reasoning, Text
from tokenweir.generation.results import Outcome, Result, Step


@dataclass(slots=True)
class Block:
    """A run of reasoning or of text, or one call."""

    kind: Literal["reasoning", "text", "call"]
    index: int
    call_id: str = ""
    name: str = ""
    parts: list[str] = field(default_factory=list)
    is_cut_off: bool = False

    @property
    def text(self) -> str:
        """For a call, its arguments."""
        return "".join(self.parts)


class BlockEncoder(Encoder):
    """An encoder of blocks. A whole reply is made of the same blocks as a streamed one, with the frames thrown away."""

    def __init__(self, shows_reasoning: bool = True) -> None:
        self._shows_reasoning = shows_reasoning
        self.blocks: list[Block] = []
        self.outcome: Outcome | None = None
        self._open: Block | None = None

    @abstractmethod
    def opened(self, block: Block) -> bytes: ...

    @abstractmethod
    def grown(self, block: Block, text: str) -> bytes: ...

    @abstractmethod
    def closed(self, block: Block) -> bytes: ...

    @abstractmethod
    def final(self, result: Result) -> Json:
        """The whole reply, once it has ended."""

    @property
    def is_cut_off(self) -> bool:
        """These APIs have no other word for a turn that ends inside a call, and it must not pass for a whole one."""
        return bool(self.outcome and (self.outcome.finish_reason == "length" or "unfinished" in self.outcome.calls))

    def step(self, step: Step) -> bytes:
        frames = []
        for event in step.events:
            if isinstance(event, CallStart):
                frames.append(self._begin(Block("call", len(self.blocks), event.id, event.name)))
            elif isinstance(event, CallEnd):
                frames.append(self._close(is_cut_off=not event.complete))
            elif self._shows_reasoning or type(event) is not Reasoning:
                kind = _KINDS.get(type(event))
                if kind and not (self._open and self._open.kind == kind):
                    frames.append(self._begin(Block(kind, len(self.blocks))))
                self.blocks[-1].parts.append(event.text)
                frames.append(self.grown(self.blocks[-1], event.text))
        if step.outcome:
            self.outcome = step.outcome
            frames.append(self._close(self.is_cut_off))
        return b"".join(frames)

    def whole(self, replies: list[Step], result: Result) -> Json:
        self.step(replies[0])
        return self.final(result)

    def _begin(self, block: Block) -> bytes:
        frames = self._close()
        self._open = block
        self.blocks.append(block)
        return frames + self.opened(block)

    def _close(self, is_cut_off: bool = False) -> bytes:
        block = self._open
        self._open = None
        if block is None:
            return b""
        block.is_cut_off = is_cut_off
        return self.closed(block)


_KINDS: dict[type, Literal["reasoning", "text"]] = {Reasoning: "reasoning", Text: "text"}


def named_frame(event: Json) -> bytes:
    return b"event: %b\ndata: %b\n\n" % (event["type"].encode(), to_json(event))
