"""Replaces and deletes derived columns, by publishing a marker of a whole version and of those it replaces."""

import contextlib
import functools
from collections.abc import Sequence

import numpy as np

from ..errors import FileInUse, NotFound, suggest
from ..records import FileDescription
from ..storage.catalog import Catalog
from ..storage.file_summary import FileSummary
from ..storage.snapshot import Snapshot
from ..storage.versions import version_of
from ..write.shard import ShardWriter


def make_current(catalog: Catalog, columns: FileDescription, replaced: Snapshot | None) -> None:
    """Let the version in this description count, in place of all that the snapshot `replaced` has under its name."""
    old = set(replaced.versions.declared(columns["name"])) if replaced else set()
    if replaced and any(file.description.get("name") == columns["name"] for file in replaced.files):
        old.add("")
    marker: FileDescription = {
        "kind": "replacement",
        "run": columns["run"],
        "name": columns["name"],
        "version": columns["version"],
        "replaces": sorted(old),
    }
    catalog.folder.publish(
        run_id := columns["run"]["id"], "replacement", functools.partial(ShardWriter().write, description=marker)
    )
    with contextlib.suppress(FileInUse):  # The marker hides them all the same, until `compact` removes them.
        catalog.folder.remove(run_id, *(file.key.name for file in catalog.get(run_id).outdated))
    catalog.get(run_id)


def files_of_version(catalog: Catalog, columns: FileDescription) -> list[FileSummary]:
    """The files of a version that does not count yet."""
    return [file for file in catalog.get(columns["run"]["id"]).replaced if version_of(file) == columns["version"]]


def discard_unfinished(catalog: Catalog, run: Snapshot, name: str, numbers: Sequence[int] | np.ndarray) -> bool:
    """Remove the files that a killed call left in `run` for only these episodes, and return whether there were any.

    That call may be alive, and about to finish. So the caller has stored these episodes' values, or is deleting them.
    """
    others = np.setdiff1d(run.numbers, numbers)
    files = [file for file in run.replaced if file.kind == "derived" and file.description["name"] == name]
    names = [file.key.name for file in files if not np.isin(file.episodes["episode"], others).any()]
    with contextlib.suppress(FileInUse):
        catalog.folder.remove(run.id, *names)
    return bool(names)


def delete_columns(catalog: Catalog, run: Snapshot, name: str) -> None:
    catalog.folder.check_writable()
    known = [key.removeprefix("derived.") for key in run.added if key != "frame"]
    had_unfinished = discard_unfinished(catalog, run, name := str(name).removeprefix("derived."), run.numbers)
    if name not in known and not had_unfinished:
        raise NotFound(f"the run {run.label['name']!r} has no derived.{name}. {suggest(name, known, 'derived names')}")
    empty: FileDescription = {"kind": "derived", "run": run.description, "name": name, "version": run.next_version()}
    make_current(catalog, empty, run)
