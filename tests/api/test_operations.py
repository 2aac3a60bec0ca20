"""Keys, CORS, metrics, logs and tracing."""

import json
import logging

import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.support.chat import CHAT, ask, refusal
from tests.support.chat_model import CLOCK, HELLO, call
from tests.support.fake_server import Fault
from tests.support.gateway import entry, gateway_command, gateway_process, running_gateway, wait_until
from tokenweir.config_source import ConfigSource
from tokenweir.server.process import Process

TRACE = "00-0af7651916cd43dd8448eb211c80319c-b7ad6b7169203331-01"


def test_keys_guard_all_but_the_probes_and_never_go_upstream(fake, tmp_path):
    (key_file := tmp_path / "keys").write_text("\ufeff# team\r\nfrom-file \r\n\r\n", encoding="utf-8")
    fake.api_key = "theirs"
    model = {"upstreams": [{"url": fake.url, "api_key": "theirs"}]}
    with running_gateway(model, api_keys=["ours"], api_key_file=key_file) as client:
        assert refusal(client, 401)["code"] == "invalid_api_key"
        statuses = [
            client.get(path).status_code for path in ("/health", "/ready", "/v1/models", "/metrics", "/nothing")
        ]
        assert statuses == [200, 200, 401, 401, 401]
        for name, value, status in [
            ("authorization", "bearer ours", 200),
            ("x-api-key", "from-file", 200),
            ("authorization", "Bearer theirs", 401),
            ("x-api-key", "# team", 401),
            ("x-api-key", b"\xff", 401),
        ]:
            assert client.post(CHAT, json={"messages": HELLO}, headers={name: value}).status_code == status
    assert [(asked.headers["authorization"], asked.headers["x-api-key"]) for asked in fake.asked] == [
        ("Bearer theirs", None)
    ] * 2


def test_cors_is_off_unless_configured(fake, client):
    preflight = {"origin": "https://app.test", "access-control-request-method": "POST"}
    assert "access-control-allow-origin" not in client.options(CHAT, headers=preflight).headers
    with running_gateway(entry(fake), cors_origins=["https://app.test"], api_keys=["k"]) as open_client:
        assert open_client.options(CHAT, headers=preflight).headers["access-control-allow-origin"] == "https://app.test"


@pytest.mark.parametrize("stream", [True, False])
def test_a_reply_carries_the_cors_header(fake, stream):
    with gateway_command(entry(fake), cors_origins=["https://app.test"]) as client:
        answer = client.post(CHAT, json={"messages": HELLO, "stream": stream}, headers={"origin": "https://app.test"})
    assert (answer.status_code, answer.headers["access-control-allow-origin"]) == (200, "https://app.test")


@pytest.mark.parametrize(("keys", "warns"), [([], True), (["k"], False)])
def test_listening_beyond_loopback_with_no_key_is_warned_of(caplog, monkeypatch, keys, warns):
    class Listener:
        getsockname = staticmethod(lambda: ("0.0.0.0", 8400))

    monkeypatch.setattr("socket.create_server", lambda *_, **__: Listener)
    Process(ConfigSource(server={"host": "0.0.0.0", "api_keys": keys}))
    assert ("with no API key" in caplog.text) == warns


def test_metrics_count_what_happened_and_take_no_label_from_a_client(fake):
    fake.says(call("get_time"))
    fake.faults = [Fault("cut", 2)]
    with running_gateway(entry(fake)) as client:
        usage = ask(client, tools=[CLOCK]).usage
        refusal(client, 404, model="made-up")
        client.get("/made-up")
        text = client.get("/metrics").text
    samples = [sample for family in text_string_to_metric_families(text) for sample in family.samples]
    values = {(sample.name.removeprefix("tokenweir_"), *sample.labels.values()): sample.value for sample in samples}
    expected = {
        ("requests_total", "fake", CHAT, "200"): 1,
        ("requests_total", "", CHAT, "404"): 1,
        ("prompt_tokens_total", "fake"): usage["prompt_tokens"],
        ("generation_tokens_total", "fake"): usage["completion_tokens"],
        ("finish_reasons_total", "fake", "tool_calls"): 1,
        ("tool_calls_total", "fake", "complete"): 1,
        ("failovers_total", "fake"): 1,
        ("time_to_first_token_seconds_count", "fake"): 1,
        ("open_streams",): 0,
    }
    assert {name: values[name] for name in expected} == expected
    assert "made-up" not in text


def test_the_trace_goes_upstream_and_only_a_safe_request_id_comes_back(fake, client):
    response = client.post(CHAT, json={"messages": HELLO}, headers={"traceparent": TRACE, "x-request-id": "mine-1"})
    assert (fake.asked[0].headers["traceparent"], response.headers["x-request-id"]) == (TRACE, "mine-1")
    assert client.get("/nothing", headers={"x-request-id": "a b=c"}).headers["x-request-id"].isalnum()


def test_no_prompt_reaches_the_log_even_when_the_upstream_quotes_it(fake, client, caplog):
    caplog.set_level(logging.INFO, "tokenweir")
    fake.faults = [Fault("error", 1, "failed on: my secret"), Fault(400, message="my secret")]
    client.post(CHAT, json={"messages": [{"role": "user", "content": "my secret"}]})
    wait_until(lambda: "request" in caplog.messages)
    assert "secret" not in repr([vars(record) for record in caplog.records])


def test_each_request_is_one_json_line_if_asked(fake, monkeypatch):
    monkeypatch.setenv("TOKENWEIR_LOG_FORMAT", "json")
    with gateway_process("--upstream", fake.url) as client:
        request_id = client.post(CHAT, json={"messages": HELLO}).headers["x-request-id"]
        wait_until(lambda: request_id in client.output())
        (line,) = [entry for entry in map(json.loads, client.output().splitlines()) if entry["message"] == "request"]
    expected = {
        "id": request_id,
        "route": CHAT,
        "status": 200,
        "model": "fake",
        "completion_tokens": 4,
        "finish": "stop",
    }
    assert {name: line[name] for name in expected} == expected
