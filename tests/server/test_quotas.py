"""A key's limits, in one gateway and across several."""

import time
from contextlib import ExitStack, contextmanager

import pytest

from tests.support.chat import CHAT, ask
from tests.support.chat_model import HELLO
from tests.support.fake_server import FakeServer, Fault
from tests.support.gateway import entry, gateway_command, running_gateway, wait_until
from tests.support.valkey import valkey_server
from tokenweir.server import quotas

KEYS = [
    {"name": "two streams", "key": "streams", "max_streams": 2},
    {"name": "three requests", "key": "requests", "requests_per_minute": 3},
    {"name": "quick requests", "key": "quick", "requests_per_minute": 120},
    {"name": "few tokens", "key": "tokens", "tokens_per_minute": 60},
    {"name": "batch", "key": "batch", "priority": 5},
    {"name": "free", "key": "free"},
]


def post(client, key, **fields):
    return client.post(CHAT, json={"messages": HELLO, **fields}, headers={"x-api-key": key})


@contextmanager
def open_stream(client, fake, key="streams"):
    fake.faults = [Fault("stall", 1)]
    with client.stream("POST", CHAT, json={"messages": HELLO, "stream": True}, headers={"x-api-key": key}) as response:
        assert response.status_code == 200
        yield


@pytest.fixture
def fake(chat_folder):
    with FakeServer("vllm", chat_folder) as server:
        yield server


@pytest.fixture
def store(monkeypatch):
    monkeypatch.setattr(quotas, "LEASE_SECONDS", 2.0)
    with valkey_server() as server:
        yield server


@pytest.fixture
def fleet(fake, store):
    settings = {"api_keys": KEYS, "store": store.url, "store_timeout": 5}
    with running_gateway(entry(fake), **settings) as one, running_gateway(entry(fake), **settings) as other:
        yield one, other


def test_streams_are_counted_across_gateways_for_as_long_as_they_last(fake, fleet):
    one, other = fleet
    with open_stream(one, fake), open_stream(other, fake):
        assert post(one, "streams").json()["error"]["code"] == "too_many_streams"
        time.sleep(1.25 * quotas.LEASE_SECONDS)
        assert post(other, "streams").status_code == 429
        assert post(other, "free").status_code == 200
    wait_until(lambda: post(one, "streams", n=2).status_code == 200)
    for gateway in fleet * 5:  # each stream is given back before its client has the answer
        assert post(gateway, "streams", n=2).status_code == 200


def test_requests_are_counted_across_gateways(fleet):
    one, other = fleet
    answers = [post(gateway, "requests") for gateway in (one, other, one, other)]
    assert [answer.status_code for answer in answers] == [200, 200, 200, 429]
    assert [answer.headers["x-ratelimit-remaining-requests"] for answer in answers] == ["2", "1", "0", "0"]
    assert answers[0].headers["x-ratelimit-limit-requests"] == "3"
    assert 10 < int(answers[-1].headers["retry-after"]) <= 20


def test_a_reply_is_never_cut_and_the_next_request_waits_for_its_tokens(fake, fleet):
    one, other = fleet
    fake.says("word " * 100)
    answer = post(one, "tokens").json()
    assert answer["choices"][0]["finish_reason"] == "stop"
    refusal = post(other, "tokens")
    assert refusal.json()["error"]["code"] == "rate_limit_exceeded"
    assert refusal.headers["x-ratelimit-remaining-tokens"] == "0"
    owed = answer["usage"]["total_tokens"] + answer["usage"]["prompt_tokens"] - 60  # and one comes back each second
    assert owed - 10 < int(refusal.headers["retry-after"]) <= owed


def test_a_killed_gateways_streams_come_back(fake, store):
    settings = {"api_keys": KEYS, "store": store.url, "store_timeout": 5}
    with running_gateway(entry(fake), **settings) as survivor, ExitStack() as stack:
        victim = stack.enter_context(gateway_command(entry(fake), **settings))
        stack.enter_context(open_stream(victim, fake))
        victim.process.kill()
        assert post(survivor, "streams", n=2).status_code == 429
        wait_until(lambda: time.sleep(0.2) or post(survivor, "streams", n=2).status_code == 200)


def test_while_the_store_is_down_each_gateway_holds_to_the_limits_itself(fake, store, fleet):
    one, _ = fleet
    assert post(one, "requests").status_code == 200
    store.kill()
    assert [post(one, "requests").status_code for _ in range(3)] == [200, 200, 429]
    with open_stream(one, fake), open_stream(one, fake):
        assert post(one, "streams").status_code == 429


def test_retry_after_is_true_with_no_shared_store(fake):
    with running_gateway(entry(fake), api_keys=KEYS) as client:
        refusal = wait_until(lambda: (answer := post(client, "quick")).status_code == 429 and answer, 120)
        time.sleep(int(refusal.headers["retry-after-ms"]) / 1000)
        assert post(client, "quick").status_code == 200
        assert "x-ratelimit-limit-requests" not in post(client, "free").headers


@pytest.mark.parametrize(
    ("kind", "cases"),
    [
        ("vllm", [("batch", None, 5), ("batch", 9, 9), ("batch", 1, 5), ("free", -3, 0), ("free", 2, 2)]),
        ("sglang", [("batch", None, 5), ("batch", 9, 5), ("batch", 1, 1), ("free", 3, 0)]),
        ("llamacpp", [("batch", None, None)]),
    ],
)
def test_a_request_can_lower_its_keys_priority_and_never_raise_it(chat_folder, kind, cases):
    with FakeServer(kind, chat_folder) as fake, running_gateway(entry(fake), api_keys=KEYS) as client:
        for key, asked, sent in cases:
            client.headers["x-api-key"] = key
            ask(client, priority=asked)
            assert fake.asked[-1].body.get("priority") == sent, (key, asked)
