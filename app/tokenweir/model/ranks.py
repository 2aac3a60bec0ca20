"""Vocabularies that come as ranked byte sequences: Mistral's `tekken.json` and Kimi's `tiktoken.model`."""

import base64
from collections.abc import Sequence
from dataclasses import replace

import msgspec
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, pre_tokenizers

from tokenweir.model.source import Folder, read_text
from tokenweir.model.tokenizer_json import BYTE_OF_LETTER, read_vocabulary
from tokenweir.model.vocabulary import ControlToken, Vocabulary

LETTER_OF_BYTE = {byte: letter for letter, byte in BYTE_OF_LETTER.items()}

TEKKEN_NAMED_TOKENS = {"unk_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>"}
# Files up to version 7 do not list their control tokens. These are the ones they have, from id 0 on.
EARLY_TEKKEN_CONTROLS = (
    *("<unk>", "<s>", "</s>", "[INST]", "[/INST]", "[AVAILABLE_TOOLS]", "[/AVAILABLE_TOOLS]", "[TOOL_RESULTS]"),
    *("[/TOOL_RESULTS]", "[TOOL_CALLS]", "[IMG]", "<pad>", "[IMG_BREAK]", "[IMG_END]", "[PREFIX]", "[MIDDLE]"),
    *("[SUFFIX]", "[SYSTEM_PROMPT]", "[/SYSTEM_PROMPT]", "[TOOL_CONTENT]"),
)

# A `tiktoken.model` does not say how text is cut into words. Kimi keeps that in its code, which is never run here.
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
KIMI_WORDS = (
    rf"[\p{{Han}}]+|{_LEAD}{_UPPER}*{_LOWER}+{_CONTRACTION}|{_LEAD}{_UPPER}+{_LOWER}*{_CONTRACTION}"
    r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


class _TekkenConfig(msgspec.Struct):
    pattern: str
    default_vocab_size: int
    default_num_special_tokens: int


class _TekkenToken(msgspec.Struct):
    token_bytes: bytes


class _TekkenControl(msgspec.Struct):
    token_str: str


class _Tekken(msgspec.Struct):
    """Both lists are in the order of their ids, and the control tokens' ids come first."""

    config: _TekkenConfig
    vocab: list[_TekkenToken]
    special_tokens: list[_TekkenControl] | None = None


class _TiktokenControl(msgspec.Struct):
    content: str
    special: bool = True


class _TiktokenConfig(msgspec.Struct):
    added_tokens_decoder: dict[str, _TiktokenControl] = {}


def read_tekken(folder: Folder) -> Vocabulary:
    tekken = folder.read_json("tekken.json", _Tekken)
    ordinary_ids = range(tekken.config.default_num_special_tokens, tekken.config.default_vocab_size)
    ids = {entry.token_bytes: token for token, entry in zip(ordinary_ids, tekken.vocab, strict=False)}
    names = [entry.token_str for entry in tekken.special_tokens or ()] or EARLY_TEKKEN_CONTROLS
    controls = [ControlToken(token, name, special=True) for token, name in enumerate(names)]
    bos = tuple(control.id for control in controls if control.text == TEKKEN_NAMED_TOKENS["bos_token"])
    return replace(_ranked_vocabulary(ids, controls, tekken.config.pattern), prefix_ids=bos)


def read_tiktoken(folder: Folder) -> Vocabulary:
    lines = (line.split() for line in read_text(folder.path / "tiktoken.model").splitlines() if line)
    ids = {base64.b64decode(encoded, validate=True): int(rank) for encoded, rank in lines}
    added = folder.read_json("tokenizer_config.json", _TiktokenConfig).added_tokens_decoder
    controls = [ControlToken(int(token), entry.content, entry.special) for token, entry in added.items()]
    return _ranked_vocabulary(ids, controls, KIMI_WORDS)


def _ranked_vocabulary(ids: dict[bytes, int], controls: Sequence[ControlToken], words: str) -> Vocabulary:
    """Ranked BPE joins the two neighbours that make the lowest id. So every way to halve a token is a merge."""
    vocab = {raw.decode("latin-1").translate(LETTER_OF_BYTE): token for raw, token in ids.items()}
    merges = [
        (spelling[:cut], spelling[cut:])
        for spelling in sorted(vocab, key=vocab.__getitem__)
        for cut in range(1, len(spelling))
        if spelling[:cut] in vocab and spelling[cut:] in vocab
    ]
    vocab |= {control.text: control.id for control in controls}  # which is how an added token gets a chosen id
    tokenizer = Tokenizer(models.BPE(vocab, merges, ignore_merges=True, byte_level=True))
    tokenizer.pre_tokenizer = pre_tokenizers.Split(Regex(words))
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_tokens([AddedToken(control.text, special=control.special, normalized=False) for control in controls])
    return read_vocabulary(tokenizer)
