"""One address of a model server, and the plain requests that can be made of it."""

import asyncio
import socket
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, TypeVar

import httpx
import msgspec

from tokenweir.errors import SetupError, UpstreamError
from tokenweir.upstream.transport import Transport

T = TypeVar("T")
QUERY_SECONDS = 10.0
BLOCKING_SECONDS = 120.0


def make_client(connect_timeout: float) -> httpx.AsyncClient:
    """The one client for all upstreams. It sets no limit on reading: a reply's own clock does that."""
    client = httpx.AsyncClient(transport=Transport(), timeout=httpx.Timeout(None, connect=connect_timeout))
    client.headers = httpx.Headers()
    return client


async def addresses_of(host: str) -> list[str]:
    found = await asyncio.get_running_loop().getaddrinfo(host, None, type=socket.SOCK_STREAM)
    return sorted({str(entry[4][0]) for entry in found})


@dataclass(frozen=True)
class Endpoint:
    client: httpx.AsyncClient = field(compare=False)
    url: str  # with no trailing slash
    api_key: str | None = field(default=None, repr=False)
    address: str | None = None  # connect here, in place of the URL's host

    @cached_property
    def base_url(self) -> httpx.URL:
        return httpx.URL(self.url).copy_with(host=self.address) if self.address else httpx.URL(self.url)

    @cached_property
    def label(self) -> str:
        """For logs and metrics, so without any password."""
        return str(self.base_url.copy_with(username=None, password=None))

    @cached_property
    def headers(self) -> dict[str, str]:
        headers = {"Host": httpx.URL(self.url).netloc.decode(), "User-Agent": "tokenweir"}
        return headers | ({"Authorization": f"Bearer {self.api_key}"} if self.api_key else {})

    async def each_address(self) -> list["Endpoint"]:
        """An endpoint for each address behind the host's name."""
        try:
            return [replace(self, address=address) for address in await addresses_of(self.base_url.host)]
        except (OSError, UnicodeError) as error:
            raise UpstreamError(f"cannot resolve {self.label}: {error}") from error

    def request(
        self, route: str, body: object = None, headers: Mapping[str, str] = {}, read_timeout: float | None = None
    ) -> httpx.Request:
        """A POST if it has a body, else a GET."""
        timeout = {"connect": self.client.timeout.connect, "read": read_timeout}
        return httpx.Request(
            "GET" if body is None else "POST",
            f"{self.base_url}{route}",
            headers={**self.headers, "Content-Type": "application/json", **headers},
            content=None if body is None else msgspec.json.encode(body),
            extensions={"timeout": timeout, "sni_hostname": httpx.URL(self.url).host},
        )

    async def ask(self, route: str, shape: type[T], body: object = None, patience: float = QUERY_SECONDS) -> T | None:
        """The answer, or None if the server has no such route. For `bytes`, the answer is not parsed."""
        try:
            response = await self.client.send(self.request(route, body, read_timeout=patience))
        except httpx.HTTPError as error:
            raise UpstreamError(f"cannot reach {self.label}: {error}") from error
        if response.status_code in (401, 403):
            raise SetupError(f"{self.label} wants a valid key: give it as `api_key`, or with --upstream-key")
        if response.status_code >= 500 and response.status_code != 501:
            raise UpstreamError(f"{self.label} is not ready: {route} answered {response.status_code}")
        if not response.is_success:
            return None
        try:
            answer: Any = response.content if shape is bytes else msgspec.json.decode(response.content, type=shape)
        except msgspec.DecodeError:
            return None
        return answer  # type: ignore[no-any-return]


def blocking_client(endpoints: Callable[[], list[Endpoint]]) -> httpx.Client:
    """For worker threads. Each request goes to the first of the current endpoints that can be reached."""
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
    redirected = endpoint.request(request.url.raw_path.decode(), read_timeout=BLOCKING_SECONDS)
    return httpx.Request(
        request.method,
        redirected.url,
        headers=redirected.headers,
        content=request.read(),
        extensions=redirected.extensions,
    )
