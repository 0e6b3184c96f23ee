"""Reads robomimic's HDF5 layout, which robosuite, MimicGen, LIBERO and Isaac Lab's recorder write too.

Each episode is a group `data/demo_N`, and each dataset in `mask` lists the episodes of a split.
"""

import contextlib
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from ....schema.description import as_json
from ....schema.layout import is_wide
from .. import hdf5
from ..demonstrations import WITHOUT_ROWS, add_facts, as_rate, as_text, episode_of, split_constants
from ..fields import nested
from ..findings import SOURCE_EPISODE, Findings
from ..source import Arrays, Provenance, SourceDataset, SourceEpisode, as_seed, path_of, row_count, span, whole_arrays

_DEMO = re.compile(r"demo_?([0-9]{1,18})(?![0-9])")


def recognises(path: Path) -> bool:
    return hdf5.holds(path, _has_demos)


def _has_demos(file: h5py.File) -> bool:
    if "data" not in file or "rewards" in file:  # A flat file may have a group of that name too.
        return False
    data = hdf5.child(file, "data")
    return isinstance(data, h5py.Group) and ("env_args" in data.attrs or any(map(_DEMO.match, data)))


def read(path: Path, opened: contextlib.ExitStack, findings: Findings) -> SourceDataset:
    file = opened.enter_context(hdf5.open_file(path))
    data = hdf5.child(file, "data")
    numbers = {name: int(match[1]) for name in data if (match := _DEMO.match(name))}
    names = sorted((name for name in numbers if _has_steps(data, name)), key=lambda name: (numbers[name], name))
    strays = [name for name in file if name not in ("data", "mask")]
    findings.add("left out, as no demonstration: {}.", *strays, *(f"data/{n}" for n in data if n not in numbers))
    findings.add("left out, with no actions: {}.", *sorted(numbers.keys() - names, key=numbers.__getitem__))
    findings.check_numbering(sorted(numbers.values()))
    splits = _read_splits(file)
    findings.add("its splits list {}, which it does not hold.", *sorted(set().union(*splits.values()) - set(numbers)))

    metadata = {name: as_json(value) for name, value in (hdf5.attributes(file) | hdf5.attributes(data)).items()}
    task = _json_object(metadata.get("problem_info")).get("language_instruction")
    if "macros_image_convention" in metadata and "bddl_file_name" in metadata:
        findings.note(
            "LIBERO's create_dataset.py stores each row of obs after that row's action, not before it. The rows are "
            "paired as in the file, as LIBERO's training pairs them. To see what an action was taken on, go a row "
            "back. A step's next_observation is the next row, which is two steps on from the one that its action saw."
        )

    def episodes() -> Iterator[SourceEpisode]:
        steps = 0
        for name in names:
            inside = {split: name in members for split, members in splits.items()}
            episode = _read_episode(name, hdf5.child(data, name), task, inside, findings)
            steps += episode.length
            yield episode
        findings.check_total("its attribute 'total'", metadata.get("total"), steps, "steps")
        findings.check_total("its attribute 'num_demos'", metadata.get("num_demos"), len(names), "episodes")

    return SourceDataset(path.stem, _provenance(path, metadata), split_constants(splits, names), len(names), episodes())


def _has_steps(data: h5py.Group, name: str) -> bool:
    """Isaac Lab's recorder also writes episodes that were reset before their first step."""
    demo = hdf5.child(data, name)
    if not isinstance(demo, h5py.Group) or "actions" not in demo:
        return False
    actions = hdf5.child(demo, "actions")
    return bool(len(actions) if isinstance(actions, h5py.Group) else row_count(actions))


def _read_splits(file: h5py.File) -> dict[str, set[str]]:
    masks = hdf5.members(file, "mask") if "mask" in file else {}
    return {"_".join(map(str, keys)): set(map(str, np.ravel(names[()]))) for keys, names in masks.items() if keys}


def _provenance(path: Path, metadata: dict[str, Any]) -> Provenance:
    """robosuite's own files have `env` and `env_info` where the others have `env_args`."""
    arguments = _json_object(metadata.get("env_args"))
    kwargs = _json_object(arguments.get("env_kwargs") or metadata.get("env_info"))
    simulation = _json_object(arguments.get("sim_args"))  # Isaac Lab's.
    seconds = (as_rate(simulation.get("dt")) or 0) * (as_rate(simulation.get("decimation")) or 0)
    return {
        "env": as_text(arguments.get("env_name") or metadata.get("env_name") or metadata.get("env")),
        "env_kwargs": kwargs,
        "fps": as_rate(1 / seconds if seconds else kwargs.get("control_freq")),
        "source": {"format": "robomimic", "path": str(path), "metadata": metadata},
    }


def _json_object(value: Any) -> dict[str, Any]:
    """An attribute that should hold a JSON object. Anything else gives an empty one, and is still kept as text."""
    with contextlib.suppress(ValueError):
        value = json.loads(value) if isinstance(value, str) else value
    return value if isinstance(value, dict) else {}


def _read_episode(name: str, demo: h5py.Group, task: Any, splits: dict[str, bool], findings: Findings) -> SourceEpisode:
    members, attributes = hdf5.all_members(demo), hdf5.attributes(demo)
    following, initial_state = members.pop("next_obs", {}), members.pop("initial_state", {})
    # `dones` may mean success, the last step, or either, so it gives no reason for the ending.
    if "dones" in members and "done" not in members:
        members["done"] = members.pop("dones")
    episode = episode_of(name, members, findings)
    if attributes.pop("num_samples", episode.length) != episode.length:
        findings.add("num_samples is not the number of actions in {}. Every action is imported.", name)
    _add_final_observation(episode, following, findings)
    add_facts(episode, attributes.get("success"), _json_object(attributes.get("ep_meta")).get("lang", task), splits)
    initial_state = whole_arrays({("initial_state", *keys): data for keys, data in initial_state.items()}, findings)
    episode.reset_info = attributes | episode.reset_info | nested(initial_state) | {SOURCE_EPISODE: name}
    episode.seed = as_seed(attributes.get("seed"))
    return episode


def _add_final_observation(episode: SourceEpisode, following: Arrays, findings: Findings) -> None:
    """It is the last row of each array of `next_obs`, if the rows before it are the steps' observations."""
    for keys, data in following.items():
        rows, own = row_count(data) or 0, episode.observation.get(keys)
        if own is None or rows not in (episode.length, episode.length + 1):
            findings.add(WITHOUT_ROWS, path_of("next_obs", *keys))
        elif data.shape[1:] == own.shape[1:] and _continues(own, data, episode.length):
            episode.final_observation[keys] = span(data, rows - 1, rows)
        else:
            findings.add(
                "left out of the episodes in which they do not continue obs: {}. There, a step's next observation is "
                "the next row of obs, and the last step has none.",
                path_of("next_obs", *keys),
            )


def _continues(own: Any, following: Any, length: int) -> bool:
    """Whether `following`, apart from its last row, repeats `own`. Of pictures, only one row is compared.

    NaN equals NaN, and one of the two may have been saved with fewer digits.
    """
    count = min(1, length - 1) if is_wide(own.shape[1:]) else length - 1
    last = following.shape[0] - 1
    first, second = np.asarray(following[last - count : last]), np.asarray(own[length - count : length])
    if first.tobytes() == second.tobytes():
        return True
    if first.dtype.kind == second.dtype.kind == "f":
        return np.allclose(first, second, rtol=1e-6, atol=0, equal_nan=True)
    return np.array_equal(first, second)
