"""Turns stored arrays back into the recorded values, and splits, reorders and concatenates the results.

A decoded column is an array, a list of rows, or a dict or tuple of columns. Its types are those of the user's values.
"""

import collections
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol

import numpy as np

from ..errors import Error
from ..layout import ABSENT, Node
from ..values import common_dtype, tuple_like

# A key takes memory on every row, even where it is absent. This many absent rows take about a gigabyte.
MAX_ABSENT_ROWS = 100_000_000
_FEW_KEYS = 100  # Up to this many cost a bounded multiple of the rows, and are never refused.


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
            return _expand_masked(column(member, source, first, last), present)
        case "choice" if differ_only_in_precision(node.children, source):
            members = list(members_of(node, source, start, stop))
            present = np.any([chosen for _, chosen, _, _ in members], axis=0)
            order = np.argsort(np.concatenate([np.flatnonzero(chosen) for _, chosen, _, _ in members]))
            dense = np.concatenate([values_of(member, source, first, last) for member, _, first, last in members])
            return dense[order] if present.all() else _expand_masked(dense[order], present)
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
            found = [_assemble(node, [field[i] for field in fields]) for i in range(stop - start)]
            if node.kind == "tuple":
                return found
            return [{key: item for key, item in row.items() if item is not None} for row in found]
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


def _assemble(node: Node, parts: list[Any]) -> Any:
    """The dict, tuple or named tuple that a node stands for, from the values of its fields."""
    if node.kind == "dict":
        return dict(zip(node.keys or (), parts, strict=True))
    return _named_tuple(node.keys)(*parts) if node.keys else tuple(parts)


def _expand_masked(dense: Any, present: np.ndarray) -> Any:
    """Expand a column of only the `present` rows to all rows, with the others masked."""
    if isinstance(dense, dict):
        return {key: _expand_masked(item, present) for key, item in dense.items()}
    if isinstance(dense, tuple):
        return tuple_like(dense, [_expand_masked(item, present) for item in dense])
    if isinstance(dense, list):
        items = iter(dense)
        return [next(items) if here else None for here in present]
    # Fill masked rows with NaN or None, so that code which drops the mask does not read a plausible 0.
    blank = {"f": np.nan, "c": np.nan, "O": None}.get(dense.dtype.kind, 0)
    full = np.ma.masked_array(np.full((len(present), *dense.shape[1:]), blank, dense.dtype), mask=True)
    full[present] = dense
    return full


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


def split(stored: Any, count: int) -> list[Any]:
    """A column as a list of its rows: the inverse of `column`."""
    if isinstance(stored, dict):
        fields = {key: split(item, count) for key, item in stored.items()}
        return [{key: f[i] for key, f in fields.items() if f[i] is not None} for i in range(count)]
    if isinstance(stored, tuple):
        items = [split(item, count) for item in stored]
        return [tuple_like(stored, [item[i] for item in items]) for i in range(count)]
    if stored is None:
        return [None] * count
    if np.ma.isMaskedArray(stored):
        absent: Any = np.ma.getmaskarray(stored).all(axis=tuple(range(1, stored.ndim)))
        return [None if missing else row for row, missing in zip(stored.data, absent, strict=True)]
    return list(stored)


def take(stored: Any, order: np.ndarray) -> Any:
    """A column's rows in another order."""
    if isinstance(stored, dict):
        return {key: take(item, order) for key, item in stored.items()}
    if isinstance(stored, tuple):
        return tuple_like(stored, [take(item, order) for item in stored])
    return [stored[i] for i in order] if isinstance(stored, list) else stored[order]


def concatenate(parts: Sequence[Any], counts: Sequence[int]) -> Any:
    """Concatenate columns of `counts` rows each. A part that is None gives absent rows. No value is rounded."""
    known = [part for part in parts if part is not None]
    first = known[0]
    if all(isinstance(part, dict) for part in known):
        return _concatenate_dicts(parts, counts)
    if all(isinstance(part, tuple) and len(part) == len(first) for part in known):
        items = [concatenate([p if p is None else p[i] for p in parts], counts) for i in range(len(first))]
        return tuple_like(first, items)
    if all(isinstance(part, np.ndarray) for part in known):
        joined = _concatenate_arrays(parts, counts)
        if joined is not None:
            return joined
    return [row for part, count in zip(parts, counts, strict=True) for row in split(part, count)]


def _concatenate_dicts(parts: Sequence[dict[Any, Any] | None], counts: Sequence[int]) -> dict[Any, Any]:
    """As `concatenate`. Neighbouring parts that lack a key are joined as one, since most may lack it."""
    edges = [0, *itertools.accumulate(counts)]
    holders = collections.defaultdict(list)
    for position, part in enumerate(parts):
        for key, item in (part or {}).items():
            holders[key].append((position, item))
    absent = len(holders) * edges[-1] - sum(len(part or ()) * count for part, count in zip(parts, counts, strict=True))
    if len(holders) > _FEW_KEYS and absent > MAX_ABSENT_ROWS:
        raise Error(
            f"the column has {len(holders):,} different keys in {edges[-1]:,} rows, so {absent:,} values would be "
            f"absent, and the limit is {MAX_ABSENT_ROWS:,}. Read one key, as 'info.KEY', or one episode at a time."
        )
    joined = {}
    for key, found in holders.items():
        pieces: list[tuple[Any, int]] = []
        following = 0
        for position, item in found:
            if position > following:
                pieces.append((None, edges[position] - edges[following]))
            pieces.append((item, counts[position]))
            following = position + 1
        if following < len(parts):
            pieces.append((None, edges[-1] - edges[following]))
        joined[key] = concatenate(*zip(*pieces, strict=True))
    return joined


def _concatenate_arrays(parts: Sequence[Any], counts: Sequence[int]) -> np.ndarray | None:
    """As `concatenate`, or None if no one dtype and row shape holds every part exactly."""

    def is_blank(part: Any) -> bool:  # A missing or wholly masked part says nothing about the dtype or the shape.
        return part is None or (np.ma.isMaskedArray(part) and bool(np.ma.getmaskarray(part).all()))

    blanks = [is_blank(part) for part in parts]
    known = [part for part, missing in zip(parts, blanks, strict=True) if not missing]
    if not known:
        return np.ma.masked_array(np.zeros(sum(counts)), mask=True)
    if len({(part.shape[1:], part.dtype == object) for part in known}) > 1:
        return None
    dtype = common_dtype(known)
    if dtype is None:
        return None
    join = np.ma.concatenate if any(np.ma.isMaskedArray(part) for part in known) else np.concatenate
    joined = known[0] if len(known) == 1 else join([part.astype(dtype, copy=False) for part in known])
    return _expand_masked(joined, np.repeat(np.logical_not(blanks), counts)) if any(blanks) else joined
