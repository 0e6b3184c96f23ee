"""Samples actions from a network's outputs.

Each row of a batch uses its own episode's generator, so the samples do not depend on how episodes are batched.
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from ...schema.errors import Error
from .interface import Context

if TYPE_CHECKING:
    from gymnasium import Space

# One for each row of a batch, or None when the policy is called outside a recording.
Contexts: TypeAlias = Sequence[Context] | None
# Row i is the action for choice i: an array if the actions are numbers, and otherwise a list.
ActionTable: TypeAlias = np.ndarray | list[Any]

CHOICE_OUTPUTS = ("logits", "probs", "q_values")  # Those that give a score for each choice.

NEGATIVE_PROBS = "the module's probs hold a negative number. If they are logits, say output='logits'."
NO_LEGAL_ACTION = "the action mask allows no action."
BAD_GAUSSIAN = "the module's mean must be finite and its std positive. For a log_std, return its exp."
BAD_SAMPLE = "the module's distribution gave NaN or infinity. Check its parameters, and the observations."


def unusable_scores(output: str) -> str:
    return f"the module's {output} hold NaN or infinity, or favour no legal choice."


def cannot_mask(distribution: object) -> str:
    return f"an action mask cannot be applied to a {type(distribution).__name__}. Return a Categorical, or its logits."


def row_generators(contexts: Contexts, count: int) -> list[np.random.Generator]:
    """The generator for each of `count` rows. Outside a recording, they share an unseeded one."""
    return [np.random.default_rng()] * count if contexts is None else [context.rng for context in contexts]


def action_space_of(contexts: Contexts) -> "Space[Any] | None":
    return contexts[0]._agent_state.agent_spec.action_space if contexts else None


def discrete_actions(table: ActionTable | None) -> np.ndarray | None:
    """The table, if it lists actions of a Discrete space."""
    return table if isinstance(table, np.ndarray) and table.ndim == 1 and table.dtype.kind in "iu" else None


def mask_positions(table: ActionTable | None, space: "Space[Any] | None") -> np.ndarray | None:
    """Where each choice is in the environment's action mask, if the table lists discrete actions."""
    listed = discrete_actions(table)
    return None if listed is None else listed - int(getattr(space, "start", 0))


def legal_choices(contexts: Contexts, shape: tuple[int, ...], table: ActionTable | None) -> np.ndarray | None:
    """The rows' action masks as one boolean array of this shape, or None if no row has a mask."""
    if contexts is None or not [context for context in contexts if context.action_mask is not None]:
        return None
    legal, positions = np.ones(shape, bool), mask_positions(table, action_space_of(contexts))
    for row, context in zip(legal, contexts, strict=True):
        if context.action_mask is not None:
            mask = np.asarray(context.action_mask) != 0
            if positions is not None:
                mask = mask[positions]
            if mask.size != row.size:
                raise context._agent_state.error_at_step(
                    f"the action mask has shape {mask.shape}, but the choices {row.shape}."
                )
            row[...] = mask.reshape(row.shape)
            if not row.any(axis=-1).all():
                raise context._agent_state.error_at_step(NO_LEGAL_ACTION)
    return legal


def sample_choices(weights: np.ndarray, contexts: Contexts) -> np.ndarray:
    """Indices [N, ...] drawn in proportion to weights [N, ..., K]. A weight of 0 is never drawn."""
    cumulative = weights.cumsum(axis=-1, dtype=np.float64)
    if contexts is not None and weights.ndim == 2:
        states = [context._agent_state for context in contexts]
        draws = np.array([state.uniforms.pop() if state.uniforms else state.uniform() for state in states])
    else:
        draws = np.array([rng.random(weights.shape[1:-1]) for rng in row_generators(contexts, len(weights))])
    return (cumulative / cumulative[..., -1:] <= draws[..., None]).sum(axis=-1)


def log_prob_of(log_probs: np.ndarray, choices: np.ndarray) -> np.ndarray:
    """The log-probability [N] of choices [N, ...] under log_probs [N, ..., K], summed over action dimensions."""
    picked = log_probs.reshape(-1, log_probs.shape[-1])[np.arange(choices.size), choices.ravel()]
    return picked.reshape(len(choices), -1).sum(axis=1)


def sample_gaussian(
    mean: np.ndarray, std: np.ndarray, contexts: Contexts, deterministic: bool
) -> tuple[np.ndarray, np.ndarray]:
    """Actions, clipped to the action space, and the log-density [N] of each before it was clipped."""
    if not (np.isfinite(mean).all() and (std > 0).all()):
        raise Error(BAD_GAUSSIAN)
    dtype = np.promote_types(mean.dtype, np.float32)
    mean64, std64 = mean.astype(np.float64), std.astype(np.float64)
    sample = mean.astype(dtype)
    if not deterministic:
        noise = np.array([rng.standard_normal(mean.shape[1:]) for rng in row_generators(contexts, len(mean))])
        sample = (mean64 + std64 * noise).astype(dtype)
    log_density = -0.5 * ((sample - mean64) / std64) ** 2 - np.log(std64) - 0.5 * np.log(2 * np.pi)
    return clipped(sample, contexts), log_density.reshape(len(mean), -1).sum(axis=1).astype(dtype)


def clipped(actions: np.ndarray, contexts: Contexts) -> np.ndarray:
    """Actions clipped to the action space, if it is a Box of their shape."""
    space = action_space_of(contexts)
    if space is not None and hasattr(space, "low") and hasattr(space, "high") and space.shape == actions.shape[1:]:
        return np.clip(actions, space.low, space.high).astype(actions.dtype)
    return actions


def choose(
    output: str, scores: np.ndarray, contexts: Contexts, table: ActionTable | None, deterministic: bool
) -> tuple[np.ndarray, dict[str, np.ndarray]]:
    """A legal choice for each row, and the masked distribution's `probs` and `log_prob`, if there is one."""
    import torch

    legal = legal_choices(contexts, scores.shape, table)
    scores = scores.astype(np.promote_types(scores.dtype, np.float32), copy=False)
    if output == "probs" and scores.min() < 0:
        raise Error(NEGATIVE_PROBS)
    if legal is not None:
        scores = np.where(legal, scores, 0 if output == "probs" else -np.inf)
    best = scores.max(axis=-1)
    if not np.isfinite(best).all() or (output == "probs" and not best.all()):
        raise Error(unusable_scores(output))
    if output == "q_values":
        return scores.argmax(axis=-1), {}
    if output == "logits":
        logits = torch.from_numpy(scores)
        probs, log_probs = logits.softmax(-1).numpy(), logits.log_softmax(-1).numpy()
    else:
        probs = scores
        with np.errstate(divide="ignore"):
            log_probs = np.log(probs / probs.sum(axis=-1, keepdims=True))
    choice = scores.argmax(axis=-1) if deterministic else sample_choices(probs, contexts)
    return choice, {"probs": probs, "log_prob": log_prob_of(log_probs, choice)}
