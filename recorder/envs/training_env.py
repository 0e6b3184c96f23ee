"""Sets an environment up as a policy's own settings say that it was in training."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from gymnasium.envs.registration import EnvSpec, WrapperSpec
from gymnasium.wrappers import TimeLimit

from ...schema.description import as_json
from ...schema.errors import Error, listing, warn
from ...schema.records import RunDescription
from ..policies.interface import BatchedPolicy, EnvSettings, WrapperSetting
from . import environments
from .environments import EnvKind, kind_of
from .layers import env_name, layers_of
from .zoo_wrappers import Wrappers, ZooWrappers, applied_by_rollbook, is_applied, is_known, is_same


class TrainingEnv:
    """The caller's `env`, to be set up for each of the policies of a recording or a sweep."""

    def __init__(self, env: Any, env_kwargs: Mapping[str, Any] | None) -> None:
        self.given = env
        self._env_kwargs = env_kwargs

    @functools.cached_property
    def _sample(self) -> Any:
        """One environment as it was given. It is only inspected, so it may be closed."""
        with environments.opened(self.given, self._env_kwargs, 1, False) as [env]:
            return env

    def for_policy(self, policy: object) -> Any:
        """`env` with the wrappers and arguments that the policy was trained with, or as it is with a warning.

        An environment that the policy fits already is left alone, unless it is an id and the settings are `preferred`.
        The caller's `env_kwargs` are passed when it is made, so they win.
        """
        if not isinstance(policy, BatchedPolicy) or (settings := policy._env_settings()) is None:
            return self.given
        if not (settings.wrappers or settings.env_kwargs or settings.masks):
            return self.given
        sample, is_id = self._sample, isinstance(self.given, str | EnvSpec)
        missing = _not_in(sample, settings, self._env_kwargs or {})
        if kind_of(sample) is not EnvKind.SINGLE:  # Its sub-environments cannot be wrapped, nor always inspected.
            _warn_of_left_out(missing.wrappers, missing.env_kwargs, "may lack")
            return self.given
        unknown = [wrapper.name for wrapper in missing.wrappers if not is_known(wrapper.name)]
        if _fits(policy, sample) and not (is_id and settings.preferred and not unknown):
            _warn_of_left_out(missing.wrappers, missing.env_kwargs, "lacks")
            return self._with(mask_wrappers(policy), {})
        if unknown:
            raise Error(
                f"the agent was trained in an environment wrapped in {listing(unknown)}, which rollbook does not know "
                "and will not import. Pass env as a function that makes the environment with its wrappers."
            )
        if not is_id:
            _warn_of_left_out([], missing.env_kwargs, "lacks")
        is_atari = any(wrapper.name.endswith("AtariWrapper") for wrapper in missing.wrappers)
        if is_atari and settings.env_id not in (None, env_name(sample)):
            warn(
                f"the agent was trained in {settings.env_id!r}, and this is {env_name(sample)!r}. Atari's ids differ "
                "in frame skip and sticky actions, which change the score. Give the first to match training."
            )
        return self._with([*map(list, missing.wrappers), *mask_wrappers(policy)], missing.env_kwargs if is_id else {})

    def _with(self, wrappers: Wrappers, kwargs: dict[str, Any]) -> Any:
        """`env` in these wrappers. Only an id or a spec takes `kwargs`."""
        env = self.given
        if not wrappers and not kwargs:
            return env
        if environments.is_instance(env):
            return ZooWrappers(env, wrappers)
        if not isinstance(env, str | EnvSpec):
            return functools.partial(_make_wrapped, env, wrappers)
        spec, kwargs = environments.resolve_id(env), dict(kwargs)
        limit = kwargs.pop("max_episode_steps", spec.max_episode_steps)  # `make` takes it, and not the environment.
        return _with_wrappers(dataclasses.replace(spec, kwargs=spec.kwargs | kwargs, max_episode_steps=limit), wrappers)


def _fits(policy: BatchedPolicy, env: Any) -> bool:
    try:
        policy._check_spaces(env.observation_space, env.action_space)
    except Error:
        return False
    return True


def _settings_of(policy: object) -> EnvSettings | None:
    return policy._env_settings() if isinstance(policy, BatchedPolicy) else None


