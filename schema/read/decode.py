"""Turns stored arrays back into the recorded values.

A decoded column is an array, a list of rows, or a dict or tuple of columns. Its types are those of the user's values.
"""

import collections
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol

import numpy as np

from ..layout import ABSENT, Node
from .rearrange import expand_masked


class Source(Protocol):
    """The arrays that a layout's nodes point to."""

    def read(self, array: int, start: int, stop: int) -> np.ndarray: ...

    def row_type(self, array: int) -> tuple[np.dtype, tuple[int, ...]]: ...

    def items_before(self, array: int, row: int, member: int | None = None) -> int:
        """The sum of `item_counts` over the rows before `row`."""


def item_counts(rows: np.ndarray, member: int | None = None) -> np.ndarray:
    """How many items each row has: by its sizes or, in a "choice" node's values, 1 if it belongs to `member`."""
    if member is not None:
        return rows == member
    return rows.prod(axis=1) if rows.ndim == 2 else rows


def values_of(node: Node, source: Source, start: int, stop: int) -> np.ndarray:
    """Rows `start` to `stop` of a node's array of values."""
    assert node.values is not None
    return source.read(node.values, start, stop)


def sizes_of(node: Node, source: Source, start: int, stop: int) -> tuple[np.ndarray, list[int]]:
    """For rows of a variable-size node: their sizes, and the `stop - start + 1` offsets that bound their items."""
    assert node.sizes is not None
    first = source.items_before(node.sizes, start) if start else 0
    sizes = source.read(node.sizes, start, stop)
    return sizes, np.concatenate([[first], first + np.cumsum(item_counts(sizes))]).tolist()


def members_of(node: Node, source: Source, start: int, stop: int) -> Iterator[tuple[Node, np.ndarray, int, int]]:
    """For each child of a "choice" node: the child, a mask of the rows that it has, and its own start and stop."""
    assert node.values is not None
    which = source.read(node.values, start, stop)
    for position, member in enumerate(node.children):
        if member != ABSENT:
            chosen = which == position
            first = source.items_before(node.values, start, position) if start else 0
            yield member, chosen, first, first + int(chosen.sum())


def column(node: Node, source: Source, start: int, stop: int) -> Any:
    """Rows start to stop as an array, a dict or tuple of columns, or, where they are ragged, a list."""
    match node.kind:
        case "array":
            return values_of(node, source, start, stop)
        case "text" | "bytes":
            return np.array(rows(node, source, start, stop), dtype=object)
        case "dict" | "tuple":
            return _assemble(node, [column(child, source, start, stop) for child in node.children])
        case "absent":
            return np.ma.masked_array(np.zeros(stop - start), mask=True)
        case "choice" if sum(child != ABSENT for child in node.children) == 1:
            [(member, present, first, last)] = members_of(node, source, start, stop)
            return expand_masked(column(member, source, first, last), present)
        case "choice" if differ_only_in_precision(node.children, source):
            members = list(members_of(node, source, start, stop))
            present = np.any([chosen for _, chosen, _, _ in members], axis=0)
            order = np.argsort(np.concatenate([np.flatnonzero(chosen) for _, chosen, _, _ in members]))
            dense = np.concatenate([values_of(member, source, first, last) for member, _, first, last in members])
            return dense[order] if present.all() else expand_masked(dense[order], present)
    return rows(node, source, start, stop)


def differ_only_in_precision(nodes: Sequence[Node], source: Source) -> bool:
    """Whether all are arrays of floats of one shape, as a branch's actions may be."""
    types = [source.row_type(node.values) for node in nodes if node.kind == "array" and node.values is not None]
    return len(types) == len(nodes) > 1 and all(dtype.kind == "f" and shape == types[0][1] for dtype, shape in types)


def rows(node: Node, source: Source, start: int, stop: int) -> list[Any]:
    """Rows start to stop, each as the value that was recorded. An absent row is None."""
    match node.kind:
        case "array":
            return list(values_of(node, source, start, stop))
        case "absent":
            return [None] * (stop - start)
        case "whole":
            return rows(node.children[0], source, start, stop)
        case "dict" | "tuple":
            fields = [rows(child, source, start, stop) for child in node.children]
            found: list[Any] = list(zip(*fields, strict=True)) if fields else [()] * (stop - start)
            if node.kind == "tuple":
                return [_assemble(node, row) for row in found] if node.keys else found
            if not fields:
                return [{} for _ in found]
            return [
                {key: item for key, item in zip(node.keys or (), row, strict=True) if item is not None} for row in found
            ]
        case "choice":
            found = [None] * (stop - start)
            for member, chosen, first, last in members_of(node, source, start, stop):
                for i, row in zip(np.flatnonzero(chosen), rows(member, source, first, last), strict=True):
                    found[i] = row
            return found
    return _sized_rows(node, source, start, stop)


def _sized_rows(node: Node, source: Source, start: int, stop: int) -> list[Any]:
    """As `rows`, for the kinds of node whose rows vary in size."""
    sizes, edges = sizes_of(node, source, start, stop)
    first, last = edges[0], edges[-1]
    items = rows(node.children[0], source, first, last) if node.children else values_of(node, source, first, last)
    pieces: list[Any] = [items[a - first : b - first] for a, b in itertools.pairwise(edges)]
    match node.kind:
        case "text":
            return [piece.tobytes().decode("utf-8", "surrogatepass") for piece in pieces]
        case "bytes":
            return [piece.tobytes() for piece in pieces]
        case "ragged":
            return [piece.reshape(shape) for piece, shape in zip(pieces, sizes, strict=True)]
        case "sequence":
            return [tuple(piece) for piece in pieces]
    return pieces


@functools.cache
def _named_tuple(names: tuple[str | int, ...]) -> Callable[..., tuple[Any, ...]]:
    return collections.namedtuple("Fields", map(str, names), rename=True)


def _assemble(node: Node, parts: Sequence[Any]) -> Any:
    """The dict, tuple or named tuple that a node stands for, from the values of its fields."""
    if node.kind == "dict":
        return dict(zip(node.keys or (), parts, strict=True))
    return _named_tuple(node.keys)(*parts) if node.keys else tuple(parts)


def select(node: Node, path: str) -> Node | None:
    """The part of a column that a dotted path names, keeping the rows on which it is absent."""
    if node.kind in ("choice", "whole"):
        members = [select(member, path) for member in node.children]
        return node._replace(children=tuple(m or ABSENT for m in members)) if any(members) else None
    if node.kind not in ("dict", "tuple"):
        return None
    fields = {str(key): child for key, child in node.fields().items()}
    if path in fields:
        return fields[path]
    for key, child in fields.items():  # A key may itself hold dots.
        if path.startswith(key + ".") and (found := select(child, path[len(key) + 1 :])):
            return found
    return None


def leaves(name: str, node: Node) -> Iterator[tuple[str, Node]]:
    """The dotted name and the node of everything in a column that has no fields of its own."""
    if node.kind == "choice":
        for member in node.children:
            yield from leaves(name, member)
    elif node.kind in ("dict", "tuple"):
        for key, child in node.fields().items():
            yield from leaves(f"{name}.{key}", child)
    else:
        yield name, node
