"""The range of values that a colour scale or an axis spans, such as the values for black and white in an image."""

from collections.abc import Callable, Iterable

import numpy as np

from ...schema.errors import Error
from .series import masked_to_nan

Range = tuple[float, float]  # The low end and the high end.

_OVERSHOOT = 0.05  # Renderers and resampling leave values this far outside their range, as a share of it.
_SAMPLES = 1024  # Values from each block.


def finite_range(arrays: Iterable[np.ndarray]) -> Range:
    """The least and the greatest value that is finite and not masked, or 0 and 1 if there is none."""
    finite = (values[np.isfinite(values)] for values in map(np.ma.compressed, arrays))
    ends = [float(end) for values in finite if values.size for end in (values.min(), values.max())]
    return (min(ends), max(ends)) if ends else (0.0, 1.0)


def range_around(value: float) -> Range:
    """A range around one value, wide enough to survive rounding."""
    margin = max(0.5, abs(value) * 1e-6)
    return value - margin, value + margin


def with_limits(default: Range, vmin: float | None, vmax: float | None) -> Range:
    """The user's `vmin` and `vmax`, checked, with the default for each that is not given."""
    if not all(end is None or (hasattr(end, "__float__") and not np.ndim(end)) for end in (vmin, vmax)):
        raise Error(f"vmin and vmax must be numbers, not {vmin!r:.40} and {vmax!r:.40}.")
    low, high = default[0] if vmin is None else vmin, default[1] if vmax is None else vmax
    if not low < high:
        raise Error(f"vmin must be below vmax, and they are {low:g} and {high:g}.")
    return low, high


def to_levels(values: np.ndarray, ends: Range) -> np.ndarray:
    """Scale values to 0 at the low end and 1 at the high end, and clip them. A masked value becomes NaN."""
    low, high = ends
    return ((masked_to_nan(values) - low) / (high - low)).clip(0, 1)


def pixel_range(blocks: Callable[[], Iterable[np.ndarray]], dtype: np.dtype, mask: bool, rendered: bool) -> Range:
    """The values for black and white in some blocks of images, or for 0 and 1 in those of a mask.

    It is the usual range that their extremes fit without their being nearly black, or else the extremes themselves.
    """
    if dtype == np.uint8 and not mask:
        return 0.0, 255.0
    if rendered and dtype.kind == "f" and (found := _rendered_range(blocks())):
        return found
    smallest, greatest = finite_range(blocks())
    if smallest >= -1e-6 and greatest <= 1 + 1e-6:
        return 0.0, 1.0
    if mask:
        return (0.0, 255.0) if dtype == np.uint8 else (min(smallest, 0.0), max(greatest, 0.0))
    for white in (1.0, 255.0, 65535.0) if dtype == np.uint16 else (1.0, 255.0):
        fits = smallest >= -_OVERSHOOT * white and greatest <= (1 + _OVERSHOOT) * white
        # Small signed values, such as differences between frames, are no overshoot.
        if fits and greatest >= -10 * smallest and (white == 1 or greatest >= 32 / 255 * white):
            return 0.0, white
    return (smallest, greatest) if smallest < greatest else (0.0, 255.0)


def _rendered_range(blocks: Iterable[np.ndarray]) -> Range | None:
    """0 to 1 or 0 to 255, whichever most colours of a renderer's float frames lie in, or None for neither.

    The extremes do not tell, since a highlight may be many times as bright as white. Black fits both, and is left out.
    """
    samples = []
    for block in blocks:
        values = np.ma.masked_invalid(block).compressed()
        values = values[values != 0]
        samples.append(values[:: len(values) // _SAMPLES + 1].astype(np.float64))
    colours = np.concatenate(samples)
    for white in (1.0, 255.0) if colours.size else ():
        if np.median(colours) <= (1 + _OVERSHOOT) * white and np.mean(colours < -_OVERSHOOT * white) < 0.1:
            return 0.0, white
    return None
