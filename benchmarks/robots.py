"""`wrap` on 4,096 robots with long episodes, the usual shape in Isaac Lab, against plain h5py appends.

Each loop runs in a process of its own, whose CPU time and peak memory count in full, from the first step to the close.
"""

import json
import statistics
import subprocess
import sys
import time
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import gymnasium as gym
import h5py
import numpy as np

import rollbook

from .folders import temporary_folder
from .timing import Row

NUM_ENVS, ACTIONS, EPISODE_STEPS, STEPS, ROUNDS = 4096, 12, 1000, 1500, 3


class Robots(gym.Env):
    """Isaac Lab's conventions, with noise for values. The first episodes have random lengths, so endings are spread."""

    is_vector_env = True

    def __init__(self, width: int, wait: float, episode_steps: int) -> None:
        self.num_envs, self._wait, self._episode_steps = NUM_ENVS, wait, episode_steps
        self.single_observation_space = gym.spaces.Dict(policy=gym.spaces.Box(-np.inf, np.inf, (width,)))
        self.single_action_space = gym.spaces.Box(-np.inf, np.inf, (ACTIONS,))
        rng = np.random.default_rng(0)
        self._noise = rng.standard_normal(NUM_ENVS * width + 1_000_000, np.float32)
        self._clocks, self._width, self._t = rng.integers(episode_steps, size=NUM_ENVS), width, 0

    def noise(self, *shape: int) -> np.ndarray:
        self._t += 104_729  # Far enough that an episode's rows repeat nothing, which would compress.
        return self._noise[self._t % 1_000_000 :][: NUM_ENVS * int(np.prod(shape))].reshape(NUM_ENVS, *shape)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple:
        return {"policy": self.noise(self._width)}, {}

    def step(self, action: np.ndarray) -> tuple:
        time.sleep(self._wait)
        self._clocks = (self._clocks + 1) % self._episode_steps
        info = {"height": self.noise(), "speed": self.noise(), "slip": self.noise()}
        return {"policy": self.noise(self._width)}, self.noise(), np.zeros(NUM_ENVS, bool), self._clocks == 0, info


class PlainAppends(gym.Wrapper):
    """What one would write by hand: a growing dataset [steps, N, ...] for each column, with no checksum and no sync."""

    def __init__(self, env: Robots, path: Path) -> None:
        super().__init__(env)
        self._file, self._outputs = h5py.File(path, "w"), {}

    def log(self, **outputs: np.ndarray) -> None:
        self._outputs = outputs

    def step(self, action: np.ndarray) -> tuple:
        observation, reward, terminated, truncated, info = result = self.env.step(action)
        columns = {"action": action, "reward": reward, "terminated": terminated, "truncated": truncated}
        for name, rows in (observation | columns | info | self._outputs).items():
            if name not in self._file:
                self._file.create_dataset(
                    name, (0, *rows.shape), rows.dtype, maxshape=(None, *rows.shape), chunks=(1, *rows.shape)
                )
            dataset = self._file[name]
            dataset.resize(len(dataset) + 1, axis=0)
            dataset[-1] = rows
        return result

    def close(self) -> None:
        self._file.close()


def play(how: str, path: str, width: int, steps: int, wait: float, episode_steps: int) -> dict[str, float]:
    warnings.simplefilter("ignore", rollbook.DataWarning)  # As in Isaac Lab by default, the final observation is lost.
    robots = env = Robots(width, wait, episode_steps)
    if how != "bare":
        env = rollbook.open(path).wrap(robots) if how == "rollbook" else PlainAppends(robots, Path(path))
    cpu, moments = time.process_time(), [time.perf_counter()]
    env.reset()
    for _ in range(steps):
        if how != "bare":
            env.log(value=robots.noise(), log_prob=robots.noise())
        env.step(robots.noise(ACTIONS))
        moments.append(time.perf_counter())
    env.close()
    return {
        "cpu": 1000 * (time.process_time() - cpu) / steps,
        "loop": 1000 * (moments[-1] - moments[0]) / steps,
        "longest": 1000 * np.diff(moments).max(),
        "memory": int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]) / 1024,
    }


def in_process(how: str, width: int, steps: int, wait: float = 0.0, episode_steps: int = EPISODE_STEPS) -> dict:
    with temporary_folder() as folder:
        arguments = json.dumps([how, str(folder / "out"), width, steps, wait, episode_steps])
        return json.loads(subprocess.check_output([sys.executable, "-m", __name__, arguments]))


def median(rounds: list[dict], key: str) -> float:
    return statistics.median(one[key] for one in rounds)


def measure(scale: float) -> Iterator[Row]:
    steps = max(10, round(STEPS * scale))
    for width in (48, 235):
        ours, plain = zip(
            *([in_process(how, width, steps) for how in ("rollbook", "h5py")] for _ in range(ROUNDS)), strict=True
        )
        ratio = statistics.median(a["cpu"] / b["cpu"] for a, b in zip(ours, plain, strict=True))
        work, detail = (
            f"wrap 4,096 robots, {width} floats",
            f"{median(ours, 'cpu'):.1f} against {median(plain, 'cpu'):.1f} ms a step",
        )
        yield Row(f"{work}: CPU time against plain h5py appends", ratio, 3, True, detail)
        memory = max(one["memory"] for one in ours)
        yield Row(f"{work}: peak memory against 400 MB", memory / 400, 1, True, f"{memory:.0f} MB")
    ours, bare = in_process("rollbook", 48, steps, 0.02), in_process("bare", 48, steps, 0.02)
    work = "wrap 4,096 robots, 48 floats, beside a simulator that waits 20 ms"
    detail = f"{ours['loop']:.1f} against {bare['loop']:.1f} ms a step, before the close"
    yield Row(f"{work}: time against the bare loop", ours["loop"] / bare["loop"], 1.1, True, detail)
    yield Row(f"{work}: the longest step against 100 ms", ours["longest"] / 100, 1, True, f"{ours['longest']:.0f} ms")
    short, long = (
        in_process("rollbook", 48, n, episode_steps=2 * n // 3)["memory"] for n in (steps // 3, 10 * steps // 3)
    )
    detail = f"{short:.0f} MB at {steps // 3:,} steps, {long:.0f} MB at {10 * steps // 3:,}"
    yield Row(
        "wrap 4,096 robots: peak memory at ten times the steps and the episodes' length",
        long / short,
        1.25,
        True,
        detail,
    )


if __name__ == "__main__":
    print(json.dumps(play(*json.loads(sys.argv[1]))))
