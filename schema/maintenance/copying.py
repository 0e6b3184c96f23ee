"""Copies stored episodes into a new file, with every value and the digest unchanged."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from ..read.shard import ShardRows, ranges
from ..storage.file_summary import FileSummary
from ..write.assemble import BATCH_BYTES, batches
from ..write.shard import ArrayKey, Dataset, ShardWriter


class _StoredChunk(NamedTuple):
    """A compressed chunk of an existing file. It is read and checked only when the new file is written.

    It keeps no file open, since thousands of files may be joined into one.
    """

    file: FileSummary
    dataset: str
    first_row: int
    size: int

    def read(self) -> bytes:
        shard = self.file.open()
        with shard.checked:
            stored = shard.dataset(self.dataset).stored(self.first_row)
            shard.dataset(self.dataset).decompress(stored)
        return bytes(stored)


def copy_episodes(file: FileSummary, positions: np.ndarray, target: Callable[[], ShardWriter]) -> Iterator[None]:
    """Add the episodes at `positions` to `target()`, a few at a time. It pauses whenever the shard may be published."""
    layouts = file.open().episodes["layout"][positions]
    for layout in dict.fromkeys(layouts.tolist()):
        own = np.sort(positions[layouts == layout])
        rows = ShardRows(file.open(), own)
        sizes = np.full(len(own), file.episodes.itemsize, float)
        for array in range(len(rows.layout.arrays)):
            (starts, stops), dataset = rows.spans(array), rows.dataset(array)
            sizes += (
                (stops - starts) * (dataset.stored_size() if dataset.wide else dataset.nbytes) / max(1, dataset.rows)
            )
        for low, high in batches(own, sizes):
            _copy(file, ShardRows(file.open(), own[low:high], raw=True), target())
            yield


def _copy(file: FileSummary, rows: ShardRows, shard: ShardWriter) -> None:
    layout, keys = rows.layout, []
    for array, name in enumerate(layout.arrays):
        path, stored = ("", *name.removeprefix("data/").partition("~")[0].split(".")), rows.dataset(array)
        keys.append(ArrayKey(path, stored.dtype, stored.shape))
    datasets, offsets = shard.datasets(layout, keys), np.empty((len(rows.episodes), len(keys), 2), "<i8")
    for array, dataset in enumerate(datasets):
        starts, stops = rows.spans(array)
        offsets[:, array] = dataset.offsets(dataset.rows, stops - starts)
        if not dataset.is_wide:
            total, size = (
                int((stops - starts).sum()),
                max(1, BATCH_BYTES * rows.dataset(array).rows // max(1, rows.dataset(array).nbytes)),
            )
            for start in range(0, total, size):
                dataset.append(rows.read(array, start, min(total, start + size)))
                shard.scratch.tidy()
        for start, stop in zip(starts.tolist(), stops.tolist(), strict=True) if dataset.is_wide else ():
            _copy_wide(file, layout.arrays[array], start, stop, dataset)
    with rows.shard.checked:
        firsts = rows.episodes["first_track"]
        tracks = rows.shard.tracks.take(ranges(firsts, np.full(len(firsts), len(layout.agents))))
    shard.add(layout, datasets, rows.episodes, tracks, offsets)


def _copy_wide(file: FileSummary, name: str, start: int, stop: int, target: Dataset) -> None:
    """One episode's wide rows, which stay compressed if their chunks line up."""
    shard = file.open()
    source, firsts = shard.dataset(name), range(start, stop, target.chunk_rows)
    with shard.checked:
        if source.chunk_rows == target.chunk_rows and start % source.chunk_rows == 0:
            target.append_chunks([_StoredChunk(file, name, first, source.compressed_size(first)) for first in firsts])
            return
        for first in firsts:
            target.append(source.read(first, min(stop, first + target.chunk_rows)))
    target.end_episode()
