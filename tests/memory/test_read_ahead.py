"""The next turn is read during the user's pause, and a conversation keeps its replica."""

import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise

import pytest

from tests.support import fake_wires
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


def left_unread(fake):
    """The text of the last reply's prompt that comes after what was read ahead of it."""
    position = max(position for position, asked in enumerate(fake.asked) if asked.max_tokens != 1)
    reading = fake.asked[position - 1]
    prompt = fake.asked[position].prompt
    assert reading.max_tokens == 1
    assert prompt[: len(reading.prompt)] == reading.prompt
    return fake.vocabulary.spell(prompt[len(reading.prompt) :]).strip()


def without_count_of_cached(fake):
    events = fake.events

    def with_no_count_of_cached(asked, fault):
        for event in events(asked, fault):
            (event.get("usage") or {}).pop("prompt_tokens_details", None)
            yield event

    fake.events = with_no_count_of_cached


@pytest.mark.parametrize("pair", ["vllm", "sglang", "llamacpp"], indirect=True)
def test_the_next_prompt_is_read_up_to_the_users_words(pair):
    fake, client = pair
    history = tool_loop(fake, client)
    tokens = client.metric("prompt_tokens_total")
    wait_until(lambda: client.metric("read_ahead_tokens_total"))
    assert client.metric("prompt_tokens_total") == tokens
    assert client.metric("upstream_requests_total") == 2

    turn(client, [*history, FOLLOW_UP])
    assert left_unread(fake).startswith("And tomorrow?")


@pytest.mark.parametrize("pair", ["vllm", "llamacpp"], indirect=True)
def test_each_later_loop_is_read_too(pair):
    fake, client = pair
    history = tool_loop(fake, client)
    first = wait_until(lambda: client.metric("read_ahead_tokens_total"))
    fake.says(thought("Look again.") + call("get_weather", city="Bergen"))
    history = with_result(turn(client, [*history, FOLLOW_UP]))
    fake.says(thought("Tell.") + "More rain.")
    history = turn(client, history)
    wait_until(lambda: client.metric("read_ahead_tokens_total") > first)

    turn(client, [*history, {"role": "user", "content": "Thanks."}])
    assert left_unread(fake).startswith("Thanks.")


def test_it_is_read_in_short_pieces(pair):
    """A real server finishes the batch that it is reading, even if the request has been cancelled."""
    fake, client = pair
    tool_loop(fake, client)
    wait_until(lambda: client.metric("read_ahead_tokens_total"))
    lengths = [len(fake.asked[0].prompt), *(len(reading.prompt) for reading in readings(fake))]
    for shorter, longer in pairwise(lengths):
        assert 0 < longer - shorter < lengths[-1] / 16


@pytest.mark.parametrize("is_stored", [True, False])
def test_the_responses_api_is_read_ahead(pair, is_stored):
    fake, client = pair
    tools = [{"type": "function", **WEATHER["function"]}]
    history = []
    response = None

    def send(item):
        nonlocal response
        history.append(item)
        fields = {"input": history}
        if is_stored and response:
            fields = {"input": [item], "previous_response_id": response["id"]}
        response = client.post("/v1/responses", json={"tools": tools, "store": is_stored, **fields}).json()
        history.extend(response["output"])

    fake.says(thought("Look it up.") + call("get_weather", city="Oslo"))
    send(QUESTION)
    fake.says(thought("Tell.") + "Rain.")
    send({"type": "function_call_output", "call_id": history[-1]["call_id"], "output": RESULT})
    wait_until(lambda: client.metric("read_ahead_tokens_total"))
    without_count_of_cached(fake)
    send(FOLLOW_UP)
    assert left_unread(fake).startswith("And tomorrow?")
    assert client.metric("read_ahead_used_tokens_total") > 400


def test_the_messages_api_is_read_ahead(pair):
    fake, client = pair
    tools = [{"name": "get_weather", "input_schema": WEATHER["function"]["parameters"]}]
    thinking = {"type": "enabled", "budget_tokens": 1024}
    history = []

    def send(content):
        history.append({"role": "user", "content": content})
        body = {"model": "fake", "max_tokens": 2000, "thinking": thinking, "tools": tools, "messages": history}
        history.append({"role": "assistant", "content": client.post("/v1/messages", json=body).json()["content"]})

    fake.says(thought("Look it up.") + call("get_weather", city="Oslo"))
    send("Weather in Oslo?")
    fake.says(thought("Tell.") + "Rain.")
    send([{"type": "tool_result", "tool_use_id": history[-1]["content"][-1]["id"], "content": RESULT}])
    wait_until(lambda: client.metric("read_ahead_tokens_total"))
    without_count_of_cached(fake)
    send("And tomorrow?")
    assert left_unread(fake).startswith("And tomorrow?")
    assert client.metric("read_ahead_used_tokens_total") > 400


