"""Describes and samples the `torch.distributions` object that a module returns."""

import contextlib
import copy
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import distributions as td

from ...schema.errors import Error
from .device_transfer import to_tensors
from .module_state import forked_generators, seed_torch
from .turns import Rows

_CORRELATED_GAUSSIANS = (td.MultivariateNormal, td.LowRankMultivariateNormal)

# Draws one sample for each row, from a distribution that is neither `Independent` nor transformed.
Draw = Callable[[td.Distribution], torch.Tensor]


def describe(distribution: Any) -> tuple[str, dict[str, torch.Tensor]]:
    """The output that picks the action, and the tensors to store.

    The output is "logits", "probs" or "mean" where the module might as well have returned those, and otherwise
    "distribution". A list of distributions over choices is one for each dimension of the action.
    """
    parts = distribution if isinstance(distribution, list | tuple) else [distribution]
    if not parts or not all(isinstance(part, td.Distribution) for part in parts):
        found = ", ".join(type(part).__name__ for part in parts)
        raise Error(f"the module returned ({found}), but 'distribution' calls for a torch.distributions object.")
    scores = [_scores(_unwrapped(part)) for part in parts]
    if parts is distribution:
        if None in scores:
            raise Error("a list of distributions must hold only Categoricals. Return any other kind as one object.")
        return "logits", {"logits": _padded_logits([part for part in scores if part is not None])}
    if scores[0] is not None:
        name, tensor = scores[0]
        return name, {name: tensor}
    base = _unwrapped(distribution)
    return "mean" if _behaves_as(base, td.Normal) else "distribution", _parameters(base)


def action_shape(distribution: td.Distribution) -> tuple[int, ...]:
    return tuple(distribution.batch_shape + distribution.event_shape)


def mode(distribution: td.Distribution) -> torch.Tensor:
    """The deterministic action: the likeliest of discrete values, or else the mean, through any transforms."""
    base = _unwrapped(distribution)
    if _behaves_as(base, td.TransformedDistribution):
        return td.ComposeTransform(base.transforms)(mode(base.base_dist))
    try:
        return base.mode if _is_discrete(base) else base.mean
    except NotImplementedError:
        raise Error(f"{type(base).__name__} states no mean, so it has no deterministic action. Sample it.") from None


def choose(distribution: td.Distribution, draw: Draw | None) -> tuple[torch.Tensor, torch.Tensor]:
    """An action for each row, and its log-probability [N]. Without `draw`, it is the deterministic action."""
    base = _unwrapped(distribution)
    if not _behaves_as(base, td.TransformedDistribution):
        action = mode(base) if draw is None else draw(base)
        log_prob = _row_sums(base.log_prob(action))
        return action.long() if _is_discrete(base) else action, log_prob
    # Forwards from the base's sample, since tanh rounds to 1, where its inverse is infinite.
    action, log_prob = choose(base.base_dist, draw)
    for transform in base.transforms:
        before, action = action, transform(action)
        log_prob = log_prob - _row_sums(transform.log_abs_det_jacobian(before, action))
    return action, log_prob


def draw_rows(rows: Rows, distribution: td.Distribution) -> torch.Tensor:
    """A `Draw`. Gaussians use the stream. For any other, torch samples each row with a seed from the stream, or
    all of an array simulator's rows with one seed."""
    if _behaves_as(distribution, td.Normal) or _behaves_as(distribution, td.MultivariateNormal):
        mean = distribution.mean
        noise = rows.draws(rows.placed({"": mean})[""]).normal(tuple(mean.shape[1:]))
        noise = to_tensors(noise, mean.device, mean.dtype)
        if isinstance(distribution, td.MultivariateNormal):
            return mean + (distribution.scale_tril @ noise[..., None])[..., 0]
        return mean + distribution.stddev * noise
    if not rows.has_own_seeds:
        return _draw_seeded(rows.generator().random(), distribution)
    seeds = rows.draws(None).uniform(()).tolist()
    drawn = [_draw_seeded(seed, _row(distribution, i, len(seeds))) for i, seed in enumerate(seeds)]
    if drawn[0].shape != (1, *action_shape(distribution)[1:]):
        raise Error(
            f"rollbook cannot sample each row of a {type(distribution).__name__} from its own episode's seed. "
            "Sample it in the module, and say output='action'."
        )
    return torch.cat(drawn)


def _draw_seeded(seed: float, distribution: td.Distribution) -> torch.Tensor:
    """`seed` is in [0, 1). `sample` takes no generator, so torch's global one is seeded, and restored."""
    device = _device_of(distribution)
    with forked_generators(device):
        seed_torch(int(seed * 2**53), device)
        return distribution.sample()


