"""Histories as agents send them."""

import pytest

from tests.prompt.templates import (
    CALLS,
    REASONING,
    TEXT,
    assistant,
    refusing,
    render,
    result,
    system,
    template,
    turns,
    user,
)
from tests.prompt.templates import call as past_call
from tests.support.chat import ask, refusal
from tests.support.chat_model import HELLO, WEATHER, call

FUNCTION = {"type": "function", **WEATHER["function"]}


def test_results_are_put_in_call_order_where_the_template_shows_no_ids():
    history = user("Go"), assistant("", past_call("a"), past_call("b")), result("second", "b"), result("first", "a")
    assert turns(template(), *history)[2:] == ["tool:first", "tool:second"]


def test_a_note_in_a_tool_loop_stays_in_place_and_does_not_end_the_loop():
    source = template(refusing("m.role == 'system' and not loop.first") + REASONING + TEXT + CALLS)
    history = user("Go"), assistant("", past_call(), reasoning="Hm."), result("Done."), system("Hurry.")
    assert turns(source, *history) == [
        "user:Go",
        "assistant:<think>Hm.</think><call>weather {}</call>",
        "tool:Done.\n\nHurry.",
    ]


@pytest.mark.parametrize(("schema", "is_added"), [({"$ref": "#/$defs/Place"}, True), ({"type": "string"}, False)])
def test_only_a_schema_that_the_template_hides_is_added_to_the_description(schema, is_added):
    head = (
        "{% for t in tools or [] %}{{ t.function.name }} {{ t.function.description }}"
        "{% for name, p in t.function.parameters.properties.items() %}"
        "{{ name }}:{{ p.type }} {{ p.description }}{% endfor %}{% endfor %}"
    )
    parameters = {"type": "object", "properties": {"place": schema}}
    parameters |= {"$defs": {"Place": {"enum": ["harbour"]}}} if is_added else {}
    tool = {"type": "function", "function": {"name": "go", "description": "Go.", "parameters": parameters}}
    text = render(template(head=head), user("Hi"), tools=[tool]).text
    assert "harbour" in text if is_added else text.startswith("go Go.place:string <|start|>")


@pytest.mark.parametrize("history", [[system("Title?")], [user("Plan."), assistant("Noon.")]])
def test_a_history_that_does_not_end_with_the_user_still_opens_a_reply(history):
    only_after_a_user = (
        "{% for m in messages %}{% if m.role != 'system' %}<|start|>{{ m.role }}:{% endif %}{{ m.content }}"
        "{% if m.role == 'assistant' %}<|end|>{% endif %}{% endfor %}"
        "{% if add_generation_prompt and messages[-1].role == 'user' %}<|start|>assistant:{% endif %}"
    )
    assert render(only_after_a_user, *history).text.endswith("<|start|>assistant:")


def test_anthropics_blocks_are_read_on_the_chat_route(fake, client):
    use = {"type": "tool_use", "id": "a", "name": "get_weather", "input": {"city": "Oslo"}}
    answer = {"type": "tool_result", "tool_use_id": "a", "content": "Cold."}
    ask(
        client,
        [*HELLO, {"role": "assistant", "content": [use]}, {"role": "user", "content": [answer]}],
        tools=[WEATHER],
    )
    assert f"{call('get_weather', city='Oslo')}<|end|>\n<|turn|>tool\nCold.<|end|>" in fake.last_prompt


@pytest.mark.parametrize("kind_of_item", ["additional_tools", "tool_search_output"])
def test_tools_that_codex_sends_in_items_are_offered(fake, client, kind_of_item):
    fake.says(call("get_weather", city="Oslo"))
    items = [
        {"type": kind_of_item, "role": "developer", "tools": [FUNCTION]},
        {"type": "configuration_update"},
        {"type": "agent_message", "author": "scout", "content": "It rains."},
    ]
    assert client.post("/v1/responses", json={"input": items}).json()["output"][0]["name"] == "get_weather"
    assert "Message from scout:\nIt rains." in fake.last_prompt
    assert refusal(client, route="/v1/responses", input=[{"type": "novelty", "content": "a"}])["param"] == "input[0]"


@pytest.mark.parametrize("route", ["/v1/responses", "/v1/messages"])
def test_a_strict_call_is_mended_and_counted_on_the_other_apis(fake, client, route):
    right, wrong = (fake.encode(call("get_weather", city=city) + "<|end|>") for city in ("Oslo", [5]))
    fake.model = lambda asked: (
        fake.encode('"Oslo"') if asked.schema else fake.rest_of(right if fake.said(asked) else wrong, asked)
    )
    tool = FUNCTION if route == "/v1/responses" else {"name": "get_weather", "input_schema": FUNCTION["parameters"]}
    before = client.metric("mends_total", kind="value")
    body = {"input": HELLO, "messages": HELLO, "thinking": {"type": "adaptive"}, "tools": [tool | {"strict": True}]}
    answer = client.post(route, json=body).json()
    (made,) = answer.get("output") or answer["content"]
    assert made.get("arguments", made.get("input")) in ('{"city": "Oslo"}', {"city": "Oslo"})
    assert client.metric("mends_total", kind="value") == before + 1
