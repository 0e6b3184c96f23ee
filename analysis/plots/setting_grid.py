"""A value over two settings, as a table of coloured cells."""

import math
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import Normalize
from matplotlib.figure import Figure

from ...schema.errors import Error
from ..episode_data.value_ranges import range_around
from ..output_files import PathLike
from ..stats.biases import checked_rows
from ..stats.columns import Names, Relation, has_column, relation_of
from ..stats.groups import distinct_values
from ..stats.intervals import Intervals
from ..stats.results import describe_sizes
from ..stats.samples import Samples
from ..stats.summaries import mean_metadata
from . import figures, style
from .colour_scales import ColourScale, add_colour_bar
from .colours import BLANK_COLOUR, colour_map
from .figures import Size
from .labels import PLAIN, label_text, width_in_points

_MAX_SIDE = 100
_MAX_TICKS = 15


def grid_plot(
    rows: Any,
    path: PathLike | None = None,
    *,
    x: str,
    y: str,
    value: str = "total_reward",
    unit: Names = None,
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
    by = [_setting_column(relation, name) for name in (x, y)]
    checked = checked_rows(relation, value, by, unit)
    keys, groups = checked.groups(by)
    places, levels = [], []
    for name in by:
        levels.append(distinct_values(keys, name))
        if len(levels[-1]) > _MAX_SIDE:
            raise Error(
                f"{name} has {len(levels[-1]):,} values, and a grid has room for {_MAX_SIDE}. "
                "visitation_map (--kind visitation) puts them in bins."
            )
        known = list(map(repr, levels[-1]))
        places.append([known.index(repr(cell)) for cell in keys[name].to_pylist()])
    (across, up), mean = map(len, levels), groups.means
    if not len(finite := mean[np.isfinite(mean)]):
        raise Error(f"{value} has no finite mean to draw.")
    ends = (finite.min(), finite.max()) if np.ptp(finite) else range_around(finite[0])
    if groups.is_rate.all() and np.isin(groups.values, (0, 1)).all():
        ends = (0, 1)
    colours = colour_map(style.setting("image.cmap", "viridis")).with_extremes(bad=BLANK_COLOUR)
    cells = np.full((up, across), np.nan)
    cells[places[1], places[0]] = mean

    ax = figures.axes_to_draw_on(ax, size, min(12, max(5, 1.8 + 0.85 * across)), min(9, max(2.6, 1 + 0.55 * up)))
    scale = ColourScale(ends, colours, f"mean {label_text(value)}", "neither")
    ax.imshow(cells, colours, Normalize(*ends), origin="lower", aspect="auto", interpolation="nearest")
    add_colour_bar(ax, scale)
    for axis, own in zip((ax.xaxis, ax.yaxis), levels, strict=True):
        ticks = range(0, len(own), math.ceil(len(own) / _MAX_TICKS))
        axis.set_ticks(ticks, [_tick_label(own[at]) for at in ticks], **PLAIN)
    style.style_axes(ax, ("top", "right", "bottom", "left"))
    ax.grid(False)
    style.set_labels(ax, x, y, mean_metadata(checked.evidence, groups, Intervals())["caption"])
    figures.figure_of(ax).draw_without_rendering()  # To learn the size of a cell.
    width, height = np.divide(style.size_in_points(ax), (across, up))
    widest = max(width_in_points(label.get_text(), style.font_size(None, 10.4)) for label in ax.get_xticklabels())
    if widest > width * math.ceil(across / _MAX_TICKS):
        ax.tick_params("x", labelrotation=90)
    if not _write_cells(ax, groups, list(zip(*places, strict=True)), scale, width, height):
        evidence = checked.evidence
        style.set_caption(ax, f"means of {evidence.resampled}, {describe_sizes(groups.sizes)}{evidence.caption}")
    return figures.finish(ax, target)


def _write_cells(
    ax: Axes, groups: Samples, places: list[tuple[int, int]], scale: ColourScale, width: float, height: float
) -> bool:
    """Write each mean and its interval, as far as a cell of this size in points has room. True if it has for both."""
    mean, points, shade = groups.means, style.font_size(None, 8), Normalize(*scale.range)
    low, high = np.where(groups.counts > 1, groups.mean_intervals(Intervals.confidence), np.nan)
    digits = int(np.clip(2 - np.floor(np.log10(np.abs(scale.range).max() * 1.000001)), 0, 8))
    means = [f"{number:z,.{digits}f}" for number in mean]
    spans = [f"{a:z,.{digits}f} to {b:z,.{digits}f}" if np.isfinite(a) else "" for a, b in zip(low, high, strict=True)]
    wanted = [(means, points, 1.3), (spans, 0.8 * points, 2.8)]  # Each with its size, and the height that it takes.
    lines = [(texts, own) for texts, own, tall in wanted if _widest(texts, own) < width and tall * points < height]
    for position, place in enumerate(places):
        is_dark = np.isfinite(mean[position]) and scale.cmap(shade(mean[position]))[:3] @ np.array([3, 6, 1]) < 5
        for (texts, own), rise in zip(lines, (0.5, -0.7) if len(lines) == 2 else (0,), strict=False):
            ax.annotate(
                texts[position].replace("-", "\N{MINUS SIGN}"), place, (0, rise * points), textcoords="offset points",
                ha="center", va="center", size=own, color="white" if is_dark else "black", in_layout=False, **PLAIN,
            )  # fmt: skip
    return len(lines) == 2


def _setting_column(relation: Relation, name: str) -> str:
    """The column that a setting's bare name stands for. A setting comes first, since one may be called length."""
    has_tags = "tags" in relation.columns and relation.project("tags").types[0].id == "struct"
    found = (column for column in (f"tags.{name}", f"env_kwargs.{name}", name) if has_column(relation, column))
    return next(found, f"tags.{name}" if has_tags else name)  # So that the error suggests the tags.


def _tick_label(cell: object) -> str:
    text = f"{cell:.10g}".replace("-", "\N{MINUS SIGN}") if isinstance(cell, float) or type(cell) is int else cell
    return "not set" if cell is None else label_text(text, 24)


def _widest(texts: list[str], points: float) -> float:
    return width_in_points(max(texts, key=len) + " ", points)
