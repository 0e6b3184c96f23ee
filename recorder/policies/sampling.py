"""The one sampler: from a network's outputs to actions, for whole arrays in NumPy or on a GPU. Nothing here waits."""

import math
import sys
from typing import Any, TypeAlias

import numpy as np

from ...schema.errors import Error
from ...schema.trees import Array, Tree, is_tensor, leaves_of
from ...schema.values import to_numpy
from .device_transfer import as_kind_of
from .stream import arange_like, cast, library_of
from .turns import Rows

# Row i is the action for choice i: an array if the actions are numbers, and otherwise a list.
ActionTable: TypeAlias = np.ndarray | list[Any]

CHOICE_OUTPUTS = ("logits", "probs", "q_values")  # Those that give a score for each choice.


def discrete_actions(table: ActionTable | None) -> np.ndarray | None:
    """The table, if it lists actions of a Discrete space."""
    return table if isinstance(table, np.ndarray) and table.ndim == 1 and table.dtype.kind in "iu" else None


def flat_masks(masks: Tree, like: Array) -> Array:
    """Masks as booleans [N, all choices] beside `like`. A tuple has a mask for each dimension of the action."""
    if not isinstance(masks, list):
        parts = [part.reshape(len(part), -1) != 0 for part in leaves_of(as_kind_of(masks, like))]
        return parts[0] if len(parts) == 1 else library_of(like).concatenate(parts, 1)
    rows = [
        None if mask is None else np.hstack(mask) if isinstance(mask, tuple | list) else to_numpy(mask).ravel()
        for mask in masks
    ]
    if len(sizes := {row.size for row in rows if row is not None}) > 1:
        raise Error(f"the action masks have different sizes: {sorted(sizes)}.")
    return as_kind_of(np.array([np.ones(max(sizes), bool) if row is None else row != 0 for row in rows]), like)


def legal_choices(rows: Rows, like: Array, table: ActionTable | None = None) -> Array | None:
    """The action masks as booleans with the shape, library and device of the scores `like`, or None."""
    if (masks := rows.masks()) is None:
        return None
    legal = flat_masks(masks, like)
    if (listed := discrete_actions(table)) is not None:
        legal = legal[:, as_kind_of(listed.astype(np.int64) - int(getattr(rows.action_space, "start", 0)), like)]
    if math.prod(legal.shape) != math.prod(like.shape):
        raise Error(f"the action mask has shape {tuple(legal.shape[1:])}, but the choices {tuple(like.shape[1:])}.")
    legal = legal.reshape(like.shape)
    rows.require(any_legal := legal.any(-1), "the action mask allows no action.")
    return legal | ~any_legal[..., None]  # A row whose episode has ended still needs an action.


def sample_choices(weights: Array, rows: Rows) -> Array:
    """Indices [N, ...] drawn in proportion to weights [N, ..., K]. A weight of 0 is never drawn."""
    cumulative = cast(weights, "float64").cumsum(-1)
    thresholds = rows.draws(weights).uniform((*weights.shape[1:-1], 1)) * cumulative[..., -1:]
    return (cumulative[..., :-1] <= thresholds).sum(-1)


def log_prob_of(log_probs: Array, choices: Array) -> Array:
    """The log-probability [N] of choices [N, ...] under log_probs [N, ..., K], summed over action dimensions."""
    starts = arange_like(0, math.prod(choices.shape), choices) * log_probs.shape[-1]
    picked = log_probs.reshape(-1)[starts + choices.reshape(-1)]
    return picked if choices.ndim == 1 else picked.reshape(len(choices), -1).sum(1)


def choose(
    output: str, scores: Array, rows: Rows, table: ActionTable | None, deterministic: bool
) -> tuple[Array, dict[str, Array]]:
    """A legal choice for each row, and the masked distribution's `probs` and `log_prob`, if there is one."""
    xp, legal, scores = library_of(scores), legal_choices(rows, scores, table), at_least_float32(scores)
    if output == "probs":
        problem = "the module's probs hold a negative number. If they are logits, say output='logits'."
        rows.require(~(scores < 0), problem)
    if legal is not None:
        scores = xp.where(legal, scores, 0 if output == "probs" else -math.inf)
    unusable = f"the module's {output} hold NaN or infinity, or favour no legal choice."
    if output == "q_values":
        rows.require(xp.isfinite(xp.amax(scores, -1)), unusable)
        return scores.argmax(-1), {}
    if output == "logits":  # With torch's own softmax, so that they equal what the user's code gets.
        logits = scores if is_tensor(scores) else sys.modules["torch"].from_numpy(scores)
        probs, log_probs = logits.softmax(-1), logits.log_softmax(-1)
        if not is_tensor(scores):
            probs, log_probs = probs.numpy(), log_probs.numpy()
    else:
        with np.errstate(all="ignore"):
            probs, log_probs = scores, xp.log(scores / scores.sum(-1)[..., None])
    rows.require(log_probs == log_probs, unusable)
    choice = scores.argmax(-1) if deterministic else sample_choices(probs, rows)
    return choice, {"probs": probs, "log_prob": log_prob_of(log_probs, choice)}


def sample_gaussian(mean: Array, std: Array, rows: Rows, deterministic: bool) -> tuple[Array, Array]:
    """Actions, clipped to the action space, and the log-density [N] of each before it was clipped."""
    xp, dtype = library_of(mean), at_least_float32(mean).dtype
    problem = "the module's mean must be finite and its std positive. For a log_std, return its exp."
    rows.require(xp.isfinite(mean) & (std > 0), problem)
    mean64, std64 = cast(mean, "float64"), cast(std, "float64")
    sample = cast(mean64 if deterministic else mean64 + std64 * rows.draws(mean).normal(tuple(mean.shape[1:])), dtype)
    with np.errstate(all="ignore"):
        log_density = -0.5 * ((sample - mean64) / std64) ** 2 - xp.log(std64) - 0.5 * math.log(2 * math.pi)
    return clipped(sample, rows.action_space), cast(log_density.reshape(len(mean), -1).sum(1), dtype)


def clipped(actions: Array, space: Any) -> Array:
    """Actions clipped to the action space, if it is a Box of their shape."""
    if hasattr(space, "low") and space.shape == tuple(actions.shape[1:]):
        return cast(actions.clip(*as_kind_of((space.low, space.high), actions)), actions.dtype)
    return actions


def at_least_float32(array: Array) -> Array:
    return cast(array, library_of(array).promote_types(array.dtype, library_of(array).float32))
