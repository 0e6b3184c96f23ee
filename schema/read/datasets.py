"""One HDF5 dataset, read a chunk at a time.

HDF5 only locates the chunks. They are decompressed here, so that each is checked against its stated size and
checksum, and so that a missing chunk is an error and not a block of zeros.
"""

import functools
import itertools
import math
import operator
import re

import h5py
import numpy as np
import zstandard
from zlib_ng import zlib_ng

from ..layout import EARLIER_EPISODE_ROW, EPISODE_ROW, MAX_ITEMS, MAX_VALUE_BYTES, TRACK_ROW, ZSTD_FILTER, is_wide

# The datasets that every file has, with the dtype and shape of a row.
_TABLES = {
    "description": (np.dtype("u1"), ()),
    "episodes": (EPISODE_ROW, ()),
    "tracks": (TRACK_ROW, ()),
    "offsets": (np.dtype("<i8"), (2,)),
}
_NARROW_FILTERS = [h5py.h5z.FILTER_DEFLATE], [h5py.h5z.FILTER_DEFLATE, h5py.h5z.FILTER_FLETCHER32]
BEST_DEFLATE_RATIO = 1032  # A match of 258 bytes takes at least 2 bits.
BEST_ZSTD_RATIO = 1 << 15  # A block of 128 KiB takes at least 4 bytes.


