"""The wrapper of `Database.wrap` for Stable-Baselines3's `VecEnv`."""

from typing import Any

from stable_baselines3.common.vec_env import VecEnvWrapper

from .session import WrapperSession
from .simulators import RecordedSimulator


class RecordedVecEnv(RecordedSimulator, VecEnvWrapper):
    """A `VecEnv` that records the episodes of its sub-environments. Outer wrappers call the two halves of `step`."""

    def __init__(self, env: Any, session: WrapperSession) -> None:
        RecordedSimulator.__init__(self, env, session)
        VecEnvWrapper.__init__(self, env)

    def step_async(self, actions: Any) -> None:
        with self._session.locked(), self._session:
            self._before_step(actions)
            self.env.step_async(actions)

    def step_wait(self) -> Any:
        with self._session.unchecked():
            with self._simulator.keeping_finals():
                result = self.env.step_wait()
            self._after_step(result)
        return result
