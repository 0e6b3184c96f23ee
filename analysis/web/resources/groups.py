"""Sorts runs into the overview's rows and lines, and gives their episodes to the statistics under those names."""

import collections
import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import duckdb
import pyarrow as pa

from ....schema.runtime.terminal import printable
from ....schema.storage.snapshot import Snapshot
from ...exchange.rows import unmixed
from ...sql.arrow import from_python
from ...sql.engine import Engine


class Group(NamedTuple):
    """The runs of one environment that make one row, or one line."""

    env: str
    label: str
    key: str  # Names it in `rows_of`, and so in remarks. No other environment's group has the same.
    runs: list[Snapshot]


def by_label(runs: Sequence[Snapshot], labels: Mapping[str, str]) -> list[Group]:
    """`labels` is by run id. Environments come in the order of `runs`, and groups in that of `labels`."""
    envs = {run.id: (printable(run.description["env"] or "No environment named"), run) for run in runs}
    found: dict[str, dict[str, list[Snapshot]]] = {env: {} for env, _ in envs.values()}
    for run_id in filter(envs.__contains__, labels):
        env, run = envs[run_id]
        found[env].setdefault(labels[run_id], []).append(run)
    uses = collections.Counter(label for groups in found.values() for label in groups)
    return [
        Group(env, printable(label), printable(f"{label} in {env}" if uses[label] > 1 else label), members)
        for env, groups in found.items()
        for label, members in groups.items()
    ]


def tag_labels(runs: Sequence[Snapshot], tag: str) -> dict[str, str]:
    """A label for each run's id, in the order of the tag's values. Runs share one where SQL would group them."""
    given = [run.label["tags"].get(tag) for run in runs]
    stored = [unmixed(value) for value in from_python(given, tag).array.to_pylist()]

    def order(position: int) -> tuple[bool, bool, Any]:
        is_number = isinstance(value := stored[position], int | float)
        return value is None, not is_number, value if is_number else str(value)

    labels: dict[str, str] = {}
    for value, own in zip(stored, given, strict=True):
        labels.setdefault(repr(value), f"no {tag}" if own is None else f"{tag} = {json.dumps(own, ensure_ascii=False)}")
    return {runs[position].id: labels[repr(stored[position])] for position in sorted(range(len(runs)), key=order)}


def rows_of(engine: Engine, table: str, groups: Iterable[Group], column: str) -> duckdb.DuckDBPyRelation:
    """The groups' rows of a table of episodes, with each group's key in `column`."""
    keys = {run: group.key for group in groups for run in group.runs}
    if column == "run":
        return engine.query(f"FROM {table}", None, list(keys))
    labels = pa.table({"run_id": [run.id for run in keys], column: list(keys.values())})
    return engine.query(f"FROM {table} JOIN labels USING (run_id)", None, list(keys), {"labels": labels})


def checkpoint_step(run: Snapshot) -> int | None:
    """None for a run that is in no sweep."""
    return None if run.description["sweep"] is None else run.description["checkpoint_step"]


def one_checkpoint_each(runs: Sequence[Snapshot]) -> list[Snapshot]:
    """The runs that are in no sweep, and of each sweep the one nearest to where its environment's shortest sweep ends.

    Sweeps' last checkpoints would compare a long training with a short one.
    """
    sweeps: dict[tuple[str | None, str | None], dict[Snapshot, int]] = collections.defaultdict(dict)
    for run in runs:
        if (step := checkpoint_step(run)) is not None and len(run.numbers):
            sweeps[run.description["env"], run.description["sweep"]][run] = step
    ends: dict[str | None, list[int]] = collections.defaultdict(list)
    for (env, _), steps in sweeps.items():
        ends[env].append(max(steps.values()))
    chosen = set()
    for (env, _), steps in sweeps.items():
        end = min(ends[env])
        nearest = min(steps.values(), key=lambda step: (abs(step - end), step))
        chosen |= {run for run, step in steps.items() if step == nearest}
    return [run for run in runs if run in chosen or checkpoint_step(run) is None]
