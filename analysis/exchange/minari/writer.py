"""Episodes as a Minari dataset in HDF5 storage. Images are stored losslessly."""

import itertools
import json
import math
import numbers
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from ....schema.errors import Error
from ....schema.layout import row_count
from ....schema.records import RunDescription
from ....schema.reset_options import options_of
from ....schema.storage.windows import resolved
from .. import hdf5
from ..fields import Field, Keys
from ..job import BAD_NAME, NO_PLACE, ExportJob, UniqueNames
from ..source import SOURCE_FLAGS
from .reader import EPISODE_METADATA, FLAGS, MAIN_FILE, METADATA_FILE, datasets_root
from .spaces import to_minari

_DATASET_ID = re.compile(r"([-\w][-\w/]*[-\w]/)?[-\w]+-v\d+")
_LOADABLE_VERSION = re.compile(r"0\.(4\.[0-3]|5\.\d+)")


def output_folder(target: Path) -> Path:
    """A dataset's `data` folder. It is replaced only if it holds episodes, and nothing that Minari did not write."""
    data, names = target / "data", {entry.name for entry in target.glob("data/[!.]*")}
    episodes = {name for name in names if name.isdigit() and (data / name / METADATA_FILE).exists()}
    is_dataset = (MAIN_FILE in names or episodes) and names - episodes <= {MAIN_FILE, METADATA_FILE}
    if not is_dataset and any(target.glob("[!.]*")):
        raise Error(f"{target} holds other files than a Minari dataset. Name a new folder, such as {target}/my-v0.")
    return data


def write(job: ExportJob) -> None:
    table, folder, count = job.table, job.path, len(job.table.tracks)
    if any(("reward",) not in group.fields for group in table.groups):
        raise Error("Minari needs rewards, and some of these episodes have none. Export as parquet or npz.")
    job.require("observation", "action")
    fields = {field.keys: field for field in _held_fields(job)}
    with hdf5.new_file(folder / MAIN_FILE) as file:
        for track in range(count):
            own = {keys: fields[keys] for keys in table.groups[table.tracks["group"][track]].fields if keys in fields}
            _write_episode(job, file.create_group(f"episode_{track}", track_order=True), own, track)
            job.done = (track + 1) / count

    runs = [run.description for run in table.runs]
    metadata = dict(_minari_source(runs[0]).get("metadata", {})) if len({run["id"] for run in runs}) == 1 else {}
    for key, run_key in (("env_spec", "env_spec"), ("algorithm_name", "policy")):
        if len({run.get(run_key) for run in runs}) == 1 and runs[0].get(run_key):
            metadata.setdefault(key, runs[0].get(run_key))
    metadata |= {
        "dataset_id": _dataset_id(job.target, metadata.get("dataset_id")),
        "total_episodes": count,
        "total_steps": table.step_count,
        "data_format": "hdf5",
        "dataset_size": round((folder / MAIN_FILE).stat().st_size / 1e6, 1),
        "observation_space": json.dumps(to_minari(table, "observation")),
        "action_space": json.dumps(to_minari(table, "action")),
    }
    if not _LOADABLE_VERSION.fullmatch(str(metadata.get("minari_version"))):
        metadata["minari_version"] = "0.5.0"
    if any(_may_be_image(field) for field in (*table.fields_of("observation"), *table.fields_of("action"))):
        # Older versions of Minari ignore `jpeg_encoding`. This version number makes them refuse the dataset.
        metadata |= {"jpeg_encoding": False, "minari_version": "0.5.4"}
    (folder / METADATA_FILE).write_text(json.dumps(metadata), encoding="utf-8")


def _minari_source(run: RunDescription) -> dict[str, Any]:
    """What the import kept about the Minari dataset that a run came from. Empty for any other run."""
    source = run.get("source") or {}
    return source if source.get("format") == "minari" else {}


def _may_be_image(field: Field) -> bool:
    """Whether Minari might take the field for an image, and expect JPEG."""
    return len(field.shape) in (2, 3) and min(field.shape[:2]) >= 32


def _dataset_id(target: Path, imported_id: object) -> str:
    """The id to write. Minari lists a dataset only if its id is its path under `datasets_root()`."""
    path, root = resolved(target), resolved(datasets_root())
    if path.is_relative_to(root) and _DATASET_ID.fullmatch(relative := path.relative_to(root).as_posix()):
        return relative
    named = _DATASET_ID.fullmatch(path.name)
    if isinstance(imported_id, str) and _DATASET_ID.fullmatch(imported_id) and (not named or path.match(imported_id)):
        return imported_id
    return path.name if named else re.sub(r"[^-\w]", "_", path.name) + "-v0"


