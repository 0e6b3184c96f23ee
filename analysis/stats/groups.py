"""Splits a table into groups of numbers, the same way whatever the order of its rows."""

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

import duckdb
import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from ...schema.errors import Error, NotFound, suggest, warn
from ..logs.column_names import LABEL_NAMES, LOG_FILE, METHOD_NAMES, RUN_NAMES, TASK_NAMES
from ..sql.engine import MACROS, as_table, connect, sql_errors
from ..sql.types import quoted

if TYPE_CHECKING:
    from duckdb.sqltypes import DuckDBPyType

Names = str | Sequence[str] | None  # One column's name, several, or none.

_NUMERIC = ("boolean", "float", "double", "decimal", "null", '"null"')


def names_of(columns: Names) -> list[str]:
    if columns is None:
        return []
    return list(columns) if isinstance(columns, Iterable) and not isinstance(columns, str) else [columns]


def relation_of(rows: Any) -> duckdb.DuckDBPyRelation:
    """A user's relation, Arrow table or DataFrame as a relation, in which rollbook's SQL macros can be used."""
    if isinstance(rows, duckdb.DuckDBPyRelation):
        return rows
    with sql_errors():
        return connect().execute(MACROS).from_arrow(as_table(rows, "rows"))


def is_integer_type(type_: "DuckDBPyType") -> bool:
    return bool(type_.id.endswith(("int", "integer")))


def is_numeric_type(type_: "DuckDBPyType") -> bool:
    return type_.id in _NUMERIC or is_integer_type(type_)


def grouped_values(rows: Any, value: str, by: Names, unit: Names) -> tuple[pa.Table, list[NDArray[np.float64]]]:
    """The keys of the groups, sorted, and each group's sorted values. A missing value becomes NaN.

    With `unit`, a group has one value for each unit: the mean of its rows.
    """
    relation, by, unit = relation_of(rows), names_of(by), names_of(unit)
    keys = [f"key{position}" for position in range(len(by) + len(unit))]
    with sql_errors():
        column = numeric_sql(relation, value)
        named = [f"{column_sql(relation, name)} AS {key}" for name, key in zip(by + unit, keys, strict=True)]
        if repeated := [name for position, name in enumerate(by) if name.lower() in map(str.lower, by[:position])]:
            raise Error(f"the column {repeated[0]!r} is named twice. Use a different column for each purpose.")
        relation = relation.project(", ".join([*named, f"coalesce({column}, 'nan') AS value"]))
        for name, key in zip(unit, keys[len(by) :], strict=True):
            if relation.filter(f"{key} IS NULL").limit(1).fetchall():
                raise Error(f"the unit {name!r} is missing in some rows, so their repeats cannot be told apart.")
        if unit:
            relation = relation.aggregate(f"{', '.join(keys)}, avg(value ORDER BY value) AS value", ", ".join(keys))
        keys = keys[: len(by)]
        relation = relation.aggregate(", ".join([*keys, "list(value) AS value"]), ", ".join(keys))
        order = ", ".join(map(_sort_key_sql, keys, relation.types))
        table = (relation.order(order) if keys else relation).to_arrow_table()
    if not len(table) or not table["value"][0].is_valid:
        raise Error("there are no rows to summarise. Check the query or the condition that chose them.")
    groups = [np.sort(group.values.to_numpy()) for group in table["value"]]
    return table.select(keys).rename_columns(by), groups


def _sort_key_sql(key: str, type_: "DuckDBPyType") -> str:
    """SQL that sorts a key in natural order, so that the run "ppo/9000" comes before "ppo/10000"."""
    if type_.id != "varchar":
        return key
    padded = "CASE WHEN part SIMILAR TO '[0-9]{1,20}' THEN lpad(part, 20, '0') ELSE part END"
    return f"list_transform(regexp_extract_all({key}, '[0-9]+|[^0-9]'), lambda part: {padded}), {key}"


def column_sql(relation: duckdb.DuckDBPyRelation, name: str) -> str:
    """SQL for a column, or for a field inside one such as tags.lr."""
    known = [column.lower() for column in relation.columns]
    if not isinstance(name, str):
        raise Error(f"a column is named by text, not by {name!r:.80}.")
    if name.lower() in known:
        return quoted(name)
    if name.partition(".")[0].lower() in known:
        return ".".join(map(quoted, name.split(".")))
    raise NotFound(f"the table has no column {name!r}. {suggest(name, relation.columns, 'columns')}")


