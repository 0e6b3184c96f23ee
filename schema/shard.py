"""Reads one HDF5 file of a run. Every byte that is returned has passed a checksum."""

import contextlib
import functools
import json
import math
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import h5py
import numpy as np
import zstandard

from .errors import Damaged
from .folder import check_format
from .layout import EPISODE_ROW, TRACK_ROW, Layout, is_wide


class Shard:
    """An open file. Get one from `open_shard`."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._datasets: dict[str, h5py.Dataset] = {}
        self._row_types: dict[str, tuple[np.dtype, tuple[int, ...]]] = {}
        self._layouts: dict[int, Layout] = {}
        with self._checked():
            # A finished file never changes, and network file systems may have no locks.
            self._file = h5py.File(path, "r", locking=False, rdcc_nbytes=1 << 18)
            self.description: dict[str, Any] = json.loads(self._file["description"][()].tobytes())
            check_format(self.description["format"], path)
            self._layout_parts = self.description.pop("layouts")

    @functools.cached_property
    def episodes(self) -> np.ndarray:
        with self._checked():
            return self._file["episodes"][()].astype(EPISODE_ROW, copy=False)

    @functools.cached_property
    def tracks(self) -> np.ndarray:
        with self._checked():
            return self._file["tracks"][()].astype(TRACK_ROW, copy=False)

    @functools.cached_property
    def offsets(self) -> np.ndarray:
        with self._checked():
            return self._file["offsets"][()]

    def layout(self, position: int) -> Layout:
        if position not in self._layouts:
            self._layouts[position] = Layout.from_json(self._layout_parts[position])
        return self._layouts[position]

    def row_type(self, name: str) -> tuple[np.dtype, tuple[int, ...]]:
        if name not in self._row_types:
            with self._checked():
                dataset = self._datasets[name] = self._file[name]
                self._row_types[name] = dataset.dtype, dataset.shape[1:]
        return self._row_types[name]

    def read(self, name: str, start: int, stop: int) -> np.ndarray:
        dtype, shape = self.row_type(name)
        if stop <= start or not math.prod(shape):
            return np.empty((max(0, stop - start), *shape), dtype)
        with self._checked():
            if not is_wide(shape):
                return self._datasets[name][start:stop]
            rows = np.empty((stop - start, *shape), dtype)
            size = self._datasets[name].chunks[0]
            for first in range(start - start % size, stop, size):
                chunk = _wide_chunk(self, name, first)
                low, high = max(start, first), min(stop, first + size)
                rows[low - start : high - start] = chunk[low - first : high - first]
            return rows

    def decompress(self, name: str, first: int) -> np.ndarray:
        dataset = self._datasets[name]
        _, frame = dataset.id.read_direct_chunk((first,) + (0,) * (dataset.ndim - 1))
        stated = zstandard.get_frame_parameters(frame)
        if not stated.has_checksum or stated.content_size != math.prod(dataset.chunks) * dataset.dtype.itemsize:
            raise ValueError(f"a chunk of {name} has a wrong header")
        return np.frombuffer(zstandard.decompress(frame), dataset.dtype).reshape(dataset.chunks)

    @contextlib.contextmanager
    def _checked(self) -> Iterator[None]:
        try:
            yield
        except (OSError, KeyError, ValueError, TypeError, RuntimeError, zstandard.ZstdError) as error:
            raise Damaged(f"{self.path} cannot be read ({error}). Copy it again from its source.") from error


@functools.lru_cache(maxsize=2)  # A video reads a frame and an observation in turns, a few rows at a time.
def _wide_chunk(shard: Shard, name: str, first: int) -> np.ndarray:
    return shard.decompress(name, first)


@functools.lru_cache(maxsize=16)
def _open(path: Path, stamp: object) -> Shard:
    return Shard(path)


def open_shard(path: Path, stamp: object) -> Shard:
    """The open file at `path`. Another `stamp` says that the file was replaced, and opens it afresh."""
    return _open(path, stamp)


def close_shards() -> None:
    _wide_chunk.cache_clear()
    _open.cache_clear()


if hasattr(os, "register_at_fork"):  # An HDF5 handle must not be used on both sides of a fork.
    os.register_at_fork(after_in_child=close_shards)


class Rows:
    """The arrays of some episodes of one shard and one layout, each array joined end to end.

    Nodes store sizes, never positions, so they decode many episodes just as they decode one.
    """

    def __init__(self, shard: Shard, positions: np.ndarray | list[int]) -> None:
        self._shard = shard
        self.episodes = shard.episodes[positions]
        self.layout = shard.layout(int(self.episodes["layout"][0]))
        self._first = self.episodes["first_offset"]

    def tracks(self, agent: str) -> np.ndarray:
        return self._shard.tracks[self.episodes["first_track"] + list(self.layout.agents).index(agent)]

    def row_type(self, array: int) -> tuple[np.dtype, tuple[int, ...]]:
        return self._shard.row_type(self.layout.arrays[array])

    def read(self, array: int, start: int, stop: int) -> np.ndarray:
        name = self.layout.arrays[array]
        starts, stops = self._shard.offsets[self._first + array].T
        if len(starts) == 1 or (starts[1:] == stops[:-1]).all():
            return self._shard.read(name, int(starts[0]) + start, int(starts[0]) + stop)
        low, high, counts = int(starts.min()), int(stops.max()), stops - starts
        if is_wide(self.row_type(array)[1]):
            return np.concatenate([self._shard.read(name, a, b) for a, b in zip(starts, stops, strict=True)])[
                start:stop
            ]
        return self._shard.read(name, low, high)[ranges(starts - low, counts)[start:stop]]


def ranges(starts: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """arange(start, start + count) for each pair, end to end."""
    ends = np.cumsum(counts)
    return np.arange(ends[-1] if len(ends) else 0) + np.repeat(starts - (ends - counts), counts)
