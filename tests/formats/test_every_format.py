"""What holds for every format. A built-in one takes part by existing."""

import json
from functools import cache
from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.formats.families import FAMILIES, recognised
from tests.formats.reading import Read, Reader, parsed
from tests.formats.vocabularies import plain
from tokenweir.decoding.events import fold
from tokenweir.decoding.format import Start
from tokenweir.decoding.markers import MAX_BLANK
from tokenweir.formats.definitions import builtin_formats

BUILT_IN = builtin_formats()
DERIVED = ["kimi-k3", "muse", "inkling", "minicpm5", "llama-4", "keys as tags", "json values in tags"]
WITH_CALLS = [name for name, format in BUILT_IN.items() if format.calls] + DERIVED
few_examples = settings(max_examples=settings().max_examples // 20)


@cache
def make_reader(name, has_tokens):
    return Reader(BUILT_IN.get(name) or recognised(FAMILIES[name].files()).format, has_tokens)


def each_of(names):
    kinds = {"tokens": True, "text": False}
    cases = [pytest.param(name, has, id=f"{name}-{kind}") for name in names for kind, has in kinds.items()]
    return pytest.mark.parametrize(("name", "has_tokens"), cases)


every_format, every_format_with_calls = each_of([*BUILT_IN, *DERIVED]), each_of(WITH_CALLS)

AWKWARD = ["\n", " ", "\t", '"', "'", "\\", "<", ">", "</", "{", "}", "[", "]", ",", ":", "=", ")", "&amp;", "\0"]
STRINGS = st.lists(st.sampled_from([*AWKWARD, "a", "7", "null", "é", "茶", "🌍", "\u2028"]), max_size=8).map("".join)
KEYS = st.sampled_from(["a", "b_c", "é"])
NUMBERS = st.integers() | st.floats(allow_nan=False, allow_infinity=False)
VALUES = st.recursive(
    st.none() | st.booleans() | NUMBERS | STRINGS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS, inner, max_size=3),
    max_leaves=4,
)
ARGUMENTS = st.fixed_dictionaries(
    {},
    optional={
        "text": STRINGS,
        "note": st.none() | STRINGS.filter(lambda text: text.strip() != "null"),
        "count": st.integers(),
        "price": NUMBERS,
        "urgent": st.booleans(),
        "items": st.lists(VALUES, max_size=3),
        "options": st.dictionaries(KEYS, VALUES, max_size=3),
    },
)
CALLS = st.lists(st.tuples(st.just("save"), ARGUMENTS) | st.just(("ping", {})), min_size=1, max_size=3)
SOME_CALLS = [("save", {"text": 'a "b"\n<c>', "count": 12, "items": [1, {"k": "v"}], "note": None}), ("ping", {})]


def whole_turn(reader):
    format = reader.format
    return reader.write("Hm." if format.reasoning else "", "So.", SOME_CALLS if format.calls else ())


def damaged_turn(reader, random):
    """A sound turn, with stretches taken out, and with markers, halves of markers and stray ids put in."""
    markers = [marker.replace("{name}", "save").replace("{key}", "text") for marker in reader.markers]
    ids = reader.encode(random.choice([whole_turn(reader), whole_turn(reader).replace("So.", ""), ""]))
    for _ in range(random.randrange(6)):
        marker, at = random.choice(markers), random.randrange(len(ids) + 1)
        ids[at : at + random.choice([0, 0, 1, 5, 30])] = random.choice(
            [
                reader.encode(marker),
                reader.encode(marker[: random.randrange(len(marker) + 1)]),
                plain(marker),
                plain(random.choice(AWKWARD) * random.choice([1, 1, 2, MAX_BLANK + 1])),
                reader.encode(reader.write(calls=SOME_CALLS if reader.format.calls else ())),
                [random.randrange(400) for _ in range(3)],
                [],
            ]
        )
    return ids[: random.choice([None, random.randrange(len(ids) + 1)])]


