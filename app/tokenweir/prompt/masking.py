"""A client's text stays text.

Before rendering, a secret mark is put into each control token that the client spelled. The mark is only digits and
replaces nothing, so the template trims, escapes and quotes the text as it would have. Afterwards the prompt is cut at
the marks: the character before one is the client's, and cannot be part of a control token.
"""

import json
import re
import secrets
from collections.abc import Mapping
from itertools import accumulate, groupby
from typing import Any

from msgspec.structs import replace

from tokenweir.decoding.events import ToolCall
from tokenweir.model.vocabulary import Piece, Vocabulary
from tokenweir.prompt.conversation import Conversation, Message
from tokenweir.prompt.dialect import parse_object
from tokenweir.prompt.spellings import BOUNDARY, ControlPatterns

JSON_STRING = re.compile(r'"(?:[^"\\]++|\\.)*+"')
_AS_PAIRS = json.JSONDecoder(object_pairs_hook=list)  # some templates print the text, with any repeated key
SURROGATE = re.compile("[\ud800-\udfff]")


class Mask:
    """One for each prompt, so that a mark cannot be learnt. With no `spellings`, it only replaces lone surrogates."""

    def __init__(self, spellings: ControlPatterns | None) -> None:
        self.mark = secret_number()
        self._in_text = spellings.in_text if spellings else []
        self._in_data = spellings.in_data if spellings else []

    def apply(self, conversation: Conversation) -> Conversation:
        return replace(
            conversation,
            messages=[self._message(message) for message in conversation.messages],
            tools=self._data(conversation.tools, self._in_data),
            template_kwargs=self._data(conversation.template_kwargs, self._in_text),
        )

    def at_end(self, text: str) -> str:
        end = len(text.rstrip())
        return text[:end] + self.mark + text[end:]

    def remove(self, text: str) -> str:
        return _well_formed(text.replace(self.mark, ""))

    def encode(self, masked: str, vocabulary: Vocabulary) -> tuple[str, list[int]]:
        """The text without its marks, and its ids."""
        *marked, last = stretches = _well_formed(masked).split(self.mark)
        text = "".join(stretches)
        # Most marks at a seam turn out to have prevented nothing.
        if not any(vocabulary.spells_control_at(text, end - 1) for end in accumulate(map(len, marked))):
            return text, vocabulary.encoder.encode(text)
        cut = [piece for stretch in marked for piece in (*vocabulary.split(stretch[:-1]), stretch[-1:])]
        return text, vocabulary.encoder.encode_pieces(_joined(cut + vocabulary.split(last)))

    def _message(self, message: Message) -> Message:
        given = message.text, message.reasoning, message.calls, message.call_id, message.name
        masked = (
            self._text(message.text, self._in_text),
            message.reasoning and self._text(message.reasoning, self._in_text),
            message.calls and [self._call(call) for call in message.calls],
            message.call_id and self._string(message.call_id, self._in_data),
            message.name and self._string(message.name, self._in_data),
        )
        return message if masked == given else Message(message.role, *masked)

    def _call(self, call: ToolCall) -> ToolCall:
        parsed = parse_object(call.arguments, _AS_PAIRS)
        if not self._affects([call.id, call.name, call.arguments if parsed is None else parsed], self._in_data):
            return call
        if parsed is None:
            arguments = self._text(call.arguments, self._in_text)
        else:  # string by string, since an escape may hide a spelling
            arguments = JSON_STRING.sub(self._json_string, call.arguments)
        return ToolCall(self._string(call.id, self._in_data), self._string(call.name, self._in_data), arguments)

    def _json_string(self, literal: re.Match[str]) -> str:
        value = json.loads(literal[0])
        masked = self._string(value, self._in_data)
        return literal[0] if masked == value else json.dumps(masked, ensure_ascii=False)

    def _data(self, value: Any, patterns: list[re.Pattern[str]]) -> Any:
        return self._copy(value, patterns) if self._affects(value, patterns) else value

    def _affects(self, value: object, patterns: list[re.Pattern[str]]) -> bool:
        joined = BOUNDARY + BOUNDARY.join(_strings_in(value))
        return any(pattern.search(joined) for pattern in patterns)

    def _copy(self, value: object, patterns: list[re.Pattern[str]]) -> object:
        if isinstance(value, str):
            return self._string(value, patterns)
        if isinstance(value, list | tuple):
            return [self._copy(item, patterns) for item in value]
        if isinstance(value, Mapping):
            return {self._copy(key, patterns): self._copy(item, patterns) for key, item in value.items()}
        return value

    def _string(self, value: str, patterns: list[re.Pattern[str]]) -> str:
        """With a boundary before it, for the patterns that look at its start."""
        return self._text(BOUNDARY + value, patterns)[1:]

    def _text(self, text: str, patterns: list[re.Pattern[str]]) -> str:
        for pattern in patterns:
            text = pattern.sub(self._marked, text)
        return text

    def _marked(self, match: re.Match[str]) -> str:
        return match[0] + self.mark


def secret_number() -> str:
    """Its first digit comes only once, so it cannot be found too early among the digits beside it."""
    return f"9{secrets.randbits(72):024o}"


def _well_formed(text: str) -> str:
    try:
        if not text.isascii():
            text.encode()  # much faster than a search
    except UnicodeEncodeError:
        return SURROGATE.sub("\ufffd", text)
    return text


def _strings_in(value: object) -> list[str]:
    strings, pending = [], [value]
    for item in pending:  # which grows, so that depth costs no stack
        if isinstance(item, str):
            strings.append(item)
        elif isinstance(item, (list, tuple)):
            pending += item
        elif isinstance(item, (dict, Mapping)):  # `dict` first, as the quicker test
            pending += item
            pending += item.values()
    return strings


def _joined(pieces: list[Piece]) -> list[Piece]:
    joined: list[Piece] = []
    for is_text, group in groupby(filter(None, pieces), key=lambda piece: isinstance(piece, str)):
        run = list(group)
        joined += ["".join(map(str, run))] if is_text else run
    return joined
