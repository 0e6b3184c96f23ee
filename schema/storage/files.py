"""Atomic writes to local files, and what to do when a write fails or a file is removed during a read."""

import contextlib
import functools
import os
import re
import stat
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import ParamSpec, TypeVar

from ..description import random_id
from ..errors import Error, FileRemoved
from .windows import when_free

P = ParamSpec("P")
T = TypeVar("T")
MAX_RETRIES = 20  # How often to list a run again because a listed file was removed before it could be read.


def retry_if_removed(read: Callable[P, T]) -> Callable[P, T]:
    """Retry a function that lists files and then reads them, since another process may compact them in between."""

    @functools.wraps(read)
    def retrying(*args: P.args, **kwargs: P.kwargs) -> T:
        for _ in range(MAX_RETRIES):
            with contextlib.suppress(FileRemoved):
                return read(*args, **kwargs)
        return read(*args, **kwargs)

    return retrying


def url_scheme(path: str) -> str | None:
    """The start of a URL, such as "https://". The rest may hold a password, and is not to be shown."""
    found = re.match(r"[\w+.-]{2,}://", path)
    return found[0] if found else None


@contextlib.contextmanager
def writing(path: Path | str) -> Iterator[None]:
    """Turn an OSError in the block into an `Error` that names `path`."""
    try:
        yield
    except OSError as error:
        raise Error(f"cannot write to {path}: {error.strerror or error}.") from error


@contextlib.contextmanager
def atomic_write(path: Path) -> Iterator[Path]:
    """Write a file atomically: yields a temporary path, which is renamed to `path` if the block succeeds."""
    temporary = _temporary_beside(path)
    try:
        yield temporary
        move(temporary, path)
    finally:
        with contextlib.suppress(OSError):
            temporary.unlink()


def move(source: Path, target: Path) -> None:
    """Rename a file or a folder. A file at `target` is replaced."""
    when_free(target, lambda: os.replace(source, target))


def remove_file(path: Path) -> None:
    """Remove a file, if it exists. Those who have it open through `windows.open_shared` can go on reading it."""
    if sys.platform != "win32":
        path.unlink(missing_ok=True)
        return
    # On some of Windows' file systems a removed file stays listed, and unreadable, until its last reader closes it.
    # So it first gets a temporary name, which readers ignore and compact clears.
    hidden = _temporary_beside(path)
    with contextlib.suppress(FileNotFoundError):
        when_free(path, lambda: os.rename(path, hidden))
    with contextlib.suppress(OSError):
        hidden.chmod(stat.S_IWRITE)
        hidden.unlink()


def _temporary_beside(path: Path) -> Path:
    return path.with_name(f".{random_id()[:12]}.tmp")


def sync_folder(folder: Path) -> None:
    """Flush a folder's entries to disk, where the system allows it."""
    with contextlib.suppress(OSError):  # Windows and some network file systems cannot.
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            sync(descriptor)
        finally:
            os.close(descriptor)


def sync(descriptor: int) -> None:
    """Flush an open file to disk, so that it survives a power failure."""
    os.fsync(descriptor)
    if sys.platform == "darwin":  # There, fsync leaves the data in the drive's own cache.
        import fcntl

        with contextlib.suppress(OSError):  # Network file systems cannot.
            fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
