"""Checks the rows of a statistic for what may bias it. Each cause gets one message, which gives the cure."""

import collections
import itertools
import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import duckdb
import numpy as np
import pyarrow as pa

from ...schema.errors import Error, NotFound, listing, warn
from ...schema.layout import lacks_rewards
from ...schema.storage.snapshot import Snapshot
from ..logs.column_names import LOG_FILE
from ..sql.engine import sql_errors
from ..sql.origins import runs_behind
from ..sql.outcomes import OUTCOME_COLUMNS, is_from_outcomes, is_outcome
from .episode_biases import RETURNS, Groups, episode_biases
from .groups import (
    Names,
    aggregate_by,
    column_sql,
    group_indices,
    grouped_values,
    is_integer_type,
    names_of,
    relation_of,
    training_run_columns,
)
from .log_biases import log_biases
from .repeats import Chosen, count_copies
from .results import MOST_NAMED, Bias, first_few, what_is_resampled
from .samples import Samples


class CheckedRows(NamedTuple):
    relation: duckdb.DuckDBPyRelation  # The rows that count.
    note: str  # Sentences to add to the result's.
    copies: dict[str, int]  # By a group's description, how many of its episodes are copies, if any are.


class CheckedGroups(NamedTuple):
    keys: pa.Table
    samples: Samples
    resampled: str  # What counts as one value.
    note: str


def checked_groups(rows: Any, value: str, by: list[str], unit: Names, alike: list[str] | None = None) -> CheckedGroups:
    """The `grouped_values` of the `checked_rows`. An episode's copies count once toward an interval.

    In logs, the rows of one training run are not independent, so a `unit` of None stands for the runs.
    """
    rows = relation_of(rows)
    if unit is None and LOG_FILE in rows.columns:
        with sql_errors():
            unit = training_run_columns(rows, by)
    relation, note, copies = checked_rows(rows, value, by, unit, alike)
    keys, samples = grouped_values(relation, value, by, unit)
    if copies and not unit:
        repeated = [copies.get(group, 0) for group in _describe(keys, by)]
        samples = replace(samples, counts=samples.sizes - repeated)
    return CheckedGroups(keys, samples, what_is_resampled(relation, unit), note)


def checked_rows(rows: Any, value: str, by: list[str], unit: Names, alike: list[str] | None = None) -> CheckedRows:
    """The rows that count for `value`. Warns of what may bias it.

    Rows that agree in the columns `alike`, by default `by`, should share an environment and its settings. What
    the rows do not show is looked up by `run_id` and `episode`, in the runs behind them.
    """
    relation, alike = relation_of(rows), by if alike is None else alike
    columns = {name.lower(): type_ for name, type_ in zip(relation.columns, relation.types, strict=True)}
    found: list[Bias] = []
    copies: dict[str, int] = {}
    with sql_errors():
        runs = runs_behind(relation)
        relation, note = _rows_with_value(relation, value, by, runs)
        if LOG_FILE in columns:
            found += log_biases(relation, by, names_of(unit), alike)
        # Environments that the user has told apart may differ, and the runs of each should still agree.
        apart = "env" in {str(name).lower() for name in (*by, *names_of(unit))} - {str(name).lower() for name in alike}
        found += _mixed_environments(relation, value, [*alike, "env"] if apart else alike, runs)
        if "run_id" in columns and "episode" in columns and is_integer_type(columns["episode"]):
            groups = _chosen_episodes(relation, by, runs)
            copies = {group: count for group, parts in groups.items() if not unit and (count := count_copies(parts))}
            found += episode_biases(groups, value.lower(), copies)
    for bias in found:
        if bias.message:
            warn(bias.message)
    note += f" Mind that {'; '.join(bias.brief for bias in found)}." if found else ""
    return CheckedRows(relation, note, copies)


def _rows_with_value(
    relation: duckdb.DuckDBPyRelation, value: str, by: list[str], runs: Mapping[str, Snapshot]
) -> tuple[duckdb.DuckDBPyRelation, str]:
    """Leave out the rows where NULL means that nothing was reported: no outcome, no rewards, or a gap in a log."""
    try:
        column = column_sql(relation, value)
    except NotFound as error:
        if is_outcome(value, runs.values()):
            raise NotFound(f'{error} A database has it in the table outcomes: db.sql("from outcomes").') from None
        raise
    if LOG_FILE in relation.columns:
        return _logged_rows(relation, column, value), ""
    without_rewards = value.lower() in (*RETURNS, "reward") and _may_lack_rewards(relation, column, runs)
    if not without_rewards and not is_from_outcomes(relation, value):
        return relation, ""
    groups = aggregate_by(relation, by, f"count(*) AS total, count({column}) AS known")
    total, known = (groups[name].to_numpy() for name in ("total", "known"))
    if (total == known).all():
        return relation, ""
    if without_rewards and not known.any():
        raise Error(f"these episodes have no rewards, so none has a {value}. Measure length, or success in outcomes.")
    if not known.any() and value.lower() not in OUTCOME_COLUMNS:
        raise Error(f"none of these episodes has the annotation {value}. Choose others, or annotate them.")
    if not known.any():
        field = "info.episode.r" if value.lower() == "reported_return" else "info.success or info.is_success"
        raise Error(f"no row has a value of {value}. It comes from {field}, which the environment must give.")
    note = f" Only the {known.sum():,} of the {total.sum():,} rows that have a value of {value} count."
    if without_rewards:
        lacking = list(itertools.compress(_describe(groups, by), known < total))
        warn(f"{(total - known).sum():,} rows of {first_few(lacking)} have no rewards, so the result leaves them out.")
    elif empty := list(itertools.compress(_describe(groups, by), known == 0)):
        warn(f"no row of {first_few(empty)} has a value of {value}, so the result leaves that out.")
    return relation.filter(f"{column} IS NOT NULL"), note


