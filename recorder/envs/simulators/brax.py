"""Brax and MuJoCo Playground: as pure functions of a state, and inside Brax's Gym wrappers."""

from collections.abc import Mapping, Sequence
from typing import Any

import gymnasium
import numpy as np

from ....schema.trees import Array, Tree
from ..layers import comes_from, layers_of, unwrap
from ..spaces import as_gymnasium_space
from .arrays import has_rows, split_done
from .interface import Reset, Simulator, Step, small_seed

# What the wrappers keep in `info` for their own use, including each sub-environment's whole first state.
_BOOKKEEPING = ("first_", "AutoResetWrapper_", "eval_metrics", "episode_metrics", "episode_done", "truncation", "rng")


class _Brax(Simulator):
    """Both forms. `_functional` is the outermost of Brax's own layers."""

    final_observation_cure = "leave out the AutoResetWrapper, as auto_reset=False does"

    @property
    def _functional(self) -> Any:
        return self.env

    def name(self) -> str:
        return type(unwrap(self._functional)).__name__

    def step_seconds(self) -> float:
        return float(self._functional.dt)

    def settle(self) -> None:
        self.known_autoreset = "same_step" if self._has_wrapper("AutoResetWrapper") else "disabled"

    def mujoco_model(self) -> Any:
        core = unwrap(self._functional)
        return getattr(getattr(core, "sys", core), "mj_model", None)

    def mujoco_state(self) -> Mapping[str, Array] | None:
        if (pipeline := getattr(state := self._latest_state(), "pipeline_state", None)) is not None:
            return {"qpos": pipeline.q}
        data = getattr(state, "data", None)
        return data and {name: getattr(data, name) for name in ("qpos", "mocap_pos", "mocap_quat")}

    def _latest_state(self) -> Any:
        return unwrap(self.env)._state  # The Gym wrapper has no public way to it.

    def _has_wrapper(self, name: str) -> bool:
        return any(name in kind.__name__ for layer in layers_of(self._functional) for kind in type(layer).__mro__)

    def _own_info(self, info: Mapping[str, Any]) -> Tree:
        """The entries that are one row for each sub-environment. Tasks keep all kinds of state beside them."""
        kept = {key: value for key, value in info.items() if not key.startswith(_BOOKKEEPING)}
        return self.rows_of_info({key: value for key, value in kept.items() if has_rows(value, self.num_envs)})


class FunctionalBrax(_Brax):
    """`reset(key)` and `step(state, action)`. This holds the state, and compiles both."""

    _state: Any

    @staticmethod
    def recognises(env: Any) -> bool:
        return hasattr(type(env), "action_size") and hasattr(type(env), "observation_size")

    def count_sub_envs(self) -> int:
        return getattr(self.env, "batch_size", None) or 0  # Otherwise it is the number of keys, which `record` sets.

    def spaces(self) -> dict[str, tuple[Any, Any]]:
        return {"": (None, gymnasium.spaces.Box(-1, 1, (self.env.action_size,), np.float32))}

    def settle(self) -> None:
        super().settle()
        if not self._has_wrapper("VmapWrapper"):
            raise self.error(
                "is not batched. Make it with brax.envs.create(..., batch_size=N), or put it in MuJoCo Playground's "
                "wrapper.wrap_for_brax_training and pass num_envs=N."
            )

    def reset(self, seeds: Sequence[int]) -> Reset:
        import jax

        if not hasattr(self, "_state"):
            self._reset, self._step = jax.jit(self.env.reset), jax.jit(self.env.step)
            self._clears_info = getattr(self.env, "_full_reset", False)
        key = jax.random.PRNGKey(small_seed(seeds[0]))
        self._state = self._reset(key if self.count_sub_envs() else jax.random.split(key, self.num_envs))
        return Reset(self._state.obs, {})

    def _latest_state(self) -> Any:
        return self._state

    def step(self, actions: Tree) -> Step:
        self._state = self._step(self._state, actions)
        return self.read_step(self._state)

    def read_step(self, result: Any) -> Step:
        info, time_out = {**result.metrics, **result.info}, result.info.get("truncation")
        if self._clears_info:  # Playground's full_reset replaces the info with the reset's, all but `steps`.
            info, time_out = result.metrics, result.info["steps"] >= self.env.episode_length
        return Step(result.obs, result.reward, *split_done(result.done, time_out), self._own_info(info))


class BraxGymWrapper(_Brax):
    """`VectorGymWrapper`, alone or inside `TorchWrapper`. They follow old Gym."""

    unrecorded_methods = ("reset_async", "reset_wait", "step_async", "step_wait")

    @staticmethod
    def recognises(env: Any) -> bool:
        return comes_from(env, "gym") and comes_from(unwrap(env), "brax") and hasattr(unwrap(env), "num_envs")

    @property
    def _functional(self) -> Any:
        return unwrap(self.env)._env

    def spaces(self) -> dict[str, tuple[Any, Any]]:
        batched = as_gymnasium_space(self.env.observation_space), as_gymnasium_space(self.env.action_space)
        observation_space, action_space = (gymnasium.spaces.Box(box.low[0], box.high[0]) for box in batched)
        return {"": (observation_space, action_space)}

    def settle(self) -> None:
        super().settle()
        if getattr(self._functional, "_full_reset", False):
            raise self.error("has full_reset, which hides its time limit. Record it without the Gym wrapper.")

    def reset(self, seeds: Sequence[int]) -> Reset:
        self.env.seed(small_seed(seeds[0]))
        return self.call_reset()[1]

    def call_reset(self, *args: Any, **kwargs: Any) -> tuple[Any, Reset]:
        observation = self.env.reset(*args, **kwargs)
        return observation, Reset(observation, {})

    def read_step(self, result: Any) -> Step:
        observation, reward, done, info = self.values_of(result, "step", "observation, reward, done, info")
        return Step(observation, reward, *split_done(done, info.get("truncation")), self._own_info(info))
