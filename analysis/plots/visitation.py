"""State-visitation maps: steps counted on a grid over two SQL expressions. DuckDB does the counting."""

import math
import numbers
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import duckdb
import numpy as np
from duckdb.sqltypes import DuckDBPyType
from matplotlib.axes import Axes
from matplotlib.colors import Colormap, ListedColormap, LogNorm, Normalize
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from numpy.typing import NDArray

from ...schema.arguments import whole_number
from ...schema.errors import Error, NotFound, suggest, warn
from ..episode_data.value_ranges import range_around
from ..output_files import PathLike
from ..sql.engine import sql_errors
from ..stats.columns import Relation, check_one_type, is_integer_type, is_numeric_type, relation_of
from . import figures, style
from .bins import integer_edges
from .colours import PALETTE, colour_map
from .figures import Size
from .labels import PLAIN, label_text

_DEFAULT_BINS = 60
_MAX_BINS = 2000
_MAX_CLASSES = 20  # As many as the colour map tab20 has.
_LOG_SCALE_RATIO = 100  # The ratio of the greatest count to the least at which colours become logarithmic.
_REDUCERS = {"mean": "avg", "median": "median", "min": "min", "max": "max", "mode": ""}

Limits = tuple[float, float] | None
_Cell = tuple[int, int, int, float | str]  # Its x bin, its y bin, its visits, and the value that colours it.


class _AxisBins(NamedTuple):
    """The bins along one axis."""

    edges: NDArray[np.float64]
    integers: bool  # Whether the bins are centred on integers.
    bounds: tuple[float, float]  # Only values in this range are counted. Bins of integers may reach past it.

    def index_sql(self, column: str) -> str:
        """SQL for the index of a value's bin, or NULL outside the limits. As in NumPy, only the last bin is closed."""
        count, edges = len(self.edges) - 1, ", ".join(f"'{edge!r}'" for edge in self.edges.tolist())
        low, high = (f"'{edge!r}'::DOUBLE" for edge in self.edges[[0, -1]].tolist())
        near = f"least(floor(({column} - {low}) / ({high} - {low}) * {count} + 0.5), {count - 1})::INT"
        # Arithmetic finds the nearest edge, and a comparison with it decides the side without rounding.
        inside = f"{near} - ({column} < ([{edges}]::DOUBLE[])[{near} + 1])::INT"
        least, most = (f"'{end!r}'::DOUBLE" for end in self.bounds)
        return f"CASE WHEN {column} BETWEEN {least} AND {most} THEN {inside} END"


