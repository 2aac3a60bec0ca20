"""The inspector's routes: the page's files, which anyone may load, and its data, which needs the API key."""

from collections.abc import Iterable
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from importlib.resources import files
from ipaddress import ip_address
from itertools import islice, starmap
from pathlib import PurePath
from typing import Annotated, Any, Literal
from urllib.parse import urlsplit

from msgspec.structs import replace
from pydantic import Field

from tokenweir.api.chat.encoder import ChatEncoder, chat_message
from tokenweir.api.chat.request import ChatRequest, ChatTool
from tokenweir.api.dialects import Dialect
from tokenweir.api.wire import Wire, data_frame
from tokenweir.call_faults import judge_calls
from tokenweir.codec import Codec
from tokenweir.errors import RequestError
from tokenweir.formats.choice import Recognition
from tokenweir.formats.definitions import format_as_yaml
from tokenweir.generation.job import Job
from tokenweir.generation.request import GenerationRequest
from tokenweir.generation.results import ReplyResult, Step
from tokenweir.inspector.findings import remarks_on
from tokenweir.inspector.prefixes import Outline, find_parting, outline_of, repeatable_ids
from tokenweir.inspector.recent import RecentReply
from tokenweir.inspector.token_view import (
    LiveView,
    Reading,
    bad_entries,
    is_list_of_ids,
    output_ids,
    prompt_tokens,
    read_output,
    replay,
)
from tokenweir.routing.replicas import Replica, ServedModel, State
from tokenweir.server.connection import Connection, Ending
from tokenweir.server.exchange import exchange
from tokenweir.server.gateway import Gateway
from tokenweir.server.routes import Handler
from tokenweir.server.summary import Summary

MAX_CHARACTERS = 500_000
MAX_LISTED = 200
_LISTED = ("name", "id", "response_id", "choice", "time", "model", "key", "finish_reason", "error", "client_left")


@dataclass(frozen=True)
class LastTurn:
    """What the Chat view's next prompt is compared with. The page is given it, and sends it back, so none is kept."""

    ids: list[int]
    outline: Outline


class InspectedRequest(ChatRequest):
    """A chat request whose stream also shows its tokens. It takes the same way as any other."""

    n: Annotated[int, Field(ge=1, le=1)] = 1
    stream: Literal[True] = True
    last_turn: LastTurn | None = None

    def generation(self) -> GenerationRequest:
        return replace(super().generation(), id_report="live")


class InspectedEncoder(ChatEncoder):
    """The chat encoder, with frames for the prompt's tokens, the reply's, and what there is to say of them."""

    def __init__(self, request: InspectedRequest, job: Job) -> None:
        super().__init__(request, job)
        assert job.request.conversation
        self._conversation = job.request.conversation
        self._vocabulary = vocabulary = job.codec.vocabulary
        prompt = job.prompts[0]
        parting = None
        if last := request.last_turn:
            parting = find_parting(vocabulary, last.ids, last.outline, prompt.ids, outline_of(self._conversation))
        tokens = prompt_tokens(vocabulary, prompt.ids, prompt.reused, prompt.images)
        self._prompt = data_frame({"prompt": tokens, "parting": parting})
        self._view = LiveView(vocabulary)
        self._mends_shown = 0

    def first_chunks(self) -> bytes:
        return self._prompt + super().first_chunks()

    def step(self, step: Step) -> bytes:
        so_far = step.provenance
        assert so_far
        start, tokens = self._view.follow(step)
        shown: dict[str, Any] = {}
        if start is not None:
            shown |= {"start": start, "tokens": tokens}
        if step.result:
            shown |= self._conclusion(step.result.replies[0])
        elif len(so_far.mends) > self._mends_shown:
            self._mends_shown = len(so_far.mends)
            shown["remarks"] = remarks_on(self._vocabulary, so_far.ids, (), so_far.decoder.readings, so_far.mends)
        if shown:
            return super().step(step) + data_frame(shown)
        return super().step(step)

    def _conclusion(self, reply: ReplyResult) -> dict[str, Any]:
        ids = [*self.job.prompts[0].ids, *reply.ids[: repeatable_ids(reply, self.job)]]
        return {
            "calls": judge_calls(reply.turn.calls, reply.call_outcomes, reply.decoder.tools),
            "remarks": remarks_on(self._vocabulary, reply.ids, reply.slips, reply.readings, reply.mends),
            "last_turn": LastTurn(ids, outline_of(self._conversation, reply.turn)),
        }


