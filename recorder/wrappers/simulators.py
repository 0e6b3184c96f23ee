"""The wrappers of `Database.wrap` for array simulators. Each is of the kind that the simulator's users expect."""

from collections.abc import Callable, Mapping
from typing import Any

import gymnasium
import numpy as np

from ...schema.errors import Error
from ...schema.trees import Array, Tree, arrays_of
from ...schema.values import to_numpy
from ...schema.write.episodes import STOP
from ...schema.write.flatten import rows_of, snapshot
from ..envs.simulator_log import SimulatorLog
from ..envs.simulators.arrays import flags, has_rows
from ..envs.simulators.gymnasium_vectors import GymnasiumVector
from ..envs.simulators.interface import Reset
from ..envs.simulators.isaac_lab import IsaacLab, RslRl
from ..envs.simulators.recognise import open_simulator
from ..envs.simulators.vmas import Vmas
from ..policies.device_transfer import as_kind_of, to_host
from .session import Recorded, WrapperSession


class _State:
    """What a wrapper knows of the steps so far. It is apart, since some wrappers pass attributes on."""

    has_started = False
    just_reset: np.ndarray | None = None  # The rows that were reset since the latest step.
    observation: Tree = None  # The latest, which is not copied.
    ended: Array = None
    clocks: Array = None  # The simulator's own array of them, as the latest step left it.


class RecordedSimulator(Recorded):
    """An array simulator that records the episodes of its sub-environments. Other attributes are the simulator's."""

    _log: SimulatorLog | None
    _state: _State

    def __init__(self, env: Any, session: WrapperSession) -> None:
        simulator = open_simulator(env, session.autoreset, with_frames=False)
        log = None
        if session.writer is not None:
            log = SimulatorLog(simulator, session.writer, session.with_frames, None, session.subset, session.scene)
            session.interrupt = log.interrupt
        vars(self).update(env=env, _session=session, _simulator=simulator, _log=log, _state=_State())

    def log(self, **outputs: Any) -> None:
        """Store these outputs, each with a row for each sub-environment, with the actions of the next `step`.

        With several agents, each output is a dict by agent.
        """
        session, log, count = self._session, self._log, self._simulator.num_envs
        with session.locked():
            for name, value in outputs.items():
                if value is None or log is None:
                    continue
                if log.agents != [""] and not (isinstance(value, Mapping) and value.keys() <= set(log.agents)):
                    raise Error(f"log takes a dict by agent for each output, as {name}={{agent: value}}.")
                for agent, rows in ({"": value} if log.agents == [""] else value).items():
                    if not has_rows(rows, count):
                        rows = list(rows_of(name, rows, count, "one for each sub-environment"))
                    session.outputs.setdefault(agent, {})[name] = snapshot(log.kept(rows))

    def reset(self, *args: Any, **kwargs: Any) -> Any:
        simulator = self._simulator
        may_reset_others = type(simulator) is GymnasiumVector and "reset_mask" in (kwargs.get("options") or {})
        before = snapshot(self._state.observation) if may_reset_others else None
        return self._reset_with(lambda: simulator.call_reset(*args, **kwargs), before)

    def step(self, actions: Any, *args: Any, **kwargs: Any) -> Any:
        if args or kwargs:
            raise self._simulator.error("is recorded, so its step takes only the actions, for all sub-environments.")
        with self._session.locked(), self._session:
            self._before_step(actions)
            with self._simulator.keeping_finals():
                result = self.env.step(actions)
            self._after_step(result)
        return result

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name == "env":
            raise AttributeError(name)
        if name == "reset_to" and isinstance(simulator := self._simulator, IsaacLab):
            return lambda *args, **kwargs: self._reset_with(lambda: simulator.call_reset_to(*args, **kwargs))
        found = getattr(self.env, name)
        if name in self._simulator.unrecorded_methods:
            raise AttributeError(f"{name} would move the simulator without being recorded. Use reset and step.")
        return found

    def _reset_with(self, call: Callable[[], tuple[Any, Reset]], observation_before: Tree = None) -> Any:
        state = self._state
        with self._session.locked(), self._session:
            result, reset = call()
            if self._session.can_begin_episode() and self._log is not None:
                state.has_started, state.observation = True, reset.observation
                rows = np.ones(self._simulator.num_envs, bool) if reset.rows is None else reset.rows
                if rows.any():
                    self._session.outputs = {}
                state.just_reset = rows if state.just_reset is None else rows | state.just_reset
                self._log.find_frame_rows()
                self._log.on_reset(self._without_doubtful_rows(reset, self._log, observation_before))
        return result

    def _without_doubtful_rows(self, reset: Reset, log: SimulatorLog, observation_before: Tree) -> Reset:
        """Stop recording the sub-environments whose episode has no certain start, until their next."""
        rows = np.ones(self._simulator.num_envs, bool) if reset.rows is None else reset.rows
        if _differs(observation_before, reset.observation, ~rows):
            doubtful = ~rows
            problem = "left episodes out: a reset changed other sub-environments than those in its reset_mask"
        elif self._simulator.may_reset_twice() and self._state.ended is not None:
            doubtful = rows & self._state.ended
            problem = "left an episode out: without shared memory, Gymnasium may reset an ended sub-environment twice"
        else:
            return reset
        if log.kept(doubtful).any():
            log.vector.mark(STOP, log.kept(doubtful))
            self._session.warn_once(problem)
        return reset._replace(rows=rows & ~doubtful)

    def _before_step(self, actions: Any) -> None:
        session, state = self._session, self._state
        outputs = session.take_outputs()
        if session.writer is not None and self._log is not None:
            if not state.has_started:
                session.on_unrecorded_step()
            self._log.on_actions(self._simulator.read_actions(actions), outputs, partial=self._moved_clocks())

    def _moved_clocks(self) -> Array | None:
        """The rows whose time limit will not count their true steps, as rsl_rl's `init_at_random_ep_len` makes it."""
        state, moved = self._state, None
        if (clocks := self._simulator.clocks()) is not None:
            if state.clocks is not None and clocks is not state.clocks:
                moved = flags(clocks != state.clocks)
            if state.just_reset is not None:
                running = flags(clocks)
                is_new = as_kind_of(state.just_reset, running)
                moved = running & is_new if moved is None else (running & is_new) | (moved & ~is_new)
        return moved

    def _after_step(self, result: Any) -> None:
        if self._session.writer is not None and self._log is not None:
            state, step = self._state, self._simulator.read_step(result)
            state.observation, state.just_reset, state.clocks = step.observation, None, self._simulator.clocks()
            if self._simulator.may_reset_twice():
                state.ended = to_numpy(step.terminated | step.truncated)
            self._log.find_frame_rows()
            self._log.on_step(step)


