"""Splits a table into groups of numbers, the same way whatever the order of its rows."""

import re
from collections.abc import Hashable, Sequence

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from ...schema.errors import Error, warn
from ..logs.column_names import TASK_NAMES
from ..logs.joining import group_numbers
from ..sql.engine import sql_errors
from ..sql.types import quoted
from .columns import Relation, check_units, column_sql, natural_order_sql, numeric_sql, relation_of
from .formulas import scale_of
from .samples import Samples

_NEVER_NEGATIVE = ("length", "disagreement", "kl", "value_rmse")
_FRACTION = re.compile(r"success|(?<![a-z])(rate|fraction|share|accuracy)(?![a-z])", re.IGNORECASE)


def grouped_values(source: Relation, value: str, by: list[str], unit: Sequence[str] = ()) -> tuple[pa.Table, Samples]:
    """The keys of the groups, sorted, and each group's values. A missing value becomes NaN.

    With `unit`, a group has one value for each unit: the mean of its rows.
    """
    keys = [f"key{position}" for position in range(len(by) + len(unit))]
    with sql_errors():
        column = numeric_sql(source, value)
        named = [f"{column_sql(source, name)} AS {key}" for name, key in zip([*by, *unit], keys, strict=True)]
        if repeated := [name for position, name in enumerate(by) if name.lower() in map(str.lower, by[:position])]:
            raise Error(f"the column {repeated[0]!r} is named twice. Use a different column for each purpose.")
        # Each environment has a scale of its own, unless the value is a rate.
        tasks = [quoted(name) for name in source.columns if name.lower() in TASK_NAMES and not _FRACTION.search(value)]
        named.append(f"hash({', '.join(tasks) or 0}) AS task")
        relation = source.project(", ".join([*named, f"coalesce({column}, 'nan') AS value"]))
        relation = relation.project("*, value IN (0, 1) AS is_flag")
        check_units(source, unit)
        flags = "bool_and(is_flag) AS is_flag, min(task) AS task"
        if unit:
            means = "list_avg(list_sort(list(value))) AS value"  # Sorted, so that the rows' order changes no digit.
            relation = relation.aggregate(", ".join([*keys, means, flags]), ", ".join(keys))
        keys = keys[: len(by)]
        relation = relation.aggregate(", ".join([*keys, "list(value) AS value", flags]), ", ".join(keys))
        order = ", ".join(natural_order_sql(source, name, key) for key, name in zip(keys, by, strict=True))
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


def group_indices(keys: pa.Table, columns: Sequence[str]) -> list[list[int]]:
    """Group rows by these columns. Returns each group's row indices, with groups in order of appearance."""
    numbers = group_numbers(keys, columns)
    order, ends = np.argsort(numbers, kind="stable").tolist(), np.bincount(numbers).cumsum().tolist()
    return [order[start:stop] for start, stop in zip([0, *ends], ends, strict=False)]


def group_keys(keys: pa.Table, columns: Sequence[str], groups: Sequence[Sequence[int]]) -> pa.Table:
    """One row of these columns for each group that `group_indices` returned."""
    return keys.select(columns).take([positions[0] for positions in groups]) if columns else pa.table({})


def distinct_values(table: pa.Table, name: str) -> list[Hashable]:
    """A column's values in the order of groups."""
    rows = relation_of(pa.table({"key": table[name]}))
    return [*rows.distinct().order(natural_order_sql(rows, "key", "key")).to_arrow_table()["key"].to_pylist()]


def describe_groups(keys: pa.Table, by: Sequence[str]) -> list[str]:
    """Each row as a message names it: "run 'ppo', agent 'a'". `by` names the table's first columns."""
    cells = [[f"{name} {cell!r}" for cell in keys.column(at).to_pylist()] for at, name in enumerate(by)]
    return list(map(", ".join, zip(*cells, strict=True))) if by else ["the table"] * max(1, len(keys))


def check_finite(values: NDArray[np.float64], value: str, group: str) -> bool:
    """Whether every value is a finite number. Warns if not."""
    if bad := int((~np.isfinite(values)).sum()):
        warn(f"{value} is missing, NaN or infinite in {bad:,} of the {len(values):,} values for {group}.")
    return not bad
