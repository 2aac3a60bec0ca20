"""What a schema asks of each place in a value, as far as that can be known from the value's first character.

This only decides what may stream and what has to be held. Whether a value is valid is for `validation.py` to say.
"""

import sys
from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property
from typing import Any, Literal

from tokenweir.checking.cleaning import ANNOTATIONS, Cleaner, Json, Subschema, loosened, with_subschemas
from tokenweir.checking.patterns import Patterns
from tokenweir.checking.validation import Validator

Kind = Literal["object", "array", "string", "number", "boolean", "null"]
KINDS: tuple[Kind, ...] = ("object", "array", "string", "number", "boolean", "null")

MAX_BRANCH_DEPTH = 32
MAX_REASON_DEPTH = 16  # how far into a value the cause of its fault is sought
_KIND_OF_TYPE: dict[type, Kind] = {dict: "object", list: "array", str: "string", bool: "boolean"}
_KIND_OF_TYPE |= {int: "number", float: "number"}
_ABOUT_THE_WHOLE = {"enum", "const", "not", "if"}
# With any of these, a value can turn out invalid because of a part that would already have been sent.
_JUDGED_WHOLE = {
    "string": _ABOUT_THE_WHOLE | {"pattern", "minLength", "maxLength"},
    "array": _ABOUT_THE_WHOLE | {"uniqueItems", "contains", "unevaluatedItems"},
    "object": _ABOUT_THE_WHOLE
    | {"patternProperties", "minProperties", "maxProperties", "dependentRequired", "dependentSchemas"}
    | {"unevaluatedProperties"},
}


class Schema:
    """The schema of one tool's arguments, or of an answer. One that is not `enforced` only tells types.

    The schemas of one request share their `patterns`, and so the time that those may take. Arguments are an object
    whatever their schema says, which `is_object` adds.
    """

    def __init__(
        self,
        given: Mapping[str, Any],
        is_enforced: bool = True,
        patterns: Patterns | None = None,
        is_object: bool = False,
    ) -> None:
        self.is_enforced = is_enforced
        self.patterns = patterns or Patterns()
        self._cleaned = Cleaner(given, self.patterns, is_object)
        self.definitions = self._cleaned.definitions
        self.validator = Validator(self._cleaned, self.patterns)
        self._nodes: dict[tuple[int, ...], Node] = {}
        self._admitted: dict[tuple[int, Kind], bool] = {}
        self.root = self.node([self._cleaned.root])

    @property
    def unenforced(self) -> set[str]:
        """The keywords of which some part is not enforced. A pattern may join them when a value meets it."""
        return set(self._cleaned.unenforced)

    def node(self, parts: list[Subschema]) -> "Node":
        key = tuple(map(id, parts))
        if key not in self._nodes:
            self._nodes[key] = Node(self, parts)
        return self._nodes[key]

    def target(self, reference: str) -> Subschema:
        return self._cleaned.target(reference)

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
        if isinstance(types, str):
            types = [types]
        if kind not in types and not (kind == "number" and "integer" in types):
            return False
        values = _listed_values(part)
        if values is not None and all(kind_of(value) != kind for value in values):
            return False
        included = list(part.get("allOf", ()))
        if "$ref" in part:
            included.append(self.target(part["$ref"]))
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

    def accepts(self, value: Any, beyond_doubt: bool = False) -> bool:
        """Whether a value is valid here. `patterns.py` says what can leave that in doubt."""
        return all(self._schema.validator.accepts(part, value, beyond_doubt) for part in self._parts)

    def complaint(self, value: Any) -> str | None:
        """Why a value is invalid here, if it is."""
        if self.accepts(value):
            return None
        return self._reason(value, MAX_REASON_DEPTH)

    def _reason(self, value: Any, depth: int) -> str:
        """The first fault of an invalid value, as deep in it as can be told without choosing among branches."""
        kind = kind_of(value)
        validator = self._schema.validator
        shape = self.shape(kind)
        for part in shape.parts:
            if complaint := validator.own_complaint(part, value):
                return complaint
        if kind not in self.kinds:
            return f"no {kind} is allowed there"
        if depth:
            for node, inner in shape.places_in(value):
                if not node.accepts(inner):
                    return node._reason(inner, depth - 1)
        return f"the {kind} does not meet its schema"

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
        whole = self._without_costly_patterns(whole)
        barest = {"type": whole.get("type", self.kinds)}
        grammars: list[Json] = []
        for grammar in (whole, loosened(whole), barest):
            if isinstance(grammar, dict) and grammar.keys() - ANNOTATIONS - {"$defs"} and grammar not in grammars:
                grammars.append(grammar)
        return grammars

    def _without_costly_patterns(self, part: Json) -> Json:
        """A copy with only the patterns that a grammar can express."""

        def change(inner: Subschema) -> Subschema:
            if isinstance(inner, bool):
                return inner
            return self._without_costly_patterns(inner)

        copy = with_subschemas(part, change)
        if "pattern" in copy and not self._schema.patterns.is_linear(copy["pattern"]):
            del copy["pattern"]
        return copy


