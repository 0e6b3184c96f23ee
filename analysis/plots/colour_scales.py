"""Chooses a heatmap's range and colour map from what its column holds, for figures, videos and the viewer alike."""

from collections.abc import Sequence
from typing import NamedTuple

from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.colors import Colormap, Normalize

from ...schema.runtime.terminal import printable
from ..episode_data import series
from ..episode_data.grids import Grid
from ..episode_data.series import Column
from ..episode_data.value_ranges import Range, finite_range, range_around, with_limits
from . import style
from .colours import BLANK_COLOUR, colour_map
from .labels import PLAIN

# Outputs that are not probabilities, even if they happen to lie between 0 and 1.
_UNBOUNDED = ("q_values", "logits", "mean", "std", "value")
_BAR_LABELS = {"probs": "probability", "q_values": "Q-value", "logits": "logit"}
# The ends of the colour bar that get an arrow, by whether some values lie below its range and above it.
_BAR_ARROWS = {(False, False): "neither", (False, True): "max", (True, False): "min", (True, True): "both"}


class ColourScale(NamedTuple):
    """How values map to colours, and the `label` and `extend` of the colour bar."""

    range: Range
    cmap: Colormap
    label: str
    extend: str


def colour_scale(
    data: Sequence[Grid], column: Column, vmin: float | None, vmax: float | None, cmap: str | Colormap | None
) -> ColourScale:
    """One colour scale for some grids of a column."""
    smallest, greatest = finite_range(grid.values for grid in data)
    meaning, name = series.base_name(column), series.column_name(column)
    default_range, default_cmap = _defaults(meaning, smallest, greatest)
    low, high = with_limits(default_range, vmin, vmax)
    slack = (high - low) * 1e-6
    extend = _BAR_ARROWS[smallest < low - slack, greatest > high + slack]
    colours = colour_map(default_cmap if cmap is None else cmap).with_extremes(bad=BLANK_COLOUR)
    label = _BAR_LABELS.get(meaning, name)
    if name.startswith("derived.") and label != name:
        label += f" ({name.split('.')[1]})"
    return ColourScale((low, high), colours, printable(label), extend)


def _defaults(meaning: str, smallest: float, greatest: float) -> tuple[Range, str]:
    """The range and the colour map for a column of this `base_name`, with these extremes."""
    if meaning == "probs" or (smallest >= 0 and greatest <= 1 and meaning not in _UNBOUNDED):
        return (0.0, 1.0), "Blues"
    if meaning in ("mean", "action") and smallest < 0 < greatest:
        return (min(smallest, -greatest), max(greatest, -smallest)), "RdBu_r"
    if meaning == "std" and smallest >= 0 and greatest > 0:
        return (0.0, greatest), "Purples"
    ends = range_around(smallest) if smallest == greatest else (smallest, greatest)
    return ends, style.setting("image.cmap", "viridis")


def add_colour_bar(ax: Axes, scale: ColourScale, pad: float = 0.02, fraction: float = 0.15) -> None:
    aspect = max(25, 7 * ax.bbox.height / ax.figure.dpi)  # A tall bar is no wider than a short one.
    colours = ScalarMappable(Normalize(*scale.range), scale.cmap)
    bar = ax.figure.colorbar(colours, ax=ax, pad=pad, fraction=fraction, aspect=aspect, extend=scale.extend)
    bar.set_label(scale.label, **PLAIN)
