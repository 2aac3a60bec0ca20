"""A record says where it came from: the turn that it continues, its session, its weights and its logprobs."""

import json
from contextlib import ExitStack

import anthropic
import pytest

from tests.support.chat import CHAT, ask, data_of
from tests.support.chat_model import END, HELLO, WEATHER, call, thought, tool
from tests.support.fake_server import Fault, on_every_kind
from tests.support.fake_wires import logprob_of
from tests.support.gateway import entry
from tests.support.recording import after_reply, recording_gateway, user, with_reply

CALL = thought("Look it up.") + call("get_weather", city="Oslo")


@pytest.fixture(scope="module")
def _gateways():
    with ExitStack() as stack:
        yield stack, {}


@pytest.fixture
def recording(_gateways, fake, tmp_path_factory):
    """Each server's gateway is started once, and each test gets an empty file."""
    stack, started = _gateways
    if fake not in started:
        file = tmp_path_factory.mktemp("records") / "records.jsonl"
        started[fake] = stack.enter_context(recording_gateway(file, entry(fake), record_logprobs=True))
    started[fake].records_file.unlink(missing_ok=True)
    return started[fake]


def assert_is_one_chain(records):
    assert records[0]["continues"] is None
    assert [record["continues"] for record in records[1:]] == [record["name"] for record in records[:-1]]
    assert {record["episode"] for record in records} == {records[0]["name"]}
    assert len({record["name"] for record in records}) == len(records)


def assert_logprobs_fit(record):
    """The fake server's logprob follows from the id."""
    expected = [logprob_of(token) for token in record["output_ids"]]
    for position in record["written"]:
        expected[position] = 0
    assert record["logprobs"] == expected


def test_a_chat_is_one_chain_even_if_its_requests_share_an_id(fake, recording):
    headers = {"x-request-id": "mine", "x-session-id": "task-7"}
    fake.says(CALL)
    messages = after_reply(recording, HELLO, headers)
    fake.says("It rains.")
    messages = after_reply(recording, messages, headers)
    after_reply(recording, [*messages, user("Sure?")], headers)
    records = recording.records(3)
    assert_is_one_chain(records)
    assert {record["session"] for record in records} == {"task-7"}
    assert {record["version"] for record in records} == {2}


def test_anthropics_messages_are_one_chain(fake, recording):
    fake.says(CALL)
    fields = {"model": "fake", "max_tokens": 99, "tools": [{"name": "get_weather", "input_schema": {"type": "object"}}]}
    with anthropic.Anthropic(base_url=recording.url, api_key="none") as sdk:
        first = sdk.messages.create(messages=HELLO, **fields)
        result = {"type": "tool_result", "tool_use_id": first.content[-1].id, "content": "Rain."}
        messages = [*HELLO, {"role": "assistant", "content": first.content}, user([result])]
        with sdk.messages.stream(messages=messages, **fields) as stream:
            second = stream.get_final_message()
    records = recording.records(2)
    assert_is_one_chain(records)
    assert [record["response_id"] for record in records] == [first.id, second.id]
    assert records[1]["session"] is None


@pytest.mark.parametrize("is_stored", [True, False])
def test_responses_are_one_chain(fake, recording, is_stored):
    fake.says(CALL)
    fields = {"model": "fake", "tools": [{"type": "function", **WEATHER["function"]}], "store": is_stored}
    first = recording.openai.responses.create(input=HELLO, **fields)
    result = {"type": "function_call_output", "call_id": first.output[-1].call_id, "output": "Rain."}
    if is_stored:
        second = recording.openai.responses.create(input=[result], previous_response_id=first.id, **fields)
    else:
        second = recording.openai.responses.create(input=[*HELLO, *first.output, result], **fields)
    records = recording.records(2)
    assert_is_one_chain(records)
    assert [record["response_id"] for record in records] == [first.id, second.id]


def test_a_stored_response_is_continued_under_new_instructions(fake, recording):
    first = recording.openai.responses.create(model="fake", input="Hello", instructions="Be brief.")
    recording.openai.responses.create(model="fake", input="More.", previous_response_id=first.id)
    assert_is_one_chain(recording.records(2))


def test_an_episode_goes_on_after_the_gateway_has_compacted_it(fake, recording):
    fake.says(CALL)
    first = recording.openai.responses.create(
        model="fake", input=HELLO, tools=[{"type": "function", **WEATHER["function"]}]
    )
    result = {"type": "function_call_output", "call_id": first.output[-1].call_id, "output": "Rain."}
    fake.says("It rains in Oslo.")
    compacted = recording.openai.responses.compact(model="fake", input=[*HELLO, *first.output, result])
    output = [item.to_dict(warnings=False) for item in compacted.output]
    recording.openai.responses.create(model="fake", input=[*output, user("Go on.")])
    assert_is_one_chain(recording.records(3))


