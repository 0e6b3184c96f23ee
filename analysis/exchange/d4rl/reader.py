"""Reads a flat HDF5 file, in which every dataset has a row for each step and flags mark the episodes' ends."""

import contextlib
import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from ....schema.errors import Error, listing
from ....schema.layout import BUILT_IN_COLUMNS
from ....schema.values import storable_part
from .. import hdf5
from ..fields import Keys, nested
from ..findings import Findings
from ..source import (
    SOURCE_FLAGS,
    Arrays,
    Provenance,
    SourceDataset,
    SourceEpisode,
    as_rewards,
    check_rows,
    end_flags,
    row_count,
    span,
    step_count,
    whole_arrays,
)
from .ends import episode_ends

# The datasets that may hold each flag. Those after the first come from Minari before 0.3 and from hand-made files.
# `episode_terminals` is d3rlpy's, and marks every end of an episode.
_FLAGS = {
    "terminated": ("terminals", "terminations", "dones"),
    "truncated": ("timeouts", "truncations"),
    "ended": ("episode_terminals",),
}


def recognises(path: Path) -> bool:
    """Accepts any HDF5 file, so that one with another layout gets a message that says what it lacks."""
    return hdf5.holds(path, lambda file: True)


def search(folder: Path) -> list[Path]:
    return [path for path in folder.iterdir() if path.suffix in (".h5", ".hdf5") and not path.name.startswith(".")]


def read(path: Path, opened: contextlib.ExitStack, findings: Findings) -> SourceDataset:
    file = opened.enter_context(hdf5.open_file(path))
    members = hdf5.all_members(file)
    missing = [name for name in ("observations", "actions") if not members.get(name)]
    if missing or not any(name in members for names in _FLAGS.values() for name in names):
        raise Error(
            f"{path} is in no layout that rollbook knows. It is not a flat D4RL-style file: "
            f"it has no {listing(missing or ['terminals'])}. "
            f"It holds {listing(members) or 'nothing'}. Store other layouts with db.writer."
        )
    rewards, counted = None, "reward" if "rewards" in members else "action"
    if "rewards" in members:
        rewards = members.pop("rewards").get(())
        if rewards is None or not rewards.shape:
            raise ValueError("rewards must be one array, with a row for each step")
    steps = step_count("actions", members["actions"]) if rewards is None else rewards.shape[0]

    def pop_per_step(name: str) -> Arrays:
        check_rows(name, members[name], steps, f"one for each {counted}")
        return members.pop(name)

    observations, actions = pop_per_step("observations"), pop_per_step("actions")
    next_observations = pop_per_step("next_observations") if "next_observations" in members else None
    flags = {}
    for flag, names in _FLAGS.items():
        name = next((name for name in names if () in members.get(name, ())), None)
        flags[flag] = np.zeros(steps, bool) if name is None else end_flags(name, pop_per_step(name), steps)
    if rewards is None and (similar := [name for name in members if "rew" in name.lower()]):
        findings.note(f"it has no 'rewards', and so no returns. Rename {listing(similar)} if that holds them.")
    ends = episode_ends(flags, observations, next_observations, findings)
    finished = int(ends.sum())
    edges = np.unique([0, *(np.flatnonzero(ends) + 1), steps]).tolist()
    if steps and not finished:
        raise Error(f"{path} marks no episode's end. Split its {steps:,} rows yourself, and store them with db.writer.")
    if len(edges) - 1 > finished:
        findings.note(
            f"the last {steps - edges[-2]:,} rows reach no end flag. They are kept as an interrupted episode, "
            "which counts in no statistic."
        )
    # An end without `terminals` is d3rlpy's way of writing a timeout.
    truncated = flags["truncated"] | (flags["ended"] & ~flags["terminated"])
    early_flags = {name: flags[flag] for flag, name in SOURCE_FLAGS.items() if (flags[flag] & ~ends).any()}
    outputs, infos, constants = _classify_other_datasets(members, steps, findings)
    outputs |= {(name,): values for name, values in early_flags.items()}
    seeds = _seeds(constants, len(edges) - 1)

    def episodes() -> Iterator[SourceEpisode]:
        for (start, stop), seed in zip(itertools.pairwise(edges), seeds, strict=True):
            yield SourceEpisode(
                observation=_spans(observations, start, stop),
                final_observation=_spans(next_observations or {}, stop - 1, stop),
                action=_spans(actions, start, stop),
                reward=None if rewards is None else as_rewards(rewards[start:stop]),
                length=stop - start,
                terminated=bool(flags["terminated"][stop - 1]),
                truncated=bool(truncated[stop - 1]),
                outputs=_spans(outputs, start, stop),
                info=_spans(infos, start, stop),
                seed=seed,
                interrupted=not ends[stop - 1],
            )

    attributes = {name: value for name, value in hdf5.attributes(file).items() if name not in constants}
    constants = storable_part(constants | attributes, "constants", findings.not_data)
    ignored: list[str] = []
    file.visititems(lambda name, item: ignored.extend(f"{name}.{key}" for key in item.attrs))
    findings.add("only the file's own attributes are kept, and not {}.", *ignored)
    provenance: Provenance = {"source": {"format": "d4rl", "path": str(path)}}
    return SourceDataset(path.stem, provenance, constants, finished, episodes())


def _spans(column: Arrays, start: int, stop: int) -> Arrays:
    return {keys: span(data, start, stop) for keys, data in column.items()}


def _classify_other_datasets(
    members: dict[str, Arrays], steps: int, findings: Findings
) -> tuple[Arrays, Arrays, dict[str, Any]]:
    """Split the remaining datasets into outputs and infos, which have a row for each step, and constants."""
    outputs, infos = {}, {}
    constants: dict[Keys, Any] = {}
    taken = {*BUILT_IN_COLUMNS, *SOURCE_FLAGS.values()}
    in_infos = {keys[0] for keys in members.get("infos", ()) if keys}
    for name, parts in members.items():
        is_output = name.isidentifier() and name[0] != "_" and name.lower() not in taken
        taken.add(name.lower())
        for keys, data in parts.items():
            if name == "metadata" or row_count(data) != steps:
                constants |= whole_arrays({(name, *keys): data}, findings)
            elif name == "infos" and keys:
                infos[keys] = data
            elif is_output:
                outputs[name, *keys] = data
            else:
                infos[f"/{name}" if name in in_infos else name, *keys] = data
    return outputs, infos, nested(constants)


def _seeds(constants: dict[str, Any], count: int) -> list[int | None]:
    """Each episode's seed if the file has them where rollbook's own export puts them, and otherwise None."""
    metadata = constants.get("metadata")
    seeds = metadata.get("seed") if isinstance(metadata, dict) else None
    if isinstance(seeds, np.ndarray) and (seeds.dtype, seeds.shape) == (np.uint64, (count,)):
        return seeds.tolist()
    return [None] * count
