"""The records in which a format's reader passes a dataset to the import, and helpers for building them."""

import contextlib
import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple, TypedDict

import numpy as np

from ...schema.errors import Error
from ...schema.read.video import Clip, VideoRow
from ...schema.records import AgentSpaces, WrapperDescription
from .fields import Keys, nested
from .findings import Findings

# `terminated` and `truncated` describe only an episode's last step. If a dataset sets one on an earlier step, its
# flags for all steps are kept as outputs with these names.
SOURCE_FLAGS = {"terminated": "source_terminated", "truncated": "source_truncated"}

_GIT_LFS_HEADER = b"version https://git-lfs"

# The arrays of one nested column, by their keys inside it. Each has a `shape` and can be sliced, like an h5py dataset.
# A slice is an array, which may be masked where rows are absent, or a list of rows.
Arrays = dict[Keys, Any]


class SourceEpisode(NamedTuple):
    """One episode of T steps. A column is an array as in `Arrays`, a dict or tuple of columns, or None if absent.

    Each array has T rows, and is read once, in order. One of `observation` may have the final observation too.
    """

    length: int  # T.
    observation: Any
    action: Any
    reward: np.ndarray | None
    terminated: bool = False  # Neither flag is set where the source does not say why the episode ended.
    truncated: bool = False
    outputs: dict[str, Any] | None = None
    info: Any = None
    reset_info: Any = None
    seed: int | None = None
    interrupted: bool = False
    final_observation: Any = None  # A column of one row, if the source keeps it apart from the others.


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
    findings: Findings  # Shown once the import has succeeded, so `episodes` may add to them.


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


class Span:
    """Rows `start` to `stop` of an array, which are read only when they are sliced."""

    def __init__(self, data: Any, start: int, stop: int) -> None:
        self._data, self._start = data, start
        self.shape = (stop - start, *data.shape[1:])

    def __getitem__(self, rows: slice) -> Any:
        start, stop, _ = rows.indices(self.shape[0])
        return self._data[self._start + start : self._start + stop]


class Packets:
    """A camera's pictures that are stored undecoded."""

    def __init__(self, clip: Clip) -> None:
        self._rows = clip.rows()
        self.shape = (len(self._rows), max(len(row.data) for row in self._rows))

    def __getitem__(self, rows: slice) -> list[VideoRow]:
        return self._rows[rows]


def lazy_column(parts: Arrays, start: int, stop: int) -> Any:
    """Some rows of a nested column. Nothing is read yet, so that an episode is never loaded whole."""
    return nested({keys: Span(data, start, stop) for keys, data in parts.items()})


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
            raise ValueError(f"{'/'.join(map(str, (name, *keys)))} has {found}, and should have {count:,}: {why}")


def end_flags(name: str, values: np.ndarray) -> np.ndarray:
    """Terminal or timeout flags as booleans [T]. Datasets also store them as numbers, and with shape [T, 1]."""
    if values.dtype.kind not in "biuf" or values.size != len(values) or not ((values == 0) | (values == 1)).all():
        raise ValueError(f"{name} must hold a 0 or a 1 for each step")
    return values.ravel().astype(bool)


def last_flags(per_step: Mapping[Any, np.ndarray]) -> tuple[bool, bool, dict[str, np.ndarray]]:
    """`terminated` and `truncated` on an episode's last step, and as outputs the flags that are set earlier too."""
    terminated, truncated = (flag in per_step and bool(per_step[flag][-1:].any()) for flag in SOURCE_FLAGS)
    return terminated, truncated, {SOURCE_FLAGS[flag]: rows for flag, rows in per_step.items() if rows[:-1].any()}
