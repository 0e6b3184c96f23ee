"""Several samples in one array, such as a table's groups or a suite's tasks, so that none needs a loop of its own."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from .formulas import Floats, Variance, sign_test_size, student_interval, wilson_interval

Counts = NDArray[np.intp]


@dataclass(frozen=True, eq=False)  # Arrays have no single-valued ==.
class Samples:
    """K samples end to end, each sorted and none empty."""

    values: Floats  # [N]
    sizes: Counts  # [K]
    counts: Counts  # [K]: how many of each sample's values are independent, and not copies.
    limits: Floats  # [2, K]: the least and the greatest possible value. They are infinite where they are not known.

    def __len__(self) -> int:
        return len(self.sizes)

    def __getitem__(self, position: int) -> Floats:
        return self.values[self.starts[position] :][: self.sizes[position]]

    def split(self) -> list[Floats]:
        return np.split(self.values, self.starts[1:])

    def take(self, positions: Sequence[int]) -> "Samples":
        chosen = list(positions)
        values = np.concatenate([self[position] for position in chosen])
        return Samples(values, self.sizes[chosen], self.counts[chosen], self.limits[:, chosen])

    def pooled(self) -> "Samples":
        limits = np.array([[self.limits[0].min()], [self.limits[1].max()]])
        return Samples(np.sort(self.values), self.sizes.sum(keepdims=True), self.counts.sum(keepdims=True), limits)

    def normalised(self, zero: Floats, one: Floats) -> "Samples":
        """On the scale that maps each sample's `zero` [K] to 0 and its `one` [K] to 1, which may count down."""
        values = (self.values - self.each(zero)) / self.each(one - zero)
        order = np.lexsort((values, self.each(np.arange(len(self)))))
        return replace(self, values=values[order], limits=np.sort((self.limits - zero) / (one - zero), axis=0))

    @cached_property
    def starts(self) -> Counts:
        return np.cumsum(self.sizes) - self.sizes

    @property
    def finite(self) -> NDArray[np.bool_]:
        return np.logical_and.reduceat(np.isfinite(self.values), self.starts)

    @property
    def is_rate(self) -> NDArray[np.bool_]:
        """Which samples hold only zeros and ones."""
        return np.logical_and.reduceat((self.values == 0) | (self.values == 1), self.starts)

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

    def moments(self, values: Floats) -> tuple[Floats, Floats]:
        """Likewise to each sample's mean, and its variance over n - 1. Equal values have a variance of exactly 0."""
        with np.errstate(invalid="ignore", divide="ignore", over="ignore"):
            least, most = (end.reduceat(values, self.starts) for end in (np.minimum, np.maximum))
            means = np.where(least == most, least, self.sums(values) / self.sizes)
            return means, self.sums((values - self.each(means)) ** 2) / (self.sizes - 1)

    def variance_of_mean(self, values: Floats) -> Variance:
        """The variance of the mean of the samples' means, of a number for each value [N]."""
        variances = self.moments(values)[1] * (1 - 1 / self.sizes) / (self.counts - 1)
        return Variance(variances / len(self) ** 2, self.counts - 1)

    def mean_intervals(self, confidence: float) -> Floats:
        """The calibrated interval [2, K] of each sample's mean: Wilson's for a rate, and otherwise Student's."""
        (means, variances), rates = self.moments(self.values), self.is_rate
        with np.errstate(invalid="ignore", divide="ignore"):
            variances *= (1 - 1 / self.sizes) / (1 - 1 / self.counts)
            bounds = student_interval(means, np.sqrt(variances), self.counts, confidence)
        bounds[:, rates] = wilson_interval(means[rates], self.counts[rates], confidence)
        return np.where(rates, bounds, bounds.clip(*self.possible(confidence)))

    def possible(self, confidence: float) -> Floats:
        """`limits`, and for a sample that is large enough for a sign test, also the limits that it shows.

        Those are 0, if no value is beyond it, and a least or greatest value that repeats, as a time limit's does.
        """
        extremes, is_shared = self._extremes()
        signs = np.where([extremes[0] >= 0, extremes[1] <= 0], 0, [[-np.inf], [np.inf]])
        shown = np.where(is_shared, extremes, signs).clip(*self.limits)
        return np.where(self.counts >= sign_test_size(confidence), shown, self.limits)

    def along(self, lines: Sequence[list[int]], confidence: float) -> "Samples":
        """The points of curves, each with the limits that its whole line shows. `lines` has the positions of each.

        Those are 0, if the line has no value below it, and its least or greatest value, if two runs have that at once.
        """
        (extremes, is_shared), limits = self._extremes(), self.limits.copy()
        for line in lines:
            if self.counts[line].sum() >= sign_test_size(confidence):
                least, most = ends = np.array([extremes[0, line].min(), extremes[1, line].max()])
                is_floor, is_ceiling = (is_shared[:, line] & (extremes[:, line] == ends[:, None])).any(axis=1)
                floor = least if is_floor else 0 if least >= 0 else -np.inf
                limits[:, line] = limits[:, line].clip(floor, most if is_ceiling else np.inf)
        return replace(self, limits=limits)

    def _extremes(self) -> tuple[Floats, NDArray[np.bool_]]:
        """Each sample's least and greatest value [2, K], and whether several of its values equal that."""
        ends = np.array([self.starts, self.starts + self.sizes - 1])
        neighbours = self.values.take(ends + np.array([[1], [-1]]), mode="clip")
        return self.values[ends], (self.values[ends] == neighbours) & (self.sizes > 1)
