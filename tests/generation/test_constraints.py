"""Forced calls and structured output, against a model that writes prose unless it is constrained."""

import json

import pydantic
import pytest

from tests.support.chat import ask, refusal
from tests.support.chat_model import CLOCK, END, HELLO, MARKERS, TEMPLATE, WEATHER, call, thought, tool
from tests.support.fake_server import FakeServer, Fault, on_every_kind
from tests.support.gateway import entry, running_gateway
from tests.support.models import vocabulary_with, write_folder
from tokenweir.decoding.format import written
from tokenweir.decoding.writing import write_calls
from tokenweir.formats.definitions import builtin_formats

TOOLS = [WEATHER, CLOCK]
SCHEMA = {"type": "object", "properties": {"answer": {"type": "string"}}}
AS_JSON = {"type": "json_schema", "json_schema": {"name": "a", "schema": SCHEMA}}
VALUE = 'a "}" 🦜'
STOP = "<|stop|>"  # an end token that no format uses inside a turn
FORMATS = {name: format for name, format in builtin_formats().items() if format.calls}


def chatty(fake, *free_legs, end=END):
    """Its unconstrained legs say these things in turn, and after that prose. It runs on after a JSON value."""
    legs = list(free_legs)

    def model(asked):
        if asked.choices:
            return fake.encode(asked.choices[-1] + end)
        if asked.schema == {"type": "string"}:
            return fake.encode(json.dumps(VALUE) + end)
        if asked.schema:
            value = json.dumps(dict.fromkeys(asked.schema.get("properties", ["any"]), VALUE), ensure_ascii=False)
            return fake.encode(f"{value}, and so on{end}")
        return fake.encode((legs.pop(0) if legs else "Well, I would rather talk.") + end)

    fake.model = model


def named(name):
    return {"type": "function", "function": {"name": name}}


