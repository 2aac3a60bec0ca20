"""OpenTelemetry spans, by the conventions for HTTP servers and for GenAI.

    POST /v1/chat/completions     SERVER, under the client's span if it names one
        chat MODEL                CLIENT; the model server's own spans are its children
            render
            leg                   one for each request to a replica

The outer two start with the request, since the model server has to be told of its parent. All the rest is made from
the request's summary once it is over, so it costs the tokens nothing. No span holds a prompt or a reply.

This module needs the extra `otel`, and is imported only if the standard variables ask for traces.
"""

import logging
import os
import threading
import time
from collections.abc import Iterator, Sequence
from importlib.metadata import entry_points
from itertools import zip_longest
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

from opentelemetry import propagate, trace
from opentelemetry.context import Context
from opentelemetry.trace import Span, SpanKind, StatusCode, set_span_in_context

from tokenweir.errors import SetupError
from tokenweir.generation.job import Job
from tokenweir.generation.results import ReplyResult
from tokenweir.server.connection import Connection
from tokenweir.server.summary import Summary

if TYPE_CHECKING:
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import SpanExporter

log = logging.getLogger(__name__)

_FLUSH_SECONDS = 2
_SAMPLING_ATTRIBUTES = ("temperature", "top_p", "top_k", "frequency_penalty", "presence_penalty", "seed")
_DEFAULT_PORTS = {"http": 80, "https": 443}


class Tracer:
    """Starts each request's spans, and sends them on from a thread."""

    def __init__(self, exporters: Sequence[str]) -> None:
        try:
            self._provider = _provider_for(exporters)
            self._tracer = self._provider.get_tracer("tokenweir")
        except ImportError:
            raise  # the extra is missing, which the caller reports
        except Exception as error:  # the SDK has no one class for a value that it refuses
            raise SetupError(f"traces cannot be sent as the OTEL_ variables ask: {error!r}") from None

    def begin(self, connection: Connection, route: str) -> "RequestSpans":
        """Start a request's spans, and have its upstream requests name them as their parent."""
        caller = propagate.extract(connection.headers, Context())
        spans = RequestSpans(self._tracer, caller, connection, route)
        connection.trace_headers = {}
        propagate.inject(connection.trace_headers, spans.within_inference)
        return spans

    def close(self) -> None:
        """Blocks, for a moment at most."""
        flushing = threading.Thread(target=self._provider.shutdown, daemon=True)
        flushing.start()
        flushing.join(_FLUSH_SECONDS)


class RequestSpans:
    """The spans of one request."""

    def __init__(self, tracer: trace.Tracer, caller: Context, connection: Connection, route: str) -> None:
        self._tracer = tracer
        self._connection = connection
        self._clock_offset = time.time() - time.monotonic()
        started_at = self._stamp(connection.started_at)
        method = connection.scope["method"]
        attributes = {
            "http.request.method": method,
            "http.route": route,
            "url.scheme": connection.scope.get("scheme"),
            "tokenweir.request_id": connection.id,
            "tokenweir.key": connection.caller.name,
        }
        name = f"{method} {route}"
        self._server = tracer.start_span(name, caller, SpanKind.SERVER, _known(attributes), start_time=started_at)
        within_server = set_span_in_context(self._server, caller)
        # Where no model is asked, this one is never ended, and so never sent.
        self._inference = tracer.start_span("inference", within_server, SpanKind.CLIENT, start_time=started_at)
        self.within_inference = set_span_in_context(self._inference, caller)

    def end(self, status: int, summary: Summary) -> None:
        if not self._server.is_recording():
            return
        if summary.operation:
            self._end_inference(summary)
        self._server.set_attribute("http.response.status_code", status)
        is_clients_mistake = 400 <= status < 500
        if summary.error and not is_clients_mistake:
            _mark_failed(self._server, summary.error)
        self._server.end()

    def _end_inference(self, summary: Summary) -> None:
        span = self._inference
        asked_model = summary.asked_model or summary.model
        span.update_name(f"{summary.operation} {asked_model}".strip())
        attributes: dict[str, Any] = {
            "gen_ai.operation.name": summary.operation,
            "gen_ai.provider.name": "tokenweir",
            "gen_ai.request.model": asked_model,
            "gen_ai.request.stream": self._connection.is_streaming or None,
        }
        attributes |= _response_attributes(summary, self._connection.started_at)
        if result := summary.result:
            attributes |= _request_attributes(result.job)
            if result.attempts:
                attributes |= _address(result.attempts[-1].replica)
        span.set_attributes(_known(attributes))
        if summary.rendered:
            started_at, ended_at = summary.rendered
            self._start_child("render", SpanKind.INTERNAL, started_at).end(self._stamp(ended_at))
        for reply in summary.replies:
            self._add_reply(reply)
        if summary.error:
            _mark_failed(span, summary.error)
        span.end()

    def _add_reply(self, reply: ReplyResult) -> None:
        for attempt, following in zip_longest(reply.attempts, reply.attempts[1:]):
            address = _address(attempt.replica)
            leg = self._start_child("leg", SpanKind.CLIENT, attempt.started_at)
            leg.set_attributes(address)
            if attempt.failure:
                leg.set_status(StatusCode.ERROR, attempt.failure)
            leg.end(self._stamp(attempt.ended_at))
            if attempt.failure and following and reply.failovers:
                self._inference.add_event("failover", address, self._stamp(attempt.ended_at))
        for mend in reply.mends:
            self._inference.add_event("mend", {"kind": mend.kind, "position": mend.position})

    def _start_child(self, name: str, kind: SpanKind, started_at: float) -> Span:
        return self._tracer.start_span(name, self.within_inference, kind, start_time=self._stamp(started_at))

    def _stamp(self, monotonic: float) -> int:
        return int((monotonic + self._clock_offset) * 1e9)


