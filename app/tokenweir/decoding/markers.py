"""Markers: how a spelling in a format is recognised in a stream that may end anywhere.

The parts of a marker that are control tokens match only those tokens, and the rest matches as text. Every part has a
bounded length, which bounds both what is held back and how often it is looked at again.
"""

import re
from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property
from typing import Protocol

from msgspec import Struct

from tokenweir.model.vocabulary import ControlToken, Vocabulary

MAX_BLANK = 256
LINE_BREAKS = "\r\n"
_NAME_CHARACTER = r"[\w!#$%&*+./:;?@\\^|~-]"
PLACEHOLDERS = {
    "name": _NAME_CHARACTER + "{1,256}",
    "id": _NAME_CHARACTER + "{0,256}",
    "index": r"\d{1,9}",
    "key": r"[^\n]{0,256}",
    "type": r"[\w|]{1,32}",
    "any": r"[^\n<>]{0,128}",
}
WIDE_NAME = r"""[^\n<>"(){}\[\]]{1,128}"""  # of a tool that is declared with spaces or the like
_GAP = rf"\s{{0,{MAX_BLANK}}}+"
_HOLE = re.compile(r"\{(" + "|".join(PLACEHOLDERS) + r")\}")
# Models are loose with whitespace wherever the spelling has some, and between two brackets.
_JOINT = re.compile(r"\s+|(?<=[>\]])(?=[<\[{`])|(?<=\})(?=[<\[])|(?<=\{)(?=\")")


class CharacterStream(Protocol):
    text: str
    base: int  # the offset of text[0] in the whole output
    controls: dict[int, ControlToken]  # by offset


class _Hole(Struct, frozen=True):
    name: str


class _Repeat(Struct, frozen=True):
    """The place after a token, where a model may write that token once more."""

    token: ControlToken


_Atom = str | ControlToken | _Repeat | _Hole | None  # a str is one character, and None is optional whitespace


class Match(Struct, frozen=True):
    marker: "Marker"
    start: int
    end: int
    values: Mapping[str, str]  # of the placeholders
    name_start: int
    padding_after: str  # the whitespace that goes with it
    is_slipped: bool  # it is not spelled as the format has it


class Undecided(Struct, frozen=True):
    """The stream ends in what may yet become this marker."""

    marker: "Marker"
    start: int


class Marker:
    """One spelling of a marker. A `last_resort` counts only where no other marker matches."""

    def __init__(
        self, spelling: str, vocabulary: Vocabulary, name: str = PLACEHOLDERS["name"], last_resort: bool = False
    ) -> None:
        self.core = spelling.strip()
        self.is_last_resort = last_resort
        self.padding_before, _, self.padding_after = spelling.partition(self.core)
        atoms = _with_repeats(list(_atoms(self.core, vocabulary)))
        self._last_atom = atoms[-1]
        self.holes = {atom.name for atom in atoms if isinstance(atom, _Hole)}
        self.is_open_ended = isinstance(atoms[-1], _Hole)
        self.head = _HOLE.split(self.core)[0].rstrip()  # the fixed text that it starts with
        # Punctuation alone may well be prose, and a JSON object an answer.
        self.is_distinct = any(map(str.isalpha, _HOLE.sub("", self.core))) and not self.head.startswith("{")
        self._controls = {f"c{n}": atom for n, atom in enumerate(atoms) if isinstance(atom, ControlToken)}
        self.has_token = bool(self._controls)
        self._repeats = {f"c{n}": atom.token for n, atom in enumerate(atoms) if isinstance(atom, _Repeat)}
        self._controls |= self._repeats
        spaced = (f"{token.text} " for token in self._controls.values())
        self._signs_of_spacing = [text for text in spaced if text not in self.core]
        patterns = PLACEHOLDERS | {"name": name}
        parts = [_regex(position, atoms, patterns) for position in range(len(atoms))]
        if self.is_open_ended:
            parts.append("(?=.)")
        elif self.padding_after and self.core[-1].isalnum():
            parts.append(r"(?=[\s<])")  # or it would match the start of a longer word
        grouped = [_grouped(part, n, atoms) for n, part in enumerate(parts)]
        # One regex says that the marker is here, and the other that the text ends in a beginning of it.
        self._whole = re.compile("".join(grouped), re.DOTALL)
        self._start = re.compile(_or_end(grouped) + r"\Z", re.DOTALL)
        # Without groups, so that many can be joined into one search.
        self.candidate = parts[0] + _or_end(parts[1:])

    def match(self, stream: CharacterStream, offset: int, final: bool) -> Match | Undecided | None:
        at, base = offset - stream.base, stream.base
        found = self._whole.match(stream.text, at)
        if found and self._has_its_tokens(found, stream):
            if self._ends_inside_own_token(found, stream):
                return None
            if "name" in self.holes:
                name_start = found.start("name") + base
            else:
                name_start = offset
            # A model that puts a space after the tokens inside a marker also puts one after the last.
            is_spaced = not self.padding_after and any(sign in found[0] for sign in self._signs_of_spacing)
            if is_spaced:
                padding = " "
            else:
                padding = self.padding_after
            is_slipped = self.is_last_resort or any(found[group] for group in self._repeats)
            return Match(self, offset, found.end() + base, found.groupdict(), name_start, padding, is_slipped)
        if not final and (found := self._start.match(stream.text, at)) and self._has_its_tokens(found, stream):
            return Undecided(self, offset)
        return None

    def _ends_inside_own_token(self, found: re.Match[str], stream: CharacterStream) -> bool:
        """As `[CALLS][` would, if its token came twice."""
        token = stream.controls.get(found.end() - 1 + stream.base)
        return token is not None and isinstance(self._last_atom, str) and token in self._controls.values()

    def _has_its_tokens(self, found: re.Match[str], stream: CharacterStream) -> bool:
        """Whether each part that is a control token was written as that token, and not merely spelled like it."""
        return all(
            found[group] is None or stream.controls.get(found.start(group) + stream.base) is token
            for group, token in self._controls.items()
        )


