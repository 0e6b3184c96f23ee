"""The scratch folder: the local home of the SQLite index and the Parquet cache. Both can be rebuilt from `runs/`."""

import contextlib
import hashlib
import os
import shutil
from collections.abc import Collection
from pathlib import Path

from .disk import is_abandoned
from .store import Store
from .windows import is_extended

CACHE = "cache"


def scratch_folder(store: Store, read_only: bool) -> Path:
    """The database's own folder if it is local and writable, and otherwise a folder in the user's cache."""
    path = store.path
    # SQLite and DuckDB are given only paths of the usual form and length.
    if read_only or isinstance(path, str) or store.on_network() or is_extended(path):
        return user_cache_folder(store)
    written = [path, *path.glob("index.sqlite*"), *path.glob("cache*")]
    unusable = any(part.is_symlink() or (part.exists() and not os.access(part, os.W_OK)) for part in written)
    return user_cache_folder(store) if unusable else path


def user_cache_folder(store: Store) -> Path:
    """This database's folder in the user's cache directory."""
    import platformdirs

    key = hashlib.sha256(os.fsencode(store.path)).hexdigest()[:24]
    return platformdirs.user_cache_path("rollbook") / key


def remove_run_cache(scratch: Path, run_id: str) -> None:
    shutil.rmtree(scratch / CACHE / run_id, ignore_errors=True)


def prune_cache(scratch: Path, kept_run_ids: Collection[str]) -> None:
    """Remove the cache of every other run, and the temporary files that killed processes have left."""
    for path in list((scratch / CACHE).glob("*")):
        with contextlib.suppress(OSError):
            if path.name in kept_run_ids:
                if not path.is_symlink():
                    for leftover in filter(is_abandoned, list(path.glob(".*.tmp"))):
                        leftover.unlink()
            # A hidden folder is where a query spills to disk, and the query may still be running.
            elif not path.name.startswith(".") or all(map(is_abandoned, [path, *path.iterdir()])):
                shutil.rmtree(path)
