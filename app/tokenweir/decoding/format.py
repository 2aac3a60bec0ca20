"""How a model writes its turn, as data.

Each marker is given as the model writes it, whitespace included, or as a list of spellings of which the first is the
one that the gateway writes. A marker may hold the placeholders in `markers.PLACEHOLDERS`.
"""

import json
import re
from functools import lru_cache
from typing import Literal

import msgspec
from msgspec import Struct

from tokenweir.decoding.markers import PLACEHOLDERS

Spellings = str | tuple[str, ...]

LONGEST_START = 256  # characters, of the markers at a prompt's end
_PLACEHOLDER = re.compile(r"\{(\w+)\}")
_UNQUOTED_PLACEHOLDER = re.compile(r"\{(?:arguments|index)\}(?=\s*[,}])")


def spellings(marker: Spellings) -> tuple[str, ...]:
    if isinstance(marker, str):
        return (marker,)
    return marker


def written(marker: Spellings) -> str:
    return next(iter(spellings(marker)), "")


def _all_hold(marker: Spellings, text: str = "") -> bool:
    """Whether there is a spelling, none is blank, and each holds this text."""
    return all(spelling.strip() and text in spelling for spelling in spellings(marker) or [""])


def _check_placeholders(*markers: Spellings) -> None:
    used = (name for marker in markers for spelling in spellings(marker) for name in _PLACEHOLDER.findall(spelling))
    if unknown := next((name for name in used if name not in PLACEHOLDERS), None):
        raise ValueError(f"{{{unknown}}} is not a placeholder; there are: {', '.join(PLACEHOLDERS)}")


class _Data(msgspec.Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    pass


class Delimiters(_Data, frozen=True):
    open: Spellings = ""
    close: Spellings = ""

    def __post_init__(self) -> None:
        _check_placeholders(self.open, self.close)

    @property
    def has_both_ends(self) -> bool:
        return _all_hold(self.open) and _all_hold(self.close)


JSON_QUOTES = Delimiters('"', '"')  # unlike any other quotes, these come with escapes


class Calls(_Data, frozen=True):
    """One call is `open`, its arguments (inside `envelope`, if there is one), and `close`."""

    arguments: Literal["json", "tags", "python", "literal"] = "json"
    section: Delimiters | None = None  # around all the calls
    section_per_call: bool = False
    open: Spellings = ""
    envelope: str | None = None  # json: a flat object that holds "{name}" and {arguments}
    parameter: Delimiters | None = None  # tags: around each value; `open` holds {key}, and maybe {type}
    string_type: str = "true"  # tags: the {type} of a string
    item_key: str | None = None  # tags: the {key} of an array's items, if arrays and objects are tags within tags
    quote: Delimiters | None = None  # literal: around every string; tags: around some values
    close: Spellings = ""
    separator: Spellings = ""

    def __post_init__(self) -> None:
        _check_placeholders(self.open, self.close, self.separator)
        if self.envelope is not None:
            if self.arguments != "json" or not {"{name}", "{arguments}"} <= set(self.envelope_keys().values()):
                raise ValueError('`envelope` needs `arguments: json`, and the values "{name}" and {arguments}')
        elif not _all_hold(self.open, "{name}"):
            raise ValueError("`open` must hold {name}, unless an `envelope` does")
        if self.arguments == "tags" and not (
            self.parameter and self.parameter.has_both_ends and _all_hold(self.parameter.open, "{key}")
        ):
            raise ValueError("`arguments: tags` needs `parameter`, with an `open` that holds {key} and a `close`")
        if self.arguments == "literal" and self.quote is None:
            raise ValueError("`arguments: literal` needs `quote`")
        if self.quote and not self.quote.has_both_ends:
            raise ValueError("`quote` needs both `open` and `close`")

    def envelope_keys(self) -> dict[str, str]:
        """Each key of the envelope, with its value as text."""
        text = _UNQUOTED_PLACEHOLDER.sub(r'"\g<0>"', self.envelope or "{}")
        try:
            return {key: str(value) for key, value in json.loads(text).items()}
        except (ValueError, AttributeError):
            raise ValueError("`envelope` must be a JSON object") from None


class Format(_Data, frozen=True, cache_hash=True):
    name: str = "custom"
    reasoning: Delimiters | None = None
    text: Delimiters | None = None  # for models that wrap their answer too
    calls: Calls | None = None
    channels: bool = False  # the turn is a series of messages, so reasoning may come back after text

    def __post_init__(self) -> None:
        if self.reasoning and not self.reasoning.has_both_ends:
            raise ValueError("`reasoning` needs both `open` and `close`")


class Start(Struct, frozen=True):
    """The part of the turn that the prompt already holds. The parser reads it first, and reports none of it."""

    markers: str = ""
    prefill: str | None = None  # the client's own text after the markers, which the reply continues

    @classmethod
    def after(cls, prompt: str, format: Format, prefill: str | None = None) -> "Start":
        """`prompt` is the rendered text, up to the prefill if there is one."""
        # To strip the whole of a long prompt would copy it.
        if prompt[-LONGEST_START:].isspace():
            tail = prompt
        else:
            tail = prompt[-2 * LONGEST_START :]
        end = tail.rstrip()
        marker = next(filter(end.endswith, _starting_markers(format)), None)
        if not marker:
            return cls("", prefill)
        return cls(tail[len(end) - len(marker) :], prefill)


@lru_cache(maxsize=256)
def _starting_markers(format: Format) -> list[str]:
    """Those that a prompt may end with, the longest first."""
    blocks = [block for block in (format.text, format.reasoning) if block]
    markers = [marker for block in blocks for marker in spellings(block.open)]
    if not format.channels:  # there a closer ends any message, and says nothing of reasoning
        markers += [marker for block in blocks for marker in spellings(block.close)]
    if format.calls:  # some templates write the first half of an opener, and leave the name to the model
        markers += [opener.partition("{")[0] for opener in spellings(format.calls.open)]
    return sorted(map(str.strip, markers), key=len, reverse=True)
