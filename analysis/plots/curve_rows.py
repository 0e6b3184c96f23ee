"""Chooses the columns of a learning curve, and brings recorded runs and logs to the same columns."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import pyarrow as pa

from ...schema.errors import Error, warn
from ..logs.column_names import LOG_FILE, METHOD_NAMES, TASK_NAMES, is_score, is_step, score_column
from ..sql.engine import sql_errors
from ..stats.biases import checked_rows
from ..stats.columns import (
    Relation,
    any_row,
    check_units,
    column_sql,
    has_column,
    has_named_agents,
    is_numeric_type,
    numeric_columns,
    numeric_sql,
    relation_of,
    task_column,
)
from ..stats.log_biases import training_run_columns
from .step_axis import training_step_column

DEFAULT_VALUE, DEFAULT_X, DEFAULT_BY = "total_reward", "checkpoint_step", "sweep"


class CurveRows(NamedTuple):
    """The rows of a figure of curves, and the columns that play each part. `task` has one name or none."""

    rows: Relation
    value: str
    x: str
    by: list[str]
    unit: list[str]
    task: list[str]


def curve_rows(rows: Any, value: str, x: str, by: list[str], unit: list[str], task: str | None) -> CurveRows:
    """The rows that have an x, of one table or of a list of them. A default that a table lacks is looked for."""
    task_column(task)  # Checks it.
    if isinstance(rows, list | tuple) and not rows:
        raise Error("there are no rows to draw: the list of tables is empty.")
    with sql_errors():
        if isinstance(rows, list | tuple):
            return _combined([_as_one_of_several(relation_of(table), value, x, by, unit, task) for table in rows])
        return _with_defaults(relation_of(rows), value, x, by, unit, task)


def is_recorded(relation: Relation) -> bool:
    """Whether these are rows of a database, in which `seed` is an episode's and `run` a checkpoint's."""
    return {"run_id", "sweep"} <= set(relation.columns)


def with_training_runs(relation: Relation) -> tuple[Relation, list[str]]:
    """Recorded rows, and the unit that tells their training runs apart: the sweep, or a run that is in none."""
    if not any_row(relation, "sweep IS NULL"):
        return relation, ["sweep"]
    return relation.project('*, coalesce(sweep::VARCHAR, run_id) AS "training run"'), ["training run"]


def _first(relation: Relation, *names: str) -> list[str]:
    return [name for name in names if has_column(relation, name)][:1]


def _with_defaults(
    relation: Relation, value: str, x: str, by: list[str], unit: list[str], task: str | None
) -> CurveRows:
    if value == DEFAULT_VALUE and not has_column(relation, value):
        value = score_column(numeric_columns(relation))
    if (
        x == "branch_step" and DEFAULT_BY in by and has_column(relation, "run")
    ):  # Each run branches from its own episode.
        by = list(dict.fromkeys("run" if name == DEFAULT_BY else name for name in by))
    if by == [DEFAULT_BY] and not has_column(relation, DEFAULT_BY):
        by = _first(relation, *METHOD_NAMES) or by
    if x == DEFAULT_X and not has_column(relation, x):
        x = training_step_column(relation, [name for name in (*by, *unit, task) if name and has_column(relation, name)])
    if has_column(relation, LOG_FILE):
        if task is None:
            task = _default_task(relation, value, [*by, *unit])
        # Rows of other measurements need not have this x, and are no loss.
        logged = f"{column_sql(relation, value)} IS NOT NULL"
        if any_row(relation, logged):
            relation = relation.filter(f"{logged} OR {column_sql(relation, x)} IS NOT NULL")
        unit = unit or training_run_columns(relation, [*by, *([task] if task else [])])
    return CurveRows(_rows_with_x(relation, x), value, x, by, unit, [task] if task else [])


def _default_task(relation: Relation, value: str, used: Sequence[str]) -> str | None:
    """The column of logs that gives the panels, so that different tasks are not averaged. It is none of `used`."""

    def names_several(name: str) -> bool:
        """Whether the scores have several labels in this column. Numbers do not count: they may be sub-environments."""
        label = column_sql(relation, name)
        labels = relation.filter(f"{label} IS NOT NULL AND {column_sql(relation, value)} IS NOT NULL").project(label)
        return not is_numeric_type(labels.types[0]) and len(labels.distinct().limit(2).fetchall()) > 1

    tasks = (name for name in TASK_NAMES if has_column(relation, name) and (name == "task" or names_several(name)))
    task = next(tasks, None)
    return None if any(name.lower() == task for name in used) else task


def _rows_with_x(relation: Relation, x: str) -> Relation:
    has_x = f"isfinite({numeric_sql(relation, x)})"
    [(total, kept)] = relation.aggregate(f"count(*), count(*) FILTER ({has_x})").fetchall()
    if total and not kept:
        raise Error(f"no row has a value of {x}. Record a sweep, or name another column as x (--x), such as tags.step.")
    if kept < total:
        warn(f"{total - kept:,} of the {total:,} rows have no {x}, so they are not in the curve.")
    return relation.filter(has_x)


def _as_one_of_several(
    relation: Relation, value: str, x: str, by: list[str], unit: list[str], task: str | None
) -> CurveRows:
    """Choose a table's own column for each that was named as another table names it."""
    recorded = is_recorded(relation)
    # A return stands in only for a return, and environment steps only for a step.
    if recorded and not has_column(relation, value) and is_score(value) and "success" not in value.lower():
        value = DEFAULT_VALUE
    if recorded and not has_column(relation, x) and is_step(x):
        x = DEFAULT_X

    def own(name: str) -> list[str]:
        bare = name.removeprefix("tags.")
        return _first(relation, name, f"tags.{bare}", bare)

    if recorded and by in ([DEFAULT_BY], ["method"]):
        tagged = column_sql(relation, "tags.method") if has_column(relation, "tags.method") else "NULL"
        untagged = ", ".join(f"{name}::VARCHAR" for name in ("sweep", "run", "run_id") if has_column(relation, name))
        relation, by = relation.project(f"*, coalesce({tagged}::VARCHAR, {untagged}) AS method"), ["method"]
    elif by == [DEFAULT_BY]:
        by = _first(relation, DEFAULT_BY, *METHOD_NAMES) or by
    by = [(own(name) or [name])[0] for name in by]
    if recorded:
        if "agent" not in by and has_named_agents(relation):
            by.append("agent")  # Different agents' returns are never pooled by default.
        relation, unit = with_training_runs(relation)
    else:
        unit = [found for name in unit for found in own(name)] or training_run_columns(relation, by)
    if task:
        task = (own(task) or (_first(relation, *TASK_NAMES) if task.lower() in TASK_NAMES else []) or [task])[0]
    return _with_defaults(relation, value, x, by, unit, task)


