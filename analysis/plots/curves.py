"""Learning curves: a mean and its interval over the steps of training."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.typing import ColorType

from ...schema.arguments import whole_number
from ...schema.errors import Error
from ..output_files import PathLike
from ..stats.columns import Names, names_of
from ..stats.formulas import Floats
from ..stats.groups import group_indices
from ..stats.intervals import Intervals
from ..stats.results import read_metadata
from . import figures, style
from .colours import Colors, background, group_styles
from .curve_grid import curve_table
from .curve_rows import CurveRows
from .figures import Size
from .labels import PLAIN, label_text
from .lines import add_legend_of_lines, draw_band, float_column, group_label

_MAX_MARKERS = 40  # A curve with more points has no markers.
_MAX_COUNT_LABELS = 12  # A curve along which n changes this often is not labelled with it.
_LABEL_WIDTH = 0.1  # Of "n = 3", as a share of the x axis.
_MAX_BINS = 10_000
_MAX_PANELS = 100


def learning_curve(
    rows: Any,
    path: PathLike | None = None,
    *,
    value: str = "total_reward",
    x: str = "checkpoint_step",
    by: Names = "sweep",
    unit: Names = None,
    task: str | None = None,
    bins: int | None = None,
    confidence: float = 0.95,
    resamples: int = 10_000,
    seed: int = 0,
    interval: str | None = None,
    size: Size = None,
    colors: Colors = None,
    ax: Axes | Sequence[Axes] | None = None,
    overwrite: bool = False,
) -> Figure:
    """Draw the mean of `value` against `x`, a line for each group, in a band that is the mean's interval.

    For a method trained several times, pass for instance `by="tags.method", unit="sweep"`. `task` gives a panel for
    each of its values, and `ax` may be a list of as many axes. `rows` may be a list of tables, such as recorded runs
    and the result of `read_scores`. Where a table lacks a default column, the one that is named like it is taken.
    With `x="branch_step"`, each run of branches has its own line.
    Logs of several tasks get a panel for each by default, unless `task` is "".

    Repeats that were logged at different steps, and all where `bins` is given, are put on a grid that the x axis
    states. A repeat has no value before its first bin or after its last. Nothing else is smoothed or interpolated.

    Where n changes along a line it is written there. A point is hollow where n is 1, and in a crowded figure
    wherever n is below the line's highest. A mean that is NaN or infinite is a cross on the x axis.
    """
    given = figures.axes_list(ax)
    target = figures.checked_output_path(path, overwrite, "learning_curve", *given)
    intervals = Intervals(confidence, resamples, seed, interval)
    bins = None if bins is None else whole_number("bins", bins, 1, _MAX_BINS)
    curve, grids, table = curve_table(rows, value, x, names_of(by), names_of(unit), task, bins, intervals)
    panels = group_indices(table, curve.task)
    axes = _panel_axes(given, len(panels), size)

    steps, counts, mean, low, high = (float_column(table, name) for name in (curve.x, "n", "mean", "low", "high"))
    lines = group_indices(table, curve.by)
    looks = group_styles([group_label(table, line[0], curve.by) for line in lines], colors)
    number_of = {position: number for number, line in enumerate(lines) for position in line}
    handles: dict[int, Line2D] = {}
    all_written = True
    for panel, positions in zip(axes, panels, strict=True):
        for number, line in itertools.groupby(positions, number_of.__getitem__):
            at, colour = list(line), looks[number]["color"]
            marker = "o" if len(at) <= max(1, _MAX_MARKERS // len(panels)) else ""
            [handles[number]] = panel.plot(steps[at], mean[at], marker=marker, markersize=3.5, **looks[number])
            draw_band(panel, steps[at], low[at], high[at], colour)
            if counts.max() > 1:
                all_written &= _mark_counts(panel, steps[at], mean[at], counts[at], colour, len(panels) == 1)
            for step in steps[at][~np.isfinite(mean[at])]:  # At the foot of the axes, since it has no height.
                panel.plot(step, 0.03, "x", color=colour, transform=panel.get_xaxis_transform())
        if not given:
            _cut_off_spikes(panel, mean[positions], low[positions], high[positions])
        grid = grids.get(repr([table[name][positions[0]].as_py() for name in curve.task]))
        _label_panel(panel, curve, grid, steps[positions], alone=len(panels) == 1)
        if curve.task:
            style.set_panel_title(panel, group_label(table, positions[0], curve.task))

    caption = read_metadata(table, "caption")
    caption += "" if np.isfinite(mean).all() else "; \N{MULTIPLICATION SIGN} is not finite"
    caption += "" if all_written else "; hollow where n is lower"
    if curve.task and given:  # The panels have titles, and the figure's own is the user's.
        axes[-1].annotate(
            caption, (1, 1), (0, 20), "axes fraction", "offset points", ha="right", **style.caption_style()
        )
    else:
        style.set_caption(axes[0].figure if curve.task else axes[0], caption)
    owner = axes[0] if given or len(axes) == 1 else figures.figure_of(axes[0])
    add_legend_of_lines(owner, [handles[number] for number in range(len(lines))], table, lines, curve.by, mean)
    return figures.finish(axes[0], target)


def _panel_axes(given: list[Axes], count: int, size: Size) -> list[Axes]:
    """The user's axes, or those of a new figure, in rows."""
    if count > _MAX_PANELS:
        raise Error(f"there are {count:,} tasks, and a figure has room for {_MAX_PANELS}. Select fewer.")
    if given:
        figures.check_no_size(size)
        if len(given) != count:
            raise Error(f"ax must be {count} Axes, one for each panel, and not {len(given)}.")
        return given
    rows = math.ceil(count / max(3, math.ceil(math.sqrt(count))))
    columns = math.ceil(count / rows)
    inches = (5.5, 3.4) if count == 1 else (0.4 + 2.9 * columns, 0.8 + 2.2 * rows)
    figure = figures.new_figure(*figures.chosen_size(size, *inches))
    places = figure.add_gridspec(rows, columns)
    return [figure.add_subplot(places[number]) for number in range(count)]


