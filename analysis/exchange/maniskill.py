"""Reads ManiSkill's trajectories: an HDF5 file with a group `traj_N` for each episode, and a JSON file beside it."""

import contextlib
import re
from pathlib import Path
from typing import Any

import h5py

from . import hdf5
from .demonstrations import add_facts, as_rate, as_text, episode_of
from .findings import SOURCE_EPISODE, Findings
from .source import SOURCE_FLAGS, Provenance, SourceDataset, SourceEpisode, as_seed, read_json, step_count

_TRAJECTORY = re.compile(r"traj_([0-9]{1,18})")


def recognises(path: Path) -> bool:
    """Accepts either of the two files."""
    if path.suffix == ".json" and path.is_file():
        return path.with_suffix(".h5").is_file() or path.name.startswith("trajectory")
    return hdf5.holds(path, lambda file: "rewards" not in file and any(map(_TRAJECTORY.fullmatch, file)))


def read(path: Path, opened: contextlib.ExitStack, findings: Findings) -> SourceDataset:
    if path.suffix == ".json" and not (path := path.with_suffix(".h5")).exists():
        raise ValueError(f"{path.name} is missing, so the download is partial")
    file, json_path = opened.enter_context(hdf5.open_file(path)), path.with_suffix(".json")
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
    return SourceDataset(path.stem, provenance, {}, len(kept), episodes)


def _is_empty(file: h5py.File, name: str) -> bool:
    return not step_count(f"{name}/actions", hdf5.members(hdf5.child(file, name), "actions"))


def _read_episode(name: str, group: h5py.Group, entry: dict[str, Any], findings: Findings) -> SourceEpisode:
    members = hdf5.all_members(group)
    flags = {flag: members.pop(flag) for flag in SOURCE_FLAGS if flag in members}
    episode = episode_of(name, members, findings)
    if entry.get("elapsed_steps", episode.length) != episode.length:
        findings.add("elapsed_steps is not the number of actions in {}. Every action is imported.", name)
    for flag, parts in flags.items():
        episode.set_end_flag(flag, f"{name}/{flag}", parts)
    add_facts(episode, entry.get("success", (entry.get("info") or {}).get("success")))  # The second is ManiSkill 2's.
    episode.reset_info = entry | episode.reset_info | {SOURCE_EPISODE: name}
    # `episode_seed` stays the same after a reset with no seed, so it does not say how the episode began.
    episode.seed = as_seed((entry.get("reset_kwargs") or {}).get("seed"))
    return episode
