"""Painters for the heatmap and line panels, which grow as a video plays.

matplotlib draws each chart twice, empty and full. A picture is then the full chart up to the current
step and the empty one after it, which costs two array copies and no redrawing.
"""

import bisect
import math
import numbers
from collections.abc import Sequence
from typing import Any, NamedTuple

import matplotlib
import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.colors import to_rgb
from matplotlib.ticker import MaxNLocator
from matplotlib.typing import ColorType
from numpy.typing import ArrayLike

from ...schema.errors import Error
from ..episode_data.grids import Grid
from ..episode_data.plans import StoredPlan
from ..episode_data.series import name_in_errors
from ..episode_data.value_ranges import finite_range, range_around, with_limits
from ..plots import figures, heatmaps, style
from ..plots.colour_scales import add_colour_bar, colour_scale
from ..plots.colours import ACCENT, ILLEGAL_COLOUR
from ..plots.labels import PLAIN, shorten
from ..plots.lines import is_isolated
from . import text_drawing
from .panels import BoundPanel, Heatmap, Line

_DEFAULT_SIZE = (600, 400)
_MAX_DEFAULT_HEIGHT = 1000
_DPI = 100
_MAX_LINES = 20


class ChartData(NamedTuple):
    """A chart's values and, for the mean of a Gaussian, the standard deviation of each."""

    grid: Grid
    std: np.ndarray | None
    plans: Sequence[StoredPlan] = ()

    def bounds(self) -> list[np.ndarray]:
        """The lower and the upper edge of the band, or only the values if there is no band."""
        values = self.grid.values
        return [values] if self.std is None else [values - self.std, values + self.std]


class _Dot(NamedTuple):
    """A small sprite. Both arrays are [diameter, diameter, channels]."""

    colours: np.ndarray
    opacity: np.ndarray


class _Chart:
    """What both chart painters have: a title, and a figure that is revealed from left to right."""

    def __init__(self, size: tuple[int, int], title: str) -> None:
        self.size = (size[0], size[1])
        self._title = title
        self._top = text_drawing.LINE_HEIGHT
        self._readout_width = 0  # Pixels to the right of the title that are kept for the current value.
        # Slightly more, because matplotlib rounds the size down to whole pixels.
        self._figure = figures.new_figure((self.size[0] + 0.01) / _DPI, (self.size[1] - self._top + 0.01) / _DPI, _DPI)

    def _capture(self, ax: Axes, data: Sequence[Artist]) -> None:
        """Render the figure with and without the artists that show its data."""
        self._full = self._pixels()
        self._figure.set_layout_engine("none")
        for artist in data:
            artist.set_visible(False)
        self._empty = self._pixels()
        self._rows, self._columns = self._pixel_box(ax)
        self._to_pixels = ax.transData.transform

    def _pixels(self) -> np.ndarray:
        canvas: Any = self._figure.canvas
        canvas.draw()
        return np.array(canvas.buffer_rgba())[..., :3].copy()

    def _pixel_box(self, ax: Axes, inset: int = 0) -> tuple[slice, slice]:
        """The rows and columns of pixels that the axes cover."""
        left, bottom, right, top = (round(edge) for edge in ax.bbox.extents)
        height = self.size[1] - self._top
        return slice(height - top + inset, height - bottom), slice(left + inset, right)

    def prepare(self, area: np.ndarray) -> None:
        area[self._top :] = self._empty
        room = self._columns.stop - self._columns.start
        text_drawing.write(
            area[: self._top],
            text_drawing.shorten_to_width(self._title, room - self._readout_width),
            self._columns.start,
        )

    def _reveal(self, plot: np.ndarray, step: float) -> None:
        """Show the full chart up to `step`, and the empty one after it."""
        rows, columns = self._rows, self._columns
        edge = min(max(round(self._to_pixels((step, 0))[0]), columns.start), columns.stop)
        plot[rows, columns.start : edge] = self._full[rows, columns.start : edge]
        plot[rows, edge : columns.stop] = self._empty[rows, edge : columns.stop]