def _held_fields(job: ExportJob) -> Iterator[Field]:
    """The fields that Minari can hold. It is an error if one of the observation or the action is not among them."""
    table, columns = job.table, {"observation", "action", "reward", "info", "reset_info"}
    if all(_minari_source(run.description) for run in table.runs):
        columns |= {"reward_vector", *SOURCE_FLAGS.values()}
    for field in table.fields:
        if field.column not in {*columns, "frame"}:
            job.leave_out(field.name, NO_PLACE)
    names = UniqueNames(as_paths=True)
    for field in job.rectangular(field for field in table.fields if field.column in columns):
        if field.column in ("observation", "action"):
            if not (field.is_real or field.text):
                job.leave_out_field(field, "complex numbers")
            if "/" in field.name or not names.claim(hdf5.member_name(field.column, field.keys[1:])):
                job.leave_out_field(field, BAD_NAME)
            if table.absent(field).any():
                job.leave_out_field(field, "absent on some steps")
        yield field
    for field in table.fields_of("next_observation"):
        if table.absent(field).any():
            if np.dtype(field.dtype).kind != "f":
                raise Error(
                    "Minari needs every episode's final observation. These episodes lack it, and "
                    f"{field.stored().name!r} cannot hold NaN in its place. Export as d4rl, npz or parquet."
                )
            job.note("holds NaN for each final observation that is absent, because Minari needs that row.")


def _write_episode(job: ExportJob, group: h5py.Group, fields: dict[Keys, Field], track: int) -> None:
    table, row = job.table, job.table.tracks[track]
    origin, (start, stop) = table.groups[row["group"]], table.edges[track : track + 2].tolist()
    length, source = stop - start, _minari_source(origin.run.description)
    for field in fields.values():
        if field.column in ("observation", "action"):
            name = hdf5.member_name(f"{field.column}s", field.keys[1:])
            hdf5.write(group, name, field, row_count(field.column, length), table.read_track(field, track))

    rewards = table.values(fields.get(("reward_vector",)) or fields["reward",], start, stop)
    # Rewards get back the dtype that they were imported with, if that changes no value.
    with np.errstate(invalid="ignore", over="ignore"):
        as_imported = rewards.astype(source.get("reward_dtype", rewards.dtype))
    group["rewards"] = rewards = as_imported if (as_imported == rewards).all() else rewards
    for flag, name in FLAGS.items():
        early = fields.get((SOURCE_FLAGS[flag],))
        flags = np.zeros(length, bool) if early is None else table.values(early, start, stop)
        group[name] = np.append(flags[:-1], row[flag])
    if source.get("infos", True):
        group.create_group("infos")
    _write_infos(job, group, fields, track, bool(source))

    attributes: dict[str, Any] = {"id": track, "total_steps": length}
    if row["has_seed"]:
        attributes["seed"] = int(row["seed"])
    attributes |= _flattened(options_of(origin.run.description, int(row["episode"])) or {}, "options/")
    if origin.agent:
        attributes["agent"] = origin.agent
    if source and (imported := job.constants[origin.run.id].get(EPISODE_METADATA)):
        attributes |= _flattened(imported[row["episode"]])
    for how in ("sum", "mean", "std", "max", "min"):
        # An imported figure keeps its last digits. It is out of date if the episode was cut, or has other rewards.
        figure, stated = float(getattr(rewards, how)()), attributes.get(f"rewards_{how}")
        if not (isinstance(stated, numbers.Real) and math.isclose(stated, figure, rel_tol=1e-6)):
            attributes[f"rewards_{how}"] = figure
    for name, value in attributes.items():
        try:
            group.attrs[name] = value
        except (TypeError, ValueError):
            job.leave_out(name, "HDF5 cannot hold such metadata")


def _write_infos(job: ExportJob, group: h5py.Group, fields: dict[Keys, Field], track: int, imported: bool) -> None:
    """Minari's infos have T + 1 rows, of which the first is the reset's. A key that the reset lacks has T rows."""
    table, names = job.table, UniqueNames(as_paths=True)
    start, stop = table.edges[track : track + 2].tolist()
    at_reset = {field.keys[1:]: field for field in fields.values() if field.column == "reset_info"}
    for field in (field for field in fields.values() if field.column == "info"):
        name, first = hdf5.member_name("infos", field.keys[1:]), at_reset.get(field.keys[1:])
        if table.absent(field, start, stop).any():
            job.leave_out(field.name, "absent on some steps")
        elif len(field.keys) == 1 or not names.claim(name):
            job.leave_out(field.name, BAD_NAME)
        elif first is not None and not (both := field.merged_with(first)).ragged:
            del at_reset[field.keys[1:]]
            blocks = (table.read_track(one, track) for one in (both._replace(keys=first.keys), both))
            hdf5.write(group, name, both, 1 + stop - start, itertools.chain(*blocks))
        else:
            hdf5.write(group, name, field, stop - start, table.read_track(field, track))
    for keys, field in at_reset.items():
        if imported and names.claim(name := hdf5.member_name("infos", keys)):
            [[value]] = table.read_track(field, track)
            group.create_dataset(name, data=value, dtype=h5py.string_dtype() if field.text else field.dtype)
        else:
            job.leave_out(field.name, "the steps do not have it")


def _flattened(metadata: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Nested metadata as HDF5 attributes, with "/" between the keys."""
    for key, value in metadata.items():
        if isinstance(value, dict):
            yield from _flattened(value, f"{prefix}{key}/")
        else:
            yield f"{prefix}{key}", value
