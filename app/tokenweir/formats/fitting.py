"""The built-in formats that may suit a template, respelled with its whitespace.

Reading is lenient about whitespace, but the gateway also writes markers, and those should be just what the model knows.
"""

from collections.abc import Iterable
from typing import Any

import msgspec
from msgspec.structs import asdict, replace

from tokenweir.decoding.format import Calls, Format, spellings, written
from tokenweir.formats.probes import CALL, TWO_CALLS
from tokenweir.formats.samples import Samples
from tokenweir.formats.seams import squeezed


def candidates(known: Iterable[Format], derived: Format, samples: Samples) -> list[Format]:
    """The formats to try on a template that renders calls, the most fitting first."""
    text = samples.by_probe[CALL].prompt + samples.output(CALL)
    written_alike, only_readable = [], []
    for format in sorted(known, key=lambda format: _differences(format, derived)):
        calls, shown = format.calls, derived.calls
        if calls is None or not _occurs(spellings(calls.section.open if calls.section else calls.open), text):
            continue
        if shown and TWO_CALLS not in samples.by_probe:
            shown = replace(shown, separator=written(calls.separator))
        if _outline(calls) == _outline(shown):
            written_alike.append(_combined(_respelled(calls, shown), format, derived))
        else:
            only_readable.append(format)
    # One that has the template's opener as a later spelling knows more of the model than the template shows.
    better_informed = [
        format for format in only_readable if format.calls and _occurs(spellings(format.calls.open)[1:], text)
    ]
    ordered = [
        *written_alike,
        *(_combined(format.calls, format, derived) for format in better_informed),
        *([derived] if derived.calls else []),
        *(_combined(format.calls, format, derived) for format in only_readable),
        *only_readable,
    ]
    return list(dict.fromkeys(ordered))


def _differences(format: Format, derived: Format) -> int:
    """Which decides between formats that have the same calls."""
    pairs = (format.reasoning, derived.reasoning), (format.text, derived.text)
    return sum(_outline(own and own.open) != _outline(shown and shown.open) for own, shown in pairs)


def _occurs(markers: Iterable[str], text: str) -> bool:
    """A cheap test, on what comes before any placeholder, that spares most formats the self-check."""
    return any(squeezed(marker.partition("{")[0]) in squeezed(text) for marker in markers)


def _combined(calls: Calls | None, format: Format, derived: Format) -> Format:
    """Reasoning, text and calls are independent choices, except among channels."""
    if format.channels:
        return format
    knows_text = format.text and derived.text and written(derived.text.open) in spellings(format.text.open)
    return replace(derived, name=format.name, calls=calls, text=format.text if knows_text else derived.text)


def _outline(part: object) -> Any:
    """What is written, but for whitespace."""
    if isinstance(part, msgspec.Struct):
        return {key: _outline(value) for key, value in asdict(part).items()}
    return squeezed(written(part)) if isinstance(part, str | tuple) else part


def _respelled(part: Any, shown: Any) -> Any:
    """`shown`, which has the same outline, with the further spellings of `part`."""
    if isinstance(part, msgspec.Struct):
        return replace(part, **{key: _respelled(value, getattr(shown, key)) for key, value in asdict(part).items()})
    return (shown, *part[1:]) if isinstance(part, tuple) else shown
