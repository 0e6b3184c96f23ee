"""Sets an environment up as a policy's own settings say that it was in training."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

from gymnasium.envs.registration import EnvSpec
from gymnasium.wrappers import TimeLimit

from ...schema.description import as_json
from ...schema.errors import Error, listing, warn
from ...schema.records import RunDescription
from ..policies.interface import BatchedPolicy, EnvSettings
from . import environments
from .environments import EnvKind, Wrapped, kind_of
from .layers import layers_of
from .zoo_wrappers import Wrappers, ZooWrappers, applied_by_rollbook, is_applied, is_known, is_same


class TrainingEnv:
    """The caller's `env`, to be set up for each of the policies of a recording or a sweep."""

    def __init__(self, env: Any, env_kwargs: Mapping[str, Any] | None) -> None:
        self.given = env
        self._env_kwargs = env_kwargs

    @functools.cached_property
    def _layers(self) -> list[Any]:
        """The layers of one environment as it was given. They are only inspected, so it may be closed."""
        with environments.opened(self.given, self._env_kwargs, 1, False) as [env]:
            return layers_of(env)

    def for_policy(self, policy: object) -> Any:
        """An id with the wrappers and arguments that the policy was trained with. Any other `env` is only checked."""
        if (settings := _settings_of(policy)) is None:
            return self.given
        masks = mask_wrappers(policy)
        if isinstance(self.given, str | EnvSpec):
            return self._as_in_training(environments.resolve_id(self.given), settings, masks)
        known = [wrapper for wrapper in settings.wrappers if is_known(wrapper.name)]
        lacking = [wrapper.name for wrapper in known if not is_applied(wrapper, self._layers)]
        if lacking and kind_of(self._layers[-1]) is EnvKind.SINGLE:  # Otherwise its sub-environments are hidden.
            raise Error(
                f"the agent was trained in an environment wrapped in {listing(lacking)}, which this one lacks. "
                "Wrap it so, or pass its id as env, to which rollbook applies the agent's settings."
            )
        return Wrapped(self.given, masks)

    def _as_in_training(self, spec: EnvSpec, settings: EnvSettings, masks: Wrappers) -> Any:
        """The caller's `env_kwargs` are passed when it is made, so they win."""
        kwargs = {key: value for key, value in settings.env_kwargs.items() if key != "render_mode"}
        limit = kwargs.pop("max_episode_steps", spec.max_episode_steps)  # `make` takes it, and not the environment.
        spec = dataclasses.replace(spec, kwargs=spec.kwargs | kwargs, max_episode_steps=limit)
        if not (settings.wrappers or masks):
            return spec
        with environments.opened(spec, self._env_kwargs, 1, False) as [env]:  # An id may come with wrappers.
            missing = [wrapper for wrapper in settings.wrappers if not is_applied(wrapper, layers_of(env))]
            is_single = kind_of(env) is EnvKind.SINGLE
        if refused := [wrapper.name for wrapper in missing if not (is_single and is_known(wrapper.name))]:
            why = "does not know and will not import" if is_single else f"cannot apply to {spec.id}"
            raise Error(
                f"the agent was trained in an environment wrapped in {listing(refused)}, which rollbook {why}. "
                "Pass env as a function that makes the environment with its wrappers."
            )
        if any(wrapper.name.endswith("AtariWrapper") for wrapper in missing) and settings.env_id not in (None, spec.id):
            warn(
                f"the agent was trained in {settings.env_id!r}, and this is {spec.id!r}. Atari's ids differ "
                "in frame skip and sticky actions, which change the score. Give the first to match training."
            )
        return Wrapped(spec, [*map(list, missing), *masks])


def _settings_of(policy: object) -> EnvSettings | None:
    return policy._env_settings() if isinstance(policy, BatchedPolicy) else None


def mask_wrappers(policy: object) -> Wrappers:
    """The wrapper that gives MaskablePPO its action masks, for a policy that needs it. It changes only the info."""
    return [["sb3_contrib.ActionMasks", {}]] if (settings := _settings_of(policy)) and settings.masks else []


def warn_if_trained_otherwise(policy: object, env: Any) -> None:
    """Warn where the environment of a branch, which must be its parent's, is not that of the policy's training."""
    if (settings := _settings_of(policy)) is None:
        return
    layers, differences = layers_of(env), []
    limit = next((layer._max_episode_steps for layer in layers if isinstance(layer, TimeLimit)), None)
    made_with = {**getattr(getattr(layers[-1], "spec", None), "kwargs", {}), "max_episode_steps": limit}
    other = {k: v for k, v in settings.env_kwargs.items() if k != "render_mode" and made_with.get(k, ...) != v}
    if lacking := [wrapper.name for wrapper in settings.wrappers if not is_applied(wrapper, layers)] + _names(other):
        differences.append(f"with {listing(lacking)}")
    extra = [
        f"{name}({', '.join(_names(kwargs))})"
        for name, kwargs in applied_by_rollbook(layers)
        if not name.endswith("ActionMasks")
        and not any(is_same(name, own) and as_json(kwargs) == as_json(given) for own, given in settings.wrappers)
    ]
    if extra:
        differences.append(f"without {listing(extra)}")
    if differences:
        warn(
            f"the agent was trained {' and '.join(differences)}, unlike the environment of the episode that it "
            "branches from. It plays on in that one, so it may do worse than it can. For its own score, record it."
        )


def _names(kwargs: Mapping[str, Any]) -> list[str]:
    return [f"{key}={value!r}" for key, value in kwargs.items()]


def stored_wrappers(run: RunDescription) -> Wrappers:
    """The wrappers that `TrainingEnv` gave a run."""
    stored = [layer["kwargs"]["wrappers"] for layer in run["wrappers"] if layer["name"] == ZooWrappers.__name__]
    return [wrapper for listed in stored for wrapper in listed]
