"""The `Store` for a database in a local or mounted folder."""

import contextlib
import os
import re
import shutil
import stat
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import BinaryIO, TypeVar

from ..errors import Damaged, Error, FileInUse, FileRemoved
from .files import atomic_write, remove_file, sync, sync_folder, writing
from .store import ChangeToken, FileStat, Listing
from .windows import is_network_share, open_shared, resolved, when_free, when_readable

T = TypeVar("T")
R = TypeVar("R")

# Some file systems' timestamps are this coarse, so a second change within this time may leave them the same.
_TIMESTAMP_RESOLUTION_NS = 2_000_000_000
_ABANDONED_SECONDS = 3600  # A temporary file that is untouched for this long has lost its writer.
_TEMPORARY_NAME = re.compile(r"\.[0-9a-f]{12}\.tmp")
_NETWORK_FILE_SYSTEMS = re.compile(
    r"nfs\d*|cifs|smb\d*(fs)?|afpfs|webdav|lustre|gpfs|beegfs|ceph|panfs|wekafs|afs|9p|(mac)?fuse(\..*)?"
)


def _link_message(path: object) -> str:
    return f"{path} is a link or a special file, which rollbook does not follow. Put a real copy in its place."


def _visible_names(folder: str) -> set[str]:
    return {name for name in when_readable(os.listdir, folder) if name[0] != "."}


