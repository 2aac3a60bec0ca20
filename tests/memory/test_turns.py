"""Exact turns: the next prompt starts with the last one and its reply's own ids."""

import json
import signal

import anthropic
import pytest

from tests.support.chat import CHAT
from tests.support.chat_model import END, MARKERS, TEMPLATE, WEATHER, thought
from tests.support.fake_server import FakeServer, on_every_kind
from tests.support.gateway import entry, running_gateway
from tests.support.images import data_url, image_part, png
from tests.support.models import write_folder
from tests.support.valkey import PASSWORD, valkey_server

ASKING = {"role": "user", "content": "Weather in Tromsø?"}
ODD_CALL = '<tool_call>\n{"name":"get_weather","arguments":{ "city":"Troms\\u00f8" }}\n</tool_call>'


def oddly(fake, text):
    """Ids that no tokenizer would give: "Look" letter by letter."""
    before, word, after = text.partition("Look")
    return [token for piece in (before, *word, after) for token in fake.encode(piece)]


def turn(client, messages, key=None, **fields):
    """The reply as a careless client keeps it: with no reasoning, and its arguments dumped again."""
    headers = {"x-api-key": key} if key else {}
    response = client.post(CHAT, json={"messages": messages, "tools": [WEATHER], **fields}, headers=headers)
    message = response.json()["choices"][0]["message"]
    message.pop("reasoning_content", None)
    for call in message.get("tool_calls", ()):
        call["function"]["arguments"] = json.dumps(json.loads(call["function"]["arguments"]), indent=1)
    results = [
        {"role": "tool", "tool_call_id": call["id"], "content": "Cold."} for call in message.get("tool_calls", ())
    ]
    return [*messages, message, *(results or [{"role": "user", "content": "And then?"}])]


def is_exact(fake, reply):
    start = fake.asked[-2].prompt + reply + fake.encode(END)
    return fake.asked[-1].prompt[: len(start)] == start


@pytest.fixture
def reply(fake):
    fake.says(ids := oddly(fake, thought("Look it up.") + ODD_CALL))
    return ids


@on_every_kind
def test_a_turn_comes_back_as_the_model_wrote_it(fake, client, reply):
    before = client.metric("turns_total", outcome="exact")
    history = turn(client, [ASKING])
    turn(client, history)
    assert is_exact(fake, reply)
    assert client.metric("turns_total", outcome="exact") == before + 1
    counted = client.post("/tokenize", json={"messages": history, "tools": [WEATHER]}).json()
    assert counted["tokens"] == fake.asked[-1].prompt


def test_a_turn_without_calls_is_found_by_the_history_before_it(fake, client):
    fake.says(ids := oddly(fake, thought("A secret.") + "Look outside."))
    history = turn(client, [ASKING])
    turn(client, history)
    assert is_exact(fake, ids)
    turn(client, [{"role": "user", "content": "Another question"}, *history[1:]])
    assert "A secret." not in fake.last_prompt
    turn(client, history, chat_template_kwargs={"user": "another"})
    assert "A secret." not in fake.last_prompt


def test_a_turn_of_a_long_history_is_not_restored_once_it_or_its_past_is_edited(fake, client):
    """What earlier requests have worked out about it must not stand in for looking again."""
    history = [ASKING]
    for number in range(6):
        fake.says(thought(f"Secret {number}.") + ODD_CALL)
        history = turn(client, history)
    turn(client, history)
    assert "Secret 5." in fake.last_prompt
    turn(client, [*history[:-2], history[-2] | {"content": "Edited."}, history[-1]])
    assert "Secret 4." in fake.last_prompt
    assert "Secret 5." not in fake.last_prompt
    turn(client, [*history[:2], history[2] | {"content": "Warm."}, *history[3:]])
    assert "Secret 0." in fake.last_prompt
    assert "Secret 1." not in fake.last_prompt


