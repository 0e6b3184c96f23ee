"""Reads a buffer that d3rlpy 2 dumped: an HDF5 file with a dataset `COLUMN_N` for each column of each episode.

A column that is a tuple has the datasets `COLUMN_N_0`, `COLUMN_N_1` and so on.
"""

import contextlib
import re
from collections.abc import Iterator
from pathlib import Path

import h5py

from . import demonstrations, hdf5
from .fields import Position, nested
from .findings import Findings
from .formats import Reader
from .source import Arrays, Provenance, SourceDataset, SourceEpisode, check_rows

_REQUIRED = ("observations", "actions", "rewards", "terminated")
_OWN_DATASETS = ("columns", "num_episodes", "version")

# The names of each column's datasets, by their position in its tuple, or by () if it is no tuple.
Names = dict[str, dict[tuple[Position, ...], str]]


class D3rlpyReader(Reader):
    def recognises(self, path: Path) -> bool:
        return hdf5.holds(path, lambda file: "columns" in file and "num_episodes" in file and "rewards" not in file)

    @contextlib.contextmanager
    def open(self, path: Path) -> Iterator[SourceDataset]:
        with hdf5.open_file(path) as file:
            yield _read_dataset(path, file)


def _read_dataset(path: Path, file: h5py.File) -> SourceDataset:
    findings = Findings()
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
            yield _read_episode(number, members, findings)

    provenance: Provenance = {"source": {"format": "d3rlpy", "path": str(path), "version": str(own.get("version"))}}
    return SourceDataset(path.stem, provenance, {}, count, episodes(), findings)


def _read_episode(number: int, members: dict[str, Arrays], findings: Findings) -> SourceEpisode:
    observations, actions, rewards, flag = (members.pop(column) for column in _REQUIRED)
    length = demonstrations.step_count(f"actions_{number}", actions)
    check_rows(f"observations_{number}", observations, length, "one for each action")
    terminated = bool(flag[()][()])
    on_steps, at_reset = demonstrations.split_infos(members, length, findings)
    return SourceEpisode(
        length=length,
        observation=nested(observations),
        action=nested(actions),
        reward=demonstrations.rewards_of(f"rewards_{number}", rewards, length, findings),
        terminated=terminated,
        truncated=not terminated,  # As in its flat files, that is d3rlpy's way of writing a timeout.
        info=nested(on_steps),
        reset_info=nested(at_reset),
    )
