"""`Rows`, the one form that a column's values on many steps take, and the functions on it."""

import itertools
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from ...values import tuple_like

# A column's values on some rows. An array has the rows on its first axis, a dict or tuple has a column in each field,
# a list has one irregular value for each row, and None is absent on all. A key is missing where its field is absent.
Rows: TypeAlias = "np.ndarray | dict[str | int, Rows] | tuple[Rows, ...] | list[Any] | Partial | None"


@dataclass(frozen=True, slots=True)
class Sparse:
    """A caller's value with a row for every step, of which only those marked `present` count."""

    values: Any
    present: Any


@dataclass(frozen=True, slots=True)
class Partial:
    """Rows of which some are absent, but not all. `values` holds only the others."""

    values: Rows
    present: np.ndarray


def partial(values: Rows, present: np.ndarray) -> Rows:
    """The rows that have `values` where `present` is set, in their simplest form."""
    if values is None or present.all():
        return values
    if isinstance(values, Partial):
        inner, values, present = values.present, values.values, present.copy()
        present[np.flatnonzero(present)] = inner
    return Partial(values, present) if present.any() else None


def take(rows: Rows, index: np.ndarray | slice) -> Rows:
    """Some of the rows."""
    if rows is None:
        return None
    if isinstance(rows, np.ndarray):
        return rows[index]
    if isinstance(rows, dict):
        return {key: taken for key, field in rows.items() if (taken := take(field, index)) is not None}
    if isinstance(rows, tuple):
        return tuple_like(rows, [take(field, index) for field in rows])
    if isinstance(rows, list):
        return rows[index] if isinstance(index, slice) else list(map(rows.__getitem__, index.tolist()))
    present = rows.present[index]
    return partial(take(rows.values, rows.present.cumsum()[index][present] - 1), present)


def row_values(rows: Rows, count: int) -> list[Any]:
    """Each row as a value of its own."""
    if rows is None:
        return [None] * count
    if isinstance(rows, np.ndarray | list):
        return list(rows)
    if isinstance(rows, tuple):
        fields = [row_values(field, count) for field in rows]
        return [tuple_like(rows, [field[row] for field in fields]) for row in range(count)]
    if isinstance(rows, Partial):
        values = iter(row_values(rows.values, int(rows.present.sum())))
        return [next(values) if present else None for present in rows.present.tolist()]
    dicts: list[dict[str | int, Any]] = [{} for _ in range(count)]
    for key, field in rows.items():
        owners = list(itertools.compress(dicts, field.present)) if isinstance(field, Partial) else dicts
        given = row_values(field.values if isinstance(field, Partial) else field, len(owners))
        for owner, value in zip(owners, given, strict=True):
            owner[key] = value
    return dicts


def size_of(value: Any) -> int:
    """Roughly the bytes of memory that some rows, or one irregular value, take."""
    if isinstance(value, Partial):
        return size_of(value.values)
    if isinstance(value, dict | tuple | list):
        return 200 + sum(map(size_of, value.values() if isinstance(value, dict) else value))
    return 100 + (len(value) if isinstance(value, str | bytes) else getattr(value, "nbytes", 0))
