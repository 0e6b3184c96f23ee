"""Figures of returns and scores. A caption above the axes says what the intervals are over."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from matplotlib.typing import ColorType

from ...schema.errors import Error
from ..output_files import PathLike
from ..sql.engine import as_table
from ..stats.biases import checked_rows
from ..stats.columns import Names, names_of
from ..stats.formulas import Floats
from ..stats.groups import group_indices
from ..stats.results import read_metadata
from . import figures, style
from .bins import histogram_edges
from .colours import Colors, background, foreground, group_styles
from .figures import Size
from .labels import PLAIN, label_text, width_in_points
from .lines import add_legend_of_lines, draw_band, float_column, group_label

_METRIC_TITLES = {"mean": "Mean", "median": "Median", "iqm": "IQM", "optimality_gap": "Optimality gap"}
_MAX_GROUPS = 100


class _IntervalColumns(NamedTuple):
    """How to recognise and draw one of the results that `interval_plot` accepts."""

    first: str  # The first column after the grouping ones.
    estimate: str
    no_difference: float | None  # Where a comparison gets its dashed line.


_INTERVAL_TABLES = (
    _IntervalColumns("metric", "estimate", None),
    _IntervalColumns("baseline", "probability", 0.5),
    _IntervalColumns("baseline", "difference", 0.0),
    _IntervalColumns("n", "mean", None),
)


def return_distribution(
    rows: Any,
    path: PathLike | None = None,
    *,
    value: str = "total_reward",
    by: Names = "run",
    unit: Names = None,
    size: Size = None,
    colors: Colors = None,
    ax: Axes | None = None,
    overwrite: bool = False,
) -> Figure:
    """Draw a histogram of `value` for each group, on shared bins, over a bar of its range, quartiles and median.

    Heights are fractions of the group, on one scale for all groups. Each row counts, or with `unit` the mean of each.
    `size` is (width, height) in inches, and `colors` a dict from the names of groups to colours.
    """
    target = figures.checked_output_path(path, overwrite, "return_distribution", ax)
    checked = checked_rows(rows, value, by := names_of(by), names_of(unit))
    keys, samples = checked.groups(by)
    _check_group_count(len(samples))
    groups = [values[np.isfinite(values)] for values in samples.split()]
    names, labels = [group_label(keys, row, by) for row in range(len(groups))], []
    for name, count, values in zip(names, samples.sizes, groups, strict=True):
        hidden = f", {count - len(values):,} not finite" if len(values) < count else ""
        labels.append(f"{name}\nn = {count:,}{hidden}".strip())
    if not any(map(len, groups)):
        raise Error(f"{value} has no finite value to draw.")
    edges = histogram_edges(np.concatenate(groups), max(map(len, groups)))
    fractions = [np.histogram(values, edges)[0] / max(1, len(values)) for values in groups]
    ax = figures.axes_to_draw_on(ax, size, 5.5, 1.0 + 0.55 * max(2, len(groups)))
    looks = group_styles(names, colors)
    for row, (values, heights) in enumerate(zip(groups, fractions, strict=True)):
        if len(values):
            _draw_histogram(ax, row, edges, heights / np.max(fractions), values, looks[row]["color"])
    ax.use_sticky_edges = False
    _label_rows(ax, labels)
    caption = f"{checked.evidence.resampled}; bars show range, quartiles and median{checked.evidence.caption}"
    style.set_labels(ax, value, "", caption)
    return figures.finish(ax, target)


def _draw_histogram(ax: Axes, row: int, edges: Floats, heights: Floats, values: Floats, colour: ColorType) -> None:
    """Draw one row: `heights` from 0 to 1, over a bar of the range, quartiles and median of `values`."""
    floor, bar = row + 0.2, row + 0.32
    ax.stairs(floor - 0.65 * heights, edges, baseline=floor, fill=True, color=colour, alpha=0.6)
    least, lower, median, upper, most = np.quantile(values, [0, 0.25, 0.5, 0.75, 1])
    ax.hlines([bar, bar], [least, lower], [most, upper], colour, linewidth=[0.8, 3.5])
    ax.plot(median, bar, "o", markersize=4, color=foreground(), markerfacecolor=background(), markeredgewidth=0.8)


def interval_plot(
    table: Any,
    path: PathLike | None = None,
    *,
    size: Size = None,
    colors: Colors = None,
    ax: Axes | Sequence[Axes] | None = None,
    overwrite: bool = False,
) -> Figure:
    """Draw the result of `aggregate`, `summary`, `probability_of_improvement`, `paired_difference` or `difference`.

    Each row is a bar from `low` to `high` with a tick at the estimate. The metrics of `aggregate` get a
    panel each: `ax` may be a list of as many axes, or one that then holds them all. `size` is (width, height)
    in inches, and `colors` a dict from the names of groups to colours.
    """
    given = figures.axes_list(ax)
    target = figures.checked_output_path(path, overwrite, "intervals", *given)
    table = _checked_result(table, "low", "high")
    names = table.column_names
    first, estimate, no_difference = _interval_columns(names)
    by = names[: names.index(first)]
    panels = group_indices(table, ["metric"] if first == "metric" else [])
    _check_group_count(max(map(len, panels)))
    titles = [_METRIC_TITLES.get(name, str(name)) for name in table["metric"].to_pylist()] if first == "metric" else []
    labels = [group_label(table, position, by) for position in range(len(table))]
    if first == "baseline":
        labels = [f"{label} vs {group_label(table, position, [first])}" for position, label in enumerate(labels)]
    if len(given) == 1 and len(panels) > 1:
        labels = [f"{metric}: {label}" for metric, label in zip(titles, labels, strict=True)]
        panels, titles = [[position for indices in panels for position in indices]], []
    if given:
        figures.check_no_size(size)
    axes = given or _interval_axes(labels, panels, size)
    if len(axes) != len(panels):
        raise Error(f"ax must be one Axes, or {len(panels)} of them: one for each metric.")

    groups = group_indices(table, by)
    looks = group_styles([group_label(table, indices[0], by) for indices in groups], colors)
    colours = {position: look["color"] for indices, look in zip(groups, looks, strict=True) for position in indices}
    middle, low, high = (float_column(table, name) for name in (estimate, "low", "high"))
    value, caption = read_metadata(table, "value"), read_metadata(table, "caption")
    quantity = {"probability": "probability of improvement", "difference": f"difference in {value or 'the mean'}"}
    for number, (panel, indices) in enumerate(zip(axes, panels, strict=True)):
        _draw_intervals(panel, middle[indices], low[indices], high[indices], [colours[at] for at in indices])
        if no_difference is not None:
            panel.axvline(no_difference, color="grey", linewidth=0.8, linestyle="--", zorder=0)
        rows = [labels[position] for position in indices]
        grid_cell = None if given else panel.get_subplotspec()
        starts_a_row = number == 0 or (grid_cell is not None and grid_cell.is_first_col())
        same_as_first = not starts_a_row and rows == [labels[position] for position in panels[0]]
        _label_rows(panel, [""] * len(rows) if same_as_first else rows)
        if titles:
            style.set_panel_title(panel, label_text(titles[indices[0]]))
        if len(panels) == 1 or given:
            style.set_labels(panel, quantity.get(estimate, value), "", "" if titles else caption)
    if titles and not given:
        label_size = style.font_size("axes.labelsize", 10)
        axes[0].figure.supxlabel(label_text(value) if len(panels) > 1 else "", size=label_size, **PLAIN)
        style.set_caption(axes[0].figure, caption)
    return figures.finish(axes[0], target)


def _interval_axes(labels: Sequence[str], panels: Sequence[Sequence[int]], size: Size) -> list[Axes]:
    """The axes of a new figure: side by side, or in two rows where the figure is too narrow for that."""
    label_inches = max(width_in_points(label, style.font_size("ytick.labelsize", 9)) for label in labels) / 72
    width, height = figures.chosen_size(
        size, 1.0 + label_inches + max(3.6, 1.7 * len(panels)), 1.1 + 0.28 * max(2, len(panels[0]))
    )
    title_inches = width_in_points(_METRIC_TITLES["optimality_gap"], style.font_size("axes.titlesize", 10)) / 72
    rows = 2 if len(panels) % 2 == 0 and (width - label_inches) / len(panels) < title_inches else 1
    return list(figures.new_figure(width, height).subplots(rows, len(panels) // rows, squeeze=False).flat)


def _draw_intervals(ax: Axes, middle: Floats, low: Floats, high: Floats, colours: Sequence[ColorType]) -> None:
    """Draw a row for each estimate: a bar from `low` to `high`, and a tick at `middle`."""
    rows = np.arange(len(middle))
    ax.barh(rows, high - low, 0.55, low, color=colours, alpha=0.75)
    ax.vlines(middle, rows - 0.34, rows + 0.34, foreground(), linewidth=1.2)
    size = style.font_size(None, 8)
    for row in np.flatnonzero(~np.isfinite(middle)).tolist():
        ax.text(0.5, row, "not finite", transform=ax.get_yaxis_transform(), ha="center", va="center", size=size)
    ax.use_sticky_edges = False
    ax.margins(x=0.08)
    room = style.size_in_points(ax)[0] / (3 * style.font_size("xtick.labelsize", 9))  # For this many ticks.
    ax.xaxis.set_major_locator(MaxNLocator(int(np.clip(room, 2, 6)), steps=[1, 2, 5, 10]))


def _interval_columns(names: Sequence[str]) -> _IntervalColumns:
    for columns in _INTERVAL_TABLES:
        if columns.first in names and columns.estimate in names:
            return columns
    raise Error("interval_plot draws the result of aggregate, summary, probability_of_improvement or a difference.")


def profile_plot(
    table: Any,
    path: PathLike | None = None,
    *,
    size: Size = None,
    colors: Colors = None,
    ax: Axes | None = None,
    overwrite: bool = False,
) -> Figure:
    """Draw the result of `performance_profile`: a line for each group, in its band.

    `size` is (width, height) in inches, and `colors` a dict from the names of groups to colours.
    """
    target = figures.checked_output_path(path, overwrite, "performance_profile", ax)
    table = _checked_result(table, "threshold", "fraction", "low", "high")
    by = table.column_names[: table.column_names.index("threshold")]
    levels, fraction, low, high = (float_column(table, name) for name in ("threshold", "fraction", "low", "high"))
    ax = figures.axes_to_draw_on(ax, size, 5.5, 3.4)
    style.style_axes(ax)
    groups, lines = group_indices(table, by), []
    looks = group_styles([group_label(table, indices[0], by) for indices in groups], colors)
    for indices, look in zip(groups, looks, strict=True):
        indices.sort(key=lambda position: levels[position])
        lines += ax.plot(levels[indices], fraction[indices], **look)
        draw_band(ax, levels[indices], low[indices], high[indices], look["color"])
    ax.set_ylim(-0.02, 1.02)
    ax.margins(x=0)
    value, caption = read_metadata(table, "value") or "score", read_metadata(table, "caption")
    style.set_labels(ax, f"{value}, τ", "fraction of runs above τ", caption)
    style.add_grid(ax)
    add_legend_of_lines(ax, lines, table, groups, by, fraction)
    return figures.finish(ax, target)


def _checked_result(rows: Any, *columns: str) -> pa.Table:
    """The user's table, checked to have rows and these columns."""
    table = as_table(rows, "table")
    if missing := [name for name in columns if name not in table.column_names]:
        raise Error(
            f"the table has no column {missing[0]!r}. This draws a result, such as that of aggregate or "
            "performance_profile, and not the scores themselves."
        )
    if not len(table):
        raise Error("there are no rows to draw.")
    return table


def _check_group_count(count: int) -> None:
    if count > _MAX_GROUPS:
        raise Error(
            f"there are {count:,} groups, and a figure has room for {_MAX_GROUPS}. Select fewer, or group by less."
        )


def _label_rows(ax: Axes, labels: Sequence[str]) -> None:
    """Lay out the axes as horizontal rows, the first at the top."""
    ax.set_ylim(len(labels) - 0.45, -0.55)
    ax.set_yticks(range(len(labels)), labels, **PLAIN)
    ax.tick_params(axis="y", length=0)
    style.style_axes(ax, hidden_spines=("left", "top", "right"))
    style.add_grid(ax, "x")
