"""Finding the parts of a tool's schema that a template hides, and telling them in the tool's description.

A template that rewrites schemas in a notation of its own hides whatever its author did not think of, and what that is
may depend on the depth, the neighbours or the length of a part. So the template is asked about the very schema.

The tool is rendered once. A part whose words are all in that rendering, as often as the schema has them, is shown. That
settles most parts. For each of the others, the tool is rendered again without it. A name, a value or a text is shown if
its words then get fewer. A part that a template may spell in its own way, as with `integer` written `number` or
`required` written as a missing `?`, is shown if anything changes.
"""

import json
import re
from collections import Counter
from collections.abc import Callable, Mapping
from hashlib import sha256
from typing import Any

from tokenweir.memo import Memo
from tokenweir.model.template import TemplateRefusalError
from tokenweir.prompt.conversation import Tool

RenderTool = Callable[[Tool], str]
Path = tuple[str | int, ...]  # from the schema's root to one of its parts

LEAD = "Its parameters also follow this JSON Schema:"
NAMED_SCHEMAS = frozenset({"properties", "patternProperties", "dependentSchemas", "$defs", "definitions"})
INNER_SCHEMAS = frozenset(
    {"items", "prefixItems", "additionalProperties", "propertyNames", "contains"}
    | {"anyOf", "oneOf", "allOf", "not", "if", "then", "else"}
)
RESPELLED = frozenset({"type", "required", "nullable"})
TOLD_BY_VALUE = frozenset({"type", "description", "enum", "const"})  # `minimum: 1` is not told by a bare 1
# These say nothing about what to write. Generators put them in every schema, and titles only repeat the names.
NEEDLESS = frozenset({"title", "$schema", "$id", "$comment"})
CLOSURES = frozenset({"additionalProperties", "unevaluatedProperties"})  # needless too, unless they hold a schema
IMPLYING_TYPE = frozenset({"enum", "const", "properties"})
MOST_TRIALS = 48  # renderings for one tool; any part that is in doubt after that is told

_ESCAPE = re.compile(r"\\+[nrtbf]")  # so that a text has the same words as it is and as JSON
_WORD = re.compile(r"\w+")


class HiddenSchemas:
    """What one template hides of the tools that it has been given. An agent sends the same tools with every request."""

    def __init__(self, render: RenderTool) -> None:
        self._render = render
        self._notes: Memo[str] = Memo()

    def told(self, tool: Tool, cache_scope: bytes) -> Tool:
        """The tool with its hidden parts in its description. With none, it is the same tool."""
        function = tool["function"]
        digest = sha256(cache_scope + json.dumps(function).encode()).digest()
        note = self._notes.find(digest, digest)
        if note is None:
            note = self._note(tool)
            self._notes.keep(digest, digest, note, len(note))
        if not note:
            return tool
        description = f"{function.get('description') or ''} {note}".lstrip()
        return {**tool, "function": {**function, "description": description}}

    def _note(self, tool: Tool) -> str:
        schema = tool["function"].get("parameters")
        if not isinstance(schema, Mapping):
            return ""
        try:
            hidden = _Search(tool, self._render).hidden_in(schema, ())
        except TemplateRefusalError:  # then the prompt is refused too, or lists the tools as plain JSON
            return ""
        if not hidden:
            return ""
        return f"{LEAD} {json.dumps(hidden, ensure_ascii=False)}"


