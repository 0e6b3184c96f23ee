"""Splits a user's column of values into one row for each step."""

import copy
from collections.abc import Iterable, Iterator, Mapping, Sized
from typing import Any

import numpy as np

from ..errors import Error
from ..values import to_numpy, tuple_like


def rows_of(name: str, column: Any, count: int, why: str) -> Iterator[Any]:
    """Iterate over exactly `count` rows, or raise an error that names the column and says `why` it needs that many.

    A column is an array, a list or an iterator of rows, or a dict or tuple of columns.
    """
    if hasattr(column, "__array__") and not isinstance(column, np.ndarray):
        column = to_numpy(column)
    if isinstance(column, Mapping):
        parts = [rows_of(f"{name}.{key}".removeprefix("."), part, count, why) for key, part in column.items()]
        return (dict(zip(column, items, strict=True)) for _, *items in zip(range(count), *parts, strict=True))
    if isinstance(column, tuple):
        why += ". A tuple stands for several columns, so give rows as a list"
        parts = [rows_of(f"{name}.{i}", part, count, why) for i, part in enumerate(column)]
        make = getattr(column, "_make", tuple)
        return (make(items) for _, *items in zip(range(count), *parts, strict=True))
    if isinstance(column, str | bytes) or not isinstance(column, Iterable) or getattr(column, "ndim", 1) == 0:
        raise Error(f"{name!r} is the single value {column!r:.60}, but must have {count} rows: {why}.")
    if not isinstance(column, Sized):
        return _counted(name, column, count, why)
    if len(column) != count:
        raise Error(f"{name!r} has {len(column)} rows, but must have {count}: {why}.")
    return iter(column)


def counted_column(column: Any) -> tuple[Any, int]:
    """A column with its iterators turned into lists, and how many rows its longest part has."""
    if isinstance(column, Mapping):
        parts = {key: counted_column(part) for key, part in column.items()}
        return {key: part for key, (part, _) in parts.items()}, max((count for _, count in parts.values()), default=0)
    if isinstance(column, tuple):
        by_position, count = counted_column(dict(enumerate(column)))
        return tuple_like(column, by_position.values()), count
    if not isinstance(column, Iterable) or getattr(column, "ndim", 1) == 0:
        return column, 0
    rows = column if isinstance(column, Sized) else list(map(copy.deepcopy, column))  # A generator may reuse an array.
    return rows, len(rows)


def _counted(name: str, column: Iterable[Any], count: int, why: str) -> Iterator[Any]:
    """The rows of an iterator, whose length can only be checked as it is consumed."""
    found = 0
    for found, row in enumerate(column, 1):
        if found > count:
            raise Error(f"{name!r} has more than {count} rows: {why}.")
        yield row
    if found < count:
        raise Error(f"{name!r} has {found} rows, but must have {count}: {why}.")
