"""What the metrics and the spans say of a request."""

import json
import logging
import os
import subprocess
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.proto.trace.v1.trace_pb2 import Span, Status

from tests.support.chat import CHAT, ask, refusal
from tests.support.chat_model import HELLO, call, thought
from tests.support.fake_server import FakeServer, Fault
from tests.support.fake_wires import CACHED_TOKENS
from tests.support.gateway import COMMAND, config_file, entry, gateway_process, running_gateway, wait_until

TRACE_ID = "a" * 32
CLIENTS_SPAN = "b" * 16


def test_tokens_and_their_pace_are_counted_by_key(fake):
    fake.says(thought("Let me see.") + "One two three four five six seven eight.")
    fake.pause = 0.02
    keys = [{"name": "ci", "key": "secret", "operator": True}]
    with running_gateway(entry(fake), api_keys=keys) as client:
        client.headers["x-api-key"] = "secret"
        usage = ask(client).usage
        reasoning_tokens = usage["completion_tokens_details"]["reasoning_tokens"]
        assert client.metric("reasoning_tokens_total", key="ci") == reasoning_tokens > 0
        assert client.metric("cached_tokens_total", key="ci") == CACHED_TOKENS
        assert client.metric("time_per_output_token_seconds_count", key="ci") == 1
        seconds = client.metric("time_per_output_token_seconds_sum", key="ci")
        assert 0.01 < seconds < client.metric("e2e_request_latency_seconds_sum") / 10


def test_a_reply_of_one_token_has_no_time_between_tokens(fake):
    with running_gateway(entry(fake)) as client:
        ask(client, max_tokens=1)
        assert client.metric("time_per_output_token_seconds_count") == 0


def test_there_is_no_created_series_and_no_empty_key(client):
    ask(client)
    text = client.get("/metrics").text
    assert "_created" not in text
    assert 'key=""' not in text


def test_a_request_that_finds_no_replica_is_an_error_of_its_model(chat_folder):
    with FakeServer("vllm", chat_folder) as fake, running_gateway(entry(fake), health_interval=0.05) as client:
        refusal(client, 400, temperature=9)
        assert client.metric("finish_reasons_total", reason="error") == 0
        fake.__exit__()
        wait_until(lambda: client.metric("replica_healthy") == 0)
        refusal(client, 503)
        assert client.metric("finish_reasons_total", model="fake", reason="error") == 1


def test_a_fallback_is_counted_under_the_model_that_failed(fake, chat_folder, caplog):
    caplog.set_level(logging.INFO, "tokenweir")
    with (
        FakeServer("vllm", chat_folder) as failing,
        running_gateway(entry(failing, name="large", fallbacks=["small"]), entry(fake, name="small")) as client,
    ):
        failing.faults = [Fault(500)] * 10
        ask(client, model="large")
        assert client.metric("fallbacks_total", model="large") == 1
        assert client.metric("upstream_requests_total", model="large") == len(failing.asked)
        assert client.metric("upstream_requests_total", model="small") == 1
        assert client.metric("finish_reasons_total", reason="error") == 0
    (line,) = [record for record in caplog.records if record.message == "request"]
    assert line.fields["fell_back_from"] == "large"


def test_a_respelled_value_is_counted_by_its_kind(fake, client):
    parameters = {"type": "object", "properties": {"count": {"type": "integer"}}}
    fake.says(call("repeat", count="3"))
    before = client.metric("readings_total", kind="quoted")
    ask(client, tools=[{"type": "function", "function": {"name": "repeat", "parameters": parameters}}])
    assert client.metric("readings_total", kind="quoted") == before + 1


