"""Splits a table into groups of numbers, the same way whatever the order of its rows."""

import re
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

import duckdb
import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from ...schema.errors import Error, NotFound, listing, suggest, warn
from ..logs.column_names import LABEL_NAMES, LOG_FILE, METHOD_NAMES, RUN_NAMES, TASK_NAMES
from ..logs.joining import group_numbers
from ..sql.engine import MACROS, as_table, connect, sql_errors
from ..sql.types import is_mixed, quoted
from .formulas import scale_of
from .samples import Samples

if TYPE_CHECKING:
    from duckdb.sqltypes import DuckDBPyType

Names = str | Sequence[str] | None  # One column's name, several, or none.

_NUMERIC = ("boolean", "float", "double", "decimal", "null", '"null"')
_NEVER_NEGATIVE = ("length", "disagreement", "kl", "value_rmse")
_FRACTION = re.compile(r"success|(?<![a-z])(rate|fraction|share|accuracy)(?![a-z])", re.IGNORECASE)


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


def grouped_values(rows: Any, value: str, by: Names, unit: Names) -> tuple[pa.Table, Samples]:
    """The keys of the groups, sorted, and each group's values. A missing value becomes NaN.

    With `unit`, a group has one value for each unit: the mean of its rows.
    """
    source, by, unit = relation_of(rows), names_of(by), names_of(unit)
    keys = [f"key{position}" for position in range(len(by) + len(unit))]
    with sql_errors():
        column = numeric_sql(source, value)
        named = [f"{column_sql(source, name)} AS {key}" for name, key in zip(by + unit, keys, strict=True)]
        if repeated := [name for position, name in enumerate(by) if name.lower() in map(str.lower, by[:position])]:
            raise Error(f"the column {repeated[0]!r} is named twice. Use a different column for each purpose.")
        # Each environment has a scale of its own, unless the value is a rate.
        tasks = [quoted(name) for name in source.columns if name.lower() in TASK_NAMES and not _FRACTION.search(value)]
        named.append(f"hash({', '.join(tasks) or 0}) AS task")
        relation = source.project(", ".join([*named, f"coalesce({column}, 'nan') AS value"]))
        relation = relation.project("*, value IN (0, 1) AS is_flag")
        for name, key in zip(unit, keys[len(by) :], strict=True):
            if relation.filter(f"{key} IS NULL").limit(1).fetchall():
                raise Error(f"the unit {name!r} is missing in some rows, so their repeats cannot be told apart.")
        flags = "bool_and(is_flag) AS is_flag, min(task) AS task"
        if unit:
            means = "list_avg(list_sort(list(value))) AS value"  # Sorted, so that the rows' order changes no digit.
            relation = relation.aggregate(", ".join([*keys, means, flags]), ", ".join(keys))
        keys = keys[: len(by)]
        relation = relation.aggregate(", ".join([*keys, "list(value) AS value", flags]), ", ".join(keys))
        order = ", ".join(_sort_key_sql(key, _find(source, name)[1]) for key, name in zip(keys, by, strict=True))
        table = (relation.order(order) if keys else relation).to_arrow_table()
    if not len(table) or not table["value"][0].is_valid:
        raise Error("there are no rows to summarise. Check the query or the condition that chose them.")
    lists = table["value"].combine_chunks()
    values, ends = np.array(lists.flatten()), lists.offsets.to_numpy().astype(np.intp)
    for start, stop in zip(ends.tolist(), ends[1:].tolist(), strict=False):
        values[start:stop].sort()
    sizes, of_flags = np.diff(ends), table["is_flag"].to_numpy()
    scales, is_rate = _scales(values, sizes, table["task"].to_numpy(), of_flags, value)
    limits = _limits(value, values[ends[:-1]], values[ends[1:] - 1], of_flags & (scales.T == (0, 1)).all(axis=1))
    return table.select(keys).rename_columns(by), Samples(values, sizes, sizes, limits, scales, is_rate)


def _scales(
    values: np.ndarray, sizes: np.ndarray, tasks: np.ndarray, of_flags: np.ndarray, name: str
) -> tuple[NDArray[np.float64], NDArray[np.bool_]]:
    """Each group's `Samples.ends` and `is_rate`, from all the values of its task."""
    ends, is_rate = np.empty((2, len(sizes))), np.empty(len(sizes), bool)
    starts = np.cumsum(sizes) - sizes
    has_only_flags = np.logical_and.reduceat((values == 0) | (values == 1), starts)
    is_flat = values[starts] == values[starts + sizes - 1]
    order = np.argsort(tasks, kind="stable")
    for own in np.split(order, np.flatnonzero(np.diff(tasks[order])) + 1):
        shifts = starts[own] - (np.cumsum(sizes[own]) - sizes[own])
        (low, high), is_rate[own] = scale_of(values[np.repeat(shifts, sizes[own]) + np.arange(sizes[own].sum())])
        if is_flat[own].all() and low * high > 0:  # That no group varies does not show that no other value can come.
            low, high, is_rate[own] = min(low, 0), max(high, 0), False
        if 0 <= low <= high <= 1 and (of_flags[own].any() or _FRACTION.search(name)):
            low, high, is_rate[own] = 0, 1, has_only_flags[own]
        ends[:, own] = [[low], [high]]
    return ends, is_rate


