"""What a template's own replies cannot vouch for. A model is called fully served only if nothing is."""

import re
from collections.abc import Iterator

import msgspec

from tokenweir.decoding.format import Format
from tokenweir.formats import probes
from tokenweir.formats.samples import Samples
from tokenweir.model.files import ModelFiles
from tokenweir.prompt.habits import Habits

_MARKER_WORD = re.compile(r"call|invoke|think|thought|reason|inner|channel|answer", re.IGNORECASE)
_NOT_THE_MODELS = re.compile(r"response|result|output", re.IGNORECASE)
_MOST_NAMED = 6


def doubts_about(format: Format, files: ModelFiles, habits: Habits, samples: Samples) -> Iterator[str]:
    if format.calls and probes.CALL not in samples.by_probe:
        yield "the template renders no call, so the format of calls is a guess"
    if format.reasoning is None and (habits.thinking.on or _renders_reasoning(samples)):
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
