"""Reads a Minari dataset, of version 0.3 or later, without Minari."""

import contextlib
import io
import json
import os
from pathlib import Path
from typing import Any, Protocol

import h5py
import numpy as np

from ....schema.description import as_json
from ....schema.records import AgentSpaces, SpaceDescription
from ....schema.values import storable_part
from .. import hdf5
from ..fields import nested
from ..findings import Findings
from ..source import Arrays, Provenance, Rows, SourceDataset, SourceEpisode, as_seed, check_rows, read_json
from .spaces import from_minari, subspace

MAIN_FILE, METADATA_FILE = "main_data.hdf5", "metadata.json"  # Both lie in the dataset's `data` folder.
# The constant that keeps each episode's reset options, and whatever else Minari recorded about it.
EPISODE_METADATA = "episode_metadata"
FLAGS = {"terminated": "terminations", "truncated": "truncations"}
_MAX_NAMESPACE_DEPTH = 4

Members = dict[str, Arrays]  # An episode's arrays, under Minari's names.


def datasets_root() -> Path:
    """The folder in which Minari looks up a dataset's id."""
    return Path(os.environ.get("MINARI_DATASETS_PATH") or Path.home() / ".minari" / "datasets")


def recognises(path: Path) -> bool:
    """Accepts a dataset's folder, its `data` folder, or either of the two files in there."""
    if path.is_dir():
        return any((_data_folder(path) / name).exists() for name in (MAIN_FILE, METADATA_FILE))
    return path.name == METADATA_FILE or hdf5.holds(path, lambda file: "episode_0" in file)


def search(folder: Path) -> set[Path]:
    return {
        file.parent.parent
        for depth in range(1, _MAX_NAMESPACE_DEPTH + 1)
        for name in (MAIN_FILE, METADATA_FILE)
        for file in folder.glob("/".join([*["*"] * depth, "data", name]))
    }


def _data_folder(path: Path) -> Path:
    return path / "data" if (path / "data").is_dir() and not (path / MAIN_FILE).exists() else path


class Storage(Protocol):
    """One of the ways in which Minari stores episodes, which are numbered from 0."""

    def __len__(self) -> int: ...

    def metadata(self, number: int) -> dict[str, Any]: ...

    def members(self, number: int) -> Members: ...


class _Hdf5Storage:
    """HDF5 storage: a group for each episode."""

    def __init__(self, file: h5py.File) -> None:
        self._file = file

    def __len__(self) -> int:
        return sum(name.startswith("episode_") for name in self._file)

    def metadata(self, number: int) -> dict[str, Any]:
        attributes = hdf5.attributes(hdf5.child(self._file, f"episode_{number}"))
        return nested({tuple(name.split("/")): value for name, value in attributes.items()})

    def members(self, number: int) -> Members:
        return hdf5.all_members(hdf5.child(self._file, f"episode_{number}"))


def read(path: Path, opened: contextlib.ExitStack, findings: Findings) -> SourceDataset:
    folder = _data_folder(path) if path.is_dir() else path.parent
    main = folder / MAIN_FILE if path.is_dir() or path.name == METADATA_FILE else path
    metadata = dict(read_json(folder / METADATA_FILE)) if (folder / METADATA_FILE).exists() else {}
    storage_format = metadata.get("data_format", "hdf5")
    if storage_format in ("arrow", "parquet"):
        from .arrow_storage import ArrowStorage

        return _read_dataset(folder, metadata, ArrowStorage(folder, storage_format), findings)
    if storage_format != "hdf5":
        raise ValueError(f"its data_format is {storage_format!r}, and not 'hdf5', 'arrow' or 'parquet'")
    if not main.exists():
        raise ValueError(f"{MAIN_FILE} is missing")
    file = opened.enter_context(hdf5.open_file(main))
    # Before 0.5 the metadata was in the file's own attributes.
    metadata = {key: as_json(value) for key, value in hdf5.attributes(file).items()} | metadata
    if not metadata:
        raise ValueError(f"{METADATA_FILE} is missing")
    return _read_dataset(folder, metadata, _Hdf5Storage(file), findings)


def _read_dataset(folder: Path, metadata: dict[str, Any], storage: Storage, findings: Findings) -> SourceDataset:
    count = int(metadata.get("total_episodes", len(storage)))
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
        seeds.append(as_seed(entry.get("seed")))
        if seeds[-1] is not None or str(entry.get("seed")) == "None":  # Before 0.5, an unknown seed was that text.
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
    episodes = (_read_episode(storage, number, seed, spaces, findings) for number, seed in enumerate(seeds))
    name = metadata.get("dataset_id") or (folder.parent if folder.name == "data" else folder).name
    constants = {EPISODE_METADATA: episode_metadata} if any(episode_metadata) else {}
    return SourceDataset(name, provenance, constants, count, episodes)


def _checked_members(storage: Storage, number: int) -> Members:
    members = storage.members(number)
    for name in ("observations", "actions", "rewards", *FLAGS.values()):
        if not members.get(name) or (name not in ("observations", "actions") and () not in members[name]):
            raise ValueError(f"episode {number} has no {name}")
    return members


def _read_episode(
    storage: Storage, number: int, seed: int | None, spaces: AgentSpaces, findings: Findings
) -> SourceEpisode:
    members = _checked_members(storage, number)
    reward = members.pop("rewards")[()][:]
    length, is_flat = len(reward), not isinstance(storage, _Hdf5Storage)

    def column(name: str, space: SpaceDescription | None, count: int) -> Arrays:
        check_rows(f"episode_{number}/{name}", members[name], count, f"there are {length:,} rewards")
        return {keys: _as_declared(data, subspace(space, keys), is_flat) for keys, data in members.pop(name).items()}

    observation = column("observations", spaces.get("observation"), length + 1)
    episode = SourceEpisode(length, observation, column("actions", spaces.get("action"), length), reward, seed=seed)
    for flag, name in FLAGS.items():
        episode.set_end_flag(flag, f"episode_{number}/{name}", members.pop(name))
    # What a custom callback stored beside the standard datasets joins the infos.
    infos = members.pop("infos", {})
    for name, parts in members.items():
        taken = any(keys[:1] == (name,) for keys in infos)
        infos |= {(f"episode/{name}" if taken else name, *keys): data for keys, data in parts.items()}
    episode.add_infos(infos, findings)
    return episode


def _as_declared(data: Any, space: SpaceDescription, is_flat: bool) -> Any:
    """An array in the shape of its space. Arrow stores rows flattened, and either storage may hold images as JPEG."""
    shape = tuple(space.get("shape", data.shape[1:]))
    if shape == data.shape[1:]:
        return data
    if is_flat and data.dtype != object and np.prod(shape) == np.prod(data.shape[1:]):
        return data.reshape(len(data), *shape)
    may_be_encoded = len(shape) in (2, 3) and space["dtype"] == "uint8" and len(data.shape) <= 2
    if may_be_encoded and bytes(data[0])[:2] == b"\xff\xd8":
        return Rows((len(data), *shape), lambda start, stop: [_decode_jpeg(row) for row in data[start:stop]])
    return data


def _decode_jpeg(row: Any) -> np.ndarray:
    from PIL import Image

    return np.asarray(Image.open(io.BytesIO(bytes(row)), formats=["JPEG"]))
