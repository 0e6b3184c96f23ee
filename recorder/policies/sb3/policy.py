"""A Stable-Baselines3 agent as a policy. The heavy libraries are imported only when one is loaded."""

import io
import os
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

from ....schema.errors import Error, naming_extras, suggest, warn
from ....schema.records import PolicyFacts
from ..device_transfer import resolve_device
from ..interface import BatchedPolicy, Context, EnvSettings, call_text, rows_for
from ..saliency import check_method
from ..turns import Decision

if TYPE_CHECKING:
    from gymnasium import Space
    from stable_baselines3.common.base_class import BaseAlgorithm
    from stable_baselines3.common.vec_env import VecEnv
    from torch.types import Device

    from .archive import Archive
    from .normalizer import Normalizer
    from .zoo_config import ZooConfig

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
        from stable_baselines3.common.base_class import BaseAlgorithm

        from .archive import Archive
        from .saved_files import check_needs_no_normalizer, find_zoo_config

    check_method(saliency)
    if isinstance(path, BaseAlgorithm):
        archive, config = _copy_of(path)
        if normalize is None or normalize is True:
            if normalize and path.get_vec_normalize_env() is None:
                raise Error("normalize=True, but this model's environment has no VecNormalize. Give normalize=PATH.")
            if not (normalize := path.get_vec_normalize_env() or False):
                check_needs_no_normalizer(archive)
        checkpoint = None
    else:
        archive = Archive(_find_zip(path))
        config, checkpoint = find_zoo_config(archive.path), archive.path.absolute()
    normalizer = _resolve_normalizer(normalize, archive, config)
    policy = Sb3Policy(archive, normalizer, config, bool(deterministic), device, saliency, checkpoint)
    if not deterministic and not policy._select_actions.can_sample:
        warn("deterministic=False (--stochastic) has no effect on TD3 and DDPG, or on ARS, which do not sample.")
    return policy


def _copy_of(model: "BaseAlgorithm") -> tuple["Archive", "ZooConfig"]:
    """A live model, saved to memory, so that recording shares nothing with training."""
    from stable_baselines3.common.vec_env import VecFrameStack, unwrap_vec_wrapper

    from .archive import Archive
    from .zoo_config import ZooConfig

    contents = io.BytesIO()
    model.save(contents)
    stack = unwrap_vec_wrapper(model.env, VecFrameStack) if model.env is not None else None
    config = ZooConfig(frame_stack=stack.stacked_obs.n_stack if stack else 1)
    return Archive(Path(type(model).__name__), contents), config


def _find_zip(given: object) -> Path:
    if not isinstance(given, str | os.PathLike):
        raise Error(f"load_sb3 takes the path of a zip or a Stable-Baselines3 model, not a {type(given).__name__}.")
    path = Path(given).expanduser()
    for candidate in (path, Path(f"{path}.zip")):
        if candidate.is_file():
            return candidate
    folder = path if any(path.glob("*.zip")) else path.parent
    zips = suggest(path.name, sorted(file.name for file in folder.glob("*.zip")), "zips there")
    raise Error(f"{path} is a folder, not a zip. {zips}" if path.is_dir() else f"there is no file {path}. {zips}")


def _resolve_normalizer(normalize: NormalizeOption, archive: "Archive", config: "ZooConfig") -> "Normalizer | None":
    from .normalizer import Normalizer, read_normalizer
    from .saved_files import find_normalizer

    if normalize is None or isinstance(normalize, bool):
        return None if normalize is False else find_normalizer(archive, config, required=bool(normalize))
    if isinstance(normalize, str | os.PathLike):
        return read_normalizer(Path(normalize).expanduser())
    if type(normalize).__name__ == "VecNormalize":
        return Normalizer(normalize, "VecNormalize")
    raise Error(f"normalize takes the path of a vecnormalize.pkl, a VecNormalize or False, not {normalize!r:.80}.")


class Sb3Policy(BatchedPolicy):
    """The policy that `load_sb3` returns."""

    def __init__(
        self,
        archive: "Archive",
        normalizer: "Normalizer | None",
        config: "ZooConfig",
        deterministic: bool,
        device: "Device",
        saliency: str | None,
        checkpoint: Path | None,
    ) -> None:
        from stable_baselines3.common.utils import get_device

        from .decisions import ActionSelector
        from .inputs import Preprocessor
        from .network import build_network
        from .saliency import Saliency

        self._arguments = archive, normalizer, config, deterministic, device, saliency, checkpoint
        self._config = config
        self._checkpoint = checkpoint
        if device == "auto":
            device = get_device()
        torch_device = resolve_device("cpu" if device is None else device)
        network = build_network(archive).to(torch_device)
        self._select_actions = ActionSelector(network, archive.settings, deterministic)
        self._preprocessor = Preprocessor(archive, normalizer, config)
        self._saliency = None
        if saliency is not None:
            if not self._preprocessor.box_keys:
                raise Error(f"saliency needs Box observations, and {archive.path} takes {archive.observation_space}.")
            self._saliency = Saliency(saliency, self._preprocessor, ActionSelector(network, archive.settings, True))

    def __reduce__(self) -> tuple[type["Sb3Policy"], tuple[object, ...]]:
        """A worker rebuilds the network from the zip's bytes, so that no GPU tensor is pickled."""
        return Sb3Policy, self._arguments

    def __repr__(self) -> str:
        return call_text("load_sb3", self._arguments[0].path.name, self._options())

    def _options(self) -> dict[str, str | bool]:
        _, normalizer, _, deterministic, _, saliency, _ = self._arguments
        more = {"saliency": saliency} if saliency else {}
        normalize = normalizer.name if normalizer and normalizer.moments else False
        return {"normalize": normalize, "deterministic": bool(deterministic), **more}

    def _contents(self) -> object:
        archive, normalizer, config, *_ = self._arguments
        return archive.weights(), normalizer and normalizer.moments, config.frame_stack

    def _policy_facts(self) -> PolicyFacts:
        archive, normalizer, *_ = self._arguments
        facts: PolicyFacts = {}
        if (gamma := archive.read_data("gamma")) is not None:
            facts["gamma"] = float(gamma)
        if normalizer is not None and normalizer.reward_scale is not None:
            facts["reward_scale"] = normalizer.reward_scale
        return facts

    def _env_settings(self) -> EnvSettings | None:
        from .families import Family

        config, masks = self._config, self._select_actions.family is Family.MASKABLE
        if config.env_kwargs is None and not masks:  # It has no config.yml.
            return None
        return EnvSettings(config.wrappers, config.env_kwargs or {}, masks, config.env_id)

    def _check_spaces(self, observation_space: "Space[Any] | None", action_space: "Space[Any] | None") -> None:
        self._preprocessor.check(observation_space, action_space)

    def __call__(self, observations: Any, context: Sequence[Context] | None = None) -> Decision:
        rows = rows_for(context)
        inputs = self._preprocessor(observations, rows.seats)
        if self._saliency is None:
            return self._select_actions(inputs, rows)
        count = len(next(iter(inputs.values())) if isinstance(inputs, dict) else inputs)
        memories = [dict(seat.memory) for seat in rows.seats] or [{} for _ in range(count)]
        decision = self._select_actions(inputs, rows)
        mask = self._saliency.masks(observations, rows.seats, memories)
        return Decision(decision.action, **decision.outputs, mask=mask)
