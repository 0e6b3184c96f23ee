"""Checks the rows of a statistic for what may bias it. Each cause gets one message, which gives the cure."""

import itertools
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from ...schema.errors import Error, NotFound, listing, warn
from ...schema.layout import lacks_rewards
from ...schema.storage.snapshot import Snapshot
from ..logs.column_names import LOG_FILE
from ..sql.engine import sql_errors
from ..sql.origins import runs_behind
from ..sql.outcomes import OUTCOME_COLUMNS, is_from_outcomes, is_outcome
from .columns import Names, Relation, aggregate_by, column_sql, is_integer_type, names_of, relation_of
from .episode_biases import RETURNS, chosen_episodes, count_copies, episode_biases
from .groups import check_finite, describe_groups, group_indices, grouped_values
from .log_biases import log_biases, training_run_columns
from .results import MOST_NAMED, Bias, Evidence, first_few, what_is_resampled
from .samples import Samples

TASK_SETTINGS = ("env", "env_kwargs", "wrappers", "max_steps")


class CheckedRows(NamedTuple):
    relation: Relation  # The rows that count.
    unit: list[str]
    evidence: Evidence
    copies: dict[str, int]  # By a group's description, how many of its episodes are copies, if any are.

    def groups(self, by: list[str]) -> tuple[pa.Table, Samples]:
        """The `grouped_values`, in which an episode's copies count once. Warns of values that are not finite."""
        keys, samples = grouped_values(self.relation, self.evidence.value, by, self.unit)
        if self.copies and not self.unit:
            repeated = [self.copies.get(group, 0) for group in describe_groups(keys, by)]
            samples = replace(samples, counts=samples.sizes - repeated)
        for position in np.flatnonzero(~samples.finite).tolist():
            check_finite(samples[position], self.evidence.value, describe_groups(keys.slice(position, 1), by)[0])
        return keys, samples


def checked_rows(rows: Any, value: str, by: list[str], unit: Names, alike: list[str] | None = None) -> CheckedRows:
    """The rows that count for `value`. Warns of what may bias it.

    In logs, the rows of one training run are not independent, so a `unit` of None stands for the runs.

    Rows that agree in the columns `alike`, by default `by`, should share an environment and its settings. What
    the rows do not show is looked up by `run_id` and `episode`, in the runs behind them.
    """
    relation, alike = relation_of(rows), by if alike is None else alike
    columns = {name.lower(): type_ for name, type_ in zip(relation.columns, relation.types, strict=True)}
    found: list[Bias] = []
    copies: dict[str, int] = {}
    with sql_errors():
        unit = training_run_columns(relation, by) if unit is None and LOG_FILE in columns else names_of(unit)
        runs = runs_behind(relation)
        relation, note = _rows_with_value(relation, value, by, runs)
        if LOG_FILE in columns:
            found += log_biases(relation, by, unit, alike)
        # Environments that the user has told apart may differ, and the runs of each should still agree.
        apart = "env" in {*map(str.lower, by + unit)} - {*map(str.lower, alike)}
        found += _mixed_environments(relation, value, [*alike, "env"] if apart else alike, runs)
        if "run_id" in columns and "episode" in columns and is_integer_type(columns["episode"]):
            groups = chosen_episodes(relation, by, runs)
            copies = {group: count for group, parts in groups.items() if not unit and (count := count_copies(parts))}
            found += episode_biases(groups, value.lower(), copies)
    for bias in found:
        if bias.message:
            warn(bias.message)
    note += f" Mind that {'; '.join(bias.brief for bias in found)}." if found else ""
    caption = "".join(f"; {bias.caption}" for bias in found if bias.caption)
    return CheckedRows(relation, unit, Evidence(value, what_is_resampled(relation, unit), note, caption), copies)


