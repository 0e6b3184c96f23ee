"""Gathers finished episodes and writes them as one HDF5 file, a shard. docs/format.md specifies the file."""

import io
import json
import math
import re
import struct
from typing import Any, BinaryIO, NamedTuple

import h5py
import numpy as np

from ..layout import EPISODE_ROW, TEXT_KINDS, TRACK_ROW, ZSTD_FILTER, Layout, as_stored, format_needed
from ..records import FileDescription
from .column_buffer import BulkColumnBuffer, ColumnBuffer
from .episode_arrays import AgentNodes, ArrayKey, ColumnNodes
from .episode_buffer import EpisodeRecord
from .spill_file import SpillFile
from .text_compression import halves_shard, write_compressed

_pack_episode = struct.Struct("<qQqdd?????32sqqq").pack
_pack_track = struct.Struct("<qdd??").pack
_pack_offsets = struct.Struct("<qq").pack
_OFFSET_BYTES = 16  # A row of `offsets`: the start and stop of one array.
_CHUNK_BYTES = 1 << 16
# Each dataset costs time and memory. That is counted in bytes, so that a shard with many is full sooner.
_DATASET_COST = 1 << 14


class ShardBatch(NamedTuple):
    """Episodes that share a layout, all of whose arrays are narrow."""

    episodes: np.ndarray  # Of `EPISODE_ROW`, without the fields that depend on the shard.
    tracks: np.ndarray  # Of `TRACK_ROW`, by episode and agent.
    keys: tuple[ArrayKey, ...]
    agents: AgentNodes
    arrays: list[np.ndarray]  # For each key, the rows of all the episodes.
    counts: list[np.ndarray]  # For each key, how many rows each episode has.


class _LayoutKey(NamedTuple):
    """Episodes with equal keys share one `Layout`."""

    arrays: tuple[ArrayKey, ...]
    columns: ColumnNodes
    agents: AgentNodes


class _Dataset:
    """The rows of one HDF5 dataset, before it is written."""

    __slots__ = ("column_buffer", "name", "rows")

    def __init__(self, name: str, dtype: np.dtype, shape: tuple[int, ...], spill_file: SpillFile | None) -> None:
        self.name = name
        self.column_buffer = BulkColumnBuffer(dtype, shape, spill_file)
        self.rows = 0

    def append(self, data: bytes, rows: int) -> None:
        self.rows += rows
        self.column_buffer.append(data)

    def extend(self, column_buffer: ColumnBuffer, rows: int) -> int:
        """Add an episode's rows, and return the bytes that they will take."""
        if column_buffer.wide:
            self.column_buffer.chunks += column_buffer.chunks
            self.rows += len(column_buffer.chunks) * column_buffer.block_rows
            return sum(chunk.result().size for chunk in column_buffer.chunks)
        if column_buffer.chunks:
            self.column_buffer.spill()
            self.column_buffer.chunks += column_buffer.chunks
        self.append(b"".join(column_buffer.parts), rows)
        return rows * column_buffer.row_bytes


class _KnownLayout(NamedTuple):
    position: int  # Among the file's layouts.
    datasets: list[_Dataset]  # One for each of its arrays.


