"""The records in which a format's reader passes a dataset to the import, and helpers for building them."""

import contextlib
import json
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, TypedDict

import numpy as np

from ...schema.arguments import MAX_SEED
from ...schema.errors import Error
from ...schema.records import AgentSpaces, WrapperDescription
from .fields import Keys, nested
from .findings import Findings

# `terminated` and `truncated` describe only an episode's last step. If a dataset sets one on an earlier step, its
# flags for all steps are kept as outputs with these names.
SOURCE_FLAGS = {"terminated": "source_terminated", "truncated": "source_truncated"}

_GIT_LFS_HEADER = b"version https://git-lfs"
_MAX_WHOLE_VALUES = 1 << 22

# The arrays of one nested column, by their keys inside it. Each has a `shape` and can be sliced, like an h5py dataset.
# A slice is an array, which may be masked where rows are absent, or a list of rows.
Arrays = dict[Keys, Any]


@dataclass
class SourceEpisode:
    """One episode of T steps. Each array has T rows, and is read once, in order. An observation's may have T + 1."""

    length: int  # T.
    observation: Arrays
    action: Arrays
    reward: np.ndarray | None
    terminated: bool = False  # Neither flag is set where the source does not say why the episode ended.
    truncated: bool = False
    outputs: Arrays = field(default_factory=dict)
    info: Arrays = field(default_factory=dict)
    reset_info: Any = None
    seed: int | None = None
    interrupted: bool = False
    final_observation: Arrays = field(default_factory=dict)  # One row, if the source keeps it apart from the others.

    def add_infos(self, arrays: Arrays, findings: Findings) -> None:
        """Sort the episode's other arrays into `info` and `reset_info`.

        One with T + 1 rows starts with the reset's. One with neither T nor T + 1 belongs to the reset as a whole.
        """
        at_reset = {}
        for keys, data in arrays.items():
            if row_count(data) == self.length:
                self.info[keys] = data
            elif row_count(data) == self.length + 1:
                at_reset[keys], self.info[keys] = data[0], span(data, 1, self.length + 1)
            else:
                at_reset |= whole_arrays({keys: data}, findings)
        self.reset_info = nested(at_reset)

    def set_end_flag(self, flag: str, name: str, parts: Arrays) -> None:
        """Set `terminated` or `truncated` from the source's array `name`, which has a flag for each step."""
        flags = end_flags(name, parts, self.length)
        setattr(self, flag, bool(flags[-1:].any()))
        if flags[:-1].any():
            self.outputs[SOURCE_FLAGS[flag],] = flags


class Provenance(TypedDict, total=False):
    """The keys of a `RunDescription` that a dataset can supply."""

    env: str | None
    env_kwargs: dict[str, Any]
    wrappers: list[WrapperDescription]
    spaces: dict[str, AgentSpaces]
    policy: str | None
    fps: float | None
    labels: dict[str, list[str]]
    source: dict[str, Any]  # "format", "path", and whatever the format's writer needs for a round trip.


class SourceDataset(NamedTuple):
    """An open dataset, ready to be stored as a run."""

    name: str  # The run's default name.
    provenance: Provenance
    constants: dict[str, Any]
    episode_count: int  # Without interrupted episodes.
    episodes: Iterator[SourceEpisode]


def check_has_data(path: Path) -> None:
    """Raise an `Error` if a file is empty, or is a placeholder that Git LFS left."""
    with path.open("rb") as file:
        start = file.read(len(_GIT_LFS_HEADER))
    if start == _GIT_LFS_HEADER:
        raise Error(f"{path} is only a Git LFS pointer to the data. Fetch it with `git lfs pull`.")
    if not start:
        raise Error(f"{path} is empty. Copy or download it again.")


@contextlib.contextmanager
def naming_damage(path: Path, errors: type[Exception] | tuple[type[Exception], ...]) -> Iterator[None]:
    """Turn the errors that a library raises for a damaged file into a `ValueError` that names the file."""
    try:
        yield
    except PermissionError:
        raise
    except errors as error:
        raise ValueError(f"{path} is cut short or damaged ({error})") from None


def read_json(path: Path) -> Any:
    """The contents of one of a dataset's JSON files."""
    check_has_data(path)
    with naming_damage(path, ValueError):
        return json.loads(path.read_bytes())


class Rows:
    """An array that is read only as it is sliced. `read` gives the rows from a start to a stop."""

    def __init__(self, shape: tuple[int, ...], read: Callable[[int, int], Any]) -> None:
        self.shape, self._read = shape, read

    def __getitem__(self, rows: slice) -> Any:
        start, stop, _ = rows.indices(self.shape[0])
        return self._read(start, stop)


def span(data: Any, start: int, stop: int) -> Rows:
    """Some rows of an array. Nothing is read yet, so that an episode is never loaded whole."""
    return Rows((stop - start, *data.shape[1:]), lambda low, high: data[start + low : start + high])


def joined(members: dict[str, Arrays]) -> Arrays:
    """Several columns as the fields of one."""
    return {(name, *keys): data for name, parts in members.items() for keys, data in parts.items()}


def path_of(*keys: Any) -> str:
    return "/".join(map(str, keys))


def row_count(data: Any) -> int | None:
    """The rows of an array, or None for a single value."""
    return data.shape[0] if data.shape else None


def as_rewards(values: Any) -> np.ndarray:
    """Rewards with the shape [T] if they are stored as [T, 1]. Vectors stay as they are."""
    rewards = np.asarray(values)
    return rewards[:, 0] if rewards.shape[1:] == (1,) else rewards


def check_rows(name: str, parts: Arrays, count: int, why: str) -> None:
    """Raise a `ValueError` unless every array has `count` rows. `why` explains that count in the message."""
    for keys, data in parts.items():
        if row_count(data) != count:
            found = f"{data.shape[0]:,} rows" if data.shape else "no rows"
            raise ValueError(f"{path_of(name, *keys)} has {found}, and should have {count:,}: {why}")


def step_count(name: str, actions: Arrays) -> int:
    """An episode's steps: the rows of its actions, whose arrays must agree."""
    length = row_count(next(iter(actions.values()))) or 0
    check_rows(name, actions, length, "as the other actions have")
    return length


def end_flags(name: str, parts: Arrays, count: int) -> np.ndarray:
    """Terminal or timeout flags as booleans [count]. Datasets also store them as numbers, and with shape [count, 1]."""
    check_rows(name, parts, count, "one for each step")
    values = parts[()][:]
    if values.dtype.kind not in "biuf" or values.size != count or not ((values == 0) | (values == 1)).all():
        raise ValueError(f"{name} must hold a 0 or a 1 for each step")
    return values.ravel().astype(bool)


def whole_arrays(arrays: Arrays, findings: Findings) -> dict[Keys, Any]:
    """Arrays that have no row for each step, read whole. A large one is left out."""
    values = {}
    for keys, data in arrays.items():
        if data.shape is not None and math.prod(data.shape) <= _MAX_WHOLE_VALUES:
            values[keys] = data[()]
        else:
            findings.add("left out, as large arrays with no row for each step: {}.", path_of(*keys))
    return values


def as_seed(value: Any) -> int | None:
    """A stated seed, which may be in a list of one, or None if it is not one whole number."""
    if isinstance(value, list | np.ndarray) and np.size(value) == 1:
        value = np.ravel(value)[0]
    is_whole = isinstance(value, int | np.integer) and not isinstance(value, bool)
    return int(value) if is_whole and 0 <= int(value) <= MAX_SEED else None
