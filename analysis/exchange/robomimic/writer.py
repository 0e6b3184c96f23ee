"""Episodes as the groups `data/demo_N` of one HDF5 file, which robomimic's SequenceDataset loads."""

import json
from collections.abc import Iterator

import h5py
import numpy as np

from ....schema.errors import Error
from .. import hdf5
from ..fields import Field
from ..job import BAD_NAME, ExportJob, UniqueNames

_STANDARD = ("observation", "next_observation", "frame", "action", "reward")
_GYM_TYPE = 2  # robomimic's EnvType.GYM_TYPE.


def write(job: ExportJob) -> None:
    table = job.table
    if [field.keys for field in table.fields_of("action")] != [("action",)]:
        raise Error("robomimic needs actions that are one array. Give one as columns={'action': ...} (--columns).")
    if not table.fields_of("reward") or any(field.has_gaps for field in table.fields_of("reward")):
        job.note("has no rewards for the episodes that have none, and robomimic reads those as zeros.")
    splits, successes = job.splits(), job.successes()
    names = {field: name for field, name in _names(job) if field not in splits}
    has_success_flags = any(name == "success" and job.is_flag(field) for field, name in names.items())
    with hdf5.new_file(job.path) as file:
        data = file.create_group("data")
        data.attrs["total"], data.attrs["env_args"] = table.step_count, _env_args(job)
        for number, (track, success) in enumerate(zip(table.tracks, successes, strict=True)):
            demo, (start, stop) = data.create_group(f"demo_{number}"), table.edges[number : number + 2].tolist()
            demo.attrs["num_samples"] = stop - start
            if track["has_seed"]:
                demo.attrs["seed"] = track["seed"]
            if success is not None:
                demo.attrs["success"] = success
            for field, name in names.items():
                _write_field(job, demo, field, name, start, stop)
            # robomimic's own files mark success, the last step, or either.
            if "dones" not in demo or track["terminated"] or track["truncated"]:
                (demo.get("dones") or demo.create_dataset("dones", (stop - start,), np.int64))[-1] = 1
            if success is not None and has_success_flags and "success" in demo:
                demo["success"][-1] = success
            job.done = (number + 1) / len(successes)
        for field, inside in splits.items():
            file[f"mask/{field.keys[-1]}"] = np.array([f"demo_{number}" for number in np.flatnonzero(inside)], "S")
    if table.tracks["terminated"].any() or table.tracks["truncated"].any():
        job.note("sets dones on each last step, whether the episode was terminated or truncated.")


def _write_field(job: ExportJob, demo: h5py.Group, field: Field, name: str, start: int, stop: int) -> None:
    table, absent = job.table, job.table.absent(field, start, stop)
    if absent.all():
        return
    if field.keys == ("info", "task") and field.text and len(texts := set(table.values(field, start, stop))) == 1:
        demo.attrs["ep_meta"] = json.dumps({"lang": texts.pop()})
    elif field.keys == ("info", "success") and absent.any() and absent[:-1].all() and "success" in demo.attrs:
        pass  # The attribute holds it.
    elif not absent.any():
        # robomimic takes a row of an observation or an action for a vector.
        row = field.shape or ((1,) if name.startswith(("obs/", "next_obs/", "actions")) else ())
        hdf5.write(demo, name, field._replace(shape=row), stop - start, table.read(field, start, stop))
    elif field.column == "next_observation":
        job.leave_out("next_obs", "in episodes with no final observation")
    else:
        job.leave_out_field(field, "in episodes where some steps lack it")


def _names(job: ExportJob) -> Iterator[tuple[Field, str]]:
    """Each field's place in a demonstration. `obs` has no groups inside it, so nested keys are joined."""
    table, taken = job.table, UniqueNames(as_paths=True)
    is_import = "source" in table.runs[0].description
    fields = [field for field in table.step_fields() if field.column not in ("t", "terminated", "truncated")]
    for field in job.rectangular([*fields, *table.frames()]):
        column, *keys = map(str, field.keys)
        if column in ("observation", "next_observation", "frame"):
            default = "frame_image" if column == "frame" else "image" if field.is_camera else "flat"
            name = f"{'next_obs' if column[0] == 'n' else 'obs'}/{'_'.join(keys).replace('/', '_') or default}"
        elif column == "info" and keys:
            name = "dones" if keys == ["done"] and is_import and job.is_flag(field) else "/".join(keys)
        else:
            name = {"action": "actions", "reward": "rewards"}.get(column, "/".join([column, *keys]))
        is_misplaced = column not in _STANDARD and name.partition("/")[0] in ("obs", "next_obs", "actions", "rewards")
        is_misplaced |= name.partition("/")[0] == "dones" and not (name == "dones" and job.is_flag(field))
        if not is_misplaced and taken.claim(name):
            yield field, name
        else:
            job.leave_out_field(field, BAD_NAME)


def _env_args(job: ExportJob) -> str:
    """Those of an imported file, or else what makes the Gymnasium environment."""
    texts: dict[str, None] = {}
    for run in (run.description for run in job.table.runs):
        stated = run.get("source", {}).get("metadata", {}).get("env_args")
        own = {"env_name": run["env"] or run["name"], "type": _GYM_TYPE, "env_kwargs": run["env_kwargs"]}
        texts[stated if isinstance(stated, str) else json.dumps(own)] = None
    if len(texts) > 1:
        job.note("names the first episode's environment, though others differ.")
    return next(iter(texts))
