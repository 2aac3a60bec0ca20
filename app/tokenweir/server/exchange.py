"""One request for generation, from its body to the last byte of its reply, the same for every API."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import aclosing, asynccontextmanager
from functools import partial
from typing import Any, TypeVar

from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from tokenweir.api.errors import json_response
from tokenweir.api.wire import ApiRequest, Encoder
from tokenweir.generation.job import Job
from tokenweir.generation.steps import Step
from tokenweir.server.event_stream import EventStream
from tokenweir.server.gateway import Gateway
from tokenweir.server.intake import Intake
from tokenweir.server.observe import Record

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

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._traffic.admit(self._job)
        self._record.job = self._job
        try:
            async with aclosing(self._job.steps()) as steps:
                await (self._stream if self._is_streamed else self._send_whole)(steps, scope, receive, send)
        finally:
            self._traffic.release(self._job)

    async def _send_whole(self, steps: AsyncIterator[Step], scope: Scope, receive: Receive, send: Send) -> None:
        async with _running(self._collect(steps)) as replies:
            if await _client_stays(receive, replies):
                self._traffic.release(self._job)
                await json_response(self._encoder.whole(replies.result()))(scope, receive, send)

    async def _collect(self, steps: AsyncIterator[Step]) -> list[Step]:
        replies = [Step(choice, [], []) for choice in range(len(self._job.replies))]
        async for step in steps:
            replies[step.choice].extend(step)
        return replies

    async def _stream(self, steps: AsyncIterator[Step], scope: Scope, receive: Receive, send: Send) -> None:
        async with _running(anext(steps)) as coming:
            if await _client_stays(receive, coming, self._ping_interval):
                first = coming.result() if coming.done() else coming  # may raise, while a status can still be sent
                # Its place is free before the client can send its next request.
                release = partial(self._traffic.release, self._job)
                stream = EventStream(self._encoder, first, steps, self._record, release)
                await stream.run(scope, receive, send, self._ping_interval)


@asynccontextmanager
async def _running(work: Awaitable[T]) -> AsyncIterator["asyncio.Future[T]"]:
    """A task that does not outlive the block."""
    task = asyncio.ensure_future(work)
    try:
        await asyncio.sleep(0)  # the upstream is asked first, and the rest is set up while it works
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
