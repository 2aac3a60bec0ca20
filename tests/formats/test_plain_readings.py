"""Plain readings: a value that breaks its schema only by its spelling is respelled, and no other."""

import json
import random

import msgspec
import pytest
from jsonschema import Draft202012Validator

from tests.formats.reading import reader
from tokenweir.decoding.arguments.schema import ToolSchemas
from tokenweir.decoding.decoder import DecoderSettings, DecoderSetup
from tokenweir.decoding.events import CallArguments, fold
from tokenweir.decoding.readings import MAX_HELD, ValueReader
from tokenweir.formats.definitions import builtin_formats

FORMATS = [name for name, format in builtin_formats().items() if format.calls]
TEXT, WHOLE, NUMBER, TRUTH, NULL = ({"type": name} for name in ("string", "integer", "number", "boolean", "null"))
GLAZE = {"type": "string", "enum": ["matte", "Gloss"]}
OPEN, CLOSE = '<tool_call>\n{"name": "fire", "arguments": ', "}\n</tool_call>"


def list_of(item):
    return {"type": "array", "items": item}


def either(*branches):
    return {"anyOf": list(branches)}


def record(**properties):
    return {"type": "object", "properties": properties, "required": list(properties)}


def optional(**properties):
    return {"type": "object", "properties": properties}


def tools(parameters):
    return [{"type": "function", "function": {"name": "fire", "parameters": parameters}}]


def decode(parameters, output, format="hermes", **options):
    """The arguments' text and the decoder. Events and readings have to be the same however the ids are batched."""
    model = reader(format)
    ids = model.encode(output)
    events, decoder = model.events([ids], tools=tools(parameters), **options)
    for size in (1, 3):
        batches = [ids[start : start + size] for start in range(0, len(ids), size)]
        other_events, other = model.events(batches, tools=tools(parameters), **options)
        assert other_events == events
        assert other.readings == decoder.readings
    (call,) = fold(events).calls
    return call.arguments, decoder


def read_json(parameters, arguments, **options):
    return decode(parameters, OPEN + arguments + CLOSE, **options)[0]


def read_tags(parameters, **raw):
    tags = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in raw.items())
    return decode(parameters, f"<tool_call>\n<function=fire>\n{tags}</function>\n</tool_call>", "qwen3-coder")[0]


@pytest.mark.parametrize(
    ("part", "written", "read", "kinds"),
    [
        (WHOLE, '"12"', "12", ["quoted"]),
        (WHOLE, '" 12.0 "', "12", ["quoted"]),
        ({"type": "INT"}, '"12"', "12", ["quoted"]),
        (NUMBER, '"0.10000000000000000001"', "0.10000000000000000001", ["quoted"]),
        (TRUTH, '"False"', "false", ["quoted"]),
        (either(WHOLE, NULL), '"None"', "null", ["quoted"]),
        (either(WHOLE, NULL), '""', "null", ["blank"]),
        (either(WHOLE, {"const": "auto"}), '"123456789"', "123456789", ["quoted"]),
        (either(WHOLE, TEXT | {"pattern": "^[a-z]+$"}), '"12"', "12", ["quoted"]),
        (list_of(TEXT), r'"[\"a\"]"', '["a"]', ["quoted"]),
        (list_of(TEXT), r'''"['it\\'s', '\"b\",]',]"''', r"""["it's", "\"b\",]"]""", ["quoted"]),
        (list_of(NUMBER), '"(1.50, .5)"', "[1.50, 0.5]", ["quoted"]),
        (list_of(WHOLE), "\"['1', 2]\"", "[1, 2]", ["quoted", "quoted"]),
        (list_of(WHOLE), '[1, "2"]', "[1, 2]", ["quoted"]),
        (record(on=TRUTH), "\"{'on': True}\"", '{"on": true}', ["quoted"]),
        (list_of(TEXT), '"top"', '["top"]', ["one_item"]),
        (list_of(TEXT), '"12"', '["12"]', ["one_item"]),
        (list_of(WHOLE), "12", "[12]", ["one_item"]),
        (list_of(GLAZE), '"Matte"', '["matte"]', ["one_item", "case"]),
        (list_of(record(n=TEXT)), '{"n": "}"}', '[{"n": "}"}]', ["one_item"]),
        (GLAZE, '"gloss"', '"Gloss"', ["case"]),
        ({"enum": ["école"]}, r'"\u00c9COLE"', '"école"', ["case"]),
        ({"patternProperties": {"^n": WHOLE}}, '{"n1": "1", "m": "1"}', '{"n1": 1, "m": "1"}', ["quoted"]),
    ],
)
def test_a_value_gets_its_one_plain_reading(part, written, read, kinds):
    arguments, decoder = decode(record(a=part), f'{OPEN}{{"a": {written}}}{CLOSE}')
    assert arguments == f'{{"a": {read}}}'
    assert [reading.kind for reading in decoder.readings] == kinds


