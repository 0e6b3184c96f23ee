"""Statistics of many short episodes: the command against `rollbook ls`, and diagnostics against NumPy."""

import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np

import rollbook
from rollbook import analysis

from .timing import Row, time_interleaved

STEPS, CHOICES, AT_ONCE = 10, 4, 10_000


def measure(scale: float) -> Iterator[Row]:
    for times in (1, 10):
        few, many = (max(100, round(usual * times * scale)) for usual in (100_000, 1_000_000))
        with tempfile.TemporaryDirectory() as folder:
            with rollbook.open(Path(folder, "few")) as db:
                yield from _diagnostics(write_run(db, few, STEPS), few)
            with rollbook.open(Path(folder, "many")) as db:
                write_run(db, many, 1)
            yield _command(Path(folder, "many"), many)


def write_run(db: rollbook.Database, episodes: int, steps: int) -> rollbook.Run:
    """Episodes with a policy's probabilities and a critic's values."""
    rng = np.random.default_rng(0)
    with db.writer() as writer:
        for start in range(0, episodes, AT_ONCE):
            shape = steps, min(AT_ONCE, episodes - start)
            ends = np.broadcast_to(np.arange(steps)[:, None] == steps - 1, shape)
            writer.add_rollout(
                observation=rng.random((*shape, 4), np.float32),
                final_observation=rng.random((*shape, 4), np.float32),
                action=rng.integers(CHOICES, size=shape),
                reward=rng.random(shape),
                terminated=ends,
                truncated=np.zeros(shape, bool),
                probs=rng.dirichlet(np.ones(CHOICES), shape).astype(np.float32),
                value=rng.random(shape, np.float32),
            )
    assert writer.run is not None
    return writer.run


def _command(path: Path, episodes: int) -> Row:
    def command(name: str) -> None:
        subprocess.run([sys.executable, "-m", "rollbook", name, path], check=True, stdout=subprocess.DEVNULL)

    command("ls")  # This fills the index.
    timings = time_interleaved({"ls": lambda: command("ls"), "stats": lambda: command("stats")}, rounds=3)
    detail = f"{timings.median('stats'):.2f} s against {timings.median('ls'):.2f} s"
    return Row(
        f"rollbook stats, {episodes:,} episodes: time over rollbook ls", timings.ratio("stats", "ls"), 2, True, detail
    )


def _diagnostics(run: rollbook.Run, episodes: int) -> Iterator[Row]:
    def plain_diagnostics() -> list[np.ndarray]:
        probs, values, returns = (
            run.read(name).astype(np.float64).reshape(episodes, STEPS, -1) for name in ("probs", "value", "reward")
        )
        for t in reversed(range(STEPS - 1)):
            returns[:, t] += 0.99 * returns[:, t + 1]
        entropy = -(probs * np.log(probs)).sum(axis=2).mean(axis=1)
        return [entropy, np.sqrt(((values - returns) ** 2).mean(axis=(1, 2)))]

    # A ratio means nothing unless the two give the same answer.
    measured = analysis.diagnostics(run, gamma=0.99)
    np.testing.assert_allclose([measured["entropy"], measured["value_rmse"]], plain_diagnostics(), rtol=1e-9)
    np.testing.assert_array_equal(analysis.action_use(run)["steps"], np.bincount(run.read("action")))
    timings = time_interleaved(
        {
            "diagnostics": lambda: analysis.diagnostics(run, gamma=0.99),
            "plain diagnostics": plain_diagnostics,
            "action_use": lambda: analysis.action_use(run),
            "plain action_use": lambda: np.bincount(run.read("action")),
        },
        rounds=3,
    )
    for name in ("diagnostics", "action_use"):
        yield Row(
            f"{name}, {episodes:,} episodes of {STEPS} steps: time over NumPy on run.read",
            timings.ratio(name, f"plain {name}"),
            5,
            True,
            f"{timings.median(name):.3f} s against {timings.median(f'plain {name}'):.3f} s",
        )
