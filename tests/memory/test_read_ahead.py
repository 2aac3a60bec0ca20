"""The next turn is read during the user's pause, and a conversation keeps its replica."""

import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.chat import CHAT, ask
from tests.support.chat_model import END, MARKERS, TEMPLATE, WEATHER, call, thought
from tests.support.fake_server import FakeServer, Fault
from tests.support.gateway import entry, running_gateway, wait_until
from tests.support.models import write_folder
from tokenweir.memory import read_ahead

QUIET = 0.15
QUESTION = {"role": "user", "content": "Weather in Oslo?"}
FOLLOW_UP = {"role": "user", "content": "And tomorrow?"}
RESULT = "Cloudy, then rain. " * 100


@pytest.fixture(autouse=True)
def short_quiet(monkeypatch):
    monkeypatch.setattr(read_ahead, "QUIET_SECONDS", QUIET)


@pytest.fixture(scope="module")
def dropping_folder(tmp_path_factory):
    """Its template drops all reasoning from before the last message of the user's."""
    last_user = (
        "{% set ns = namespace(last=0) %}{% for m in messages %}"
        "{% if m.role == 'user' %}{% set ns.last = loop.index0 %}{% endif %}{% endfor %}"
    )
    template = TEMPLATE.replace(
        "if message.reasoning_content", "if message.reasoning_content and loop.index0 > ns.last"
    )
    assert template != TEMPLATE
    return write_folder(tmp_path_factory.mktemp("dropping"), last_user + template, MARKERS, END)


@pytest.fixture(params=["vllm"])
def pair(request, dropping_folder):
    with FakeServer(request.param, dropping_folder) as fake, running_gateway(entry(fake)) as client:
        yield fake, client


def turn(client, history, **fields):
    message = client.post(CHAT, json={"messages": history, "tools": [WEATHER], **fields}).json()["choices"][0][
        "message"
    ]
    message.pop("reasoning_content", None)
    return [*history, message]


def with_result(history, result=RESULT):
    return [*history, {"role": "tool", "tool_call_id": history[-1]["tool_calls"][0]["id"], "content": result}]


def tool_loop(fake, client, result=RESULT, then=(), **fields):
    """The history after a loop that has handed the word to the user. `then` are the faults of what comes next."""
    fake.says(thought("Look it up.") + call("get_weather", city="Oslo"))
    history = with_result(turn(client, [QUESTION], **fields), result)
    fake.says(thought("Tell.") + "Rain.")
    fake.faults = [None, *then]
    return turn(client, history, **fields)


def readings(fake):
    return [asked for asked in fake.asked if asked.max_tokens == 1]


@pytest.mark.parametrize("pair", ["vllm", "sglang", "llamacpp"], indirect=True)
def test_the_next_prompt_is_read_up_to_the_users_words(pair):
    fake, client = pair
    history = tool_loop(fake, client)
    tokens = client.metric("prompt_tokens_total")
    wait_until(lambda: client.metric("read_ahead_tokens_total"))
    assert client.metric("prompt_tokens_total") == tokens
    assert client.metric("upstream_requests_total") == 2

    turn(client, [*history, FOLLOW_UP])
    (reading,) = readings(fake)
    prompt = fake.asked[3].prompt
    assert prompt[: len(reading.prompt)] == reading.prompt
    assert fake.vocabulary.spell(prompt[len(reading.prompt) :]).strip().startswith("And tomorrow?")


def test_it_keeps_the_salt_and_is_counted_when_it_is_used(pair, monkeypatch):
    fake, client = pair
    history = tool_loop(fake, client, cache_salt="pepper")
    read = wait_until(lambda: client.metric("read_ahead_tokens_total"))
    assert readings(fake)[0].body["cache_salt"] == "pepper"
    assert read > 400
    events = fake.events

    def with_no_count_of_cached(asked, fault):
        for event in events(asked, fault):
            (event.get("usage") or {}).pop("prompt_tokens_details", None)
            yield event

    fake.events = with_no_count_of_cached
    turn(client, [*history, FOLLOW_UP], cache_salt="pepper")
    assert client.metric("read_ahead_used_tokens_total") == read


