"""The built-in formats that may suit a template, respelled with its whitespace.

Reading is lenient about whitespace, but the gateway also writes markers, and those should be just what the model knows.
"""

from collections.abc import Iterable
from typing import Any

import msgspec
from msgspec.structs import asdict, replace

from tokenweir.decoding.format import Block, Calls, Format, spellings, written
from tokenweir.formats.samples import Sample
from tokenweir.formats.seams import squeezed


def candidates(known: Iterable[Format], derived: Format, call: Sample) -> list[Format]:
    """The formats to try on a template that renders `call`, the most fitting first."""
    text = call.prompt + call.output
    possible = [format for format in known if format.calls and _occurs(_outer_openers(format.calls), text)]
    alike = [format for format in possible if _is_alike(format.calls, derived.calls)]
    alike.sort(
        key=lambda format: -_is_alike(format.reasoning, derived.reasoning) - _is_alike(format.text, derived.text)
    )
    # One that has the template's opener as a later spelling knows more of the model than the template shows.
    versed = [format for format in possible if format.calls and _occurs(spellings(format.calls.open)[1:], text)]
    ordered = [
        *(_fitted(format, derived) for format in [*alike, *versed]),
        *([derived] if derived.calls else []),
        *(_fitted(format, derived) for format in possible),
        *possible,
    ]
    return list(dict.fromkeys(ordered))


def _outer_openers(calls: Calls) -> tuple[str, ...]:
    return spellings(calls.section.open if calls.section else calls.open)


def _occurs(markers: Iterable[str], text: str) -> bool:
    """A cheap test, on what comes before any placeholder, that spares most formats the self-check."""
    return any(squeezed(marker.partition("{")[0]) in squeezed(text) for marker in markers)


def _fitted(format: Format, derived: Format) -> Format:
    """Reasoning, text and calls are independent choices, except among channels."""
    if format.channels:
        return format
    calls = _respelled(format.calls, derived.calls) if _is_alike(format.calls, derived.calls) else format.calls
    return replace(derived, name=format.name, calls=calls)


def _is_alike(part: Calls | Block | None, other: Calls | Block | None) -> bool:
    return bool(_outline(part) == _outline(other))


def _outline(part: object) -> Any:
    """What is written, but for whitespace."""
    if isinstance(part, msgspec.Struct):
        return {key: _outline(value) for key, value in asdict(part).items()}
    return squeezed(written(part)) if isinstance(part, str | tuple) else part


def _respelled(part: Any, model: Any) -> Any:
    """`model`, which is alike, with the further spellings of `part`."""
    if isinstance(part, msgspec.Struct):
        return replace(part, **{key: _respelled(value, getattr(model, key)) for key, value in asdict(part).items()})
    return (model, *part[1:]) if isinstance(part, tuple) else model