class PasteRequest(Wire):
    """A model's raw output, to be read."""

    model: str | None = None
    output: str
    is_ids: bool | None = None
    tools: list[ChatTool] | None = None


async def paste(gateway: Gateway, connection: Connection) -> Summary:
    work = gateway.workload(connection, is_heavy=True)
    with closing(gateway.uploads.open(connection, gateway.settings, work)) as upload:
        asked = await upload.read(PasteRequest)
        if len(asked.output) > MAX_CHARACTERS:
            message = f"the output is over {MAX_CHARACTERS} characters long: give it to `tokenweir parse`"
            raise RequestError(message, status=413, param="output", code="request_too_large")
        model = gateway.catalog.look_up(asked.model, connection.caller.models)  # `find` would wake a dormant model
        if model.codec is None and model.can_be_served:
            message = f"{model.name} is dormant, so its format is not known yet: send it a chat message first"
            raise RequestError(message, status=503, code="model_unavailable")
        reasoning_field = model.config.reasoning_field or gateway.settings.reasoning_field
        return Summary(await work.run(_read, model.pool().codec, asked, reasoning_field))


def _read(codec: Codec, asked: PasteRequest, reasoning_field: str) -> Ending:
    reading = read_output(codec, output_ids(codec, asked.output, asked.is_ids), asked.tools)
    shown = _shown(reading, reasoning_field) | {"read_as": "text", "bad_entries": []}
    if asked.is_ids or (asked.is_ids is None and is_list_of_ids(asked.output)):
        shown["read_as"] = "ids"
    if asked.is_ids is not False:
        shown["bad_entries"] = [entry[:40] for entry in bad_entries(codec, asked.output)[:5]]
    return Ending.json(shown)


def _shown(reading: Reading, reasoning_field: str) -> dict[str, Any]:
    return {
        "message": chat_message(reading.turn, reasoning_field),
        "finish_reason": reading.finish_reason,
        "tokens": reading.tokens,
        "calls": reading.calls,
        "remarks": reading.remarks,
    }


async def list_recent(gateway: Gateway, connection: Connection) -> Summary:
    """Newest first."""
    wanted = connection.query.get("id", "")
    only_faults = connection.query.get("faults") == "true"
    work = gateway.workload(connection, is_heavy=True)  # each call is held against its schema
    return Summary(await work.run(_listed, _visible_replies(gateway, connection), wanted, only_faults))


def _listed(replies: list[RecentReply], wanted: str, only_faults: bool) -> Ending:
    matching = (each for each in replies if each.goes_by(wanted) and (not only_faults or each.has_fault))
    return Ending.json({"replies": [_row(each) for each in islice(matching, MAX_LISTED)]})


def _row(reply: RecentReply) -> dict[str, Any]:
    return {name: getattr(reply.record, name) for name in _LISTED} | {"has_fault": reply.has_fault}


async def show_recent(gateway: Gateway, connection: Connection) -> Summary:
    """A reply is asked for by its record's name, since clients may give many requests one id."""
    replies = _visible_replies(gateway, connection)
    for position, reply in enumerate(replies):
        if reply.record.name == connection.query.get("name"):
            work = gateway.workload(connection, is_heavy=True)
            return Summary(await work.run(_replayed, reply, replies[position + 1 :]))
    raise RequestError("that reply is no longer kept", status=404)


def _replayed(reply: RecentReply, earlier: list[RecentReply]) -> Ending:
    """The tokens are read again. All else is as the client got it."""
    record = reply.record
    vocabulary = reply.codec.vocabulary
    shown = {
        "message": record.message,
        "error_message": record.error_message,
        "ignored": record.ignored,
        "prompt": prompt_tokens(vocabulary, record.prompt_ids, starmap(range, record.reused)),
        "parting": reply.parting_from(earlier),
        "tokens": replay(reply.codec, record).tokens,
        "calls": reply.record.judge_calls(),
        "remarks": remarks_on(vocabulary, record.output_ids, record.slips, record.readings, record.mends),
    }
    return Ending.json(_row(reply) | shown)


