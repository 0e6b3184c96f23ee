"""The image sequences of the player. A layer is a column of pictures, or of maps such as saliency or attention."""

import abc
import functools
import threading
from typing import TypedDict

import numpy as np
from numpy.typing import NDArray

from ....schema.episode import Episode
from ....schema.errors import Error
from ...episode_data import series
from ...episode_data.value_ranges import Range, finite_range, to_levels
from ...plots.colours import colour_table
from ...rendering.images import ImageColumn, mark_missing, to_bytes
from ...rendering.panels import Mask, Picture
from .encoding import key_of

MASK_COLOURS = colour_table(Mask().cmap)
_SCAN_VALUES = 1 << 20  # How many values are read at a time to find a column's range.


class LayerDescription(TypedDict):
    rows: int
    size: tuple[int, int]  # Width and height.
    range: Range | None  # The values at the two ends of a map's colour scale.


class Layer(abc.ABC):
    """One RGB image for each row of a column. Nothing is read until one is asked for."""

    def __init__(self, track: Episode, column: str) -> None:
        self.track, self.column = track, column
        self.key = key_of(None if column == "frame" else track.agents[0], type(self).__name__, column)
        self._lock = threading.Lock()  # A page asks for several images at once.

    @functools.cached_property
    def description(self) -> LayerDescription:
        steps = len(self.track)
        final = series.read_rows(self.track, self.column, steps, steps + 1)
        rows = steps if np.ma.getmaskarray(final).all() else steps + 1  # A final observation may be absent.
        with self._lock:
            height, width, _ = self._rgb(0).shape
        return {"rows": rows, "size": (width, height), "range": self._range()}

    def rgb(self, row: int) -> NDArray[np.uint8]:
        if not 0 <= row < self.description["rows"]:
            raise Error(f"{self.column} has no picture in row {row}.")
        with self._lock:
            return np.ascontiguousarray(self._rgb(row))

    @abc.abstractmethod
    def _rgb(self, row: int) -> NDArray[np.uint8]: ...

    def _range(self) -> Range | None:
        return None


class PictureLayer(Layer):
    def __init__(self, track: Episode, column: str, layout: str | None = None) -> None:
        super().__init__(track, column)
        self._layout = layout

    @functools.cached_property
    def _images(self) -> ImageColumn:
        return ImageColumn(self.track, Picture(self.column), self._layout)

    def _rgb(self, row: int) -> NDArray[np.uint8]:
        return self._images.rgb(row)


class MapScale:
    """One colour scale for a whole column of maps, so that its steps and its heads can be compared."""

    def __init__(self, track: Episode, name: str) -> None:
        self._track, self._name = track, name

    @functools.cached_property
    def range(self) -> Range:
        """From zero to the extreme values, however small those are."""
        block = max(1, _SCAN_VALUES // series.read_rows(self._track, self._name, 0, 1).size)
        starts = range(0, len(self._track) + 1, block)
        least, most = finite_range(series.read_rows(self._track, self._name, start, start + block) for start in starts)
        low, high = min(least, 0.0), max(most, 0.0)
        return (low, high) if low < high else (0.0, 1.0)


class MapLayer(Layer):
    """Maps at their own resolution, in the colours of a video's `Mask` panel. `column` must select two axes."""

    def __init__(self, track: Episode, column: str, scale: MapScale) -> None:
        super().__init__(track, column)
        self._scale = scale

    def _rgb(self, row: int) -> NDArray[np.uint8]:
        values = series.read_rows(self.track, self.column, row, row + 1)[0].astype(np.float64)
        levels = to_levels(values, self._scale.range)
        return mark_missing(MASK_COLOURS[to_bytes(levels)], levels[..., None])

    def _range(self) -> Range:
        return self._scale.range
