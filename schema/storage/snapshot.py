"""A run at one moment: which of the episodes in its files count, by the rules of docs/format.md, and where each is."""

import collections
import functools
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar, cast

import numpy as np

from ..caching import cached_property
from ..description import random_id
from ..errors import listing
from ..layout import EPISODE_ROW, SCENE, VISUALS
from ..read.shard import ShardRows
from ..records import Closing, RunDescription, RunLabel
from .file_summary import FileSummary
from .notes import Notes
from .parts import UNPLACED, closings_in, is_in_parts, job_of, later_files, parts_of, ranges_in
from .versions import Versions, conflicting_derived, version_of

T = TypeVar("T")
# Where an episode is stored: an index into `Snapshot.files`, a row of that file's table, and one of its layouts.
_PLACE = np.dtype([("file", "i8"), ("position", "i8"), ("layout", "i8")])
# For a run without a readable file, whose snapshot has `exists` false.
_NO_DESCRIPTION = cast(RunDescription, {})


class LocatedEpisodes(NamedTuple):
    """Rows of episode tables, and for each its place: the file, position and layout that it is stored in."""

    rows: np.ndarray  # Of EPISODE_ROW.
    places: np.ndarray

    def take(self, positions: np.ndarray) -> "LocatedEpisodes":
        if np.array_equal(positions, np.arange(len(self.rows))):
            return self
        return LocatedEpisodes(self.rows.take(positions), self.places.take(positions))


