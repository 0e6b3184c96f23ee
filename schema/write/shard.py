"""Joins the arrays of episodes, and writes them as one HDF5 file, a shard. docs/format.md specifies the file."""

import collections
import contextlib
import io
import json
import math
import os
import re
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, Protocol

import h5py
import numpy as np
import zstandard
from zlib_ng import zlib_ng

from ..layout import EPISODE_ROW, FORMAT, TEXT_KINDS, TRACK_ROW, ZSTD_FILTER, Layout, as_stored, is_wide
from ..records import FileDescription
from .scratch import Scratch
from .wide import chunk_rows

SHARD_BYTES = 64 << 20
_MEMORY = 4 << 20
_NARROW_CHUNK_BYTES = 1 << 16
# Each chunk holds a repeated text once, so larger chunks compress better. Reading one row decompresses a whole chunk.
_TEXT_CHUNK_BYTES = 1 << 20
_DEFLATE_LEVEL = 2
_DATASET_COST = 1 << 14  # Each dataset takes time and memory, so a shard with many is full sooner.
# A child that was forked while another thread had a file open for writing would hang or crash in HDF5.
_writing = threading.RLock()
with contextlib.suppress(AttributeError):  # Windows does not fork.
    os.register_at_fork(before=_writing.acquire, after_in_parent=_writing.release, after_in_child=_writing.release)


class ArrayKey(NamedTuple):
    """Arrays with equal keys go into the same dataset. `path` starts with the agent, and `shape` is that of a row."""

    path: tuple[str, ...]
    dtype: np.dtype
    shape: tuple[int, ...]


class Chunk(Protocol):
    """A chunk as the file stores it."""

    @property
    def size(self) -> int: ...

    def read(self) -> bytes | np.ndarray: ...


class Dataset:
    """One HDF5 dataset before it is written: its full chunks, and then the rows that do not fill one.

    `size` counts wide rows as they are stored, and narrow ones as they are read.
    """

    def __init__(
        self, name: str, dtype: np.dtype, shape: tuple[int, ...], scratch: Scratch, is_text: bool = False
    ) -> None:
        self.name, self.dtype, self.shape = name, dtype, shape
        self.rows = self.size = 0
        self.is_wide = is_wide(shape)
        self._row_bytes = math.prod(shape) * dtype.itemsize
        narrow_rows = (_TEXT_CHUNK_BYTES if is_text else _NARROW_CHUNK_BYTES) // max(1, self._row_bytes)
        self.chunk_rows = chunk_rows(dtype, shape) if self.is_wide else narrow_rows
        self._is_text = is_text
        self._scratch = scratch
        self._chunks: list[Chunk] = []
        self._rest = bytearray()
        self._next_try = 0

    def append(self, rows: np.ndarray) -> None:
        data, size = np.ascontiguousarray(rows).reshape(-1).view(np.uint8).data, self.chunk_rows * self._row_bytes
        while size and len(self._rest) + len(data) >= size:
            head, data = data[: size - len(self._rest)], data[size - len(self._rest) :]
            self._chunks.append(self._scratch.keep(self._encoded(self._rest + head if self._rest else head)))
            self._rest.clear()
            self.size += self._chunks[-1].size if self.is_wide else 0
        self._rest += data
        self.rows += len(rows)
        self.size += 0 if self.is_wide else rows.nbytes

    def append_chunks(self, chunks: Sequence[Chunk]) -> None:
        """Add an episode's wide rows that are compressed already."""
        self._chunks += chunks
        self.rows += len(chunks) * self.chunk_rows
        self.size += sum(chunk.size for chunk in chunks)

    def end_episode(self) -> None:
        """Each episode's wide rows start a new chunk."""
        if self.is_wide:
            self.append(np.zeros((-self.rows % self.chunk_rows, *self.shape), self.dtype))

    def offsets(self, first: int, counts: np.ndarray) -> np.ndarray:
        """The start and stop [episodes, 2] of episodes with so many rows, which are appended from row `first` on."""
        taken = counts + -counts % self.chunk_rows if self.is_wide else counts
        starts = first + taken.cumsum() - taken
        return np.column_stack([starts, starts + counts])

    @property
    def _uses_zstd(self) -> bool:
        return self.is_wide or (self._is_text and self.rows >= self.chunk_rows)

    def _encoded(self, data: bytes | bytearray | memoryview, is_last: bool = False) -> bytes:
        if self._uses_zstd or (self._is_text and not is_last):
            return zstandard.ZstdCompressor(write_checksum=True).compress(data)
        if is_last or len(self._chunks) >= self._next_try:
            if 2 * len(compressed := zlib_ng.compress(data, _DEFLATE_LEVEL)) <= len(data) or is_last:
                return compressed
            self._next_try = 4 * len(self._chunks) + 8  # Trying takes time, so do it ever less often.
        return zlib_ng.compress(data, 0)  # It only adds a checksum.

    def write(self, file: h5py.File) -> None:
        shape = (self.rows, *self.shape)
        if not math.prod(shape):
            file.create_dataset(self.name, shape, self.dtype)
            return
        rows = self.chunk_rows if self._chunks else self.rows
        how = {"compression": ZSTD_FILTER, "allow_unknown_filter": True} if self._uses_zstd else {"compression": "gzip"}
        stored = file.create_dataset(self.name, shape, self.dtype, chunks=(rows, *self.shape), **how).id
        origin = (0,) * len(self.shape)
        for position, chunk in enumerate(self._chunks):
            stored.write_direct_chunk((position * rows, *origin), chunk.read())
        if self._rest:
            last = self._encoded(self._rest.ljust(rows * self._row_bytes, b"\0"), is_last=True)
            stored.write_direct_chunk((len(self._chunks) * rows, *origin), last)