class ShardWriter:
    """The contents of one file, before it is written. Most of the bytes are in the spill file.

    `size` estimates the size of the file, and `len` counts its episodes.
    """

    def __init__(self, spill_file: SpillFile | None) -> None:
        self.size = 0
        self._spill_file = spill_file
        self._episodes = _Dataset("episodes", EPISODE_ROW, (), spill_file)
        self._tracks = _Dataset("tracks", TRACK_ROW, (), spill_file)
        self._offsets = _Dataset("offsets", np.dtype("<i8"), (2,), spill_file)
        self._datasets: dict[ArrayKey, _Dataset] = {}
        self._names: set[str] = set()
        self._layouts: list[Layout] = []
        self._known_layouts: dict[_LayoutKey, _KnownLayout] = {}

    def __len__(self) -> int:
        return self._episodes.rows

    def add(self, record: EpisodeRecord) -> None:
        arrays = record.arrays
        for column_buffer in arrays.column_buffers:  # Whatever can fail comes before anything is changed.
            if column_buffer.wide:
                column_buffer.spill()
            for chunk in column_buffer.chunks:
                chunk.result()
        key = _LayoutKey(tuple(arrays.keys), record.columns, record.agents)
        layout, datasets = self._known_layouts.get(key) or self._new_layout(key)
        row = _pack_episode(
            record.number,
            record.seed or 0,
            *record.totals,
            record.interrupted,
            record.seed is not None,
            bool(record.columns) and record.columns[0][0] == "frame",
            record.digest,
            layout,
            self._offsets.rows,
            self._tracks.rows,
        )
        offsets = []
        for dataset, column_buffer, rows in zip(datasets, arrays.column_buffers, arrays.rows, strict=True):
            offsets.append(_pack_offsets(dataset.rows, dataset.rows + rows))
            self.size += dataset.extend(column_buffer, rows) + _OFFSET_BYTES
        self._offsets.append(b"".join(offsets), len(offsets))
        self._tracks.append(b"".join([_pack_track(*totals) for totals in record.tracks]), len(record.tracks))
        self._episodes.append(row, 1)
        self.size += len(row) + TRACK_ROW.itemsize * len(record.tracks)

    def add_batch(self, batch: ShardBatch) -> None:
        """Add episodes, whose rows stay in memory until `spill_full_blocks` or `write`."""
        key = _LayoutKey(batch.keys, (), batch.agents)
        layout, datasets = self._known_layouts.get(key) or self._new_layout(key)
        episodes, counts = batch.episodes, np.column_stack(batch.counts)
        stops = counts.cumsum(axis=0) + [dataset.rows for dataset in datasets]
        offsets = np.stack([stops - counts, stops], axis=-1).astype("<i8", copy=False).reshape(-1, 2)
        episodes["layout"] = layout
        episodes["first_offset"] = self._offsets.rows + np.arange(len(episodes)) * len(datasets)
        episodes["first_track"] = self._tracks.rows + np.arange(len(episodes)) * len(batch.agents)
        tables = (self._offsets, offsets), (self._tracks, batch.tracks.reshape(-1)), (self._episodes, episodes)
        for dataset, rows in (*zip(datasets, batch.arrays, strict=True), *tables):
            dataset.rows += len(rows)
            dataset.column_buffer.hold(np.ascontiguousarray(rows).reshape(-1).view(np.uint8).data)
            self.size += rows.nbytes

    def spill_full_blocks(self) -> None:
        """Free the memory of batches, at the cost of a copy to the spill file."""
        for dataset in (self._episodes, self._tracks, self._offsets, *self._datasets.values()):
            dataset.column_buffer.spill_if_full()

    def write(self, file: BinaryIO, description: FileDescription) -> int:
        """Write the file, and return the format that it is in."""
        compressed = self._texts_to_compress()
        tracks = (columns for layout in self._layouts for columns in layout.agents.values())
        without_rewards = description["kind"] == "episodes" and any("reward" not in columns for columns in tracks)
        version = format_needed(description, bool(compressed) or without_rewards)
        layouts = [layout.to_json() for layout in self._layouts]
        text = json.dumps({**as_stored(description), "format": version, "layouts": layouts}).encode()
        description_dataset = _Dataset("description", np.dtype("u1"), (), None)
        description_dataset.append(text, len(text))
        guarded = DeferredErrorFile(file)
        # Only from v110 on does HDF5 checksum all its own structures. The upper bound keeps files
        # readable by every h5py that can read them today.
        with h5py.File(guarded, "w", libver=("v110", "v110")) as shard:
            for dataset in (description_dataset, self._episodes, self._tracks, self._offsets, *self._datasets.values()):
                if dataset.name in compressed:
                    write_compressed(shard, dataset.name, dataset.column_buffer, dataset.rows)
                elif dataset.column_buffer.wide:
                    _write_wide(shard, dataset)
                else:
                    _write_narrow(shard, dataset)
        if guarded.error is not None:
            raise guarded.error
        return version

    def _texts_to_compress(self) -> set[str]:
        """The names of the datasets that hold text, or none unless compressing them at least halves the file."""
        names = {
            layout.arrays[node.values]
            for layout in self._layouts
            for node in layout.nodes()
            if node.kind in TEXT_KINDS and node.values is not None
        }
        texts = [dataset for dataset in self._datasets.values() if dataset.name in names and dataset.rows]
        worthwhile = halves_shard([(dataset.column_buffer, dataset.rows) for dataset in texts], self.size)
        return {dataset.name for dataset in texts} if worthwhile else set()

    def _new_layout(self, key: _LayoutKey) -> _KnownLayout:
        datasets = [self._datasets.get(array) or self._new_dataset(array) for array in key.arrays]
        agents = {agent: dict(columns) for agent, columns in key.agents}
        self._layouts.append(Layout(tuple(dataset.name for dataset in datasets), dict(key.columns), agents))
        self._known_layouts[key] = _KnownLayout(len(self._layouts) - 1, datasets)
        self.size += 256 * len(datasets)
        return self._known_layouts[key]

    def _new_dataset(self, key: ArrayKey) -> _Dataset:
        # The name is only a label for people. The layouts hold the true keys, whatever their characters.
        path, dtype, shape = key
        parts = path if path[0] else path[1:]  # A single agent has no name.
        label = ".".join(re.sub(r"\W", "_", part, flags=re.ASCII) or "_" for part in parts)
        name = f"data/{label[:200]}"
        if name in self._names:
            name += f"~{len(self._names)}"
        self._names.add(name)
        self._datasets[key] = _Dataset(name, dtype, shape, self._spill_file)
        self.size += _DATASET_COST
        return self._datasets[key]


