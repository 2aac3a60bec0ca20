"""What the tools' schemas say of the type of a value that was written without quotes."""

import re
from collections.abc import Container, Iterable, Iterator, Mapping
from functools import cached_property
from typing import Any

from tokenweir.decoding.markers import PLACEHOLDERS

Schema = Mapping[str, Any]
ANY_TYPE = frozenset({"string", "number", "boolean", "null", "object", "array"})
_PYTHON_TYPES = {str: "string", bool: "boolean", int: "number", float: "number", dict: "object", list: "array"}
_ALIASES = {"integer": "number", "int": "number", "float": "number", "str": "string", "bool": "boolean"}
_IMPLIED = {"properties": "object", "items": "array"}


class ToolSchemas:
    """The tools of one request, in the OpenAI shape."""

    def __init__(self, tools: Iterable[Mapping[str, Any]] = ()) -> None:
        functions = (tool.get("function", tool) for tool in tools)
        self._parameters = {function["name"]: Parameters(function.get("parameters") or {}) for function in functions}

    def __bool__(self) -> bool:
        return bool(self._parameters)

    def __contains__(self, name: str) -> bool:
        return name in self._parameters

    @cached_property
    def has_wide_names(self) -> bool:
        """Whether a name holds a space, or something else that would usually end it."""
        return not all(re.fullmatch(PLACEHOLDERS["name"], name) for name in self._parameters)

    def meant_by(self, name: str) -> str:
        """The one tool with this name but for case, separators or a namespace. If there is none, the name itself."""
        if name in self._parameters:
            return name
        spellings = _with_and_without_namespace(name)
        for spelling in spellings:
            if same := [tool for tool in self._parameters if _letters(tool) == spelling]:
                return same[0] if len(same) == 1 else name
        same = [tool for tool in self._parameters if spellings[0] in _with_and_without_namespace(tool)]
        return same[0] if len(same) == 1 and spellings[0] else name

    def parameters(self, name: str) -> "Parameters":
        return self._parameters.get(name) or Parameters({})


def _letters(name: str) -> str:
    return re.sub(r"[\W_]", "", name).casefold()


def _with_and_without_namespace(name: str) -> list[str]:
    starts = [0, *(end.end() for end in re.finditer(r"[.:/]+|__", name))]
    return [_letters(name[start:]) for start in starts]


class Parameters:
    """The members of an object, or the items of an array."""

    def __init__(self, schema: Schema, root: Schema | None = None) -> None:
        self._schema, self._root = schema, root or schema
        self._types: dict[str, frozenset[str]] = {}

    @cached_property
    def _properties(self) -> dict[str | None, list[Any]]:
        """The schemas of each key, and under None those of any other key."""
        properties: dict[str | None, list[Any]] = {None: []}
        for schema in self._alternatives([self._schema]):
            properties[None] += schema.get("additionalProperties"), schema.get("items")
            if isinstance(declared := schema.get("properties"), Mapping):
                for key, value in declared.items():
                    properties.setdefault(key, []).append(value)
        return properties

    @property
    def is_empty(self) -> bool:
        return len(self._properties) == 1

    def declares(self, key: str) -> bool:
        return key in self._properties

    def not_among(self, given: Container[str]) -> list[str]:
        """The declared keys that have not been given."""
        return [key for key in self._properties if key is not None and key not in given]

    def lacks_required(self, given: Container[str]) -> bool:
        return any(isinstance(key, str) and key not in given for key in _as_list(self._schema.get("required")))

    def wants_integer(self, key: str) -> bool:
        kinds = [kind for schema in self._alternatives(self._schemas(key)) for kind in _as_list(schema.get("type"))]
        return "integer" in kinds and "number" not in kinds

    def within(self, key: str) -> "Parameters":
        return Parameters({"anyOf": self._schemas(key)}, self._root)

    def types(self, key: str) -> frozenset[str]:
        if key not in self._types:
            schemas = self._alternatives(self._schemas(key))
            self._types[key] = frozenset(kind for schema in schemas for kind in _own_types(schema)) & ANY_TYPE
        return self._types[key] or ANY_TYPE

    def _schemas(self, key: str) -> list[Any]:
        return self._properties.get(key, self._properties[None])

    def _alternatives(self, schemas: list[Any]) -> Iterator[Schema]:
        """Each schema that these lead to, once: cycles and shared references cost nothing more."""
        pending, seen = list(schemas), set()
        while pending:
            schema = pending.pop()
            if isinstance(schema, Mapping) and id(schema) not in seen:
                seen.add(id(schema))
                yield schema
                pending.append(resolve_pointer(self._root, schema.get("$ref")))
                for key in ("anyOf", "oneOf", "allOf"):
                    pending += _as_list(schema.get(key))


def resolve_pointer(root: Schema, reference: Any) -> Any:
    """What a `$ref` such as `#/$defs/Name` points at. None if that is nothing, or lies outside the schema."""
    if not isinstance(reference, str) or reference.partition("/")[0] != "#":
        return None
    target: Any = root
    for step in reference.split("/")[1:]:
        step = step.replace("~1", "/").replace("~0", "~")
        if isinstance(target, list) and re.fullmatch("[0-9]{1,9}", step) and int(step) < len(target):
            target = target[int(step)]
        else:
            target = target.get(step) if isinstance(target, Mapping) else None
    return target


def _own_types(schema: Schema) -> Iterator[str]:
    if schema.get("nullable") is True:
        yield "null"
    if declared := [kind.lower() for kind in _as_list(schema.get("type")) if isinstance(kind, str)]:
        yield from (_ALIASES.get(kind, kind) for kind in declared)
        return
    values = _as_list(schema.get("enum")) + ([schema["const"]] if "const" in schema else [])
    yield from (_PYTHON_TYPES.get(type(value), "null") for value in values)
    yield from (kind for keyword, kind in _IMPLIED.items() if keyword in schema)


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]