def _cut_off_spikes(ax: Axes, mean: Floats, low: Floats, high: Floats) -> None:
    """Let the widest twentieth of the bands run off the y axis, where they would take a third of its height."""
    if np.isfinite(low).any():
        bottom = min(np.nanquantile(low, 0.05, method="lower"), mean[np.isfinite(mean)].min())
        top = max(np.nanquantile(high, 0.95, method="higher"), mean[np.isfinite(mean)].max())
        if 0 < 1.5 * (top - bottom) < np.nanmax(high) - np.nanmin(low):
            ax.set_ylim(bottom - 0.1 * (top - bottom), top + 0.1 * (top - bottom))


def _label_panel(ax: Axes, curve: CurveRows, grid: str | None, steps: Floats, alone: bool) -> None:
    """Style a panel's axes, and name them. The x axis states the grid, if there is one."""
    style.style_axes(ax)
    style.add_grid(ax)
    if (steps == steps.round()).all() or (grid and np.ptp(steps) > 100):
        style.integer_ticks(ax.xaxis)
        if not alone:
            ax.locator_params("x", nbins=4, min_n_ticks=2 if np.ptp(steps) >= 2 else 1)
    name = label_text(curve.x)
    ax.set_xlabel(name if grid is None else f"{name}\n({grid})", **PLAIN)
    place = ax.get_subplotspec()
    if alone or place is None or place.is_first_col():
        ax.set_ylabel(label_text(curve.value), **PLAIN)


def _mark_counts(ax: Axes, steps: Floats, mean: Floats, counts: Floats, colour: ColorType, alone: bool) -> bool:
    """Show where n changes along a line. False if there is no room for "n = 3", so that the caption must explain."""
    starts = np.flatnonzero(np.diff(counts, prepend=0))  # Of each stretch with one n.
    in_full = len(starts) == 1 or (alone and np.diff(steps[starts]).min() >= _LABEL_WIDTH * np.ptp(steps))
    lower = counts < counts.max()
    if (hollow := (counts == 1) | (lower & (not in_full))).any():
        size = 4.5 if in_full else 3
        ax.plot(steps[hollow], mean[hollow], "o", color=colour, markersize=size, markerfacecolor=background())
    labelled = starts if in_full else starts[lower[starts]]
    if len(starts) > 1 and len(labelled) <= _MAX_COUNT_LABELS:
        for position in labelled:
            ax.annotate(
                f"{'n = ' if in_full else ''}{counts[position]:,.0f}", (steps[position], mean[position]), (0, 5),
                textcoords="offset points", ha="center", size=style.font_size(None, 7), color=colour,
            )  # fmt: skip
    return bool(in_full)
