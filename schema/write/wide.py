"""Compresses wide rows, such as images, as they arrive. Each is compressed once, into the chunk that a shard stores."""

import itertools
import math
import operator
import os
from collections.abc import Hashable, Iterable, Sequence
from pathlib import Path

import numpy as np
import xxhash
import zstandard

from .scratch import Blob, Scratch
from .signature import Leaf

_CHUNK_BYTES, _CHUNK_ROWS = 1 << 23, 32
_WAITING_BYTES = 64 << 20  # Of the rows that do not fill a chunk yet. More wait on disk.
_BYTES_AT_ONCE = 14 << 20


def chunk_rows(dtype: np.dtype, shape: tuple[int, ...]) -> int:
    return max(1, min(_CHUNK_ROWS, _CHUNK_BYTES // (math.prod(shape) * dtype.itemsize)))


class Stream:
    """One leaf's rows in one episode: whole chunks, and then the rows that wait for more."""

    def __init__(self, leaf: Leaf) -> None:
        self.leaf = leaf
        self.chunk_rows = chunk_rows(leaf.dtype, leaf.shape)
        self.chunk_bytes = self.chunk_rows * leaf.nbytes
        self.rows = 0
        self.hash = xxhash.xxh3_64()
        self.chunks: list[Blob] = []
        self.waiting: list[Blob] = []

    def read(self, numbers: np.ndarray) -> np.ndarray:
        """The rows with these numbers, once the stream is finished."""
        chunks, places = np.divmod(numbers, self.chunk_rows)
        rows = np.empty((len(numbers), *self.leaf.shape), self.leaf.dtype)
        for chunk in np.unique(chunks).tolist():
            data = np.frombuffer(zstandard.decompress(self.chunks[chunk].read()), rows.dtype)
            rows[chunks == chunk] = data.reshape(-1, *self.leaf.shape)[places[chunks == chunk]]
        return rows


Streams = dict[Hashable, Stream]  # By `Leaf`.


class WideRows:
    """The streams of the episodes that are not in a shard yet.

    Many chunks are compressed at once, since each call that releases the GIL may wait 5 ms to get it back.
    """

    def __init__(self, folder: Path | None, chunks: Scratch) -> None:
        self.waiting = Scratch(folder, _WAITING_BYTES)
        self._chunks = chunks
        self._streams: dict[int, Streams] = {}
        self._full: list[tuple[Stream, int, int]] = []  # Each chunk's stream, and where its rows lie in the buffer.
        self._buffer = np.empty(0, np.uint8).data
        self._used = 0
        self._compressor = zstandard.ZstdCompressor(level=3, write_checksum=True)
        self._threads = max(1, min(4, (os.cpu_count() or 1) - 1))

    def add(self, owner: int, leaf: Leaf, rows: Sequence[bytes | np.ndarray]) -> int:
        """Append rows to an episode's stream, and return the number of the first."""
        streams = self._streams.setdefault(owner, {})
        stream = streams.get(leaf) or streams.setdefault(leaf, Stream(leaf))
        first, start = stream.rows, 0
        stream.rows += len(rows)
        for stop in range(stream.chunk_rows - first % stream.chunk_rows, len(rows) + 1, stream.chunk_rows):
            self._fill_chunk(stream, rows[start:stop])
            start = stop
        if rest := rows[start:]:  # An array's row is copied, or it would keep all the others in memory.
            stream.waiting += [self.waiting.keep(row if isinstance(row, bytes) else row.tobytes()) for row in rest]
        return first

    def finish(self, owners: Iterable[int]) -> dict[int, Streams]:
        """Take these episodes' streams, with their last chunks padded and compressed."""
        found = {owner: self._streams.pop(owner) for owner in owners if owner in self._streams} if self._streams else {}
        for streams in found.values():
            for stream in streams.values():
                if stream.waiting:
                    self._fill_chunk(stream, [])
        if found:
            self._compress()
        return found

    def _fill_chunk(self, stream: Stream, rows: Sequence[bytes | np.ndarray]) -> None:
        if self._used + stream.chunk_bytes > len(self._buffer):
            self._compress()
            if stream.chunk_bytes > len(self._buffer):
                self._buffer = np.empty(max(_BYTES_AT_ONCE, stream.chunk_bytes), np.uint8).data
        start = stop = self._used
        for part in itertools.chain((blob.read() for blob in stream.waiting), rows):
            data = part if isinstance(part, bytes) else part.reshape(-1).view(np.uint8).data
            self._buffer[stop : (stop := stop + len(data))] = data
        stream.waiting, self._used = [], start + stream.chunk_bytes
        self._buffer[stop : self._used] = bytes(self._used - stop)
        self._full.append((stream, start, stop))

    def _compress(self) -> None:
        full, self._full, self._used = self._full, [], 0
        for stream, run in itertools.groupby(full, operator.itemgetter(0)):
            own = list(run)
            stream.hash.update(self._buffer[own[0][1] : own[-1][2]])
        if chunks := [self._buffer[start : start + stream.chunk_bytes] for stream, start, _ in full]:
            frames = self._compressor.multi_compress_to_buffer(chunks, threads=self._threads)  # type: ignore[arg-type]
            for position, (stream, _, _) in enumerate(full):
                stream.chunks.append(self._chunks.keep(frames[position].tobytes()))
            self._chunks.tidy()
