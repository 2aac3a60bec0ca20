"""Parsing a request most of whose messages have come before, as those of an agent's next turn have."""

from typing import Any

import msgspec

from tokenweir.api.wire import W, Wire, check_depth, parse, validate
from tokenweir.memo import Memo

_SHORTEST_BODY = 16_384  # a shorter one is parsed in less time than it takes to look its messages up
_LONGEST_MESSAGE = 1 << 18  # a longer one is most likely an image, and would push many others out

_split_fields = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode
_split_items = msgspec.json.Decoder(list[msgspec.Raw]).decode


class ResentMessages:
    """The messages of earlier requests, parsed. One whose bytes come again under the same key and salt is reused.

    Both requests then hold the same strings. That takes no more memory, and later stages compare them at no cost.
    """

    def __init__(self) -> None:
        self._parsed: Memo[Wire] = Memo()

    def parse(self, body: bytes, schema: type[W], owner: bytes) -> W:
        """It gives what `wire.parse` does."""
        if len(body) < _SHORTEST_BODY or "messages" not in schema.model_fields:
            return parse(body, schema)
        try:
            fields = _split_fields(body)
            sent = _split_items(fields.pop("messages"))
            scope = schema, owner, bytes(fields.get("cache_salt", b""))
            messages, new = self._look_up(sent, scope)
            data = {name: msgspec.json.decode(value) for name, value in fields.items()}
        except (KeyError, ValueError, RecursionError):  # that parser forgives some of this, and explains the rest
            return parse(body, schema)
        data["messages"] = messages
        check_depth(data)
        request = validate(data, schema)
        for position, spelling in new.items():
            self._parsed.keep((scope, spelling), spelling, vars(request)["messages"][position], 2 * len(spelling))
        return request

    def _look_up(self, sent: list[msgspec.Raw], scope: object) -> tuple[list[Any], dict[int, bytes]]:
        """Each message, as it was parsed before or as plain data. And the bytes of those to keep, by position."""
        messages = []
        new = {}
        for position, raw in enumerate(sent):
            known = None
            if len(raw) <= _LONGEST_MESSAGE:
                spelling = bytes(raw)
                known = self._parsed.find((scope, spelling), spelling)
                if known is None:
                    new[position] = spelling
            messages.append(known or msgspec.json.decode(raw))
        return messages, new
