"""Records episodes in an array simulator, with a policy that has a context for each sub-environment."""

import copy
from collections.abc import Sequence
from typing import Any

import numpy as np

from ...schema.write.episode_buffer import EpisodeBuffer
from ...schema.write.run_writer import RunWriter
from ..agent_state import AgentState, find_action_mask
from ..policies.batches import leaves
from ..policies.interface import stack
from ..policies.random_policy import sample_masked
from ..seeding import seed_global_generators
from ..starts import seed_of
from .describe import simulator_agent_specs
from .simulators.interface import Simulator, from_agents
from .sub_envs import SubEnvs

_MAX_STEPS_BEFORE_RESET = 1000


class VectorEnvRunner:
    """An `EnvRunner` for an array simulator. The sub-environments share the episodes as in `ArrayRunner`."""

    def __init__(
        self,
        simulator: Simulator,
        run_writer: RunWriter,
        numbers: Sequence[int],
        with_frames: int,
        max_steps: int | None,
    ) -> None:
        self._simulator = simulator
        self._agent_specs = simulator_agent_specs(simulator)
        self._run_writer = run_writer
        self._with_frames = with_frames
        # The episode numbers that each sub-environment has yet to start, with the next one last.
        count = simulator.num_envs
        self._queues = [list(numbers[env_index::count])[::-1] for env_index in range(count)]
        self._sub_envs = SubEnvs(simulator, self._agent_specs, max_steps, self._begin_episode, run_writer.add)
        self._idle_spaces = {agent: copy.deepcopy(spec.action_space) for agent, spec in self._agent_specs.items()}
        self._idle_actions = {}
        for agent, space in self._idle_spaces.items():
            if space is not None:
                space.seed(0)
                self._idle_actions[agent] = space.sample()
        self._example: Any = None  # One of the simulator's arrays.

    def start(self) -> list[AgentState]:
        seeds = self._next_seeds()
        seed_global_generators(seeds[0])
        if self._simulator.may_reset_twice():
            self._step_until_safe_to_reset()
        reset = self._simulator.reset(seeds)
        self._example = next(iter(leaves(reset.observation)), None)
        self._sub_envs.on_reset(reset)
        return self._acting_agents()

    def step(self) -> list[AgentState]:
        sub_envs, simulator = self._sub_envs, self._simulator
        while True:
            was_recording = np.array([adapter.buffer is not None for adapter in sub_envs.adapters])
            sub_envs.on_step(simulator.step(self._actions()))
            idle = [adapter.buffer is None for adapter in sub_envs.adapters]
            stopped = was_recording & idle & [bool(queue) for queue in self._queues]
            # Reset explicitly where max_steps cut an episode short, or where the simulator does not autoreset.
            needs_reset = (stopped & ~sub_envs.ended) | (sub_envs.ended & (simulator.autoreset == "disabled"))
            if needs_reset.any() and (any(self._queues) or self._acting_agents()):
                if simulator.can_reset_rows:
                    sub_envs.on_reset(simulator.reset_rows(self._next_seeds(), needs_reset))
                elif needs_reset.all():
                    sub_envs.on_reset(simulator.reset(self._next_seeds()))
            if (agent_states := self._acting_agents()) or not any(self._queues):
                return agent_states

    def buffers(self) -> list[EpisodeBuffer]:
        return [adapter.buffer for adapter in self._sub_envs.adapters if adapter.buffer is not None]

    def _acting_agents(self) -> list[AgentState]:
        recording = (adapter for adapter in self._sub_envs.adapters if adapter.buffer is not None)
        return [agent_state for adapter in recording for agent_state in adapter.acting_agents]

    def _next_seeds(self) -> list[int]:
        return [seed_of(self._run_writer.run, queue[-1] if queue else 0) for queue in self._queues]

    def _begin_episode(self, env_index: int, seed: int | None) -> EpisodeBuffer | None:
        if not self._queues[env_index]:
            return None
        number = self._queues[env_index].pop()
        buffer = self._run_writer.buffer(number, seed, number < self._with_frames)
        buffer.policy_seed = seed_of(self._run_writer.run, number)
        return buffer

    def _actions(self) -> Any:
        """The actions to send."""
        actions = {agent: self._actions_of(position, agent) for position, agent in enumerate(self._agent_specs)}
        return self._simulator.actions_to_send(from_agents(actions), self._example)

    def _actions_of(self, position: int, agent: str) -> Any:
        """One agent's batch of actions.

        A sub-environment that is not being recorded still needs an action. It gets a copy of a real one, so that the
        batch keeps the policy's dtype, or a random legal one if it has an action mask.
        """
        if agent_states := self._acting_agents():
            self._idle_actions[agent] = agent_states[position].action
        actions = []
        for adapter, ended, latest in zip(
            self._sub_envs.adapters, self._sub_envs.ended, self._sub_envs.latest, strict=True
        ):
            if adapter.buffer is not None:
                actions.append(adapter.acting_agents[position].action)
            else:
                mask = None if ended or agent else find_action_mask(*latest)
                space = self._idle_spaces[agent]
                actions.append(self._idle_actions[agent] if mask is None else sample_masked(space, mask))
        return stack(actions, self._agent_specs[agent].raggedness[1], tuple)

    def _step_until_safe_to_reset(self) -> None:
        """Step, unrecorded, until no sub-environment has just ended, so that no autoreset undoes the next reset."""
        sub_envs = SubEnvs(self._simulator, self._agent_specs, None, lambda index, seed: None, self._run_writer.add)
        self._sub_envs, recording = sub_envs, self._sub_envs
        sub_envs.on_reset(self._simulator.call_reset()[1])
        for _ in range(_MAX_STEPS_BEFORE_RESET):
            sub_envs.on_step(self._simulator.step(self._actions()))
            if not sub_envs.ended.any():
                self._sub_envs = recording
                return
        raise self._simulator.error("cannot be reset reliably. Make it with shared_memory=True.")
