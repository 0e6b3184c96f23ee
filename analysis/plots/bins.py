"""The edges of the bins of histograms and visitation maps."""

import math

import numpy as np
from numpy.typing import NDArray


def histogram_edges(values: NDArray[np.float64], largest_group: int) -> NDArray[np.float64]:
    """The edges of bins that span the values. A larger group gets more bins, from about 20 to 60."""
    least, most = values.min(), values.max()
    count = int(np.clip(3 * math.sqrt(largest_group), 20, 60))
    if (values == values.round()).all() and most - least < 2**40:
        return integer_edges(least, most, count)
    return np.linspace(least, most, count + 1) if least < most else least + np.array([-0.5, 0.5])


def integer_edges(least: float, most: float, max_bins: int) -> NDArray[np.float64]:
    """The edges of bins that each span the same number of integers. Unequal ones would show a spurious pattern."""
    width = math.ceil((most - least + 1) / max_bins)
    return least - 0.5 + width * np.arange((most - least) // width + 2, dtype=np.float64)
