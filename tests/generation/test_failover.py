import pytest

from tests.support.chat import CHAT, ask, refusal
from tests.support.chat_model import CLOCK, END, HELLO, WEATHER, call, thought
from tests.support.fake_server import FakeServer, Fault, on_every_kind
from tests.support.gateway import entry, running_gateway, wait_until
from tokenweir.routing import failover

TEXT = "Both 👩‍🔬, not STOP yet.\n"
REPLY = thought("Two 🦜 places.") + TEXT + call("get_weather", city="東京") + "\n" + call("get_time", zone="UTC")
FIELDS = {"tools": [WEATHER, CLOCK], "stop": "STOP now", "return_token_ids": True}


@pytest.fixture
def no_pauses(monkeypatch):
    monkeypatch.setattr(failover, "PAUSES", (0,))


def without_cache(answer):
    del answer.usage["prompt_tokens_details"]  # only a leg that ends tells its cache hits
    return answer


@on_every_kind
def test_a_cut_at_every_token_changes_nothing(fake, client):
    fake.says(REPLY)
    expected = without_cache(ask(client, **FIELDS))
    assert (expected.reasoning, expected.text, len(expected.calls)) == ("Two 🦜 places.", TEXT.strip(), 2)
    for after in range(expected.usage["completion_tokens"] + 1):
        fake.faults = [Fault("cut", after)]
        assert without_cache(ask(client, **FIELDS)) == expected, after


def test_a_cut_inside_a_stop_still_stops(fake, client):
    fake.says("Go on, STOP now or never")
    fake.faults = [Fault("cut", len(fake.encode("Go on, STOP")))]
    assert ask(client, stop="STOP now").text == "Go on, "


@on_every_kind
@pytest.mark.parametrize("fault", ["garbage", "no finish", "error", 500])
def test_any_kind_of_failure_is_taken_up_from_the_ids_so_far(fake, client, fault):
    fake.says("one two three four")
    fake.faults = [Fault(fault, after=2)]
    assert ask(client, max_tokens=50).text == "one two three four"
    done = [] if fault == 500 else fake.encode("one two")
    assert (fake.asked[1].prompt, fake.asked[1].max_tokens) == (fake.asked[0].prompt + done, 50 - len(done))


@pytest.mark.parametrize("after", [0, 2])
def test_a_stall_times_out_and_is_taken_up(fake, after):
    fake.says("one two three four")
    fake.faults = [Fault("stall", after)]
    with running_gateway(entry(fake), **{"token_timeout" if after else "first_token_timeout": 0.5}) as client:
        assert ask(client).text == "one two three four"
    assert fake.asked[0].was_abandoned.wait(10)


@pytest.mark.parametrize(("text", "after", "whole"), [("a🦜b", 3, b"a"), ("a 😀 b", 2, b"a ")])
def test_llamacpp_takes_over_from_the_last_whole_character(fake, chat_folder, text, after, whole):
    with FakeServer("llamacpp", chat_folder) as other, running_gateway(entry(fake, other)) as client:
        for server in (fake, other):
            server.says(text)
        other.model = lambda asked: other.encode(text.encode().removeprefix(other.said(asked)).decode() + END)
        for key in range(30):
            fake.faults = [Fault("cut", after)]
            answer = ask(client, prompt_cache_key=str(key))
            if fake.asked:
                break
    assert (answer.text, other.said(other.asked[-1])) == (text, whole)


def test_a_server_that_comes_back_finishes_the_reply(chat_folder):
    first = FakeServer("vllm", chat_folder).__enter__()
    first.says("one two three four")
    first.faults = [Fault("stall", after=2)]
    with running_gateway(entry(first)) as client:
        chunks = client.openai.chat.completions.create(model="fake", messages=HELLO, stream=True)
        texts = (chunk.choices[0].delta.content or "" for chunk in chunks)
        start = next(filter(None, texts))
        first.__exit__()
        wait_until(lambda: client.replicas()[first.url]["health"] == "down")
        with FakeServer("vllm", chat_folder, port=first.port) as second:
            second.says("one two three four")
            assert start + "".join(texts) == "one two three four"


def test_attempts_are_bounded_and_end_in_the_error_event(fake, client, no_pauses):
    fake.says("1 2 3 4 5 6 7 8 9")
    fake.faults = [Fault("cut", after=1)] * 20
    answer = ask(client)
    assert (answer.text, answer.finish, answer.error["type"]) == ("1 2 3 4 5 6", None, "server_error")
    assert len(fake.asked) == 6


def test_a_failure_before_the_stream_gets_a_real_status(fake, client):
    fake.faults = [Fault(500)] * 20
    assert refusal(client, 502, stream=True)["code"] == "upstream_error"
    assert len(fake.asked) == 2


@pytest.mark.parametrize(("theirs", "ours"), [(400, 400), (429, 429), (503, 503), (401, 502), (404, 502)])
def test_an_upstreams_4xx_is_not_retried(fake, client, theirs, ours):
    fake.faults = [Fault(theirs, message="no such thing")]
    assert refusal(client, ours, stream=True)["message"].endswith("no such thing")
    assert len(fake.asked) == 1


def test_an_upstreams_overflow_is_worded_for_agents(fake, client):
    fake.faults = [Fault(400, message="This model's maximum context length is 8 tokens.")]
    assert refusal(client)["code"] == "context_length_exceeded"


def test_a_death_after_the_last_allowed_token_is_a_length_finish(fake, client):
    fake.faults = [Fault("cut", after=2)]
    choice = client.post(CHAT, json={"messages": HELLO, "max_tokens": 2}).json()["choices"][0]
    assert (choice["message"]["content"], choice["finish_reason"], len(fake.asked)) == ("Hi there", "length", 1)
