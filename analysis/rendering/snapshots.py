"""Saves the panels of a video as PNG files, every few steps."""

import collections
import re
from pathlib import Path

import numpy as np
from PIL import Image

from ...schema.arguments import whole_number
from ...schema.episode import Episode
from ..episode_data import clips, clock, series
from ..episode_data.image_layouts import warn_of_unused_layout
from ..output_files import PathLike, creating, destination, file_stem, local_path
from .images import PicturePainter
from .montage import make_painters, uses_given_layout
from .panels import BoundPanel, PanelsArgument, bind_panels, default_columns, mask_columns
from .texts import TextPainter


def snapshots(
    episode: Episode,
    folder: PathLike,
    *,
    every: int = 25,
    start: int | None = None,
    stop: int | None = None,
    panels: PanelsArgument = None,
    layout: str | None = None,
    overwrite: bool = False,
) -> list[Path]:
    """Write a PNG of each panel at steps 0, `every`, 2 * `every` and so on, and return the paths.

    A picture has its stored size and nothing written on it, unless its panel gives a `size` or a `title`.
    Files are named like "ppo-episode3-step025-attention.png". An agent's pictures are written only for
    the steps on which it acted.

    Args:
        start, stop: Begin at `start` in place of 0, and end before `stop`, counted as in a slice. Only those steps
            are read, and the files are named for the episode's own step numbers.
        panels: As in `video`. For an episode with a mask of an image, the default is "observation",
            "mask", "masked" and "attention", and otherwise it is the video's.
        layout: The axes of the observation, such as "chw", where they are ambiguous. See `Picture`.
    """
    series.check_episode(episode)
    clip = clips.clip_of(episode, start, stop)
    clips.warn_of_late_stop([episode], stop)
    steps = clip[:: whole_number("every", every, 1)]
    bound = bind_panels(episode, default_snapshot_columns(episode) if panels is None else panels)
    [painters] = make_painters([bound], [clips.with_final_state(episode, clip)], layout, bare=True)
    if layout is not None and not uses_given_layout(painters):
        warn_of_unused_layout(layout)
    names, digits = _file_name_parts(bound), len(str(len(clock.parent_episode(episode))))
    jobs = [
        (destination(local_path(folder) / f"{stem}-step{t:0{digits}}-{name}.png", (".png",), overwrite), painter, t)
        for t in steps
        for (stem, name), painter in zip(names, painters, strict=True)
        if not isinstance(painter, PicturePainter | TextPainter) or painter.has_own_row(t)
    ]
    for target, painter, t in jobs:
        canvas = np.full((*painter.size[::-1], 3), 255, np.uint8)
        painter.prepare(canvas)
        painter.paint(canvas, t)
        with creating(target) as temporary:
            Image.fromarray(canvas).save(temporary, "PNG")
    return [target for target, _, _ in jobs]


def default_snapshot_columns(episode: Episode) -> list[str]:
    """The four views of an image mask if the episode has one, or else what a video shows by default."""
    if masks := mask_columns(episode):
        track = clock.tracks_with(episode, masks[0])[0]
        firsts = (track.read(column, 0, 1) for column in (masks[0], "observation"))
        if all(isinstance(first, np.ndarray) and first.ndim > 2 for first in firsts):
            return ["observation", "mask", "masked", "attention"]
    return default_columns(episode)


def _file_name_parts(bound: list[BoundPanel]) -> list[tuple[str, str]]:
    """The start and the end of each panel's file names. Panels of one name are told apart by their position."""
    names = [(file_stem(item.track), re.sub(r"[^\w.]+", "_", item.name).strip("_")[:60].lower()) for item in bound]
    counts = collections.Counter(names)
    return [
        (stem, name if name and counts[stem, name] == 1 else f"{name or 'panel'}-{position}")
        for position, (stem, name) in enumerate(names)
    ]
