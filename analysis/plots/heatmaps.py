"""Heatmaps of a column over an episode, with steps along x and a row for each action or value."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.colors import Colormap, Normalize, to_rgb
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch, PathPatch
from matplotlib.path import Path

from ...schema.episode import Episode
from ..episode_data import clips, clock, grids, series
from ..episode_data.grids import Grid
from ..episode_data.series import Column
from ..output_files import PathLike, file_stem
from . import figures, style
from .colour_scales import ColourScale, add_colour_bar, colour_scale
from .colours import ACCENT, BLANK_COLOUR, ILLEGAL_COLOUR
from .figures import Size
from .labels import PLAIN, format_return, label_text, shorten, width_in_points

_LABEL_HEIGHT = 11 / 9  # The height that a row needs for its own label, as a multiple of the font's size.
_DOT_POINTS = 3.5  # The width, in points, that a step needs for its own dot.


def heatmap(
    episode: Episode,
    path: PathLike | None = None,
    *,
    column: Column = "probs",
    labels: Sequence[str] | None = None,
    vmin: float | None = None,
    vmax: float | None = None,
    cmap: str | Colormap | None = None,
    chosen: Column | bool | None = None,
    remainder: bool = False,
    start: int | None = None,
    stop: int | None = None,
    size: Size = None,
    ax: Axes | None = None,
    overwrite: bool = False,
) -> Figure:
    """Draw a column over the steps of an episode, and save it if given a path (.png, .pdf, .svg, .jpg).

    Probabilities are drawn in Blues from 0 to 1, and other values over their own range. Choices that the
    `action_mask` ruled out are grey. Several agents are drawn one under another, over the environment's
    steps. Where steps outnumber pixels, each column shows the mean of several, and the axis says how many.

    Args:
        column: A name, an array with a row for each step, or a function of the episode that returns one.
            Brackets after a name select from the axes of one step: "probs[0]", "probs[:, 2]", "probs[mean, 2]".
        chosen: Whether to mark the chosen row, or a column of the rows to mark. By default it is marked
            on `probs`, `logits` and `q_values`. The legend labels the marks with that column's name.
        remainder: Add a row for 1 minus the sum of the others, as for memberships that sum to less than 1.
        start, stop: Draw and read only these steps, counted as in a slice. The axis keeps the episode's numbers.
        size: The figure's (width, height) in inches.
    """
    series.check_episode(episode)
    target = figures.checked_output_path(path, overwrite, file_stem(episode), ax)
    tracks = clock.tracks_with(episode, column)
    clip = clips.clip_of(episode, start, stop)
    clips.warn_of_late_stop([episode], stop)
    shown = clips.with_final_state(episode, clip)
    by_agent = {one._agent or "": grids.build_grid(one, column, labels, chosen, remainder, shown) for one in tracks}
    grid = next(iter(by_agent.values())) if tracks == [episode] else grids.stack_grids(by_agent)
    scale = colour_scale([grid], column, vmin, vmax, cmap)
    rows = len(grid.labels)
    ax = figures.axes_to_draw_on(ax, size, 8, min(10, 1.9 + 0.22 * rows, 3 + 0.12 * rows), figures.saved_dpi())
    _set_titles(ax, series.caption(episode), _totals(episode, clip))
    add_colour_bar(ax, scale)
    draw_heatmap(ax, grid, scale, column, chosen)
    return figures.finish(ax, target)


def _totals(episode: Episode, clip: range) -> str:
    length = len(clock.parent_episode(episode))
    whole = len(clip) == length
    if episode.total_reward is None:
        total = "no rewards"
    elif whole:
        total = f"return {format_return(episode.total_reward)}"
    else:
        total = f"return so far {format_return(clock.returns_so_far(episode)[clip.stop])}"
    if whole:
        return f"{len(episode):,} step{'' if len(episode) == 1 else 's'}, {total}"
    return f"steps {clip.start:,} to {clip.stop - 1:,} of {length:,}, {total}"


def _set_titles(ax: Axes, caption: str, totals: str) -> None:
    """Write the caption on the left and the totals on the right, or on the next line where the axes are narrow."""
    size = style.font_size("axes.titlesize", 10)
    width = style.size_in_points(ax)[0]
    characters = int(width / (0.55 * size))
    if width_in_points(f"{shorten(caption, 24)}  {totals}", size) > width:
        ax.set_title(f"{shorten(caption, max(characters, 16))}\n{totals}", loc="left", size=size, wrap=True, **PLAIN)
    else:
        ax.set_title(shorten(caption, max(characters - len(totals) - 2, 24)), loc="left", size=size, **PLAIN)
        ax.set_title(totals, loc="right", size=size)


def draw_heatmap(
    ax: Axes, grid: Grid, scale: ColourScale, column: Column, chosen: Column | bool | None, steps: int | None = None
) -> tuple[int, list[Artist]]:
    """Draw a grid on axes that span this many `steps` from its start, by default its own.

    Returns how many steps each column of the image averages, and the artists that show the data.
    """
    steps, rows = steps or len(grid.values), len(grid.labels)
    ax.grid(False)  # A style's grid would cross the cells.
    ax.set_ylim(rows - 0.5, -0.5)
    axis_steps = range(grid.start, grid.start + steps)
    style.time_axis(ax, axis_steps)
    _label_rows(ax, grid)
    figures.figure_of(ax).draw_without_rendering()  # The size of the axes decides what fits in them.
    _label_rows(ax, grid)

    # Never more columns or rows than pixels: one between two pixels would not be drawn at all.
    span = math.ceil(steps / max(1, ax.bbox.width * 0.95))
    depth = math.ceil(rows / max(1, ax.bbox.height * 0.95))
    if depth > 1:
        ax.set_ylabel(f"{ax.get_ylabel() or 'row'} (means of {depth:,})", **PLAIN)
    largest = np.finfo(np.float32).max
    image = _binned_means(_binned_means(np.clip(grid.values, -largest, largest), span).T, depth).T
    placement: dict[str, Any] = {
        "aspect": "auto",
        "interpolation": "nearest",
        "extent": (grid.start - 0.5, grid.start + len(image) * span - 0.5, image.shape[1] * depth - 0.5, -0.5),
    }
    data: list[Artist] = [ax.imshow(image.T, scale.cmap, Normalize(*scale.range), **placement)]
    entries: dict[str, Artist] = {}
    if grid.chosen.any():
        marks, handle = _mark_chosen(ax, grid, steps, span)
        data += marks
        text = _chosen_label(column, chosen)
        entries[f"share {text}" if span > 1 else text] = handle
    illegal = np.zeros(image.shape)
    if grid.illegal.any():
        illegal = _binned_means(_binned_fractions(grid.illegal, grid.acting, span).T, depth).T
        grey = np.dstack([np.broadcast_to(to_rgb(ILLEGAL_COLOUR), (*illegal.T.shape, 3)), illegal.T])
        data.append(ax.imshow(grey, **placement))
        entries["illegal"] = Patch(facecolor=ILLEGAL_COLOUR)
    if (np.isnan(image) & (illegal < 1)).any():
        missing = (np.isnan(grid.values) & grid.acting & ~grid.illegal).any()
        entries["no value" if missing else "not acting"] = Patch(facecolor=BLANK_COLOUR, edgecolor="#999999")
    style.time_axis(ax, axis_steps, "step" if span == 1 else f"step (means of {span:,})")
    if len(grid.groups) < rows:
        for edge in np.cumsum([size for _, size in grid.groups])[:-1]:
            ax.axhline(edge - 0.5, color="black", linewidth=0.8)
    _add_legend(ax, entries)
    return span, data


def _chosen_label(column: Column, chosen: Column | bool | None) -> str:
    if chosen is None or isinstance(chosen, bool):
        # A derived column comes from another policy, but the marks are the recorded policy's choices.
        return "chosen as recorded" if series.column_name(column).startswith("derived.") else "chosen"
    return label_text(series.column_name(chosen), 24) or "chosen"


def _binned_means(values: np.ndarray, span: int) -> np.ndarray:
    """The mean of each `span` items of the first axis, ignoring NaN."""
    starts = np.arange(0, len(values), span)
    present = ~np.isnan(values)
    with np.errstate(invalid="ignore"):
        sums = np.add.reduceat(np.where(present, values, 0), starts, dtype=np.float64)
        return sums / np.add.reduceat(present, starts, dtype=np.int64)


def _binned_fractions(flags: np.ndarray, acting: np.ndarray, span: int) -> np.ndarray:
    """For each `span` steps, the fraction that is flagged, of those on which the row's agent acted."""
    starts = np.arange(0, len(flags), span)
    return np.add.reduceat(flags, starts, dtype=np.int64) / np.add.reduceat(acting, starts, dtype=np.int64).clip(1)


