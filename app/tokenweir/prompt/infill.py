"""Code completion: a prompt that has the text on both sides of a gap, between the vocabulary's own tokens for that."""

from bisect import bisect_left
from collections.abc import Sequence

from msgspec import Struct
from msgspec.structs import replace

from tokenweir.errors import RequestError
from tokenweir.model.vocabulary import Piece, Vocabulary
from tokenweir.waiting import stop_if_abandoned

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
_REPOSITORY_TOKENS = ("<|repo_name|>", "<repo_name>", "<reponame>", "<|fim_repo|>", "<fim-repo>")
# The words that llama-server puts where an editor sends none. Users have tuned their set-ups with them.
_PROJECT_NAME = "myproject\n"
_FILE_NAME = "filename\n"
_BETWEEN_SNIPPETS = "\n\n--- snippet ---\n\n"
_LONGEST_TOKEN = 32  # characters; more text than that for each token that there is room for is not even counted
_ENDS = (*_FILE_SEPARATORS, "<|fim_pad|>", "<fim_pad>", "<|repo_name|>", "<|endoftext|>", "▁<EOT>")


class Infill(Struct, frozen=True):
    """The text before and after a gap. `files` are the names and texts of others, as context."""

    prefix: str
    suffix: str
    files: Sequence[tuple[str, str]] = ()  # oldest first
    is_in_repository: bool = False  # it is laid out as llama-server does it, with a name for the project and the file
    is_trimmed: bool = False


def infill_ids(infill: Infill, vocabulary: Vocabulary) -> list[int]:
    tokens = vocabulary.controls_by_text
    layout = next((each for each in _LAYOUTS if all(part in tokens for part in each if isinstance(part, str))), None)
    if layout is None:
        raise RequestError("this model has no tokens for filling in the middle", param="suffix")
    pieces = _repository(infill, vocabulary)
    sides = infill.prefix, infill.suffix
    for part in layout:
        if isinstance(part, str):
            pieces.append(tokens[part])
        else:
            pieces.append(sides[part])
    return [*vocabulary.prefix_ids, *vocabulary.tokenizer.encode_pieces([piece for piece in pieces if piece])]


def _repository(infill: Infill, vocabulary: Vocabulary) -> list[Piece]:
    """What stands before the file that has the gap."""
    if not infill.is_in_repository:
        return []
    tokens = vocabulary.controls_by_text
    opener = next((tokens[name] for name in _REPOSITORY_TOKENS if name in tokens), None)
    separator = next((tokens[name] for name in _FILE_SEPARATORS if name in tokens), None)
    pieces: list[Piece] = []
    if opener:
        pieces += [opener, _PROJECT_NAME]
    for name, text in infill.files:
        if separator:
            pieces += [separator, f"{name}\n{text}"]
        else:
            pieces.append(_BETWEEN_SNIPPETS + text)
    if separator:
        pieces += [separator, _FILE_NAME]
    return pieces


def trimmed_to_fit(infill: Infill, vocabulary: Vocabulary, room: int) -> Infill:
    """With at most `room` ids. The oldest files go first, and then the text that is furthest from the gap."""

    def fits(candidate: Infill) -> bool:
        stop_if_abandoned()
        length = len(candidate.prefix) + len(candidate.suffix) + sum(len(text) for _, text in candidate.files)
        return length <= room * _LONGEST_TOKEN and len(infill_ids(candidate, vocabulary)) <= room

    def without_files(count: int) -> Infill:
        return replace(infill, files=infill.files[count:], is_trimmed=True)

    def without_characters(count: int) -> Infill:
        """Three quarters of what is kept are for the text before the gap, unless the other side needs less."""
        kept = len(infill.prefix) + len(infill.suffix) - count
        before = min(len(infill.prefix), max(kept * 3 // 4, kept - len(infill.suffix)))
        prefix = infill.prefix[len(infill.prefix) - before :]
        return replace(infill, prefix=prefix, suffix=infill.suffix[: kept - before], files=(), is_trimmed=True)

    if fits(infill):
        return infill
    cut, most = without_files, len(infill.files)
    if not fits(without_files(most)):
        cut, most = without_characters, len(infill.prefix) + len(infill.suffix)
    return cut(bisect_left(range(most), True, key=lambda count: fits(cut(count))))


def infill_end_ids(vocabulary: Vocabulary) -> list[int]:
    """The tokens with which a model says that the gap is filled, beside those that end its turn."""
    return [vocabulary.controls_by_text[name].id for name in _ENDS if name in vocabulary.controls_by_text]
