import itertools
from functools import cache

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models

from tests.support.models import GPT2, T5, vocabulary_with
from tokenweir.decoding.decoder import Decoder, DecoderSettings
from tokenweir.decoding.events import Text, fold
from tokenweir.decoding.format import Format, Start
from tokenweir.decoding.grammar import Grammar
from tokenweir.model.tokenizer_json import read_vocabulary

WORDS = ["▁", "▁▁", "▁the", "cat", "▁é", "\ue000", "\ue001", "a\ue000", "\ue001b", "\ue000\ue001"]


@cache
def byte_fallback():
    spellings = ["<unk>", "<s>", *(f"<0x{byte:02X}>" for byte in range(256)), *WORDS]
    tokenizer = Tokenizer(models.BPE(dict(zip(spellings, range(999), strict=False)), [], byte_fallback=True))
    tokenizer.add_special_tokens(spellings[:2])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    tokenizer.decoder = decoders.Sequence(steps)
    return read_vocabulary(tokenizer)


VOCABULARIES = {
    "gpt2": lambda: vocabulary_with(base=GPT2),
    "t5": lambda: vocabulary_with(base=T5),
    "bytes": byte_fallback,
}


@cache
def tokens_of(vocabulary):
    """Ids, often special ones, lone bytes, or the bytes of one character."""
    of_byte = {raw[0]: token for token, raw in vocabulary.token_bytes.items() if len(raw) == 1}
    singles = [st.integers(0, len(vocabulary.token_bytes) - 1), st.sampled_from(sorted(vocabulary.controls))]
    runs = [single.map(lambda token: [token]) for single in singles]
    if len(of_byte) == 256:
        runs.append(st.characters(codec="utf-8").map(lambda character: [of_byte[byte] for byte in character.encode()]))
    return st.lists(st.one_of(runs), max_size=12).map(lambda lists: [token for run in lists for token in run])


def decoder_for(vocabulary, start=Start(), **settings):
    return Decoder(Grammar(Format(), vocabulary), start, settings=DecoderSettings(**settings))


def decode(vocabulary, ids, cuts=(), **settings):
    decoder, edges = decoder_for(vocabulary, **settings), [0, *sorted(cuts), len(ids)]
    events = [event for start, end in itertools.pairwise(edges) for event in decoder.feed(ids[start:end])]
    return fold(events + decoder.finish()).text


def spelled(*spellings):
    return [byte_fallback().tokenizer.compiled.token_to_id(spelling) for spelling in spellings]


@pytest.mark.parametrize("name", VOCABULARIES)
@given(data=st.data(), skip=st.booleans())
def test_any_ids_in_any_batches_give_the_tokenizers_text_or_pythons_replacement(name, data, skip):
    vocabulary = VOCABULARIES[name]()
    ids = data.draw(tokens_of(vocabulary))
    text = decode(vocabulary, ids, data.draw(st.lists(st.integers(0, len(ids)))), skip_special_tokens=skip)
    replaced = vocabulary.spell(ids)
    if replaced.encode() == b"".join(vocabulary.token_bytes[token] for token in ids):
        assert text == vocabulary.tokenizer.compiled.decode(ids, skip_special_tokens=skip)
    else:
        for control in vocabulary.controls_by_text if skip else ():
            replaced = replaced.replace(control, "")
        assert text == (replaced.removeprefix(" ") if name == "bytes" else replaced)


def test_a_character_goes_out_the_moment_it_is_whole_with_all_its_tokens():
    decoder = decoder_for(byte_fallback())
    fed = [decoder.feed(token) for token in spelled("cat", "<0xE8>", "<0x8C>", "<0xB6>", "<0xFF>", "<0xE8>")]
    assert fed == [[Text(range(1), "cat")], [], [], [Text(range(1, 4), "茶")], [Text(range(4, 5), "\ufffd")], []]
    assert decoder.finish("length") == [Text(range(5, 6), "\ufffd")]


def test_the_first_space_stays_when_the_reply_continues_a_text():
    assert decode(byte_fallback(), spelled("<s>", "▁the", "▁the")) == "the the"
    assert decode(byte_fallback(), spelled("▁the"), start=Start(prefill="in")) == " the"


def test_a_special_token_can_be_replaced():
    assert (
        decode(byte_fallback(), spelled("cat", "<s>", "<unk>", "cat"), special_replacements={"<s>": "¶"}) == "cat¶cat"
    )


@pytest.mark.parametrize(
    ("spellings", "text"),
    [
        (["\ue000\ue001", "▁"], "▁ "),
        (["a\ue000", "\ue001b"], "a▁b"),
        (["a\ue000", "\ue000", "\ue001b"], "a\ue000\ue001b"),
        (["a\ue000", "cat"], "a\ue000cat"),
        (["a\ue000"], "a\ue000"),
        (["a\ue000", "<0xEE>", "<0x80>", "<0x81>"], "a▁"),
    ],
)
@pytest.mark.parametrize("cuts", [(), (1, 2, 3)])
def test_an_escaped_metaspace_is_undone_across_tokens(spellings, text, cuts):
    assert decode(byte_fallback(), spelled(*spellings), cuts, metaspace_escape=("\ue000", "\ue001")) == text


def test_an_id_with_no_entry_gives_no_text_and_is_counted():
    decoder = decoder_for(byte_fallback())
    events = decoder.feed([*spelled("<0xC3>"), 10**6, -1, *spelled("<0xA9>")])
    assert (fold(events).text, decoder.unknown_ids, decoder.token_count) == ("é", 2, 4)
