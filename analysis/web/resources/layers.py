"""The image sequences of the player. A layer is a column of pictures, or of maps such as saliency or attention."""

import abc
import functools
import threading
from collections.abc import Iterator
from typing import Any, TypedDict

import numpy as np
from matplotlib.colors import to_rgb
from numpy.typing import NDArray

from ....schema.episode import Episode
from ....schema.errors import Error
from ...episode_data import series
from ...episode_data.value_ranges import Range, finite_range, to_levels
from ...plots.colours import BLANK_COLOUR, colour_table
from ...rendering.images import ImageColumn, mark_missing, to_bytes
from ...rendering.panels import Mask, Picture
from .encoding import key_of

MASK_COLOURS = colour_table(Mask().cmap)
_BLANK = to_bytes(np.array(to_rgb(BLANK_COLOUR)))  # The colour of a missing pixel.
_SCAN_VALUES = 1 << 20  # How many values are read at a time to find a column's range.
_DIMMEST = 32  # Bytes that all stay below this are codes, as MiniGrid's are, and would be drawn black.


class LayerDescription(TypedDict):
    rows: int
    size: tuple[int, int]  # Width and height.
    range: Range | None  # The values at the two ends of a map's colour scale.
    remarks: list[str]  # How the images differ from the stored values.


class Layer(abc.ABC):
    """One RGB image for each row of a column. Nothing is read until one is asked for."""

    def __init__(self, track: Episode, column: str) -> None:
        self.track, self.column = track, column
        self.key = key_of(None if column == "frame" else track.agents[0], type(self).__name__, column)
        self._lock = threading.Lock()  # A page asks for several images at once.

    @functools.cached_property
    def description(self) -> LayerDescription:
        with self._lock:
            height, width, _ = self._rgb(0).shape
        rows = len(series.rows_of(self.track, self.column))
        return {"rows": rows, "size": (width, height), "range": self._range(), "remarks": self._remarks()}

    def rgb(self, row: int) -> NDArray[np.uint8] | None:
        """None if every value of the row is absent or NaN."""
        if not 0 <= row < self.description["rows"]:
            raise Error(f"{self.column} has no picture in row {row}.")
        with self._lock:
            picture = self._rgb(row)
            is_absent = (picture[0, 0] == _BLANK).all() and np.isnan(self._levels(row)).all()
        return None if is_absent else np.ascontiguousarray(picture)

    @abc.abstractmethod
    def _levels(self, row: int) -> NDArray[Any]:
        """The values scaled from 0 to 1, with NaN where one is missing."""

    @abc.abstractmethod
    def _rgb(self, row: int) -> NDArray[np.uint8]: ...

    def _range(self) -> Range | None:
        return None

    def _remarks(self) -> list[str]:
        return []


class PictureLayer(Layer):
    def __init__(self, track: Episode, column: str, layout: str | None = None) -> None:
        super().__init__(track, column)
        self._layout = layout

    def _remarks(self) -> list[str]:
        return [f"brightened: white is {self._greatest_code}"] if self._greatest_code else []

    @functools.cached_property
    def _greatest_code(self) -> int | None:
        """None for an ordinary picture, which its first block of rows usually shows."""
        greatest, name = 0, series.parse_column(self.track, self.column)[0]
        for block in _blocks(self.track, name) if name != "frame" else ():
            if block.dtype != np.uint8 or (greatest := int(np.ma.filled(block, 0).max(initial=greatest))) >= _DIMMEST:
                return None
        return greatest or None

    @functools.cached_property
    def _images(self) -> ImageColumn:
        return ImageColumn(self.track, Picture(self.column, vmax=self._greatest_code), self._layout)

    def _levels(self, row: int) -> NDArray[Any]:
        return self._images.levels(row)

    def _rgb(self, row: int) -> NDArray[np.uint8]:
        return self._images.rgb(row)


def _blocks(track: Episode, name: str) -> Iterator[NDArray[Any]]:
    rows = max(1, _SCAN_VALUES // series.read_rows(track, name, 0, 1).size)
    return (series.read_rows(track, name, start, start + rows) for start in range(0, len(track) + 1, rows))


class MapScale:
    """One colour scale for a whole column of maps, so that its steps and its heads can be compared."""

    def __init__(self, track: Episode, name: str) -> None:
        self._track, self._name = track, name

    @functools.cached_property
    def range(self) -> Range:
        """From zero to the extreme values, however small those are."""
        least, most = finite_range(_blocks(self._track, self._name))
        low, high = min(least, 0.0), max(most, 0.0)
        return (low, high) if low < high else (0.0, 1.0)


class MapLayer(Layer):
    """Maps at their own resolution, in the colours of a video's `Mask` panel. `column` must select two axes."""

    def __init__(self, track: Episode, column: str, scale: MapScale) -> None:
        super().__init__(track, column)
        self._scale = scale

    def _range(self) -> Range:
        return self._scale.range

    def _levels(self, row: int) -> NDArray[Any]:
        values = series.read_rows(self.track, self.column, row, row + 1)[0]
        return to_levels(values.astype(np.float64), self._scale.range)

    def _rgb(self, row: int) -> NDArray[np.uint8]:
        levels = self._levels(row)
        return mark_missing(MASK_COLOURS[to_bytes(levels)], levels[..., None])
