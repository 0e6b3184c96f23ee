"""The kinds of table that `rollbook stats` prints. For each: which rows it takes, and which function computes it."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import TypedDict

import pyarrow as pa

from ...schema.arguments import whole_number
from ...schema.errors import Error
from ..logs.column_names import score_column
from ..sql.engine import sql_errors
from ..sql.outcomes import is_from_outcomes
from .aggregates import aggregate, performance_profile
from .columns import Relation, column_sql, has_named_agents, numeric_columns
from .comparisons import difference, paired_difference, probability_of_improvement
from .diagnostics import MEASURES, action_use, clusters_by_run
from .power import episodes_needed
from .predictors import predictors
from .results import read_metadata
from .sources import RecordedEpisodes, ScoreFiles, Source, require_episodes
from .summaries import summary


class BootstrapOptions(TypedDict, total=False):
    """The bootstrap's settings. One that is left out keeps the default of the function that is called."""

    confidence: float
    resamples: int
    seed: int
    interval: str


@dataclass(frozen=True)
class Options:
    """What the user asked for, named as the public functions' arguments are. None stands for the default."""

    value: str | None = None
    by: Sequence[str] | None = None
    unit: Sequence[str] | None = None
    task: str | None = None
    reference: pa.Table | None = None
    baseline: str | None = None
    thresholds: Sequence[float] | None = None
    count: int | None = None  # Of clusters, or of predictors.
    detect: float | None = None
    power: float = 0.8
    columns: Sequence[str] | None = None  # Of predictors.
    until: int = 0
    bins: int | None = None  # Of a curve.
    bootstrap: BootstrapOptions = field(default_factory=BootstrapOptions)


class GroupedRows(TypedDict):
    """The keyword arguments that every estimate and every figure of scores takes."""

    rows: Relation
    value: str
    by: list[str]
    unit: list[str] | None


def grouped_rows(
    source: Source,
    options: Options,
    *,
    x: str | None = None,
    default_value: str | None = None,
    default_by: str | None = None,
    default_unit: Sequence[str] = (),
) -> GroupedRows:
    """Read the source's rows, and fill in the columns that the user did not name. `x` is a curve's column."""
    value = (default_value or source.default_value) if options.value is None else options.value
    by = [name for name in options.by or [default_by or source.default_by] if name]  # --by "" makes a single group.
    unit = list(options.unit or default_unit)
    labels = [*by, *unit] if options.task is None else [*by, *unit, options.task]
    rows = source.rows([value] if x is None else [value, x], labels)
    if isinstance(source, ScoreFiles):
        if options.value is None and value not in map(str.lower, rows.columns):
            value = score_column(numeric_columns(rows))
    elif "agent" not in map(str.lower, labels) and has_named_agents(rows):
        if is_from_outcomes(rows, value) and not source.diagnose:  # It counts once for the episode.
            rows = rows.project("*, row_number() OVER (PARTITION BY run_id, episode ORDER BY agent) AS nth")
            rows = rows.filter("nth = 1")
        else:  # Different agents' returns are never pooled by default.
            by.append("agent")
    return {"rows": rows, "value": value, "by": by, "unit": unit or None}


def compute_table(kind: str, source: Source, options: Options) -> pa.Table:
    """The table for one value of `--kind`."""
    task, reference, baseline, bootstrap = options.task, options.reference, options.baseline, options.bootstrap
    confidence = bootstrap.get("confidence", 0.95)
    match kind:
        case "summary":
            return summary(**grouped_rows(source, options), **bootstrap)
        case "aggregate" if task is not None:
            return aggregate(**grouped_rows(source, options), task=task, reference=reference, **bootstrap)
        case "profile" if task is not None:
            rows, thresholds = grouped_rows(source, options), options.thresholds
            return performance_profile(**rows, task=task, reference=reference, thresholds=thresholds, **bootstrap)
        case "improvement":
            rows = grouped_rows(source, options)
            return probability_of_improvement(**rows, task=task, reference=reference, baseline=baseline, **bootstrap)
        case "paired":
            rows = grouped_rows(source, options, default_unit=["seed"])
            return paired_difference(**rows, baseline=baseline, **bootstrap)
        case "difference":
            return difference(**grouped_rows(source, options), baseline=baseline, confidence=confidence)
        case "needed" if options.detect is not None:
            rows, detect, power = grouped_rows(source, options), options.detect, options.power
            return episodes_needed(**rows, baseline=baseline, detect=detect, power=power, confidence=confidence)
        case "predictors":
            episodes, outcome = require_episodes(source, kind).episodes(), options.value or "success"
            seed = bootstrap.get("seed", 0)
            table = predictors(episodes, outcome, columns=options.columns, until=options.until, seed=seed)
            return table if options.count is None else table[: whole_number("count", options.count, 1)]
        case "diagnostics":
            return _summarise_diagnostics(replace(require_episodes(source, kind), diagnose=True), options)
        case "actions":
            table = action_use(require_episodes(source, kind).episodes())
        case "clusters":
            recorded, count = require_episodes(source, kind), 5 if options.count is None else options.count
            table = clusters_by_run(recorded.episodes(), recorded.diagnostic_options["column"] or "probs", count)
        case _:
            raise AssertionError(f"there is no table of kind {kind!r} for the task {task!r}")
    return table if any(table["agent"].to_pylist()) else table.drop_columns("agent")


def _summarise_diagnostics(source: RecordedEpisodes, options: Options) -> pa.Table:
    """A `summary` of each diagnostic, for the groups that have it in any episode."""
    wide = grouped_rows(source, options, default_value=MEASURES[0])  # Naming any one diagnostic computes them all.
    rows, by = wide["rows"], wide["by"]
    with sql_errors():
        [(total, *counts)] = rows.aggregate(", ".join(f"count({name})" for name in ("*", *MEASURES))).fetchall()
        if not (stored := list(itertools.compress(MEASURES, counts))):
            raise Error("these episodes store no probs, logits, mean and std, or value. Record or derive them.")
        measured = ", ".join(f"{{'measure': '{name}', 'amount': {name}}}" for name in stored)
        rows = rows.project(f"*, unnest([{measured}], recursive := true)")
        if any(0 < count < total for count in counts):
            partition = ", ".join(["measure", *(column_sql(rows, name) for name in by)])
            rows = rows.project(f"*, count(amount) OVER (PARTITION BY {partition}) AS stored").filter("stored > 0")
    table = summary(rows, "amount", by=[*by, "measure"], unit=wide["unit"], **options.bootstrap)
    note = read_metadata(table, "note").replace("amount", "Each episode's mean over its steps", 1)
    return table.replace_schema_metadata({"note": note})
