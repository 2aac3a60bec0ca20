"""The choice of a model's format, among the built-in ones and the one derived from its template.

The self-check decides. The model's name plays no part.
"""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import msgspec
from msgspec.structs import asdict, replace

from tokenweir.decoding.format import Calls, Format, spellings, written
from tokenweir.formats.definitions import builtin_formats, read_format
from tokenweir.formats.derivation import derive_calls, derive_turn
from tokenweir.formats.hints import (
    also_unmarked,
    described_calls,
    hinted_reasoning,
    hinted_text,
    instructed_calls,
    reading_both,
    with_other_efforts,
)
from tokenweir.formats.samples import CALL, TEXT, TWO_CALLS, Samples, render_samples, squeezed
from tokenweir.formats.selfcheck import ProbeResult, SelfCheck, Verdict, doubts_about
from tokenweir.model.files import ModelFiles
from tokenweir.prompt.capabilities import TemplateCapabilities

__all__ = ["ProbeResult", "Recognition", "recognise"]

_PLAIN_CALLS = "hermes"  # what a model is taught when its template knows nothing of tools
_SEE_CHECK = "`tokenweir check` shows the details"


@dataclass(frozen=True)
class Recognition:
    """A model's format, and the evidence for it."""

    format: Format
    reason: str  # one line: how the format was found, or why calls cannot be read
    probes: tuple[ProbeResult, ...] = ()
    end_ids: frozenset[int] = frozenset()  # the tokens with which the template ends a reply
    doubts: tuple[str, ...] = ()  # what could not be verified

    @property
    def is_fully_served(self) -> bool:
        return self.passes_probes and not self.doubts

    @property
    def passes_probes(self) -> bool:
        return self.format.calls is not None and not any(probe.problem for probe in self.probes)


def recognise(
    files: ModelFiles,
    capabilities: TemplateCapabilities,
    setting: str | Mapping[str, Any] = "auto",
    *,
    use_builtins: bool = True,
) -> Recognition:
    """`setting` is "auto", a built-in format's name, or a format written out. One that is set is always used."""
    samples = render_samples(files, capabilities)
    check = SelfCheck(samples, files.vocabulary)
    if setting != "auto":
        verdict = check.run(read_format(setting))
        reason = "the format was set in the configuration"
        if not verdict.format.calls:
            reason += ", and has no calls"
    else:
        if use_builtins:
            known = list(builtin_formats().values())
        else:
            known = []
        find = partial(_find_calls, files, capabilities, known, samples, check)
        turn = derive_turn(samples, hinted_reasoning(files, samples, known))
        reasoning = with_other_efforts(turn.reasoning, samples)
        verdict, reason = find(replace(turn, reasoning=reasoning, text=turn.text or hinted_text(files, samples)))
        if TEXT in verdict.failed:  # a wrong guess at the blocks must not cost the model its answers
            verdict, reason = find(Format(turn.name))
    doubts = tuple(doubts_about(verdict.format, files, capabilities, samples))
    if not _reads_instructed(verdict.format, samples, check):
        doubts += ("the template's instructions ask for calls in a shape that the format does not read",)
    return Recognition(verdict.format, _explained(reason, verdict), verdict.results, samples.end_ids, doubts)


def _reads_instructed(format: Format, samples: Samples, check: SelfCheck) -> bool:
    instructed = instructed_calls(samples)
    return not (instructed and format.calls) or check.reads(format, instructed)


def _find_calls(
    files: ModelFiles,
    capabilities: TemplateCapabilities,
    known: list[Format],
    samples: Samples,
    check: SelfCheck,
    turn: Format,
) -> tuple[Verdict, str]:
    if CALL in samples.by_probe:
        return _find_rendered_calls(turn, known, samples, check)
    if not (capabilities.shows_tools or capabilities.renders_calls):
        format = read_format(_PLAIN_CALLS)
        reason = "the template knows nothing of tools, so the model is asked for calls as tagged JSON"
    elif described := described_calls(files, samples, known):
        format = described
        reason = "the template renders no calls, so their markers come from its instructions or the vocabulary"
    else:
        return check.run(_text_only(turn)), "the template shows tools, but neither renders a call nor describes one"
    return check.run(replace(turn, name=format.name, calls=format.calls)), reason


def _find_rendered_calls(turn: Format, known: list[Format], samples: Samples, check: SelfCheck) -> tuple[Verdict, str]:
    derived = replace(turn, calls=derive_calls(samples, turn))
    usable = []
    for format in candidates(known, derived, samples):
        if (verdict := check.run(format)).is_usable:
            usable.append(verdict)
            if not verdict.failed:
                break
    if not usable:
        return check.run(_text_only(turn)), "the template writes its calls in no shape that tokenweir can read"
    best = min(usable, key=lambda verdict: len(verdict.failed))
    instructed = instructed_calls(samples)
    if instructed and best.format.calls and not check.reads(best.format, instructed):
        with suppress(ValueError):  # the two may not add up to a format
            both = check.run(replace(best.format, name=derived.name, calls=reading_both(instructed, best.format.calls)))
            if len(both.failed) <= len(best.failed):
                return both, "the format was derived from the template's instructions and its own replies"
    unmarked = best.format.calls and also_unmarked(best.format.calls, samples)
    if unmarked and not check.reads(best.format, Calls(envelope=unmarked.envelope)):
        both = check.run(replace(best.format, name=derived.name, calls=unmarked))
        if len(both.failed) <= len(best.failed):
            return both, "the format was derived from the template's instructions and its own replies"
    if best.format.name == derived.name:
        return best, "the format was derived from the template's own replies"
    return best, f"the built-in format {best.format.name} reads the template's own replies"


def _text_only(turn: Format) -> Format:
    return replace(turn, name="text-only")


def _explained(reason: str, verdict: Verdict) -> str:
    if verdict.format.calls is None:
        return f"{reason}; {_SEE_CHECK}"
    failed = "; ".join(probe.name for probe in verdict.failed)
    if failed:
        return f"{reason}, but some probes do not come back intact ({failed}); {_SEE_CHECK}"
    return reason


# The built-in formats that may suit a template, respelled with its whitespace. Reading is lenient about whitespace,
# but the gateway also writes markers, and those should be just what the model knows.


def candidates(known: Iterable[Format], derived: Format, samples: Samples) -> list[Format]:
    """The formats to try on a template that renders calls, the most fitting first."""
    text = samples.by_probe[CALL].prompt + samples.output(CALL)
    written_alike, only_readable = [], []
    for format in sorted(known, key=lambda format: _differences(format, derived)):
        calls, shown = format.calls, derived.calls
        if calls is None or not _occurs(spellings((calls.section or calls).open), text):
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
    if knows_text:
        return replace(derived, name=format.name, calls=calls, text=format.text)
    return replace(derived, name=format.name, calls=calls)


def _outline(part: object) -> Any:
    """What is written, but for whitespace."""
    if isinstance(part, msgspec.Struct):
        return {key: _outline(value) for key, value in asdict(part).items()}
    if isinstance(part, str | tuple):
        return squeezed(written(part))
    return part


def _respelled(part: Any, shown: Any) -> Any:
    """`shown`, which has the same outline, with the further spellings of `part`."""
    if isinstance(part, msgspec.Struct):
        return replace(part, **{key: _respelled(value, getattr(shown, key)) for key, value in asdict(part).items()})
    if isinstance(part, tuple):
        return (shown, *part[1:])
    return shown