class Collector(HTTPServer):
    """Receives OTLP over HTTP."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            self.server.exports.append(self.rfile.read(int(self.headers["content-length"])))
            self.send_response(200)
            self.end_headers()

    def __init__(self):
        super().__init__(("127.0.0.1", 0), self.Handler)
        self.exports = []

    def spans(self):
        requests = map(ExportTraceServiceRequest.FromString, self.exports)
        scopes = [scope for request in requests for each in request.resource_spans for scope in each.scope_spans]
        return [span for scope in scopes for span in scope.spans]

    def trace_of(self, answer):
        """The spans of one request, in the order of their ends."""

        def roots():
            wanted = answer.headers["x-request-id"]
            return [span for span in self.spans() if attributes_of(span).get("tokenweir.request_id") == wanted]

        (root,) = wait_until(roots)
        return [span for span in self.spans() if span.trace_id == root.trace_id]


def attributes_of(span):
    def plain(value):
        if value.HasField("array_value"):
            return [plain(each) for each in value.array_value.values]
        return getattr(value, value.WhichOneof("value"))

    return {each.key: plain(each.value) for each in span.attributes}


@contextmanager
def traced_gateway(fake, **variables):
    with Collector() as collector, config_file(entry(fake, name="fake", aliases=["gpt-*"])) as file:
        threading.Thread(target=collector.serve_forever, args=(0.01,), daemon=True).start()
        variables["OTEL_EXPORTER_OTLP_ENDPOINT"] = f"http://127.0.0.1:{collector.server_port}"
        variables["OTEL_BSP_SCHEDULE_DELAY"] = "50"
        with gateway_process("--config", file, env=os.environ | variables) as client:
            client.collector = collector
            yield client
        collector.shutdown()


@pytest.fixture(scope="module")
def _traced(chat_folder):
    with FakeServer("vllm", chat_folder) as fake, traced_gateway(fake) as client:
        client.fake = fake
        yield client


@pytest.fixture
def traced(_traced):
    _traced.fake.reset()
    return _traced


def test_inference_is_a_client_span_between_the_request_and_its_legs(traced):
    traced.fake.faults = [Fault("cut", 1)]
    answer = traced.post(CHAT, json={"messages": HELLO}, headers={"traceparent": f"00-{TRACE_ID}-{CLIENTS_SPAN}-01"})
    *children, inference, request = traced.collector.trace_of(answer)
    assert request.name == f"POST {CHAT}"
    assert request.kind == Span.SPAN_KIND_SERVER
    assert request.trace_id.hex() == TRACE_ID
    assert request.parent_span_id.hex() == CLIENTS_SPAN
    assert inference.name == "chat fake"
    assert inference.kind == Span.SPAN_KIND_CLIENT
    assert inference.parent_span_id == request.span_id
    assert [span.name for span in children] == ["render", "leg", "leg"]
    assert {span.parent_span_id for span in children} == {inference.span_id}
    assert [event.name for event in inference.events] == ["failover"]


def test_the_attributes_follow_the_conventions_and_hold_no_text(traced):
    fields = {"model": "gpt-5", "temperature": 0, "seed": 7, "max_tokens": 50, "n": 2, "stop": "Farewell"}
    answer = traced.post(CHAT, json={"messages": HELLO, **fields})
    *_, inference, _ = traced.collector.trace_of(answer)
    usage = answer.json()["usage"]
    expected = {
        "gen_ai.operation.name": "chat",
        "gen_ai.request.model": "gpt-5",
        "gen_ai.request.temperature": 0,
        "gen_ai.request.seed": 7,
        "gen_ai.request.max_tokens": 50,
        "gen_ai.request.choice.count": 2,
        "gen_ai.response.id": answer.json()["id"],
        "gen_ai.response.model": "fake",
        "gen_ai.response.finish_reasons": ["stop", "stop"],
        "gen_ai.usage.input_tokens": usage["prompt_tokens"],
        "gen_ai.usage.cache_read.input_tokens": CACHED_TOKENS,
        "gen_ai.usage.output_tokens": 8,
        "gen_ai.usage.reasoning.output_tokens": 0,
        "server.address": "127.0.0.1",
        "server.port": traced.fake.port,
    }
    attributes = attributes_of(inference)
    assert {name: attributes.get(name) for name in expected} == expected
    for text in (b"Hello", b"there", b"Farewell"):
        assert text not in b"".join(traced.collector.exports)


def test_the_model_server_joins_the_trace_of_a_client_that_sent_none(traced):
    answer = traced.post(CHAT, json={"messages": HELLO})
    *_, inference, _ = traced.collector.trace_of(answer)
    _, trace_id, parent, _ = traced.fake.asked[0].headers["traceparent"].split("-")
    assert trace_id == inference.trace_id.hex()
    assert parent == inference.span_id.hex()


def test_a_failure_marks_both_spans(traced):
    traced.fake.faults = [Fault(500)] * 2
    *_, inference, request = traced.collector.trace_of(traced.post(CHAT, json={"messages": HELLO}))
    for span in (inference, request):
        assert span.status.code == Status.STATUS_CODE_ERROR
        assert attributes_of(span)["error.type"] == "upstream_error"


def test_a_request_that_asks_no_model_is_one_span(traced):
    spans = traced.collector.trace_of(traced.get("/v1/models"))
    assert [span.name for span in spans] == ["GET /v1/models"]


def test_the_named_propagators_and_exporters_are_used_and_a_missing_one_is_warned_of(fake):
    variables = {"OTEL_PROPAGATORS": "baggage", "OTEL_TRACES_EXPORTER": "zipkin,console,otlp"}
    with traced_gateway(fake, **variables) as client:
        headers = {"traceparent": f"00-{TRACE_ID}-{CLIENTS_SPAN}-01", "baggage": "team=search"}
        *_, request = client.collector.trace_of(client.post(CHAT, json={"messages": HELLO}, headers=headers))
        wait_until(lambda: json.dumps(f"POST {CHAT}") in client.output())
        assert "`zipkin`, which is not installed" in client.output()
    assert request.trace_id.hex() != TRACE_ID
    assert fake.asked[0].headers["baggage"] == "team=search"
    assert fake.asked[0].headers["traceparent"] is None


def test_a_missing_propagator_is_warned_of_and_the_others_are_used(fake):
    with traced_gateway(fake, OTEL_PROPAGATORS="b3, Baggage,") as client:
        headers = {"traceparent": f"00-{TRACE_ID}-{CLIENTS_SPAN}-01", "baggage": "team=search"}
        assert client.post(CHAT, json={"messages": HELLO}, headers=headers).status_code == 200
        assert "OTEL_PROPAGATORS names `b3`, which is not installed" in client.output()
    assert fake.asked[0].headers["baggage"] == "team=search"
    assert fake.asked[0].headers["traceparent"] is None


def test_with_no_named_propagator_installed_the_default_ones_are_used(fake):
    with traced_gateway(fake, OTEL_PROPAGATORS="b3") as client:
        client.post(CHAT, json={"messages": HELLO}, headers={"traceparent": f"00-{TRACE_ID}-{CLIENTS_SPAN}-01"})
    assert TRACE_ID in fake.asked[0].headers["traceparent"]


def test_a_command_that_serves_nothing_takes_no_notice_of_propagators():
    variables = os.environ | {"OTEL_PROPAGATORS": "b3"}
    ended = subprocess.run([COMMAND, "--version"], env=variables, capture_output=True, text=True, timeout=120)
    assert ended.stderr == ""
    assert ended.returncode == 0


@pytest.mark.parametrize(
    ("name", "value", "words"),
    [
        ("OTEL_SPAN_ATTRIBUTE_COUNT_LIMIT", "many", "OTEL_SPAN_ATTRIBUTE_COUNT_LIMIT"),
        ("OTEL_BSP_MAX_QUEUE_SIZE", "0", "max_queue_size"),
    ],
)
def test_a_value_that_the_sdk_refuses_stops_the_start_with_one_line(fake, name, value, words):
    variables = os.environ | {"OTEL_TRACES_EXPORTER": "console", name: value}
    command = [COMMAND, "serve", "--port", "0", "--upstream", fake.url]
    ended = subprocess.run(command, env=variables, capture_output=True, text=True, timeout=120)
    (line,) = ended.stderr.splitlines()
    assert "OTEL_" in line
    assert words in line
    assert ended.returncode == 2
