"""The promises about calls and answers, one by one, with no socket."""

import json
import time

import pytest

from tests.support.offline import LOSE, REJECT, codec_for, play
from tokenweir.api.chat.request import ChatRequest
from tokenweir.api.wire import validate
from tokenweir.checking.schema import Schema
from tokenweir.checking.walker import MAX_HELD, Walker
from tokenweir.config import ModelConfig, ServerConfig
from tokenweir.decoding.events import CallArguments
from tokenweir.errors import RequestError
from tokenweir.generation.choices import new_reply
from tokenweir.generation.job import render_job
from tokenweir.generation.legs import LoopFinder
from tokenweir.generation.mending import MAX_MENDS
from tokenweir.routing.replicas import Pool, ServedModel
from tokenweir.upstream.interface import Batch, JsonSchema, OneOf

SEATS = {"type": "integer", "maximum": 12}
TABLE = {
    "type": "object",
    "properties": {"seats": SEATS, "note": {"type": "string"}, "tags": {"type": "array", "items": {"type": "string"}}},
    "required": ["seats"],
    "additionalProperties": False,
}
OPEN, CLOSE = '<tool_call>\n{"name": "book", "arguments": ', "}\n</tool_call>"


def tools(parameters=TABLE, strict=True):
    return [{"type": "function", "function": {"name": "book", "parameters": parameters, "strict": strict}}]


def answer_in(schema):
    return {"type": "json_schema", "json_schema": {"name": "a", "schema": schema}}


def saying(*answers):
    """A model that gives these answers in turn."""
    remaining = list(answers)
    return lambda leg, said: remaining.pop(0)


def prompts(played, format="hermes"):
    start = len(played.job.prompts[0].ids)
    return [codec_for(format).vocabulary.spell(leg.prompt[start:]) for leg in played.legs]


def test_a_forced_call_goes_on_after_a_failover_with_no_socket():
    model = saying("I would rather not.", ('{"seats": 4, "note": "by the', LOSE), ' window"}' + CLOSE, "")
    played = play("hermes", model, tools=tools(strict=False), tool_choice="required")
    assert (played.calls, played.finish) == ([("book", {"seats": 4, "note": "by the window"})], "tool_calls")
    assert prompts(played) == ["", OPEN, OPEN + '{"seats": 4, "note": "by the']
    assert [leg.constraint for leg in played.legs] == [None, JsonSchema(TABLE), None]


@pytest.mark.parametrize("choice", ["auto", "required"])
def test_a_name_that_cannot_be_written_is_the_requests_fault(choice):
    unwritable = [{"type": "function", "function": {"name": 'say "hi"', "strict": True}}]
    with pytest.raises(RequestError) as caught:
        play("hermes", saying(OPEN + "{}" + CLOSE), tools=unwritable, tool_choice=choice)
    assert (caught.value.status, caught.value.param) == (400, "tools")


def test_a_value_is_asked_for_again_and_the_model_goes_on_from_it():
    model = saying(OPEN + '{"seats": 40, "note": "x"}' + CLOSE, "[4]", ",", ' "note": "quiet"}' + CLOSE)
    played = play("hermes", model, tools=tools())
    assert played.turn.calls[0].arguments == '{"seats": 4, "note": "quiet"}'
    assert prompts(played)[1:] == [OPEN + '{"seats": ', OPEN + '{"seats": 4', OPEN + '{"seats": 4,']
    assert played.legs[1].constraint.schema == {"type": "array", "items": SEATS, "minItems": 1, "maxItems": 1}
    assert codec_for("hermes").vocabulary.spell(played.ids[:-1]) == OPEN + played.turn.calls[0].arguments + CLOSE
    assert [(mend.kind, mend.reason) for mend in played.mends] == [("value", "40 is greater than the maximum of 12")]


def test_a_key_is_picked_among_those_that_are_left_and_written_in_the_formats_syntax():
    start = "<tool_call>\n<function=book>\n<parameter=seats>\n2\n</parameter>\n<parameter="
    model = saying(start + "remark>\nx", "note", "calm\n</parameter>\n</function>\n</tool_call>")
    played = play("qwen3-coder", model, tools=tools())
    assert played.calls == [("book", {"seats": 2, "note": "calm"})]
    assert prompts(played, "qwen3-coder")[1:] == [start, start + "note>\n"]
    assert played.legs[1].constraint == OneOf(["note", "tags"])


def test_an_undeclared_name_is_never_shown():
    model = saying("Sure.\n" + OPEN.replace("book", "reserve") + "{}" + CLOSE, '{"seats": 1}', "")
    played = play("hermes", model, tools=tools())
    assert (played.turn.text, played.calls, played.mends[0].kind) == ("Sure.", [("book", {"seats": 1})], "name")


@pytest.mark.parametrize("strict", [True, False])
def test_an_array_written_as_a_string_is_read_with_no_further_request(strict):
    played = play("hermes", saying(OPEN + r'{"seats": 1, "tags": "[\"a\"]"}' + CLOSE), tools=tools(strict=strict))
    assert played.calls == [("book", {"seats": 1, "tags": ["a"]})]
    assert [mend.kind for mend in played.mends] == ["reading"]


