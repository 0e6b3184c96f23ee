"""Training on demonstrations and exporting them, against the real LeRobot, whose Python ROLLBOOK_LEROBOT names."""

import collections
import functools
import json
import os
import shutil
import subprocess
import time
import warnings
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any
from unittest import mock

import gymnasium as gym
import numpy as np
import torch

import rollbook

from .folders import temporary_folder
from .importing import CAMERA, STEPS, write_lerobot
from .timing import Row, peak_megabytes, time_interleaved

OFFSETS = {"observation.state": [-1, 0], "action": list(range(16))}
WHOLE_LOOP = """
import sys, rollbook
db = rollbook.open(f"{sys.argv[1]}/lab")
db.annotate(rollbook.analysis.quality(run := db.import_(f"{sys.argv[1]}/source")))
db.copy(run, name="cut", start=5)
db.export(f"{sys.argv[1]}/export", format="lerobot", where="run = 'cut'")
"""
CACHE = "rollbook.analysis.exchange.torch_dataset._CACHE_BYTES"


def in_lerobot(task: str, root: Path, **given: Any) -> float:
    script = Path(__file__).with_name("in_lerobot.py")
    command = [os.environ["ROLLBOOK_LEROBOT"], str(script), task, str(root), json.dumps(given)]
    offline = {"HF_HUB_OFFLINE": "1", "HF_HOME": str(root.parent / "hub"), "PYTHONPATH": ""}
    return float(subprocess.run(command, env=os.environ | offline, capture_output=True, check=True).stdout.split()[-1])


def loading(
    what: str,
    run: rollbook.Run,
    root: Path,
    offsets: dict[str, Any],
    workers: int,
    target: float | None,
    cache: int = 0,
) -> Row:
    """LeRobot takes seconds to start, so each side runs once. No cache stands for data far beyond it."""
    items = np.random.default_rng(0).permutation(len(run) * STEPS)[:3200].tolist()
    with mock.patch(CACHE, cache):
        loader = torch.utils.data.DataLoader(
            rollbook.TorchDataset(run, offsets, pad=True), 32, sampler=items, num_workers=workers
        )
        start = time.perf_counter()
        collections.deque(loader, 0)
        ours = time.perf_counter() - start
    theirs = in_lerobot("load", root, offsets=offsets, items=items, workers=workers)
    detail = f"{len(items) / ours:,.0f} against {len(items) / theirs:,.0f} items/s"
    return Row(f"shuffled items {what}, {workers} workers: speed against LeRobot", theirs / ours, target, False, detail)


def against_lerobot(folder: Path, episodes: int) -> Iterator[Row]:
    write_lerobot(folder / "source", episodes, video=True)
    with rollbook.open(folder / "lab") as db, warnings.catch_warnings(action="ignore", category=rollbook.DataWarning):
        run, start = db.import_(folder / "source"), time.perf_counter()
        root = db.export(folder / "export", format="lerobot")
        ours, theirs = time.perf_counter() - start, in_lerobot("write", root, out=str(folder / "new"), episodes=2)
        detail = f"{ours / episodes:.3f} against {theirs / 2:.2f} s an episode"
        yield Row(
            "export of an import: speed against LeRobot's writer", theirs / 2 / (ours / episodes), 5, False, detail
        )
        for workers in (0, 2):
            yield loading("of 2 pictures and 16 actions", run, root, OFFSETS | {CAMERA: [-1, 0]}, workers, 2)
        info = json.loads((root / "meta/info.json").read_text())
        del info["features"][CAMERA]
        (root / "meta/info.json").write_text(json.dumps(info))
        yield loading("without a camera", run, root, OFFSETS, 0, 10)
        yield loading("without a camera, from rollbook's cache", run, root, OFFSETS, 0, 10, cache=1 << 28)


def other_videos(folder: Path) -> Iterator[Row]:
    for what, video in ("AV1 at 480 px", (480, "libsvtav1", 2)), ("a keyframe in 30 at 128 px", (128, "libx264", 30)):
        with ThreadPoolExecutor(1) as thread:  # As root, SVT-AV1 gives the calling thread real-time priority.
            thread.submit(write_lerobot, folder / what / "source", 3, True, *video).result()
        with rollbook.open(folder / what / "lab") as db, warnings.catch_warnings(action="ignore"):
            run, root = db.import_(folder / what / "source"), db.export(folder / what / "export", format="lerobot")
            yield loading(
                f"of 2 pictures ({what})", run, root, OFFSETS | {CAMERA: [-1, 0]}, 0, 2 if video[2] == 2 else None
            )


def memory(folder: Path, episodes: int) -> Row:
    peaks = []
    for count in (episodes, 10 * episodes):
        write_lerobot(folder / str(count) / "source", count, True, 64)
        peaks.append(peak_megabytes(WHOLE_LOOP, folder / str(count)))
    detail = f"{peaks[0]:.0f} MB at {episodes:,} episodes, {peaks[1]:.0f} MB at {10 * episodes:,}"
    work = "import, `quality`, `copy` and export: peak memory at ten times the episodes"
    return Row(work, peaks[1] / peaks[0], 1.25, True, detail)


def chunks(folder: Path, episodes: int) -> Row:
    weights = np.random.default_rng(0).normal(size=(16, 6, 17))

    def plan(observation: np.ndarray) -> np.ndarray:
        return np.tanh(weights @ observation).astype(np.float32)

    def plain() -> None:
        env = gym.make("HalfCheetah-v5")
        for seed in range(episodes):
            (observation, _), queue, done = env.reset(seed=seed), collections.deque[np.ndarray](), False
            while not done:
                queue.extend(() if queue else plan(observation)[:8])
                observation, _, _, done, _ = env.step(queue.popleft())

    def recorded() -> None:
        shutil.rmtree(folder / "chunks", ignore_errors=True)
        with rollbook.open(folder / "chunks") as db:
            record = functools.partial(db.record, episodes=episodes, seed=0, progress=False)
            record("HalfCheetah-v5", rollbook.chunked(plan, execute=8))

    timings = time_interleaved({"record": recorded, "plain": plain})
    detail = f"{timings.median('record'):.2f} against {timings.median('plain'):.2f} s"
    work = "record HalfCheetah with `chunked`: time against a plain loop with a queue"
    return Row(work, timings.ratio("record", "plain"), 1.1, True, detail)


def measure(scale: float) -> Iterator[Row]:
    with temporary_folder() as folder:
        yield chunks(folder, max(1, round(20 * scale)))
        yield memory(folder, max(1, round(20 * scale)))
        if "ROLLBOOK_LEROBOT" in os.environ:
            yield from against_lerobot(folder, max(1, round(20 * scale)))
            yield from other_videos(folder)
