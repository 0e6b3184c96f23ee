"""Reads ManiSkill's trajectories: an HDF5 file with a group `traj_N` for each episode, and a JSON file beside it."""

import contextlib
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import h5py

from . import demonstrations, hdf5
from .demonstrations import as_rate, as_seed, as_text
from .fields import nested
from .findings import SOURCE_EPISODE, Findings
from .formats import Reader
from .source import Provenance, SourceDataset, SourceEpisode, check_rows, end_flags, last_flags, read_json

_TRAJECTORY = re.compile(r"traj_([0-9]{1,18})")


class ManiSkillReader(Reader):
    """Accepts either of the two files."""

    def recognises(self, path: Path) -> bool:
        if path.suffix == ".json" and path.is_file():
            return path.with_suffix(".h5").is_file() or path.name.startswith("trajectory")
        return hdf5.holds(path, lambda file: "rewards" not in file and any(map(_TRAJECTORY.fullmatch, file)))

    @contextlib.contextmanager
    def open(self, path: Path) -> Iterator[SourceDataset]:
        if path.suffix == ".json" and not (path := path.with_suffix(".h5")).exists():
            raise ValueError(f"{path.name} is missing, so the download is partial")
        with hdf5.open_file(path) as file:
            yield _read_dataset(path, file)


def _read_dataset(path: Path, file: h5py.File) -> SourceDataset:
    findings, json_path = Findings(), path.with_suffix(".json")
    if json_path.exists():
        metadata = dict(read_json(json_path))
        entries = {int(entry["episode_id"]): entry for entry in metadata.pop("episodes")}
    else:
        metadata, entries = {}, {int(match[1]): {} for name in file if (match := _TRAJECTORY.fullmatch(name))}
        findings.note(
            f"{json_path.name} is missing, so the run has no environment and no seeds. Put it beside {path.name}, "
            "and import again."
        )
    listed = {f"traj_{number}": entries[number] for number in sorted(entries)}
    if missing := [name for name in listed if name not in file]:
        raise ValueError(
            f"{json_path.name} lists {len(missing):,} episodes that {path.name} lacks, such as {missing[0]}, "
            "so the download is partial or the two files do not belong together"
        )
    findings.add(f"left out, as {json_path.name} does not list them: {{}}.", *(n for n in file if n not in listed))
    findings.check_numbering(sorted(entries))
    empty = [name for name, entry in listed.items() if entry.get("elapsed_steps") == 0 and _is_empty(file, name)]
    findings.add("left out, with no actions: {}.", *empty)
    kept = {name: entry for name, entry in listed.items() if name not in empty}
    episodes = (_read_episode(name, hdf5.child(file, name), entry, findings) for name, entry in kept.items())

    environment = metadata.get("env_info") or {}
    kwargs = dict(environment.get("env_kwargs") or {})
    provenance: Provenance = {
        "env": as_text(environment.get("env_id")),
        "env_kwargs": kwargs,
        "fps": as_rate((kwargs.get("sim_config") or {}).get("control_freq")),
        "policy": as_text(metadata.get("source_type")),
        "source": {"format": "maniskill", "path": str(path), "metadata": metadata},
    }
    return SourceDataset(path.stem, provenance, {}, len(kept), episodes, findings)


def _is_empty(file: h5py.File, name: str) -> bool:
    return not demonstrations.step_count(f"{name}/actions", hdf5.members(hdf5.child(file, name), "actions"))


def _read_episode(name: str, group: h5py.Group, entry: dict[str, Any], findings: Findings) -> SourceEpisode:
    members = hdf5.all_members(group)
    if not (actions := members.pop("actions", None)):
        raise ValueError(f"{name} has no actions")
    length = demonstrations.step_count(f"{name}/actions", actions)
    if entry.get("elapsed_steps", length) != length:
        findings.add("elapsed_steps is not the number of actions in {}. Every action is imported.", name)
    reward = demonstrations.rewards_of(f"{name}/rewards", members.pop("rewards", None), length, findings)
    observations = demonstrations.observations_of("obs", members.pop("obs", {}), length, findings)
    flags = {}
    for flag in ("terminated", "truncated"):
        if flag in members:
            check_rows(f"{name}/{flag}", members[flag], length, "one for each action")
            flags[flag] = end_flags(f"{name}/{flag}", members.pop(flag)[()][:])
    terminated, truncated, outputs = last_flags(flags)
    on_steps, at_reset = demonstrations.split_infos(members, length, findings)
    success = entry.get("success", (entry.get("info") or {}).get("success"))  # The second is ManiSkill 2's.
    return SourceEpisode(
        observation=nested(observations) if observations else None,
        action=nested(actions),
        reward=reward,
        length=length,
        terminated=terminated,
        truncated=truncated,
        outputs=outputs,
        info=demonstrations.info_column(on_steps, length, success),
        reset_info=entry | nested(at_reset) | {SOURCE_EPISODE: name},
        # `episode_seed` stays the same after a reset with no seed, so it does not say how the episode began.
        seed=as_seed((entry.get("reset_kwargs") or {}).get("seed")),
    )
