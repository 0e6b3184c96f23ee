"""Gymnasium's `VectorEnv`, and the libraries that subclass it: ALE, envpool and gymnax."""

import contextlib
import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, ClassVar

import gymnasium
import numpy as np
from gymnasium import spaces
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv, VectorEnv, VectorObservationWrapper
from gymnasium.vector.utils import iterate
from gymnasium.wrappers.vector import RecordEpisodeStatistics, VectorizeTransformObservation

from ....schema.values import to_numpy
from ...policies.batches import Batch, leaves, map_leaves, rows_at
from ...policies.device_transfer import snapshot, to_host
from ..layers import comes_from, layers_of, unwrap
from ..spaces import holds_only_arrays
from .arrays import flags, mask_of, on_accelerator, shares_memory
from .infos import FINAL_KEYS, final_key, without
from .interface import FIVE_VALUES, Autoreset, Reset, Simulator, Step, autoreset_named, small_seed
from .overwrites import OverwriteCheck


class GymnasiumVector(Simulator):
    """Any simulator with the five values of a `VectorEnv`."""

    can_reset_rows = True
    _follows_reset_mask: ClassVar[bool] = False  # Whether its source is known to leave the other rows alone.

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
        self._overwrites = OverwriteCheck(self.warn_once)
        self._latest: Batch = None  # The observations that it returned last. They are not copied.

    @staticmethod
    def recognises(env: Any) -> bool:
        if isinstance(env, gymnasium.Env) and not isinstance(env, VectorEnv):
            return hasattr(unwrap(env), "single_action_space") and getattr(unwrap(env), "num_envs", 1) > 1
        is_another_api = callable(getattr(env, "action_space", None)) or comes_from(env, "gym")
        return isinstance(env, VectorEnv) or (isinstance(getattr(env, "num_envs", None), int) and not is_another_api)

    def count_sub_envs(self) -> int:
        return int((self.env if hasattr(self.env, "num_envs") else unwrap(self.env)).num_envs)

    def declared_autoreset(self) -> Autoreset | None:
        if mode := autoreset_named(getattr(unwrap(self.env), "autoreset_mode", None)):
            return mode
        metadata = getattr(self.env, "metadata", None) or {}
        # A class without metadata of its own shares VectorEnv's, into which ALE writes the mode of its own vectors.
        may_be_ales = metadata is VectorEnv.metadata and "ale_py" in sys.modules
        return None if may_be_ales else autoreset_named(metadata.get("autoreset_mode"))

    def reset_rows(self, seeds: Sequence[int], rows: np.ndarray) -> Reset:
        with self._other_rows_statistics_kept(rows):
            reset = self.call_reset(seed=self._seeds_for_rows(seeds), options={"reset_mask": rows.copy()})[1]
        if reset.others_changed:
            raise self.error(
                "changed other sub-environments than those in options['reset_mask'], so their episodes cannot go on. "
                "Have its reset leave them alone, or have its step reset those that end."
            )
        return reset

    def call_reset(self, *args: Any, **kwargs: Any) -> tuple[Any, Reset]:
        options = kwargs.get("options") or {}
        mask = options.get("reset_mask")
        rows = None if mask is None or self._ignores_reset_mask() else to_numpy(mask).astype(bool)
        before = watched = None
        if rows is not None and not self._follows_reset_mask:
            before = snapshot(self._latest)
            kwargs["options"] = watched = _WatchedOptions(options)
        result = self.env.reset(*args, **kwargs)
        self._latest, info = self.values_of(result, "reset", "observation, info")
        # A vector that reads the mask is trusted. It may still return other values in the other rows, such as noise.
        is_unread = watched is not None and not watched.mask_was_read
        others_changed = is_unread and rows is not None and _differs(before, self._latest, ~rows)
        return result, Reset(self._latest, self.rows_of_info(info), rows, others_changed=others_changed)

    def read_step(self, result: Any) -> Step:
        observation, reward, terminated, truncated, info = self.values_of(result, "step", FIVE_VALUES)
        self._latest, ends = observation, (flags(terminated), flags(truncated))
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
            final = self._without_overwritten(list(final), self.read_observations(observation))  # type: ignore[arg-type]
            has_final = np.array([row is not None for row in final])
        else:
            final = self.whole_final_observation(final, observation)
            has_final = None if present is None else flags(present)
        if isinstance(final_info, np.ndarray):  # As before Gymnasium 1.0: a dict or None for each row.
            final_info = [row or {} for row in final_info]
        final_info = None if final_info is None else self.rows_of_info(final_info)
        return Step(observation, reward, *ends, self.rows_of_info(info), final, has_final, final_info)

    def read_actions(self, actions: Any) -> Batch:
        if hasattr(actions, "__array__") or isinstance(actions, list):
            return actions
        space: Any = getattr(self.env, "action_space", None)
        return _in_order_of(space, actions) if self._nested_actions else list(iterate(space, actions))

    def read_observations(self, observation: Batch) -> Batch:
        if type(observation) is np.ndarray:
            return observation
        space: Any = getattr(self.env, "observation_space", None)
        return _in_order_of(space, observation) if self._regular_observations else list(iterate(space, observation))

    def split(self, observation: Batch) -> list[Any]:
        observation = self.read_observations(observation)
        if any(map(on_accelerator, leaves(observation))) or not isinstance(self.env, VectorEnv):
            return super().split(observation)
        return [rows_at(observation, index) for index in range(self.num_envs)]  # In the vector's own kind of array.

    def _seeds_for_rows(self, seeds: Sequence[int]) -> list[int] | None:
        return None

    def _ignores_reset_mask(self) -> bool:
        return any(kind.__module__.startswith("gymnasium.envs.") for kind in type(unwrap(self.env)).__mro__)

    def _without_overwritten(self, finals: list[Any], observations: Batch) -> list[Any]:
        """Each sub-environment's final observation or None, with None also where the reset has written over it."""
        finals = [
            None if final is None or shares_memory(final, rows_at(observations, index)) else final
            for index, final in enumerate(finals)
        ]
        return self._overwrites.without_overwritten(finals, observations)

    @contextlib.contextmanager
    def _other_rows_statistics_kept(self, rows: np.ndarray) -> Iterator[None]:
        """`RecordEpisodeStatistics` clears the counts of all rows on a reset of some, so put the others' back."""
        counts = [
            (layer, name, getattr(layer, name).copy())
            for layer in layers_of(self.env)
            if isinstance(layer, RecordEpisodeStatistics)
            for name in ("episode_start_times", "episode_returns", "episode_lengths", "prev_dones")
        ]
        yield
        for layer, name, before in counts:
            setattr(layer, name, np.where(rows, getattr(layer, name), before))


