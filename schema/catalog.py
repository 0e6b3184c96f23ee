"""Keeps the view of a database in line with its `runs/` folder."""

import collections
import contextlib
import os
import threading
import time
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from .errors import Damaged, Error, NotFound, listing, suggest, warn
from .folder import LABEL, Folder
from .index import Index
from .shard import close_shards
from .snapshot import Snapshot
from .summary import FileKey, Summary, summarise

# Clocks of file systems tick as slowly as this, so a younger timestamp may hide a later change.
_SETTLED_NS = 2_000_000_000
_SHORTEST_PREFIX = 6


class _Seen(NamedTuple):
    stamp: tuple[int, ...] | None
    keys: frozenset[FileKey]
    label: dict[str, Any] | None
    snapshot: Snapshot


class Catalog:
    def __init__(self, folder: Folder, index: str | None = None) -> None:
        self.folder = folder
        self.names: dict[str, str] = {}  # As shown, by run id: shared names carry an id prefix.
        self._index = Index(folder, index)
        self._seen: dict[str, _Seen] = {}
        self._lock = threading.RLock()

    def all(self) -> list[Snapshot]:
        """Every run, oldest first."""
        self.folder.require()
        runs = self._refresh(self.folder.run_ids(), everything=True)
        self._name(runs)
        return sorted(runs, key=lambda run: (run.description["created_at"], run.id))

    def get(self, run_id: str) -> Snapshot:
        for run in self._refresh([run_id]):
            return run
        raise NotFound(f"the run {self.names.get(run_id, run_id)!r} is no longer in {self.folder.path}.")

    def find(self, wanted: Any) -> Snapshot:
        """A run by its name, its id, or the start of its id. Only likely runs are read."""
        if not isinstance(wanted, str):
            raise Error(f"a run is named by text, not by {wanted!r:.80}.")
        self.folder.require()
        bare, _, prefix = wanted.rpartition("@")

        def has_id(run_id: str) -> bool:
            return len(wanted) >= _SHORTEST_PREFIX and run_id.startswith(wanted)

        names = {run_id: (self._label(run_id, []) or {}).get("name") for run_id in self.folder.run_ids()}
        likely = {None, wanted, bare} | {name for run_id, name in names.items() if has_id(run_id)}
        runs = self._refresh([run_id for run_id, name in names.items() if name in likely])
        self._name(runs)
        found = (
            [run for run in runs if run.label["name"] == wanted]
            or [run for run in runs if prefix and run.label["name"] == bare and run.id.startswith(prefix)]
            or [run for run in runs if has_id(run.id)]
        )
        if len(found) > 1:
            shown = listing(sorted(self.names[run.id] for run in found))
            raise Error(f"{wanted!r} could mean any of the runs {shown}. Name one of them in full.")
        if not found:
            known = [self.names[run.id] for run in self.all()]
            raise NotFound(f"there is no run {wanted!r} in {self.folder.path}. {suggest(wanted, known, 'runs')}")
        return found[0]

    def close(self) -> None:
        with self._lock:
            self._index.close()
            self._seen.clear()
        close_shards()

    def _name(self, runs: Iterable[Snapshot]) -> None:
        sharing = collections.defaultdict(list)
        for run in runs:
            sharing[run.label["name"]].append(run.id)
        for name, ids in sharing.items():
            size = 8 if len({run_id[:8] for run_id in ids}) == len(ids) else None
            self.names.update({run_id: name if len(ids) == 1 else f"{name}@{run_id[:size]}" for run_id in ids})

    def _refresh(self, run_ids: Sequence[str], everything: bool = False) -> list[Snapshot]:
        with self._lock:
            gone = self._seen.keys() - set(run_ids) if everything else set()
            for run_id in gone:
                del self._seen[run_id]
            changed = {}
            for run_id in run_ids:
                seen, stamp = self._seen.get(run_id), self._stamp(run_id)
                if seen is None or stamp is None or stamp != seen.stamp or seen.snapshot.damage:
                    damage: list[str] = []
                    keys, label = self._list(run_id, damage), self._label(run_id, damage)
                    if seen is not None and (keys, label, damage) == (
                        seen.keys,
                        seen.label,
                        seen.snapshot.damage,
                    ):
                        self._seen[run_id] = seen._replace(stamp=stamp)
                    else:
                        changed[run_id] = stamp, keys, label, damage
            if changed or gone:
                self._load(changed, run_ids if everything else None)
            runs = [self._seen[run_id].snapshot for run_id in run_ids]
        for run in runs:
            for message in run.damage:
                warn(message)
        return [run for run in runs if run.exists]

    def _load(self, changed: dict[str, Any], all_runs: Sequence[str] | None) -> None:
        present = {key for _, keys, _, _ in changed.values() for key in keys}
        files = {
            file.key: file for run_id in changed if run_id in self._seen for file in self._seen[run_id].snapshot.files
        }
        files |= self._index.fetch(present - files.keys())
        new: list[Summary] = []
        labels = {}
        for run_id, (stamp, keys, label, damage) in changed.items():
            for key in sorted(keys - files.keys()):
                try:
                    files[key] = summarise(self.folder.runs / run_id / key.name, key)
                    new.append(files[key])
                except Damaged as error:
                    damage.append(f"{error} Until then, what it holds is left out.")
            snapshot = Snapshot(run_id, label, [files[key] for key in keys if key in files], damage)
            self._seen[run_id] = _Seen(stamp, keys, label, snapshot)
            labels[run_id] = snapshot.label
        self._index.update(labels, present, new, all_runs)

    def _stamp(self, run_id: str) -> tuple[int, ...] | None:
        """Something that changes whenever a run's folder does, or None if that cannot be promised."""
        folder = os.path.join(self.folder.runs, run_id)
        try:
            stats = os.stat(folder), os.stat(os.path.join(folder, LABEL))
        except OSError:
            return None
        stamp = tuple(time for stat in stats for time in (stat.st_mtime_ns, stat.st_ctime_ns))
        return stamp if time.time_ns() - max(stamp) > _SETTLED_NS else None

    def _list(self, run_id: str, damage: list[str]) -> frozenset[FileKey]:
        keys = []
        try:
            with os.scandir(self.folder.runs / run_id) as entries:
                for entry in entries:
                    if entry.name.endswith(".h5") and entry.name[0] != ".":
                        with contextlib.suppress(FileNotFoundError):
                            stat = entry.stat()
                            keys.append(FileKey(run_id, entry.name, stat.st_size, stat.st_mtime_ns))
        except (FileNotFoundError, NotADirectoryError):
            pass
        except OSError as error:
            damage.append(f"{self.folder.runs / run_id} cannot be read ({error.strerror}), and is left out.")
        return frozenset(keys)

    def _label(self, run_id: str, damage: list[str]) -> dict[str, Any] | None:
        try:
            return self.folder.label(run_id)
        except Damaged as error:
            damage.append(str(error))
            return None
