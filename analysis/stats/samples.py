"""Several samples in one array, such as a table's groups or a suite's tasks, so that none needs a loop of its own."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from .formulas import Floats, Variance, around, flat_interval, sign_test_size, t_quantile, wilson_interval

Counts = NDArray[np.intp]


@dataclass(frozen=True, eq=False)  # Arrays have no single-valued ==.
class Samples:
    """K samples end to end, each sorted and none empty."""

    values: Floats  # [N]
    sizes: Counts  # [K]
    counts: Counts  # [K]: how many of each sample's values are independent, and not copies.
    limits: Floats  # [2, K]: the least and the greatest possible value. They are infinite where they are not known.
    ends: Floats  # [2, K]: the least and the greatest value of the sample's column. Equal values' interval uses them.
    is_rate: NDArray[np.bool_]  # [K]: whether the column is a rate, and the sample has no value but those ends.

    def __len__(self) -> int:
        return len(self.sizes)

    def __getitem__(self, position: int) -> Floats:
        return self.values[self.starts[position] :][: self.sizes[position]]

    def split(self) -> list[Floats]:
        return np.split(self.values, self.starts[1:])

    def take(self, positions: Sequence[int]) -> "Samples":
        chosen = list(positions)
        values = np.concatenate([self[position] for position in chosen])
        sizes, counts, is_rate = self.sizes[chosen], self.counts[chosen], self.is_rate[chosen]
        return Samples(values, sizes, counts, self.limits[:, chosen], self.ends[:, chosen], is_rate)

    def pooled(self) -> "Samples":
        limits, ends = (np.array([[pair[0].min()], [pair[1].max()]]) for pair in (self.limits, self.ends))
        sizes, counts = self.sizes.sum(keepdims=True), self.counts.sum(keepdims=True)
        is_rate = np.array([self.is_rate.all() and (self.ends == ends).all()])
        return Samples(np.sort(self.values), sizes, counts, limits, ends, is_rate)

    def normalised(self, zero: Floats, one: Floats) -> "Samples":
        """On the scale that maps each sample's `zero` [K] to 0 and its `one` [K] to 1, which may count down."""
        values = (self.values - self.each(zero)) / self.each(one - zero)
        order = np.lexsort((values, self.each(np.arange(len(self)))))
        limits, ends = (np.sort((pair - zero) / (one - zero), axis=0) for pair in (self.limits, self.ends))
        return replace(self, values=values[order], limits=limits, ends=ends)

    @cached_property
    def starts(self) -> Counts:
        return np.cumsum(self.sizes) - self.sizes

    @property
    def finite(self) -> NDArray[np.bool_]:
        return np.logical_and.reduceat(np.isfinite(self.values), self.starts)

    @property
    def weights(self) -> Floats:
        """Weights [N] under which the samples count the same. All are 1 where their sizes are equal."""
        return self.each(self.sizes.max() / self.sizes)

    def each(self, per_sample: np.ndarray) -> np.ndarray:
        """Map a number for each sample [K, ...] to one for each value [N, ...]."""
        return np.repeat(per_sample, self.sizes, axis=0)

    def sums(self, values: Floats) -> Floats:
        """Map a number for each value [N] to each sample's sum [K]."""
        return np.add.reduceat(values, self.starts)

    @cached_property
    def means(self) -> Floats:
        """[K]. That of equal values is exactly their value."""
        with np.errstate(invalid="ignore", over="ignore"):
            least, most = (end.reduceat(self.values, self.starts) for end in (np.minimum, np.maximum))
            return np.where(least == most, least, self.sums(self.values) / self.sizes)

    @cached_property
    def variances(self) -> Floats:
        """[K], over n - 1."""
        with np.errstate(invalid="ignore", divide="ignore", over="ignore"):
            return self.sums((self.values - self.each(self.means)) ** 2) / (self.sizes - 1)

    @property
    def squared_errors(self) -> Floats:
        """The variances [K] of the means. Copies count once."""
        with np.errstate(invalid="ignore", divide="ignore"):
            return self.variances * (1 - 1 / self.sizes) / (self.counts - 1)

    def variance_of_mean(self, values: Floats) -> Variance:
        """The variance of the mean of the samples' means, of a number for each value [N]."""
        return Variance(replace(self, values=values).squared_errors / len(self) ** 2, self.counts - 1)

    def mean_intervals(self, confidence: float) -> Floats:
        """The calibrated interval [2, K] of each sample's mean: Wilson's for a rate, and otherwise Student's."""
        means, rates, errors = self.means, self.is_rate, np.sqrt(self.squared_errors)
        with np.errstate(invalid="ignore"):
            bounds = around(means, t_quantile(confidence, self.counts - 1) * errors)
        bounds, flat, (low, high) = bounds.clip(*self.possible(confidence)), self.variances == 0, self.ends[:, rates]
        bounds[:, flat] = flat_interval(means[flat], self.ends[:, flat], self.counts[flat], confidence)
        shares = wilson_interval((means[rates] - low) / (high - low), self.counts[rates], confidence)
        bounds[:, rates] = low * (1 - shares) + high * shares
        return bounds

    def possible(self, confidence: float) -> Floats:
        """The values [2, K] at which each sample's interval stops: its `limits`, or closer ones that it suggests.

        A sample that is large enough for a sign test stops at 0 if no value is beyond that, and at a least or greatest
        value that repeats, as a time limit does.
        """
        extremes, is_shared = self._extremes()
        signs = np.where([extremes[0] >= 0, extremes[1] <= 0], 0, [[-np.inf], [np.inf]])
        shown = np.where(is_shared, extremes, signs).clip(*self.limits)
        return np.where(self.counts >= sign_test_size(confidence), shown, self.limits)

    def along(self, lines: Sequence[list[int]], confidence: float) -> "Samples":
        """These samples as the points of curves, which share what they suggest. `lines` has each curve's positions.

        A line's intervals stop at 0 if it has no value below that, and at its least or greatest value if two runs have
        that at one step.
        A point of equal values takes its scale from the last point at which the runs differ, or else the first.
        """
        (extremes, is_shared), limits = self._extremes(), self.limits.copy()
        scales, varies = self.ends.copy(), extremes[0] < extremes[1]
        for line in map(np.array, lines):
            if len(varied := line[varies[line]]):
                flat = line[~varies[line] & ~self.is_rate[line]]
                low, high = extremes[:, varied[(np.searchsorted(varied, flat) - 1).clip(0)]]
                scales[:, flat] = np.minimum(low, extremes[0, flat]), np.maximum(high, extremes[1, flat])
            if self.counts[line].sum() >= sign_test_size(confidence):
                least, most = ends = np.array([extremes[0, line].min(), extremes[1, line].max()])
                is_floor, is_ceiling = (is_shared[:, line] & (extremes[:, line] == ends[:, None])).any(axis=1)
                floor = least if is_floor else 0 if least >= 0 else -np.inf
                limits[:, line] = limits[:, line].clip(floor, most if is_ceiling else np.inf)
        return replace(self, limits=limits, ends=scales)

    def _extremes(self) -> tuple[Floats, NDArray[np.bool_]]:
        """Each sample's least and greatest value [2, K], and whether several of its values equal that."""
        ends = np.array([self.starts, self.starts + self.sizes - 1])
        neighbours = self.values.take(ends + np.array([[1], [-1]]), mode="clip")
        return self.values[ends], (self.values[ends] == neighbours) & (self.sizes > 1)
