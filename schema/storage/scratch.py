"""The scratch folder: the local home of the SQLite index, and of what a large query spills to disk."""

import contextlib
import hashlib
import os
import shutil
from pathlib import Path

from .disk import is_abandoned
from .store import Store
from .windows import is_extended

SPILL = ".spill-"  # The start of the name of a query's folder.


def scratch_folder(store: Store, read_only: bool) -> Path:
    """The database's own folder if it is local and writable, and otherwise a folder in the user's cache."""
    path = store.path
    # SQLite and DuckDB are given only paths of the usual form and length.
    if read_only or isinstance(path, str) or store.on_network() or is_extended(path):
        return user_cache_folder(store)
    written = [path, *path.glob("index.sqlite*")]
    unusable = any(part.is_symlink() or (part.exists() and not os.access(part, os.W_OK)) for part in written)
    return user_cache_folder(store) if unusable else path


def user_cache_folder(store: Store) -> Path:
    """This database's folder in the user's cache directory."""
    import platformdirs

    key = hashlib.sha256(os.fsencode(store.path)).hexdigest()[:24]
    return platformdirs.user_cache_path("rollbook") / key


def prune(scratch: Path) -> None:
    """Remove what killed queries have left, and the copies of steps that earlier releases kept in `cache/`."""
    shutil.rmtree(scratch / "cache", ignore_errors=True)
    for path in list(scratch.glob(f"{SPILL}*")):
        with contextlib.suppress(OSError):
            if all(map(is_abandoned, [path, *path.iterdir()])):  # Otherwise the query may still be running.
                shutil.rmtree(path)
