"""A client's schema, made fit to be enforced.

No schema is refused. What is not valid JSON Schema, or cannot be resolved, is left out and named. What remains is
draft 2020-12, with every reference pointing into one flat `$defs`, so it is also safe to send to a model server.
"""

import re
from collections.abc import Mapping
from typing import Any
from urllib.parse import unquote

import jsonschema_rs

from tokenweir.decoding.arguments.schema import resolve_pointer

Json = dict[str, Any]
Subschema = Json | bool

MAX_SUBSCHEMAS = 20_000
MAX_DEFINITIONS = 500
MAX_PATTERNS = 200
PATTERN_BYTES = 1 << 20  # once compiled
# Looking around, or back, takes time that grows with the square of the text. A longer string fails such a pattern.
MAX_BACKTRACKED_LENGTH = 2048

_HOLDS_ONE = {"additionalProperties", "items", "contains", "propertyNames", "not", "if", "then", "else"}
_HOLDS_ONE |= {"unevaluatedProperties", "unevaluatedItems"}
_HOLDS_LIST = {"allOf", "anyOf", "oneOf", "prefixItems"}
_HOLDS_MAP = {"properties", "patternProperties", "dependentSchemas"}
_ASSERTIONS = {"type", "enum", "const", "required", "dependentRequired", "uniqueItems", "multipleOf"}
_ASSERTIONS |= {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"}
_ASSERTIONS |= {side + what for side in ("min", "max") for what in ("Length", "Items", "Properties", "Contains")}
ANNOTATIONS = frozenset({"title", "description", "default", "format"})
_UNRESOLVABLE = {"$dynamicRef", "$recursiveRef"}
# What every server's grammar compiler takes.
_PORTABLE = {"type", "enum", "const", "required", "minItems", "maxItems", "$ref"}


class Cleaner:
    """Cleans one schema. Afterwards, `root` and `definitions` are the result, and `unenforced` names what was lost."""

    def __init__(self, given: Mapping[str, Any], with_patterns: bool = True) -> None:
        self.definitions: dict[str, Subschema] = {}
        self.unenforced: list[str] = []  # keywords
        self._given = given
        self._with_patterns = with_patterns
        self._names: dict[int, str] = {}  # of the definitions, by the identity of what they were made from
        self._pending: list[tuple[str, Any]] = []
        self._subschemas = 0
        self._patterns = 0
        self.root = self._clean(given, "type")
        while self._pending:  # not by recursion, since references may form a long chain
            name, target = self._pending.pop()
            self.definitions[name] = self._clean(target, "$ref")

    def _clean(self, given: Any, held_by: str) -> Subschema:
        if isinstance(given, bool):
            return given
        self._subschemas += 1
        if not isinstance(given, Mapping) or self._subschemas > MAX_SUBSCHEMAS:
            self.unenforced.append(held_by)
            return True
        cleaned: Json = {}
        given = _modernised(given)
        for keyword, value in given.items():
            self._add(cleaned, keyword, value)
        if "pattern" in given and self._with_patterns:
            self._add_pattern(cleaned, given["pattern"])
        # These mean "all the rest", so each would refuse more if its companion were lost.
        if given.get("patternProperties") and "patternProperties" not in cleaned:
            cleaned.pop("additionalProperties", None)
        if given.get("properties") and "properties" not in cleaned:
            cleaned.pop("additionalProperties", None)
        if given.get("nullable") is True:
            return {"anyOf": [cleaned, {"type": "null"}]}
        return cleaned

    def _add(self, cleaned: Json, keyword: str, value: Any) -> None:
        losses = len(self.unenforced)
        if keyword in _HOLDS_ONE:
            cleaned[keyword] = self._clean(value, keyword)
        elif keyword in _HOLDS_LIST and isinstance(value, list) and value:
            cleaned[keyword] = [self._clean(item, keyword) for item in value]
        elif keyword in _HOLDS_MAP and isinstance(value, Mapping) and self._has_usable_keys(keyword, value):
            cleaned[keyword] = {key: self._clean(item, keyword) for key, item in value.items()}
        elif keyword == "$ref" and (name := self._definition(value)):
            cleaned[keyword] = f"#/$defs/{name}"
        elif keyword in _ASSERTIONS | ANNOTATIONS and _is_valid(keyword, value):
            cleaned[keyword] = value
        elif keyword in _ASSERTIONS | _HOLDS_LIST | _HOLDS_MAP | _UNRESOLVABLE | {"$ref"}:
            self.unenforced.append(keyword)
        if len(self.unenforced) > losses:
            _undo_negations(cleaned, keyword)

    def _has_usable_keys(self, keyword: str, value: Mapping[str, Any]) -> bool:
        if keyword != "patternProperties":
            return True
        return self._with_patterns and all(self._compiles(pattern, jsonschema_rs.RegexOptions) for pattern in value)

    def _add_pattern(self, cleaned: Json, pattern: Any) -> None:
        if self._compiles(pattern, jsonschema_rs.RegexOptions):
            cleaned["pattern"] = pattern
        elif self._compiles(pattern, jsonschema_rs.FancyRegexOptions):
            bounded = {"if": {"maxLength": MAX_BACKTRACKED_LENGTH}, "then": {"pattern": pattern}, "else": False}
            cleaned["allOf"] = [*cleaned.get("allOf", ()), bounded]
        else:
            self.unenforced.append("pattern")

    def _compiles(self, pattern: Any, engine: Any) -> bool:
        self._patterns += 1
        if self._patterns > MAX_PATTERNS:
            return False
        try:
            jsonschema_rs.Draft202012Validator({"pattern": pattern}, pattern_options=engine(size_limit=PATTERN_BYTES))
        except ValueError:
            return False
        return True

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


def _is_valid(keyword: str, value: Any) -> bool:
    if keyword == "enum" and value == []:  # valid in recent drafts, but nobody means "no value at all"
        return False
    return jsonschema_rs.meta.is_valid({keyword: value})


def _undo_negations(cleaned: Json, keyword: str) -> None:
    """To lose a part makes a schema looser, except under these keywords, where it would refuse good values."""
    if keyword in ("not", "if"):
        cleaned.pop(keyword)
    elif keyword == "oneOf" and keyword in cleaned:
        cleaned.setdefault("anyOf", cleaned.pop(keyword))


def _modernised(given: Mapping[str, Any]) -> Json:
    """One level of a schema, with what drafts 4 to 7 spell differently put into today's words."""
    schema = {keyword: value for keyword, value in given.items() if value is not None or keyword == "const"}
    if isinstance(schema.get("items"), list):
        schema["prefixItems"] = schema.pop("items")
        schema["items"] = schema.pop("additionalItems", True)
    for bound, exclusive in (("minimum", "exclusiveMinimum"), ("maximum", "exclusiveMaximum")):
        if isinstance(schema.get(exclusive), bool) and schema.pop(exclusive) and bound in schema:
            schema[exclusive] = schema.pop(bound)
    if isinstance(schema.get("dependencies"), Mapping):
        for key, needs in schema.pop("dependencies").items():
            keyword = "dependentRequired" if isinstance(needs, list) else "dependentSchemas"
            schema[keyword] = {key: needs} | (schema[keyword] if isinstance(schema.get(keyword), dict) else {})
    return schema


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
