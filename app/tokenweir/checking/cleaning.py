"""A client's schema, made fit to be enforced.

No schema is refused. What is not valid JSON Schema, or cannot be resolved, is left out and named. What remains is
draft 2020-12, with every reference pointing into one flat `$defs`, so it is also safe to send to a model server.
"""

import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any
from urllib.parse import unquote

import jsonschema_rs

from tokenweir.checking.patterns import Patterns

Json = dict[str, Any]
Subschema = Json | bool

MAX_SUBSCHEMAS = 20_000
MAX_DEFINITIONS = 500
MAX_NESTING = 100
_ENTERED = MAX_NESTING + 1  # the height of a part that is not yet known: a reference to it closes a loop

_HOLDS_ONE = {"additionalProperties", "items", "contains", "propertyNames", "not", "if", "then", "else"}
_HOLDS_ONE |= {"unevaluatedProperties", "unevaluatedItems"}
_HOLDS_LIST = {"allOf", "anyOf", "oneOf", "prefixItems"}
_HOLDS_MAP = {"properties", "patternProperties", "dependentSchemas"}
ASSERTIONS = {"type", "enum", "const", "required", "dependentRequired", "uniqueItems", "multipleOf"}
ASSERTIONS |= {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"}
ASSERTIONS |= {side + what for side in ("min", "max") for what in ("Length", "Items", "Properties", "Contains")}
ANNOTATIONS = frozenset({"title", "description", "default", "format"})
_TYPE_ALIASES = {"int": "integer", "float": "number", "str": "string", "bool": "boolean", "dict": "object"}
_TYPE_ALIASES |= {"list": "array", "tuple": "array"}
_KEPT_AS_GIVEN = ASSERTIONS | ANNOTATIONS
_MISSED_IF_LOST = ASSERTIONS | _HOLDS_LIST | _HOLDS_MAP | {"pattern", "$ref", "$dynamicRef", "$recursiveRef"}
# What every server's grammar compiler takes.
_PORTABLE = {"type", "enum", "const", "required", "minItems", "maxItems", "$ref"}


class Cleaner:
    """Cleans one schema. Afterwards, `root` and `definitions` are the result, and `unenforced` names what was lost.

    A tolerant one also reads types that are spelled as in Python or in capitals.
    """

    def __init__(self, given: Mapping[str, Any], patterns: Patterns, is_object: bool, is_tolerant: bool) -> None:
        self.definitions: dict[str, Subschema] = {}
        self.unenforced: list[str] = []  # keywords
        # By identity, the parts that hold a reference or `patternProperties` at any depth. They are costly to compile.
        self.linked: dict[int, Json] = {}
        self._given = given
        self._patterns = patterns
        self._is_tolerant = is_tolerant
        self._names: dict[int, str] = {}  # of the definitions, by the identity of what they were made from
        self._pending: list[tuple[str, Any]] = []
        self._subschemas = 0
        self._links = 0
        self._depth = 0
        if is_object:  # at the root only: a reference to the root still means the schema as it was given
            given = {**given, "type": "object"}
        self.root = self._clean(given, "type")
        losses = len(self.unenforced)
        while self._pending:  # not by recursion, since references may form a long chain
            name, target = self._pending.pop()
            self.definitions[name] = self._clean(target, "$ref")
        self._cut_endless_references()
        if len(self.unenforced) > losses:  # in a definition, to which any linked part may lead
            for part in self.linked.values():
                self._allow_for_loss_in_definitions(part)

    def _clean(self, given: Any, held_by: str) -> Subschema:
        if isinstance(given, bool):
            return given
        self._subschemas += 1
        if not isinstance(given, Mapping) or self._subschemas > MAX_SUBSCHEMAS or self._depth > MAX_NESTING:
            self.unenforced.append(held_by)
            return True
        cleaned: Json = {}
        links = self._links
        given = _modernised(given)
        if self._is_tolerant and "type" in given:
            given["type"] = _types_meant(given["type"])
        lossy = []
        self._depth += 1
        for keyword, value in given.items():
            losses = len(self.unenforced)
            self._add(cleaned, keyword, value)
            if len(self.unenforced) > losses:
                lossy.append(keyword)
        self._depth -= 1
        for keyword in lossy:
            _allow_for_loss(cleaned, keyword)
        if self._links > links:
            self.linked[id(cleaned)] = cleaned
        if given.get("nullable") is True:
            cleaned = {"anyOf": [cleaned, {"type": "null"}]}
            if self._links > links:
                self.linked[id(cleaned)] = cleaned
        return cleaned

    def _add(self, cleaned: Json, keyword: str, value: Any) -> None:
        if keyword in _KEPT_AS_GIVEN and _is_valid(keyword, value):
            cleaned[keyword] = value
        elif keyword in _HOLDS_ONE:
            cleaned[keyword] = self._clean(value, keyword)
        elif keyword in _HOLDS_LIST and isinstance(value, list) and value:
            cleaned[keyword] = [self._clean(item, keyword) for item in value]
        elif keyword == "patternProperties" and isinstance(value, Mapping):
            self._add_pattern_properties(cleaned, value)
        elif keyword in _HOLDS_MAP and isinstance(value, Mapping):
            cleaned[keyword] = {key: self._clean(item, keyword) for key, item in value.items()}
        elif keyword == "$ref" and (name := self._definition(value)):
            cleaned[keyword] = f"#/$defs/{name}"
            self._links += 1
        elif keyword == "pattern" and isinstance(value, str) and not self._patterns.is_known_to_be_unusable(value):
            cleaned[keyword] = value
        elif keyword in _MISSED_IF_LOST:
            self.unenforced.append(keyword)

    def _add_pattern_properties(self, cleaned: Json, given: Mapping[str, Any]) -> None:
        members = {}
        for source, member in given.items():
            pattern = self._patterns.for_keys(source)
            if pattern is None:
                self.unenforced.append("patternProperties")
                return
            members[pattern] = self._clean(member, "patternProperties")
        cleaned["patternProperties"] = members
        self._links += 1

    def _cut_endless_references(self) -> None:
        """Drop each reference that leads back to itself, or on and on, without going into a member or an item.

        JSON Schema gives such a loop no meaning, and a validator would try every way round it.
        """
        heights: dict[int, int] = {}  # of each part that has been entered: the longest way down from it
        # From the outermost parts on, so that a loop is always closed by a reference.
        outermost = [self.root, *self.definitions.values()]
        for start in [*outermost, *reversed(self.linked.values())]:
            if isinstance(start, bool) or id(start) in heights:
                continue
            heights[id(start)] = _ENTERED
            path = [(start, self._beside(start))]
            while path:
                part, others = path[-1]
                other = next((other for other in others if id(other) not in heights), None)
                if other is None:
                    path.pop()
                    heights[id(part)] = self._height(part, heights)
                else:
                    heights[id(other)] = _ENTERED
                    path.append((other, self._beside(other)))

    def _height(self, part: Json, heights: dict[int, int]) -> int:
        if "$ref" in part and heights.get(id(self.target(part["$ref"])), 0) > MAX_NESTING:
            del part["$ref"]
            self.unenforced.append("$ref")
        return 1 + max((heights[id(other)] for other in self._beside(part)), default=0)

    def _beside(self, part: Json) -> Iterator[Json]:
        """The linked parts that this one applies to the very same value."""
        others = [part.get(keyword) for keyword in ("not", "if", "then", "else")]
        for keyword in ("allOf", "anyOf", "oneOf"):
            others += part.get(keyword, ())
        others += part.get("dependentSchemas", {}).values()
        if "$ref" in part:
            others.append(self.target(part["$ref"]))
        return (self.linked[id(other)] for other in others if id(other) in self.linked)

    def target(self, reference: str) -> Subschema:
        """What a reference in the cleaned schema points at."""
        return self.definitions[reference.rpartition("/")[2]]

    def _allow_for_loss_in_definitions(self, part: Json) -> None:
        for keyword in ("not", "if", "contains"):
            if id(part.get(keyword)) in self.linked:
                _allow_for_loss(part, keyword)
        if any(id(branch) in self.linked for branch in part.get("oneOf", ())):
            _allow_for_loss(part, "oneOf")
        _allow_for_loss(part, "$ref")

    def _definition(self, reference: Any) -> str | None:
        """The name under which a reference's target is defined. Only pointers into the schema itself are followed."""
        if not isinstance(reference, str):
            return None
        pointer = unquote(reference.removeprefix(str(self._given.get("$id", ""))))
        target = resolve_pointer(self._given, pointer)
        if not isinstance(target, Mapping | bool):
            return None
        if id(target) not in self._names:
            if len(self._names) >= MAX_DEFINITIONS:
                return None
            name = re.sub(r"\W", "", pointer.rpartition("/")[2], flags=re.ASCII) or "root"
            if name in self.definitions:
                name = f"{name}-{len(self._names)}"
            self._names[id(target)] = name
            self.definitions[name] = True
            self._pending.append((name, target))
        return self._names[id(target)]


def resolve_pointer(root: Mapping[str, Any], reference: str) -> Any:
    """What a `$ref` such as `#/$defs/Name` points at. None if that is nothing, or lies outside the schema."""
    start, *steps = reference.split("/")
    if start != "#":
        return None
    target: Any = root
    for step in steps:
        step = step.replace("~1", "/").replace("~0", "~")
        if isinstance(target, Mapping):
            target = target.get(step)
        elif isinstance(target, list) and re.fullmatch("[0-9]{1,9}", step) and int(step) < len(target):
            target = target[int(step)]
        else:
            return None
    return target


def _is_valid(keyword: str, value: Any) -> bool:
    if keyword == "enum" and value == []:  # valid in recent drafts, but nobody means "no value at all"
        return False
    try:
        return jsonschema_rs.meta.is_valid({keyword: value})
    except ValueError:  # it is not JSON, as a schema from the Python API need not be
        return False


def _allow_for_loss(cleaned: Json, keyword: str) -> None:
    """Drop what would refuse good values, now that this keyword has lost a part. Most only get looser by that."""
    if keyword in ("not", "if"):
        cleaned.pop(keyword, None)
    elif keyword == "oneOf" and keyword in cleaned:
        cleaned.setdefault("anyOf", cleaned.pop(keyword))
    elif keyword == "contains":
        cleaned.pop("maxContains", None)
    elif keyword in ("properties", "patternProperties") and keyword not in cleaned:
        cleaned.pop("additionalProperties", None)
    elif keyword == "prefixItems" and keyword not in cleaned:
        cleaned.pop("items", None)
    # These mean "all the rest", which grows with whatever was lost.
    cleaned.pop("unevaluatedProperties", None)
    cleaned.pop("unevaluatedItems", None)


def _types_meant(given: Any) -> Any:
    if isinstance(given, str):
        return _TYPE_ALIASES.get(given.lower(), given.lower())
    if isinstance(given, list) and all(isinstance(name, str) for name in given):
        return list(dict.fromkeys(map(_types_meant, given)))
    return given


def _modernised(given: Mapping[str, Any]) -> Json:
    """One level of a schema, with what drafts 4 to 7 spell differently put into today's words."""
    schema = {keyword: value for keyword, value in given.items() if value is not None or keyword == "const"}
    if isinstance(schema.get("items"), list):
        schema["prefixItems"] = schema.pop("items")
        if "additionalItems" in schema:
            schema["items"] = schema.pop("additionalItems")
    for bound, exclusive in (("minimum", "exclusiveMinimum"), ("maximum", "exclusiveMaximum")):
        if isinstance(schema.get(exclusive), bool) and schema.pop(exclusive) and bound in schema:
            schema[exclusive] = schema.pop(bound)
    if isinstance(schema.get("dependencies"), Mapping):
        for key, needs in schema.pop("dependencies").items():
            keyword = "dependentSchemas"
            if isinstance(needs, list):
                keyword = "dependentRequired"
            if not isinstance(schema.get(keyword), dict):
                schema[keyword] = {}
            schema[keyword] = {key: needs} | schema[keyword]
    return schema


def with_subschemas(part: Json, change: Callable[[Subschema], Subschema]) -> Json:
    """A copy of one level of a cleaned schema, with each of its subschemas changed."""
    copy = dict(part)
    for keyword, value in part.items():
        if keyword in _HOLDS_ONE:
            copy[keyword] = change(value)
        elif keyword in _HOLDS_LIST:
            copy[keyword] = [change(item) for item in value]
        elif keyword in _HOLDS_MAP or keyword == "$defs":
            copy[keyword] = {key: change(item) for key, item in value.items()}
    return copy


def loosened(schema: Subschema) -> Subschema:
    """A cleaned schema with only its structure: every value that met it still does."""
    if isinstance(schema, bool):
        return schema
    loose = {keyword: value for keyword, value in schema.items() if keyword in _PORTABLE}
    for keyword in schema.keys() & {"properties", "$defs"}:
        loose[keyword] = {key: loosened(item) for key, item in schema[keyword].items()}
    for keyword, companion in (("items", "prefixItems"), ("additionalProperties", "patternProperties")):
        if keyword in schema and companion not in schema:
            loose[keyword] = loosened(schema[keyword])
    if branches := schema.get("anyOf") or schema.get("oneOf"):
        loose["anyOf"] = [loosened(branch) for branch in branches]
    return loose