def _label_rows(ax: Axes, grid: Grid) -> None:
    """Label as many rows as fit, the same ones in every group, and put each group's name beside its rows."""
    names, sizes = zip(*grid.groups, strict=True)
    starts = np.cumsum([0, *sizes[:-1]]).tolist()
    points = style.font_size("ytick.labelsize", 9)
    stride = math.ceil(len(grid.labels) / max(1.0, style.size_in_points(ax)[1] / (_LABEL_HEIGHT * points)))
    inset = stride // 2 if len(names) > 1 else 0  # Keeps clear of the next group's labels.
    labelled_rows = [
        start + row
        for start, size in zip(starts, sizes, strict=True)
        if len(names) == 1 or size > 2 * inset
        for row in range(inset, size - inset, stride)
    ]
    if stride > 1 and len(names) > 1 and max(sizes) < 2 * stride:  # One label a group would be of no use.
        labelled_rows = []
    labels = [shorten(grid.labels[row], 28) for row in labelled_rows]
    ax.set_yticks(labelled_rows, labels, size=points, **PLAIN)
    ax.tick_params(axis="y", length=2)
    parts = [name.split(", ") for name in names]
    common = [same[0] for same in itertools.takewhile(lambda same: len(set(same)) == 1, zip(*parts, strict=False))]
    if any(common):
        ax.set_ylabel(", ".join(common), **PLAIN)
    if len(names) == 1:
        return
    names = tuple(", ".join(own[len(common) :]) for own in parts)
    named = range(0, len(names), math.ceil(stride / min(sizes)))
    ax.yaxis.remove_overlapping_locs = False
    middles = [starts[i] + (sizes[i] - 1) / 2 for i in named]
    ax.set_yticks(middles, [shorten(names[i], 28) for i in named], minor=True, size=points, **PLAIN)
    pad = max((width_in_points(label, points) + 12 for label in labels), default=4)
    ax.tick_params(axis="y", which="minor", length=0, pad=pad)


