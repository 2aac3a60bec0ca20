"""The self-check: read each sample with the real decoder, and see whether its probe comes back.

What the samples cannot vouch for is a doubt. A model is called fully served only if there is none.
"""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache

import msgspec

from tokenweir.decoding.decoder import Decoder, DecoderSettings
from tokenweir.decoding.events import Turn, fold
from tokenweir.decoding.format import Calls, Format, Start, spellings
from tokenweir.decoding.grammar import Grammar
from tokenweir.decoding.writing import write_calls
from tokenweir.formats.samples import CALL, PROBES, TOOLS, ProbeReply, Samples, TemplateSample
from tokenweir.model.files import ModelFiles
from tokenweir.model.vocabulary import Vocabulary
from tokenweir.prompt.capabilities import TemplateCapabilities
from tokenweir.prompt.message_format import parse_object


@dataclass(frozen=True)
class ProbeResult:
    name: str
    problem: str | None = None


@dataclass(frozen=True)
class Verdict:
    format: Format
    problems: dict[ProbeReply, str | None]

    @property
    def failed(self) -> list[ProbeReply]:
        return [probe for probe, problem in self.problems.items() if problem]

    @property
    def is_usable(self) -> bool:
        return not any(probe.is_essential for probe in self.failed)

    @property
    def results(self) -> tuple[ProbeResult, ...]:
        return tuple(ProbeResult(probe.name, problem) for probe, problem in self.problems.items())


class SelfCheck:
    def __init__(self, samples: Samples, vocabulary: Vocabulary) -> None:
        self._samples, self._vocabulary = samples, vocabulary
        self._encode = cache(vocabulary.tokenizer.encode)  # which may have to ask a server

    def run(self, format: Format) -> Verdict:
        grammar = Grammar(format, self._vocabulary)
        samples = {**self._samples.by_probe, **self._own_calls(format)}
        return Verdict(format, {probe: self._problem(grammar, probe, sample) for probe, sample in samples.items()})

    def reads(self, format: Format, calls: Calls) -> bool:
        """Whether a format reads a call that is written in this way."""
        sample = TemplateSample("", write_calls(calls, CALL.calls))
        return self._problem(Grammar(format, self._vocabulary), CALL, sample) is None

    def _own_calls(self, format: Format) -> dict[ProbeReply, TemplateSample]:
        """Where the template renders no calls, the gateway writes them, so a format has to read what it writes."""
        if format.calls is None or CALL in self._samples.by_probe:
            return {}
        only_calls = (probe for probe in PROBES if not (probe.reasoning or probe.text))
        return {probe: TemplateSample("", write_calls(format.calls, probe.calls)) for probe in only_calls}

    def _problem(self, grammar: Grammar, probe: ProbeReply, sample: TemplateSample) -> str | None:
        as_written = DecoderSettings(plain_readings=False)  # or they would hide a template that spoils values
        decoder = Decoder(grammar, _start(grammar.format, probe, sample), tools=TOOLS, settings=as_written)
        turn = fold(decoder.feed(self._encode(sample.output)) + decoder.finish())
        difference = _difference(probe, turn)
        return difference and f"{difference}, from {sample.output!r}"


def _start(format: Format, probe: ProbeReply, sample: TemplateSample) -> Start:
    start = Start.after(sample.prompt, format)
    if (
        format.reasoning
        and not probe.reasoning
        and start.markers.strip() in map(str.strip, spellings(format.reasoning.open))
    ):
        # A template that drops reasoning may drop its closer too.
        is_closed = any(closer.strip() in sample.output for closer in spellings(format.reasoning.close))
        if is_closed:
            return start
        return Start()
    return start


def _difference(probe: ProbeReply, turn: Turn) -> str | None:
    calls = [(call.name, parse_object(call.arguments)) for call in turn.calls]
    # As JSON, because in Python True equals 1.
    if json.dumps(calls, sort_keys=True) != json.dumps(probe.calls, sort_keys=True):
        return "read " + (", ".join(f"{call.name}({call.arguments!r})" for call in turn.calls) or "no call")
    if probe.reasoning and turn.reasoning.strip() != probe.reasoning:  # a template may fill an empty block
        return f"read the reasoning as {turn.reasoning!r}"
    if turn.text.strip() != probe.text:
        return f"read the text as {turn.text!r}"
    return None


# Doubts.

_MARKER_WORD = re.compile(r"call|invoke|think|thought|reason|inner|channel|answer", re.IGNORECASE)
_NOT_THE_MODELS = re.compile(r"response|result|output", re.IGNORECASE)
_MOST_NAMED = 6


def doubts_about(
    format: Format, files: ModelFiles, capabilities: TemplateCapabilities, samples: Samples
) -> Iterator[str]:
    if format.calls and CALL not in samples.by_probe:
        yield "the template renders no call, so the format of calls is a guess"
    if format.reasoning is None and (capabilities.thinking.on or _renders_reasoning(samples)):
        yield "the template has reasoning, but no markers for it were found"
    if tokens := _unexplained_tokens(format, files, samples):
        yield f"these tokens look like markers, but the format has no use for them: {' '.join(tokens[:_MOST_NAMED])}"


def _renders_reasoning(samples: Samples) -> bool:
    return any(probe.reasoning for probe in samples.by_probe)


def _unexplained_tokens(format: Format, files: ModelFiles, samples: Samples) -> list[str]:
    """Those that neither the format has, nor the template writes into prompts on its own account."""
    prompts = samples.instructions, samples.thinking_instructions, samples.other_prompts
    explained = "\0".join([msgspec.json.encode(format).decode().replace('\\"', '"'), *prompts])
    ends = files.end_ids | samples.end_ids
    texts = (control.text for control in files.vocabulary.controls.values() if control.id not in ends)
    markers = (text for text in texts if _MARKER_WORD.search(text) and not _NOT_THE_MODELS.search(text))
    return [text for text in markers if text not in explained and not text.strip().isalnum()]
