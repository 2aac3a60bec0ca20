"""What is told of requests: one log line each, and the metrics. Both are made from a request's summary.

No prompt or reply reaches either, and no label's value comes from a client.
"""

import json
import logging
import os
import time
from collections.abc import Callable, Iterator, Sequence
from datetime import UTC, datetime
from functools import cache
from typing import TYPE_CHECKING, Any, Literal, get_args

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from tokenweir.generation.results import MendKind, ReplyResult, Result, Usage
from tokenweir.memory.read_ahead import ReadAhead
from tokenweir.memory.stores import Store
from tokenweir.memory.turns import count_turns
from tokenweir.records import Records
from tokenweir.routing.catalog import Catalog
from tokenweir.server.connection import CLIENT_LEFT, Connection
from tokenweir.server.limits import Traffic
from tokenweir.server.summary import Summary

if TYPE_CHECKING:
    from tokenweir.server.traces import RequestSpans, Tracer

log = logging.getLogger(__name__)

_SECONDS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300, 600)
_SECONDS_PER_TOKEN = (0.001, 0.0025, 0.005, 0.01, 0.015, 0.02, 0.03, 0.05, 0.075, 0.1, 0.15, 0.25, 0.5, 1, 2.5)
_FINISH_REASONS = ("stop", "length", "tool_calls", "error", "left")


