"""OpenTelemetry spans. They are made from a request's summary once it is over, so they cost its tokens nothing.

This module needs the extra `otel`, and is imported only if the standard variables ask for traces.
"""

import os
import threading
import time
from typing import Any

from opentelemetry.context import Context
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExporter
from opentelemetry.trace import SpanKind, StatusCode, set_span_in_context
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from tokenweir.server.connection import Connection
from tokenweir.server.summary import Summary

_FLUSH_SECONDS = 2


class Tracer:
    """Sends a span for each request, with children for its rendering and its legs. None holds a prompt or a reply."""

    def __init__(self) -> None:
        resource = Resource.create()
        if str(resource.attributes["service.name"]).startswith("unknown_service"):
            resource = resource.merge(Resource({"service.name": "tokenweir"}))
        self._provider = TracerProvider(resource=resource, shutdown_on_exit=False)
        self._provider.add_span_processor(BatchSpanProcessor(_exporter()))
        self._tracer = self._provider.get_tracer("tokenweir")

    def report(self, connection: Connection, route: str, status: int, summary: Summary) -> None:
        offset = time.time() - time.monotonic()

        def stamp(monotonic: float) -> int:
            return int((monotonic + offset) * 1e9)

        def child(name: str, kind: SpanKind, start: float, end: float, failure: str | None, **attributes: str) -> None:
            span = self._tracer.start_span(name, within, kind, attributes, start_time=stamp(start))
            if failure:
                span.set_status(StatusCode.ERROR, failure)
            span.end(stamp(end))

        parent = TraceContextTextMapPropagator().extract(connection.upstream_headers(), Context())
        name = route
        if summary.operation:
            name = f"{summary.operation} {summary.model}".strip()
        attributes = _attributes(connection, route, status, summary)
        root = self._tracer.start_span(
            name, parent, SpanKind.SERVER, attributes, start_time=stamp(connection.started_at)
        )
        within = set_span_in_context(root)
        if summary.rendered:
            child("render", SpanKind.INTERNAL, *summary.rendered, None)
        for reply in summary.replies:
            for attempt, following in zip(reply.attempts, [*reply.attempts[1:], None], strict=False):
                address = {"server.address": attempt.replica}
                child("leg", SpanKind.CLIENT, attempt.started_at, attempt.ended_at, attempt.failure, **address)
                if attempt.failure and following and reply.failovers:
                    root.add_event("failover", address, stamp(attempt.ended_at))
            for mend in reply.mends:
                root.add_event("mend", {"kind": mend.kind, "position": mend.position})
        if summary.error and not 400 <= status < 500:
            root.set_status(StatusCode.ERROR)
        root.end()

    def close(self) -> None:
        """Blocks, for a moment at most."""
        flushing = threading.Thread(target=self._provider.shutdown, daemon=True)
        flushing.start()
        flushing.join(_FLUSH_SECONDS)


def _attributes(connection: Connection, route: str, status: int, summary: Summary) -> dict[str, Any]:
    usage = summary.usage
    attributes = {
        "http.route": route,
        "http.response.status_code": status,
        "error.type": summary.error,
        "gen_ai.operation.name": summary.operation,
        "gen_ai.provider.name": "tokenweir",
        "gen_ai.request.model": summary.model,
        "gen_ai.response.finish_reasons": [reply.outcome.finish_reason for reply in summary.replies if reply.outcome],
        "gen_ai.usage.input_tokens": usage and usage.prompt_tokens,
        "gen_ai.usage.output_tokens": usage and usage.completion_tokens,
        "tokenweir.request_id": connection.id,
        "tokenweir.key": connection.caller.name,
    }
    return {name: value for name, value in attributes.items() if value or value == 0}


def _exporter() -> SpanExporter:
    protocol = os.environ.get("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL") or os.environ.get("OTEL_EXPORTER_OTLP_PROTOCOL")
    if protocol == "grpc":
        from opentelemetry.exporter.otlp.proto.grpc.trace_exporter import OTLPSpanExporter as GrpcExporter

        return GrpcExporter()
    from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter

    return OTLPSpanExporter()