def _may_lack_rewards(relation: duckdb.DuckDBPyRelation, column: str, runs: Mapping[str, Snapshot]) -> bool:
    """Whether a NULL return is that of an episode without rewards. Elsewhere it is a fault, and gives NaN."""
    if not (lacking := [run for run in runs.values() if lacks_rewards(run.finished.rows).any()]):
        return False  # Which saves a pass over the rows.
    if re.search(r"\b(episodes|agent_episodes|outcomes|steps)\b", relation.sql_query(), re.IGNORECASE):
        return True
    if not (names := [name for name in ("run_id", "run") if name in relation.columns]):
        return False
    missing = {name for (name,) in relation.filter(f"{column} IS NULL").project(names[0]).distinct().fetchall()}
    return any(missing & {run.id, run.label["name"]} for run in lacking)


def _logged_rows(relation: duckdb.DuckDBPyRelation, column: str, value: str) -> duckdb.DuckDBPyRelation:
    counts = relation.aggregate(f"{LOG_FILE}, count({column})", LOG_FILE).order("ALL").fetchall()
    if lacking := [str(file) for file, count in counts if not count]:
        if len(lacking) == len(counts):
            raise Error(f"no row of {first_few(lacking)} has a value of {value}. Name another column, or other rows.")
        warn(f"no row of {first_few(lacking)} has a value of {value}, so the result leaves that out.")
    return relation.filter(f"{column} IS NOT NULL")


def _describe(table: pa.Table, by: list[str]) -> list[str]:
    """`describe_group` of each row of a result of `aggregate_by`."""
    cells = [[f"{name} {cell!r}" for cell in table.column(at).to_pylist()] for at, name in enumerate(by)]
    return list(map(", ".join, zip(*cells, strict=True))) if by else ["the table"] * max(1, len(table))


def _mixed_environments(
    relation: duckdb.DuckDBPyRelation, value: str, alike: list[str], known: Mapping[str, Snapshot]
) -> Iterator[Bias]:
    """Look for rows that are averaged or compared although their environments, or their settings, differ."""
    present = [name for name in ("env", "run_id") if name in map(str.lower, relation.columns)]
    if not present:
        return
    table = aggregate_by(relation, alike, "count(*)", *(f"{name}::VARCHAR" for name in present))
    cells = {name: table.column(len(alike) + offset).to_pylist() for offset, name in enumerate(present)}
    keys = ["env_kwargs", "wrappers", "max_steps", "reset_options"]
    keys += ["gamma"] if value.lower() == "discounted_return" else []
    environments, settings, labels = [], [], _describe(table, alike)
    for positions in group_indices(table, table.column_names[: len(alike)]) if len(table) else []:
        runs = [known.get(cells["run_id"][position]) for position in positions] if "run_id" in cells else []
        # Written and imported runs may not say what their environment was.
        described: list[Mapping[str, Any]] = [run.description for run in runs if run and run.description["env"]]
        names = [cells["env"][p] for p in positions] if "env" in cells else [each["env"] for each in described]
        group = labels[positions[0]] if alike else "the rows"
        if len(names := sorted(set(filter(None, names)))) > 1:
            environments.append(f"{group} ({listing(names, MOST_NAMED)})")
        elif differing := [
            key for key in keys if any(setting_of(d, key) != setting_of(described[0], key) for d in described)
        ]:
            settings.append(f"{group} ({', '.join(differing)})")
    if environments:
        yield Bias(
            "the rows span environments",
            f"different environments are averaged or compared in {first_few(environments)}. Choose runs of one, group "
            "by env, or make it the task.",
        )
    if settings:
        yield Bias(
            "the runs differ in their settings",
            f"runs with different settings are averaged or compared in {first_few(settings)}. Unless that is the "
            "experiment, choose runs that agree: `rollbook show` gives each one's settings.",
        )


def setting_of(description: Mapping[str, Any], key: str) -> object:
    """One setting of a run, without what only concerns rendering."""
    if key == "env_kwargs":
        return {name: repr(value) for name, value in description[key].items() if name != "render_mode"}
    if key == "reset_options":  # As text, since a NaN equals nothing.
        return json.dumps(description.get(key) or None, sort_keys=True)
    return description[key]


def _chosen_episodes(relation: duckdb.DuckDBPyRelation, by: list[str], runs: Mapping[str, Snapshot]) -> Groups:
    """The finished episodes that each group's rows come from, as far as their runs are known."""
    name = "min(run::VARCHAR)" if "run" in map(str.lower, relation.columns) else "NULL"
    table = aggregate_by(
        relation, by, f"{name} AS name, list(try_cast(episode AS BIGINT)) AS numbers", "run_id::VARCHAR"
    )
    lists, groups = table["numbers"].combine_chunks(), collections.defaultdict(list)
    numbers, ends = lists.flatten().fill_null(-1).to_numpy(), lists.offsets.to_pylist()
    for group, run_id, run_name, start, stop in zip(
        _describe(table, by), *(table.column(len(by) + at).to_pylist() for at in (0, 1)), ends, ends[1:], strict=False
    ):
        if run := runs.get(run_id):
            positions = run.positions(numbers[start:stop])
            if stop - start > 1:  # Rows of steps or of agents repeat their episodes.
                positions.sort()
                positions = positions[np.diff(positions, prepend=-1) > 0]
            if len(positions) and positions[0] >= 0:
                groups[group].append(Chosen(run, run_name or run.label["name"], positions))
    return groups
