r"""The regular expressions of a request's schemas: compiled when they are needed, and run within a budget.

A pattern matches a string, does not match it, or leaves it in doubt. There are two causes of doubt:

- Clients' validators disagree. `\w`, `\d` and `\b` know only ASCII in JavaScript (Ajv, Zod), and every script in
  Python (Pydantic, jsonschema). So `^\w+$` takes "José" for some clients, and we cannot tell which one is asking.
- The answer would cost too much, or the pattern cannot be compiled. That is reported as unenforced.

A value gets the benefit of the doubt, since to mend a valid one would change what the model meant.
"""

import re
import time
from collections.abc import Iterator
from contextlib import contextmanager

import jsonschema_rs

MAX_SECONDS = 0.1  # of CPU, for all the patterns of one request
MAX_SECONDS_AHEAD = 0.005  # of those, for compiling patterns that no value has needed yet
MAX_PATTERN_LENGTH = 8192
# Looking around, or back, can take time that grows with the square of the text.
MAX_BACKTRACKED_LENGTH = 2048
_COMPILED_BYTES = 1 << 20
LINEAR_ENGINE = jsonschema_rs.RegexOptions(size_limit=_COMPILED_BYTES)
_BACKTRACKING_ENGINE = jsonschema_rs.FancyRegexOptions(backtrack_limit=20_000, size_limit=_COMPILED_BYTES)

_ESCAPE_OR_CLASS = re.compile(r"\\.|\[(?:\\.|[^\]\\])*+\]?|\.", re.DOTALL)
_ESCAPE = re.compile(r"\\.", re.DOTALL)
_INNERMOST_GROUP = re.compile(r"\((?:\?:|(?!\?))[^()]*\)")
_LEADING_LOOKAHEADS = re.compile(r"\^(?:\(\?[=!][^()]*\))++[^()|]*")
_BACK_REFERENCE = re.compile(r"\\[1-9k]")
_BOUNDARIES = {r"\b": r"(?:(?<=\w)(?!\w)|(?<!\w)(?=\w))", r"\B": r"(?:(?<=\w)(?=\w)|(?<!\w)(?!\w))"}


class Patterns:
    """The patterns of one request, and the time that they have taken."""

    def __init__(self) -> None:
        self._seconds = 0.0
        self._compiled: dict[str, _Regex | None] = {}

    def is_known_to_be_unusable(self, source: str) -> bool:
        """Whether a pattern cannot be compiled. Once a few milliseconds are spent, that is left for its first use."""
        return self._seconds < MAX_SECONDS_AHEAD and self._regex(source) is None

    def is_linear(self, source: str) -> bool:
        """Whether a pattern can be used, and neither looks around nor refers back."""
        regex = self._regex(source)
        return regex is not None and regex.is_linear

    def for_keys(self, source: str) -> str | None:
        """A key of `patternProperties` as the validator is to run it, with classes that know every script."""
        for spelling in (_widened(source, r"\p{L}\p{N}", r"\p{Nd}"), source):
            if self.is_linear(spelling):
                return spelling
        return None

    def verdicts(self, source: str, text: str) -> set[bool]:
        """What clients' validators say of a match: one answer, or both. There is none if it cannot be found out."""
        verdicts = set()
        for spelling in _dialects(source, text):
            verdicts.add(self._search(spelling, text))
        return {verdict for verdict in verdicts if verdict is not None}

    def _search(self, source: str, text: str) -> bool | None:
        regex = self._regex(source)
        if regex is None or self._seconds > MAX_SECONDS:
            return None
        with self._timed():
            return regex.search(text)

    def _regex(self, source: str) -> "_Regex | None":
        if source not in self._compiled:
            if self._seconds > MAX_SECONDS or len(source) > MAX_PATTERN_LENGTH:
                return None
            with self._timed():
                self._compiled[source] = _compile(source)
        return self._compiled[source]

    @contextmanager
    def _timed(self) -> Iterator[None]:
        started = time.thread_time()
        yield
        self._seconds += time.thread_time() - started


