"""A value over two settings, as a table of coloured cells."""

import contextlib
from typing import Any

import duckdb
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from ...schema.errors import Error, NotFound
from ..episode_data.value_ranges import range_around
from ..output_files import PathLike
from ..stats.groups import column_sql, grouped_values, relation_of
from ..stats.results import read_metadata
from ..stats.summaries import summary
from . import figures, style
from .colour_scales import ColourScale, add_colour_bar
from .colours import BLANK_COLOUR, colour_map
from .figures import Size
from .labels import PLAIN, label_text, width_in_points
from .lines import float_column

_MAX_SIDE = 100


def grid_plot(
    rows: Any,
    path: PathLike | None = None,
    *,
    x: str,
    y: str,
    value: str = "total_reward",
    size: Size = None,
    ax: Axes | None = None,
    overwrite: bool = False,
) -> Figure:
    """Draw the mean of `value` for each combination of two settings, such as those of `db.grid`.

    `x` and `y` each name a tag, an argument of the environment or a column. Each cell has its mean, and below that
    its 95% interval, as far as there is room. A combination that has no rows is blank.
    """
    target = figures.checked_output_path(path, overwrite, "grid", ax)
    relation = relation_of(rows)
    by = [setting_column(relation, name) for name in (x, y)]
    table = summary(relation, value, by=by)
    places, levels = [], []
    for name in by:
        levels.append(grouped_values(table, "n", [name], None)[0][name].to_pylist())
        if len(levels[-1]) > _MAX_SIDE:
            raise Error(
                f"{name} has {len(levels[-1]):,} values, and a grid has room for {_MAX_SIDE}. "
                "visitation_map (--kind visitation) puts them in bins."
            )
        known = list(map(repr, levels[-1]))
        places.append([known.index(repr(cell)) for cell in table[name].to_pylist()])
    (across, up), (mean, low, high) = map(len, levels), (float_column(table, name) for name in ("mean", "low", "high"))
    if not len(finite := mean[np.isfinite(mean)]):
        raise Error(f"{value} has no finite mean to draw.")
    caption = read_metadata(table, "caption")
    ends = (finite.min(), finite.max()) if np.ptp(finite) else range_around(finite[0])
    if "Wilson" in caption and np.isin([float_column(table, name) for name in ("min", "max")], (0, 1)).all():
        ends = (0, 1)
    colours = colour_map(style.setting("image.cmap", "viridis")).with_extremes(bad=BLANK_COLOUR)
    cells = np.full((up, across), np.nan)
    cells[places[1], places[0]] = mean

    ax = figures.axes_to_draw_on(ax, size, min(12, max(5, 1.8 + 0.85 * across)), min(9, max(2.6, 1 + 0.55 * up)))
    image = ax.imshow(
        cells, colours, vmin=ends[0], vmax=ends[1], origin="lower", aspect="auto", interpolation="nearest"
    )
    add_colour_bar(ax, ColourScale(ends, colours, f"mean {label_text(value)}", "neither"))
    for axis, own in zip((ax.xaxis, ax.yaxis), levels, strict=True):
        ticks = range(0, len(own), -(-len(own) // 15))
        axis.set_ticks(ticks, [_tick_label(own[at]) for at in ticks], **PLAIN)
    style.style_axes(ax, ("top", "right", "bottom", "left"))
    ax.grid(False)
    style.set_labels(ax, x, y, caption)
    figures.figure_of(ax).draw_without_rendering()  # To learn the size of a cell.
    width, height = np.divide(style.size_in_points(ax), (across, up))
    points = style.font_size(None, 8)
    if max(width_in_points(label.get_text(), 1.3 * points) for label in ax.get_xticklabels()) > width * -(
        -across // 15
    ):
        ax.tick_params("x", labelrotation=90)

    digits = int(np.clip(2 - np.floor(np.log10(np.abs(ends).max() * 1.000001)), 0, 8))
    means = [f"{number:z,.{digits}f}" for number in mean]
    spans = [f"{a:z,.{digits}f} to {b:z,.{digits}f}" if np.isfinite(a) else "" for a, b in zip(low, high, strict=True)]
    wanted = [(means, points, 1.3), (spans, 0.8 * points, 2.8)]  # Each with its size, and the height that it takes.
    lines = [(texts, own) for texts, own, tall in wanted if _widest(texts, own) < width and tall * points < height]
    if len(lines) < 2:
        style.set_caption(ax, f"means of {read_metadata(table, 'resampled')}, {caption.rpartition(', ')[2]}")
    for position, place in enumerate(zip(*places, strict=True)):
        is_dark = np.isfinite(mean[position]) and colours(image.norm(mean[position]))[:3] @ np.array([3, 6, 1]) < 5
        for (texts, own), rise in zip(lines, (0.5, -0.7) if len(lines) == 2 else (0,), strict=False):
            ax.annotate(
                texts[position].replace("-", "\N{MINUS SIGN}"), place, (0, rise * points), textcoords="offset points",
                ha="center", va="center", size=own, color="white" if is_dark else "black", in_layout=False, **PLAIN,
            )  # fmt: skip
    return figures.finish(ax, target)


def setting_column(relation: duckdb.DuckDBPyRelation, name: str) -> str:
    """The column that a setting's bare name stands for. A setting comes first, since one may be called length."""
    for column in (f"tags.{name}", f"env_kwargs.{name}"):
        with contextlib.suppress(NotFound):
            column_sql(relation, column)
            return column
    try:
        column_sql(relation, name)
    except NotFound:
        if "tags" in relation.columns and relation.project("tags").types[0].id == "struct":
            return f"tags.{name}"  # So that the error suggests the tags.
        raise
    return name


def _tick_label(cell: object) -> str:
    text = f"{cell:.10g}".replace("-", "\N{MINUS SIGN}") if isinstance(cell, float) or type(cell) is int else cell
    return "not set" if cell is None else label_text(text, 24)


def _widest(texts: list[str], points: float) -> float:
    return width_in_points(max(texts, key=len) + " ", points)