def pad_and_stack(parts: Sequence[torch.Tensor], fill: float) -> torch.Tensor:
    """Pad tensors [N, K_i] with `fill`, and stack them as [N, parts, max K]."""
    width = max(part.shape[-1] for part in parts)
    return torch.stack([torch.nn.functional.pad(part, (0, width - part.shape[-1]), value=fill) for part in parts], 1)


def _behaves_as(distribution: object, kind: type, methods: Sequence[str] = ("sample", "rsample", "log_prob")) -> bool:
    """Whether it is of this class, or of a subclass that keeps these methods. A truncated Normal does not."""
    own = type(distribution)
    return issubclass(own, kind) and all(getattr(own, name) is getattr(kind, name) for name in methods)


def _unwrapped(distribution: Any) -> Any:
    """`Independent` changes only how log-probabilities are summed, and they are always summed over a row here."""
    return _unwrapped(distribution.base_dist) if _behaves_as(distribution, td.Independent) else distribution


def _scores(distribution: Any) -> tuple[str, torch.Tensor] | None:
    """The "logits" or "probs" [N, ..., K] of a distribution over choices, or None for any other."""
    if _behaves_as(distribution, td.OneHotCategorical, ["log_prob"]):
        distribution = distribution._categorical
    is_binary = _behaves_as(distribution, td.Bernoulli, ["log_prob"])
    if not is_binary and not _behaves_as(distribution, td.Categorical, ["log_prob"]):
        return None
    # Whichever it was given: torch's logits of a probability of 0 are finite, so that choice could be drawn.
    if vars(distribution).get("probs") is distribution._param:
        probs = distribution.probs
        return "probs", torch.stack([1 - probs, probs], dim=-1) if is_binary else probs
    logits = distribution.logits
    return "logits", torch.stack([torch.zeros_like(logits), logits], dim=-1) if is_binary else logits


def _padded_logits(scores: list[tuple[str, torch.Tensor]]) -> torch.Tensor:
    """Scores [N, K_i] as logits [N, dimensions, max K]."""
    return pad_and_stack([tensor.log() if name == "probs" else tensor for name, tensor in scores], -math.inf)


def _parameters(distribution: Any) -> dict[str, torch.Tensor]:
    """A Gaussian's `mean` and `std`, before any transforms. Any other has its parameters under torch's names."""
    base = distribution
    while isinstance(base, td.Independent | td.TransformedDistribution):
        base = base.base_dist
    if isinstance(base, (td.Normal, *_CORRELATED_GAUSSIANS)):
        return {"mean": base.loc, "std": base.scale if isinstance(base, td.Normal) else base.stddev}
    found = {}
    with contextlib.suppress(NotImplementedError):
        # The analyzers would take a Binomial's "probs" for a distribution over choices.
        names = [name for name in distribution.arg_constraints if name not in ("probs", "logits")]
        found = {name: getattr(distribution, name, None) for name in names}
    with contextlib.suppress(NotImplementedError):
        found["mean"] = distribution.mean
    return {name: value for name, value in found.items() if isinstance(value, torch.Tensor)}


def _is_discrete(distribution: td.Distribution) -> bool:
    with contextlib.suppress(NotImplementedError):
        return distribution.support is not None and distribution.support.is_discrete
    return False


def _row_sums(values: torch.Tensor) -> torch.Tensor:
    return values.reshape(len(values), -1).sum(dim=1)


def _row(distribution: Any, i: int, count: int) -> Any:
    """Row i of a batch of `count` distributions, as a batch of one."""
    if isinstance(distribution, _CORRELATED_GAUSSIANS):  # They keep a covariance that may have no batch axis.
        loc, scale = distribution.loc[i : i + 1], distribution.scale_tril[i : i + 1]
        return td.MultivariateNormal(loc, scale_tril=scale, validate_args=False)
    shape = distribution.batch_shape
    if shape[:1] != (count,):
        return distribution
    row = copy.copy(distribution)
    row._batch_shape = torch.Size([1, *shape[1:]])
    for name, value in vars(distribution).items():
        if isinstance(value, td.Distribution):
            setattr(row, name, _row(value, i, count))
        elif isinstance(value, torch.Tensor) and value.shape[: len(shape)] == shape:
            setattr(row, name, value[i : i + 1])
    return row


def _device_of(distribution: td.Distribution) -> torch.device:
    for value in vars(distribution).values():
        if isinstance(value, td.Distribution):
            return _device_of(value)
        if isinstance(value, torch.Tensor):
            return value.device
    return torch.device("cpu")
