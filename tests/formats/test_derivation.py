import re
from dataclasses import fields, replace

import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from tests.formats.families import FAMILIES, OBJECT, Family, assert_round_trips, recognised
from tests.formats.vocabularies import small_files
from tokenweir.decoding.format import Calls, Delimiters, Format


@pytest.mark.parametrize("name", FAMILIES)
def test_a_family_is_derived_with_no_built_in_format(name):
    family = FAMILIES[name]
    files = family.files()
    found = recognised(files, use_builtins=False)
    assert (found.format.name, found.is_fully_served) == ("derived", True)
    assert_round_trips(family, files, found.format)


@pytest.mark.parametrize("name", FAMILIES)
def test_no_built_in_format_misreads_a_family(name):
    family = FAMILIES[name]
    files = family.files()
    found = recognised(files)
    assert found.is_fully_served
    if found.format.name != "derived":
        assert_round_trips(family, files, found.format)


def test_the_derived_format_is_the_one_that_a_person_would_write():
    assert recognised(FAMILIES["deepseek-v4.1"].files()).format == Format(
        "derived",
        Delimiters("<think>", "</think>"),
        calls=Calls(
            arguments="tags",
            section=Delimiters("\n\n<｜DSML｜ calls>\n", "\n</｜DSML｜ calls>"),
            open='<｜DSML｜ invoke name="{name}">\n',
            parameter=Delimiters('<｜DSML｜ parameter name="{key}" string="{type}">', "</｜DSML｜ parameter>\n"),
            close="</｜DSML｜ invoke>",
            separator="\n",
        ),
    )


def test_filler_that_stands_for_missing_reasoning_is_no_marker():
    family = Family(f"<go>{OBJECT}", thought="<plan>$THOUGHT</plan>", no_thought="<plan>No plan.</plan>")
    format = recognised(family.files()).format
    assert (format.reasoning, format.text, format.calls.open) == (Delimiters("<plan>", "</plan>"), None, "<go>")


def test_ids_and_indexes_become_placeholders():
    calls = recognised(FAMILIES["id and index"].files()).format.calls
    assert calls.open == "<|call|>{name}#{index}<|id|>{id}<|with|>"


def test_a_digit_in_a_marker_is_no_index():
    calls = recognised(Family(f"<|extra_1|>{OBJECT}<|extra_2|>", ("", "<|extra_0|>", "")).files()).format.calls
    assert (calls.open, calls.close, calls.separator) == ("<|extra_1|>", "<|extra_2|>", "<|extra_0|>")


# Each `@` and a letter stands for a marker, and `~` for some whitespace.
REASONS = {"thought": "@r~$THOUGHT~@s~"}
SHAPES = {
    "tagged json": Family(f"@a~{OBJECT}~@b", ("", "~", ""), **REASONS),
    "json list": Family(OBJECT, ("@a[", ", ", "]@b"), text="@t$TEXT@u", **REASONS),
    "bare json": Family(OBJECT, ("", "\n", ""), text_before_calls="", **REASONS),
    "header and json": Family("@c$NAME:$INDEX@d$JSON@e", ("@a~", "~", "~@b"), **REASONS),
    "channels": Family(
        "@a$NAME@b$JSON",
        ("", "@e@hbot", ""),
        header="@hbot",
        thought="@r$THOUGHT@e@hbot",
        text="@t$TEXT",
        text_before_calls="@t$TEXT@e@hbot",
    ),
    "xml parameters": Family("@a$NAME~$EACH@b", ("", "~", ""), "@c$KEY@d~@e$RAW@f~", **REASONS),
    "typed xml parameters": Family("@c$NAME@d$EACH@e", ("@a~", "~", "~@b"), "@f$KEY:$KIND@d$RAW@g~", **REASONS),
    "python": Family("$NAME($EACH)", ("@a[", ", ", "]@b"), "$KEY=$REPR", ", ", **REASONS),
    "literals": Family("@acall:$NAME{$EACH}@b", argument="$KEY:$LITERAL", comma=",", quote="@q", **REASONS),
}
LETTERS = "abcdefghqrstu"
STYLES = ["<{}>", "</{}>", "<|{}|>", "<ns:{}>", "[{}]", "[/{}]", "<｜{}▁x｜>", "«{}»"]
WORDS = st.text("abcXYZ_", min_size=3, max_size=8).map("k{}".format)


def renamed(family, markers, space):
    def rename(value):
        if isinstance(value, tuple):
            return tuple(map(rename, value))
        return value and re.sub(r"@(\w)", lambda slot: markers[slot[1]], value).replace("~", space)

    return replace(family, **{field.name: rename(getattr(family, field.name)) for field in fields(family)})


@pytest.mark.parametrize("shape", SHAPES)
@settings(max_examples=6, phases=[Phase.generate])
@given(
    words=st.lists(WORDS, min_size=len(LETTERS), max_size=len(LETTERS), unique=True),
    styles=st.lists(st.sampled_from(STYLES), min_size=len(LETTERS), max_size=len(LETTERS)),
    space=st.sampled_from(["", "\n"]),
    are_tokens=st.booleans(),
)
def test_a_shape_is_derived_whatever_its_markers_are_called(shape, words, styles, space, are_tokens):
    markers = {letter: style.format(word) for letter, word, style in zip(LETTERS, words, styles, strict=True)}
    family = renamed(SHAPES[shape], markers, space)
    files = small_files(family.template, *(markers.values() if are_tokens else ()))
    found = recognised(files, use_builtins=False)
    assert found.is_fully_served, found
    assert_round_trips(family, files, found.format)
