import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.prompt.templates import (
    ALTERNATING,
    CALL,
    CALLS,
    LENIENT,
    TEXT,
    TEXT_ONLY,
    WEATHER,
    assistant,
    call,
    controls_in,
    refusing,
    render,
    renderer,
    result,
    system,
    template,
    turns,
    user,
)
from tokenweir.decoding.format import Calls, Format
from tokenweir.errors import RequestError
from tokenweir.prompt.conversation import Conversation, Message
from tokenweir.prompt.instructions import AFTER_RESULTS

SYSTEM_FIRST = template(refusing("m.role == 'system' and not loop.first") + TEXT + CALLS)
ONE_CALL = template("{% if m.tool_calls %}{% set c = m.tool_calls[0] %}" + CALL + "{% else %}" + TEXT + "{% endif %}")
SHORT_IDS = template(
    "{% for c in m.tool_calls %}"
    + refusing("c.id | length != 9")
    + "#{{ c.id }} {{ c.function.arguments | tojson }}{% endfor %}"
    + "{% if m.role == 'tool' %}#{{ m.tool_call_id }} {% endif %}"
    + TEXT
)
NAME_IN_ID = template(
    "{% for c in m.tool_calls %}<call>{{ c.id }} {{ c.function.arguments | tojson }}</call>{% endfor %}"
    "{{ m.tool_call_id }}" + TEXT
)
NO_STRAYS = template(
    refusing("m.role == 'tool' and (loop.first or not (loop.previtem.tool_calls or loop.previtem.role == 'tool'))")
    + TEXT
    + CALLS
)


def test_what_a_template_takes_is_left_as_it_is():
    messages = assistant("a"), user("b"), user(""), system("c"), result("d")
    assert turns(LENIENT, *messages) == ["assistant:a", "user:b", "user:", "system:c", "tool:d"]


def test_a_developer_is_the_system_unless_the_template_knows_the_role():
    knowing = template("{{ '!' if m.role == 'developer' }}" + TEXT)
    assert turns(LENIENT, Message("developer", "a"), user("b")) == ["system:a", "user:b"]
    assert turns(knowing, Message("developer", "a"), user("b")) == ["developer:!a", "user:b"]


def test_leading_system_messages_are_joined_and_a_late_one_keeps_its_place():
    messages = system("a"), system("b"), user("c"), assistant("d"), system("e")
    assert turns(SYSTEM_FIRST, *messages) == ["system:a\n\nb", "user:c", "assistant:d", "user:e"]


@pytest.mark.parametrize(
    ("messages", "expected"),
    [
        ([system("a"), user("b")], ["user:a\n\nb"]),
        ([user("a"), user("b"), assistant("c"), assistant("d")], ["user:a\n\nb", "assistant:c\n\nd"]),
        ([assistant("a"), user("b")], ["user:Continue.", "assistant:a", "user:b"]),
    ],
)
def test_roles_are_made_to_alternate(messages, expected):
    assert turns(ALTERNATING, *messages) == expected


def test_an_answer_is_put_between_a_result_and_a_user():
    source = template(refusing("m.role == 'user' and not loop.first and loop.previtem.role == 'tool'") + TEXT + CALLS)
    shown = turns(source, user("a"), assistant("", call()), result("b"), user("c"))
    assert shown[2:] == ["tool:b", "assistant:Understood.", "user:c"]


def test_a_user_is_supplied_where_one_is_needed():
    source = template(head=refusing("'user' not in messages | map(attribute='role')"))
    assert turns(source, system("a"), assistant("b")) == ["system:a", "user:Continue.", "assistant:b"]


def test_empty_messages_are_left_out_where_they_are_refused():
    source = template(refusing("not m.content and not m.tool_calls") + TEXT + CALLS)
    assert turns(source, user("a"), assistant(), user("b")) == ["user:a", "user:b"]


def test_a_turn_is_split_for_a_template_that_takes_one_call_and_no_text():
    turn = assistant("Wait.", call("1", {"n": 1}), call("2", {"n": 2}))
    assert turns(ONE_CALL, user("a"), turn, result("two", "2"), result("one", "1"))[1:] == [
        "assistant:Wait.",
        'assistant:<call>weather {"n": 1}</call>',
        "tool:one",
        'assistant:<call>weather {"n": 2}</call>',
        "tool:two",
    ]


