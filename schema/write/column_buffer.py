"""Growing arrays. Their older rows are compressed in the background, and kept on disk until the shard is written.

A row is wide if it has more than `layout.NARROW_VALUES` values, as an image does, and otherwise narrow.
"""

import collections
import functools
import itertools
import math
import operator
import os
import tempfile
import threading
import weakref
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np
import zstandard

from ..layout import is_wide

_NARROW_BLOCK_BYTES = 1 << 18
_WIDE_CHUNK_BYTES = 1 << 23
_WIDE_CHUNK_ROWS = 32
_BYTES_OBJECT_OVERHEAD = 48
_PENDING_BYTES = 1 << 25  # Uncompressed blocks must not pile up in memory.
_WIDE_LEVEL = 3
# Decoded video repeats whole blocks of earlier pictures. A fast level finds those too, given level 3's window, and
# so compresses faster than video decodes.
_VIDEO_LEVEL = -3
_VIDEO_PARAMETERS = zstandard.ZstdCompressionParameters.from_level(
    _VIDEO_LEVEL, window_log=21, hash_log=16, min_match=7, write_checksum=1
)
_NARROW_LEVEL = -(1 << 12)  # Next to no compression, since a shard holds narrow rows as they are.

Bytes = bytes | memoryview


def block_checksums(blocks: Iterable[memoryview]) -> bytes:
    """The `Chunk.checksum` of each block, joined."""
    compressor = zstandard.ZstdCompressor(level=_NARROW_LEVEL, write_checksum=True)
    return b"".join(map(operator.itemgetter(slice(-4, None)), map(compressor.compress, blocks)))


class _Segment:
    """A nameless temporary file that lives as long as some chunk refers to it. A kill leaves nothing behind."""

    def __init__(self, folder: Path) -> None:
        self.file = tempfile.TemporaryFile(dir=folder, prefix=".spill-", buffering=0)  # noqa: SIM115
        self.lock = threading.Lock()
        weakref.finalize(self, self.file.close).atexit = False


class Chunk(NamedTuple):
    """A block of rows, compressed as one Zstandard frame in a temporary file."""

    segment: _Segment
    start: int
    size: int
    checksum: bytes  # Of the uncompressed bytes: the last four of the frame.

    def read(self) -> bytes:
        with self.segment.lock:
            self.segment.file.seek(self.start)
            return self.segment.file.read(self.size)


class PendingChunk:
    """A chunk that another thread is compressing.

    It drops its future once it has the result. A future takes ten times the memory, and a long episode has many chunks.
    """

    __slots__ = ("_chunk",)

    def __init__(self, chunk: Future[Chunk] | Chunk) -> None:
        self._chunk = chunk

    def result(self) -> Chunk:
        """Wait for the chunk, or raise what its compression raised."""
        if isinstance(chunk := self._chunk, Future):
            chunk = self._chunk = chunk.result()
        return chunk


def _compression_pool(spare_cores: int) -> ThreadPoolExecutor:
    threads = max(1, min(4, (os.cpu_count() or 1) - spare_cores))
    return ThreadPoolExecutor(threads, thread_name_prefix="rollbook-compress")


class SpillFile:
    """Compresses blocks of rows off the caller's thread and keeps them in temporary files."""

    def __init__(self, folder: Path) -> None:
        self.wide_level = _WIDE_LEVEL
        self._folder = folder
        self._segment: _Segment | None = None
        self._pool = _compression_pool(spare_cores=1)
        self._pending: collections.deque[tuple[Future[Chunk], PendingChunk, int]] = collections.deque()  # And bytes.
        self._pending_bytes = 0
        self._lock = threading.Lock()
        self._local = threading.local()

    def expect_video(self) -> None:
        """Before the first block, prepare for decoded video, whose compression would otherwise set the pace."""
        self.wide_level, self._pool = _VIDEO_LEVEL, _compression_pool(spare_cores=0)

    def submit(self, parts: list[Bytes], level: int) -> PendingChunk:
        """Start to compress a block. The list `parts` is emptied in the process."""
        size = sum(map(len, parts))
        with self._lock:
            while self._pending and (self._pending_bytes > _PENDING_BYTES or self._pending[0][0].done()):
                future, oldest, oldest_size = self._pending.popleft()
                self._pending_bytes -= oldest_size
                if future.exception() is None:  # An error waits for whoever needs that chunk.
                    oldest.result()
            segment = self._segment = self._segment or _Segment(self._folder)
            try:
                future = self._pool.submit(self._compress, parts, level, segment)
            except RuntimeError:  # The interpreter is exiting, and runs no more threads.
                return PendingChunk(self._compress(parts, level, segment))
            self._pending.append((future, chunk := PendingChunk(future), size))
            self._pending_bytes += size
        return chunk

    def rotate(self) -> None:
        """Start a new file, so that the last one is freed once its episodes are published."""
        self._segment = None

    def close(self) -> None:
        self._pool.shutdown()
        self._pending.clear()
        self.rotate()

    def _compress(self, parts: list[Bytes], level: int, segment: _Segment) -> Chunk:
        compressors = vars(self._local)
        if str(level) not in compressors:
            compressors[str(level)] = (
                zstandard.ZstdCompressor(compression_params=_VIDEO_PARAMETERS)
                if level == _VIDEO_LEVEL
                else zstandard.ZstdCompressor(level=level, write_checksum=True)
            )
        block = b"".join(parts)
        parts.clear()
        frame = compressors[str(level)].compress(block)
        with segment.lock:
            start = segment.file.seek(0, os.SEEK_END)
            rest = memoryview(frame)
            while rest:
                rest = rest[segment.file.write(rest) :]
        return Chunk(segment, start, len(frame), frame[-4:])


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
            level = self.spill_file.wide_level if self.wide else _NARROW_LEVEL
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
        """Append rows without spilling any, so that it cannot fail."""
        self.parts.append(rows)
        self._bytes_in_memory += len(rows) + _BYTES_OBJECT_OVERHEAD

    def spill_if_full(self) -> None:
        if self._bytes_in_memory >= _NARROW_BLOCK_BYTES:
            self._bytes_in_memory = 0
            self.spill()

    def extend(self, rows: np.ndarray) -> None:
        self.append(rows.tobytes())
