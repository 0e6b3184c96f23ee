"""`load_sb3` against a loop on `predict`, `derive` against calling its function, and `branch` against `record`."""

import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import gymnasium as gym
import numpy as np
from stable_baselines3 import PPO, SAC

import rollbook

from .folders import temporary_folder
from .peers import bare_time, rollbook_time
from .timing import Row, Timings, time_interleaved


def row(description: str, timings: Timings, target: float) -> Row:
    ours, theirs = timings
    detail = f"{1 / timings.median(ours):,.0f} against {1 / timings.median(theirs):,.0f} steps/s"
    return Row(description, timings.ratio(ours, theirs), target, True, detail)


def against_predict(algorithm: type, env_id: str, episodes: int) -> Row:
    """rollbook also stores the distribution and the critic's value, which `predict` does not compute."""
    model = algorithm("MlpPolicy", gym.make(env_id), seed=0, device="cpu")
    candidates = {
        "rollbook": partial(rollbook_time, env_id, episodes, rollbook.load_sb3(model)),
        "predict": partial(bare_time, env_id, episodes, lambda seen: model.predict(seen, deterministic=True)[0]),
    }
    return row(
        f"load_sb3, {algorithm.__name__} on {env_id}: time against a loop on predict", time_interleaved(candidates), 1.5
    )


def balance(observation: np.ndarray, context: Any = None) -> int:
    return int(observation @ np.float32([0.02, 0.1, 1, 0.3]) > 0)


def wobble(observation: np.ndarray, context: rollbook.Context) -> int:
    return balance(observation) ^ (context.rng.random() < 0.1)


def relabelled(episode: rollbook.Episode) -> dict[str, np.ndarray]:
    reward = episode["reward"] - np.square(episode["observation"][1:]).sum(axis=1)
    return {"r": reward, "to_go": reward[::-1].cumsum()[::-1]}


def per_step(work: Callable[[], rollbook.Run]) -> float:
    start = time.perf_counter()
    run = work()
    return (time.perf_counter() - start) / sum(map(len, run))


def measure(scale: float) -> Iterator[Row]:
    def count(full: int) -> int:
        return max(2, round(full * scale))

    def greedy(observation: np.ndarray) -> int:
        return balance(observation)

    def call_on_each_row(run: rollbook.Run) -> rollbook.Run:
        for episode in run:
            list(map(greedy, episode["observation"][:-1]))
        return run

    yield against_predict(PPO, "CartPole-v1", count(400))
    yield against_predict(SAC, "Pendulum-v1", count(30))
    with temporary_folder() as folder, rollbook.open(folder / "lab") as db:
        names = (f"d{number}" for number in range(100))
        for name, policy, episodes in (("22", "random", count(4000)), ("500", greedy, count(200))):
            run = db.record("CartPole-v1", policy, episodes=episodes, seed=0, progress=False)
            candidates = {
                "derive": partial(per_step, lambda run=run: db.derive(run, greedy, name=next(names), progress=False)),
                "plain": partial(per_step, partial(call_on_each_row, run)),
            }
            description = f"derive, {name}-step episodes: time against calling its function on each row"
            yield row(description, time_interleaved(candidates, rounds=3), 3)
        options = {"episodes": count(100), "seed": 0, "progress": False}
        candidates = {
            "branch": partial(per_step, partial(db.branch, run[0], 250, wobble, **options)),
            "record": partial(per_step, partial(db.record, "CartPole-v1", wobble, **options)),
        }
        yield row(
            "branch from the middle of a 500-step episode: time against record", time_interleaved(candidates), 1.5
        )
        for run in db.runs()[:2]:
            candidates = {
                "add_columns": partial(db.add_columns, run, relabelled, name="v", overwrite=True, progress=False),
                "plain": lambda run=run: list(map(relabelled, run)),
            }
            times, length = time_interleaved(candidates), round(len(run.read("reward")) / len(run))
            detail = (
                " against ".join(f"{1000 * times.median(name):.0f}" for name in times)
                + f" ms for {len(run):,} episodes"
            )
            description = f"add_columns, {length}-step episodes: time against reading them and calling its function"
            yield Row(description, times.ratio(*times), 2, True, detail)
