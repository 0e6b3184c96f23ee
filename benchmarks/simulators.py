"""Recording array simulators, as time over the same loop storing nothing. Closing the run is included.

The rows of envpool and Brax need the extra `simulators`, and are left out without it.
"""

import importlib.util
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import gymnasium as gym
import numpy as np

import rollbook

from .timing import Row, time_interleaved

NUM_ENVS = 4096


def cartpoles(count: int = NUM_ENVS) -> Any:
    return gym.make_vec("CartPole-v1", count, vectorization_mode="vector_entry_point")


def balance(observations: np.ndarray) -> np.ndarray:
    return (observations @ np.float32([0.02, 0.1, 1, 0.3]) > 0).astype(np.int64)


def at_random(space: Any, count: int) -> Callable[[Any], np.ndarray]:
    rng = np.random.default_rng(0)
    if isinstance(space, gym.spaces.Discrete):
        return lambda observations: rng.integers(space.n, size=count)
    return lambda observations: rng.uniform(-1, 1, (count, *space.shape)).astype(np.float32)


def loop(env: Any, policy: Callable[[Any], Any], steps: int) -> None:
    observations = env.reset()
    observations = observations[0] if isinstance(observations, tuple) else observations
    for _ in range(steps):
        observations = env.step(policy(observations))[0]
    np.asarray(observations)  # Waits for JAX.


def recorded(env: Any, policy: Callable[[Any], Any], steps: int) -> float:
    with tempfile.TemporaryDirectory() as folder, rollbook.open(folder + "/lab") as db:
        start = time.perf_counter()
        wrapped = db.wrap(env)
        loop(wrapped, policy, steps)
        wrapped._session.close()  # Closes the run and not the simulator, which the next round uses.
        return time.perf_counter() - start


def overhead(name: str, env: Any, policy: Callable[[Any], Any], steps: int, target: float, count: int) -> Row:
    recorded(env, policy, 2)  # Warm up, so that imports and compilation are not timed.
    timings = time_interleaved(
        {"bare": partial(loop, env, policy, steps), "rollbook": partial(recorded, env, policy, steps)}
    )
    rates = (steps * count / timings.median(candidate) for candidate in ("rollbook", "bare"))
    detail = "{:,.0f} against {:,.0f} steps/s".format(*rates)
    return Row(f"wrap {name}: time against the bare loop", timings.ratio("rollbook", "bare"), target, True, detail)


def measure(scale: float) -> Iterator[Row]:
    steps, env = max(10, round(1000 * scale)), cartpoles()
    yield overhead("4,096 array CartPoles, 500-step episodes", env, balance, steps, 4, NUM_ENVS)
    policy = at_random(env.single_action_space, NUM_ENVS)
    yield overhead("4,096 array CartPoles, random actions", env, policy, steps, 4, NUM_ENVS)
    if importlib.util.find_spec("envpool"):
        import envpool

        for task, task_steps in ("HalfCheetah-v4", steps // 2), ("Pong-v5", steps // 10):
            pool = envpool.make_gymnasium(task, num_envs=64)
            yield overhead(f"envpool's {task}, 64", pool, at_random(pool.action_space, 64), task_steps, 1.1, 64)
    if importlib.util.find_spec("brax"):
        from brax import envs
        from brax.envs.wrappers.gym import VectorGymWrapper

        ants = VectorGymWrapper(envs.create("ant", batch_size=64, backend="positional"))
        yield overhead("Brax's ant, 64", ants, at_random(gym.spaces.Box(-1, 1, (8,)), 64), steps // 4, 1.15, 64)
