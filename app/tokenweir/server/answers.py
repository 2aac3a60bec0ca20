"""The two ways in which a job's steps reach a client: as a stream, or folded into one whole answer."""

from collections.abc import Callable

from msgspec.structs import replace

from tokenweir.api.wire import Encoder, Json
from tokenweir.decoding.events import CallArguments, Event, Reasoning, Text
from tokenweir.errors import RequestError
from tokenweir.generation.job import Job
from tokenweir.generation.results import Result, Sink, Step, Usage, Wrapping
from tokenweir.server.connection import STREAM_HEADERS, Connection, Ending
from tokenweir.server.workers import Workload


class StreamedAnswer(Sink):
    """A sink that encodes each step at once.

    The stream starts only when the upstream has spoken or a ping is due, so that most failures still get a status.
    """

    def __init__(self, new_encoder: Callable[[Job], Encoder], connection: Connection, work: Workload) -> None:
        self._write = connection.write
        self._connection = connection
        self._new_encoder = new_encoder
        self._work = work
        self._encoder: Encoder | None = None
        self._has_started = False
        self._first_frames: bytes | None = None
        self._last_frames = b""
        self._wrappings: dict[tuple[int, Event], Wrapping] = {}

    @property
    def id(self) -> str:
        return self._ready_encoder().id

    async def begin(self, job: Job) -> None:
        self._unfinished = job.choices
        if self._has_started:  # by a ping, and its id has gone out
            return
        self._job = job
        self._encoder = self._first_frames = None
        await self._work.run_soon(self._ready_encoder)
        self._connection.on_ping = self._ping

    def take(self, step: Step) -> bool:
        if step.outcome:
            self._unfinished -= 1
            if not self._unfinished:
                # A client may send its next turn as soon as it has this step, so it waits until all is remembered.
                self._last_step = step
                self._connection.on_ping = None  # which would overtake the last frames
                return True
        encoder = self._encoder or self._ready_encoder()
        if not self._has_started:
            return self._write(self._start(step.usage) + encoder.step(step))
        if frames := encoder.step(step):
            return self._write(frames)
        return True

    async def drain(self) -> None:
        await self._connection.drain()

    def wrapping(self, choice: int, sample: Text | Reasoning | CallArguments) -> Wrapping | None:
        if wrapping := self._wrappings.get((choice, sample)):
            return wrapping
        encoder = self._ready_encoder()
        shortcuts = self._connection.shortcuts
        if not (encoder.has_uniform_frames and shortcuts and self._connection.has_sent_head):
            return None
        frame = encoder.step(Step(choice, [sample], [])).replace(b"%", b"%%")
        before, _, after = frame.rpartition(b'""')
        wrapping = self._wrappings[choice, sample] = Wrapping(before + b"%b" + after, shortcuts)
        return wrapping

    async def encode(self, result: Result) -> Json:
        encoder = self._ready_encoder()
        last_step = replace(self._last_step, usage=result.usage, result=result)
        self._last_frames = self._start(result.usage) + encoder.step(last_step)
        return encoder.closing(result)

    async def ending(self, closing: Json) -> Ending:
        return Ending(self._last_frames + self._ready_encoder().end(closing), headers=STREAM_HEADERS)

    def failure(self, error: RequestError) -> Ending | None:
        """The frames that tell of an error, if it is too late for a status."""
        if not self._connection.is_streaming:
            return None
        return Ending(self._ready_encoder().fail(error))

    def _ready_encoder(self) -> Encoder:
        """The encoder, which is made when it is first wanted."""
        if self._encoder is None:
            job = self._job
            self._encoder = self._new_encoder(job)
            self._usage = Usage(sum(len(prompt.ids) for prompt in job.prompts))
            # Those frames may have to wait for a step's usage, but a prompt's logprobs are too many to encode then.
            if job.prompt_logprobs or not job.has_usage_on_steps:
                self._first_frames = self._encoder.start(self._usage)
        return self._encoder

    def _ping(self) -> bool:
        return self._write(self._start(None) + self._ready_encoder().ping())

    def _start(self, usage: Usage | None) -> bytes:
        if self._has_started:
            return b""
        self._has_started = True
        encoder = self._ready_encoder()
        return self._first_frames or encoder.start(usage or self._usage)


class WholeAnswer(Sink):
    """A sink that folds the same steps, for an answer in one piece."""

    def __init__(self, new_encoder: Callable[[Job], Encoder], work: Workload) -> None:
        self._new_encoder = new_encoder
        self._work = work
        self.id = ""

    async def begin(self, job: Job) -> None:
        self._replies = [Step(choice, [], []) for choice in range(job.choices)]
        self._encoder = await self._work.run(self._new_encoder, job)
        self.id = self._encoder.id

    def take(self, step: Step) -> bool:
        self._replies[step.choice].extend(step)
        return True

    async def drain(self) -> None:
        pass

    async def encode(self, result: Result) -> Json:
        self._work.weigh_events(sum(len(reply.events) for reply in self._replies))
        return await self._work.run(self._encoder.whole, self._replies, result)

    async def ending(self, body: Json) -> Ending:
        return await self._work.run(Ending.json, body)

    def failure(self, error: RequestError) -> Ending | None:
        return None


Answer = StreamedAnswer | WholeAnswer
