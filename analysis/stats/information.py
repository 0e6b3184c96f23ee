"""Entropy, KL divergence and other measures of a policy's outputs, as pure functions of arrays. Units are nats."""

import numbers
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import ArrayLike, NDArray

from ...schema.arguments import whole_number
from ...schema.errors import Error

_ROUNDING = 1e-2  # Half-precision probabilities can exceed 1 by about this much.


def entropy(probs: ArrayLike) -> NDArray[np.float64]:
    """Map probabilities [..., K] to their entropy [...]. They are not renormalised, and a missing one gives NaN."""
    p = _probabilities(probs, "probs")
    return 0.0 - np.einsum("...k,...k->...", p, np.log(np.where(p == 0, 1, p)))


def kl(p: ArrayLike, q: ArrayLike) -> NDArray[np.float64]:
    """Map two sets of probabilities [..., K] to KL(p || q) [...]: infinite where q rules out a choice that p allows."""
    p, q = _probabilities(p, "p"), _probabilities(q, "q")
    if p.shape != q.shape:
        raise Error(
            f"kl needs probabilities of one shape, for the same states and choices, not {p.shape} and {q.shape}."
        )
    with np.errstate(divide="ignore", invalid="ignore"):
        return np.where((p == 0) & ~np.isnan(q), 0, p * (np.log(p) - np.log(q))).sum(axis=-1)


def disagreement(probs: ArrayLike) -> NDArray[np.float64]:
    """Map the probabilities [T, heads, ..., K] of an ensemble to the Jensen-Shannon divergence of its heads [T, ...].

    That is the entropy of the heads' average less their average entropy: 0 where they agree, at most log(heads).
    """
    p = _probabilities(probs, "probs")
    if p.ndim < 3:
        raise Error(f"disagreement needs probabilities of shape (steps, heads, ..., choices), not {p.shape}.")
    return np.maximum(entropy(p.mean(axis=1)) - entropy(p).mean(axis=1), 0)


def returns_to_go(rewards: ArrayLike, gamma: float, *, tail: float = 0.0) -> NDArray[np.float64]:
    """Map rewards [T] to the returns [T] that followed each step: G[t] = rewards[t] + gamma * G[t + 1].

    G[T] is `tail`. Leave it 0 for an episode that terminated. For a truncated one, pass a bootstrap value.
    """
    returns = as_floats(rewards, "rewards")
    if returns.ndim != 1:
        raise Error(f"rewards must be one number for each step of one episode, not of shape {returns.shape}.")
    return discounted_sums(np.append(returns, float(tail)), np.array([len(returns) + 1]), gamma)[:-1]


def discounted_sums(rewards: NDArray[np.float64], lengths: NDArray[np.int64], gamma: float) -> NDArray[np.float64]:
    """`returns_to_go` of episodes whose rewards lie end to end. Each pass doubles the steps that a sum covers."""
    if not isinstance(gamma, numbers.Real) or not 0 <= float(gamma) <= 1:
        raise Error(f"gamma must be a number from 0 to 1, not {gamma!r}.")
    sums, steps_left = rewards.copy(), np.repeat(np.cumsum(lengths), lengths) - np.arange(len(rewards))
    with np.errstate(invalid="ignore"):
        for span in (1 << power for power in range(int(lengths.max() - 1).bit_length())):
            sums[:-span] += np.where(steps_left[:-span] > span, float(gamma) ** span * sums[span:], 0)
    return sums


def top_clusters(memberships: ArrayLike, count: int = 5, *, remainder: bool = False) -> pa.Table:
    """Rank the clusters of memberships [T, K] by their mean, and keep the first `count`.

    Returns `cluster` (from 0), `mean`, and `leading`: the fraction of steps on which it has the largest
    membership. Where a step's memberships sum to less than 1, the rest belongs to a default cluster, which
    may lead too. `remainder=True` adds it as a last row, with a NULL `cluster`.
    """
    count, weights = whole_number("count", count, 1), _probabilities(memberships, "memberships")
    if weights.ndim != 2 or not len(weights):
        raise Error(f"memberships must have the shape (steps, clusters), not {weights.shape}.")
    if absent := int(np.isnan(weights).any(axis=1).sum()):
        raise Error(
            f"memberships are absent or NaN on {absent:,} of the {len(weights):,} steps. Leave those out first."
        )
    weights = np.column_stack([weights, np.maximum(1 - weights.sum(axis=1), 0)])
    means, default = weights.mean(axis=0), weights.shape[1] - 1
    leading = np.bincount(weights.argmax(axis=1), minlength=default + 1) / len(weights)
    ranked = list(np.argsort(-means[:-1], kind="stable")[:count])
    kept = np.array([*ranked, default] if remainder else ranked)
    return pa.table({"cluster": pa.array(kept, mask=kept == default), "mean": means[kept], "leading": leading[kept]})


def as_floats(values: Any, name: str) -> NDArray[np.float64]:
    """A copy in double precision, with NaN where a value is masked."""
    if isinstance(values, tuple) and any(isinstance(part, np.ndarray) and part.ndim for part in values):
        raise Error(
            f"{name} is a tuple of arrays, as a column of tuples is, so its first axis is not the steps. "
            "Join them with np.stack(..., axis=1), or record an array."
        )
    try:
        array = np.ma.asarray(values)
    except ValueError:
        array = np.ma.empty(0, object)
    if array.dtype.kind not in "biuf" or not array.ndim:
        raise Error(f"{name} must be an array of numbers, of the same shape at every step, not {values!r:.80}.")
    return np.ma.filled(array.astype(np.float64), np.nan)


def _probabilities(values: Any, name: str) -> NDArray[np.float64]:
    p = as_floats(values, name)
    if (outside := p[(p < 0) | (p > 1 + _ROUNDING)]).size:
        raise Error(f"{name} must lie from 0 to 1, but one is {outside[0]:g}. If they are logits, take their softmax.")
    return p
