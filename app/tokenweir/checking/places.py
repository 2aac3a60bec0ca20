"""What may stand at each place in a value that is still being read, under any branch of the unions around it.

A `Node` has what a value must meet whichever branch is taken, which is what a check needs. To tell what a value is, the
opposite is needed: all that it may be. Under `oneOf: [{kind: "berth", value: string}, {kind: "seats", value: integer}]`
a node asks nothing of `value`. Its `Place` allows a string or an integer, and only a string once `kind` is "berth".

In doubt a place allows more, so a part of a valid value is always accepted where it stands.
"""

from collections.abc import Iterable
from typing import Any

from tokenweir.checking.schema import MAX_BRANCHES, Kind, Node, Shape


class Place:
    """The alternatives for the value at one place. With none, the schema has no room for a value there."""

    def __init__(self, nodes: Iterable[Node] = ()) -> None:
        self._nodes = list(dict.fromkeys(nodes))
        self.kinds: frozenset[Kind] = frozenset(kind for node in self._nodes for kind in node.kinds)

    @property
    def suggested_kinds(self) -> frozenset[Kind]:
        """The kinds, narrowed by what the keywords suggest where no type is named."""
        return frozenset(kind for node in self._nodes for kind in node.suggested_kinds)

    @property
    def wants_list(self) -> bool:
        """Whether the value has to be a list, if it is anything."""
        return "array" in self.kinds and self.kinds <= {"array", "null"}

    @property
    def takes_any_string(self) -> bool:
        return any(not shape.is_restricted for shape in self.shapes("string"))

    @property
    def listed_strings(self) -> list[str]:
        """Those that `enum` or `const` names."""
        return list(dict.fromkeys(text for shape in self.shapes("string") for text in shape.listed_strings))

    def wants_integer(self) -> bool:
        shapes = self.shapes("number")
        return bool(shapes) and all(shape.is_integer for shape in shapes)

    def accepts(self, value: Any, beyond_doubt: bool = False) -> bool:
        return any(node.accepts(value, beyond_doubt) for node in self._nodes)

    def shapes(self, kind: Kind) -> list[Shape]:
        """One for each way in which a value of this kind can be valid."""
        nodes = [node for node in self._nodes if kind in node.kinds]
        shapes: list[Shape] = []
        for node in nodes:
            shapes += node.branches(kind)
            if len(shapes) > MAX_BRANCHES:
                return [node.shape(kind) for node in nodes]
        return shapes

    def item(self, index: int) -> "Place":
        """The place of an item, if the value is a list."""
        return Place(shape.item(index) for shape in self.shapes("array"))

    def any_item(self) -> "Place":
        """The place of an item whose index is not known."""
        shapes = self.shapes("array")
        return Place(shape.item(index) for shape in shapes for index in range(shape.leading_items + 1))


class Members:
    """The members of one object, under the branches that its members so far have left open."""

    def __init__(self, place: Place) -> None:
        self._shapes = place.shapes("object")

    @property
    def declared(self) -> list[str]:
        """The keys that have a schema of their own."""
        return list(dict.fromkeys(key for shape in self._shapes for key in shape.properties))

    @property
    def required(self) -> list[str]:
        """The keys that every branch requires."""
        if not self._shapes:
            return []
        first, *others = self._shapes
        return [key for key in first.required if all(key in shape.required for shape in others)]

    @property
    def are_none(self) -> bool:
        return bool(self._shapes) and all(shape.lists_no_members for shape in self._shapes)

    @property
    def has_optional(self) -> bool:
        return any(shape.has_optional for shape in self._shapes)

    def is_optional(self, key: str) -> bool:
        """Whether the key is declared, and no branch that declares it requires it."""
        shapes = [shape for shape in self._shapes if key in shape.properties]
        return bool(shapes) and not any(key in shape.required for shape in shapes)

    def place(self, key: str) -> Place:
        return Place(shape.member(key) for shape in self._shapes)

    def declared_place(self, key: str) -> Place:
        """The place as the branches that declare the key see it. The others were hardly meant."""
        shapes = [shape for shape in self._shapes if key in shape.properties]
        return Place(shape.member(key) for shape in shapes or self._shapes)

    def note(self, key: str, value: Any) -> None:
        """Close the branches that this member rules out, unless it rules out all."""
        if len(self._shapes) > 1:
            self._shapes = [shape for shape in self._shapes if shape.member(key).accepts(value)] or self._shapes
