"""Splits nested columns into fields, since other formats store each leaf of a dict or tuple as an array."""

import functools
import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from ...schema.layout import ABSENT, Node, is_wide
from ...schema.read import decode

TEXT = np.dtype(object)


class Position(int):
    """An index into a tuple, as distinct from a dict key that is an int."""


# The path to a leaf of nested dicts and tuples. Dict keys are the user's, and a tuple's are `Position`s.
Keys = tuple[Any, ...]


class Field(NamedTuple):
    """A leaf of a column, such as `observation.image`, or a column that is not nested."""

    keys: Keys  # Starts with the column's name.
    dtype: np.dtype[Any] | None  # None if the field is ragged: its rows differ in shape or type.
    shape: tuple[int, ...] = ()  # Of one row.
    has_gaps: bool = False  # Some rows may be absent.
    wide: bool = False  # A row has more than `NARROW_VALUES` values, as an image does.

    @property
    def column(self) -> str:
        return self.keys[0]

    @property
    def name(self) -> str:
        return ".".join(map(str, self.keys))

    @property
    def ragged(self) -> bool:
        return self.dtype is None

    @property
    def text(self) -> bool:
        return self.dtype is not None and self.dtype == TEXT

    @property
    def is_real(self) -> bool:
        """Whether it holds real numbers or flags, of one shape."""
        return self.dtype is not None and self.dtype.kind in "biuf"

    @property
    def is_camera(self) -> bool:
        return self.wide and self.dtype == np.uint8 and self.shape[2:] == (3,)

    @property
    def row_bytes(self) -> int:
        if self.ragged or self.text:
            return 1 << 16 if self.wide else 256  # A guess, for choosing how much to read at once.
        return max(1, math.prod(self.shape) * np.dtype(self.dtype).itemsize)

    def stored(self) -> "Field":
        """The stored field that this one is read from."""
        return self._replace(keys=("observation", *self.keys[1:])) if self.column == "next_observation" else self

    def merged_with(self, other: "Field") -> "Field":
        """A field whose dtype and shape fit the rows of both."""
        both = self._replace(has_gaps=self.has_gaps or other.has_gaps, wide=self.wide or other.wide)
        if self.dtype is None or other.dtype is None or (self.shape, self.text) != (other.shape, other.text):
            return both._replace(dtype=None, shape=())
        return both._replace(dtype=np.result_type(self.dtype, other.dtype))


def leaves(keys: Keys, node: Node) -> Iterator[tuple[Keys, Node]]:
    """The keys and the layout node of each field of a column. Each node has as many rows as the column."""
    members = [member for member in node.children if member != ABSENT]
    if node.kind in ("dict", "tuple"):
        for key, child in node.fields().items():
            yield from leaves((*keys, key if node.keys else Position(key)), child)
    elif node.kind == "choice" and len(members) == 1:
        for inner, leaf in leaves(keys, members[0]):
            yield inner, node._replace(children=tuple(ABSENT if child == ABSENT else leaf for child in node.children))
    elif node != ABSENT:
        yield keys, node


def field_of(keys: Keys, node: Node, source: decode.Source) -> Field:
    """Describe the field that one of `leaves` stores."""
    members = [member for member in node.children if member != ABSENT]
    if node.kind == "choice" and len(members) == 1:
        return field_of(keys, members[0], source)._replace(has_gaps=True)
    if node.kind == "choice" and decode.differ_only_in_precision(node.children, source):
        fields = (field_of(keys, member, source)._replace(has_gaps=True) for member in members)
        return functools.reduce(Field.merged_with, fields)
    if node.kind == "array" and node.values is not None:
        dtype, shape = source.row_type(node.values)
        return Field(keys, dtype, shape, wide=is_wide(shape))
    if node.kind == "text":
        return Field(keys, TEXT)
    return Field(keys, None, has_gaps=node.kind == "choice", wide=any(field_of(keys, m, source).wide for m in members))


def absent_rows(node: Node, source: decode.Source, start: int, stop: int) -> np.ndarray:
    """Which rows of a field are absent. No value is read."""
    absent = np.full(stop - start, node.kind == "choice")
    if node.kind == "choice":
        for member, chosen, first, last in decode.members_of(node, source, start, stop):
            absent[chosen] = absent_rows(member, source, first, last)
    return absent


def nested(parts: Mapping[Keys, Any]) -> Any:
    """Rebuild nested dicts and tuples from their leaves: {("a", "b"): 1} gives {"a": {"b": 1}}."""
    if () in parts:
        return parts[()]
    inside: dict[Any, dict[Keys, Any]] = {}
    for keys, part in parts.items():
        inside.setdefault(keys[0], {})[keys[1:]] = part
    built = {key: nested(inner) for key, inner in inside.items()}
    if built and all(type(key) is Position for key in built):
        return tuple(built.get(position) for position in range(max(built) + 1))
    return built
