"""The ASGI app: its routes, and the middleware around them."""

from collections.abc import Awaitable, Callable
from importlib.metadata import version
from typing import Any

from fastapi import FastAPI
from pydantic.json_schema import models_json_schema
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import ASGIApp

from tokenweir.api import tokens
from tokenweir.api.anthropic.request import MessagesRequest
from tokenweir.api.body import Wire
from tokenweir.api.chat.request import ChatRequest
from tokenweir.api.completions import CompletionRequest
from tokenweir.api.errors import as_request_error, error_response
from tokenweir.api.responses.request import ResponsesRequest
from tokenweir.config import Config
from tokenweir.errors import RequestError
from tokenweir.inspector.routes import add_inspector
from tokenweir.server import status
from tokenweir.server.access import KeyGuard, read_keys
from tokenweir.server.exchange import generation_route
from tokenweir.server.gateway import Gateway
from tokenweir.server.observe import Observer, Record

POST_ROUTES: dict[str, tuple[type[Wire], Callable[[Request], Awaitable[Response]]]] = {
    "/v1/chat/completions": (ChatRequest, generation_route(ChatRequest)),
    "/v1/completions": (CompletionRequest, generation_route(CompletionRequest)),
    "/v1/responses": (ResponsesRequest, generation_route(ResponsesRequest)),
    "/v1/messages": (MessagesRequest, generation_route(MessagesRequest)),
    "/v1/messages/count_tokens": (MessagesRequest, tokens.count_tokens),
    "/tokenize": (tokens.TokenizeRequest, tokens.tokenize),
    "/detokenize": (tokens.DetokenizeRequest, tokens.detokenize),
}
GET_ROUTES: dict[str, Callable[..., Awaitable[Response]]] = {
    "/v1/models": status.list_models,
    "/v1/models/{name:path}": status.get_model,
    "/health": status.health,
    "/ready": status.ready,
    "/metrics": status.metrics,
}
PROBES = frozenset({"/health", "/ready"})
_SCHEMAS = "#/components/schemas/{model}"


class _App(FastAPI):
    def build_middleware_stack(self) -> ASGIApp:
        """The observer goes outside even FastAPI's own middleware, so that it sees every answer."""
        return Observer(super().build_middleware_stack(), self.state.gateway.metrics)

    def openapi(self) -> dict[str, Any]:
        """The POST routes read their own bodies, so FastAPI does not know their schemas."""
        if self.openapi_schema is None:
            references, schemas = models_json_schema(
                [(schema, "validation") for schema, _ in POST_ROUTES.values()], ref_template=_SCHEMAS
            )
            document = super().openapi()
            document.setdefault("components", {}).setdefault("schemas", {}).update(schemas["$defs"])
            for path, (schema, _) in POST_ROUTES.items():
                body = {"required": True, "content": {"application/json": {"schema": references[schema, "validation"]}}}
                document["paths"][path] = {"post": {"requestBody": body, "responses": {"200": {"description": "OK"}}}}
        return super().openapi()


def build_app(config: Config) -> FastAPI:
    gateway = Gateway(config)
    app = _App(
        title="tokenweir", version=version("tokenweir"), lifespan=gateway.lifespan, docs_url=None, redoc_url=None
    )
    app.state.gateway = gateway
    for path, (_, endpoint) in POST_ROUTES.items():
        app.add_route(path, endpoint, methods=["POST"])
    for path, report in GET_ROUTES.items():
        app.add_api_route(path, report)
    page_paths = add_inspector(app) if config.server.inspector else set()
    for kind in (RequestError, HTTPException, Exception):
        app.add_exception_handler(kind, _answer_error)

    # The last one added is the first to see a request.
    if keys := read_keys(config.server):
        app.add_middleware(KeyGuard, keys, PROBES | page_paths)
    if origins := config.server.cors_origins:
        app.add_middleware(CORSMiddleware, origins, ["GET", "POST"], ["*"], expose_headers=["x-request-id"])
    return app


async def _answer_error(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        served = f"POST {', '.join(POST_ROUTES)}; GET {', '.join(path for path in GET_ROUTES if '{' not in path)}"
        message = f"{request.method} {request.scope['path'][:200]} is not served. These are: {served}"
        error = RequestError(message, status=error.status_code, code="unknown_route")
    record: Record = request.state.record
    known = record.error = as_request_error(error)
    if record.asked and (frames := record.asked.refusal_as_stream(known)):
        return Response(frames, media_type="text/event-stream")
    return error_response(known, request.scope["path"])
