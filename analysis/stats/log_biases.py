"""The training runs in a table of logs: which column tells them apart, and what must not be pooled."""

import itertools
from collections.abc import Iterable, Iterator, Sequence

from ...schema.errors import Error
from ..logs.column_names import (
    ABANDONED,
    LABEL_NAMES,
    LOG_FILE,
    METHOD_NAMES,
    PARTED_BY,
    RUN_NAMES,
    TASK_NAMES,
    is_step,
)
from ..logs.long_form import KEY_NAMES
from ..logs.restores import CURES
from .columns import Relation, aggregate_by, any_row, column_sql
from .groups import group_indices
from .results import Bias


def training_run_columns(relation: Relation, by: Sequence[str]) -> list[str]:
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
        names = [name for name in named if not any_row(relation, f"{name} IS NULL")] or names
    return names[:1]


def _run_candidates(relation: Relation, by: Sequence[str]) -> list[str]:
    """The columns that may tell apart the training runs of a group, with the likeliest first."""
    columns = set(map(str.lower, relation.columns))
    names = [name for name in (*RUN_NAMES, LOG_FILE) if name in columns and _varies(relation, name, by)]
    names = [name for name in names if not any_row(relation, f"{name} IS NULL")]
    if len(names) > 1 and LOG_FILE in columns:  # A path's {run} comes before a seed that changes within a log.
        names.sort(key=lambda name: name == LOG_FILE or _varies(relation, name, [LOG_FILE]))
    return names


def _varies(relation: Relation, name: str, by: Sequence[str]) -> bool:
    """Whether a column has several values in any group."""
    return any(aggregate_by(relation, by, f"count(DISTINCT {name}) > 1 AS varies")["varies"].to_pylist())


def log_biases(relation: Relation, by: list[str], unit: list[str], alike: list[str]) -> Iterator[Bias]:
    """The arguments are those of `checked_rows`."""
    _check_parts(relation, by + unit)
    if steps := list(filter(is_step, relation.columns)):
        step = f"try_cast({column_sql(relation, steps[0])} AS DOUBLE)"
        if unit:
            _check_files(relation, step, by + unit)
        is_curve = by[: len(alike)] == alike != by  # Its last grouping column is x, whatever that is named.
        if not is_curve and not any(map(is_step, by)):
            yield from _pooled_steps(relation, steps[0], step, by)
    if dropped := abandoned_rows([relation]):
        yield Bias(f"{dropped}, since a job was restored to an earlier step and later rows replace them", "", dropped)


def abandoned_rows(relations: Iterable[Relation]) -> str:
    """A phrase that counts the rows that these logs abandoned, or "" if there are none."""
    logs = [relation for relation in relations if {ABANDONED, LOG_FILE} <= set(relation.columns)]
    total = sum(count or 0 for log in logs for (count,) in log.aggregate(f"max({ABANDONED})", LOG_FILE).fetchall())
    return f"{total:,} abandoned {'row is' if total == 1 else 'rows are'} dropped" if total else ""


def _check_parts(relation: Relation, run: list[str]) -> None:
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


def _pooled_steps(relation: Relation, name: str, step: str, by: list[str]) -> Iterator[Bias]:
    """Note where a log's figure is a mean over training, which is easily taken for a final score."""
    [(first, last)] = relation.aggregate(f"min({step}), max({step})").fetchall()
    if first != last:
        brief = f"the rows span {name} {first:,.0f} to {last:,.0f}"
        message = f"{brief}, so this is a mean over training. For final scores, keep only the last steps (--where)."
        # A table of tasks reports final scores, which may be means over the end of training.
        of_tasks = any(column.lower() in TASK_NAMES for column in by)
        yield Bias(brief, message if of_tasks and first < last / 2 else "")


def _check_files(relation: Relation, step: str, run: list[str]) -> None:
    """Refuse logs that cover the same steps of one unit, as a run's training and evaluation do."""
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
