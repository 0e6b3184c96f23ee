"""`analysis.video`: writes one episode, or a grid of several, as a video file."""

import base64
import html
import os
import threading
import urllib.parse
from collections.abc import Iterable, Sequence
from concurrent.futures import CancelledError
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from ...schema.arguments import positive_number, whole_number
from ...schema.episode import Episode
from ...schema.errors import Error
from ...schema.runtime.terminal import printable, progress_bar
from ..episode_data import clips, series
from ..episode_data.image_layouts import warn_of_unused_layout
from ..output_files import PathLike, creating, destination, file_stem
from .encoders import ENCODERS
from .montage import MAX_EPISODES, Montage
from .panels import PanelsArgument

_DEFAULT_AROUND = 20
_DEFAULT_FPS = 30.0
_MAX_EMBEDDED_BYTES = 20_000_000  # A notebook is saved with its outputs, and slows as it grows.

# Before Python 3.12, only the platform's own kind of path can be subclassed.
if TYPE_CHECKING:
    _NativePath = Path
else:
    _NativePath = type(Path())


class VideoPath(_NativePath):
    """A path like any other, which a notebook shows as the video that it names."""

    def __repr__(self) -> str:
        return repr(Path(self))

    def _repr_html_(self) -> str | None:
        extension = self.suffix.lower()
        if extension not in ENCODERS or not self.is_file():  # `parent` and `with_suffix` give this class too.
            return None
        caption, size = html.escape(printable(str(self))), self.stat().st_size
        if size <= _MAX_EMBEDDED_BYTES:
            media = "image/gif" if extension == ".gif" else f"video/{extension[1:]}"
            source = f"data:{media};base64,{base64.b64encode(self.read_bytes()).decode()}"
        elif self.absolute().drive != Path.cwd().drive:  # On Windows, no relative path leads to another drive.
            return None
        else:
            source = urllib.parse.quote(os.fsencode(Path(os.path.relpath(self)).as_posix()))
            caption += f" ({size / 1e6:,.0f} MB: played from its file, and not saved in the notebook)"
        attributes = f'src="{source}" style="max-width: 100%"'
        player = (
            f'<img {attributes} alt="{caption}">'
            if extension == ".gif"
            else f"<video {attributes} controls loop muted></video>"
        )
        return f"<div>{player}<br><small>{caption}</small></div>"


def video(
    episode: Episode | Iterable[Episode] | Any,
    path: PathLike,
    *,
    panels: PanelsArgument = None,
    start: int | None = None,
    stop: int | None = None,
    around: int = _DEFAULT_AROUND,
    fps: float | None = None,
    layout: str | None = None,
    overwrite: bool = False,
    progress: bool | None = None,
) -> Path:
    """Write an episode as an .mp4, a .gif or a .webm, and return the path. In a folder, it is named for the episode.

    There are T + 1 pictures. Picture t shows frame t and the decisions up to the one made on it, and
    picture T repeats the last decision. Frames stream from disk, so any length fits in memory. In a
    notebook, the path that is returned shows as the video.

    Args:
        episode: An episode, one agent's track, or several episodes. Those are shown in a grid, in step,
            each staying on its last picture until the longest ends. Or moments: the rows of any query of an open
            database that have `run` or `run_id`, `episode` and `t`. Those are aligned on `t`.
        panels: A list of what to show. Each is a `Picture`, `View`, `Mask`, `Heatmap`, `Line` or `Text`;
            "overlay", "masked" or "attention"; or else a column's name, an array or a function of the
            episode, drawn by its shape. The default is the frame beside the probabilities, if it has them.
            Where there are no frames, "frame" is drawn from the scene.
        start, stop: Show and read only these steps of each episode, counted as in a slice, and then the picture
            that they lead to. The captions keep the episode's own step numbers and return so far.
        around: For moments, how many steps to show before and after each. An episode that has fewer waits on its
            first picture, or stays on its last.
        fps: Pictures a second, by default the environment's own rate, or 30 if it has none.
        layout: The axes of the observation, such as "chw", where they are ambiguous. See `Picture`.
        progress: Whether to show a progress bar, by default only in a terminal or a notebook.
    """
    moments: list[int] = []
    if isinstance(episode, dict) or hasattr(episode, "__arrow_c_stream__"):
        from ..moments import moments_of  # DuckDB is slow to import.

        if (start, stop) != (None, None):
            raise Error("start and stop are for episodes. Give around (--around) for the steps of moments.")
        episode, moments = moments_of(episode, MAX_EPISODES)
    elif around != _DEFAULT_AROUND:
        raise Error("around is for moments, which are rows of run, episode and t (--sql). Give start and stop.")
    episodes = series.as_episode_list(episode)
    target = destination(path, ENCODERS, overwrite, f"{file_stem(episodes[0])}.mp4" if len(episodes) == 1 else None)
    rate = frame_rate(episodes, fps)
    montage = Montage(episodes, panels, layout, start, stop, moments, whole_number("around", around, 1))
    clips.warn_of_late_stop(episodes, stop)
    if layout is not None and not montage.uses_given_layout:
        warn_of_unused_layout(layout)
    writer = VideoWriter(montage)
    with progress_bar(progress, target.name, len(writer), lambda: (writer.done, "pictures")):
        writer.write(target, rate)
    return VideoPath(target)


def frame_rate(episodes: Sequence[Episode], fps: float | None) -> float:
    """`fps` if it is given, or else the environments' own rate, which must be the same for all the episodes."""
    if fps is not None:
        rate = positive_number("fps", fps)
    else:
        rates = sorted({episode.run.provenance["fps"] or _DEFAULT_FPS for episode in episodes})
        if len(rates) > 1:
            listed_rates = " and ".join(f"{rate:g}" for rate in rates)
            raise Error(f"the episodes play at {listed_rates} pictures a second. Choose one rate with fps= (--fps).")
        rate = rates[0]
    if not 0.01 <= rate <= 1000:
        raise Error(f"fps must be from 0.01 to 1,000, not {rate:g}.")
    return rate


class VideoWriter:
    """Writes a montage to a file. Another thread may read `done`, the pictures drawn so far, or set `cancelled`."""

    def __init__(self, montage: Montage, cancelled: threading.Event | None = None) -> None:
        self._montage = montage
        self._cancelled = cancelled or threading.Event()
        self.done = 0

    def __len__(self) -> int:
        return len(self._montage)

    def picture(self, t: int) -> np.ndarray:
        if self._cancelled.is_set():
            raise CancelledError
        self.done = t + 1
        return self._montage.picture(t)

    def write(self, target: Path, fps: float) -> None:
        with creating(target) as temporary, temporary.open("w+b") as file:
            ENCODERS[target.suffix.lower()](file, self, fps)
