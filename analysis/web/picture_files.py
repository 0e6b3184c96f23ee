"""Encodes a column of images for the report: one WebP image per step, since seeking in a video can miss a frame."""

import io
import os
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from PIL import Image

from ..episode_data import clock
from .resources.encoding import to_base64
from .resources.layers import Layer
from .scripts import write_script

_MAX_SIDE = 800  # In pixels. Larger images are shrunk.
_SMALL_PIXELS = 40_000  # Lossless encoding is tried for images of at most this many pixels,
_FEW_COLOURS = 256  # or of at most this many colours,
_MAX_LOSSLESS_BYTES = 16_000  # and is used if no sample image then takes more than this.
_FILE_BYTES = 400_000  # The approximate size of each file of images.
_BATCH_IMAGES = 32  # How many decoded images are in memory at once.
_POSTER_SIZE = (360, 240)


class PictureFiles:
    """The images of one layer, as files."""

    def __init__(self, layer: Layer) -> None:
        self._layer = layer
        self._times = clock.env_steps(layer.track, layer.description["rows"])
        self._shrunk = max(layer.description["size"]) > _MAX_SIDE
        width, height = layer.description["size"]
        self.pixels = round(width * height * min(1, _MAX_SIDE / max(width, height)) ** 2)

    def write(self, folder: Path, gap: range) -> None:
        """Write the layer's description, and the image of every step outside `gap`, several to a file."""
        key = self._layer.key
        lossless, size = self._choose_encoding()
        per_file = min(max(_FILE_BYTES // size, 8), 2048)
        kept = (self._times < gap.start) | (self._times >= gap.stop)
        with ThreadPoolExecutor(min(os.cpu_count() or 1, 8)) as pool:  # The encoder releases the GIL.
            for number, first in enumerate(range(0, len(kept), per_file)):
                rows = (first + np.flatnonzero(kept[first : first + per_file])).tolist()
                encoded: list[str | None] = [None] * per_file
                for start in range(0, len(rows), _BATCH_IMAGES):
                    batch = self._images(rows[start : start + _BATCH_IMAGES])
                    contents = pool.map(_to_webp, batch.values(), [lossless] * len(batch))
                    for row, content in zip(batch, contents, strict=True):
                        encoded[row - first] = to_base64(content)
                if rows:
                    write_script(folder, f"pictures-{key}-{number}", encoded[: rows[-1] - first + 1])
        remarks = self._layer.description["remarks"] + ["shrunk"] * self._shrunk + ["compressed"] * (not lossless)
        write_script(folder, f"layer-{key}", {**self._layer.description, "perFile": per_file, "remarks": remarks})

    def poster(self) -> Image.Image | None:
        """A thumbnail of the episode's end, for its card in the overview."""
        for image in reversed(self._images(range(len(self._times))[-2:]).values()):  # The final image may be absent.
            image.thumbnail(_POSTER_SIZE)
            return image
        return None

    def _images(self, rows: Iterable[int]) -> dict[int, Image.Image]:
        """The images of those rows that have one."""
        images = {row: Image.fromarray(rgb) for row in rows if (rgb := self._layer.rgb(row)) is not None}
        for image in images.values():
            image.thumbnail((_MAX_SIDE, _MAX_SIDE))
        return images

    def _choose_encoding(self) -> tuple[bool, int]:
        """Whether to encode losslessly, and about how many bytes an image then takes, judged from five samples."""
        samples = self._images(np.linspace(0, len(self._times) - 1, 5).astype(int).tolist()).values()
        few_colours = sum(image.getcolors(_FEW_COLOURS) is not None for image in samples) > len(samples) / 2
        if few_colours or self.pixels <= _SMALL_PIXELS:
            size = max((len(_to_webp(image, True)) for image in samples), default=_MAX_LOSSLESS_BYTES)
            if size <= _MAX_LOSSLESS_BYTES:
                return True, size
        return False, max((len(_to_webp(image, False)) for image in samples), default=_MAX_LOSSLESS_BYTES)


def _to_webp(image: Image.Image, lossless: bool) -> bytes:
    # In lossless mode `quality` only sets the effort, and method 0 makes files ten times as large as method 1.
    buffer = io.BytesIO()
    image.save(buffer, "WEBP", lossless=lossless, quality=0 if lossless else 85, method=int(lossless))
    return buffer.getvalue()