class _Regex:
    """A compiled pattern. Raises ValueError if the engine does not take it."""

    def __init__(self, source: str, is_linear: bool) -> None:
        self.is_linear = is_linear
        self._source = source
        engine: jsonschema_rs.RegexOptions | jsonschema_rs.FancyRegexOptions = _BACKTRACKING_ENGINE
        if is_linear:
            engine = LINEAR_ENGINE
        self._validator = jsonschema_rs.Draft202012Validator({"pattern": source}, pattern_options=engine)

    def search(self, text: str) -> bool | None:
        """Whether the pattern is found in the text. None if that would take too long to tell."""
        if len(text) > MAX_BACKTRACKED_LENGTH and not (self.is_linear or _looks_ahead_only_once(self._source)):
            return None
        try:
            self._validator.validate(text)
        except jsonschema_rs.ValidationError as error:
            if isinstance(error.kind, jsonschema_rs.ValidationErrorKind.Pattern):
                return False
            return None  # the engine gave up
        except ValueError:  # half of a surrogate pair
            return None
        return True


def _compile(source: str) -> _Regex | None:
    for is_linear in (True, False):
        try:
            return _Regex(source, is_linear)
        except ValueError:
            continue
    return None


def _looks_ahead_only_once(source: str) -> bool:
    r"""Whether a pattern looks ahead only from the start of the text, as `^(?!\s*$).+` does. That takes linear time."""
    if _BACK_REFERENCE.search(source):
        return False
    outline = _ESCAPE_OR_CLASS.sub("x", source)
    for _ in range(8):  # levels of plain groups
        outline = _INNERMOST_GROUP.sub("x", outline)
    return bool(_LEADING_LOOKAHEADS.fullmatch(outline))


def _dialects(source: str, text: str) -> set[str]:
    """Spellings of a pattern that read this text as JavaScript does, and as Python does."""
    if text.isascii() and "\r" not in text:
        return {source}
    # A class of all letters compiles to 50 KB for each repetition. Only those that the text holds can matter.
    beyond_ascii = sorted(character for character in set(text) if not character.isascii())
    letters = _as_ranges([character for character in beyond_ascii if character.isalnum()])
    digits = _as_ranges([character for character in beyond_ascii if character.isdecimal()])
    # The engine follows JavaScript, except that its `\b` follows Python.
    javascript = _ESCAPE_OR_CLASS.sub(lambda found: _BOUNDARIES.get(found[0], found[0]), source)
    return {javascript, _widened(source, letters, digits)}


def _as_ranges(characters: list[str]) -> str:
    """Sorted letters or digits as the inside of a class. Neighbours are joined where only their like lies between."""
    ranges: list[list[str]] = []
    for character in characters:
        if ranges and _is_unbroken(ranges[-1][1], character):
            ranges[-1][1] = character
        else:
            ranges.append([character, character])
    return "".join(f"{first}-{last}" for first, last in ranges)


def _is_unbroken(first: str, last: str) -> bool:
    between = map(chr, range(ord(first), ord(last) + 1))
    if first.isdecimal():
        return all(map(str.isdecimal, between))
    return all(map(str.isalnum, between))


def _widened(source: str, letters: str, digits: str) -> str:
    r"""A pattern whose `\w` and `\d` take these characters too, and whose dot stops only at a line feed."""
    inside_class = {r"\w": f"0-9A-Za-z{letters}_", r"\d": f"{digits}0-9"}
    inside_class[r"\W"] = f"[^0-9A-Za-z{letters}_]"
    inside_class[r"\D"] = f"[^{digits}0-9]"

    def widen(found: re.Match[str]) -> str:
        part = found[0]
        if part == ".":
            return r"(?:.|[\r\u2028\u2029])"
        if part in (r"\W", r"\D"):
            return inside_class[part]
        if part in inside_class:
            return f"[{inside_class[part]}]"
        if part.startswith("["):
            return _widened_class(part, inside_class)
        return part

    return _ESCAPE_OR_CLASS.sub(widen, source)


def _widened_class(part: str, inside_class: dict[str, str]) -> str:
    """One class in brackets. Classes do not nest, so a negated escape in it becomes an alternative beside it."""
    escapes = _ESCAPE.findall(part)
    negated = [inside_class[escape] for escape in (r"\W", r"\D") if escape in escapes]

    def widen(found: re.Match[str]) -> str:
        if found[0] in (r"\W", r"\D"):
            return r"\x00"  # which both of them hold, so the class is never left empty
        return inside_class.get(found[0], found[0])

    rest = _ESCAPE.sub(widen, part)
    if not negated:
        return rest
    if part.startswith("[^"):
        return f"(?:(?!{'|'.join(negated)}){rest})"
    return f"(?:{'|'.join(negated)}|{rest})"
