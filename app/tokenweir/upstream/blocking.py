"""A client for worker threads, through which a lone GGUF's server does the encoding."""

from collections.abc import Callable
from contextlib import suppress

import httpx

from tokenweir.upstream.endpoint import Endpoint

BLOCKING_SECONDS = 120.0


def blocking_client(endpoints: Callable[[], list[Endpoint]]) -> httpx.Client:
    """Each request goes to the first of the current endpoints that can be reached."""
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
