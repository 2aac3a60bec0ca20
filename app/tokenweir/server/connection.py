"""One request's connection to its client. It is the only owner of the ASGI `send` and `receive`."""

import asyncio
import re
import time
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from itertools import islice
from typing import Any, Protocol
from urllib.parse import quote

from msgspec import Struct
from sse_starlette import EventSourceResponse
from starlette.datastructures import QueryParams
from starlette.types import Message, Receive, Scope, Send

from tokenweir.api.wire import new_id, to_json
from tokenweir.errors import RequestError
from tokenweir.generation.results import FrameWriter
from tokenweir.server.access import Caller
from tokenweir.waiting import Interruptible

CLIENT_LEFT = 499  # nginx's status for a client that did not wait for one
SHORTCUTS = "tokenweir.shortcuts"  # among the ASGI extensions, under our own server
CALLER = "tokenweir.caller"  # in the scope, once the key has been checked
_SAFE_ID = re.compile(r"[\w.:-]{1,128}", re.ASCII)
_ANYONE = Caller()
_TRACE_HEADERS = frozenset({"traceparent", "tracestate"})
IGNORED_HEADER = "x-tokenweir-ignored"
_MOST_IGNORED = 20  # names, in the header and the log line
_LONGEST_IGNORED = 80
STREAM_HEADERS = {
    "content-type": "text/event-stream; charset=utf-8",
    "cache-control": "no-store",
    "x-accel-buffering": "no",
}


class Ending(Struct, frozen=True):
    """A whole response, or the last bytes of a streamed one."""

    body: bytes
    status: int = 200
    headers: Mapping[str, str] = {}

    @classmethod
    def json(cls, data: object, status: int = 200, headers: Mapping[str, str] = {}) -> "Ending":
        return cls(to_json(data), status, {"content-type": "application/json", **headers})


class Shortcuts(FrameWriter, Protocol):
    """What our own server does for a request with no task switch."""

    has_whole_body: bool

    def start(self, headers: Mapping[str, str], frames: bytes) -> bool:
        """Send a stream's head and its first frames now. Return False if they have to go the usual way."""

    def flush(self) -> None:
        """Send what has been written, so that nothing overtakes it."""

    def on_leaving(self, tell: Callable[[], None] | None) -> None:
        """Set what to call when the client leaves."""


class ClientLeftError(Exception):
    """There is nobody to answer."""


def shutting_down() -> RequestError:
    return RequestError("the gateway is shutting down; send the request again", status=503, code="shutting_down")


