"""The colours of groups, which depend only on a figure's own groups, and colour maps."""

import collections
import zlib
from collections.abc import Mapping, Sequence
from typing import Any

import matplotlib
import numpy as np
from matplotlib.colors import Colormap, is_color_like, same_color
from matplotlib.typing import ColorType
from numpy.typing import NDArray

from ...schema.errors import Error, listing, suggest, warn
from .style import is_set

Colors = Mapping[Any, ColorType] | None  # The user's colours, by the name of the group.
LineStyle = dict[str, Any]  # The keyword arguments `color` and `linestyle`.

# Okabe and Ito's colours, which colour-blind readers can tell apart. The last, yellow, is too faint for a line.
PALETTE = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#333333", "#f0e442")
ACCENT = "#e8590c"
ILLEGAL_COLOUR = "#a6a6a6"
BLANK_COLOUR = "#f6ecd4"  # Marks a missing value. Grey would be read as data or as an illegal choice.
_DASHES = ("-", "--", ":", "-.")


def foreground() -> ColorType:
    return matplotlib.rcParams["text.color"]


def background() -> ColorType:
    return matplotlib.rcParams["axes.facecolor"]


def group_styles(names: Sequence[str], colors: Colors = None) -> list[LineStyle]:
    """A line style for each group of one figure, all different. Dashes are used once the colours run out.

    A name asks for a colour by its checksum, so it has the same one in every figure where no other name asks for it.
    A colour cycle that the user's matplotlib style sets is used in its order.
    """
    fixed = _checked_colors(colors, names)
    own_cycle = is_set("axes.prop_cycle")
    cycle = list(matplotlib.rcParams["axes.prop_cycle"]) if own_cycle else [{"color": one} for one in PALETTE[:-1]]
    styles = [
        {"color": entry.get("color", foreground()), "linestyle": entry.get("linestyle", dash)}
        for dash in _DASHES
        for entry in cycle
    ]
    uses = collections.Counter(
        index for index in range(len(cycle)) for one in fixed.values() if same_color(one, styles[index]["color"])
    )
    chosen: dict[int, int] = {}
    waiting = [position for position, name in enumerate(names) if name not in fixed]
    if not own_cycle:
        waiting.sort(key=names.__getitem__)
        for position in waiting:
            if not uses[index := zlib.crc32(names[position].encode()) % len(cycle)]:
                chosen[position], uses[index] = index, 1
    for position in waiting:  # Those whose colour is taken choose last, so that they displace no other.
        if position not in chosen:
            chosen[position] = min(range(len(styles)), key=uses.__getitem__)
            uses[chosen[position]] += 1
    return [
        {"color": fixed[name], "linestyle": "-"} if name in fixed else styles[chosen[position]]
        for position, name in enumerate(names)
    ]


def _checked_colors(colors: Colors, names: Sequence[str]) -> dict[str, ColorType]:
    """The user's colours for these names. Others may be there too, so that one dict serves every figure."""
    if colors is None:
        return {}
    if not isinstance(colors, Mapping):
        raise Error(f'colors must be a dict from names to colours, such as {{"ppo": "tab:blue"}}, not {colors!r:.80}.')
    for name, colour in colors.items():
        if not is_color_like(colour):
            raise Error(f'colors gives {name!r} the colour {colour!r:.40}. Use one such as "tab:blue" or "#0072b2".')
    fixed = {str(name): colour for name, colour in colors.items() if str(name) in names}
    if colors and not fixed:
        warn(f"colors (--colors) names none of this figure's groups, which are {listing(names)}.")
    return fixed


def colour_map(cmap: str | Colormap) -> Colormap:
    """A colour map, or the one of that name."""
    if not isinstance(cmap, str | Colormap):
        raise Error(f"cmap must be a matplotlib colour map or the name of one, not {cmap!r:.80}.")
    if isinstance(cmap, str) and cmap not in matplotlib.colormaps:
        raise Error(f"there is no colour map {cmap!r}. {suggest(cmap, matplotlib.colormaps, 'colour maps')}")
    return matplotlib.colormaps.get_cmap(cmap)


def colour_table(cmap: str | Colormap) -> NDArray[np.uint8]:
    """The RGB colour [256, 3] for each value of a byte."""
    return colour_map(cmap)(np.arange(256) / 255, bytes=True)[:, :3]