class _Search:
    """The search through one tool's schema."""

    def __init__(self, tool: Tool, render: RenderTool) -> None:
        self._tool = tool
        self._render = render
        self._schema = tool["function"]["parameters"]
        self._rendering = render(tool)
        self._words = _words(self._rendering)
        of_parameters = self._words - _words(self._rendered_with({"type": "object", "properties": {}}))
        self._scarce_words = _words(json.dumps(self._schema, ensure_ascii=False)) - of_parameters
        self._trials = 0

    def hidden_in(self, schema: Mapping[str, Any], path: Path) -> dict[str, Any]:
        """The schema, cut down to the parts that are hidden."""
        hidden: dict[str, Any] = {}
        for keyword, value in schema.items():
            place = (*path, keyword)
            if _is_needless(schema, place):
                continue
            if keyword in NAMED_SCHEMAS and isinstance(value, Mapping):
                if part := self._hidden_by_name(value, place):
                    hidden[keyword] = part
            elif keyword in INNER_SCHEMAS and isinstance(value, Mapping):
                if part := self.hidden_in(value, place):
                    hidden[keyword] = part
            elif keyword in INNER_SCHEMAS and isinstance(value, list):
                if self._hides_any(value, place):  # a part of a list would say something else than the whole
                    hidden[keyword] = value
            elif not self._shows_keyword(keyword, value, place):
                hidden[keyword] = value
        return hidden

    def _hidden_by_name(self, schemas: Mapping[str, Any], path: Path) -> dict[str, Any]:
        hidden = {}
        for name, schema in schemas.items():
            place = (*path, name)
            if not self._shows(_words(name), place):
                hidden[name] = schema
            elif isinstance(schema, Mapping) and (part := self.hidden_in(schema, place)):
                hidden[name] = part
        return hidden

    def _hides_any(self, schemas: list[Any], path: Path) -> bool:
        numbered = ((index, schema) for index, schema in enumerate(schemas) if isinstance(schema, Mapping))
        return any(self.hidden_in(schema, (*path, index)) for index, schema in numbered)

    def _shows_keyword(self, keyword: str, value: object, path: Path) -> bool:
        value_words = _words(json.dumps(value, ensure_ascii=False))
        words = value_words
        if keyword not in TOLD_BY_VALUE:
            words = value_words + _words(keyword)
        if words and self._has_all(words):
            return True
        if keyword in RESPELLED or not isinstance(value, str | list) or not value_words:
            return self._rendered_without(path) != self._rendering
        return self._loses(value_words, path)

    def _shows(self, words: Counter[str], path: Path) -> bool:
        return self._has_all(words) or self._loses(words, path)

    def _has_all(self, words: Counter[str]) -> bool:
        return not any(word in self._scarce_words for word in words)

    def _loses(self, words: Counter[str], path: Path) -> bool:
        """Whether the rendering has each of the words because of this part."""
        if not all(word in self._words for word in words):
            return False
        left = _words(self._rendered_without(path))
        return all(left[word] < self._words[word] for word in words)

    def _rendered_without(self, path: Path) -> str:
        self._trials += 1
        if self._trials > MOST_TRIALS:
            return self._rendering
        return self._rendered_with(_without(self._schema, path))

    def _rendered_with(self, schema: object) -> str:
        """Empty if the template cannot do without what was taken out, which shows that it reads it."""
        try:
            return self._render({**self._tool, "function": {**self._tool["function"], "parameters": schema}})
        except TemplateRefusalError:
            return ""


def _is_needless(schema: Mapping[str, Any], path: Path) -> bool:
    keyword = str(path[-1])
    value = schema[keyword]
    if keyword == "type" and isinstance(value, str):  # arguments are an object, and other keywords may imply a type
        return len(path) == 1 or not IMPLYING_TYPE.isdisjoint(schema)
    if keyword in CLOSURES:
        return isinstance(value, bool)
    if keyword in ("required", "description", "nullable", "default") and value in (None, "", []):
        return True
    if keyword == "nullable":
        return value is False
    return keyword in NEEDLESS


def _without(value: Any, path: Path) -> Any:
    """A copy that lacks the key at the path's end."""
    step, rest = path[0], path[1:]
    copied = value.copy()
    if rest:
        copied[step] = _without(value[step], rest)
    else:
        del copied[step]
    return copied


def _words(text: str) -> Counter[str]:
    return Counter(_WORD.findall(_ESCAPE.sub(" ", text).lower()))
