"""Isaac Lab and mjlab, and the environments written for rsl_rl: Isaac Lab's wrapper, Genesis's examples and more."""

from collections.abc import Mapping, Sequence
from typing import Any

import gymnasium
import numpy as np
from gymnasium.vector import VectorEnv

from ....schema.trees import Array, Tree, map_arrays
from ..layers import comes_from, layers_of, unwrap
from .arrays import flags, mask_of, split_done
from .infos import FINAL_KEYS, final_key, without
from .interface import FIVE_VALUES, Reset, Simulator, Step, small_seed

# Besides the final observation: means over all sub-environments, and copies of the flags and observations.
_NOT_INFO = (*FINAL_KEYS, "log", "episode", "time_outs", "observations")
# What mjlab may randomise for each world, and changes its picture.
_VISIBLE_FIELDS = (
    *("qpos0", "body_pos", "body_quat", "site_", "cam_", "light_"),
    *("geom_size", "geom_pos", "geom_quat", "geom_rgba", "mat_rgba"),
)


class IsaacLab(Simulator):
    """An environment whose `is_vector_env` is true. mjlab's is no `gymnasium.Env`."""

    final_observation_cure = "have it put a copy in extras['final_obs'], as Isaac Lab does with cfg.compute_final_obs"

    def __init__(self, env: Any) -> None:
        super().__init__(env)
        self._core = unwrap(env)
        space = getattr(self._core, "single_action_space", None)
        self._is_discrete = isinstance(space, gymnasium.spaces.Discrete)  # It takes [N, 1].
        # `extras` keeps its entries, so one that this configuration does not renew is stale. Nor does a wrapper that
        # changes the observation change the final one.
        self._gives_final = getattr(getattr(self._core, "cfg", None), "compute_final_obs", True) and not any(
            isinstance(layer, gymnasium.ObservationWrapper) for layer in layers_of(env)
        )

    @staticmethod
    def recognises(env: Any) -> bool:
        if isinstance(env, VectorEnv) or (not isinstance(env, gymnasium.Env) and unwrap(env) is not env):
            return False
        has_agents = hasattr(unwrap(env), "possible_agents") and hasattr(unwrap(env), "action_spaces")
        return bool(getattr(unwrap(env), "is_vector_env", False) or (has_agents and hasattr(unwrap(env), "num_envs")))

    def settle(self) -> None:
        resets = getattr(getattr(self._core, "cfg", None), "auto_reset", True)
        self.declared_autoreset = "same_step" if resets else "disabled"
        if hasattr(self._core, "possible_agents"):
            raise self.error(
                "is a DirectMARLEnv, whose agents have end flags of their own. Record isaaclab.envs."
                "multi_agent_to_single_agent(env), or store each agent's steps with db.writer and add_rollout."
            )

    def step_seconds(self) -> float | None:
        return getattr(self._core, "step_dt", None) or getattr(self._core, "dt", None)

    def clocks(self) -> Array | None:
        return getattr(self._core, "episode_length_buf", getattr(self.env, "episode_length_buf", None))

    def mujoco_model(self) -> Any:
        return getattr(getattr(self._core, "sim", None), "mj_model", None)  # mjlab's.

    def mujoco_state(self) -> Mapping[str, Array]:
        sim = self._core.sim
        own = {name: getattr(sim.model, name)[:] for name in sim.expanded_fields if name.startswith(_VISIBLE_FIELDS)}
        return own | {name: getattr(sim.data, name)[:] for name in ("qpos", "mocap_pos", "mocap_quat")}

    def actions_to_send(self, actions: Tree, example: Any) -> Tree:
        actions = super().actions_to_send(actions, example)
        return actions[:, None] if self._is_discrete else actions

    def read_actions(self, actions: Any) -> Tree:
        return map_arrays(lambda rows: rows.reshape(-1), actions) if self._is_discrete else actions

    def call_reset(self, *args: Any, **kwargs: Any) -> tuple[Any, Reset]:
        return self._read_reset(self.env.reset(*args, **kwargs), args, kwargs)

    def call_reset_to(self, *args: Any, **kwargs: Any) -> tuple[Any, Reset]:
        return self._read_reset(self._core.reset_to(*args, **kwargs), args, kwargs)

    def _read_reset(self, result: Any, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> tuple[Any, Reset]:
        chosen = kwargs.get("env_ids", args[1] if len(args) > 1 else None)
        observation, _ = self.values_of(result, "reset", "observation, extras")  # Those extras are the last step's.
        return result, Reset(observation, {}, None if chosen is None else mask_of(chosen, self.num_envs))

    def read_step(self, result: Any) -> Step:
        observation, reward, terminated, truncated, extras = self.values_of(result, "step", FIVE_VALUES)
        return self._step_from(observation, reward, flags(terminated), flags(truncated), extras)

    def _step_from(self, observation: Tree, reward: Any, terminated: Any, truncated: Any, extras: Any) -> Step:
        info = self.rows_of_info(without(extras, _NOT_INFO))
        terms = getattr(self._core, "termination_manager", None)
        if "success" in getattr(terms, "active_terms", ()):  # Some versions keep a term set until the next ending.
            info.setdefault("success", flags(terms.get_term("success")) & (terminated | truncated))  # type: ignore[union-attr]
        key = final_key(extras)
        final = self.whole_final_observation(extras.get(key), observation) if self._gives_final else None
        if isinstance(final, Mapping) != isinstance(observation, Mapping):
            final = None
        has_final = flags(extras[f"_{key}"]) if f"_{key}" in extras else None
        return Step(observation, reward, terminated, truncated, info, final, has_final)


class RslRl(IsaacLab):
    """rsl_rl's `VecEnv`: four values, with the time limit in `extras["time_outs"]`."""

    @staticmethod
    def recognises(env: Any) -> bool:
        is_another_api = isinstance(env, gymnasium.Env | VectorEnv) or comes_from(env, "skrl")
        return not is_another_api and hasattr(env, "num_envs") and hasattr(env, "num_actions")

    def spaces(self) -> dict[str, tuple[Any, Any]]:
        observation_space, action_space = super().spaces()[""]
        if action_space is None:
            action_space = gymnasium.spaces.Box(-1, 1, (int(self.env.num_actions),), np.float32)
        return {"": (observation_space, action_space)}

    def reset(self, seeds: Sequence[int]) -> Reset:
        if callable(getattr(self.env, "seed", None)):  # The others draw from torch's generator, which is seeded.
            self.env.seed(small_seed(seeds[0]))
        return self.call_reset()[1]

    def call_reset(self, *args: Any, **kwargs: Any) -> tuple[Any, Reset]:
        result = self.env.reset(*args, **kwargs)
        if isinstance(result, tuple) and result[1] is None and hasattr(self.env, "scene"):
            self.warn_once(
                "resets as Genesis's examples did before 0.4, which return an observation from before the reset. "
                "It is stored as each first episode's first. Have reset compute the observation."
            )
        return result, Reset(_observation_in(result), {})

    def call_get_observations(self) -> tuple[Any, Reset]:
        """rsl_rl's runner calls this in place of `reset`. Only MuJoCo Playground's wrapper really resets here."""
        result = self.env.get_observations()
        rows = None if hasattr(self.env, "reset_fn") else np.zeros(self.num_envs, bool)
        return result, Reset(_observation_in(result), {}, rows)

    def read_step(self, result: Any) -> Step:
        if isinstance(result, tuple) and len(result) == 5:  # Before rsl_rl 2, the critic's observation came second.
            result = result[0], *result[2:]
        observation, reward, done, extras = self.values_of(result, "step", "observation, reward, done, extras")
        if hasattr(self._core, "reset_terminated") and hasattr(self._core, "reset_time_outs"):
            # Isaac Lab's own flags, since its wrapper gives no `time_outs` where the horizon is finite.
            ends = flags(self._core.reset_terminated), flags(self._core.reset_time_outs)
        else:
            ends = split_done(done, extras.get("time_outs"))
        return self._step_from(observation, reward, *ends, extras)


def _observation_in(result: Any) -> Tree:
    return result[0] if isinstance(result, tuple) else result
