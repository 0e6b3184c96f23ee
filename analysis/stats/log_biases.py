"""What may bias a statistic of training logs: rows are pooled that should stay apart."""

import itertools
from collections.abc import Iterator

import duckdb

from ..logs.column_names import LOG_FILE, RUN_NAMES, TASK_NAMES, is_step
from .groups import aggregate_by, column_sql, group_indices, run_candidates
from .results import Bias


def log_biases(relation: duckdb.DuckDBPyRelation, by: list[str], unit: list[str], alike: list[str]) -> Iterator[Bias]:
    """The arguments are those of `checked_rows`."""
    yield from _pooled_steps(relation, by, alike)
    yield from _pooled_files(relation, by + unit) if unit else _rows_as_repeats(relation, by)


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


def _pooled_files(relation: duckdb.DuckDBPyRelation, run: list[str]) -> Iterator[Bias]:
    """Look for logs that cover the same steps of one unit, as a run's training and evaluation do."""
    steps = list(filter(is_step, relation.columns))
    if not steps:
        return
    step = f"try_cast({column_sql(relation, steps[0])} AS DOUBLE)"
    keys = [name for name in run if not is_step(name)]
    keys += [name for name in relation.columns if name.lower() in ("task", "env")]
    table = aggregate_by(relation, keys, f"min({step}) AS low, max({step}) AS high", LOG_FILE)
    files, spans = table[LOG_FILE].to_pylist(), [table[name].to_numpy() for name in ("low", "high")]
    for positions in group_indices(table, table.column_names[: len(keys)]) if len(table) else []:
        logs = sorted((spans[0][p], spans[1][p], str(files[p])) for p in positions)
        for (_, end, first), (start, _, second) in itertools.pairwise(logs):
            if start <= end:
                yield Bias(
                    "different logs are averaged as one run",
                    f"{first} and {second} cover the same steps, and are averaged as one run. Use a pattern that "
                    "matches only one, or that has a field for what differs, and name that in by, task or unit.",
                )
                return


def _rows_as_repeats(relation: duckdb.DuckDBPyRelation, by: list[str]) -> Iterator[Bias]:
    """Look for groups of several training runs in which each row, and not each run, counts as a repeat."""
    if any(name.lower() in RUN_NAMES for name in by):
        return
    for name in run_candidates(relation, by)[:1]:
        counts = aggregate_by(relation, by, f"count(*) > count(DISTINCT {name}) AS repeated")
        if any(counts["repeated"].to_pylist()):
            yield Bias(
                "n counts rows, and not training runs",
                f"the rows of one training run count as independent, so n is too high. Pass unit={name!r}.",
            )