class Shape:
    """What is asked of a value whose kind is known."""

    def __init__(self, schema: Schema, kind: Kind, parts: list[Json], has_open_branch: bool) -> None:
        self._schema = schema
        self.parts = parts
        keywords = {keyword for part in parts for keyword, value in part.items() if value is not False}
        keywords.update(keyword for part in parts for keyword in part if keyword.startswith("unevaluated"))
        self.is_judged_whole = has_open_branch or not keywords.isdisjoint(_JUDGED_WHOLE.get(kind, ()))
        self.required: list[str] = list(dict.fromkeys(key for part in parts for key in part.get("required", ())))
        self.min_items = max((part.get("minItems", 0) for part in parts), default=0)
        self.max_items = min((part.get("maxItems", sys.maxsize) for part in parts), default=sys.maxsize)

    @cached_property
    def longest_string(self) -> int:
        bounds = [part.get("maxLength", sys.maxsize) for part in self.parts]
        for values in filter(None, map(_listed_values, self.parts)):
            bounds.append(max(len(str(value)) for value in values))
        return int(min(bounds, default=sys.maxsize))

    @cached_property
    def declared(self) -> list[str]:
        """The keys that the schema names, and that may have a value."""
        named = [key for part in self.parts for key in part.get("properties", ())]
        return [key for key in dict.fromkeys(named + self.required) if self.allows(key)]

    def allows(self, key: str) -> bool:
        rules = [part["propertyNames"] for part in self.parts if "propertyNames" in part]
        return bool(self.member(key).kinds) and not (rules and not self._schema.node(rules).accepts(key))

    def member(self, key: str) -> Node:
        found = []
        for part in self.parts:
            if key in part.get("properties", ()):
                found.append(part["properties"][key])
            elif "additionalProperties" in part and "patternProperties" not in part:  # or a pattern may claim the key
                found.append(part["additionalProperties"])
        return self._schema.node(found)

    def item(self, index: int) -> Node:
        found = []
        for part in self.parts:
            leading = part.get("prefixItems", ())
            if index < len(leading):
                found.append(leading[index])
            else:
                found.append(part.get("items"))
        return self._schema.node([part for part in found if part is not None])

    def places_in(self, value: Any) -> Iterator[tuple[Node, Any]]:
        """Each member or item of a value, with what is asked of it."""
        if isinstance(value, list):
            for index, item in enumerate(value):
                yield self.item(index), item
        elif isinstance(value, dict):
            for key, member in value.items():
                yield self.member(key), member

    def has_room_for(self, index: int) -> bool:
        return index < self.max_items and bool(self.item(index).kinds)


def kind_of(value: Any) -> Kind:
    return _KIND_OF_TYPE.get(type(value), "null")


def _branchings(part: Json) -> list[list[Subschema]]:
    return [part[keyword] for keyword in ("anyOf", "oneOf") if keyword in part]


def _listed_values(part: Json) -> list[Any] | None:
    if "const" in part:
        return [part["const"]]
    return part.get("enum")


def _asks_only_a_type(part: Subschema) -> bool:
    return part is True or (isinstance(part, dict) and part.keys() <= ANNOTATIONS | {"type"})
