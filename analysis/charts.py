"""Charts that grow as a video plays.

matplotlib draws each chart twice, empty and full. A picture is then the full chart up to the current
step and the empty one after it, which costs two copies in place of a figure.
"""

import math
from collections.abc import Sequence
from typing import Any

import matplotlib
import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.colors import to_rgb
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from ..schema.episode import Episode
from ..schema.errors import Error
from ..schema.terminal import printable
from . import figures, heatmaps, lettering, series
from .panels import Heatmap, Line

_DEFAULT_SIZE = (600, 400)
_DPI = 100
_MOST_LINES = 20


class _Chart:
    def __init__(self, panel: Heatmap | Line) -> None:
        self.size = (panel.size[0], panel.size[1]) if panel.size else _DEFAULT_SIZE
        self._title = printable(series.name_of(panel.column) if panel.title is None else panel.title)
        self._top = lettering.LINE_HEIGHT
        # A hair more, because matplotlib rounds the size down to whole pixels.
        self._figure: Figure = figures.new_figure(
            (self.size[0] + 0.01) / _DPI, (self.size[1] - self._top + 0.01) / _DPI, _DPI
        )

    def _capture(self, ax: Axes, data: Sequence[Artist]) -> None:
        self._full = self._pixels()
        self._figure.set_layout_engine("none")
        for artist in data:
            artist.set_visible(False)
        self._empty = self._pixels()
        self._rows, self._columns = self._box(ax)
        self._to_pixels = ax.transData.transform

    def _pixels(self) -> np.ndarray:
        canvas: Any = self._figure.canvas
        canvas.draw()
        return np.array(canvas.buffer_rgba())[..., :3].copy()

    def _box(self, ax: Axes, inset: int = 0) -> tuple[slice, slice]:
        left, bottom, right, top = (round(edge) for edge in ax.bbox.extents)
        height = self.size[1] - self._top
        return slice(height - top + inset, height - bottom), slice(left + inset, right)

    def prepare(self, area: np.ndarray) -> None:
        area[self._top :] = self._empty
        room = self._columns.stop - self._columns.start
        lettering.write(area[: self._top], lettering.fitted(self._title, room - self._readout), self._columns.start)

    _readout = 0  # The width that the title leaves free.

    def _reveal(self, plot: np.ndarray, step: float) -> None:
        rows, columns = self._rows, self._columns
        edge = min(max(round(self._to_pixels((step, 0))[0]), columns.start), columns.stop)
        plot[rows, columns.start : edge] = self._full[rows, columns.start : edge]
        plot[rows, edge : columns.stop] = self._empty[rows, edge : columns.stop]


