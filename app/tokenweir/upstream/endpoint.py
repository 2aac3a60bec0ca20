"""One address of a model server, and the plain requests that can be made of it."""

import asyncio
import socket
from base64 import b64encode
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, TypeVar

import httpx
import msgspec

from tokenweir.errors import SetupError, UpstreamError
from tokenweir.model.ids import encode_json
from tokenweir.upstream.transport import Target, Transport, UpstreamResponse

T = TypeVar("T")
QUERY_SECONDS = 10.0
BLOCKING_SECONDS = 120.0
GENERATION_SECONDS = 120.0  # that a probe waits for one token
BUSY_STATUSES = frozenset({408, 429, 502, 503, 504})


async def addresses_of(host: str) -> list[str]:
    found = await asyncio.get_running_loop().getaddrinfo(host, None, type=socket.SOCK_STREAM)
    return sorted({str(entry[4][0]) for entry in found})


@dataclass(frozen=True)
class Endpoint:
    """A server's base URL, key and headers.

    Requests go to the transport directly. An `httpx.AsyncClient` would look for cookies and redirects, for which a
    model server has no use, and that doubles the cost of a request.
    """

    transport: Transport = field(compare=False)
    url: str  # with no trailing slash
    api_key: str | None = field(default=None, repr=False)
    connect_timeout: float = 5
    own_headers: Mapping[str, str] = field(default_factory=dict, hash=False, repr=False)  # by lower-case names
    address: str | None = None  # connect here, in place of the URL's host
    _targets: dict[str, Target] = field(default_factory=dict, init=False, compare=False, repr=False)  # by route

    @cached_property
    def _named_url(self) -> httpx.URL:
        return httpx.URL(self.url)

    @cached_property
    def label(self) -> str:
        """The URL that is connected to. It is shown in logs and metrics, so it holds no password."""
        return str(self._named_url.copy_with(host=self.address or self._named_url.host, username=None, password=None))

    @cached_property
    def _headers(self) -> dict[str, str]:
        url = self._named_url
        headers = {"Host": url.netloc.decode(), "User-Agent": "tokenweir", "Content-Type": "application/json"}
        if self.api_key:
            headers["Authorization"] = f"Bearer {self.api_key}"
        elif url.userinfo:
            headers["Authorization"] = f"Basic {b64encode(f'{url.username}:{url.password}'.encode()).decode()}"
        return {**self._beside_own(headers), **self.own_headers}

    def _beside_own(self, headers: Mapping[str, str]) -> Mapping[str, str]:
        """The config's headers win over a client's."""
        if not self.own_headers:
            return headers
        return {name: value for name, value in headers.items() if name.lower() not in self.own_headers}

    async def each_address(self) -> list["Endpoint"]:
        """An endpoint for each address behind the host's name."""
        try:
            return [replace(self, address=address) for address in await addresses_of(self._named_url.host)]
        except (OSError, UnicodeError) as error:
            raise UpstreamError(f"cannot resolve {self.label}: {error}") from error

    def request(
        self, route: str, content: bytes = b"", headers: Mapping[str, str] = {}, read_timeout: float | None = None
    ) -> httpx.Request:
        """A POST if it has content, else a GET."""
        timeout = {"connect": self.connect_timeout, "read": read_timeout}
        return httpx.Request(
            "POST" if content else "GET",
            self.label + route,
            headers={**self._headers, **self._beside_own(headers), "Content-Length": str(len(content))},
            stream=httpx.ByteStream(content),
            extensions={"timeout": timeout, "sni_hostname": self._named_url.host},
        )

    def stream(
        self, route: str, content: bytes, headers: Mapping[str, str], consume: Callable[[bytes], T | None]
    ) -> Awaitable[tuple[UpstreamResponse, T | None]]:
        """A POST whose answer, if it is a success, is pumped to `consume` at once."""
        if route not in self._targets:
            request = self.request(route, content)
            del request.headers["Content-Length"]
            self._targets[route] = Target.of(request)
        headers = self._beside_own(headers)
        lines = [f"{name}: {value}\r\n" for name, value in (*headers.items(), ("Content-Length", len(content)))]
        return self.transport.send(self._targets[route], "".join(lines).encode(), content, consume)

    async def fetch(
        self, route: str, body: object = None, patience: float | None = QUERY_SECONDS, headers: Mapping[str, str] = {}
    ) -> httpx.Response:
        """The whole response, whatever its status."""
        content = b"" if body is None else encode_json(body)
        try:
            response = await self.transport.handle_async_request(self.request(route, content, headers, patience))
            try:
                await response.aread()
            finally:
                await response.aclose()
        except httpx.HTTPError as error:
            raise UpstreamError(f"cannot reach {self.label}: {error}") from error
        return response

    async def ask(self, route: str, shape: type[T], body: object = None, patience: float = QUERY_SECONDS) -> T | None:
        """The answer, or None if the server has no such route, or a proxy before it does not allow that route."""
        return self.answer_in(await self.fetch(route, body, patience), route, shape)

    async def try_asking(
        self, route: str, shape: type[T], body: object = None, patience: float = QUERY_SECONDS
    ) -> T | None:
        """Like `ask`, for a question that the gateway can do without. It is None too if the server fails on it."""
        response = await self.fetch(route, body, patience)
        if response.status_code == 500:
            return None
        return self.answer_in(response, route, shape)

    def answer_in(self, response: httpx.Response, route: str, shape: type[T]) -> T | None:
        """For `bytes`, the answer is not parsed."""
        if response.status_code in BUSY_STATUSES or response.status_code == 500:
            raise UpstreamError(f"{self.label} is not ready: {route} answered {response.status_code}")
        if not response.is_success:
            return None
        answer: Any = response.content
        if shape is not bytes:
            try:
                answer = msgspec.json.decode(response.content, type=shape)
            except msgspec.DecodeError:
                return None
        return answer  # type: ignore[no-any-return]

    def wrong_key(self) -> SetupError:
        return SetupError(f"{self.label} wants a valid key: give it as `api_key`, or with --upstream-key")


def blocking_client(endpoints: Callable[[], list[Endpoint]]) -> httpx.Client:
    """A client for worker threads. Each request goes to the first of the current endpoints that can be reached."""
    return httpx.Client(base_url="http://replica", transport=_FirstReachable(endpoints), timeout=BLOCKING_SECONDS)


class _FirstReachable(httpx.HTTPTransport):
    def __init__(self, endpoints: Callable[[], list[Endpoint]]) -> None:
        super().__init__()
        self._endpoints = endpoints

    def handle_request(self, request: httpx.Request) -> httpx.Response:
        *others, last = self._endpoints()
        for endpoint in others:
            with suppress(httpx.TransportError):
                return super().handle_request(_redirected(request, endpoint))
        return super().handle_request(_redirected(request, last))


def _redirected(request: httpx.Request, endpoint: Endpoint) -> httpx.Request:
    route = request.url.raw_path.decode()
    return endpoint.request(route, request.read(), {"Connection": request.headers["connection"]}, BLOCKING_SECONDS)
