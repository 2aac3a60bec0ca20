"""Which models are served, and by which replicas."""

import socket

import pytest

from tests.support.chat import ask, refusal
from tests.support.chat_model import HELLO
from tests.support.fake_server import FakeServer, Fault, on_every_kind
from tests.support.gateway import entry, running_gateway, wait_until
from tokenweir.routing.replicas import Replica, best_replica


@pytest.fixture
def two(chat_folder):
    with FakeServer("vllm", chat_folder) as first, FakeServer("sglang", chat_folder, context=2048) as second:
        yield first, second


@pytest.fixture
def closed_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def names(client):
    return [model.id for model in client.openai.models.list()]


def health(client):
    lines = client.get("/metrics").text.splitlines()
    return sorted(line[-3:] for line in lines if line.startswith("tokenweir_replica_healthy"))


@on_every_kind
def test_kind_model_and_context_are_discovered(client):
    assert client.get("/ready").status_code == 200
    assert (names(client), client.openai.models.retrieve("fake").max_model_len) == (["fake"], 4096)


def test_an_unknown_model_lists_the_names_and_an_omitted_one_needs_to_be_the_only_one(fake, client):
    error = refusal(client, 404, model="gpt-9")
    assert (error["code"], error["message"]) == (
        "model_not_found",
        "the model 'gpt-9' does not exist; served here: fake",
    )
    with running_gateway(entry(fake, name="a"), entry(fake, name="b")) as several:
        assert refusal(several)["message"].endswith("a, b")
        ask(several, model="b")
    assert fake.asked[0].body["model"] == "fake"


def test_every_listed_name_and_adapter_is_served_and_an_adapter_never_gets_the_base(chat_folder):
    with FakeServer("vllm", chat_folder) as fake:
        base = fake.cards[0]
        fake.cards += [base | {"id": "other-name"}, {"id": "sql", "parent": "fake", "root": "/adapters/sql"}]
        with (
            running_gateway(entry(fake), health_interval=0.05) as listing,
            running_gateway(entry(fake, name="sql"), health_interval=0.05) as naming,
        ):
            assert names(listing) == ["fake", "other-name", "sql"]
            assert ask(listing, model="sql").text == ask(naming).text == "Hi there."
            assert [asked.body["model"] for asked in fake.asked] == ["sql", "sql"]
            fake.cards = [base, {"id": "new", "parent": "fake"}]
            wait_until(lambda: "new" in names(listing) and not health(naming))
            assert refusal(listing, 503, model="sql")["code"] == refusal(naming, 503)["code"] == "model_unavailable"


def test_an_unreachable_upstream_holds_up_no_other_model_and_is_taken_up_later(fake, chat_folder, closed_port, caplog):
    late = {"name": "late", "upstreams": [{"url": f"127.0.0.1:{closed_port}/v1/"}]}
    with running_gateway(late, entry(fake)) as client:
        assert (client.get("/ready").status_code, ask(client, model="fake").text) == (200, "Hi there.")
        refusal(client, 503, model="late")
        assert caplog.text.count(f"cannot reach http://127.0.0.1:{closed_port}") == 1
        with FakeServer("llamacpp", chat_folder, port=closed_port):
            assert ask(client, model="late").text == "Hi there."


def test_a_conversation_stays_on_one_replica_and_conversations_spread(two):
    with running_gateway(entry(*two)) as client:
        assert client.openai.models.retrieve("fake").max_model_len == 2048
        history = list(HELLO)
        for _ in range(6):
            history += [{"role": "assistant", "content": ask(client, history).text}, *HELLO]
        assert sorted(len(server.asked) for server in two) == [0, 6]
        for way in (
            lambda key: ask(client, [{"role": "system", "content": "Same."}, {"role": "user", "content": key}]),
            lambda key: ask(client, prompt_cache_key=key),
            lambda key: client.openai.chat.completions.create(
                model="fake", messages=HELLO, extra_headers={"x-session-affinity": key}
            ),
        ):
            for server in two:
                server.reset()
            for key in [*"abcdefghijklmnopqrstuvwxyz"] * 2:
                way(key)
            assert all(server.asked and len(server.asked) % 2 == 0 for server in two)


def test_a_much_busier_replica_spills_over():
    replicas = [Replica(label, state="healthy") for label in "ab"]
    home = best_replica(replicas, b"key", {})
    for leg in range(100):
        best_replica(replicas, b"key", {}).open_legs.add(leg)
    assert {replica is home: replica.streams for replica in replicas} == {True: 63, False: 37}


def test_health_checks_take_a_replica_out_and_bring_it_back(two):
    first, second = two
    with running_gateway(entry(*two), health_interval=0.05) as client:
        first.is_healthy = False
        wait_until(lambda: health(client) == ["0.0", "1.0"])
        assert [ask(client, prompt_cache_key=str(key)).text for key in range(10)] == ["Hi there."] * 10
        assert 'tokenweir_failovers_total{model="fake"} 0.0' in client.get("/metrics").text
        second.is_healthy = False
        wait_until(lambda: client.get("/ready").status_code == 503)
        assert client.get("/health").status_code == 200
        first.is_healthy = second.is_healthy = True
        wait_until(lambda: health(client) == ["1.0", "1.0"])


def test_when_all_replicas_are_out_they_are_tried_anyway(fake):
    with running_gateway(entry(fake), health_interval=0.05) as client:
        fake.statuses["/health"] = 503
        wait_until(lambda: client.get("/ready").status_code == 503)
        assert ask(client).text == "Hi there."


def test_each_address_behind_a_name_is_a_replica_and_an_open_stream_outlives_its_address(chat_folder, monkeypatch):
    addresses = ["127.0.0.1"]

    async def resolve(host):
        return list(addresses)

    monkeypatch.setattr("tokenweir.upstream.endpoint.addresses_of", resolve)
    with FakeServer("vllm", chat_folder) as old:
        upstream = {"url": f"http://gpus.test:{old.port}", "resolve": "dns"}
        with running_gateway({"upstreams": [upstream]}, health_interval=0.05) as client:
            old.says("word " * 40)
            old.pause = 0.02
            stream = client.openai.chat.completions.create(model="fake", messages=HELLO, stream=True)
            addresses.clear()
            wait_until(lambda: not health(client))
            assert "".join(chunk.choices[0].delta.content or "" for chunk in stream) == "word " * 40
            assert [asked.headers["host"] for asked in old.asked] == [f"gpus.test:{old.port}"]
            addresses.append("127.0.0.1")
            wait_until(lambda: health(client) == ["1.0"])


def test_a_replica_with_another_tokenizer_is_never_used(two, caplog):
    first, second = two
    second.is_healthy, second.encode = False, lambda text: [1, 2, 3]
    with running_gateway(entry(*two), health_interval=0.05) as client:
        second.is_healthy = True
        wait_until(lambda: "gives other ids" in caplog.text)
        first.faults = [Fault(500)] * 2
        refusal(client, 502)
        assert second.asked == []


def test_a_model_that_its_server_has_dropped_is_not_listed_and_passes_its_aliases_on(chat_folder):
    with (
        FakeServer("vllm", chat_folder) as fake,
        running_gateway(entry(fake, aliases="*"), health_interval=0.05) as client,
    ):
        fake.cards = [fake.cards[0] | {"id": "new"}]
        wait_until(lambda: names(client) == ["new"] and client.get("/ready").is_success)
        assert ask(client, model="any").text == ask(client).text == "Hi there."
        refusal(client, 503, model="fake")
