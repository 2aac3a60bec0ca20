"""What there is to say of a reply, in words: whether each call can be run, and its slips, mends and readings."""

import codecs
import json
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from itertools import chain, repeat
from typing import Literal

from msgspec import Struct

from tokenweir.checking.schema import Node, Schema
from tokenweir.decoding.decoder import Slip
from tokenweir.decoding.events import CallOutcome, ToolCall
from tokenweir.decoding.readings import PlainReading
from tokenweir.generation.results import Mend
from tokenweir.model.vocabulary import Vocabulary
from tokenweir.prompt.conversation import Tool

_LONGEST_CHARACTER = 4  # bytes, and so tokens


class CallFinding(Struct, frozen=True):
    """How a call ended, and why a client could not run it."""

    outcome: CallOutcome
    fault: str | None


class Remark(Struct, frozen=True):
    """A slip, a mend or a plain reading."""

    kind: Literal["slip", "mend", "reading"]
    position: int  # how many tokens come before it
    text: str  # a sentence, without its full stop
    taken_back: str = ""


def judge_calls(
    calls: Sequence[ToolCall], outcomes: Sequence[CallOutcome], tools: Sequence[Tool] | None
) -> list[CallFinding]:
    """A call with no outcome was still open. With `tools` unknown, any name and any arguments will do."""
    unfinished: CallOutcome = "unfinished"
    ended = zip(calls, chain(outcomes, repeat(unfinished)), strict=False)
    return [CallFinding(outcome, _fault_of(call, outcome, tools)) for call, outcome in ended]


def _fault_of(call: ToolCall, outcome: CallOutcome, tools: Sequence[Tool] | None) -> str | None:
    if outcome == "unfinished":
        return "Cut off before its end"
    if outcome == "malformed":
        return "Malformed: its arguments are not valid JSON"
    if tools is None:
        return None
    functions = {function["name"]: function for function in (tool.get("function", tool) for tool in tools)}
    if call.name not in functions:
        return "The request declares no tool of this name"
    parameters = functions[call.name].get("parameters")
    if not isinstance(parameters, Mapping):
        return None
    schema = Schema(parameters, is_enforced=False, is_object=True)
    if complaint := _complaint(schema.root, call.arguments):
        return f"Its arguments break the tool's schema: {complaint}"
    return None


def _complaint(node: Node, text: str) -> str | None:
    """Why some arguments are invalid. It names the parameter, if the fault lies in one."""
    try:
        arguments = json.loads(text)
    except (ValueError, RecursionError) as error:
        return str(error)
    complaint = node.complaint(arguments)
    if complaint and isinstance(arguments, dict):
        shape = node.shape("object")
        for key in filter(arguments.__contains__, shape.declared):
            if inner := shape.member(key).complaint(arguments[key]):
                return f"in `{key}`, {inner}"
    return complaint


def remarks_on(
    vocabulary: Vocabulary,
    ids: Sequence[int],
    slips: Iterable[Slip],
    readings: Sequence[PlainReading],
    mends: Iterable[Mend] = (),
) -> list[Remark]:
    """In the order of the output."""
    remarks = [Remark("slip", slip.position, f"At token {slip.position + 1}, {slip.what}") for slip in slips]
    remarks += [_reading(reading.position, reading.reason) for reading in readings]
    # A checked call reports each of the decoder's readings as a mend too, among some that only the check has made.
    told = Counter(reading.reason for reading in readings)
    for mend in mends:
        if mend.kind != "reading":
            text = f"At token {mend.position + 1}, the gateway mended the reply: {mend.reason}"
            remarks.append(Remark("mend", mend.position, text, _text_taken_back(vocabulary, ids, mend)))
        elif told[mend.reason]:
            told[mend.reason] -= 1
        else:
            remarks.append(_reading(mend.position, mend.reason))
    return sorted(remarks, key=lambda remark: remark.position)


def _reading(position: int, reason: str) -> Remark:
    return Remark("reading", position, f"At token {position + 1}, a value was given its plain reading: {reason}")


def _text_taken_back(vocabulary: Vocabulary, ids: Sequence[int], mend: Mend) -> str:
    """A character may have begun in the tokens before the mend. One that was never completed is left out."""
    decode = codecs.getincrementaldecoder("utf-8")("replace").decode
    for token in ids[: mend.position][-_LONGEST_CHARACTER:]:
        decode(vocabulary.token_bytes.get(token, b""))
    return "".join(decode(vocabulary.token_bytes.get(token, b"")) for token in mend.taken_back)
