"""The wrappers of `Database.wrap` for PettingZoo."""

from collections.abc import Mapping
from typing import Any

from pettingzoo.utils.wrappers import BaseParallelWrapper, BaseWrapper

from ...schema.errors import Error
from ..seats import NO_OUTPUTS
from .session import RecordedPlainEnv, WrapperSession


class RecordedParallelEnv(RecordedPlainEnv, BaseParallelWrapper):  # type: ignore[misc]
    """A PettingZoo `ParallelEnv` that records its episodes."""

    def log(self, **outputs: Any) -> None:
        """Store these outputs, each a dict by agent, with the actions of the next `step`."""
        for name, by_agent in outputs.items():
            if not isinstance(by_agent, Mapping) or not by_agent.keys() <= {*self._adapter.specs, *self.env.agents}:
                raise Error(f"log takes a dict by agent for each output, as {name}={{agent: value}}.")
            for agent, value in by_agent.items():
                self._session.log(agent, {name: value})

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


class RecordedTurnBasedEnv(RecordedPlainEnv, BaseWrapper):  # type: ignore[misc]
    """A PettingZoo `AECEnv` that records its episodes.

    It stores the observation that the user's loop asked for. A second call to `observe` could return another one, or
    consume random numbers.
    """

    _turn_observed = False

    def __init__(self, env: Any, session: WrapperSession) -> None:
        super().__init__(env, session)
        session.game = self._adapter

    def reset(self, seed: int | None = None, options: dict[str, Any] | None = None) -> None:
        super().reset(seed, options)
        self._turn_observed = False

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
                session.end_if_over()