class Snapshot:
    """An immutable view of one run, built from the summaries of its files.

    Attributes:
        finished, interrupted: The episodes that count, each once, in the order of their numbers.
        deleted: The numbers of the finished episodes that were deleted.
        added: For what was added after recording ("frame" and each "derived.NAME"), a place for each finished
            episode. Its `file` is -1 where the episode has none.
        scenes: Likewise, the place of each finished episode's scene, in its own shard or in a file that was added.
        assets: The files of the scenes' assets, by key.
        versions: Which versions of derived columns count.
        replaced: The files of the other versions: those that were replaced, and those that are not whole yet.
        notes: The notes and annotations.
        planned: How many episodes were asked for, or None if that is unknown.
        damage: A message for each file that is left out.
        parts: The parts of the run. A run that was not recorded with `part=` has one.
        later: The files of parts that a deleted or renamed run did not have, copied into its folder. They do not count.
        cache: What readers have worked out from the episodes. It lasts while only notes and the label change.
        exists: Whether the run has a readable file and was not deleted.
    """

    def __init__(
        self,
        run_id: str,
        label: RunLabel | None,
        files: list[FileSummary],
        damage: list[str],
        earlier: "Snapshot | None" = None,
    ) -> None:
        """If only notes or the label have changed since an `earlier` snapshot, its tables of episodes are reused."""
        self.id = run_id
        self.later = later_files(files)
        left_out = {file.key for file in self.later}
        files = [file for file in files if file.key not in left_out]
        self.closings = closings_in(files)
        self.versions = Versions(files)
        self.replaced = [file for file in files if not self.versions.counts(file)]
        conflicts = conflicting_derived(files, files)
        left_out = {*conflicts, *(file.key for file in self.replaced)}
        files = [file for file in files if file.key not in left_out]
        files.sort(key=_file_order)
        self.files = sorted(files, key=version_of, reverse=True)  # Of two rows for one episode, the first counts.
        self.assets = {file.description["asset"]: file for file in self.files if "asset" in file.description}
        self.damage = [*damage, *(f"{text} It is left out. Keep the files of one." for text in conflicts.values())]
        described = [file.description["run"] for file in self.files]
        # A run recorded in parts has a "run" file for each. Use the earliest, which later files cannot displace.
        headers = [file.description["run"] for file in self.files if file.kind == "run"]
        self.description = min(headers or described, key=lambda run: run["created_at"], default=_NO_DESCRIPTION)
        self.parts = {part for parts in set(map(parts_of, files)) for part in parts}
        if len(self.parts) > 1:  # So that a file that joins their episodes, or closes the run, names them all.
            self.description = self.description | {"parts": sorted(self.parts)}
        if weights := [run["policy_digest"] for run in headers if "policy_digest" in run]:  # The first may lack it.
            self.description = self.description | {"policy_digest": weights[0]}
        self.label: RunLabel = label or {
            "name": self.description.get("name", ""),
            "tags": self.description.get("tags", {}),
        }
        self.planned: int | None = max(
            (run["planned_episodes"] for run in described if run["planned_episodes"] is not None),
            default=None,
        )
        self.was_deleted = any(file.description.get("whole_run") for file in files)
        self.exists = bool(files) and not self.was_deleted

        self._sources = [file.key for file in self.files if file.kind != "notes"]
        self.finished: LocatedEpisodes
        self.interrupted: LocatedEpisodes
        self.deleted: np.ndarray
        self.added: dict[str, np.ndarray]
        self.scenes: np.ndarray
        self.cache: dict[Hashable, Any] = {}
        if earlier is not None and earlier._sources == self._sources:
            self.finished, self.interrupted, self.cache = earlier.finished, earlier.interrupted, earlier.cache
            self.deleted, self.added, self.scenes = earlier.deleted, earlier.added, earlier.scenes
        else:
            self._count_episodes()
        counted = self.finished.rows, self.interrupted.rows
        self.notes: Notes = Notes(self.files, counted, earlier.notes if earlier else None)

    def _count_episodes(self) -> None:
        stored, deletions = self.gather("episodes"), self.gather("deletion").rows
        rows = stored.rows
        self.deleted = np.unique(deletions["episode"][deletions["interrupted"] == 0])
        interrupted = rows["interrupted"] != 0
        finished = ~interrupted & ~np.isin(rows["episode"], self.deleted)
        # An interrupted episode counts only until it is deleted, or recorded again to its end.
        interrupted &= ~np.isin(rows["episode"], np.concatenate([deletions["episode"], rows["episode"][finished]]))
        self.finished, self.interrupted = _deduplicate(stored, finished), _deduplicate(stored, interrupted)

        names = sorted({file.description["name"] for file in self.files if file.kind == "derived"})
        self.added = {f"derived.{name}": self._added_places("derived", name) for name in names}
        self.scenes = self.finished.places
        if (frames := self._added_visuals("frame")) is not None:
            self.added["frame"] = frames
        if (scenes := self._added_visuals(SCENE)) is not None:
            self.scenes = np.where(scenes["file"] >= 0, scenes, self.scenes)

    def _added_visuals(self, column: str) -> np.ndarray | None:
        """The places of added frames or scenes, if there are any. An episode's own count unless they were replaced."""
        flag, kind = VISUALS[column]
        if not any(file.kind == kind for file in self.files):
            return None
        places, rows = self._added_places(kind), self.finished.rows.copy()
        is_replacement = np.array([bool(version_of(file)) for file in self.files])[places["file"]]
        places["file"][(rows[flag] != 0) & ~is_replacement] = -1
        rows[flag] |= places["file"] >= 0
        self.finished = self.finished._replace(rows=rows)
        return places

    @property
    def outdated(self) -> list[FileSummary]:
        """Those of `replaced` that will never count. A newer version may still be being written."""
        return [file for file in self.replaced if self.versions.is_replaced(file)]

    def next_version(self) -> str:
        """A version that is greater than any of the run's. Its random end decides between two made at once."""
        latest = max(map(version_of, (*self.files, *self.replaced)))
        return f"{int(latest[:10] or 0) + 1:010}-{random_id()[:16]}"

    @property
    def complete(self) -> bool:
        """Whether every planned episode was finished, counting those deleted since."""
        return self.planned is not None and len(self.finished.rows) + len(self.deleted) >= self.planned

    @property
    def is_unplaced(self) -> bool:
        return not self.closings and self.label["name"] == UNPLACED.format(self.description["name"])

    @property
    def is_closed(self) -> bool:
        """Whether the run was deleted or renamed. In format 1, only the name shows the second."""
        return bool(self.closings) or not (self.is_unplaced or self.label["name"] == self.description["name"])

    def claim(self) -> tuple[object, ...]:
        """Of several runs that have one part, the least by this key keeps it."""
        return self.exists, not self.is_closed, self.is_unplaced, len(self.parts), self.id

    @cached_property
    def numbers(self) -> np.ndarray:
        """The numbers of the finished episodes, ascending."""
        return np.ascontiguousarray(self.finished.rows["episode"])

    @cached_property
    def recorded_numbers(self) -> np.ndarray:
        """The numbers of the finished episodes and of those deleted since, ascending."""
        return np.union1d(self.numbers, self.deleted)

    @cached_property
    def ranges(self) -> np.ndarray:
        """`recorded_numbers` as rows of [first, last]. Of a deleted run, those that it had."""
        if self.was_deleted:
            return ranges_in(self.closings)
        numbers = self.recorded_numbers
        return np.column_stack([np.setdiff1d(numbers, numbers + 1), np.setdiff1d(numbers, numbers - 1)])

    def closing(self, name: str) -> Closing:
        """What to store as the run is deleted, or gets this name."""
        return {"number": len(self.closings), "name": name, "episodes": self.ranges.tolist()}

    @cached_property
    def doubts(self) -> list[str]:
        """A message for each sign that the folder holds more than one run."""
        found = []
        if self.later:
            found.append(
                f"files of the job {self.description['name']!r}, which came late or was run again, are in the folder "
                "of a run that was deleted or renamed. They are left out until compact makes a run of them."
            )
        policies = {str(file.description["run"]["policy"]) for file in self.files}
        if self.exists and len(policies) > 1:
            found.append(
                f"the run {self.label['name']!r} has parts from the policies {listing(sorted(policies))}. "
                "Unless these are one policy, merge the parts into a new database."
            )
        return found

    def displaced_message(self) -> str:
        return (
            f"a copy of the run {self.label['name']!r} has parts that are also in another run, or were deleted. "
            "It is left out until compact sorts its parts."
        )

    def incomplete_message(self, name: str) -> str:
        """The warning that an incomplete run may bias results."""
        count = len(self.finished.rows)
        has = (
            f"{count:,} episodes and was not closed"
            if self.planned is None
            else f"{count:,} of {self.planned:,} episodes"
        )
        why = "An unfinished run is biased toward short episodes."
        if not count and not self.description.get("parent"):  # A branch cannot be resumed.
            why = "If it is no longer recording, finish it with resume=True, or remove it with db.delete (rollbook rm)."
        return f"run {name!r} is incomplete: it has {has}. {why}"

    def rows_at(self, places: np.ndarray) -> ShardRows:
        """The arrays of episodes that share one file and one layout."""
        return ShardRows(self.files[places["file"][0]].open(), places["position"])

    def positions(self, numbers: np.ndarray) -> np.ndarray:
        """Where episodes with these numbers are among the finished ones, or -1."""
        if not len(self.numbers):
            return np.full(len(numbers), -1)
        at = np.searchsorted(self.numbers, numbers).clip(max=len(self.numbers) - 1)
        return np.where(self.numbers[at] == numbers, at, -1)

    def gather(self, kind: str, name: str | None = None) -> LocatedEpisodes:
        """Every row of every file of a kind, including duplicates and deleted episodes."""
        rows, places = [np.empty(0, EPISODE_ROW)], [np.empty(0, _PLACE)]
        for number, file in enumerate(self.files):
            if file.kind == kind and file.description.get("name") == name:
                place = np.empty(len(file.episodes), _PLACE)
                place["file"], place["position"] = number, np.arange(len(place))
                place["layout"] = file.episodes["layout"]
                rows.append(file.episodes)
                places.append(place)
        return LocatedEpisodes(joined(rows), joined(places))

    def _added_places(self, kind: str, name: str | None = None) -> np.ndarray:
        """For each finished episode, its place in the frames or derived files, or -1."""
        rows, places = self.gather(kind, name)
        matched = np.full(len(self.numbers), -1, _PLACE)
        at = self.positions(rows["episode"])
        # An added row counts only if it was made from this very episode: the same number and digest.
        same = np.flatnonzero(at >= 0)
        same = same[self.finished.rows["digest"][at[same]] == rows["digest"][same]]
        at, first = np.unique(at[same], return_index=True)
        matched[at] = places[same[first]]
        return matched


