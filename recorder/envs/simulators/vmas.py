"""VMAS, in which each sub-environment has several agents that end together."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ....schema.trees import Tree
from ..spaces import as_gymnasium_space
from .arrays import flags, mask_of, split_done
from .interface import FIVE_VALUES, Reset, Simulator, Step


class Vmas(Simulator):
    can_reset_rows = True
    known_autoreset = "disabled"

    def __init__(self, env: Any) -> None:
        super().__init__(env)
        self._agents = [agent.name for agent in env.agents]

    @staticmethod
    def recognises(env: Any) -> bool:
        return hasattr(type(env), "reset_at") and hasattr(env, "world") and hasattr(env, "agents")

    def spaces(self) -> dict[str, tuple[Any, Any]]:
        observed = self._by_agent(self.env.observation_space.spaces)
        acted = self._by_agent(self.env.action_space.spaces)
        return {name: (as_gymnasium_space(observed[name]), as_gymnasium_space(acted[name])) for name in self._agents}

    def name(self) -> str:
        # VMAS loads its scenarios from files, as modules without a name, and calls each class `Scenario`.
        path = getattr(self.env.scenario.make_world, "__code__", None)
        return path.co_filename.replace("\\", "/").rpartition("/")[2].removesuffix(".py") if path else "VMAS"

    def step_seconds(self) -> float:
        return float(self.env.world.dt)

    def check_can_render(self) -> None:
        pass  # It has no render_mode, and can always be asked for an array.

    def reset_rows(self, seeds: Sequence[int], rows: np.ndarray) -> Reset:
        for index in np.flatnonzero(rows).tolist():
            self.env.reset_at(index, return_observations=False)
        return self._read_reset(self._observe(), rows)

    def step(self, actions: Tree) -> Step:
        # As views, because VMAS adds an axis in place.
        return self.read_step(self.env.step([actions[agent][...] for agent in self._agents]))

    def call_reset(self, *args: Any, **kwargs: Any) -> tuple[Any, Reset]:
        result = self.env.reset(*args, **kwargs)
        return result, self._read_reset(self._observations_in(result, *args[1:], **kwargs), None)

    def call_reset_at(self, index: int, *args: Any, **kwargs: Any) -> tuple[Any, Reset]:
        result = self.env.reset_at(index, *args, **kwargs)
        return result, self._read_reset(self._observations_in(result, *args, **kwargs), mask_of(index, self.num_envs))

    def read_step(self, result: Any) -> Step:
        if self.env.terminated_truncated:
            observation, reward, terminated, truncated, info = self.values_of(result, "step", FIVE_VALUES)
            ends = flags(terminated), flags(truncated)
        else:
            observation, reward, done, info = self.values_of(result, "step", "observation, reward, done, info")
            ends = split_done(done, None if self.env.max_steps is None else self.env.steps >= self.env.max_steps)
        infos = {agent: self.rows_of_info(own) for agent, own in self._by_agent(info).items()}
        return Step(self._by_agent(observation), self._by_agent(reward), *ends, infos)

    def read_actions(self, actions: Any) -> Tree:
        return self._by_agent(actions)

    def render(self, count: int) -> Any:
        return [self.env.render(mode="rgb_array", env_index=index) for index in range(count)]

    def _observations_in(
        self,
        result: Any,
        return_observations: bool = True,
        return_info: bool = False,
        return_dones: bool = False,
        **_: Any,
    ) -> Any:
        """The observations of a reset that was called with these arguments."""
        if not return_observations:
            return self._observe()
        return result[0] if return_info or return_dones else result

    def _observe(self) -> Any:
        wanted = {"get_observations": True, "get_rewards": False, "get_infos": False, "get_dones": False}
        return self.env.get_from_scenario(**wanted)[0]

    def _read_reset(self, observations: Any, rows: np.ndarray | None) -> Reset:
        return Reset(self._by_agent(observations), {agent: {} for agent in self._agents}, rows)

    def _by_agent(self, values: Any) -> dict[str, Any]:
        if isinstance(values, Mapping):
            return {agent: values[agent] for agent in self._agents}
        return dict(zip(self._agents, values, strict=True))
