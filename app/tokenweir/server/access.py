"""API keys."""

from collections.abc import Awaitable, Container
from hashlib import sha256
from hmac import compare_digest

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from tokenweir.api.errors import error_response
from tokenweir.config import ServerConfig
from tokenweir.errors import RequestError, SetupError
from tokenweir.model.source import read_text


def read_keys(settings: ServerConfig) -> list[str]:
    if settings.api_key_file is None:
        return settings.api_keys
    lines = map(str.strip, read_text(settings.api_key_file).splitlines())
    if not (keys := [line for line in lines if line and not line.startswith("#")]):
        raise SetupError(f"{settings.api_key_file} holds no key: write one on each line")
    return settings.api_keys + keys


class KeyGuard:
    def __init__(self, app: ASGIApp, keys: list[str], open_paths: Container[str]) -> None:
        self._app, self._open_paths = app, open_paths
        self._digests = [sha256(key.encode()).digest() for key in keys]  # of one length, so time tells nothing

    def __call__(self, scope: Scope, receive: Receive, send: Send) -> Awaitable[None]:
        if scope["type"] != "http" or scope["path"] in self._open_paths or self._has_key(Headers(scope=scope)):
            return self._app(scope, receive, send)
        message = "a valid API key is needed, as `Authorization: Bearer KEY` or `x-api-key: KEY`"
        error = scope["state"]["record"].error = RequestError(message, status=401, code="invalid_api_key")
        return error_response(error, scope["path"])(scope, receive, send)

    def _has_key(self, headers: Headers) -> bool:
        scheme, _, bearer = headers.get("authorization", "").partition(" ")
        given = (bearer if scheme.lower() == "bearer" else "", headers.get("x-api-key", ""))
        digests = [sha256(key.strip().encode("latin-1")).digest() for key in given]
        return sum(compare_digest(digest, known) for digest in digests for known in self._digests) > 0