def visitation_map(
    rows: Any,
    path: PathLike | None = None,
    *,
    x: str,
    y: str,
    color: str | None = None,
    reduce: str | None = None,
    bins: int | tuple[int, int] | None = None,
    xlim: Limits = None,
    ylim: Limits = None,
    cmap: str | Colormap | None = None,
    size: Size = None,
    ax: Axes | None = None,
    overwrite: bool = False,
) -> Figure:
    """Count rows, such as those of `db.sql("from steps")`, on a grid. Cells that none reached stay blank.

    Args:
        x, y: SQL expressions, such as "observation[1]". SQL counts a list's positions from 1.
        color: An expression to colour by in place of the count, such as "value" or "entropy_of(probs)".
        reduce: How a cell's values of `color` become one: "mean", "median", "min", "max" or "mode". By
            default the mode for text and for up to eight different integers, and otherwise the mean.
        bins: How many cells across and up. By default 60, or one for each whole number if that is fewer.
        xlim, ylim: The least and greatest values to show.
        size: The figure's (width, height) in inches.
    """
    target = figures.checked_output_path(path, overwrite, "visitation", ax)
    if reduce is not None and (reduce not in _REDUCERS or color is None):
        raise Error(f"reduce says how to combine the values of color, and is one of {', '.join(_REDUCERS)}.")
    counts = list(bins) if isinstance(bins, Sequence) and len(bins) == 2 else [bins, bins]
    colours = colour_map(style.setting("image.cmap", "viridis") if cmap is None else cmap).with_extremes(bad="none")
    with sql_errors():
        points, total = _drawable_points(relation_of(rows), x, y, color)
        x_bins, y_bins = _axis_bins(points, "x", counts[0], xlim), _axis_bins(points, "y", counts[1], ylim)
        cells = points.project(f"{x_bins.index_sql('x')} AS i, {y_bins.index_sql('y')} AS j, c")
        cells = cells.filter("i + j IS NOT NULL")
        if color is not None:
            reduce = _choose_reducer(cells, color, reduce)
        visited = _reduce_cells(cells, reduce)
    if not visited:
        raise Error("no row lies within xlim and ylim. Widen them.")
    x_indices, y_indices, visits, values = zip(*visited, strict=True)
    classes = sorted(set(values)) if reduce == "mode" else []
    if len(classes) > _MAX_CLASSES:
        raise Error(f"{color} has {len(classes):,} most common values, too many to tell apart. Try reduce='mean'.")
    # Not masked_all, whose uninitialised values matplotlib would compute with.
    grid = np.ma.masked_array(np.zeros((len(y_bins.edges) - 1, len(x_bins.edges) - 1)), mask=True)
    grid[y_indices, x_indices] = [classes.index(value) for value in values] if classes else values

    ax = figures.axes_to_draw_on(ax, size, 5.2, 4.0)
    style.style_axes(ax, hidden_spines=())
    if classes:
        palette = PALETTE if len(classes) <= len(PALETTE) else colour_map("tab20")(range(_MAX_CLASSES))
        colours = ListedColormap(palette[: len(classes)] if cmap is None else colours(np.linspace(0, 1, len(classes))))
        norm = Normalize(-0.5, len(classes) - 0.5)
    elif color is None:
        norm = LogNorm() if max(visits) >= _LOG_SCALE_RATIO * min(visits) else Normalize(0, max(visits))
    else:
        norm = Normalize()
    mesh = ax.pcolormesh(x_bins.edges, y_bins.edges, grid, cmap=colours, norm=norm, rasterized=grid.size > 400)
    if classes:
        patches = [Patch(color=colours(number)) for number in range(len(classes))]
        style.add_legend(ax, patches, [label_text(name, 24) for name in classes], f"commonest {color}", outside=True)
    else:
        bar = ax.figure.colorbar(mesh, ax=ax, pad=0.02, aspect=25)
        bar.set_label("visits" if color is None else label_text(f"{reduce} of {color}"), **PLAIN)
        bar.ax.tick_params(labelsize=style.font_size("ytick.labelsize", 9))
        if color is None and not isinstance(norm, LogNorm):
            style.integer_ticks(bar.ax.yaxis)
    for axis, axis_bins in ((ax.xaxis, x_bins), (ax.yaxis, y_bins)):
        if axis_bins.integers:
            style.integer_ticks(axis)
    drawn = sum(visits)
    style.set_labels(ax, x, y, f"{drawn:,} of {total:,} visits" if drawn < total else f"{drawn:,} visits")
    return figures.finish(ax, target)


def _drawable_points(relation: Relation, x: str, y: str, color: str | None) -> tuple[Relation, int]:
    """The rows that can be drawn, as the columns x, y and c, and how many rows there were."""
    expressions = {"x": x, "y": y, "c": "1" if color is None else color}
    selected, is_drawable = [], {}
    for name, expression in expressions.items():
        if not isinstance(expression, str) or not expression.strip():
            raise Error(f'x, y and color are SQL expressions, such as "observation[1]", not {expression!r:.80}.')
        sql = f"(\n{expression}\n)"
        check_one_type(expression, type_ := _type_of(relation, expression))
        text = name == "c" and type_.id in ("varchar", "enum")
        if not (text or is_numeric_type(type_)):
            raise Error(f"{expression} must be one number, but its type is {type_}. Pick an item, as in action[1].")
        exact = name == "c" and (text or is_integer_type(type_))
        selected.append(f"{sql}{'' if exact else '::DOUBLE'} AS {name}")
        is_drawable[name] = f"{name} IS NOT NULL" if exact else f"isfinite({name})"
    points = relation.project(", ".join(selected))
    counted = ", ".join(f"count(*) FILTER ({test})" for test in is_drawable.values())
    [(total, *counts)] = points.aggregate(f"count(*), {counted}").fetchall()
    if not total:
        raise Error("there are no rows to draw. Check the query or the condition that chose them.")
    for expression, count in zip(expressions.values(), counts, strict=True):
        if not count:
            raise Error(f"{expression} is NULL, NaN or infinite in every row. SQL counts a list's positions from 1.")
        if count < total:
            warn(
                f"{expression} is NULL, NaN or infinite in {total - count:,} of the {total:,} rows. They are not drawn."
            )
    return points.filter(" AND ".join(is_drawable.values())), total


