"""`load_sb3`, which imports the heavy libraries only when it is called."""

import os
from typing import TYPE_CHECKING, TypeAlias

from ....schema.errors import naming_extras
from ..interface import BatchedPolicy, check_saliency

if TYPE_CHECKING:
    from stable_baselines3.common.base_class import BaseAlgorithm
    from stable_baselines3.common.vec_env import VecEnv
    from torch.types import Device


# A VecNormalize is typed as any VecEnv, which is what `model.get_env()` is declared to return.
NormalizeOption: TypeAlias = "str | os.PathLike[str] | VecEnv | bool | None"


def load_sb3(
    path: "str | os.PathLike[str] | BaseAlgorithm",
    *,
    normalize: NormalizeOption = None,
    deterministic: bool = True,
    device: "Device" = None,
    saliency: str | None = None,
) -> BatchedPolicy:
    """A batched policy from an agent of Stable-Baselines3 or sb3-contrib: a zip of any version, or a live model.

    It acts as the model's `predict` does, and stores its distribution or Q-values, and its value. These are the
    network's own: SAC's `mean` and `std` come before its tanh, and `value` is on the reward scale of training.
    Loading a zip can run code that is in it, so load only those that you trust.

    Args:
        path: The zip. As in Stable-Baselines3, ".zip" may be left out. Of a live model, it takes a copy of the
            weights, the VecNormalize statistics and the frame stack as they are now.
        normalize: The statistics that VecNormalize saved: a path, a VecNormalize, False for none, or
            True to require them. By default they are looked for beside the zip, and it is an error
            if they are needed and missing. They stay frozen, and the raw observation is what is stored.
        deterministic: False samples actions, from each episode's seed.
        device: Where the network runs, by default on the CPU.
        saliency: "gradient" or "occlusion" stores a `mask` over the observation, as `TorchPolicy` does.
    """
    with naming_extras("load_sb3"):
        from .agent import load_agent

    check_saliency(saliency)
    return load_agent(path, normalize, bool(deterministic), device, saliency)
