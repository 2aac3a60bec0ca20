import json

import anthropic
import pytest
from anthropic.types import Message, RawMessageStreamEvent
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from pydantic import TypeAdapter

from tests.support.chat import ask, data_of, refusal
from tests.support.chat_model import HELLO, WEATHER, call, thought
from tests.support.fake_server import Fault
from tests.support.gateway import entry, running_gateway

ROUTE = "/v1/messages"
EVENT = TypeAdapter(RawMessageStreamEvent)
TOOLS = [{"name": "get_weather", "description": "A tool.", "input_schema": WEATHER["function"]["parameters"]}]
REPLY = thought("Need the weather.") + "Looking.\n" + call("get_weather", city="Oslo")
BASICS = {"model": "fake", "max_tokens": 500}
THINKING = {"thinking": {"type": "adaptive"}}


@pytest.fixture
def sdk(client):
    with anthropic.Anthropic(base_url=client.url, api_key="none", max_retries=0) as sdk:
        yield sdk


def stream(client, **fields):
    events = data_of(client.post(ROUTE, json={"messages": HELLO, "stream": True, **BASICS, **fields}).content)
    for event in events:
        if event["type"] not in ("ping", "error"):
            EVENT.validate_python(event)
    return events


def whole(client, **fields):
    return Message.model_validate(
        client.post(f"{ROUTE}?beta=true", json={"messages": HELLO, **BASICS, **fields}).json()
    )


def test_the_sdks_stream_helper_completes_a_tool_loop_with_thinking(fake, sdk):
    fake.says(REPLY)
    with sdk.messages.stream(messages=HELLO, tools=TOOLS, **BASICS, **THINKING) as events:
        first = events.get_final_message()
    thinking, text, use = first.content
    assert (thinking.thinking, text.text, use.input) == ("Need the weather.", "Looking.", {"city": "Oslo"})
    assert (first.stop_reason, bool(thinking.signature)) == ("tool_use", True)
    assert first.usage.input_tokens + first.usage.cache_read_input_tokens == len(fake.asked[0].prompt)

    result = {"type": "tool_result", "tool_use_id": use.id, "content": [{"type": "text", "text": "sun"}]}
    answer = {"role": "user", "content": [result, {"type": "text", "text": "Thanks"}]}
    history = [*HELLO, {"role": "assistant", "content": first.content}, answer]
    fake.says("It is sunny.")
    with sdk.messages.stream(messages=history, tools=TOOLS, **BASICS, **THINKING) as events:
        second = events.get_final_message()
    assert (second.content[0].text, second.stop_reason) == ("It is sunny.", "end_turn")
    assert f"{REPLY}<|end|>\n<|turn|>tool\nsun<|end|>\n<|turn|>user\nThanks<|end|>" in fake.last_prompt
    assert sdk.messages.count_tokens(model="fake", messages=history, tools=TOOLS, **THINKING).input_tokens == len(
        fake.asked[1].prompt
    )


def test_the_billing_line_is_dropped_so_that_prompts_share_their_start(fake, client):
    for number in (1, 2):
        billing = {"type": "text", "text": f"x-anthropic-billing-header: cch={number};"}
        whole(client, system=[billing, {"type": "text", "text": "Be brief.", "cache_control": {"type": "ephemeral"}}])
    assert fake.asked[0].prompt == fake.asked[1].prompt
    assert fake.last_prompt.startswith("<|turn|>system\nBe brief.<|end|>")


def test_a_stop_sequence_and_a_prefill(fake, client):
    fake.says("Once upon a time END more")
    message = whole(client, messages=[*HELLO, {"role": "assistant", "content": "Once upon"}], stop_sequences=["END"])
    assert (message.content[0].text, message.stop_reason, message.stop_sequence) == (" a time ", "stop_sequence", "END")


def test_thinking_has_a_budget_and_an_off_switch(fake, client):
    fake.model = lambda asked: fake.encode("Done.<|end|>" if b"</think>" in fake.said(asked) else "<think>\na b c d e")
    thinking, text = whole(client, thinking={"type": "enabled", "budget_tokens": 3}).content
    assert (thinking.thinking, text.text) == ("a b", "Done.")
    assert [block.type for block in whole(client, thinking={"type": "disabled"}).content] == ["text"]