def mask_wrappers(policy: object) -> Wrappers:
    """The wrapper that gives MaskablePPO its action masks, for a policy that needs it. It changes only the info."""
    return [["sb3_contrib.ActionMasks", {}]] if (settings := _settings_of(policy)) and settings.masks else []


def warn_if_trained_otherwise(policy: object, env: Any) -> None:
    """Warn where the environment of a branch, which must be its parent's, is not that of the policy's training."""
    if (settings := _settings_of(policy)) is None:
        return
    missing, differences = _not_in(env, settings, {}), []
    if lacking := _names(missing.wrappers, missing.env_kwargs):
        differences.append(f"with {listing(lacking)}")
    extra = [
        f"{name}({', '.join(_names([], kwargs))})"
        for name, kwargs in applied_by_rollbook(layers_of(env))
        if not name.endswith("ActionMasks")
        and not any(is_same(name, other) and as_json(kwargs) == as_json(given) for other, given in settings.wrappers)
    ]
    if extra:
        differences.append(f"without {listing(extra)}")
    if differences:
        warn(
            f"the agent was trained {' and '.join(differences)}, unlike the environment of the episode that it "
            "branches from. It plays on in that one, so it may do worse than it can. For its own score, record it."
        )


def _names(wrappers: Sequence[WrapperSetting], kwargs: Mapping[str, Any]) -> list[str]:
    return [*(wrapper.name for wrapper in wrappers), *(f"{key}={value!r}" for key, value in kwargs.items())]


def _warn_of_left_out(wrappers: Sequence[WrapperSetting], kwargs: Mapping[str, Any], lacks: str) -> None:
    if left_out := _names(wrappers, kwargs):
        warn(
            f"the agent was trained with {listing(left_out)}, which this environment {lacks}. It is recorded as given: "
            "to match training, pass env_kwargs, or pass env as a function that applies the wrappers."
        )


def with_stored_wrappers(run: RunDescription) -> EnvSpec:
    """A run's registered environment, with the wrappers that `TrainingEnv` gave it."""
    return _with_wrappers(environments.resolve_id(run["env"]), stored_wrappers(run))


def stored_wrappers(run: RunDescription) -> Wrappers:
    """The wrappers that `TrainingEnv` gave a run."""
    stored = [layer["kwargs"]["wrappers"] for layer in run["wrappers"] if layer["name"] == ZooWrappers.__name__]
    return [wrapper for listed in stored for wrapper in listed]


def with_missing(env: Any, wrappers: Wrappers) -> Any:
    """An environment in those of these wrappers that it does not have already. They apply only to a single agent's."""
    missing = [wrapper for wrapper in wrappers if not is_applied(wrapper[0], layers_of(env))]
    return ZooWrappers(env, missing) if missing and kind_of(env) is EnvKind.SINGLE else env


def _with_wrappers(spec: EnvSpec, wrappers: Wrappers) -> EnvSpec:
    added = WrapperSpec("ZooWrappers", f"{ZooWrappers.__module__}:ZooWrappers", {"wrappers": wrappers})
    return dataclasses.replace(spec, additional_wrappers=(*spec.additional_wrappers, added)) if wrappers else spec


def _make_wrapped(make: Callable[..., Any], wrappers: Wrappers, /, **kwargs: Any) -> ZooWrappers:
    return ZooWrappers(make(**kwargs), wrappers)


def _not_in(env: Any, settings: EnvSettings, given_kwargs: Mapping[str, Any]) -> EnvSettings:
    """The settings that an environment does not have already, and that the caller has not overridden."""
    layers = layers_of(env)
    limit = next((layer._max_episode_steps for layer in layers if isinstance(layer, TimeLimit)), None)
    made_with = {**getattr(getattr(layers[-1], "spec", None), "kwargs", {}), "max_episode_steps": limit}
    return settings._replace(
        wrappers=[wrapper for wrapper in settings.wrappers if not is_applied(wrapper.name, layers)],
        env_kwargs={
            key: value
            for key, value in settings.env_kwargs.items()
            if key not in given_kwargs and key != "render_mode" and (key not in made_with or made_with[key] != value)
        },
    )
