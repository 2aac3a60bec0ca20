"""A streamed reply. sse-starlette sends its pings, notices a client that leaves, and ends it."""

import asyncio
import logging
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable
from functools import partial
from typing import Any

from sse_starlette import EventSourceResponse
from starlette.types import Message, Receive, Scope, Send

from tokenweir.api.errors import as_request_error
from tokenweir.api.wire import Encoder
from tokenweir.errors import RequestError
from tokenweir.generation.steps import Step
from tokenweir.server.observe import Record

log = logging.getLogger(__name__)

_HEADERS = (
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-store"),
    (b"x-accel-buffering", b"no"),
)
_PING_IS_DUE: Any = b"ping"  # sse-starlette's type says events, but ready bytes pass too


class EventStream:
    """`first` is the first step, or its promise if a ping fell due before it. `rest` are those after it."""

    def __init__(
        self,
        encoder: Encoder,
        first: Step | Awaitable[Step],
        rest: AsyncIterator[Step],
        record: Record,
        on_end: Callable[[], None],
    ) -> None:
        self._encoder, self._first, self._rest, self._record, self._on_end = encoder, first, rest, record, on_end
        self._has_ended = False

    async def run(self, scope: Scope, receive: Receive, send: Send, ping_interval: float) -> None:
        """The first token goes out before sse-starlette starts its tasks."""
        encoder, first = self._encoder, self._first
        frames = encoder.start() + (encoder.step(first) if isinstance(first, Step) else encoder.ping())
        await send({"type": "http.response.start", "status": 200, "headers": list(_HEADERS)})
        await send({"type": "http.response.body", "body": frames, "more_body": True})
        response = EventSourceResponse(self._body(), ping=ping_interval, ping_message_factory=lambda: _PING_IS_DUE)
        await response(scope, receive, partial(self._send_for_response, send))
        del self._encoder, self._first, self._rest, self._on_end  # its cancelled tasks linger, and must hold no prompt

    async def _body(self) -> AsyncGenerator[bytes, None]:
        encoder, record = self._encoder, self._record
        try:
            if not isinstance(self._first, Step):
                yield encoder.step(await self._first)
            await asyncio.create_task(self._send_steps())
            ending = encoder.end()
        except Exception as error:
            if not isinstance(error, RequestError):
                log.exception("request %s failed", record.id)
            record.error = as_request_error(error)
            ending = encoder.fail(record.error)
        self._has_ended = True
        yield ending
        self._on_end()

    async def _send_steps(self) -> None:
        """In a task of its own, and straight to the server: the layers in between cost as much as the decoder."""
        encode, send = self._encoder.step, self._record.send
        async for step in self._rest:
            if frames := encode(step):
                await send({"type": "http.response.body", "body": frames, "more_body": True})

    async def _send_for_response(self, send: Send, message: Message) -> None:
        if message.get("body") is _PING_IS_DUE:  # made only now, since other frames may have overtaken it
            message["body"] = b"" if self._has_ended else self._encoder.ping()
        if message["type"] != "http.response.start":
            await send(message)
