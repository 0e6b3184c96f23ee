"""`add_rollout`: against Flashbax's Vault, at ten times the steps, and with a million episodes."""

import contextlib
import importlib.util
import io
import sys
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import gymnasium as gym
import numpy as np

import rollbook

from .folders import temporary_folder
from .timing import Row, peak_megabytes, time_interleaved

NUM_ENVS, BLOCK_STEPS = 4096, 100
Block = dict[str, np.ndarray]
# Episodes end every `length` steps. A hundred blocks fill the buffer and a shard, and rows this wide do so quickly.
ADD_BLOCKS = """
import sys, numpy as np, rollbook
path, blocks, length = sys.argv[1], *map(int, sys.argv[2:])
values = np.random.default_rng(0).random((100, 64, 64), np.float32)
with rollbook.open(path).writer() as writer:
    for block in range(blocks):
        ends = np.broadcast_to((100 * block + np.arange(1, 101))[:, None] % length == 0, (100, 64))
        writer.add_rollout(values, values[..., :2], values[..., 0], terminated=ends, truncated=ends)
"""


def measure(scale: float) -> Iterator[Row]:
    if importlib.util.find_spec("flashbax"):
        for name, balancing in (("500-step episodes", True), ("22-step episodes", False)):
            yield against_vault(name, cartpole_blocks(max(1, round(10 * scale)), balancing))
    else:
        print("flashbax is not installed, so add_rollout is not compared with its Vault.", file=sys.stderr)
    blocks = max(1, round(100 * scale))
    for description, length in (("a run", 50), ("an episode", 2**31)):
        with temporary_folder() as folder:
            small, large = (peak_megabytes(ADD_BLOCKS, folder / str(n), n, length) for n in (blocks, 10 * blocks))
        detail = f"{small:.0f} MB at {6400 * blocks:,} steps, {large:.0f} MB at {64_000 * blocks:,}"
        description = f"add_rollout: peak memory at ten times the steps in {description}"
        yield Row(description, large / small, 1.25, True, detail)
    with temporary_folder() as folder:
        yield many_episodes(folder, blocks)


def cartpole_blocks(count: int, balancing: bool) -> list[Block]:
    """Rollouts of array CartPoles, which reset on the step after an end."""
    env = gym.make_vec("CartPole-v1", NUM_ENVS, vectorization_mode="vector_entry_point")
    rng, (observation, _), steps = np.random.default_rng(0), env.reset(seed=0), []
    for _ in range(count * BLOCK_STEPS):
        action = (observation @ [0.02, 0.1, 1, 0.3] > 0).astype(int) if balancing else rng.integers(0, 2, NUM_ENVS)
        following, reward, terminated, truncated, _ = env.step(action)
        steps.append((observation, action.astype(np.int32), reward, terminated, truncated))
        observation = following
    names = "observation", "action", "reward", "terminated", "truncated"
    columns = [np.split(np.array(column), count) for column in zip(*steps, strict=True)]
    return [dict(zip(names, block, strict=True)) for block in zip(*columns, strict=True)]


def against_vault(name: str, blocks: list[Block]) -> Row:
    """Vault is given the blocks ready in its own order, `[N, T, ...]`. Both times include opening and closing."""
    from flashbax.buffers.trajectory_buffer import TrajectoryBufferState
    from flashbax.vault import Vault

    states = [
        TrajectoryBufferState(
            experience={key: np.ascontiguousarray(rows.swapaxes(0, 1)) for key, rows in block.items()},
            current_index=BLOCK_STEPS,
            is_full=True,
        )
        for block in blocks
    ]

    def vault() -> float:
        with temporary_folder() as folder, contextlib.redirect_stdout(io.StringIO()):
            start = time.perf_counter()
            store = Vault("rollouts", states[0].experience, rel_dir=str(folder))
            for state in states:
                store.write(state, source_interval=(0, BLOCK_STEPS))
            return time.perf_counter() - start

    def ours() -> float:
        with temporary_folder() as folder, rollbook.open(folder / "lab") as db:
            start = time.perf_counter()
            with db.writer() as writer:
                for block in blocks:
                    writer.add_rollout(**block, autoreset="next_step")
            return time.perf_counter() - start

    timings = time_interleaved({"rollbook": ours, "vault": vault}, 3)
    detail = f"{timings.median('rollbook'):.2f} against {timings.median('vault'):.2f} s"
    description = f"add_rollout of {NUM_ENVS:,} CartPoles, {name}: time against Flashbax's Vault"
    return Row(description, timings.ratio("rollbook", "vault"), 0.5, True, detail)


def many_episodes(folder: Path, blocks: int) -> Row:
    """Open a database, list its run, and find one episode by its return."""
    ends = np.broadcast_to(np.arange(50)[:, None] % 5 == 4, (50, 1000))
    counts = {"few": max(1, blocks // 10), "many": blocks}
    for name, count in counts.items():
        with rollbook.open(folder / name) as db, db.writer() as writer:
            for block in range(count):
                values = np.random.default_rng(block).random(ends.shape)
                writer.add_rollout(values, ends, values, terminated=ends, truncated=ends)

    def job(path: Path) -> None:
        with rollbook.open(path) as db:
            db.sql("from runs").fetchall()
            db.episodes("total_reward > 4", order_by="total_reward", limit=1)[0]["reward"]

    timings = time_interleaved({name: partial(job, folder / name) for name in counts}, 3)
    detail = f"{timings.median('many'):.2f} against {timings.median('few'):.2f} s"
    description = f"open, list and filter a run of {10_000 * blocks:,} episodes: time against a tenth"
    return Row(description, timings.ratio("many", "few"), 10, True, detail)
