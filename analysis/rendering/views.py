"""The pictures of a `View` panel, drawn from an episode's scene."""

import numpy as np

from ...schema.episode import Episode
from ...schema.errors import NotFound
from ...schema.scenes.stored import SceneRow, read_scene
from ..episode_data.clips import BlockCache
from ..scenes.drawing import draw_row, size_of, warn_of_left_out
from .panels import View

_ROWS_AT_ONCE = 256


class ViewImages:
    """An `ImageSource`. Of the scene, it reads only the rows of the clip, and the last."""

    uses_given_layout = False

    def __init__(self, episode: Episode, panel: View, clip: range) -> None:
        self._episode, self._panel = episode, panel
        self.rows, self.range = len(episode) + 1, (0.0, 255.0)
        self.last = len(episode) - (read_scene(episode, len(episode), self.rows)[0] is None)
        self._scene = BlockCache(lambda rows: read_scene(episode, rows.start, rows.stop), _ROWS_AT_ONCE, clip.stop)
        model = self._row(min(clip.start, self.last)).model
        self._size = size_of(model, panel.size)
        warn_of_left_out(model)

    def rgb(self, row: int) -> np.ndarray:
        return draw_row(self._row(min(row, self.last)), self._panel.camera, self._size, self._panel.shadows)

    def _row(self, row: int) -> SceneRow:
        if (found := self._scene[row]) is None:
            raise NotFound(
                f"the scene of {self._episode._title()} stops before step {row}, where it could not be read."
            )
        return found
