"""Reads one HDF5 file of a run. Every byte that is returned has passed a checksum."""

import atexit
import functools
import json
import os
import weakref
from collections.abc import Callable
from pathlib import Path
from types import TracebackType

import h5py
import numpy as np
import zstandard
from zlib_ng import zlib_ng

from ..caching import cached_property
from ..errors import Damaged, Error, FileRemoved
from ..layout import EPISODE_ROW, MAX_ITEMS, Layout, Node, check_format
from ..records import FileDescription
from . import decode
from .datasets import BEST_DEFLATE_RATIO, BEST_ZSTD_RATIO, Dataset, wide_chunk
from .decode import item_counts
from .video import Clip, ReadRows, clip_of, read_pictures

# Given a file's path or URL and its size, returns what h5py is to open: a path or a file object.
Opener = Callable[[Path | str, int], object]

# What a damaged file can make h5py, the decompressors or our own checks raise.
_READ_ERRORS: tuple[type[Exception], ...] = (  # type: ignore[assignment]
    OSError,
    LookupError,
    ValueError,
    TypeError,
    RuntimeError,
    OverflowError,
    zlib_ng.error,
    zstandard.ZstdError,
)

_MAX_OPEN_DATASETS = 256  # Of one file. HDF5 keeps tens of kilobytes for each, and a thousand agents have thousands.
_TOTALS_EVERY = 1024  # Rows from one of a column's running totals to the next.


class _ReadErrorTranslator:
    """A reusable context manager that turns a failure to read a file into `Damaged` or `FileRemoved`."""

    def __init__(self, path: Path | str) -> None:
        self._path = path

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, trace: TracebackType | None) -> None:
        # HDF5 opens a file and then looks it up by name. If it has gone in between, the error is a plain OSError.
        removed = isinstance(error, OSError) and isinstance(self._path, Path) and not os.path.lexists(self._path)
        if removed or isinstance(error, FileNotFoundError):
            raise FileRemoved(self._path) from None
        if isinstance(error, _READ_ERRORS) and not isinstance(error, Error):
            cause = " ".join(str(error).split())[:200]
            raise Damaged(f"{self._path} cannot be read ({cause}). Replace it with a good copy.") from error


