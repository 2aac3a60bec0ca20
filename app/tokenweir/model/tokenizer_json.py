"""The vocabulary of a Hugging Face `tokenizer.json`."""

import json
from collections.abc import Iterator
from typing import Any, Literal

from tokenizers import CompiledTokenizer, Tokenizer

from tokenweir.errors import SetupError
from tokenweir.model.tokenizer import BYTE_TOKEN, HuggingFaceTokenizer
from tokenweir.model.vocabulary import ControlToken, Vocabulary

METASPACE = "\u2581"
_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_UNPRINTABLE = [byte for byte in range(256) if byte not in _PRINTABLE]
# Byte-level BPE spells each byte as one printable character.
BYTE_OF_LETTER = {chr(byte): byte for byte in _PRINTABLE} | {chr(256 + n): byte for n, byte in enumerate(_UNPRINTABLE)}


def read_vocabulary(tokenizer: Tokenizer) -> Vocabulary:
    tokenizer.padding = tokenizer.truncation = None
    encoder = HuggingFaceTokenizer(tokenizer)
    steps = {step["type"]: step for step in _decoder_steps(tokenizer)}
    if not steps.keys() & {"ByteLevel", "Metaspace", "Replace"}:
        raise SetupError("this tokenizer is neither byte-level BPE nor SentencePiece, the two kinds that are served")
    controls = {
        token: ControlToken(token, added.content, added.special)
        for token, added in encoder.compiled.added_tokens.items()
        if added.content.replace(METASPACE, "").strip() and not BYTE_TOKEN.fullmatch(added.content)
    }
    to_bytes = _sentencepiece_bytes
    if "ByteLevel" in steps:
        to_bytes = _byte_level_bytes
    token_bytes = {token: to_bytes(spelling) for spelling, token in encoder.compiled.get_vocab().items()}
    token_bytes |= {token: control.text.encode() for token, control in controls.items()}
    return Vocabulary(encoder, token_bytes, controls, _first_token_drops(steps), _prefix_ids(encoder.compiled))


def _decoder_steps(tokenizer: Tokenizer) -> Iterator[dict[str, Any]]:
    if tokenizer.decoder is not None:
        decoder = json.loads(tokenizer.decoder.__getstate__())
        yield from decoder.get("decoders", [decoder])


def _byte_level_bytes(spelling: str) -> bytes:
    try:
        return bytes(map(BYTE_OF_LETTER.__getitem__, spelling))
    except KeyError:  # an added token is stored as plain text
        return spelling.encode()


def _sentencepiece_bytes(spelling: str) -> bytes:
    byte = BYTE_TOKEN.fullmatch(spelling)
    if byte:
        return bytes.fromhex(byte[1])
    return spelling.replace(METASPACE, " ").encode()


def _first_token_drops(steps: dict[str, dict[str, Any]]) -> Literal["nothing", "one space", "all spaces"]:
    if "Metaspace" in steps and steps["Metaspace"].get("prepend_scheme") != "never":
        return "all spaces"
    if steps.get("Strip", {}).get("start"):
        return "one space"
    return "nothing"


def _prefix_ids(compiled: CompiledTokenizer) -> tuple[int, ...]:
    bare, wrapped = compiled.encode("a", add_special_tokens=False).ids, compiled.encode("a").ids
    if bare:
        return tuple(wrapped[: wrapped.index(bare[0])])
    return ()
