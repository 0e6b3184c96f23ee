"""Growing arrays. Their older rows go to a `SpillFile`, a block at a time.

A row is wide if it has more than `layout.NARROW_VALUES` values, as an image does, and otherwise narrow.
"""

import functools
import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import zstandard

from ..layout import is_wide
from .spill_file import NARROW_LEVEL, Bytes, PendingChunk, SpillFile

_NARROW_BLOCK_BYTES = 1 << 18
_WIDE_CHUNK_BYTES = 1 << 23
_WIDE_CHUNK_ROWS = 32
_BYTES_OBJECT_OVERHEAD = 48


class _BlockSize(NamedTuple):
    wide: bool
    row_bytes: int
    block_rows: int


@functools.lru_cache(1024)
def _block_size(item_bytes: int, shape: tuple[int, ...]) -> _BlockSize:
    row_bytes = math.prod(shape) * item_bytes
    if is_wide(shape):
        return _BlockSize(True, row_bytes, max(1, min(_WIDE_CHUNK_ROWS, _WIDE_CHUNK_BYTES // row_bytes)))
    return _BlockSize(False, row_bytes, _NARROW_BLOCK_BYTES // (row_bytes + _BYTES_OBJECT_OVERHEAD))


def max_plain_rows(dtype: np.dtype, shape: tuple[int, ...]) -> int:
    """How many rows a `ColumnBuffer` keeps in memory without spilling, or 0 if the rows are not plain.

    Plain rows are narrow, and have a dtype that is stored without conversion. Only they can take the fast paths.
    """
    wide, row_bytes, block_rows = _block_size(dtype.itemsize, shape)
    return block_rows - 1 if row_bytes and not wide and dtype.isnative and dtype.char in "?bBhHiIlLqQefd" else 0


class ColumnBuffer:
    """Rows of one dtype and shape: the older ones in `chunks` on disk, then the newer ones in `parts` in memory.

    Chunks of wide rows all hold `block_rows` rows, and are copied into the shard still compressed. Without a spill
    file, everything stays in memory. A part may hold several rows, and the block is full at `max_parts` parts.
    """

    __slots__ = ("block_rows", "chunks", "dtype", "max_parts", "parts", "row_bytes", "shape", "spill_file", "wide")

    def __init__(self, dtype: np.dtype, shape: tuple[int, ...], spill_file: SpillFile | None) -> None:
        self.dtype = dtype
        self.shape = shape
        self.spill_file = spill_file
        self.wide, self.row_bytes, self.block_rows = _block_size(dtype.itemsize, shape)
        self.chunks: list[PendingChunk] = []
        self.parts: list[Bytes] = []
        self.max_parts = self.block_rows

    def append(self, row: bytes) -> None:
        self.parts.append(row)
        if len(self.parts) >= self.max_parts:
            self.spill()

    def extend(self, rows: np.ndarray) -> None:
        """Append many rows. Blocks end where `append` would end them, since the digest depends on that."""
        while len(rows):
            room = self.max_parts - len(self.parts) if self.spill_file else len(rows)
            some, rows = rows[:room], rows[room:]
            self.max_parts -= len(some) - 1
            self.append(some.tobytes())

    def spill(self) -> None:
        """Move the rows in memory to the spill file. A short last chunk of wide rows is padded with zeros."""
        if self.spill_file is not None and self.parts:
            if self.wide:
                self.parts += [bytes(self.row_bytes)] * (self.max_parts - len(self.parts))
            level = self.spill_file.wide_level if self.wide else NARROW_LEVEL
            self.chunks.append(self.spill_file.submit(self.parts, level))
            self.parts, self.max_parts = [], self.block_rows

    def digest_parts(self) -> Iterator[bytes]:
        """What stands for the rows in an episode's digest: the checksum of each chunk, and then the other rows."""
        for chunk in self.chunks:
            yield chunk.result().checksum
        yield b"".join(self.parts)

    def blocks(self) -> Iterator[np.ndarray]:
        """Every row so far, a block at a time."""
        if not self.row_bytes:
            return
        for chunk in self.chunks:
            yield self._rows(zstandard.decompress(chunk.result().read()))
        for is_large, group in itertools.groupby(self.parts, lambda part: len(part) >= _NARROW_BLOCK_BYTES):
            parts = list(group)
            yield from map(self._rows, parts if is_large else [b"".join(parts)])

    def _rows(self, data: Bytes) -> np.ndarray:
        return np.frombuffer(data, self.dtype).reshape(-1, *self.shape)


class RewardBuffer(ColumnBuffer):
    """A buffer of rewards, all of which go into the digest as they are."""

    __slots__ = ()

    def digest_parts(self) -> Iterator[bytes]:
        return (block.tobytes() for block in self.blocks())


class BulkColumnBuffer(ColumnBuffer):
    """A buffer whose `append` takes any number of rows at once, such as a text's bytes or a whole episode."""

    __slots__ = ("_bytes_in_memory",)

    def __init__(self, dtype: np.dtype, shape: tuple[int, ...], spill_file: SpillFile | None) -> None:
        super().__init__(dtype, shape, spill_file)
        self._bytes_in_memory = 0

    def append(self, row: bytes) -> None:
        self.hold(row)
        self.spill_if_full()

    def hold(self, rows: Bytes) -> None:
        """Append rows without spilling any."""
        self.parts.append(rows)
        self._bytes_in_memory += len(rows) + _BYTES_OBJECT_OVERHEAD

    def spill_if_full(self) -> None:
        if self._bytes_in_memory >= _NARROW_BLOCK_BYTES:
            self._bytes_in_memory = 0
            self.spill()

    def extend(self, rows: np.ndarray) -> None:
        self.append(rows.tobytes())
