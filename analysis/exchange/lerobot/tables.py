"""Reads the columns of a Parquet file of steps a batch at a time, since one file may hold gigabytes of images."""

import bisect
import io
import itertools
import math
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

from ....schema.layout import is_wide
from ..source import Rows, naming_damage

_NARROW_BATCH_ROWS = 1 << 13
_WIDE_BATCH_VALUES = 1 << 22
_IMAGE_SHAPE = (480, 640, 3)  # Assumed where none is declared, only to choose how much to read at once.
_IMAGE_FORMATS = ("PNG", "JPEG", "TIFF", "WEBP", "BMP")
_READ_ERRORS = (pa.ArrowException, OSError, StopIteration)  # The last is for fewer rows than the file states.


def open_table(path: Path) -> pq.ParquetFile:
    with naming_damage(path, _READ_ERRORS):
        return pq.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False)


class StepFile:
    """An open Parquet file of steps. `find_image` gives the path of an image that the file names and does not hold."""

    def __init__(self, path: Path, features: dict[str, Any], find_image: Callable[[str], Path]) -> None:
        self.path = path
        # Arrow keeps one batch size for each open file, so it is opened once for each size.
        self._files = {_NARROW_BATCH_ROWS: (first := open_table(path))}
        metadata = first.metadata
        groups = (metadata.row_group(group).num_rows for group in range(metadata.num_row_groups))
        edges = list(itertools.accumulate(groups, initial=0))
        self.columns: dict[str, Column | Rows] = {}
        self.images: list[str] = []
        for field in first.schema_arrow:
            is_image = pa.types.is_struct(field.type) and {part.name for part in field.type} == {"bytes", "path"}
            shape = tuple(features.get(field.name, {}).get("shape") or (_IMAGE_SHAPE if is_image else ()))
            rows = max(1, _WIDE_BATCH_VALUES // math.prod(shape)) if is_wide(shape) else _NARROW_BATCH_ROWS
            if rows not in self._files:
                self._files[rows] = open_table(path)
            column = Column(path, self._files[rows], field.name, edges, shape, rows)
            self.columns[field.name] = _decoded(column, find_image) if is_image else column
            self.images += [field.name] * is_image

    def episode_rows(self) -> dict[int, tuple[int, int]]:
        """The first row of each episode in the file, and the row after its last."""
        numbers = np.ravel(self.columns["episode_index"][:])
        edges = [0, *(np.flatnonzero(np.diff(numbers)) + 1).tolist(), len(numbers)] if len(numbers) else []
        rows = {int(numbers[start]): (start, stop) for start, stop in itertools.pairwise(edges)}
        if len(rows) < len(edges) - 1:
            raise ValueError(f"the rows of an episode do not lie together in {self.path}")
        return rows

    def close(self) -> None:
        for file in self._files.values():
            file.close()


class Column:
    """One column. Slicing it in order reads each batch once. `shape` is only the declared one."""

    def __init__(
        self, path: Path, file: pq.ParquetFile, name: str, edges: list[int], shape: tuple[int, ...], batch_rows: int
    ) -> None:
        self._path, self._file, self._name, self._edges = path, file, name, edges
        self._batch_rows = batch_rows
        self.shape = (edges[-1], *shape)
        self._batches: Iterator[pa.RecordBatch] | None = None
        self._first, self._batch = 0, np.empty(0)

    def __getitem__(self, rows: slice) -> Any:
        start, stop, _ = rows.indices(self.shape[0])
        parts = []
        while start < stop:
            if not self._first <= start < self._first + len(self._batch):
                self._move_to(start)
            parts.append(self._batch[start - self._first : stop - self._first])
            start += len(parts[-1])
        if len(parts) == 1:
            return parts[0]
        if len({(part.dtype, part.shape[1:]) for part in parts}) == 1:
            return np.concatenate(parts)
        return [row for part in parts for row in part]

    def _move_to(self, row: int) -> None:
        """Read the batch that holds a row. Parquet can start only at a row group."""
        group = bisect.bisect_right(self._edges, row) - 1
        end = self._first + len(self._batch)
        with naming_damage(self._path, _READ_ERRORS):
            if self._batches is None or not self._edges[group] <= end <= row:
                groups, end = range(group, len(self._edges) - 1), self._edges[group]
                self._batches = self._file.iter_batches(self._batch_rows, groups, [self._name], use_threads=False)
            while end <= row:
                batch = next(self._batches).column(self._name)
                end += len(batch)
        self._first, self._batch = end - len(batch), _to_numpy(batch)


def _decoded(encoded: Column, find_image: Callable[[str], Path]) -> Rows:
    """A column of encoded images, which are decoded as they are sliced."""

    def decode(row: dict[str, Any] | None) -> np.ndarray | None:
        if not row or not (row["bytes"] or row["path"]):
            return None
        source = io.BytesIO(row["bytes"]) if row["bytes"] else find_image(row["path"])
        try:
            with Image.open(source, formats=_IMAGE_FORMATS) as image:
                return np.asarray(image.convert("RGB") if image.mode == "P" else image)
        except (OSError, SyntaxError, Image.DecompressionBombError) as error:
            raise ValueError(f"the image {row['path']!r} is missing, cut short or damaged ({error})") from None

    return Rows(encoded.shape, lambda start, stop: [decode(row) for row in encoded[start:stop]])


def _to_numpy(array: pa.Array) -> np.ndarray:
    """Numbers in lists of one length become one array, and anything else an array of Python's values."""
    values, shape = array.storage if isinstance(array, pa.ExtensionArray) else array, [len(array)]
    while not values.null_count and len(values) and hasattr(values, "value_lengths"):
        if pa.types.is_fixed_size_list(values.type):
            size = values.type.list_size
        elif len(sizes := np.unique(np.diff(values.offsets.to_numpy()))) == 1:
            size = int(sizes[0])
        else:
            break
        values, shape = values.flatten(), [*shape, size]
    kind = values.type
    is_number = pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_boolean(kind)
    if is_number and not values.null_count and len(values) == math.prod(shape):
        return values.to_numpy(zero_copy_only=False).reshape(shape)
    return np.fromiter(array.to_pylist(), object, len(array))