@pytest.mark.parametrize(
    ("part", "written"),
    [
        (either(WHOLE, TEXT), '"12"'),
        (either(WHOLE, TEXT | {"maxLength": 5}), '"12"'),
        ({}, '"true"'),
        ({"items": TEXT}, '"top"'),
        ({"enum": ["red", "RED"]}, '"RED"'),
        ({"enum": ["red", "RED"]}, '"Red"'),
        ({"enum": ["TRUE", True]}, '"true"'),
        (WHOLE, '"12.5"'),
        (WHOLE, '"007"'),
        (WHOLE, '"12 kg"'),
        (WHOLE, '"1,200"'),
        (WHOLE | {"maximum": 12}, '"40"'),
        (NUMBER, '"NaN"'),
        (either(NUMBER, NULL), '"1e999"'),
        (TRUTH, '"yes"'),
        (TRUTH, "1"),
        (TEXT, "12"),
        (WHOLE, "null"),
        (WHOLE, '""'),
        (list_of(TEXT), '"[a, b]"'),
        (list_of(TEXT), '""'),
        (list_of(TEXT), r'"[\"\\ud800\"]"'),
        (list_of(TEXT) | {"minItems": 2}, '"top"'),
        (list_of(WHOLE), '"top"'),
        (list_of({"$ref": "#/properties/a"}), "1"),
    ],
)
def test_a_valid_value_and_one_with_no_single_reading_stay_as_written(part, written):
    assert read_json(record(a=part), f'{{"a": {written}}}') == f'{{"a": {written}}}'


@pytest.mark.parametrize(
    ("written", "read"),
    [
        ('{"a": null}', "{}"),
        ('{"a": null, "b": 1}', '{"b": 1}'),
        ('{"b": 1, "a": " "}', '{"b": 1}'),
        ('{"a": "", "b": null, "c": "", "d": null}', '{"c": ""}'),
        ('{"b": 1, "d": "", "other": null}', '{"b": 1, "other": null}'),
        ('{"e": {"a": null}, "b": 1}', '{"e": {}, "b": 1}'),
    ],
)
def test_nothing_for_an_optional_key_leaves_it_out(written, read):
    assert read_json(optional(a=WHOLE, b=WHOLE, c=TEXT, d=GLAZE, e=optional(a=TEXT)), written) == read


@pytest.mark.parametrize(
    ("parameters", "written", "read"),
    [
        (optional(), '{"": {}}', "{}"),
        (optional(), '{"": ""}', "{}"),
        (optional(), '{"": 1}', '{"": 1}'),
        (optional(), '{"a": {}}', '{"a": {}}'),
        ({"type": "object"}, '{"": {}}', '{"": {}}'),
        (optional() | {"additionalProperties": TEXT}, '{"": ""}', '{"": ""}'),
    ],
)
def test_an_empty_member_for_a_tool_with_no_parameters_is_left_out(parameters, written, read):
    assert read_json(parameters, written) == read


BY_FIELD = {"oneOf": [record(field={"const": "berth"}, value=TEXT), record(field={"const": "seats"}, value=WHOLE)]}


