"""Find the format that a model's template uses. The model's name plays no part."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

from msgspec.structs import replace

from tokenweir.decoding.format import Format
from tokenweir.formats import probes
from tokenweir.formats.block_hints import hinted_reasoning, hinted_text, with_other_efforts
from tokenweir.formats.call_hints import described_calls, instructed_calls, reading_both
from tokenweir.formats.definitions import builtin_formats, read_format
from tokenweir.formats.derivation.calls import derive_calls
from tokenweir.formats.derivation.turn import derive_turn
from tokenweir.formats.doubts import doubts_about
from tokenweir.formats.fitting import candidates
from tokenweir.formats.samples import Samples, render_samples
from tokenweir.formats.selfcheck import ProbeResult, SelfCheck, Verdict
from tokenweir.model.files import ModelFiles
from tokenweir.prompt.habits import Habits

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
    files: ModelFiles, habits: Habits, setting: str | Mapping[str, Any] = "auto", *, use_builtins: bool = True
) -> Recognition:
    """`setting` is "auto", a built-in format's name, or a format written out. One that is set is always used."""
    samples = render_samples(files, habits)
    check = SelfCheck(samples, files.vocabulary)
    if setting != "auto":
        verdict = check.run(read_format(setting))
        reason = "the format was set in the configuration" + ("" if verdict.format.calls else ", and has no calls")
    else:
        known = list(builtin_formats().values()) if use_builtins else []
        find = partial(_find_calls, files, habits, known, samples, check)
        turn = derive_turn(samples, hinted_reasoning(files, samples, known))
        reasoning = with_other_efforts(turn.reasoning, samples)
        verdict, reason = find(replace(turn, reasoning=reasoning, text=turn.text or hinted_text(files, samples)))
        if probes.TEXT in verdict.failed:  # a wrong guess at the blocks must not cost the model its answers
            verdict, reason = find(Format(turn.name))
    doubts = tuple(doubts_about(verdict.format, files, habits, samples))
    if not _reads_instructed(verdict.format, samples, check):
        doubts += ("the template's instructions ask for calls in a shape that the format does not read",)
    return Recognition(verdict.format, _explained(reason, verdict), verdict.results, samples.end_ids, doubts)


def _reads_instructed(format: Format, samples: Samples, check: SelfCheck) -> bool:
    instructed = instructed_calls(samples)
    return not (instructed and format.calls) or check.reads(format, instructed)


def _find_calls(
    files: ModelFiles, habits: Habits, known: list[Format], samples: Samples, check: SelfCheck, turn: Format
) -> tuple[Verdict, str]:
    if probes.CALL in samples.by_probe:
        return _find_rendered_calls(turn, known, samples, check)
    if not (habits.shows_tools or habits.renders_calls):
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
    if best.format.name == derived.name:
        return best, "the format was derived from the template's own replies"
    return best, f"the built-in format {best.format.name} reads the template's own replies"


def _text_only(turn: Format) -> Format:
    return replace(turn, name="text-only")


def _explained(reason: str, verdict: Verdict) -> str:
    if verdict.format.calls is None:
        return f"{reason}; {_SEE_CHECK}"
    failed = "; ".join(probe.name for probe in verdict.failed)
    return f"{reason}, but some probes do not come back intact ({failed}); {_SEE_CHECK}" if failed else reason
