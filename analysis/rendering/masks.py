"""Blends a mask, such as a saliency map, with the observation that it was made from."""

import numpy as np
from PIL import Image

from ...schema.episode import Episode
from ...schema.errors import Error
from ..episode_data import series
from ..plots.colours import colour_map
from .images import ImageColumn, mark_missing, to_bytes
from .panels import Mask, Picture

_LUMA = np.array([0.299, 0.587, 0.114], np.float32)  # BT.601, as OpenCV and Pillow make grey.


class MaskedImages:
    """The images of a `Mask` panel. Row t is mask t on observation t. The final observation has no mask, so no row."""

    def __init__(self, episode: Episode, panel: Mask, layout: str | None, clip: range) -> None:
        over = panel.over if isinstance(panel.over, Picture) else Picture(panel.over)
        rows = series.rows_of(episode, panel.column)
        column, shape = rows if isinstance(rows, np.ndarray) else panel.column, rows[:1].shape[1:]
        name = series.column_name(panel.column) or "the mask"
        if len(shape) < 2:
            raise Error(f"{name} has shape {shape}, so it is no map of an image. Draw it as a Heatmap, or reshape it.")
        self._images = ImageColumn(episode, over, layout, clip=clip)
        if len(shape) == 2:
            mask_layout = "hw"
        elif len(shape) == 3 and 1 in (shape[0], shape[2]):
            mask_layout = "chw" if shape[0] == 1 else "hwc"
        elif shape == self._images.shape:
            mask_layout = self._images.layout
        else:
            raise Error(
                f"{name} has shape {shape}, which is more than one map. "
                "Pick one or average them, as in Mask('mask[0]') or Mask('mask[mean]') (--mask)."
            )
        as_picture = Picture(column, layout=mask_layout, vmin=panel.vmin, vmax=panel.vmax)
        self._masks = ImageColumn(episode, as_picture, mask=True, clip=clip)
        self._style = panel.style
        self._colours = colour_map(panel.cmap)(np.arange(256) / 255)[:, :3].astype(np.float32)
        self.rows, self.last = min(self._images.rows, self._masks.rows), min(self._images.last, self._masks.last)
        self.range = self._masks.range
        self.uses_given_layout = self._images.uses_given_layout

    def rgb(self, row: int) -> np.ndarray:
        image, mask = self._images.levels(row), self._masks.levels(row)
        if mask.shape[:2] != image.shape[:2]:
            stretched = Image.fromarray(mask[..., 0]).resize(image.shape[1::-1], Image.Resampling.BILINEAR)
            mask = np.asarray(stretched)[..., None]
        image = np.broadcast_to(image, (*image.shape[:2], 3))
        masked = image * mask
        if self._style == "masked":
            return mark_missing(to_bytes(masked), masked)
        heat = mask.mean(axis=2) if self._style == "overlay" else masked @ _LUMA
        return mark_missing(to_bytes((self._colours[to_bytes(heat)] + image) / 2), masked)
