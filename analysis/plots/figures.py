"""Makes a figure of a chosen size, and saves it in a form that publishers accept."""

import io
import numbers
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure

from ...schema.errors import Error
from ..output_files import PathLike, creating, destination
from .style import is_set, setting

Size = Sequence[float] | None  # (width, height) in inches.

FIGURE_ENDINGS = (".png", ".pdf", ".svg", ".jpg", ".jpeg")
_SAVED_DPI = 200
_MIN_INCHES, _MAX_INCHES = 1, 50
# Type 42 embeds the font as TrueType. Publishers refuse matplotlib's default, Type 3.
_EMBEDDED_FONTS: Any = {"pdf.fonttype": 42, "ps.fonttype": 42}


class _Figure(Figure):
    """A figure that shows in a notebook. pyplot does not know of it, and so does not keep it in memory."""

    def savefig(self, *arguments: Any, **options: Any) -> None:
        # A style's "tight" box would give the file another size than the figure's.
        with matplotlib.rc_context(_EMBEDDED_FONTS | {"savefig.bbox": "standard"}):
            super().savefig(*arguments, **options)

    def _repr_png_(self) -> bytes:
        buffer = io.BytesIO()
        self.savefig(buffer, format="png")
        return buffer.getvalue()


def checked_output_path(path: PathLike | None, overwrite: bool, stem: str, *given: object) -> Path | None:
    """Check the output path and the user's axes before any work is done. Returns the file to save, if any."""
    for ax in given:
        if not isinstance(ax, Axes | None):
            raise Error(f"ax must be a matplotlib Axes, not {ax!r:.80}.")
    return None if path is None else destination(path, FIGURE_ENDINGS, overwrite, f"{stem}.png")


def axes_list(ax: Axes | Sequence[Axes] | None) -> list[Axes]:
    """The user's `ax` as a flat list. It may be one, or the array that `subplots` returns."""
    return [] if ax is None else list(np.ravel(np.array(ax, object)))


def chosen_size(size: Size, width: float, height: float) -> tuple[float, float]:
    """The user's `size`, or else their style's, or else this width and height. All are in inches."""
    if size is None:
        if not is_set("figure.figsize"):
            return width, height
        own_width, own_height = matplotlib.rcParams["figure.figsize"]
        many_rows = height > matplotlib.rcParamsDefault["figure.figsize"][1]
        return own_width, max(height, own_height) if many_rows else own_height
    sides = list(size) if hasattr(size, "__len__") else []
    if len(sides) != 2 or not all(
        isinstance(x, numbers.Real) and _MIN_INCHES <= float(x) <= _MAX_INCHES for x in sides
    ):
        raise Error(
            f"size must be (width, height) in inches, each from {_MIN_INCHES} to {_MAX_INCHES}, "
            f"such as (3.25, 2.2) (--size 3.25,2.2), not {size!r:.80}."
        )
    return float(sides[0]), float(sides[1])


def check_no_size(size: Size) -> None:
    """For drawing on the user's axes, whose figure has its size already."""
    if size is not None:
        raise Error("size is for a new figure, and ax is part of yours. Leave one of the two out.")


def saved_dpi() -> float:
    return float(setting("savefig.dpi", _SAVED_DPI))


def new_figure(width: float, height: float, dpi: float | None = None) -> Figure:
    """An empty figure with an Agg canvas. The size is in inches."""
    figure = _Figure(figsize=(width, height), dpi=dpi, layout="constrained")
    FigureCanvasAgg(figure)
    return figure


def axes_to_draw_on(given: Axes | None, size: Size, width: float, height: float, dpi: float | None = None) -> Axes:
    """The user's axes, or those of a new figure of the `chosen_size`."""
    if given is None:
        return new_figure(*chosen_size(size, width, height), dpi).add_subplot()
    check_no_size(size)
    return given


def figure_of(ax: Axes) -> Figure:
    figure = ax.get_figure(root=True)
    assert figure is not None
    return figure


def finish(ax: Axes, target: Path | None) -> Figure:
    """Return the figure that holds the axes, after saving it if there is a target."""
    figure = figure_of(ax)
    if target is not None:
        with creating(target) as temporary, matplotlib.rc_context(_EMBEDDED_FONTS):
            figure.savefig(temporary, format=target.suffix[1:].lower(), dpi=saved_dpi())
    return figure
