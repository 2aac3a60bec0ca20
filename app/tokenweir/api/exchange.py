"""One request for generation, from its body to the last byte of its reply, the same for every API."""

import asyncio
import logging
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable
from contextlib import aclosing, asynccontextmanager
from typing import Any, TypeVar

from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from tokenweir.api.errors import internal_error, json_response
from tokenweir.api.event_stream import EventStream, begin_stream
from tokenweir.api.gateway import Gateway
from tokenweir.api.intake import Intake
from tokenweir.api.observe import Record
from tokenweir.api.wire import ApiRequest, Encoder
from tokenweir.errors import RequestError
from tokenweir.generation.job import Job
from tokenweir.generation.steps import Step

log = logging.getLogger(__name__)
T = TypeVar("T")


def generation_route(schema: type[ApiRequest]) -> Callable[[Request], Awaitable[Response]]:
    async def generate(request: Request) -> Response:
        intake = Intake(request)
        intake.gateway.traffic.check_room(1)
        asked = await intake.read(schema)
        job = await intake.job(asked)
        return Exchange(intake.gateway, intake.record, job, asked.encoder(job), asked.stream)

    return generate


class Exchange(Response):
    """Sends nothing until the upstream has spoken or a ping is due, so that most failures get a real status."""

    def __init__(self, gateway: Gateway, record: Record, job: Job, encoder: Encoder, is_streamed: bool) -> None:
        super().__init__()
        self._traffic, self._ping_interval = gateway.traffic, gateway.settings.ping_interval
        self._record, self._job, self._encoder, self._is_streamed = record, job, encoder, is_streamed
        self._has_ended = False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._traffic.admit(self._job)
        try:
            async with aclosing(self._job.steps()) as steps:
                await (self._stream if self._is_streamed else self._send_whole)(steps, scope, receive, send)
        finally:
            self._traffic.release(self._job)

    async def _send_whole(self, steps: AsyncIterator[Step], scope: Scope, receive: Receive, send: Send) -> None:
        async with _running(self._collect(steps)) as replies:
            if await _client_stays(receive, replies):
                await json_response(self._encoder.whole(replies.result()))(scope, receive, send)

    async def _collect(self, steps: AsyncIterator[Step]) -> list[Step]:
        replies = [Step(choice, [], []) for choice in range(len(self._job.replies))]
        async for step in steps:
            replies[step.choice].extend(step)
        return replies

    async def _stream(self, steps: AsyncIterator[Step], scope: Scope, receive: Receive, send: Send) -> None:
        encoder = self._encoder
        async with _running(anext(steps)) as first:
            if not await _client_stays(receive, first, self._ping_interval):
                return
            late = None if first.done() else first
            step = None if late else first.result()  # raises, while a status can still be sent
            await begin_stream(send, encoder.start() + (encoder.step(step) if step else encoder.ping()))
            rest = EventStream(self._frames(late, steps), self._record.send, self._ping, self._ping_interval)
            await rest(scope, receive, send)

    def _ping(self) -> bytes:
        return b"" if self._has_ended else self._encoder.ping()

    async def _frames(self, late: Awaitable[Step] | None, steps: AsyncIterator[Step]) -> AsyncGenerator[bytes, None]:
        encoder = self._encoder
        try:
            if late:
                yield encoder.step(await late)
            async for step in steps:
                if frames := encoder.step(step):
                    yield frames
            ending = encoder.end()
        except Exception as error:
            if not isinstance(error, RequestError):
                log.exception("request %s failed", self._record.id)
            self._record.error = error if isinstance(error, RequestError) else internal_error()
            ending = encoder.fail(self._record.error)
        self._has_ended = True
        yield ending
        self._traffic.release(self._job)  # before the client can send its next request


@asynccontextmanager
async def _running(work: Awaitable[T]) -> AsyncIterator["asyncio.Future[T]"]:
    """A task that does not outlive the block."""
    task = asyncio.ensure_future(work)
    try:
        yield task
    finally:
        if task.cancel():
            await asyncio.wait([task])
        if not task.cancelled():
            task.exception()  # nobody is left to tell


async def _client_stays(receive: Receive, work: "asyncio.Future[Any]", timeout: float | None = None) -> bool:
    """Wait for the work. With the body read, the next message from the client can only be that it has left."""
    leaving = asyncio.ensure_future(receive())
    try:
        await asyncio.wait([work, leaving], timeout=timeout, return_when=asyncio.FIRST_COMPLETED)
        return not leaving.done()
    finally:
        leaving.cancel()
