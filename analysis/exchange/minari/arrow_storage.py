"""Minari's Arrow and Parquet storage: a folder for each episode, with a table of T + 1 rows."""

from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from ..fields import Keys, Position
from ..source import Arrays, naming_damage, read_json

# Minari pads these with a last row, to make them as long as the observations.
_PADDED = ("actions", "rewards", "terminations", "truncations")


class ArrowStorage:
    """The `Storage` of reader.py for `format` "arrow" or "parquet"."""

    def __init__(self, folder: Path, format: str) -> None:
        self._folder = folder
        self._format = format

    def __len__(self) -> int:
        return sum(entry.name.isdecimal() for entry in self._folder.iterdir())

    def metadata(self, number: int) -> dict[str, Any]:
        return read_json(self._file(number, "metadata.json"))

    def members(self, number: int) -> dict[str, Arrays]:
        path = self._file(number, f"part-0.{self._format}")
        # Memory-mapped, so that a long episode of images is not loaded whole.
        with naming_damage(path, pa.ArrowException), pa.memory_map(str(path)) as file:
            table = pa.ipc.open_file(file).read_all() if self._format == "arrow" else pq.read_table(file)
            table.validate(full=True)
        members = {}
        for field, values in zip(table.schema, table.columns, strict=True):
            if field.name != "episode_id":
                array = values.chunk(0) if values.num_chunks == 1 else values.combine_chunks()
                members[field.name] = _to_numpy(field, array[:-1] if field.name in _PADDED else array)
        return members

    def _file(self, number: int, name: str) -> Path:
        if not (path := self._folder / str(number) / name).exists():
            raise ValueError(f"{number}/{name} is missing")
        return path


def _to_numpy(field: pa.Field, array: pa.Array, keys: Keys = ()) -> Arrays:
    """The leaves of an Arrow column as NumPy arrays. A struct with fields "0", "1", ... is a tuple."""
    if pa.types.is_struct(field.type):
        names = [part.name for part in field.type]
        inner = map(Position, range(len(names))) if names == [str(i) for i in range(len(names))] else names
        parts = zip(inner, field.type, array.flatten(), strict=True)
        return {at: data for key, part, values in parts for at, data in _to_numpy(part, values, (*keys, key)).items()}
    fixed = pa.types.is_fixed_size_list(field.type)
    flat = array.flatten() if fixed else array
    if array.null_count or flat.null_count or not pa.types.is_primitive(flat.type):
        return {keys: np.fromiter(array.to_pylist(), object, len(array))}
    values = flat.to_numpy(zero_copy_only=False)
    if fixed:
        shape_text = (field.metadata or {}).get(b"shape")
        shape = [field.type.list_size] if shape_text is None else [int(size) for size in shape_text.split(b",") if size]
        values = values.reshape(len(array), *shape)
    return {keys: values}