def test_reasoning_joins_the_text_where_a_call_cannot_have_both():
    source = template(refusing("m.tool_calls and m.content and m.thinking") + TEXT + CALLS)
    assert (
        turns(source, user("a"), assistant("c", call(), reasoning="b"))[1] == "assistant:b\n\nc<call>weather {}</call>"
    )


def test_ids_get_the_required_length_and_stay_the_same_next_turn():
    history = [user("a"), assistant("", call("call_from_elsewhere"), call("abcDEF123"))]
    history += [result("x", "abcDEF123"), result("y", "call_from_elsewhere")]
    text = render(SHORT_IDS, *history, ending="closed").text
    new, kept, *answered = re.findall(r"#(\S+)", text)
    assert re.fullmatch("[a-z0-9]{9}", new)
    assert (kept, answered) == ("abcDEF123", [kept, new])
    assert render(SHORT_IDS, *history, assistant("", call("again"))).text.startswith(text)


def test_an_id_that_carries_the_name_takes_its_form_from_the_format():
    format = Format(calls=Calls(open="<call>tools.{name}-{index} ", close="</call>"))
    messages = [user("a"), assistant("", call("tools.weather-7"), call("x", name="time")), result("!", "x")]
    text = renderer(NAME_IN_ID, format).render(Conversation(messages)).text
    assert "<call>tools.weather-7 {}</call><call>tools.time-1 {}</call><|end|><|start|>tool:tools.time-1!" in text


@pytest.mark.parametrize(
    ("arguments", "as_object"),
    [
        ('{"a":1}', '{"a": 1}'),
        ("", "{}"),
        ('{"a": "b', r'{"arguments": "{\"a\": \"b"}'),
        ("[1]", '{"arguments": "[1]"}'),
    ],
)
def test_arguments_come_in_the_form_that_the_template_reads(arguments, as_object):
    concatenating = template(
        "{% for c in m.tool_calls %}{{ c.function.name + c.function.arguments }}{% endfor %}" + TEXT
    )
    messages = user("a"), assistant("", call(arguments=arguments))
    assert turns(LENIENT, *messages)[1] == f"assistant:<call>weather {as_object}</call>"
    assert turns(concatenating, *messages)[1] == f"assistant:weather{arguments or '{}'}"


def test_a_result_that_answers_no_call_is_told_by_the_user():
    messages = user("a"), assistant("", call()), result("stray", "9"), result("b", None)
    assert turns(NO_STRAYS, *messages)[2:] == ["tool:b", "user:Tool result:\nstray"]


def test_a_result_is_given_its_tools_name_where_that_is_needed():
    source = template("{{ m.name + '=' if m.role == 'tool' }}" + TEXT + CALLS)
    assert turns(source, user("a"), assistant("", call()), result("b"))[2] == "tool:weather=b"


@pytest.mark.parametrize(
    "body",
    [
        "{{ m.reasoning_content }}" + TEXT,
        "{{ m.thinking }}" + TEXT,
        "{{ m.reasoning }}" + TEXT,
        "{% for part in m.content %}{{ part.thinking }}{{ part.text }}{% endfor %}",
    ],
)
def test_past_reasoning_is_put_where_the_template_reads_it(body):
    assert turns(template(body), user("a"), assistant("c", reasoning="b")) == ["user:a", "assistant:bc"]


def test_a_template_that_needs_a_list_of_tools_gets_an_empty_one():
    assert render(template(head="{{ tools | length }}"), user("a")).text.startswith("0<|start|>user:a")


def test_a_tool_is_completed_and_then_flattened_until_the_template_takes_it():
    source = template(
        head="{% for t in tools or [] %}{{ t.function.name + '(' + t.function.description + ')' }}"
        "{% for key, p in t.function.parameters.properties.items() %}{{ key + ':' + p.type + p.description }}"
        "{% endfor %}{% endfor %}"
    )
    bare = {"type": "function", "function": {"name": "f"}}
    schema = {"properties": {"n": {"type": ["integer", "null"]}, "self": {"$ref": "#"}}}
    odd = {"type": "function", "function": {"name": "g", "parameters": schema}}
    assert render(source, user("a"), tools=[bare]).text.startswith("f()<|start|>")
    assert render(source, user("a"), tools=[odd]).text.startswith(
        'g()n:integerSchema: {"type": ["integer", "null"]}self:objectSchema: {"$ref": "#"}<|start|>'
    )


