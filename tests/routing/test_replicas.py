"""Servers that restart, freeze, fill up or misreport."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.chat import CHAT, ask, refusal
from tests.support.chat_model import END, HELLO, MARKERS, TEMPLATE
from tests.support.fake_server import FakeServer, Fault
from tests.support.gateway import entry, running_gateway, wait_until
from tests.support.models import vocabulary_with, write_folder


def health(client, server):
    return client.replicas().get(server.url, {}).get("health")


@pytest.fixture
def two(chat_folder):
    with FakeServer("vllm", chat_folder) as one, FakeServer("vllm", chat_folder) as other:
        yield one, other


def key_for(client, server):
    """A `prompt_cache_key` whose requests go to this server."""
    for key in map(str, range(100)):
        server.asked.clear()
        ask(client, prompt_cache_key=key)
        if server.asked:
            server.asked.clear()
            return key
    raise AssertionError("it gets no request")


def test_a_server_that_restarts_with_another_model_gets_that_ones_template(chat_folder, tmp_path):
    other = write_folder(tmp_path, "New. " + TEMPLATE, MARKERS, END)
    with FakeServer("vllm", chat_folder) as fake, running_gateway(entry(fake), health_interval=0.05) as client:
        fake.cards[0]["root"] = str(other)
        wait_until(
            lambda: (
                client.post("/tokenize", json={"messages": HELLO}).json().get("tokens", [0])[0] == fake.encode("New")[0]
            )
        )
        ask(client)
        assert fake.vocabulary.spell(fake.asked[0].prompt).startswith("New.")


def test_a_server_that_returns_is_not_used_before_its_tokenizer_is_compared(chat_folder):
    with FakeServer("vllm", chat_folder) as fake, running_gateway(entry(fake), health_interval=0.05) as client:
        fake.is_healthy = False
        wait_until(lambda: health(client, fake) == "down")
        fake.vocabulary = vocabulary_with("<|other|>")
        fake.is_healthy = True
        assert (refusal(client, 503)["code"], fake.asked) == ("model_unavailable", [])


def test_one_model_that_cannot_load_leaves_the_others_in_service(chat_folder, tmp_path):
    with FakeServer("vllm", chat_folder) as fake:
        fake.cards.insert(0, fake.cards[0] | {"id": "broken", "root": str(tmp_path)})
        with running_gateway(entry(fake)) as client:
            assert ask(client, model="fake").text == "Hi there."
            assert client.metric("replica_healthy", model="fake") == 1
            assert refusal(client, 503, model="broken")["code"] == "model_unavailable"


def test_two_models_at_one_url_are_two_replicas(chat_folder):
    with FakeServer("vllm", chat_folder, name="a") as fake:
        fake.cards.append(fake.cards[0] | {"id": "b"})
        with running_gateway(
            {"name": "both", "upstreams": [{"url": fake.url, "model": name} for name in "ab"]}
        ) as client:
            for key in range(30):
                ask(client, prompt_cache_key=str(key))
    assert {asked.body["model"] for asked in fake.asked} == {"a", "b"}


def test_a_dormant_model_is_woken_only_by_a_request(chat_folder):
    with FakeServer("llamacpp", chat_folder) as fake:
        fake.cards[0]["status"] = {"value": "unloaded"}
        with running_gateway(entry(fake)) as client:
            assert (health(client, fake), [path for path in fake.visits if "props" in path]) == ("dormant", [])
            assert (ask(client).text, health(client, fake)) == ("Hi there.", "healthy")


def test_a_hung_replica_does_not_hold_up_its_siblings_checks(two):
    hung, other = two
    with running_gateway(entry(*two), health_interval=0.05) as client:
        hung.statuses["/v1/models"] = "hang"
        other.visits.clear()
        wait_until(lambda: other.visits.count("/health") >= 5)
        assert health(client, hung) == "healthy"  # its own check is still waiting


@pytest.mark.parametrize("is_frozen", [True, False])
def test_requests_leave_a_frozen_replica_but_not_a_busy_one(two, is_frozen):
    ailing, other = two
    with running_gateway(entry(*two), health_interval=0.1) as client, ThreadPoolExecutor() as pool:
        key = key_for(client, ailing)
        for server in two:
            server.reset()
            server.says("word " * 100)
        ailing.faults, ailing.pause = [Fault("stall", 1)] if is_frozen else [], 0.02
        answer = pool.submit(ask, client, prompt_cache_key=key)
        wait_until(lambda: ailing.asked)
        ailing.statuses["/health"] = 503 if is_frozen else "slow 503"
        assert answer.result(15).text.strip() == ("word " * 100).strip()
        assert len(other.asked) == is_frozen


@pytest.mark.parametrize(
    "fault", [Fault(429), Fault(503), Fault(404), Fault(400, message="EngineCore encountered an issue")]
)
def test_a_replica_that_turns_a_request_away_is_not_the_last_word(two, fault):
    with running_gateway(entry(*two)) as client:
        key = key_for(client, two[0])
        two[0].faults = [fault]
        assert (ask(client, prompt_cache_key=key).text, len(two[0].asked)) == ("Hi there.", 1)


def test_the_servers_own_retry_after_is_passed_on(fake, client):
    fake.faults = [Fault(429, headers="retry-after: 30\r\n")]
    assert client.post(CHAT, json={"messages": HELLO}).headers["retry-after"] == "30"


def test_an_sglang_with_no_ready_route_is_judged_by_its_health(chat_folder):
    with FakeServer("sglang", chat_folder) as fake, running_gateway(entry(fake), health_interval=0.05) as client:
        fake.statuses = {"/ready": 404, "/health": 503}
        wait_until(lambda: health(client, fake) == "unhealthy")


def test_vllm_gets_no_more_stop_ids_than_it_takes(fake, client):
    (there,) = fake.encode(" there")
    assert ask(client, stop_token_ids=[there, *range(40_000, 40_300)]).text == "Hi"
    assert len(fake.asked[0].stop_ids) < 128


@pytest.mark.parametrize("kind", ["vllm", "sglang"])
def test_requests_in_a_row_share_a_connection(fake, client):
    for _ in range(20):
        ask(client)
    assert fake.connections <= 5


def test_a_finish_reason_is_counted_from_zero(fake):
    with running_gateway(entry(fake)) as client:
        assert 'tokenweir_finish_reasons_total{model="fake",reason="error"} 0.0' in client.get("/metrics").text
