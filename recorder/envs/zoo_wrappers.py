"""The environment wrappers that the RL Zoo's settings may name. No other name is ever imported."""

import collections
import copy
import functools
import importlib
from collections.abc import Callable, Sequence
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

from ...schema.errors import Error, naming_extras

Env = gymnasium.Env[Any, Any]
Step = tuple[Any, Any, bool, bool, dict[str, Any]]
Wrappers = Sequence[Sequence[Any]]  # Each is a name and its arguments.

# Packages whose wrappers are known by the class's name alone, since their modules have moved between versions.
_PACKAGES = {"stable_baselines3", "sb3_contrib", "rl_zoo3", "utils", "gym", "gymnasium", "minigrid", "gym_minigrid"}
_VELOCITIES = {"CartPole": [1, 3], "MountainCar": [1], "Pendulum": [2], "LunarLander": [2, 3, 5]}


class ZooWrappers(gymnasium.Wrapper[Any, Any, Any, Any], gymnasium.utils.RecordConstructorArgs):
    """Applies known wrappers. A run stores them, for its replay."""

    def __init__(self, env: Env, wrappers: Wrappers) -> None:
        gymnasium.utils.RecordConstructorArgs.__init__(self, wrappers=wrappers)
        for name, kwargs in wrappers:
            if not is_known(name):
                raise Error(f"rollbook does not know the wrapper {name!r}. Pass env as a function that applies it.")
            try:
                with naming_extras(f"the agent's wrapper {name}"):
                    env = _WRAPPERS[name.rpartition(".")[2]](env, **kwargs)
            except (ImportError, TypeError, AssertionError, AttributeError, gymnasium.error.Error) as error:
                raise Error(f"the agent was trained in {name}, which cannot be applied here: {error}") from error
        super().__init__(env)


def is_known(name: str) -> bool:
    return name.partition(".")[0] in _PACKAGES and name.rpartition(".")[2] in _WRAPPERS


def is_same(first: str, second: str) -> bool:
    """Whether two names are of one wrapper, which may have been renamed."""
    first, second = first.rpartition(".")[2], second.rpartition(".")[2]
    return _WRAPPERS.get(first, first) == _WRAPPERS.get(second, second)


def applied_by_rollbook(layers: Sequence[Any]) -> Wrappers:
    ours = (layer for layer in layers if isinstance(layer, ZooWrappers))
    return [wrapper for layer in ours for wrapper in layer._saved_kwargs["wrappers"]]


def is_applied(wrapper: Sequence[Any], layers: Sequence[Any]) -> bool:
    """Whether one of an environment's layers is this wrapper, which is a name and its arguments."""
    name, kwargs = wrapper
    if is_same(name, "TimeLimit"):  # `gymnasium.make` adds one by itself.
        limits = (layer._max_episode_steps for layer in layers if isinstance(layer, gymnasium.wrappers.TimeLimit))
        return kwargs.get("max_episode_steps") in limits
    present = {type(layer).__name__ for layer in layers}
    return any(is_same(name, other) for other in present | {own for own, _ in applied_by_rollbook(layers)})


class History(gymnasium.Wrapper[Any, Any, Any, Any]):
    """The observation is the last `horizon` observations and then the last `horizon` actions, with zeros at first."""

    def __init__(self, env: Any, horizon: int = 2) -> None:
        super().__init__(env)
        self._in_dict = isinstance(env.observation_space, spaces.Dict)
        self._parts = env.observation_space["observation"] if self._in_dict else env.observation_space, env.action_space
        self._recent = [collections.deque[np.ndarray](maxlen=horizon) for _ in self._parts]
        self._horizon = horizon
        low = np.concatenate([np.tile(part.low, horizon) for part in self._parts])
        high = np.concatenate([np.tile(part.high, horizon) for part in self._parts])
        self.observation_space = space = spaces.Box(low, high, dtype=self._parts[0].dtype)
        if self._in_dict:
            self.observation_space = spaces.Dict({**env.observation_space, "observation": space})

    def reset(self, **kwargs: Any) -> tuple[Any, dict[str, Any]]:
        for recent, part in zip(self._recent, self._parts, strict=True):
            recent.extend([np.zeros(part.shape, part.dtype)] * self._horizon)
        observation, info = self.env.reset(**kwargs)
        return self._extended(observation), info

    def step(self, action: Any) -> Step:
        self._recent[1].append(np.array(action, self._parts[1].dtype))
        observation, reward, terminated, truncated, info = self.env.step(action)
        return self._extended(observation), reward, terminated, truncated, info

    def _extended(self, observation: Any) -> Any:
        newest = observation["observation"] if self._in_dict else observation
        self._recent[0].append(np.array(newest, self._parts[0].dtype))
        history = np.concatenate([*self._recent[0], *self._recent[1]])
        return observation | {"observation": history} if self._in_dict else history


class FrameSkip(gymnasium.Wrapper[Any, Any, Any, Any]):
    """Repeats each action `skip` times, and sums the rewards."""

    def __init__(self, env: Env, skip: int = 4) -> None:
        super().__init__(env)
        self._skip = skip

    def step(self, action: Any) -> Step:
        total = 0.0
        for _ in range(self._skip):
            observation, reward, terminated, truncated, info = self.env.step(action)
            total += float(reward)
            if terminated or truncated:
                break
        return observation, total, terminated, truncated, info


