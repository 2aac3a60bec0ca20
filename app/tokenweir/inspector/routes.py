"""The page's files, which anyone may load, and its data routes, which need the API key like any other."""

import asyncio
from importlib.resources import files
from pathlib import PurePath
from typing import Annotated, Any

from fastapi import FastAPI
from pydantic import Field
from starlette.requests import Request
from starlette.responses import Response

from tokenweir.api.body import Wire
from tokenweir.api.chat.encoder import ChatEncoder, chat_message
from tokenweir.api.chat.messages import ChatTool
from tokenweir.api.chat.request import ChatRequest
from tokenweir.api.errors import json_response
from tokenweir.api.wire import data_frame
from tokenweir.codec import Codec
from tokenweir.errors import RequestError
from tokenweir.formats.definitions import format_as_yaml
from tokenweir.formats.recognise import Recognition
from tokenweir.generation.job import Job
from tokenweir.generation.steps import Step
from tokenweir.inspector.token_view import LiveView, output_ids, prompt_tokens, read_output
from tokenweir.server.exchange import Exchange
from tokenweir.server.gateway import Gateway
from tokenweir.server.intake import Intake
from tokenweir.serving.replicas import Replica, ServedModel


class InspectedRequest(ChatRequest):
    n: Annotated[int, Field(ge=1, le=1)] = 1


class InspectedEncoder(ChatEncoder):
    """Making one shows the whole prompt, which may take a moment."""

    def __init__(self, request: InspectedRequest, job: Job) -> None:
        super().__init__(request, job, "streamed")
        vocabulary = job.model.codec.vocabulary
        self._prompt = data_frame({"prompt": prompt_tokens(vocabulary, job.prompts[0].ids)})
        self._view = LiveView(vocabulary)

    def start(self) -> bytes:
        return self._prompt + super().start()

    def step(self, step: Step) -> bytes:
        start, tokens = self._view.follow(step)
        return (data_frame({"start": start, "tokens": tokens}) if tokens else b"") + super().step(step)


async def chat(request: Request) -> Response:
    intake = Intake(request)
    intake.gateway.traffic.check_room(1)
    asked = await intake.read(InspectedRequest)
    job = await intake.job(asked)
    encoder = await intake.work(InspectedEncoder, asked, job)
    return Exchange(intake.gateway, intake.record, job, encoder, is_streamed=True)


MAX_CHARACTERS = 500_000


class PasteRequest(Wire):
    model: str | None = None
    output: str
    is_ids: bool | None = None
    tools: list[ChatTool] | None = None


async def paste(request: Request) -> Response:
    intake = Intake(request)
    asked = await intake.read(PasteRequest)
    if len(asked.output) > MAX_CHARACTERS:
        message = f"the output is over {MAX_CHARACTERS} characters long: give it to `tokenweir parse`"
        raise RequestError(message, status=413, param="output", code="request_too_large")
    model = intake.gateway.catalog.look_up(asked.model)  # `find` would wake a dormant model
    if model.loaded_codec is None and model.dormant_on:
        message = f"{model.name} is dormant, so its format is not known yet: send it a chat message first"
        raise RequestError(message, status=503, code="model_unavailable")
    reasoning_field = model.config.reasoning_field or intake.gateway.settings.reasoning_field
    return await asyncio.to_thread(_answer, model.codec, asked, reasoning_field)


def _answer(codec: Codec, asked: PasteRequest, reasoning_field: str) -> Response:
    reading = read_output(codec, output_ids(codec, asked.output, asked.is_ids), asked.tools)
    message = chat_message(reading.turn, reasoning_field)
    return json_response({"message": message, "finish_reason": reading.finish_reason, "tokens": reading.tokens})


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