@pytest.mark.parametrize(("field", "value"), [("berth", "214"), ("seats", 214)])
def test_a_constant_settles_the_branch_for_quoted_and_raw_values(field, value):
    meant = {"field": field, "value": value}
    assert json.loads(read_json(BY_FIELD, json.dumps({"field": field, "value": "214"}))) == meant
    assert json.loads(read_tags(BY_FIELD, field=field, value="214")) == meant


@pytest.mark.parametrize(
    ("part", "raw", "read"),
    [
        (either(TEXT | {"enum": ["None", "Full"]}, NULL), "None", '"None"'),
        (either(TEXT, NULL), "None", "null"),
        (TEXT | either(TEXT, NULL), "null", '"null"'),
        (either(TEXT, NUMBER), "2.10", '"2.10"'),
        (either(TEXT, NUMBER), "2.1", "2.1"),
        (either(TEXT, WHOLE), "2.5", '"2.5"'),
        (either(TEXT, WHOLE | {"maximum": 99}), "94110", '"94110"'),
        (either(GLAZE, NUMBER), "2.10", "2.10"),
        ({"pattern": "^[0-9.]+$"}, "3.0", '"3.0"'),
        (list_of(TEXT), "94110", '["94110"]'),
        (list_of(WHOLE), "94110", "[94110]"),
        (TRUTH, "TRUE", "true"),
    ],
)
def test_a_raw_value_is_what_its_schema_allows(part, raw, read):
    assert read_tags(record(a=part), a=raw) == f'{{"a": {read}}}'


def test_a_blank_tag_that_cannot_be_a_string_is_left_out():
    assert read_tags(optional(port=TEXT, seats=WHOLE), port="Oban", seats="") == '{"port": "Oban"}'


@pytest.mark.parametrize("part", [TEXT, TEXT | {"minLength": 1}, either(TEXT | {"maxLength": 99}, WHOLE), {}])
def test_a_string_that_the_schema_allows_streams(part):
    model = reader("hermes")
    decoder = model.decoder(tools=tools(optional(a=part)))
    events = decoder.feed(model.encode(OPEN + '{"a": "O'))
    assert fold(events).calls[0].arguments == '{"a": "O'
    (event,) = decoder.feed(model.encode("b"))
    assert isinstance(event, CallArguments)
    assert event.text == "b"


@pytest.mark.parametrize("start", ['{"a": "12', '{"a": 1', '{"a": nul', '{"b": 1, "a', '{"b": 1,'])
def test_a_call_that_is_cut_off_loses_nothing_that_was_held(start):
    arguments, decoder = decode(optional(a=WHOLE), OPEN + start, finish="length")
    assert arguments == start
    assert decoder.call_outcomes == ["unfinished"]


def test_leaving_a_member_out_never_makes_broken_json_look_whole():
    written = '{"a": null "b": 1}'
    assert ValueReader(ToolSchemas(tools(optional(a=WHOLE))).place("fire")).feed(written) == written


def test_a_stop_string_loses_nothing_that_was_held():
    settings = DecoderSettings(stop_scope="all")
    assert read_json(optional(a=WHOLE), '{"a": "12!"}', stops=["!"], settings=settings) == '{"a": "12'


def test_a_value_that_is_too_long_to_hold_is_passed_on():
    model = reader("hermes")
    written = '{"a": "' + "x" * (MAX_HELD + 1)
    events = model.decoder(tools=tools(record(a=list_of(TEXT)))).feed(model.encode(OPEN + written))
    assert fold(events).calls[0].arguments == written


def test_a_reading_tells_where_it_is_and_why():
    before = OPEN + '{"a": "12'
    _, decoder = decode(record(a=WHOLE), before + '"}' + CLOSE)
    (reading,) = decoder.readings
    assert reading.position == len(reader("hermes").encode(before))
    assert reading.reason == "a value of type number was written as a string"


def test_readings_can_be_turned_off():
    settings = DecoderSettings(plain_readings=False)
    assert read_json(record(a=WHOLE), '{"a": "12"}', settings=settings) == '{"a": "12"}'


