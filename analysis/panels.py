"""What a video can show side by side."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np

from ..schema.description import whole_number
from ..schema.episode import Episode
from ..schema.errors import Error
from ..schema.layout import is_wide
from . import series
from .series import CHOICE_COLUMNS, Column

_MOST_LINES = 8
_LARGEST_SIDE = 4096


@dataclass(frozen=True, eq=False)
class _Panel:
    column: Column
    _: KW_ONLY
    title: str | None = None
    size: tuple[int, int] | None = None
    vmin: float | None = None
    vmax: float | None = None

    def __post_init__(self) -> None:
        if self.size is not None:
            if not isinstance(self.size, tuple | list) or len(self.size) != 2:
                raise Error(f"size must be (width, height) in pixels, not {self.size!r}.")
            for side in self.size:
                whole_number("each side of size", side, 1 if isinstance(self, Picture) else 120, _LARGEST_SIDE)


@dataclass(frozen=True, eq=False)
class Picture(_Panel):
    """An image for each step, such as "frame" or "observation".

    With `size`, (width, height), it is scaled to fit and padded, never stretched. `layout` names the axes
    of one step where their sizes leave doubt: "hw", "hwc", "chw", or with "s" in front for a stack of
    frames, of which the last is shown. `vmin` and `vmax` are the values for black and white, and `cmap`
    colours a grey image.
    """

    _: KW_ONLY
    layout: str | None = None
    cmap: Any = None


@dataclass(frozen=True, eq=False)
class Heatmap(_Panel):
    """A heatmap that grows with the episode, beside the current step alone. See `heatmap` for the options."""

    column: Column = "probs"
    _: KW_ONLY
    labels: Sequence[str] | None = None
    cmap: Any = None
    chosen: Column | bool | None = None


@dataclass(frozen=True, eq=False)
class Line(_Panel):
    """A line for each value of a column, growing with the episode. `vmin` and `vmax` bound the axis."""

    _: KW_ONLY
    labels: Sequence[str] | None = None


Panel = Picture | Heatmap | Line


def panels_for(episode: Episode, wanted: Any) -> list[Panel]:
    if wanted is None:
        wanted = _default_columns(episode)
    elif not isinstance(wanted, list | tuple):
        wanted = [wanted]
    if not wanted:
        raise Error("panels is empty. Name at least one, such as 'frame'.")
    return [panel if isinstance(panel, Picture | Heatmap | Line) else _by_shape(episode, panel) for panel in wanted]


def _default_columns(episode: Episode) -> list[str]:
    pictures = ["frame"] if "frame" in episode else []
    if len(episode.agents) > 1:
        return ["frame"]
    first = episode.read("observation", 0, 1)
    if not pictures and isinstance(first, np.ndarray) and first.ndim > 2 and is_wide(first.shape[1:]):
        pictures = ["observation"]
    decisions = [name for name in ("probs", "q_values", "logits") if name in episode]
    return pictures + decisions[:1] or ["reward"]


def _by_shape(episode: Episode, column: Column) -> Panel:
    if isinstance(column, str):
        shape = series.numeric(episode.read(column, 0, 1), column).shape[1:]
    else:
        shape = series.fetch(episode, column).shape[1:]
    meaning = series.meaning_of(column)
    if meaning in CHOICE_COLUMNS:
        return Heatmap(column)
    if len(shape) > 1 and (
        is_wide(shape) or meaning in ("frame", "mask") or (len(shape) == 3 and meaning == "observation")
    ):
        return Picture(column)
    return Line(column) if len(shape) < 2 and np.prod(shape) <= _MOST_LINES else Heatmap(column)
