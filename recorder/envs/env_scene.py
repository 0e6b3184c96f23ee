"""Finds the MuJoCo model, data and camera of a plain environment, and captures its scene."""

import copy
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from ...schema.errors import Error
from ..scenes.capture import Capture, Models, Row, View, default_view
from .layers import comes_from, env_name, unwrap

# Gymnasium-Robotics keeps the environment that has the model under one of these names.
_INNER_ENVS = ("ant_env", "point_env", "robot_env", "single_agent_env")


def _owner(env: Any) -> Any:
    core = unwrap(env)
    return next((unwrap(vars(core)[name]) for name in _INNER_ENVS if name in getattr(core, "__dict__", ())), core)


def _physics(owner: Any) -> tuple[Any, Any] | None:
    """The `MjModel` and the `MjData`. dm_control wraps its own."""
    if (mujoco := sys.modules.get("mujoco")) is None:
        return None
    holder = owner.physics if comes_from(owner, "shimmy") and hasattr(owner, "physics") else owner
    model, data = (getattr(found := getattr(holder, name, None), "ptr", found) for name in ("model", "data"))
    return (model, data) if isinstance(model, mujoco.MjModel) and isinstance(data, mujoco.MjData) else None


def has_physics(env: Any) -> bool:
    return _physics(_owner(env)) is not None


def no_scene_error(env: Any) -> Error:
    return Error(
        f"{env_name(env)} shows no MuJoCo model, so it has no scene to record. Leave scene out, and give its "
        "episodes one afterwards with db.add_scene."
    )


def _view_of(owner: Any, model: Any, data: Any) -> View:
    """The camera that `render()` would have, if it were first called now."""
    if (renderer := getattr(owner, "mujoco_renderer", None)) is None:
        options = getattr(owner, "render_kwargs", None) or {}  # Shimmy's, with dm_control's defaults.
        view = default_view(model, (options.get("width", 320), options.get("height", 240)))
        camera = options.get("camera_id", -1)
        return view._replace(camera=model.camera(camera).id if isinstance(camera, str) else camera)
    given, places = renderer.default_cam_config or {}, np.sort(data.geom_xpos, axis=0)
    lookat = given["lookat"] if "lookat" in given else (places[len(places) // 2] + places[(len(places) - 1) // 2]) / 2
    orbit = given.get("azimuth", 90), given.get("elevation", -45), given.get("distance", model.stat.extent), *lookat
    return View(renderer.camera_id, orbit, (renderer.width or 480, renderer.height or 480))


class _GoalPlacer:
    """Fetch and the Hand place their goal only as they render, which changes their physics. So a twin does it."""

    def __init__(self, env: Any) -> None:
        self._env, self._mujoco, self._twin = env, sys.modules["mujoco"], object.__new__(type(env))
        self._model = copy.copy(env.model)
        self._model.opt.disableflags |= self._mujoco.mjtDisableBit.mjDSBL_CONSTRAINT
        self.data = self._mujoco.MjData(self._model)

    def place(self) -> None:
        env = self._env
        for name in ("body_pos", "body_quat", "site_pos"):
            getattr(self._model, name)[:] = getattr(env.model, name)
        for name in ("qpos", "mocap_pos", "mocap_quat"):
            getattr(self.data, name)[:] = getattr(env.data, name)
        self._mujoco.mj_kinematics(self._model, self.data)
        vars(self._twin).update(vars(env), model=self._model, data=self.data, mujoco_renderer=None)
        self._twin._render_callback()


def rendering_changes_physics(env: Any) -> bool:
    return comes_from(owner := _owner(env), "gymnasium_robotics") and hasattr(owner, "_render_callback")


class EnvScene:
    """One environment's scene. If that cannot be read, `on_failure` is told once, and later rows are None."""

    def __init__(self, env: Any, models: Models, on_failure: Callable[[Exception], None]) -> None:
        self._env, self._on_failure = env, on_failure
        self._capture: Capture | None = Capture(models)
        self._goal: _GoalPlacer | None = None

    def row(self, is_first: bool = False) -> Row | None:
        """`is_first` says that the environment was just reset."""
        if (capture := self._capture) is None:
            return None
        try:
            if is_first or not capture.first:
                self._begin(capture)
            elif self._goal is not None:
                self._goal.place()
            return capture.row()
        except Exception as error:
            self._on_failure(error)
            self._capture = None
            return None

    def _begin(self, capture: Capture) -> None:
        owner = _owner(self._env)
        if (physics := _physics(owner)) is None:
            raise no_scene_error(self._env)
        model, data = physics
        if self._goal is not None or rendering_changes_physics(owner):
            self._goal = self._goal or _GoalPlacer(owner)
            self._goal.place()
            data = self._goal.data
        capture.begin(model, data, _view_of(owner, model, data))
