"""Who gets in: the holder of a key or, where there are no keys, any program but no foreign web page."""

from collections.abc import Callable, Container, Mapping, Sequence
from ipaddress import ip_address
from urllib.parse import urlsplit

from starlette.types import ASGIApp, Receive, Scope, Send
from starlette.websockets import WebSocketClose

from tokenweir.errors import RequestError
from tokenweir.server.access import Caller, Keys
from tokenweir.server.connection import CALLER, headers_of, route_path


class Guard:
    """Middleware that turns away whoever may not ask. It also guards whatever routes a user adds to the app."""

    def __init__(
        self,
        app: ASGIApp,
        keys: Keys,
        cors_origins: Sequence[str],
        open_paths: Container[str],
        inspector_paths: Container[str],
        refusing: Callable[[RequestError], ASGIApp],
    ) -> None:
        self._app = app
        self._keys = keys
        self._cors_origins = cors_origins
        self._listed_hosts = {_hostname(origin.partition("://")[2]) for origin in cors_origins} - {""}
        self._open_paths = open_paths  # these need no key
        self._inspector_paths = inspector_paths
        self._refusing = refusing

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app = self._app
        try:
            if scope["type"] != "lifespan":
                self._check(scope)
        except RequestError as error:
            app = WebSocketClose(1008)
            if scope["type"] == "http":
                app = self._refusing(error.with_traceback(None))
        await app(scope, receive, send)

    def _check(self, scope: Scope) -> None:
        path = route_path(scope)
        headers = headers_of(scope)
        if not self._keys:
            self._check_origin(headers)
            if path in self._inspector_paths:
                self._check_host(headers.get("host", ""))
        elif path not in self._open_paths:
            scope[CALLER] = self._keys.caller(headers)
            _check_route(scope[CALLER], path)

    def _check_origin(self, headers: Mapping[str, str]) -> None:
        """CORS only hides the answer. A browser sends any page's plain POST, and says in `Origin` whose it is."""
        origin = headers.get("origin", "").lower()
        scheme, _, authority = origin.partition("://")
        if origin == "null":  # any page can have this one, from a sandboxed frame
            message = "a page with `Origin: null` may not use a gateway that has no API keys; set `api_keys`"
            raise RequestError(message, status=403, code="origin_not_allowed")
        if scheme not in ("http", "https"):  # a program, or a desktop app
            return
        if origin in self._cors_origins or "*" in self._cors_origins:
            return
        if authority == headers.get("host", "").lower() and _cannot_be_rebound(_hostname(authority)):
            return
        message = f"the web page at {origin[:200]!r} may not use this gateway; add it to `cors_origins`"
        raise RequestError(message, status=403, code="origin_not_allowed")

    def _check_host(self, host: str) -> None:
        """A page that points its own name at this machine sends no `Origin` with a GET, and reads the answer."""
        name = _hostname(host)
        if _cannot_be_rebound(name) or name in self._listed_hosts or "*" in self._cors_origins:
            return
        message = (
            f"with no API keys, the inspector is not served under the name {host[:200]!r}; "
            "use localhost or an IP address, or add the page's origin to `cors_origins`"
        )
        raise RequestError(message, status=403, code="host_not_allowed")


def _check_route(caller: Caller, path: str) -> None:
    if path != "/metrics":
        if caller.only_metrics:
            raise RequestError("this key is only for /metrics", status=403, code="route_not_allowed")
    elif caller.name and not (caller.only_metrics or caller.is_operator):
        message = "/metrics shows other keys' use, so a named key needs `only_metrics` or `operator` to read it"
        raise RequestError(message, status=403, code="route_not_allowed")


def _hostname(authority: str) -> str:
    try:
        return urlsplit(f"//{authority}").hostname or ""
    except ValueError:
        return ""


def _cannot_be_rebound(hostname: str) -> bool:
    """Whether no stranger's DNS server has a say in where this name leads."""
    try:
        ip_address(hostname)
    except ValueError:
        return hostname == "localhost"
    return True
