"""Over generated schemas and every built-in format, with a model that errs on purpose: a finished call is valid."""

import copy
import json
import random

import pytest
from jsonschema import Draft202012Validator

from tests.support.offline import LOSE, REJECT, codec_for, play
from tokenweir.decoding.writing import write_calls
from tokenweir.errors import RequestError
from tokenweir.formats.definitions import builtin_formats
from tokenweir.upstream.interface import JsonSchema, OneOf

FORMATS = [name for name, format in builtin_formats().items() if format.calls]
SEEDS = range(40)
KEYS = ["port", "seats", "day", "days", "note", "extra"]
LEAVES = [  # a schema, some values that meet it, and some that do not
    ({"type": "string"}, ["Oban", "a long crossing, by night 🌙"], [["x"], {"a": 1}]),
    ({"type": "string", "enum": ["red", "green"]}, ["red", "green"], ["turquoise", "RED", 1]),
    ({"type": "string", "pattern": "^[A-Z]{3}$"}, ["OBN"], ["Oban", ""]),
    ({"type": "string", "pattern": "^(?!x)[a-z]+$", "maxLength": 6}, ["sea"], ["xray", "seaworthy" * 20]),
    ({"type": "integer", "minimum": 1, "maximum": 12}, [1, 4, 12], [40, 0, 2.5, "many"]),
    ({"type": "number", "exclusiveMinimum": 0}, [0.5, 3], [-1, "free"]),
    ({"type": "boolean"}, [True, False], ["perhaps", 3]),
    ({"const": "ferry"}, ["ferry"], ["train"]),
    ({"anyOf": [{"type": "integer"}, {"type": "null"}]}, [None, 7], ["seven"]),
    ({"allOf": [{"type": "integer"}, {"multipleOf": 5}]}, [10], [7]),
    ({"type": "array", "items": {"type": "integer"}, "uniqueItems": True}, [[1, 2]], [[1, 1], ["a"]]),
    (
        {"oneOf": [{"type": "object", "required": ["cat"]}, {"type": "object", "required": ["dog"]}]},
        [{"cat": 1}],
        [{"cat": 1, "dog": 2}, {"fish": 3}],
    ),
]


class Case:
    """A schema, a value that meets it, and a way to get values that do not."""

    def __init__(self, seed):
        self.dice, self.definitions, self.examples = random.Random(seed), {}, {}
        self.schema, self.value, self.spoil = self._object(2)
        self.schema = self.schema | ({"$defs": self.definitions} if self.definitions else {})

    def _any(self, depth):
        make = self.dice.choice([self._leaf] * 3 + [self._object, self._array] * bool(depth))
        schema, value, spoil = make(depth - 1)
        self.examples[json.dumps(value)] = value
        if self.dice.random() < 0.2:
            self.definitions[name := f"Part{len(self.definitions)}"] = schema
            schema = {"$ref": f"#/$defs/{name}"}
        return schema, value, spoil

    def _leaf(self, _):
        schema, good, bad = self.dice.choice(LEAVES)
        return copy.deepcopy(schema), self.dice.choice(good), lambda: self.dice.choice(bad)

    def _array(self, depth):
        item, value, spoil = self._any(max(depth, 0))
        schema = {"type": "array", "items": item, "minItems": 1, "maxItems": 2}
        return schema, [value], lambda: self.dice.choice([[], [value] * 3, [value, spoil()], json.dumps([value])])

    def _object(self, depth):
        members = {key: self._any(max(depth, 0)) for key in self.dice.sample(KEYS, self.dice.randint(1, 3))}
        value = {key: member[1] for key, member in members.items()}
        properties = {key: member[0] for key, member in members.items()}
        schema = {
            "type": "object",
            "properties": properties,
            "required": list(members)[:2],
            "additionalProperties": False,
        }

        def spoil():
            key = self.dice.choice(list(members))
            without = {other: item for other, item in value.items() if other != key}
            return self.dice.choice([value | {key: members[key][2]()}] * 3 + [without, {"colour": 1} | without])

        return schema, value, spoil

    def instance_of(self, schema):
        """As a server's grammar would give it, though with no regard for what the grammar was not told."""
        validator = Draft202012Validator(schema)
        known = [self.value, *self.examples.values(), *(good for _, values, _ in LEAVES for good in values)]
        return next((each for value in known for each in (value, [value]) if validator.is_valid(each)), None)


