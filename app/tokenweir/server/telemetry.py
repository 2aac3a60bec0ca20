"""What is told of requests: one log line each, and the metrics. Both are made from a request's summary.

No prompt or reply reaches either, and no label's value comes from a client.
"""

import json
import logging
import os
import time
from collections.abc import Callable, Iterator
from datetime import UTC, datetime
from functools import cache
from typing import TYPE_CHECKING, Any, Literal

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from tokenweir.generation.results import ReplyResult, Result
from tokenweir.memory.read_ahead import ReadAhead
from tokenweir.memory.stores import Store
from tokenweir.memory.turns import count_turns
from tokenweir.records import Records
from tokenweir.routing.catalog import Catalog
from tokenweir.server.connection import CLIENT_LEFT, Connection
from tokenweir.server.limits import Traffic
from tokenweir.server.summary import Summary

if TYPE_CHECKING:
    from tokenweir.server.traces import Tracer

log = logging.getLogger(__name__)

_SECONDS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300, 600)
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

        def histogram(name: str, meaning: str) -> Callable[..., Histogram]:
            family = Histogram(f"tokenweir_{name}_seconds", meaning, ("model",), registry=registry, buckets=_SECONDS)
            return cache(family.labels)

        self._requests = counter("requests", "Requests that have ended", "route", "status")
        self._prompt_tokens = counter("prompt_tokens", "Tokens in prompts", "key")
        self._generation_tokens = counter("generation_tokens", "Tokens in replies", "key")
        self._finishes = counter("finish_reasons", "Replies, by how they ended", "reason")
        self._calls = counter("tool_calls", "Calls, by what the client got", "outcome")
        self._mends = counter("mends", "Places where the model's output was put right", "kind")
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
        registry.register(self)

    def exposition(self) -> bytes:
        # A series that was born at 1 would hide its first event from `rate()`.
        for name in self._catalog.models:
            self._failovers(name)
            for reason in _FINISH_REASONS:
                self._finishes(name, reason)
        return generate_latest(self._registry).replace(b'{key="",', b"{")  # only a key with a name has that label

    def close(self) -> None:
        """Blocks."""
        if self._tracer:
            self._tracer.close()

    def collect(self) -> Iterator[Metric]:
        yield GaugeMetricFamily("tokenweir_open_streams", "Replies in progress", value=self._traffic.streams)
        healthy = GaugeMetricFamily("tokenweir_replica_healthy", "1 if in service", labels=("model", "replica"))
        for model in self._catalog.models.values():
            for replica in model.replicas:
                if replica.state != "dormant":
                    healthy.add_metric((model.name, replica.label), replica.is_healthy)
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

    def report(self, connection: Connection, route: str, summary: Summary) -> None:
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
        if usage := summary.usage:
            self._prompt_tokens(summary.model, connection.caller.name).inc(usage.prompt_tokens)
            self._generation_tokens(summary.model, connection.caller.name).inc(usage.completion_tokens)
            self._latency(summary.model).observe(seconds)
            fields |= {"prompt_tokens": usage.prompt_tokens, "completion_tokens": usage.completion_tokens}
        if result := summary.result:
            self._count_result(summary.model, result)
            for reply in result.replies:
                self._count_reply(summary, reply, connection.started_at)
            fields |= _result_fields(result)
        log.info("request", extra={"fields": {name: value for name, value in fields.items() if value}})
        if self._tracer:
            self._tracer.report(connection, route, status, summary)

    def _count_result(self, model: str, result: Result) -> None:
        if self._store:
            for memory_had, count in count_turns(result.job).items():
                self._turns(model, memory_had).inc(count)
        if result.job.images_left_out:
            self._images_left_out(model).inc(result.job.images_left_out)
        if result.unenforced:
            self._unenforced(model).inc()
        self._upstream_requests(model).inc(len(result.attempts))

    def _count_reply(self, summary: Summary, reply: ReplyResult, started_at: float) -> None:
        model = summary.model
        if reply.first_token_at is not None:
            self._first_token(model).observe(reply.first_token_at - started_at)
        if reply.failovers:
            self._failovers(model).inc(reply.failovers)
        if reply.slips:
            self._slips(model).inc(len(reply.slips))
        if reply.loops:
            self._loops(model).inc(reply.loops)
        for mend in reply.mends:
            self._mends(model, mend.kind).inc()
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


def _tracer() -> "Tracer | None":
    """One, if the standard variables ask for it."""
    given = {
        name.removeprefix("OTEL_"): value.lower() for name, value in os.environ.items() if name.startswith("OTEL_")
    }
    has_endpoint = given.get("EXPORTER_OTLP_ENDPOINT") or given.get("EXPORTER_OTLP_TRACES_ENDPOINT")
    exporters = given.get("TRACES_EXPORTER") or ""
    if has_endpoint and not exporters:
        exporters = "otlp"
    if "otlp" not in exporters or given.get("SDK_DISABLED") == "true":
        return None
    try:
        from tokenweir.server.traces import Tracer

        return Tracer()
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
    handler = logging.StreamHandler()
    handler.setFormatter({"json": _JsonFormatter, "text": _TextFormatter}[style]())
    logging.basicConfig(level=logging.WARNING, handlers=[handler])
    logging.getLogger("tokenweir").setLevel(level)
