"""Composes the pictures of a video: for each episode, its panels side by side under its step and its return."""

import collections
import itertools
import math
from collections.abc import Iterable, Sequence
from typing import Protocol

import numpy as np

from ...schema.episode import Episode
from ...schema.errors import Error
from ..episode_data import clips, clock, grids, plans, series
from ..episode_data.image_layouts import check_layout
from ..plots.labels import format_return
from . import text_drawing
from .charts import ChartData, HeatmapPainter, LinePainter
from .images import ImageColumn, ImageSource, PicturePainter
from .masks import MaskedImages
from .panels import BoundPanel, Heatmap, Line, Mask, PanelsArgument, Picture, Plan, Text, View, bind_panels, std_column
from .texts import TextPainter
from .views import ViewImages

_MARGIN = 8
MAX_EPISODES = 64
_MAX_SIDE = 8192


class Painter(Protocol):
    """Draws one panel into `area`, a uint8 array [height, width, 3] that starts white and is kept between steps."""

    size: tuple[int, int]  # (width, height) in pixels.

    def prepare(self, area: np.ndarray) -> None:
        """Paint what never changes."""

    def paint(self, area: np.ndarray, t: int) -> None:
        """Paint step t. Steps may come in any order."""


def make_painters(
    panels: Sequence[Sequence[BoundPanel]], shown: Sequence[range], layout: str | None, bare: bool = False
) -> list[list[Painter]]:
    """A painter for each panel of each episode, which can paint the steps that `shown` has for that episode.

    Charts of one column share the length of their time axis and their scale, so that agents and episodes can be
    compared. With `bare`, images are not enlarged and get no default title.
    """
    check_layout(layout)
    data: dict[int, ChartData] = {}  # By the id of the bound panel.
    peers: dict[tuple[type, str | int], list[ChartData]] = collections.defaultdict(list)
    for siblings, clip in zip(panels, shown, strict=True):
        for bound in siblings:
            if isinstance(bound.panel, Heatmap | Line):
                data[id(bound)] = _chart_data(bound.track, bound.panel, clip)
                peers[_peer_key(bound.panel)].append(data[id(bound)])

    def make_painter(bound: BoundPanel, siblings: Sequence[BoundPanel], clip: range) -> Painter:
        track, panel = bound
        if isinstance(panel, Heatmap | Line):
            painter = HeatmapPainter if isinstance(panel, Heatmap) else LinePainter
            return painter(bound, data[id(bound)], peers[_peer_key(panel)])
        if isinstance(panel, Text):
            return TextPainter(bound, clip)
        source: ImageSource
        if isinstance(panel, View):
            source = ViewImages(track, panel, clip)
        elif isinstance(panel, Picture):
            source = ImageColumn(track, panel, layout, clip=clip)
        else:
            source = MaskedImages(track, panel, layout, clip)
        name = bound.name
        if isinstance(panel, Mask) and source.range != (0, 1):
            name += " (mask from {:.3g} to {:.3g})".format(*source.range)
        only_image = sum(isinstance(other.panel, Picture | Mask | View) for other in siblings) == 1
        needs_no_title = bare or (only_image and name == bound.name and not track._agent)
        title = "" if panel.title is None and needs_no_title else bound.title(name)
        if isinstance(panel, View):  # It is drawn at its size.
            return PicturePainter(track, source, clip, None, title, enlarge=False)
        return PicturePainter(track, source, clip, panel.size, title, enlarge=not bare)

    return [
        [make_painter(bound, siblings, clip) for bound in siblings]
        for siblings, clip in zip(panels, shown, strict=True)
    ]


def uses_given_layout(painters: Iterable[Painter]) -> bool:
    """Whether the `layout` of `make_painters` applies to any of these."""
    return any(isinstance(painter, PicturePainter) and painter.uses_given_layout for painter in painters)


def _chart_data(track: Episode, panel: Heatmap | Line, clip: range) -> ChartData:
    if isinstance(panel, Heatmap):
        return ChartData(grids.build_grid(track, panel.column, panel.labels, panel.chosen, panel.remainder, clip), None)
    if isinstance(panel, Plan):
        actions, found = plans.read_plans(track, panel.column, clip)
        return ChartData(grids.build_grid(track, actions, panel.labels, clip=clip), None, found)
    std_name = std_column(track, panel.column)
    std = grids.build_grid(track, std_name, clip=clip).values if std_name else None
    return ChartData(grids.build_grid(track, panel.column, panel.labels, clip=clip), std)


def _peer_key(panel: Heatmap | Line) -> tuple[type, str | int]:
    """Equal for charts of the same kind and column."""
    return type(panel), panel.column if isinstance(panel.column, str) else id(panel.column)


