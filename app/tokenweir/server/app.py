"""The ASGI app: its routes, and what every request passes on its way to one."""

from collections.abc import Awaitable, Mapping
from functools import cache, partial
from importlib.metadata import version
from typing import Any

from fastapi import FastAPI
from pydantic.json_schema import models_json_schema
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request
from starlette.types import ASGIApp, Receive, Scope, Send

from tokenweir.api.dialects import DIALECTS
from tokenweir.api.embeddings import EmbeddingRequest, RerankRequest
from tokenweir.api.tokens import DetokenizeRequest, TokenizeRequest
from tokenweir.api.wire import State, Wire
from tokenweir.config_source import ConfigSource
from tokenweir.errors import RequestError
from tokenweir.server import inspector, routes
from tokenweir.server.connection import IGNORED_HEADER, ClientLeftError, Connection, Ending, route_path
from tokenweir.server.exchange import exchange
from tokenweir.server.gateway import Gateway
from tokenweir.server.guard import Guard
from tokenweir.server.routes import Handler
from tokenweir.server.summary import Summary, explain, refused


def _post_routes() -> dict[str, tuple[type[Wire], Handler]]:
    """Each with the schema of its body."""
    posts: dict[str, tuple[type[Wire], Handler]] = {}
    for dialect in DIALECTS:
        posts |= dict.fromkeys(dialect.paths, (dialect.request, partial(exchange, dialect)))
        for path, schema in dialect.counting_routes.items():
            posts[path] = schema, partial(routes.count_or_spell, schema, dialect.state)
    for relayed in (EmbeddingRequest, RerankRequest):
        posts |= dict.fromkeys((relayed.route, *relayed.other_paths), (relayed, partial(routes.relay, relayed)))
    posts["/tokenize"] = TokenizeRequest, partial(routes.count_or_spell, TokenizeRequest, State)
    posts["/detokenize"] = DetokenizeRequest, partial(routes.count_or_spell, DetokenizeRequest, State)
    return posts


POST_ROUTES = _post_routes()
OTHER_ROUTES: dict[tuple[str, str], Handler] = {
    ("GET", "/v1/models"): routes.list_models,
    ("GET", "/models"): routes.list_models,
    ("GET", "/props"): routes.props,
    ("GET", "/v1/models/{name:path}"): routes.get_model,
    **{
        place: partial(routes.from_state, dialect, route)
        for dialect in DIALECTS
        for place, route in dialect.state_routes.items()
    },
    ("GET", "/health"): routes.health,
    ("GET", "/ready"): routes.ready,
    ("GET", "/metrics"): routes.metrics,
}
PROBES = frozenset({"/health", "/ready"})
_UNREPORTED = PROBES | {"/metrics", "/inspector/status"}  # all are polled
UNKNOWN_ROUTE = "other"  # in the log and the metrics, in place of a path that a client made up


class Route:
    """A handler as an ASGI app."""

    def __init__(self, gateway: Gateway, name: str, handler: Handler) -> None:
        self._gateway = gateway
        self._name = name
        self._handler = handler

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        connection = Connection(scope, receive, send)
        is_reported = connection.path not in _UNREPORTED
        spans = None
        if is_reported:
            spans = self._gateway.telemetry.begin(connection, self._name)
        try:
            summary = await self._handler(self._gateway, connection)
        except ClientLeftError:
            summary = Summary(None)
        except Exception as failure:
            summary = refused(explain(failure, connection), connection)
        finally:
            connection.stop_watching()
        # First, so that a client that has its whole answer can count on finding it in the metrics.
        if is_reported:
            self._gateway.telemetry.report(connection, self._name, summary, spans)
        if summary.ending:
            await connection.finish(summary.ending)


def _refusing(gateway: Gateway, error: RequestError) -> Route:
    async def refuse(_: Gateway, connection: Connection) -> Summary:
        return refused(error, connection)

    return Route(gateway, UNKNOWN_ROUTE, refuse)


class DirectPosts:
    """Middleware that hands a POST straight to its route. The layers that it skips have nothing to do for one."""

    def __init__(self, app: ASGIApp, routes: Mapping[str, Route]) -> None:
        self._app = app
        self._routes = routes

    def __call__(self, scope: Scope, receive: Receive, send: Send) -> Awaitable[None]:
        if scope.get("method") == "POST" and (route := self._routes.get(route_path(scope))):
            return route(scope, receive, send)
        return self._app(scope, receive, send)


def build_app(source: ConfigSource) -> FastAPI:
    """The app for a user's own server, to which they may add routes and middleware."""
    gateway = Gateway(source)
    app = _app_of_routes(gateway)
    app.user_middleware += _middleware(gateway)
    return app


