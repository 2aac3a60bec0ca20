from datetime import datetime

import pytest
from jinja2.sandbox import SandboxedEnvironment

from tokenweir.model.template import ChatTemplate, Sandbox, TemplateRefusalError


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
    messages, options = [{"role": "system"}, {"role": "user", "parts": []}], ({"a": 1},)
    source = (
        "{% do messages.pop(0) %}{% do messages[0].update(role='x') %}{% do messages[0].parts.append(1) %}"
        "{% do options[0].clear() %}{{ messages }}{{ options }}"
    )
    assert render(source, messages=messages, options=options) == "[{'role': 'x', 'parts': [1]}]({},)"
    assert (messages, options) == ([{"role": "system"}, {"role": "user", "parts": []}], ({"a": 1},))


@pytest.mark.parametrize("value", ["{}", "[]", "''", "namespace()", "loop", "raise_exception"])
def test_pythons_insides_stay_out_of_reach(value):
    with pytest.raises(TemplateRefusalError, match="unsafe"):
        render("{% for _ in [1] %}{{ (" + value + ").__class__.__name__ }}{% endfor %}")


@pytest.mark.parametrize("value", ["{'a': 1, 'items': 2, '_b': 3}", "[1]", "'text'", "namespace(a=1, _b=2)", "loop"])
@pytest.mark.parametrize("name", ["a", "_b", "missing", "items", "pop", "index", "format", "_iterator", "__class__"])
def test_the_short_ways_give_jinjas_answers(value, name):
    source = "{% for _ in [1] %}{% set x = (" + f"{value}).{name}" + " %}{{ x is defined, x is number }}{% endfor %}"
    assert Sandbox().from_string(source).render() == SandboxedEnvironment().from_string(source).render()
