"""Screens for a constrained leg: that the server keeps to the constraint, and where the value ends."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import msgspec

from tokenweir.decoding.events import CallArguments, CallEnd, CallStart, Event, Text
from tokenweir.errors import RequestError

_SIGNIFICANT = re.compile(r'\\.?|["{}\[\]]', re.DOTALL)
_FIRST_CHARACTERS = {"object": "{", "array": "[", "string": '"'}
_ANY_FIRST_CHARACTER = '{["-0123456789tfn'


def ignored_constraint() -> RequestError:
    return RequestError(
        "the model server ignored a constraint on its output. If it is vLLM, start it without --reasoning-parser: "
        "tokenweir needs no parser flag, and that one turns constraints off until the prompt has closed its reasoning",
        status=502,
        code="upstream_error",
    )


class ChoiceGuard:
    def __init__(self, choices: Sequence[str]) -> None:
        self._choices, self._text = {choice.strip() for choice in choices}, ""

    @property
    def is_done(self) -> bool:
        return self._text.strip() in self._choices

    def __call__(self, event: Event) -> Event:
        self._text += event.text if isinstance(event, Text) else ""
        if not any(choice.startswith(self._text.strip()) for choice in self._choices):
            raise ignored_constraint()
        return event


class JsonGuard:
    """Servers may go on after the value, with whitespace or worse."""

    def __init__(self, schema: Mapping[str, Any]) -> None:
        self.length = 0
        self.is_done = False
        self._first_characters = _FIRST_CHARACTERS.get(str(schema.get("type")), _ANY_FIRST_CHARACTER)
        self._depth = 0
        self._in_string = self._is_escaped = False

    @property
    def is_unfinished(self) -> bool:
        return not self.length or self._depth > 0 or self._in_string

    def __call__(self, event: Event) -> Event | None:
        if isinstance(event, CallStart | CallEnd) and not (self.is_done and isinstance(event, CallStart)):
            return event
        if self.is_done:
            return None
        if not isinstance(event, Text | CallArguments):
            raise ignored_constraint()
        if not self.length and event.text.lstrip()[:1] not in self._first_characters:
            raise ignored_constraint()
        end = self._find_end(event.text)
        self.length += len(event.text[:end] if self.length else event.text[:end].lstrip())
        return msgspec.structs.replace(event, text=event.text[:end]) if self.is_done else event

    def _find_end(self, text: str) -> int:
        start, self._is_escaped = int(self._is_escaped), False
        for found in _SIGNIFICANT.finditer(text, start):
            if found[0][0] == "\\":
                self._is_escaped = found[0] == "\\"
                continue
            if found[0] == '"':
                self._in_string = not self._in_string
            elif not self._in_string:
                self._depth += 1 if found[0] in "{[" else -1
            if not (self._depth or self._in_string):
                self.is_done = True
                return found.end()
        return len(text)
