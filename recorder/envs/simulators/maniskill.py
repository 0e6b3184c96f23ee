"""ManiSkill's `BaseEnv`, which never resets by itself, and its `ManiSkillVectorEnv`."""

from collections.abc import Sequence
from typing import Any

import gymnasium
import numpy as np
from gymnasium.vector import VectorEnv

from ..layers import layers_of, unwrap
from .arrays import flags, mask_of
from .interface import FIVE_VALUES, Reset, Simulator, Step


class ManiSkill(Simulator):
    can_reset_rows = True

    @staticmethod
    def recognises(env: Any) -> bool:
        if not isinstance(env, gymnasium.Env | VectorEnv):
            return False
        is_batched = hasattr(env.unwrapped, "control_timestep") and hasattr(env.unwrapped, "num_envs")
        return is_batched and not any(type(layer).__name__ == "CPUGymWrapper" for layer in layers_of(env))

    def step_seconds(self) -> float:
        return float(unwrap(self.env).control_timestep)

    def settle(self) -> None:
        # The metadata says same-step whenever a ManiSkillVectorEnv has been made, whatever that does.
        resets = any(vars(layer).get("auto_reset") for layer in layers_of(self.env))
        self.known_autoreset = "same_step" if resets else "disabled"
        if self.num_envs > 1 and getattr(unwrap(self.env), "reconfiguration_freq", None):  # It cannot reset only some.
            self.can_reset_rows = False

    def check_can_render(self) -> None:
        if unwrap(self.env).render_mode in (None, "human"):
            raise self.error("cannot give frames. Make it with render_mode='rgb_array', or record without frames.")

    def reset_rows(self, seeds: Sequence[int], rows: np.ndarray) -> Reset:
        import torch

        if self.num_envs == 1:
            return self.reset(seeds)
        chosen = torch.as_tensor(np.flatnonzero(rows), device=unwrap(self.env).device)
        return self.call_reset(options={"env_idx": chosen})[1]

    def call_reset(self, *args: Any, **kwargs: Any) -> tuple[Any, Reset]:
        chosen = (kwargs.get("options", args[1] if len(args) > 1 else None) or {}).get("env_idx")
        result = self.env.reset(*args, **kwargs)
        observation, info = self.values_of(result, "reset", "observation, info")
        rows = None if chosen is None else mask_of(chosen, self.num_envs)
        return result, Reset(observation, self.rows_of_info(info), rows)

    def read_step(self, result: Any) -> Step:
        observation, reward, terminated, truncated, info = self.values_of(result, "step", FIVE_VALUES)
        final = self.whole_final_observation(info.get("final_observation"), observation)
        # Once any episode ends, the info is the reset's in every row, and the step's own is in `final_info`.
        own_info = self.rows_of_info(info.get("final_info", info))
        return Step(observation, reward, flags(terminated), flags(truncated), own_info, final)