def test_a_lone_question_a_short_loop_and_a_quick_user_cause_none(pair, monkeypatch):
    fake, client = pair
    fake.says(thought("Hm.") + RESULT)
    turn(client, [QUESTION])
    tool_loop(fake, client, result="Rain.")
    time.sleep(3 * QUIET)
    monkeypatch.setattr(read_ahead, "QUIET_SECONDS", 1)
    history = tool_loop(fake, client)
    fake.says(call("get_weather", city="Oslo"))
    turn(client, [*history, FOLLOW_UP])
    time.sleep(1.3)
    assert readings(fake) == []


@pytest.mark.parametrize("is_off", [True, False])
def test_the_setting_and_a_template_that_keeps_its_prefix_cause_none(chat_folder, dropping_folder, is_off):
    folder = dropping_folder if is_off else chat_folder
    with FakeServer("vllm", folder) as fake, running_gateway(entry(fake), read_ahead=not is_off) as client:
        tool_loop(fake, client)
        time.sleep(3 * QUIET)
    assert readings(fake) == []


def test_any_other_request_cancels_it_and_so_does_a_shutdown(dropping_folder):
    with FakeServer("vllm", dropping_folder) as fake:
        with running_gateway(entry(fake)) as client:
            tool_loop(fake, client, then=[Fault("stall"), None, Fault("stall")])
            (reading,) = wait_until(lambda: readings(fake))
            assert ask(client).text == "Rain."
            assert reading.was_abandoned.wait(5)
            wait_until(lambda: len(readings(fake)) == 2)
        assert readings(fake)[1].was_abandoned.wait(5)


def test_its_own_next_request_waits_for_it(pair):
    fake, client = pair
    history = tool_loop(fake, client)
    fake.pause = 0.3
    (reading,) = wait_until(lambda: readings(fake))
    model = fake.model
    finished_before = []

    def noting(asked):
        if asked.max_tokens != 1:
            finished_before.append(reading.events_sent >= 2)
            fake.pause = 0
        return model(asked)

    fake.model = noting
    turn(client, [*history, FOLLOW_UP])
    assert finished_before == [True]
    assert not reading.was_abandoned.is_set()


def test_its_failure_costs_nothing(pair):
    fake, client = pair
    history = tool_loop(fake, client, then=[Fault(500)])
    wait_until(lambda: readings(fake))
    assert turn(client, [*history, FOLLOW_UP])[-1]["content"] == "Rain."
    assert client.metric("failovers_total") == 0


def test_what_waits_is_bounded(pair, monkeypatch):
    fake, client = pair
    monkeypatch.setattr(read_ahead, "MOST_TOKENS", 100)
    tool_loop(fake, client)
    time.sleep(3 * QUIET)
    assert readings(fake) == []


@pytest.mark.parametrize("at_once", [1, 64])
def test_rollouts_of_one_prompt_spread_out_and_then_stay(chat_folder, at_once):
    with (
        FakeServer("vllm", chat_folder) as one,
        FakeServer("vllm", chat_folder) as two,
        FakeServer("vllm", chat_folder) as three,
        running_gateway(entry(one, two, three), recent_replies=200, health_interval=600) as client,
        ThreadPoolExecutor(at_once) as threads,
    ):
        fakes = one, two, three
        for number, fake in enumerate(fakes):
            fake.says(call("get_weather", city=f"Replica {number}"))
            fake.per_event = 100

        def rollout(_):
            history = with_result(turn(client, [QUESTION]), "Rain.")
            history = turn(client, history)
            return [message["tool_calls"][0]["function"]["arguments"] for message in history[1::2]]

        homes = list(threads.map(rollout, range(64)))
    assert [first for first, second in homes if first != second] == []
    assert min(Counter(first for first, _ in homes).values()) >= 16
    assert len({first for first, _ in homes}) == 3
