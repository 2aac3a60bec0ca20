"""Whether a whole value meets a part of a cleaned schema, which `jsonschema_rs` decides, at a bounded cost."""

from functools import cached_property, partial
from typing import Any

import jsonschema_rs

from tokenweir.checking.cleaning import ASSERTIONS, Cleaner, Json, Subschema, with_subschemas
from tokenweir.checking.patterns import LINEAR_ENGINE, Patterns

_LONGEST_REASON = 300


class Validator:
    """Validates values against any part of one schema, and compiles each part when it is first needed.

    A part that stands alone is compiled alone. Those that refer to definitions share one compiled schema, or each of
    them would compile all the definitions again.
    """

    def __init__(self, cleaned: Cleaner, patterns: Patterns) -> None:
        self._cleaned = cleaned
        self._matcher = _Matcher(patterns, cleaned.unenforced)
        self._alone: dict[int, jsonschema_rs.Draft202012Validator] = {}

    def accepts(self, part: Subschema, value: Any, beyond_doubt: bool = False) -> bool:
        """Whether the value is valid. Where a pattern leaves that in doubt it is, unless it has to be beyond doubt."""
        if isinstance(part, bool):
            return part
        matcher = self._matcher
        matcher.has_doubted = False
        matcher.doubt_matches = True
        is_valid = self._is_valid(part, value)
        if not matcher.has_doubted or is_valid != beyond_doubt:
            return is_valid
        matcher.doubt_matches = False  # under `not` or `oneOf`, it is a match that counts against the value
        return self._is_valid(part, value)

    def own_complaint(self, part: Json, value: Any) -> str | None:
        """What a part's own keywords have against a value, leaving its subschemas aside.

        The library's account of a failed union holds that of every branch, which multiplies at each level of a
        recursive one. So it is never asked about a schema that has subschemas.
        """
        own = {keyword: part[keyword] for keyword in part if keyword in ASSERTIONS or keyword == "pattern"}
        if not own:
            return None
        self._matcher.doubt_matches = True
        try:
            self._compile(own).validate(value)
        except jsonschema_rs.ValidationError as error:
            return error.message[:_LONGEST_REASON]
        except ValueError as error:
            return str(error)[:_LONGEST_REASON]
        return None

    def _is_valid(self, part: Json, value: Any) -> bool:
        try:
            if id(part) in self._cleaned.linked:
                return self._shared.is_valid({_name(part): value})
            if id(part) not in self._alone:
                self._alone[id(part)] = self._compile(part)
            return self._alone[id(part)].is_valid(value)
        except ValueError:  # such as a number too large to be compared
            return False

    @cached_property
    def _shared(self) -> jsonschema_rs.Draft202012Validator:
        """The schema of an object that has a key for each linked part. Each part is in it once."""
        linked = self._cleaned.linked

        def by_reference(part: Subschema) -> Subschema:
            if id(part) in linked:
                return {"$ref": f"#/$defs/{_name(part)}"}
            return part

        definitions = {name: by_reference(part) for name, part in self._cleaned.definitions.items()}
        properties = {}
        for part in linked.values():
            definitions[_name(part)] = with_subschemas(part, by_reference)
            properties[_name(part)] = by_reference(part)
        return self._compile({"properties": properties, "$defs": definitions})

    def _compile(self, schema: Json) -> jsonschema_rs.Draft202012Validator:
        keywords: Any = {"pattern": partial(_PatternKeyword, self._matcher)}
        return jsonschema_rs.Draft202012Validator(
            schema, validate_formats=False, pattern_options=LINEAR_ENGINE, keywords=keywords, offline=True
        )


def _name(part: Subschema) -> str:
    return f"-{id(part)}"  # no definition's name starts with a hyphen


class _Matcher:
    """Answers for the patterns during a validation, and notes whether one of them was in doubt."""

    def __init__(self, patterns: Patterns, unenforced: list[str]) -> None:
        self.doubt_matches = True
        self.has_doubted = False
        self._patterns = patterns
        self._unenforced = unenforced
        # A string is judged alone and again in the whole value, and has to get the same answer.
        self._known: dict[tuple[str, str], set[bool]] = {}

    def matches(self, source: str, text: str) -> bool:
        if (source, text) not in self._known:
            self._known[source, text] = self._patterns.verdicts(source, text)
        verdicts = self._known[source, text]
        if len(verdicts) == 1:
            return True in verdicts
        if not verdicts and "pattern" not in self._unenforced:
            self._unenforced.append("pattern")
        self.has_doubted = True
        return self.doubt_matches


class _PatternKeyword:
    """The keyword `pattern`, in place of the library's own."""

    def __init__(self, matcher: _Matcher, parent: Json, source: str, path: list[str | int]) -> None:
        self._matcher = matcher
        self._source = source

    def validate(self, value: Any) -> None:
        if isinstance(value, str) and not self._matcher.matches(self._source, value):
            raise ValueError(f'"{value[:100]}" does not match "{self._source[:100]}"')