def test_a_setup_that_was_stored_before_there_were_readings_has_none():
    stored = json.loads(msgspec.json.encode(reader("hermes").decoder().setup))
    assert msgspec.convert(stored, DecoderSetup).settings.plain_readings
    del stored["revision"], stored["settings"]["plain_readings"]
    assert not msgspec.convert(stored, DecoderSetup).settings.plain_readings


LEAVES = [  # a schema, values that meet it, other spellings of the first of those, and values with no reading
    (TEXT, ["Oban", "12", "true", "a, b"], [], []),
    (WHOLE | {"maximum": 99}, [12, -3], ["12"], ["many", 100, 2.5]),
    (NUMBER, [0.5, 3], ["0.5"], ["half"]),
    (TRUTH, [True, False], ["true", "True"], ["yes"]),
    (GLAZE, ["matte", "Gloss"], ["MATTE"], ["rough"]),
    (either(WHOLE, NULL), [7, None], ["7"], ["seven"]),
    (either(WHOLE, {"const": "auto"}), ["auto", 4], ["Auto"], ["manual"]),
    (list_of(GLAZE), [["matte"], ["Gloss", "matte"]], ["matte", ["Matte"]], [["rough"]]),
    (list_of(WHOLE), [[1, 2]], ["[1, 2]", ["1", 2]], ["some"]),
    (BY_FIELD, [{"field": "seats", "value": 2}], [{"field": "seats", "value": "2"}], []),
]


def generated(dice, definitions, depth=2):
    """A schema, a value that meets it, that value misspelt, and one with parts that are simply wrong."""
    if depth < 2 and (depth == 0 or dice.random() < 0.6):
        schema, valid, misspelt, wrong = dice.choice(LEAVES)
        if misspelt and dice.random() < 0.6:
            return schema, valid[0], dice.choice(misspelt), dice.choice(wrong + misspelt)
        value = dice.choice(valid)
        return schema, value, value, dice.choice([value, *wrong])
    members = {key: generated(dice, definitions, depth - 1) for key in dice.sample("abcd", dice.randint(1, 3))}
    properties, value, misspelt, wrong = ({key: made[n] for key, made in members.items()} for n in range(4))
    schema = optional(**properties, unused=WHOLE) | {"required": list(members)[:1]}
    if dice.random() < 0.3:
        misspelt = dice.choice([{"unused": None} | misspelt, misspelt | {"unused": None}])
    if depth < 2 and dice.random() < 0.5:
        name = f"part{len(definitions)}"
        definitions[name] = schema
        return list_of({"$ref": f"#/$defs/{name}"}), [value], [misspelt], [wrong]
    return schema, value, misspelt, wrong


def changed_only_to_valid(schema, before, after, validator):
    if "$ref" in schema:
        schema = validator.schema["$defs"][schema["$ref"].rpartition("/")[2]]
    if json.dumps(before) == json.dumps(after) or validator.evolve(schema=schema).is_valid(after):
        return True
    if isinstance(before, list) and isinstance(after, list):
        pairs = zip(before, after, strict=True)
        return all(changed_only_to_valid(schema["items"], *pair, validator) for pair in pairs)
    if isinstance(before, dict) and isinstance(after, dict) and before.keys() == after.keys():
        parts = schema["properties"]
        return all(changed_only_to_valid(parts[key], before[key], after[key], validator) for key in before)
    return False


@pytest.mark.parametrize("format", FORMATS)
def test_over_generated_schemas_only_what_is_invalid_changes_and_becomes_valid(format):
    for seed in range(25):
        definitions = {}
        schema, valid, misspelt, wrong = generated(random.Random(seed), definitions)
        schema = schema | {"$defs": definitions}

        def read(value, schema=schema):
            return decode(schema, reader(format).write(calls=[("fire", value)]), format)

        arguments, decoder = read(valid)
        assert json.dumps(json.loads(arguments)) == json.dumps(valid), seed
        assert decoder.readings == [], seed
        assert json.dumps(json.loads(read(misspelt)[0])) == json.dumps(valid), seed
        assert changed_only_to_valid(schema, wrong, json.loads(read(wrong)[0]), Draft202012Validator(schema)), seed
