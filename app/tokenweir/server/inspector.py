"""The inspector's routes: the page's files, which anyone may load, and its data, which needs the API key."""

from contextlib import closing
from functools import partial
from importlib.resources import files
from ipaddress import ip_address
from itertools import starmap
from pathlib import PurePath
from typing import Annotated, Any, Literal
from urllib.parse import urlsplit

from msgspec.structs import replace
from pydantic import Field

from tokenweir.api.chat.encoder import ChatEncoder, chat_message
from tokenweir.api.chat.request import ChatRequest, ChatTool
from tokenweir.api.dialects import Dialect
from tokenweir.api.wire import Wire, data_frame
from tokenweir.codec import Codec
from tokenweir.errors import RequestError
from tokenweir.formats.choice import Recognition
from tokenweir.formats.definitions import format_as_yaml
from tokenweir.generation.job import Job
from tokenweir.generation.request import GenerationRequest
from tokenweir.generation.results import Step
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
    show_mend,
)
from tokenweir.records import Record
from tokenweir.routing.replicas import Replica, ServedModel
from tokenweir.server.connection import Connection, Ending
from tokenweir.server.exchange import exchange
from tokenweir.server.gateway import Gateway
from tokenweir.server.routes import Handler
from tokenweir.server.summary import Summary

MAX_CHARACTERS = 500_000
MAX_LISTED = 200
_LISTED = ("id", "choice", "time", "model", "key", "finish_reason", "error", "has_fault")


class InspectedRequest(ChatRequest):
    """A chat request whose stream also shows its tokens. It takes the same way as any other."""

    n: Annotated[int, Field(ge=1, le=1)] = 1
    stream: Literal[True] = True

    def generation(self) -> GenerationRequest:
        return replace(super().generation(), id_report="live")


class InspectedEncoder(ChatEncoder):
    """The chat encoder, with frames for the prompt's tokens, the reply's, and its mends."""

    def __init__(self, request: InspectedRequest, job: Job) -> None:
        super().__init__(request, job)
        vocabulary = job.codec.vocabulary
        prompt = job.prompts[0]
        self._prompt = data_frame({"prompt": prompt_tokens(vocabulary, prompt.ids, prompt.reused, prompt.images)})
        self._view = LiveView(vocabulary)

    def first_chunks(self) -> bytes:
        return self._prompt + super().first_chunks()

    def step(self, step: Step) -> bytes:
        start, tokens = self._view.follow(step)
        frames = []
        if start is not None:
            frames.append(data_frame({"start": start, "tokens": tokens}))
        frames += [data_frame({"mend": mend}) for mend in self._view.take_mends()]
        if step.outcome and step.result:
            frames.append(data_frame({"call_outcomes": step.outcome.calls, "slips": step.result.replies[0].slips}))
        return b"".join(frames) + super().step(step)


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


def _shown(reading: Reading, reasoning_field: str = "reasoning_content") -> dict[str, Any]:
    return {
        "message": chat_message(reading.turn, reasoning_field),
        "finish_reason": reading.finish_reason,
        "tokens": reading.tokens,
        "call_outcomes": reading.call_outcomes,
        "slips": reading.slips,
    }


async def list_recent(gateway: Gateway, connection: Connection) -> Summary:
    """Newest first."""
    wanted = connection.query.get("id", "")
    only_faults = connection.query.get("faults") == "true"
    records = [each.record for each in _visible_replies(gateway, connection)]
    matching = [record for record in records if wanted in record.id and (record.has_fault or not only_faults)]
    rows = [{name: getattr(record, name) for name in _LISTED} for record in matching[:MAX_LISTED]]
    return Summary(Ending.json({"replies": rows}))


async def show_recent(gateway: Gateway, connection: Connection) -> Summary:
    wanted = connection.query.get("id"), connection.query.get("choice", "0")
    for recent in _visible_replies(gateway, connection):
        if (recent.record.id, str(recent.record.choice)) == wanted:
            work = gateway.workload(connection, is_heavy=True)
            return Summary(await work.run(_replayed, recent.codec, recent.record))
    raise RequestError("that reply is no longer kept", status=404)


def _replayed(codec: Codec, record: Record) -> Ending:
    vocabulary = codec.vocabulary
    shown = _shown(replay(codec, record)) | {name: getattr(record, name) for name in (*_LISTED, "message")}
    shown["prompt"] = prompt_tokens(vocabulary, record.prompt_ids, starmap(range, record.reused))
    shown["mends"] = [show_mend(vocabulary, mend) for mend in record.mends]
    return Ending.json(shown)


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
    models = [_model(model) for model in gateway.catalog.models_among(connection.caller.models).values()]
    return Summary(Ending.json({"is_started": gateway.catalog.is_started, "models": models}))


def _model(model: ServedModel) -> dict[str, Any]:
    return {
        "name": model.name,
        "takes_images": model.takes_images,
        "context_length": model.context_length,
        "format": model.codec and _format(model.codec.recognition),
        "replicas": [_replica(replica) for replica in model.replicas],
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
