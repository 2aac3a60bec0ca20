"""A tool's schema, rewritten for a template that would fail on it."""

import json
from collections.abc import Mapping
from typing import Any

from tokenweir.prompt.conversation import Tool

SCALARS = ("string", "integer", "number", "boolean")


def completed(tool: Tool) -> Tool:
    """With the keys that a client may leave out."""
    function = _filled(tool["function"], description="", parameters={})
    schema = _filled(function["parameters"], type="object", properties={}, required=[])
    properties = {name: _filled(value, description="") for name, value in _mapping(schema["properties"]).items()}
    return {**tool, "function": {**function, "parameters": {**schema, "properties": properties}}}


def flattened(tool: Tool, container: str = "object") -> Tool:
    """With only a type and a description for each parameter. The rest of the schema is told in the descriptions.

    `container` stands for every type that is no scalar. It is never "array", since a template would look for its items.
    """
    function = completed(tool)["function"]
    schema = dict(function["parameters"])
    del schema["type"]
    properties = {name: _flat_parameter(value, container) for name, value in schema.pop("properties").items()}
    required = _list(schema.pop("required"))
    parameters = {
        "type": "object",
        "properties": properties,
        "required": required,
    }
    description = _describe(function["description"], schema)
    return {**tool, "function": {"name": function["name"], "description": description, "parameters": parameters}}


def _flat_parameter(schema: Mapping[str, Any], container: str) -> dict[str, Any]:
    rest = dict(schema)
    description = rest.pop("description")
    kind = _scalar_type(rest) or container
    if rest.get("type") in SCALARS:  # any other stays in the description, since `kind` tells only part of it
        del rest["type"]
    return {"type": kind, "description": _describe(description, rest)}


def _scalar_type(schema: Mapping[str, Any]) -> str | None:
    options = [schema, *map(_mapping, _list(schema.get("anyOf")))]
    kinds: list[Any] = []
    for option in options:
        kinds += _list(option.get("type")) or [option.get("type")]
    return next((kind for kind in kinds if kind in SCALARS), None)


def _describe(description: object, schema: Mapping[str, Any]) -> str:
    if schema:
        return f"{description} Schema: {json.dumps(schema, ensure_ascii=False)}".lstrip()
    return str(description)


def _filled(value: object, **defaults: Any) -> dict[str, Any]:
    given = _mapping(value)
    return {**given, **{key: default for key, default in defaults.items() if given.get(key) is None}}


def _list(value: object) -> list[Any]:
    if isinstance(value, list):
        return value
    return []


def _mapping(value: object) -> Mapping[str, Any]:
    if isinstance(value, Mapping):
        return value
    return {}