class Telemetry(Collector):
    """The log lines and the Prometheus metrics of one gateway."""

    def __init__(
        self, catalog: Catalog, traffic: Traffic, store: Store | None, records: Records, read_ahead: ReadAhead
    ) -> None:
        self._read_ahead = read_ahead
        self._store = store
        self._records = records
        self._tracer = _tracer()
        self._catalog = catalog
        self._traffic = traffic
        self._registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)

        def counter(name: str, meaning: str, *labels: str) -> Callable[..., Counter]:
            return cache(Counter(f"tokenweir_{name}", meaning, ("model", *labels), registry=registry).labels)

        def histogram(
            name: str, meaning: str, *labels: str, buckets: Sequence[float] = _SECONDS
        ) -> Callable[..., Histogram]:
            name = f"tokenweir_{name}_seconds"
            family = Histogram(name, meaning, ("model", *labels), registry=registry, buckets=buckets)
            return cache(family.labels)

        self._requests = counter("requests", "Requests that have ended", "route", "status")
        self._prompt_tokens = counter("prompt_tokens", "Tokens in prompts", "key")
        self._generation_tokens = counter("generation_tokens", "Tokens in replies", "key")
        self._cached_tokens = counter("cached_tokens", "Tokens in prompts that the server had cached", "key")
        self._reasoning_tokens = counter("reasoning_tokens", "Tokens in replies that were reasoning", "key")
        self._finishes = counter("finish_reasons", "Replies, by how they ended", "reason")
        self._calls = counter("tool_calls", "Calls, by what the client got", "outcome")
        self._mends = counter("mends", "Places where the model's output was put right", "kind")
        self._readings = counter("readings", "Values that were given the spelling that their schema asks for", "kind")
        self._fallbacks = counter("fallbacks", "Requests that went on from this model to one of its fallbacks")
        self._unenforced = counter("unenforced_schemas", "Requests with a schema that was not wholly enforced")
        self._ignored = counter("ignored_fields", "Fields, tools and parts of requests that were not acted on")
        self._loops = counter("loops", "Repetitions that `loop_limit` ended")
        self._unknown_ids = counter("unknown_token_ids", "Generated ids that the vocabulary lacks")
        self._failovers = counter("failovers", "Attempts made again after a replica failed")
        self._upstream_requests = counter("upstream_requests", "Requests for generation sent to model servers")
        self._turns = counter("turns", "The assistant's turns in histories, by what memory had of them", "outcome")
        self._images_left_out = counter("images_left_out", "Images in histories that became a note")
        self._slips = counter("slips", "Places where a model's output departed from its format")
        self.reloads = Counter(
            "tokenweir_reloads", "Times the settings were read again", ["outcome"], registry=registry
        )
        for outcome in ("applied", "failed"):
            self.reloads.labels(outcome)
        self._first_token = histogram("time_to_first_token", "From the request to the upstream's first token")
        self._latency = histogram("e2e_request_latency", "From the request to the end of its reply")
        self._per_token = histogram(
            "time_per_output_token", "A reply's mean time between tokens", "key", buckets=_SECONDS_PER_TOKEN
        )
        registry.register(self)

    def exposition(self) -> bytes:
        # A series that was born at 1 would hide its first event from `rate()`.
        for name in self._catalog.models:
            self._failovers(name)
            self._fallbacks(name)
            self._slips(name)
            for kind in get_args(MendKind):
                self._mends(name, kind)
            for reason in _FINISH_REASONS:
                self._finishes(name, reason)
        return generate_latest(_Trimmed(self._registry))

    def close(self) -> None:
        """Blocks."""
        if self._tracer:
            self._tracer.close()

    def collect(self) -> Iterator[Metric]:
        yield GaugeMetricFamily("tokenweir_open_streams", "Replies in progress", value=self._traffic.streams)
        healthy = GaugeMetricFamily("tokenweir_replica_healthy", "1 if in service", labels=("model", "replica"))
        for name, label, state in self._catalog.replica_health():
            if state != "dormant":
                healthy.add_metric((name, label), state in ("healthy", "suspect"))
        yield healthy
        failures = CounterMetricFamily("tokenweir_store_failures", "Calls that the store failed", labels=["operation"])
        if self._store:
            for operation, count in self._store.failures.items():
                failures.add_metric([operation], count)
        yield failures
        for name, meaning, counts in (
            ("read_ahead_tokens", "Tokens that a server read during a user's pause", self._read_ahead.read),
            ("read_ahead_used_tokens", "Those of them that the next request then used", self._read_ahead.used),
        ):
            tokens = CounterMetricFamily(f"tokenweir_{name}", meaning, labels=["model"])
            for model_name in self._catalog.models:
                tokens.add_metric([model_name], counts[model_name])
            yield tokens
        yield CounterMetricFamily("tokenweir_records_lost", "Records that were not written", value=self._records.lost)

    def begin(self, connection: Connection, route: str) -> "RequestSpans | None":
        if self._tracer is None:
            return None
        return self._tracer.begin(connection, route)

    def report(self, connection: Connection, route: str, summary: Summary, spans: "RequestSpans | None") -> None:
        seconds = time.monotonic() - connection.started_at
        status = CLIENT_LEFT
        if connection.is_streaming:
            status = 200
        elif summary.ending:
            status = summary.ending.status
        self._requests(summary.model, route, status).inc()
        fields: dict[str, Any] = {"id": connection.id, "route": route, "status": status, "model": summary.model}
        fields["key"] = connection.caller.name
        fields["seconds"] = round(seconds, 3)
        fields["error"] = summary.error
        if connection.ignored:
            self._ignored(summary.model).inc(connection.ignored_count)
            fields["ignored"] = ",".join(connection.ignored)
        for model, upstream_requests in summary.passed_over:
            self._fallbacks(model).inc()
            self._upstream_requests(model).inc(upstream_requests)
        fields["fell_back_from"] = ",".join(model for model, _ in summary.passed_over)
        if usage := summary.usage:
            self._count_usage(summary.model, connection.caller.name, usage)
            self._latency(summary.model).observe(seconds)
            fields |= {"prompt_tokens": usage.prompt_tokens, "completion_tokens": usage.completion_tokens}
        if result := summary.result:
            self._count_result(summary.model, result)
            for reply in result.replies:
                self._count_reply(summary, reply, connection)
            fields |= _result_fields(result)
        elif summary.operation and status >= 500:  # it failed before a reply began, as when no replica is in service
            self._finishes(summary.model, "error").inc()
        log.info("request", extra={"fields": {name: value for name, value in fields.items() if value}})
        if spans:
            spans.end(status, summary)

    def _count_usage(self, model: str, key: str, usage: Usage) -> None:
        self._prompt_tokens(model, key).inc(usage.prompt_tokens)
        self._cached_tokens(model, key).inc(usage.cached_tokens)
        self._generation_tokens(model, key).inc(usage.completion_tokens)
        self._reasoning_tokens(model, key).inc(usage.reasoning_tokens)

    def _count_result(self, model: str, result: Result) -> None:
        if self._store:
            for memory_had, count in count_turns(result.job).items():
                self._turns(model, memory_had).inc(count)
        if result.job.images_left_out:
            self._images_left_out(model).inc(result.job.images_left_out)
        if result.unenforced:
            self._unenforced(model).inc()
        self._upstream_requests(model).inc(len(result.attempts))

    def _count_reply(self, summary: Summary, reply: ReplyResult, connection: Connection) -> None:
        model = summary.model
        if reply.first_token_at is not None:
            self._first_token(model).observe(reply.first_token_at - connection.started_at)
        if (seconds := _seconds_per_token(reply)) is not None:
            self._per_token(model, connection.caller.name).observe(seconds)
        if reply.failovers:
            self._failovers(model).inc(reply.failovers)
        if reply.slips:
            self._slips(model).inc(len(reply.slips))
        if reply.loops:
            self._loops(model).inc(reply.loops)
        for mend in reply.mends:
            self._mends(model, mend.kind).inc()
        for reading in reply.readings:
            self._readings(model, reading.kind).inc()
        if outcome := reply.outcome:
            self._finishes(model, outcome.finish_reason).inc()
            if outcome.unknown_ids:
                self._unknown_ids(model).inc(outcome.unknown_ids)
            for call in outcome.calls:
                self._calls(model, call).inc()
        elif summary.error:
            self._finishes(model, "error").inc()
        else:
            self._finishes(model, "left").inc()


