"""The look of axes: spines, grids, ticks, labels and legends. What the user's matplotlib style sets comes first."""

from collections.abc import Sequence
from typing import Any, Literal

import matplotlib
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.figure import Figure, FigureBase
from matplotlib.font_manager import FontProperties
from matplotlib.ticker import FuncFormatter, MaxNLocator, StrMethodFormatter

from .labels import PLAIN, label_text, width_in_points


def is_set(key: str) -> bool:
    """Whether the user's style has changed one of matplotlib's rcParams."""
    current: Any = matplotlib.rcParams
    defaults: Any = matplotlib.rcParamsDefault
    return bool(current[key] != defaults[key])


def setting(key: str, default: Any) -> Any:
    """The user's value of an rcParam, or `default` if they have left it as matplotlib has it."""
    current: Any = matplotlib.rcParams
    return current[key] if is_set(key) else default


def font_size(key: str | None, points: float) -> float:
    """The size that the user's style gives this rcParam, or else `points`, scaled from a `font.size` of 10."""
    scaled = points * matplotlib.rcParams["font.size"] / 10
    return FontProperties(size=scaled if key is None else setting(key, scaled)).get_size_in_points()


def caption_style() -> dict[str, Any]:
    """Keyword arguments for the small line of text above a figure."""
    return {"size": font_size(None, 7.5), "color": setting("text.color", "#555555"), "wrap": True, **PLAIN}


def _user_styles_axes() -> bool:
    """Whether spines and grids are the user's to decide. A style that wants matplotlib's own does not name them."""
    return any(is_set(key) for key in matplotlib.rcParams if key.startswith(("axes.", "grid.")))


def size_in_points(ax: Axes) -> tuple[float, float]:
    """The width and the height of the axes, as they are laid out now."""
    return ax.bbox.width / ax.figure.dpi * 72, ax.bbox.height / ax.figure.dpi * 72


def style_axes(ax: Axes, hidden_spines: Sequence[str] = ("top", "right")) -> None:
    if not _user_styles_axes():
        for side in hidden_spines:
            ax.spines[side].set_visible(False)
    ax.tick_params(axis="x", labelsize=font_size("xtick.labelsize", 9))
    ax.tick_params(axis="y", labelsize=font_size("ytick.labelsize", 9))


def add_grid(ax: Axes, axis: Literal["both", "x"] = "both") -> None:
    if not _user_styles_axes():
        ax.grid(axis=axis, color="#e6e6e6", linewidth=0.6)
        ax.set_axisbelow(True)


def set_labels(ax: Axes, x: str, y: str, caption: str) -> None:
    ax.set_xlabel(label_text(x), **PLAIN)
    ax.set_ylabel(label_text(y), **PLAIN)
    set_caption(ax, caption)


def set_caption(owner: Axes | FigureBase, caption: str) -> None:
    """Write a small line of text above axes or a whole figure, on the right."""
    if isinstance(owner, Axes):
        owner.set_title(label_text(caption, 200), loc="right", **caption_style())
    else:
        owner.suptitle(label_text(caption, 200), x=0.99, ha="right", **caption_style())


def set_panel_title(ax: Axes, title: str) -> None:
    ax.set_title(title, size=font_size("axes.titlesize", 10), **PLAIN)


def integer_ticks(axis: Axis) -> None:
    """Put ticks only at integers, and write round millions as 1.5M."""
    axis.set_major_locator(MaxNLocator(6, integer=True, steps=[1, 2, 5, 10], min_n_ticks=1))
    axis.set_major_formatter(FuncFormatter(_format_integer))


def _format_integer(value: float, _position: int | None) -> str:
    text = f"{value / 1e6:,g}M" if value and value % 100_000 == 0 and 1e6 <= abs(value) < 1e11 else f"{value + 0:,.15g}"
    return text.replace("-", "\N{MINUS SIGN}")


def time_axis(ax: Axes, steps: range, label: str = "step") -> None:
    """Set the x axis to span these steps, with ticks at whole steps."""
    ax.set_xlim(steps.start - 0.5, steps.stop - 0.5)
    ax.set_xlabel(label)
    # matplotlib's own choice leaves room for about four digits.
    room = size_in_points(ax)[0] / width_in_points(f"{steps.stop:,}000", font_size("xtick.labelsize", 10))
    bins: Any = "auto" if steps.stop < 10_000 else max(1, int(room))
    ax.xaxis.set_major_locator(MaxNLocator(bins, integer=True, steps=[1, 2, 5, 10], min_n_ticks=1))
    ax.xaxis.set_major_formatter(StrMethodFormatter("{x:,.0f}"))


def add_legend(
    owner: Axes | Figure, handles: Sequence[Artist], names: Sequence[str], title: str, outside: bool = False
) -> None:
    """Add a legend to axes, to their right if `outside`. A figure's legend goes below all its panels."""
    size = font_size("legend.fontsize", 8)
    place: dict[str, Any] = {"ncols": 1 + (len(names) - 1) // 16, "alignment": "left"}
    if isinstance(owner, Figure):
        entry_width = max(width_in_points(name, size) for name in names) + 5 * size
        place = {"loc": "outside lower center", "ncols": max(1, int(owner.get_figwidth() * 72 / entry_width))}
    elif outside:
        place |= {"loc": "upper left", "bbox_to_anchor": (1, 1)}
    # The labels are set afterwards, since some versions of matplotlib hide a label that starts with an underscore.
    box = owner.legend(
        handles, ["name"] * len(names), frameon=setting("legend.frameon", False), fontsize=size,
        title_fontsize=font_size("legend.title_fontsize", 8), **place,
    )  # fmt: skip
    box.set_title(label_text(title, 30))
    box.get_title().set(**PLAIN)
    for text, name in zip(box.get_texts(), names, strict=True):
        text.set(text=name, **PLAIN)
