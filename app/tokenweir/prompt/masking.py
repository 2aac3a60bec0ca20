"""A client's text stays text.

Before rendering, a secret mark is put into each control token that the client spelled. The mark is only digits and
replaces nothing, so the template trims, escapes and quotes the text as it would have. Afterwards the prompt is cut at
the marks: the character before one is the client's, and cannot be part of a control token.
"""

import json
import os
import re
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from itertools import accumulate, groupby, repeat
from typing import Any, TypeVar

import msgspec

from tokenweir.decoding.events import ToolCall
from tokenweir.decoding.format import Format
from tokenweir.model.files import ModelFiles
from tokenweir.model.vocabulary import Piece, Vocabulary, any_of
from tokenweir.prompt.conversation import Message, Tool
from tokenweir.prompt.message_format import parse_object

T = TypeVar("T")

BOUNDARY = "\0"  # between strings that are joined to be searched at once

# Some vocabularies add tokens for words and HTML tags, which mean nothing more to the model than what they spell.
ORDINARY_TEXT = re.compile(
    r"[^<>\[\]|｜]+|</?(?:[abipqsu]|h[1-6r]|t[dhr]|t(?:able|head|body|foot)|[dou]l|d[dt]|li|br|em|su[bp]|div|span|img"
    r"|pre|code|html|head|body|title|header|footer|caption|strong|iframe|blockquote|bbox|form|script|style)>"
)
# Templates look these up and compare them, so they have to stay intact even where `<function>` is a token.
SCHEMA_WORDS = frozenset(
    {"type", "function", "name", "description", "parameters", "properties", "required", "items", "enum", "default"}
    | {"object", "array", "string", "integer", "number", "boolean", "null"}
)
DELETION = re.compile(r"""replace\(\s*(["'])([^"'\\])[^"']*\1\s*,\s*(?:""|'')""")  # of a word, by a template


class ControlPatterns:
    """Each pattern ends on a character that is part of a spelling, and starts with a literal, which is fast to find."""

    def __init__(self, files: ModelFiles, format: Format) -> None:
        # Numbered tokens come in thousands, and one shape stands for them all.
        shapes = {re.sub("[0-9]+", "0", spelling.strip()) for spelling in _guarded(files, format)}
        deleted = "".join(match[2] for match in DELETION.finditer(files.template.source))
        seam = rf"\s*+(?:{BOUNDARY}|\Z)"
        if deleted:  # once the template has deleted a word, the texts on both sides of it meet
            seam += f"|[{re.escape(deleted)}]"
        by_initial = defaultdict(list)
        for shape in filter(None, shapes):
            by_initial[shape[0]].append(shape[1:])
        self.in_text = [_opening(initial, rests, seam) for initial, rests in by_initial.items()]
        self.in_data = [_tag_name(shapes), *self.in_text]


def _guarded(files: ModelFiles, format: Format) -> list[str]:
    used = "\n".join([files.template.source, *files.template.named_tokens.values(), str(msgspec.to_builtins(format))])
    return [
        control.text
        for control in files.vocabulary.controls.values()
        if control.special
        or control.id in files.end_ids
        or not ORDINARY_TEXT.fullmatch(control.text)
        or (control.text in used and not control.text.strip().isalnum())
    ]


def _opening(initial: str, rests: list[str], seam: str) -> re.Pattern[str]:
    """The first character of a whole spelling, or of its start at a seam, where other text may complete it."""
    ahead = _any_shape(rests)
    if not initial.isalnum():
        ahead += f"|{_any_shape(rest[:length] for rest in rests for length in range(len(rest)))}(?:{seam})"
    return re.compile(f"{_any_shape([initial])}(?={ahead})")


def _tag_name(shapes: Iterable[str]) -> re.Pattern[str]:
    """A spelling without its brackets, at the start of a string: some templates write a key as `<key>`."""
    names = {shape[1:-1] for shape in shapes if len(shape) > 2}
    names |= {name.removeprefix("/") for name in names}
    return re.compile(rf"{BOUNDARY}\s*+{_any_shape(names - SCHEMA_WORDS - {''})}(?![\w-])")


def _any_shape(shapes: Iterable[str]) -> str:
    return any_of(shapes).replace("0", "[0-9]+")


