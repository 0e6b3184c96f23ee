"""Stable-Baselines3's `VecEnv`."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from gymnasium.vector import VectorEnv

from ..layers import comes_from, unwrap
from .arrays import split_done
from .infos import without
from .interface import Reset, Simulator, Step, small_seed


class Sb3VecEnv(Simulator):
    final_observation_cure = "have it give a terminal_observation, as Isaac Lab does with cfg.compute_final_obs"
    known_autoreset = "same_step"

    def __init__(self, env: Any) -> None:
        super().__init__(env)
        self._core = unwrap(env)
        # Without a final observation of Isaac Lab's own, its wrapper gives the next episode's first in that place.
        inner = unwrap(getattr(self._core, "env", self._core))
        self._gives_final = not getattr(inner, "is_vector_env", False) or getattr(inner.cfg, "compute_final_obs", False)
        self._seeds_each = any(kind.__name__ in ("DummyVecEnv", "SubprocVecEnv") for kind in type(self._core).__mro__)

    @staticmethod
    def recognises(env: Any) -> bool:
        return hasattr(env, "step_wait") and not isinstance(env, VectorEnv) and not comes_from(env, "gym")

    def spaces(self) -> dict[str, tuple[Any, Any]]:
        return {"": (self.env.observation_space, self.env.action_space)}

    def reset(self, seeds: Sequence[int]) -> Reset:
        if self._seeds_each:
            self._core._seeds = list(seeds)  # `seed` can only give consecutive ones, which other parts of a run use.
        else:
            self.env.seed(small_seed(seeds[0]))
        return self.call_reset()[1]

    def call_reset(self, *args: Any, **kwargs: Any) -> tuple[Any, Reset]:
        seeds = list(self._core._seeds) if self._seeds_each else None
        observation = self.env.reset(*args, **kwargs)
        return observation, Reset(observation, self._reset_infos(), None, seeds)

    def read_step(self, result: Any) -> Step:
        observation, reward, done, infos = self.values_of(result, "step", "observation, reward, done, infos")
        ends = split_done(done, [info.get("TimeLimit.truncated", False) for info in infos])
        own = [without(info, ("terminal_observation", "TimeLimit.truncated")) for info in infos]
        latest, finals, reset_infos = list(own), [None] * self.num_envs, self._reset_infos()
        for index in np.flatnonzero(done).tolist():
            latest[index] = reset_infos[index]
            finals[index] = infos[index].get("terminal_observation") if self._gives_final else None
        return Step(observation, reward, *ends, latest, finals, None, own)

    def plain_envs(self) -> Sequence[Any]:
        return vars(self._core).get("envs", ())

    def _reset_infos(self) -> list[Any]:
        return list(getattr(self._core, "reset_infos", None) or [{}] * self.num_envs)
