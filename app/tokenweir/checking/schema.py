"""What a schema asks of each place in a value, as far as that can be known from the value's first character.

This only decides what may stream and what has to be held. Whether a value is valid is for `jsonschema_rs` to say.
"""

import sys
from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property
from typing import Any, Literal

import jsonschema_rs

from tokenweir.checking.cleaning import ANNOTATIONS, PATTERN_BYTES, Cleaner, Json, Subschema, loosened

Kind = Literal["object", "array", "string", "number", "boolean", "null"]
KINDS: tuple[Kind, ...] = ("object", "array", "string", "number", "boolean", "null")

MAX_BRANCH_DEPTH = 32
_KIND_OF_TYPE = {dict: "object", list: "array", str: "string", bool: "boolean", int: "number", float: "number"}
_ABOUT_THE_WHOLE = {"enum", "const", "not", "if"}
# With any of these, a value can turn out invalid because of a part that would already have been sent.
_JUDGED_WHOLE = {
    "string": _ABOUT_THE_WHOLE | {"pattern", "minLength", "maxLength"},
    "array": _ABOUT_THE_WHOLE | {"uniqueItems", "contains", "unevaluatedItems"},
    "object": _ABOUT_THE_WHOLE
    | {"patternProperties", "minProperties", "maxProperties", "dependentRequired", "dependentSchemas"}
    | {"unevaluatedProperties"},
}
_PATTERN_LIMITS = jsonschema_rs.FancyRegexOptions(backtrack_limit=100_000, size_limit=PATTERN_BYTES)


class Schema:
    """The schema of one tool's arguments, or of an answer. One that is not `enforced` only tells types."""

    def __init__(self, given: Mapping[str, Any], is_enforced: bool = True) -> None:
        cleaner = Cleaner(given, with_patterns=is_enforced)
        self.is_enforced = is_enforced
        self.unenforced = set(cleaner.unenforced)
        self.definitions = cleaner.definitions
        self._nodes: dict[tuple[int, ...], Node] = {}
        self._admitted: dict[tuple[int, Kind], bool] = {}
        self.root = self.node([cleaner.root])

    def node(self, parts: list[Subschema]) -> "Node":
        key = tuple(map(id, parts))
        if key not in self._nodes:
            self._nodes[key] = Node(self, parts)
        return self._nodes[key]

    def target(self, reference: str) -> Subschema:
        return self.definitions[reference.rpartition("/")[2]]

    def expanded(self, parts: Iterable[Subschema]) -> Iterator[Json]:
        """These schemas and all that they include, each once."""
        pending = list(parts)
        seen = set()
        for part in pending:  # which grows
            if isinstance(part, dict) and id(part) not in seen:
                seen.add(id(part))
                yield part
                pending += part.get("allOf", ())
                if "$ref" in part:
                    pending.append(self.target(part["$ref"]))

    def admits(self, part: Subschema, kind: Kind, depth: int = 0) -> bool:
        """Whether some value of this kind may meet the schema. In doubt, it may."""
        if isinstance(part, bool):
            return part
        key = id(part), kind
        if key not in self._admitted and depth < MAX_BRANCH_DEPTH:
            self._admitted[key] = True  # should a reference lead back here
            self._admitted[key] = self._admits(part, kind, depth + 1)
        return self._admitted.get(key, True)

    def _admits(self, part: Json, kind: Kind, depth: int) -> bool:
        types = part.get("type", KINDS)
        types = [types] if isinstance(types, str) else types
        if kind not in types and not (kind == "number" and "integer" in types):
            return False
        values = _listed_values(part)
        if values is not None and all(_KIND_OF_TYPE.get(type(value), "null") != kind for value in values):
            return False
        included = [*part.get("allOf", ()), self.target(part["$ref"]) if "$ref" in part else True]
        if not all(self.admits(other, kind, depth) for other in included):
            return False
        return all(any(self.admits(branch, kind, depth) for branch in branches) for branches in _branchings(part))


