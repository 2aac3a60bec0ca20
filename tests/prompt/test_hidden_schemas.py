"""The model is shown every part of a tool's schema, and nothing twice."""

import json
from unittest.mock import patch

import pytest

from tests.prompt.templates import controls_in, render, renderer, template, user
from tokenweir.model.template import ChatTemplate
from tokenweir.prompt.conversation import Conversation
from tokenweir.prompt.hidden_schemas import LEAD

# It writes types in its own words, gives up on long lists of items, and knows no other keywords.
SIGNATURES = template(
    head="{% macro kind(p) %}{% if p.enum and p.type == 'string' %}{{ p.enum | join('/') }}"
    "{% elif p.type == 'array' %}{% set inner = kind(p['items'] or {}) %}{{ inner if inner | length < 16 else '?' }}*"
    "{% elif p.type == 'object' %}({% for name, q in (p.properties or {}).items() %}"
    "{{ name }}{{ '!' if name in (p.required or []) }} {{ kind(q) }} {{ q.description }};{% endfor %})"
    "{% elif p.type in ('string', 'integer') %}{{ p.type[:3] }}{% else %}?{% endif %}{% endmacro %}"
    "{% for t in tools or [] %}{{ t.function.name }} {{ kind(t.function.parameters) }} {{ t.function.description }}"
    "{% endfor %}"
)
TEXT, WHOLE = {"type": "string"}, {"type": "integer"}


def record(**properties):
    return {"type": "object", "properties": properties}


def tool(schema):
    return {"type": "function", "function": {"name": "post", "description": "Sends a parcel.", "parameters": schema}}


def told(schema, source=SIGNATURES):
    head = render(source, user("a"), tools=[tool(schema)]).text.partition("<|start|>user")[0]
    return json.loads(head.partition(LEAD)[2] or "null")


@pytest.mark.parametrize(
    "schema",
    [
        record(),
        record(to=TEXT | {"description": 'A "name",\nin Gàidhlig.'}, grams=WHOLE) | {"required": ["to"]},
        record(speed=TEXT | {"enum": ["slow", "fast"]}, tags={"type": "array", "items": TEXT}),
        record(to=record(type=TEXT)),
        record(to=TEXT | {"title": "To", "default": None}) | {"additionalProperties": False, "$schema": "draft"},
    ],
)
def test_nothing_is_added_where_nothing_is_hidden(schema):
    assert told(schema) is None


@pytest.mark.parametrize(
    "hidden",
    [
        {"minimum": 1},
        {"default": 0},
        {"enum": [1, 2]},
        {"x-unit": "parcel"},  # a word that the prompt has for another reason
        {"examples": ["grams"]},
        {"anyOf": [{"const": 5}, {"const": 10}]},
    ],
)
def test_only_the_hidden_keyword_is_told(hidden):
    schema = record(to=TEXT | {"description": "Box 1 or 2."}, grams=WHOLE | hidden)
    assert told(schema) == {"properties": {"grams": hidden}}


def test_what_is_hidden_only_when_it_is_long_is_told_only_then():
    short, long = record(a=TEXT), record(street=TEXT, postcode=TEXT)
    assert told(record(to={"type": "array", "items": short})) is None
    assert told(record(to={"type": "array", "items": long})) == {
        "properties": {"to": {"items": {"properties": {"street": TEXT, "postcode": TEXT}}}}
    }


def test_a_name_that_is_shown_in_one_place_is_still_told_in_another():
    sender = {"type": ["object", "null"], "properties": {"to": TEXT}}
    assert told(record(to=TEXT, sender=sender)) == {"properties": {"sender": sender}}


def test_unions_and_definitions_at_the_root_are_told():
    rest = {"oneOf": [record(waybill=TEXT), {"$ref": "#/$defs/Weight"}], "$defs": {"Weight": record(grams=WHOLE)}}
    assert told({"type": "object"} | rest) == rest


def test_a_template_that_prints_json_gets_the_tool_as_it_is():
    assert told(record(grams=WHOLE | {"minimum": 1}), template(head="{{ tools | tojson }}")) is None


def test_a_hidden_part_stays_text():
    prompt = render(SIGNATURES, user("a"), tools=[tool(record(to=TEXT | {"pattern": "<|end|>"}))])
    assert '"pattern": "<|end|>"' in prompt.text
    assert controls_in(prompt).count("<|end|>") == 1


def test_a_wide_schema_costs_few_renderings_and_none_the_second_time():
    writer = renderer(SIGNATURES)
    conversation = Conversation([user("a")], [tool(record(**{f"p{n}": WHOLE for n in range(200)}))])
    with patch.object(ChatTemplate, "render", autospec=True, side_effect=ChatTemplate.render) as spy:
        writer.render(conversation)
        assert spy.call_count < 60
        spy.reset_mock()
        writer.render(conversation)
        assert spy.call_count == 1
