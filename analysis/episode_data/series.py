"""Reads a column, an array or a function of an episode as numbers, with a row for each step."""

import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...schema.episode import Episode
from ...schema.errors import Error
from ...schema.read import decode
from ...schema.runtime.terminal import printable

# What to draw: the name of a stored column, a function of the episode, or the values themselves.
Column = str | Callable[[Episode], Any] | np.ndarray | Sequence[Any]
# For each axis of one step: an index, ":" or "mean".
Selection = tuple[int | str, ...]

# The outputs whose last axis has one entry for each discrete action that the policy can choose.
CHOICE_COLUMNS = ("probs", "q_values", "logits", "action_mask")
# The first of these that is stored shows the policy's decision.
DECISION_COLUMNS = ("probs", "q_values", "logits", "mean")
MAX_DEFAULT_LINES = 8  # By default, a column with more values a step is drawn as a heatmap.

_BRACKETS = re.compile(r"(?<=.)\[([^\[\]]*)\]\Z")


def check_episode(episode: object) -> None:
    if not isinstance(episode, Episode):
        raise Error(f"expected one episode, such as run[0] or db.episodes(...)[0], not {episode!r:.80}.")


def as_episode_list(episodes: Episode | Iterable[Episode]) -> list[Episode]:
    """One episode, a run, or the result of `db.episodes`, as a non-empty list of episodes."""
    if isinstance(episodes, Episode):
        return [episodes]
    found: list[Any] = list(episodes) if getattr(episodes, "__iter__", None) else [episodes]
    if not all(isinstance(episode, Episode) for episode in found):
        raise Error(f"expected episodes, such as run[0], a run or db.episodes(...), not {episodes!r:.80}.")
    if not found:
        raise Error("there are no episodes to draw. Check the query that chose them.")
    return found


def caption(episode: Episode) -> str:
    """An episode's title, such as "ppo, episode 3"."""
    agent = f", {episode._agent}" if episode._agent else ""
    return printable(f"{episode.run.name}, episode {episode.index}{agent}")


def column_name(column: Column) -> str:
    """The name of a column or a function, or "" for an array or a lambda."""
    name = column if isinstance(column, str) else getattr(column, "__name__", "")
    return "" if name == "<lambda>" else name


def name_in_errors(column: Column) -> str:
    return column_name(column) or "the array"


def base_name(column: Column) -> str:
    """A column's name without its derived prefix and brackets: "probs" for "derived.new.probs" and "probs[0]"."""
    if not isinstance(column, str):
        return ""
    name = _BRACKETS.sub("", column)
    return name.split(".", 2)[-1] if name.startswith("derived.") else name


def root_name(column: Column) -> str:
    """The `base_name` without its fields: "observation" for "observation.wrist[0]"."""
    return base_name(column).partition(".")[0]


def parse_column(episode: Episode, column: str) -> tuple[str, Selection]:
    """Split a name from the selection in its brackets: "probs[mean, 1]" gives ("probs", ("mean", 1))."""
    found = _BRACKETS.search(column)
    if found is None or column in episode:
        return column, ()
    parts = [part.strip() for part in found[1].split(",")]
    if not all(re.fullmatch("-?[0-9]+|:|mean", part) for part in parts):
        raise Error(f"cannot read {column!r}. The brackets take an index, ':' or 'mean' for each axis of one step.")
    return column[: found.start()], tuple(part if part in (":", "mean") else int(part) for part in parts)


def has_column(episode: Episode, column: str) -> bool:
    return parse_column(episode, column)[0] in episode


def select(values: np.ndarray, selection: Selection, column: Column) -> np.ndarray:
    """Index or average the axes after the first. `column` names the values in an error."""
    shape = values.shape[1:]
    if len(selection) > len(shape) or any(
        isinstance(part, int) and not -size <= part < size for part, size in zip(selection, shape, strict=False)
    ):
        raise Error(f"{column!r} does not fit: the brackets index one step, which has shape {shape}.")
    for axis, part in reversed(list(enumerate(selection, 1))):
        if part != ":":
            values = values.take(part, axis) if isinstance(part, int) else values.mean(axis, dtype=np.float64)
    return values


def is_text(episode: Episode, column: Column) -> bool:
    """Whether a stored column holds text, on any of its rows."""
    if not isinstance(column, str) or (stored := episode._open().find(column)) is None:
        return False
    return any(path == column and leaf.kind == "text" for path, leaf in decode.leaves(column, stored.node))


def check_no_fields(values: Any, column: Column) -> None:
    if isinstance(values, dict | tuple) and isinstance(column, str):
        keys = values if isinstance(values, dict) else range(len(values))
        fields = ", ".join(repr(f"{column}.{key}") for key in keys) or "it has none"
        raise Error(f"{column!r} is made of fields. Draw one of them: {fields}.")


def _as_numeric(values: Any, column: Column) -> np.ndarray:
    """The values as a numeric array with a row for each step, or an error that says why they are not one."""
    check_no_fields(values, column)
    try:
        array = np.asanyarray(values)
    except ValueError:
        array = np.empty(0, object)
    if array.dtype.kind not in "biuf" or not array.ndim or not np.prod(array.shape[1:]):
        raise Error(
            f"{name_in_errors(column)!r} cannot be drawn: it must hold numbers, in the same shape at every step."
        )
    return array


def read_rows(episode: Episode, column: str, start: int | None = None, stop: int | None = None) -> np.ndarray:
    """Load only rows `start` to `stop` of a named column, and apply the selection in its brackets."""
    name, selection = parse_column(episode, column)
    return select(_as_numeric(episode.read(name, start, stop), name), selection, column)


class NamedRows:
    """The rows of a named column, which are read only as they are sliced."""

    def __init__(self, episode: Episode, column: str) -> None:
        self._episode, self._column = episode, column
        name = parse_column(episode, column)[0]
        self._count = int(episode._open_with_column(name).counts(name)[0])

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, rows: slice) -> np.ndarray:
        return read_rows(self._episode, self._column, rows.start, rows.stop)


def rows_of(episode: Episode, column: Column) -> NamedRows | np.ndarray:
    """The rows of a column, an array or a function's result, ready to slice. There must be T or T + 1."""
    if isinstance(column, str):
        rows: NamedRows | np.ndarray = NamedRows(episode, column)
    else:
        rows = _as_numeric(column(episode) if callable(column) else column, column)
    check_row_count(episode, column, len(rows))
    return rows


def check_row_count(episode: Episode, column: Column, count: int) -> None:
    if count not in (len(episode), len(episode) + 1):
        owner = f"agent {episode._agent!r}" if episode._agent else "the episode"
        hint = " For one agent's rows, give the panel agent=." if len(episode.agents) > 1 else ""
        raise Error(f"{name_in_errors(column)} has {count:,} rows, but {owner} has {len(episode):,} steps.{hint}")
    if not count:
        raise Error(f"{caption(episode)} has no steps to draw.")


def masked_to_nan(values: np.ndarray) -> NDArray[np.floating]:
    """The values as floats, with NaN where they are masked."""
    return np.ma.filled(values.astype(np.promote_types(values.dtype, np.float32)), np.nan)
