"""A model server's prefix cache must not tell one key what another has sent."""

import pytest

from tests.support.chat import ask
from tests.support.fake_server import FakeServer
from tests.support.gateway import entry, running_gateway


def ask_as(client, key, **fields):
    client.headers["authorization"] = f"Bearer {key}"
    return ask(client, **fields)


@pytest.mark.parametrize("kind", ["vllm", "sglang"])
def test_each_key_has_a_salt_that_no_other_can_ask_for(chat_folder, kind):
    with FakeServer(kind, chat_folder) as fake, running_gateway(entry(fake), api_keys=["ann", "bob"]) as client:
        for key in ("ann", "ann", "bob"):
            ask_as(client, key)
        ann, ann_again, bob = (asked.body["cache_salt"] for asked in fake.asked)
        ask_as(client, "bob", cache_salt=ann)
    assert ann == ann_again
    assert bob != ann
    assert fake.asked[-1].body["cache_salt"] not in (ann, bob)


@pytest.mark.parametrize("settings", [{"api_keys": ["ann"]}, {"api_keys": ["ann", "bob"], "share_prefix_cache": True}])
def test_a_lone_key_and_keys_that_share_get_no_salt(chat_folder, settings):
    with FakeServer("vllm", chat_folder) as fake, running_gateway(entry(fake), **settings) as client:
        cached = ask_as(client, "ann").usage["prompt_tokens_details"]["cached_tokens"]
    assert "cache_salt" not in fake.asked[0].body
    assert cached > 0


def test_a_server_with_no_salt_does_not_tell_what_it_had_cached_of_others(chat_folder):
    with FakeServer("llamacpp", chat_folder) as fake, running_gateway(entry(fake), api_keys=["ann", "bob"]) as client:
        assert ask_as(client, "bob").usage["prompt_tokens_details"]["cached_tokens"] == 0


def test_embeddings_are_cached_apart_too(chat_folder):
    salts = []
    with FakeServer("vllm", chat_folder) as fake, running_gateway(entry(fake), api_keys=["ann", "bob"]) as client:
        fake.answers["/v1/embeddings"] = lambda body: salts.append(body["cache_salt"]) or {"data": []}
        for key in ("ann", "ann", "bob"):
            client.post("/v1/embeddings", json={"input": "a"}, headers={"authorization": f"Bearer {key}"})
    ann, ann_again, bob = salts
    assert ann == ann_again
    assert bob != ann
