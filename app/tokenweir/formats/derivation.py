"""A format, worked out from the samples alone.

A probe's words are known, so whatever else its sample holds is a marker. Each result here is a guess until it has
passed the self-check.
"""

import json
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

from tokenweir.decoding.format import JSON_QUOTES, Calls, Delimiters, Format, Spellings, spellings, written
from tokenweir.formats.samples import (
    ANSWER,
    CALL,
    CODE,
    CODE_ARGUMENT,
    CODE_KEY,
    IDS,
    LIST_KEY,
    NAMES,
    NUMBER,
    NUMBER_KEY,
    REASONING_THEN_CALL,
    REASONING_THEN_TEXT,
    STRINGS,
    TEXT,
    TEXT_THEN_CALL,
    THOUGHT,
    TWO_CALLS,
    TYPED_ARGUMENTS,
    Samples,
    first_mark,
    last_mark,
    leading_space,
    marks,
    shared_end,
    shared_start,
    trailing_space,
)
from tokenweir.prompt.message_format import parse_object

# The markers around reasoning and text.


def derive_turn(samples: Samples, hinted_reasoning: Delimiters | None) -> Format:
    """A format without calls. `hinted_reasoning` serves if the template renders none."""
    boundary = _message_boundary(samples)
    reasoning = _reasoning(samples, boundary) or hinted_reasoning
    text = _text(samples, reasoning, boundary)
    return Format("derived", reasoning, text, channels=bool(boundary))


def without_blocks(output: str, reasoning: Delimiters | None, text: Delimiters | None = None) -> str:
    """The output after any reasoning and empty text: templates write these blocks even where a probe has neither."""
    if reasoning and output.lstrip().startswith((written(reasoning.open).strip(), THOUGHT)):
        output = output[max(output.find(written(reasoning.close).strip()), 0) :]
    blocks = filter(None, (reasoning, text))
    markers = [marker for block in blocks for marker in (*spellings(block.open), *spellings(block.close))]
    for marker in sorted(filter(str.strip, markers), key=len, reverse=True):
        if output.lstrip().startswith(marker.strip()):
            rest = output.lstrip().removeprefix(marker.strip()).removeprefix(trailing_space(marker))
            return without_blocks(rest, reasoning, text)
    return output


def opener_in_prompt(samples: Samples) -> str:
    """What the prompt holds of the first message's opener, if every later message starts with the same."""
    boundary = _message_boundary(samples)
    is_closer = samples.output(TEXT).rstrip().endswith(boundary)
    if len(marks(boundary)) == 1 and not is_closer:
        return boundary
    return ""


def _message_boundary(samples: Samples) -> str:
    """If the turn is a series of messages, each headed as the prompt heads the first: what lies between two."""
    for probe in (REASONING_THEN_TEXT, REASONING_THEN_CALL, TEXT_THEN_CALL):
        if sample := samples.by_probe.get(probe):
            before, _, after = sample.output.partition(probe.landmarks[0])
            header = last_mark(sample.prompt).strip()
            closer, found, _ = after.partition(probe.landmarks[1])[0].partition(header or "\0")
            if found and (before.strip() or not probe.reasoning):  # or the prompt ends with an opener, not a header
                return closer + header
    return ""


def _reasoning(samples: Samples, boundary: str) -> Delimiters | None:
    for probe in (REASONING_THEN_TEXT, REASONING_THEN_CALL):
        if sample := samples.by_probe.get(probe):
            before, _, after = sample.output.partition(THOUGHT)
            between = after.partition(probe.landmarks[1])[0]
            if before.strip():
                opener = before
            else:
                opener = last_mark(sample.prompt) + before
            if opener.strip() and between.strip():
                return Delimiters(
                    opener, _message_closers(boundary) or _less_call_padding(first_mark(between), samples)
                )
    return None


def _less_call_padding(closer: str, samples: Samples) -> str:
    """Whitespace that a call brings with it is not written a second time at the end of reasoning."""
    padding = leading_space(samples.output(CALL))
    if closer + padding in samples.output(REASONING_THEN_CALL):
        return closer
    return closer.removesuffix(padding)


def _text(samples: Samples, reasoning: Delimiters | None, boundary: str) -> Delimiters | None:
    openers = []
    for probe in (REASONING_THEN_TEXT, TEXT, TEXT_THEN_CALL):
        before = samples.output(probe).partition(ANSWER)[0]
        if (opener := without_blocks(before, reasoning)).strip():
            openers.append(opener_in_prompt(samples) + opener.lstrip("\n"))
    # Each mark after the text is a closer of its own, since calls may come between them.
    closers = [*spellings(_message_closers(boundary)), *_padded_marks(samples.output(TEXT).partition(ANSWER)[2])]
    block = Delimiters(_distinct(openers), _distinct(closers))
    if block != Delimiters():
        return block
    return None


def _message_closers(boundary: str) -> Spellings:
    """The last message of a turn has no header after it."""
    if len(marks(boundary)) > 1:
        return (boundary, first_mark(boundary).rstrip())
    return ""


def _padded_marks(text: str) -> list[str]:
    padded = []
    for mark in marks(text):
        padding, _, text = text.partition(mark)
        padded.append(padding + mark)
    return padded


def _distinct(markers: Iterable[str]) -> Spellings:
    firsts: dict[str, str] = {}
    for marker in filter(str.strip, markers):
        firsts.setdefault(marker.strip(), marker)
    distinct = tuple(firsts.values())
    if len(distinct) > 1:
        return distinct
    return "".join(distinct)


# The frame of a call. What comes with each of two calls is the call's own, and what comes once is the section's.

