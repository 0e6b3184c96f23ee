"""The interface between an environment and the stepping loop, and its implementation for `gymnasium.Env`."""

import abc
from collections.abc import Callable
from typing import Any, Protocol

import numpy as np
from gymnasium.spaces import Discrete
from numpy.typing import NDArray

from ...schema.errors import Error
from ...schema.values import to_numpy
from ...schema.write.episode_buffer import EpisodeBuffer
from ..agent_state import AgentSpec, AgentState
from .layers import env_name, reset_env, unwrap
from .spaces import make_action_check, raggedness_of


def make_agent_spec(
    key: Any, agent: str, observation_space: Any, action_space: Any, check_actions: bool = True
) -> AgentSpec:
    """An agent's spec. With `check_actions=False` any action is accepted, as it must be in the user's own loop."""
    raggedness = raggedness_of(observation_space), raggedness_of(action_space)
    check = make_action_check(action_space if check_actions else None)
    discrete = isinstance(action_space, Discrete)
    choices = range(int(action_space.start), int(action_space.start) + int(action_space.n)) if discrete else None
    return AgentSpec(key, agent, observation_space, action_space, check, raggedness, choices)


def _check_frame(frame: Any, env: Any) -> NDArray[Any]:
    if hasattr(frame, "__array__"):
        frame = to_numpy(frame)
        frame = frame[0] if frame.ndim == 4 and len(frame) == 1 else frame  # A batch of one, as GPU renderers give.
    if not isinstance(frame, np.ndarray) or frame.ndim not in (2, 3):
        found = f"an array of shape {frame.shape}" if isinstance(frame, np.ndarray) else f"{frame!r:.60}"
        raise Error(f"{env_name(env)} cannot give frames: render() returned {found}. Record it without frames.")
    return frame


class EnvAdapter(Protocol):
    """What the stepping loop needs from one environment, whatever its API. It runs one episode at a time.

    `start` and `step` return whether the episode continues.

    - After True, `acting_agents` is not empty, and each has its current observation. The caller has the policy set
      the `action` of each, and then calls `step`.
    - After False, the buffer holds the whole episode and its `ended` is set. The caller stores it, and sets `buffer`
      to None before it starts another.

    The adapter keeps `buffer.length` at the number of environment steps taken.
    """

    buffer: EpisodeBuffer | None  # The current episode, or None between episodes.
    acting_agents: list[AgentState]  # The agents whose actions the next step needs.

    def start(self, buffer: EpisodeBuffer) -> bool:
        """Reset the environment with the buffer's seed and options, and begin to store an episode there."""

    def step(self) -> bool:
        """Send the actions of `acting_agents`, and store the result."""


class BaseEnvAdapter(abc.ABC):
    """The base of the `EnvAdapter` for each environment API.

    `start` and `step` call the environment. The `on_*` methods only store what it returned, so `Database.wrap`
    can call them from a loop that the user runs.
    """

    def __init__(self, env: Any, max_steps: int | None) -> None:
        self.env = env
        self.max_steps = max_steps
        self.buffer: EpisodeBuffer | None = None
        self.acting_agents: list[AgentState] = []
        self.render: Callable[[], Any] = lambda: env.render()  # Replaced for a sub-environment of a vector.

    def start(self, buffer: EpisodeBuffer) -> bool:
        self.buffer = buffer
        return self.on_reset(buffer, reset_env(self.env, buffer.seed, buffer.reset_options))

    @abc.abstractmethod
    def on_reset(self, buffer: EpisodeBuffer, result: Any) -> bool:
        """Begin an episode in `buffer` from what `env.reset` returned. Returns whether the episode continues."""

    @abc.abstractmethod
    def step(self) -> bool:
        """See `EnvAdapter.step`."""

    def store_frame(self, buffer: EpisodeBuffer) -> None:
        """Render the environment, and add the frame to the episode.

        A failure on an episode's first frame is reported as an environment that cannot render, unless it looks like a
        bug in code from outside Gymnasium. That, and any later failure, is raised as it is.
        """
        try:
            frame = self.render()
        except Exception as error:
            unwrapped = unwrap(self.env)
            third_party = not type(unwrapped).__module__.startswith("gymnasium.")
            if buffer.frames is not None or (third_party and not isinstance(error, NotImplementedError)):
                raise
            cause = str(error) or "it does not implement render()"
            is_mujoco = hasattr(unwrapped, "mujoco_renderer")
            hint = " Without a display, set MUJOCO_GL=egl or MUJOCO_GL=osmesa." if is_mujoco else ""
            raise Error(f"{env_name(self.env)} cannot give frames: {cause}.{hint}") from error
        buffer.frame(_check_frame(frame, self.env))

    def old_api_error(self, rule: str) -> Error:
        return Error(f"{env_name(self.env)} follows an old API: {rule}. For old Gym code, use db.writer.")


class SingleAgentAdapter(BaseEnvAdapter):
    """Adapts a `gymnasium.Env`, or one sub-environment of a `VectorEnv`."""

    def __init__(self, env: Any, max_steps: int | None, agent_spec: AgentSpec) -> None:
        super().__init__(env, max_steps)
        self._agent_spec = agent_spec

    def on_reset(self, buffer: EpisodeBuffer, result: Any) -> bool:
        if not isinstance(result, tuple) or len(result) != 2:
            raise self.old_api_error("reset must return (observation, info)")
        self.buffer = buffer
        may_be_plain = not buffer.with_frames and self._agent_spec.raggedness == (None, None)
        agent_state = AgentState(self._agent_spec, buffer, buffer.begin_plain(*result) if may_be_plain else None)
        agent_state.begin(*result)
        self.acting_agents = [agent_state]
        if buffer.with_frames:
            self.store_frame(buffer)
        return True

    def step(self) -> bool:
        return self.on_step(self.env.step(self.acting_agents[0].action))

    def on_step(self, result: Any) -> bool:
        """Store what `env.step` returned. Returns whether the episode continues."""
        agent_state = self.acting_agents[0]
        buffer = agent_state.buffer
        try:
            observation, reward, terminated, truncated, info = result
        except ValueError:
            raise self.old_api_error("step must return (observation, reward, terminated, truncated, info)") from None
        if agent_state.plain is not None and agent_state.plain.advance(observation, reward, info):
            agent_state.observation, agent_state.info = observation, info
        else:
            try:
                agent_state.advance(observation, reward, info)
                if buffer.with_frames:
                    self.store_frame(buffer)
            except Error as error:
                raise agent_state.error_at_step(error) from None
        buffer.length += 1
        if terminated or truncated or buffer.length == self.max_steps:
            agent_state.set_done(terminated, truncated or buffer.length == self.max_steps)
            buffer.ended = True
        return not buffer.ended
