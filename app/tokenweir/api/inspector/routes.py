"""The page's files, which anyone may load, and its data routes, which need the API key like any other."""

from importlib.resources import files
from pathlib import PurePath

from fastapi import FastAPI
from starlette.responses import Response

from tokenweir.api.inspector.chat import chat
from tokenweir.api.inspector.paste import paste
from tokenweir.api.inspector.status import status

_MEDIA_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; base-uri 'none'; "
    "form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'; trusted-types 'none'"
)
_HEADERS = {"Content-Security-Policy": _POLICY, "X-Content-Type-Options": "nosniff", "Cache-Control": "no-cache"}


def add_inspector(app: FastAPI) -> set[str]:
    """Return the paths that need no key."""
    app.add_api_route("/inspector/chat", chat, methods=["POST"], include_in_schema=False)
    app.add_api_route("/inspector/paste", paste, methods=["POST"], include_in_schema=False)
    app.add_api_route("/inspector/status", status, include_in_schema=False)
    open_paths = set()
    for file in (files(__package__) / "static").iterdir():
        if media_type := _MEDIA_TYPES.get(PurePath(file.name).suffix):
            open_paths.add(path := "/" if file.name == "index.html" else f"/inspector/static/{file.name}")
            _add_file(app, path, file.read_bytes(), media_type)
    return open_paths


def _add_file(app: FastAPI, path: str, content: bytes, media_type: str) -> None:
    async def send() -> Response:
        return Response(content, headers=_HEADERS, media_type=media_type)

    app.add_api_route(path, send, methods=["GET", "HEAD"], include_in_schema=False)
