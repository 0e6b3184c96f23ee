"""What to draw: a column, an array or a function of the episode, as numbers with a row for each step."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..schema.episode import Episode
from ..schema.errors import Error
from ..schema.terminal import printable

Column = str | Callable[[Episode], Any] | np.ndarray | Sequence[Any]

# The outputs whose last axis is the choices.
CHOICE_COLUMNS = ("probs", "q_values", "logits", "action_mask")


def check_episode(episode: Any) -> None:
    if not isinstance(episode, Episode):
        raise Error(f"expected one episode, such as run[0] or db.episodes(...)[0], not {episode!r:.80}.")


def caption(episode: Episode) -> str:
    agent = f", {episode._agent}" if episode._agent else ""
    return printable(f"{episode.run.name}, episode {episode.index}{agent}")


def name_of(column: Column) -> str:
    name = column if isinstance(column, str) else getattr(column, "__name__", "")
    return "" if name == "<lambda>" else name


def meaning_of(column: Column) -> str:
    """The output that a column stands for: "probs" for "derived.new.probs" too."""
    if not isinstance(column, str):
        return ""
    return column.split(".", 2)[-1] if column.startswith("derived.") else column


def numeric(values: Any, column: Column) -> np.ndarray:
    name = repr(name_of(column) or "the array")
    if isinstance(values, dict | tuple) and isinstance(column, str):
        keys = values if isinstance(values, dict) else range(len(values))
        fields = ", ".join(repr(f"{column}.{key}") for key in keys) or "it has none"
        raise Error(f"{name} is made of fields. Draw one of them: {fields}.")
    try:
        array = np.asanyarray(values)
    except ValueError:
        array = np.empty(0, object)
    if array.dtype.kind not in "biuf" or not array.ndim or not np.prod(array.shape[1:]):
        raise Error(f"{name} cannot be drawn: it must hold numbers, in the same shape at every step.")
    return array


def fetch(episode: Episode, column: Column) -> np.ndarray:
    """All the rows, of which there are T or T + 1."""
    found = episode[column] if isinstance(column, str) else column(episode) if callable(column) else column
    values = numeric(found, column)
    if len(values) not in (len(episode), len(episode) + 1) and name_of(column) != "frame":
        name = name_of(column) or "the array"
        raise Error(f"{name} has {len(values):,} rows, but the episode has {len(episode):,} steps.")
    if not len(values):
        raise Error(f"{caption(episode)} has no steps to draw.")
    return values


def with_gaps(values: np.ndarray) -> NDArray[np.floating]:
    """Floats, with NaN where a value is absent."""
    return np.ma.filled(values.astype(np.promote_types(values.dtype, np.float32)), np.nan)


class Grid(NamedTuple):
    """Values [steps, rows] with a label for each row. Every `group` rows are one set of choices."""

    values: NDArray[np.floating]
    labels: list[str]
    group: int
    chosen: NDArray[np.bool_] | None


def grid(episode: Episode, column: Column, labels: Sequence[str] | None, chosen: Column | bool | None = False) -> Grid:
    values = with_gaps(fetch(episode, column))
    shape = values.shape[1:] or (1,)
    names = _labels(episode, column, labels, shape[-1], values.ndim == 1)
    names = [
        " ".join([*([str(list(outer))] if outer else []), name]) for outer in np.ndindex(shape[:-1]) for name in names
    ]
    marks = None if chosen is False else _chosen(episode, column, chosen, (len(values), *shape))
    return Grid(values.reshape(len(values), -1), names, shape[-1], marks)


def _labels(episode: Episode, column: Column, given: Sequence[str] | None, count: int, scalar: bool) -> list[str]:
    if given is not None:
        if isinstance(given, str) or len(given) != count:
            raise Error(f"labels must be a list of {count} names, one for each row, not {given!r:.80}.")
        return [printable(str(label)) for label in given]
    stored = episode.run.labels
    alike = CHOICE_COLUMNS if meaning_of(column) in CHOICE_COLUMNS else ()
    for name in (name_of(column), *alike) if isinstance(column, str) else ():
        if len(stored.get(name, ())) == count:
            return [printable(label) for label in stored[name]]
    if scalar:
        return [""]
    start = _action_space(episode).get("start", 0) if alike and _action_space(episode).get("n") == count else 0
    return [str(start + row) for row in range(count)]


def _action_space(episode: Episode) -> dict[str, Any]:
    return episode.run.provenance["spaces"].get(episode.agents[0], {}).get("action", {})


def _chosen(episode: Episode, column: Column, given: Column | bool | None, shape: tuple[int, ...]) -> Any:
    """Which row of each group was chosen on each step, or None where that is not known for certain."""
    asked = given is not None
    if given is None or isinstance(given, bool):
        if not asked and meaning_of(column) not in CHOICE_COLUMNS:
            return None
        space = _action_space(episode)
        picks = episode["choice" if "choice" in episode else "action"]
        if "choice" not in episode and space and isinstance(picks, np.ndarray):
            indexes = np.max(space.get("nvec", space.get("n", 0))) == shape[-1] or space["type"] == "MultiBinary"
            picks = picks - np.asarray(space.get("start", 0)) if indexes else None
    else:
        picks = fetch(episode, given)
    if isinstance(picks, np.ndarray) and picks.dtype.kind in "biu" and len(picks) == shape[0]:
        picks = np.ma.filled(picks.astype(np.int64), -1)
        picks = picks.reshape(shape[:-1]) if picks.size == np.prod(shape[:-1]) else picks
        heads = len(shape) - 1 - picks.ndim  # One choice is marked for every head.
        if heads >= 0 and picks.shape[1:] == shape[1 + heads : -1] and picks.max() < shape[-1]:
            picks = picks.reshape(len(picks), *(1,) * heads, *picks.shape[1:], 1)
            return np.broadcast_to(picks == np.arange(shape[-1]), shape).reshape(shape[0], -1)
    if asked:
        raise Error(f"chosen must give, for each of the {shape[0]:,} steps, a row's index from 0 to {shape[-1] - 1}.")
    return None
