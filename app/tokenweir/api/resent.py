"""Parsing a request most of which has come before.

A program sends the same tools and settings with each request, and an agent also sends all its earlier messages.
"""

from functools import cache
from typing import Annotated, Any

import msgspec
from pydantic import FailFast, TypeAdapter

from tokenweir.api.wire import W, Wire, check_depth, may_be_too_deep, parse
from tokenweir.memo import Memo

_SHORTEST_HISTORY = 16_384  # bytes. A shorter one is parsed in less time than it takes to look its messages up
_LONGEST_PART = 1 << 18  # a longer one is most likely an image, and would push many others out
_REQUEST_CHARACTERS = 8192  # about what a request takes with all its defaults

_split_fields = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode
_split_items = msgspec.json.Decoder(list[msgspec.Raw]).decode


class ResentParts:
    """The parts of earlier requests, parsed: each message, and all the other fields together.

    A part whose bytes come again under the same key and salt is reused. Both requests then hold the same objects. That
    takes no more memory, and later stages compare them at no cost.
    """

    def __init__(self) -> None:
        self._messages: Memo[Wire] = Memo()
        self._settings: Memo[Any] = Memo()  # each a request with no messages

    def parse(self, body: bytes, schema: type[W], owner: bytes) -> W:
        """It gives what `wire.parse` does."""
        if "messages" not in schema.__pydantic_fields__:
            return parse(body, schema)
        try:
            return self._from_parts(body, schema, owner)
        except (KeyError, ValueError, RecursionError):  # that parser forgives some of this, and explains the rest
            pass
        return parse(body, schema)

    def _from_parts(self, body: bytes, schema: type[W], owner: bytes) -> W:
        fields = _split_fields(body)
        scope = schema, owner, bytes(fields.get("cache_salt", b""))
        messages = self._read_messages(fields.pop("messages"), schema, scope)
        spelling = msgspec.json.encode(fields)
        hint = scope, len(spelling)  # so settings that differ only in a seed take one place between them
        known: W | None = self._settings.find(hint, spelling)
        if known:
            return known.model_copy(update={"messages": messages})
        data = msgspec.json.decode(spelling)
        if may_be_too_deep(spelling):
            check_depth(data)
        request = schema.model_validate({**data, "messages": messages})
        if len(spelling) <= _LONGEST_PART:
            settings = request.model_copy(update={"messages": []})
            self._settings.keep(hint, spelling, settings, 2 * len(spelling) + _REQUEST_CHARACTERS)
        return request

    def _read_messages(self, sent: msgspec.Raw, schema: type[Wire], scope: object) -> list[Wire]:
        new: dict[int, bytes] = {}
        is_long = len(sent) >= _SHORTEST_HISTORY
        if is_long:
            given, new = self._look_up(_split_items(sent), scope)
        else:
            given = msgspec.json.decode(sent)
        if is_long or may_be_too_deep(bytes(sent)):
            check_depth({"messages": given})
        messages = _adapter_of_messages(schema).validate_python(given)
        for position, spelling in new.items():
            self._messages.keep((scope, spelling), spelling, messages[position], 2 * len(spelling))
        return messages

    def _look_up(self, sent: list[msgspec.Raw], scope: object) -> tuple[list[Any], dict[int, bytes]]:
        """Each message, as it was parsed before or as plain data. And the bytes of those to keep, by position."""
        messages = []
        new = {}
        for position, raw in enumerate(sent):
            known = None
            if len(raw) <= _LONGEST_PART:
                spelling = bytes(raw)
                known = self._messages.find((scope, spelling), spelling)
                if known is None:
                    new[position] = spelling
            messages.append(known or msgspec.json.decode(raw))
        return messages, new


@cache
def _adapter_of_messages(schema: type[Wire]) -> TypeAdapter[list[Wire]]:
    field = schema.model_fields["messages"]
    with_bounds: Any = Annotated[field.annotation, *field.metadata, FailFast()]
    return TypeAdapter(with_bounds)