class Montage:
    """The T + 1 pictures of a video. Picture t shows frame t, the decisions up to step t, and the return before it.

    Several episodes are laid out in a grid. T is then the longest one's, and the others stay on their last picture.
    A clip has the pictures from `start` to `stop`, both included: the last shows what its last step led to.
    With `moments`, a step for each episode, its clip is the steps `around` that one, and one picture shows them all.
    """

    def __init__(
        self,
        episodes: Episode | Sequence[Episode],
        panels: PanelsArgument,
        layout: str | None = None,
        start: int | None = None,
        stop: int | None = None,
        moments: Sequence[int] = (),
        around: int = 0,
    ) -> None:
        episodes = series.as_episode_list(episodes)
        if len(episodes) > MAX_EPISODES:
            raise Error(
                f"{len(episodes):,} episodes are too many for one video, which holds {MAX_EPISODES}. "
                "Choose fewer, or make a video of each with analysis.videos."
            )
        chosen, titles = clips.clips_of(episodes, start, stop), [series.caption(episode) for episode in episodes]
        self._delays = [0] * len(episodes)  # For how many pictures each waits on its first.
        if moments:
            chosen = [whole[max(0, t - around) : t + around] for whole, t in zip(chosen, moments, strict=True)]
            titles = [f"{title}, around step {t:,}" for title, t in zip(titles, moments, strict=True)]
            self._delays = [min(around, max(moments)) - min(around, t) for t in moments]
        # An episode that has ended before the clip starts still shows its last decision.
        shown = [
            range(clip.start if clip else max(0, clip.start - 1), max(clip.start, clip.stop) + 1) for clip in chosen
        ]
        painters = make_painters([bind_panels(episode, panels) for episode in episodes], shown, layout)
        self.uses_given_layout = uses_given_layout(itertools.chain.from_iterable(painters))
        self._tiles = [_Tile(*parts) for parts in zip(episodes, titles, chosen, painters, strict=True)]
        count = len(self._tiles)
        width, height = (max(tile.size[axis] for tile in self._tiles) + _MARGIN for axis in (0, 1))

        def grid_cost(across: int) -> float:
            """Low for a grid with an aspect ratio near 1.6 and few empty cells."""
            down = math.ceil(count / across)
            return abs(math.log(across * width / (down * height) / 1.6)) + 2 * (1 - count / (across * down))

        across = min(range(1, count + 1), key=grid_cost)
        # H.264 needs even sides. Pad, never scale.
        sides = [side - _MARGIN + side % 2 for side in (math.ceil(count / across) * height, across * width)]
        if max(sides) > _MAX_SIDE:
            raise Error(
                f"the video would be {sides[1]:,} by {sides[0]:,} pixels, and a side may be {_MAX_SIDE:,}. "
                "Show fewer episodes or panels, or give the panels a smaller size."
            )
        self._canvas = np.full((*sides, 3), 255, np.uint8)
        for position, tile in enumerate(self._tiles):
            top, left = position // across * height, position % across * width
            tile.prepare(self._canvas[top : top + tile.size[1], left : left + tile.size[0]])

    def __len__(self) -> int:
        return max(delay + len(tile.clip) for tile, delay in zip(self._tiles, self._delays, strict=True)) + 1

    def picture(self, number: int) -> np.ndarray:
        """A uint8 array [height, width, 3], which the next call overwrites."""
        for tile, delay in zip(self._tiles, self._delays, strict=True):
            tile.paint(tile.clip.start + min(max(0, number - delay), len(tile.clip)))
        return self._canvas


class _Tile:
    """One episode's part of the picture: a header, and rows of panels."""

    def __init__(self, episode: Episode, title: str, clip: range, painters: list[Painter]) -> None:
        self.clip = clip
        self._returns = None if episode.total_reward is None else clock.returns_so_far(episode)
        self._steps = len(clock.parent_episode(episode))
        across = len(painters) if len(painters) <= 3 else math.ceil(math.sqrt(len(painters)))
        self._rows = [painters[start : start + across] for start in range(0, len(painters), across)]

        # The step and the return keep their places, however many digits they have.
        self._step_width = text_drawing.readout_width(self._step_text(self._steps))
        return_width = 0
        if self._returns is not None:
            extremes = (np.nanmin(self._returns), np.nanmax(self._returns), -0.0123, -1.23e-5)
            return_width = max(text_drawing.readout_width(f"  return {format_return(value)}") for value in extremes)
        self._readout_width, self._title = self._step_width + return_width + 2 * _MARGIN, title
        width = max(*(_left_edges(row)[-1] for row in self._rows), self._readout_width)
        crowded = min(text_drawing.width_in_pixels(self._title), 300) + self._readout_width > width
        self._top = text_drawing.LINE_HEIGHT * (2 if crowded else 1)
        self.size = (width, self._top + sum(max(painter.size[1] for painter in row) for row in self._rows))
        self._painted: int | None = None

    def prepare(self, area: np.ndarray) -> None:
        width, top, line = self.size[0], self._top, text_drawing.LINE_HEIGHT
        room = width - 2 * _MARGIN
        if top == line:  # The title is on the same line as the step and the return.
            room -= self._readout_width - _MARGIN
        text_drawing.write(area[:line], text_drawing.shorten_to_width(self._title, room), _MARGIN)
        strip = area[top - line : top, width - self._readout_width + _MARGIN : width - _MARGIN]
        self._step_strip, self._return_strip = strip[:, : self._step_width], strip[:, self._step_width :]
        self._placed: list[tuple[Painter, np.ndarray]] = []
        for row in self._rows:
            *lefts, row_width = _left_edges(row)
            row_height = max(painter.size[1] for painter in row)
            for painter, left in zip(row, lefts, strict=True):
                left += (width - row_width) // 2
                down = top + (row_height - painter.size[1]) // 2
                place = area[down : down + painter.size[1], left : left + painter.size[0]]
                painter.prepare(place)
                self._placed.append((painter, place))
            top += row_height

    def paint(self, t: int) -> None:
        if t != self._painted:
            text_drawing.write_readout(self._step_strip, self._step_text(t))
            if self._returns is not None:
                text_drawing.write_readout(self._return_strip, f"return {format_return(self._returns[t])}")
            for painter, area in self._placed:
                painter.paint(area, t)
            self._painted = t

    def _step_text(self, t: int) -> str:
        return f"step {t:,} / {self._steps:,}"


def _left_edges(row: Sequence[Painter]) -> list[int]:
    """The x at which each painter of a row starts, and then the row's width. Charts have margins of their own."""
    edges = [0]
    for painter, following in zip(row, [*row[1:], None], strict=True):
        apart = isinstance(painter, PicturePainter) and isinstance(following, PicturePainter)
        edges.append(edges[-1] + painter.size[0] + (_MARGIN if apart else 0))
    return edges
