"""A turn whose meaning is unchanged is recalled with the model's own ids, and so are the turns after it."""

import json

import pytest

from tests.memory.test_turns import is_exact, oddly, turn
from tests.support.chat_model import call, thought

SEAT = {"type": "object", "properties": {"row": {"type": "integer"}, "deck": {"default": 1.0}}}
PROPERTIES = {
    "port": {"type": "string"},
    "both_ways": {"type": "boolean", "default": False},
    "note": {"type": ["string", "null"]},
    "seats": {"anyOf": [{"type": "array", "items": {"$ref": "#/$defs/seat"}}, {"type": "null"}]},
}
PARAMETERS = {"type": "object", "properties": PROPERTIES, "$defs": {"seat": SEAT}}
TOOLS = [{"type": "function", "function": {"name": "book", "parameters": PARAMETERS}}]
BOOKED = {"port": "Oban", "seats": [{"row": 2}]}
REPLIES = [
    thought("Look, one.") + "I will book it: \n" + call("book", **BOOKED),
    thought("Look, two.") + "Booked. \n",
    thought("Look, three.") + call("book", **BOOKED),
    thought("Look, four.") + "Done.",
]


def trim(history):
    for message in history:
        message["content"] = (message["content"] or "").strip()


def with_arguments(**changes):
    def change(history):
        history[1]["tool_calls"][0]["function"]["arguments"] = json.dumps(BOOKED | changes)

    return change


def play(fake, client, name, change, at_once):
    """Returns the last reply's ids, once they have been sent back."""
    history = [{"role": "user", "content": f"Book {name}."}]
    for reply in REPLIES:
        fake.says(ids := oddly(fake, reply))
        history = turn(client, history, tools=TOOLS)
        if at_once:
            change(history)
    change(history)
    turn(client, history, tools=TOOLS)
    return ids


@pytest.mark.parametrize("at_once", [True, False])
@pytest.mark.parametrize(
    "change",
    [trim, with_arguments(both_ways=False), with_arguments(note=None), with_arguments(seats=[{"deck": 1, "row": 2}])],
    ids=["trimmed", "default", "null", "nested default"],
)
def test_the_same_meaning_is_recalled(fake, client, request, change, at_once):
    ids = play(fake, client, request.node.name, change, at_once)
    assert is_exact(fake, ids)
    for reply in REPLIES:
        assert reply in fake.last_prompt


@pytest.mark.parametrize(
    "changes", [{"both_ways": True}, {"both_ways": 0}, {"both_ways": None}, {"port": None}, {"unknown": None}]
)
def test_another_value_is_an_edit(fake, client, changes):
    play(fake, client, changes, with_arguments(**changes), at_once=False)
    assert "<think>" not in fake.last_prompt


def test_other_text_is_an_edit(fake, client):
    def reword(history):
        history[1]["content"] = "I will not book it:"

    play(fake, client, "nothing", reword, at_once=False)
    assert "<think>" not in fake.last_prompt


@pytest.mark.parametrize("arguments", [{"seats": [{"row": "2"}]}, {"both_ways": "true"}, {"seats": '[{"row": 2}]'}])
def test_a_plain_reading_comes_back_as_the_model_wrote_it(fake, client, arguments):
    fake.says(ids := oddly(fake, thought("Look.") + call("book", **arguments)))
    history = turn(client, [{"role": "user", "content": "Book."}], tools=TOOLS)
    assert json.loads(history[1]["tool_calls"][0]["function"]["arguments"]) != arguments
    turn(client, history, tools=TOOLS)
    assert is_exact(fake, ids)
