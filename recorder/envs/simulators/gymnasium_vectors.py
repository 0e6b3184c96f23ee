"""Gymnasium's `VectorEnv`, and the libraries that subclass it: ALE, envpool and gymnax."""

import sys
from collections.abc import Mapping, Sequence
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv, VectorEnv, VectorObservationWrapper
from gymnasium.vector.utils import iterate
from gymnasium.wrappers.vector import RecordEpisodeStatistics, VectorizeTransformObservation

from ....schema.trees import Tree, map_arrays, rows_at
from ....schema.values import to_numpy
from ...policies.random_policy import holds_only_arrays
from ..adapter import with_cost_in_info
from ..layers import comes_from, layers_of, unwrap
from .arrays import flags, mask_of, shares_memory
from .infos import FINAL_KEYS, final_key, without
from .interface import FIVE_VALUES, POOL_METHODS, Reset, Simulator, Step, autoreset_named, small_seed


class GymnasiumVector(Simulator):
    """Any simulator with the five values of a `VectorEnv`."""

    def __init__(self, env: Any) -> None:
        super().__init__(env)
        observation_space, action_space = self.spaces()[""]
        self._regular_observations = observation_space is None or holds_only_arrays(observation_space)
        self._nested_actions = isinstance(action_space, spaces.Dict | spaces.Tuple) and holds_only_arrays(action_space)
        # Only this one of Gymnasium's wrappers changes the final observation as it changes the others.
        self._gives_final = all(
            isinstance(layer, VectorizeTransformObservation) or not isinstance(layer, VectorObservationWrapper)
            for layer in layers_of(env)
        )

    @staticmethod
    def recognises(env: Any) -> bool:
        if isinstance(env, gymnasium.Env) and not isinstance(env, VectorEnv):
            return hasattr(unwrap(env), "single_action_space") and getattr(unwrap(env), "num_envs", 1) > 1
        is_another_api = callable(getattr(env, "action_space", None)) or comes_from(env, "gym")
        return isinstance(env, VectorEnv) or (isinstance(getattr(env, "num_envs", None), int) and not is_another_api)

    def settle(self) -> None:
        metadata = getattr(self.env, "metadata", None) or {}
        # A class without metadata of its own shares VectorEnv's, into which ALE writes the mode of its own vectors.
        may_be_ales = metadata is VectorEnv.metadata and "ale_py" in sys.modules
        in_metadata = None if may_be_ales else autoreset_named(metadata.get("autoreset_mode"))
        self.declared_autoreset = autoreset_named(getattr(unwrap(self.env), "autoreset_mode", None)) or in_metadata

    def call_reset(self, *args: Any, **kwargs: Any) -> tuple[Any, Reset]:
        mask = (kwargs.get("options") or {}).get("reset_mask")
        rows = None if mask is None or self._ignores_reset_mask() else to_numpy(mask).astype(bool)
        result = self.env.reset(*args, **kwargs)
        observation, info = self.values_of(result, "reset", "observation, info")
        return result, Reset(observation, self.rows_of_info(info), rows)

    def read_step(self, result: Any) -> Step:
        result = with_cost_in_info(result)
        observation, reward, terminated, truncated, info = self.values_of(result, "step", FIVE_VALUES)
        ends = flags(terminated), flags(truncated)
        if self.autoreset != "same_step":
            return Step(observation, reward, *ends, self.rows_of_info(info))
        if isinstance(info, Mapping):
            key = final_key(info)
            final, present, final_info = info.get(key), info.get(f"_{key}"), info.get("final_info")
            info = without(info, FINAL_KEYS)
        else:
            final, present = [row.get(final_key(row)) for row in info], None
            final_info = [row.get("final_info", without(row, FINAL_KEYS)) for row in info]
            info = [without(row, FINAL_KEYS) for row in info]
        if not self._gives_final:
            final = has_final = None
        elif isinstance(final, list) or getattr(final, "dtype", None) == np.dtype(object):
            firsts, has_final = self.read_observations(observation), None
            rows = enumerate(final if final is not None else ())
            final = [None if row is None or shares_memory(row, rows_at(firsts, i)) else row for i, row in rows]
        else:
            final = self.whole_final_observation(final, observation)
            has_final = None if present is None else flags(present)
        if isinstance(final_info, np.ndarray):  # As before Gymnasium 1.0: a dict or None for each row.
            final_info = [row or {} for row in final_info]
        final_info = None if final_info is None else self.rows_of_info(final_info)
        return Step(observation, reward, *ends, self.rows_of_info(info), final, has_final, final_info)

    def read_actions(self, actions: Any) -> Tree:
        if hasattr(actions, "__array__") or isinstance(actions, list):
            return actions
        space: Any = getattr(self.env, "action_space", None)
        return actions if self._nested_actions else list(iterate(space, actions))

    def read_observations(self, observation: Tree) -> Tree:
        if type(observation) is np.ndarray:
            return observation
        space: Any = getattr(self.env, "observation_space", None)
        return observation if self._regular_observations else list(iterate(space, observation))

    def _ignores_reset_mask(self) -> bool:
        return any(kind.__module__.startswith("gymnasium.envs.") for kind in type(unwrap(self.env)).__mro__)


