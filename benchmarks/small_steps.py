"""Environments whose steps take microseconds, where any work on each step shows: by `record`, and by `wrap`."""

import time
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import gymnasium as gym
import numpy as np

import rollbook

from .folders import size_of, temporary_folder
from .timing import Row, time_interleaved


def in_a_dict() -> gym.Env:
    env = gym.make("CartPole-v1")
    part = gym.spaces.Box(-np.inf, np.inf, (2,))
    split = lambda observation: {"cart": observation[:2], "pole": observation[2:]}  # noqa: E731
    return gym.wrappers.TransformObservation(env, split, gym.spaces.Dict(cart=part, pole=part))


def tic_tac_toe() -> Any:
    with warnings.catch_warnings(action="ignore"):
        from pettingzoo.classic.tictactoe.tictactoe import env

    return env()


def lean(observation: np.ndarray) -> rollbook.Decision:
    right = 1 / (1 + np.exp(-20 * observation[2]))
    return rollbook.Decision(int(right > 0.5), probs=np.array([1 - right, right]), value=right)


def loop(env: Any, episodes: int, policy: Callable[[Any], rollbook.Decision] | None) -> int:
    """The usual loop, by default with `action_space.sample()`. Returns the number of steps."""
    steps, log = 0, getattr(env, "log", None)
    env.action_space.seed(0)
    for seed in range(episodes):
        (observation, info), done = env.reset(seed=seed), False
        while not done:
            if policy is None:
                action = (
                    env.action_space.sample(info["action_mask"]) if "action_mask" in info else env.action_space.sample()
                )
            else:
                action = (decision := policy(observation)).action
                if log is not None:
                    log(**decision.outputs)
            observation, _, terminated, truncated, info = env.step(action)
            steps, done = steps + 1, terminated or truncated
    return steps


def loop_in_turns(env: Any, episodes: int, policy: None) -> int:
    steps = 0
    for seed in range(episodes):
        env.reset(seed=seed)
        for agent in env.agent_iter():
            observation, _, terminated, truncated, _ = env.last()
            env.step(None if terminated or truncated else env.action_space(agent).sample(observation["action_mask"]))
            steps += not (terminated or truncated)
    return steps


def step_time(how: str, make: Callable[[], Any], episodes: int, policy: Any) -> float:
    """Seconds per step, with making the environment and the database, and closing both."""
    with temporary_folder() as folder, rollbook.open(folder / "lab") as db:
        start = time.perf_counter()
        if how == "record":
            run = db.record(make, policy or "random", episodes=episodes, seed=0, progress=False)
            return (time.perf_counter() - start) / sum(map(len, run))
        env = db.wrap(make()) if how == "wrap" else make()
        steps = (loop_in_turns if hasattr(env, "agent_iter") else loop)(env, episodes, policy)
        env.close()
        return (time.perf_counter() - start) / steps


def taxi_on_disk(episodes: int) -> Row:
    with temporary_folder() as folder, rollbook.open(folder / "lab") as db:
        run = db.record("Taxi-v4", "random", episodes=episodes, seed=0, progress=False)
        names = "observation", "action", "reward", "info.prob", "info.action_mask", "action_mask"
        np.savez_compressed(folder / "taxi.npz", **{name: run.read(name) for name in names})
        ours, theirs = size_of(db.path / "runs"), (folder / "taxi.npz").stat().st_size
    detail = f"{ours / 1e6:.2f} against {theirs / 1e6:.2f} MB"
    return Row("Taxi on disk: size against np.savez_compressed", ours / theirs, 3, True, detail)


def measure(scale: float) -> Iterator[Row]:
    works = [
        ("FrozenLake", partial(gym.make, "FrozenLake-v1"), 20_000, None),
        ("Taxi", partial(gym.make, "Taxi-v4"), 500, None),
        ("CartPole with Dict observations", in_a_dict, 5000, None),
        ("CartPole with a function that returns a Decision", partial(gym.make, "CartPole-v1"), 2500, lean),
        ("PettingZoo's tic-tac-toe", tic_tac_toe, 2000, None),
    ]
    for name, make, episodes, policy in works:
        step_time("record", make, 1, policy)  # Warm up, so that imports are not timed.
        episodes = max(1, round(episodes * scale))
        timings = time_interleaved(
            {how: partial(step_time, how, make, episodes, policy) for how in ("bare", "record", "wrap")}
        )
        for how in ("record", "wrap"):
            detail = f"{1 / timings.median(how):,.0f} against {1 / timings.median('bare'):,.0f} steps/s"
            yield Row(f"{how} {name}: time against the bare loop", timings.ratio(how, "bare"), 2, True, detail)
    yield taxi_on_disk(max(1, round(1000 * scale)))