class _Trimmed(Collector):
    """A registry's metrics without the `_created` series, and with the label `key` only for a key that has a name.

    The library's own switch for those series would also change the metrics of a program that the gateway is part of.
    """

    def __init__(self, registry: CollectorRegistry) -> None:
        self._registry = registry

    def collect(self) -> Iterator[Metric]:
        for family in self._registry.collect():
            family.samples = [sample for sample in family.samples if sample.name != f"{family.name}_created"]
            for sample in family.samples:
                if sample.labels.get("key") == "":
                    del sample.labels["key"]
            yield family


def _seconds_per_token(reply: ReplyResult) -> float | None:
    """The reply's mean time between tokens. To time each gap would add work to every token."""
    if reply.outcome is None or reply.first_token_at is None or len(reply.ids) < 2 or not reply.attempts:
        return None
    return (reply.attempts[-1].ended_at - reply.first_token_at) / (len(reply.ids) - 1)


def _tracer() -> "Tracer | None":
    """One, if the standard variables ask for it."""
    listed = os.environ.get("OTEL_TRACES_EXPORTER", "").lower().replace(",", " ").split()
    has_endpoint = os.environ.get("OTEL_EXPORTER_OTLP_ENDPOINT") or os.environ.get("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT")
    if has_endpoint and not listed:
        listed = ["otlp"]
    exporters = [name for name in listed if name != "none"]
    if not exporters or os.environ.get("OTEL_SDK_DISABLED", "").strip().lower() == "true":
        return None
    try:
        from tokenweir.server.traces import Tracer

        return Tracer(exporters)
    except ImportError:
        log.warning("the OTEL_ variables ask for traces, which need tokenweir's extra `otel`; none are sent")
        return None


def _result_fields(result: Result) -> dict[str, Any]:
    replies = result.replies
    outcomes = [reply.outcome for reply in replies if reply.outcome]
    return {
        "finish": ",".join(sorted({outcome.finish_reason for outcome in outcomes})),
        "failovers": sum(reply.failovers for reply in replies),
        "mends": sum(len(reply.mends) for reply in replies),
        "readings": sum(len(reply.readings) for reply in replies),
        "slips": sum(len(reply.slips) for reply in replies),
        "images_left_out": result.job.images_left_out,
        "loops": sum(reply.loops for reply in replies),
        "unenforced": ",".join(result.unenforced),
        "unknown_ids": sum(outcome.unknown_ids for outcome in outcomes),
        "malformed_calls": sum(call == "malformed" for outcome in outcomes for call in outcome.calls),
    }


class _TextFormatter(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:
        fields = "".join(f" {name}={value}" for name, value in getattr(record, "fields", {}).items())
        line = record.message + fields
        if not line.isprintable():  # servers name things too
            line = line.encode("unicode_escape").decode()
        return f"{self.formatTime(record, '%Y-%m-%d %H:%M:%S')} {record.levelname:<7} {line}"


class _JsonFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        time = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
        entry = {"time": time, "level": record.levelname.lower(), "message": record.getMessage()}
        entry |= getattr(record, "fields", {})
        if record.exc_info:
            entry["traceback"] = self.formatException(record.exc_info)
        return json.dumps(entry)


def start_logging(style: Literal["text", "json"], level: int = logging.INFO) -> None:
    # No line shows these, and each would look them up.
    logging.logThreads = logging.logProcesses = logging.logMultiprocessing = False
    logging._srcfile = None
    handler = logging.StreamHandler()
    handler.setFormatter({"json": _JsonFormatter, "text": _TextFormatter}[style]())
    logging.basicConfig(level=logging.WARNING, handlers=[handler])
    logging.getLogger("tokenweir").setLevel(level)
