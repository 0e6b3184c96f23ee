"""A Stable-Baselines3 agent as a policy, from a zip or a live model."""

import dataclasses
import io
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from gymnasium import Space
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.utils import get_device
from stable_baselines3.common.vec_env import VecFrameStack, unwrap_vec_wrapper
from torch.types import Device

from ....schema.errors import Error, suggest, warn
from ....schema.records import PolicyFacts
from ..device_transfer import resolve_device
from ..interface import BatchedPolicy, Context, EnvSettings, call_text, rows_for
from ..turns import Decision
from .archive import Archive
from .decisions import ActionSelector
from .inputs import Preprocessor
from .network import Family, build_network
from .normalizer import Normalizer, read_normalizer
from .saliency import Saliency
from .saved_files import check_needs_no_normalizer, find_normalizer, find_zoo_config
from .zoo_config import ZooConfig


def load_agent(path: Any, normalize: Any, deterministic: bool, device: Device, saliency: str | None) -> BatchedPolicy:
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
    policy = Sb3Policy(archive, normalizer, config, deterministic, device, saliency, checkpoint)
    if not deterministic and not policy._select_actions.can_sample:
        warn("deterministic=False (--stochastic) has no effect on TD3 and DDPG, or on ARS, which do not sample.")
    return policy


def _copy_of(model: BaseAlgorithm) -> tuple[Archive, ZooConfig]:
    """A live model, saved to memory, so that recording shares nothing with training."""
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


def _resolve_normalizer(normalize: Any, archive: Archive, config: ZooConfig) -> Normalizer | None:
    if normalize is None or isinstance(normalize, bool):
        return None if normalize is False else find_normalizer(archive, config, required=bool(normalize))
    if isinstance(normalize, str | os.PathLike):
        return read_normalizer(Path(normalize).expanduser())
    if type(normalize).__name__ == "VecNormalize":
        return Normalizer(normalize, "VecNormalize")
    raise Error(f"normalize takes the path of a vecnormalize.pkl, a VecNormalize or False, not {normalize!r:.80}.")


@dataclasses.dataclass(eq=False, repr=False)
class Sb3Policy(BatchedPolicy):
    """The policy that `load_sb3` returns."""

    _archive: Archive
    _normalizer: Normalizer | None
    _config: ZooConfig
    _deterministic: bool
    _device: Device
    _method: str | None  # Of saliency.
    _checkpoint: Path | None

    def __post_init__(self) -> None:
        archive, device = self._archive, get_device() if self._device == "auto" else self._device
        torch_device = resolve_device("cpu" if device is None else device)
        network = build_network(archive).to(torch_device)
        self._select_actions = ActionSelector(network, archive.settings, self._deterministic)
        self._preprocessor = Preprocessor(archive, self._normalizer, self._config)
        self._saliency = None
        if self._method is not None:
            if not self._preprocessor.box_keys:
                raise Error(f"saliency needs Box observations, and {archive.path} takes {archive.observation_space}.")
            greedy = ActionSelector(network, archive.settings, deterministic=True)
            self._saliency = Saliency(self._method, self._preprocessor, greedy)

    def __reduce__(self) -> tuple[type["Sb3Policy"], tuple[object, ...]]:
        """A worker rebuilds the network from the zip's bytes, so that no GPU tensor is pickled."""
        return Sb3Policy, tuple(getattr(self, field.name) for field in dataclasses.fields(self))

    def __repr__(self) -> str:
        return call_text("load_sb3", self._archive.path.name, self._options())

    def _options(self) -> dict[str, str | bool]:
        more = {"saliency": self._method} if self._method else {}
        normalize = self._normalizer.name if self._normalizer and self._normalizer.moments else False
        return {"normalize": normalize, "deterministic": self._deterministic, **more}

    def _contents(self) -> object:
        return self._archive.weights(), self._normalizer and self._normalizer.moments, self._config.frame_stack

    def _policy_facts(self) -> PolicyFacts:
        facts: PolicyFacts = {}
        if (gamma := self._archive.read_data("gamma")) is not None:
            facts["gamma"] = float(gamma)
        if self._normalizer is not None and self._normalizer.reward_scale is not None:
            facts["reward_scale"] = self._normalizer.reward_scale
        return facts

    def _env_settings(self) -> EnvSettings | None:
        config, masks = self._config, self._select_actions.family is Family.MASKABLE
        if config.env_kwargs is None and not masks:  # It has no config.yml.
            return None
        return EnvSettings(config.wrappers, config.env_kwargs or {}, masks, config.env_id)

    def _check_spaces(self, observation_space: Space[Any] | None, action_space: Space[Any] | None) -> None:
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