class Shard:
    """An open HDF5 file of a run. Get one from `open_shard`, and read it inside `with shard.checked`."""

    def __init__(self, path: Path | str, size: int, opener: Opener) -> None:
        self.path = path
        self.size = size
        self.token = object()  # Stands for this file where the shard itself, and so its handle, must not be kept.
        self.checked = _ReadErrorTranslator(path)
        self._opener = opener
        self._datasets: dict[str, Dataset] = {}
        self._layouts: dict[int, Layout] = {}
        self._row_types: dict[str, tuple[np.dtype, tuple[int, ...]]] = {}
        self.running_totals: dict[tuple[int, int, int | None], np.ndarray] = {}  # See `ShardRows.items_before`.
        self.unpacked_size = size * BEST_DEFLATE_RATIO  # The most bytes that its narrow datasets can hold.
        with self.checked:
            stored = json.loads(self._read_table("description").tobytes())
            check_format(stored["format"], path)
            if stored["format"] < 3:  # They were not compressed.
                self.unpacked_size = size
            self._layout_json = list(stored.pop("layouts"))
            self.description: FileDescription = stored

    @cached_property
    def _file(self) -> h5py.File:
        _shards[id(self)] = self
        # No lock, since a finished file never changes and network file systems may have none.
        # No chunk cache, since chunks are read directly.
        return h5py.File(self._opener(self.path, self.size), "r", locking=False, rdcc_nslots=1, rdcc_nbytes=0)

    def close(self) -> None:
        """Let go of the file. It closes when reads in progress end, and a later read opens it again."""
        vars(self).pop("_file", None)
        self._datasets.clear()

    @cached_property
    def episodes(self) -> np.ndarray:
        """The table of episodes, of EPISODE_ROW."""
        with self.checked:
            stored = self._table_with_lengths("episodes")
            rows = stored if stored.dtype == EPISODE_ROW else np.zeros(len(stored), EPISODE_ROW)
            if rows is not stored:
                rows[list(stored.dtype.names or ())] = stored
            if len(rows) and min(rows[name].min() for name in ("episode", "layout", "first_offset", "first_track")) < 0:
                raise ValueError("its table of episodes holds a negative position")
            return rows

    @cached_property
    def tracks(self) -> np.ndarray:
        """The table of each agent's totals in each episode, of TRACK_ROW."""
        with self.checked:
            return self._table_with_lengths("tracks")

    @cached_property
    def offsets(self) -> np.ndarray:
        """The start and stop row of each array of each episode, in that array's dataset."""
        with self.checked:
            return self._read_table("offsets")

    def layout(self, position: int) -> Layout:
        if position not in self._layouts:
            with self.checked:
                layout = Layout.from_json(self._layout_json[position])
                for array, (codec, _) in layout.videos.items():
                    pictures = np.dtype("u1"), codec.shape
                    if self._row_types.setdefault(layout.arrays[array or 0], pictures) != pictures:
                        raise ValueError("a dataset holds pictures of two sizes")
                self._layouts[position] = layout
        return self._layouts[position]

    def dataset(self, name: str) -> Dataset:
        found = self._datasets.get(name)
        if found is None:
            if len(self._datasets) >= _MAX_OPEN_DATASETS:
                self._datasets.clear()
            with self.checked:
                found = self._datasets[name] = Dataset(self._file, name, self.size, self.unpacked_size)
        return found

    def row_type(self, name: str) -> tuple[np.dtype, tuple[int, ...]]:
        """The dtype and shape of a dataset's rows, or of a video's pictures. It outlasts the open dataset."""
        if name not in self._row_types:
            self._row_types[name] = (dataset := self.dataset(name)).dtype, dataset.shape
        return self._row_types[name]

    def size_when_read(self) -> int:
        """About the size that the file would have if only its wide rows were compressed."""
        names = {name for position in range(len(self._layout_json)) for name in self.layout(position).arrays}
        datasets = list(map(self.dataset, {*names, "episodes", "tracks", "offsets"}))
        return sum(found.stored_size() if found.wide else found.nbytes for found in datasets)

    def check(self) -> None:
        """Read every byte, and make sure that every episode points to rows that exist."""
        with self.checked:
            names = dict.fromkeys(("description", "episodes", "tracks", "offsets"))
            for position in np.unique(self.episodes["layout"]).tolist():
                rows = ShardRows(self, np.flatnonzero(self.episodes["layout"] == position))
                if self.description["kind"] == "episodes":
                    for agent in rows.layout.agents:
                        rows.tracks(agent)
                for array, name in enumerate(rows.layout.arrays):
                    rows.spans(array)
                    names[name] = None
            for name in names:
                self.dataset(name).check()

    def _read_table(self, name: str) -> np.ndarray:
        dataset = self.dataset(name)
        return dataset.read(0, dataset.rows)

    def _table_with_lengths(self, name: str) -> np.ndarray:
        """Read `episodes` or `tracks`, and check that the file could hold that many steps."""
        rows = self._read_table(name)
        # Each step has a reward, or else a byte in its place. So the file's size bounds the steps.
        # Files of frames or derived columns only repeat their episodes' lengths.
        max_steps = self.unpacked_size if self.description.get("kind") == "episodes" else np.inf
        if len(rows) and (rows["length"].min() < 0 or rows["length"].sum(dtype=float) > max_steps):
            raise ValueError("it declares more steps than it can hold")
        return rows


_shards: weakref.WeakValueDictionary[int, Shard] = weakref.WeakValueDictionary()


@functools.lru_cache(maxsize=32)
def open_shard(path: Path | str, size: int, version: int, opener: Opener) -> Shard:
    """Open a file, or reuse its handle. `version` is only part of the cache key: a replaced file is opened anew."""
    return Shard(path, size, opener)


@atexit.register  # HDF5 would close them after the interpreter has shut down, and remote files are Python objects.
def close_shards() -> None:
    """Close every file, even one whose `Shard` a traceback or a half-read query still refers to."""
    wide_chunk.cache_clear()
    open_shard.cache_clear()
    for reference in _shards.valuerefs():
        if shard := reference():
            shard.close()


if hasattr(os, "register_at_fork"):  # An HDF5 handle must not be used on both sides of a fork.
    os.register_at_fork(after_in_child=close_shards)


