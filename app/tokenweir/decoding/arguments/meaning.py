"""What a value is, under its schema: the one answer for the raw values of tags and for values in quotes.

A raw value has no type until the schema gives it one (`typed`). A JSON value has one, and keeps it if it is valid. If
it is not, it may have a plain reading (`plain_reading`): another spelling of the same thing, which is valid. Nothing is
rounded, clamped or guessed, so a value with two such readings has none.
"""

import json
import math
import re
from collections.abc import Callable, Container
from typing import Any, Literal

from msgspec import Struct

from tokenweir.checking.places import Place
from tokenweir.checking.schema import KIND_BY_START, kind_of
from tokenweir.decoding.arguments.json_value import KEYWORDS, is_json, quoted, scalar

ReadingKind = Literal["quoted", "one_item", "case", "blank", "left_out"]
NOT_JSON: Any = object()
NULL_WORDS = ("null", "None")

_KIND_BY_FIRST_CHARACTER = KIND_BY_START | {"T": "boolean", "F": "boolean", "N": "null"}
_PYTHON_LEXEME = re.compile(r"""\s+|'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+"|,\s*[\])}]|[\w.+-]+|.""", re.DOTALL)
_PYTHON_ESCAPE = re.compile(r'\\.|"', re.DOTALL)
_AS_JSON_ESCAPE = {"\\'": "'", '"': '\\"', "\\x": "\\u00"}
_AS_JSON_BRACKET = {"(": "[", ")": "]"}


class Respelling(Struct, frozen=True):
    """A value's plain reading."""

    kind: ReadingKind
    reason: str  # in words that quote none of the output
    text: str = ""  # as JSON. A member that is left out has none


def parsed(text: str) -> Any:
    """The value of some JSON text, or `NOT_JSON`."""
    try:
        return _JSON.decode(text)
    except (ValueError, RecursionError):
        return NOT_JSON


def _finite(number: str) -> float:
    value = float(number)
    if not math.isfinite(value):
        raise ValueError("the number is too large")
    return value


_JSON = json.JSONDecoder(parse_float=_finite, parse_constant=_finite)


def may_spell(start: str, kinds: Container[str]) -> bool:
    """Whether text that starts so may yet spell a value of one of these kinds, other than a string."""
    word = start.strip()
    if not word:
        return True
    kind = _KIND_BY_FIRST_CHARACTER.get(word[0], "string")
    if kind == "string" or kind not in kinds:
        return False
    if kind == "number":
        return not word.strip("0123456789+-.eE")
    if kind in ("object", "array"):
        return True
    return any(keyword.startswith(word) for keyword in KEYWORDS)


def typed(raw: str, place: Place, may_be_string: bool) -> str | None:
    """The JSON for a value that was written without quotes. None if it is a string."""
    word = raw.strip()
    text = _spelled(word, place)
    if text is None:
        return None
    if may_be_string:
        if _is_better_as_string(raw, text, place):
            return None
    elif place.wants_list and text[0] not in '["' and text != "null":  # it may be the list's one item
        item = place.item(0)
        if "string" in item.kinds and _is_better_as_string(raw, text, item):
            return None
    return text


def _spelled(word: str, place: Place) -> str | None:
    """The JSON for a word that spells a value in JSON, or a number or keyword in Python."""
    if text := scalar(word, place.wants_integer):
        return text
    if is_json(word):
        return word
    return None


def _is_better_as_string(raw: str, text: str, place: Place) -> bool:
    """Whether raw text is a string, where it also spells this other value."""
    value = parsed(text)
    if value is NOT_JSON:
        return True
    if place.kinds and not place.accepts(raw):
        return False
    if place.kinds and (raw in place.listed_strings or not place.accepts(value)):
        return True
    return kind_of(value) == "number" and json.dumps(value) != raw.strip()  # such as the version 2.10


def plain_reading(text: str, place: Place, is_optional: bool, reread: Callable[[str], str]) -> Respelling | None:
    """The one plain reading of an invalid value, which is given as JSON text.

    `reread` takes a list or an object for this place, and gives the values in it their own plain readings.
    """
    value = parsed(text)
    candidates = [_as_listed(value, place), _unquoted(value, place), _as_one_item(text, value, place)]
    readings = []
    for candidate in filter(None, candidates):
        spelling = candidate.text
        if spelling[0] in "[{":
            spelling = reread(spelling)
        if _is_valid(spelling, place):
            readings.append(Respelling(candidate.kind, candidate.reason, spelling))
    if len(readings) == 1:
        return readings[0]
    if readings:
        return None
    return _as_nothing(value, place, is_optional)


def _is_valid(text: str, place: Place) -> bool:
    value = parsed(text)
    # `is_json` also refuses half of a surrogate pair, which could not be sent.
    return value is not NOT_JSON and is_json(text) and place.accepts(value, beyond_doubt=True)


def _as_listed(value: Any, place: Place) -> Respelling | None:
    if not isinstance(value, str):
        return None
    folded = value.casefold()
    same = [listed for listed in place.listed_strings if listed.casefold() == folded]
    if len(same) != 1:
        return None
    return Respelling("case", "a listed value was written in another case", quoted(same[0]))


def _unquoted(value: Any, place: Place) -> Respelling | None:
    if not isinstance(value, str):
        return None
    word = value.strip()
    if word.lower() in ("true", "false"):
        word = word.lower()
    text = _spelled(word, place) or _from_python(word)
    if text is None or text[0] == '"':
        return None
    kind = KIND_BY_START[text[0]]
    if kind not in place.kinds:
        return None
    return Respelling("quoted", f"a value of type {kind} was written as a string", text)


def _as_one_item(text: str, value: Any, place: Place) -> Respelling | None:
    if not place.wants_list or value is None:
        return None
    if isinstance(value, str):
        word = value.strip()
        if not word or word[0] == "[" or (word[0] == "(" and _from_python(word)):  # it is nothing, or meant as a list
            return None
        if word in NULL_WORDS and word not in place.item(0).listed_strings:
            return None
    return Respelling("one_item", "one item was written where a list is wanted", f"[{text}]")


def _as_nothing(value: Any, place: Place, is_optional: bool) -> Respelling | None:
    """The reading of a value that says "no value" in a way that the schema does not allow."""
    if isinstance(value, str):
        word = value.strip()
        if word and word not in NULL_WORDS:
            return None
        if not word and _is_valid("null", place):
            return Respelling("blank", "a blank was written for null", "null")
    elif value is not None:
        return None
    if not is_optional:
        return None
    return Respelling("left_out", "null or a blank was written for an optional key that does not allow it")


def _from_python(word: str) -> str | None:
    """The JSON for a list, a tuple or a dict in Python's spelling. Numbers keep their digits."""
    if not word.startswith(("[", "(", "{")):
        return None
    parts = []
    for lexeme in _PYTHON_LEXEME.findall(word):
        if lexeme in ("'", '"'):  # a string with no end
            return None
        if lexeme[0] in "'\"":
            body = _PYTHON_ESCAPE.sub(lambda found: _AS_JSON_ESCAPE.get(found[0], found[0]), lexeme[1:-1])
            parts.append(f'"{body}"')
        elif lexeme[0] in ",()":  # a comma before a closing bracket is dropped
            parts.append(_AS_JSON_BRACKET.get(lexeme[-1], lexeme[-1]))
        else:
            parts.append(scalar(lexeme) or lexeme)
    text = "".join(parts)
    if not is_json(text):
        return None
    return text
