"""Awkward schemas: a valid call is never mended, an invalid one is, and neither costs much."""

import json
import time
import tracemalloc

import jsonschema_rs
import pytest

from tests.generation.test_checked_output import CLOSE, OPEN, saying, tools
from tests.support.offline import play
from tokenweir.checking.schema import Schema


def holding(part, **more):
    return {"properties": {"a": part}, "required": ["a"], **more}


def call(value):
    return OPEN + json.dumps({"a": value}, ensure_ascii=False) + CLOSE


def reference(name):
    return {"$ref": f"#/$defs/{name}"}


NOT_BLANK = r"^(?!\s*$).+"
LOSSY = {"$defs": {"lossy": {"$ref": "https://schemas.example/a.json"}}}


@pytest.mark.parametrize(
    ("parameters", "value"),
    [
        pytest.param(holding({"pattern": NOT_BLANK}), "word " * 500, id="long, looks ahead"),
        pytest.param(holding({"pattern": "^((?!foo).)*$"}), "word " * 500, id="long, looks ahead in a loop"),
        pytest.param(holding({"not": {"pattern": "(?<!x)foo"}}), "word " * 500, id="long, negated"),
        (holding({"pattern": r"^\w{1,64}$"}), "José北京"),
        (holding({"pattern": r"^[\w -]+$"}), "Zoë Ångström-Ó"),
        (holding({"pattern": r"^[^\W\d]+$"}), "Ελλάδα"),
        (holding({"pattern": r"^(?!_)\w+$"}), "café"),
        (holding({"pattern": r"^\d+$"}), "٣٤"),
        (holding({"pattern": r"^caf\b"}), "café"),
        (holding({"pattern": r"^.+$"}), "a\rb"),
        (holding({"not": {"pattern": r"\W"}}), "café"),
        (holding({"patternProperties": {r"^\w+$": {}}, "additionalProperties": False}), {"café": 1}),
        (holding({"$ref": "#/nowhere", "unevaluatedProperties": False}), {"b": 1}),
        (holding({**reference("lossy"), "unevaluatedProperties": False}, **LOSSY), {"b": 1}),
        (holding({"not": reference("lossy")}, **LOSSY), 1),
        (holding({"oneOf": [reference("lossy"), {"type": "integer"}]}, **LOSSY), 1),
        ({"properties": {"a": {"$ref": "#"}}}, False),
    ],
)
def test_a_valid_call_is_never_mended(parameters, value):
    played = play("hermes", saying(call(value)), tools=tools(parameters))
    assert played.calls == [("book", {"a": value})]
    assert len(played.legs) == 1


@pytest.mark.parametrize(
    ("part", "value"),
    [
        pytest.param({"pattern": NOT_BLANK}, " " * 2500, id="long and blank"),
        ({"pattern": r"^\w+$"}, "café→"),
        ({"pattern": r"^[a-z]+$"}, "café"),
        ({"pattern": r"^[^\W\d]+$"}, "é1"),
        ({"pattern": r"^\d+$"}, "é"),
        ({"items": [{"type": "string"}], "unevaluatedItems": False}, ["a", 1]),
    ],
)
def test_a_value_that_no_validator_takes_is_mended(part, value):
    parameters = holding({"anyOf": [part | {"type": ["string", "array"]}, {"type": "null"}]})
    played = play("hermes", saying(call(value), "null", "}" + CLOSE), tools=tools(parameters))
    assert played.calls == [("book", {"a": None})]


def test_a_pattern_that_would_take_too_long_is_reported():
    played = play("hermes", saying(call("a" * 2500)), tools=tools(holding({"pattern": "(?!x)a.*b"})))
    assert played.job.requirements.unenforced == {"pattern"}


def test_a_key_that_comes_twice_is_mended():
    parameters = holding({"type": "string"}, additionalProperties=False)
    played = play("hermes", saying(OPEN + '{"a": "x", "a": "y"}' + CLOSE, ""), tools=tools(parameters))
    assert played.turn.calls[0].arguments == '{"a": "x"}'
    assert [mend.reason for mend in played.mends] == ["'a' is there twice"]


