"""Maintenance and reading of many short episodes, and writing many notes."""

import itertools
import os
import shutil
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

import rollbook

from .folders import temporary_folder
from .timing import Row, time_interleaved

LENGTH = 20
NOTES_TIMED = 64  # Enough in a row to include those that join earlier notes' files.


def measure(scale: float) -> Iterator[Row]:
    for factor in (1, 10):
        with temporary_folder() as folder:
            count = max(10, round(100_000 * scale)) * factor
            write_episodes(folder / "source", count)
            yield from measure_copies(folder, count)
            yield measure_reading(folder / "source", count)
            yield measure_notes(folder, max(2 * NOTES_TIMED, round(1000 * scale) * factor))


def write_episodes(path: Path, count: int) -> None:
    """Episodes like CartPole's."""
    rng = np.random.default_rng(0)
    with rollbook.open(path) as db, db.writer("run") as writer:
        for _ in range(count):
            length = int(rng.integers(LENGTH // 2, 3 * LENGTH // 2))
            observations, actions = rng.standard_normal((length + 1, 4), np.float32), rng.integers(2, size=length)
            writer.add_episode(observations, actions, np.ones(length), terminated=True, truncated=False)


def measure_copies(folder: Path, count: int) -> Iterator[Row]:
    source, target = folder / "source", folder / "target"

    def synced_copy(old: str, new: str) -> None:
        with open(shutil.copy(old, new), "r+b") as file:
            os.fsync(file.fileno())

    def copy(how: Callable[[str, str], object] = shutil.copy) -> None:
        shutil.copytree(source / "runs", target / "runs", copy_function=how)

    def delete_some(db: rollbook.Database) -> None:
        copy()
        db.delete(db.run("run")[:: max(2, count // 100)])  # So that every file is rewritten.

    def timed(job: Callable[[rollbook.Database], object], prepare: Callable[[rollbook.Database], None]) -> float:
        shutil.rmtree(target, ignore_errors=True)
        with rollbook.open(target) as db:
            prepare(db)
        start = time.perf_counter()
        with rollbook.open(target) as db:
            job(db)
        return time.perf_counter() - start

    timings = time_interleaved(
        {
            "copy": lambda: timed(lambda db: copy(), lambda db: None),
            "synced copy": lambda: timed(lambda db: copy(synced_copy), lambda db: None),
            "`compact` after a delete": lambda: timed(rollbook.Database.compact, delete_some),
            "`merge`": lambda: timed(lambda db: db.merge(source), lambda db: None),
        }
    )
    for name, most in zip(list(timings)[2:], (20, 10), strict=True):
        detail = f"{timings.median(name):.2f} against {timings.median('copy'):.3f} s"
        detail += f"; {timings.ratio(name, 'synced copy'):.1f}x a copy that is synced to disk too"
        description = f"{name}, {count:,} episodes: time against copying the files"
        yield Row(description, timings.ratio(name, "copy"), most, True, detail)


def measure_reading(path: Path, count: int) -> Row:
    def each() -> int:
        with rollbook.open(path) as db:
            return sum(len(episode["observation"]) for episode in db.run("run"))

    def sliced() -> int:
        with rollbook.open(path) as db:
            rows = db.run("run").read("observation")
            return sum(len(rows[start:stop]) for start, stop in itertools.pairwise(edges))

    with rollbook.open(path) as db:
        edges = [0, *itertools.accumulate(len(episode) + 1 for episode in db.run("run"))]
    assert each() == sliced()
    timings = time_interleaved({"each": each, "sliced": sliced}, 3)
    detail = f"{timings.median('each'):.2f} against {timings.median('sliced'):.2f} s"
    description = f'`episode["observation"]` for each of {count:,} episodes: time against slicing `run.read`'
    return Row(description, timings.ratio("each", "sliced"), 4, True, detail)


def measure_notes(folder: Path, count: int) -> Row:
    """Two databases take turns, so that both see the same machine: one from its first note, and one up to its last."""
    write_episodes(folder / "few", count)
    shutil.copytree(folder / "few", folder / "many")
    with rollbook.open(folder / "few") as few, rollbook.open(folder / "many") as many:
        firsts, lasts = iter(few.run("run")), iter(many.run("run"))
        for episode in itertools.islice(lasts, count - NOTES_TIMED):
            many.note(episode, "turns too late")
        turns = {
            "first": lambda: few.note(next(firsts), "turns too late"),
            "last": lambda: many.note(next(lasts), "turns too late"),
        }
        first, last = map(np.mean, time_interleaved(turns, NOTES_TIMED).values())
    detail = f"{1000 * last:.1f} against {1000 * first:.1f} ms, each the mean of {NOTES_TIMED}"
    return Row(f"the {count:,}th note: time against the first", last / first, 1.2, True, detail)
