"""What figures of results share: their columns as arrays, the names of groups, and a line's band and legend."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.typing import ColorType
from numpy.typing import NDArray

from . import style
from .labels import label_text


def float_column(table: pa.Table, name: str) -> NDArray[np.float64]:
    return np.array(table[name].cast(pa.float64(), safe=False))


def group_label(table: pa.Table, position: int, columns: Sequence[str]) -> str:
    """A row's values in these columns, as a label."""
    cells = (table[name][position].as_py() for name in columns)
    return ", ".join(label_text("NULL" if cell is None else cell, 40) for cell in cells if cell != "")


def is_isolated(values: NDArray[np.floating]) -> NDArray[np.bool_]:
    """Which values are finite and have no finite neighbour, so that a line would not show them."""
    finite = np.pad(np.isfinite(values), 1)
    return finite[1:-1] & ~finite[:-2] & ~finite[2:]


def draw_band(
    ax: Axes, x: NDArray[np.float64], low: NDArray[np.float64], high: NDArray[np.float64], colour: ColorType
) -> None:
    """Shade the interval around a group's line."""
    ax.fill_between(x, low, high, color=colour, alpha=0.2, linewidth=0)
    # A band needs two adjacent points, so an isolated interval is drawn as a bar.
    if (isolated := is_isolated(low)).any():
        ax.vlines(x[isolated], low[isolated], high[isolated], colour, alpha=0.4, linewidth=3)


def add_legend_of_lines(
    owner: Axes | Figure,
    lines: list[Line2D],
    table: pa.Table,
    groups: list[list[int]],
    by: Sequence[str],
    heights: NDArray[np.float64],
) -> None:
    if len(groups) > 1 or any(table[name][0].is_valid for name in by):
        labels = [
            group_label(table, indices[0], by) + ("" if np.isfinite(heights[indices]).any() else " (not finite)")
            for indices in groups
        ]
        style.add_legend(owner, lines, labels, ", ".join(by), outside=len(groups) > 6)
