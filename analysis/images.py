"""Stored images, in whatever layout and range, as RGB pictures read a few at a time."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from PIL import Image

from ..schema.episode import Episode
from ..schema.errors import Error
from . import figures, lettering, series
from .panels import Picture

_LAYOUTS = ("hw", "hwc", "chw", "shw", "shwc", "schw")
_CHANNELS = (1, 3, 4)
_SMALLEST_SIDE = 5  # Of an image. A shorter axis holds channels or stacked frames.
_BLOCK_BYTES = 1 << 22
_ENLARGE_TO = 400


def layout_of(shape: tuple[int, ...], name: str, stacked: bool, given: str | None) -> str:
    """Name the axes of one step's image. `stacked` says that a wrapper stacked the frames."""
    if given is not None:
        if (
            given not in _LAYOUTS
            or len(given) != len(shape)
            or ("c" in given and shape[given.index("c")] not in _CHANNELS)
        ):
            raise Error(f"layout={given!r} does not fit {name}, of shape {shape}. Choose from {', '.join(_LAYOUTS)}.")
        return given
    if len(shape) == 2:
        return "hw"
    stack, image = ("s", shape[1:]) if len(shape) == 4 else ("", shape)
    if len(image) == 3:
        first, _, last = image
        if stacked and not stack:
            return "shw"
        if last in _CHANNELS and (name == "frame" or (first >= _SMALLEST_SIDE and last != 4)):
            return stack + "hwc"
        if last >= _SMALLEST_SIDE and first < _SMALLEST_SIDE and (first in (1, 3) or not stack):
            return stack + "chw" if first in (1, 3) else "shw"
    raise Error(
        f"cannot tell which axes of {name}, of shape {shape}, are the picture. "
        f"Say so with Picture(..., layout=), one of {', '.join(_LAYOUTS)}, or pass a function that picks them."
    )


class Images:
    """The rows of a picture panel's column. `rgb(t)` is a uint8 array [height, width, 3]."""

    def __init__(self, episode: Episode, panel: Picture) -> None:
        self._episode, self._column = episode, panel.column
        self._whole = None if isinstance(panel.column, str) else series.fetch(episode, panel.column)
        self._first, self._block = 0, self._read(0, 1)
        self._block_rows = max(1, _BLOCK_BYTES // self._block.nbytes)
        self.last = len(episode) - 1 + len(self._read(len(episode), len(episode) + 1))
        name = series.name_of(panel.column) or "the array"
        wrappers = [wrapper["name"] for wrapper in episode.run.provenance["wrappers"]]
        stacked = name == "observation" and "FrameStackObservation" in wrappers
        self._layout = layout_of(self._block.shape[1:], name, stacked, panel.layout)
        self._range = self._value_range(panel.vmin, panel.vmax)
        self._colours = None
        if panel.cmap is not None:
            self._colours = figures.colour_map(panel.cmap)(np.linspace(0, 1, 256), bytes=True)[:, :3]

    def values(self, t: int) -> np.ndarray:
        """One image as it is stored, [height, width, channels]. Past the last, the last."""
        t = min(t, self.last)
        if not self._first <= t < self._first + len(self._block):
            self._first, self._block = t, self._read(t, t + self._block_rows)
        image = np.ma.filled(self._block[t - self._first], 0)
        image = image[-1] if self._layout[0] == "s" else image
        return np.moveaxis(image, 0, -1)[..., :3] if "chw" in self._layout else np.atleast_3d(image)[..., :3]

    def rgb(self, t: int) -> np.ndarray:
        image = self.values(t)
        if image.dtype != np.uint8 or self._range != (0, 255):
            low, high = self._range
            image = (
                np.nan_to_num((image.astype(np.float32) - low) * (255 / (high - low)))
                .clip(0, 255)
                .round()
                .astype(np.uint8)
            )
        if image.shape[2] == 3:
            return image
        return image.repeat(3, axis=2) if self._colours is None else self._colours[image[..., 0]]

    def _read(self, start: int, stop: int) -> np.ndarray:
        if self._whole is not None:
            return self._whole[start:stop]
        assert isinstance(self._column, str)
        return series.numeric(self._episode.read(self._column, start, stop), self._column)

    def _blocks(self) -> Iterator[np.ndarray]:
        return (self._read(start, start + self._block_rows) for start in range(0, self.last + 1, self._block_rows))

    def _value_range(self, vmin: float | None, vmax: float | None) -> tuple[float, float]:
        """The values for black and white: one pair for the whole episode, so that the picture does not flicker."""
        low, high = 0.0, 255.0
        if self._block.dtype != np.uint8 and None in (vmin, vmax):
            least, most = np.inf, -np.inf
            for block in self._blocks():
                finite = np.ma.masked_invalid(block).compressed()
                if finite.size:
                    least, most = min(least, float(finite.min())), max(most, float(finite.max()))
            if least >= 0 and most <= 1:
                high = 1.0
            elif least < most and not (least >= 0 and 32 <= most <= 255):
                low, high = least, most
        low, high = low if vmin is None else vmin, high if vmax is None else vmax
        if not low < high:
            raise Error(f"vmin must be below vmax, and they are {low:g} and {high:g}.")
        return low, high


class PicturePainter:
    """Paints a picture at its own size, enlarged by a whole factor if it is small, or fitted to `size`."""

    def __init__(self, images: Any, panel: Picture) -> None:
        self._images = images
        self._title = panel.title
        self._top = lettering.LINE_HEIGHT if panel.title else 0
        height, width, _ = images.rgb(0).shape
        if panel.size is None:
            scale = float(max(1, min(_ENLARGE_TO // height, 2 * _ENLARGE_TO // width)))
            self.size = (int(width * scale), int(height * scale) + self._top)
        else:
            scale = min(panel.size[0] / width, max(1, panel.size[1] - self._top) / height)
            self.size = (panel.size[0], max(panel.size[1], self._top + 1))
        self._shown = (max(1, round(width * scale)), max(1, round(height * scale)))
        # Whole factors keep each pixel as it was. Others are smoothed, or thin lines would come and go.
        self._filter = Image.Resampling.NEAREST if scale.is_integer() else Image.Resampling.BILINEAR

    def prepare(self, area: np.ndarray) -> None:
        if self._title:
            lettering.write(area[: self._top], lettering.fitted(self._title, self.size[0] - 8), 4)

    def paint(self, area: np.ndarray, t: int) -> None:
        picture = self._images.rgb(t)
        width, height = self._shown
        if picture.shape[:2] != (height, width):
            picture = np.asarray(Image.fromarray(picture).resize(self._shown, self._filter))
        left, top = (self.size[0] - width) // 2, (self.size[1] + self._top - height) // 2
        area[top : top + height, left : left + width] = picture
