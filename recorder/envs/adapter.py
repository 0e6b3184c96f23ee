"""An adapter plays episodes in one plain environment. This is their base, and the one for `gymnasium.Env`."""

import abc
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...schema.errors import Error
from ...schema.layout import SCENE
from ...schema.trees import leaves_of
from ...schema.values import to_numpy
from ...schema.write.checks import FrameSize
from ...schema.write.flatten import snapshot
from ...schema.write.log import fields_of
from ..seats import LoggedSeat, Play
from .env_scene import EnvScene
from .layers import env_name, unwrap
from .spaces import make_agent_spec

_SCENE_FIELDS = fields_of("", SCENE)


def with_cost_in_info(result: Any) -> Any:
    """Safety-Gymnasium's six values, which have a cost after the reward, as Gymnasium's five."""
    if isinstance(result, tuple) and len(result) == 6 and isinstance(result[5], Mapping):
        return *result[:2], *result[3:5], {**result[5], "cost": result[2]}
    return result


def is_set(name: str, flag: Any) -> bool:
    """An end flag as one bool. Some environments give one for each of their actors, which must then agree."""
    if flag is None or type(flag) in (bool, np.bool_):
        return bool(flag)
    found = {bool(one) for leaf in leaves_of(flag) for one in to_numpy(leaf).ravel()}
    if len(found) > 1:
        raise Error(
            f"{name} is {flag!r:.80}, so it is unclear whether the episode has ended. Put the environment in a wrapper "
            "that gives one flag, such as any() or all() of these, or record it as a PettingZoo environment."
        )
    return any(found)


def _check_frame(frame: Any, env: Any) -> NDArray[Any]:
    if hasattr(frame, "__array__"):
        frame = to_numpy(frame)
        frame = frame[0] if frame.ndim == 4 and len(frame) == 1 else frame  # A batch of one, as GPU renderers give.
    if not isinstance(frame, np.ndarray) or frame.ndim not in (2, 3):
        found = f"an array of shape {frame.shape}" if isinstance(frame, np.ndarray) else f"{frame!r:.60}"
        raise Error(f"{env_name(env)} cannot give frames: render() returned {found}. Record it without frames.")
    return frame


class Adapter(abc.ABC):
    """Plays one episode at a time. Each method returns whether it goes on, and otherwise has called its `end`.

    While it goes on, `play.acting` has the seats whose actions the next step needs.
    """

    has_agents = True

    @abc.abstractmethod
    def start(self, play: Play) -> bool:
        """Reset the environment with the episode's seed and options."""

    @abc.abstractmethod
    def step(self) -> bool:
        """Send the actions of the acting seats, and log the result."""


class EnvAdapter(Adapter):
    """The base of the `Adapter` for each environment API.

    `start` and `step` call the environment. The `on_*` methods only log what it returned, so `Database.wrap`
    can call them from a loop that the user runs.
    """

    play: Play
    scene: EnvScene | None = None

    def __init__(self, env: Any, max_steps: int | None) -> None:
        self.env = env
        self.max_steps = max_steps

    def start(self, play: Play) -> bool:
        options = {} if play.reset_options is None else {"options": play.reset_options}  # Some take no such argument.
        return self.on_reset(play, self.env.reset(seed=play.seed, **options))

    @abc.abstractmethod
    def on_reset(self, play: Play, result: Any) -> bool:
        """Begin an episode from what `env.reset` returned."""

    def store_visuals(self, is_first: bool = False) -> None:
        """Add the environment's present state to the episode's scene and frames, if it has those."""
        play = self.play
        if self.scene is not None:
            play.log.adders[_SCENE_FIELDS](play, self.scene.row(is_first))
        if play.frames is not None:
            self._store_frame(play.frames)

    def _store_frame(self, frames: FrameSize) -> None:
        """Render the environment, and add the frame to the episode.

        A failure on an episode's first frame is reported as an environment that cannot render, unless it looks like a
        bug in code from outside Gymnasium. That, and any later failure, is raised as it is.
        """
        try:
            frame = self.env.render()
        except Exception as error:
            unwrapped = unwrap(self.env)
            third_party = not type(unwrapped).__module__.startswith("gymnasium.")
            if frames.shape is not None or (third_party and not isinstance(error, NotImplementedError)):
                raise
            cause = str(error) or "it does not implement render()"
            is_mujoco = hasattr(unwrapped, "mujoco_renderer")
            hint = " Without a display, set MUJOCO_GL=egl or MUJOCO_GL=osmesa." if is_mujoco else ""
            raise Error(f"{env_name(self.env)} cannot give frames: {cause}.{hint}") from error
        self.play.add_frame(_check_frame(frame, self.env))

    def old_api_error(self, rule: str) -> Error:
        return Error(f"{env_name(self.env)} follows an old API: {rule}. For old Gym code, use db.writer.")


class SingleAgentAdapter(EnvAdapter):
    """Adapts a `gymnasium.Env`."""

    has_agents = False
    seat: LoggedSeat

    def __init__(self, env: Any, max_steps: int | None) -> None:
        super().__init__(env, max_steps)
        self._spec = make_agent_spec("", env.observation_space, env.action_space)

    def on_reset(self, play: Play, result: Any) -> bool:
        if not isinstance(result, tuple) or len(result) != 2:
            raise self.old_api_error("reset must return (observation, info)")
        self.play, self.seat = play, play.seat(self._spec)
        self.seat.begin(*result)
        play.acting = [self.seat]
        self.store_visuals(is_first=True)
        return True

    def step(self) -> bool:
        return self.on_step(self.env.step(self.seat.action))

    def on_step(self, result: Any) -> bool:
        """Log what `env.step` returned."""
        play = self.play
        try:
            observation, reward, terminated, truncated, info = result if len(result) == 5 else with_cost_in_info(result)
        except ValueError:
            raise self.old_api_error("step must return (observation, reward, terminated, truncated, info)") from None
        if terminated is not False or truncated is not False or play.frames is not None or self.scene is not None:
            try:
                terminated, truncated = is_set("terminated", terminated), is_set("truncated", truncated)
                if play.frames is not None:
                    observation, reward, info = snapshot((observation, reward, info))  # Rendering may change them.
                self.store_visuals()  # They come first, so that no step lacks them.
            except Error as error:
                raise self.seat.error_at_step(error) from None
        self.seat.advance(observation, reward, info)
        play.length = length = play.length + 1
        if terminated or truncated or length == self.max_steps:
            play.terminated, play.truncated = terminated, truncated or length == self.max_steps
            play.end()
            return False
        return True
