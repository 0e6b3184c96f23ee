"""The baselines that rollbook is measured against. Each `*_time` function returns seconds per step."""

import secrets
import time
from collections.abc import Callable
from typing import Any

import ale_py
import gymnasium as gym
import minari
import mujoco

import rollbook

from .folders import temporary_folder

gym.register_envs(ale_py)
ale_py.ALEInterface.setLoggerMode(ale_py.LoggerMode.Error)
mujoco.set_mju_user_warning(lambda message: None)  # Otherwise a warning is printed for each environment made.


def run_episodes(env: gym.Env, episodes: int, act: Callable[[Any], Any] | None) -> int:
    """The usual evaluation loop, by default with random actions. Returns the number of steps."""
    steps, sample = 0, env.action_space.sample
    env.action_space.seed(0)
    for seed in range(episodes):
        observation, _ = env.reset(seed=seed)
        while True:
            observation, _, terminated, truncated, _ = env.step(sample() if act is None else act(observation))
            steps += 1
            if terminated or truncated:
                break
    return steps


def bare_time(env_id: str, episodes: int, act: Callable[[Any], Any] | None = None) -> float:
    start = time.perf_counter()
    with gym.make(env_id) as env:
        steps = run_episodes(env, episodes, act)
    return (time.perf_counter() - start) / steps


def collect_with_minari(
    env_id: str, episodes: int, storage: str, act: Callable[[Any], Any] | None = None
) -> minari.MinariDataset:
    """Record a dataset with Minari's defaults: images as JPEG, and no infos."""
    collector = minari.DataCollector(gym.make(env_id), data_format=storage)
    run_episodes(collector, episodes, act)
    dataset = collector.create_dataset(f"{storage}-{secrets.token_hex(4)}-v0")
    collector.close()
    return dataset


def minari_time(env_id: str, episodes: int, storage: str, act: Callable[[Any], Any] | None = None) -> float:
    with temporary_folder():
        start = time.perf_counter()
        steps = collect_with_minari(env_id, episodes, storage, act).total_steps
        return (time.perf_counter() - start) / steps


def rollbook_time(env_id: str, episodes: int, policy: Any = "random", **options: Any) -> float:
    """The time includes making the environment and the database, and syncing the last shard."""
    with temporary_folder() as folder, rollbook.open(folder / "lab") as db:
        start = time.perf_counter()
        run = db.record(env_id, policy, episodes=episodes, seed=0, progress=False, **options)
        return (time.perf_counter() - start) / sum(map(len, run))
