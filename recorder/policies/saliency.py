"""Saliency maps, by gradient or by occlusion: which parts of an observation change a network's decision.

Both take any function from a batch of tensors to scores or actions, and leave the maps on the batch's device.
"""

import contextlib
import itertools
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple, TypeAlias

import numpy as np
import torch

from ...schema.errors import Error
from ...schema.trees import Tree, arrays_of, map_arrays

_MIN_IMAGE_SIDE = 5  # A shorter axis holds channels or stacked frames.
_PATCHES = 256  # About how many patches occlusion cuts an array into.
_MAX_BATCH_VALUES = 1 << 21  # The most input values in one forward pass of occluded copies.
_MASKED_SCORE = -1e7  # Networks rule a choice out with a score below this, such as -1e8 or minus infinity.
_ROUNDING = 2 * float(np.finfo(np.float32).eps)  # Relative to the scores, a smaller change is no evidence.

# From a batch of tensors to the module output that determines the action.
Score: TypeAlias = Callable[[Tree], torch.Tensor]


class Choices(NamedTuple):
    """Says that a `Score` gives a score for each choice, on its last axis, and not an action."""

    output: str  # "logits", "probs" or "q_values".
    legal: torch.Tensor | None = None  # Booleans of the scores' shape.


def _margins(scores: torch.Tensor, baseline: torch.Tensor, choices: Choices) -> torch.Tensor:
    """From scores [N, ..., K], the lead [N, ...] of the legal choice that is best in `baseline`.

    For Q-values it is the gap to the runner-up, and otherwise the log-odds, whose gradient is along that of the
    probability but does not vanish as the probability nears 1. Adding one number to all scores changes neither.
    The lead is 0 where there is no other legal choice.
    """
    if choices.output == "probs":
        scores, baseline = (one.clamp(min=torch.finfo(one.dtype).tiny).log() for one in (scores, baseline))
    legal = baseline > _MASKED_SCORE
    if choices.legal is not None:
        legal = legal & choices.legal
    best = baseline.masked_fill(~legal, -math.inf).argmax(dim=-1, keepdim=True)
    rivals = legal.scatter(-1, best, False)
    others = scores.masked_fill(~rivals, torch.finfo(scores.dtype).min)  # Minus infinity would give NaN gradients.
    runner_up = others.amax(dim=-1) if choices.output == "q_values" else others.logsumexp(dim=-1)
    lead = scores.gather(-1, best.expand(*scores.shape[:-1], 1))[..., 0] - runner_up
    return lead.masked_fill(~rivals.any(dim=-1), 0)


def gradient_saliency(score: Score, batch: Tree, choices: Choices | None) -> Tree:
    """The absolute gradient of the best choice's lead or, without `choices`, of each action dimension.

    The batch must hold floats. The result is summed over heads, action dimensions, colours and stacked frames.
    """
    with torch.inference_mode(False), torch.enable_grad(), _without_cudnn():
        inputs = map_arrays(lambda tensor: tensor.detach().clone().requires_grad_(), batch)
        scores, sources = score(inputs), arrays_of(inputs)
        if not getattr(scores, "requires_grad", False):
            raise no_gradient_error("the module's output has no gradient")
        if choices is not None:
            scores = scores.to(torch.promote_types(scores.dtype, torch.float32))
            scores = _margins(scores, scores.detach(), choices)
        magnitudes = [torch.zeros_like(source, dtype=torch.float32) for source in sources]
        reached = False
        # One value at a time, or opposite effects would cancel. Rows of a batch do not affect each other.
        for value in scores.reshape(len(scores), -1).sum(0):
            grads = torch.autograd.grad(value, sources, retain_graph=True, allow_unused=True)
            for magnitude, grad in zip(magnitudes, grads, strict=True):
                if grad is not None:
                    magnitude += grad.abs()
                    reached = True
    if not reached:
        raise no_gradient_error("no gradient reaches the observation")
    return _as_mask([one.sum(axes) if (axes := _channel_axes(one.shape)) else one for one in magnitudes], batch)


@contextlib.contextmanager
def _without_cudnn() -> Iterator[None]:
    """cuDNN has no backward pass for a recurrent layer in eval mode. Its `flags` fails once `fp32_precision` is set."""
    was_enabled, torch.backends.cudnn.enabled = torch.backends.cudnn.enabled, False
    try:
        yield
    finally:
        torch.backends.cudnn.enabled = was_enabled


def no_gradient_error(cause: str) -> Error:
    return Error(f"saliency='gradient' is not possible: {cause}. Use saliency='occlusion', which needs no gradient.")


