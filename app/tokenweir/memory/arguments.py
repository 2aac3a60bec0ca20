"""What a call's arguments mean, whichever way a client has dumped them.

Many clients parse the arguments into a typed object, and send that back. It has its keys in another order, and every
optional property filled in with its default, or with null. None of that is an edit.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import msgspec

from tokenweir.decoding.events import ToolCall
from tokenweir.prompt.conversation import Tool

_MAX_BRANCHES = 64  # of the schemas for one value. A schema may refer to itself
_COMBINING = ("allOf", "anyOf", "oneOf")
_LEADING_ON = frozenset({"$ref", *_COMBINING})


def _number(text: str) -> int | float:
    """JavaScript dumps 1.0 as 1."""
    number = float(text)
    if number.is_integer():
        return int(number)
    return number


_parse = msgspec.json.Decoder(float_hook=_number).decode


def _dump(value: object) -> bytes:
    return msgspec.json.encode(value, order="sorted")


def canonical_calls(calls: Sequence[ToolCall], tools: Sequence[Tool] = ()) -> list[tuple[str, bytes | str]]:
    """The same for all the ways to dump these calls. With their tools, it is the same with defaults as without."""
    return [(call.name, _canonical(call, tools)) for call in calls]


def _canonical(call: ToolCall, tools: Sequence[Tool]) -> bytes | str:
    """Arguments that are no JSON stay as they are."""
    try:
        value = _parse(call.arguments)
        for tool in tools:
            if tool["function"]["name"] == call.name:
                schema = tool["function"].get("parameters")
                value = _without_defaults(value, [schema], schema)
        return _dump(value)
    except (ValueError, RecursionError):
        return call.arguments


def _without_defaults(value: object, schemas: list[Any], root: Any) -> object:
    if not isinstance(value, dict | list):
        return value
    branches = _branches(schemas, root)
    if not branches:
        return value
    if isinstance(value, list):
        items = [branch.get("items") for branch in branches]
        return [_without_defaults(item, items, root) for item in value]
    declared = [branch["properties"] for branch in branches if isinstance(branch.get("properties"), dict)]
    kept = {}
    for name, member in value.items():
        own = [properties[name] for properties in declared if name in properties]
        if not _is_default(member, own, root):
            kept[name] = _without_defaults(member, own, root)
    return kept


def _is_default(value: object, schemas: list[Any], root: Any) -> bool:
    """Null stands for a default that the schema does not name."""
    if not schemas:
        return False
    defaults = [branch["default"] for branch in _branches(schemas, root) if "default" in branch]
    if not defaults:
        return value is None
    return all(_dump(_parse(_dump(default))) == _dump(value) for default in defaults)


def _branches(schemas: list[Any], root: Any) -> list[Mapping[str, Any]]:
    """These schemas, with those that they refer to or combine."""
    branches: list[Mapping[str, Any]] = []
    waiting = schemas[:_MAX_BRANCHES]
    steps = 0
    while waiting and steps < _MAX_BRANCHES:
        steps += 1
        schema = waiting.pop()
        if not isinstance(schema, dict):
            continue
        branches.append(schema)
        if _LEADING_ON.isdisjoint(schema):
            continue
        if isinstance(reference := schema.get("$ref"), str):
            waiting.append(_referred_to(reference, root))
        for keyword in _COMBINING:
            if isinstance(schema.get(keyword), list):
                waiting += schema[keyword][:_MAX_BRANCHES]
    return branches


def _referred_to(reference: str, root: Any) -> Any:
    target = root
    for name in reference.split("/")[1:]:
        if not isinstance(target, Mapping):
            return None
        target = target.get(name)
    return target
