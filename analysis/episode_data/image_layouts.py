"""Infers an image's layout: which axes are its height (h), width (w), colour channels (c) and stacked frames (s)."""

import numpy as np

from ...schema.errors import Error, warn
from .series import NamedRows

_LAYOUTS = ("hw", "hwc", "chw", "shw", "hws", "shwc", "schw")
_CHANNELS = (1, 3, 4)
_MIN_SIDE = 5  # Of an image. A shorter axis holds channels or stacked frames.
_SAMPLES = 8


def check_layout(layout: str | None) -> None:
    if layout is not None and layout not in _LAYOUTS:
        raise Error(f"layout must be one of {', '.join(_LAYOUTS)}, not {layout!r:.80}.")


def warn_of_unused_layout(layout: str) -> None:
    warn(
        f"layout={layout!r} (--layout) has no effect: it is for observations of three or four axes, and none is shown "
        "without a layout of its own. Leave it out, or for the frames use Picture('frame', layout=...)."
    )


def fits(layout: str, shape: tuple[int, ...]) -> bool:
    """Whether an image of this shape could have this layout."""
    return len(layout) == len(shape) and ("c" not in layout or shape[layout.index("c")] in _CHANNELS)


def infer_layout(rows: NamedRows | np.ndarray, name: str, stack_wrapper: bool, given: str | None) -> str:
    """The layout of one step's image: `given` if it fits, or else the one that the data shows. Raises if in doubt.

    `stack_wrapper` says whether the environment had a frame-stacking wrapper.
    """
    shape = rows[:1].shape[1:]
    possible = [layout for layout in _LAYOUTS if fits(layout, shape)]
    check_layout(given)
    if not possible:
        raise Error(
            f"cannot tell which axes of {name}, of shape {shape}, are the picture. "
            "Pass a function that picks or reshapes them."
        )
    if given is not None and given not in possible:
        raise Error(f"layout={given!r} does not fit {name}, of shape {shape}. Choose from {', '.join(possible)}.")
    found = given or (possible[0] if len(possible) == 1 else _guess_layout(rows, shape, name, stack_wrapper))
    if found is None:
        raise Error(
            f"cannot tell which axes of {name}, of shape {shape}, are the picture. Say so with layout= (--layout), "
            f"one of {', '.join(possible)}: height, width, colours, and a stack of frames with the newest last."
        )
    return found


def _guess_layout(rows: NamedRows | np.ndarray, shape: tuple[int, ...], name: str, stack_wrapper: bool) -> str | None:
    """Choose among several layouts that fit a shape, or return None if the data leaves doubt."""
    first, last = shape[-3], shape[-1]
    if len(shape) == 4:
        return None if max(first, last) < _MIN_SIDE else "shwc" if first > last else "schw"
    if name == "frame" and last in _CHANNELS:
        return "hwc"
    if name == "frame" and first in _CHANNELS and min(shape[1:]) >= _MIN_SIDE:  # A renderer does not stack frames.
        return "chw"
    axis = 0 if first <= last else 2
    depth, sides = shape[axis], shape[1:] if axis == 0 else shape[:2]
    colours, stack = ("chw", "shw") if axis == 0 else ("hwc", "hws")
    if depth == 1:
        return colours
    if min(sides) <= depth:
        return None
    newest_last, newest_first = _planes_shift(rows, axis)
    if depth != 3:
        return stack if newest_last else None
    if newest_last != newest_first:
        return stack if newest_last else None
    # Three planes that do not shift from step to step are red, green and blue, unless a wrapper stacks frames.
    if stack_wrapper:
        return stack if newest_last else None
    return colours if min(sides) >= _MIN_SIDE else None


def _planes_shift(rows: NamedRows | np.ndarray, axis: int) -> tuple[bool, bool]:
    """Whether the planes along an axis shift by one from step to step, as in a frame stack. A few steps are sampled.

    The two answers are for a stack with the newest frame last, and with it first. Both hold if all planes are equal.
    """
    newest_last = newest_first = len(rows) > 1
    for t in np.unique(np.linspace(0, max(0, len(rows) - 2), _SAMPLES).astype(int)).tolist():
        if newest_last or newest_first:
            before, after = np.moveaxis(np.ma.getdata(rows[t : t + 2]), axis + 1, 1)
            newest_last = newest_last and np.array_equal(after[:-1], before[1:])
            newest_first = newest_first and np.array_equal(after[1:], before[:-1])
    return newest_last, newest_first