def erring_model(case, text, seed, dies=False):
    """It writes the text. Once that has been changed under it, it goes on from wherever the text fits best."""

    def model(leg, said):
        dice = random.Random(f"{seed}{said}{leg.constraint}")
        if isinstance(leg.constraint, OneOf):
            return dice.choice(leg.constraint.choices)
        if isinstance(leg.constraint, JsonSchema):
            is_refused = "uniqueItems" in json.dumps(leg.constraint.schema)
            return ("", REJECT) if is_refused else json.dumps(case.instance_of(leg.constraint.schema))
        if text.startswith(said):
            rest = text[len(said) :]
        else:
            ends = [text.rfind(said[-size:]) + size for size in range(12, 3, -1) if said[-size:] in text]
            rest = text[ends[0] :] if ends and len(said) < 3 * len(text) else dice.choice(["", "Well, I don't know."])
        if dies and deaths:
            deaths.pop()
            return rest[: dice.randrange(len(rest) + 1)].rpartition(" ")[0], LOSE
        return rest

    deaths = [1]
    return model


def tools_for(case):
    function = {"name": "book", "parameters": case.schema, "strict": True}
    return [
        {"type": "function", "function": function},
        {"type": "function", "function": function | {"name": "book_all"}},
    ]


def attempt(*arguments, **fields):
    try:
        return play(*arguments, **fields)
    except RequestError as error:
        assert error.status == 502
        return None


@pytest.mark.parametrize("format", FORMATS)
def test_a_valid_call_is_untouched_and_takes_one_leg(format):
    for seed in SEEDS:
        case = Case(seed)
        text = write_calls(codec_for(format).format.calls, [("book", case.value)] * 2)
        strict = play(format, erring_model(case, text, seed), tools=tools_for(case))
        assert (strict.calls, strict.finish) == ([("book", case.value)] * 2, "tool_calls"), seed
        assert [list(arguments) for _, arguments in strict.calls] == [list(case.value)] * 2
        assert (len(strict.legs), strict.mends) == (1, [])
        assert codec_for(format).vocabulary.spell(strict.ids[:-1]) == text


@pytest.mark.parametrize("choice", ["auto", "required"])
@pytest.mark.parametrize("format", FORMATS)
def test_every_finished_call_is_valid_and_its_ids_say_the_same(format, choice):
    codec, finished = codec_for(format), 0
    for seed in SEEDS:
        case = Case(seed)
        name = case.dice.choice(["book"] * 4 + ["reserve"])
        text = write_calls(codec.format.calls, [(name, case.spoil()), ("book", case.value)][: 1 + seed % 2])
        fields = {"tools": tools_for(case), "tool_choice": choice, "max_tokens": 3000}
        played = attempt(format, erring_model(case, text, seed, dies=seed % 5 == 0), **fields)
        whole = attempt(format, erring_model(case, text, seed, dies=seed % 5 == 0), per_batch=10_000, **fields)
        assert (played is None) == (whole is None), seed
        if played is None:
            continue
        shown = [[(call.name, call.arguments) for call in each.turn.calls] for each in (played, whole)]
        assert (shown[0], played.turn.text, played.finish) == (shown[1], whole.turn.text, whole.finish), seed
        if played.finish == "tool_calls":
            for called, arguments in played.calls:
                assert called in ("book", "book_all")
                Draft202012Validator(case.schema).validate(arguments)
            assert played.ids == played.reply.output.ids[: len(played.ids)], seed
        # A format with no markers takes a call to an unknown tool for text.
        finished += played.finish == "tool_calls" or (choice == "auto" and not played.turn.calls)
    assert finished >= 0.9 * len(SEEDS)


def test_every_finished_answer_is_valid_though_the_server_ignores_the_first_grammar():
    finished = 0
    for seed in range(300):
        case = Case(seed)
        text, legs = json.dumps(case.spoil()), []
        obedient = erring_model(case, text, seed, dies=seed % 5 == 0)

        def model(leg, said, legs=legs, text=text, obedient=obedient):
            legs.append(leg)
            return text if len(legs) == 1 else obedient(leg, said)

        shape = {"type": "json_schema", "json_schema": {"name": "a", "schema": case.schema}}
        played = attempt("llama3", model, response_format=shape, max_tokens=3000)
        if played and played.finish == "stop":
            finished += 1
            Draft202012Validator(case.schema).validate(json.loads(played.turn.text))
            assert codec_for("llama3").vocabulary.spell(played.ids).startswith(played.turn.text), seed
    assert finished >= 285