class SyncOrAsyncVector(GymnasiumVector):
    """Gymnasium's two vectors of plain environments."""

    has_plain_sub_envs = can_reset_rows = True
    unrecorded_methods = ("reset_async", "reset_wait", "step_async", "step_wait")
    final_observation_cure = "use another autoreset mode"

    @staticmethod
    def recognises(env: Any) -> bool:
        return isinstance(env, VectorEnv) and isinstance(env.unwrapped, SyncVectorEnv | AsyncVectorEnv)

    def settle(self) -> None:
        # Not the metadata: all vectors of one environment class share that dict, and overwrite its mode.
        self.known_autoreset = autoreset_named(self.env.unwrapped.autoreset_mode)

    def may_reset_twice(self) -> bool:
        vector = self.env.unwrapped
        return isinstance(vector, AsyncVectorEnv) and not vector.shared_memory and self.autoreset == "next_step"

    def reset(self, seeds: Sequence[int]) -> Reset:
        return self.call_reset(seed=list(seeds))[1]

    def call_reset(self, *args: Any, **kwargs: Any) -> tuple[Any, Reset]:
        result, reset = super().call_reset(*args, **kwargs)
        seed = kwargs.get("seed")
        seeds = range(seed, seed + self.num_envs) if isinstance(seed, int) else seed
        return result, reset._replace(seeds=seeds)

    def reset_rows(self, seeds: Sequence[int], rows: np.ndarray) -> Reset:
        """`RecordEpisodeStatistics` clears the counts of all rows on a reset of some, so the others' are put back."""
        counts = [
            (layer, name, getattr(layer, name).copy())
            for layer in layers_of(self.env)
            if isinstance(layer, RecordEpisodeStatistics)
            for name in ("episode_start_times", "episode_returns", "episode_lengths", "prev_dones")
        ]
        reset = self.call_reset(seed=list(seeds), options={"reset_mask": rows.copy()})[1]
        for layer, name, before in counts:
            setattr(layer, name, np.where(rows, getattr(layer, name), before))
        return reset

    def plain_envs(self) -> Sequence[Any]:
        return self.env.unwrapped.envs if isinstance(self.env.unwrapped, SyncVectorEnv) else ()


class AleVector(GymnasiumVector):
    unrecorded_methods = POOL_METHODS

    @staticmethod
    def recognises(env: Any) -> bool:
        return isinstance(env, VectorEnv) and hasattr(env.unwrapped, "ale") and hasattr(env.unwrapped, "batch_size")

    def settle(self) -> None:
        super().settle()
        self.known_autoreset = autoreset_named(getattr(self.env.unwrapped, "autoreset_mode", None))
        if self.env.unwrapped.batch_size != self.num_envs:
            raise self.asynchronous_error()

    def reset(self, seeds: Sequence[int]) -> Reset:
        return self.call_reset(seed=np.array(list(map(small_seed, seeds))))[1]

    def read_step(self, result: Any) -> Step:
        step = super().read_step(result)
        return step._replace(final_info={}) if self.autoreset == "same_step" else step  # There, info is the reset's.


class Envpool(GymnasiumVector):
    unrecorded_methods = POOL_METHODS
    takes_seed = False
    known_autoreset = "next_step"

    @staticmethod
    def recognises(env: Any) -> bool:
        return isinstance(env, VectorEnv | gymnasium.Env) and hasattr(type(unwrap(env)), "all_env_ids")

    def name(self) -> str:
        return type(unwrap(self.env)).__name__.removesuffix("GymnasiumEnvPool")

    def settle(self) -> None:
        pool = unwrap(self.env)
        if pool.is_async:
            raise self.asynchronous_error()
        if pool.config.get("max_num_players", 1) > 1:
            raise self.error("has a row for each player. Step it yourself, and store the episodes with db.writer.")

    def reset(self, seeds: Sequence[int]) -> Reset:
        return self.call_reset()[1]

    def call_reset(self, *args: Any, **kwargs: Any) -> tuple[Any, Reset]:
        result = self.env.reset(*args, **kwargs)
        observation, info = result
        chosen = info["env_id"]  # Only their rows come back.

        def all_rows(array: np.ndarray) -> np.ndarray:
            whole = np.zeros((self.num_envs, *array.shape[1:]), array.dtype)
            whole[chosen] = array
            return whole

        observation, info = map_arrays(all_rows, (observation, info))
        return result, Reset(observation, self.rows_of_info(info), mask_of(chosen, self.num_envs))

    def render(self, count: int) -> Any:
        return unwrap(self.env).render(env_ids=np.arange(count))


class Gymnax(GymnasiumVector):
    """`GymnaxToVectorGymWrapper`, which declares no mode."""

    final_observation_cure = "upgrade gymnax"
    known_autoreset = "same_step"

    @staticmethod
    def recognises(env: Any) -> bool:
        return isinstance(env, VectorEnv) and comes_from(env.unwrapped, "gymnax")

    def name(self) -> str:
        return str(self.env.unwrapped._env.name)

    def read_step(self, result: Any) -> Step:
        step = super().read_step(result)
        return step._replace(info=without(step.info, ("terminated", "truncated")))  # Copies of the two flags.

    def _ignores_reset_mask(self) -> bool:
        return True
