"""The folder or S3 prefix that is a database: where each file lives, and how it is created."""

import contextlib
import json
import os
import re
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from ..caching import cached_property
from ..description import random_id
from ..errors import Damaged, Error, FileInUse, FileRemoved, warn
from ..layout import FORMAT, check_format
from ..read.shard import close_shards
from ..records import FileKind, RunDescription, RunLabel
from ..validation import check_label
from .disk import DiskStore
from .file_summary import FileKey, FileSummary, summarise
from .files import url_scheme
from .scratch import prune, scratch_folder, user_cache_folder
from .store import ChangeToken, FileStat, Listing, Store

MARKER = "rollbook.json"
LABEL = "run.json"
RUNS = "runs"
_RUN_ID = re.compile("[0-9a-f]{32}")
_MAX_JSON_BYTES = 1 << 26

# What a file browser or a version control system leaves in a folder that its owner thinks is empty.
_IGNORED_NAMES = frozenset({"Thumbs.db", "desktop.ini", "lost+found"})

# Run names by database and run id, cached for the process, so that checking whether a name is free reads no
# file twice. A stale entry can at worst let two runs share a name, which readers tell apart.
_names_seen: dict[Path | str, dict[str, str]] = {}


class RunListing(NamedTuple):
    """A run's HDF5 files, the size and version of its run.json, and a message for each unusable entry."""

    keys: frozenset[FileKey]
    label_stat: FileStat | None
    problems: list[str]


def new_file_name(kind: FileKind) -> str:
    return f"{kind}-{random_id()[:16]}.h5"


def _open_store(path: str | os.PathLike[str]) -> Store:
    """The store for a path or URL that a user gave."""
    if not isinstance(path, str | os.PathLike):
        raise Error(f"a database is named by a path or an s3:// prefix, not by {path!r:.80}.")
    text = os.fspath(path)
    if text.lower().startswith("s3:/"):  # One slash is enough, since pathlib collapses the two.
        from .s3 import S3Store

        return S3Store(text)
    if scheme := url_scheme(text):
        raise Error(f"{scheme}... is a URL. A database is a folder or an s3:// prefix: copy it here first.")
    return DiskStore(path)


