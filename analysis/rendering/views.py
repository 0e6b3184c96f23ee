"""The pictures of a `View` panel, drawn from an episode's scene."""

import numpy as np

from ...schema.episode import Episode
from ...schema.errors import NotFound
from ...schema.scenes.stored import SceneRow, read_scene
from ..scenes.drawing import draw_row, size_of, warn_of_left_out
from .panels import View

_ROWS_AT_ONCE = 256


class ViewImages:
    """An `ImageSource`. Of the scene, it reads only the rows from `first` to `stop`, and the last."""

    range = (0.0, 255.0)
    uses_given_layout = False

    def __init__(self, episode: Episode, panel: View, first: int, stop: int) -> None:
        self._episode, self._panel, self._stop = episode, panel, stop
        self.rows = len(episode) + 1
        self.last = len(episode) - (read_scene(episode, len(episode), self.rows)[0] is None)
        self._first, self._block = 0, list[SceneRow | None]()
        model = self._row(min(first, self.last)).model
        self._size = size_of(model, panel.size)
        warn_of_left_out(model)

    def rgb(self, row: int) -> np.ndarray:
        return draw_row(self._row(min(row, self.last)), self._panel.camera, self._size, self._panel.shadows)

    def _row(self, row: int) -> SceneRow:
        if not self._first <= row < self._first + len(self._block):
            self._first, self._block = (
                row,
                read_scene(self._episode, row, min(max(row + 1, self._stop), row + _ROWS_AT_ONCE)),
            )
        if (found := self._block[row - self._first]) is None:
            raise NotFound(
                f"the scene of {self._episode._title()} stops before step {row}, where it could not be read."
            )
        return found