def test_two_replies_that_look_the_same_are_neither_recalled(fake, client):
    for secret in ("Mine.", "Yours."):
        fake.says(thought(secret) + "Yes.")
        history = turn(client, [{"role": "user", "content": "Is it shared?"}])
    turn(client, history)
    assert "<think>" not in fake.last_prompt


@pytest.mark.parametrize("stream", [True, False])
def test_it_holds_on_the_other_apis(fake, client, reply, stream):
    function = WEATHER["function"]
    asked = {"model": "fake", "tools": [{"type": "function", **function}], "store": False}
    made = client.openai.responses.create(input=[ASKING], stream=stream, **asked)
    call = (list(made)[-1].response if stream else made).output[-1]
    result = {"type": "function_call_output", "call_id": call.call_id, "output": "Cold."}
    client.openai.responses.create(input=[ASKING, call, result], **asked)
    assert is_exact(fake, reply)

    messages = anthropic.Anthropic(base_url=client.url, api_key="none").messages
    asked = {
        "model": "fake",
        "max_tokens": 200,
        "thinking": {"type": "adaptive"},
        "tools": [{"name": function["name"], "input_schema": function["parameters"]}],
    }
    with messages.stream(messages=[ASKING], **asked) as events:
        use = (events.get_final_message() if stream else messages.create(messages=[ASKING], **asked)).content[-1]
    result = {"type": "tool_result", "tool_use_id": use.id, "content": "Cold."}
    history = [ASKING, {"role": "assistant", "content": [use]}, {"role": "user", "content": [result]}]
    counted = messages.count_tokens(model="fake", tools=asked["tools"], thinking=asked["thinking"], messages=history)
    messages.create(messages=history, **asked)
    assert is_exact(fake, reply)
    assert counted.input_tokens == len(fake.asked[-1].prompt)


def test_an_edit_wins(fake, client, reply):
    history = turn(client, [ASKING])
    history[1]["tool_calls"][0]["function"]["arguments"] = '{"city": "Bergen"}'
    turn(client, history)
    assert '{"city": "Bergen"}' in fake.last_prompt
    assert "Look it up." not in fake.last_prompt


def test_another_key_or_salt_gets_nothing(fake, reply):
    with running_gateway(entry(fake), api_keys=["a", "b"]) as client:
        history = turn(client, [ASKING], "a")
        for key, fields, is_recalled in [("b", {}, False), ("a", {"cache_salt": "x"}, False), ("a", {}, True)]:
            turn(client, history, key, **fields)
            assert ("Look it up." in fake.last_prompt) == is_recalled


def test_with_the_store_off_nothing_is_kept(fake, reply):
    with running_gateway(entry(fake), store=False) as client:
        turn(client, turn(client, [ASKING]))
        assert "Look it up." not in fake.last_prompt
        assert client.openai.responses.create(model="fake", input="Hi").to_dict()["store"] is False


def test_a_file_outlives_its_gateway_and_is_private(fake, reply, tmp_path):
    history = [ASKING]
    for _ in range(2):
        with running_gateway(entry(fake), store=tmp_path / "store.db", store_timeout=10) as client:
            history = turn(client, history)
    assert is_exact(fake, reply)
    assert (tmp_path / "store.db").stat().st_mode & 0o077 == 0


@pytest.mark.parametrize("blow", [signal.SIGKILL, signal.SIGSTOP])
def test_two_gateways_share_a_valkey_and_go_on_without_it(fake, reply, caplog, blow):
    with (
        valkey_server() as valkey,
        running_gateway(entry(fake), store=valkey.url, store_timeout=1) as one,
        running_gateway(entry(fake), store=valkey.url, store_timeout=1) as other,
    ):
        stored = one.openai.responses.create(model="fake", input="Hi")
        assert other.openai.responses.retrieve(stored.id) == stored
        history = turn(one, [ASKING])
        for client in (other, one, other):
            history = turn(client, history)
            assert is_exact(fake, reply)

        valkey.send_signal(blow)
        assert turn(one, history)[-2]["tool_calls"]
        assert fake.last_prompt.count('{"city": "Tromsø"}') == 4
        assert one.metric("store_failures_total") == 2
        assert one.post("/v1/responses", json={"input": "Hi"}).json()["store"] is False
        assert one.post("/v1/responses", json={"input": "Hi", "previous_response_id": stored.id}).status_code == 503
    assert "the store failed" in caplog.text
    assert PASSWORD not in caplog.text