def cached_per_run(compute: Callable[[Snapshot], T]) -> Callable[[Snapshot], T]:
    """Keep a function's result in `Snapshot.cache`. It must depend on no note, annotation, name or tag."""

    @functools.wraps(compute)
    def cached(run: Snapshot) -> T:
        return run.cache[compute] if compute in run.cache else run.cache.setdefault(compute, compute(run))

    return cached


def _file_order(file: FileSummary) -> tuple[object, ...]:
    """Shards go by their first episode, so that their rows seldom need sorting. Notes go last, and so move no file."""
    first = file.episodes["episode"][:1].tolist() if file.kind == "episodes" else []
    return file.kind == "notes", file.kind, first, file.key.name


def displaced(runs: Sequence[Snapshot]) -> list[Snapshot]:
    """The runs that share a part with one that has a better claim to it, the worst first.

    Two databases may keep a part under different ids, and copying one's folders into the other brings both.
    """
    holders = collections.defaultdict(list)
    for run in runs:
        for part in run.parts:
            holders[part].append(run)
    found = set()
    for sharing in holders.values():
        if len(sharing) > 1:  # A part that has no id is known by its time, which another job's may equal.
            jobs = [(run, job_of(run.description)) for run in sharing if is_in_parts(run.description)]
            found |= {run for run, job in jobs for other, its in jobs if job == its and other.claim() < run.claim()}
    return sorted((run for run in found if run.exists), key=Snapshot.claim, reverse=True)