def test_conversations_that_end_in_the_same_words_are_each_read(pair):
    fake, client = pair
    tool_loop(fake, client)
    tool_loop(fake, client, result="Sunny, then snow. " * 100)
    wait_until(lambda: client.metric("read_ahead_tokens_total") > 1000, 10)


@pytest.mark.parametrize("pair", ["llamacpp"], indirect=True)
def test_a_server_that_is_asleep_is_left_so(pair):
    fake, client = pair
    fake.pages = {"/props": {"default_generation_settings": {"n_ctx": 4096}, "is_sleeping": True}}
    tool_loop(fake, client)
    wait_until(lambda: any("autoload=false" in path for path in fake.visits))
    time.sleep(2 * QUIET)
    assert readings(fake) == []


@pytest.mark.parametrize("pair", ["llamacpp"], indirect=True)
@pytest.mark.parametrize("shares_its_start", [True, False])
def test_a_slot_that_another_conversation_has_taken_is_left_to_it(pair, monkeypatch, shares_its_start):
    fake, client = pair
    monkeypatch.setattr(read_ahead, "QUIET_SECONDS", 0.5)
    tool_loop(fake, client)
    if shares_its_start:
        turn(client, [{"role": "user", "content": "Weather in Rome?"}])
    else:
        ask(client)
    wait_until(lambda: any("autoload=false" in path for path in fake.visits))
    if shares_its_start:
        time.sleep(2 * QUIET)
        assert readings(fake) == []
    else:
        wait_until(lambda: readings(fake))


def test_it_goes_to_the_conversations_worker_and_rank(dropping_folder):
    fake = FakeServer("sglang", dropping_folder)
    fake.pages = {"/server_info": {"dp_size": 4}}
    with fake, running_gateway(entry(fake)) as client:
        tool_loop(fake, client)
        wait_until(lambda: client.metric("read_ahead_tokens_total"))
    reply = fake.asked[1]
    for reading in readings(fake):
        assert reading.body["routed_dp_rank"] == reply.body["routed_dp_rank"]
        assert reading.headers["x-smg-routing-key"] == reply.headers["x-smg-routing-key"]


def test_it_stops_on_a_server_that_caches_nothing(pair, monkeypatch):
    fake, client = pair
    monkeypatch.setattr(fake_wires, "CACHED_TOKENS", 0)
    tool_loop(fake, client, result=RESULT * 4)
    wait_until(lambda: client.metric("read_ahead_tokens_total"))
    assert len(readings(fake)[-1].prompt) < 1300


def test_none_starts_after_a_server_has_been_busy_for_long(pair, monkeypatch):
    fake, client = pair
    monkeypatch.setattr(read_ahead, "STALE_SECONDS", QUIET / 2)
    tool_loop(fake, client)
    time.sleep(3 * QUIET)
    assert readings(fake) == []


def test_it_keeps_the_salt_and_is_counted_when_it_is_used(pair, monkeypatch):
    fake, client = pair
    history = tool_loop(fake, client, cache_salt="pepper")
    read = wait_until(lambda: client.metric("read_ahead_tokens_total"))
    assert {reading.body["cache_salt"] for reading in readings(fake)} == {"pepper"}
    assert read > 400
    without_count_of_cached(fake)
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


def test_a_conversation_returns_to_its_replica_through_another_gateway(chat_folder, tmp_path):
    """The first gateway knows one replica only. By their opening alone, the second would send them all to one."""
    store = tmp_path / "turns.db"
    with FakeServer("vllm", chat_folder) as one, FakeServer("vllm", chat_folder) as two:
        histories = {}
        for home in (one, two):
            home.says(call("get_weather", city="Oslo"))
            with running_gateway(entry(home), store=store) as client:
                histories[home] = with_result(turn(client, [QUESTION]), "Rain.")
        with running_gateway(entry(one, two), store=store) as client:
            wait_until(lambda: [each["health"] for each in client.replicas().values()] == ["healthy"] * 2)
            for home, history in histories.items():
                turn(client, history)
                assert len(home.asked) == 2