def test_each_choice_starts_an_episode_of_its_own(fake, recording):
    fake.says(CALL)
    answer = recording.post(CHAT, json={"messages": HELLO, "tools": [WEATHER], "n": 3}).json()
    after_reply(recording, with_reply(HELLO, answer["choices"][1]["message"]))
    *choices, later = recording.records(4)
    assert len({record["episode"] for record in choices}) == 3
    assert {record["response_id"] for record in choices} == {answer["id"]}
    assert later["continues"] == choices[1]["name"]
    assert later["episode"] == choices[1]["episode"]


@pytest.mark.parametrize("change", ["a result is edited", "the reply is edited", "the start is summed up"])
def test_a_changed_history_is_still_the_same_episode(fake, recording, change):
    fake.says(CALL)
    messages = after_reply(recording, after_reply(recording, HELLO))
    if change == "a result is edited":
        messages[2]["content"] = "[removed]"
    elif change == "the reply is edited":
        messages[3]["content"] = "One moment."
    else:
        messages[:3] = [user("So far: it rains.")]
    after_reply(recording, messages)
    assert_is_one_chain(recording.records(3))


def test_a_conversation_may_move_between_gateways_on_one_store(fake, tmp_path):
    fake.says(CALL)
    store = tmp_path / "store.db"
    with (
        recording_gateway(tmp_path / "one.jsonl", entry(fake), store=store) as one,
        recording_gateway(tmp_path / "two.jsonl", entry(fake), store=store) as two,
    ):
        after_reply(one, after_reply(two, after_reply(one, HELLO)))
        first, third = one.records(2)
        assert_is_one_chain([first, *two.records(1), third])


@on_every_kind
@pytest.mark.parametrize("stream", [True, False])
def test_logprobs_are_recorded_and_not_shown(fake, recording, stream):
    fake.says(thought("Hm.") + "Yes.")
    fake.per_event = 2
    response = recording.post(CHAT, json={"messages": HELLO, "stream": stream})
    (record,) = recording.records(1)
    assert record["output_ids"] == fake.encode(thought("Hm.") + "Yes." + END)
    assert_logprobs_fit(record)
    assert '"logprob"' not in response.text
    assert record["response_id"] in response.text


def test_no_other_api_shows_the_logprobs(fake, recording):
    completion = recording.post("/v1/completions", json={"prompt": "Hello"})
    assert completion.json()["choices"][0]["logprobs"] is None
    assert '"logprob"' not in recording.post("/v1/responses", json={"input": "Hello", "stream": True}).text
    for record in recording.records(2):
        assert_logprobs_fit(record)


def test_a_client_that_asks_for_logprobs_still_gets_them(fake, recording):
    answer = ask(recording, logprobs=True, top_logprobs=2)
    assert [len(each["top_logprobs"]) for each in answer.logprobs] == [2, 2, 2]
    assert_logprobs_fit(recording.records(1)[0])


@on_every_kind
def test_logprobs_fit_their_ids_after_a_failover(fake, recording):
    fake.says("one two three four")
    fake.faults = [Fault("cut", after=2)]
    assert ask(recording).text == "one two three four"
    (record,) = recording.records(1)
    assert len(fake.asked) == 2
    assert record["output_ids"] == fake.encode("one two three four" + END)
    assert_logprobs_fit(record)


@on_every_kind
def test_logprobs_fit_their_ids_after_a_mend(fake, recording):
    book = tool("book", seats="integer")
    book["function"]["strict"] = True
    book["function"]["parameters"]["properties"]["seats"]["maximum"] = 12

    def model(asked):
        if asked.schema:
            return fake.encode("[4]" + END)
        if fake.said(asked):
            return fake.rest_of(fake.encode(call("book", seats=4) + END), asked)
        return fake.encode(call("book", seats=40) + END)

    fake.model = model
    assert ask(recording, tools=[book]).calls == [("book", {"seats": 4})]
    (record,) = recording.records(1)
    written = [record["output_ids"][position] for position in record["written"]]
    assert fake.vocabulary.spell(written) == " 4}}\n</tool_call>"
    assert_logprobs_fit(record)


def test_a_reply_whose_client_left_is_recorded_as_such(fake, recording):
    fake.says("one two three four")
    fake.faults = [Fault("stall", after=2)]
    with recording.stream("POST", CHAT, json={"messages": HELLO, "stream": True}) as response:
        line = next(line for line in response.iter_lines() if " two" in line)
    (record,) = recording.records(1)
    assert record["client_left"] is True
    assert record["finish_reason"] is None
    assert record["output_ids"] == fake.encode("one two")
    assert record["response_id"] == data_of(line.encode())[0]["id"]
    assert_logprobs_fit(record)
    ask(recording)
    assert recording.records(2)[1]["client_left"] is False


@pytest.mark.parametrize("kind", ["sglang", "sglang-incremental"])
def test_each_version_of_the_weights_is_recorded(fake, recording, monkeypatch):
    plain_events = fake.events

    def events(asked, fault):
        for event in plain_events(asked, fault):
            event["meta_info"]["weight_version"] = f"step-{len(fake.asked)}"
            yield event

    monkeypatch.setattr(fake, "events", events)
    fake.faults = [Fault("cut", after=2)]
    assert "step-" not in json.dumps(ask(recording).chunks)
    assert recording.records(1)[0]["weight_versions"] == ["step-1", "step-2"]
