"""How arguments are written: each shape looks for the probe's two strings in the sample of a call."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from tokenweir.decoding.format import JSON_QUOTES, Delimiters
from tokenweir.formats import probes
from tokenweir.formats.probes import CODE, CODE_KEY, LIST_KEY, NAMES, NUMBER, NUMBER_KEY, STRINGS
from tokenweir.formats.samples import Samples
from tokenweir.formats.seams import shared_end, shared_start
from tokenweir.prompt.dialect import parse_object

(_KEY_A, _VALUE_A), (_KEY_B, _VALUE_B) = STRINGS.items()
_PYTHON = re.compile(rf"""\(\s*{_KEY_A}\s*=\s*['"]?{_VALUE_A}.*?{_VALUE_B}['"]?[\s,]*\)""", re.DOTALL)
_LITERAL = re.compile(
    rf"\{{\s*{_KEY_A}\s*[:=]\s*(?P<open>\S+?){_VALUE_A}(?P<close>\S+?)\s*,\s*{_KEY_B}.*?{_VALUE_B}(?P=close)\s*\}}"
)
_TAGS = re.compile(
    rf"(?P<before>.*?{NAMES[0]}.*?){_KEY_A}(?P<inside>.*?){_VALUE_A}"
    rf"(?P<between>.*?){_KEY_B}.*?{_VALUE_B}(?P<after>.*)",
    re.DOTALL,
)


@dataclass(frozen=True)
class Arguments:
    text: str  # as the sample of a call spells them
    settings: dict[str, Any] = field(default_factory=dict)  # what they say of `Calls`


def derive_arguments(samples: Samples) -> Arguments | None:
    call = samples.output(probes.CALL)
    if text := next(_json_spellings(call), None):
        return Arguments(text)
    if repr(STRINGS) in call:
        return Arguments(repr(STRINGS))
    if found := _PYTHON.search(call):
        return Arguments(found[0], {"arguments": "python"})
    if found := _LITERAL.search(call):
        return Arguments(found[0], {"arguments": "literal", "quote": Delimiters(found["open"], found["close"])})
    found = _TAGS.match(call)
    return _tags(found, samples) if found else None


def _json_spellings(call: str) -> Iterator[str]:
    """The arguments as an object, or as a string that holds one."""
    for start in re.finditer(r'"?\{|(?<=")\{', call):
        with suppress(ValueError):
            value, end = json.JSONDecoder().raw_decode(call, start.start())
            if (parse_object(value) if isinstance(value, str) else value) == STRINGS:
                yield call[start.start() : end]


def _tags(found: re.Match[str], samples: Samples) -> Arguments:
    between, after = found["between"].replace(_KEY_A, "{key}"), found["after"].replace(_KEY_B, "{key}")
    before_key = shared_end(between, found["before"]).lstrip()
    opener = before_key + "{key}" + found["inside"].replace(_KEY_A, "{key}")
    closer = shared_start(between.removesuffix(before_key), after)
    start, end = found.end("before") - len(before_key), found.start("after") + len(closer.replace("{key}", _KEY_B))
    settings: dict[str, Any] = {"arguments": "tags", "parameter": Delimiters(opener, closer)}
    settings |= _cdata(opener, closer, samples.output(probes.CODE_ARGUMENT))
    settings |= _sign_of_strings(opener, closer, samples.output(probes.TYPED_ARGUMENTS))
    settings |= _item_key(opener, samples.output(probes.TYPED_ARGUMENTS))
    if (separator := between.removesuffix(before_key).removeprefix(closer)).strip():
        parameter = settings["parameter"]
        settings["parameter"] = Delimiters((parameter.open, separator + parameter.open), parameter.close)
    return Arguments(found.string[start:end], settings)


def _sign_of_strings(opener: str, closer: str, typed: str) -> dict[str, Any]:
    """What sets a string's tags apart from a number's: JSON's quotes, or one word of the opener."""
    if opener.replace("{key}", NUMBER_KEY) in typed:
        return {}
    if opener.endswith('"') and closer.startswith('"'):
        return {"parameter": Delimiters(opener[:-1], closer[1:]), "quote": JSON_QUOTES}
    for word in re.finditer(r"\w+", opener):
        spelling = opener[: word.start()] + "{type}" + opener[word.end() :]
        before, _, after = spelling.replace("{key}", NUMBER_KEY).partition("{type}")
        if re.search(rf"{re.escape(before)}\w+{re.escape(after)}{NUMBER}", typed):
            return {"parameter": Delimiters(spelling, closer), "string_type": word[0]}
    return {}


def _item_key(opener: str, typed: str) -> dict[str, Any]:
    """The tag that follows an array's own, where arrays are not JSON."""
    before, _, after = map(re.escape, opener.rstrip().partition("{key}"))
    found = re.search(rf"{before}{LIST_KEY}{after}\s*{before}(\w+){after}", typed)
    return {"item_key": found[1]} if found else {}


def _cdata(opener: str, closer: str, code: str) -> dict[str, Any]:
    """What the template adds around a string that holds markup, as XML's CDATA."""
    before, after = (re.escape(marker.replace("{key}", CODE_KEY)) for marker in (opener, closer))
    found = re.search(rf"{before}(\S+){re.escape(CODE)}(\S+?){after}", code)
    return {"quote": Delimiters(*found.groups())} if found else {}