class _WatchedOptions(dict[Any, Any]):
    """A copy of a reset's options, which notes whether the vector looks up `reset_mask`."""

    def __init__(self, options: dict[Any, Any]) -> None:
        super().__init__(options)
        self._options = options
        self.mask_was_read = False

    def __getitem__(self, key: Any) -> Any:
        self.mask_was_read |= key == "reset_mask"
        return super().__getitem__(key)

    def get(self, key: Any, default: Any = None) -> Any:
        return self[key] if key in self else default  # noqa: SIM401

    def pop(self, key: Any, *default: Any) -> Any:
        # RecordEpisodeStatistics takes the mask for its own counts, which says nothing of the vector inside it.
        if sys._getframe(1).f_code is not RecordEpisodeStatistics.reset.__code__:
            self.mask_was_read |= key == "reset_mask"
        self._options.pop(key, None)  # The caller sees what it would see without rollbook.
        return super().pop(key, *default)


def _differs(before: Batch, after: Batch, rows: np.ndarray) -> bool:
    """Whether two batches of observations differ in these rows. The first may be None, which differs from nothing."""
    return not all(
        old.shape == new.shape and np.array_equal(old[rows], new[rows], equal_nan=old.dtype.kind == "f")
        for old, new in zip(leaves(to_host(before)), leaves(to_host(after)), strict=False)
        if old.shape[:1] == rows.shape
    )


def _in_order_of(space: Any, batch: Batch) -> Batch:
    """A batch with its keys in the order of its space's, since an episode's digest depends on their order."""
    if isinstance(space, spaces.Dict) and isinstance(batch, Mapping):
        return {key: _in_order_of(part, batch[key]) for key, part in space.items() if key in batch} | {
            key: value for key, value in batch.items() if key not in space.spaces
        }
    if isinstance(space, spaces.Tuple) and isinstance(batch, tuple):
        return tuple(_in_order_of(part, item) for part, item in zip(space.spaces, batch, strict=True))
    return batch


