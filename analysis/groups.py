"""Splits a table into groups of numbers, the same way whatever the order of its rows."""

from collections.abc import Sequence
from typing import Any

import duckdb
import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from ..schema.errors import Error, NotFound, suggest
from .sql import as_table, connect, sql_errors
from .sql_types import quoted

_NUMERIC = ("boolean", "float", "double", "decimal", "null", '"null"')


def names_of(columns: str | Sequence[str] | None) -> list[str]:
    return [columns] if isinstance(columns, str) else list(columns or ())


def grouped(
    rows: Any, value: str, by: str | Sequence[str] | None, unit: str | Sequence[str] | None
) -> tuple[pa.Table, list[NDArray[np.float64]]]:
    """The keys of the groups, sorted, and each group's sorted values. A missing value becomes NaN.

    With `unit`, a group has one value for each unit: the mean of its rows.
    """
    relation = rows if isinstance(rows, duckdb.DuckDBPyRelation) else connect().from_arrow(as_table(rows, "rows"))
    by, unit = names_of(by), names_of(unit)
    keys = [f"key{position}" for position in range(len(by) + len(unit))]
    with sql_errors():
        column = _reference(relation, value)
        found = relation.project(column).types[0]
        if found.id not in _NUMERIC and not found.id.endswith(("int", "integer")):
            raise Error(f"{value!r} must hold one number in each row, but its type is {found}.")
        named = [f"{_reference(relation, name)} AS {key}" for name, key in zip(by + unit, keys, strict=True)]
        relation = relation.project(", ".join([*named, f"coalesce({column}::DOUBLE, 'nan') AS value"]))
        for name, key in zip(unit, keys[len(by) :], strict=True):
            if relation.filter(f"{key} IS NULL").limit(1).fetchall():
                raise Error(f"the unit {name!r} is missing in some rows, so their repeats cannot be told apart.")
        if unit:
            relation = relation.aggregate(f"{', '.join(keys)}, avg(value ORDER BY value) AS value", ", ".join(keys))
        keys = keys[: len(by)]
        relation = relation.aggregate(", ".join([*keys, "list(value) AS value"]), ", ".join(keys))
        table = (relation.order(", ".join(keys)) if keys else relation).to_arrow_table()
    if not len(table) or not table["value"][0].is_valid:
        raise Error("there are no rows to summarise.")
    groups = [np.sort(group.values.to_numpy()) for group in table["value"]]
    return table.select(keys).rename_columns(by), groups


def _reference(relation: duckdb.DuckDBPyRelation, name: str) -> str:
    """SQL for a column, or for a field inside one such as tags.lr."""
    known = {column.lower() for column in relation.columns}
    if not isinstance(name, str):
        raise Error(f"a column is named by text, not by {name!r:.80}.")
    if name.lower() in known:
        return quoted(name)
    if name.partition(".")[0].lower() in known:
        return ".".join(map(quoted, name.split(".")))
    raise NotFound(f"the table has no column {name!r}. {suggest(name, relation.columns, 'columns')}")
