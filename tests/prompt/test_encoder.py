import pytest
from tokenizers import AddedToken, piece_normalizers

from tests.support.models import GPT2, T5, tokenizer_with, vocabulary_with
from tokenweir.model.tokenizer_json import read_vocabulary


@pytest.mark.parametrize(("base", "prepend"), [(GPT2, None), (T5, "always"), (T5, "first")])
def test_pieces_get_the_tokenizers_own_ids(base, prepend):
    tokenizer = tokenizer_with(["<|a|>", "<b>"], base)
    tokenizer.add_tokens([AddedToken("<|greedy|>", lstrip=True, rstrip=True, special=True), AddedToken("\n\n\n")])
    if prepend:
        tokenizer.piece_normalizer = piece_normalizers.Metaspace(prepend=prepend)
    vocabulary = read_vocabulary(tokenizer)
    for text in ("one<|a|>two <b> three  <|greedy|>\n four\n\n\nfive<b><|a|>", "<b>one", "é 🌍", ""):
        assert vocabulary.tokenizer.encode_pieces(vocabulary.split(text)) == vocabulary.tokenizer.encode(text)


def test_a_string_stays_ordinary_tokens_whatever_it_spells():
    vocabulary = vocabulary_with("<|a|>", "<b>")
    control = vocabulary.controls_by_text["<b>"]
    ordinary = vocabulary_with().tokenizer.encode("x <|a|> <b>y")
    assert vocabulary.tokenizer.encode_pieces([control, "x <|a|>", " <b>y", control]) == [
        control.id,
        *ordinary,
        control.id,
    ]


@pytest.mark.parametrize(("base", "word"), [(GPT2, "hello"), (T5, "</s>")])
def test_a_control_token_that_the_model_itself_holds_is_spelled_out(base, word):
    vocabulary = vocabulary_with(word, base=base)
    ids = vocabulary.tokenizer.encode_pieces([word])
    assert vocabulary.controls_by_text[word].id not in ids
    assert vocabulary.spell(ids).endswith(word[1:])
