"""Plainer forms of a tool, for templates that walk its schema and fail on what they did not expect.

Neither form follows a `$ref`, so a cycle costs nothing.
"""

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


def flattened(tool: Tool) -> Tool:
    """With only a type and a description for each parameter. The rest of the schema is told in the descriptions."""
    function = completed(tool)["function"]
    schema = dict(function["parameters"])
    del schema["type"]
    properties = {name: _flat_parameter(value) for name, value in schema.pop("properties").items()}
    required = schema.pop("required")
    parameters = {
        "type": "object",
        "properties": properties,
        "required": required if isinstance(required, list) else [],
    }
    description = _describe(function["description"], schema)
    return {**tool, "function": {"name": function["name"], "description": description, "parameters": parameters}}


def _flat_parameter(schema: Mapping[str, Any]) -> dict[str, Any]:
    rest = dict(schema)
    description = rest.pop("description")
    kind = rest.pop("type") if rest.get("type") in SCALARS else _outer_type(rest)
    return {"type": kind, "description": _describe(description, rest)}


def _outer_type(schema: Mapping[str, Any]) -> str:
    """Never "array", since a template would go on to look for its items."""
    options = [schema, *map(_mapping, schema["anyOf"] if isinstance(schema.get("anyOf"), list) else ())]
    kinds = [option.get("type") for option in options]
    kinds = [kind for given in kinds for kind in (given if isinstance(given, list) else [given])]
    return next((kind for kind in kinds if kind in SCALARS), "object")


def _describe(description: object, schema: Mapping[str, Any]) -> str:
    return f"{description} Schema: {json.dumps(schema, ensure_ascii=False)}".lstrip() if schema else str(description)


def _filled(value: object, **defaults: Any) -> dict[str, Any]:
    given = _mapping(value)
    return {**given, **{key: default for key, default in defaults.items() if given.get(key) is None}}


def _mapping(value: object) -> Mapping[str, Any]:
    return value if isinstance(value, Mapping) else {}
