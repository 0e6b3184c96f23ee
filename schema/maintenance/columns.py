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


def discard_unfinished(catalog: Catalog, run: Snapshot, name: str, numbers: Sequence[int] | None = None) -> bool:
    """Remove the versions of a name that a killed call left, and return whether there were any.

    With `numbers`, only those that have one of these episodes go. Other processes may be adding those of the rest.
    """
    files = [file for file in run.replaced if file.kind == "derived" and file.description["name"] == name]
    versions = {
        version_of(file) for file in files if numbers is None or np.isin(file.episodes["episode"], numbers).any()
    }
    with contextlib.suppress(FileInUse):
        catalog.folder.remove(run.id, *(file.key.name for file in files if version_of(file) in versions))
    return bool(versions)


def delete_columns(catalog: Catalog, run: Snapshot, name: str) -> None:
    catalog.folder.check_writable()
    known = [key.removeprefix("derived.") for key in run.added if key != "frame"]
    had_unfinished = discard_unfinished(catalog, run, name := str(name).removeprefix("derived."))
    if name not in known and not had_unfinished:
        raise NotFound(f"the run {run.label['name']!r} has no derived.{name}. {suggest(name, known, 'derived names')}")
    empty: FileDescription = {"kind": "derived", "run": run.description, "name": name, "version": run.next_version()}
    make_current(catalog, empty, run)
