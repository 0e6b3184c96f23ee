"""Compresses blocks of rows in the background, and keeps them on disk until their shard is written."""

import collections
import contextlib
import io
import operator
import os
import tempfile
import threading
import weakref
from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import IO, NamedTuple

import zstandard

_PENDING_BYTES = 1 << 25  # Uncompressed blocks must not pile up in memory.
_WIDE_LEVEL = 3
# Decoded video repeats whole blocks of earlier pictures. A fast level finds those too, given level 3's window, and
# so compresses faster than video decodes.
_VIDEO_LEVEL = -3
_VIDEO_PARAMETERS = zstandard.ZstdCompressionParameters.from_level(
    _VIDEO_LEVEL, window_log=21, hash_log=16, min_match=7, write_checksum=1
)
NARROW_LEVEL = -(1 << 12)  # Next to no compression, since a shard holds narrow rows as they are.

Bytes = bytes | memoryview


def block_checksums(blocks: Iterable[memoryview]) -> bytes:
    """The `Chunk.checksum` of each block, joined."""
    compressor = zstandard.ZstdCompressor(level=NARROW_LEVEL, write_checksum=True)
    return b"".join(map(operator.itemgetter(slice(-4, None)), map(compressor.compress, blocks)))


class _Segment:
    """A nameless temporary file that lives as long as some chunk refers to it. A kill leaves nothing behind."""

    def __init__(self, file: IO[bytes]) -> None:
        self.file = file
        self.lock = threading.Lock()
        weakref.finalize(self, self.file.close).atexit = False

    def append(self, data: bytes) -> int:
        """Write at the end, and return where the data starts."""
        with self.lock:
            start = self.file.seek(0, os.SEEK_END)
            rest = memoryview(data)
            while rest:
                rest = rest[self.file.write(rest) :]
        return start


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
    """Compresses blocks of rows off the caller's thread and keeps them in temporary files.

    A block that cannot be written stays in memory. So a full disk fails only the publishing of a shard, which loses
    nothing and can be tried again.
    """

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
            segment = self._segment = self._segment or self._new_segment()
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

    def _new_segment(self) -> _Segment | None:
        try:
            return _Segment(tempfile.TemporaryFile(dir=self._folder, prefix=".spill-", buffering=0))
        except OSError:
            return None

    def _compress(self, parts: list[Bytes], level: int, segment: _Segment | None) -> Chunk:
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
        if segment is not None:
            with contextlib.suppress(OSError):
                return Chunk(segment, segment.append(frame), len(frame), frame[-4:])
        return Chunk(_Segment(io.BytesIO(frame)), 0, len(frame), frame[-4:])
