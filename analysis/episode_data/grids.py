"""Turns a column into the labelled rows of a heatmap or a line chart, over the environment's steps."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ...schema.episode import Episode
from ...schema.errors import Error
from ...schema.runtime.terminal import printable
from . import clips, policy_outputs, series
from .series import CHOICE_COLUMNS, Column, Selection

_MAX_ROWS = 4096
_SUM_TOLERANCE = 1e-3  # How far past 1 float16 fractions may sum.


class Grid(NamedTuple):
    """A column's values for a chart, and what was chosen or illegal. Every array is [steps, rows].

    `groups` has the name and the number of rows of each block of rows, such as a head or an action dimension.
    A value is NaN where it is missing, where its choice is illegal, and where its agent is not acting.
    """

    values: NDArray[np.floating]
    labels: list[str]
    groups: list[tuple[str, int]]
    chosen: NDArray[np.bool_]
    illegal: NDArray[np.bool_]
    acting: NDArray[np.bool_]
    start: int  # The environment's step at the first of the arrays' steps.

    def full_labels(self) -> list[str]:
        """Each row's label, after the name of its group."""
        names = [name for name, size in self.groups for _ in range(size)]
        return [f"{name} {label}".strip() for name, label in zip(names, self.labels, strict=True)]


class _AxisNames(NamedTuple):
    """The names for one axis of a step: of the mean over it, and of each entry along it."""

    mean: str
    entries: list[str]

    def selected(self, part: int | str) -> list[str]:
        if isinstance(part, int):
            return [self.entries[part]]
        return self.entries if part == ":" else [self.mean]


def build_grid(
    episode: Episode,
    column: Column,
    labels: Sequence[str] | None = None,
    chosen: Column | bool | None = False,
    remainder: bool = False,
    clip: range | None = None,
) -> Grid:
    """Build a column's grid over the steps of `clip`. The options are those of `heatmap`."""
    source: Column = column
    selection: Selection = ()
    if isinstance(column, str):
        if series.read_rows(episode, column, 0, 1).size > _MAX_ROWS:
            raise Error(f"{column!r} has over {_MAX_ROWS:,} values a step, too many to chart. Draw it as a picture.")
        source, selection = series.parse_column(episode, column)
    stored = series.rows_of(episode, source)
    timeline = clips.Timeline(episode, len(stored))
    shown = timeline.rows_in(clip)
    rows = slice(shown.start, shown.stop)
    values = series.masked_to_nan(stored[rows])
    names = _default_labels(episode, source, values.shape[1:])
    if remainder:
        values, names = _with_remainder(values, column), [*names, "remainder"]
    elif values.ndim == 1:
        values = values[:, None]
    choices = chosen is True or series.base_name(column) in CHOICE_COLUMNS
    marks = _chosen_flags(episode, source, chosen, values.shape, rows) if choices or chosen is not None else None
    illegal = None
    has_mask = "action_mask" in episode and series.base_name(source) != "action_mask"
    if choices and has_mask and len(stored) == len(episode):
        mask = episode.read("action_mask", rows.start, rows.stop)
        illegal = policy_outputs.illegal_in(mask, episode, source, values.shape)

    axes = [*_outer_axis_names(episode, values.shape[1:-1], choices), _AxisNames("mean", names)]
    values = series.select(values, selection, column)
    *outer, names = (axis.selected(selection[i] if i < len(selection) else ":") for i, axis in enumerate(axes))
    if labels is not None:
        names = _check_labels(labels, names, remainder)
    groups = [(", ".join(parts), len(names)) for parts in itertools.product(*outer)]

    values = values.reshape(len(values), -1)
    marks, illegal = (_select_flags(flags, selection, column, values.shape) for flags in (marks, illegal))
    values[illegal] = np.nan
    steps = range(timeline.end) if clip is None else range(clip.start, min(clip.stop, timeline.end))
    positions = timeline.steps[rows] - steps.start
    marks, illegal, acting = (
        _spread(flags, positions, len(steps), False) for flags in (marks, illegal, np.broadcast_to(True, values.shape))
    )
    values = _spread(values, positions, len(steps), np.nan)
    return Grid(values, names * len(groups), groups, marks, illegal, acting, steps.start)


def stack_grids(grids: dict[str, Grid]) -> Grid:
    """Join the grids of several agents, one under another. The keys are the agents' names."""
    groups = [
        (printable(f"{agent}, {name}" if name else agent), size)
        for agent, one in grids.items()
        for name, size in one.groups
    ]
    values, chosen, illegal, acting = (
        np.hstack([getattr(one, field) for one in grids.values()])
        for field in ("values", "chosen", "illegal", "acting")
    )
    labels = [label for one in grids.values() for label in one.labels]
    return Grid(values, labels, groups, chosen, illegal, acting, next(iter(grids.values())).start)


def _spread(rows: np.ndarray, positions: np.ndarray, count: int, blank: float | bool) -> np.ndarray:
    """Put an agent's rows at their positions among `count` steps of the environment. The other steps are `blank`."""
    inside = (positions >= 0) & (positions < count)
    if len(rows) == count and inside.all():
        return rows
    full = np.full((count, rows.shape[1]), blank, rows.dtype)
    full[positions[inside]] = rows[inside]
    return full


def _select_flags(flags: np.ndarray | None, selection: Selection, column: Column, shape: tuple[int, ...]) -> np.ndarray:
    """Apply a selection to boolean flags. A mean over heads is flagged only where every head is."""
    if flags is None:
        return np.broadcast_to(False, shape)
    return series.select(flags, selection, column).reshape(shape) == 1