def own_app(gateway: Gateway) -> ASGIApp:
    """The app for our own server. The middleware stands in front of FastAPI, so a POST passes none of its layers."""
    app: ASGIApp = _app_of_routes(gateway)
    for layer, arguments, options in reversed(_middleware(gateway)):
        app = layer(app, *arguments, **options)
    return app


def _app_of_routes(gateway: Gateway) -> FastAPI:
    app = FastAPI(
        title="tokenweir",
        version=version("tokenweir"),
        lifespan=gateway.lifespan,
        openapi_url=None,
        # FastAPI's own would be a second span around each of ours.
        telemetry={"tracing": False, "metrics": False, "logs": False, "auto_configure": False},
    )
    app.state.gateway = gateway
    handlers = {("POST", path): handler for path, (_, handler) in POST_ROUTES.items()} | OTHER_ROUTES | _DOCUMENT_ROUTE
    if gateway.settings.inspector:
        handlers |= {**inspector.pages(), **inspector.DATA_ROUTES}
    for (method, path), handler in handlers.items():
        app.router.add_route(path, Route(gateway, path, handler), [method])  # type: ignore[arg-type]
    app.add_exception_handler(HTTPException, _no_such_route)
    return app


def _middleware(gateway: Gateway) -> list[Middleware]:
    """In the order in which a request passes it."""
    settings = gateway.settings
    layers = []
    if origins := settings.cors_origins:
        exposed = ["x-request-id", "request-id", "retry-after", IGNORED_HEADER]
        layers.append(Middleware(CORSMiddleware, origins, ["GET", "POST", "DELETE"], ["*"], expose_headers=exposed))
    page_paths = set()
    data_paths = set()
    if settings.inspector:
        page_paths = {path for _, path in inspector.pages()}
        data_paths = {path for _, path in inspector.DATA_ROUTES}
    guard = Middleware(
        Guard,
        gateway.keys,
        settings.cors_origins,
        open_paths=PROBES | page_paths,
        inspector_paths=page_paths | data_paths,
        refusing=partial(_refusing, gateway),
    )
    posts = {path: Route(gateway, path, handler) for path, (_, handler) in POST_ROUTES.items()}
    return [*layers, guard, Middleware(DirectPosts, posts)]


async def _no_such_route(request: Request, error: Any) -> Any:
    plain_gets = [path for method, path in OTHER_ROUTES if method == "GET" and "{" not in path]
    served = f"POST {', '.join(POST_ROUTES)}; GET {', '.join(plain_gets)}"
    message = f"{request.method} {route_path(request.scope)[:200]} is not served. These are: {served}"
    known = RequestError(message, status=error.status_code, code="unknown_route")
    if "sec-websocket-key" in request.headers:  # Codex falls back to HTTP at once on this status, and on no other
        known = RequestError("there are no WebSockets here: use a POST", status=426, code="websocket_not_served")
    known.headers = error.headers or {}  # `Allow`
    return _refusing(request.app.state.gateway, known)


@cache
def _openapi_document() -> dict[str, Any]:
    """The routes read their own bodies, so FastAPI does not know their schemas."""
    schemas = [(schema, "validation") for schema, _ in POST_ROUTES.values()]
    references, definitions = models_json_schema(schemas, ref_template="#/components/schemas/{model}")  # type: ignore[arg-type]
    responses = {"200": {"description": "OK"}}
    paths: dict[str, dict[str, Any]] = {}
    for path, (schema, _) in POST_ROUTES.items():
        body = {"required": True, "content": {"application/json": {"schema": references[schema, "validation"]}}}
        paths[path] = {"post": {"requestBody": body, "responses": responses}}
    for method, pattern in OTHER_ROUTES:
        path = pattern.replace(":path", "")
        names = [step[1:-1] for step in path.split("/") if step.startswith("{")]
        parameters = [{"name": name, "in": "path", "required": True, "schema": {"type": "string"}} for name in names]
        paths.setdefault(path, {})[method.lower()] = {"parameters": parameters, "responses": responses}
    info = {"title": "tokenweir", "version": version("tokenweir")}
    return {"openapi": "3.1.0", "info": info, "paths": paths, "components": {"schemas": definitions["$defs"]}}


async def _openapi(gateway: Gateway, connection: Connection) -> Summary:
    return Summary(Ending.json(await gateway.workload(connection, is_heavy=True).run(_openapi_document)))


_DOCUMENT_ROUTE = {("GET", "/openapi.json"): _openapi}