def test_without_strict_no_name_or_value_is_changed_unless_the_operator_says_so():
    text = OPEN + '{"seats": 40, "colour": "5"}' + CLOSE
    assert play("hermes", saying(text), tools=tools(strict=False)).calls == [("book", {"seats": 40, "colour": "5"})]
    played = play("hermes", saying(text, "[4]", "}", ""), settings={"strict_tools": True}, tools=tools(strict=False))
    assert played.calls == [("book", {"seats": 4})]


@pytest.mark.parametrize(
    ("broken", "again", "result"),
    [
        ('{"note": Oban}', '{"note":"Oban"}', '{"note":"Oban"}'),
        ('{"note": "say "hi" now"}', r'{"note": "say \"hi\" now"}', r'{"note": "say \"hi\" now"}'),
        ("{'seats': 2}", '{"seats": 2}', '{"seats": 2}'),
        ('{"seats": 2, "note": Oban}', '{"seats": 2, "note": "Mull"}', '{"seats": 2, "note": Oban}'),
        ('{"seats": -2,}', '{"seats": 2}', '{"seats": -2,}'),
        ('{"note": Oban}', "Sorry.", '{"note": Oban}'),
    ],
)
def test_broken_json_is_mended_only_if_the_model_says_the_same_again(broken, again, result):
    played = play("hermes", saying(OPEN + broken + CLOSE, again, ""), tools=tools(strict=False))
    assert (played.turn.calls[0].arguments, played.finish) == (result, "tool_calls")


def test_an_unrestricted_string_streams_and_a_number_waits_for_its_end():
    played = play("hermes", saying(OPEN + '{"seats": 12, "note": "abc"}' + CLOSE), tools=tools())
    deltas = [event.text for step in played.steps for event in step.events if isinstance(event, CallArguments)]
    assert deltas == ["{", '"seats":', ' 12, "note": "', "a", "b", "c", '"}']


def test_a_call_that_cannot_be_made_valid_never_looks_finished():
    cut = play("hermes", saying(OPEN + '{"seats": 1, "note": "by the', "Sorry."), tools=tools())
    assert (cut.finish, cut.turn.calls[0].arguments) == ("length", '{"seats": 1, "note": "by the')
    with pytest.raises(RequestError, match=r"ignored a constraint.*greater than the maximum"):
        play("hermes", saying(OPEN + '{"seats": 40}' + CLOSE, *["[40]"] * 3), tools=tools())


def test_mends_have_a_limit():
    def model(leg, said):
        return "[1]" if leg.constraint else "\n" + OPEN + '{"seats": 40}' + CLOSE

    with pytest.raises(RequestError, match=f"limit of {MAX_MENDS} mends"):
        play("hermes", model, tools=tools({**TABLE, "properties": {"seats": SEATS}}))


def test_a_schema_that_the_server_refuses_is_loosened():
    schema = {"type": "array", "items": {"type": "integer", "not": {"const": 3}}, "uniqueItems": True}
    played = play("llama3", saying(("", REJECT), "[1, 2]"), response_format=answer_in(schema))
    assert (played.turn.text, played.legs[1].constraint.schema) == (
        "[1, 2]",
        {"type": "array", "items": {"type": "integer"}},
    )


def test_an_answer_gets_its_missing_key_from_a_server_that_ignores_grammars():
    played = play("llama3", saying('{"note": "hello"}', " 3} and so on", "}"), response_format=answer_in(TABLE))
    assert (json.loads(played.turn.text), played.finish) == ({"note": "hello", "seats": 3}, "stop")


@pytest.mark.parametrize(("prefill", "rest"), [('{"seats":', " 4}"), ('{"seats": 1', "2}"), ("Here: ", '{"seats": 1}')])
def test_a_prefill_and_the_answer_make_one_value(prefill, rest):
    messages = [{"role": "user", "content": "Go."}, {"role": "assistant", "content": prefill}]
    fields = {"messages": messages, "continue_final_message": True, "response_format": answer_in(TABLE)}
    played = play("llama3", saying(rest), **fields)
    assert (played.turn.text, played.finish) == (rest, "stop")
    assert (played.legs[0].constraint is None) == prefill.startswith("{")


def test_a_choice_that_the_limit_cuts_is_a_length_finish():
    played = play("llama3", saying("a🦜🎉"), structured_outputs={"choice": ["a🦜🎉"]}, max_tokens=3)
    assert played.finish == "length"


def test_strict_does_not_reach_the_prompt():
    assert "strict" not in play("hermes", saying("Hi."), tools=tools()).job.prompts[0].text


