"""A token as it is shown."""

import codecs
from collections.abc import Iterable
from typing import Literal

import msgspec

from tokenweir.model.vocabulary import Vocabulary

Role = Literal["prompt", "reasoning", "content", "name", "arguments", "structure", "trimmed", "dropped", "held"]
Kind = Literal["text", "control", "unknown"]


class Span(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """A stretch of a token that became one thing. A character stands in the token that completes it."""

    role: Role
    text: str  # safe to print: but for line feeds, what cannot be seen is written as an escape


class Token(msgspec.Struct, frozen=True, omit_defaults=True, gc=False):
    id: int
    bytes: str  # in hex
    spans: list[Span]
    kind: Kind = "text"
    held_until: int | None = None  # the position of the token that released it; one past the last is the reply's end
    by_gateway: bool = False


def show_token(
    vocabulary: Vocabulary,
    token: int,
    stretches: Iterable[tuple[Role, str]],
    held_until: int | None = None,
    by_gateway: bool = False,
) -> Token:
    raw = vocabulary.token_bytes.get(token)
    kind: Kind = "unknown" if raw is None else "control" if token in vocabulary.controls else "text"
    spans = [Span(role, _legible(text)) for role, text in stretches]
    return Token(token, (raw or b"").hex(" "), spans, kind, held_until, by_gateway)


def prompt_tokens(vocabulary: Vocabulary, ids: Iterable[int]) -> list[Token]:
    decode = codecs.getincrementaldecoder("utf-8")("replace").decode
    return [
        show_token(vocabulary, token, [("prompt", decode(vocabulary.token_bytes.get(token, b"")))]) for token in ids
    ]


def _legible(text: str) -> str:
    if text.isprintable():
        return text
    return "".join(each if each.isprintable() or each == "\n" else repr(each)[1:-1] for each in text)
