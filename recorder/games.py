"""One environment playing one episode after another. A subclass adapts each kind of environment."""

from typing import Any

import numpy as np

from ..schema.draft import Draft
from ..schema.errors import Error
from ..schema.values import to_numpy
from .environments import env_name
from .seat import Role, Seat
from .spaces import action_check, form_of


def role_for(agent: str, observation_space: Any, action_space: Any) -> Role:
    return Role(agent, action_space, action_check(action_space), (form_of(observation_space), form_of(action_space)))


def checked_frame(picture: Any, env: Any) -> np.ndarray:
    if not hasattr(picture, "__array__") or (picture := to_numpy(picture)).ndim not in (2, 3):
        found = f"an array of shape {picture.shape}" if isinstance(picture, np.ndarray) else f"{picture!r:.60}"
        raise Error(f"{env_name(env)} cannot give frames: render() returned {found}. Record it without frames.")
    return picture


class Game:
    """After `start`, and after each `step` that returns True, `waiting` holds the seats that must decide."""

    def __init__(self, env: Any, max_steps: int | None) -> None:
        self.env = env
        self.max_steps = max_steps
        self.draft: Draft | None = None
        self.waiting: list[Seat] = []
        self.filming = False

    def start(self, draft: Draft, filming: bool) -> None:
        self.draft, self.filming = draft, filming
        self.reset(draft)
        if filming:
            self.film(draft)

    def reset(self, draft: Draft) -> None:
        raise NotImplementedError

    def step(self) -> bool:
        """Send the waiting seats' actions and store the result. Returns whether the episode goes on."""
        raise NotImplementedError

    def film(self, draft: Draft) -> None:
        try:
            picture = self.env.render()
        except Exception as error:
            own_fault = not type(getattr(self.env, "unwrapped", self.env)).__module__.startswith("gymnasium.")
            if draft.frames is not None or (own_fault and not isinstance(error, NotImplementedError)):
                raise
            cause = str(error) or "it does not implement render()"
            cure = " Without a display, set MUJOCO_GL=egl or MUJOCO_GL=osmesa." * hasattr(
                self.env.unwrapped, "mujoco_renderer"
            )
            raise Error(f"{env_name(self.env)} cannot give frames: {cause}.{cure}") from error
        draft.frame(checked_frame(picture, self.env))


class SingleAgentGame(Game):
    def __init__(self, env: Any, max_steps: int | None) -> None:
        super().__init__(env, max_steps)
        self._role = role_for("", env.observation_space, env.action_space)

    def reset(self, draft: Draft) -> None:
        result = self.env.reset(seed=draft.seed)
        if not isinstance(result, tuple) or len(result) != 2:
            raise _old_api(self.env, "reset must return (observation, info)")
        seat = Seat(self._role, draft)
        seat.begin(*result)
        self.waiting = [seat]

    def step(self) -> bool:
        seat = self.waiting[0]
        draft = seat.draft
        result = self.env.step(seat.action)
        if len(result) != 5:
            raise _old_api(self.env, "step must return (observation, reward, terminated, truncated, info)")
        observation, reward, terminated, truncated, info = result
        try:
            seat.advance(observation, reward, info)
            if self.filming:
                self.film(draft)
        except Error as error:
            raise seat.located(error) from None
        draft.length += 1
        if terminated or truncated or draft.length == self.max_steps:
            seat.track.terminated = bool(terminated)
            seat.track.truncated = bool(truncated) or draft.length == self.max_steps
            draft.ended = True
        return not draft.ended


def _old_api(env: Any, rule: str) -> Error:
    return Error(f"{env_name(env)} does not follow Gymnasium's API: {rule}. For old Gym code, use db.writer.")
