"""The routes that generate nothing: tokens, models, probes and metrics."""

import time
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any, TypeVar

from prometheus_client import CONTENT_TYPE_LATEST

from tokenweir.api.tokens import TokenRequest
from tokenweir.api.wire import parse
from tokenweir.server.connection import Connection, Ending
from tokenweir.server.gateway import Gateway
from tokenweir.server.limits import LIGHT_BYTES
from tokenweir.server.telemetry import Summary
from tokenweir.serving.replicas import ServedModel

T = TypeVar("T")
Handler = Callable[[Gateway, Connection], Awaitable[Summary]]

_STARTED_AT = int(time.time())


async def count_or_spell(schema: type[TokenRequest], gateway: Gateway, connection: Connection) -> Summary:
    """`/tokenize` and its like."""
    settings = gateway.settings
    with connection.work:
        async with gateway.intake.body(connection, settings) as body:
            connection.watch(0, settings.shutdown_grace)
            asked = await gateway.intake.work(len(body) <= LIGHT_BYTES, partial(parse, body, schema))
            model = gateway.catalog.look_up(asked.model)
            if model.codec is None:
                await gateway.catalog.find(asked.model)
            pool = model.pool()
            ending = await gateway.intake.work(
                False, lambda: Ending.json(asked.answer(pool.codec, pool.context_length))
            )
    return Summary(ending, model.name)


async def list_models(gateway: Gateway, connection: Connection) -> Summary:
    cards = [_card(model) for model in gateway.catalog.models.values()]
    return Summary(Ending.json({"object": "list", "data": cards}))


async def get_model(gateway: Gateway, connection: Connection) -> Summary:
    model = gateway.catalog.look_up(connection.scope["path_params"]["name"])
    return Summary(Ending.json(_card(model)))


def _card(model: ServedModel) -> dict[str, Any]:
    card = {"id": model.name, "object": "model", "created": _STARTED_AT, "owned_by": "tokenweir"}
    return card | {"max_model_len": model.context_length}


async def health(gateway: Gateway, connection: Connection) -> Summary:
    """The process lives, whatever its upstreams do."""
    return Summary(Ending.json({"status": "ok"}))


async def ready(gateway: Gateway, connection: Connection) -> Summary:
    """Every model has had its first try, at least one can be served, and the gateway is not shutting down."""
    if gateway.is_ready:
        return Summary(Ending.json({"status": "ready"}))
    if gateway.traffic.is_draining:
        return Summary(Ending.json({"status": "draining"}, 503))
    return Summary(Ending.json({"status": "no upstream" if gateway.catalog.is_started else "starting"}, 503))


async def metrics(gateway: Gateway, connection: Connection) -> Summary:
    return Summary(Ending(gateway.telemetry.exposition(), headers={"content-type": CONTENT_TYPE_LATEST}))