class Dataset:
    """An HDF5 dataset that has been checked to be safe to read, even in a file from someone else.

    `shape` is that of one row, and `unpacked_size` the most bytes that the file's narrow datasets can hold.
    Damage raises ValueError, or whatever h5py, zlib or zstandard raise.
    """

    def __init__(self, file: h5py.File, name: str, file_size: int, unpacked_size: int) -> None:
        if name not in _TABLES and not re.fullmatch(r"data/(?!\.$)[^/\0]+", name):
            raise ValueError(f"{name!r:.80} is not the name of a dataset")
        for part in dict.fromkeys((name.partition("/")[0], name)):
            if file.id.links.get_info(part.encode()).type != h5py.h5l.TYPE_HARD:
                raise ValueError(f"{part} is a link")
        self.name = name
        self._id = h5py.h5d.open(file.id, name.encode())
        properties = self._id.get_create_plist()
        layout = properties.get_layout()
        if layout == h5py.h5d.VIRTUAL or properties.get_external_count():
            raise ValueError(f"{name} points to other files")
        self.dtype: np.dtype = self._id.dtype
        self.rows: int
        self.rows, *shape = self._id.shape
        self.shape: tuple[int, ...] = tuple(shape)
        self.wide = is_wide(self.shape)
        allowed = _TABLES[name] == (self.dtype, self.shape) if name in _TABLES else self.dtype.kind in "biufc"
        if not allowed and (name, self.dtype, self.shape) != ("episodes", EARLIER_EPISODE_ROW, ()):
            raise ValueError(f"{name} is of a type that the format does not allow")
        self._row_bytes = math.prod(self.shape) * self.dtype.itemsize
        filters = [properties.get_filter(i)[0] for i in range(properties.get_nfilters())]
        self._has_fletcher32 = h5py.h5z.FILTER_FLETCHER32 in filters
        could_be_text = name not in _TABLES and (self.dtype, self.shape) == (np.dtype("u1"), ())
        self.compressed = self.wide or (could_be_text and filters == [ZSTD_FILTER])
        max_bytes = file_size * BEST_ZSTD_RATIO if self.compressed else unpacked_size
        self.nbytes = self.rows * self._row_bytes
        self._inner_offset = (0,) * len(shape)  # A chunk's offset on every axis but the first.
        self._was_read_whole = False
        self._last_chunk = -1, np.empty(0)
        # Rows of no bytes still take memory once they are turned into lists.
        empty_lists = 0 if self._row_bytes else max(itertools.accumulate(self._id.shape, operator.mul))
        if empty_lists > max(MAX_ITEMS, unpacked_size) or self.nbytes > max_bytes:
            raise ValueError(f"{name} declares the shape {self._id.shape}, which is more than the file can hold")
        self.chunk_rows = 1
        if self.rows and self._row_bytes:
            if layout != h5py.h5d.CHUNKED or filters not in ([[ZSTD_FILTER]] if self.compressed else _NARROW_FILTERS):
                raise ValueError(f"{name} is not stored under a checksum")
            self.chunk_rows, *chunk_shape = properties.get_chunk()
            if chunk_shape != shape or self.chunk_rows * self._row_bytes > min(MAX_VALUE_BYTES, max_bytes):
                raise ValueError(f"{name} declares chunks of a size that the format does not allow")
            if self.nbytes > file_size and self._id.get_num_chunks() != math.ceil(self.rows / self.chunk_rows):
                raise ValueError(f"{name} declares more rows than it holds")

    def read(self, start: int, stop: int) -> np.ndarray:
        if not 0 <= start <= stop <= self.rows:
            raise ValueError(f"{self.name} has no rows {start} to {stop}")
        size = self.chunk_rows
        rows = np.empty((stop - start, *self.shape), self.dtype)
        if not rows.size:
            return rows
        as_bytes = rows.reshape(len(rows), -1).view(np.uint8)  # NumPy would copy a table field by field.
        for first in range(start - start % size, stop, size):
            low, high = max(start, first), min(stop, first + size)
            as_bytes[low - start : high - start] = self._chunk(first)[low - first : high - first]
        self._was_read_whole |= len(rows) == self.rows
        return rows

    def stored_size(self) -> int:
        return self._id.get_storage_size()

    def compressed_size(self, first: int) -> int:
        """The size in the file of the chunk that starts at row `first`."""
        return self._id.get_chunk_info_by_coord((first, *self._inner_offset)).size

    def stored(self, first: int) -> memoryview:
        """The compressed bytes of the chunk that starts at row `first`."""
        size = self.chunk_rows * self._row_bytes
        buffer = np.empty(size + size // 4 + 1024, np.uint8)  # A chunk that claims to be larger is refused.
        return self._id.read_direct_chunk((first, *self._inner_offset), out=buffer)[1]

    def decompress(self, stored: memoryview) -> np.ndarray:
        """Decompress a chunk to bytes [rows, bytes of a row], and verify its size and checksum."""
        size = self.chunk_rows * self._row_bytes
        if self.compressed:
            stated = zstandard.get_frame_parameters(stored)
            if not stated.has_checksum or stated.content_size != size:
                raise ValueError(f"a chunk of {self.name} has a wrong header")
            data = zstandard.decompress(stored)
        else:
            stream = zlib_ng.decompressobj()
            data = stream.decompress(stored, size + 1)
            if not stream.eof or len(data) != size:
                raise ValueError(f"a chunk of {self.name} has a wrong size")
        return np.frombuffer(data, np.uint8).reshape(self.chunk_rows, -1)

    def check(self) -> None:
        """Read and verify every chunk."""
        if not self._row_bytes:
            return
        for first in range(0, self.rows, self.chunk_rows):
            if not self._was_read_whole:
                self.decompress(self.stored(first))
            if self._has_fletcher32:  # Only HDF5 checks that, as it will for other programs.
                h5py.Dataset(self._id)[first]

    def _chunk(self, first: int) -> np.ndarray:
        if self.wide:
            return wide_chunk(self, first)
        last = self._last_chunk
        if last[0] != first:
            last = self._last_chunk = first, self.decompress(self.stored(first))
        return last[1]


@functools.lru_cache(maxsize=4)  # A video reads a frame, an observation and a mask in turn, a few rows at a time.
def wide_chunk(dataset: Dataset, first: int) -> np.ndarray:
    """A decompressed chunk of wide rows. These are large, so all datasets share one small cache."""
    return dataset.decompress(dataset.stored(first))
