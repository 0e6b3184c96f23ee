"""Reads a Minari dataset, of version 0.3 or later, without Minari."""

import contextlib
import io
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Protocol

import h5py
import numpy as np

from ....schema.arguments import MAX_SEED
from ....schema.description import as_json
from ....schema.errors import NotFound
from ....schema.records import AgentSpaces, SpaceDescription
from ....schema.values import storable_part
from .. import hdf5
from ..fields import nested
from ..findings import Findings
from ..formats import Reader
from ..source import (
    Arrays,
    Provenance,
    SourceDataset,
    SourceEpisode,
    check_rows,
    end_flags,
    last_flags,
    lazy_column,
    read_json,
)
from .folder import MAIN_FILE, METADATA_FILE, datasets_root
from .spaces import from_minari, subspace

# The constant that keeps each episode's reset options, and whatever else Minari recorded about it.
EPISODE_METADATA = "episode_metadata"
_MAX_NAMESPACE_DEPTH = 4
_REQUIRED_MEMBERS = ("observations", "actions", "rewards", "terminations", "truncations")

Members = dict[str, Arrays]  # An episode's arrays, under Minari's names.


class MinariReader(Reader):
    """Accepts a dataset's id, its folder, its `data` folder, or either of the two files in there."""

    def recognises(self, path: Path) -> bool:
        if path.is_dir():
            return _is_data_folder(path) or any((path / "data" / name).exists() for name in (MAIN_FILE, METADATA_FILE))
        if path.name == METADATA_FILE:
            return True
        return hdf5.holds(path, lambda file: "episode_0" in file)

    def search(self, folder: Path) -> set[Path]:
        return {
            file.parent.parent
            for depth in range(1, _MAX_NAMESPACE_DEPTH + 1)
            for name in (MAIN_FILE, METADATA_FILE)
            for file in folder.glob("/".join([*["*"] * depth, "data", name]))
        }

    def find_by_id(self, dataset_id: str) -> Path:
        path = datasets_root() / dataset_id
        if not (path / "data").is_dir():
            raise NotFound(
                f"There is no Minari dataset of that id in {datasets_root()}: `minari download` fetches one."
            )
        return path

    def open(self, path: Path) -> contextlib.AbstractContextManager[SourceDataset]:
        if path.is_dir():
            folder = path if _is_data_folder(path) else path / "data"
            return _open_dataset(folder, folder / MAIN_FILE)
        return _open_dataset(path.parent, path.parent / MAIN_FILE if path.name == METADATA_FILE else path)


def _is_data_folder(path: Path) -> bool:
    return (path / MAIN_FILE).exists() or ((path / METADATA_FILE).exists() and not (path / "data").is_dir())


class Storage(Protocol):
    """One of the ways in which Minari stores episodes, which are numbered from 0."""

    flattens_rows: bool

    def __len__(self) -> int: ...

    def metadata(self, number: int) -> dict[str, Any]: ...

    def members(self, number: int) -> Members: ...


class _Hdf5Storage:
    """HDF5 storage: a group for each episode."""

    flattens_rows = False

    def __init__(self, file: h5py.File) -> None:
        self._file = file

    def __len__(self) -> int:
        return sum(name.startswith("episode_") for name in self._file)

    def metadata(self, number: int) -> dict[str, Any]:
        return nested({tuple(name.split("/")): value for name, value in hdf5.attributes(self._group(number)).items()})

    def members(self, number: int) -> Members:
        return hdf5.all_members(self._group(number))

    def _group(self, number: int) -> h5py.Group:
        if f"episode_{number}" not in self._file:
            raise ValueError(f"episode {number} is missing")
        return hdf5.child(self._file, f"episode_{number}")


@contextlib.contextmanager
def _open_dataset(folder: Path, main: Path) -> Iterator[SourceDataset]:
    """`folder` is the dataset's `data` folder. `main` is its HDF5 file, which Arrow storage does not have."""
    metadata: dict[str, Any] = {}
    if (folder / METADATA_FILE).exists():
        metadata = dict(read_json(folder / METADATA_FILE))
    storage_format = metadata.get("data_format", "hdf5")
    with contextlib.ExitStack() as stack:
        storage: Storage
        if storage_format == "hdf5":
            if not main.exists():
                raise ValueError(f"{MAIN_FILE} is missing")
            file = stack.enter_context(hdf5.open_file(main))
            # Before 0.5 the metadata was in the file's own attributes.
            metadata = {key: as_json(value) for key, value in hdf5.attributes(file).items()} | metadata
            storage = _Hdf5Storage(file)
        elif storage_format in ("arrow", "parquet"):
            from .arrow_storage import ArrowStorage

            storage = ArrowStorage(folder, storage_format)
        else:
            raise ValueError(f"its data_format is {storage_format!r}, and not 'hdf5', 'arrow' or 'parquet'")
        if not metadata:
            raise ValueError(f"{METADATA_FILE} is missing")
        yield _read_dataset(folder, metadata, storage)


