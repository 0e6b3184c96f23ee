"""SQL on ten million steps, against DuckDB on the same rows in one Parquet file, and on irregular data."""

import random
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import duckdb
import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from gymnasium.spaces import Discrete
from pettingzoo import ParallelEnv

import rollbook

from .folders import size_of, temporary_folder
from .timing import Row, time_interleaved

RUNS, LENGTH = 100, 500
QUERIES = {
    "a group-by": "select run, action, avg(reward), avg(value) from steps group by all order by all",
    "a function of a list": "select count(*) from steps where observation[3] > 1 and probs[1] > 0.9",
    "one episode": "select t, observation, probs from steps where run = 'run 0' and episode = 1 order by t",
    "a join to three episodes": "select avg(value) from steps join (values ('run 0', 1), ('run 1', 0), ('run 7', 1)) "
    "chosen(run, episode) using (run, episode)",
}


def write_runs(db: rollbook.Database, runs: int, episodes: int, length: int = LENGTH) -> None:
    """Write steps like CartPole's, with a policy's probabilities and value. Each run is one shard."""
    rng = np.random.default_rng(0)
    for run in range(runs):
        with db.writer(f"run {run}") as writer:
            for _ in range(episodes):
                left = rng.random(length, np.float32)
                outputs = {"probs": np.stack([left, 1 - left], 1), "value": rng.random(length, np.float32)}
                observations = rng.standard_normal((length + 1, 4), np.float32)
                actions, rewards = rng.integers(2, size=length), rng.random(length)
                writer.add_episode(observations, actions, rewards, terminated=True, truncated=False, **outputs)


def convert_by_hand(db: rollbook.Database, path: Path) -> None:
    """Read every shard with h5py, and write the rows of `steps` with Arrow. It assumes the data of `write_runs`."""

    def lists(rows: np.ndarray) -> pa.Array:
        return pa.ListArray.from_arrays(np.arange(0, rows.size + 1, rows.shape[1], np.int32), rows.ravel())

    writer = None
    for run in db.runs():
        [shard] = db.path.glob(f"runs/{run.id}/episodes-*.h5")
        with h5py.File(shard, locking=False) as file:
            data = {name: dataset[()] for name, dataset in file["data"].items()}
        episode, t = np.divmod(np.arange(len(data["reward"])), LENGTH)
        observations = data["observation"].reshape(-1, LENGTH + 1, 4)
        table = pa.table(
            {"run": pa.repeat(run.name, len(t)), "episode": episode, "t": t}
            | {
                "observation": lists(observations[:, :-1].reshape(-1, 4)),
                "next_observation": lists(observations[:, 1:].reshape(-1, 4)),
            }
            | {"terminated": t == LENGTH - 1, "truncated": t < 0, "probs": lists(data["probs"])}
            | {name: data[name] for name in ("action", "reward", "value")}
        )
        writer = writer or pq.ParquetWriter(path, table.schema, use_dictionary=["run", "episode", "t", "action"])
        writer.write_table(table)
    writer.close()


def first_query_seconds(db: rollbook.Database, run: str) -> float:
    db.close()  # It keeps the types that it has found, and an open shard the layouts that it has parsed.
    start = time.perf_counter()
    db.sql("select count(info) from steps", runs=run).fetchall()
    return time.perf_counter() - start


def write_infos(db: rollbook.Database, name: str, episodes: int, info: Callable[[int], dict[str, float]]) -> None:
    """Write episodes of 30 steps. `info` gives a step's info from its episode's number."""
    with db.writer(name, flush_every=3600) as writer:
        for episode in range(episodes):
            infos = [info(episode) for _ in range(30)]
            writer.add_episode(np.zeros(31), np.zeros(30), np.ones(30), terminated=True, truncated=False, info=infos)


class Crowd(ParallelEnv):
    """Agents that each take ten steps."""

    def __init__(self, agents: int) -> None:
        self.possible_agents, self.metadata = [f"agent {number}" for number in range(agents)], {}

    def observation_space(self, agent: str) -> Discrete:
        return Discrete(11)

    action_space = observation_space

    def reset(self, seed: int | None = None, options: Any = None) -> Any:
        self.agents, self.t = list(self.possible_agents), 0
        return dict.fromkeys(self.agents, 0), {agent: {} for agent in self.agents}

    def step(self, actions: Any) -> Any:
        self.t += 1
        result = tuple(dict.fromkeys(self.agents, value) for value in (self.t, 1.0, self.t == 10, False, {}))
        self.agents = self.agents if self.t < 10 else []
        return result


