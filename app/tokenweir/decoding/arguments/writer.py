"""Where the readers put the JSON that they produce."""

import re
from collections.abc import Callable
from json.encoder import encode_basestring

import msgspec

_NUMBER = re.compile(r"-?(?:0|[1-9][0-9]*)(?:\.[0-9]+)?(?:[eE][+-]?[0-9]+)?")
KEYWORDS = {"true": "true", "false": "false", "null": "null", "True": "true", "False": "false", "None": "null"}


class JsonWriter:
    def __init__(self, pass_on: Callable[[str], None] | None = None) -> None:
        self.parts: list[str] = []
        self.in_value = False  # whether the model's next token is part of a value, not of the structure around it
        self._pass_on = pass_on

    @property
    def text(self) -> str:
        return "".join(self.parts)

    def write(self, text: str) -> None:
        if text:
            self.parts.append(text)
            if self._pass_on:
                self._pass_on(text)

    def write_escaped(self, text: str) -> None:
        """Write a stretch of a string, without quotes."""
        self.write(encode_basestring(text)[1:-1])


def quoted(text: str) -> str:
    return encode_basestring(text)


def scalar(word: str) -> str | None:
    """The JSON for a number or a keyword. A number stays as written, so that it loses no digit."""
    return word if _NUMBER.fullmatch(word) else KEYWORDS.get(word)


def is_json(text: str) -> bool:
    try:
        msgspec.json.decode(text, type=msgspec.Raw)
    except (ValueError, RecursionError):
        return False
    return True
