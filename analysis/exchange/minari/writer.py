"""Episodes as a Minari dataset in HDF5 storage. Images are stored losslessly."""

import json
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from ....schema.errors import Error
from ....schema.records import RunDescription
from ....schema.reset_options import options_of
from ....schema.storage.windows import resolved
from .. import hdf5
from ..fields import Field, Keys
from ..formats import ExportJob
from ..omissions import BAD_NAME, Omissions, UniqueNames, rectangular_fields
from ..source import SOURCE_FLAGS
from ..step_table import StepTable
from .folder import MAIN_FILE, METADATA_FILE, datasets_root
from .reader import EPISODE_METADATA
from .spaces import to_minari

_DATASET_ID = re.compile(r"([-\w][-\w/]*[-\w]/)?[-\w]+-v\d+")
_LOADABLE_VERSION = re.compile(r"0\.(4\.[0-3]|5\.\d+)")
_NOT_IN_MINARI = "Minari has no place for them"


def write_minari(job: ExportJob) -> None:
    """Fill the folder `job.path`, which is to become the `data` folder of the dataset at `job.target`."""
    table, folder = job.table, job.path
    if any(("reward",) not in group.fields for group in table.groups):
        raise Error("Minari needs rewards, and some of these episodes have none. Export as parquet or npz.")
    episodes = _EpisodeWriter(table, job.constants, job.omissions)
    nonempty_tracks = np.flatnonzero(table.tracks["length"]).tolist()
    with hdf5.new_file(folder / MAIN_FILE) as file:
        for number, track in enumerate(nonempty_tracks):
            episodes.write(file.create_group(f"episode_{number}", track_order=True), number, track)
            job.report_progress((number + 1) / len(nonempty_tracks))

    runs = [group.run.description for group in table.groups]
    metadata = dict(_minari_source(runs[0]).get("metadata", {})) if len({run["id"] for run in runs}) == 1 else {}
    for key, run_key in (("env_spec", "env_spec"), ("algorithm_name", "policy")):
        if len({run.get(run_key) for run in runs}) == 1 and runs[0].get(run_key):
            metadata.setdefault(key, runs[0].get(run_key))
    metadata |= {
        "dataset_id": _dataset_id(job.target, metadata.get("dataset_id")),
        "total_episodes": len(nonempty_tracks),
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


class _EpisodeWriter:
    """Decides once which fields Minari can hold, and then writes each track as an episode."""

    def __init__(self, table: StepTable, constants: Mapping[str, Mapping[str, Any]], omissions: Omissions) -> None:
        self._table, self._constants, self._omissions = table, constants, omissions
        self._fields: dict[Keys, Field] = {}
        supported = {"observation", "action", "reward", "info", "reset_info"}
        if all(_minari_source(group.run.description) for group in table.groups):
            supported |= {"reward_vector", *SOURCE_FLAGS.values()}
        for field in table.fields:
            if field.column not in {*supported, "frame"}:
                omissions.leave_out(field.name, _NOT_IN_MINARI)
        for group in table.groups:
            written_back = [EPISODE_METADATA] if _minari_source(group.run.description) else []
            for name in constants[group.run.id].keys() - written_back:
                omissions.leave_out(f"constants.{name}", _NOT_IN_MINARI)
        candidates = [field for field in table.fields if field.column in supported]
        for field in rectangular_fields(table, candidates, omissions):
            if field.column in ("observation", "action"):
                self._check_required(field)
            self._fields[field.keys] = field

    def _check_required(self, field: Field) -> None:
        """Raise an `Error` if Minari cannot hold a field of the observation or the action."""
        table, kind = self._table, np.dtype(field.dtype).kind
        if kind == "c":
            self._omissions.leave_out_field(field, "complex numbers")
        has_slash = any("/" in str(key) for key in field.keys)
        if has_slash or not UniqueNames(separator="/").claim(hdf5.member_name("_", field.keys[1:])):
            self._omissions.leave_out_field(field, BAD_NAME)
        if table.count_absent(field):
            self._omissions.leave_out_field(field, "absent on some steps")
        next_field = field._replace(keys=("next_observation", *field.keys[1:]))
        if field.column == "observation" and table.count_absent(next_field):
            if kind != "f":
                raise Error(
                    f"Minari needs every episode's final observation. These episodes lack it, and {field.name!r} "
                    "cannot hold NaN in its place. Export as d4rl, npz or parquet."
                )
            self._omissions.note("holds NaN for each final observation that is absent, because Minari needs that row.")

    def write(self, group: h5py.Group, number: int, track: int) -> None:
        """Write one track into `group`, as the episode of the given number."""
        table = self._table
        row = table.tracks[track]
        run = table.groups[row["group"]].run
        source = _minari_source(run.description)
        fields = {keys: self._fields[keys] for keys in table.groups[row["group"]].fields if keys in self._fields}
        for field in fields.values():
            if field.column in ("observation", "action"):
                self._copy(group, hdf5.member_name(f"{field.column}s", field.keys[1:]), field, track)

        rewards = self._read_track(fields.get(("reward_vector",)) or fields["reward",], track)
        # Rewards get back the dtype that they were imported with, if that changes no value.
        with np.errstate(invalid="ignore", over="ignore"):
            as_imported = rewards.astype(source.get("reward_dtype", rewards.dtype))
        group["rewards"] = rewards = as_imported if (as_imported == rewards).all() else rewards
        for flag, name in (("terminated", "terminations"), ("truncated", "truncations")):
            source_flags = fields.get((SOURCE_FLAGS[flag],))
            last = (np.arange(row["length"]) == row["length"] - 1) & row[flag]
            group[name] = last if source_flags is None else self._read_track(source_flags, track)
        if source.get("infos", True):
            group.create_group("infos")
        self._write_infos(group, fields, track, bool(source))

        attributes: dict[str, Any] = {"id": number, "total_steps": int(row["length"])}
        if row["has_seed"]:
            attributes["seed"] = int(row["seed"])
        attributes |= _flattened(options_of(run.description, int(row["episode"])) or {}, "options/")
        if agent := table.groups[row["group"]].agent:
            attributes["agent"] = agent
        if not source:
            attributes |= {
                f"rewards_{how}": float(getattr(rewards, how)()) for how in ("sum", "mean", "std", "max", "min")
            }
        elif imported := self._constants[run.id].get(EPISODE_METADATA):
            attributes |= _flattened(imported[row["episode"]])
        for name, value in attributes.items():
            try:
                group.attrs[name] = value
            except (TypeError, ValueError):
                self._omissions.leave_out(name, "HDF5 cannot hold such metadata")

    def _write_infos(self, group: h5py.Group, fields: dict[Keys, Field], track: int, imported: bool) -> None:
        """Minari's infos have T + 1 rows, of which the first is the reset's. A key that the reset lacks has T rows."""
        names = UniqueNames(separator="/")
        at_reset = {field.keys[1:]: field for field in fields.values() if field.column == "reset_info"}
        for field in fields.values():
            if field.column != "info":
                continue
            name, first = hdf5.member_name("infos", field.keys[1:]), at_reset.get(field.keys[1:])
            if self._table.absent_rows(field, *self._row_range(field, track)).any():
                self._omissions.leave_out(field.name, "absent on some steps")
            elif len(field.keys) == 1 or not names.claim(name):
                self._omissions.leave_out(field.name, BAD_NAME)
            elif first is not None and (both := field.merged_with(first)).dtype is not None:
                del at_reset[field.keys[1:]]
                self._copy(group, name, both, track, self._read_track(both._replace(keys=first.keys), track))
            else:
                self._copy(group, name, field, track)
        for keys, field in at_reset.items():
            if imported and names.claim(name := hdf5.member_name("infos", keys)):
                group.create_dataset(name, data=self._read_track(field, track)[0], dtype=hdf5.stored_dtype(field.dtype))
            else:
                self._omissions.leave_out(field.name, "the steps do not have it")

    def _row_range(self, field: Field, track: int) -> list[int]:
        return self._table.row_edges(field)[track : track + 2].tolist()

    def _read_track(self, field: Field, track: int) -> np.ndarray:
        return self._table.rows(field, *self._row_range(field, track))

    def _copy(self, group: h5py.Group, name: str, field: Field, track: int, first: np.ndarray | None = None) -> None:
        """Write a track's rows of a field as a dataset, after the row `first` if there is one."""
        start, stop = self._row_range(field, track)
        offset = int(first is not None)
        # Every h5py can read gzip, and unlike JPEG it is lossless.
        compression = {"compression": "gzip", "compression_opts": 1, "chunks": (1, *field.shape)} if field.wide else {}
        dataset = group.create_dataset(
            name, (offset + stop - start, *field.shape), hdf5.stored_dtype(field.dtype), **compression
        )
        if offset and dataset.size:
            dataset[:1] = first
        hdf5.fill(dataset, self._table, field, self._table.rows, start, offset)


def _flattened(metadata: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Nested metadata as HDF5 attributes, with "/" between the keys."""
    for key, value in metadata.items():
        if isinstance(value, dict):
            yield from _flattened(value, f"{prefix}{key}/")
        else:
            yield f"{prefix}{key}", value
