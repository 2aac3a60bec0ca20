"""What is told of requests: one log line each, and the metrics. Both are made from a request's summary.

No prompt or reply reaches either, and no label's value comes from a client.
"""

import json
import logging
import os
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from datetime import UTC, datetime
from functools import cache
from typing import TYPE_CHECKING, Any, Literal

from msgspec import Struct
from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from tokenweir.generation.steps import ReplySummary, Usage
from tokenweir.memory.stores import Store
from tokenweir.records import Records
from tokenweir.server.connection import CLIENT_LEFT, Connection, Ending
from tokenweir.server.limits import Traffic
from tokenweir.serving.catalog import Catalog

if TYPE_CHECKING:
    from tokenweir.server.traces import Tracer

log = logging.getLogger(__name__)

_SECONDS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300, 600)
_FINISH_REASONS = ("stop", "length", "tool_calls", "error", "left")


class Summary(Struct, frozen=True):
    """What became of a request. Its `ending` is still to be sent, unless the client has left."""

    ending: Ending | None
    model: str = ""
    error: str | None = None  # its code, since a message may quote the prompt
    usage: Usage | None = None
    replies: Sequence[ReplySummary] = ()
    unenforced: Sequence[str] = ()  # the keywords of schemas that could not be enforced
    rendered: tuple[float, float] | None = None  # from when to when, on the monotonic clock
    turns: Mapping[str, int] = {}  # how many of the history's were "exact", "recalled" or "missed"
    images_left_out: int = 0


class Telemetry(Collector):
    """The log lines and the Prometheus metrics of one gateway."""

    def __init__(self, catalog: Catalog, traffic: Traffic, store: Store | None, records: Records) -> None:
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
        for operation, count in self._store.failures.items() if self._store else ():
            failures.add_metric([operation], count)
        yield failures
        yield CounterMetricFamily("tokenweir_records_lost", "Records that were not written", value=self._records.lost)

    def report(self, connection: Connection, route: str, summary: Summary) -> None:
        seconds = time.monotonic() - connection.started_at
        status = 200 if connection.is_streaming else summary.ending.status if summary.ending else CLIENT_LEFT
        self._requests(summary.model, route, status).inc()
        fields: dict[str, Any] = {"id": connection.id, "route": route, "status": status, "model": summary.model}
        fields["key"] = connection.caller.name
        fields["seconds"] = round(seconds, 3)
        fields["error"] = summary.error
        if summary.usage:
            self._count_replies(summary, summary.usage, connection)
            self._latency(summary.model).observe(seconds)
            fields |= _reply_fields(summary, summary.usage)
        log.info("request", extra={"fields": {name: value for name, value in fields.items() if value}})
        if self._tracer:
            self._tracer.report(connection, route, status, summary)

    def _count_replies(self, summary: Summary, usage: Usage, connection: Connection) -> None:
        model = summary.model
        self._prompt_tokens(model, connection.caller.name).inc(usage.prompt_tokens)
        self._generation_tokens(model, connection.caller.name).inc(usage.completion_tokens)
        for memory_had, count in summary.turns.items():
            self._turns(model, memory_had).inc(count)
        if summary.images_left_out:
            self._images_left_out(model).inc(summary.images_left_out)
        if summary.unenforced:
            self._unenforced(model).inc()
        for reply in summary.replies:
            outcome = reply.outcome
            self._finishes(model, outcome.finish_reason if outcome else "error" if summary.error else "left").inc()
            if reply.first_token_at is not None:
                self._first_token(model).observe(reply.first_token_at - connection.started_at)
            self._upstream_requests(model).inc(len(reply.attempts))
            if reply.failovers:
                self._failovers(model).inc(reply.failovers)
            if slips := reply.origin.decoder.slips:
                self._slips(model).inc(len(slips))
            if reply.loops:
                self._loops(model).inc(reply.loops)
            for mend in reply.origin.mends:
                self._mends(model, mend.kind).inc()
            if outcome and outcome.unknown_ids:
                self._unknown_ids(model).inc(outcome.unknown_ids)
            for call in outcome.calls if outcome else ():
                self._calls(model, call).inc()


def _tracer() -> "Tracer | None":
    """One, if the standard variables ask for it."""
    given = {
        name.removeprefix("OTEL_"): value.lower() for name, value in os.environ.items() if name.startswith("OTEL_")
    }
    has_endpoint = given.get("EXPORTER_OTLP_ENDPOINT") or given.get("EXPORTER_OTLP_TRACES_ENDPOINT")
    exporters = given.get("TRACES_EXPORTER") or ("otlp" if has_endpoint else "")
    if "otlp" not in exporters or given.get("SDK_DISABLED") == "true":
        return None
    try:
        from tokenweir.server.traces import Tracer

        return Tracer()
    except ImportError:
        log.warning("the OTEL_ variables ask for traces, which need tokenweir's extra `otel`; none are sent")
        return None


def _reply_fields(summary: Summary, usage: Usage) -> dict[str, Any]:
    replies = summary.replies
    outcomes = [reply.outcome for reply in replies if reply.outcome]
    return {
        "prompt_tokens": usage.prompt_tokens,
        "completion_tokens": usage.completion_tokens,
        "finish": ",".join(sorted({outcome.finish_reason for outcome in outcomes})),
        "failovers": sum(reply.failovers for reply in replies),
        "mends": sum(len(reply.origin.mends) for reply in replies),
        "slips": sum(len(reply.origin.decoder.slips) for reply in replies),
        "images_left_out": summary.images_left_out,
        "loops": sum(reply.loops for reply in replies),
        "unenforced": ",".join(summary.unenforced),
        "unknown_ids": sum(outcome.unknown_ids for outcome in outcomes),
        "malformed_calls": sum(call == "malformed" for outcome in outcomes for call in outcome.calls),
    }


class _TextFormatter(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:
        fields = "".join(f" {name}={value}" for name, value in getattr(record, "fields", {}).items())
        line = record.message + fields
        shown = line if line.isprintable() else line.encode("unicode_escape").decode()  # servers name things too
        return f"{self.formatTime(record, '%Y-%m-%d %H:%M:%S')} {record.levelname:<7} {shown}"


class _JsonFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        time = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
        entry = {"time": time, "level": record.levelname.lower(), "message": record.getMessage()}
        traceback = {"traceback": self.formatException(record.exc_info)} if record.exc_info else {}
        return json.dumps(entry | getattr(record, "fields", {}) | traceback)


def start_logging(style: Literal["text", "json"], level: int = logging.INFO) -> None:
    # No line shows these, and each would look them up.
    logging.logThreads = logging.logProcesses = logging.logMultiprocessing = False
    handler = logging.StreamHandler()
    handler.setFormatter(_JsonFormatter() if style == "json" else _TextFormatter())
    logging.basicConfig(level=logging.WARNING, handlers=[handler])
    logging.getLogger("tokenweir").setLevel(level)