JSON_STRING = re.compile(r'"(?:[^"\\]++|\\.)*+"')
_AS_PAIRS = json.JSONDecoder(object_pairs_hook=list)  # some templates print the text, with any repeated key
_SLICE = 8192  # characters, which stay in the processor's cache
SURROGATE = re.compile("[\ud800-\udfff]")


class Unmasked(msgspec.Struct, frozen=True):
    """Rendered text. The characters at the `guarded` offsets are a client's, and no part of a control token."""

    text: str
    guarded: list[int]

    def cut(self, start: int, end: int) -> "Unmasked":
        if not self.guarded:
            return Unmasked(self.text[start:end], [])
        inside = self.guarded[bisect_left(self.guarded, start) : bisect_left(self.guarded, end)]
        return Unmasked(self.text[start:end], [offset - start for offset in inside])

    def spells_control(self, vocabulary: Vocabulary) -> bool:
        """Most marks at a seam turn out to have prevented nothing."""
        return any(vocabulary.spells_control_at(self.text, offset) for offset in self.guarded)

    def pieces(self, vocabulary: Vocabulary) -> list[Piece]:
        pieces: list[Piece] = []
        start = 0
        for offset in self.guarded:
            pieces += [*vocabulary.split(self.text[start:offset]), self.text[max(offset, start) : offset + 1]]
            start = offset + 1
        return _joined(pieces + vocabulary.split(self.text[start:]))


class Mask:
    """One for each prompt, so that a mark cannot be learnt. With no `spellings`, it only replaces lone surrogates."""

    def __init__(self, spellings: ControlPatterns | None) -> None:
        self._has_marked = False
        self._in_text: list[re.Pattern[str]] = []
        self._in_data: list[re.Pattern[str]] = []
        if spellings:
            self._in_text = spellings.in_text
            self._in_data = spellings.in_data

    @cached_property
    def mark(self) -> str:
        return secret_number()

    def tools(self, tools: Sequence[Tool]) -> Sequence[Tool]:
        """If they need no mark, they are the same object."""
        masked: Sequence[Tool] = self._data(tools, self._in_data)
        return masked

    def data(self, value: T) -> T:
        """For documents, and a template's variables."""
        masked: T = self._data(value, self._in_text)
        return masked

    def at_end(self, text: str) -> str:
        self._has_marked = True
        end = len(text.rstrip())
        return text[:end] + self.mark + text[end:]

    def remove(self, text: str) -> str:
        return well_formed(text.replace(self.mark, ""))

    def unmask(self, masked: str) -> "Unmasked":
        if not self._has_marked:
            return Unmasked(well_formed(masked), [])
        *marked, _ = stretches = well_formed(masked).split(self.mark)
        return Unmasked("".join(stretches), [end - 1 for end in accumulate(map(len, marked))])

    def message(self, message: Message) -> Message:
        """If it needs no mark, it is the same message."""
        given = message.text, message.reasoning, message.calls, message.call_id, message.name
        masked = (
            self._text(message.text, self._in_text),
            message.reasoning and self._text(message.reasoning, self._in_text),
            message.calls and [self._call(call) for call in message.calls],
            message.call_id and self._string(message.call_id, self._in_data),
            message.name and self._string(message.name, self._in_data),
        )
        if masked == given:
            return message
        return Message(message.role, *masked)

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
        if masked == value:
            return literal[0]
        return json.dumps(masked, ensure_ascii=False)

    def _data(self, value: Any, patterns: list[re.Pattern[str]]) -> Any:
        if value and self._affects(value, patterns):
            return self._copy(value, patterns)
        return value

    def _affects(self, value: object, patterns: list[re.Pattern[str]]) -> bool:
        joined = BOUNDARY + BOUNDARY.join(_strings_in(value))
        return any(map(re.Pattern.search, patterns, repeat(joined)))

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
        self._has_marked = True
        return match[0] + self.mark


def secret_number() -> str:
    """Its first digit comes only once, so it cannot be found too early among the digits beside it."""
    return f"9{int.from_bytes(os.urandom(9)):024o}"


def well_formed(text: str) -> str:
    """The text with each lone surrogate replaced."""
    if text.isascii():
        return text
    try:
        for start in range(0, len(text), _SLICE):
            text[start : start + _SLICE].encode("utf-32")  # the fastest way to find one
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
        if is_text:
            joined.append("".join(map(str, run)))
        else:
            joined += run
    return joined
