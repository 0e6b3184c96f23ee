"""The wrappers of `Database.wrap` for PettingZoo."""

from collections.abc import Mapping
from typing import Any

from pettingzoo.utils.wrappers import BaseParallelWrapper, BaseWrapper

from ...schema.errors import Error
from ..envs.multi_agent import ParallelAdapter, TurnBasedAdapter
from ..seats import NO_OUTPUTS
from .recorded import Recorded
from .session import WrapperSession


class RecordedParallelEnv(Recorded, BaseParallelWrapper):  # type: ignore[misc]
    """A PettingZoo `ParallelEnv` that records its episodes."""

    def __init__(self, env: Any, session: WrapperSession) -> None:
        super().__init__(env)
        self._session = session
        self._adapter: ParallelAdapter = session.adapter_for(env)

    def log(self, **outputs: Any) -> None:
        """Store these outputs, each a dict by agent, with the actions of the next `step`."""
        for name, by_agent in outputs.items():
            if not isinstance(by_agent, Mapping) or not by_agent.keys() <= self._known_agents():
                raise Error(f"log takes a dict by agent for each output, as {name}={{agent: value}}.")
            for agent, value in by_agent.items():
                self._session.log(agent, {name: value})

    def reset(self, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        with self._session.locked(), self._session:
            result = self.env.reset(seed=seed, options=options)
            self._session.on_reset(self._adapter, seed, result)
        return result

    def step(self, actions: Mapping[Any, Any]) -> Any:
        session, adapter = self._session, self._adapter
        with session.locked(), session:
            if session.play is None:
                session.on_unrecorded_step()
                return self.env.step(actions)
            outputs = session.take_outputs()
            for seat in session.play.acting:
                seat.take(actions.get(seat.spec.key), outputs.get(seat.spec.key, NO_OUTPUTS))
            result = self.env.step(actions)
            if not adapter.on_step(result):
                session.play = None
        return result

    def _known_agents(self) -> set[Any]:
        return {*self._adapter.specs, *self.env.agents}


class RecordedTurnBasedEnv(Recorded, BaseWrapper):  # type: ignore[misc]
    """A PettingZoo `AECEnv` that records its episodes.

    It stores the observation that the user's loop asked for. A second call to `observe` could return another one, or
    consume random numbers.
    """

    def __init__(self, env: Any, session: WrapperSession) -> None:
        super().__init__(env)
        self._session = session
        self._adapter: TurnBasedAdapter = session.adapter_for(env)
        self._turn_observed = False
        session.end_if_over = self._end_if_over

    def log(self, **outputs: Any) -> None:
        """Store these outputs with the action of the next `step`."""
        self._session.log("", outputs)

    def reset(self, seed: int | None = None, options: dict[str, Any] | None = None) -> None:
        session = self._session
        with session.locked(), session:
            self._end_if_over()
            self.env.reset(seed=seed, options=options)
            self._turn_observed = False
            session.on_reset(self._adapter, seed, None)

    def observe(self, agent: Any) -> Any:
        observation = self.env.observe(agent)
        if self._session.play is not None and not self._turn_observed and agent == self.env.agent_selection:
            self._on_last(agent, (observation, *self.env.last(observe=False)[1:]))
        return observation

    def last(self, observe: bool = True) -> Any:
        last = self.env.last(observe)
        if self._session.play is not None and not self._turn_observed and observe:
            self._on_last(self.env.agent_selection, last)
        return last

    def _on_last(self, agent: Any, last: Any) -> None:
        with self._session.locked(), self._session:
            self._turn_observed = True
            self._adapter.on_last(agent, last)

    def step(self, action: Any) -> None:
        session = self._session
        with session.locked(), session:
            if (play := session.play) is None:
                if action is not None:  # A step with None is never recorded, so it needs no warning.
                    session.on_unrecorded_step()
                return self.env.step(action)
            if not self._turn_observed:
                self._adapter.on_last(self.env.agent_selection, self.env.last())
            outputs = session.take_outputs().get("", NO_OUTPUTS)
            for seat in play.acting:
                seat.take(action, outputs)
            self.env.step(action)
            self._turn_observed = False
            if play.acting:
                self._adapter.on_action()
            if not self.env.agents:
                self._end_if_over()

    def _end_if_over(self) -> None:
        """Store the episode if every agent is done. Many loops stop there, and omit the final steps with None."""
        env = self.env
        if self._session.play is not None and all(env.terminations[key] or env.truncations[key] for key in env.agents):
            try:
                self._adapter.end_episode()
            finally:
                self._session.interrupt_play()