def _combined(parts: Sequence[CurveRows]) -> CurveRows:
    """The parts as one table. Its value and x are named for all the columns that they come from."""
    tables, has_tasks = [], any(part.task for part in parts)
    for number, (relation, value, x, by, unit, task) in enumerate(parts):
        if has_tasks and not task and not (task := _first(relation, "tags.task", *TASK_NAMES)):
            raise Error('only some of the tables have tasks. Give the others a column for it, or pass task="".')
        relation = checked_rows(relation, value, [*task, *by, x], unit, alike=[*task, *by]).relation
        if not relation.limit(1).fetchall():
            raise Error(f"table {number + 1} of the {len(parts)} has no rows. Check the condition that chose them.")
        check_units(relation, unit)
        method, run, panel = (_label_sql(relation, names) for names in (by, unit, task))
        numbers = f"{column_sql(relation, x)}::DOUBLE, {numeric_sql(relation, value)}"
        tables.append(relation.project(f"{method}, '{number} ' || {run}, {panel}, {numbers}").to_arrow_table())
    x, value = (" or ".join(dict.fromkeys(names)) for names in zip(*((p.x, p.value) for p in parts), strict=True))
    table = pa.concat_tables(table.rename_columns(["method", "training run", "task", x, value]) for table in tables)
    return CurveRows(relation_of(table), value, x, ["method"], ["training run"], ["task"] if has_tasks else [])


def _label_sql(relation: Relation, names: Sequence[str]) -> str:
    cells = [f"nullif({column_sql(relation, name)}::VARCHAR, '')" for name in names]
    return f"concat_ws(', ', {', '.join(cells) or 'NULL'})"
