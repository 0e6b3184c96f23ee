"""The runs of a database: finds them by name, and keeps a snapshot of each up to date with `runs/`."""

import collections
import functools
import itertools
import os
import threading
from collections.abc import Callable, Collection, Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from ..caching import cached_property
from ..errors import Damaged, Error, FileRemoved, NotFound, listing, suggest, warn
from ..read.shard import close_shards
from ..records import RunLabel
from .file_summary import FileKey, FileSummary, summarise
from .files import retry_if_removed
from .folder import DatabaseFolder, RunListing
from .snapshot import Snapshot, displaced
from .store import ChangeToken

if TYPE_CHECKING:
    from .index import Index

T = TypeVar("T")
_MIN_ID_PREFIX = 6  # Characters of a run's id that are needed to find the run by it.

# A fork waits for this lock, so that no child starts with half an update, or with SQLite's own locks held.
_lock = threading.RLock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)


class _FolderState(NamedTuple):
    """A run's folder at one moment, before any of its HDF5 files is opened."""

    token: ChangeToken | None
    contents: RunListing
    label: RunLabel | None
    label_damage: list[str]

    def same_files(self, other: "_FolderState") -> bool:
        """Whether nothing but the token differs."""
        return (self.contents, self.label, self.label_damage) == (other.contents, other.label, other.label_damage)


