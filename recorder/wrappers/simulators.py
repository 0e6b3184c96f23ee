"""The wrappers of `Database.wrap` for array simulators. Each is of the kind that the simulator's users expect."""

from collections.abc import Callable, Mapping
from typing import Any

import gymnasium
import numpy as np

from ...schema.errors import Error
from ...schema.write.rows import rows_of
from ..envs.array_store import ArrayStore
from ..envs.simulators.arrays import has_rows
from ..envs.simulators.interface import Reset
from ..envs.simulators.isaac_lab import RslRl
from ..envs.simulators.recognise import open_simulator
from ..envs.simulators.vmas import Vmas
from ..policies.device_transfer import snapshot
from .recorded import Recorded
from .session import WrapperSession


class RecordedSimulator(Recorded):
    """An array simulator that records the episodes of its sub-environments. Other attributes are the simulator's."""

    def __init__(self, env: Any, session: WrapperSession) -> None:
        simulator = open_simulator(env, session.autoreset, with_frames=False)
        vars(self).update(env=env, _session=session, _simulator=simulator, _agents=list(simulator.spaces()))
        session.add_simulator(simulator)

    def log(self, **outputs: Any) -> None:
        """Store these outputs, each with a row for each sub-environment, with the actions of the next `step`.

        With several agents, each output is a dict by agent.
        """
        session, count = self._session, self._simulator.num_envs
        with session.locked():
            for name, value in outputs.items():
                if value is None or session.array_store is None:
                    continue
                if self._agents != [""] and not (isinstance(value, Mapping) and value.keys() <= set(self._agents)):
                    raise Error(f"log takes a dict by agent for each output, as {name}={{agent: value}}.")
                for agent, rows in ({"": value} if self._agents == [""] else value).items():
                    if not has_rows(rows, count):
                        rows = list(rows_of(name, rows, count, "one for each sub-environment"))
                    session.pending_outputs.setdefault(agent, {})[name] = snapshot(session.array_store.kept(rows))

    def reset(self, *args: Any, **kwargs: Any) -> Any:
        return self._reset_with(self._simulator.call_reset, *args, **kwargs)

    def step(self, actions: Any, *args: Any, **kwargs: Any) -> Any:
        if args or kwargs:
            raise self._simulator.error("is recorded, so its step takes only the actions, for all sub-environments.")
        with self._session.storing():
            self._before_step(actions)
            result = self.env.step(actions)
            self._after_step(result)
        self._session.check_published()
        return result

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name == "env":
            raise AttributeError(name)
        found = getattr(self.env, name)
        if name in self._simulator.unrecorded_methods:
            raise AttributeError(f"{name} would move the simulator without being recorded. Use reset and step.")
        return found

    def _reset_with(self, call: Callable[..., tuple[Any, Reset | None]], *args: Any, **kwargs: Any) -> Any:
        session = self._session
        with session.storing():
            result, reset = call(*args, **kwargs)
            if reset is not None and session.can_begin_episode():
                assert session.array_store is not None
                session.pending_outputs, session.has_started = {}, True
                session.array_store.on_reset(self._without_doubtful_rows(reset, session.array_store))
        return result

    def _without_doubtful_rows(self, reset: Reset, store: ArrayStore) -> Reset:
        """Stop recording the sub-environments whose next episode has no certain start, until their next reset."""
        rows = np.ones(self._simulator.num_envs, bool) if reset.rows is None else reset.rows.copy()
        if reset.others_changed:
            doubtful = store.kept(~rows)
            problem = "left episodes out: a reset changed other sub-environments than those in its reset_mask"
        elif self._simulator.may_reset_twice():
            doubtful = store.buffer.ended & store.kept(rows)
            problem = "left an episode out: without shared memory, Gymnasium may reset an ended sub-environment twice"
        else:
            return reset
        if doubtful.any():
            store.flush()
            store.buffer.interrupt(doubtful)
            rows[: len(doubtful)] &= ~doubtful
            self._session.warn_once(problem)
        return reset._replace(rows=rows)

    def _before_step(self, actions: Any) -> None:
        session = self._session
        outputs, session.pending_outputs = session.pending_outputs, {}
        if session.array_store is not None:
            if not session.has_started:
                session.on_unrecorded_step()
            session.array_store.on_actions(self._simulator.read_actions(actions), outputs)

    def _after_step(self, result: Any) -> None:
        if self._session.array_store is not None:
            self._session.array_store.on_step(self._simulator.read_step(result))


class RecordedVectorEnv(RecordedSimulator, gymnasium.vector.VectorWrapper):
    """A `VectorEnv` that records the episodes of its sub-environments."""

    def __init__(self, env: Any, session: WrapperSession) -> None:
        gymnasium.vector.VectorWrapper.__init__(self, env)
        RecordedSimulator.__init__(self, env, session)


class RecordedBatchedEnv(RecordedSimulator, gymnasium.Wrapper[Any, Any, Any, Any]):  # type: ignore[misc]
    """A `gymnasium.Env` with a batch axis, as Isaac Lab's and ManiSkill's, that records its episodes."""

    def __init__(self, env: Any, session: WrapperSession) -> None:
        gymnasium.Wrapper.__init__(self, env)
        RecordedSimulator.__init__(self, env, session)


class RecordedRslRlEnv(RecordedSimulator):
    """An environment for rsl_rl that records its episodes."""

    _simulator: RslRl

    def get_observations(self) -> Any:
        def call() -> tuple[Any, Reset | None]:
            result = self.env.get_observations()
            return result, self._simulator.read_observations_call(result, self._session.has_started)

        return self._reset_with(call)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self.env, name, value)  # rsl_rl's runner assigns `episode_length_buf`.


class RecordedVmasEnv(RecordedSimulator):
    """A VMAS environment that records its episodes."""

    _simulator: Vmas

    def reset_at(self, *args: Any, **kwargs: Any) -> Any:
        return self._reset_with(self._simulator.call_reset_at, *args, **kwargs)
