"""What the gateway already knows of each model. No server is asked, so a dormant model stays so."""

from typing import Any

from starlette.requests import Request
from starlette.responses import Response

from tokenweir.api.errors import json_response
from tokenweir.api.gateway import Gateway
from tokenweir.formats.library import format_as_yaml
from tokenweir.formats.recognise import Recognition
from tokenweir.generation.served import ServedModel
from tokenweir.upstream.pool import Replica


async def status(request: Request) -> Response:
    gateway: Gateway = request.app.state.gateway
    models = [_model(model) for model in gateway.catalog.models.values()]
    return json_response({"is_started": gateway.catalog.is_started, "models": models})


def _model(model: ServedModel) -> dict[str, Any]:
    replicas = model.pool.replicas
    dormant = [{"label": label, "health": "dormant"} for label in sorted(model.dormant_on - replicas.keys())]
    return {
        "name": model.name,
        "context_length": model.context_length,
        "format": _format(model.loaded_codec.recognition) if model.loaded_codec else None,
        "replicas": [*map(_replica, replicas.values()), *dormant],
    }


def _format(recognition: Recognition) -> dict[str, Any]:
    return {
        "name": recognition.format.name,
        "reason": recognition.reason,
        "is_fully_served": recognition.is_fully_served,
        "probes": recognition.probes,
        "yaml": format_as_yaml(recognition.format),
    }


def _replica(replica: Replica) -> dict[str, Any]:
    health = "down" if not replica.is_healthy else "suspect" if replica.is_suspect else "healthy"
    return {"label": replica.label, "kind": replica.upstream.kind, "health": health, "streams": replica.streams}