def _visible_replies(gateway: Gateway, connection: Connection) -> list[RecentReply]:
    if not gateway.settings.recent_replies:
        raise RequestError("no replies are kept: set `recent_replies` in the config", status=404, code="not_kept")
    if not (gateway.keys or _is_local(connection)):
        raise RequestError("with no API keys, recent replies are shown only on loopback", status=403)
    caller = connection.caller
    own = (each for each in gateway.recent if caller.is_operator or each.owner == caller.owner)
    return [each for each in own if caller.models is None or each.record.model in caller.models]


def _is_local(connection: Connection) -> bool:
    """A proxy on this machine does not count, nor a web page that has pointed its own name at 127.0.0.1."""
    headers = connection.headers
    if any(name in headers for name in ("forwarded", "x-forwarded-for", "x-real-ip")):
        return False
    try:
        hosts = (connection.scope.get("client") or [""])[0], urlsplit(f"//{headers.get('host')}").hostname or ""
        return all(host == "localhost" or ip_address(host.removeprefix("::ffff:")).is_loopback for host in hosts)
    except ValueError:
        return False


async def status(gateway: Gateway, connection: Connection) -> Summary:
    catalog = gateway.catalog
    allowed = connection.caller.models
    health = catalog.replica_health()
    models = [
        _model(model, _silent_replicas(health, name, model.replicas))
        for name, model in catalog.models_among(allowed).items()
    ]
    nameless = []
    if allowed is None:  # a key for some models is not told of servers that may have others
        nameless = _silent_replicas(health, "", ())
    return Summary(Ending.json({"is_started": catalog.is_started, "models": models, "nameless_replicas": nameless}))


def _silent_replicas(
    health: Iterable[tuple[str, str, State]], name: str, known: Iterable[Replica]
) -> list[dict[str, Any]]:
    """A row for each of a model's configured servers that has never answered."""
    labels = {replica.label for replica in known}
    return [
        {"label": label, "health": state, "is_silent": True}
        for model, label, state in health
        if model == name and label not in labels
    ]


def _model(model: ServedModel, silent_replicas: list[dict[str, Any]]) -> dict[str, Any]:
    return {
        "name": model.name,
        "takes_images": model.takes_images,
        "context_length": model.context_length,
        "format": model.codec and _format(model.codec.recognition),
        "replicas": [*map(_replica, model.replicas), *silent_replicas],
    }


def _format(recognition: Recognition) -> dict[str, Any]:
    return {
        "name": recognition.format.name,
        "reason": recognition.reason,
        "is_fully_served": recognition.is_fully_served,
        "probes": recognition.probes,
        "doubts": recognition.doubts,
        "yaml": format_as_yaml(recognition.format),
    }


def _replica(replica: Replica) -> dict[str, Any]:
    row: dict[str, Any] = {"label": replica.label, "health": replica.state}
    if replica.upstream:
        row |= {"kind": replica.upstream.kind, "streams": replica.streams}
    if replica.prompt_difference:
        row["prompt_difference"] = replica.prompt_difference
    return row


_CHAT = Dialect(("/inspector/chat",), InspectedRequest, InspectedEncoder)
DATA_ROUTES: dict[tuple[str, str], Handler] = {
    ("POST", "/inspector/chat"): partial(exchange, _CHAT),
    ("POST", "/inspector/paste"): paste,
    ("GET", "/inspector/status"): status,
    ("GET", "/inspector/recent"): list_recent,
    ("GET", "/inspector/reply"): show_recent,
}
_MEDIA_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; base-uri 'none'; "
    "form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'; trusted-types 'none'"
)
_HEADERS = {"Content-Security-Policy": _POLICY, "X-Content-Type-Options": "nosniff", "Cache-Control": "no-cache"}


def pages() -> dict[tuple[str, str], Handler]:
    """A route for each of the page's files."""
    routes: dict[tuple[str, str], Handler] = {}
    for file in (files("tokenweir.inspector") / "static").iterdir():
        if media_type := _MEDIA_TYPES.get(PurePath(file.name).suffix):
            path = f"/inspector/static/{file.name}"
            if file.name == "index.html":
                path = "/"
            headers = _HEADERS | {"content-type": f"{media_type}; charset=utf-8"}
            routes["GET", path] = partial(_send_file, Ending(file.read_bytes(), headers=headers))
    return routes


async def _send_file(file: Ending, gateway: Gateway, connection: Connection) -> Summary:
    return Summary(file)
