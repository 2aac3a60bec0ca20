"""What a schema asks of each place in a value, as far as that can be known from the value's first character.

This is the one walk through a schema. It tells the check what has to be held, and the decoder what a value may be.
Whether a value is valid is for `validation.py` to say.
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
KIND_BY_START: dict[str, Kind] = {"{": "object", "[": "array", '"': "string", "t": "boolean", "f": "boolean"}
KIND_BY_START |= {"n": "null"}
KIND_BY_START |= dict.fromkeys("-0123456789", "number")

MAX_BRANCH_DEPTH = 32
MAX_BRANCHES = 256  # that are told apart at one place
MAX_BRANCH_PARTS = 4096  # in all of those together
MAX_REASON_DEPTH = 16  # how far into a value the cause of its fault is sought
_KIND_OF_TYPE: dict[type, Kind] = {dict: "object", list: "array", str: "string", bool: "boolean"}
_KIND_OF_TYPE |= {int: "number", float: "number"}
_SUGGESTED_BY: dict[str, Kind] = {"properties": "object", "items": "array", "prefixItems": "array"}
_SUGGESTED_BY |= dict.fromkeys(["pattern", "minLength", "maxLength"], "string")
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
        self._cleaned = Cleaner(given, self.patterns, is_object, is_tolerant=not is_enforced)
        self.definitions = self._cleaned.definitions
        self.validator = Validator(self._cleaned, self.patterns)
        self._nodes: dict[tuple[int, ...], Node] = {}
        self._admitted: dict[tuple[int, Kind, bool], bool] = {}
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

    def admits(self, part: Subschema, kind: Kind, takes_hints: bool = False, depth: int = 0) -> bool:
        """Whether some value of this kind may meet the schema. In doubt, it may.

        With `takes_hints`, a part that names no type is taken to mean the one that its keywords are about.
        """
        if isinstance(part, bool):
            return part
        key = id(part), kind, takes_hints
        if key not in self._admitted and depth < MAX_BRANCH_DEPTH:
            self._admitted[key] = self._admits(part, kind, takes_hints, depth + 1)
        return self._admitted.get(key, True)

    def _admits(self, part: Json, kind: Kind, takes_hints: bool, depth: int) -> bool:
        types = _named_types(part)
        if takes_hints and not types:
            types = [_SUGGESTED_BY[keyword] for keyword in part if keyword in _SUGGESTED_BY]
        if types and kind not in types and not (kind == "number" and "integer" in types):
            return False
        values = _listed_values(part)
        if values is not None and all(kind_of(value) != kind for value in values):
            return False
        included = list(part.get("allOf", ()))
        if "$ref" in part:
            included.append(self.target(part["$ref"]))
        for other in included:
            if not self.admits(other, kind, takes_hints, depth):
                return False
        for branches in _branchings(part):
            if not any(self.admits(branch, kind, takes_hints, depth) for branch in branches):
                return False
        return True


class Node:
    """The schemas that the value at one place has to meet, all of them."""

    def __init__(self, schema: Schema, parts: list[Subschema]) -> None:
        self._schema = schema
        self._parts = parts
        self._shapes: dict[Kind, Shape] = {}
        self._branches: dict[Kind, list[Shape]] = {}

    @cached_property
    def kinds(self) -> list[Kind]:
        """Those that a valid value may have."""
        return [kind for kind in KINDS if all(self._schema.admits(part, kind) for part in self._parts)]

    @cached_property
    def suggested_kinds(self) -> list[Kind]:
        """Like `kinds`. But where any kind is valid, a `pattern` suggests a string, and `properties` an object."""
        if len(self.kinds) < len(KINDS):
            return self.kinds
        schema = self._schema
        suggested = [kind for kind in KINDS if all(schema.admits(part, kind, takes_hints=True) for part in self._parts)]
        return suggested or self.kinds

    def shape(self, kind: Kind) -> "Shape":
        """What is asked of a value of one of the `kinds`. Its kind alone settles most of a schema's branches."""
        if kind not in self._shapes:
            self._shapes[kind] = self._narrowed(kind)
        return self._shapes[kind]

    def _narrowed(self, kind: Kind) -> "Shape":
        schema = self._schema
        parts = list(schema.expanded(self._parts))
        seen = set(map(id, parts))
        open_unions = {}
        for part in parts:  # which grows
            for branches in _branchings(part):
                possible = [branch for branch in branches if schema.admits(branch, kind)]
                if len(possible) == 1:
                    taken = [other for other in schema.expanded(possible) if id(other) not in seen]
                    seen.update(map(id, taken))
                    parts += taken
                elif not (branches is part.get("anyOf") and any(map(_asks_only_a_type, possible))):
                    open_unions[id(branches)] = possible
        return Shape(schema, kind, parts, open_unions)

    def branches(self, kind: Kind) -> list["Shape"]:
        """A shape for each way through the unions that the kind leaves open. If they are too many, just `shape`."""
        if kind not in self._branches:
            self._branches[kind] = self._ways_through(kind) or [self.shape(kind)]
        return self._branches[kind]

    def _ways_through(self, kind: Kind) -> list["Shape"]:
        shapes = []
        ways: list[tuple[list[Subschema], set[int]]] = [(self._parts, set())]  # with the unions that each has settled
        size = 0
        for parts, settled in ways:  # which grows
            shape = self._schema.node(parts).shape(kind)
            size += len(shape.parts)
            if len(ways) > MAX_BRANCHES or size > MAX_BRANCH_PARTS:
                return []
            union = next((union for union in shape.open_unions if union not in settled), None)
            if union is None:
                shapes.append(shape)
            else:
                ways += [([*parts, branch], settled | {union}) for branch in shape.open_unions[union]]
        return shapes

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

    def __init__(self, schema: Schema, kind: Kind, parts: list[Json], open_unions: dict[int, list[Subschema]]) -> None:
        self._schema = schema
        self.parts = parts
        keywords = {keyword for part in parts for keyword, value in part.items() if value is not False}
        keywords.update(keyword for part in parts for keyword in part if keyword.startswith("unevaluated"))
        self.open_unions = open_unions  # by the identity of each, those of its branches that the kind allows
        self.is_restricted = not keywords.isdisjoint(_JUDGED_WHOLE.get(kind, ()))
        self.is_judged_whole = self.is_restricted or bool(open_unions)
        self.required: list[str] = list(dict.fromkeys(key for part in parts for key in part.get("required", ())))
        self.leading_items = max((len(part.get("prefixItems", ())) for part in parts), default=0)
        self.min_items = max((part.get("minItems", 0) for part in parts), default=0)
        self.max_items = min((part.get("maxItems", sys.maxsize) for part in parts), default=sys.maxsize)

    @cached_property
    def longest_string(self) -> int:
        bounds = [part.get("maxLength", sys.maxsize) for part in self.parts]
        for values in filter(None, map(_listed_values, self.parts)):
            bounds.append(max(len(str(value)) for value in values))
        return int(min(bounds, default=sys.maxsize))

    @cached_property
    def listed_strings(self) -> list[str]:
        lists = filter(None, map(_listed_values, self.parts))
        return [value for values in lists for value in values if isinstance(value, str)]

    @cached_property
    def is_integer(self) -> bool:
        """Whether a number has to be whole."""
        return any("integer" in types and "number" not in types for types in map(_named_types, self.parts))

    @cached_property
    def properties(self) -> dict[str, None]:
        """The keys that have a schema of their own, in order."""
        return dict.fromkeys(key for part in self.parts for key in part.get("properties", ()))

    @property
    def lists_no_members(self) -> bool:
        """Whether the schema lists an object's members, and they are none. A map of free keys lists nothing."""
        if self.properties or self.required:
            return False
        for part in self.parts:
            if part.get("additionalProperties", False) is not False or "patternProperties" in part:
                return False
        return any("properties" in part for part in self.parts)

    @cached_property
    def has_optional(self) -> bool:
        return bool(self.properties.keys() - self.required)

    @cached_property
    def declared(self) -> list[str]:
        """The keys that the schema names, and that may have a value."""
        return [key for key in dict.fromkeys([*self.properties, *self.required]) if self.allows(key)]

    def allows(self, key: str) -> bool:
        rules = [part["propertyNames"] for part in self.parts if "propertyNames" in part]
        return bool(self.member(key).kinds) and not (rules and not self._schema.node(rules).accepts(key))

    def member(self, key: str) -> Node:
        found = []
        for part in self.parts:
            is_claimed = key in part.get("properties", ())
            if is_claimed:
                found.append(part["properties"][key])
            for pattern, member in part.get("patternProperties", {}).items():
                verdicts = self._schema.patterns.verdicts(pattern, key)
                is_claimed |= verdicts != {False}
                if verdicts == {True}:
                    found.append(member)
            if "additionalProperties" in part and not is_claimed:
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


def _named_types(part: Json) -> list[str]:
    types: str | list[str] = part.get("type", [])
    if isinstance(types, str):
        return [types]
    return types


def _listed_values(part: Json) -> list[Any] | None:
    if "const" in part:
        return [part["const"]]
    return part.get("enum")


def _asks_only_a_type(part: Subschema) -> bool:
    return part is True or (isinstance(part, dict) and part.keys() <= ANNOTATIONS | {"type"})
