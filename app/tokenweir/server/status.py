"""The routes that only report: models, probes and metrics."""

import time
from typing import Any

from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.requests import Request
from starlette.responses import Response

from tokenweir.api.errors import json_response
from tokenweir.server.gateway import Gateway
from tokenweir.serving.replicas import ServedModel

_STARTED_AT = int(time.time())


async def list_models(request: Request) -> Response:
    return json_response(
        {"object": "list", "data": [_card(model) for model in _gateway(request).catalog.models.values()]}
    )


async def get_model(request: Request, name: str) -> Response:
    return json_response(_card(_gateway(request).catalog.look_up(name)))


async def health() -> Response:
    """The process lives, whatever its upstreams do."""
    return json_response({"status": "ok"})


async def ready(request: Request) -> Response:
    """Every model has been loaded, at least one can be served, and the gateway is not shutting down."""
    gateway = _gateway(request)
    if gateway.is_ready:
        return json_response({"status": "ready"})
    if gateway.traffic.is_draining:
        return json_response({"status": "draining"}, 503)
    return json_response({"status": "no upstream" if gateway.catalog.is_started else "starting"}, 503)


async def metrics(request: Request) -> Response:
    return Response(generate_latest(_gateway(request).metrics.registry), media_type=CONTENT_TYPE_LATEST)


def _gateway(request: Request) -> Gateway:
    gateway: Gateway = request.app.state.gateway
    return gateway


def _card(model: ServedModel) -> dict[str, Any]:
    card = {"id": model.name, "object": "model", "created": _STARTED_AT, "owned_by": "tokenweir"}
    return card | {"max_model_len": model.context_length}