def _limits(name: str, least: np.ndarray, most: np.ndarray, of_flags: np.ndarray) -> NDArray[np.float64]:
    """The possible values [2, K] of each group, as far as its rows of zeros and ones, or its name, tell them."""
    is_fraction = of_flags | (bool(_FRACTION.search(name)) & (least >= 0) & ~(most > 1).any())
    is_positive = is_fraction | ((name.lower() in _NEVER_NEGATIVE) & (least >= 0))
    return np.array([np.where(is_positive, 0, -np.inf), np.where(is_fraction, 1, np.inf)])


def _sort_key_sql(key: str, type_: "DuckDBPyType") -> str:
    """SQL that sorts a key in natural order, so that the run "ppo/9000" comes before "ppo/10000"."""
    if _members(type_):
        return f"try_cast({key} AS DOUBLE), {key}"
    if type_.id != "varchar":
        return key
    padded = "CASE WHEN part SIMILAR TO '[0-9]{1,20}' THEN lpad(part, 20, '0') ELSE part END"
    return f"list_transform(regexp_extract_all({key}, '[0-9]+|[^0-9]'), lambda part: {padded}), {key}"


def _fields(type_: "DuckDBPyType") -> dict[str, Any]:
    return dict(type_.children) if type_.id == "struct" else {}


def _members(type_: "DuckDBPyType") -> dict[str, Any]:
    """The members of a column whose type differs between runs, and their types. Any other column has none."""
    return fields if is_mixed(list(fields := _fields(type_))) else {}


def _find(relation: duckdb.DuckDBPyRelation, name: str) -> tuple[str, "DuckDBPyType"]:
    """The SQL and the type of a column, or of a field inside one such as tags.lr. A name may itself hold dots."""
    if not isinstance(name, str):
        raise Error(f"a column is named by text, not by {name!r:.80}.")
    path: list[str] = []
    fields, rest = dict(zip(relation.columns, relation.types, strict=True)), name.lower() + "."
    while matches := [field for field in fields if rest.startswith(field.lower() + ".")]:
        path.append(field := max(matches, key=len))
        if not (rest := rest[len(field) + 1 :]):
            return ".".join(map(quoted, path)), fields[field]
        fields = _fields(fields[field])
    known = [".".join([*path, field]) for field in fields]
    raise NotFound(f"the table has no column {name!r}. {suggest(name, known or relation.columns, 'columns')}")


def column_sql(relation: duckdb.DuckDBPyRelation, name: str) -> str:
    """SQL for a column or a field. One whose type differs between runs gives its value as text."""
    column, type_ = _find(relation, name)
    texts = []
    for member, member_type in _members(type_).items():
        text = f"{column}.{quoted(member)}::VARCHAR"
        if member_type.id == "varchar":  # In quotes where it would read as another member's value: 1 is not '1'.
            is_other = f"try_cast({text} AS DOUBLE) IS NOT NULL OR regexp_matches({text}, '^(true$|false$|[[{{\"])')"
            text = f"""CASE WHEN {is_other} THEN '"' || {text} || '"' ELSE {text} END"""
        texts.append(text)
    return f"coalesce({', '.join(texts)})" if texts else column


def numeric_sql(relation: duckdb.DuckDBPyRelation, name: str) -> str:
    """SQL for a column of numbers, as doubles."""
    column, type_ = _find(relation, name)
    check_one_type(name, type_)
    if not is_numeric_type(type_):
        raise Error(f"{name!r} must hold one number in each row, but its type is {type_}.")
    return f"{column}::DOUBLE"


def check_one_type(name: str, type_: "DuckDBPyType") -> None:
    """Refuse to compute with a column whose type differs between runs."""
    if members := _members(type_):
        raise Error(
            f"{name} has different types in different runs. Name one of its members, "
            f"{listing(f'{name}.{member}' for member in members)}, and keep the rows where that is not NULL (--where)."
        )


def has_named_agents(relation: duckdb.DuckDBPyRelation) -> bool:
    """Whether any of a database's rows comes from a multi-agent environment."""
    with sql_errors():
        return "agent" in relation.columns and bool(relation.filter("agent != ''").project("1").limit(1).fetchall())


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
    names = _run_candidates(relation, by)
    # Files may differ only in their method or task, and then are not repeats.
    alike = [*by, *(name for name in relation.columns if name.lower() in (*METHOD_NAMES, *TASK_NAMES))]
    for other in names[1:]:
        if _varies(relation, other, alike) and _varies(relation, names[0], [*alike, other]):
            raise Error(
                f"the training runs could be told apart by {names[0]!r} or by {other!r}: a seed may be that of an "
                "episode. Name the right column as unit (--unit)."
            )
    if names == [LOG_FILE]:  # The files of one seed are not repeats.
        named = [name for name in RUN_NAMES if name in map(str.lower, relation.columns)]
        names = [name for name in named if not relation.filter(f"{name} IS NULL").limit(1).fetchall()] or names
    return names[:1]


def _run_candidates(relation: duckdb.DuckDBPyRelation, by: Sequence[str]) -> list[str]:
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
    numbers = group_numbers(keys, columns)
    order, ends = np.argsort(numbers, kind="stable").tolist(), np.bincount(numbers).cumsum().tolist()
    return [order[start:stop] for start, stop in zip([0, *ends], ends, strict=False)]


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


def check_groups_finite(keys: pa.Table, groups: Samples, value: str) -> None:
    """`check_finite` for each group that `grouped_values` returned."""
    for position in np.flatnonzero(~groups.finite).tolist():
        check_finite(groups[position], value, describe_group(keys, position, keys.column_names))
