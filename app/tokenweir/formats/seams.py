"""Where one marker may end and the next begin, so that comparing two renderings never cuts a marker in half."""

import re
from itertools import accumulate

_OPENING, _CLOSING = r"<\[{◁«‹⟨⟦《【「", r">\]}▷»›⟩⟧》】」"
# A word between two tags joins them, since some markers are a name between two tokens.
_SEAM = re.compile(
    rf"""
      (?=\n) | (?<=\n)
    | (?<=[{_CLOSING},;]) (?=[{_OPENING}\],\s])
    | (?<=[\s\[]) (?=[{_OPENING}])
    | (?<=\[) (?=\s)
    | (?<=\s) (?=[\s\]])
    """,
    re.VERBOSE,
)


def pieces(text: str) -> list[str]:
    return list(filter(None, _SEAM.split(text)))


def marks(text: str) -> list[str]:
    """The pieces that are not blank."""
    return [piece.strip() for piece in pieces(text) if piece.strip()]


def shared_start(text: str, other: str) -> str:
    """As many of the first pieces of `text` as `other` starts with."""
    return max(filter(other.startswith, accumulate(pieces(text), initial="")), key=len)


def shared_end(text: str, other: str) -> str:
    ends = accumulate(reversed(pieces(text)), lambda end, piece: piece + end, initial="")
    return max(filter(other.endswith, ends), key=len)


def first_mark(text: str) -> str:
    """The start of a text, to the end of the whitespace after its first mark."""
    _, _, rest = text.partition(marks(text)[0]) if text.strip() else ("", "", "")
    return text.removesuffix(rest.lstrip())


def last_mark(text: str) -> str:
    """The end of a text, from its last mark on."""
    return text[text.rindex(marks(text)[-1]) :] if text.strip() else ""


def leading_space(text: str) -> str:
    return text.removesuffix(text.lstrip())


def trailing_space(text: str) -> str:
    return text.removeprefix(text.rstrip())


def squeezed(text: str) -> str:
    return "".join(text.split())
