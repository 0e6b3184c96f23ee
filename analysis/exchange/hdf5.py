"""Reading and writing that the HDF5 formats share. A dict is a group, and a tuple a group of `_index_N` members."""

import contextlib
import math
import os
import posixpath
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from ...schema.errors import Error
from ...schema.layout import MAX_DEPTH
from ...schema.write.shard import DeferredErrorFile
from .fields import Field, Keys, Position
from .source import Arrays, check_has_data, naming_damage

_LOADED_BYTES = 1 << 18  # A dataset of numbers up to this size is read as it is opened.


def member_name(top: str, keys: Keys) -> str:
    """The HDF5 path of a field, given the group of its column and its keys inside that column."""
    return "/".join([top, *(f"_index_{key}" if type(key) is Position else str(key) for key in keys)])


@contextlib.contextmanager
def new_file(path: Path) -> Iterator[h5py.File]:
    """Create an HDF5 file. A write error is raised only once the file is closed, because it can crash HDF5."""
    with path.open("w+b") as raw:
        guarded = DeferredErrorFile(raw)
        try:
            with h5py.File(guarded, "w", track_order=True) as file:
                yield file
        finally:
            if guarded.error is not None:
                raise guarded.error


def write(
    group: h5py.Group, name: str, field: Field, count: int, blocks: Iterable[np.ndarray], compress: bool = True
) -> None:
    """Write `count` rows of a field as a dataset, a block at a time."""
    # Every h5py can read gzip, and unlike JPEG it is lossless.
    gzip = {"compression": "gzip", "compression_opts": 1, "chunks": (1, *field.shape)}
    dtype = h5py.string_dtype() if field.text else field.dtype
    dataset = group.create_dataset(name, (count, *field.shape), dtype, **(gzip if compress and field.wide else {}))
    start = 0
    for block in blocks if all(field.shape) else ():
        dataset[start : start + len(block)] = block.reshape(len(block), *field.shape)
        start += len(block)


def open_file(path: Path) -> h5py.File:
    """Open another tool's HDF5 file for reading."""
    check_has_data(path)
    if not h5py.is_hdf5(path):
        raise Error(f"{path} is not an HDF5 file. Copy or download it again.")
    # A large chunk cache, so that a chunk which holds several episodes is decompressed once.
    with naming_damage(path, OSError):
        return h5py.File(path, "r", locking=False, rdcc_nbytes=1 << 24, rdcc_nslots=2003)


def holds(path: Path, test: Callable[[h5py.File], bool]) -> bool:
    """Whether a path is an HDF5 file that passes a test."""
    if not os.access(path, os.R_OK) or not h5py.is_hdf5(path):
        return False
    with open_file(path) as file:
        return test(file)


def child(group: h5py.Group, name: str) -> h5py.Group | h5py.Dataset:
    """A group's member. Raises an `Error` if its data lies in another file."""
    item = _open_member(group.id, name.encode(errors="surrogateescape"))
    return h5py.Group(item) if isinstance(item, h5py.h5g.GroupID) else h5py.Dataset(item, readonly=True)


def members(group: h5py.Group, name: str) -> Arrays:
    """The datasets in or under a group's member, as `fields.nested` takes them. Slicing one gives numbers or text."""
    return _datasets_under(_open_member(group.id, name.encode(errors="surrogateescape")), ())


def all_members(group: h5py.Group) -> dict[str, Arrays]:
    """`members` for each member of a group."""
    return {name: members(group, name) for name in group}


def _open_member(group: h5py.h5g.GroupID, name: bytes) -> Any:
    """Refuses data in another file: HDF5 would read that file, and would give zeros for a missing virtual dataset.

    It uses h5py's low-level objects, because making its high-level ones takes longer than reading a small dataset.
    """
    if not group.links.exists(name):
        raise KeyError(name.decode(errors="replace"))
    link = group.links.get_info(name).type
    if link != h5py.h5l.TYPE_EXTERNAL:
        item = h5py.h5o.open(group, name)
        elsewhere = link != h5py.h5l.TYPE_HARD and item.fileno != group.fileno
        if isinstance(item, h5py.h5d.DatasetID):
            creation = item.get_create_plist()
            elsewhere |= creation.get_layout() == h5py.h5d.VIRTUAL or creation.get_external_count() > 0
        if not elsewhere:
            return item
    parent = h5py.Group(group)
    raise Error(
        f"{posixpath.join(parent.name, name.decode(errors='replace'))!r} in {parent.file.filename} keeps its data in "
        "another file. Save a copy that holds the data itself, and import that."
    )


def _datasets_under(item: Any, keys: Keys) -> Arrays:
    if isinstance(item, h5py.h5d.DatasetID):
        shape, dtype = item.shape, item.dtype
        if shape and dtype.kind in "biuf" and 0 < math.prod(shape) * dtype.itemsize <= _LOADED_BYTES:
            item.read(h5py.h5s.ALL, h5py.h5s.ALL, values := np.empty(shape, dtype))
            return {keys: values}
        dataset = h5py.Dataset(item, readonly=True)
        return {keys: dataset.asstr("utf-8", "surrogateescape") if h5py.check_string_dtype(dtype) else dataset}
    if len(keys) >= MAX_DEPTH:
        raise ValueError(f"its groups are nested more than {MAX_DEPTH} deep")
    stored = list(item)
    names: dict[Position | str, bytes] = {Position(i): b"_index_%d" % i for i in range(len(stored))}
    if set(names.values()) != set(stored):
        names = {name.decode(errors="surrogateescape"): name for name in stored}
    found: Arrays = {}
    for key, name in names.items():
        found |= _datasets_under(_open_member(item, name), (*keys, key))
    return found


def attributes(item: h5py.Group) -> dict[str, Any]:
    """A group's attributes, with bytes decoded to `str`."""
    return {name: _decode_attribute(value) for name, value in item.attrs.items()}


def _decode_attribute(value: Any) -> Any:
    if isinstance(value, np.ndarray) and value.dtype.kind in "OS":
        return [_decode_attribute(item) for item in value.tolist()] if value.ndim else _decode_attribute(value.item())
    return value.decode(errors="surrogateescape") if isinstance(value, bytes) else value