class DiskStore:
    """A `Store` on a file system. It never follows a link: in someone else's database, one could lead anywhere."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = resolved(Path(path).expanduser())

    def locate(self, name: str) -> Path:
        return self.path / name

    def _text_path(self, name: str) -> str:
        """As `locate`, without the cost of a `Path`, which would dominate listing thousands of runs."""
        return f"{self.path}/{name}".replace("/", os.sep)

    def list_names(self, folder: str) -> list[str]:
        path = self.path / folder
        try:
            if path.is_symlink():
                raise Error(_link_message(path))
            return when_readable(os.listdir, path)
        except OSError as error:
            if any(map(os.path.isfile, (path, *path.parents))):  # The error for this differs between systems.
                raise Error(f"{path} is not a rollbook database: it is a file, or lies under one.") from None
            if isinstance(error, FileNotFoundError):
                return []
            raise Error(f"cannot read {path}: {error.strerror}.") from error

    def read(self, name: str, max_bytes: int) -> bytes | None:
        path = self._text_path(name)
        try:
            found = when_free(path, lambda: os.lstat(path))
            if not stat.S_ISREG(found.st_mode) or os.path.islink(os.path.dirname(path)):
                raise Damaged(_link_message(path))
            with when_free(path, lambda: open_shared(path)) as file:
                return file.read(min(max_bytes, os.fstat(file.fileno()).st_size))
        except (FileNotFoundError, NotADirectoryError):
            return None
        except FileInUse as error:
            raise Damaged(str(error)) from None
        except OSError as error:
            raise Damaged(f"cannot read {path}: {error.strerror}.") from error

    def copy_out(self, name: str, file: BinaryIO) -> None:
        try:
            source = when_readable(open_shared, self.locate(name))
        except FileNotFoundError:
            raise FileRemoved(self.locate(name)) from None
        with source:
            shutil.copyfileobj(source, file, 1 << 20)

    def map(self, function: Callable[[T], R], items: Iterable[T]) -> list[R]:
        return [function(item) for item in items]

    def change_token(self, folder: str, mutable_file: str) -> ChangeToken | None:
        if sys.platform == "win32":  # There, a folder on FAT, exFAT or a share may change and keep its times.
            return None
        try:
            stats = os.lstat(f"{self.path}/{folder}"), os.lstat(f"{self.path}/{folder}/{mutable_file}")
        except OSError:
            return None
        times = tuple(moment for found in stats for moment in (found.st_mtime_ns, found.st_ctime_ns))
        return times if time.time_ns() - max(times) > _TIMESTAMP_RESOLUTION_NS else None

    def list_files(self, parent: str, folders: Sequence[str]) -> list[Listing]:
        return [self._list_folder(self._text_path(f"{parent}/{folder}")) for folder in folders]

    def _list_folder(self, path: str) -> Listing:
        if os.path.islink(path):
            return Listing({}, [_link_message(path)])
        while True:
            try:
                # A listing is not atomic: during a compaction it could miss both the old file and the new one.
                # So list twice, and repeat until nothing was removed in between.
                before, names = _visible_names(path), _visible_names(path)
                with contextlib.suppress(FileNotFoundError):
                    stats = {name: os.lstat(path + os.sep + name) for name in sorted(names)}
                    if before <= names:
                        break
            except (FileNotFoundError, NotADirectoryError):
                return Listing({}, [])
            except OSError as error:
                return Listing({}, [f"{path} cannot be read ({error.strerror}), and is left out."])
        files = {name: FileStat(s.st_size, s.st_mtime_ns) for name, s in stats.items() if stat.S_ISREG(s.st_mode)}
        return Listing(files, [_link_message(path + os.sep + n) for n in stats if n not in files and n.endswith(".h5")])

    def check_writable(self, folder: str) -> None:
        nearest = next(path for path in (self.path / folder, *(self.path / folder).parents) if path.exists())
        if not os.access(nearest, os.W_OK):
            raise Error(f"cannot write to {self.path}: no permission to write in {nearest}.")

    def make_folder(self, folder: str) -> None:
        path = self.path / folder
        with writing(self.path):
            if path.is_symlink():
                raise Error(_link_message(path))
            if not path.is_dir():
                try:
                    path.mkdir(parents=True, exist_ok=True)
                except FileExistsError:
                    # No error if another process created the folder and removed it again meanwhile.
                    if os.path.lexists(path) and not path.is_dir():
                        raise
                sync_folder(path.parent)

    def put(self, name: str, write: Callable[[BinaryIO], object], *, make_folder: bool = True) -> None:
        """Tries again if another process removes the empty folder or the temporary file as a leftover."""
        with writing(self.path):
            for attempts_left in (2, 1, 0):
                try:
                    if make_folder or (self.path / name).parent.is_symlink():  # A link is refused there.
                        self.make_folder(name.rpartition("/")[0])
                    with atomic_write(self.path / name) as temporary, temporary.open("x+b") as file:
                        _try_lock(file)
                        write(file)
                        file.flush()
                        sync(file.fileno())
                    return sync_folder((self.path / name).parent)
                except FileNotFoundError:
                    if not attempts_left:
                        raise

    def remove(self, name: str) -> None:
        with writing(self.path):
            remove_file(self.path / name)

    def remove_leftovers(self, folder: str) -> None:
        path = self.path / folder
        with contextlib.suppress(OSError):
            if not path.is_symlink():
                for leftover in list(self._leftovers(path)):
                    with contextlib.suppress(OSError):
                        leftover.unlink()
            path.rmdir()

    def _leftovers(self, folder: Path) -> Iterator[Path]:
        for entry in list(os.scandir(folder)):
            if _TEMPORARY_NAME.fullmatch(entry.name) and entry.is_file(follow_symlinks=False):
                with contextlib.suppress(OSError), open(entry, "rb") as file:
                    # A live writer locks its file. Another machine's lock may not show, so on a network go by age.
                    if (_try_lock(file) and not self.on_network()) or is_abandoned(entry):
                        yield Path(entry)

    def on_network(self) -> bool:
        if sys.platform == "win32":
            return is_network_share(self.path)
        import psutil

        # Before version 6, the public function asks every mount for its limits, and so waits for a dead network one.
        mounts = psutil.disk_partitions if psutil.version_info >= (6,) else psutil._psplatform.disk_partitions
        above = []
        with contextlib.suppress(OSError):  # A container may hide the table of mounts.
            above = [mount for mount in mounts(all=True) if self.path.is_relative_to(mount.mountpoint)]
        # The deepest mount point applies, and of two at the same place the later one.
        mount = max(reversed(above), key=lambda mount: len(mount.mountpoint), default=None)
        return mount is not None and bool(_NETWORK_FILE_SYSTEMS.fullmatch(mount.fstype))


def is_abandoned(path: str | os.PathLike[str]) -> bool:
    """Whether a temporary file is so old that its writer must have died."""
    return time.time() - os.lstat(path).st_mtime > _ABANDONED_SECONDS


def _try_lock(file: BinaryIO) -> bool:
    """Try to lock a file until it is closed or its process ends."""
    if sys.platform == "win32":  # No lock is needed, since an open file cannot be removed.
        return True
    import fcntl

    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError:
        return False
    return True
