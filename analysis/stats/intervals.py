"""The settings of an interval, and the percentile bootstrap. It resamples in blocks, to bound its memory."""

import numbers
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from ...schema.arguments import MAX_SEED, whole_number
from ...schema.errors import Error, warn

_DRAWS_AT_ONCE = 1 << 15  # Few enough that a block stays in the processor's cache.
_SLOW_DRAWS = 10**10  # More than this takes minutes, and gets a warning.


def check_probability(name: str, value: object, example: float) -> None:
    if not isinstance(value, numbers.Real) or not 0 < float(value) < 1:
        raise Error(f"{name} must lie between 0 and 1, as {example} does, not {value!r:.80}.")


@dataclass(frozen=True)
class Intervals:
    """How a result's intervals are made. `method` is the user's `interval`."""

    confidence: float = 0.95
    resamples: int = 10_000
    seed: int = 0
    method: str | None = None

    def __post_init__(self) -> None:
        check_probability("confidence", self.confidence, 0.95)
        whole_number("resamples", self.resamples, 1)
        whole_number("seed", self.seed, 0, MAX_SEED)
        if not isinstance(self.method, str | None) or self.method not in (None, "percentile", "calibrated"):
            raise Error(f'interval must be "percentile" or "calibrated", not {self.method!r:.80}.')

    @property
    def calibrated(self) -> bool:
        return self.method != "percentile"

    @property
    def level(self) -> str:
        return f"{self.confidence * 100:.10g}%"

    def rng(self) -> np.random.Generator:
        """A new generator. Each group takes its own, so that its interval does not depend on the others."""
        return np.random.default_rng(self.seed)

    def percentile_interval(self, estimates: NDArray[np.float64]) -> NDArray[np.float64]:
        """The lower and upper bounds [2, ...] of the interval, from the estimates [resamples, ...]."""
        return np.quantile(estimates, [(1 - self.confidence) / 2, (1 + self.confidence) / 2], axis=0)

    def blocks(self, width: int) -> Iterator[int]:
        """How many resamples to take at a time, where each needs `width` numbers."""
        if width * self.resamples > _SLOW_DRAWS:
            warn(f"drawing {self.resamples:,} resamples of {width:,} values takes minutes. Leave interval out.")
        block_size = max(1, _DRAWS_AT_ONCE // width)
        return (min(block_size, self.resamples - start) for start in range(0, self.resamples, block_size))

    def stratified(self, sizes: NDArray[np.intp], width: int = 0) -> Iterator[NDArray[np.intp]]:
        """Yield blocks [B, N] of resampled indices into the concatenated strata, each drawn from its own stratum.

        `width` is how many numbers the caller needs for each resample, if that is more than N.
        """
        rng = self.rng()
        starts = np.repeat(np.cumsum(sizes) - sizes, sizes)
        limits = sizes[0] if len(set(sizes)) == 1 else np.repeat(sizes, sizes)
        dtype = np.uint16 if max(sizes) < 1 << 12 else np.int64  # Narrow integers are quicker to draw.
        for count in self.blocks(max(width, len(starts))):
            yield rng.integers(limits, size=(count, len(starts)), dtype=dtype) + starts

    def mean_interval(self, values: NDArray[np.float64]) -> NDArray[np.float64]:
        """The bounds [2] for the mean of values [N]."""
        if not np.isfinite(values).all():
            return np.full(2, np.nan)
        means = [values.take(drawn).mean(axis=1) for drawn in self.stratified(np.array([len(values)]))]
        return self.percentile_interval(np.concatenate(means))


def bincount_rows(
    positions: NDArray[np.intp], length: int, weights: NDArray[np.float64] | None = None
) -> NDArray[np.intp | np.float64]:
    """`np.bincount` of each row of positions [B, N], as [B, length]. `weights` [N] apply to every row."""
    rows = len(positions)
    flat = (positions + np.arange(rows)[:, None] * length).ravel()
    return np.bincount(flat, None if weights is None else np.tile(weights, rows), rows * length).reshape(rows, length)
