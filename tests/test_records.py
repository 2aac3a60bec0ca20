"""A record says truthfully which ids the model read and sampled, and which the gateway wrote."""

import json

import pytest

from tests.support.chat import ask, ask_many
from tests.support.chat_model import END, HELLO, WEATHER, call, thought
from tests.support.fake_server import Fault
from tests.support.gateway import entry, running_gateway, wait_until
from tests.support.images import image_part


@pytest.fixture
def recording(fake, tmp_path):
    """A client, whose `records` waits for so many."""
    file = tmp_path / "records.jsonl"

    def records(count):
        wait_until(lambda: file.exists() and file.read_text().count("\n") >= count)
        return [json.loads(line) for line in file.read_text().splitlines()]

    fake.sees = True
    try:
        with running_gateway(entry(fake, image_placeholder="<|turn|>"), records_file=file) as client:
            client.records = records
            yield client
    finally:
        fake.sees = False


def test_what_the_gateway_wrote_is_marked(fake, recording):
    def model(asked):
        if b"</think>" in fake.said(asked):
            return fake.encode("Done." + END)
        return fake.encode(thought("one two three four five six seven eight"))

    fake.model = model
    assert ask(recording, thinking_token_budget=3).reasoning
    (record,) = recording.records(1)
    written = [record["output_ids"][position] for position in record["written"]]
    assert fake.vocabulary.spell(written).strip() == "</think>"
    assert record["exact"] is True


def test_a_prompt_with_an_image_is_not_exact(fake, recording):
    ask(recording, [{"role": "user", "content": [image_part()]}])
    assert recording.records(1)[0]["exact"] is False


def test_remembered_ids_are_marked_in_the_prompt(fake, recording):
    fake.says(said := thought("Hm.") + "Yes.")
    ask(recording)
    ask(recording, [*HELLO, {"role": "assistant", "content": "Yes."}, {"role": "user", "content": "Why?"}])
    first, second = recording.records(2)
    assert first["reused"] == []
    ((start, stop),) = second["reused"]
    assert second["prompt_ids"][start:stop] == fake.encode(said)


def test_each_choice_has_a_record_of_what_its_client_got(fake, recording):
    fake.says(said := call("get_weather", city="Oslo"))
    ask_many(recording, n=2, tools=[WEATHER])
    records = recording.records(2)
    assert [record["choice"] for record in records] == [0, 1]
    for record in records:
        assert record["output_ids"] == fake.encode(said + END)
        assert record["finish_reason"] == "tool_calls"
        assert record["message"]["tool_calls"][0]["function"]["name"] == "get_weather"
        assert record["error"] is None
        assert record["logprobs"] is None


def test_a_failed_reply_is_recorded_as_far_as_it_got(fake, recording):
    fake.says("one two three four")
    fake.faults = [Fault("cut", after=2), *[Fault(400)] * 5]
    assert ask(recording).error
    (record,) = recording.records(1)
    assert record["error"]
    assert record["finish_reason"] is None
    assert record["output_ids"] == fake.encode("one two")


@pytest.mark.parametrize("kind", ["llamacpp"])
def test_ids_that_are_known_by_their_text_alone_are_not_exact(fake, recording):
    """llama-server sends no id for a token that ends inside a character, and here that character is damaged."""
    half_a_character = fake.vocabulary.ids_for(b"\xe2")
    fake.says(fake.encode("a") + half_a_character + fake.encode(" b"))
    ask(recording)
    assert recording.records(1)[0]["exact"] is False


def test_a_record_has_its_keys_name_and_never_the_key(fake, tmp_path):
    file = tmp_path / "records.jsonl"
    with running_gateway(entry(fake), records_file=file, api_keys=[{"name": "ci", "key": "hush"}]) as client:
        client.headers["x-api-key"] = "hush"
        ask(client)
        line = wait_until(lambda: file.exists() and file.read_text())
    assert json.loads(line)["key"] == "ci"
    assert "hush" not in line