def allowed(mode, *names):
    return {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": list(map(named, names))}}


@on_every_kind
@pytest.mark.parametrize("per_event", [1, 1000])
@pytest.mark.parametrize(
    ("first_leg", "reasoning"),
    [(thought("Hm.") + "Prose.", "Hm."), ("No thinking.", ""), ("<think>\nNever closed.\n", "Never closed."), ("", "")],
)
def test_a_required_call_follows_free_thinking(fake, client, per_event, first_leg, reasoning):
    chatty(fake, first_leg)
    fake.per_event = per_event
    answer = ask(client, tools=TOOLS, tool_choice="required", return_token_ids=True)
    assert (answer.reasoning, answer.text, answer.finish) == (reasoning, "", "tool_calls")
    assert answer.calls == [("get_time", {"zone": VALUE})]
    assert [bool(asked.schema) for asked in fake.asked] == [False, False, True, False]
    assert fake.asked[2].schema == CLOCK["function"]["parameters"]
    written_so_far = (thought(reasoning) if reasoning else "") + '<tool_call>\n{"name": "get_time", "arguments": '
    assert fake.said(fake.asked[2]).decode() == written_so_far
    assert len(answer.token_ids) == answer.usage["completion_tokens"]


def test_a_named_call_with_thinking_off_is_a_single_leg(fake, client):
    chatty(fake)
    answer = ask(client, tools=TOOLS, tool_choice=named("get_weather"), reasoning_effort="none")
    assert (answer.calls, answer.finish, len(fake.asked)) == ([("get_weather", {"city": VALUE})], "tool_calls", 1)


def test_a_further_call_is_checked_too_unless_calls_are_not_parallel(fake, client):
    chatty(fake, "Prose.", "\n" + call("get_weather", wrong=1))
    assert ask(client, tools=TOOLS, tool_choice="required").calls == [
        ("get_time", {"zone": VALUE}),
        ("get_weather", {"city": VALUE}),
    ]
    chatty(fake, "Prose.", "\n" + call("get_weather", wrong=1))
    assert len(ask(client, tools=TOOLS, tool_choice="required", parallel_tool_calls=False).calls) == 1


def test_a_name_that_starts_another_is_not_picked_early(fake, client):
    chatty(fake)
    assert ask(client, tools=[tool("get"), tool("get_more")], tool_choice="required").calls == [("get_more", {})]
    assert ask(client, tools=[tool("get_more"), tool("get")], tool_choice="required").calls == [("get", {})]


@pytest.mark.parametrize("per_event", [1, 1000])
def test_without_parallel_calls_a_free_reply_ends_with_its_first(fake, client, per_event):
    fake.says(call("get_time", zone="a") + "\n" + call("get_time", zone="b"))
    fake.per_event = per_event
    answer = ask(client, tools=TOOLS, parallel_tool_calls=False)
    assert (answer.text, answer.calls, answer.finish) == ("", [("get_time", {"zone": "a"})], "tool_calls")


def test_allowed_tools_let_text_through_and_redirect_another_call(fake, client):
    chatty(fake, "Just text.")
    assert ask(client, tools=TOOLS, tool_choice=allowed("auto", "get_time")).text == "Just text."
    chatty(fake, "Looking.\n" + call("get_weather", city="x"), "")
    answer = ask(client, tools=TOOLS, tool_choice=allowed("auto", "get_time"))
    assert (answer.text, answer.calls) == ("Looking.", [("get_time", {"zone": VALUE})])
    chatty(fake)
    assert ask(client, tools=TOOLS, tool_choice=allowed("required", "get_weather")).calls[0][0] == "get_weather"


@on_every_kind
@pytest.mark.parametrize("tools", [None, TOOLS])
@pytest.mark.parametrize("reasoning", ["Hm.", ""])
def test_a_json_answer_follows_free_thinking_and_ends_with_its_value(fake, client, tools, reasoning):
    chatty(fake, (thought(reasoning) if reasoning else "") + "Prose.")
    answer = ask(client, response_format=AS_JSON, tools=tools)
    assert (answer.reasoning, json.loads(answer.text), answer.finish) == (reasoning, {"answer": VALUE}, "stop")
    assert [asked.schema for asked in fake.asked] == [None, SCHEMA]


@pytest.mark.parametrize("tools", [None, TOOLS])
def test_a_stop_in_prose_that_is_dropped_does_not_end_the_reply(fake, client, tools):
    chatty(fake, thought("Hm.") + "```json")
    assert json.loads(ask(client, response_format=AS_JSON, tools=tools, stop="```").text) == {"answer": VALUE}


def test_a_json_answer_that_the_model_ends_early_does_not_look_finished(fake, client):
    fake.model = lambda asked: fake.encode('{"answer": "a' + END)
    assert ask(client, response_format=AS_JSON).finish == "length"


def test_a_call_to_another_tool_is_redirected_even_if_its_name_comes_last(fake, client):
    chatty(fake, '<tool_call>\n{"arguments": {"city": "x"}, "name": "get_weather"}\n</tool_call>')
    assert ask(client, tools=TOOLS, tool_choice=allowed("auto", "get_time")).calls == [("get_time", {"zone": VALUE})]


def test_beside_a_json_answer_a_call_goes_on(fake, client):
    chatty(fake, thought("Hm.") + call("get_time", zone="UTC"))
    answer = ask(client, response_format={"type": "json_object"}, tools=TOOLS)
    assert (answer.calls, answer.finish, len(fake.asked)) == ([("get_time", {"zone": "UTC"})], "tool_calls", 1)


def test_the_sdk_parses_a_json_answer(fake, client):
    class Verdict(pydantic.BaseModel):
        why: str

    chatty(fake)
    completion = client.openai.chat.completions.parse(model="fake", messages=HELLO, response_format=Verdict)
    assert completion.choices[0].message.parsed == Verdict(why=VALUE)


@pytest.mark.parametrize(
    "fields",
    [
        {"response_format": AS_JSON},
        {"structured_outputs": {"choice": ["yes", "no"]}},
        {"tools": TOOLS, "tool_choice": "required"},
        {"tools": [CLOCK], "tool_choice": "required"},
    ],
)
def test_an_ignored_constraint_is_an_error_that_names_the_flag(fake, client, fields):
    fake.model = lambda asked: fake.encode("the prose goes on" + END)
    assert "--reasoning-parser" in refusal(client, 502, **fields)["message"]


@pytest.mark.parametrize("fields", [{"response_format": AS_JSON}, {"tools": TOOLS, "tool_choice": "required"}])
def test_the_token_limit_holds_across_legs(fake, client, fields):
    for limit in range(1, 20):
        chatty(fake, thought("Hm.") + "Prose.")
        answer = ask(client, max_tokens=limit, **fields)
        assert answer.finish == "length"
        assert answer.usage["completion_tokens"] <= limit
        assert answer.text == "" or "response_format" in fields


@on_every_kind
@pytest.mark.parametrize(
    ("fields", "output"),
    [
        ({"response_format": AS_JSON}, '{"answer": "a 🦜"}'),
        ({"structured_outputs": {"choice": ["one two three", "no"]}}, "one two three"),
        ({"tools": [CLOCK], "tool_choice": "required"}, call("get_time", zone="a 🦜")),
    ],
)
def test_a_constrained_reply_outlives_its_replica_at_any_token(fake, client, fields, output):
    def model(asked):
        said = fake.said(asked).removeprefix(b"<think>\n\n</think>\n\n")
        return [token for byte in output.encode()[len(said) :] for token in byte_ids[byte]] + fake.encode(END)

    byte_ids = {byte: fake.vocabulary.ids_for(bytes([byte])) for byte in set(output.encode())}
    fake.model = model
    expected = ask(client, reasoning_effort="none", **fields)
    assert expected.text == output or expected.calls == [("get_time", {"zone": "a 🦜"})]
    for after in range(0, 20, 3):
        fake.faults = [Fault("cut", after)]
        answer = ask(client, reasoning_effort="none", **fields)
        assert (answer.text, answer.raw_calls, answer.finish) == (expected.text, expected.raw_calls, expected.finish)


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"tool_choice": "required"}, "tool_choice"),
        ({"tools": TOOLS, "tool_choice": named("other")}, "tool_choice"),
        ({"tools": TOOLS, "tool_choice": named("")}, "tool_choice"),
        ({"tools": [tool("a<|turn|>b")], "tool_choice": "required"}, "tools"),
        ({"response_format": {"type": "json_schema"}}, "response_format.json_schema"),
    ],
)
def test_what_cannot_be_forced_is_refused(client, fields, param):
    assert refusal(client, **fields)["param"] == param


