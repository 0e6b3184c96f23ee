"""Finds the episodes that repeat others. A copy makes an interval narrow without adding evidence."""

import collections
import contextlib
import hashlib
import pickle
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ...schema.columns import Columns
from ...schema.errors import Error
from ...schema.storage.snapshot import Snapshot

_SAMPLES = (8, 48)  # How many episodes are read to compare them: a few, and more if those are not all different.


class Chosen(NamedTuple):
    """Some of a run's finished episodes."""

    run: Snapshot
    name: str
    positions: NDArray[np.intp]  # In `run.finished`.

    def field(self, name: str) -> np.ndarray:
        """A field of EPISODE_ROW."""
        return self.run.finished.rows[name][self.positions]


def count_copies(parts: Sequence[Chosen]) -> int:
    """How many of these episodes were played again from the same seed, with the same course.

    A branch's episodes all have their parent's seed, and are independent draws even where they are equal.
    """
    if len(parts) == 1 and len(parts[0].positions) == 1:
        return 0
    digests = [
        part.field("digest")[part.field("has_seed") != 0] for part in parts if not part.run.description.get("parent")
    ]
    return sum(map(len, digests)) - _count_digests(digests) if digests else 0


def count_different(parts: Sequence[Chosen]) -> tuple[int, int] | None:
    """Where half of the episodes or more equal others, and not by chance: how many differ, of how many compared.

    A digest covers the seed, so episodes that an environment repeats under different seeds must be read.
    """
    if all("steps" in part.run.description.get("parent", ()) for part in parts):
        return None  # From a late step, few courses are left. `branch` itself warns if no step has more than one.
    total = sum(len(part.positions) for part in parts)
    totals = np.concatenate([part.field("length") + np.pi * part.field("discounted_return") for part in parts])
    if 2 * _count_numbers(totals.view(np.uint64)) > total:
        return None
    first = [(part.run, position) for part in parts for position in part.positions[: _SAMPLES[-1]]]
    # The files may have been compacted away since the query, which must not stop a statistic.
    with contextlib.suppress(Error, OSError):
        different = _count_digests([part.field("digest") for part in parts])
        for size in _SAMPLES:
            repeats = list(collections.Counter(_content_hash(*episode) for episode in first[:size]).values())
            if max(repeats) == 1 and 2 * different > total:
                return None
        # Chance leaves many episodes that occur once, and copying does not. Real numbers never repeat by chance.
        if not all(_is_discrete(part.run) for part in parts) or 4 * repeats.count(1) < len(repeats):
            counts = [(different, total), (len(repeats), sum(repeats))]
            return next((count for count in counts if 2 * count[0] <= count[1]), None)
    return None


def _count_digests(digests: Sequence[np.ndarray]) -> int:
    """How many differ. Their first 64 bits tell, and are far quicker to sort."""
    joined = np.concatenate(digests)
    return _count_numbers(joined.view(np.uint64)[:: joined.itemsize // 8])


def _count_numbers(numbers: np.ndarray) -> int:
    return int(np.count_nonzero(np.diff(np.sort(numbers)))) + bool(len(numbers))


def _is_discrete(run: Snapshot) -> bool:
    """Whether a run's observation spaces are known, and hold no real numbers."""
    observed = [agent.get("observation") for agent in run.description["spaces"].values()]
    return bool(observed) and all(space and "float" not in space["text"] for space in observed)


def _content_hash(run: Snapshot, position: int) -> bytes:
    """A hash of an episode's actions and its first and last observations. Those between may be large images."""

    def values() -> Iterator[object]:
        for agent in Columns(run, np.array([position]), None).agents:
            columns = Columns(run, np.array([position]), agent or None)
            if columns.has("action"):
                yield columns.read("action", 0, int(columns.counts("action")[0]))
            if columns.has("observation") and (count := int(columns.counts("observation")[0])):
                yield from (columns.read("observation", row, row + 1) for row in (0, count - 1))

    return hashlib.sha256(pickle.dumps(list(values()))).digest()