def _with_remainder(values: np.ndarray, column: Column) -> np.ndarray:
    """Append 1 minus the sum along the last axis."""
    values = values[:, None] if values.ndim == 1 else values
    rest = 1 - values.sum(axis=-1, keepdims=True, dtype=np.float64)
    if (values < 0).any() or (rest < -_SUM_TOLERANCE).any():
        name = series.name_in_errors(column)
        raise Error(f"{name} has no remainder: that needs fractions that are not negative and sum to at most 1.")
    return np.concatenate([values, rest.clip(0).astype(values.dtype)], axis=-1)


def _check_labels(given: Sequence[str], names: list[str], remainder: bool) -> list[str]:
    """The user's labels, checked against the default `names`. The remainder's label may be left out."""
    count = len(names)
    if isinstance(given, str) or not hasattr(given, "__len__") or len(given) not in (count, count - remainder):
        raise Error(f"labels must be a list of {count} names, one for each row, not {given!r:.80}.")
    return [printable(str(label)) for label in given] + names[len(given) :]


def _default_labels(episode: Episode, column: Column, shape: tuple[int, ...]) -> list[str]:
    """Labels for the last axis: the run's for this column, or those of a column with the same rows, or numbers."""
    count = shape[-1] if shape else 1
    meaning = series.base_name(column)
    related = next((group for group in (CHOICE_COLUMNS, ("mean", "std", "action")) if meaning in group), ())
    fallbacks, choices = [meaning, *related], meaning in CHOICE_COLUMNS
    by_action = choices and _indexed_by_action(episode, column)
    if choices and _has_other_action_table(episode, column):
        fallbacks = []
    elif choices and policy_outputs.uses_action_table(episode):
        # The labels of choices are in the action table's order.
        fallbacks = ["action_mask", "action"] if by_action else [name for name in fallbacks if name != "action_mask"]
    stored = episode.run.labels
    candidates = [column, *fallbacks] if isinstance(column, str) else []
    for name in candidates:
        if len(stored.get(name, ())) == count:
            return [printable(label) for label in stored[name]]
    if not shape:
        return [""]
    space = policy_outputs.action_space(episode)
    start = space.get("start", 0) if by_action and space.get("n") == count else 0
    assert isinstance(start, int)  # Only a Discrete space has a single `n` and a `start`.
    return [str(start + row) for row in range(count)]


def _indexed_by_action(episode: Episode, column: Column) -> bool:
    """Whether a column's last axis is indexed by the environment's actions, and not by an action table's entries."""
    if series.base_name(column) != "action_mask" and policy_outputs.sibling_column(column, "choice") in episode:
        return False
    return "choice" not in episode or policy_outputs.uses_action_table(episode)


def _has_other_action_table(episode: Episode, column: Column) -> bool:
    """Whether a derived column's policy has an action table that differs from the run's."""
    own, runs = (policy_outputs.policy_facts(episode, one).get("action_table") for one in (column, None))
    return own is not None and own != runs


def _outer_axis_names(episode: Episode, shape: tuple[int, ...], choices: bool) -> list[_AxisNames]:
    """Names for the axes of a step before the last.

    An axis that the action has too is its dimensions ("dim"), and one more before that is an ensemble's heads ("head").
    """
    words = [""] * len(shape)
    if choices and shape and "action" in episode:
        first_choice = episode.read("choice" if "choice" in episode else "action", 0, 1)
        dimensions = first_choice.shape[1:] if isinstance(first_choice, np.ndarray) else None
        if dimensions == shape[-1:] and len(shape) <= 2:
            words = ["head", "dim"][-len(shape) :]
        elif dimensions == () and len(shape) == 1:
            words = ["head"]
    return [
        _AxisNames(f"mean of {word}s" if word else "mean", [f"{word} {i}" if word else f"[{i}]" for i in range(size)])
        for word, size in zip(words, shape, strict=True)
    ]


def _chosen_flags(
    episode: Episode, column: Column, given: Column | bool | None, shape: tuple[int, ...], rows: slice
) -> np.ndarray | None:
    """Which row of each group was chosen on each of these `rows`, or None where that is not known for certain."""
    if given is False:
        return None
    if given is None or given is True:
        space = policy_outputs.action_space(episode)
        by_choice = "choice" in episode and not _indexed_by_action(episode, column)
        indices = episode.read("choice" if by_choice else "action", rows.start, rows.stop)
        if _has_other_action_table(episode, column):
            indices = None
        elif not by_choice and space and isinstance(indices, np.ndarray):
            count = 2 if space["type"] == "MultiBinary" else np.max(space.get("nvec", space.get("n", 0)))
            indices = indices - np.asarray(space.get("start", 0)) if count == shape[-1] else None
    else:
        indices = series.rows_of(episode, given)[rows]
    if isinstance(indices, np.ndarray) and indices.dtype.kind in "biu" and len(indices) == shape[0]:
        in_range = np.ma.filled((indices >= 0) & (indices < shape[-1]), True).all()
        indices = np.ma.filled(indices.astype(np.int64), -1)
        indices = indices.reshape(shape[:-1]) if indices.size == np.prod(shape[:-1]) else indices
        heads = len(shape) - 1 - indices.ndim  # All heads mark the same choice.
        if in_range and heads >= 0 and indices.shape[1:] == shape[1 + heads : -1]:
            indices = indices.reshape(len(indices), *(1,) * heads, *indices.shape[1:], 1)
            return np.broadcast_to(indices == np.arange(shape[-1]), shape)
    if given is not None:
        raise Error(f"chosen must give, for each of the {shape[0]:,} steps, a row's index from 0 to {shape[-1] - 1}.")
    return None
