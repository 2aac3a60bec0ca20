from functools import cache

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.chat_model import WEATHER, call, chat_vocabulary, thought
from tokenweir.decoding.decoder import Decoder, DecoderSettings, Stop
from tokenweir.decoding.events import CallEnd, fold
from tokenweir.decoding.grammar import Grammar
from tokenweir.formats.definitions import read_format


@cache
def grammar():
    return Grammar(read_format("hermes"), chat_vocabulary())


def encode(*texts):
    return [token for text in texts for token in chat_vocabulary().tokenizer.encode(text)]


def decoder_with(*stops, tools=(WEATHER,), **given_settings):
    end_ids = encode("<|end|>")
    return Decoder(grammar(), tools=tools, end_ids=end_ids, stops=stops, settings=DecoderSettings(**given_settings))


def run(decoder, ids, size=1):
    events = [event for at in range(0, len(ids), size) for event in decoder.feed(ids[at : at + size])]
    return events + decoder.finish()


def naive_search(content, stops):
    for end in range(1, len(content) + 1):
        if found := [stop for stop in stops if content[:end].endswith(stop.match)]:
            stop = max(found, key=lambda stop: len(stop.match))
            return content[: end if stop.visible else end - len(stop.match)], stop.match, end
    return content, None, None


short_texts = st.text("ab\n🦜", min_size=1, max_size=4)


@settings(max_examples=400)
@given(
    pieces=st.lists(short_texts, max_size=8),
    stops=st.lists(st.builds(Stop, short_texts, st.booleans()), max_size=3, unique_by=lambda stop: stop.match),
    size=st.integers(1, 9),
)
def test_stops_agree_with_a_naive_search_of_the_content(pieces, stops, size):
    content, before, ids = "".join(["x", *pieces]), encode(thought("ab\n🦜ba")), encode("x", *pieces)
    text, reason, end = naive_search(content, stops)
    decoder = decoder_with(*stops)
    turn = fold(run(decoder, before + ids, size))
    assert (turn.reasoning, turn.text, decoder.stop_reason) == ("ab\n🦜ba", text, reason)
    used = next(n for n in range(len(ids) + 1) if chat_vocabulary().spell(ids[:n]).startswith(content[:end]))
    assert decoder.token_count == len(before) + used


def test_a_stop_across_tokens_is_cut_at_the_character_and_stays_stopped():
    decoder = decoder_with("<END>")
    assert fold(decoder.feed(encode("Hello, wor")) + decoder.feed(encode("ld<END> x"))).text == "Hello, world"
    assert decoder.stopped
    assert decoder.feed(encode("more")) == decoder.finish("length") == []
    assert decoder.finish_reason == "stop"
    decoder.reset()
    assert (decoder.stopped, fold(decoder.feed(encode("again"))).text) == (False, "again")


def test_only_a_tail_that_could_become_a_stop_is_held():
    decoder = decoder_with("abc", Stop("xyz", visible=True))
    assert [fold(decoder.feed(encode(text))).text for text in ("1ab", "a", "xy")] == ["1", "ab", "axy"]


@pytest.mark.parametrize("ending", ["", "<|end|>", "\n" + call("get_weather", city="c")])
def test_a_held_tail_is_released_at_the_end_at_a_stop_token_and_before_a_call(ending):
    assert run(decoder_with("abc"), encode("ab", ending))[0].text == "ab"


def test_a_stop_id_is_checked_before_it_becomes_text():
    decoder = decoder_with(*encode(" two"), " tw")
    assert fold(run(decoder, encode("one two three"), size=9)).text == "one"
    assert (decoder.stop_reason, decoder.token_count) == (*encode(" two"), 2)


@pytest.mark.parametrize(("visible", "reasoning"), [(False, "a"), (True, "a<|turn|>")])
def test_a_stop_that_spells_an_added_token_acts_as_its_id_everywhere(visible, reasoning):
    decoder = decoder_with(Stop("<|turn|>", visible))
    assert fold(run(decoder, encode("<think>a<|turn|>b"))).reasoning == reasoning
    assert decoder.stop_reason == "<|turn|>"


def test_an_empty_stop_is_ignored():
    assert fold(run(decoder_with(""), encode("text"))).text == "text"


def test_a_wider_scope_cuts_reasoning_and_leaves_a_call_unfinished():
    assert fold(run(decoder_with("b", stop_scope="all"), encode(thought("abc")))).reasoning == "a"
    decoder = decoder_with("ris", stop_scope="all")
    events = run(decoder, encode(call("get_weather", city="Paris")), size=99)
    assert fold(events).calls[0].arguments == '{"city": "Pa'
    assert isinstance(events[-1], CallEnd) and not events[-1].complete
    assert decoder.finish_reason == "stop"
