"""Taking a request in: its body, its model, and the work on it that must not hold up other streams."""

import asyncio
from collections.abc import Callable
from typing import Any, TypeVar

from msgspec.structs import replace
from starlette.requests import ClientDisconnect, Request

from tokenweir.api.body import W, parse
from tokenweir.api.wire import ApiRequest
from tokenweir.errors import RequestError
from tokenweir.generation.job import Job, render_prompts
from tokenweir.server.gateway import Gateway
from tokenweir.server.observe import Record
from tokenweir.serving.replicas import ServedModel

T = TypeVar("T")
HEAVY_BYTES = 65_536  # a smaller request is done in about the time that a thread takes to hand it back
AFFINITY_HEADERS = ("x-session-affinity", "x-session-id", "session_id")
TRACE_HEADERS = ("traceparent", "tracestate")


class Intake:
    def __init__(self, request: Request) -> None:
        self.gateway: Gateway = request.app.state.gateway
        self.record: Record = request.state.record
        self._request = request
        self._is_heavy = False

    async def read(self, schema: type[W]) -> W:
        body = await self._body()
        self._is_heavy = len(body) > HEAVY_BYTES
        return await self.work(parse, body, schema)

    async def find(self, name: str | None) -> ServedModel:
        model = await self.gateway.catalog.find(name)
        self.record.model = model.name
        self._is_heavy |= model.codec.vocabulary.tokenizer.is_remote
        return model

    async def work(self, function: Callable[..., T], *arguments: Any) -> T:
        return await asyncio.to_thread(function, *arguments) if self._is_heavy else function(*arguments)

    async def job(self, asked: ApiRequest) -> Job:
        headers, self.record.asked = self._request.headers, asked
        model = await self.find(asked.model)
        generation = await self.work(asked.generation)
        if not generation.affinity and (key := next(filter(None, map(headers.get, AFFINITY_HEADERS)), None)):
            generation = replace(generation, affinity=key)
        prompts = await self.work(render_prompts, model.codec, generation)
        trace = {name: value for name in TRACE_HEADERS if (value := headers.get(name)) and value.isascii()}
        return Job(model, generation, prompts, self.gateway.settings, trace)

    async def _body(self) -> bytes:
        limit = self.gateway.settings.max_body_bytes
        chunks, size = [], 0
        declared = self._request.headers.get("content-length", "")
        if declared.isdecimal() and int(declared) > limit:
            raise _too_large(limit)
        try:
            async for chunk in self._request.stream():
                chunks.append(chunk)
                if (size := size + len(chunk)) > limit:
                    raise _too_large(limit)
        except ClientDisconnect:
            raise RequestError("the request body was cut short", code="client_left") from None
        return b"".join(chunks)


def _too_large(limit: int) -> RequestError:
    message = f"the request body is over the limit of {limit} bytes (max_body_bytes)"
    return RequestError(message, status=413, code="request_too_large")
