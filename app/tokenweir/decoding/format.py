"""How a model writes its turn, as data.

Each marker is given as the model writes it, whitespace included, or as a list of spellings of which the first is the
one that the gateway writes. A marker may hold the placeholders in `markers.PLACEHOLDERS`.
"""

import json
from typing import Literal

import msgspec

Spellings = str | tuple[str, ...]


def spellings(marker: Spellings) -> tuple[str, ...]:
    return (marker,) if isinstance(marker, str) else marker


def written(marker: Spellings) -> str:
    return next(iter(spellings(marker)), "")


class _Data(msgspec.Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    pass


class Block(_Data, frozen=True):
    open: Spellings = ""
    close: Spellings = ""


class Calls(_Data, frozen=True):
    """One call is `open`, its arguments (inside `envelope`, if there is one), and `close`."""

    arguments: Literal["json", "tags", "python", "literal"] = "json"
    section: Block | None = None  # around all the calls
    section_per_call: bool = False
    open: Spellings = ""
    envelope: str | None = None  # json: a flat object that holds "{name}" and {arguments}
    parameter: Block | None = None  # tags: around each value; `open` holds {key}, and maybe {type}
    string_type: str = "true"  # tags: the {type} of a string
    quote: Block | None = None  # literal: around every string; tags: around some values
    close: Spellings = ""
    separator: Spellings = ""

    def __post_init__(self) -> None:
        if self.envelope is not None:
            if self.arguments != "json" or not {"{name}", "{arguments}"} <= set(self.envelope_keys().values()):
                raise ValueError('`envelope` needs `arguments: json`, and the values "{name}" and {arguments}')
        elif not all("{name}" in spelling for spelling in spellings(self.open) or [""]):
            raise ValueError("`open` must hold {name}, unless an `envelope` does")
        if self.arguments == "tags" and not (
            self.parameter and "{key}" in written(self.parameter.open) and written(self.parameter.close).strip()
        ):
            raise ValueError("`arguments: tags` needs `parameter`, with an `open` that holds {key} and a `close`")
        if self.arguments == "literal" and self.quote is None:
            raise ValueError("`arguments: literal` needs `quote`")

    def envelope_keys(self) -> dict[str, str]:
        """Each key of the envelope, with its value as text."""
        text = (self.envelope or "{}").replace("{arguments}", '"{arguments}"').replace(": {index}", ": 0")
        try:
            return {key: str(value) for key, value in json.loads(text).items()}
        except (ValueError, AttributeError):
            raise ValueError("`envelope` must be a JSON object") from None


class Format(_Data, frozen=True):
    name: str = "custom"
    reasoning: Block | None = None
    text: Block | None = None  # for models that wrap their answer too
    calls: Calls | None = None
    channels: bool = False  # the turn is a series of messages, so reasoning may come back after text

    def __post_init__(self) -> None:
        if self.reasoning and not (written(self.reasoning.open).strip() and written(self.reasoning.close).strip()):
            raise ValueError("`reasoning` needs both `open` and `close`")
