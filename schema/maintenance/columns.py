"""Replaces and deletes derived columns, by publishing a marker of a whole version and of those it replaces."""

import contextlib
import functools

from ..errors import FileInUse, NotFound, suggest
from ..records import FileDescription
from ..storage.catalog import Catalog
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


def discard_version(catalog: Catalog, columns: FileDescription) -> None:
    """Remove the files of a version that never came to count."""
    run = catalog.get(columns["run"]["id"])
    catalog.folder.remove(run.id, *(file.key.name for file in run.replaced if version_of(file) == columns["version"]))


def delete_columns(catalog: Catalog, run: Snapshot, name: str) -> None:
    catalog.folder.check_writable()
    known = [key.removeprefix("derived.") for key in run.added if key != "frame"]
    if (name := str(name).removeprefix("derived.")) not in known:
        raise NotFound(f"the run {run.label['name']!r} has no derived.{name}. {suggest(name, known, 'derived names')}")
    empty: FileDescription = {"kind": "derived", "run": run.description, "name": name, "version": run.next_version()}
    make_current(catalog, empty, run)