def _request_attributes(job: Job) -> dict[str, Any]:
    """Stop strings are left out, since they are a client's text."""
    attributes = {f"gen_ai.request.{name}": job.sampling.get(name) for name in _SAMPLING_ATTRIBUTES}
    attributes["gen_ai.request.max_tokens"] = job.request.max_tokens
    if job.request.n > 1:
        attributes["gen_ai.request.choice.count"] = job.request.n
    return attributes


def _response_attributes(summary: Summary, started_at: float) -> dict[str, Any]:
    usage = summary.usage
    if usage is None:
        return {}
    attributes: dict[str, Any] = {
        "gen_ai.response.id": summary.response_id,
        "gen_ai.response.model": summary.model,
        "gen_ai.usage.input_tokens": usage.prompt_tokens,
    }
    if summary.result is None:  # embeddings
        return attributes
    first_tokens = [reply.first_token_at for reply in summary.replies if reply.first_token_at is not None]
    if first_tokens:
        attributes["gen_ai.response.time_to_first_chunk"] = min(first_tokens) - started_at
    return attributes | {
        "gen_ai.response.finish_reasons": [reply.outcome.finish_reason for reply in summary.replies if reply.outcome],
        "gen_ai.usage.cache_read.input_tokens": usage.cached_tokens,
        "gen_ai.usage.output_tokens": usage.completion_tokens,
        "gen_ai.usage.reasoning.output_tokens": usage.reasoning_tokens,
    }


def _address(replica: str) -> dict[str, Any]:
    """A replica's label is its URL. The embedded engine has no address."""
    url = urlsplit(replica)
    return _known({"server.address": url.hostname, "server.port": url.port or _DEFAULT_PORTS.get(url.scheme)})


def _known(attributes: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in attributes.items() if value not in (None, "", [])}


def _mark_failed(span: Span, code: str) -> None:
    span.set_attribute("error.type", code)
    span.set_status(StatusCode.ERROR)


def _provider_for(exporters: Sequence[str]) -> "TracerProvider":
    # The SDK reads some variables on import, so that too may fail for a bad value.
    from opentelemetry.sdk.resources import Resource
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import BatchSpanProcessor

    resource = Resource.create()
    if str(resource.attributes["service.name"]).startswith("unknown_service"):
        resource = resource.merge(Resource({"service.name": "tokenweir"}))
    provider = TracerProvider(resource=resource, shutdown_on_exit=False)
    for exporter in _exporters_named(exporters):
        provider.add_span_processor(BatchSpanProcessor(exporter))
    return provider


def _with_protocol(exporter: str) -> str:
    """The name of its plugin. `otlp` has one for each protocol."""
    if exporter != "otlp":
        return exporter
    protocol = os.environ.get("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL") or os.environ.get("OTEL_EXPORTER_OTLP_PROTOCOL")
    if protocol == "grpc":
        return "otlp_proto_grpc"
    return "otlp_proto_http"


def _exporters_named(names: Sequence[str]) -> Iterator["SpanExporter"]:
    installed = entry_points(group="opentelemetry_traces_exporter")
    for name in map(_with_protocol, names):
        if name in installed.names:
            yield installed[name].load()()
        else:
            known = ", ".join(sorted(installed.names))
            log.warning("OTEL_TRACES_EXPORTER names `%s`, which is not installed. These are: %s", name, known)
