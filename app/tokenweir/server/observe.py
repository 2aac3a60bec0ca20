"""A request's id, its one log line, and its share of the metrics."""

import logging
import re
import secrets
import time
from dataclasses import dataclass
from typing import Any

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from tokenweir.api.wire import ApiRequest
from tokenweir.errors import RequestError
from tokenweir.generation.job import Job
from tokenweir.server.metrics import Metrics

log = logging.getLogger(__name__)

CLIENT_LEFT = 499  # nginx's status for a client that did not wait for one
_SAFE_ID = re.compile(r"[\w.:-]{1,128}", re.ASCII)
_UNLOGGED = ("/health", "/ready", "/metrics")


@dataclass(slots=True)
class Record:
    """What the routes note down about a request."""

    id: str
    send: Send  # the server's own, for a stream's frames: no middleware has any use for them
    status: int = CLIENT_LEFT
    model: str = ""
    asked: ApiRequest | None = None
    job: Job | None = None
    error: RequestError | None = None


class Observer:
    def __init__(self, app: ASGIApp, metrics: Metrics) -> None:
        self._app, self._metrics = app, metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        given, started_at = Headers(scope=scope).get("x-request-id", ""), time.monotonic()
        record = Record(given if _SAFE_ID.fullmatch(given) else secrets.token_hex(12), send)
        scope.setdefault("state", {})["record"] = record

        is_reported = scope["path"] in _UNLOGGED

        def report() -> None:
            nonlocal is_reported
            if not is_reported:
                is_reported = True
                self._report(record, _route(scope), started_at)

        async def send_and_note(message: Message) -> None:
            if message["type"] == "http.response.start":
                record.status = message["status"]
                message["headers"] = [*message.get("headers", ()), (b"x-request-id", record.id.encode())]
            elif not message.get("more_body"):
                report()  # a client that has its whole answer can count on finding it in the metrics
            await send(message)

        try:
            return await self._app(scope, receive, send_and_note)
        finally:
            report()
            # An idle connection keeps its last scope, and the record is part of cycles. Neither may keep a prompt.
            record.asked = record.job = record.error = None

    def _report(self, record: Record, route: str, started_at: float) -> None:
        ended_at = time.monotonic()
        fields: dict[str, Any] = {"id": record.id, "route": route, "status": record.status, "model": record.model}
        fields["seconds"] = round(ended_at - started_at, 3)
        fields["error"] = record.error and (record.error.code or "invalid_request")  # a message may quote the prompt
        self._metrics.count_request(record.model, route, record.status)
        if job := record.job:
            self._metrics.count_job(job, started_at, ended_at, has_failed=record.error is not None)
            fields |= _job_fields(job)
        log.info("request", extra={"fields": {name: value for name, value in fields.items() if value}})


def _job_fields(job: Job) -> dict[str, Any]:
    usage, outcomes = job.usage, [reply.outcome for reply in job.replies if reply.outcome]
    return {
        "prompt_tokens": usage.prompt_tokens,
        "completion_tokens": usage.completion_tokens,
        "finish": ",".join(sorted({outcome.finish_reason for outcome in outcomes})),
        "failovers": sum(reply.failover.count for reply in job.replies),
        "unknown_ids": sum(outcome.unknown_ids for outcome in outcomes),
        "malformed_calls": sum(call == "malformed" for outcome in outcomes for call in outcome.calls),
    }


def _route(scope: Scope) -> str:
    """Never a path that the client made up."""
    if "endpoint" not in scope:
        return "other"
    return str(getattr(scope.get("route"), "path", scope["path"]))  # a plain route has no parameters
