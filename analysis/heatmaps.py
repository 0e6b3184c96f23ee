"""A column over time: choices down, steps across."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.colors import Normalize
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from ..schema.episode import Episode
from ..schema.errors import Error
from ..schema.terminal import printable
from . import figures, series
from .output import PathLike, destination, file_stem
from .series import Column, Grid

_MOST_ROWS = 4096
_LABEL_POINTS = 11  # The height that a row needs for a label of its own.
_DOT_POINTS = 3.5  # The width that a step needs for a dot of its own.


class Scale(NamedTuple):
    colours: ScalarMappable
    label: str
    extend: str


def heatmap(
    episode: Episode,
    path: PathLike | None = None,
    *,
    column: Column = "probs",
    labels: Sequence[str] | None = None,
    vmin: float | None = None,
    vmax: float | None = None,
    cmap: Any = None,
    chosen: Column | bool | None = None,
    ax: Axes | None = None,
    overwrite: bool = False,
) -> Figure:
    """Draw a column over the steps of an episode, and save it if given a path (.png, .pdf, .svg, .jpg).

    `column` is a name, an array with a row for each step, or a function of the episode that returns one.
    Probabilities are drawn in Blues from 0 to 1, and other values over their own range. The chosen row is
    marked on `probs`, `logits` and `q_values`; `chosen` may be True, False, or a column of row indices.
    Where steps outnumber pixels, each column shows the mean of several, and the axis says how many.
    """
    series.check_episode(episode)
    name = f"{file_stem(episode)}.png"
    target = None if path is None else destination(path, figures.FIGURE_ENDINGS, overwrite, name)
    grid = heatmap_grid(episode, column, labels, chosen)
    scale = scale_for(grid, column, vmin, vmax, cmap)
    if ax is None:
        ax = figures.new_figure(8, min(10, 1.9 + 0.22 * len(grid.labels)), figures.SAVED_DPI).add_subplot()
    figure = ax.get_figure(root=True)
    assert figure is not None
    room = int(ax.bbox.width / figure.dpi * 7)  # Letters of a title that fit in half the width.
    totals = f"{len(episode):,} step{'s' * (len(episode) != 1)}, return {figures.amount(episode.total_reward)}"
    ax.set_title(figures.shortened(series.caption(episode), max(room, 16)), loc="left", size=10, parse_math=False)
    ax.set_title(totals, loc="right", size=10)
    add_colour_bar(ax, scale)
    draw_heatmap(ax, grid, scale)
    if target is not None:
        figures.save(figure, target)
    return figure


def heatmap_grid(episode: Episode, column: Column, labels: Sequence[str] | None, chosen: Column | bool | None) -> Grid:
    if isinstance(column, str) and np.size(series.numeric(episode.read(column, 0, 1), column)) > _MOST_ROWS:
        raise Error(f"{column!r} has over {_MOST_ROWS:,} values a step, too many for a heatmap. Draw it as a picture.")
    return series.grid(episode, column, labels, chosen)


def scale_for(grid: Grid, column: Column, vmin: float | None, vmax: float | None, cmap: Any) -> Scale:
    finite = grid.values[np.isfinite(grid.values)]
    least, most = (float(finite.min()), float(finite.max())) if finite.size else (0.0, 1.0)
    probabilities = series.meaning_of(column) == "probs"
    fractions = probabilities or (least >= 0 and most <= 1 and series.meaning_of(column) not in ("q_values", "logits"))
    low, high = (0.0, 1.0) if fractions else (least, most) if least < most else (least - 0.5, most + 0.5)
    low, high = low if vmin is None else vmin, high if vmax is None else vmax
    if not low < high:
        raise Error(f"vmin must be below vmax, and they are {low:g} and {high:g}.")
    slack = (high - low) * 1e-6
    extend = [["neither", "max"], ["min", "both"]][least < low - slack][most > high + slack]
    colours = figures.colour_map(("Blues" if fractions else "viridis") if cmap is None else cmap)
    label = "probability" if probabilities else printable(series.name_of(column))
    return Scale(ScalarMappable(Normalize(low, high), colours), label, extend)


def add_colour_bar(ax: Axes, scale: Scale, pad: float = 0.02, fraction: float = 0.15) -> None:
    assert ax.figure is not None
    bar = ax.figure.colorbar(scale.colours, ax=ax, pad=pad, fraction=fraction, aspect=25, extend=scale.extend)
    bar.set_label(scale.label, parse_math=False)


def draw_heatmap(ax: Axes, grid: Grid, scale: Scale) -> tuple[int, list[Artist]]:
    """Draw into axes. Returns how many steps each column covers, and the artists that show the data."""
    steps, rows = grid.values.shape
    figure = ax.get_figure(root=True)
    assert figure is not None
    ax.set_ylim(rows - 0.5, -0.5)
    figures.time_axis(ax, steps)
    _label_rows(ax, grid, figure.dpi)
    figure.draw_without_rendering()  # The size of the axes decides what fits in them.
    _label_rows(ax, grid, figure.dpi)

    # Never more columns than pixels: one that fell between two would vanish without trace.
    span = math.ceil(steps / max(1, ax.bbox.width * 0.95))
    image = _means(np.clip(grid.values, -np.finfo(np.float32).max, np.finfo(np.float32).max), span)
    extent = (-0.5, len(image) * span - 0.5, rows - 0.5, -0.5)
    colours: Any = scale.colours
    data: list[Artist] = [
        ax.imshow(image.T, colours.cmap, colours.norm, aspect="auto", interpolation="nearest", extent=extent)
    ]
    figures.time_axis(ax, steps, "step" if span == 1 else f"step (means of {span:,})")
    for edge in range(grid.group, rows, grid.group) if grid.group > 1 else ():
        ax.axhline(edge - 0.5, color="black", linewidth=0.8)
    if grid.chosen is not None:
        data += _mark_chosen(ax, grid.chosen, span, figure.dpi)
    return span, data


def _means(values: np.ndarray, span: int) -> np.ndarray:
    """The mean of each `span` rows, over the values that are present."""
    starts = np.arange(0, len(values), span)
    present = ~np.isnan(values)
    with np.errstate(invalid="ignore"):
        sums = np.add.reduceat(np.where(present, values, 0), starts, dtype=np.float64)
        return sums / np.add.reduceat(present, starts, dtype=np.int64)


def _label_rows(ax: Axes, grid: Grid, dpi: float) -> None:
    rows = len(grid.labels)
    every = math.ceil(rows / max(1.0, ax.bbox.height / dpi * 72 / _LABEL_POINTS))
    shown = range(0, rows, every)
    ax.set_yticks(shown, [figures.shortened(grid.labels[row], 28) for row in shown], size=9, parse_math=False)
    ax.tick_params(axis="y", length=2)


def _mark_chosen(ax: Axes, chosen: np.ndarray, span: int, dpi: float) -> list[Artist]:
    """A dot on each step, or where dots would touch, a band as thick as the share of steps that chose the row."""
    steps, rows = chosen.shape
    width, height = ax.bbox.width / dpi * 72 / steps, ax.bbox.height / dpi * 72 / rows
    marks: list[Artist] = []
    if width >= _DOT_POINTS:
        size = min(6.0, 0.75 * width, 0.75 * height)
        style: dict[str, Any] = {
            "marker": "o",
            "linestyle": "",
            "markeredgecolor": "white",
            "markeredgewidth": size / 8,
        }
        marks += ax.plot(*np.nonzero(chosen), color=figures.ACCENT, markersize=size, **style)
        key, text = Line2D([], [], color=figures.ACCENT, markersize=6, **style), "chosen"
    else:
        shares = _means(chosen.astype(np.float32), span) * min(0.2, 2.5 / height)
        edges = np.arange(len(shares) + 1) * span - 0.5
        for row in np.flatnonzero(shares.any(axis=0)):
            band = ax.stairs(row + shares[:, row], edges, baseline=row - shares[:, row], fill=True)
            band.set(color=figures.ACCENT, linewidth=0, snap=False)
            marks.append(band)
        key, text = (
            Line2D([], [], color=figures.ACCENT, linewidth=4),
            "chosen" if span == 1 else "share chosen",
        )
    below = -20 / (height * rows)  # Level with the axis label.
    legend = ax.legend(
        [key], [text], loc="upper right", bbox_to_anchor=(1, below), frameon=False, fontsize=9,
        borderaxespad=0, borderpad=0.1, handlelength=1, handletextpad=0.5,
    )  # fmt: skip
    legend.set_in_layout(False)
    return marks
