"""Clients that were written for one of the servers keep working when only the address changes."""

import pytest

from tests.support.chat import CHAT, ask
from tests.support.chat_model import HELLO, TEMPLATE
from tests.support.gateway import entry, running_gateway

RANKING = {"results": [{"index": 0, "relevance_score": 0.5}]}


@pytest.mark.parametrize("kind", ["llamacpp"])
@pytest.mark.parametrize("stream", [True, False])
def test_a_reply_from_llama_server_has_timings(client, stream):
    if stream:
        last = ask(client).chunks[-1]
    else:
        last = client.post("/chat/completions", json={"messages": HELLO}).json()
    timings = last["timings"]
    assert timings["predicted_n"] == last["usage"]["completion_tokens"]
    assert timings["prompt_n"] + timings["cache_n"] == last["usage"]["prompt_tokens"]
    assert timings["prompt_ms"] > 0


@pytest.mark.parametrize("kind", ["vllm", "llamacpp"])
def test_props_and_models_describe_the_model(client):
    props = client.get("/props").json()
    assert props["default_generation_settings"]["n_ctx"] == 4096
    assert props["chat_template"] == TEMPLATE
    assert "media_marker" not in props
    assert client.get("/models").json()["data"][0]["id"] == "fake"


def test_n_predict_is_a_limit(fake, client):
    assert ask(client, n_predict=2).finish == "length"
    client.post("/v1/completions", json={"prompt": "a", "n_predict": 3})
    assert fake.asked[-1].max_tokens == 3


@pytest.mark.parametrize("path", ["/v1/rerank", "/rerank", "/v2/rerank"])
def test_a_rerankers_own_fields_reach_it(fake, client, path):
    bodies = []
    fake.answers["/v1/rerank"] = lambda body: bodies.append(body) or RANKING
    fields = {"truncate_prompt_tokens": 512, "max_tokens_per_doc": 9, "instruction": "Find tides."}
    response = client.post(path, json={"query": "a", "documents": ["b"], **fields})
    assert fields.items() <= bodies[0].items()
    assert "x-tokenweir-ignored" not in response.headers


@pytest.mark.parametrize("kind", ["vllm", "llamacpp"])
def test_an_embeddings_own_fields_reach_the_server_or_are_reported(fake, client, kind):
    bodies = []
    fake.answers["/v1/embeddings"] = lambda body: bodies.append(body) or {"data": []}
    fields = {"cache_salt": "s", "truncation_side": "left"}
    response = client.post("/v1/embeddings", json={"input": "a", **fields})
    assert fields.items() <= bodies[0].items()
    assert response.headers.get("x-tokenweir-ignored") == {"llamacpp": "truncation_side, cache_salt"}.get(kind)


def test_an_offer_of_a_websocket_is_told_to_use_http(client):
    offer = {
        "connection": "upgrade",
        "upgrade": "websocket",
        "sec-websocket-key": "a2V5",
        "sec-websocket-version": "13",
    }
    assert client.get("/v1/responses", headers=offer).status_code == 426


def test_only_the_named_headers_are_passed_on(fake):
    with running_gateway(entry(fake), forward_headers="X-Objective") as client:
        client.post(CHAT, json={"messages": HELLO}, headers={"x-objective": "fast", "x-other": "no"})
    assert fake.asked[0].headers["x-objective"] == "fast"
    assert "x-other" not in fake.asked[0].headers
