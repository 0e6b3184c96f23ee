"""Reads stored images of any layout and value range as RGB, a block of rows at a time, and paints them."""

import functools
from collections.abc import Iterable
from typing import Protocol

import numpy as np
from matplotlib.colors import to_rgb
from PIL import Image

from ...schema.episode import Episode
from ...schema.errors import warn
from ..episode_data import series, value_ranges
from ..episode_data.clips import BlockCache, Timeline
from ..episode_data.image_layouts import fits, infer_layout
from ..episode_data.value_ranges import Range
from ..plots.colours import BLANK_COLOUR, colour_table
from . import text_drawing
from .panels import Picture

_BLOCK_BYTES = 1 << 22
_ENLARGE_TO = 400


class ImageSource(Protocol):
    """One RGB image for each row of a column."""

    rows: int  # T, or T + 1 as for observations.
    last: int  # The last row that has an image. A final observation may be absent.
    range: Range  # The values for black and white, or a mask's for 0 and 1.
    uses_given_layout: bool  # Whether the video's `layout` applies to it.

    def rgb(self, row: int) -> np.ndarray:
        """A uint8 array [height, width, 3]."""


class ImageColumn:
    """The images in a `Picture` panel's column.

    `layout` is the video's, used if the panel states none and it can apply to this column. With `mask`, the
    values are scaled as a mask's. Their range is that of the rows in `clip`.
    """

    def __init__(
        self, episode: Episode, panel: Picture, layout: str | None = None, mask: bool = False, clip: range | None = None
    ) -> None:
        stored = series.rows_of(episode, panel.column)
        first = stored[:1]
        self.shape: tuple[int, ...] = first.shape[1:]
        self.rows = len(stored)
        self.last = len(episode) - bool(np.ma.getmaskarray(stored[len(episode) :]).all())
        name, root = series.name_in_errors(panel.column), series.root_name(panel.column)
        mask = mask or root == "mask"
        wrappers = [wrapper["name"].lower() for wrapper in episode.run.provenance["wrappers"]]
        stack_wrapper = root in ("observation", "next_observation") and any("stack" in wrapper for wrapper in wrappers)
        if layout is not None and (
            root == "frame" or len(self.shape) == 2 or (mask and (1 in self.shape or not fits(layout, self.shape)))
        ):
            layout = None
        self.layout = infer_layout(stored, name, stack_wrapper, panel.layout or layout)
        self.uses_given_layout = layout is not None and panel.layout is None
        shown, size = Timeline(episode, self.rows).rows_in(clip), max(1, _BLOCK_BYTES // first.nbytes)
        pixels = functools.partial(_pixels, self.layout)  # A method would make a cycle, and delay freeing.
        self._images = BlockCache(lambda rows: pixels(stored[rows]), size, shown.stop)
        in_colour = pixels(first).shape[-1] == 3
        # One range for the whole clip, so that the picture does not flicker. With both limits, nothing is read for it.
        inferred = (0.0, 1.0)
        if panel.vmin is None or panel.vmax is None:

            def blocks() -> Iterable[np.ndarray]:
                return (pixels(stored[start : min(start + size, shown.stop)]) for start in shown[::size])

            inferred = value_ranges.pixel_range(blocks, first.dtype, mask, rendered=root == "frame" and in_colour)
        self.range = value_ranges.with_limits(inferred, panel.vmin, panel.vmax)
        self._colours = None
        if panel.cmap is not None:
            if in_colour:
                warn(f"cmap has no effect on {name}, which is in colour. Leave it out, or pick one of the channels.")
            self._colours = colour_table(panel.cmap)

    def levels(self, row: int) -> np.ndarray:
        """One image scaled to 0 for black and 1 for white, with NaN where a value is missing."""
        return value_ranges.to_levels(self._images[row], self.range).astype(np.float32, copy=False)

    def rgb(self, row: int) -> np.ndarray:
        image = self._images[row]
        if type(image) is np.ndarray and image.dtype == np.uint8 and self.range == (0, 255):
            return self._to_rgb(image)
        levels = self.levels(row)
        return mark_missing(self._to_rgb(to_bytes(levels)), levels)

    def _to_rgb(self, image: np.ndarray) -> np.ndarray:
        if image.shape[2] == 3:
            return image
        return image.repeat(3, axis=2) if self._colours is None else self._colours[image[..., 0]]


def _pixels(layout: str, rows: np.ndarray) -> np.ndarray:
    """Stored rows as [rows, height, width, 1 or 3], without alpha and the older frames of a stack."""
    if "s" in layout:
        rows = rows[:, -1] if layout[0] == "s" else rows[..., -1]
    if "c" not in layout:
        return rows[..., None]
    return (rows.transpose(0, 2, 3, 1) if "chw" in layout else rows)[..., :3]


def to_bytes(levels: np.ndarray) -> np.ndarray:
    """Scale levels from 0 to 1 to the nearest of 0 to 255. NaN becomes 0."""
    return (np.fmax(levels, 0) * 255 + 0.5).astype(np.uint8)


def mark_missing(picture: np.ndarray, levels: np.ndarray) -> np.ndarray:
    """Colour the pixels whose level is NaN, in place. They would otherwise look like zeros."""
    absent = np.isnan(levels)
    if absent.any():
        picture[absent.any(axis=2)] = to_bytes(np.array(to_rgb(BLANK_COLOUR)))
    return picture


class PicturePainter:
    """Paints an image scaled to fit `size`. With no size, `enlarge` scales a small image up by an integer factor.

    An agent's image is blank before its first step. A step without an image of its own shows the latest one, faded:
    that is where an agent does not act, or a final observation is absent. The latter is written on the image.
    """

    def __init__(
        self, track: Episode, source: ImageSource, clip: range, size: tuple[int, int] | None, title: str, enlarge: bool
    ) -> None:
        self._source = source
        self.uses_given_layout = source.uses_given_layout
        self._timeline = Timeline(track, source.rows)
        self._title = title
        self._top = text_drawing.LINE_HEIGHT if title else 0
        height, width, _ = source.rgb(self._timeline.rows_in(clip).start).shape
        if size is None:
            scale = float(max(1, min(_ENLARGE_TO // height, 2 * _ENLARGE_TO // width))) if enlarge else 1.0
            self.size = (int(width * scale), int(height * scale) + self._top)
        else:
            scale = min(size[0] / width, max(1, size[1] - self._top) / height)
            self.size = (size[0], max(size[1], self._top + 1))
        self._scaled_size = (max(1, round(width * scale)), max(1, round(height * scale)))
        # An integer scale keeps pixels sharp. Any other is interpolated, or thin lines would flicker.
        self._filter = Image.Resampling.NEAREST if scale.is_integer() else Image.Resampling.BILINEAR

    def has_own_row(self, t: int) -> bool:
        """Whether step t has an image of its own, and not a faded earlier one or none."""
        row, current = self._timeline.row_at(t)
        return current and row <= self._source.last

    def prepare(self, area: np.ndarray) -> None:
        if self._title:
            text_drawing.write(area[: self._top], text_drawing.shorten_to_width(self._title, self.size[0] - 8), 4)

    def paint(self, area: np.ndarray, t: int) -> None:
        width, height = self._scaled_size
        left, top = (self.size[0] - width) // 2, (self.size[1] + self._top - height) // 2
        target = area[top : top + height, left : left + width]
        row, current = self._timeline.row_at(t)
        if absent := row > self._source.last:
            row, current = self._source.last, False
        if row < 0:
            target[...] = 255
            return
        picture = self._source.rgb(row)
        if not current:
            picture = picture // 3 + 170
        if picture.shape[:2] != (height, width):
            picture = np.asarray(Image.fromarray(picture).resize(self._scaled_size, self._filter))
        target[...] = picture
        if absent and height >= text_drawing.LINE_HEIGHT:
            text_drawing.write(target[: text_drawing.LINE_HEIGHT], " no final image ")