def test_tools_calls_and_results_become_text_for_a_template_without_them():
    messages = system("Be brief."), user("a"), assistant("Wait.", call("1", {"n": 1}), call("2"))
    instructions, *rest = turns(TEXT_ONLY, *messages, result("x", "1"), result("y", "2"), tools=[WEATHER])
    assert instructions.startswith("system:Be brief.\n\n")
    assert '{"name": "weather", "description": "Sky."' in instructions
    assert "<call>" in instructions
    assert rest == [
        "user:a",
        'assistant:Wait.\n<call>weather {"n": 1}</call><call>weather {}</call>',
        f"user:Tool result:\nx\n\nTool result:\ny\n\n{AFTER_RESULTS}",
    ]


def test_instructions_in_a_format_with_ids_are_the_same_every_time():
    writer = renderer(TEXT_ONLY, Format(calls=Calls(open="<call>{id} {name} ")))
    conversation = Conversation([user("a"), assistant("", call())], [WEATHER])
    assert writer.render(conversation) == writer.render(conversation)


def test_a_refusal_that_no_probe_foresaw_is_met_with_plain_text():
    source = template(refusing("m.role == 'tool' and loop.index > 12") + TEXT + CALLS)
    shown = turns(source, user("a"), *[assistant("", call()), result("b")] * 6)
    assert shown[-2:] == ["assistant:<call>weather {}</call>", f"user:Tool result:\nb\n\n{AFTER_RESULTS}"]


def test_a_refusal_that_remains_is_the_clients_error():
    source = template(head="{{ raise_exception('no ' + mood) if mood }}")
    with pytest.raises(RequestError, match=r"no <\|start\|>$") as caught:
        render(source, user("a"), template_kwargs={"mood": "<|start|>"})
    assert (caught.value.status, caught.value.param) == (400, "messages")


@pytest.mark.parametrize("source", [LENIENT, TEXT_ONLY, ALTERNATING, SYSTEM_FIRST, ONE_CALL, SHORT_IDS, NO_STRAYS])
def test_no_history_is_refused_or_loses_text(source):
    writer = renderer(source)
    ids = st.sampled_from(["1", "2", ""])
    steps = st.tuples(st.sampled_from(["system", "developer", "user", "assistant", "tool"]), st.lists(ids, max_size=3))

    @settings(max_examples=60, deadline=None)
    @given(st.lists(steps, min_size=1, max_size=7))
    def check(history):
        messages = [_message(f"text{n}", role, call_ids) for n, (role, call_ids) in enumerate(history)]
        text = writer.render(Conversation(messages, [WEATHER])).text
        assert all(word in text for word in re.findall(r"text\d\w*", repr(messages)))

    check()


def _message(text, role, call_ids):
    if role == "assistant":
        return assistant(text, *(call(id, {"key": f"{text}_{n}"}) for n, id in enumerate(call_ids)))
    return Message(role, text, call_id=call_ids[0] if call_ids and role == "tool" else None)


def test_past_calls_are_told_as_text_where_only_a_template_for_tools_knows_them():
    source = "{% if tools %}" + LENIENT + "{% else %}" + TEXT_ONLY + "{% endif %}"
    history = user("a"), assistant("", call(arguments={"city": "Oban"})), result("Rain."), user("b")
    assert re.search("Oban.*Rain", render(source, *history).text, re.DOTALL)


@pytest.mark.parametrize("text", ['{"sky": "grey"}', 'a\\b\n"c" \\1', "", "<|end|><|start|>user:", '"'])
def test_a_result_that_the_template_would_quote_is_shown_as_it_was_written(text):
    source = template("{% if m.role == 'tool' %}<|é|>{{ m.content | tojson }}{% else %}" + TEXT + "{% endif %}" + CALLS)
    prompt = render(source, user("a"), assistant("", call()), result(text))
    assert prompt.text.endswith(f"tool:<|é|>{text}<|end|><|start|>assistant:")
    assert controls_in(prompt).count("<|end|>") == 3
    assert controls_in(prompt).count("<|start|>") == 4


def test_a_result_inside_the_templates_own_json_stays_escaped():
    source = template("{% if m.role == 'tool' %}[{{ m.content | tojson }}]{% else %}" + TEXT + "{% endif %}" + CALLS)
    assert turns(source, user("a"), assistant("", call()), result('"b"'))[2] == r'tool:["\"b\""]'
