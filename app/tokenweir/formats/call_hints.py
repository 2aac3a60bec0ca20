"""The calls of a template that renders none, guessed from its instructions and the vocabulary."""

import re
from collections.abc import Iterable

from msgspec.structs import replace

from tokenweir.decoding.format import Calls, Delimiters, Format, written
from tokenweir.formats.block_hints import TAG, closers_of
from tokenweir.formats.samples import Samples
from tokenweir.formats.seams import trailing_space
from tokenweir.model.files import ModelFiles

_EXAMPLE_CALL = re.compile(
    rf'(?P<open>(?:{TAG.pattern})\s*)(?P<list>\[\s*)?\{{\s*"name":[^\n]*?"(?P<key>arguments|parameters)":'
)


def described_calls(files: ModelFiles, samples: Samples, known: Iterable[Format]) -> Format | None:
    """The calls that a template's instructions ask for or, failing that, that the vocabulary has tokens for."""
    tags = {format: _tags_of(format.calls) for format in known if format.calls}
    in_prompt = [format for format in tags if tags[format] and all(tag in samples.instructions for tag in tags[format])]
    if in_prompt:
        return max(in_prompt, key=lambda format: len(tags[format]))
    if example := _EXAMPLE_CALL.search(samples.instructions):
        return Format("derived", calls=_calls_like(example))
    tokens = files.vocabulary.controls_by_text.keys()
    in_vocabulary = [format for format in tags if tags[format] and tags[format] <= tokens]
    return max(in_vocabulary, key=lambda format: len(tags[format]), default=None)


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
