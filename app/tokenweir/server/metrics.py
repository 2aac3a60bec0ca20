"""Prometheus metrics. They are updated once a request has ended, and no label's value comes from a client."""

from collections.abc import Callable, Iterator
from functools import cache

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from tokenweir.generation.job import Job
from tokenweir.server.traffic import Traffic
from tokenweir.serving.catalog import Catalog

_SECONDS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300, 600)


class Metrics(Collector):
    def __init__(self, catalog: Catalog, traffic: Traffic) -> None:
        self.registry = registry = CollectorRegistry()
        self._catalog, self._traffic = catalog, traffic
        registry.register(self)
        ProcessCollector(registry=registry)

        def counter(name: str, meaning: str, *labels: str) -> Callable[..., Counter]:
            return cache(Counter(f"tokenweir_{name}", meaning, ("model", *labels), registry=registry).labels)

        def histogram(name: str, meaning: str) -> Callable[..., Histogram]:
            family = Histogram(f"tokenweir_{name}_seconds", meaning, ("model",), registry=registry, buckets=_SECONDS)
            return cache(family.labels)

        self._requests = counter("requests", "Requests that have ended", "route", "status")
        self._prompt_tokens = counter("prompt_tokens", "Tokens in prompts")
        self._generation_tokens = counter("generation_tokens", "Tokens in replies")
        self._finishes = counter("finish_reasons", "Replies, by how they ended", "reason")
        self._calls = counter("tool_calls", "Calls, by what the parser made of them", "outcome")
        self._unknown_ids = counter("unknown_token_ids", "Generated ids that the vocabulary lacks")
        self._failovers = counter("failovers", "Attempts made again after a replica failed")
        self._first_token = histogram("time_to_first_token", "From the request to the upstream's first token")
        self._latency = histogram("e2e_request_latency", "From the request to the end of its reply")

    def count_request(self, model: str, route: str, status: int) -> None:
        self._requests(model, route, status).inc()

    def count_job(self, job: Job, started_at: float, ended_at: float, has_failed: bool) -> None:
        model, usage = job.model.name, job.usage
        self._prompt_tokens(model).inc(usage.prompt_tokens)
        self._generation_tokens(model).inc(usage.completion_tokens)
        self._latency(model).observe(ended_at - started_at)
        for reply in job.replies:
            outcome, first_token_at = reply.outcome, reply.failover.first_token_at
            self._finishes(model, outcome.finish_reason if outcome else "error" if has_failed else "left").inc()
            self._failovers(model).inc(reply.failover.count)
            if first_token_at is not None:
                self._first_token(model).observe(first_token_at - started_at)
            if outcome and outcome.unknown_ids:
                self._unknown_ids(model).inc(outcome.unknown_ids)
            for call in outcome.calls if outcome else ():
                self._calls(model, call).inc()

    def collect(self) -> Iterator[GaugeMetricFamily]:
        yield GaugeMetricFamily("tokenweir_open_streams", "Replies in progress", value=self._traffic.streams)
        healthy = GaugeMetricFamily("tokenweir_replica_healthy", "1 if in service", labels=("model", "replica"))
        for model in self._catalog.models.values():
            for replica in model.pool.replicas.values():
                healthy.add_metric((model.name, replica.label), replica.is_healthy)
        yield healthy