def _type_of(relation: Relation, expression: str) -> DuckDBPyType:
    try:
        return relation.project(f"(\n{expression}\n)").types[0]
    except duckdb.BinderException as error:
        # DuckDB takes the tags of tags.wind for a table, and suggests its own name for the rows.
        if unknown := re.search(r'Referenced (?:column|table) "(.+?)" not found', str(error)):
            advice = suggest(unknown[1], relation.columns, "columns")
            raise NotFound(f"cannot draw {expression}: the rows have no column {unknown[1]!r}. {advice}") from None
        raise


def _axis_bins(points: Relation, column: str, bins: object, limits: Limits) -> _AxisBins:
    """Choose the bins for the column x or y."""
    bins = None if bins is None else whole_number("bins", bins, 1, _MAX_BINS)
    [(low, high, integers)] = points.aggregate(
        f"min({column}), max({column}), bool_and({column} = floor({column}) AND abs({column}) < 1e15)"
    ).fetchall()
    if low is None:
        raise Error("no row has a value for all of the expressions at once.")
    if limits is not None:
        bounds = list(limits) if isinstance(limits, Sequence | np.ndarray) else []
        if (
            len(bounds) != 2
            or not all(isinstance(end, numbers.Real) for end in bounds)
            or not 0 < bounds[1] - bounds[0] < math.inf
        ):
            raise Error(f"{column}lim must be two numbers, the lesser first, not {limits!r:.80}.")
        low, high = map(float, bounds)
        integers = integers and low.is_integer() and high.is_integer() and bins in (None, high - low + 1)
    if integers:
        edges = integer_edges(low, high, bins or _DEFAULT_BINS)
        if bins not in (None, len(edges) - 1):
            warn(
                f"{column} holds whole numbers, which fill {len(edges) - 1:,} equal bins and not {bins:,}. "
                f"Give {column}lim too, for exactly that many."
            )
        return _AxisBins(edges, True, (low, high))
    edges = np.linspace(low, high, (bins or _DEFAULT_BINS) + 1) if low < high else np.array(range_around(low))
    return _AxisBins(edges, False, (low, high))


def _choose_reducer(cells: Relation, color: str, asked: str | None) -> str:
    """The user's `reduce`, checked, or else the default for the type of `color`."""
    type_ = cells.types[2]
    if not is_numeric_type(type_) and asked not in (None, "mode"):
        raise Error(f"{color} is text, which has no {asked}. Leave reduce out.")
    if asked is not None:
        return asked
    few = is_integer_type(type_) and cells.aggregate("count(DISTINCT c)").fetchall()[0][0] <= len(PALETTE)
    return "mode" if few or not is_numeric_type(type_) else "mean"


def _reduce_cells(cells: Relation, reduce: str | None) -> list[_Cell]:
    """Combine the rows of each cell into one value: their count, or `reduce` of their colour values."""
    if reduce == "mode":  # DuckDB's own mode breaks a tie by the order of the rows.
        counted = cells.aggregate("i, j, c, count(*) AS n", "i, j, c")
        reduced = counted.aggregate("i, j, sum(n), first(c ORDER BY n DESC, c)", "i, j")
    else:
        value = "count(*)" if reduce is None else f"{_REDUCERS[reduce]}(c::DOUBLE)"
        reduced = cells.aggregate(f"i, j, count(*), {value}", "i, j")
    return reduced.fetchall()
