"""SQL on ten million steps, against DuckDB on the same rows in one Parquet file."""

import shutil
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import duckdb
import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import rollbook

from .peers import scratch
from .timing import Row, in_turns

RUNS, LENGTH = 100, 500
QUERIES = {
    "a group-by": "select run, action, avg(reward), avg(value) from steps group by all order by all",
    "a function of a list": "select count(*) from steps where observation[3] > 1 and probs[1] > 0.9",
    "one episode": "select t, observation, probs from steps where run = 'run 0' and episode = 1 order by t",
}


def make(db: rollbook.Database, runs: int, episodes: int, length: int = LENGTH) -> None:
    """Steps like CartPole's, with a policy's probabilities and value. Each run is one shard."""
    rng = np.random.default_rng(0)
    for run in range(runs):
        with db.writer(f"run {run}") as writer:
            for _ in range(episodes):
                left = rng.random(length, np.float32)
                outputs = {"probs": np.stack([left, 1 - left], 1), "value": rng.random(length, np.float32)}
                seen = rng.standard_normal((length + 1, 4), np.float32)
                actions, rewards = rng.integers(2, size=length), rng.random(length)
                writer.add_episode(seen, actions, rewards, terminated=True, truncated=False, **outputs)


def by_hand(db: rollbook.Database, path: Path) -> None:
    """Read every shard with h5py, and write the rows of `steps` with Arrow. It relies on what `make` wrote."""

    def lists(rows: np.ndarray) -> pa.Array:
        return pa.ListArray.from_arrays(np.arange(0, rows.size + 1, rows.shape[1], np.int32), rows.ravel())

    writer = None
    for run in db.runs():
        [shard] = db.path.glob(f"runs/{run.id}/episodes-*.h5")
        with h5py.File(shard, locking=False) as file:
            data = {name: dataset[()] for name, dataset in file["data"].items()}
        episode, t = np.divmod(np.arange(len(data["reward"])), LENGTH)
        seen = data["observation"].reshape(-1, LENGTH + 1, 4)
        table = pa.table(
            {"run": pa.repeat(run.name, len(t)), "episode": episode, "t": t}
            | {"observation": lists(seen[:, :-1].reshape(-1, 4)), "next_observation": lists(seen[:, 1:].reshape(-1, 4))}
            | {"terminated": t == LENGTH - 1, "truncated": t < 0, "probs": lists(data["probs"])}
            | {name: data[name] for name in ("action", "reward", "value")}
        )
        writer = writer or pq.ParquetWriter(path, table.schema, use_dictionary=["run", "episode", "t", "action"])
        writer.write_table(table)
    writer.close()


def measure(scale: float) -> Iterator[Row]:
    episodes = max(2, round(200 * scale))
    with scratch() as folder, rollbook.open(folder / "lab") as db, duckdb.connect() as plain:
        make(db, RUNS, episodes)
        steps, file = f"{RUNS * episodes * LENGTH:,} steps", folder / "steps.parquet"

        def ours(query: str) -> Any:
            return db.sql(query).fetchall()

        def theirs(query: str) -> Any:
            return plain.sql(query.replace("from steps", f"from '{file}'")).fetchall()

        def first(query: str = QUERIES["a group-by"]) -> None:
            shutil.rmtree(db.path / "cache", ignore_errors=True)
            ours(query)

        timings = in_turns({"ours": first, "theirs": lambda: (by_hand(db, file), theirs(QUERIES["a group-by"]))}, 3)
        detail = f"{timings.median('ours'):.1f} against {timings.median('theirs'):.1f} s"
        work = f"first query on {steps}: time against h5py, Arrow and DuckDB by hand"
        yield Row(work, timings.ratio("ours", "theirs"), 1.5, True, detail)

        for name, query in QUERIES.items():
            np.testing.assert_allclose(*([row[-1] for row in side(query)] for side in (ours, theirs)), rtol=1e-9)
            timings = in_turns({"ours": partial(ours, query), "theirs": partial(theirs, query)}, 7)
            detail = f"{1000 * timings.median('ours'):.0f} against {1000 * timings.median('theirs'):.0f} ms"
            work = f"SQL on those, {name}: time against one Parquet file"
            yield Row(work, timings.ratio("ours", "theirs"), 1.5, True, detail)
