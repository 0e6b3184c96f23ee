"""Reads a buffer that d3rlpy 2 dumped: an HDF5 file with a dataset `COLUMN_N` for each column of each episode.

A column that is a tuple has the datasets `COLUMN_N_0`, `COLUMN_N_1` and so on.
"""

import contextlib
import re
from collections.abc import Iterator
from pathlib import Path

from . import hdf5
from .demonstrations import episode_of
from .fields import Position
from .findings import Findings
from .source import Provenance, SourceDataset, SourceEpisode, check_rows, step_count

_REQUIRED = ("observations", "actions", "rewards", "terminated")
_OWN_DATASETS = ("columns", "num_episodes", "version")

# The names of each column's datasets, by their position in its tuple, or by () if it is no tuple.
Names = dict[str, dict[tuple[Position, ...], str]]


def recognises(path: Path) -> bool:
    return hdf5.holds(path, lambda file: "columns" in file and "num_episodes" in file and "rewards" not in file)


def read(path: Path, opened: contextlib.ExitStack, findings: Findings) -> SourceDataset:
    file = opened.enter_context(hdf5.open_file(path))
    own = {name: hdf5.members(file, name)[()][()] for name in _OWN_DATASETS if name in file}
    count = int(own["num_episodes"])
    pattern = re.compile(f"({'|'.join(map(re.escape, own['columns']))})_([0-9]+)(?:_([0-9]{{1,4}}))?")
    found: dict[int, Names] = {}
    for name in file:
        if (match := pattern.fullmatch(name)) and int(match[2]) < count:
            keys = () if match[3] is None else (Position(match[3]),)
            found.setdefault(int(match[2]), {}).setdefault(match[1], {})[keys] = name
        elif name not in _OWN_DATASETS:
            findings.add(f"left out, as part of none of the {count:,} episodes that it lists: {{}}.", name)
    for number in range(count):
        if missing := [column for column in _REQUIRED if column not in found.get(number, ())]:
            raise ValueError(f"it lists {count:,} episodes but has no {missing[0]}_{number}, so it is partial")

    def episodes() -> Iterator[SourceEpisode]:
        for number in range(count):
            members = {
                column: {keys: hdf5.members(file, name)[()] for keys, name in names.items()}
                for column, names in found[number].items()
            }
            members["obs"] = members.pop("observations")
            length = step_count(f"actions_{number}", members["actions"])
            check_rows(f"observations_{number}", members["obs"], length, "one for each action")
            terminated = bool(members.pop("terminated")[()][()])
            episode = episode_of(f"episode {number}", members, findings)
            # As in its flat files, an end that is not terminated is d3rlpy's way of writing a timeout.
            episode.terminated, episode.truncated = terminated, not terminated
            yield episode

    provenance: Provenance = {"source": {"format": "d3rlpy", "path": str(path), "version": str(own.get("version"))}}
    return SourceDataset(path.stem, provenance, {}, count, episodes())
