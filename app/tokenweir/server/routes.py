"""The routes that generate nothing: tokens, embeddings, stored responses, models, probes and metrics."""

import time
from collections.abc import Awaitable, Callable
from datetime import UTC, datetime
from functools import partial
from typing import Annotated, Any, Literal

from prometheus_client import CONTENT_TYPE_LATEST
from pydantic import Field

from tokenweir.api.embeddings import RelayedRequest
from tokenweir.api.tokens import MAX_COUNTED, TokenRequest
from tokenweir.api.wire import Wire, parse, validate
from tokenweir.errors import RequestError
from tokenweir.generation.request import GenerationRequest
from tokenweir.generation.steps import Usage
from tokenweir.memory.turns import Recall
from tokenweir.prompt.conversation import Conversation
from tokenweir.server.connection import Connection, Ending
from tokenweir.server.exchange import error_code, refusal
from tokenweir.server.gateway import Gateway
from tokenweir.server.limits import LIGHT_BYTES
from tokenweir.server.telemetry import Summary
from tokenweir.serving.replicas import Pool, Replica, ServedModel

Handler = Callable[[Gateway, Connection], Awaitable[Summary]]

_STARTED_AT = int(time.time())


async def count_or_spell(schema: type[TokenRequest], gateway: Gateway, connection: Connection) -> Summary:
    """`/tokenize` and its like."""
    settings = gateway.settings
    work = gateway.intake.work
    with connection.work:
        async with gateway.intake.body(connection, settings) as body:
            connection.watch(0, settings.shutdown_grace)
            is_light = len(body) <= LIGHT_BYTES
            asked = await work(is_light, partial(parse, body, schema))
            model = gateway.catalog.look_up(asked.model, connection.caller.models)
            if model.codec is None:
                await gateway.catalog.find(model.name)
            pool = model.pool()
            conversation = await work(is_light, asked.counted)
            ids = await _prompt_ids(gateway, connection, pool, conversation, asked.cache_salt) if conversation else []
            ending = await work(False, lambda: Ending.json(asked.answer(pool.codec, pool.context_length, ids)))
    return Summary(ending, model.name)


async def _prompt_ids(
    gateway: Gateway, connection: Connection, pool: Pool, conversation: Conversation, salt: str | None
) -> list[int]:
    """Those that would really be sent, with what is remembered of the history."""
    work = gateway.intake.work
    request = GenerationRequest(conversation, sampling={"extensions": {"cache_salt": salt or None}})
    if gateway.store:
        recall = await work(False, partial(Recall, connection.caller.owner, pool, request, conversation))
        request = await work(False, partial(recall.restored, await recall.fetch(gateway.store)))
    assert request.conversation
    prompt = await work(False, partial(pool.codec.render, request.conversation, MAX_COUNTED, pool.vision))
    return await work(False, partial(list, prompt.ids))


async def relay(schema: type[RelayedRequest], gateway: Gateway, connection: Connection) -> Summary:
    """`/v1/embeddings` and `/v1/rerank`."""
    settings = gateway.settings

    async def ask(replica: Replica) -> bytes:
        if replica.relay is None:
            raise RequestError(f"this model cannot {asked.ability}: it runs on the embedded engine", param="model")
        return await replica.relay.ask(asked.route, asked.ability, asked.body(), connection.trace_headers)

    try:
        with connection.work:
            gateway.traffic.enter(connection, settings.max_streams)
            async with gateway.intake.body(connection, settings) as body:
                connection.watch(0, settings.shutdown_grace)
                asked = await gateway.intake.work(len(body) <= LIGHT_BYTES, partial(parse, body, schema))
                del body
            model = await gateway.catalog.find(asked.model, connection.caller.models)
            gateway.traffic.admit(connection, 1, settings.max_streams)
            try:
                given = await model.ask(ask, settings)
            except RequestError as error:
                return Summary(refusal(error, connection), model.name, error_code(error))
            answer = await gateway.intake.work(len(given) <= LIGHT_BYTES, partial(asked.answer, given, model.name))
    finally:
        gateway.traffic.leave(connection)
    usage = Usage(answer["usage"].get("prompt_tokens") or answer["usage"].get("total_tokens") or 0, 0, 0, 0)
    return Summary(Ending.json(answer), model.name, usage=usage)


async def get_response(gateway: Gateway, connection: Connection) -> Summary:
    if connection.query.get("stream") == "true":
        raise RequestError("a stored response cannot be streamed", param="stream")
    entry = await gateway.responses_of(connection.caller).get(connection.scope["path_params"]["id"])
    return Summary(Ending.json(entry.response))


async def delete_response(gateway: Gateway, connection: Connection) -> Summary:
    response_id = connection.scope["path_params"]["id"]
    await gateway.responses_of(connection.caller).delete(response_id)
    return Summary(Ending.json({"id": response_id, "object": "response", "deleted": True}))


class _Page(Wire):
    after: str | None = None
    limit: Annotated[int, Field(ge=1, le=100)] = 20
    order: Literal["asc", "desc"] = "desc"


async def list_input_items(gateway: Gateway, connection: Connection) -> Summary:
    page = validate(dict(connection.query), _Page)
    items = await gateway.responses_of(connection.caller).input_items(connection.scope["path_params"]["id"])
    if page.order == "desc":
        items.reverse()
    ids = [item["id"] for item in items]
    if page.after and page.after not in ids:
        raise RequestError("`after` is not the id of one of these items", param="after")
    start = ids.index(page.after) + 1 if page.after else 0
    shown = items[start : start + page.limit]
    ends = {"first_id": shown[0]["id"] if shown else None, "last_id": shown[-1]["id"] if shown else None}
    return Summary(Ending.json({"object": "list", "data": shown, **ends, "has_more": start + page.limit < len(items)}))


async def list_models(gateway: Gateway, connection: Connection) -> Summary:
    cards = [_card(model) for model in gateway.catalog.models_among(connection.caller.models).values()]
    ends = {"first_id": cards[0]["id"] if cards else None, "last_id": cards[-1]["id"] if cards else None}
    return Summary(Ending.json({"object": "list", "data": cards, **ends, "has_more": False}))


async def get_model(gateway: Gateway, connection: Connection) -> Summary:
    model = gateway.catalog.look_up(connection.scope["path_params"]["name"], connection.caller.models)
    return Summary(Ending.json(_card(model)))


def _card(model: ServedModel) -> dict[str, Any]:
    """It has OpenAI's fields and Anthropic's."""
    return {
        "id": model.name,
        "object": "model",
        "created": _STARTED_AT,
        "owned_by": "tokenweir",
        "type": "model",
        "display_name": model.name,
        "created_at": datetime.fromtimestamp(_STARTED_AT, UTC),
        "max_model_len": model.context_length,
        "input_modalities": ["text", "image"] if model.takes_images else ["text"],
    }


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
