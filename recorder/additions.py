"""What is added to stored episodes: frames, scenes and derived columns. Each is a job for each of their runs."""

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from ..schema.episode import Episode, whole_episode
from ..schema.errors import warn
from ..schema.layout import TRACK_ROW, VISUALS
from ..schema.records import FileDescription
from ..schema.run import Run
from ..schema.storage.catalog import Catalog
from ..schema.storage.snapshot import Snapshot
from ..schema.write.run_writer import RunWriter
from .workers.runner import run_jobs
from .workers.worker import Job

Episodes = Run | Episode | Iterable[Run | Episode]
# Logs the addition for each of the numbered episodes of a run.
Work = Callable[[Run, RunWriter, Sequence[int]], None]


def numbers_by_run(catalog: Catalog, given: Episodes, caller: str) -> dict[Run, list[int]]:
    """The numbers of these episodes, ascending, by their run."""
    catalog.folder.check_writable()
    numbers: dict[str, set[int]] = {}
    for item in [given] if isinstance(given, Run) or not isinstance(given, Iterable) else given:
        if isinstance(item, Run):
            numbers.setdefault(item.id, set()).update(item._current_snapshot().numbers.tolist())
        else:
            numbers.setdefault(whole_episode(item, caller).run.id, set()).add(item.index)
    return {Run(catalog, run_id): sorted(own) for run_id, own in numbers.items() if own}


def episodes_at(run: Run, numbers: Sequence[int]) -> Iterator[Episode]:
    snapshot = run._current_snapshot()
    for number, position in zip(numbers, snapshot.positions(np.array(numbers, np.int64)).tolist(), strict=True):
        yield Episode(run, snapshot, position) if position >= 0 else run[number]  # That raises an error that names it.


def lacking_visuals(
    catalog: Catalog, given: Episodes, caller: str, column: str, overwrite: bool, warns: bool = True
) -> dict[Run, list[int]]:
    """Those of the episodes that are to get frames or scenes. With `warns`, a warning counts the others."""
    (flag, kind), every = VISUALS[column], numbers_by_run(catalog, given, caller)
    wanted = {
        run: [episode.index for episode in episodes_at(run, numbers) if overwrite or not episode._row[flag]]
        for run, numbers in every.items()
    }
    if warns and (skipped := sum(len(every[run]) - len(wanted[run]) for run in every)):
        warn(f"{skipped:,} of the episodes keep the {kind} that they have. overwrite=True (--overwrite) replaces them.")
    return {run: numbers for run, numbers in wanted.items() if numbers}


def add_visuals(wanted: dict[Run, list[int]], column: str, overwrite: bool, work: Work, progress: bool | None) -> None:
    jobs, kind = [], VISUALS[column][1]
    for run, numbers in wanted.items():
        snapshot = run._current_snapshot()
        description: FileDescription = {"kind": kind, "run": snapshot.description}
        if overwrite:
            description["version"] = snapshot.next_version()
        jobs.append(addition_job(run, numbers, description, work))
    run_additions(wanted, jobs, kind, progress)


def run_additions(runs: Iterable[Run], jobs: Sequence[Job], *options: Any) -> int:
    """As `run_jobs`. The runs are then refreshed, so that existing `Episode` objects see what was added."""
    try:
        return run_jobs(jobs, *options)
    finally:
        for run in runs:
            run._current_snapshot()


def addition_job(run: Run, numbers: Sequence[int], description: FileDescription, work: Work, num_envs: int = 1) -> Job:
    writer = functools.partial(addition_writer, run, description)
    return Job(run.id, numbers, writer, functools.partial(work, run), num_envs)


def addition_writer(run: Run, description: FileDescription) -> RunWriter:
    """Its rows repeat the episode's number and digest, which readers match. An episode left open is not stored."""
    return RunWriter(run._catalog.folder, description, stored=functools.partial(_stored_rows, run._current_snapshot()))


def _stored_rows(run: Snapshot, numbers: np.ndarray, agents: Sequence[str]) -> tuple[np.ndarray, np.ndarray]:
    positions = run.positions(numbers)
    episodes, tracks = run.finished.rows[positions], np.zeros((len(numbers), len(agents)), TRACK_ROW)
    if list(agents) == [""]:
        tracks[:, 0] = episodes[list(TRACK_ROW.names or ())]
    elif any(agents):
        for own, (file, position, _) in zip(tracks, run.finished.places[positions].tolist(), strict=True):
            summary = run.files[file]
            first, last = summary.owners.searchsorted((position, position + 1)).tolist()
            own[:] = summary.tracks[[summary.agents.index(agent, first, last) for agent in agents]]
    return episodes, tracks