class HeatmapPainter(_Chart):
    """Paints the steps so far, and beside them a strip with the current step, which stays readable in long episodes.

    `peers` are all the charts, this one included, that have the same time axis and scale.
    """

    def __init__(self, bound: BoundPanel, data: ChartData, peers: Sequence[ChartData]) -> None:
        panel = bound.panel
        assert isinstance(panel, Heatmap)
        self._grid = grid = data.grid
        default_height = min(max(_DEFAULT_SIZE[1], 4 * len(grid.labels) + 100), _MAX_DEFAULT_HEIGHT)
        super().__init__(panel.size or (_DEFAULT_SIZE[0], default_height), bound.title(bound.name))
        scale = colour_scale([peer.grid for peer in peers], panel.column, panel.vmin, panel.vmax, panel.cmap)
        ax, current_ax = self._figure.subplots(1, 2, width_ratios=[16, 1])
        current_ax.set(xticks=[0.5], xticklabels=["now"], yticks=[])
        current_ax.tick_params(length=0, pad=7)
        add_colour_bar(current_ax, scale, pad=0.3, fraction=0.55)
        steps = max(len(peer.grid.values) for peer in peers)
        self._span, artists = heatmaps.draw_heatmap(ax, grid, scale, panel.column, panel.chosen, steps)
        self._capture(ax, artists)
        self._current_step_box = self._pixel_box(current_ax, inset=1)
        height, rows = self._current_step_box[0].stop - self._current_step_box[0].start, len(grid.labels)
        self._row_of_pixel = ((np.arange(height) + 0.5) * rows / height).astype(int)
        self._row_of_pixel[:1] = 0
        starts = np.cumsum([size for _, size in grid.groups])[:-1] if len(grid.groups) < rows else np.empty(0, int)
        self._dividers = self._row_of_pixel.searchsorted(starts).clip(max=height - 1)
        self._scale = scale
        self._grey = np.array(to_rgb(ILLEGAL_COLOUR)) * 255
        self._dot = _make_dot(int(min(11, max(3, height / rows * 0.75))), ACCENT)

    def paint(self, area: np.ndarray, t: int) -> None:
        values, chosen = self._grid.values, self._grid.chosen
        t = min(t - self._grid.start, len(values) - 1)
        plot = area[self._top :]
        # A column of means appears only once the video has passed all its steps.
        passed = t + 1 if t + 1 == len(values) else (t + 1) // self._span * self._span
        self._reveal(plot, self._grid.start + passed - 0.5)
        strip = plot[self._current_step_box]
        low, high = self._scale.range
        rows = self._row_of_pixel  # Where there are more rows than pixels, a pixel shows the mean of its own.
        counts = np.diff(rows, append=values.shape[1]).clip(1)
        means = np.add.reduceat(values[t], rows, dtype=np.float64) / counts
        colours = self._scale.cmap((means - low) / (high - low), bytes=True)
        colours[np.logical_and.reduceat(self._grid.illegal[t], rows), :3] = self._grey
        strip[...] = colours[:, None, :3]
        strip[self._dividers] = 0
        for row in np.flatnonzero(chosen[t]):
            _draw_dot(strip, self._dot, strip.shape[1] / 2, (row + 0.5) * len(strip) / values.shape[1])


class LinePainter(_Chart):
    """Paints lines up to the current step. An agent's line joins its own steps, across the turns of other agents.

    With plans, the latest is drawn as dots from the step on which it was made. `peers` are as in `HeatmapPainter`.
    """

    def __init__(self, bound: BoundPanel, data: ChartData, peers: Sequence[ChartData]) -> None:
        panel = bound.panel
        assert isinstance(panel, Line)
        name = bound.name if data.std is None else f"{bound.name} ± std"
        super().__init__(panel.size or _DEFAULT_SIZE, bound.title(name))
        grid = data.grid
        count = len(grid.labels)
        if count > _MAX_LINES:
            name = name_in_errors(panel.column)
            raise Error(f"{name} has {count:,} values a step, too many for lines. Use a Heatmap.")
        self._values = _inf_to_nan(grid.values)
        self._start, own_steps = grid.start, np.flatnonzero(grid.acting[:, 0])
        self._times = grid.start + own_steps
        ax = self._figure.add_subplot()
        palette = matplotlib.colormaps["tab10" if count <= 10 else "tab20"]
        lines, bands = [], []
        edges, max_bins = [_inf_to_nan(edge[own_steps]) for edge in data.bounds()], 2 * self.size[0]
        for i in range(count):
            x, y = _downsample(self._times, self._values[own_steps, i], max_bins)
            lines += ax.plot(x, y, color=palette(i), linewidth=1.3, marker=".", markevery=is_isolated(y).tolist())
            if data.std is not None:
                x, low, high = _binned_extremes(self._times, edges[0][:, i], edges[1][:, i], max_bins)
                bands.append(ax.fill_between(x, low, high, color=palette(i), alpha=0.2, linewidth=0))
        style.time_axis(ax, range(grid.start, grid.start + max(len(peer.grid.values) for peer in peers)))
        planned = [plan.actions for peer in peers for plan in peer.plans]
        _set_value_axis(ax, [*planned, *(edge for peer in peers for edge in peer.bounds())], panel.vmin, panel.vmax)
        ax.grid(color="#e5e5e5")
        ax.spines[["top", "right"]].set_visible(False)
        if data.std is None and np.array_equal(self._values, self._values.round(), equal_nan=True):
            ax.yaxis.set_major_locator(MaxNLocator("auto", integer=True, min_n_ticks=1))
        if count > 1 or panel.labels is not None:
            legend = ax.legend(lines, [" "] * count, loc="upper left", bbox_to_anchor=(1, 1), frameon=False, fontsize=9)
            for text, label in zip(legend.get_texts(), grid.full_labels(), strict=True):
                text.set(text=shorten(label, 18), **PLAIN)
        self._capture(ax, [*lines, *bands])
        self._dots = [_make_dot(9, palette(i)) for i in range(count)]
        self._plans, self._made_at = data.plans, [plan.times[0] for plan in data.plans]
        self._marks = [_make_dot(4, palette(i), rim=False) for i in range(count)]
        self._readout_width = min(110, self._columns.stop - self._columns.start) if count == 1 else 0

    def paint(self, area: np.ndarray, t: int) -> None:
        t = min(t, self._start + len(self._values) - 1)
        values = self._values[t - self._start]
        plot = area[self._top :]
        rows_so_far = int(self._times.searchsorted(t, "right"))
        self._reveal(plot, self._times[rows_so_far - 1] if rows_so_far else -0.5)
        self._mark(plot, [t], values[None], self._dots)
        for plan in self._plans[: bisect.bisect_right(self._made_at, t)][-1:]:
            self._mark(plot, plan.times, plan.actions, self._marks)
        if self._readout_width:
            value, right = values[0], self._columns.stop
            text_drawing.write_readout(
                area[: self._top, right - self._readout_width : right], "-" if math.isnan(value) else f"{value:.5g}"
            )

    def _mark(self, plot: np.ndarray, times: ArrayLike, values: np.ndarray, dots: Sequence[_Dot]) -> None:
        """Draw each line's dot at its values [times, lines]."""
        inside = plot[self._rows, self._columns]
        points = np.stack(np.broadcast_arrays(times, values.T), axis=-1)  # [lines, times, 2]
        pixels = self._to_pixels(_inf_to_nan(points.reshape(-1, 2))).reshape(points.shape)
        for dot, own in zip(dots, pixels.tolist(), strict=True):
            for x, y in own:
                _draw_dot(inside, dot, x - self._columns.start, len(plot) - y - self._rows.start)


