"""Pasted output, read with no model run."""

import asyncio

from starlette.requests import Request
from starlette.responses import Response

from tokenweir.api.body import Wire
from tokenweir.api.chat.encoder import chat_message
from tokenweir.api.chat.messages import ChatTool
from tokenweir.api.errors import json_response
from tokenweir.api.intake import Intake
from tokenweir.errors import RequestError
from tokenweir.generation.codec import Codec
from tokenweir.generation.token_view.pasted import output_ids, read_output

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
