"""The built-in SQL tables. To add one, write a function that builds it, and give it a row in `TABLES` at the end."""

import functools
import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from datetime import datetime
from typing import Any, Literal, TypeAlias

import duckdb
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from ...schema.errors import listing, warn
from ...schema.layout import EPISODE_ROW, TRACK_ROW, lacks_rewards
from ...schema.storage.catalog import Catalog
from ...schema.storage.notes import NOTE
from ...schema.storage.snapshot import Snapshot, joined
from .annotations import annotation_column, annotation_names
from .arrow import TypedArray, from_python
from .column_cache import ColumnCache
from .outcomes import OUTCOME_COLUMNS, outcomes_of
from .step_columns import NamedRun
from .types import NULL, FieldPath, SqlType, narrowed

TableColumns: TypeAlias = "dict[str, pa.Array | NDArray[Any] | TypedArray]"
_DescriptionKey = Literal["env", "policy", "sweep", "checkpoint", "checkpoint_step", "seed", "gamma"]


class TableSet:
    """The built-in tables on one DuckDB cursor, for one set of runs.

    A table is defined only on request, so that a query pays for none that it does not use.
    """

    def __init__(
        self, cursor: duckdb.DuckDBPyConnection, catalog: Catalog, cache: ColumnCache, named_runs: Sequence[NamedRun]
    ) -> None:
        self.cursor = cursor
        self.named_runs = named_runs
        self.runs = [run for run, _ in named_runs]
        self.undefined = set(TABLE_NAMES)
        self.column_types: dict[str, SqlType] = {}  # Of the columns whose type depends on what was recorded.
        self.reads_steps = False
        self._catalog, self._cache = catalog, cache

    def define(self, table: str) -> None:
        """Build a table of `TABLES`, and make it visible to the cursor."""
        self.undefined.remove(table)
        contents = TABLES[table](self)
        self.column_types |= {name: own.type for name, own in contents.items() if isinstance(own, TypedArray)}
        arrays = {name: own.array if isinstance(own, TypedArray) else own for name, own in contents.items()}
        self.cursor.register(table, pa.table(arrays))

    def step_types_for(self, query: str, texts: Collection[str]) -> list[dict[str, SqlType]]:
        """The types of `steps` to try for a query, in turn. `texts` are the strings in it and in its parameters.

        A query with `where run = 'a'` that does not bind to the types of all runs gets those of that run. Whether it
        really reads no other run shows only in the scan, which refuses values that do not fit.
        """
        from .steps import step_types  # Arrow's datasets are slow to import.

        words = {word.removeprefix("next_") for word in re.findall(r"\w+", query.lower())}
        whole = step_types(self.runs, words)
        named = [run for run, name in self.named_runs if name in texts or run.id in texts]
        if not named or not re.search(r"\brun(_id)?\"?\s*(=|in\b)", query, re.IGNORECASE):
            return [whole]
        own = {name.lower(): type_ for name, type_ in step_types(named, words).items()}
        unmixed, narrowest = (
            {name: narrowed(type_, own.get(name.lower(), NULL), only_mixed) for name, type_ in whole.items()}
            for only_mixed in (True, False)
        )
        tries = [whole, unmixed, narrowest]
        return [types for position, types in enumerate(tries) if types not in tries[:position]]

    def define_steps(self, types: dict[str, SqlType]) -> None:
        from .steps import Steps

        self.undefined.discard("steps")
        self.column_types |= types
        self.reads_steps, cursor = True, self.cursor
        # DuckDB takes a dataset for one row, and would hold all of it in memory for a join. The padding has no rows,
        # but makes the planner expect the true number.
        count = sum(int(run.finished.rows["length"].sum()) for run in self.runs)
        steps, none = (
            cursor.from_arrow(Steps(self._catalog, self._cache, runs, types)) for runs in (self.named_runs, [])
        )
        padding = cursor.sql(f"FROM range({count})").cross(none.set_alias("none")).project("none.*")
        cursor.register("steps", steps.union(padding))

    def fields(self) -> Iterator[tuple[FieldPath, SqlType]]:
        """Each of `column_types`, and every type nested in them."""
        for name, type_ in self.column_types.items():
            yield from type_.walk((name,))

    @functools.cached_property
    def run_columns(self) -> TableColumns:
        """The columns of the table `runs`. They are cached because the episode tables repeat some of them."""
        runs = self.runs

        def from_description(key: _DescriptionKey, arrow_type: pa.DataType) -> pa.Array:
            values = [run.description[key] for run in runs]
            # A lone surrogate, which UTF-8 forbids, becomes an escape sequence.
            encoded = [value.encode(errors="backslashreplace") if isinstance(value, str) else value for value in values]
            return pa.array(encoded, arrow_type)

        return {
            "run_id": pa.array([run.id for run in runs], pa.string()),
            "run": pa.array([name for _, name in self.named_runs], pa.string()),
            "env": from_description("env", pa.string()),
            "policy": from_description("policy", pa.string()),
            "sweep": from_description("sweep", pa.string()),
            "checkpoint": from_description("checkpoint", pa.string()),
            "checkpoint_step": from_description("checkpoint_step", pa.int64()),
            "seed": from_description("seed", pa.uint64()),
            "gamma": from_description("gamma", pa.float64()),
            "tags": from_python([run.label["tags"] for run in runs], "tags"),
            "episodes": pa.array([len(run.numbers) for run in runs], pa.int64()),
            "planned_episodes": pa.array([run.planned for run in runs], pa.int64()),
            "complete": pa.array([run.complete for run in runs], pa.bool_()),
            "steps": pa.array([run.finished.rows["length"].sum() for run in runs], pa.int64()),
            "created_at": pa.array(
                [datetime.fromisoformat(run.description["created_at"]) for run in runs],
                pa.timestamp("us", "UTC"),
            ),
        }


