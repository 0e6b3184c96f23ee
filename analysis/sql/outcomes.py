"""What an environment's info says about each episode: whether it succeeded, and the environment's own return.

Only those few fields are read from the shards.
"""

import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import duckdb
import numpy as np
from numpy.typing import NDArray

from ...schema.layout import Node
from ...schema.read import decode
from ...schema.read.shard import ShardRows
from ...schema.storage.snapshot import Snapshot, cached_per_run, group_by_layout
from .annotations import annotation_names
from .origins import runs_behind
from .types import quoted

OUTCOME_COLUMNS = ("success", "success_once", "reported_return")
_SETTINGS = ("env_kwargs", "wrappers", "policy_options", "versions", "parent")


class Outcomes(NamedTuple):
    """The outcomes of a run's finished episodes."""

    values: NDArray[np.float64]  # [episodes, OUTCOME_COLUMNS], with 0 and 1 for false and true.
    known: NDArray[np.bool_]  # The same shape.
    problems: set[str]  # Of each field that was passed over somewhere, what it failed to be.


class _Numbers(NamedTuple):
    """A field of info on each step."""

    sums: NDArray[np.float64]  # The sum of the step's numbers.
    sizes: NDArray[np.int64]  # How many numbers: 0 where the field is absent, and -1 where it holds something else.


def named_columns(runs: Sequence[Snapshot], *clauses: str | None) -> list[str]:
    """The outcomes, annotations and settings that these parts of a query name."""
    text = re.sub(r"(?s)'[^']*'|--[^\n]*|/\*.*?\*/", " ", "\n".join(filter(None, clauses))).lower()
    words = set(re.findall(r"(?<!tags\.)(?<!info\.)\b\w+", text))
    built_in = [name for name in (*OUTCOME_COLUMNS, *_SETTINGS) if name in words]
    return list(dict.fromkeys([*built_in, *annotation_names(runs, words)]))


def joined_with(table: str, columns: Sequence[str]) -> str:
    """SQL for `episodes` or `agent_episodes` with `named_columns` too. With none, it needs the index and no shard."""
    if outcomes := [name for name in columns if name not in _SETTINGS]:
        own = ", ".join(map(quoted, dict.fromkeys(["run_id", "episode", *OUTCOME_COLUMNS, *outcomes])))
        joined = f"(FROM {table} JOIN (SELECT {own} FROM outcomes) USING (run_id, episode))"
        table = "outcomes" if table == "episodes" else joined
    return f"(FROM {table} JOIN settings USING (run_id, run))" if len(outcomes) < len(columns) else table


def is_outcome(name: str, runs: Iterable[Snapshot]) -> bool:
    """Whether `outcomes` adds a column of this name: one that is the whole episode's, and NULL if not given."""
    annotations = (own.lower() for run in runs for own in run.notes.annotations)
    return name.lower() in OUTCOME_COLUMNS or name.lower() in annotations


def is_from_outcomes(relation: duckdb.DuckDBPyRelation, name: str) -> bool:
    """Whether a relation's column is such a one. A user's own table may have a column named success too."""
    has_all = set(map(str.lower, relation.columns)) >= set(OUTCOME_COLUMNS)
    reads_table = has_all or re.search(r"\boutcomes\b", relation.sql_query(), re.IGNORECASE)
    return bool(reads_table) and is_outcome(name, runs_behind(relation).values())


@cached_per_run
def outcomes_of(run: Snapshot) -> Outcomes:
    """With several agents, an episode succeeds if all that say so do, and their returns are summed if all have one."""
    shape = len(run.numbers), len(OUTCOME_COLUMNS)
    outcomes = Outcomes(np.zeros(shape), np.zeros(shape, bool), set())
    for group in group_by_layout([run.finished.places]):
        rows = run.rows_at(run.finished.places[group])
        if agents := [_agent_outcomes(rows, agent, outcomes.problems) for agent in rows.layout.agents]:
            values, known = np.array([each.values for each in agents]), np.array([each.known for each in agents])
            outcomes.values[group, :2] = ((values == 1) | ~known)[..., :2].all(axis=0)
            outcomes.known[group, :2] = known[..., :2].any(axis=0)
            outcomes.values[group, 2] = values[..., 2].sum(axis=0)
            outcomes.known[group, 2] = known[..., 2].all(axis=0)
    return outcomes


def _agent_outcomes(rows: ShardRows, agent: str, problems: set[str]) -> Outcomes:
    """One agent's outcomes in episodes of one layout. Adds to `problems`."""
    shape = len(rows.episodes), len(OUTCOME_COLUMNS)
    outcomes = Outcomes(np.zeros(shape), np.zeros(shape, bool), problems)
    info = rows.layout.agents[agent].get("info")
    nodes = {path: info and decode.select(info, path) for path in ("success", "is_success", "episode.r")}
    if not any(nodes.values()):
        return outcomes
    lengths = (rows.tracks(agent) if agent else rows.episodes)["length"]
    played, steps = np.flatnonzero(lengths), int(lengths.sum())
    last = np.cumsum(lengths)[played] - 1
    first = last + 1 - lengths[played]
    success, is_success, returns = (_numbers(node, rows, steps) for node in nodes.values())

    flags, sizes = np.where(success.sizes != 0, success, is_success)
    valid = (sizes == 1) & ((flags == 0) | (flags == 1))
    invalid = (sizes != 0) & ~valid
    if invalid.any():
        problems.add("info.success or info.is_success is not true, false, 1 or 0")
    once, any_valid, any_invalid = np.logical_or.reduceat([valid & (flags == 1), valid, invalid], first, axis=1)
    if (returns.sizes[last] < 0).any():
        problems.add("info.episode.r is not a number")
    outcomes.values[played] = np.column_stack([flags[last], once, returns.sums[last]])
    outcomes.known[played] = np.column_stack([valid[last], once | (any_valid & ~any_invalid), returns.sizes[last] > 0])
    return outcomes


def _numbers(node: Node | None, rows: ShardRows, count: int) -> _Numbers:
    """The first `count` rows of a field, or of one that does not exist."""
    numbers = _Numbers(np.zeros(count), np.zeros(count, np.int64))
    if node is None or node.kind == "absent" or not count:
        return numbers
    if node.kind == "whole":
        return _numbers(node.children[0], rows, count)
    if node.kind == "choice":
        for member, chosen, _, stop in decode.members_of(node, rows, 0, count):
            numbers.sums[chosen], numbers.sizes[chosen] = _numbers(member, rows, stop)
    elif node.kind == "array" and (values := decode.values_of(node, rows, 0, count)).dtype.kind != "c":
        numbers.sums[:] = values.sum(axis=tuple(range(1, values.ndim)), dtype=np.float64)
        numbers.sizes[:] = values[0].size
    else:
        numbers.sizes[:] = -1
    return numbers
