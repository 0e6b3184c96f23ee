"""Scores on a suite of tasks: checked, normalised, and with the same tasks for every group."""

import itertools
import math
from collections.abc import Hashable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from ...schema.errors import Error, listing, suggest, warn
from ..sql.engine import sql_errors
from .biases import checked_rows
from .columns import Names, is_numeric_type, names_of, relation_of, task_column
from .groups import describe_groups, group_indices, group_keys
from .intervals import Intervals
from .results import Evidence, Metadata
from .samples import Samples


class Suite(NamedTuple):
    """The scores of every group, such as every method. All groups have the same tasks in the same order."""

    keys: pa.Table  # A row for each group.
    groups: list[Samples]  # Each has a sample for each task.
    evidence: Evidence

    def metadata(self, estimate: str, intervals: Intervals, method: str) -> Metadata:
        sizes, tasks = np.concatenate([group.sizes for group in self.groups]), len(self.groups[0])
        more = f" The {tasks:,} tasks count equally, and are taken as fixed." if tasks > 1 else ""
        return self.evidence.metadata(estimate, sizes, intervals, [method], more)

    def repeated_keys(self, times: int) -> pa.Table:
        """The keys for a result that has `times` rows for each group."""
        return self.keys.take(np.repeat(range(len(self.groups)), times)) if self.keys.num_columns else self.keys


class Reference(NamedTuple):
    """A reference table, such as random and human scores."""

    ranges: dict[Hashable, tuple[float, float]]  # For each task, the scores that map to 0 and to 1.
    phrase: str  # Says how the scores are normalised.

    def normalise(self, scores: Samples, tasks: Sequence[Hashable]) -> Samples:
        return scores.normalised(*np.transpose([self.ranges[task] for task in tasks]))


def build_suite(
    rows: Any, value: str, by: Names, task: str | None, reference: Any, unit: Names, *, compared: bool = False
) -> Suite:
    """Split the rows by group and task, check that no group lacks a task, and normalise by `reference`.

    `compared` says that the groups which differ only in the first `by` column will be compared.
    """
    by, of_task = names_of(by), task_column(task, required=reference is not None)
    checked = checked_rows(rows, value, by + of_task, unit, (by[1:] if compared else by) + of_task)
    (keys, cells), evidence = checked.groups(by + of_task), checked.evidence
    tasks = [None] * len(cells) if task is None else checked_tasks(keys, task)
    if task is not None:
        evidence = evidence._replace(resampled=f"{evidence.resampled} within each {task}")
    if reference is not None:
        scale = checked_reference(reference, dict.fromkeys(tasks))
        cells = scale.normalise(cells, tasks)
        evidence = evidence._replace(value=f"normalised {value}", note=f" Scores are {scale.phrase}.{evidence.note}")

    members, groups = group_indices(keys, by), []
    keys = group_keys(keys, by, members)
    for group, positions in zip(describe_groups(keys, by), members, strict=True):
        scores, names = cells.take(positions), dict.fromkeys(tasks[position] for position in positions)
        if missing := [name for name in dict.fromkeys(tasks) if name not in names]:
            raise Error(
                f"{group} has no {value} for {task} {listing(missing)}, and results on different tasks cannot be "
                "compared. Add the scores, or leave out those tasks for all."
            )
        if scores.counts.min() == 1 < scores.counts.max():
            single = listing(itertools.compress(names, scores.counts == 1))
            warn(f"{group} has a single {value} for {task} {single}, so it has no intervals. Add a second run.")
        groups.append(scores)
    return Suite(keys, groups, evidence)


def checked_tasks(keys: pa.Table, task: str) -> list[Hashable]:
    """The task of each row."""
    tasks: list[Hashable] = keys[task].to_pylist()
    if any(name is None or name != name or isinstance(name, list | dict) for name in tasks):
        raise Error(f"the task {task!r} must be a name or a number in every row, and is not in some.")
    return tasks


def checked_reference(reference: Any, tasks: Iterable[Hashable]) -> Reference:
    """Read a user's reference table, which must give each task one pair of different scores."""
    expected = (
        "reference must be a table of three columns: the task, the score that maps to 0, the score that maps to 1."
    )
    try:
        relation = relation_of(reference)
    except Error:
        raise Error(expected) from None
    if len(relation.columns) != 3 or not all(map(is_numeric_type, relation.types[1:])):
        found = ", ".join(f"{name!r} ({type_})" for name, type_ in zip(relation.columns, relation.types, strict=True))
        raise Error(f"{expected} It has {found}.")
    with sql_errors():
        rows = relation.project("#1, coalesce(#2::DOUBLE, 'nan'), coalesce(#3::DOUBLE, 'nan')").fetchall()
    ranges = {}
    matches = {task: [row[1:] for row in rows if row[0] == task] for task in tasks}
    if missing := [task for task, found_rows in matches.items() if not found_rows]:
        advice = suggest(str(missing[0]), [str(row[0]) for row in rows], "tasks in it")
        raise Error(f"the reference lacks the task {listing(missing)}. Add it, or leave out its scores. {advice}")
    for task, ((zero, one), *others) in matches.items():
        if not math.isfinite(one - zero) or one == zero:
            raise Error(
                f"the reference gives {task!r} the scores {zero:g} and {one:g}. It needs two different numbers."
            )
        if any(other != (zero, one) for other in others):
            raise Error(f"the reference has rows for {task!r} that disagree. Keep one.")
        ranges[task] = zero, one
    return Reference(ranges, f"normalised so that {relation.columns[1]} is 0 and {relation.columns[2]} is 1")
