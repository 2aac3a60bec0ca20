"""The calls of a template that renders none, guessed from its instructions and the vocabulary."""

import re
from collections.abc import Iterable

from msgspec.structs import replace

from tokenweir.decoding.format import Calls, Delimiters, Format, Spellings, spellings, written
from tokenweir.formats.block_hints import TAG, closers_of
from tokenweir.formats.samples import Samples
from tokenweir.formats.seams import trailing_space
from tokenweir.model.files import ModelFiles

_EXAMPLE_CALL = re.compile(
    rf"(?P<open>(?:{TAG.pattern})\s*|\b\w+(?=\[))(?P<list>\[\s*)?"
    # Not one of the probes' own tools, as the template lists them.
    r'\{\s*"name":(?!\s*"zz_)[^\n]*?"(?P<key>arguments|parameters)":'
)
_PYTHON_EXAMPLE = re.compile(r"\[\w+\(\w+ ?= ?[^\n]*\)\]")


def described_calls(files: ModelFiles, samples: Samples, known: Iterable[Format]) -> Format | None:
    """The calls that a template's instructions ask for or, failing that, that the vocabulary has tokens for."""
    tags = {format: _tags_of(format.calls) for format in known if format.calls}
    in_prompt = [format for format in tags if tags[format] and all(tag in samples.instructions for tag in tags[format])]
    if in_prompt:
        return max(in_prompt, key=lambda format: len(tags[format]))
    if instructed := instructed_calls(samples):
        return Format("derived", calls=instructed)
    tokens = files.vocabulary.controls_by_text.keys()
    in_vocabulary = [format for format in tags if tags[format] and tags[format] <= tokens]
    return max(in_vocabulary, key=lambda format: len(tags[format]), default=None)


def instructed_calls(samples: Samples) -> Calls | None:
    """The calls of which a template's instructions give an example."""
    if example := _EXAMPLE_CALL.search(samples.instructions):
        return _calls_like(example)
    if _PYTHON_EXAMPLE.search(samples.instructions):
        return Calls("python", Delimiters("[", "]"), open="{name}", separator=", ")
    return None


def reading_both(instructed: Calls, rendered: Calls) -> Calls:
    """The calls that the model is told to write, which are also read in the markers that its history has."""

    def either(first: Spellings, second: Spellings) -> tuple[str, ...]:
        return tuple(dict.fromkeys((*spellings(first), *spellings(second))))

    told = instructed.section or Delimiters()
    shown = rendered.section or Delimiters()
    section = Delimiters(either(told.open, shown.open), either(told.close, shown.close))
    return replace(
        instructed,
        section=section if instructed.section or rendered.section else None,
        open=either(instructed.open, rendered.open),
        close=either(instructed.close, rendered.close),
    )


def _tags_of(calls: Calls) -> set[str]:
    """Each tag of a call, up to its first placeholder."""
    blocks = [Delimiters(calls.open, calls.close), *filter(None, (calls.section, calls.parameter))]
    text = "\n".join(written(marker) for block in blocks for marker in (block.open, block.close))
    return {tag.partition("{")[0] for tag in TAG.findall(text) if any(map(str.isalpha, tag.partition("{")[0]))}


def _calls_like(example: re.Match[str]) -> Calls:
    opener = example["open"]
    closer = next((closer for closer in closers_of(opener.strip()) if closer in example.string), "")
    calls = Calls(envelope=f'{{"name": "{{name}}", "{example["key"]}": {{arguments}}}}')
    if example["list"]:
        return replace(calls, section=Delimiters(opener + "[", "]" + closer), separator=", ")
    return replace(calls, open=opener, close=closer and trailing_space(opener) + closer, separator="\n")
