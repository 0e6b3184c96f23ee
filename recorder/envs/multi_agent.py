"""Adapters for PettingZoo's two APIs. Each agent's steps are stored separately, with the environment's step number."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from ...schema.errors import Error
from ...schema.values import as_reward
from ..seats import AgentSpec, LoggedSeat, Play
from .adapter import EnvAdapter, is_set
from .layers import env_name
from .spaces import make_agent_spec

ByAgent = Mapping[Any, Any]


class AgentSpecs(dict[Any, AgentSpec]):
    """Each agent's spec, by the environment's id for it. One that is not in `possible_agents` is added on first use."""

    def __init__(self, env: Any) -> None:
        self._env = env
        for key in getattr(env, "possible_agents", ()):
            self.__missing__(key)

    def __missing__(self, key: Any) -> AgentSpec:
        if not str(key) or any(spec.agent == str(key) for spec in self.values()):
            problem = "Each agent's str() must be unique and not empty."
            raise Error(f"{env_name(self._env)} has the agent {key!r}. {problem}")
        self[key] = make_agent_spec(key, self._env.observation_space(key), self._env.action_space(key))
        return self[key]


class _MultiAgentAdapter(EnvAdapter):
    """Keeps track of the agents, which may join and finish at different steps."""

    def __init__(self, env: Any, max_steps: int | None) -> None:
        super().__init__(env, max_steps)
        self.specs = AgentSpecs(env)
        self._seats: dict[Any, LoggedSeat] = {}
        self._done: set[Any] = set()

    def _begin_episode(self, play: Play) -> None:
        self.play, self._seats, self._done = play, {}, set()
        play.endings = {}
        if not self.env.agents:
            raise Error(f"{env_name(self.env)} has no agents after reset, so there is nothing to record.")
        self.store_visuals(is_first=True)

    def _observe(self, key: Any, observation: Any, reward: Any, info: Any, ending: Any) -> LoggedSeat:
        """Log an agent's observation: as the result of its last action or, if the agent is new, as its first.

        `ending` is `terminated` and `truncated` if the agent is done, and otherwise None.
        """
        if (seat := self._seats.get(key)) is None:
            seat = self._seats[key] = self.play.seat(self.specs[key])
            seat.begin(observation, info)
            seat.add_reward(reward)
        elif key in self._done:
            raise seat.error_at_step("it came back after it had ended. An agent that joins needs a new name.")
        else:
            seat.advance(observation, reward, info, ending is not None)
        if ending is not None:
            seat.set_done(is_set("terminated", ending[0]), is_set("truncated", ending[1]))
            self._done.add(key)
        return seat

    def _count_step(self) -> None:
        self.store_visuals()
        self.play.length += 1


class ParallelAdapter(_MultiAgentAdapter):
    """Adapts a PettingZoo `ParallelEnv`, in which all live agents act at once."""

    def on_reset(self, play: Play, result: Any) -> bool:
        if not isinstance(result, tuple) or len(result) != 2 or not isinstance(result[0], Mapping):
            raise self.old_api_error("reset must return (observations, infos)")
        self._begin_episode(play)
        return self._store_results(result[0], {}, {}, {}, result[1] or {})

    def step(self) -> bool:
        return self.on_step(self.env.step({seat.spec.key: seat.action for seat in self.play.acting}))

    def on_step(self, result: Any) -> bool:
        """Log what `env.step` returned."""
        if len(result) != 5:
            raise self.old_api_error("step must return (observations, rewards, terminations, truncations, infos)")
        return self._store_results(*result)

    def _store_results(
        self, observations: ByAgent, rewards: ByAgent, terminations: ByAgent, truncations: ByAgent, infos: ByAgent
    ) -> bool:
        """Log the results of a reset or step, and work out who acts next."""
        play = self.play
        acted = dict.fromkeys(seat.spec.key for seat in play.acting)
        live = dict.fromkeys(key for key in self.env.agents if not (terminations.get(key) or truncations.get(key)))
        new_with_reward = dict.fromkeys(key for key in rewards if key in observations and key not in self._seats)
        at_limit = bool(acted) and play.length + 1 == self.max_steps
        acting = []
        for seat in self._seats.values():
            seat.t = play.length
        for key in live | acted | new_with_reward:
            if key in live and key not in observations:
                raise Error(f"episode {play.number}: the agent {key!r} is in env.agents, and has no observation.")
            goes_on = key in live and not at_limit
            if key in acted or goes_on or np.any(as_reward(rewards.get(key, 0))):
                ending = None if goes_on else (terminations.get(key), truncations.get(key) or at_limit)
                seat = self._observe(key, observations.get(key), rewards.get(key, 0), infos.get(key), ending)
                if goes_on:
                    acting.append(seat)
        # An agent may still be rewarded after it is done. That reward is added to its last step.
        for key in self._done.intersection(rewards).difference(acted, live, new_with_reward):
            self._seats[key].add_reward(rewards[key])
        if acted:
            self._count_step()
        play.acting = acting
        if not acting:
            play.end()
        return bool(acting)


class TurnBasedAdapter(_MultiAgentAdapter):
    """Adapts a PettingZoo `AECEnv`, in which one agent acts at a time.

    An agent's step is completed at its next turn, when `env.last()` gives its next observation and all its reward
    since it acted.
    """

    def on_reset(self, play: Play, result: Any = None) -> bool:
        self._begin_episode(play)
        return True

    def start(self, play: Play) -> bool:
        return super().start(play) and self._advance_to_next_turn()

    def step(self) -> bool:
        self.env.step(self.play.acting[0].action)
        return self.on_action() and self._advance_to_next_turn()

    def on_last(self, key: Any, last: tuple[Any, Any, bool, bool, Any]) -> bool:
        """Log what `env.last()` returned. Returns True if the agent acts, False if it is done and must send None."""
        observation, reward, terminated, truncated, info = last
        if not (terminated or truncated):
            self.play.acting = [self._observe(key, observation, reward, info, None)]
            return True
        self.play.acting = ()
        if key not in self._done:
            self._observe(key, observation, reward, info, (terminated, truncated))
        return False

    def on_action(self) -> bool:
        """Count a step after an action other than None was sent. Returns False if that reached `max_steps`."""
        self._seats[self.play.acting[0].spec.key].t, self.play.acting = self.play.length, ()
        self._count_step()
        if self.play.length == self.max_steps:
            self.end_episode()
        return self.play.length != self.max_steps

    def is_over(self) -> bool:
        """Whether every agent is done. It may be asked while the environment is removing one."""
        env = self.env
        return all(env.terminations.get(key, True) or env.truncations.get(key, True) for key in env.agents)

    def end_episode(self) -> None:
        """End the episode now, logging each remaining agent's current observation and outstanding reward."""
        env = self.env
        for key in env.agents:
            if key not in self._done:
                ending = env.terminations[key], env.truncations[key] or self.play.length == self.max_steps
                self._observe(key, env.observe(key), env._cumulative_rewards[key], env.infos[key], ending)
        for key in self._seats.keys() - self._done:
            raise self._seats[key].error_at_step(
                "it was taken out of env.agents without a last turn, so its reward is lost."
            )
        self.play.end()

    def _advance_to_next_turn(self) -> bool:
        """Step past the agents that are done, until one must act. If none is left, end the episode and return False."""
        env = self.env
        while env.agents:
            if self.on_last(env.agent_selection, env.last()):
                return True
            env.step(None)
        self.end_episode()
        return False
