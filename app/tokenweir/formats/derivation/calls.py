"""The frame of a call. What comes with each of two calls is the call's own, and what comes once is the section's."""

import re
from dataclasses import dataclass, replace

from tokenweir.decoding.format import Calls, Delimiters, Format, spellings
from tokenweir.formats import probes
from tokenweir.formats.derivation.arguments import derive_arguments
from tokenweir.formats.derivation.turn import opener_in_prompt, without_blocks
from tokenweir.formats.samples import Samples
from tokenweir.formats.seams import first_mark, marks, shared_end, shared_start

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
    envelope = None if arguments.settings else _envelope(skeleton)
    match skeleton.split(envelope or _ARGUMENTS):
        case [before, between, after]:
            frame = _frame_of_two(before, between, after)
        case [before, after]:
            frame = _frame_of_one(before, after)
        case _:
            return None
    inner = None if envelope else _within_own_section(frame)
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
    one = samples.output(probes.CALL)
    text = _with_indexes(samples.output(probes.TWO_CALLS), one) or one
    text = opener_in_prompt(samples) + without_blocks(text, turn.reasoning, turn.text)
    for closer in reversed(spellings(turn.text.close)) if turn.text else ():
        if closer and text.rstrip().endswith(closer):
            text = text.rstrip().removesuffix(closer)
    text = re.sub("|".join(probes.NAMES), "{name}", text.replace(arguments, _ARGUMENTS))
    text = re.sub("|".join(probes.IDS), "{id}", text)
    return text.replace("'", '"') if "'{name}'" in text else text  # a Python dict is read like JSON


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
    return replace(frame, section_open="", section_close=frame.section_close if frame.section_close.strip() else "")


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