def _write_narrow(shard: h5py.File, dataset: _Dataset) -> None:
    """Write small rows uncompressed, with checksums."""
    column_buffer = dataset.column_buffer
    shape = (dataset.rows, *column_buffer.shape)
    if not math.prod(shape):
        shard.create_dataset(dataset.name, shape, column_buffer.dtype)
        return
    # Deflate at level 0 compresses nothing. It is here because Fletcher32 alone accepts a chunk that
    # has been overwritten with zeros, and deflate's header and checksum do not.
    chunk_count = math.ceil(dataset.rows * column_buffer.row_bytes / _CHUNK_BYTES)
    chunks = (math.ceil(dataset.rows / chunk_count), *column_buffer.shape)
    stored = shard.create_dataset(
        dataset.name,
        shape,
        column_buffer.dtype,
        chunks=chunks,
        compression="gzip",
        compression_opts=0,
        fletcher32=True,
    )
    start = 0
    for block in column_buffer.blocks():
        stored[start : start + len(block)] = block
        start += len(block)
    assert start == dataset.rows


def _write_wide(shard: h5py.File, dataset: _Dataset) -> None:
    """Copy chunks that are already compressed straight into the file."""
    column_buffer = dataset.column_buffer
    stored = shard.create_dataset(
        dataset.name,
        (dataset.rows, *column_buffer.shape),
        column_buffer.dtype,
        chunks=(column_buffer.block_rows, *column_buffer.shape),
        compression=ZSTD_FILTER,
        allow_unknown_filter=True,
    )
    origin = (0,) * len(column_buffer.shape)
    for position, chunk in enumerate(column_buffer.chunks):
        stored.id.write_direct_chunk((position * column_buffer.block_rows, *origin), chunk.result().read())


class DeferredErrorFile(io.RawIOBase):
    """A file that keeps its first I/O error for later, since an exception inside HDF5 can crash the process."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self.error: OSError | None = None

    def _try(self, method: str, *args: Any) -> Any:
        try:
            return getattr(self._file, method)(*args)
        except OSError as error:
            self.error = self.error or error
            return 0

    def write(self, data: Any) -> int:
        if self.error is None:
            self._try("write", data)
        return len(data)

    def readinto(self, buffer: Any) -> int:
        return self._try("readinto", buffer)

    def seek(self, offset: int, whence: int = 0) -> int:
        return self._try("seek", offset, whence)

    def tell(self) -> int:
        return self._try("tell")

    def truncate(self, size: int | None = None) -> int:
        return self._try("truncate", size)
