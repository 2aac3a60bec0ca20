import json
from datetime import datetime

import pytest
from jinja2.sandbox import SandboxedEnvironment

from tokenweir.decoding.events import ToolCall
from tokenweir.model.template import ChatTemplate, Sandbox, TemplateRefusalError
from tokenweir.prompt.conversation import Message
from tokenweir.prompt.message_format import MessageFormat


def render(source, **variables):
    return ChatTemplate(source, {"bos_token": "<s>"}).render(**variables)


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("{{ bos_token }}{{ tools }}{{ documents }}{{ unknown }}", "<s>NoneNone"),
        ("  {% if true %}\na\n  {% endif %}\nb", "a\nb"),
        ("{{ {'z': '<é>', 'a': 1} | tojson }}", '{"z": "<é>", "a": 1}'),
        ("{{ {'z': 1, 'a': 2} | tojson(separators=(',', ':'), sort_keys=true) }}", '{"a":2,"z":1}'),
        ("{% for n in [1, 2] %}{{ n }}{% break %}{% endfor %}", "1"),
        ("{% generation %}a{% endgeneration %}", "a"),
        (
            "{% set ids = [] %}{% set _ = ids.append(1) %}{% do ids.extend([2, 3]) %}{{ ids.pop(0) }}{{ ids }}",
            "1[2, 3]",
        ),
    ],
)
def test_conventions(source, expected):
    template = ChatTemplate(source, {"bos_token": "<s>"})
    assert [template.render(), template.render()] == [expected, expected]


def test_the_date():
    assert render("{{ strftime_now('%Y') }}") == str(datetime.now().year)


def test_a_template_may_refuse():
    with pytest.raises(TemplateRefusalError, match="roles must alternate") as caught:
        render("{{ raise_exception('roles must alternate') }}")
    assert caught.value.status == 400


def test_a_template_changes_only_its_own_copy():
    tools, options = [{"name": "a"}, {"name": "b", "required": []}], ({"a": 1},)
    source = (
        "{% do tools.pop(0) %}{% do tools[0].update(name='x') %}{% do tools[0].required.append(1) %}"
        "{% do options[0].clear() %}{{ tools }}{{ options }}"
    )
    assert render(source, tools=tools, options=options) == "[{'name': 'x', 'required': [1]}]({},)"
    assert (tools, options) == ([{"name": "a"}, {"name": "b", "required": []}], ({"a": 1},))


def test_a_template_that_uses_up_its_messages_leaves_the_conversation_whole():
    messages = [Message("user", "Hi"), Message("assistant", calls=[ToolCall("call_1", "add", '{"a": 1}')])]
    source = "{{ messages.pop().tool_calls[0].function.arguments.pop('a') }}{{ messages[0].pop('content') }}"
    assert [render(source, **MessageFormat(arguments="object").variables(messages, [])) for _ in range(2)] == [
        "1Hi",
        "1Hi",
    ]


@pytest.mark.parametrize("value", ["{}", "[]", "''", "namespace()", "loop", "raise_exception"])
def test_pythons_insides_stay_out_of_reach(value):
    with pytest.raises(TemplateRefusalError, match="unsafe"):
        render("{% for _ in [1] %}{{ (" + value + ").__class__.__name__ }}{% endfor %}")


@pytest.mark.parametrize("value", ["{'a': 1, 'items': 2, '_b': 3}", "[1]", "'text'", "namespace(a=1, _b=2)", "loop"])
@pytest.mark.parametrize("name", ["a", "_b", "missing", "items", "pop", "index", "format", "_iterator", "__class__"])
def test_the_short_ways_give_jinjas_answers(value, name):
    source = "{% for _ in [1] %}{% set x = (" + f"{value}).{name}" + " %}{{ x is defined, x is number }}{% endfor %}"
    assert Sandbox().from_string(source).render() == SandboxedEnvironment().from_string(source).render()


@pytest.mark.parametrize(
    "source",
    [
        "{% set d = {'a': {'b': 1}, 'items': 2} %}{{ d['a']['b'], d['items'], d['no'] is defined }}",
        "{% macro m(a, b='B') %}{{ a }}{{ b }}{% endmacro %}{{ m(1, 2), m(1), m(b=3), m() }}",
        "{% macro m(a) %}{{ a, varargs, kwargs }}{% endmacro %}{{ m(1), m(1, 2, c=3) }}",
        "{% macro m(a) %}{{ a }}{{ caller() }}{% endmacro %}{% call m(1) %}2{% endcall %}",
        "{% autoescape true %}{% macro m(a) %}<{{ a }}>{% endmacro %}{{ m('&') }}{% endautoescape %}",
        "{% for n in [{'a': 1}, {}] if n.a %}{% set s = namespace({'x': 1}, y=n.a) %}{{ s.x, s.y }}{% endfor %}",
    ],
)
def test_keys_macros_and_namespaces_work_as_in_jinja(source):
    assert render(source) == SandboxedEnvironment().from_string(source).render()


def test_json_is_written_as_python_writes_it():
    value = {"é🌊\n": [1e16, 0.00001, float("inf"), 10**30, None, True, (1,), {}], 1: '"\x7f\x1f'}
    assert render("{{ value | tojson }}", value=value) == json.dumps(value, ensure_ascii=False)
