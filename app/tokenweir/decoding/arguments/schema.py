"""The tools of a request, and what their schemas tell the readers of arguments."""

import re
from collections.abc import Container, Iterable, Iterator, Mapping
from functools import cached_property
from typing import Any

import msgspec

from tokenweir.checking.patterns import Patterns
from tokenweir.checking.places import Members, Place
from tokenweir.checking.schema import KINDS, Schema
from tokenweir.decoding.markers import PLACEHOLDERS
from tokenweir.memo import Memo

ANY_TYPE: frozenset[str] = frozenset(KINDS)

_GROWTH = 50  # about how many times its JSON a schema takes, once it has been looked at
_NONE: dict[str, Any] = {"properties": {}}


class ToolSchemas:
    """The tools of one request, in the OpenAI shape.

    A tool's schema is first looked at when it is called. Decoders with the same `ToolSchemas` share that work, and
    so do the requests of one `scope` that are given the same memo.
    """

    def __init__(
        self, tools: Iterable[Mapping[str, Any]] = (), known: Memo[Place] | None = None, scope: bytes = b""
    ) -> None:
        self._known = known
        self._scope = scope
        self._tools = list(tools)
        functions = (tool.get("function", tool) for tool in self._tools)
        self._parameters = {function["name"]: function.get("parameters") or _NONE for function in functions}
        self._places: dict[str, Place] = {}
        self._patterns = Patterns()

    def __iter__(self) -> Iterator[Mapping[str, Any]]:
        return iter(self._tools)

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
        same: list[str] = []
        for spelling in spellings:
            same = same or [tool for tool in self._parameters if _letters(tool) == spelling]
        if not same and spellings[0]:
            same = [tool for tool in self._parameters if spellings[0] in _with_and_without_namespace(tool)]
        if len(same) == 1:
            return same[0]
        return name

    def place(self, name: str) -> Place:
        """What a tool's arguments may be. Nothing is known of those of an undeclared tool."""
        given = self._parameters.get(name)
        if not isinstance(given, Mapping):
            return Place()
        if name not in self._places:
            self._places[name] = self._place_for(given)
        return self._places[name]

    def _place_for(self, given: Mapping[str, Any]) -> Place:
        if self._known is None:
            return self._new_place(given)
        spelling = msgspec.json.encode(given)
        if b'"pattern' in spelling:  # patterns count against the time that each request has for them
            return self._new_place(given)
        place = self._known.find((self._scope, spelling), spelling)
        if place is None:
            place = self._new_place(given)
            self._known.keep((self._scope, spelling), spelling, place, _GROWTH * len(spelling))
        return place

    def _new_place(self, given: Mapping[str, Any]) -> Place:
        schema = Schema(given, is_enforced=False, patterns=self._patterns, is_object=True)
        return Place([schema.root])

    def parameters(self, name: str) -> "Parameters":
        """Those of one call."""
        return Parameters(self.place(name))


def _letters(name: str) -> str:
    return re.sub(r"[\W_]", "", name).casefold()


def _with_and_without_namespace(name: str) -> list[str]:
    starts = [0, *(end.end() for end in re.finditer(r"[.:/]+|__", name))]
    return [_letters(name[start:]) for start in starts]


class Parameters:
    """The members of an object that is being read, or the items of an array, which go by any key."""

    def __init__(self, place: Place | None = None) -> None:
        self._place = place or Place()
        self._members = Members(self._place)
        self._declared = dict.fromkeys(self._members.declared)  # by any branch, even one that is ruled out later

    @property
    def is_empty(self) -> bool:
        return not self._declared

    def declares(self, key: str) -> bool:
        return key in self._declared

    def not_among(self, given: Container[str]) -> list[str]:
        """The declared keys that have not been given."""
        return [key for key in self._declared if key not in given]

    def lacks_required(self, given: Container[str]) -> bool:
        return any(key not in given for key in self._members.required)

    def place(self, key: str) -> Place:
        if "array" in self._place.suggested_kinds and not self.declares(key):
            return self._place.any_item()
        return self._members.declared_place(key)

    def note(self, key: str, value: Any) -> None:
        """Take in a member's value, which may settle what the later ones are."""
        self._members.note(key, value)

    def wants_integer(self, key: str) -> bool:
        return self.place(key).wants_integer()

    def within(self, key: str) -> "Parameters":
        return Parameters(self.place(key))

    def types(self, key: str) -> frozenset[str]:
        return self.place(key).suggested_kinds or ANY_TYPE