class DatabaseFolder:
    """The files of one database: the marker rollbook.json, and under `runs/` a folder for each run.

    Only `runs/` holds data. The index, under `scratch`, can be deleted at any time.
    `path` is a Path, or text for S3. Any number of processes may write at once, even to the same run.
    """

    def __init__(self, path: str | os.PathLike[str], read_only: bool = False) -> None:
        self.store = _open_store(path)
        self.path = self.store.path
        self.is_remote = isinstance(self.path, str)
        self.read_only = read_only
        self._published: dict[str, set[str]] = {}  # The names of the files that this object has added, by run id.

    def exists(self) -> bool:
        """Whether a database is here. A path that holds something else is an error."""
        entries = [name for name in self.store.list_names("") if name[0] != "." and name not in _IGNORED_NAMES]
        # Read even if it was not listed: a listing may miss a marker that is being replaced.
        marker_text = self.store.read(MARKER, _MAX_JSON_BYTES) if entries else None
        self._format_in(marker_text)
        if marker_text is not None or not entries:
            return bool(entries)
        # Only `runs/` was copied, or the marker is yet to come.
        if RUNS in entries and self.run_ids():
            return True
        raise Error(
            f"{self.path} is not a rollbook database: it holds other files and no {MARKER}. "
            "Name a database, or a new or empty folder to record into."
        )

    def require(self) -> None:
        """Raise unless a database is here."""
        if not self.exists():
            raise Error(f"there is no rollbook database at {self.path}. Check the path, or record into it first.")

    def check_writable(self) -> None:
        if self.read_only:
            raise Error(f"{self.path} was opened with read_only=True, so nothing can be written to it.")
        self.exists()
        self.store.check_writable(RUNS)

    @cached_property
    def scratch(self) -> Path:
        """The local folder that holds the index."""
        return scratch_folder(self.store, self.read_only)

    def run_ids(self) -> list[str]:
        return list(filter(_RUN_ID.fullmatch, self.store.list_names(RUNS)))

    def misnamed_folders(self) -> list[str]:
        """A message for each folder that is not named as a run, unless it is a copy of a run that is here.

        File browsers make such folders, as "ID copy". They are never read or changed.
        """
        messages = []
        for name in self.store.list_names(RUNS):
            if name[0] != "." and not _RUN_ID.fullmatch(name):
                [copy], original = self.contents([name]), _RUN_ID.findall(name)[:1]
                known = {key.name for run in self.contents(original) for key in run.keys}
                is_copy = any(key.name in known for key in copy.keys if key.name.startswith("run-"))
                if copy.keys and not is_copy and not any(map(self.was_deleted, original)):
                    messages.append(
                        f"{self.store.locate(f'{RUNS}/{name}')} is not named by a run's id, so it is left out. "
                        "Move its files into the folder that has their run's id as its name, or remove it."
                    )
        return messages

    def change_token(self, run_id: str) -> ChangeToken | None:
        """A value that changes whenever a run's folder does, or None if the store cannot guarantee that."""
        return self.store.change_token(f"{RUNS}/{run_id}", LABEL)

    def contents(self, run_ids: Sequence[str]) -> list[RunListing]:
        """List the folder of each of these runs."""

        def of_run(run_id: str, found: Listing) -> RunListing:
            keys = (FileKey(run_id, name, *stat) for name, stat in found.files.items() if name.endswith(".h5"))
            return RunListing(frozenset(keys), found.files.get(LABEL), found.problems)

        return [of_run(*pair) for pair in zip(run_ids, self.store.list_files(RUNS, run_ids), strict=True)]

    def locate(self, key: FileKey) -> Path | str:
        return self.store.locate(f"{RUNS}/{key.run_id}/{key.name}")

    def label(self, run_id: str) -> RunLabel | None:
        """A run's name and tags, or None if its run.json has not arrived yet."""
        text = self.store.read(f"{RUNS}/{run_id}/{LABEL}", _MAX_JSON_BYTES)
        try:
            return None if text is None else check_label(json.loads(text))
        except (ValueError, KeyError, TypeError, RecursionError):
            raise Damaged(
                f"{self.store.locate(f'{RUNS}/{run_id}/{LABEL}')} is damaged, so the run shows the name and tags "
                "that it was recorded with. Renaming or tagging the run writes it anew."
            ) from None

    def current_names(self, run_ids: Sequence[str]) -> list[str | None]:
        """The name in each run's run.json, or None where that is missing or damaged."""

        def name_of(run_id: str) -> str | None:
            with contextlib.suppress(Damaged):
                if label := self.label(run_id):
                    return label["name"]
            return None

        return self.store.map(name_of, run_ids)

    def runs_named(self, name: str) -> list[str]:
        """The ids of the runs that have this name, not counting deleted ones."""

        def name_of(run_id: str) -> str:
            recorded = (file.description["run"]["name"] for file in self._files_of_kind(run_id, "run"))
            return self.current_names([run_id])[0] or next(recorded, "")

        seen = _names_seen.setdefault(self.path, {})
        new = list(filter(_RUN_ID.fullmatch, set(self.store.list_names(RUNS)).difference(seen)))
        seen |= {run_id: found for run_id, found in zip(new, self.store.map(name_of, new), strict=True) if found}
        candidates = [run_id for run_id, known in list(seen.items()) if known == name]
        return [run_id for run_id in candidates if name_of(run_id) == name and not self.was_deleted(run_id)]

    def was_deleted(self, run_id: str) -> bool:
        """Whether a run was deleted as a whole. Its id can then never hold episodes again."""
        return any(file.description.get("whole_run") for file in self._files_of_kind(run_id, "deletion"))

    def _files_of_kind(self, run_id: str, kind: FileKind) -> Iterator[FileSummary]:
        for key in sorted(self.contents([run_id])[0].keys):
            if key.name.startswith(f"{kind}-"):
                with contextlib.suppress(Damaged, FileRemoved):
                    yield summarise(self.locate(key), key)

    def create(self) -> None:
        """Create the database, unless it exists."""
        self.check_writable()
        if not self.store.read(MARKER, 1):
            self._write_json(MARKER, {"format": FORMAT})
        self.store.make_folder(RUNS)

    def create_run(self, run_id: str) -> None:
        self.create()
        self.store.make_folder(f"{RUNS}/{run_id}")

    def require_run(self, run_id: str) -> None:
        """Raise if a run's folder has gone. Making it again would split the run between two places."""
        if not self.store.read(f"{RUNS}/{run_id}/{LABEL}", 1) and not self.store.list_names(f"{RUNS}/{run_id}"):
            raise Error(
                f"cannot write to {self.path}: the run's folder is no longer there. If the database was moved or "
                "renamed, it has the episodes that were written before, and resume=True (--resume) records the rest."
            )

    def workspace(self) -> Path:
        """A local folder for the anonymous temporary files of a process that writes to a run."""
        # On Windows such files have names, and would make a copy of the database's folder fail.
        if isinstance(self.path, str) or sys.platform == "win32":
            return Path(tempfile.gettempdir())
        return self.path / RUNS  # Not the run's own folder, which another process may remove while it is empty.

    def write_label(self, run_id: str, name: str, tags: dict[str, Any]) -> None:
        self._write_json(f"{RUNS}/{run_id}/{LABEL}", {"name": name, "tags": tags})
        _names_seen.get(self.path, {}).pop(run_id, None)

    def publish(self, run_id: str, kind: FileKind, write: Callable[[BinaryIO], object]) -> None:
        """Add an HDF5 file to a run that this process is writing. Only the run's own file may create its folder."""
        name = new_file_name(kind)
        self._published.setdefault(run_id, set()).add(name)
        if kind != "run":
            self.require_run(run_id)
        self.put(run_id, name, write, may_be_first=kind == "run")

    def publish_asset(self, run: RunDescription, key: str, write: Callable[[BinaryIO], object]) -> None:
        """As `publish`, under a name that all the run's writers compute alike, unless that file exists.

        Each part of a job has a name of its own, so that copying one's folder over another's replaces nothing.
        """
        name = "-".join(["asset", key, *(part[:8] for part in run.get("parts", [])[:1] if part.isalnum())]) + ".h5"
        if self.store.read(f"{RUNS}/{run['id']}/{name}", 1) is None:
            self._published.setdefault(run["id"], set()).add(name)
            self.require_run(run["id"])
            self.put(run["id"], name, write, may_be_first=False)

    def put(self, run_id: str, name: str, write: Callable[[BinaryIO], object], *, may_be_first: bool = True) -> None:
        """Add an HDF5 file to a run atomically. `write` fills it, and it is never edited afterwards."""
        if self._format_in(self.store.read(MARKER, _MAX_JSON_BYTES)) < FORMAT:  # So that an older rollbook refuses.
            self._write_json(MARKER, {"format": FORMAT})
        self.store.put(f"{RUNS}/{run_id}/{name}", write, make_folder=may_be_first)

    def remove(self, run_id: str, *names: str) -> None:
        """Remove files of a run, in this order."""
        for name in names:
            self.store.remove(f"{RUNS}/{run_id}/{name}")

    def discard_run(self, run_id: str) -> None:
        """Remove the files that this object added to a run that failed, so that the run's name is free again.

        If other processes have written to the run, their files stay, and so does the run.
        """
        try:
            ours = self._published.pop(run_id, set())
            others = {key.name for key in self.contents([run_id])[0].keys} - ours
            if all(name.startswith("run-") for name in others):
                self.remove(run_id, *sorted(ours if others else {LABEL, *ours}))
                close_shards()  # On Windows, a removed file keeps its folder for as long as it is open.
                self.remove_leftovers(run_id)
        except FileInUse as error:
            warn(f"part of the failed run remains, as {error.args[0]} is open in another program. Delete the run.")
        except Error:
            pass  # The failure that led here matters more.

    def remove_leftovers(self, run_id: str) -> None:
        """Remove what killed writers have left in a run's folder. Live writers are not affected."""
        self.store.remove_leftovers(f"{RUNS}/{run_id}")

    def prune_scratch(self) -> None:
        """Remove what is left over outside `runs/`."""
        self.store.remove_leftovers("")
        for scratch in {self.scratch, user_cache_folder(self.store)}:
            prune(scratch)

    def _format_in(self, marker_text: bytes | None) -> int:
        """The format that the marker states, or 0 if it is missing or empty, as one that is being copied is."""
        if not marker_text:
            return 0
        marker = self.store.locate(MARKER)
        try:
            version = json.loads(marker_text)["format"]
        except (ValueError, KeyError, TypeError, RecursionError):
            raise Damaged(f'{marker} is damaged. It should hold {{"format": {FORMAT}}}.') from None
        check_format(version, marker)
        return version

    def _write_json(self, name: str, value: object) -> None:
        self.store.put(name, lambda file: file.write(json.dumps(value, indent=2).encode() + b"\n"))
