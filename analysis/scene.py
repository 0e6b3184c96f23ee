"""The pictures of a video: panels side by side, under a line that gives the step and the return."""

import math
from typing import Any, Protocol

import numpy as np

from ..schema.episode import Episode
from . import figures, lettering, series
from .charts import HeatmapPainter, LinePainter
from .images import Images, PicturePainter
from .panels import Heatmap, Panel, Picture, panels_for

_MARGIN = 8


class Painter(Protocol):
    size: tuple[int, int]

    def prepare(self, area: np.ndarray) -> None:
        """Paint what never changes."""

    def paint(self, area: np.ndarray, t: int) -> None: ...


def _painter(episode: Episode, panel: Panel) -> Painter:
    if isinstance(panel, Picture):
        return PicturePainter(Images(episode, panel), panel)
    return HeatmapPainter(episode, panel) if isinstance(panel, Heatmap) else LinePainter(episode, panel)


class Scene:
    """Picture t, of T + 1, shows frame t, the decisions up to the one made on it, and the reward before it."""

    def __init__(self, episode: Episode, panels: Any) -> None:
        painters = [_painter(episode, panel) for panel in panels_for(episode, panels)]
        self._returns = _returns_so_far(episode)
        across = len(painters) if len(painters) <= 3 else math.ceil(math.sqrt(len(painters)))
        rows = [painters[start : start + across] for start in range(0, len(painters), across)]
        widths = [sum(painter.size[0] for painter in row) for row in rows]
        heights = [max(painter.size[1] for painter in row) for row in rows]

        # The step and the return keep their places, however many digits they have.
        extremes = (np.nanmin(self._returns), np.nanmax(self._returns), -0.0123, -1.23e-5)
        step_width = lettering.readout_width(self._step_text(len(episode)))
        return_width = max(lettering.readout_width(f"  return {figures.amount(value)}") for value in extremes)
        readout, title = step_width + return_width + 2 * _MARGIN, series.caption(episode)
        width = max(*widths, readout)
        line = lettering.LINE_HEIGHT
        top = line if min(lettering.width_of(title), 300) + readout <= width else 2 * line

        # H.264 needs even sides. Pad, never scale.
        height = top + sum(heights)
        self._canvas = np.full((height + height % 2, width + width % 2, 3), 255, np.uint8)
        room = width - 2 * _MARGIN - (readout - _MARGIN) * (top == line)
        lettering.write(self._canvas[:line], lettering.fitted(title, room), _MARGIN)
        strip = self._canvas[top - line : top, width - readout + _MARGIN : width - _MARGIN]
        self._step_strip, self._return_strip = strip[:, :step_width], strip[:, step_width:]
        self._placed = []
        for row, row_width, row_height in zip(rows, widths, heights, strict=True):
            left = (width - row_width) // 2
            for painter in row:
                down = top + (row_height - painter.size[1]) // 2
                area = self._canvas[down : down + painter.size[1], left : left + painter.size[0]]
                painter.prepare(area)
                self._placed.append((painter, area))
                left += painter.size[0]
            top += row_height

    def __len__(self) -> int:
        return len(self._returns)

    def picture(self, t: int) -> np.ndarray:
        """A uint8 array [height, width, 3], which the next call overwrites."""
        lettering.write_readout(self._step_strip, self._step_text(t))
        lettering.write_readout(self._return_strip, f"return {figures.amount(self._returns[t])}")
        for painter, area in self._placed:
            painter.paint(area, t)
        return self._canvas

    def _step_text(self, t: int) -> str:
        return f"step {t:,} / {len(self) - 1:,}"


def _returns_so_far(episode: Episode) -> np.ndarray:
    """[T + 1]: the reward that has come back before each picture, summed over agents."""
    rewards = np.zeros(len(episode) + 1)
    if episode._agent or episode.agents == [""]:
        rewards[1:] = episode["reward"]
    else:
        for track in map(episode.agent, episode.agents):
            np.add.at(rewards, track["t"] + 1, track["reward"])
    return np.cumsum(rewards)
