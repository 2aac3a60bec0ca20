"""llama.cpp streams no id for a token that ends inside a character. Its text and its count tell which it was."""

import codecs
from functools import lru_cache

from tokenweir.model.vocabulary import Vocabulary


def fill_gap(vocabulary: Vocabulary, content: str, reported: list[int], missing: int) -> list[int]:
    """All the ids of an event whose `content` also holds the text of `missing` tokens before the reported ones."""
    text, own = content.encode(), b"".join(vocabulary.token_bytes.get(token, b"") for token in reported)
    fragments, longest = _fragments(vocabulary)
    if text.endswith(own):
        text = text[: len(text) - len(own)]
        if (dropped := _split(text, missing, fragments, longest)) is not None:
            return dropped + reported
    elif not all(token in vocabulary.controls for token in reported):
        reported = []
    # The server has replaced ill-formed bytes, so the ids are beyond recovery. Keep the text.
    return [fragments[byte] for byte in (bytes([value]) for value in text) if byte in fragments] + reported


@lru_cache(maxsize=16)
def _fragments(vocabulary: Vocabulary) -> tuple[dict[bytes, int], int]:
    """The tokens that are single bytes or hold part of a character, and the length of the longest."""
    whole, controls = vocabulary.whole_texts, vocabulary.controls
    tokens = vocabulary.token_bytes.items()
    fragments = {raw: token for token, raw in tokens if token not in controls and (len(raw) == 1 or token not in whole)}
    return fragments, max(map(len, fragments), default=0)


def _split(text: bytes, count: int, fragments: dict[bytes, int], longest: int) -> list[int] | None:
    """Exactly `count` tokens that spell the text, each of which ends inside a character."""
    paths: dict[int, list[int]] = {0: []}  # by how many bytes they spell
    for _ in range(count):
        paths = {
            end: [*path, fragments[text[start:end]]]
            for start, path in paths.items()
            for end in range(start + 1, min(start + longest, len(text)) + 1)
            if text[start:end] in fragments and codecs.utf_8_decode(text[:end], "replace", False)[1] < end
        }
        if not paths:
            break
    return paths.get(len(text))