@pytest.mark.parametrize(
    ("part", "lost", "good", "bad"),
    [
        ({"type": "dict", "minimum": 1}, {"type"}, "5", "0"),
        ({"$ref": "https://schemas.example/a.json", "type": "integer"}, {"$ref"}, "5", '"a"'),
        ({"not": {"$ref": "#/nowhere"}, "type": "integer"}, {"$ref"}, "5", "[]"),
        ({"type": "string", "pattern": "(", "maxLength": 1}, {"pattern"}, '"a"', '"ab"'),
        ({"type": "integer", "nullable": True, "minimum": 1, "exclusiveMinimum": True}, set(), "null", "1"),
        ({"items": [{"type": "string"}], "additionalItems": False}, set(), '["a"]', '["a", 1]'),
        ({"type": "array", "items": {"$ref": "#"}}, set(), "[[[]]]", "[[1]]"),
    ],
)
def test_what_is_not_valid_json_schema_is_named_and_the_rest_enforced(part, lost, good, bad):
    schema = Schema(part)
    assert schema.unenforced == lost
    assert [Walker(schema).feed(text + " ")[1] is None for text in (good, bad)] == [True, False]


def test_no_schema_makes_a_value_take_long():
    nested = {f"d{n}": {"anyOf": [{"$ref": f"#/$defs/d{n + 1}"}] * 2} for n in range(2000)}
    started = time.process_time()
    for schema in ({"pattern": "^(a+)+$"}, {"pattern": "(?!x)a.*b"}, {"$ref": "#/$defs/d0", "$defs": nested}):
        Walker(Schema(schema)).feed(json.dumps("a" * 60_000 + "!"))
    assert time.process_time() - started < 10  # a bound on a blow-up that would take hours, not a measure of speed


@pytest.mark.parametrize("item", ["1e999", "0.12345678901234567890123", '{"a": ["],", 1E2]}'])
def test_dropping_a_repeated_item_leaves_the_others_as_written(item):
    walker = Walker(Schema({"type": "array", "uniqueItems": True}), may_reword=True)
    accepted, _ = walker.feed(f"[ {item} ,2,\n2 ]")
    assert accepted == f"[{item}, 2]"


def test_a_value_too_long_to_hold_streams_and_is_then_judged_whole():
    walker = Walker(Schema({"type": "array", "uniqueItems": True}))
    accepted, fault = walker.feed('["' + "a" * MAX_HELD + '", 1, ')
    assert (len(accepted) > MAX_HELD, fault, walker.feed("1]")[1].kind) == (True, None, "whole")


@pytest.mark.parametrize(
    ("ids", "found_at"),
    [([7] * 50, 21), ([1, 2, 3, *range(10, 15)] * 9, 28), ([*range(30)] * 3, 60), ([*range(30), 99, *range(25)], None)],
)
def test_a_loop_is_a_passage_that_is_repeated_without_a_break(ids, found_at):
    finder = LoopFinder(20)
    assert next((count for count, token in enumerate(ids, 1) if finder.add(token)), None) == found_at


def test_reasoning_that_loops_is_closed_and_anything_else_ends_as_length():
    played = play("hermes", saying("<think>\n" + "Wait. " * 99, "Done."), settings={"loop_limit": 30})
    assert (played.turn.text, played.finish, len(played.turn.reasoning) < 50) == ("Done.", "stop", True)
    played = play("hermes", saying((OPEN + "{}" + CLOSE + "\n") * 99), settings={"loop_limit": 30}, tools=tools({}))
    assert (played.finish, len(played.turn.calls) < 4) == ("length", True)


@pytest.mark.parametrize("is_set", [True, False])
def test_greedy_structure_covers_a_calls_markers_and_not_its_values(is_set):
    codec = codec_for("hermes")
    request = validate(
        {"messages": [{"role": "user", "content": "Go."}], "tools": [{"function": {"name": "f"}}]}, ChatRequest
    ).generation()
    pool = Pool(ServedModel("m", ModelConfig(tokenizer="m", greedy_structure=is_set), []), codec)
    reader = new_reply(render_job(pool, request, ServerConfig()), 0).advance()
    leg, answers = reader.leg, []
    for text in ("So.", '<tool_call>\n{"na', 'me": "f", "arguments": {"a": "b'):
        reader.take(Batch(codec.vocabulary.tokenizer.encode(text)))
        answers.append(leg.greedy and leg.greedy())
    assert answers == ([False, True, False] if is_set else [None] * 3)


@pytest.mark.parametrize(
    ("written", "result"),
    [
        ({"note": "a", "value": 5}, {"note": "a", "amount": 5}),
        ({"value": 1, "note": "a", "amount": 5}, {"value": 1, "note": "a", "amount": 5}),
        ({"value": "long " * 1000}, {"value": "long " * 1000, "amount": 5}),
    ],
)
def test_an_undeclared_key_gives_way_if_a_required_one_never_comes(written, result):
    def model(leg, said):
        if isinstance(leg.constraint, OneOf):
            return "}"
        if leg.constraint:
            return "[5]"
        return (
            "}\n</tool_call>"
            if said
            else f'<tool_call>\n{{"name": "pay", "arguments": {json.dumps(written)}}}\n</tool_call>'
        )

    schema = {"properties": {"note": {"type": "string"}, "amount": {"type": "integer"}}, "required": ["amount"]}
    played = play("hermes", model, tools=[{"function": {"name": "pay", "parameters": schema, "strict": True}}])
    assert played.calls == [("pay", result)]
