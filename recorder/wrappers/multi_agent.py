"""The wrappers of `Database.wrap` for PettingZoo."""

from collections.abc import Mapping
from typing import Any

from pettingzoo.utils.wrappers import BaseParallelWrapper, BaseWrapper

from ...schema.errors import Error
from ..envs.multi_agent import AgentSpecs, ParallelAdapter, TurnBasedAdapter
from .recorded import Recorded
from .session import WrapperSession


class RecordedParallelEnv(Recorded, BaseParallelWrapper):  # type: ignore[misc]
    """A PettingZoo `ParallelEnv` that records its episodes."""

    def __init__(self, env: Any, session: WrapperSession) -> None:
        super().__init__(env)
        self._session = session
        session.adapter = self._adapter = ParallelAdapter(env, None, AgentSpecs(env, check_actions=False))

    def log(self, **outputs: Any) -> None:
        """Store these outputs, each a dict by agent, with the actions of the next `step`."""
        for name, by_agent in outputs.items():
            if not isinstance(by_agent, Mapping) or not by_agent.keys() <= self._known_agents():
                raise Error(f"log takes a dict by agent for each output, as {name}={{agent: value}}.")
            for agent, value in by_agent.items():
                self._session.log(agent, {name: value})

    def reset(self, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        with self._session.storing():
            result = self.env.reset(seed=seed, options=options)
            self._session.on_reset(seed, result)
        return result

    def step(self, actions: Mapping[Any, Any]) -> Any:
        session, adapter = self._session, self._adapter
        with session.storing():
            if adapter.buffer is None:
                session.on_unrecorded_step()
                return self.env.step(actions)
            session.store_actions(
                [(agent_state.agent_spec.key, agent_state) for agent_state in adapter.acting_agents], actions.get
            )
            result = self.env.step(actions)
            if not adapter.on_step(result):
                session.store_episode()
        return result

    def _known_agents(self) -> set[Any]:
        return {*self._adapter.agent_specs, *self.env.agents}


class RecordedTurnBasedEnv(Recorded, BaseWrapper):  # type: ignore[misc]
    """A PettingZoo `AECEnv` that records its episodes.

    It stores the observation that the user's loop asked for. A second call to `observe` could return another one, or
    consume random numbers.
    """

    def __init__(self, env: Any, session: WrapperSession) -> None:
        super().__init__(env)
        self._session = session
        self._adapter = TurnBasedAdapter(env, None, AgentSpecs(env, check_actions=False))
        self._turn_observed = False
        session.adapter, session.store_if_ended = self._adapter, self._store_if_ended

    def log(self, **outputs: Any) -> None:
        """Store these outputs with the action of the next `step`."""
        self._session.log("", outputs)

    def reset(self, seed: int | None = None, options: dict[str, Any] | None = None) -> None:
        session = self._session
        with session.storing():
            self._store_if_ended()
            self.env.reset(seed=seed, options=options)
            self._turn_observed = False
            session.on_reset(seed, None)

    def observe(self, agent: Any) -> Any:
        observation = self.env.observe(agent)
        if self._adapter.buffer is not None and not self._turn_observed and agent == self.env.agent_selection:
            with self._session.storing():
                self._turn_observed = True
                self._adapter.on_last(self._adapter.buffer, (observation, *self.env.last(observe=False)[1:]))
        return observation

    def step(self, action: Any) -> None:
        session, adapter = self._session, self._adapter
        with session.storing():
            if (buffer := adapter.buffer) is None:
                if action is not None:  # A step with None is never recorded, so it needs no warning.
                    session.on_unrecorded_step()
                return self.env.step(action)
            if not self._turn_observed:
                self.observe(self.env.agent_selection)
            session.store_actions([("", agent_state) for agent_state in adapter.acting_agents], lambda key: action)
            self.env.step(action)
            self._turn_observed = False
            if adapter.acting_agents:
                adapter.on_action(buffer)
            if not self.env.agents:
                self._store_if_ended()

    def _store_if_ended(self) -> None:
        """Store the episode if every agent is done. Many loops stop there, and omit the final steps with None."""
        env, buffer = self.env, self._adapter.buffer
        if buffer is not None and all(env.terminations[key] or env.truncations[key] for key in env.agents):
            with self._session.storing():
                self._adapter.end_episode(buffer)
                self._session.store_episode()
