import json

import openai
import pytest
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter

from tests.support.chat import data_of, refusal
from tests.support.chat_model import WEATHER, call, thought
from tests.support.fake_server import Fault
from tests.support.gateway import entry, running_gateway

ROUTE = "/v1/responses"
EVENT = TypeAdapter(ResponseStreamEvent)
TOOLS = [{"type": "function", **WEATHER["function"]}]
PATCH = {
    "type": "custom",
    "name": "patch",
    "format": {"type": "grammar", "syntax": "lark", "definition": "start: /.+/"},
}
REPLY = thought("Need the weather.") + "Looking.\n" + call("get_weather", city="Oslo")


def stream(client, **fields):
    events = data_of(client.post(ROUTE, json={"input": "Hello", "stream": True, **fields}).content)
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    for event in events:
        EVENT.validate_python(event)
    return events


def kinds(events):
    names = [event["type"].removeprefix("response.") for event in events]
    return [name for name, before in zip(names, [None, *names], strict=False) if name != before]


def test_the_events_come_in_the_full_sequence(fake, client):
    fake.says(REPLY)
    events = stream(client, tools=TOOLS)
    assert kinds(events) == [
        *("created", "in_progress"),
        *("output_item.added", "reasoning_text.delta", "reasoning_text.done", "output_item.done"),
        *("output_item.added", "content_part.added", "output_text.delta", "output_text.done", "content_part.done"),
        *("output_item.done", "output_item.added", "function_call_arguments.delta", "function_call_arguments.done"),
        *("output_item.done", "completed"),
    ]
    response = events[-1]["response"]
    assert response["output"] == [event["item"] for event in events if event["type"] == "response.output_item.done"]
    assert response["usage"]["output_tokens"] == len(fake.encode(REPLY)) + 1


@pytest.mark.parametrize("kept", ["content", "encrypted_content"])
def test_the_sdks_stream_helper_completes_a_tool_loop_with_reasoning(fake, client, kept):
    fake.says(REPLY)
    history, options = [{"role": "user", "content": "Hello"}], {"model": "fake", "instructions": "Be brief."}
    with client.openai.responses.stream(input=history, tools=TOOLS, **options) as events:
        reasoning, message, made = (item.to_dict() for item in events.get_final_response().output)
    assert json.loads(made["arguments"]) == {"city": "Oslo"}
    reasoning = {"type": "reasoning", "summary": [], kept: reasoning[kept]}
    history += [reasoning, message, made, {"type": "function_call_output", "call_id": made["call_id"], "output": "sun"}]
    fake.says("It is sunny.")
    with client.openai.responses.stream(input=history, tools=TOOLS, **options) as events:
        assert events.get_final_response().output_text == "It is sunny."
    assert f"Be brief.<|end|>\n<|turn|>user\nHello<|end|>\n<|turn|>assistant\n{REPLY}<|end|>" in fake.last_prompt


