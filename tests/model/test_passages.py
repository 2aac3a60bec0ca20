from functools import cache
from unittest.mock import patch

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import AddedToken, Tokenizer
from tokenizers.models import BPE

from tests.support.gateway import wait_until
from tests.support.models import GPT2, T5, tokenizer_with
from tokenweir.model import tokenizer as passages
from tokenweir.model.tokenizer import HuggingFaceTokenizer, _OwnCopies

FRAGMENTS = ["<|a|>", "<|a|>b", "[a]", "[a]b", "[left]", "[right]", "<tag>", "x<|", " ", "\n", "word", "é", "<|"]


@cache
def encoder_for(base):
    tokenizer = tokenizer_with(["<|a|>", "<|a|>b", "[a]", "[a]b", "<tag>", "x<|"], base)
    tokenizer.add_special_tokens([AddedToken("[left]", lstrip=True), AddedToken("[right]", rstrip=True)])
    return HuggingFaceTokenizer(tokenizer)


@pytest.mark.parametrize("base", [GPT2, T5])
@given(st.lists(st.sampled_from(FRAGMENTS)).map("".join), st.integers(1, 9))
def test_passages_give_the_ids_of_the_whole_text(base, text, shortest):
    encoder = encoder_for(base)
    with (
        patch.multiple(passages, SHORTEST_PASSAGE=shortest, SHORTEST_FIRST_PASSAGE=shortest),
        patch("tokenweir.memo.GENERATION_CHARACTERS", 1000),
    ):
        assert encoder.encode_prompt(text) == encoder.compiled.encode(text, add_special_tokens=False).ids


def test_a_next_turn_encodes_only_what_is_new():
    encoded = []
    cached = passages.PassageCache(lambda text, scope: encoded.append(text) or [len(text)], ["<>"], ["<>"])
    history = "a" * 20_000 + "<>b"
    assert cached.encode(history, b"") == [20_000, 3]
    assert cached.encode(history + "<>cd", b"") == [20_000, 7]
    assert encoded == ["a" * 20_000, "<>b", "<>b<>cd"]


def test_passages_that_differ_only_in_the_middle_are_told_apart():
    cached = passages.PassageCache(lambda text, scope: [text.count("b")], ["<>"], ["<>"])
    assert [cached.encode(f"{'a' * 9000}{middle}{'a' * 9000}<>", b"") for middle in "bc"] == [[1, 0], [0, 0]]


def test_a_key_that_sends_long_texts_gets_a_tokenizer_of_its_own():
    library = Tokenizer(BPE())
    shared = library.compile()
    copies = _OwnCopies(library, shared)
    assert copies.for_text("a" * 9000, b"/salt") is shared
    wait_until(lambda: copies.for_text("a" * 9000, b"01/") is not shared)
    wait_until(lambda: copies.for_text("a" * 9000, b"02/") is not shared)
    assert copies.for_text("a", b"01/salt") is copies.for_text("a", b"01/")
    assert copies.for_text("a", b"01/") is not copies.for_text("a", b"02/")