class Connection:
    """A request, and the way back to its client."""

    def __init__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self.scope = scope
        self.headers = headers_of(scope)
        given_id = self.headers.get("x-request-id")
        self.id = new_id("")
        if given_id and _SAFE_ID.fullmatch(given_id):
            self.id = given_id
        self.caller: Caller = scope.get(CALLER, _ANYONE)
        self.started_at = time.monotonic()
        # The client's own, unless the gateway sends spans and puts itself in between.
        self.trace_headers = {name: self.headers[name] for name in _TRACE_HEADERS & self.headers.keys()}
        self.ignored: list[str] = []  # what the request holds and nobody acts on
        self._ignored_places: dict[str, None] = {}
        self.answer_headers: Mapping[str, str] = {}  # whatever the answer turns out to be
        self.is_streaming = False  # once it is, its status is 200 whatever happens
        self.work = Interruptible()  # the block in which the request is served
        self.on_ping: Callable[[], bool] | None = None  # writes one, and returns what `write` does
        self._receive = receive
        self._send = send
        self._unsent: list[bytes] = []
        self.has_sent_head = False
        self._sending = asyncio.Lock()
        self._watcher: asyncio.Task[None] | asyncio.TimerHandle | None = None
        self.shortcuts: Shortcuts | None = scope.get("extensions", {}).get(SHORTCUTS)

    @property
    def path(self) -> str:
        return route_path(self.scope)

    @property
    def query(self) -> QueryParams:
        return QueryParams(self.scope["query_string"])

    def upstream_headers(self, names: Sequence[str] = ()) -> dict[str, str]:
        """The headers that go on to the model server: these of the client's, and those of the trace."""
        if not (names or self.trace_headers):
            return {}
        values = {name: self.headers.get(name, "") for name in names} | self.trace_headers
        return {name: value for name, value in values.items() if value and value.isascii() and value.isprintable()}

    def note_ignored(self, places: Sequence[str]) -> None:
        """Name these parts of the request in the answer's head. They are a client's text, so they are escaped."""
        if not places:
            return
        self._ignored_places.update(dict.fromkeys(places))
        shown = islice(self._ignored_places, _MOST_IGNORED)
        self.ignored = [quote(place, safe="[]", errors="replace")[:_LONGEST_IGNORED] for place in shown]
        if self.ignored_count > _MOST_IGNORED:
            self.ignored.append(f"+{self.ignored_count - _MOST_IGNORED}")

    @property
    def ignored_count(self) -> int:
        return len(self._ignored_places)

    @property
    def has_whole_body(self) -> bool:
        """Whether it is known that reading will not wait."""
        return self.shortcuts is not None and self.shortcuts.has_whole_body

    async def read(self) -> tuple[bytes, bool]:
        """The next part of the request's body, and whether more will follow."""
        message = await self._receive()
        if message["type"] == "http.disconnect":
            raise ClientLeftError
        return message.get("body", b""), message.get("more_body", False)

    def watch(self, ping_interval: float, shutdown_grace: float) -> None:
        """With the body read, have `work` interrupted if the client leaves, and `on_ping` called now and then."""

        def start(is_ping_due: bool) -> None:
            self._watcher = asyncio.create_task(self._watch(ping_interval, shutdown_grace, is_ping_due))

        if self.shortcuts is None:
            start(False)
            return
        # Only pings are left to that task, which costs a fifth of a short request. Most are over before the first.
        self.shortcuts.on_leaving(self._leave)
        if ping_interval:
            self._watcher = asyncio.get_running_loop().call_later(ping_interval, start, True)

    def write(self, frames: bytes) -> bool:
        """Add to a stream. Return whether more may follow at once; if not, `drain` has to be awaited first."""
        shortcuts = self.shortcuts
        if self.has_sent_head and shortcuts and not self._unsent and shortcuts.write(frames):
            return True
        if not self.is_streaming:
            self.is_streaming = True
            if shortcuts and shortcuts.start(self._all_headers(STREAM_HEADERS), frames):
                self.has_sent_head = True
                return True
        self._unsent.append(frames)
        return False

    async def drain(self) -> None:
        """Send what has been written, waiting for the client if it is behind."""
        async with self._sending:
            if not self.has_sent_head:
                await self._send_head(200, STREAM_HEADERS)
            while count := len(self._unsent):  # they stay in the list meanwhile, so that nothing overtakes them
                await self._send_body(b"".join(self._unsent), has_more=True)
                del self._unsent[:count]

    def stop_watching(self) -> None:
        self.on_ping = None
        if self.shortcuts:
            self.shortcuts.on_leaving(None)
        if self._watcher:
            self._watcher.cancel()
            self._watcher = None

    async def finish(self, ending: Ending) -> None:
        async with self._sending:
            if not self.is_streaming:
                await self._send_head(ending.status, {**ending.headers, "content-length": str(len(ending.body))})
            elif not self.has_sent_head:
                await self._send_head(200, STREAM_HEADERS)
            await self._send_body(b"".join([*self._unsent, ending.body]), has_more=False)

    async def _send_body(self, body: bytes, has_more: bool) -> None:
        if self.shortcuts:
            self.shortcuts.flush()
        await self._send({"type": "http.response.body", "body": body, "more_body": has_more})

    async def _send_head(self, status: int, headers: Mapping[str, str]) -> None:
        raw = [(name.lower().encode(), value.encode()) for name, value in self._all_headers(headers).items()]
        await self._send({"type": "http.response.start", "status": status, "headers": raw})
        self.has_sent_head = True

    def _all_headers(self, given: Mapping[str, str]) -> dict[str, str]:
        headers = {**self.answer_headers, **given}
        headers["x-request-id"] = headers["request-id"] = self.id  # OpenAI's name for it, and Anthropic's
        if self.ignored:
            headers[IGNORED_HEADER] = ", ".join(self.ignored)
        return headers

    def _leave(self) -> None:
        self.work.interrupt(ClientLeftError())

    async def _ping(self) -> None:
        if self.on_ping and not self.on_ping():
            await self.drain()

    async def _watch(self, ping_interval: float, shutdown_grace: float, is_ping_due: bool) -> None:
        """sse-starlette times the pings, hears the client leave, and knows when a user's own uvicorn shuts down.

        The frames do not go through it, since its locks and tasks cost more for each token than the decoder does.
        """

        async def on_leaving(_: Message) -> None:
            self._leave()

        async def on_message(message: Message) -> None:
            if message.get("more_body"):
                await self._ping()

        if is_ping_due:
            await self._ping()
        await EventSourceResponse(
            _silence(),
            ping=ping_interval,
            client_close_handler_callable=on_leaving,
            shutdown_grace_period=shutdown_grace,
        )(self.scope, self._receive, on_message)
        self.work.interrupt(shutting_down())


async def _silence() -> AsyncIterator[Any]:
    yield await asyncio.Future()


def headers_of(scope: Scope) -> dict[str, str]:
    """By their names in lower case. Of one that is repeated, the first counts."""
    return {name.decode("latin-1"): value.decode("latin-1") for name, value in reversed(scope["headers"])}


def route_path(scope: Scope) -> str:
    """The path within the app, wherever that is mounted."""
    path: str = scope["path"]
    root = scope.get("root_path", "")
    if path.startswith(f"{root}/"):
        return path.removeprefix(root)
    return path
