import base64
import json

import pytest

from tokenweir.errors import SetupError
from tokenweir.model.folder import load_files
from tokenweir.model.vocabulary import ControlToken

PARROT = "🦜".encode()
JOINED = [b"bc", b"ab", b"abc", b" abc", PARROT[:2], b"12", b"34", "中".encode()[:2], "中".encode(), "中a".encode()]
RANKED = [bytes([byte]) for byte in range(256)] + JOINED
ENCODED = [base64.b64encode(raw).decode() for raw in RANKED]


def load(folder, files):
    for name, content in {"chat_template.jinja": "{{ bos_token }}", **files}.items():
        (folder / name).write_text(content if isinstance(content, str) else json.dumps(content))
    return load_files(str(folder))


def tekken(size=100 + 261, **more):
    config = {"pattern": r" ?\p{L}+|\p{N}|\s|[^\s\p{L}\p{N}]+", "default_num_special_tokens": 100}
    vocab = [{"rank": rank, "token_bytes": encoded} for rank, encoded in enumerate(ENCODED)]
    return {"tekken.json": {"config": config | {"default_vocab_size": size}, "vocab": vocab, **more}}


def cut(vocabulary, text):
    return [vocabulary.token_bytes[token] for token in vocabulary.tokenizer.encode(text)]


def test_tekken_joins_the_lowest_rank_first(tmp_path):
    vocabulary = load(tmp_path, tekken()).vocabulary
    assert vocabulary.tokenizer.encode("abcab abc") == [100 + 258, 100 + 257, 100 + 259]
    assert cut(vocabulary, "🦜") == [PARROT[:2], PARROT[2:3], PARROT[3:]]


def test_tekken_drops_the_ranks_beyond_its_size(tmp_path):
    vocabulary = load(tmp_path, tekken(size=100 + 257)).vocabulary
    assert cut(vocabulary, "abc") == [b"a", b"bc"]
    assert max(vocabulary.token_bytes) == 100 + 256


def test_an_early_tekken_has_the_fixed_control_tokens(tmp_path):
    files = load(tmp_path, tekken())
    assert files.vocabulary.tokenizer.encode(files.template.render() + "[INST]a[TOOL_CALLS]") == [1, 3, 100 + 97, 9]
    assert (files.end_ids, files.vocabulary.prefix_ids) == ({2}, (1,))
    assert files.vocabulary_origin == f"tekken.json of {tmp_path}"


def test_a_later_tekken_lists_its_own(tmp_path):
    listed = [{"rank": rank, "token_str": text} for rank, text in enumerate(["<unk>", "<s>", "</s>", "[THINK]"])]
    vocabulary = load(tmp_path, tekken(special_tokens=listed)).vocabulary
    assert vocabulary.controls[3] == ControlToken(3, "[THINK]", special=True)
    assert "[INST]" not in vocabulary.controls_by_text


@pytest.fixture
def kimi(tmp_path):
    added = {"300": {"content": "<|im_end|>", "special": True}, "310": {"content": "<think>", "special": False}}
    ranks = "".join(f"{encoded} {rank}\n" for rank, encoded in enumerate(ENCODED))
    settings = {"added_tokens_decoder": added, "eos_token": "<|im_end|>"}
    return load(tmp_path, {"tiktoken.model": ranks, "tokenizer_config.json": settings})


def test_tiktoken_takes_its_control_tokens_from_the_config(kimi):
    assert kimi.vocabulary.tokenizer.encode("<think>abc<|im_end|>") == [310, 258, 300]
    assert kimi.vocabulary.controls[310] == ControlToken(310, "<think>", special=False)
    assert (kimi.end_ids, kimi.vocabulary.prefix_ids) == ({300}, ())


def test_tiktoken_cuts_words_as_kimi_does(kimi):
    assert cut(kimi.vocabulary, "1234") == [b"12", b"3", b"4"]
    assert cut(kimi.vocabulary, "中a") == ["中".encode(), b"a"]


@pytest.mark.parametrize(
    ("name", "content"), [("tekken.json", {"vocab": []}), ("tiktoken.model", "version https://git-lfs.example/v1\n")]
)
def test_a_damaged_file_is_named(tmp_path, name, content):
    with pytest.raises(SetupError, match=f"{name} is damaged"):
        load(tmp_path, {name: content})
