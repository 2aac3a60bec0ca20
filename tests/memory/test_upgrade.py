"""A store that the code of 0.2.0 wrote. The JSON file beside it has the histories as their client kept them.

The turns' reasoning was "First.", "Second." and so on. In "stopped", a stop string ended the first and the third, so
they have no ids. In "image", the first result holds a picture. "chain" has the ids of two responses.
"""

import json
import shutil
from pathlib import Path

import pytest

from tests.support.chat import ask
from tests.support.chat_model import WEATHER, thought
from tests.support.gateway import entry, running_gateway

FILE = Path(__file__).with_name("store-0.2.0.db")
OWN_CALL = '<tool_call>\n{"name":"get_weather","arguments":{ "city":"Oslo" }}\n</tool_call>'
REASONING = ["First.", "Second.", "Third.", "Fourth."]
TOOLS = [{"type": "function", **WEATHER["function"]}]


@pytest.fixture
def kept():
    return json.loads(FILE.with_suffix(".json").read_text())


@pytest.fixture
def upgraded(fake, tmp_path):
    with running_gateway(entry(fake), store=shutil.copy(FILE, tmp_path), store_timeout=10) as client:
        yield client


def restored(fake, client, history):
    ask(client, history, tools=[WEATHER])
    return [reasoning for reasoning in REASONING if reasoning in fake.last_prompt]


def test_a_tool_loop_is_restored_and_goes_on(fake, upgraded, kept):
    fake.says(thought("Fifth.") + "So.")
    assert restored(fake, upgraded, kept["loop"]) == REASONING
    assert fake.last_prompt.count(OWN_CALL) == 3
    more = [{"role": "assistant", "content": "So."}, {"role": "user", "content": "Oh."}]
    assert restored(fake, upgraded, kept["loop"] + more) == REASONING
    assert "Fifth." in fake.last_prompt


def test_only_the_turns_before_an_edit_are_restored(fake, upgraded, kept):
    for position, count in [(6, 3), (4, 2), (2, 1), (0, 0)]:
        history = list(kept["loop"])
        history[position] = history[position] | {"content": "[pruned]"}
        assert restored(fake, upgraded, history) == REASONING[:count]


def test_edited_reasoning_is_an_edit(fake, upgraded, kept):
    kept["loop"][3]["reasoning_content"] = "Redacted."
    assert restored(fake, upgraded, kept["loop"]) == ["First."]


def test_a_turn_without_ids_is_restored_only_if_a_later_one_proves_it(fake, upgraded, kept):
    history = kept["stopped"]
    assert restored(fake, upgraded, history[:5]) == ["First.", "Second."]
    history[4]["content"] = "[pruned]"
    assert restored(fake, upgraded, history) == ["First.", "Second."]
    history[0]["content"] = "[pruned]"
    assert restored(fake, upgraded, history[:3]) == []


def test_an_image_does_not_hide_an_edit(fake, upgraded, kept):
    kept["image"][2]["content"][0]["text"] = "[pruned]"
    assert restored(fake, upgraded, kept["image"]) == ["First."]


def test_a_remote_tokenizer_does_not_hide_an_edit(fake, upgraded, kept, monkeypatch):
    monkeypatch.setattr(type(fake.vocabulary.tokenizer), "is_remote", True)
    kept["loop"][4]["content"] = "[pruned]"
    assert restored(fake, upgraded, kept["loop"]) == ["First.", "Second."]


def test_a_chain_goes_on(fake, upgraded, kept):
    responses = upgraded.openai.responses
    assert responses.retrieve(kept["chain"][1]).output_text == "Frosty."
    responses.create(
        model="fake", input="Thanks", instructions="Be brief.", tools=TOOLS, previous_response_id=kept["chain"][1]
    )
    assert fake.last_prompt.endswith(
        f"<|turn|>user\nChain?<|end|>\n<|turn|>assistant\n{thought('SECRET one.')}{OWN_CALL}<|end|>\n"
        f"<|turn|>tool\n3 C<|end|>\n<|turn|>assistant\n{thought('SECRET two.')}Frosty.<|end|>\n"
        "<|turn|>user\nThanks<|end|>\n<|turn|>assistant\n"
    )


def test_deleting_a_response_deletes_its_turn(upgraded, kept, tmp_path):
    for response_id, reasoning in [(kept["chain"][1], b"SECRET two."), (kept["chain"][0], b"SECRET one.")]:
        assert any(reasoning in file.read_bytes() for file in tmp_path.iterdir())
        upgraded.openai.responses.delete(response_id)
        for file in tmp_path.iterdir():
            assert reasoning not in file.read_bytes(), file.name
