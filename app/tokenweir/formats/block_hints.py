"""The blocks that a template never renders, guessed from its prompts, its source and the vocabulary."""

import re
from collections.abc import Iterable, Iterator

from tokenweir.decoding.format import Delimiters
from tokenweir.formats import probes
from tokenweir.formats.samples import Samples
from tokenweir.formats.seams import last_mark, marks, shared_start, trailing_space
from tokenweir.model.files import ModelFiles

TAG = re.compile(r"<[^<>\s]+>|\[[^\[\]\s]+\]|◁[^◁▷\s]+▷")
_THINKING_WORD = re.compile("think|thought|reason", re.IGNORECASE)
_OPPOSITES = {"start": "end", "begin": "end", "open": "close", "prefix": "suffix"}
_STRIPPED_ANSWER = re.compile(r"""["'](<(answer|response)>)["'](?=.*["'](</\2>)["'])""", re.DOTALL)


def hinted_reasoning(files: ModelFiles, samples: Samples) -> Delimiters | None:
    pair = next(_reasoning_pairs(files, samples), None)
    if pair is None:
        return None
    # A block is padded alike at both ends, and one that has lines of its own is a paragraph.
    opener, closer = pair
    prompts = f"{samples.thinking_prompt}\0{samples.direct_prompt}"
    inside = "\n" if opener + "\n" in prompts or (opener not in prompts and opener.startswith("<")) else ""
    after = trailing_space(samples.direct_prompt) if closer in samples.direct_prompt else ""
    return Delimiters(opener + inside, inside + closer + (after or inside * 2))


def hinted_text(files: ModelFiles) -> Delimiters | None:
    """The tags that a template takes off past answers, so the model must have written them."""
    tags = _STRIPPED_ANSWER.search(files.template.source)
    return Delimiters(tags[1] + "\n", "\n" + tags[3]) if tags else None


def _reasoning_pairs(files: ModelFiles, samples: Samples) -> Iterator[tuple[str, str]]:
    """The surest first."""
    thinking, direct = samples.thinking_prompt, samples.direct_prompt
    last = last_mark(thinking).strip()
    only_direct = marks(direct.removeprefix(shared_start(direct, thinking)))
    # A tag that ends the prompt is a mere header, unless its name says otherwise or a past reply goes without it.
    text = samples.by_probe.get(probes.TEXT)
    is_dropped = text is not None and last not in text.prompt + text.output
    opens_block = TAG.fullmatch(last) and (is_dropped or _THINKING_WORD.search(last))
    if opens_block:
        yield from _with_closers([last], files)
    empty_block = [last, *only_direct] if opens_block and len(only_direct) == 1 else only_direct
    if len(empty_block) == 2 and all(map(TAG.fullmatch, empty_block)):
        yield empty_block[0], empty_block[1]
    if opens_block and _THINKING_WORD.search(last):
        yield last, next(closers_of(last))
    tags = [*TAG.findall(files.template.source), *files.vocabulary.controls_by_text]
    tags += [tag.replace("/", "", 1) for tag in tags if tag[1:2] == "/"]  # to drop reasoning takes only its closer
    yield from _with_closers(filter(_THINKING_WORD.search, tags), files)


def _with_closers(openers: Iterable[str], files: ModelFiles) -> Iterator[tuple[str, str]]:
    for opener in openers:
        for closer in closers_of(opener):
            if closer in files.template.source or closer in files.vocabulary.controls_by_text:
                yield opener, closer


def closers_of(opener: str) -> Iterator[str]:
    for word, opposite in _OPPOSITES.items():
        for case in (str.lower, str.upper):
            if case(word) in opener:
                yield opener.replace(case(word), case(opposite))
    yield re.sub(r"^\W*", r"\g<0>/", opener, count=1)
    yield f"{opener[0]}/{opener[1:]}"