class Node:
    """The schemas that the value at one place has to meet, all of them."""

    def __init__(self, schema: Schema, parts: list[Subschema]) -> None:
        self._schema = schema
        self._parts = parts
        self._shapes: dict[Kind, Shape] = {}

    @cached_property
    def kinds(self) -> list[Kind]:
        """Those that a valid value may have."""
        return [kind for kind in KINDS if all(self._schema.admits(part, kind) for part in self._parts)]

    def shape(self, kind: Kind) -> "Shape":
        """What is asked of a value of one of the `kinds`. Its kind alone settles most of a schema's branches."""
        if kind not in self._shapes:
            self._shapes[kind] = self._narrowed(kind)
        return self._shapes[kind]

    def _narrowed(self, kind: Kind) -> "Shape":
        schema = self._schema
        parts = list(schema.expanded(self._parts))
        seen = set(map(id, parts))
        is_open = False
        for part in parts:  # which grows
            for branches in _branchings(part):
                possible = [branch for branch in branches if schema.admits(branch, kind)]
                if len(possible) == 1:
                    taken = [other for other in schema.expanded(possible) if id(other) not in seen]
                    seen.update(map(id, taken))
                    parts += taken
                elif not (branches is part.get("anyOf") and any(map(_asks_only_a_type, possible))):
                    is_open = True
        return Shape(schema, kind, parts, is_open)

    def complaint(self, value: Any) -> str | None:
        """Why a value is invalid here, if it is."""
        try:
            self._validator.validate(value)
        except jsonschema_rs.ValidationError as error:
            return error.message[:300]
        except ValueError as error:  # such as a number too large to be compared
            return str(error)[:300]
        return None

    @cached_property
    def _validator(self) -> jsonschema_rs.Draft202012Validator:
        whole = {"allOf": self._parts or [True], "$defs": self._schema.definitions}
        return jsonschema_rs.Draft202012Validator(
            whole, validate_formats=False, pattern_options=_PATTERN_LIMITS, offline=True
        )

    def grammars(self) -> list[Json]:
        """Schemas for a model server to generate this value under, each looser than the last."""
        whole: Json = {}
        for part in self._schema.expanded(self._parts):  # merged, since few servers know `allOf`
            merged = part | whole
            if "properties" in part and "properties" in whole:
                merged["properties"] = whole["properties"] | part["properties"]
            if "required" in part and "required" in whole:
                merged["required"] = list(dict.fromkeys(whole["required"] + part["required"]))
            whole = merged
        whole.pop("allOf", None)
        whole.pop("$ref", None)
        if self._schema.definitions:
            whole["$defs"] = self._schema.definitions
        barest = {"type": whole.get("type", self.kinds)}
        grammars: list[Json] = []
        for grammar in (whole, loosened(whole), barest):
            if isinstance(grammar, dict) and grammar.keys() - ANNOTATIONS - {"$defs"} and grammar not in grammars:
                grammars.append(grammar)
        return grammars


class Shape:
    """What is asked of a value whose kind is known."""

    def __init__(self, schema: Schema, kind: Kind, parts: list[Json], has_open_branch: bool) -> None:
        self._schema = schema
        self._parts = parts
        keywords = {keyword for part in parts for keyword, value in part.items() if value is not False}
        keywords.update(keyword for part in parts for keyword in part if keyword.startswith("unevaluated"))
        self.is_judged_whole = has_open_branch or not keywords.isdisjoint(_JUDGED_WHOLE.get(kind, ()))
        self.required: list[str] = list(dict.fromkeys(key for part in parts for key in part.get("required", ())))
        self.min_items = max((part.get("minItems", 0) for part in parts), default=0)
        self.max_items = min((part.get("maxItems", sys.maxsize) for part in parts), default=sys.maxsize)

    @cached_property
    def longest_string(self) -> int:
        bounds = [part.get("maxLength", sys.maxsize) for part in self._parts]
        for values in filter(None, map(_listed_values, self._parts)):
            bounds.append(max(len(str(value)) for value in values))
        return int(min(bounds, default=sys.maxsize))

    @cached_property
    def declared(self) -> list[str]:
        """The keys that the schema names, and that may have a value."""
        named = [key for part in self._parts for key in part.get("properties", ())]
        return [key for key in dict.fromkeys(named + self.required) if self.allows(key)]

    def allows(self, key: str) -> bool:
        rules = [part["propertyNames"] for part in self._parts if "propertyNames" in part]
        return bool(self.member(key).kinds) and not (rules and self._schema.node(rules).complaint(key))

    def member(self, key: str) -> Node:
        found = (part.get("properties", {}).get(key, part.get("additionalProperties")) for part in self._parts)
        return self._schema.node([part for part in found if part is not None])

    def item(self, index: int) -> Node:
        found = []
        for part in self._parts:
            leading = part.get("prefixItems", ())
            found.append(leading[index] if index < len(leading) else part.get("items"))
        return self._schema.node([part for part in found if part is not None])

    def has_room_for(self, index: int) -> bool:
        return index < self.max_items and bool(self.item(index).kinds)


def _branchings(part: Json) -> list[list[Subschema]]:
    return [part[keyword] for keyword in ("anyOf", "oneOf") if keyword in part]


def _listed_values(part: Json) -> list[Any] | None:
    return [part["const"]] if "const" in part else part.get("enum")


def _asks_only_a_type(part: Subschema) -> bool:
    return part is True or (isinstance(part, dict) and part.keys() <= ANNOTATIONS | {"type"})
