"""Reads stored episodes as records for a new file, with every value and the digest unchanged."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from ..layout import TRACK_ROW
from ..read.datasets import Dataset
from ..read.shard import Shard
from ..storage.file_summary import FileSummary
from ..write.column_buffer import BulkColumnBuffer, ColumnBuffer
from ..write.episode_arrays import EpisodeArrays
from ..write.episode_buffer import EpisodeRecord
from ..write.spill_file import SpillFile
from ..write.track import Totals

_NARROW_ROWS = 1 << 12


class _StoredChunk(NamedTuple):
    """A compressed chunk of an existing file, which stands in for a `PendingChunk` in a `ColumnBuffer`.

    It is read and checked only when the new file is written. It keeps no file open, since thousands of files may be
    joined into one.
    """

    file: FileSummary
    dataset: str
    first_row: int
    size: int

    def result(self) -> "_StoredChunk":
        return self

    def read(self) -> bytes:
        shard = self.file.open()
        with shard.checked:
            stored = shard.dataset(self.dataset).stored(self.first_row)
            shard.dataset(self.dataset).decompress(stored)
        return bytes(stored)


def read_records(file: FileSummary, positions: np.ndarray, spill_file: SpillFile) -> Iterator[EpisodeRecord]:
    """The episodes at `positions` in a file."""
    shard = file.open()
    names = shard.episodes.dtype.names or ()
    for values in shard.episodes[positions].tolist():
        row = dict(zip(names, values, strict=True))
        layout = shard.layout(row["layout"])
        arrays = EpisodeArrays()
        spans = shard.offsets[row["first_offset"] :][: len(layout.arrays)].tolist()
        if len(spans) != len(layout.arrays):
            shard.check()  # The file is damaged. This raises an error that says how.
        for name, (start, stop) in zip(layout.arrays, spans, strict=True):
            path = ("", *name.removeprefix("data/").partition("~")[0].split("."))
            arrays.add(path, _column_buffer(file, shard, shard.dataset(name), start, stop, spill_file), stop - start)
        yield EpisodeRecord(
            row["episode"],
            row["seed"] if row["has_seed"] else None,
            Totals(*(row[name] for name in TRACK_ROW.names or ())),
            bool(row["interrupted"]),
            row["digest"],
            [Totals(*track) for track in shard.tracks[row["first_track"] :][: len(layout.agents)].tolist()],
            arrays,
            tuple(layout.columns.items()),
            tuple((agent, tuple(columns.items())) for agent, columns in layout.agents.items()),
        )


def _column_buffer(
    file: FileSummary, shard: Shard, dataset: Dataset, start: int, stop: int, spill_file: SpillFile
) -> ColumnBuffer:
    """Rows `start` to `stop` of a dataset. Wide rows stay compressed if their chunks line up."""

    def read(first_row: int, count: int) -> bytes:
        with shard.checked:  # Around the reading alone: a failed write must not be reported as damage.
            return dataset.read(first_row, min(stop, first_row + count)).tobytes()

    buffer_type = ColumnBuffer if dataset.wide else BulkColumnBuffer
    column_buffer = buffer_type(dataset.dtype, dataset.shape, spill_file)
    if dataset.wide and column_buffer.block_rows == dataset.chunk_rows and start % dataset.chunk_rows == 0:
        with shard.checked:
            first_rows = range(start, stop, dataset.chunk_rows)
            chunks: list[Any] = [_StoredChunk(file, dataset.name, at, dataset.compressed_size(at)) for at in first_rows]
        column_buffer.chunks = chunks
    else:
        count = 1 if dataset.wide else _NARROW_ROWS
        for first_row in range(start, stop, count):
            column_buffer.append(read(first_row, count))
    return column_buffer