def _episodes(tables: TableSet) -> TableColumns:
    """A row for each finished episode."""
    return _episode_columns(tables, [run.finished.rows for run in tables.runs])


def _agent_episodes(tables: TableSet) -> TableColumns:
    """A row for each agent in each finished episode."""
    per_run = [agent_rows(run) for run in tables.runs]
    parts = [pa.array(names, pa.string()) if any(names) else pa.repeat("", len(names)) for _, names in per_run]
    agents = pa.concat_arrays([pa.array([], pa.string()), *parts])
    return _episode_columns(tables, [rows for rows, _ in per_run], agent=agents)


def _interrupted_episodes(tables: TableSet) -> TableColumns:
    """A row for each episode whose recording stopped before it ended."""
    return _episode_columns(tables, [run.interrupted.rows for run in tables.runs])


def _outcomes(tables: TableSet) -> TableColumns:
    """A row for each finished episode, with what the environment's info says of it, and its annotations."""
    per_run = [outcomes_of(run) for run in tables.runs]
    for problem in sorted({problem for outcomes in per_run for problem in outcomes.problems}):
        names = [name for (_, name), each in zip(tables.named_runs, per_run, strict=True) if problem in each.problems]
        warn(f"{problem} on some steps of {listing(names)}, so it is NULL in outcomes. Query it in the table steps.")
    none = np.empty((0, len(OUTCOME_COLUMNS)), bool)
    values = np.concatenate([none, *(outcomes.values for outcomes in per_run)], dtype=np.float64)
    known = np.concatenate([none, *(outcomes.known for outcomes in per_run)])
    columns = values[:, 0] == 1, values[:, 1] == 1, values[:, 2]
    found = _episodes(tables) | {
        name: pa.array(columns[i], mask=~known[:, i]) for i, name in enumerate(OUTCOME_COLUMNS)
    }
    found["has_scene"] = found.pop("has_scene")  # Released columns keep their places.
    for name in annotation_names(tables.runs):
        column = annotation_column(tables.runs, name)
        if name == "success":
            found[name] = pc.coalesce(column.array, found[name])
        else:
            found.setdefault(name, column)
    return found


def _settings(tables: TableSet) -> TableColumns:
    """A row for each run, with how its environment and its policy were set up."""
    descriptions: list[Mapping[str, Any]] = [run.description for run in tables.runs]

    def from_description(key: str) -> TypedArray:
        return from_python([_storable(description.get(key)) for description in descriptions], key)

    parent = pa.struct({"run_id": pa.string(), "episode": pa.int64(), "step": pa.int64()})
    return {
        "run_id": tables.run_columns["run_id"],
        "run": tables.run_columns["run"],
        "env_kwargs": from_description("env_kwargs"),
        "wrappers": from_description("wrappers"),
        "policy_options": from_python([_policy_options(run.description) for run in tables.runs], "policy_options"),
        "versions": from_description("versions"),
        "parent": pa.array([description.get("parent") for description in descriptions], parent),
    }