class ShardWriter:
    """The contents of one file, before it is written. With a `folder` for temporary files, little is in memory.

    To add episodes, append their rows to the `datasets` of their layout, and then call `add`.
    """

    def __init__(self, folder: Path | None = None) -> None:
        self.scratch = Scratch(folder, _MEMORY)
        self._episodes = Dataset("episodes", EPISODE_ROW, (), self.scratch)
        self._tracks = Dataset("tracks", TRACK_ROW, (), self.scratch)
        self._offsets = Dataset("offsets", np.dtype("<i8"), (2,), self.scratch)
        self._datasets: dict[tuple[ArrayKey, int, bool], Dataset] = {}
        self._names: set[str] = set()
        self._layouts: dict[str, int] = {}  # Each one's JSON, and its position.
        self._layout_bytes = 0

    def __len__(self) -> int:
        return self._episodes.rows

    @property
    def is_full(self) -> bool:
        tables = self._episodes.size + self._tracks.size + self._offsets.size + self._layout_bytes
        return tables + sum(dataset.size + _DATASET_COST for dataset in self._datasets.values()) >= SHARD_BYTES

    def datasets(self, layout: Layout, keys: Sequence[ArrayKey]) -> list[Dataset]:
        """A dataset of its own for each of a layout's arrays."""
        texts = {node.values for node in layout.nodes() if node.kind in TEXT_KINDS}
        used: collections.Counter[ArrayKey] = collections.Counter()
        found = []
        for position, key in enumerate(keys):
            used[key] += 1
            is_text = position in texts
            if (identity := (key, used[key], is_text)) not in self._datasets:
                self._datasets[identity] = Dataset(self._new_name(key), key.dtype, key.shape, self.scratch, is_text)
            found.append(self._datasets[identity])
        return found

    def add(
        self, layout: Layout, datasets: Sequence[Dataset], episodes: np.ndarray, tracks: np.ndarray, offsets: np.ndarray
    ) -> None:
        """Add episodes that share a layout. `tracks` is [episodes, agents], and `offsets` [episodes, arrays, 2]."""
        text = json.dumps(layout._replace(arrays=tuple(dataset.name for dataset in datasets)).to_json())
        self._layout_bytes += 0 if text in self._layouts else 4 * len(text)
        episodes["layout"] = self._layouts.setdefault(text, len(self._layouts))
        episodes["first_offset"] = self._offsets.rows + np.arange(len(episodes)) * len(datasets)
        episodes["first_track"] = self._tracks.rows + np.arange(len(episodes)) * len(layout.agents)
        self._offsets.append(offsets.reshape(-1, 2))
        self._tracks.append(tracks.reshape(-1))
        self._episodes.append(episodes)

    def add_bare(self, episodes: np.ndarray) -> None:
        """Add rows of the `episodes` table that have no columns."""
        self.add(Layout((), {}, {}), [], episodes, np.empty(0, TRACK_ROW), np.empty((0, 2), "<i8"))

    def write(self, file: BinaryIO, description: FileDescription) -> int:
        """Write the file, and return its format. It may be called again, if it fails."""
        layouts = list(map(json.loads, self._layouts))
        text = json.dumps({**as_stored(description), "format": FORMAT, "layouts": layouts}).encode()
        guarded = DeferredErrorFile(file)
        # Only from v110 on does HDF5 checksum all its own structures. The upper bound keeps files
        # readable by every h5py that can read them today.
        with _writing, h5py.File(guarded, "w", libver=("v110", "v110")) as shard:
            # As in the earlier formats, so that their readers get as far as the format's number.
            shard.create_dataset("description", data=np.frombuffer(text, np.uint8), compression=0, fletcher32=True)
            for dataset in (self._episodes, self._tracks, self._offsets, *self._datasets.values()):
                if guarded.error is None:
                    dataset.write(shard)
        if guarded.error is not None:
            raise guarded.error
        return FORMAT

    def _new_name(self, key: ArrayKey) -> str:
        # The name is only a label for people. The layouts hold the true keys, whatever their characters.
        parts = key.path if key.path[0] else key.path[1:]  # A single agent has no name.
        label = ".".join(re.sub(r"\W", "_", part, flags=re.ASCII) or "_" for part in parts)
        name = f"data/{label[:200]}"
        name += f"~{len(self._names)}" if name in self._names else ""
        self._names.add(name)
        return name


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