def _read_dataset(folder: Path, metadata: dict[str, Any], storage: Storage) -> SourceDataset:
    count = metadata.get("total_episodes", len(storage))
    findings = Findings()
    if len(storage) > count:
        findings.note(f"{len(storage) - count:,} episodes beyond the {count:,} that its metadata counts are left out.")
    spaces: AgentSpaces = {}
    if "observation_space" in metadata:
        spaces["observation"] = from_minari(json.loads(metadata.pop("observation_space")))
    if "action_space" in metadata:
        spaces["action"] = from_minari(json.loads(metadata.pop("action_space")))
    for key in ("author", "author_email"):  # A string before 0.5, and a list since.
        if isinstance(metadata.get(key), str):
            metadata[key] = [metadata[key]]

    seeds, episode_metadata = [], []
    for number in range(count):
        entry = {key: value for key, value in storage.metadata(number).items() if key not in ("id", "total_steps")}
        has_seed = isinstance(entry.get("seed"), int | np.integer) and 0 <= int(entry["seed"]) <= MAX_SEED
        seeds.append(int(entry.pop("seed")) if has_seed else None)
        if str(entry.get("seed")) == "None":  # How versions before 0.5 wrote an unknown seed.
            entry.pop("seed", None)
        episode_metadata.append(storable_part(entry, "episode metadata", findings.not_data))

    first = _checked_members(storage, 0) if count else {}
    spec = json.loads(metadata.get("env_spec") or "{}")
    source = {"format": "minari", "path": str(folder), "metadata": metadata, "infos": "infos" in first}
    provenance: Provenance = {
        "env": spec.get("id"),
        "env_kwargs": spec.get("kwargs") or {},
        "wrappers": [
            {"name": w["name"], "kwargs": w.get("kwargs") or {}} for w in spec.get("additional_wrappers") or ()
        ],
        "spaces": {"": spaces} if spaces else {},
        "policy": metadata.get("algorithm_name") or None,
        "source": source | ({"reward_dtype": first["rewards"][()].dtype.name} if first else {}),
    }
    episodes = (_read_episode(storage, number, seed, spaces) for number, seed in enumerate(seeds))
    name = metadata.get("dataset_id") or (folder.parent if folder.name == "data" else folder).name
    constants = {EPISODE_METADATA: episode_metadata} if any(episode_metadata) else {}
    return SourceDataset(name, provenance, constants, count, episodes, findings)


def _checked_members(storage: Storage, number: int) -> Members:
    members = storage.members(number)
    for name in _REQUIRED_MEMBERS:
        if not members.get(name) or (name not in ("observations", "actions") and () not in members[name]):
            raise ValueError(f"episode {number} has no {name}")
    return members


def _read_episode(storage: Storage, number: int, seed: int | None, spaces: AgentSpaces) -> SourceEpisode:
    members = _checked_members(storage, number)
    reward = members.pop("rewards")[()][:]
    length = len(reward)
    columns = {}
    for name, count, space in (
        ("observation", length + 1, spaces.get("observation")),
        ("action", length, spaces.get("action")),
    ):
        parts = members.pop(f"{name}s")
        check_rows(f"episode_{number}/{name}s", parts, count, f"there are {length:,} rewards")
        shaped = {
            keys: _as_declared(data, subspace(space, keys), storage.flattens_rows) for keys, data in parts.items()
        }
        columns[name] = lazy_column(shaped, 0, count)

    flags = {}
    for flag, name in (("terminated", "terminations"), ("truncated", "truncations")):
        check_rows(f"episode_{number}/{name}", members[name], length, f"there are {length:,} rewards")
        flags[flag] = end_flags(f"episode_{number}/{name}", members.pop(name)[()][:])
    terminated, truncated, outputs = last_flags(flags)

    # What a custom callback stored beside the standard datasets joins the infos.
    infos = members.pop("infos", {})
    for name, parts in members.items():
        taken = any(keys[:1] == (name,) for keys in infos)
        infos |= {(f"episode/{name}" if taken else name, *keys): data for keys, data in parts.items()}
    # An info with T + 1 rows starts with the reset's. One with neither T nor T + 1 belongs to the reset as a whole.
    on_steps, at_reset = {}, {}
    for keys, data in infos.items():
        count = data.shape[0] if data.shape else 0
        if count != length:
            at_reset[keys] = data[0] if count == length + 1 else data[()]
        if count in (length, length + 1):
            on_steps[keys] = lazy_column({(): data}, count - length, count)
    info, reset_info = nested(on_steps), nested(at_reset)
    return SourceEpisode(
        length,
        columns["observation"],
        columns["action"],
        reward,
        terminated,
        truncated,
        outputs,
        info,
        reset_info,
        seed,
    )


def _as_declared(data: Any, space: SpaceDescription, flattened: bool) -> Any:
    """An array in the shape of its space. Arrow stores rows flattened, and either storage may hold images as JPEG."""
    shape = tuple(space.get("shape", data.shape[1:]))
    if shape == data.shape[1:]:
        return data
    if flattened and data.dtype != object and np.prod(shape) == np.prod(data.shape[1:]):
        return data.reshape(len(data), *shape)
    encoded = len(shape) in (2, 3) and space["dtype"] == "uint8" and len(data.shape) <= 2
    return _JpegRows(data, shape) if encoded and bytes(data[0])[:2] == b"\xff\xd8" else data


class _JpegRows:
    """Rows of JPEG bytes, decoded as Minari decodes them."""

    def __init__(self, encoded: Any, shape: tuple[int, ...]) -> None:
        self._encoded = encoded
        self.shape = (len(encoded), *shape)

    def __getitem__(self, rows: slice) -> list[np.ndarray]:
        from PIL import Image

        return [np.asarray(Image.open(io.BytesIO(bytes(row)), formats=["JPEG"])) for row in self._encoded[rows]]