class HeatmapPainter(_Chart):
    """The steps so far, and in a strip beside them the current step alone, readable at any length."""

    def __init__(self, episode: Episode, panel: Heatmap) -> None:
        super().__init__(panel)
        self._grid = grid = heatmaps.heatmap_grid(episode, panel.column, panel.labels, panel.chosen)
        scale = heatmaps.scale_for(grid, panel.column, panel.vmin, panel.vmax, panel.cmap)
        ax, now = self._figure.subplots(1, 2, width_ratios=[16, 1])
        now.set(xticks=[0.5], xticklabels=["now"], yticks=[])
        now.tick_params(length=0, pad=7)
        heatmaps.add_colour_bar(now, scale, pad=0.3, fraction=0.55)
        self._span, data = heatmaps.draw_heatmap(ax, grid, scale)
        self._capture(ax, data)
        self._now = self._box(now, inset=1)
        height, rows = self._now[0].stop - self._now[0].start, len(grid.labels)
        self._row_of_pixel = ((np.arange(height) + 0.5) * rows / height).astype(int)
        self._norm: Any = scale.colours.norm
        self._colours = scale.colours.cmap
        self._dot = _dot(int(min(11, max(3, height / rows * 0.75))), figures.ACCENT)

    def paint(self, area: np.ndarray, t: int) -> None:
        values, chosen = self._grid.values, self._grid.chosen
        t = min(t, len(values) - 1)
        plot = area[self._top :]
        # A column of means appears only once all its steps have been played.
        self._reveal(plot, (t + 1 if t + 1 == len(values) else (t + 1) // self._span * self._span) - 0.5)
        strip = plot[self._now]
        low, high = self._norm.vmin, self._norm.vmax
        colours = self._colours((values[t].astype(np.float64) - low) / (high - low), bytes=True)
        strip[...] = colours[self._row_of_pixel, None, :3]
        for row in () if chosen is None else np.flatnonzero(chosen[t]):
            _stamp(strip, self._dot, strip.shape[1] / 2, (row + 0.5) * len(strip) / values.shape[1])


class LinePainter(_Chart):
    def __init__(self, episode: Episode, panel: Line) -> None:
        super().__init__(panel)
        grid = series.grid(episode, panel.column, panel.labels)
        steps, count = grid.values.shape
        if count > _MOST_LINES:
            raise Error(f"{self._title or 'the array'} has {count:,} values a step, too many for lines. Use a Heatmap.")
        self._values = np.where(np.isfinite(grid.values), grid.values, np.nan)
        ax = self._figure.add_subplot()
        palette = matplotlib.colormaps["tab10" if count <= 10 else "tab20"]
        lines = []
        for i in range(count):
            x, y = _envelope(self._values[:, i], 2 * self.size[0])
            present = np.pad(~np.isnan(y), 1)
            alone = present[1:-1] & ~present[:-2] & ~present[2:]  # No line would show these.
            lines += ax.plot(x, y, color=palette(i), linewidth=1.3, marker=".", markevery=alone.tolist())
        figures.time_axis(ax, steps)
        ax.set_ylim(panel.vmin, panel.vmax)
        ax.grid(color="#e5e5e5")
        ax.spines[["top", "right"]].set_visible(False)
        if np.array_equal(self._values, self._values.round()):
            ax.yaxis.set_major_locator(MaxNLocator("auto", integer=True, min_n_ticks=1))
        if count > 1:
            legend = ax.legend(lines, [" "] * count, loc="upper left", bbox_to_anchor=(1, 1), frameon=False, fontsize=9)
            for text, label in zip(legend.get_texts(), grid.labels, strict=True):
                text.set(text=figures.shortened(label, 18), parse_math=False)
        self._capture(ax, lines)
        self._dots = [_dot(9, palette(i)) for i in range(count)]
        self._readout = min(110, self._columns.stop - self._columns.start) if count == 1 else 0

    def paint(self, area: np.ndarray, t: int) -> None:
        t = min(t, len(self._values) - 1)
        plot = area[self._top :]
        self._reveal(plot, t)
        inside = plot[self._rows, self._columns]
        for value, dot in zip(self._values[t], self._dots, strict=True):
            if not math.isnan(value):
                x, y = self._to_pixels((t, value))
                _stamp(inside, dot, x - self._columns.start, len(plot) - y - self._rows.start)
        if self._readout:
            value, right = self._values[t, 0], self._columns.stop
            lettering.write_readout(
                area[: self._top, right - self._readout : right], "-" if math.isnan(value) else f"{value:.5g}"
            )


def _envelope(values: np.ndarray, most: int) -> tuple[np.ndarray, np.ndarray]:
    """Steps and values to plot: all of them, or the lowest and highest of each stretch, so no spike is lost."""
    span = math.ceil(len(values) / most)
    if span <= 2:
        return np.arange(len(values)), values
    starts = np.arange(0, len(values), span)
    ends = np.minimum(starts + span, len(values)) - 1
    return ends.repeat(2), np.column_stack([np.fmin.reduceat(values, starts), np.fmax.reduceat(values, starts)]).ravel()


def _dot(diameter: int, colour: Any) -> tuple[np.ndarray, np.ndarray]:
    """The colours and the opacity of a smooth dot with a white rim."""
    offsets = np.arange(diameter) - (diameter - 1) / 2
    distance = np.hypot(*np.meshgrid(offsets, offsets))[..., None]
    core = (diameter * 0.4 + 0.5 - distance).clip(0, 1)
    return 255 * (core * np.array(to_rgb(colour)) + 1 - core), (diameter / 2 + 0.5 - distance).clip(0, 1)


def _stamp(area: np.ndarray, dot: tuple[np.ndarray, np.ndarray], x: float, y: float) -> None:
    colours, opacity = dot
    size = len(colours)
    if -size < x < area.shape[1] + size and -size < y < len(area) + size:
        left, top = round(x - size / 2), round(y - size / 2)
        patch = area[max(0, top) : max(0, top + size), max(0, left) : max(0, left + size)]
        part = (
            slice(max(0, -top), max(0, -top) + len(patch)),
            slice(max(0, -left), max(0, -left) + patch.shape[1]),
        )
        patch[...] = colours[part] * opacity[part] + patch * (1 - opacity[part])