def _set_value_axis(ax: Axes, values: Sequence[np.ndarray], vmin: float | None, vmax: float | None) -> None:
    """Make the y axis span the values, or the user's limits. One limit beyond all values must not turn it over."""
    ax.update_datalim([(0, y) for y in finite_range(values)])
    ax.autoscale_view(scalex=False)
    low, high = ax.get_ylim()
    if isinstance(vmin, numbers.Real) and vmin >= high:
        high = range_around(vmin)[1]
    if isinstance(vmax, numbers.Real) and vmax <= low:
        low = range_around(vmax)[0]
    ax.set_ylim(with_limits((low, high), vmin, vmax))


def _inf_to_nan(values: np.ndarray) -> np.ndarray:
    return np.where(np.isfinite(values), values, np.nan)


def _binned_extremes(
    times: np.ndarray, low: np.ndarray, high: np.ndarray, max_bins: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Split the steps into at most `max_bins` bins. Returns each one's last step, lowest `low` and highest `high`."""
    span = max(1, math.ceil(len(times) / max_bins))
    starts = np.arange(0, len(times), span)
    ends = np.minimum(starts + span, len(times)) - 1
    return times[ends], np.fmin.reduceat(low, starts), np.fmax.reduceat(high, starts)


def _downsample(times: np.ndarray, values: np.ndarray, max_bins: int) -> tuple[np.ndarray, np.ndarray]:
    """The points to plot: all of them if they are few, or else each bin's lowest and highest, so no spike is lost."""
    if len(values) <= 2 * max_bins:
        return times, values
    ends, lows, highs = _binned_extremes(times, values, values, max_bins)
    return ends.repeat(2), np.column_stack([lows, highs]).ravel()


def _make_dot(diameter: int, colour: ColorType, rim: bool = True) -> _Dot:
    """An antialiased dot, by default with a white rim."""
    offsets = np.arange(diameter) - (diameter - 1) / 2
    distance = np.hypot(*np.meshgrid(offsets, offsets))[..., None]
    core = (diameter * 0.4 + 0.5 - distance).clip(0, 1) if rim else np.ones_like(distance)
    return _Dot(255 * (core * np.array(to_rgb(colour)) + 1 - core), (diameter / 2 + 0.5 - distance).clip(0, 1))


def _draw_dot(area: np.ndarray, dot: _Dot, x: float, y: float) -> None:
    """Blend a dot into `area`, centred on (x, y) and clipped at the edges. At NaN nothing is drawn."""
    colours, opacity = dot
    size = len(colours)
    if -size < x < area.shape[1] + size and -size < y < len(area) + size:
        left, top = round(x - size / 2), round(y - size / 2)
        patch = area[max(0, top) : max(0, top + size), max(0, left) : max(0, left + size)]
        part = np.s_[max(0, -top) : max(0, -top) + len(patch), max(0, -left) : max(0, -left) + patch.shape[1]]
        patch[...] = colours[part] * opacity[part] + patch * (1 - opacity[part])