_ARGUMENTS = "{arguments}"
_FLAT_OBJECT = re.compile(r'\{\s*"(?:[^{}]|\{\w+\})*\}')
_NAME_AS_VALUE = re.compile(r':\s*"\{name\}"')
_NUMBER_IN_CONTEXT = re.compile(r"(\W{1,4}|\w)([12])(?!\d)")


@dataclass(frozen=True)
class _Frame:
    section_open: str
    open: str
    close: str
    separator: str
    section_close: str


def derive_calls(samples: Samples, turn: Format) -> Calls | None:
    arguments = derive_arguments(samples)
    if arguments is None:
        return None
    skeleton = _skeleton(samples, turn, arguments.text)
    if arguments.settings:
        envelope = None
    else:
        envelope = _envelope(skeleton)
    match skeleton.split(envelope or _ARGUMENTS):
        case [before, between, after]:
            frame = _frame_of_two(before, between, after)
        case [before, after]:
            frame = _frame_of_one(before, after)
        case _:
            return None
    inner = None
    if not envelope:
        inner = _within_own_section(frame)
    frame = inner or frame
    section = Delimiters(frame.section_open, frame.section_close)
    try:
        return Calls(
            section=section if section != Delimiters() else None,
            section_per_call=inner is not None,
            open=frame.open,
            envelope=envelope,
            close=frame.close,
            separator=frame.separator,
            **arguments.settings,
        )
    except ValueError:  # what was found does not add up to a format
        return None


def _skeleton(samples: Samples, turn: Format, arguments: str) -> str:
    """The calls of one sample, with placeholders for all that differs from call to call."""
    one = samples.output(CALL)
    text = _with_indexes(samples.output(TWO_CALLS), one) or one
    text = opener_in_prompt(samples) + without_blocks(text, turn.reasoning, turn.text)
    for closer in reversed(spellings((turn.text or Delimiters()).close)):
        if closer and text.rstrip().endswith(closer):
            text = text.rstrip().removesuffix(closer)
    text = re.sub("|".join(NAMES), "{name}", text.replace(arguments, _ARGUMENTS))
    text = re.sub("|".join(IDS), "{id}", text)
    if "'{name}'" in text:  # a Python dict is read like JSON
        return text.replace("'", '"')
    return text


def _with_indexes(two_calls: str, one_call: str) -> str:
    """An index is a number that only the second call brings, where the first has the number before it."""
    for context, number in _NUMBER_IN_CONTEXT.findall(two_calls):
        previous = int(number) - 1
        if context + number not in one_call and f"{context}{previous}" in one_call:
            two_calls = re.sub(rf"(?<={re.escape(context)})[{previous}{number}](?!\d)", "{index}", two_calls)
    return two_calls


def _envelope(skeleton: str) -> str | None:
    objects = _FLAT_OBJECT.findall(skeleton)
    return next((text for text in objects if _ARGUMENTS in text and _NAME_AS_VALUE.search(text)), None)


def _frame_of_two(before: str, between: str, after: str) -> _Frame:
    """From the text around two calls' arguments. What precedes both is the opener, and what follows both the closer."""
    opener = shared_end(before, between)
    if before.removesuffix(opener).strip():  # whitespace after a section's opener goes with that opener
        opener = opener.lstrip()
    rest = between.removesuffix(opener)
    closer = shared_start(rest, after)
    if after.removeprefix(closer).strip():
        closer = closer.rstrip()
    frame = _Frame(before.removesuffix(opener), opener, closer, rest.removeprefix(closer), after.removeprefix(closer))
    if frame.section_open.strip():
        return frame
    if frame.section_close.strip():
        return replace(frame, section_open="")
    return replace(frame, section_open="", section_close="")


def _frame_of_one(before: str, after: str) -> _Frame:
    """The template never writes two calls, but the model may."""
    if before.rstrip().endswith("[") and after.lstrip().startswith("]"):
        return _Frame(before, "", "", ", ", after)
    return _Frame("", before, after, "", "")


def _within_own_section(frame: _Frame) -> _Frame | None:
    """Two tags around each call are told apart, so that the inner one is enough when the model forgets the outer."""
    outer = first_mark(frame.open)
    inner = frame.open.removeprefix(outer)
    if frame.section_open or frame.section_close or "{" in outer or not inner.startswith("<"):
        return None
    if len(marks(frame.close)) != 2:
        return None
    closer = first_mark(frame.close).rstrip()
    return _Frame(outer, inner, closer, frame.separator, frame.close.removeprefix(closer))


# How arguments are written. Each shape looks for the probe's two strings in the sample of a call.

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
    call = samples.output(CALL)
    if text := next(_json_spellings(call), None):
        return Arguments(text)
    if repr(STRINGS) in call:
        return Arguments(repr(STRINGS))
    if found := _PYTHON.search(call):
        return Arguments(found[0], {"arguments": "python"})
    if found := _LITERAL.search(call):
        return Arguments(found[0], {"arguments": "literal", "quote": Delimiters(found["open"], found["close"])})
    found = _TAGS.match(call)
    if not found:
        return None
    return _tags(found, samples)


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
    settings |= _cdata(opener, closer, samples.output(CODE_ARGUMENT))
    settings |= _sign_of_strings(opener, closer, samples.output(TYPED_ARGUMENTS))
    settings |= _item_key(opener, samples.output(TYPED_ARGUMENTS))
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
    if found:
        return {"item_key": found[1]}
    return {}


def _cdata(opener: str, closer: str, code: str) -> dict[str, Any]:
    """What the template adds around a string that holds markup, as XML's CDATA."""
    before, after = (re.escape(marker.replace("{key}", CODE_KEY)) for marker in (opener, closer))
    found = re.search(rf"{before}(\S+){re.escape(CODE)}(\S+?){after}", code)
    if found:
        return {"quote": Delimiters(*found.groups())}
    return {}