@pytest.fixture(scope="module")
def every_format(tmp_path_factory):
    folder = write_folder(tmp_path_factory.mktemp("formats"), TEMPLATE.replace(END, STOP), MARKERS, STOP)
    with (
        FakeServer("vllm", folder, vocabulary_with(STOP, *MARKERS)) as fake,
        running_gateway(*(entry(fake, name=name, format=name) for name in FORMATS)) as client,
    ):
        yield fake, client


@pytest.mark.parametrize("name", FORMATS)
def test_every_format_can_be_forced(every_format, name):
    (fake, client), format = every_format, FORMATS[name]
    thinking = written(format.reasoning.open) + "Hm." + written(format.reasoning.close) if format.reasoning else ""
    chatty(fake, *[thinking + "Prose."] * bool(thinking), end=STOP)
    if format.calls.arguments != "json":  # only the start is forced, and the model has to go on from there
        whole, first = write_calls(format.calls, [("get_time", {"zone": VALUE})]), fake.model

        def model(asked):
            _, name_is_there, after = fake.said(asked).decode().partition("get_time")
            return fake.encode(whole.partition("get_time" + after)[2] + STOP) if name_is_there else first(asked)

        fake.model = model
    answer = ask(client, model=name, tools=TOOLS, tool_choice="required")
    assert (answer.reasoning, answer.text, answer.finish) == ("Hm." * bool(thinking), "", "tool_calls")
    assert answer.calls == [("get_time", {"zone": VALUE})]

    chatty(fake, *[thinking + "Prose."] * bool(thinking), end=STOP)
    answer = ask(client, model=name, response_format=AS_JSON)
    assert (answer.reasoning, json.loads(answer.text)) == ("Hm." * bool(thinking), {"answer": VALUE})