def measure_irregular_data(scale: float) -> Iterator[Row]:
    few, rng = max(2, round(100 * scale)), random.Random(0)
    many, keys = 10 * few, [f"key{number}" for number in range(12)]
    with temporary_folder() as folder, rollbook.open(folder / "lab") as db:
        write_infos(db, "dense", many, lambda _: dict.fromkeys(keys, 1.0))
        write_infos(db, "sparse", many, lambda _: {key: 1.0 for key in keys if rng.random() < 0.03})
        for name, size in {"few": few, "many": many}.items():
            write_infos(db, f"{name} keys", size, lambda episode: {f"key{episode}": 1.0})
            db.record(Crowd(size), lambda observation: 0, name=f"{name} agents")
        for description, target, names in (
            (f"{many:,} episodes with 12 info keys on 3% of steps, against on all", 3, ("sparse", "dense")),
            (f"a new info key in each of {many:,} episodes, against {few:,}", 15, ("many keys", "few keys")),
            (f"an episode of {many:,} agents, against {few:,}", 15, ("many agents", "few agents")),
        ):
            timings = time_interleaved({name: partial(first_query_seconds, db, name) for name in names}, 3)
            detail = " against ".join(f"{timings.median(name):.2f}" for name in names) + " s"
            yield Row(f"first query on {description}", timings.ratio(*names), target, True, detail)


def measure_wide_steps(scale: float) -> Iterator[Row]:
    """One narrow column, and one episode, among observations that are much larger."""
    rng, episodes = np.random.default_rng(0), max(2, round(425 * scale))
    with temporary_folder() as folder, rollbook.open(folder / "lab") as db, rollbook.open(folder / "alone") as alone:
        for each, count in ((db, episodes), (alone, 1)):
            with each.writer("robot") as writer:
                for _ in range(count):
                    columns = rng.random((1001, 235), np.float32), rng.random((1000, 12), np.float32), rng.random(1000)
                    writer.add_episode(*columns, terminated=False, truncated=True)
        size = size_of(db.path)

        def afresh(each: rollbook.Database, work: Callable[[rollbook.Database], Any]) -> None:
            each.close()
            work(each)

        candidates = {
            "sql": partial(afresh, db, lambda db: db.sql("select avg(reward) from steps").fetchall()),
            "read": partial(afresh, db, lambda db: db.run("robot").read("reward").mean()),
        }
        sql, read = map(time_interleaved(candidates).median, candidates)
        detail = f"{sql:.3f} against {read:.3f} s, and {(size_of(db.path) - size) / 1e6:.1f} MB more on disk"
        description = f"first avg(reward) on {size / 1e6:,.0f} MB of steps: time beyond run.read, against 0.3 s"
        yield Row(description, (sql - read) / 0.3, 1, True, detail)
        export = partial(
            rollbook.Database.export, path=folder / "one.parquet", format="parquet", limit=1, overwrite=True
        )
        timings = time_interleaved({"among": partial(afresh, db, export), "alone": partial(afresh, alone, export)})
        detail = f"{timings.median('among'):.3f} against {timings.median('alone'):.3f} s"
        description = "Parquet export of one of those episodes: time against a database of only that one"
        yield Row(description, timings.ratio("among", "alone"), 1.5, True, detail)


def measure(scale: float) -> Iterator[Row]:
    yield from measure_wide_steps(scale)
    yield from measure_irregular_data(scale)
    episodes = max(2, round(200 * scale))
    with temporary_folder() as folder, rollbook.open(folder / "lab") as db, duckdb.connect() as duckdb_connection:
        write_runs(db, RUNS, episodes)
        steps, file = f"{RUNS * episodes * LENGTH:,} steps", folder / "steps.parquet"

        def ours(query: str) -> Any:
            return db.sql(query).fetchall()

        def theirs(query: str) -> Any:
            return duckdb_connection.sql(query.replace("from steps", f"from '{file}'")).fetchall()

        def first_query(query: str = QUERIES["a group-by"]) -> None:
            db.close()
            ours(query)

        timings = time_interleaved(
            {"ours": first_query, "theirs": lambda: (convert_by_hand(db, file), theirs(QUERIES["a group-by"]))}, 3
        )
        detail = f"{timings.median('ours'):.1f} against {timings.median('theirs'):.1f} s"
        description = f"first query on {steps}: time against h5py, Arrow and DuckDB by hand"
        yield Row(description, timings.ratio("ours", "theirs"), 0.5, True, detail)

        for name, query in QUERIES.items():
            np.testing.assert_allclose(*([row[-1] for row in side(query)] for side in (ours, theirs)), rtol=1e-9)
            timings = time_interleaved({"ours": partial(ours, query), "theirs": partial(theirs, query)}, 7)
            detail = f"{1000 * timings.median('ours'):.0f} against {1000 * timings.median('theirs'):.0f} ms"
            description = f"SQL on those, {name}: time against one Parquet file"
            yield Row(description, timings.ratio("ours", "theirs"), 2, True, detail)
