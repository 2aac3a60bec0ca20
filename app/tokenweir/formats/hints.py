"""The markers that a template never renders, guessed from its prompts, its source and the vocabulary."""

import re
from collections.abc import Iterable, Iterator
from itertools import chain

from msgspec.structs import replace

from tokenweir.decoding.format import Calls, Delimiters, Format, Spellings, spellings, written
from tokenweir.formats.samples import TEXT, Samples, last_mark, marks, shared_start, trailing_space
from tokenweir.model.files import ModelFiles

# Reasoning and text.

TAG = re.compile(r"<[^<>\s]+>|\[[^\[\]\s]+\]|◁[^◁▷\s]+▷")
_THINKING_WORD = re.compile("think|thought|reason", re.IGNORECASE)
_OPPOSITES = {"start": "end", "begin": "end", "open": "close", "prefix": "suffix"}
_SENTENCES = re.compile(
    r"""(["'])(?P<open>[A-Z][\w ]{0,40}(?:hink|hought|eason)[\w ]{0,20}:)\1.{0,200}?"""
    r"""\1(?P<close>[A-Z][\w ]{0,40}(?:esponse|nswer)[\w ]{0,20}:)\1"""
)
_FINAL_TAG = re.compile(r"[<\[][\w ]{0,20}final[\w ]{0,20}[>\]]", re.IGNORECASE)
_WRAPPED_ANSWER = re.compile(r"(<(answer|response)>).{0,200}?(</\2>)", re.DOTALL)
_STRIPPED_ANSWER = re.compile(r"""["'](<(answer|response)>)["'](?=.*["'](</\2>)["'])""", re.DOTALL)


def hinted_reasoning(files: ModelFiles, samples: Samples, known: Iterable[Format]) -> Delimiters | None:
    pair = next(_reasoning_pairs(files, samples), None)
    is_in_prompt = pair is not None and pair[0] in samples.thinking_instructions
    if not is_in_prompt and (final := _final_answer(samples)):
        return _all_before(final[0], samples, known)
    if pair is None:
        return _asked_for_in_sentences(samples) or _known_by_its_tokens(files, known)
    # A block is padded alike at both ends, and one that has lines of its own is a paragraph.
    opener, closer = pair
    prompts = f"{samples.thinking_prompt}\0{samples.direct_prompt}"
    inside = ""
    if opener + "\n" in prompts or (opener not in prompts and opener.startswith("<")):
        inside = "\n"
    after = ""
    if closer in samples.direct_prompt:
        after = trailing_space(samples.direct_prompt)
    return Delimiters(opener + inside, inside + closer + (after or inside * 2))


def _final_answer(samples: Samples) -> tuple[str, str] | None:
    """The tags between which the instructions want the final answer, after the reasoning."""
    instructions = samples.thinking_instructions
    for tag in _FINAL_TAG.finditer(instructions):
        if _THINKING_WORD.search(instructions, 0, tag.start()):
            for closer in closers_of(tag[0]):
                if closer in instructions[tag.end() :]:
                    return tag[0], closer
    return None


def _all_before(answer_opener: str, samples: Samples, known: Iterable[Format]) -> Delimiters | None:
    """Reasoning that nothing opens. It starts where the prompt ends, so the prompt's last mark serves as its opener."""
    header = last_mark(samples.thinking_prompt)
    if not header:
        return None
    blocks = filter(None, (format.reasoning for format in known))
    openers = [written(block.open) for block in blocks if written(block.close).strip() == answer_opener]
    return Delimiters((*openers, header), f"\n{answer_opener}\n")


def _asked_for_in_sentences(samples: Samples) -> Delimiters | None:
    found = _SENTENCES.search(samples.thinking_instructions)
    if not found:
        return None
    return Delimiters(f"{found['open']}\n", f"\n{found['close']}\n")


def _known_by_its_tokens(files: ModelFiles, known: Iterable[Format]) -> Delimiters | None:
    for block in (format.reasoning for format in known if format.reasoning and not format.channels):
        tags = [TAG.findall(written(marker)) for marker in (block.open, block.close)]
        if all(tags) and all(tag in files.vocabulary.controls_by_text for tag in chain(*tags)):
            return block
    return None


def with_other_efforts(reasoning: Delimiters | None, samples: Samples) -> Delimiters | None:
    """Some templates open the reasoning with another tag for each effort."""
    prompts = [samples.direct_prompt, *samples.other_prompts.split("\0")]
    tags = dict.fromkeys(last_mark(prompt).strip() for prompt in prompts)
    stem = ""
    if reasoning:
        stem = written(reasoning.open).strip()[:-1]
    others = [tag for tag in tags if stem and TAG.fullmatch(tag) and tag.startswith(stem) and tag[:-1] != stem]
    if not (reasoning and others):
        return reasoning
    closers = [next(closers_of(tag)) for tag in others]
    return Delimiters((*spellings(reasoning.open), *others), (*spellings(reasoning.close), *closers))


def hinted_text(files: ModelFiles, samples: Samples) -> Delimiters | None:
    """The tags that a template asks for around the answer, or takes off past answers."""
    if final := _final_answer(samples):
        return Delimiters(final[0] + "\n", "\n" + final[1])
    tags = _STRIPPED_ANSWER.search(files.template.source) or _WRAPPED_ANSWER.search(samples.thinking_instructions)
    if not tags:
        return None
    return Delimiters(tags[1] + "\n", "\n" + tags[3])


def _reasoning_pairs(files: ModelFiles, samples: Samples) -> Iterator[tuple[str, str]]:
    """The surest first."""
    thinking, direct = samples.thinking_prompt, samples.direct_prompt
    last = last_mark(thinking).strip()
    only_direct = marks(direct.removeprefix(shared_start(direct, thinking)))
    # A tag that ends the prompt is a mere header, unless its name says otherwise or a past reply goes without it.
    text = samples.by_probe.get(TEXT)
    is_dropped = text is not None and last not in text.prompt + text.output
    opens_block = TAG.fullmatch(last) and (is_dropped or _THINKING_WORD.search(last))
    if opens_block:
        yield from _with_closers([last], files)
    if opens_block and len(only_direct) == 1:
        empty_block = [last, *only_direct]
    else:
        empty_block = only_direct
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


# Calls.

# Not one of the probes' own tools, as the template lists them.
_BARE_EXAMPLE = re.compile(r'\{\s*"name":(?!\s*"zz_)[^\n]*?"(?P<key>arguments|parameters)":')
_EXAMPLE_CALL = re.compile(rf"(?P<open>(?:{TAG.pattern})\s*|\b\w+(?=\[))(?P<list>\[\s*)?{_BARE_EXAMPLE.pattern}")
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


def also_unmarked(calls: Calls, samples: Samples) -> Calls | None:
    """The same calls, read without their markers too, if all that the instructions show is a bare object."""
    if not calls.envelope or instructed_calls(samples) or not _BARE_EXAMPLE.search(samples.instructions):
        return None
    if any(tag in samples.instructions for tag in _tags_of(calls)):  # then the words around the example ask for them
        return None
    if calls.section and written(calls.section.open):
        calls = replace(calls, section=replace(calls.section, open=(*spellings(calls.section.open), "")))
    if written(calls.open):
        calls = replace(calls, open=(*spellings(calls.open), ""))
    return calls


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
