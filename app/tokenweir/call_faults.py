"""Whether a client can run each call of a reply, and if not, why."""

import json
from collections.abc import Mapping, Sequence
from itertools import chain, repeat

from msgspec import Struct

from tokenweir.checking.schema import Node, Schema
from tokenweir.decoding.events import CallOutcome, ToolCall
from tokenweir.prompt.conversation import Tool


class CallFinding(Struct, frozen=True):
    """How a call ended, and why a client could not run it."""

    outcome: CallOutcome
    fault: str | None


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
