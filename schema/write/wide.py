"""Compresses wide rows, such as images, as they arrive. Each is compressed once, into the chunk that a shard stores."""

import math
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
_BYTES_AT_ONCE = 16 << 20
_PARAMETERS = zstandard.ZstdCompressionParameters.from_level
# Decoded video repeats whole blocks of earlier pictures. A fast level finds those too, given level 3's window, and
# so compresses faster than video decodes.
_FOR_VIDEO = _PARAMETERS(-3, window_log=21, hash_log=16, min_match=7, write_checksum=1)


def chunk_rows(dtype: np.dtype, shape: tuple[int, ...]) -> int:
    return max(1, min(_CHUNK_ROWS, _CHUNK_BYTES // (math.prod(shape) * dtype.itemsize)))


class Stream:
    """One leaf's rows in one episode: whole chunks, and then the rows that wait for more."""

    def __init__(self, leaf: Leaf) -> None:
        self.leaf = leaf
        self.chunk_rows = chunk_rows(leaf.dtype, leaf.shape)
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
    """The streams of the episodes that are not in a shard yet. Call `compress` after a series of `add`."""

    def __init__(self, folder: Path | None, chunks: Scratch, from_video: bool) -> None:
        self.waiting = Scratch(folder, _WAITING_BYTES)
        self._chunks = chunks
        self._streams: dict[int, Streams] = {}
        self._full: list[tuple[Stream, bytes]] = []
        self._full_bytes = 0
        self._compressor = zstandard.ZstdCompressor(
            compression_params=_FOR_VIDEO if from_video else _PARAMETERS(3, write_checksum=1)
        )
        self._threads = max(1, min(4, (os.cpu_count() or 1) - (not from_video)))

    def add(self, owner: int, leaf: Leaf, rows: Sequence[bytes | np.ndarray]) -> int:
        """Append rows to an episode's stream, and return the number of the first."""
        streams = self._streams.setdefault(owner, {})
        stream = streams.get(leaf) or streams.setdefault(leaf, Stream(leaf))
        first, start = stream.rows, 0
        stream.rows += len(rows)
        for stop in range(stream.chunk_rows - first % stream.chunk_rows, len(rows) + 1, stream.chunk_rows):
            self._fill_chunk(stream, rows[start:stop])
            start = stop
        if start < len(rows):
            stream.waiting.append(self.waiting.keep(b"".join(rows[start:])))  # type: ignore[arg-type]
        return first

    def finish(self, owners: Iterable[int]) -> dict[int, Streams]:
        """Take these episodes' streams, with their last chunks padded and compressed."""
        found = {owner: self._streams.pop(owner) for owner in owners if owner in self._streams} if self._streams else {}
        for streams in found.values():
            for stream in streams.values():
                if stream.waiting:
                    self._fill_chunk(stream, [])
        self.compress()
        return found

    def compress(self) -> None:
        if self._full:
            streams, data = zip(*self._full, strict=True)
            self._full, self._full_bytes = [], 0
            frames = self._compressor.multi_compress_to_buffer(list(data), threads=self._threads)
            for position, stream in enumerate(streams):
                stream.chunks.append(self._chunks.keep(frames[position].tobytes()))
            self._chunks.tidy()

    def _fill_chunk(self, stream: Stream, rows: Sequence[bytes | np.ndarray]) -> None:
        data = b"".join([*(blob.read() for blob in stream.waiting), *rows])  # type: ignore[list-item]
        stream.waiting = []
        stream.hash.update(data)
        self._full.append((stream, data.ljust(stream.chunk_rows * stream.leaf.nbytes, b"\0")))
        self._full_bytes += len(self._full[-1][1])
        if self._full_bytes >= _BYTES_AT_ONCE:
            self.compress()
