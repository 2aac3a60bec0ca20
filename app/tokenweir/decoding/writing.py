"""A format read the other way: the text that a model would write for a call."""

import json
import re
import secrets
from collections.abc import Mapping, Sequence
from typing import Any

from tokenweir.decoding.format import JSON_QUOTES, Calls, Delimiters, Spellings, written


def call_opening(calls: Calls, name: str, index: int) -> str:
    """Everything between the previous call, or the text, and the arguments of call number `index`."""
    section = written(calls.section.open) if calls.section and (index == 0 or calls.section_per_call) else ""
    head = written(calls.open) + (calls.envelope or "").partition("{arguments}")[0]
    return (written(calls.separator) if index else "") + section + _fill(head, name=name, index=str(index))


def call_closing(calls: Calls, name: str, index: int) -> str:
    """Everything after the arguments that is written whether or not another call follows."""
    section = written(calls.section.close) if calls.section and calls.section_per_call else ""
    tail = (calls.envelope or "").partition("{arguments}")[2] + written(calls.close)
    return _fill(tail, name=name, index=str(index)) + section


def write_calls(calls: Calls, made: Sequence[tuple[str, Mapping[str, Any]]]) -> str:
    """The whole text of some calls, each a name and its arguments."""
    each = (
        call_opening(calls, name, index) + _write_arguments(calls, arguments) + call_closing(calls, name, index)
        for index, (name, arguments) in enumerate(made)
    )
    return "".join(each) + (written(calls.section.close) if calls.section and not calls.section_per_call else "")


def _fill(marker: Spellings, **values: str) -> str:
    values = {"id": secrets.token_hex(5)[:9], "any": "", **values}
    return re.sub(r"\{(\w+)\}", lambda hole: values.get(hole[1], hole[0]), written(marker))


def _write_arguments(calls: Calls, arguments: Mapping[str, Any]) -> str:
    if calls.arguments == "tags" and calls.parameter:
        return "".join(_write_parameter(calls, calls.parameter, *item) for item in arguments.items())
    if calls.arguments == "literal" and calls.quote:
        return _write_literal(calls.quote, arguments)
    if calls.arguments == "python":
        return "(" + ", ".join(f"{key}={value!r}" for key, value in arguments.items()) + ")"
    return json.dumps(arguments, ensure_ascii=False)


def _write_parameter(calls: Calls, parameter: Delimiters, key: str, value: Any) -> str:
    other_type = "false" if calls.string_type == "true" else "json"
    kind = calls.string_type if isinstance(value, str) else other_type
    if calls.item_key and isinstance(value, Mapping | list):
        members = value.items() if isinstance(value, Mapping) else [(calls.item_key, item) for item in value]
        text = "".join(_write_parameter(calls, parameter, *member) for member in members)
    else:
        text = value if isinstance(value, str) and calls.quote != JSON_QUOTES else json.dumps(value, ensure_ascii=False)
    return _fill(parameter.open, key=key, type=kind) + text + _fill(parameter.close, key=key)


def _write_literal(quote: Delimiters, value: Any) -> str:
    if isinstance(value, str):
        return written(quote.open) + value + written(quote.close)
    if isinstance(value, Mapping):
        return "{" + ",".join(f"{key}:{_write_literal(quote, item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ",".join(_write_literal(quote, item) for item in value) + "]"
    return json.dumps(value)
