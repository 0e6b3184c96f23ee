"""What unusual data costs at its usual size and at ten times that: repeated text, ever-new info keys, many agents."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np

import rollbook

from .folders import size_of, temporary_folder
from .timing import Row, peak_megabytes, time_interleaved

NEW_KEYS = """
import sys, rollbook
db, count = rollbook.open(sys.argv[1]), int(sys.argv[2])
with db.writer("run") as writer:
    for key in range(count):
        info = [{f"key{key}": 1.0}] * 30
        writer.add_episode([0] * 31, [0] * 30, [1.0] * 30, info=info, terminated=True, truncated=False)
assert db.run("run").read("info.key0").sum() == 30 and not db.verify()
"""
MANY_AGENTS = """
import sys, gymnasium, pettingzoo, rollbook

class Crowd(pettingzoo.ParallelEnv):
    possible_agents = [f"agent{i}" for i in range(int(sys.argv[2]))]
    observation_space = action_space = lambda self, agent, space=gymnasium.spaces.Discrete(11): space

    def reset(self, seed=None, options=None):
        self.t, self.agents = 0, self.possible_agents
        return dict.fromkeys(self.agents, 0), {}

    def step(self, actions):
        self.t += 1
        self.agents = self.agents if self.t < 10 else []
        return *(dict.fromkeys(actions, value) for value in (self.t, 1.0, self.t == 10, False)), {}

episode = rollbook.open(sys.argv[1]).record(Crowd, lambda observation: 0, progress=False)[0]
assert all(episode.agent(name)["observation"][-1] == 10 for name in episode.agents)
"""
KINDS = {
    "text": lambda t: f"step {t}",
    "ragged": lambda t: np.zeros(t % 3 + 1),
    "list": lambda t: ["a"] * (t % 3),
    "sometimes absent": lambda t: t if t % 2 else None,
}


def measure(scale: float) -> Iterator[Row]:
    with temporary_folder() as folder:
        yield from repeated_text(folder, max(100, int(2000 * scale)))
        yield from single_rows(folder, max(100, int(20_000 * scale)))
        for name, script, usual in (
            ("episodes, each with a new info key", NEW_KEYS, 500),
            ("agents", MANY_AGENTS, 100),
        ):
            counts = [times * max(2, int(usual * scale)) for times in (1, 10)]
            small, large = (peak_megabytes(script, folder / f"{name} {count}", count) for count in counts)
            detail = f"{counts[0]:,} and {counts[1]:,}: {small:,.0f} and {large:,.0f} MB"
            yield Row(f"peak memory to store and read ten times the {name}", large / small, 10, True, detail)


def repeated_text(folder: Path, usual: int) -> Iterator[Row]:
    text = np.random.default_rng(0).bytes(5000).hex()
    for steps in (usual, 10 * usual):
        with rollbook.open(folder / f"text {steps}") as db, db.writer() as writer:
            writer.add_episode([text] * (steps + 1), [0] * steps, [1.0] * steps, terminated=True, truncated=False)
        stored = size_of(folder / f"text {steps}" / "runs")
        description = f"{steps:,} steps of the same 10 KB text: its size against the size on disk"
        yield Row(description, len(text) * steps / stored, 20, detail=f"{stored / 1e6:.2f} MB")


def single_rows(folder: Path, usual: int) -> Iterator[Row]:
    def every_100th(episode: rollbook.Episode, column: str) -> None:
        for t in range(0, len(episode), 100):
            episode.read(column, t, t + 1)

    with rollbook.open(folder / "rows") as db:
        with db.writer() as writer:
            for steps in (usual, 10 * usual):
                info = [{kind: make(t) for kind, make in KINDS.items()} for t in range(steps)]
                rows = np.zeros(steps + 1), np.zeros(steps), np.ones(steps)
                writer.add_episode(*rows, info=info, terminated=True, truncated=False)
        episodes = dict(zip(("small", "large"), writer.run, strict=True))
        for kind in KINDS:
            timings = time_interleaved({n: partial(every_100th, one, f"info.{kind}") for n, one in episodes.items()}, 3)
            small, large = map(timings.median, episodes)
            detail = f"{usual:,} and {10 * usual:,} steps: {small:.3f} and {large:.3f} s"
            description = f"read every 100th row of {kind} values, one at a time, at ten times the steps"
            yield Row(description, timings.ratio("large", "small"), 12, True, detail)