def _differs(before: Tree, after: Tree, rows: np.ndarray) -> bool:
    """Whether two batches of observations differ in these rows. The first may be None, which differs from nothing."""
    return before is not None and not all(
        old.shape == new.shape and np.array_equal(old[rows], new[rows], equal_nan=old.dtype.kind == "f")
        for old, new in zip(arrays_of(to_host(before)), arrays_of(to_host(after)), strict=False)
        if old.shape[:1] == rows.shape
    )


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

    def __init__(self, env: Any, session: WrapperSession) -> None:
        super().__init__(env, session)
        if self._log is not None:
            self._log.may_observe_again = True

    def get_observations(self) -> Any:
        """The observations that the next step is taken from. The first call also starts the episodes."""

        def call() -> tuple[Any, Reset]:
            result, reset = self._simulator.call_get_observations()
            starts_all = not self._state.has_started and self._simulator.clocks() is not None
            return result, reset._replace(rows=None) if starts_all else reset

        return self._reset_with(call)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self.env, name, value)  # rsl_rl's runner assigns `episode_length_buf`.


class RecordedVmasEnv(RecordedSimulator):
    """A VMAS environment that records its episodes."""

    _simulator: Vmas

    def reset_at(self, *args: Any, **kwargs: Any) -> Any:
        return self._reset_with(lambda: self._simulator.call_reset_at(*args, **kwargs))
