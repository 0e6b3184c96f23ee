"""Plain environments as one array simulator, for a policy that needs the same rows on every step."""

import copy
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ...policies.batches import Batch, rows_at
from ...policies.interface import stack
from ..layers import reset_env
from ..spaces import raggedness_of
from .interface import FIVE_VALUES, Reset, Simulator, Step


class PlainEnvs(Simulator):
    """If there are fewer environments than rows, the other rows repeat the first."""

    has_plain_sub_envs = can_reset_rows = True

    def __init__(self, envs: list[Any], num_envs: int, options_for_seed: Callable[[int], Any]) -> None:
        self._options_for_seed = options_for_seed
        self._envs = envs
        self._count = num_envs
        super().__init__(envs[0])
        self.autoreset = "disabled"
        self._raggedness = raggedness_of(self.env.observation_space)
        self._observations: list[Any] = [None] * len(envs)
        self._infos: list[Any] = [{}] * len(envs)

    @staticmethod
    def recognises(env: Any) -> bool:
        return False

    def count_sub_envs(self) -> int:
        return self._count

    def spaces(self) -> dict[str, tuple[Any, Any]]:
        return {"": (self.env.observation_space, self.env.action_space)}

    def reset(self, seeds: Sequence[int]) -> Reset:
        return self.reset_rows(seeds, np.ones(self.num_envs, bool))

    def reset_rows(self, seeds: Sequence[int], rows: np.ndarray) -> Reset:
        for index in np.flatnonzero(rows[: len(self._envs)]).tolist():
            result = reset_env(self._envs[index], seeds[index], self._options_for_seed(seeds[index]))
            self._observations[index], self._infos[index] = self.values_of(result, "reset", "observation, info")
        return Reset(self._stacked_observations(), self._padded(self._infos), rows, seeds)

    def step(self, actions: Batch) -> Step:
        return self.read_step([env.step(copy.copy(rows_at(actions, index))) for index, env in enumerate(self._envs)])

    def read_step(self, result: Any) -> Step:
        columns = zip(*(self.values_of(own, "step", FIVE_VALUES) for own in result), strict=True)
        self._observations, rewards, terminated, truncated, self._infos = map(list, columns)
        ends = np.array(self._padded(terminated), bool), np.array(self._padded(truncated), bool)
        return Step(self._stacked_observations(), np.array(self._padded(rewards)), *ends, self._padded(self._infos))

    def read_observations(self, observation: Batch) -> Batch:
        return self._padded(self._observations)  # Not stacked, which could widen one environment's dtype to another's.

    def render(self, count: int) -> Any:
        return self._padded([env.render() for env in self._envs])

    def _stacked_observations(self) -> Batch:
        return stack(self._padded(self._observations), self._raggedness)

    def _padded(self, rows: list[Any]) -> list[Any]:
        return rows + rows[:1] * (self.num_envs - len(rows))