def test_a_turn_that_ends_inside_a_call_does_not_pass_for_a_call(fake, client):
    fake.says(call("get_weather", city="Oslo")[:-17])
    message = whole(client, tools=TOOLS)
    assert (message.stop_reason, message.content[0].input) == ("max_tokens", {"arguments": '{"city": "Osl'})
    assert stream(client, tools=TOOLS)[-2]["delta"]["stop_reason"] == "max_tokens"


def test_any_tool_is_a_forced_call_and_hosted_tools_are_skipped(fake, client):
    fake.model = lambda asked: fake.encode('{"city": "Oslo"}' if asked.schema else "Prose.<|end|>")
    tools = [*TOOLS, {"type": "web_search_20250305", "name": "web_search"}]
    (use,) = whole(client, tools=tools, tool_choice={"type": "any"}).content
    assert (use.name, use.input, "web_search" in fake.last_prompt) == ("get_weather", {"city": "Oslo"}, False)


def test_an_image_in_a_tool_result_becomes_a_note_and_a_new_one_is_refused(fake, client, sdk):
    image = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": ""}}
    use = {"role": "assistant", "content": [{"type": "tool_use", "id": "a", "name": "look", "input": {}}]}
    result = {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "a", "content": [image]}]}
    whole(client, messages=[*HELLO, use, result, {"role": "system", "content": "A reminder."}])
    assert "[image left out" in fake.last_prompt
    with pytest.raises(anthropic.BadRequestError, match="image input is not served"):
        sdk.messages.create(messages=[{"role": "user", "content": [image]}], **BASICS)


def test_errors_have_anthropics_envelope_and_aliases_serve_its_names(fake):
    with running_gateway(entry(fake, aliases=["claude-*"]), api_keys=["key"]) as client:

        def error_of(**fields):
            answer = client.post(ROUTE, json={"messages": HELLO, **fields}).json()
            assert answer["type"] == "error"
            return answer["error"]

        assert error_of()["type"] == "authentication_error"
        client.headers["x-api-key"] = "key"
        assert (whole(client, model="claude-opus-9").model, ask(client, model="claude-x").text) == ("fake", "Hi there.")
        assert error_of(model="gpt-9")["type"] == "not_found_error"
        assert refusal(client, 404, model="not-claude-x")["code"] == "model_not_found"
        overflow = error_of(system=" word" * 5000, stream=True, **THINKING)
    assert overflow["type"] == "invalid_request_error"
    assert overflow["message"].startswith("prompt is too long: 5015 tokens > 4096 maximum")


def test_a_dead_upstream_is_an_error_event_after_ping_events(fake):
    fake.faults = [Fault("stall", after=1)]
    with running_gateway(entry(fake), ping_interval=0.05, token_timeout=0.5, max_attempts=1) as client:
        *_, ping, error = stream(client)
    assert (ping, error["error"]["type"]) == ({"type": "ping"}, "api_error")


PIECES = ["<think>", "</think>", "\n", " ", "word", "🦜", "<tool_call>", '{"name": "get_weather", "arguments": {"a']


@settings(max_examples=40, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(pieces=st.lists(st.sampled_from([*PIECES, call("get_weather", city='"é"')]), max_size=8), size=st.integers(1, 9))
def test_the_three_apis_carry_the_same_reasoning_text_and_calls(fake, client, pieces, size):
    fake.says("".join(pieces))
    fake.per_event = size
    chat = ask(client, tools=[WEATHER])

    deltas = [event for event in stream(client, tools=TOOLS, **THINKING) if event["type"] == "content_block_delta"]
    told = [
        "".join(event["delta"].get(field, "") for event in deltas) for field in ("thinking", "text", "partial_json")
    ]
    assert told == [chat.reasoning, chat.text, "".join(arguments for _, arguments in chat.raw_calls)]
    assert [block.name for block in whole(client, tools=TOOLS, **THINKING).content if block.type == "tool_use"] == [
        name for name, _ in chat.raw_calls
    ]

    body = {"input": "Hello", "tools": [{"type": "function", **WEATHER["function"]}], "stream": True}
    output = data_of(client.post("/v1/responses", content=json.dumps(body)).content)[-1]["response"]["output"]
    texts = [
        "".join(item["content"][0]["text"] for item in output if item["type"] == kind)
        for kind in ("reasoning", "message")
    ]
    assert texts == [chat.reasoning, chat.text]
    assert [[item["name"], item["arguments"]] for item in output if "call_id" in item] == chat.raw_calls
