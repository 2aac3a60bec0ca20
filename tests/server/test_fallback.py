"""A model that cannot answer hands a request to the next that it names."""

import pytest

from tests.support.chat import CHAT, ask, refusal
from tests.support.chat_model import HELLO
from tests.support.fake_server import FakeServer, Fault
from tests.support.gateway import config_file, entry, running_gateway, wait_until
from tokenweir import TokenweirError, create_app

LONG = [{"role": "user", "content": "word " * 300}]
KEYS = [{"name": "all", "key": "all", "operator": True}, {"name": "small only", "key": "small", "models": ["small"]}]


@pytest.fixture(scope="module")
def fleet(chat_folder):
    with FakeServer("vllm", chat_folder, context=128) as small, FakeServer("sglang", chat_folder) as large:
        models = entry(small, name="small", fallbacks="large"), entry(large, name="large")
        with running_gateway(*models, api_keys=KEYS, health_interval=0.05, max_attempts=2) as client:
            yield small, large, client


@pytest.fixture
def client(fleet):
    small, large, client = fleet
    small.reset()
    large.reset()
    client.headers["x-api-key"] = "all"
    wait_until(lambda: all(replica["health"] == "healthy" for replica in client.replicas().values()))
    return client


def answered_by(client, messages=HELLO, route=CHAT):
    response = client.post(route, json={"model": "small", "messages": messages})
    assert response.status_code == 200, response.text
    return response.json()["model"]


@pytest.mark.parametrize("route", [CHAT, "/v1/messages"])
def test_a_prompt_that_does_not_fit_goes_to_the_next(client, route):
    assert answered_by(client, route=route) == "small"
    assert answered_by(client, LONG, route) == "large"


def test_a_stream_names_the_model_that_answered(client):
    assert {chunk["model"] for chunk in ask(client, LONG, model="small").chunks} == {"large"}


def test_so_does_one_whose_replicas_are_out_or_fail(fleet, client):
    small, _, _ = fleet
    small.faults = [Fault(500)] * 2
    assert answered_by(client) == "large"
    small.is_healthy = False
    wait_until(lambda: all(replica["health"] == "down" for replica in client.replicas().values()))
    assert answered_by(client) == "large"


def test_never_after_the_first_token_nor_for_a_bad_request(fleet, client):
    small, large, _ = fleet
    small.faults = [Fault("cut", 1)] * 2
    refusal(client, 502, model="small")
    small.faults = [Fault(400)]
    refusal(client, model="small")
    assert large.asked == []


def test_only_among_the_models_that_the_key_may_use(fleet, client):
    client.headers["x-api-key"] = "small"
    assert refusal(client, messages=LONG, model="small")["code"] == "context_length_exceeded"
    assert fleet[1].asked == []


def test_if_none_answers_the_client_hears_of_the_model_that_it_asked_for(fleet, client):
    fleet[1].faults = [Fault(500)] * 2
    before = client.metric("requests_total", model="small", status="400")
    assert "128" in refusal(client, messages=LONG, model="small")["message"]
    assert client.metric("requests_total", model="small", status="400") - before == 1


def test_a_misspelt_fallback_stops_the_start(fleet):
    with (
        config_file(entry(fleet[0], name="a", fallbacks="b")) as file,
        pytest.raises(TokenweirError, match="'b' is none"),
    ):
        create_app(file)
