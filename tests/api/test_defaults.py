"""A model's `defaults`, which hold wherever a request says nothing."""

import pytest

from tests.support.chat import CHAT, ask
from tests.support.chat_model import HELLO, thought
from tests.support.fake_server import FakeServer
from tests.support.gateway import config_file, entry, running_gateway
from tokenweir import TokenweirError, create_app

DEFAULTS = {"temperature": 0.25, "top_k": 7, "max_completion_tokens": 33, "reasoning_effort": "none", "stop": "there"}
REQUESTS = {CHAT: {"messages": HELLO}, "/v1/responses": {"input": "Hello"}, "/v1/messages": {"messages": HELLO}}


@pytest.fixture(scope="module")
def pair(chat_folder):
    with FakeServer("vllm", chat_folder) as fake:
        upstreams = [{"url": fake.url, "model": "fake"}]
        models = [
            {"name": "plain", "upstreams": upstreams},
            {"name": "fast", "upstreams": upstreams, "defaults": DEFAULTS},
            {"name": "quiet", "upstreams": upstreams, "defaults": {"include_reasoning": False}},
        ]
        with running_gateway(*models) as client:
            yield fake, client


def prompt_for(fake, client, **fields):
    ask(client, **fields)
    return fake.last_prompt


@pytest.mark.parametrize("route", REQUESTS)
def test_they_hold_in_every_api(fake, client, route):
    answer = client.post(route, json={"model": "fast", **REQUESTS[route]})
    assert "there" not in answer.text.replace('"stop_reason":"there"', "").replace('"stop_sequence":"there"', "")
    body = fake.asked[0].body
    assert body["temperature"] == 0.25
    assert body["top_k"] == 7
    assert body["max_tokens"] == 33


def test_a_request_wins_in_any_spelling(fake, client):
    assert ask(client, model="fast", temperature=1, max_tokens=50, stop="never").text == "Hi there."
    assert fake.asked[0].body["temperature"] == 1
    assert fake.asked[0].body["max_tokens"] == 50
    thinking = prompt_for(fake, client, model="plain")
    assert prompt_for(fake, client, model="fast") == prompt_for(fake, client, model="plain", reasoning_effort="none")
    assert prompt_for(fake, client, model="fast") != thinking
    assert prompt_for(fake, client, model="fast", enable_thinking=True) == thinking


def test_another_entry_for_the_same_model_is_left_alone(fake, client):
    assert ask(client, model="plain").text == "Hi there."
    assert fake.asked[0].body.get("temperature") != 0.25


def test_they_can_shape_the_answer(fake, client):
    fake.says(thought("Hm.") + "Hi.")
    assert ask(client, model="quiet").reasoning == ""
    assert ask(client, model="quiet", include_reasoning=True).reasoning == "Hm."


@pytest.mark.parametrize(
    ("defaults", "words"),
    [
        ({"temprature": 1}, "`temprature` is no field"),
        ({"temperature": 3}, "`temperature`: Input should be less"),
        ({"stream": True}, "`stream` is for each request"),
    ],
)
def test_a_mistake_stops_the_start(fake, defaults, words):
    with config_file(entry(fake, defaults=defaults)) as file, pytest.raises(TokenweirError, match=words):
        create_app(file)


@pytest.mark.parametrize(
    ("route", "field"),
    [
        (CHAT, "max_tokens"),
        (CHAT, "max_completion_tokens"),
        ("/v1/responses", "max_output_tokens"),
        ("/v1/messages", "max_tokens"),
    ],
)
def test_a_clients_limit_wins_under_each_of_its_names(fake, client, route, field):
    client.post(route, json={"model": "fast", field: 50, **REQUESTS[route]})
    assert fake.asked[0].body["max_tokens"] == 50


@pytest.mark.parametrize("names", [("repeat_penalty", "repetition_penalty"), ("repetition_penalty", "repeat_penalty")])
def test_a_client_wins_under_either_name_of_a_field(chat_folder, names):
    operators, clients = names
    with FakeServer("llamacpp", chat_folder) as fake, running_gateway(entry(fake, defaults={operators: 1.5})) as client:
        ask(client, **{clients: 1.25})
    assert fake.asked[-1].body["repeat_penalty"] == 1.25
