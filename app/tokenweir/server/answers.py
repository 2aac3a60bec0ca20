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
        self.id = ""
        self._has_started = False
        self._first_frames: bytes | None = None
        self._last_frames = b""
        self._wrappings: dict[tuple[int, Event], Wrapping] = {}

    async def begin(self, job: Job) -> None:
        self._unfinished = job.choices
        if self._has_started:  # by a ping, and its id has gone out
            return
        self._encoder = await self._work.run(self._new_encoder, job)
        self.id = self._encoder.id
        self.takes_frames = self._encoder.has_uniform_frames and self._connection.shortcuts is not None
        self._usage = Usage(sum(len(prompt.ids) for prompt in job.prompts))
        if job.prompt_logprobs:  # too many to encode in a callback of the event loop
            self._first_frames = await self._work.run(self._encoder.start, self._usage)
        self._connection.on_ping = self._ping

    def take(self, step: Step) -> bool:
        if step.outcome:
            self._unfinished -= 1
            if not self._unfinished:
                # A client may send its next turn as soon as it has this step, so it waits until all is remembered.
                self._last_step = step
                self._connection.on_ping = None  # which would overtake the last frames
                return True
        if not self._has_started:
            return self._write(self._start(step.usage) + self._encoder.step(step))
        if frames := self._encoder.step(step):
            return self._write(frames)
        return True

    async def drain(self) -> None:
        await self._connection.drain()

    def wrapping(self, choice: int, sample: Text | Reasoning | CallArguments) -> Wrapping:
        wrapping = self._wrappings.get((choice, sample))
        if wrapping is None:
            assert self._connection.shortcuts
            before, _, after = self._encoder.step(Step(choice, [sample], [])).rpartition(b'""')
            wrapping = self._wrappings[choice, sample] = Wrapping(before, after, self._connection.shortcuts.write)
        return wrapping

    async def encode(self, result: Result) -> Json:
        last_step = replace(self._last_step, usage=result.usage, result=result)
        self._last_frames = self._start(result.usage) + self._encoder.step(last_step)
        return self._encoder.closing(result)

    async def ending(self, closing: Json) -> Ending:
        return Ending(self._last_frames + self._encoder.end(closing), headers=STREAM_HEADERS)

    def failure(self, error: RequestError) -> Ending | None:
        """The frames that tell of an error, if it is too late for a status."""
        if not self._connection.is_streaming:
            return None
        return Ending(self._encoder.fail(error))

    def _ping(self) -> bool:
        return self._write(self._start(None) + self._encoder.ping())

    def _start(self, usage: Usage | None) -> bytes:
        if self._has_started:
            return b""
        self._has_started = True
        return self._first_frames or self._encoder.start(usage or self._usage)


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