def _mark_chosen(ax: Axes, grid: Grid, steps: int, span: int) -> tuple[list[Artist], Artist]:
    """Mark the chosen rows, and return the artists and a legend handle.

    Each step gets a dot. Where dots would touch, a band's thickness shows the fraction of steps that chose the row.
    """
    width, height = np.divide(style.size_in_points(ax), (steps, len(grid.labels)))  # Of one cell.
    if width >= _DOT_POINTS:
        size = min(6.0, 0.75 * width, max(2.0, 0.75 * height))
        marker: dict[str, Any] = {
            "color": ACCENT,
            "marker": "o",
            "linestyle": "",
            "markeredgecolor": "white",
            "markeredgewidth": size / 8,
        }
        columns, rows = np.nonzero(grid.chosen)
        dots = ax.plot(grid.start + columns, rows, markersize=size, **marker)
        return [*dots], Line2D([], [], markersize=6, **marker)
    fractions = _binned_fractions(grid.chosen, grid.acting, span) * min(max(0.2, 0.4 / height), 2.5 / height)
    columns, rows = np.nonzero(fractions)
    left, half = grid.start + columns * span - 0.5, fractions[columns, rows]
    # One path, or a hairline would show between each step and the next.
    corners = [(left, rows - half), (left + span, rows - half), (left + span, rows + half), (left, rows + half)]
    outline = Path.make_compound_path_from_polys(np.transpose(corners, (2, 0, 1)))
    bands = ax.add_artist(PathPatch(outline, color=ACCENT, linewidth=0, snap=False))
    return [bands], Line2D([], [], color=ACCENT, linewidth=4)


def _add_legend(ax: Axes, entries: dict[str, Artist]) -> None:
    """Put the legend to the right of the x label, which moves to the left if there is not room for both."""
    if not entries:
        return
    points, label_points = style.font_size("legend.fontsize", 9), style.font_size("axes.labelsize", 10)
    width = sum(width_in_points(text, points) + 2.5 * points for text in entries)
    axes_width, axes_height = style.size_in_points(ax)
    if width > (axes_width - width_in_points(ax.get_xlabel(), label_points)) / 2:
        ax.set_xlabel(ax.get_xlabel(), loc="left")
    below = -(10 + style.font_size("xtick.labelsize", 10)) / axes_height
    legend = ax.legend(
        list(entries.values()), [" "] * len(entries), loc="upper right", bbox_to_anchor=(1, below), frameon=False,
        fontsize=points, ncols=len(entries), columnspacing=1, borderaxespad=0, borderpad=0.1, handlelength=1,
        handletextpad=0.5,
    )  # fmt: skip
    for entry, text in zip(legend.get_texts(), entries, strict=True):
        entry.set(text=text, **PLAIN)
    legend.set_in_layout(False)