def test_a_key_that_comes_twice_in_a_value_that_is_judged_whole_is_mended():
    model = saying(OPEN + '{"a": {"b": 1, "b": 2}}' + CLOSE, '{"b": 2}', "}" + CLOSE)
    played = play("hermes", model, tools=tools(holding({"type": "object", "minProperties": 1})))
    assert played.turn.calls[0].arguments == '{"a": {"b": 2}}'


def test_the_reason_for_a_mend_names_the_cause_inside_a_value():
    parameters = holding({"type": "array", "uniqueItems": True, "items": {"maximum": 3}})
    played = play("hermes", saying(call([1, 9]), "[1]", "}" + CLOSE), tools=tools(parameters))
    assert [mend.reason for mend in played.mends] == ["9 is greater than the maximum of 3"]


def test_one_wrong_leaf_in_a_recursive_union_takes_little_memory():
    union = {"anyOf": [reference(name) for name in "wxyz"]}
    branches = {name: {"type": "object", "properties": {"op": {"const": name}, "of": union}} for name in "wxyz"}
    value = "wrong"
    for _ in range(7):
        value = {"op": "w", "of": value}
    tracemalloc.start()
    complaint = Schema({**union, "$defs": branches}).root.complaint(value)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert complaint
    assert peak < 1 << 20


def test_references_that_go_round_in_a_circle_are_cut_and_reported():
    circle = {f"d{n}": {"anyOf": [reference(f"d{n + 1}")] * 2} for n in range(22)}
    circle["d22"] = {"allOf": [reference("d0"), {"type": "null"}]}
    schema = Schema({**reference("d0"), "$defs": circle})
    assert schema.unenforced == {"$ref"}
    assert not schema.root.accepts("a")


@pytest.fixture
def compiled(monkeypatch):
    """The schemas that the library is asked to compile."""
    schemas = []
    compile_schema = jsonschema_rs.Draft202012Validator

    def recording(schema, **options):
        schemas.append(schema)
        return compile_schema(schema, **options)

    monkeypatch.setattr(jsonschema_rs, "Draft202012Validator", recording)
    return schemas


def test_definitions_are_compiled_once(compiled):
    names = [f"f{n}" for n in range(30)]
    parameters = {"properties": {name: reference(name) for name in names}}
    parameters["$defs"] = {name: {"type": "integer"} for name in names}
    play("hermes", saying(OPEN + json.dumps(dict.fromkeys(names, 1)) + CLOSE), tools=tools(parameters))
    assert sum("$defs" in schema for schema in compiled) == 1


def test_costly_patterns_are_not_compiled_before_a_value_needs_them(compiled, monkeypatch):
    monkeypatch.setattr(time, "thread_time", lambda: 0.01 * len(compiled))
    parameters = {"properties": {f"f{n}": {"pattern": f"^a{{{n}}}$"} for n in range(100)}}
    played = play("hermes", saying("No call."), tools=tools(parameters))
    assert len(compiled) == 1
    assert played.job.requirements.unenforced == set()


def test_a_strict_call_takes_the_plain_reading_and_asks_again_only_without_one():
    parameters = holding({"type": "integer", "maximum": 12})
    read = play("hermes", saying(call("12")), tools=tools(parameters))
    assert read.calls == [("book", {"a": 12})]
    assert len(read.legs) == 1
    asked = play("hermes", saying(call("40"), "[4]", "}", ""), tools=tools(parameters))
    assert asked.calls == [("book", {"a": 4})]


def test_a_mend_goes_on_from_what_was_read_plainly():
    parameters = {"properties": {"a": {"type": "integer"}, "b": {"type": "integer"}, "c": {"enum": ["x"]}}}
    model = saying(OPEN + '{"a": null, "b": "2", "c": "y"}' + CLOSE, '"x"', "}" + CLOSE)
    played = play("hermes", model, tools=tools(parameters))
    assert played.turn.calls[0].arguments == '{"b": 2, "c": "x"}'
    assert [mend.kind for mend in played.mends] == ["reading", "reading", "value"]
