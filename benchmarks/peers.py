"""The loops that rollbook is measured against. Each returns its seconds for a step."""

import contextlib
import os
import secrets
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import ale_py
import gymnasium as gym
import minari
import mujoco

import rollbook

gym.register_envs(ale_py)
ale_py.ALEInterface.setLoggerMode(ale_py.LoggerMode.Error)
mujoco.set_mju_user_warning(lambda message: None)  # Else one is printed for each environment made.


@contextlib.contextmanager
def scratch() -> Iterator[Path]:
    """A temporary folder, in which Minari keeps its datasets too."""
    with tempfile.TemporaryDirectory() as folder:
        os.environ["MINARI_DATASETS_PATH"] = folder
        yield Path(folder)


def size_of(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


def play(env: gym.Env, episodes: int, act: Callable[[Any], Any] | None) -> int:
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


def bare(env_id: str, episodes: int, act: Callable[[Any], Any] | None = None) -> float:
    start = time.perf_counter()
    with gym.make(env_id) as env:
        steps = play(env, episodes, act)
    return (time.perf_counter() - start) / steps


def collect(env_id: str, episodes: int, storage: str, act: Callable[[Any], Any] | None = None) -> minari.MinariDataset:
    """With Minari's defaults: images as JPEG, and no infos."""
    collector = minari.DataCollector(gym.make(env_id), data_format=storage)
    play(collector, episodes, act)
    dataset = collector.create_dataset(f"{storage}-{secrets.token_hex(4)}-v0")
    collector.close()
    return dataset


def minari_time(env_id: str, episodes: int, storage: str, act: Callable[[Any], Any] | None = None) -> float:
    with scratch():
        start = time.perf_counter()
        steps = collect(env_id, episodes, storage, act).total_steps
        return (time.perf_counter() - start) / steps


def rollbook_time(env_id: str, episodes: int, policy: Any = "random", **options: Any) -> float:
    """All of it: making the environment and the database, and syncing the last shard."""
    with scratch() as folder, rollbook.open(folder / "lab") as db:
        start = time.perf_counter()
        run = db.record(env_id, policy, episodes=episodes, seed=0, progress=False, **options)
        return (time.perf_counter() - start) / sum(map(len, run))
