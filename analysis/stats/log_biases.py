"""Checks a statistic of training logs: refuses to pool rows that should stay apart, and notes what it leaves out."""

import itertools
import re
from collections.abc import Iterable, Iterator

import duckdb

from ...schema.errors import Error
from ..logs.column_names import (
    ABANDONED,
    LABEL_NAMES,
    LOG_FILE,
    METHOD_NAMES,
    PARTED_BY,
    TASK_NAMES,
    is_step,
)
from ..logs.long_form import KEY_NAMES
from ..logs.restores import CURES
from .groups import aggregate_by, column_sql, group_indices
from .results import Bias


def log_biases(relation: duckdb.DuckDBPyRelation, by: list[str], unit: list[str], alike: list[str]) -> Iterator[Bias]:
    """The arguments are those of `checked_rows`."""
    _check_parts(relation, by + unit)
    if unit:
        _check_files(relation, by + unit)
    yield from _pooled_steps(relation, by, alike)
    if dropped := abandoned_rows([relation]):
        yield Bias(f"{dropped}, since a job was restored to an earlier step and later rows replace them")


def abandoned_rows(relations: Iterable[duckdb.DuckDBPyRelation]) -> str:
    """A phrase that counts the rows that these logs abandoned, or "" if there are none."""
    logs = [relation for relation in relations if {ABANDONED, LOG_FILE} <= set(relation.columns)]
    total = sum(count or 0 for log in logs for (count,) in log.aggregate(f"max({ABANDONED})", LOG_FILE).fetchall())
    return f"{total:,} abandoned {'row is' if total == 1 else 'rows are'} dropped" if total else ""


def with_abandoned_rows(caption: str, note: str) -> str:
    """A figure's caption, with the phrase of `abandoned_rows` if the note has it."""
    return "; ".join([caption, *re.findall(r"[\d,]+ abandoned rows? \w+ dropped", note)])


def _check_parts(relation: duckdb.DuckDBPyRelation, run: list[str]) -> None:
    """Refuse to pool the parts of a log that a column tells apart: runs by `lr`, or measures by `metric`."""
    if PARTED_BY not in relation.columns:
        return
    keys = [name for name in run if not is_step(name)]
    keys += [name for name in relation.columns if name.lower() in LABEL_NAMES]
    marks = relation.filter(f"{PARTED_BY} IS NOT NULL").project(PARTED_BY).distinct().fetchall()
    for part in sorted({part for (mark,) in marks for part in mark.split("\t")}):
        if part in relation.columns:
            pooled = f"count(DISTINCT {column_sql(relation, part)}) FILTER ({PARTED_BY} IS NOT NULL) > 1 AS pooled"
            table = aggregate_by(relation, keys, pooled, LOG_FILE)
            if files := table.filter(table["pooled"])[LOG_FILE].to_pylist():
                raise Error(
                    f"{part} tells apart the runs or measures of {files[0]}, which would be averaged. Name {part!r} in "
                    "by (--by) or unit (--unit), or keep one of its values (--where)."
                    + (f" The steps fall where it changes. {CURES}" if part.lower() not in KEY_NAMES else "")
                )


def _pooled_steps(relation: duckdb.DuckDBPyRelation, by: list[str], alike: list[str]) -> Iterator[Bias]:
    """Note where a log's figure is a mean over training, which is easily taken for a final score."""
    steps = list(filter(is_step, relation.columns))
    is_curve = by[: len(alike)] == alike != by  # Its last grouping column is x, whatever that is named.
    if not steps or is_curve or any(map(is_step, by)):
        return
    column = f"try_cast({column_sql(relation, steps[0])} AS DOUBLE)"
    [(first, last)] = relation.aggregate(f"min({column}), max({column})").fetchall()
    if first != last:
        brief = f"the rows span {steps[0]} {first:,.0f} to {last:,.0f}"
        message = f"{brief}, so this is a mean over training. For final scores, keep only the last steps (--where)."
        # A table of tasks reports final scores, which may be means over the end of training.
        of_tasks = any(name.lower() in TASK_NAMES for name in by)
        yield Bias(brief, message if of_tasks and first < last / 2 else "")


def _check_files(relation: duckdb.DuckDBPyRelation, run: list[str]) -> None:
    """Refuse logs that cover the same steps of one unit, as a run's training and evaluation do."""
    steps = list(filter(is_step, relation.columns))
    if not steps:
        return
    step = f"try_cast({column_sql(relation, steps[0])} AS DOUBLE)"
    keys = [name for name in run if not is_step(name)]
    keys += [name for name in relation.columns if name.lower() in (*TASK_NAMES, *METHOD_NAMES)]
    table = aggregate_by(relation, keys, f"min({step}) AS low, max({step}) AS high", LOG_FILE)
    files, spans = table[LOG_FILE].to_pylist(), [table[name].to_numpy() for name in ("low", "high")]
    for positions in group_indices(table, table.column_names[: len(keys)]) if len(table) else []:
        logs = sorted((spans[0][p], spans[1][p], str(files[p])) for p in positions)
        for (_, end, first), (start, _, second) in itertools.pairwise(logs):
            if start <= end:
                raise Error(
                    f"{first} and {second} cover the same steps of one training run. Give a pattern that matches only "
                    "one. Or put a field where their paths differ: {task}, or one that you name in by (--by) or unit "
                    "(--unit). If each file is a training run, name log_file as the unit."
                )