def two_steps(fake, client):
    """A question, and two calls with their results."""
    history = [ASKING]
    for reasoning in ("First.", "Second."):
        fake.says(thought(reasoning) + ODD_CALL)
        history = turn(client, history)
    return history


@pytest.mark.parametrize("edit", [{2: {"content": "[pruned]"}}, {2: {"name": "other"}}])
def test_reasoning_after_an_edit_stays_out(fake, client, edit):
    history = two_steps(fake, client)
    for position, change in edit.items():
        history[position] |= change
    fake.says(thought("Third.") + ODD_CALL)
    turn(client, turn(client, history))
    assert "First." in fake.last_prompt
    assert "Second." not in fake.last_prompt
    assert "Third." in fake.last_prompt


def test_edited_reasoning_wins_and_is_an_edit(fake, client):
    history = two_steps(fake, client)
    history[1]["reasoning_content"] = "Redacted."
    fake.says(thought("Third.") + ODD_CALL)
    turn(client, turn(client, history))
    assert "Redacted." in fake.last_prompt
    assert "First." not in fake.last_prompt
    assert "Second." not in fake.last_prompt
    assert "Third." in fake.last_prompt


def test_reasoning_sent_back_and_arguments_dumped_again_are_no_edit(fake, client):
    history = two_steps(fake, client)
    history[1]["reasoning_content"] = "First."
    history[1]["tool_calls"][0]["function"]["arguments"] = '{"city":"Tromsø"}'
    turn(client, history)
    assert "Second." in fake.last_prompt


def test_ids_are_not_reused_after_a_stop_string(fake, client):
    fake.says(oddly(fake, "Look outside. HALT and more"))
    turn(client, turn(client, [{"role": "user", "content": "Will it stop?"}], stop=["side"]))
    assert "assistant\nLook out<|end|>" in fake.last_prompt
    assert fake.encode("Look")[0] in fake.asked[-1].prompt


def test_choices_that_look_the_same_are_neither_recalled(fake, client):
    secrets = iter(["Mine.", "Yours."])
    fake.model = lambda asked: fake.encode(thought(next(secrets)) + "Yes." + END)
    history = turn(client, [{"role": "user", "content": "Which choice?"}], n=2)
    fake.says("So.")
    turn(client, history)
    assert "<think>" not in fake.last_prompt


@pytest.fixture(scope="module")
def reader(tmp_path_factory):
    """A server whose model takes images and documents, and a client."""
    folder = write_folder(tmp_path_factory.mktemp("reader"), "{{ documents or '' }}" + TEMPLATE, MARKERS, END)
    with (
        FakeServer("vllm", folder, sees=True) as server,
        running_gateway(entry(server, image_placeholder="<|turn|>")) as client,
    ):
        server.says(thought("Look it up.") + ODD_CALL)
        yield server, client


def test_a_changed_image_is_an_edit(reader):
    fake, client = reader
    history = turn(client, [{"role": "user", "content": [image_part()]}])
    turn(client, history)
    assert "Look it up." in fake.last_prompt
    history[0]["content"] = [image_part(data_url(png((0, 0, 255))))]
    turn(client, history)
    assert "Look it up." not in fake.last_prompt


def test_a_changed_document_is_an_edit(reader):
    fake, client = reader
    documents = [{"title": "Card", "text": "4111"}]
    history = turn(client, [ASKING], documents=documents)
    turn(client, history, documents=documents)
    assert "Look it up." in fake.last_prompt
    turn(client, history, documents=[{"title": "Card", "text": "[redacted]"}])
    assert "Look it up." not in fake.last_prompt