@every_format
@few_examples
@given(random=st.randoms(use_true_random=True))
def test_any_ids_in_any_batches_give_the_same_events(name, has_tokens, random):
    reader = make_reader(name, has_tokens)
    for _ in range(3):
        ids = damaged_turn(reader, random)
        start = Start(random.choice(["", "", *reader.markers[:2]]))
        options = {"finish": random.choice(["stop", "length"]), "start": start}
        cuts = sorted([0, len(ids), *(random.randrange(len(ids) + 1) for _ in range(len(ids) // 8))])
        whole, decoder = reader.events([ids], **options)
        for batches in (ids, [ids[start:end] for start, end in pairwise(cuts)]):
            events, other = reader.events(batches, **options)
            assert (events, other.finish_reason) == (whole, decoder.finish_reason), reader.grammar.vocabulary.spell(ids)
        assert len(fold(whole).calls) == len(decoder.call_outcomes)


@every_format
def test_a_whole_turn_comes_back(name, has_tokens):
    reader = make_reader(name, has_tokens)
    format = reader.format
    if format.calls and reader.write(calls=SOME_CALLS).startswith("{"):  # with no marker, calls are the whole answer
        assert reader.read(reader.write(calls=SOME_CALLS)) == Read(calls=SOME_CALLS)
    else:
        expected = Read("Hm." if format.reasoning else "", "So.", SOME_CALLS if format.calls else ())
        assert reader.read(whole_turn(reader)) == expected


@every_format_with_calls
@few_examples
@given(calls=CALLS)
def test_generated_arguments_survive_the_round_trip(name, has_tokens, calls):
    reader = make_reader(name, has_tokens)
    read = reader.read(reader.write(calls=calls))
    assert (json.dumps(read.calls), read.text, read.finish) == (json.dumps(calls), "", "tool_calls")


@every_format_with_calls
def test_no_cut_makes_an_unfinished_call_look_complete(name, has_tokens):
    reader = make_reader(name, has_tokens)
    ids = reader.encode(reader.write(calls=SOME_CALLS))
    for cut in range(len(ids)):
        for finish in ("length", "stop"):
            events, decoder = reader.events([ids[:cut]], finish)
            for call, outcome, (tool, meant) in zip(
                fold(events).calls, decoder.call_outcomes, SOME_CALLS, strict=False
            ):
                arguments = parsed(call.arguments)
                assert (call.name, outcome) == (tool, "complete" if isinstance(arguments, dict) else "unfinished")
                if outcome == "unfinished":
                    assert decoder.finish_reason == finish
                elif finish == "stop" and reader.format.calls.arguments == "tags":
                    # A model that ends its turn after a whole parameter has only left out the closers.
                    assert list(arguments.items()) == list(meant.items())[: len(arguments) or None]
                else:
                    assert arguments == meant


LONG = "A line of a file, with <b> and 'quotes'.\n" * 20


@every_format_with_calls
def test_a_long_string_streams_wherever_it_is(name, has_tokens):
    reader = make_reader(name, has_tokens)
    places = [{"text": LONG}, {"note": LONG}, {"undeclared": LONG}, {"items": [LONG]}, {"options": {"a": [LONG]}}]
    for arguments in places:
        ids = reader.encode(reader.write(calls=[("save", arguments)]))
        decoder = reader.decoder()
        decoder.feed(ids[:300])
        heard = [bool(decoder.feed(ids[at : at + 10])) for at in range(300, 600, 10)]
        assert all(heard), arguments


@every_format
def test_what_is_held_back_stays_under_its_cap_and_is_released(name, has_tokens):
    reader = make_reader(name, has_tokens)
    near_misses = [marker.strip().partition("{")[0][:-1] for marker in reader.markers]
    for filler in {"\n", " ", "<", "x", *(miss for miss in near_misses if ">" not in miss and "]" not in miss)} - {""}:
        text = "A " + filler * (800 // len(filler)) + "!"
        decoder, events = reader.decoder(), []
        ids = plain(text)
        for at in range(0, len(ids), 50):
            events += decoder.feed(ids[at : at + 50])
            assert decoder.token_count - decoder.settled_tokens <= 2 * MAX_BLANK
        assert fold(events + decoder.finish()).text == text