class EndOnSuccess(gymnasium.Wrapper[Any, Any, Any, Any]):
    """Truncates after `n_successes` successful steps in a row, and adds `reward_offset` to every reward."""

    def __init__(self, env: Env, reward_offset: float = 0.0, n_successes: int = 1) -> None:
        super().__init__(env)
        self._offset, self._needed, self._streak = reward_offset, n_successes, 0

    def reset(self, **kwargs: Any) -> tuple[Any, dict[str, Any]]:
        self._streak = 0
        return self.env.reset(**kwargs)

    def step(self, action: Any) -> Step:
        observation, reward, terminated, truncated, info = self.env.step(action)
        self._streak = self._streak + 1 if info.get("is_success") else 0
        return observation, float(reward) + self._offset, terminated, truncated or self._streak >= self._needed, info


class WholeAtariGame(gymnasium.Wrapper[Any, Any, Any, Any]):
    """Stable-Baselines3's AtariWrapper, with the game's own rewards, and all its lives in one episode.

    After a lost life the wrapper is reset, as in training. That presses FIRE, without which some games never go on.
    """

    def __init__(self, env: Env, **kwargs: Any) -> None:
        from stable_baselines3.common.atari_wrappers import AtariWrapper

        importlib.import_module("cv2")  # Without it, the wrapper only fails an assertion.
        self._per_life = kwargs.get("terminal_on_life_loss", True)
        self._score = gymnasium.wrappers.RecordEpisodeStatistics(env)  # It also counts rewards during those resets.
        super().__init__(AtariWrapper(self._score, **kwargs | {"clip_reward": False}))

    def reset(self, **kwargs: Any) -> tuple[Any, dict[str, Any]]:
        if self._per_life:
            self.env.set_wrapper_attr("was_real_done", True)  # Or a game that max_steps cut short would go on.
        return self.env.reset(**kwargs)

    def step(self, action: Any) -> Step:
        before = self._score.episode_returns
        observation, _, terminated, truncated, info = self.env.step(action)
        if terminated and self._per_life and not self.env.get_wrapper_attr("was_real_done"):
            (observation, _), terminated = self.env.reset(), False
        info.get("episode", {}).pop("t", None)  # The wall-clock time would make equal episodes differ.
        return observation, self._score.episode_returns - before, terminated, truncated, info


class MaskInInfo(gymnasium.Wrapper[Any, Any, Any, Any]):
    """Puts the result of `action_masks()`, which MaskablePPO calls, in the info, if the environment has it."""

    def reset(self, **kwargs: Any) -> tuple[Any, dict[str, Any]]:
        observation, info = self.env.reset(**kwargs)
        return observation, self._with_mask(info)

    def step(self, action: Any) -> Step:
        observation, reward, terminated, truncated, info = self.env.step(action)
        return observation, reward, terminated, truncated, self._with_mask(info)

    def _with_mask(self, info: dict[str, Any]) -> dict[str, Any]:
        if not self.env.has_wrapper_attr("action_masks"):
            return info
        return info | {"action_mask": np.array(self.env.get_wrapper_attr("action_masks")(), np.int8)}


def _without_velocities(env: Any) -> Env:
    visible = np.ones(env.observation_space.shape, env.observation_space.dtype)
    name = env.unwrapped.spec.name.removesuffix("Continuous")
    if name not in _VELOCITIES:
        raise TypeError(f"the velocities of {name} are not known")
    visible[_VELOCITIES[name]] = 0
    return gymnasium.wrappers.TransformObservation(env, lambda observation: observation * visible, None)


def _with_time_feature(env: Env, **kwargs: Any) -> Env:
    from sb3_contrib.common.wrappers import TimeFeatureWrapper

    # It changes the space of the environment that it wraps, which may be the caller's own.
    shielded: Env = gymnasium.Wrapper(env)
    shielded.observation_space = copy.deepcopy(env.observation_space)
    return TimeFeatureWrapper(shielded, **kwargs)


def _resized(env: Env, shape: int | Sequence[int]) -> Env:
    height, width = (shape, shape) if isinstance(shape, int) else shape
    return gymnasium.wrappers.ResizeObservation(env, (height, width))


def _of_minigrid(name: str, env: Env, **kwargs: Any) -> Env:
    return getattr(importlib.import_module("minigrid.wrappers"), name)(env, **kwargs)


_OF_GYMNASIUM = ("ClipAction", "FlattenObservation", "RescaleAction", "TimeLimit")
_OF_MINIGRID = ("FlatObsWrapper", "ImgObsWrapper", "RGBImgPartialObsWrapper")
_WRAPPERS: dict[str, Callable[..., Env]] = {
    "ActionMasks": MaskInInfo,
    "AtariWrapper": WholeAtariGame,
    "FrameSkip": FrameSkip,
    "MaskVelocityWrapper": _without_velocities,
    "TimeFeatureWrapper": _with_time_feature,
    **dict.fromkeys(("HistoryWrapper", "HistoryWrapperObsDict"), History),
    **dict.fromkeys(("DoneOnSuccessWrapper", "TruncatedOnSuccessWrapper"), EndOnSuccess),
    **dict.fromkeys(("ResizeObservation", "YAMLCompatResizeObservation"), _resized),
    **dict.fromkeys(("GrayScaleObservation", "GrayscaleObservation"), gymnasium.wrappers.GrayscaleObservation),
    **{name: getattr(gymnasium.wrappers, name) for name in _OF_GYMNASIUM},
    **{name: functools.partial(_of_minigrid, name) for name in _OF_MINIGRID},
}