def _notes(tables: TableSet) -> TableColumns:
    """A row for each note on an episode or a step."""
    per_run = [run.notes.counted(NOTE) for run in tables.runs]
    run_positions = np.repeat(np.arange(len(per_run)), [len(own.episode) for own in per_run])
    episode, step, stamp = (
        np.concatenate([np.empty(0, np.int64), *(getattr(own, field) for own in per_run)])
        for field in ("episode", "step", "stamp")
    )
    return {
        **{name: tables.run_columns[name].take(run_positions) for name in ("run_id", "run")},
        "episode": episode,
        "step": pa.array(step, mask=step < 0),
        "text": pa.array([str(text) for own in per_run for text in own.values()], pa.string()),
        "created_at": pa.array(stamp, pa.timestamp("us", "UTC")),
    }


def _storable(setting: Any) -> Any:
    """A setting's JSON, with each integer of over 64 bits, such as the entropy of a NumPy seed, as text."""
    if isinstance(setting, dict):
        return {key: _storable(item) for key, item in setting.items()}
    if isinstance(setting, list):
        return [_storable(item) for item in setting]
    return str(setting) if isinstance(setting, int) and not -(2**63) <= setting < 2**64 else setting


def _policy_options(run: Mapping[str, Any]) -> dict[str, str | bool]:
    """Formats 1 and 2 have them only in the name of a `TorchPolicy` or `load_sb3`."""
    if "policy_options" in run:
        return run["policy_options"]
    call = re.fullmatch(r"(?:TorchPolicy|load_sb3)\(.*?((?:, \w+=[^,]*)+)\)", run["policy"] or "")
    options = re.findall(r", (\w+)=([^,]*)", call[1]) if call else []
    return {key: {"True": True, "False": False}.get(value, value) for key, value in options}


def _episode_columns(tables: TableSet, per_run: Sequence[NDArray[np.void]], **extra: pa.Array) -> TableColumns:
    """The columns of an episode table, from each run's array of EPISODE_ROW. `extra` columns follow `episode`."""
    flags = "terminated", "truncated", "has_frames", "has_scene"
    fields = "episode", "seed", "has_seed", "length", "total_reward", "discounted_return", *flags
    rows = {name: np.concatenate([np.empty(0, EPISODE_ROW[name]), *(own[name] for own in per_run)]) for name in fields}
    run_positions = np.repeat(np.arange(len(per_run), dtype=np.int32), [len(part) for part in per_run])
    no_rewards = lacks_rewards(rows)
    from_run = ("run_id", "run", "env", "sweep", "checkpoint_step", "tags")
    return {
        **{name: tables.run_columns[name].take(run_positions) for name in from_run},
        "episode": rows["episode"],
        **extra,
        "seed": pa.array(rows["seed"], mask=rows["has_seed"] == 0),
        "length": rows["length"],
        **{name: pa.array(rows[name], mask=no_rewards) for name in ("total_reward", "discounted_return")},
        "reward_per_step": pa.array(
            rows["total_reward"] / rows["length"].clip(1), mask=no_rewards | (rows["length"] == 0)
        ),
        **{name: rows[name] != 0 for name in flags},
    }


def agent_rows(run: Snapshot) -> tuple[NDArray[np.void], list[str]]:
    """An EPISODE_ROW for each agent in each finished episode, with that agent's own totals, and the agents' names."""
    rows, places = run.finished
    if not any(file.agents for file in run.files):
        return rows, [""] * len(rows)
    parts, names = [rows[:0]], []
    for number, file in enumerate(run.files):
        in_file = np.flatnonzero(places["file"] == number)
        row_of_episode = np.full(len(file.episodes), -1)  # Stays -1 for the file's episodes that are not in `rows`.
        row_of_episode[places["position"][in_file]] = in_file
        kept = np.flatnonzero(row_of_episode[file.owners] >= 0)
        parts.append(rows[row_of_episode[file.owners[kept]]])
        for field in TRACK_ROW.names or ():
            parts[-1][field] = file.tracks[field][kept]
        names += [file.agents[position] for position in kept]
    tracks = joined(parts)
    order = np.argsort(tracks["episode"], kind="stable")
    return tracks[order], [names[position] for position in order]


# Each table's name, in lower case, and the function that builds it. `steps` alone is read as a query runs.
TABLES: dict[str, Callable[[TableSet], TableColumns]] = {
    "runs": lambda tables: tables.run_columns,
    "episodes": _episodes,
    "agent_episodes": _agent_episodes,
    "interrupted_episodes": _interrupted_episodes,
    "outcomes": _outcomes,
    "settings": _settings,
    "notes": _notes,
}
TABLE_NAMES = (*list(TABLES)[:4], "steps", *list(TABLES)[4:])
# No table of the user's may take these names. Any other built-in table gives way to the user's own.
RESERVED_TABLES = ("runs", "episodes", "agent_episodes", "interrupted_episodes", "steps")
