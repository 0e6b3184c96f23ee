"""The `Store` protocol: what a database needs from the place that holds its files.

`DiskStore` and `S3Store` implement it. To add another, implement it and choose it in `folder._open_store`.
Shards outside a local folder are opened in `file_summary._hdf5_source`.
"""

from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import BinaryIO, NamedTuple, Protocol, TypeVar

T = TypeVar("T")
R = TypeVar("R")

# Compared only for equality. See `Store.change_token`.
ChangeToken = tuple[int, ...]


class FileStat(NamedTuple):
    """A file's size in bytes, and a number that changes when it is replaced, such as its modification time."""

    size: int
    version: int


class Listing(NamedTuple):
    """The files of one folder by name, and a message for each entry that cannot be used."""

    files: dict[str, FileStat]
    problems: list[str]


class Store(Protocol):
    """The files of one database, which any number of processes may use at once.

    Files and folders are named by their path inside the database, with "/" between the parts and "" for the root.
    """

    @property
    def path(self) -> Path | str:
        """The database's root: a Path for a local folder, and a URL as text for anything else."""

    def locate(self, name: str) -> Path | str:
        """The full path or URL of a file or folder, whether or not it exists."""

    def list_names(self, folder: str) -> list[str]:
        """The names of a folder's entries, in any order. Empty if the folder does not exist."""

    def list_files(self, parent: str, folders: Sequence[str]) -> list[Listing]:
        """A listing of each of these subfolders of `parent`, without hidden files. A missing folder is empty.

        Compaction adds a file and then removes the ones that it replaces. A listing taken meanwhile must have the
        old files or the new one, and never miss both.
        """

    def change_token(self, folder: str, mutable_file: str) -> ChangeToken | None:
        """A cheap value that changes whenever a folder's entries do, or the one file in it that may be rewritten.

        None if the store cannot guarantee that. The caller must then list the folder.
        """

    def read(self, name: str, max_bytes: int) -> bytes | None:
        """Up to `max_bytes` from the start of a file, or None if it does not exist."""

    def copy_out(self, name: str, file: BinaryIO) -> None:
        """Copy a whole file into `file`, a block at a time. Raises `FileRemoved` if it has gone."""

    def map(self, function: Callable[[T], R], items: Iterable[T]) -> list[R]:
        """Apply a function that reads from this store to each item. Results keep their order. May use threads."""

    def check_writable(self, folder: str) -> None:
        """Raise `Error` if writing under `folder` is known to fail. Writes nothing."""

    def make_folder(self, folder: str) -> None:
        """Create a folder and its parents, unless they exist."""

    def put(self, name: str, write: Callable[[BinaryIO], object], *, make_folder: bool = True) -> None:
        """Create or replace a file atomically: readers see all of it or none.

        `write` fills an empty, seekable file. It may be called again, with a new file, if an attempt fails.
        Without `make_folder`, a store that has folders fails if the file's is missing.
        """

    def remove(self, name: str) -> None:
        """Remove a file, if it exists. Raises `FileInUse` if another program prevents that."""

    def remove_leftovers(self, folder: str) -> None:
        """Remove the temporary files of killed writers, and then the folder if it is empty. Spares live writers."""

    def on_network(self) -> bool:
        """Whether the files are on another machine, where file locks, and so SQLite, cannot be relied on."""
