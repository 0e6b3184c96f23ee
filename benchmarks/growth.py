"""What ten times the data costs, in time and in memory."""

import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import rollbook

from . import queries
from .folders import size_of, temporary_folder
from .timing import Row, peak_megabytes, time_interleaved

SHARDS_IN_RUN, EPISODES_IN_SHARD = 100, 100
RECORD = """
import sys, rollbook
path, env, episodes, steps = sys.argv[1:]
options = {"frames": True, "env_kwargs": {"max_episode_steps": int(steps)}} if int(steps) else {}
rollbook.open(path).record(env, "random", episodes=int(episodes), seed=0, **options)
"""
QUERY = """
import sys, rollbook
rollbook.open(sys.argv[1]).sql("select action, avg(observation[1]), avg(value) from steps group by 1").fetchall()
"""
# Each job, and the largest acceptable ratio of its times.
JOBS: dict[str, tuple[Callable[[rollbook.Database], Any], float]] = {
    "open": (lambda db: None, 1.5),
    "find one episode by run and number": (lambda db: db.run("run 3")[77]["observation"], 1.5),
    "query one run's steps": (lambda db: db.sql("select sum(reward) from steps", runs="run 3").fetchall(), 1.5),
    "add a run": (lambda db: db.record("CartPole-v1", "random", progress=False), 1.5),
    "list every run": (lambda db: db.sql("from runs").fetchall(), 10),
    "find the worst of all episodes": (lambda db: db.episodes(order_by="total_reward", limit=1)[0]["action"], 10),
}


def measure(scale: float) -> Iterator[Row]:
    with temporary_folder() as folder:
        yield from measure_times(folder, max(1, round(EPISODES_IN_SHARD * scale)))
        yield measure_sweep(folder, max(1, round(150 * scale)))
        for description, few, many in (
            ("episodes of CartPole", ("CartPole-v1", 20_000 * scale, 0), ("CartPole-v1", 200_000 * scale, 0)),
            ("steps in an episode with frames", ("Pendulum-v1", 1, 500 * scale), ("Pendulum-v1", 1, 5000 * scale)),
        ):
            small, large = (peak_megabytes(RECORD, folder / "peak", env, *map(round, n)) for env, *n in (few, many))
            detail = f"{small:.0f} MB at {max(few[1:]):,.0f}, {large:.0f} MB at {max(many[1:]):,.0f}"
            yield Row(f"recording: peak memory at ten times the {description}", large / small, 1.25, True, detail)
        peaks, episodes = [], max(1, round(1000 * scale))
        for runs in (10, 100):
            with rollbook.open(folder / f"steps-{runs}") as db:
                queries.write_runs(db, runs, episodes)
            peaks.append(peak_megabytes(QUERY, db.path))
        steps, size = 100 * episodes * queries.LENGTH, size_of(db.path / "runs") / 2**20
        detail = f"{peaks[0]:.0f} MB at {steps // 10:,} steps, {peaks[1]:.0f} MB at {steps:,} ({size:,.0f} MB stored)"
        yield Row("first SQL query: peak memory at ten times the steps", peaks[1] / peaks[0], 1.25, True, detail)


def measure_sweep(folder: Path, few: int) -> Row:
    """Time `resume=True` on a finished sweep of `few` checkpoints, and on one of ten times as many."""

    def sweep(count: int) -> float:
        checkpoints = [folder / f"model_{step}.pt" for step in range(count)]
        start = time.perf_counter()
        with rollbook.open(folder / f"sweep-{count}") as db:
            db.sweep("CartPole-v1", lambda path: "random", checkpoints, name="curve", resume=True, progress=False)
        return time.perf_counter() - start

    for step in range(10 * few):
        (folder / f"model_{step}.pt").touch()
    jobs = {str(count): partial(sweep, count) for count in (few, 10 * few)}
    for job in jobs.values():
        job()
    timings = time_interleaved(jobs, 3)
    small, large = jobs
    detail = f"{timings.median(large):.2f} against {timings.median(small):.2f} s"
    description = f"resuming a sweep: time at {10 * few:,} checkpoints against a tenth"
    return Row(description, timings.ratio(large, small), 12, True, detail)


def measure_times(folder: Path, episodes_in_shard: int) -> Iterator[Row]:
    """Time each job on 10 runs and on 100. One that touches a single run should take no longer on 100.

    One that touches every run may take ten times as long.
    """
    for runs in (10, 100):
        with rollbook.open(folder / str(runs)) as db:
            for run in range(runs):
                with db.writer(f"run {run}") as writer:
                    for rewards in np.random.default_rng(run).random((SHARDS_IN_RUN, episodes_in_shard, 2)):
                        for reward in rewards:
                            writer.add_episode(np.arange(3), np.arange(2), reward, terminated=True, truncated=False)
                        _ = writer.run  # Reading `run` flushes the episodes so far as a shard.
            db.runs()

    def timed(job: Callable[[rollbook.Database], Any], path: Path) -> float:
        start = time.perf_counter()
        with rollbook.open(path) as db:
            job(db)
            return time.perf_counter() - start

    for name, (job, max_ratio) in JOBS.items():
        timings = time_interleaved({runs: partial(timed, job, folder / runs) for runs in ("10", "100")}, 7)
        detail = " against ".join(f"{1000 * timings.median(runs):,.1f}" for runs in ("100", "10")) + " ms"
        description = (
            f"{name}: time at {100 * SHARDS_IN_RUN * episodes_in_shard:,} episodes in 10,000 shards against a tenth"
        )
        yield Row(description, timings.ratio("100", "10"), max_ratio, True, detail)
