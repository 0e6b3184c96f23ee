"""`Database.add_columns`: stores what a function computes from each whole episode as derived columns."""

import contextlib
import functools
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Executor
from typing import Any

import numpy as np

from ..schema.episode import Episode
from ..schema.errors import Error, listing, warn
from ..schema.maintenance.columns import discard_unfinished, files_of_version, make_current
from ..schema.records import FileDescription, policy_identity
from ..schema.run import Run
from ..schema.runtime.signals import signals_deferred
from ..schema.storage.catalog import Catalog
from ..schema.storage.snapshot import Snapshot
from ..schema.trees import leaves_of
from ..schema.write.log import OpenEpisode
from ..schema.write.run_writer import RunWriter
from ..schema.write.signature import Field
from .additions import Episodes, addition_job, episodes_at, numbers_by_run, run_additions
from .policies.identity import describe_function


def check_name(name: object, run: Snapshot) -> None:
    if not isinstance(name, str) or not name.isidentifier() or name.startswith("_"):
        raise Error(f"the name {name!r} must be an identifier that does not start with '_', to be used in SQL.")
    for other in (key.removeprefix("derived.") for key in run.added if key != "frame"):
        if other != name and other.lower() == name.lower():
            raise Error(f"{other!r} and {name!r} differ only in case, which SQL ignores. Choose another.")


def add_columns(
    catalog: Catalog,
    episodes: Episodes,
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
    wanted, maker = numbers_by_run(catalog, episodes, "add_columns"), describe_function(function)
    if not wanted:
        return warn(f"no episode was given, so derived.{name} was added to none.")
    before, new = {run: run._current_snapshot() for run in wanted}, {}
    for run, snapshot in before.items():
        check_name(name, snapshot)
        description: FileDescription = {"kind": "derived", "run": snapshot.description, "name": name}
        description.update(maker, version=snapshot.next_version())  # type: ignore[call-arg, typeddict-item]
        _check_nothing_is_lost(snapshot, description, wanted[run], overwrite)
        new[run] = description
    jobs = [addition_job(run, wanted[run], new[run], functools.partial(_compute, function, name)) for run in wanted]
    try:
        count = run_additions(wanted, jobs, name, progress, workers, executor)
        if count > sum(len(file.episodes) for own in new.values() for file in files_of_version(catalog, own)):
            raise Error(f"another process has added or deleted derived.{name} in these episodes meanwhile.")
    except BaseException:
        for run, description in new.items():
            with contextlib.suppress(Error):
                catalog.folder.remove(run.id, *(file.key.name for file in files_of_version(catalog, description)))
        raise
    with signals_deferred():
        for run, description in new.items():
            make_current(catalog, description, before[run] if overwrite else None)
    for run, snapshot in before.items():
        discard_unfinished(catalog, snapshot, name, wanted[run])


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
    old = next(file for file in run.files if file.kind == "derived" and file.description["name"] == new["name"])
    is_other = policy_identity(old.description) != policy_identity(new)
    if not overwrite and (is_other or np.isin(numbers, having).any()):
        has += ", from another function" if is_other else ""
        raise Error(f"{has}. Choose another name, or replace it with overwrite=True (--overwrite).")


def _compute(
    function: Callable[[Episode], Mapping[str, Any]], name: str, run: Run, writer: RunWriter, numbers: Sequence[int]
) -> None:
    has_agents, log = any(file.agents for file in run._current_snapshot().files), writer.log
    for episode in episodes_at(run, numbers):
        if writer.alert:
            writer.check()
        log.begin(added := OpenEpisode(episode.index, None))
        try:
            for track in map(episode.agent, episode.agents) if has_agents else [episode]:
                if length := len(track):
                    columns = _checked(function(track), length)
                    log.extend(added.id, length, {Field(track._agent or "", "outputs"): columns}, None)
        except BaseException as error:
            error.add_note(f"This was in {episode._title()}. Nothing was stored as derived.{name}.")
            raise
        log.end(added)


def _checked(result: Any, length: int) -> dict[str, Any]:
    if not (hasattr(result, "keys") and (columns := dict(result))):
        raise Error(f"the function must return a dict of arrays by name, and it returned {result!r:.80}.")
    for name, column in columns.items():
        for leaf in [column] if type(column) is np.ndarray else leaves_of(column):
            is_single = isinstance(leaf, str | bytes) or not hasattr(leaf, "__len__") or getattr(leaf, "ndim", 1) == 0
            if is_single or len(leaf) != length:
                found = f"the single value {leaf!r:.40}" if is_single else f"{len(leaf):,} rows"
                raise Error(f"{name!r} has {found}, and must have one for each of the {length:,} steps.")
    return columns