def occlusion_saliency(score: Score, batch: Tree, choices: Choices | None) -> Tree:
    """How much the best choice's lead, or the action, changes when each patch is replaced.

    An image's patches are replaced by its mean colour, and a vector's by 0.
    """

    def row_map(row: int, leaf: int) -> torch.Tensor:
        observation = map_arrays(lambda tensor: tensor[row : row + 1], batch)
        if choices is None or choices.legal is None:
            return _occlusion_map(score, observation, leaf, choices)
        return _occlusion_map(score, observation, leaf, choices._replace(legal=choices.legal[row : row + 1]))

    with torch.no_grad():
        maps = [
            torch.stack([row_map(row, leaf) for row in range(len(tensor))]).to(tensor.device)
            for leaf, tensor in enumerate(arrays_of(batch))
        ]
    return _as_mask(maps, batch)


def _occlusion_map(score: Score, observation: Tree, leaf: int, choices: Choices | None) -> torch.Tensor:
    """The occlusion map of array number `leaf` of an observation, which is given as a batch of one."""
    original = arrays_of(observation)[leaf]
    channel_axes = _channel_axes(original.shape)
    axes = [axis for axis in range(1, original.ndim) if axis not in channel_axes]
    counts = [min(original.shape[axis], round(_PATCHES ** (1 / len(axes)))) for axis in axes]
    edges = [
        np.linspace(0, original.shape[axis], n + 1).round().astype(int) for axis, n in zip(axes, counts, strict=True)
    ]
    filler = original.float().mean(axes, keepdim=True) if len(axes) > 1 else original.new_zeros((), dtype=torch.float32)
    filler = (filler if original.is_floating_point() else filler.round()).to(original).expand_as(original)[0]

    def repeated(count: int) -> Tree:
        return map_arrays(lambda tensor: torch.cat([tensor] * count), observation)

    patches = list(itertools.product(*([slice(*pair) for pair in itertools.pairwise(edge)] for edge in edges)))
    patches_per_pass = max(1, _MAX_BATCH_VALUES // sum(tensor.numel() for tensor in arrays_of(observation)))
    changes = []
    for start in range(0, len(patches), patches_per_pass):
        chunk = patches[start : start + patches_per_pass]
        # Row 0 is the unoccluded baseline. Rounding differs between batches, so it must be in the same one.
        copies = repeated(len(chunk) + 1)
        for copy, patch in zip(arrays_of(copies)[leaf][1:], chunk, strict=True):
            slices = dict(zip(axes, patch, strict=True))
            where = tuple(slices.get(axis, slice(None)) for axis in range(1, original.ndim))
            copy[where] = filler[where]
        changes.append(_changes(torch.as_tensor(score(copies)), choices))
    saliency = torch.cat(changes).reshape(counts)
    if len(axes) != 2:  # An image's mask is scaled up when it is drawn. Any other needs its full size here.
        for axis, edge in enumerate(edges):
            widths = torch.from_numpy(np.diff(edge)).to(saliency.device, non_blocking=True)
            saliency = saliency.repeat_interleave(widths, axis, output_size=int(edge[-1]))
    return saliency


def _changes(scores: torch.Tensor, choices: Choices | None) -> torch.Tensor:
    """How far the decision of each row after the first is from the first's."""
    scores = scores.to(torch.promote_types(scores.dtype, torch.float32))
    if choices is None:
        differences = scores[1:] - scores[0]
    else:
        margins = _margins(scores, scores[:1], choices)
        differences = margins[1:] - margins[0]
        # Moving all scores together still changes how their differences round, and the mask would scale that up.
        sizes = scores.masked_fill(scores < _MASKED_SCORE, 0).abs().amax(dim=-1)
        differences = differences.masked_fill(differences.abs() <= _ROUNDING * (sizes[1:] + sizes[0]), 0)
    return differences.reshape(len(differences), -1).nan_to_num(0, 0, 0).norm(dim=1)


def _channel_axes(shape: tuple[int, ...]) -> tuple[int, ...]:
    """The axes of a batch that hold colours or stacked frames.

    If the shape is ambiguous there are none, so the mask keeps the observation's shape.
    """
    for axis in range(1, len(shape) - 1):
        others = tuple(other for other in range(1, len(shape)) if other not in (axis, axis + 1))
        side, channels = min(shape[axis : axis + 2]), max((shape[other] for other in others), default=math.inf)
        if channels < _MIN_IMAGE_SIDE <= side or 4 * channels <= side:
            return others
    return ()


def _as_mask(maps: list[torch.Tensor], batch: Tree) -> Tree:
    """The maps in the observation's structure, each step scaled so that its greatest value is 1."""
    rows = torch.cat([one.reshape(len(one), math.prod(one.shape[1:])) for one in maps], dim=1)
    peaks = rows.amax(dim=1)
    peaks = peaks.masked_fill(peaks == 0, 1)
    scaled = iter((one / peaks.reshape(-1, *[1] * (one.ndim - 1))).float() for one in maps)
    return map_arrays(lambda _: next(scaled), batch)
