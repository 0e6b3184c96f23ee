"""Applies the statistics that a VecNormalize saved, without updating them."""

import math
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from ....schema.errors import Error
from .archive import Archive
from .pickles import PartKey, as_space, load_data, parts_of

# How far later updates of the statistics may move a normalised value, in standard deviations.
_LARGEST_DRIFT = 0.5


class Moments(NamedTuple):
    mean: np.ndarray
    variance: np.ndarray


class Normalizer:
    """The statistics of a VecNormalize, or of the placeholder that `load_data` reads one as.

    `moments` has an entry for each normalised part of the observation, and is empty if only rewards were scaled.
    """

    def __init__(self, saved: object, name: str) -> None:
        self.name = name
        attributes = vars(saved)
        moments = parts_of(attributes["obs_rms"]) if attributes["norm_obs"] else {}
        keys = attributes.get("norm_obs_keys") or moments
        self.moments = {
            key: Moments(np.array(rms.mean), np.array(rms.var)) for key, rms in moments.items() if key in keys
        }
        self._clip, self._epsilon = attributes["clip_obs"], attributes["epsilon"]
        self.reward_scale = math.sqrt(attributes["ret_rms"].var + self._epsilon) if attributes["norm_reward"] else None
        self._action_space = as_space(attributes["action_space"])
        self._last_raw_observation = attributes.get("old_obs")

    def apply(self, key: PartKey, batch: Any) -> Any:
        """Normalise an array, or a tensor whose gradient is wanted."""
        mean, variance = self.moments[key]
        if isinstance(batch, torch.Tensor):
            scaled = (batch - batch.new_tensor(mean)) / (batch.new_tensor(variance) + self._epsilon).sqrt()
            return scaled.clamp(-self._clip, self._clip)
        return np.clip((batch - mean) / np.sqrt(variance + self._epsilon), -self._clip, self._clip).astype(np.float32)

    def frame_stack_for(self, archive: Archive) -> int | None:
        """How many observations are stacked into one input of the model, or None if the statistics do not fit it."""
        trained = parts_of(archive.observation_space)
        if not self.moments.keys() <= trained.keys() or self._action_space.shape != archive.action_space.shape:
            return None
        ratios = {math.prod(trained[key].shape) / mean.size for key, (mean, _) in self.moments.items()} or {1.0}
        ratio = ratios.pop()
        if ratios or not ratio.is_integer() or (ratio > 1 and self._action_space != archive.action_space):
            return None
        return int(ratio)

    def was_saved_with(self, archive: Archive) -> bool:
        """Whether both were saved at the same step: normalising its last observation gives the model's last one."""
        raw, model_input = parts_of(self._last_raw_observation), parts_of(archive.read_data("_last_obs"))
        for key, (mean, _) in self.moments.items():
            if raw.get(key) is None or model_input.get(key) is None or np.shape(raw[key])[1:] != mean.shape:
                return False
            last = self.apply(key, raw[key])
            newest = np.atleast_2d(model_input[key])[..., -last.shape[-1] :]  # The end of a stack of frames.
            if newest.shape != last.shape or not np.allclose(newest, last, rtol=1e-6, atol=1e-6):
                return False
        return bool(self.moments)

    def was_not_applied_in(self, archive: Archive) -> bool:
        """Whether an off-policy model's last input shows that it was trained without these statistics.

        Under VecNormalize, its zip holds one observation twice: raw and normalised. Without it, the zip holds two
        raw observations in a row. The statistics may have been saved later than the model, so they need not be exact.
        """
        raw, model_input = (parts_of(archive.read_data(name)) for name in ("_last_original_obs", "_last_obs"))
        for key, (mean, _) in self.moments.items():
            if not np.shape(raw.get(key, ()))[1:] == np.shape(model_input.get(key, ()))[1:] == mean.shape:
                continue
            if_applied, if_not = (np.abs(model_input[key] - row).max() for row in (self.apply(key, raw[key]), raw[key]))
            if if_applied > _LARGEST_DRIFT or if_applied > max(if_not, _LARGEST_DRIFT / 10):
                return True
        return False


def read_normalizer(path: Path) -> Normalizer:
    try:
        pickled = path.read_bytes()
    except OSError as error:
        raise Error(f"the normaliser {path} cannot be read: {error.strerror}.") from None
    try:
        saved = load_data(pickled)
        if type(saved).__name__ == "VecNormalize":
            return Normalizer(saved, path.name)
    except Exception as error:  # A pickle can fail in any way.
        raise Error(
            f"the normaliser {path} is cut short, damaged or not a pickle ({error}). Copy or download it again."
        ) from None
    raise Error(
        f"the normaliser {path} holds a {type(saved).__name__}, not a VecNormalize. "
        "Give a file that VecNormalize.save wrote."
    )
