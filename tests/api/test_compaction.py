"""A history is summed up by the model, and the summary comes back in its place."""

import pytest

from tests.api.test_responses import ROUTE, TOOLS, kinds, stream
from tests.support.chat_model import thought
from tests.support.gateway import entry, running_gateway

SUMMARY = "Oslo is wet; Bergen is next."
TASK = {"role": "user", "content": "Check every harbour."}
TRIGGER = {"type": "compaction_trigger"}


def loop(steps, result="rain"):
    items = []
    for step in range(steps):
        items.append({"type": "function_call", "call_id": f"c{step}", "name": "get_weather", "arguments": "{}"})
        items.append({"type": "function_call_output", "call_id": f"c{step}", "output": f"{result} at pier {step}."})
    return items


def test_a_compacted_history_reaches_the_model_on_another_gateway(fake, client):
    fake.says(SUMMARY)
    compacted = client.openai.responses.compact(model="fake", input=[TASK, *loop(2)])
    assert "rain at pier 1." in fake.last_prompt
    assert compacted.object == "response.compaction"
    assert [item.type for item in compacted.output] == ["message", "compaction"]
    output = [item.to_dict(warnings=False) for item in compacted.output]
    with running_gateway(entry(fake), store="off") as other:
        stream(other, input=output)
    assert fake.last_prompt.index("Check every harbour.") < fake.last_prompt.index(SUMMARY)


def test_a_trigger_gets_one_item_which_replaces_a_stored_history(fake, client):
    fake.says(SUMMARY)
    events = stream(client, input=[TASK, *loop(2), TRIGGER], tools=TOOLS)
    assert kinds(events) == ["created", "in_progress", "output_item.added", "output_item.done", "completed"]
    assert events[-2]["item"]["type"] == "compaction"
    stream(client, input="Go on.", previous_response_id=events[-1]["response"]["id"])
    assert SUMMARY in fake.last_prompt
    assert "pier" not in fake.last_prompt


@pytest.mark.parametrize(("steps", "words"), [(1, 3900), (3, 50_000), (1500, 1)])
def test_a_history_that_fills_the_context_is_shortened_and_keeps_its_ends(fake, client, steps, words):
    fake.says(SUMMARY)
    events = stream(client, input=[TASK, *loop(steps, " word" * words), TRIGGER])
    assert kinds(events)[-1] == "completed"
    assert 2000 < len(fake.asked[-1].prompt) < 4096 - 800
    assert "Check every harbour." in fake.last_prompt
    assert f"at pier {steps - 1}." in fake.last_prompt


def test_an_empty_summary_is_an_error(fake, client):
    fake.model = lambda asked: fake.encode("<|end|>")
    assert client.post(f"{ROUTE}/compact", json={"input": [TASK]}).status_code == 502
    assert kinds(stream(client, input=[TASK, TRIGGER]))[-1] == "failed"


def test_a_trigger_that_the_user_has_spoken_after_asks_for_nothing(fake, client):
    fake.says("Hi.")
    assert stream(client, input=[TASK, TRIGGER, TASK])[-1]["response"]["output"][0]["type"] == "message"


def test_input_tokens_counts_the_prompt_that_a_prewarm_has_read(fake, client):
    fake.says(thought("Hm.") + "Hi.")
    body = {"model": "fake", "input": [TASK, *loop(1)], "tools": TOOLS}
    warmed = client.openai.responses.create(**body, prompt_cache_options={"prewarm": True})
    assert warmed.status == "completed"
    assert warmed.output == []
    assert client.openai.responses.input_tokens.count(**body).input_tokens == len(fake.asked[0].prompt)
