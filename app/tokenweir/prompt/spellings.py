"""Where a client's text spells a control token, or could once the template has put it beside other text."""

import re
from collections import defaultdict
from collections.abc import Iterable

import msgspec

from tokenweir.decoding.format import Format
from tokenweir.model.files import ModelFiles
from tokenweir.model.vocabulary import any_of

BOUNDARY = "\0"  # between strings that are joined to be searched at once

# Some vocabularies add tokens for words and HTML tags, which mean nothing more to the model than what they spell.
ORDINARY_TEXT = re.compile(
    r"[^<>\[\]|｜]+|</?(?:[abipqsu]|h[1-6r]|t[dhr]|t(?:able|head|body|foot)|[dou]l|d[dt]|li|br|em|su[bp]|div|span|img"
    r"|pre|code|html|head|body|title|header|footer|caption|strong|iframe|blockquote|bbox|form|script|style)>"
)
# Templates look these up and compare them, so they have to stay intact even where `<function>` is a token.
SCHEMA_WORDS = frozenset(
    {"type", "function", "name", "description", "parameters", "properties", "required", "items", "enum", "default"}
    | {"object", "array", "string", "integer", "number", "boolean", "null"}
)
DELETION = re.compile(r"""replace\(\s*(["'])([^"'\\])[^"']*\1\s*,\s*(?:""|'')""")  # of a word, by a template


class ControlPatterns:
    """Each pattern ends on a character that is part of a spelling, and starts with a literal, which is fast to find."""

    def __init__(self, files: ModelFiles, format: Format) -> None:
        # Numbered tokens come in thousands, and one shape stands for them all.
        shapes = {re.sub("[0-9]+", "0", spelling.strip()) for spelling in _guarded(files, format)}
        deleted = "".join(match[2] for match in DELETION.finditer(files.template.source))
        seam = rf"\s*+(?:{BOUNDARY}|\Z)" + (f"|[{re.escape(deleted)}]" if deleted else "")
        by_initial = defaultdict(list)
        for shape in filter(None, shapes):
            by_initial[shape[0]].append(shape[1:])
        self.in_text = [_opening(initial, rests, seam) for initial, rests in by_initial.items()]
        self.in_data = [_tag_name(shapes), *self.in_text]


def _guarded(files: ModelFiles, format: Format) -> list[str]:
    used = "\n".join([files.template.source, *files.template.named_tokens.values(), str(msgspec.to_builtins(format))])
    return [
        control.text
        for control in files.vocabulary.controls.values()
        if control.special
        or control.id in files.end_ids
        or not ORDINARY_TEXT.fullmatch(control.text)
        or (control.text in used and not control.text.strip().isalnum())
    ]


def _opening(initial: str, rests: list[str], seam: str) -> re.Pattern[str]:
    """The first character of a whole spelling, or of its start at a seam, where other text may complete it."""
    ahead = _any_shape(rests)
    if not initial.isalnum():
        ahead += f"|{_any_shape(rest[:length] for rest in rests for length in range(len(rest)))}(?:{seam})"
    return re.compile(f"{_any_shape([initial])}(?={ahead})")


def _tag_name(shapes: Iterable[str]) -> re.Pattern[str]:
    """A spelling without its brackets, at the start of a string: some templates write a key as `<key>`."""
    names = {shape[1:-1] for shape in shapes if len(shape) > 2}
    names |= {name.removeprefix("/") for name in names}
    return re.compile(rf"{BOUNDARY}\s*+{_any_shape(names - SCHEMA_WORDS - {''})}(?![\w-])")


def _any_shape(shapes: Iterable[str]) -> str:
    return any_of(shapes).replace("0", "[0-9]+")
