"""The spellings that a model slips into, worked out from those of its format. They are read, and never written."""

import re
from collections.abc import Iterator
from itertools import pairwise

from msgspec.structs import replace

from tokenweir.decoding.format import Calls, Delimiters, Format, Spellings, spellings, written
from tokenweir.model.vocabulary import ControlToken, Vocabulary

_FIRST_TAG = re.compile(r"<[^<>{}\s]+>|\[[A-Z_]+\]")
_TYPE_ATTRIBUTE = re.compile(r"""\s+\w+=(["']?)\{type\}\1""")
_CLOSING_TAG = re.compile(r"(?P<stem>\s*</[^a-z{]*[a-z]{3})[^<>{}]*>(?P<padding>\s*)")
_WORD = re.compile(r"[A-Za-z]\w+")
_PLACEHOLDER = re.compile(r"\{\w+\}")

# The ways of writing a call that are common enough for any model to fall into.
_COMMON_SYNTAXES = (
    Calls(envelope='{"name": "{name}", "arguments": {arguments}}'),
    Calls(
        "tags",
        open="<function={name}>\n",
        parameter=Delimiters("<parameter={key}>\n", "\n</parameter>\n"),
        close="</function>",
    ),
    Calls(
        "tags",
        open='<invoke name="{name}">\n',
        parameter=Delimiters('<parameter name="{key}">', "</parameter>\n"),
        close="</invoke>",
    ),
    Calls("python", open="{name}"),
    Calls("tags", open="{name}", parameter=Delimiters("<arg_key>{key}</arg_key><arg_value>", "</arg_value>")),
)


def other_syntaxes(calls: Calls) -> list[Calls]:
    """Each common syntax, as it would stand between this format's outer markers."""
    if calls.section:
        outer = calls.section.close
    else:
        outer = calls.close
    closers = tuple(last_tag for closer in spellings(outer) for last_tag in _FIRST_TAG.findall(closer)[-1:])
    section = Delimiters(close=closers)
    syntaxes = []
    for other in _COMMON_SYNTAXES:
        if other.close:
            syntaxes.append(replace(other, section=section))
        else:
            syntaxes.append(replace(other, close=closers))
    return syntaxes


def block_spellings(format: Format) -> list[str]:
    blocks = filter(None, (format.reasoning, format.text))
    return [spelling for block in blocks for marker in (block.open, block.close) for spelling in spellings(marker)]


def telling_tag(marker: Spellings, rivals: list[str]) -> str:
    """The tag that a longer marker starts with, if it can mean nothing else: no rival holds it."""
    spelling = written(marker).strip()
    tag = _FIRST_TAG.match(spelling)
    is_telling = tag and tag[0] != spelling and not any(tag[0] in rival for rival in rivals)
    if tag and is_telling:
        return tag[0]
    return ""


def call_openers(calls: Calls, rivals: list[str]) -> Iterator[str]:
    """An opener without the words before its name, or without a name that its envelope has too."""
    opener = written(calls.open)
    if calls.envelope and "{name}" in opener:
        yield opener.replace("{name}", "")
    elif (tag := telling_tag(opener, rivals)) and re.fullmatch(r"[\w:.]+\{name\}", opener.removeprefix(tag)):
        yield tag + "{name}"


def headers_less_a_tag(calls: Calls) -> Iterator[str]:
    """A header before JSON, without each of its tags in turn."""
    if calls.arguments != "json" or calls.envelope:
        return
    header = written(calls.open)
    for tag in _FIRST_TAG.finditer(header):
        rest = header[: tag.start()] + header[tag.end() :]
        if "}{" not in rest:  # nothing would tell where one placeholder ends and the next begins
            yield rest


def closer_parts(marker: Spellings) -> list[str]:
    """The tag and the punctuation of a closer that has both, such as the bracket that ends a list of calls."""
    closer = written(marker).strip()
    tags = _FIRST_TAG.findall(closer)
    if len(tags) != 1:
        return []
    rest = closer.replace(tags[0], "").strip()
    if not rest or _WORD.search(rest):
        return []
    return [rest, tags[0]]


def last_tags(marker: Spellings) -> list[str]:
    """The tag that ends a header after its name, and may come twice."""
    after_name = written(marker).partition("{name}")[2]
    return _FIRST_TAG.findall(after_name)[-1:]


def parameter_openers(marker: Spellings) -> Iterator[str]:
    """An opener without its type, or without one of two tags that stand together after its key."""
    opener = written(marker)
    if _TYPE_ATTRIBUTE.search(opener):
        yield _TYPE_ATTRIBUTE.sub("", opener)
    before, _, after = opener.partition("{key}")
    if len(tags := _FIRST_TAG.findall(after)) == 2:
        yield from (f"{before}{{key}}{tag}" for tag in tags)


def value_openers(marker: Spellings) -> list[str]:
    """The tag that is the last of an opener's several, and may come twice."""
    return _FIRST_TAG.findall(written(marker).partition("{key}")[2])[1:]


def parameter_closers(marker: Spellings) -> Iterator[str]:
    """A closing tag that starts as the right one does."""
    if tag := _CLOSING_TAG.fullmatch(written(marker)):
        yield f"{tag['stem']}{{any}}>{tag['padding']}"


def header_tokens(format: Format, vocabulary: Vocabulary) -> list[str]:
    """The hidden tokens that a marker's words follow. Where no marker comes of one, its words would be left over."""
    tokens = []
    for spelling in block_spellings(format):
        pieces = vocabulary.split(spelling.strip())
        for piece, following in pairwise(pieces):
            if isinstance(piece, ControlToken) and piece.special and isinstance(following, str):
                tokens.append(piece.text)
    return list(dict.fromkeys(tokens))


def header_words(format: Format, vocabulary: Vocabulary) -> frozenset[str]:
    markers = block_spellings(format)
    if format.calls:
        markers += spellings(format.calls.open)
    texts = (piece for marker in markers for piece in vocabulary.split(marker) if isinstance(piece, str))
    return frozenset(word for text in texts for word in _WORD.findall(_PLACEHOLDER.sub("", text)))
