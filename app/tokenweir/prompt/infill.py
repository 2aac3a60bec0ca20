"""Code completion: a prompt that has the text on both sides of a gap, between the vocabulary's own tokens for that."""

from collections.abc import Sequence

from msgspec import Struct

from tokenweir.errors import RequestError
from tokenweir.model.vocabulary import Piece, Vocabulary

PREFIX, SUFFIX = 0, 1
# The ways in which vocabularies lay it out.
_LAYOUTS: tuple[tuple[str | int, ...], ...] = (
    ("<|fim_prefix|>", PREFIX, "<|fim_suffix|>", SUFFIX, "<|fim_middle|>"),
    ("<fim_prefix>", PREFIX, "<fim_suffix>", SUFFIX, "<fim_middle>"),
    ("<fim-prefix>", PREFIX, "<fim-suffix>", SUFFIX, "<fim-middle>"),
    ("<｜fim▁begin｜>", PREFIX, "<｜fim▁hole｜>", SUFFIX, "<｜fim▁end｜>"),
    ("<|code_prefix|>", PREFIX, "<|code_suffix|>", SUFFIX, "<|code_middle|>"),
    ("▁<PRE>", PREFIX, "▁<SUF>", SUFFIX, "▁<MID>"),
    ("[SUFFIX]", SUFFIX, "[PREFIX]", PREFIX),
)
_FILE_SEPARATORS = ("<|file_sep|>", "<file_sep>", "<|file_separator|>")
_ENDS = (*_FILE_SEPARATORS, "<|fim_pad|>", "<fim_pad>", "<|repo_name|>", "<|endoftext|>", "▁<EOT>")


class Infill(Struct, frozen=True):
    """The text before and after a gap. `files` are the names and texts of others, as context."""

    prefix: str
    suffix: str
    files: Sequence[tuple[str, str]] = ()


def infill_ids(infill: Infill, vocabulary: Vocabulary) -> list[int]:
    tokens = vocabulary.controls_by_text
    layout = next((each for each in _LAYOUTS if all(part in tokens for part in each if isinstance(part, str))), None)
    if layout is None:
        raise RequestError("this model has no tokens for filling in the middle", param="suffix")
    separator: Piece = next((tokens[name] for name in _FILE_SEPARATORS if name in tokens), "\n\n")
    pieces: list[Piece] = []
    for name, text in infill.files:
        pieces += [separator, f"{name}\n{text}"]
    if infill.files:
        pieces.append(separator)
    sides = infill.prefix, infill.suffix
    for part in layout:
        if isinstance(part, str):
            pieces.append(tokens[part])
        else:
            pieces.append(sides[part])
    return [*vocabulary.prefix_ids, *vocabulary.tokenizer.encode_pieces([piece for piece in pieces if piece])]


def infill_end_ids(vocabulary: Vocabulary) -> list[int]:
    """The tokens with which a model says that the gap is filled, beside those that end its turn."""
    return [vocabulary.controls_by_text[name].id for name in _ENDS if name in vocabulary.controls_by_text]
