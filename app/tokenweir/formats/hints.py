"""What a template never renders, guessed from its prompts, its source and the vocabulary."""

import re
from collections.abc import Iterable, Iterator

from msgspec.structs import replace

from tokenweir.decoding.format import Block, Calls, Format, written
from tokenweir.formats import probes
from tokenweir.formats.samples import Samples
from tokenweir.formats.seams import last_mark, marks, shared_start, trailing_space
from tokenweir.model.files import ModelFiles

_TAG = re.compile(r"<[^<>\s]+>|\[[^\[\]\s]+\]|◁[^◁▷\s]+▷")
_THINKING_WORD = re.compile("think|thought|reason", re.IGNORECASE)
_OPPOSITES = {"start": "end", "begin": "end", "open": "close", "prefix": "suffix"}
_EXAMPLE_CALL = re.compile(
    rf'(?P<open>(?:{_TAG.pattern})\s*)(?P<list>\[\s*)?\{{\s*"name":[^\n]*?"(?P<key>arguments|parameters)":'
)


def hinted_reasoning(files: ModelFiles, samples: Samples) -> Block | None:
    pair = next(_reasoning_pairs(files, samples), None)
    if pair is None:
        return None
    # A block is padded alike at both ends, and one that has lines of its own is a paragraph.
    opener, closer = pair
    prompts = f"{samples.thinking_prompt}\0{samples.direct_prompt}"
    inside = "\n" if opener + "\n" in prompts or (opener not in prompts and opener.startswith("<")) else ""
    after = trailing_space(samples.direct_prompt) if closer in samples.direct_prompt else ""
    return Block(opener + inside, inside + closer + (after or inside * 2))


def _reasoning_pairs(files: ModelFiles, samples: Samples) -> Iterator[tuple[str, str]]:
    """The surest first."""
    thinking, direct = samples.thinking_prompt, samples.direct_prompt
    last = last_mark(thinking).strip()
    only_direct = marks(direct.removeprefix(shared_start(direct, thinking)))
    # A tag that ends the prompt is a mere header, unless its name says otherwise or a past reply goes without it.
    text = samples.by_probe.get(probes.TEXT)
    is_dropped = text is not None and last not in text.prompt + text.output
    opens_block = _TAG.fullmatch(last) and (is_dropped or _THINKING_WORD.search(last))
    if opens_block:
        yield from _with_closers([last], files)
    empty_block = [last, *only_direct] if opens_block and len(only_direct) == 1 else only_direct
    if len(empty_block) == 2 and all(map(_TAG.fullmatch, empty_block)):
        yield empty_block[0], empty_block[1]
    if opens_block and _THINKING_WORD.search(last):
        yield last, next(_closers_of(last))
    tags = [*_TAG.findall(files.template.source), *files.vocabulary.controls_by_text]
    yield from _with_closers(filter(_THINKING_WORD.search, tags), files)


def _with_closers(openers: Iterable[str], files: ModelFiles) -> Iterator[tuple[str, str]]:
    for opener in openers:
        for closer in _closers_of(opener):
            if closer in files.template.source or closer in files.vocabulary.controls_by_text:
                yield opener, closer


def _closers_of(opener: str) -> Iterator[str]:
    for word, opposite in _OPPOSITES.items():
        for case in (str.lower, str.upper):
            if case(word) in opener:
                yield opener.replace(case(word), case(opposite))
    yield re.sub(r"^\W*", r"\g<0>/", opener, count=1)
    yield f"{opener[0]}/{opener[1:]}"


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
    blocks = [Block(calls.open, calls.close), *filter(None, (calls.section, calls.parameter))]
    text = "\n".join(written(marker) for block in blocks for marker in (block.open, block.close))
    return {tag.partition("{")[0] for tag in _TAG.findall(text) if any(map(str.isalpha, tag.partition("{")[0]))}


def _calls_like(example: re.Match[str]) -> Calls:
    opener = example["open"]
    closer = next((closer for closer in _closers_of(opener.strip()) if closer in example.string), "")
    calls = Calls(envelope=f'{{"name": "{{name}}", "{example["key"]}": {{arguments}}}}')
    if example["list"]:
        return replace(calls, section=Block(opener + "[", "]" + closer), separator=", ")
    return replace(calls, open=opener, close=closer and trailing_space(opener) + closer, separator="\n")
