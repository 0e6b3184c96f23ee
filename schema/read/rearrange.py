"""Splits, reorders and concatenates decoded columns. `decode` says which forms they take."""

import collections
import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from ..errors import Error
from ..trees import map_leaves, tuple_like
from ..values import common_dtype

# A key takes memory on every row, even where it is absent. This many absent rows take about a gigabyte.
_MAX_ABSENT_ROWS = 100_000_000
_FEW_KEYS = 100  # Up to this many cost a bounded multiple of the rows, and are never refused.


def expand_masked(dense: Any, present: np.ndarray) -> Any:
    """Expand a column of only the `present` rows to all rows, with the others masked."""
    if isinstance(dense, dict | tuple):
        return map_leaves(lambda leaf: expand_masked(leaf, present), dense)
    if isinstance(dense, list):
        items = iter(dense)
        return [next(items) if here else None for here in present]
    # Fill masked rows with NaN or None, so that code which drops the mask does not read a plausible 0.
    blank = {"f": np.nan, "c": np.nan, "O": None}.get(dense.dtype.kind, 0)
    full = np.ma.masked_array(np.full((len(present), *dense.shape[1:]), blank, dense.dtype), mask=True)
    full[present] = dense
    return full


def split(stored: Any, count: int) -> list[Any]:
    """A column as a list of its rows: the inverse of `decode.column`."""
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


def cut(stored: Any, edges: Sequence[int]) -> list[Any]:
    """A column in pieces, from each edge to the next. Each is a copy, so that it keeps no other's rows in memory."""
    spans = itertools.pairwise(edges)
    if isinstance(stored, dict | tuple):
        return [map_leaves(lambda leaf: leaf[start:stop].copy(), stored) for start, stop in spans]  # noqa: B023
    return [stored[start:stop].copy() for start, stop in spans]


def take(stored: Any, order: np.ndarray) -> Any:
    """A column's rows in another order."""
    return map_leaves(lambda leaf: [leaf[i] for i in order] if isinstance(leaf, list) else leaf[order], stored)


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
    if len(holders) > _FEW_KEYS and absent > _MAX_ABSENT_ROWS:
        raise Error(
            f"the column has {len(holders):,} different keys in {edges[-1]:,} rows, so {absent:,} values would be "
            f"absent, and the limit is {_MAX_ABSENT_ROWS:,}. Read one key, as 'info.KEY', or one episode at a time."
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
    return expand_masked(joined, np.repeat(np.logical_not(blanks), counts)) if any(blanks) else joined
