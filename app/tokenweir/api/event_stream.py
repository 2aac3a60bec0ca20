"""The response that carries a stream: sse-starlette's, which sends the pings and notices a client that leaves."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any

from sse_starlette import EventSourceResponse
from starlette.types import Message, Receive, Scope, Send

_HEADERS = (
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-store"),
    (b"x-accel-buffering", b"no"),
)
_PING_IS_DUE: Any = b"ping"  # sse-starlette's type says events, but ready bytes pass too


async def begin_stream(send: Send, frames: bytes) -> None:
    """The first token does not wait for the tasks that `EventStream` has to start."""
    await send({"type": "http.response.start", "status": 200, "headers": list(_HEADERS)})
    await send({"type": "http.response.body", "body": frames, "more_body": True})


class EventStream(EventSourceResponse):
    """The rest of a stream that has begun. Its frames go to `send_frame`, past the middleware."""

    def __init__(self, frames: AsyncIterator[bytes], send_frame: Send, ping: Callable[[], bytes], every: float) -> None:
        super().__init__(frames, ping=every, ping_message_factory=lambda: _PING_IS_DUE)
        self._send_frame, self._make_ping = send_frame, ping

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_end(message: Message) -> None:
            if message["type"] != "http.response.start":
                await send(message)

        await super().__call__(scope, receive, send_end)

    def _send_with_timeout(self, send: Send, message: Message) -> Awaitable[None]:  # type: ignore[override]
        """The server times out a stalled client, for much less than a cancel scope around each token would cost."""
        if not self.active:  # the client has left; an upstream that is never waited for would outrun the cancellation
            return asyncio.sleep(0)
        if message["body"] is _PING_IS_DUE:  # made only now, since other frames may have overtaken it
            message["body"] = self._make_ping()
        return self._send_frame(message)