class Markers:
    """Markers that are looked for together. At one place the earlier wins, and wildcards come late."""

    def __init__(self, markers: Iterable[Marker] = ()) -> None:
        self.all = sorted(markers, key=_precedence)
        self._candidates = re.compile("|".join(marker.candidate for marker in self.all) or "(?!)", re.DOTALL)
        self.padding_before = "".join(marker.padding_before for marker in self.all)

    @cached_property
    def signs(self) -> re.Pattern[str]:
        """Finds whatever may start one of them, or be the padding before one."""
        paddings = re.escape(self.padding_before + LINE_BREAKS)
        return re.compile(rf"{self._candidates.pattern}|[{paddings}]\Z", re.DOTALL)

    def __add__(self, other: "Markers") -> "Markers":
        return Markers(self.all + other.all)

    def __bool__(self) -> bool:
        return bool(self.all)

    def __contains__(self, found: Match | Undecided) -> bool:
        return found.marker in self.all

    def match(self, stream: CharacterStream, offset: int, final: bool) -> Match | Undecided | None:
        at = offset - stream.base
        if at < len(stream.text) and not self._candidates.match(stream.text, at):
            return None
        for marker in self.all:
            if found := marker.match(stream, offset, final):
                return found
        return None

    def search(self, stream: CharacterStream, offset: int, final: bool) -> Match | Undecided | None:
        at = offset - stream.base
        while candidate := self._candidates.search(stream.text, at):
            at = candidate.start()
            if found := self.match(stream, at + stream.base, final):
                return found
            at += 1
        return None


def _precedence(marker: Marker) -> tuple[bool, bool, bool]:
    return marker.is_last_resort, marker.holes == {"any"}, bool(marker.holes)


def _atoms(core: str, vocabulary: Vocabulary) -> Iterator[_Atom]:
    joints = {joint.start() for joint in _JOINT.finditer(core)}
    offset = 0
    follows_token = False
    for piece in vocabulary.split(core):
        for atom, spelled in _piece_atoms(piece):
            if offset in joints or (follows_token and spelled.isalpha()):
                yield None
            if not spelled.isspace():
                yield atom
            offset += len(spelled)
            follows_token = isinstance(atom, ControlToken)


def _with_repeats(atoms: list[_Atom]) -> list[_Atom]:
    """Let each token come twice. Not so the last atom: to wait for it would hold up whatever follows the marker."""
    result: list[_Atom] = []
    for position, atom in enumerate(atoms):
        result.append(atom)
        following = next(filter(None, atoms[position + 1 :]), None)
        # If the marker goes on as the token begins, how the text was cut would decide between the two.
        if isinstance(atom, ControlToken) and following not in (None, atom.text[0]):
            result.append(_Repeat(atom))
    return result


def _piece_atoms(piece: str | ControlToken) -> Iterator[tuple[_Atom, str]]:
    if isinstance(piece, ControlToken):
        yield piece, piece.text
        return
    for index, part in enumerate(_HOLE.split(piece)):
        if index % 2:
            yield _Hole(part), f"{{{part}}}"
        else:
            yield from zip(part, part, strict=True)


def _regex(position: int, atoms: list[_Atom], patterns: Mapping[str, str]) -> str:
    atom = atoms[position]
    rest = atoms[position + 1 :]
    if atom is None:
        return _GAP
    if isinstance(atom, str):
        return re.escape(atom)
    if isinstance(atom, ControlToken):
        return re.escape(atom.text)
    if isinstance(atom, _Repeat):
        return f"(?:{re.escape(atom.token.text)})?"
    pattern = patterns[atom.name]
    if tokens := [re.escape(other.text) for other in atoms if isinstance(other, ControlToken)]:
        # It ends at the text of the marker's tokens, or a look-alike would give the marker a second way to match.
        character, brace, length = pattern.rpartition("{")
        pattern = f"(?:(?!{'|'.join(tokens)}){character}){brace}{length}"
    # A placeholder takes all it can, unless it could swallow the start of what follows it.
    following = None
    if rest:
        following = rest[0]
    is_lazy = atom.name in ("key", "any") or (isinstance(following, str) and re.fullmatch(pattern, following))
    if is_lazy:
        return pattern + "?"
    return pattern + "+"


def _grouped(part: str, position: int, atoms: list[_Atom]) -> str:
    """Name a part, so that a match tells where each token lies and what each placeholder holds."""
    if position >= len(atoms):
        return part
    atom = atoms[position]
    if isinstance(atom, ControlToken):
        return f"(?P<c{position}>{part})"
    if isinstance(atom, _Repeat):
        return f"(?P<c{position}>{re.escape(atom.token.text)})?"
    if isinstance(atom, _Hole) and atom not in atoms[:position]:
        return f"(?P<{atom.name}>{part})"
    return part


def _or_end(parts: list[str]) -> str:
    """A regex for these parts in order, or for as many of them as come before the end of the text."""
    return "".join(rf"(?:{part}|\Z)" for part in parts)
