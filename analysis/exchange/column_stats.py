"""The statistics that a learner normalises its inputs with."""

import math
from collections.abc import Callable, Iterable, Sequence

import numpy as np

from ...schema.episode import Episode
from ...schema.errors import Error
from .fields import Field
from .step_table import StepTable, table_of

Stats = dict[str, np.ndarray]

_LEVELS = {"q01": 0.01, "q10": 0.1, "q50": 0.5, "q90": 0.9, "q99": 0.99}
_HELD_BYTES = 1 << 27
PICTURES, _PIXELS = 500, 1 << 14  # How many pictures of a camera are looked at, and about how many pixels of each.


def column_stats(episodes: Episode | Iterable[Episode], columns: str | Sequence[str]) -> dict[str, Stats]:
    """For each field of these columns: `count`, `min`, `max`, `mean`, `std`, `q01`, `q10`, `q50`, `q90` and `q99`.

    Each has the shape of a row, and covers the steps that have the field. The quantiles are exact, and `std` is
    over n, as in NumPy. A camera has a figure for each colour, from up to 500 evenly spaced pictures.
    """
    table, found = table_of(episodes, "column_stats"), {}
    for name in [columns] if isinstance(columns, str) else columns:
        for field in table.named(name).values():
            if not field.is_real:
                raise Error(f"{field.name!r} is not real numbers of one shape, so it has no statistics. Name others.")
            found[field.name] = field_stats(table, field, range(table.step_count))
    return found


def field_stats(table: StepTable, field: Field, steps: range, pictures: int = PICTURES) -> Stats:
    """Over some consecutive steps. Each pass holds as many of a row's values as fit in 128 MB, and at least one."""
    blocks = list(table.blocks(field.row_bytes, steps.start, steps.stop))
    present = ~table.absent(field, steps.start, steps.stop)
    if not (count := int(present.sum())):
        raise Error(f"no step has a value of {field.name!r}.")
    if field.is_camera:
        return _camera_stats(table, field, steps.start + np.flatnonzero(present), pictures)
    width, parts = math.prod(field.shape), []
    at_once = max(1, _HELD_BYTES // (8 * count))
    for first in range(0, max(1, width), at_once):
        values, filled = np.empty((min(at_once, width - first), count)), 0
        for start, stop in blocks:
            rows = table.values(field, start, stop).reshape(stop - start, width)[:, first : first + at_once]
            rows = rows[present[start - steps.start : stop - steps.start]] if count < len(steps) else rows
            values[:, filled : (filled := filled + len(rows))] = rows.T
        values.sort()
        with np.errstate(invalid="ignore"):
            stats = {"mean": values.mean(axis=1), "std": np.array([row.std() for row in values])}
            ordered = _order_stats(lambda rank: values[:, rank], count)  # noqa: B023
        parts.append(stats | {key: np.where(np.isnan(values[:, -1]), np.nan, own) for key, own in ordered.items()})
    joined = {key: np.concatenate([part[key] for part in parts]).reshape(field.shape) for key in parts[0]}
    return {"count": np.array(count), **joined}


def _camera_stats(table: StepTable, field: Field, steps: np.ndarray, pictures: int) -> Stats:
    chosen = steps[np.unique(((np.arange(pictures) + 0.5) * len(steps) / pictures).astype(int))]
    stride, shades = max(1, math.isqrt(math.prod(field.shape[:2]) // _PIXELS)), np.arange(256)
    counts = np.zeros((3, 256), np.int64)
    for step in chosen.tolist():
        picture = table.values(field, step, step + 1)[0, ::stride, ::stride]
        counts += [np.bincount(picture[..., colour].ravel(), minlength=256) for colour in range(3)]
    total, below = int(counts[0].sum()), counts.cumsum(axis=1)
    mean = counts @ shades / total
    std = np.sqrt((counts * (shades - mean[:, None]) ** 2).sum(axis=1) / total)
    ordered = _order_stats(lambda rank: (below <= rank).sum(axis=1).astype(float), total)
    return {"count": np.array(len(chosen)), "mean": mean, "std": std, **ordered}


def _order_stats(at_rank: Callable[[int], np.ndarray], count: int) -> Stats:
    stats = {"min": at_rank(0).copy(), "max": at_rank(count - 1).copy()}
    for name, level in _LEVELS.items():
        rank, share = divmod(level * (count - 1), 1)
        low, high = at_rank(int(rank)), at_rank(int(rank) + (share > 0))
        stats[name] = np.where(low == high, low, low + share * (high - low))
    return stats