def distinct(rows: np.ndarray, chosen: np.ndarray) -> np.ndarray:
    """Among the `chosen` rows, the position of one copy of each version of each episode, by number and digest.

    It is a copy with frames, or else with a scene, or else the first.
    """
    order = np.flatnonzero(chosen)
    order = order[np.argsort(rows["episode"][order], kind="stable")]
    if np.diff(rows["episode"][order]).all():
        return order
    fields = "digest", "interrupted", "episode"
    order = order[
        np.lexsort(
            (
                *(rows[flag][order] == 0 for flag in ("has_scene", "has_frames")),
                *(rows[field][order] for field in fields),
            )
        )
    ]
    columns = [rows[field][order] for field in fields]
    return order[np.append(True, np.any([column[1:] != column[:-1] for column in columns], axis=0))]


def _deduplicate(found: LocatedEpisodes, chosen: np.ndarray) -> LocatedEpisodes:
    """For each episode number among the `chosen` rows, the copy with the lowest digest."""
    if chosen.all() and (np.diff(found.rows["episode"]) > 0).all():  # A run of one shard is held only once.
        return found
    order = distinct(found.rows, chosen)
    return found.take(order[np.diff(found.rows["episode"][order], prepend=-1) != 0])


def joined(tables: Sequence[np.ndarray]) -> np.ndarray:
    """As `np.concatenate`, which copies a structured array field by field, several times slower."""
    if len(filled := [table for table in tables if len(table)]) == 1:
        return filled[0]
    dtype = tables[0].dtype
    return np.concatenate([table.view(f"V{dtype.itemsize}") for table in tables]).view(dtype)


def group_by_layout(places: Sequence[np.ndarray]) -> Iterator[np.ndarray]:
    """Group episodes that agree on file and layout in every array of places. Yields their positions.

    The groups come in the order of their first episodes, so that consecutive files need no reordering.
    """
    keys = [place[field] for place in places for field in ("layout", "file")]
    if len(keys[0]):
        order = np.lexsort(keys)
        changes = np.any([np.diff(key[order]) != 0 for key in keys], axis=0)
        yield from sorted(np.split(order, np.flatnonzero(changes) + 1), key=lambda group: group[0])
