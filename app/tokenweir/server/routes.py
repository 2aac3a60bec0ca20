"""The routes that generate nothing: tokens, embeddings, stored responses, models, probes and metrics."""

import time
from collections.abc import Awaitable, Callable
from contextlib import closing
from datetime import UTC, datetime
from typing import Any

from msgspec.structs import replace
from prometheus_client import CONTENT_TYPE_LATEST

from tokenweir.api.defaults import with_defaults
from tokenweir.api.dialects import Dialect, StateRoute
from tokenweir.api.embeddings import RelayedRequest, is_known_to
from tokenweir.api.tokens import MAX_COUNTED, TokenRequest
from tokenweir.api.wire import State, page_of
from tokenweir.errors import RequestError
from tokenweir.generation.job import private_salt, render_prompts
from tokenweir.generation.request import GenerationRequest
from tokenweir.generation.results import Usage
from tokenweir.routing.failover import ask
from tokenweir.routing.replicas import Replica, ServedModel
from tokenweir.server.connection import Connection, Ending
from tokenweir.server.exchange import for_caller, priority_for, recall_turns
from tokenweir.server.gateway import Gateway
from tokenweir.server.summary import Summary, refused
from tokenweir.upstream.remote import RemoteUpstream

Handler = Callable[[Gateway, Connection], Awaitable[Summary]]

_STARTED_AT = int(time.time())


async def count_or_spell(
    schema: type[TokenRequest], state: type[State], gateway: Gateway, connection: Connection
) -> Summary:
    """`/tokenize` and its like."""
    work = gateway.workload(connection, is_heavy=True)  # nobody waits for a first token here
    with connection.work, closing(gateway.uploads.open(connection, gateway.settings, work)) as upload:
        asked = await upload.read(schema)
        await gateway.catalog.until_known(asked.model)
        model = gateway.catalog.look_up(asked.model, connection.caller.models)
        if model.codec is None:
            await gateway.catalog.find(model.name)
        pool = model.pool()
        kept = state(gateway.store, connection.caller.owner, gateway.settings.max_body_bytes, gateway.catalog)
        asked = await kept.load(asked)
        connection.note_ignored(await work.run(asked.unread))
        ids = []
        if conversation := await work.run(asked.counted):
            # Those that would really be sent, with what is remembered of the history.
            request = GenerationRequest(conversation, sampling={"cache_salt": asked.cache_salt})
            request = with_defaults(request, asked, model.config)
            request, _ = await recall_turns(for_caller(request, pool, gateway, connection), pool, gateway, work)
            ids = await work.run(lambda: list(render_prompts(pool, request, MAX_COUNTED)[0].ids))
        ending = await work.run(lambda: Ending.json(asked.answer(pool.codec, pool.context_length, ids)))
    return Summary(ending, model.name)


async def relay(schema: type[RelayedRequest], gateway: Gateway, connection: Connection) -> Summary:
    """`/v1/embeddings` and `/v1/rerank`."""
    settings = gateway.settings
    work = gateway.workload(connection)

    headers = connection.upstream_headers(settings.forward_headers)

    async def pass_on(replica: Replica) -> bytes:
        if replica.relay is None:
            raise RequestError(f"this model cannot {asked.ability}: it runs on the embedded engine", param="model")
        body = asked.body()
        connection.note_ignored(asked.lacking_on(replica.relay.kind))
        priority = priority_for(asked.priority, [replica.relay.kind], gateway, connection)
        if priority is not None:
            body["priority"] = priority
        if gateway.has_private_caches and is_known_to(replica.relay.kind, "cache_salt"):
            body["cache_salt"] = private_salt(connection.caller.owner, asked.cache_salt)
        return await replica.relay.ask(asked.route, asked.ability, body, headers)

    name = ""
    try:
        with connection.work:
            gateway.traffic.enter(connection, settings.max_streams)
            with closing(gateway.uploads.open(connection, settings, work)) as upload:
                asked = await upload.read(schema)
            connection.note_ignored(asked.unread())
            await gateway.catalog.until_known(asked.model)
            name = gateway.catalog.look_up(asked.model, connection.caller.models).name
            model = await gateway.catalog.find(name)
            await gateway.traffic.admit(connection, 1, 1, settings.max_streams)  # only the server can count its tokens
            given = await ask(model, pass_on, settings)
            work.weigh_bytes(len(given))
            answer = await work.run(asked.answer, given, name)
            usage = Usage(answer["usage"].get("prompt_tokens") or answer["usage"].get("total_tokens") or 0)
            await gateway.traffic.release(connection, usage.total_tokens)
    except RequestError as error:
        return replace(refused(error, connection, name), operation=schema.operation)
    finally:
        gateway.traffic.leave(connection)
    return Summary(Ending.json(answer), name, operation=schema.operation, usage=usage)


