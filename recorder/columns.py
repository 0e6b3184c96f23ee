"""Adds derived columns to stored episodes. `add_columns` computes them with a function, and `derive` with a policy."""

import contextlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import Executor
from typing import Any, NamedTuple, Protocol

import numpy as np

from ..schema.arguments import whole_number
from ..schema.episode import Episode
from ..schema.errors import Error, listing, warn
from ..schema.maintenance.columns import discard_version, make_current
from ..schema.records import FileDescription, policy_identity
from ..schema.run import Run
from ..schema.runtime.signals import signals_deferred, sigterm_as_interrupt
from ..schema.runtime.terminal import progress_bar
from ..schema.storage.catalog import Catalog
from ..schema.storage.snapshot import Snapshot
from ..schema.trees import leaves_of
from ..schema.write.log import OpenEpisode
from ..schema.write.run_writer import RunWriter
from ..schema.write.signature import Field
from .additions import numbers_by_run
from .options import check_executor
from .policies.identity import describe_function
from .seeding import global_generators_restored
from .stored import addition_writer


class ColumnJob(Protocol):
    """What computes one run's columns. It is sent to workers, or else runs in this process."""

    @property
    def description(self) -> FileDescription: ...

    def open_writer(self) -> RunWriter: ...

    def run(self, writer: RunWriter, numbers: Sequence[int]) -> None: ...


def check_name(name: object, run: Snapshot) -> None:
    if not isinstance(name, str) or not name.isidentifier() or name.startswith("_"):
        raise Error(f"the name {name!r} must be an identifier that does not start with '_', to be used in SQL.")
    for other in (key.removeprefix("derived.") for key in run.added if key != "frame"):
        if other != name and other.lower() == name.lower():
            raise Error(f"{other!r} and {name!r} differ only in case, which SQL ignores. Choose another.")


def run_jobs(
    jobs: Sequence[tuple[ColumnJob, Sequence[int]]],
    num_envs: int,
    workers: int,
    executor: Executor | None,
    progress: bool | None,
) -> None:
    """Run each job on its numbered episodes."""
    workers, executor = whole_number("workers", workers, 1), check_executor(executor)
    name, total = jobs[0][0].description["name"], sum(len(numbers) for _, numbers in jobs)
    with sigterm_as_interrupt(), global_generators_restored():
        if workers > 1 or executor is not None:
            from .workers.pool import run_in_workers

            tasks = {job.description["run"]["id"]: (job, numbers) for job, numbers in jobs}
            return run_in_workers(tasks, num_envs, workers, executor, progress, name)
        writers: list[RunWriter] = []
        with progress_bar(progress, name, total, lambda: (sum(one.progress().episodes for one in writers), "episodes")):
            for job, numbers in jobs:
                with contextlib.closing(job.open_writer()) as writer:
                    writers.append(writer)
                    job.run(writer, numbers)


def add_columns(
    catalog: Catalog,
    episodes: Run | Episode | Iterable[Episode],
    function: Callable[[Episode], Mapping[str, Any]],
    name: str,
    overwrite: bool,
    workers: int,
    executor: Executor | None,
    progress: bool | None,
) -> None:
    """Add columns, as `Database.add_columns` describes. They are a version that counts only once all are written."""
    if not callable(function):
        raise Error(f"add_columns takes a function from an episode to a dict of arrays, not {function!r:.80}.")
    catalog.folder.check_writable()
    maker = describe_function(function)
    jobs: list[tuple[ColumnJob, Sequence[int]]] = []
    replaced = {}
    for run_id, numbers in numbers_by_run(episodes, "columns").items():
        check_name(name, run := catalog.get(run_id))
        description: FileDescription = {"kind": "derived", "run": run.description, "name": name}
        description.update(maker, version=run.next_version())  # type: ignore[call-arg, typeddict-item]
        _check_nothing_is_lost(run, description, numbers, overwrite)
        replaced[run_id] = run if overwrite else None
        jobs.append((_FunctionJob(Run(catalog, run_id), function, description), numbers))
    if not jobs:
        return warn(f"no episode was given, so derived.{name} was added to none.")
    try:
        run_jobs(jobs, 1, workers, executor, progress)
    except BaseException:
        for job, _ in jobs:
            with contextlib.suppress(Error):
                discard_version(catalog, job.description)
        raise
    with signals_deferred():
        for job, _ in jobs:
            make_current(catalog, job.description, replaced[job.description["run"]["id"]])


def _check_nothing_is_lost(run: Snapshot, new: FileDescription, numbers: Sequence[int], overwrite: bool) -> None:
    """The function that made a name's values may add those of more episodes. Anything else replaces all of them."""
    if (places := run.added.get(column := f"derived.{new['name']}")) is None:
        return
    having, has = run.numbers[places["file"] >= 0], f"the run {run.label['name']!r} already has {column}"
    if overwrite and len(left_out := np.setdiff1d(having, numbers)):
        raise Error(
            f"{has} in episode {listing(left_out.tolist())}, which would lose it. Give those episodes too, or first "
            "delete it with db.delete_columns."
        )
    old = next(
        file.description for file in run.files if file.kind == "derived" and file.description["name"] == new["name"]
    )
    is_other = policy_identity(old) != policy_identity(new)
    if not overwrite and (is_other or np.isin(numbers, having).any()):
        raise Error(
            f"{has}{', from another function' * is_other}. Choose another name, or replace it with overwrite=True "
            "(--overwrite)."
        )


class _FunctionJob(NamedTuple):
    stored: Run
    function: Callable[[Episode], Mapping[str, Any]]
    description: FileDescription

    def open_writer(self) -> RunWriter:
        return addition_writer(self.stored._catalog.folder, self.description, self.stored._current_snapshot())

    def run(self, writer: RunWriter, numbers: Sequence[int]) -> None:
        run, log = self.stored._current_snapshot(), writer.log
        has_agents = any(file.agents for file in run.files)
        for number, position in zip(numbers, run.positions(np.array(numbers, np.int64)).tolist(), strict=True):
            episode = Episode(self.stored, run, position) if position >= 0 else self.stored[number]
            if writer.alert:
                writer.check()
            log.begin(added := OpenEpisode(number, None))
            try:
                for track in map(episode.agent, episode.agents) if has_agents else [episode]:
                    if length := len(track):
                        columns = _checked(self.function(track), length)
                        log.extend(added.id, length, {Field(track._agent or "", "outputs"): columns}, None)
            except BaseException as error:
                log.drop(added)
                error.add_note(
                    f"This was in {episode._title()}. Nothing was stored as derived.{self.description['name']}."
                )
                raise
            log.end(added)


def _checked(result: Any, length: int) -> dict[str, Any]:
    if not (hasattr(result, "keys") and (columns := dict(result))):
        raise Error(f"the function must return a dict of arrays by name, and it returned {result!r:.80}.")
    for name, column in columns.items():
        for leaf in [column] if type(column) is np.ndarray else leaves_of(column):
            has_rows = (
                hasattr(leaf, "__len__") and not isinstance(leaf, str | bytes) and getattr(leaf, "ndim", None) != 0
            )
            if not has_rows or len(leaf) != length:
                found = f"{len(leaf):,} rows" if has_rows else f"the single value {leaf!r:.40}"
                raise Error(f"{name!r} has {found}, and must have one for each of the {length:,} steps.")
    return columns