class ShardRows:
    """The arrays of some episodes that share a shard and a layout, each array concatenated over the episodes.

    Nodes store sizes and never offsets, so many episodes are decoded just as one is.
    With `raw`, a video gives its bytes, and not its pictures.
    """

    def __init__(self, shard: Shard, positions: np.ndarray | list[int], raw: bool = False) -> None:
        self.shard, self._positions, self._raw = shard, positions, raw
        with shard.checked:
            self.episodes = shard.episodes.take(positions)
        self.layout = shard.layout(int(self.episodes["layout"][0]))
        self._first_offsets = self.episodes["first_offset"]

    def tracks(self, agent: str) -> np.ndarray:
        with self.shard.checked:
            return self.shard.tracks.take(self.episodes["first_track"] + list(self.layout.agents).index(agent))

    def dataset(self, array: int) -> Dataset:
        return self.shard.dataset(self.layout.arrays[array])

    def row_type(self, array: int) -> tuple[np.dtype, tuple[int, ...]]:
        return self.shard.row_type(self.layout.arrays[array])

    def spans(self, array: int) -> tuple[np.ndarray, np.ndarray]:
        """Where each episode's rows start and stop in the array's dataset."""
        with self.shard.checked:
            starts, stops = self.shard.offsets[self._first_offsets + array].T
            rows = self.dataset(array).rows
            if starts.min() < 0 or stops.max() > rows or (stops < starts).any() or (stops - starts).sum() > rows:
                raise ValueError(f"its offsets do not fit {self.layout.arrays[array]}")
            return starts, stops

    def read(self, array: int, start: int, stop: int) -> np.ndarray:
        """Rows `start` to `stop` of one of the layout's arrays, counted over all the episodes."""
        with self.shard.checked:
            if array in self.layout.videos and not self._raw:
                return self._pictures(array, start, stop)
            values = self._read(array, start, stop)
            if len(values) != stop - start:
                raise ValueError(f"{self.layout.arrays[array]} is short of rows")
            if values.size and (array in self.layout.item_sizes or array in self.layout.text_sizes):
                items = values.reshape(len(values), -1).cumprod(axis=1, dtype=float).max(axis=1).sum()
                # Text may be compressed. It takes no memory until its bytes are read, which their dataset bounds.
                most = (
                    self.shard.unpacked_size if array in self.layout.item_sizes else self.shard.size * BEST_ZSTD_RATIO
                )
                if values.dtype.kind != "i" or values.min() < 0 or items > max(MAX_ITEMS, most):
                    raise ValueError(f"{self.layout.arrays[array]} declares more items than the file can hold")
            return values

    def items_before(self, array: int, row: int, member: int | None = None) -> int:
        """The sum of `item_counts` over the rows before `row`.

        A long episode's running totals are kept with the shard, so that the cost does not grow with `row`.
        """
        first = total = 0
        if row >= _TOTALS_EVERY and len(self._first_offsets) == 1:
            key = int(self.episodes["layout"][0]), int(self._first_offsets[0]) + array, member
            if key not in self.shard.running_totals:
                [start], [stop] = self.spans(array)
                counts = item_counts(self.read(array, 0, int(stop - start)), member)
                self.shard.running_totals[key] = counts.cumsum()[_TOTALS_EVERY - 1 :: _TOTALS_EVERY].copy()
            with self.shard.checked:
                first, total = row - row % _TOTALS_EVERY, int(self.shard.running_totals[key][row // _TOTALS_EVERY - 1])
        return total + int(item_counts(self.read(array, first, row), member).sum())

    def clip(self, array: int, start: int, stop: int) -> Clip:
        """Rows of a video of one episode, undecoded."""
        with self.shard.checked:
            read = self._video_rows(array, 0)
            return clip_of(self.layout.videos[array][0], read(start, stop), read, start)

    def _video_rows(self, array: int, episode: int) -> ReadRows:
        source = ShardRows(self.shard, self._positions[episode : episode + 1], raw=True)
        return functools.partial(decode.rows, Node("bytes", array, self.layout.videos[array][1]), source)

    def _pictures(self, array: int, start: int, stop: int) -> np.ndarray:
        codec, sizes = self.layout.videos[array]
        lows, highs = self.spans(sizes)
        edges = np.concatenate([[0], (highs - lows).cumsum()])
        if stop > edges[-1]:
            raise ValueError(f"{self.layout.arrays[array]} is short of rows")
        pictures = np.empty((stop - start, *codec.shape), np.uint8)
        for episode in range(edges.searchsorted(start, "right") - 1, edges.searchsorted(stop)):
            first, end = edges[episode : episode + 2].tolist()
            column = self.shard.token, int(self._first_offsets[episode]) + array
            own = pictures[max(0, first - start) : end - start]
            read_pictures(codec, column, self._video_rows(array, episode), end - first, max(0, start - first), own)
        return pictures

    def _read(self, array: int, start: int, stop: int) -> np.ndarray:
        dataset = self.dataset(array)
        if len(self._first_offsets) == 1:
            low, high = self.shard.offsets[self._first_offsets[0] + array].tolist()
            return dataset.read(low + start, min(high, low + stop))
        starts, stops = self.spans(array)
        low, high = int(starts.min()), int(stops.max())
        if (starts[1:] == stops[:-1]).all():
            return dataset.read(low + start, min(high, low + stop))
        if not dataset.wide:
            return dataset.read(low, high)[ranges(starts - low, stops - starts)[start:stop]]
        return np.concatenate([dataset.read(*span) for span in np.column_stack([starts, stops]).tolist()])[start:stop]


def ranges(starts: np.ndarray, counts: np.ndarray, step: int = 1) -> np.ndarray:
    """For each pair, `count` numbers from `start` on, all joined."""
    ends = np.cumsum(counts)
    found = np.repeat(starts - step * (ends - counts), counts)
    found += np.arange(0, step * len(found), step)
    return found