async def from_state(dialect: Dialect, route: StateRoute, gateway: Gateway, connection: Connection) -> Summary:
    """A route that looks at what an API keeps for the caller, such as a stored response."""
    state = dialect.state(gateway.store, connection.caller.owner, gateway.settings.max_body_bytes, gateway.catalog)
    parameters = {**connection.query, **connection.scope["path_params"]}
    return Summary(Ending.json(await route(state, parameters)))


async def list_models(gateway: Gateway, connection: Connection) -> Summary:
    cards = [_card(model) for model in gateway.catalog.models_among(connection.caller.models).values()]
    return Summary(Ending.json(page_of(cards)))


async def get_model(gateway: Gateway, connection: Connection) -> Summary:
    model = gateway.catalog.look_up(connection.scope["path_params"]["name"], connection.caller.models)
    return Summary(Ending.json(_card(model)))


def _card(model: ServedModel) -> dict[str, Any]:
    """It has OpenAI's fields and Anthropic's."""
    modalities = ["text"]
    if model.takes_images:
        modalities.append("image")
    return {
        "id": model.name,
        "object": "model",
        "created": _STARTED_AT,
        "owned_by": "tokenweir",
        "type": "model",
        "display_name": model.name,
        "created_at": datetime.fromtimestamp(_STARTED_AT, UTC),
        "max_model_len": model.context_length,
        "max_output_tokens": model.default_max_tokens,
        "input_modalities": modalities,
    }


async def props(gateway: Gateway, connection: Connection) -> Summary:
    """llama-server's description of its model, from which its clients take the context and the template."""
    model = await gateway.catalog.find(connection.query.get("model"), connection.caller.models)
    pool = model.pool()
    told: dict[str, Any] = {"total_slots": 1}
    for upstream in pool.upstreams():
        if isinstance(upstream, RemoteUpstream):
            told |= upstream.card.props or {}
    told.pop("media_marker", None)  # the server makes it up so that no client can write it
    settings = {"params": {}, **told.get("default_generation_settings", {}), "n_ctx": pool.context_length}
    own = {
        "default_generation_settings": settings,
        "model_alias": model.name,
        "chat_template": pool.codec.files.template.source,
        "modalities": {"vision": model.takes_images, "audio": False},
    }
    return Summary(Ending.json(told | own), model.name)


async def health(gateway: Gateway, connection: Connection) -> Summary:
    """The process lives, whatever its upstreams do."""
    return Summary(Ending.json({"status": "ok"}))


async def ready(gateway: Gateway, connection: Connection) -> Summary:
    """Every model has had its first try, at least one can be served, and the gateway is not shutting down."""
    if gateway.is_ready:
        return Summary(Ending.json({"status": "ready"}))
    if gateway.traffic.is_draining:
        return Summary(Ending.json({"status": "draining"}, 503))
    if gateway.catalog.is_started:
        return Summary(Ending.json({"status": "no upstream"}, 503))
    return Summary(Ending.json({"status": "starting"}, 503))


async def metrics(gateway: Gateway, connection: Connection) -> Summary:
    return Summary(Ending(gateway.telemetry.exposition(), headers={"content-type": CONTENT_TYPE_LATEST}))