def test_a_cut_call_is_incomplete_and_never_done(fake, client):
    fake.says(call("get_weather", city="Oslo")[:-17])
    events = stream(client, tools=TOOLS)
    assert kinds(events)[-3:] == ["function_call_arguments.delta", "output_item.done", "incomplete"]
    whole = Response.model_validate(client.post(ROUTE, json={"input": "a", "tools": TOOLS}).json())
    assert (whole.status, whole.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    assert (whole.output[0].status, whole.output[0].arguments) == ("incomplete", '{"city": "Osl')


def test_custom_and_namespace_tools_are_translated_both_ways_and_hosted_ones_skipped(fake, client):
    tools = [
        PATCH,
        {"type": "namespace", "name": "mcp__sky__", "description": "", "tools": TOOLS},
        {"type": "web_search"},
    ]
    text = '*** Add "a"\n+🦜 and more words'
    written = json.dumps({"name": "patch", "arguments": {"input": text}})
    fake.says(f"<tool_call>\n{written}\n</tool_call>\n" + call("mcp__sky__get_weather", city="Oslo"))
    fake.pause = 0.002
    events = stream(client, tools=tools)
    deltas = [event["delta"] for event in events if event["type"] == "response.custom_tool_call_input.delta"]
    assert ("".join(deltas), len(deltas) > 1) == (text, True)
    custom, nested = output = events[-1]["response"]["output"]
    assert (custom["type"], custom["name"], custom["input"]) == ("custom_tool_call", "patch", text)
    assert (nested["name"], nested["namespace"]) == ("get_weather", "mcp__sky__")
    assert "start: /.+/" in fake.last_prompt
    assert "web_search" not in fake.last_prompt

    results = [{"type": f"{item['type']}_output", "call_id": item["call_id"], "output": "ok"} for item in output]
    stream(
        client, tools=tools, input=[{"role": "user", "content": "a"}, {"type": "web_search_call"}, *output, *results]
    )
    assert call("patch", input=text) + "\n" + call("mcp__sky__get_weather", city="Oslo") in fake.last_prompt


def test_a_custom_calls_input_may_hold_a_bare_backslash(fake, client):
    fake.says('<tool_call>\n{"name": "patch", "arguments": {"input": "dir C:\\Temp"}}\n</tool_call>')
    assert "C:\\Temp" in stream(client, tools=[PATCH])[-1]["response"]["output"][0]["input"]


def test_half_a_custom_call_is_not_handed_to_the_client_to_run(fake, client):
    fake.says(call("patch", input="rm -r build/cache"))
    events = stream(client, tools=[PATCH], max_output_tokens=18)
    assert kinds(events)[-2:] == ["custom_tool_call_input.delta", "incomplete"]


def test_format_effort_and_tool_choice_reach_generation(fake, client):
    fake.model = lambda asked: fake.encode('{"city": "Oslo"}')
    schema, off = {"type": "object", "required": ["city"]}, {"reasoning": {"effort": "none"}}
    events = stream(client, text={"format": {"type": "json_schema", "name": "a", "schema": schema}}, **off)
    assert events[-1]["response"]["output"][0]["content"][0]["text"] == '{"city": "Oslo"}'
    assert [asked.schema for asked in fake.asked] == [schema]
    events = stream(client, tools=TOOLS, tool_choice={"type": "function", "name": "get_weather"}, **off)
    assert events[-1]["response"]["output"][0]["name"] == "get_weather"


@pytest.mark.parametrize("fields", [{"conversation": "c"}, {"background": True}, {"prompt": {"id": "p"}}])
def test_what_is_not_served_is_refused_by_name(client, fields):
    assert refusal(client, route=ROUTE, input="a", **fields)["param"] in fields


def test_only_the_newest_image_is_refused(fake, client):
    with_image = {"role": "user", "content": [{"type": "input_image", "image_url": "data:,"}]}
    assert refusal(client, route=ROUTE, input=[with_image])["param"] == "input[0].content"
    stream(client, input=[with_image, {"role": "assistant", "content": "?"}, {"role": "user", "content": "Go on"}])
    assert "[image left out" in fake.last_prompt


def test_overflow_is_a_failed_event_in_a_stream_and_a_400_otherwise(client):
    long = " word" * 5000
    assert refusal(client, route=ROUTE, input=long)["code"] == "context_length_exceeded"
    events = data_of(client.post(ROUTE, json={"input": long, "stream": True}).content)
    assert (kinds(events)[-1], events[-1]["response"]["error"]["code"]) == ("failed", "context_length_exceeded")
    with pytest.raises(openai.APIError, match="prompt is too long"):
        list(client.openai.responses.create(model="fake", input=long, stream=True))


def test_a_dead_upstream_is_a_failed_event_after_pings_that_are_real_events(fake):
    fake.faults = [Fault("stall", after=1)]
    with running_gateway(entry(fake), ping_interval=0.05, token_timeout=0.5, max_attempts=1) as client:
        events = stream(client)
    assert kinds(events)[-3:] == ["output_text.delta", "in_progress", "failed"]
    assert events[-1]["response"]["error"]["code"] == "server_error"