class SyncOrAsyncVector(GymnasiumVector):
    """Gymnasium's two vectors of plain environments."""

    has_plain_sub_envs = _follows_reset_mask = True
    unrecorded_methods = ("reset_async", "reset_wait", "step_async", "step_wait")

    def __init__(self, env: Any) -> None:
        super().__init__(env)
        # Otherwise a final observation arrives as a copy: from another process, or from a wrapper.
        self._gives_own_arrays = isinstance(env.unwrapped, SyncVectorEnv) and not any(
            isinstance(layer, VectorizeTransformObservation) for layer in layers_of(env)
        )

    @staticmethod
    def recognises(env: Any) -> bool:
        return isinstance(env, VectorEnv) and isinstance(env.unwrapped, SyncVectorEnv | AsyncVectorEnv)

    def known_autoreset(self) -> Autoreset | None:
        # Not the metadata: all vectors of one environment class share that dict, and overwrite its mode.
        return autoreset_named(self.env.unwrapped.autoreset_mode)

    def may_reset_twice(self) -> bool:
        vector = self.env.unwrapped
        return isinstance(vector, AsyncVectorEnv) and not vector.shared_memory and self.autoreset == "next_step"

    def reset(self, seeds: Sequence[int]) -> Reset:
        return self.call_reset(seed=list(seeds))[1]

    def call_reset(self, *args: Any, **kwargs: Any) -> tuple[Any, Reset]:
        result, reset = super().call_reset(*args, **kwargs)
        seed = kwargs.get("seed")
        seeds = range(seed, seed + self.num_envs) if isinstance(seed, int) else seed
        self._remember(reset.observation)
        return result, reset._replace(seeds=seeds)

    def read_step(self, result: Any) -> Step:
        step = super().read_step(result)
        self._remember(step.observation)
        if step.final_info is not None and isinstance(self.env.unwrapped, AsyncVectorEnv):  # Sync copies it in time.
            self._overwrites.check_final_info(step.final_info, step.info, step.terminated | step.truncated)
        return step

    def how_to_keep_final_observation(self) -> str:
        return "To keep it, have the environment return a new array on each call, or use another autoreset mode."

    def _seeds_for_rows(self, seeds: Sequence[int]) -> list[int]:
        return list(seeds)

    def _remember(self, observations: Batch) -> None:
        if self.autoreset == "same_step" and not self._gives_own_arrays:
            self._overwrites.remember(self.read_observations(observations))

    def _without_overwritten(self, finals: list[Any], observations: Batch) -> list[Any]:
        if isinstance(vector := self.env.unwrapped, SyncVectorEnv):
            finals = [
                None if final is None or _is_reused(final, first) else final
                for final, first in zip(finals, vector._env_obs, strict=True)
            ]
        return finals if self._gives_own_arrays else self._overwrites.without_overwritten(finals, observations)


def _is_reused(final: Any, first: Any) -> bool:
    return shares_memory(final, first) or (final is first and isinstance(final, dict | list))


class _BatchingVector(GymnasiumVector):
    """A pool that can return whichever sub-environments finish first."""

    _follows_reset_mask = True
    unrecorded_methods = ("send", "recv", "async_reset", "xla")


class AleVector(_BatchingVector):
    @staticmethod
    def recognises(env: Any) -> bool:
        return isinstance(env, VectorEnv) and hasattr(env.unwrapped, "ale") and hasattr(env.unwrapped, "batch_size")

    def known_autoreset(self) -> Autoreset | None:
        return autoreset_named(getattr(self.env.unwrapped, "autoreset_mode", None))

    def check(self) -> None:
        if self.env.unwrapped.batch_size != self.num_envs:
            raise self.asynchronous_error()

    def reset(self, seeds: Sequence[int]) -> Reset:
        return self.call_reset(seed=np.array(list(map(small_seed, seeds))))[1]

    def read_step(self, result: Any) -> Step:
        step = super().read_step(result)
        return step._replace(final_info={}) if self.autoreset == "same_step" else step  # There, info is the reset's.


class Envpool(_BatchingVector):
    takes_seed = False

    @staticmethod
    def recognises(env: Any) -> bool:
        return isinstance(env, VectorEnv | gymnasium.Env) and hasattr(type(unwrap(env)), "all_env_ids")

    def name(self) -> str:
        return type(unwrap(self.env)).__name__.removesuffix("GymnasiumEnvPool")

    def known_autoreset(self) -> Autoreset:
        return "next_step"

    def check(self) -> None:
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

        observation, info = map_leaves(all_rows, (observation, info))
        return result, Reset(observation, self.rows_of_info(info), mask_of(chosen, self.num_envs))

    def render(self, count: int) -> Any:
        return unwrap(self.env).render(env_ids=np.arange(count))


class Gymnax(GymnasiumVector):
    """`GymnaxToVectorGymWrapper`, which declares no mode."""

    can_reset_rows = False

    @staticmethod
    def recognises(env: Any) -> bool:
        return isinstance(env, VectorEnv) and comes_from(env.unwrapped, "gymnax")

    def name(self) -> str:
        return str(self.env.unwrapped._env.name)

    def known_autoreset(self) -> Autoreset:
        return "same_step"

    def read_step(self, result: Any) -> Step:
        step = super().read_step(result)
        return step._replace(info=without(step.info, ("terminated", "truncated")))  # Copies of the two flags.

    def how_to_keep_final_observation(self) -> str:
        return "To keep it, upgrade gymnax."

    def _ignores_reset_mask(self) -> bool:
        return True