def _rows_with_value(
    relation: Relation, value: str, by: list[str], runs: Mapping[str, Snapshot]
) -> tuple[Relation, str]:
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
        lacking = list(itertools.compress(describe_groups(groups, by), known < total))
        warn(f"{(total - known).sum():,} rows of {first_few(lacking)} have no rewards, so the result leaves them out.")
    elif empty := list(itertools.compress(describe_groups(groups, by), known == 0)):
        warn(f"no row of {first_few(empty)} has a value of {value}, so the result leaves that out.")
    return relation.filter(f"{column} IS NOT NULL"), note


def _may_lack_rewards(relation: Relation, column: str, runs: Mapping[str, Snapshot]) -> bool:
    """Whether a NULL return is that of an episode without rewards. Elsewhere it is a fault, and gives NaN."""
    if not (lacking := [run for run in runs.values() if lacks_rewards(run.finished.rows).any()]):
        return False  # Which saves a pass over the rows.
    if re.search(r"\b(episodes|agent_episodes|outcomes|steps)\b", relation.sql_query(), re.IGNORECASE):
        return True
    if not (names := [name for name in ("run_id", "run") if name in relation.columns]):
        return False
    missing = {name for (name,) in relation.filter(f"{column} IS NULL").project(names[0]).distinct().fetchall()}
    return any(missing & {run.id, run.label["name"]} for run in lacking)


def _logged_rows(relation: Relation, column: str, value: str) -> Relation:
    counts = relation.aggregate(f"{LOG_FILE}, count({column})", LOG_FILE).order("ALL").fetchall()
    if lacking := [str(file) for file, count in counts if not count]:
        if len(lacking) == len(counts):
            raise Error(f"no row of {first_few(lacking)} has a value of {value}. Name another column, or other rows.")
        warn(f"no row of {first_few(lacking)} has a value of {value}, so the result leaves that out.")
    return relation.filter(f"{column} IS NOT NULL")


def _mixed_environments(
    relation: Relation, value: str, alike: list[str], known: Mapping[str, Snapshot]
) -> Iterator[Bias]:
    """Look for rows that are averaged or compared although their environments, or their settings, differ."""
    present = [name for name in ("env", "run_id") if name in map(str.lower, relation.columns)]
    if not present:
        return
    table = aggregate_by(relation, alike, "count(*)", *(f"{name}::VARCHAR" for name in present))
    cells = {name: table.column(len(alike) + offset).to_pylist() for offset, name in enumerate(present)}
    keys = [*TASK_SETTINGS[1:], "reset_options", *(["gamma"] if value.lower() == "discounted_return" else [])]
    environments, settings, labels = [], [], describe_groups(table, alike)
    for positions in group_indices(table, table.column_names[: len(alike)]) if len(table) else []:
        runs = [known.get(cells["run_id"][position]) for position in positions] if "run_id" in cells else []
        # Written and imported runs may not say what their environment was.
        described: list[Mapping[str, Any]] = [run.description for run in runs if run and run.description["env"]]
        names = [cells["env"][p] for p in positions] if "env" in cells else [each["env"] for each in described]
        group = labels[positions[0]] if alike else "the rows"
        if len(names := sorted(set(filter(None, names)))) > 1:
            environments.append(f"{group} ({listing(names, MOST_NAMED)})")
        elif differing := differing_settings(described, keys):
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


def differing_settings(descriptions: Sequence[Mapping[str, Any]], keys: Sequence[str]) -> list[str]:
    """Those of the `keys` in which the runs do not all agree."""
    return [key for key in keys if any(_setting(one, key) != _setting(descriptions[0], key) for one in descriptions)]


def _setting(description: Mapping[str, Any], key: str) -> object:
    """One setting of a run, without what only concerns rendering."""
    if key == "env_kwargs":
        return {name: repr(value) for name, value in description[key].items() if name != "render_mode"}
    if key == "reset_options":  # As text, since a NaN equals nothing.
        return json.dumps(description.get(key) or None, sort_keys=True)
    return description[key]
