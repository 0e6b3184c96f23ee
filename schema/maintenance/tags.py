"""Changes the two things about a run that may change: its name and its tags."""

import functools
from collections.abc import Mapping
from typing import Any

from ..description import check_name, check_tags
from ..errors import Error
from ..records import FileDescription
from ..storage.catalog import Catalog
from ..storage.parts import is_in_parts
from ..storage.snapshot import Snapshot
from ..write.shard import ShardWriter


def rename(catalog: Catalog, run: Snapshot, name: str) -> None:
    folder = catalog.folder
    folder.check_writable()
    check_name(name)
    if any(other.id != run.id for other in catalog.named([name])):
        raise Error(f"a run named {name!r} already exists in {folder.path}. Choose another name.")
    if name != run.label["name"] and is_in_parts(run.description):
        # A deletion of nothing. It keeps the job's next run out of this one.
        description: FileDescription = {"kind": "deletion", "run": run.description, "closing": run.closing(name)}
        folder.publish(run.id, "deletion", functools.partial(ShardWriter().write, description=description))
    folder.write_label(run.id, name, run.label["tags"])
    catalog.refresh_names([name, run.label["name"]])


def tag(catalog: Catalog, run: Snapshot, tags: Mapping[str, Any]) -> None:
    """Add or change tags. A tag that is set to None is removed."""
    catalog.folder.check_writable()
    changes = check_tags(tags)
    merged = {key: value for key, value in (run.label["tags"] | changes).items() if changes.get(key, True) is not None}
    catalog.folder.write_label(run.id, run.label["name"], merged)
