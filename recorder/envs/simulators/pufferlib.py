"""PufferLib's vectors and native environments, which have a row for each agent."""

from typing import Any

import gymnasium
from gymnasium.vector import VectorEnv

from .arrays import flags
from .interface import FIVE_VALUES, POOL_METHODS, Reset, Simulator, Step


class PufferLib(Simulator):
    """Its infos are not stored: their list skips empty entries, so nothing says whose each is."""

    unrecorded_methods = POOL_METHODS
    final_observation_cure = "have the environment reset on the following step"

    @staticmethod
    def recognises(env: Any) -> bool:
        is_gymnasiums = isinstance(env, gymnasium.Env | VectorEnv)
        return not is_gymnasiums and all(hasattr(env, name) for name in ("emulated", "single_action_space", "recv"))

    def count_sub_envs(self) -> int:
        return int(self.env.num_agents)

    def settle(self) -> None:
        self.declared_autoreset = "next_step" if self.env.emulated else None  # Each native environment has its own way.
        if getattr(self.env, "agents_per_batch", self.num_envs) != self.num_envs:
            raise self.asynchronous_error()
        if self.env.emulated and getattr(getattr(self.env, "driver_env", None), "num_agents", 1) > 1:
            raise self.error("pads its rows for agents that have ended. Record the PettingZoo environment itself.")

    def call_reset(self, *args: Any, **kwargs: Any) -> tuple[Any, Reset]:
        result = self.env.reset(*args, **kwargs)
        return result, Reset(self.values_of(result, "reset", "observation, infos")[0], {})

    def read_step(self, result: Any) -> Step:
        observation, reward, terminated, truncated, _ = self.values_of(result, "step", FIVE_VALUES)
        return Step(observation, reward, flags(terminated), flags(truncated), {})
