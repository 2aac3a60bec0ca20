"""A turn whose values got a plain reading comes back to the model as it wrote them."""

import json

from tests.memory.test_turns import ASKING, is_exact, turn

DAYS = {"type": "object", "properties": {"days": {"type": "integer"}, "city": {"type": "string"}}}
TOOLS = [{"type": "function", "function": {"name": "get_weather", "parameters": DAYS}}]


def test_the_next_prompt_has_the_models_own_ids(fake, client):
    reply = fake.encode('<tool_call>\n{"name": "get_weather", "arguments": {"days": "3", "city": null}}\n</tool_call>')
    fake.says(reply)
    history = turn(client, [ASKING], tools=TOOLS)
    assert json.loads(history[1]["tool_calls"][0]["function"]["arguments"]) == {"days": 3}
    turn(client, history, tools=TOOLS)
    assert is_exact(fake, reply)
