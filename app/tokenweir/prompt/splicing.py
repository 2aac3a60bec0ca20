"""Putting the model's own ids in place of the template's spelling of its past turns.

A turn starts where the prompt that it answered ends, which its anchor tells. It goes on to the next end token. That
stretch is read like a reply, and replaced only if it holds the whole turn and nothing else: so the template still
decides what the prompt keeps.
"""

import re
from collections.abc import Iterator, Sequence
from hashlib import sha256

from msgspec import Struct

from tokenweir.decoding.decoder import read_pieces
from tokenweir.decoding.events import ToolCall, Turn
from tokenweir.decoding.format import LONGEST_START, Start, written
from tokenweir.decoding.grammar import Grammar
from tokenweir.model.ids import Ids
from tokenweir.model.vocabulary import any_of
from tokenweir.prompt.conversation import Anchor, Message, Tool
from tokenweir.prompt.masking import Unmasked
from tokenweir.prompt.message_format import parse_object
from tokenweir.waiting import stop_if_abandoned


class Splice(Struct, frozen=True):
    """A stretch of the rendered text, and the ids that take its place."""

    start: int
    end: int
    ids: Sequence[int]
    text: str = ""  # of those ids
    own_call_ids: Sequence[tuple[str, str]] = ()  # the template's and the model's, for the results that follow


def anchor_of(rendering: str) -> Anchor:
    return Anchor(len(rendering), sha256(rendering.encode()).digest())


def are_same_calls(calls: Sequence[ToolCall], others: Sequence[ToolCall]) -> bool:
    """Arguments are compared as JSON values, since clients parse them and dump them again."""
    return len(calls) == len(others) and all(map(_is_same_call, calls, others))


def _is_same_call(call: ToolCall, other: ToolCall) -> bool:
    if call.name != other.name:
        return False
    if call.arguments == other.arguments:
        return True
    value = parse_object(call.arguments)
    return value is not None and _is_same_value(value, parse_object(other.arguments))


def _is_same_value(value: object, other: object) -> bool:
    """In Python, True equals 1."""
    if isinstance(value, dict) and isinstance(other, dict):
        return value.keys() == other.keys() and all(_is_same_value(value[key], other[key]) for key in value)
    if isinstance(value, list) and isinstance(other, list):
        return len(value) == len(other) and all(map(_is_same_value, value, other))
    return value == other and isinstance(value, bool) == isinstance(other, bool)


class Splicer:
    """Finds the recalled turns in one model's prompts."""

    def __init__(self, grammar: Grammar, end_ids: frozenset[int]) -> None:
        self._grammar = grammar
        self._vocabulary = vocabulary = grammar.vocabulary
        self._end_token = re.compile(
            any_of(vocabulary.controls[token].text for token in end_ids & vocabulary.controls.keys())
        )
        self._call_id = re.compile(_call_id_pattern(grammar))

    def splices(self, prompt: Unmasked, messages: Sequence[Message], tools: Sequence[Tool]) -> Iterator[Splice]:
        anchored = list(_anchored(prompt.text, messages))
        limits = [start for start, _ in anchored[1:]] + [len(prompt.text)]
        for (start, message), limit in zip(anchored, limits, strict=False):
            stop_if_abandoned()
            assert message.spelling
            ids = Ids(message.spelling.items, message.spelling.length)
            own = message.spelling.text
            end = start + len(own)
            if prompt.text.startswith(own, start, limit) and self._end_of_turn(prompt, end, limit) == end:
                yield Splice(start, end, ids, own)
                continue
            found = self._end_of_turn(prompt, start, limit)
            if found is None:
                continue
            end = found
            stretch = prompt.cut(start, end)
            state = Start.after(prompt.text[max(start - LONGEST_START, 0) : start], self._grammar.format)
            if _is_whole(read_pieces(self._grammar, state, tools, stretch.pieces(self._vocabulary)), message):
                call_ids = zip(self._call_id.findall(stretch.text), self._call_id.findall(own), strict=False)
                yield Splice(start, end, ids, own, list(call_ids))

    def _end_of_turn(self, prompt: Unmasked, start: int, limit: int) -> int | None:
        for token in self._end_token.finditer(prompt.text, start, limit):
            if not (prompt.guarded and prompt.cut(*token.span()).guarded):
                return token.start()
        return None


def _call_id_pattern(grammar: Grammar) -> str:
    """What finds the ids of calls, by the text that leads up to one. In a format that writes none, it finds nothing."""
    calls = grammar.format.calls
    opening = ""
    if calls:
        opening = written(calls.open) + (calls.envelope or "")
    before, has_id, _ = opening.partition("{id}")
    if not has_id:
        return "(?!)"
    lead = r"\s*".join(map(re.escape, before.rpartition("}")[2].split()))
    return rf"{lead}(\w{{6,64}})"


def _anchored(text: str, messages: Sequence[Message]) -> Iterator[tuple[int, Message]]:
    """The recalled turns whose own prompts this one starts with. The text is hashed once for them all."""
    # Where the template has dropped old reasoning, a later turn's prompt may be the shorter.
    turns = sorted(((each.spelling.after, each) for each in messages if each.spelling), key=lambda turn: turn[0].length)
    digest = sha256()
    hashed = 0
    for anchor, message in turns:
        digest.update(text[hashed : anchor.length].encode())
        hashed = anchor.length
        if digest.digest() == anchor.digest:
            yield anchor.length, message


def _is_whole(shown: Turn, message: Message) -> bool:
    """Templates trim."""
    has_same_prose = (shown.text.strip(), shown.reasoning.strip()) == (message.text.strip(), message.reasoning.strip())
    return has_same_prose and are_same_calls(shown.calls, message.calls)