def numeric_sql(relation: duckdb.DuckDBPyRelation, name: str) -> str:
    """SQL for a column of numbers, as doubles."""
    column = column_sql(relation, name)
    if not is_numeric_type(type_ := relation.project(column).types[0]):
        raise Error(f"{name!r} must hold one number in each row, but its type is {type_}.")
    return f"{column}::DOUBLE"


def numeric_columns(relation: duckdb.DuckDBPyRelation) -> list[str]:
    """The columns that may hold measurements: those of numbers, other than labels such as the seed."""
    columns = zip(relation.columns, relation.types, strict=True)
    return [name for name, type_ in columns if is_numeric_type(type_) and name.lower() not in LABEL_NAMES]


def aggregate_by(relation: duckdb.DuckDBPyRelation, by: Sequence[str], aggregates: str, *also_by: str) -> pa.Table:
    """The columns `by`, named key0, key1 and so on, then the SQL of `also_by` and the aggregates, in a fixed order."""
    keys = [f"{column_sql(relation, name)} AS key{position}" for position, name in enumerate(by)]
    grouping = ", ".join([*(column_sql(relation, name) for name in by), *also_by])
    return relation.aggregate(", ".join([*keys, *also_by, aggregates]), grouping).order("ALL").to_arrow_table()


def training_run_columns(relation: duckdb.DuckDBPyRelation, by: Sequence[str]) -> list[str]:
    """The column that tells apart the training runs in a table from files. Empty if no group has several.

    It is an error if another column could, and would give another result.
    """
    names = run_candidates(relation, by)
    # Files may differ only in their method or task, and then are not repeats.
    alike = [*by, *(name for name in relation.columns if name.lower() in (*METHOD_NAMES, *TASK_NAMES))]
    for other in names[1:]:
        if _varies(relation, other, alike) and _varies(relation, names[0], [*alike, other]):
            raise Error(
                f"the training runs could be told apart by {names[0]!r} or by {other!r}: a seed may be that of an "
                "episode. Name the right column as unit (--unit)."
            )
    return names[:1]


def run_candidates(relation: duckdb.DuckDBPyRelation, by: Sequence[str]) -> list[str]:
    """The columns that may tell apart the training runs of a group, with the likeliest first."""
    columns = set(map(str.lower, relation.columns))
    names = [name for name in (*RUN_NAMES, LOG_FILE) if name in columns and _varies(relation, name, by)]
    names = [name for name in names if not relation.filter(f"{name} IS NULL").limit(1).fetchall()]
    if len(names) > 1 and LOG_FILE in columns:  # A path's {run} comes before a seed that changes within a log.
        names.sort(key=lambda name: name == LOG_FILE or _varies(relation, name, [LOG_FILE]))
    return names


def _varies(relation: duckdb.DuckDBPyRelation, name: str, by: Sequence[str]) -> bool:
    """Whether a column has several values in any group."""
    return any(aggregate_by(relation, by, f"count(DISTINCT {name}) > 1 AS varies")["varies"].to_pylist())


def group_indices(keys: pa.Table, columns: Sequence[str]) -> list[list[int]]:
    """Group rows by these columns. Returns each group's row indices, with groups in order of appearance."""
    groups: dict[str, list[int]] = {}
    cells = [keys[name].to_pylist() for name in columns]
    for position in range(len(keys) if keys.num_columns else 1):
        # Keyed by repr, since a list cannot be hashed and NaN does not equal itself.
        groups.setdefault(repr([cell[position] for cell in cells]), []).append(position)
    return list(groups.values())


def group_keys(keys: pa.Table, columns: Sequence[str], groups: Sequence[Sequence[int]]) -> pa.Table:
    """One row of these columns for each group that `group_indices` returned."""
    return keys.select(columns).take([positions[0] for positions in groups]) if columns else pa.table({})


def describe_group(keys: pa.Table, position: int, columns: Sequence[str]) -> str:
    """A group as a message names it: "run 'ppo', agent 'a'"."""
    return ", ".join(f"{name} {keys[name][position].as_py()!r}" for name in columns) or "the table"


def check_finite(values: NDArray[np.float64], value: str, group: str) -> bool:
    """Whether every value is a finite number. Warns if not."""
    if bad := int((~np.isfinite(values)).sum()):
        warn(f"{value} is missing, NaN or infinite in {bad:,} of the {len(values):,} values for {group}.")
    return not bad


def check_groups_finite(keys: pa.Table, groups: Sequence[NDArray[np.float64]], value: str) -> None:
    """`check_finite` for each group that `grouped_values` returned."""
    for position, values in enumerate(groups):
        check_finite(values, value, describe_group(keys, position, keys.column_names))