class Catalog:
    """The current snapshot of each run. Each call checks the folder, and reads only the files that are new.

    `index` is the URL of a SQL index to use in place of the local one. With a `twin`, a catalog of another
    database, none is used, and a file that the twin has under the same name and size is taken to be the same.
    """

    def __init__(self, folder: DatabaseFolder, index: str | None = None, *, twin: "Catalog | None" = None) -> None:
        self.folder = folder
        self.names: dict[str, str] = {}  # Display names by run id. Runs that share a name get "@" and an id prefix.
        self.queried_as: dict[str, set[str]] = {}  # By display name, the ids of the runs that queries have shown so.
        self._index_url = index
        self._twin = twin
        self._states: dict[str, _FolderState] = {}
        self._snapshots: dict[str, Snapshot] = {}
        if index is not None:
            _ = self._index  # So that a malformed URL is refused at once.

    def all(self) -> list[Snapshot]:
        """Every run, oldest first."""
        self.folder.require()
        for message in self.folder.misnamed_folders():
            warn(message)
        runs = _warn_and_keep_existing(self.snapshots())
        self._update_names(runs)
        return sorted(runs, key=lambda run: (run.description["created_at"], run.id))

    def get(self, run_id: str) -> Snapshot:
        """A run's current snapshot, by its full id."""
        for run in _warn_and_keep_existing(self.snapshots([run_id])):
            return run
        raise NotFound(f"the run {self.names.get(run_id, run_id)!r} is no longer in {self.folder.path}.")

    def on_latest(self, run: Snapshot, work: Callable[[Snapshot], T]) -> T:
        """Do something with a run's files, and again with its new files if another process compacts it meanwhile."""
        attempts = itertools.chain([run], (self.snapshots([run.id])[0] for _ in itertools.count()))
        return retry_if_removed(lambda: work(next(attempts)))()

    def latest(self, run_id: str) -> Snapshot | None:
        """A run's newest snapshot in memory, without checking the folder."""
        return self._snapshots.get(run_id)

    def find(self, wanted: str) -> Snapshot:
        """A run by its name, its id, or the start of its id."""
        return self.find_each([wanted])[0]

    def find_each(self, wanted: Sequence[str]) -> list[Snapshot]:
        """As `find`, for several runs with one listing. Only the files of runs that could match are read."""
        for key in wanted:
            if not isinstance(key, str):
                raise Error(f"a run is named by text, not by {key!r:.80}.")
        self.folder.require()
        run_ids = self.folder.run_ids()
        names = dict(zip(run_ids, self.folder.current_names(run_ids), strict=True))
        prefixes = tuple(key for key in wanted if len(key) >= _MIN_ID_PREFIX)
        # None is a run without a readable run.json, whose name is only in its files.
        candidates = {None, *wanted, *(key.rpartition("@")[0] for key in wanted)}
        candidates |= {name for run_id, name in names.items() if run_id.startswith(prefixes)}
        runs = _warn_and_keep_existing(self.snapshots([run_id for run_id, name in names.items() if name in candidates]))
        self._update_names(runs)
        return [self._match(key, runs) for key in wanted]

    def named(self, names: Collection[str]) -> list[Snapshot]:
        """The runs that have one of these names now, even if another process has just renamed them."""
        run_ids, wanted = self.folder.run_ids(), {None, *names}  # Without a run.json, a name is only in the files.
        candidates = [i for i, name in zip(run_ids, self.folder.current_names(run_ids), strict=True) if name in wanted]
        return [run for run in self.snapshots(candidates) if run.exists and run.label["name"] in wanted]

    def refresh_names(self, names: Collection[str]) -> None:
        """Update `self.names` after runs have gained or lost these names."""
        self._update_names(self.named(names))

    @retry_if_removed
    def snapshots(self, run_ids: Sequence[str] | None = None) -> list[Snapshot]:
        """Current snapshots of some runs, by default all. Includes deleted runs, and does not warn of damage."""
        with _lock:
            all_runs = run_ids is None
            run_ids = self.folder.run_ids() if run_ids is None else run_ids
            gone = self._snapshots.keys() - set(run_ids) if all_runs else set()
            for run_id in gone:
                del self._snapshots[run_id], self._states[run_id]
            if (changed := self._changed_runs(run_ids)) or gone:
                self._load(changed, run_ids if all_runs else None)
            return [self._snapshots[run_id] for run_id in run_ids]

    def close(self) -> None:
        with _lock:
            if vars(self).get("_index") is not None:
                vars(self)["_index"].close()
            self.queried_as.clear()
            self._states.clear()
            self._snapshots.clear()
        close_shards()

    def __reduce__(self) -> tuple[Any, ...]:
        # The index is only a cache, and its URL may hold a password, so it is not pickled.
        return _unpickled_catalog, (self.folder.path, self.folder.read_only)

    @cached_property
    def _index(self) -> "Index | None":
        from .index import Index  # Imported late, so that a process that only records never loads SQLAlchemy.

        return Index(self.folder, self._index_url) if self._twin is None else None

    def _match(self, wanted: str, runs: Sequence[Snapshot]) -> Snapshot:
        """The one run that `wanted` means: an id, else a name, else `name@prefix`, else the start of an id."""
        bare, _, prefix = wanted.rpartition("@")
        found = (
            [run for run in runs if run.id == wanted]
            or [run for run in runs if run.label["name"] == wanted]
            or [run for run in runs if prefix and run.label["name"] == bare and run.id.startswith(prefix)]
            or [run for run in runs if len(wanted) >= _MIN_ID_PREFIX and run.id.startswith(wanted)]
        )
        if len(found) > 1:
            shown = listing(sorted(self.names[run.id] for run in found))
            raise Error(f"{wanted!r} could mean any of the runs {shown}. Name one of them in full.")
        if not found:
            known = [name for name in self.folder.current_names(self.folder.run_ids()) if name and name != wanted]
            hint = suggest(wanted, sorted(set(known)), "runs")
            raise NotFound(f"there is no run {wanted!r} in {self.folder.path}. {hint}")
        return found[0]

    def _update_names(self, runs: Iterable[Snapshot]) -> None:
        """Set the display names of these runs, adding a part of the id where several share a name."""
        sharing = collections.defaultdict(list)
        for run in runs:
            sharing[run.label["name"]].append(run.id)
        for name, ids in sharing.items():
            size = 8 if len({run_id[:8] for run_id in ids}) == len(ids) else None
            self.names.update({run_id: name if len(ids) == 1 else f"{name}@{run_id[:size]}" for run_id in ids})

    def _changed_runs(self, run_ids: Sequence[str]) -> dict[str, _FolderState]:
        """The new state of each run whose folder differs from its snapshot. Damaged runs always count as changed."""

        def known_state(run_id: str) -> _FolderState | None:
            return self._states[run_id] if run_id in self._states and not self._snapshots[run_id].damage else None

        def may_have_changed(run_id: str) -> bool:
            old = known_state(run_id)
            return old is None or old.token is None or old.token != tokens[run_id]

        def read_state(run_id: str) -> _FolderState:
            token, old = tokens[run_id], known_state(run_id)
            # On S3 the listing shows whether run.json has changed, which saves a request.
            if old and self.folder.is_remote and old.contents.label_stat == contents[run_id].label_stat:
                return _FolderState(token, contents[run_id], old.label, [])
            try:
                return _FolderState(token, contents[run_id], self.folder.label(run_id), [])
            except Damaged as error:
                return _FolderState(token, contents[run_id], None, [str(error)])

        tokens = {run_id: self.folder.change_token(run_id) for run_id in run_ids}
        to_list = list(filter(may_have_changed, tokens))
        contents = dict(zip(to_list, self.folder.contents(to_list), strict=True))
        changed = {}
        for run_id, new in zip(to_list, self.folder.store.map(read_state, to_list), strict=True):
            if (old := known_state(run_id)) and old.same_files(new):
                self._states[run_id] = new
            else:
                changed[run_id] = new
        return changed

    def _load(self, changed: dict[str, _FolderState], all_runs: Sequence[str] | None) -> None:
        """Build new snapshots, and update the index.

        If `all_runs` is given, it is every run in the database, and the index drops the rows of any other.
        """

        def read(key: FileKey) -> FileSummary | Error:
            try:
                return summarise(self.folder.locate(key), key)
            except (Damaged, FileRemoved) as error:
                return error.with_traceback(None)

        present = {key for state in changed.values() for key in state.contents.keys}
        known = (self._snapshots[run_id] for run_id in changed if run_id in self._snapshots)
        files: dict[FileKey, FileSummary | Error] = {file.key: file for run in known for file in run.files}
        if self._index is not None:
            files |= self._index.fetch(present - files.keys())
        if self._twin is not None:
            twins = {file.key[:3]: file for run in self._twin.snapshots(list(changed)) for file in run.files}
            same = ((key, twins[key[:3]]) for key in present - files.keys() if key[:3] in twins)
            files |= {key: file._replace(path=self.folder.locate(key), key=key) for key, file in same}
        unknown = sorted(present - files.keys())
        files |= zip(unknown, self.folder.store.map(read, unknown), strict=True)
        for run_id, state in changed.items():
            found = [files[key] for key in sorted(state.contents.keys)]
            damage = [*state.contents.problems, *state.label_damage]
            damage += [f"{file} Until then, what it holds is left out." for file in found if isinstance(file, Error)]
            old = self._snapshots.get(run_id)
            new = Snapshot(run_id, state.label, [file for file in found if isinstance(file, FileSummary)], damage, old)
            if new.exists and (run_id not in self.names or (old and old.label["name"] != new.label["name"])):
                self.names[run_id] = new.label["name"]
            self._states[run_id], self._snapshots[run_id] = state, new
        if self._index is not None:
            added = [file for key in unknown if isinstance(file := files[key], FileSummary)]
            listed = (key for run_id in all_runs or changed for key in self._states[run_id].contents.keys)
            self._index.update(listed, added, None if all_runs is not None else list(changed))
        if removed := [file for file in files.values() if isinstance(file, FileRemoved)]:
            raise removed[0]  # Only now, so that the next attempt reads no file again.


@functools.lru_cache(maxsize=8)  # So that episodes sent to a process one by one do not each list their run.
def _unpickled_catalog(path: Path | str, read_only: bool) -> Catalog:
    return Catalog(DatabaseFolder(path, read_only))


def _warn_and_keep_existing(runs: Sequence[Snapshot]) -> list[Snapshot]:
    """Warn of damaged and misplaced files, and return the runs that count."""
    left_out = displaced(runs)
    for run in left_out:
        warn(run.displaced_message())
    for run in runs:
        for message in run.doubts if run.was_deleted else (*run.damage, *run.doubts):
            warn(message)
    return [run for run in runs if run.exists and run not in left_out]
