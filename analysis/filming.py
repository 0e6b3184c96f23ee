"""An episode as a video."""

from pathlib import Path
from typing import Any

import numpy as np

from ..schema.description import positive_number
from ..schema.episode import Episode
from ..schema.errors import Error
from ..schema.terminal import progress_bar
from . import series
from .encoders import ENCODERS
from .output import PathLike, creating, destination, file_stem
from .scene import Scene

_DEFAULT_FPS = 30.0


def video(
    episode: Episode,
    path: PathLike,
    *,
    panels: Any = None,
    fps: float | None = None,
    overwrite: bool = False,
    progress: bool | None = None,
) -> Path:
    """Write an episode as an .mp4 or a .gif, and return the path. In a folder, it is named for the episode.

    There are T + 1 pictures. Picture t shows frame t and the decisions up to the one made on it, and
    picture T repeats the last decision. Frames stream from disk, so any length fits in memory.

    Args:
        panels: A list of what to show. Each is a `Picture`, `Heatmap` or `Line`, or else a column's
            name, an array or a function of the episode, drawn by its shape. The default is the frame
            beside the probabilities, as far as the episode has them.
        fps: Pictures a second, by default the environment's own rate, or 30 if it has none.
        progress: Whether to show a progress bar, by default only in a terminal or a notebook.
    """
    series.check_episode(episode)
    target = destination(path, ENCODERS, overwrite, f"{file_stem(episode)}.mp4")
    rate = episode.run.provenance["fps"] or _DEFAULT_FPS if fps is None else positive_number("fps", fps)
    if not 0.01 <= rate <= 1000:
        raise Error(f"fps must be from 0.01 to 1,000, not {rate:g}.")
    with creating(target) as temporary, temporary.open("w+b") as file:
        pictures = _Counted(Scene(episode, panels))
        with progress_bar(progress, target.name, len(pictures), lambda: (pictures.done, "pictures")):
            ENCODERS[target.suffix.lower()](file, pictures, rate)
    return target


class _Counted:
    def __init__(self, scene: Scene) -> None:
        self._scene = scene
        self.done = 0

    def __len__(self) -> int:
        return len(self._scene)

    def picture(self, t: int) -> np.ndarray:
        if t == self.done:
            self.done += 1
        return self._scene.picture(t)
