"""`draw`: a picture of a stored scene.

MuJoCo draws in a process of its own. OpenGL's back end can be chosen only once in a process, and a second context
would spoil the pictures of an environment that the user has open.
"""

import functools
import importlib.util
import os
import sys
from concurrent.futures import BrokenExecutor, Executor
from typing import Any

import numpy as np

from ...schema.arguments import whole_number
from ...schema.episode import Episode
from ...schema.errors import Error, NotFound, missing_extra, warn
from ...schema.scenes.model import MAX_SIDE, Model
from ...schema.scenes.stored import SceneRow, read_scene
from .cameras import Camera, check_camera, place_camera

_IDLE_SECONDS = 60
_WHAT_TO_INSTALL = "On Linux, install OSMesa: apt install libosmesa6. Windows needs a desktop session."


def draw(
    episode: Episode, t: int, *, camera: Camera = None, size: tuple[int, int] | None = None, shadows: bool = True
) -> np.ndarray:
    """Draw an episode's scene as it was at `observation[t]`, as uint8 [height, width, 3]. It needs the extra `mujoco`.

    Args:
        t: From 0 to the episode's length, which is the final state. Below 0 it counts back from there.
        camera: The name of one of the model's cameras, "track" to follow the robot, or a dict of `azimuth` and
            `elevation` in degrees, `distance`, and `lookat` or `body`. By default it is the environment's own.
        size: (width, height), by default that of the environment's own pictures.
        shadows: False also leaves out reflections and smoothed edges, and is several times as fast without a GPU.
    """
    if not isinstance(episode, Episode):
        raise Error(f"draw takes one episode, such as run[0], not {episode!r:.80}.")
    check_camera(camera)
    rows = len(episode._with_agent(None)) + 1
    t = whole_number("t", t, -rows, rows - 1) % rows
    if (row := read_scene(episode, t, t + 1)[0]) is None:
        raise NotFound(
            f"{episode._title()} has no scene at t={t}. A simulator that resets itself overwrites the final one."
        )
    warn_of_left_out(row.model)
    return draw_row(row, camera, size_of(row.model, size), shadows)


def size_of(model: Model, size: tuple[int, int] | None) -> tuple[int, int]:
    if size is not None and np.shape(size) != (2,):
        raise Error(f"size must be (width, height) in pixels, not {size!r:.80}.")
    sides = model.fields["view_size"].tolist() if size is None else size
    width, height = (whole_number("each side of size", side, 1, MAX_SIDE) for side in sides)
    return width, height


def warn_of_left_out(model: Model) -> None:
    if model.left_out:
        warn(f"the simulator's {' and '.join(model.left_out)} are not drawn, since a scene holds only rigid shapes.")


def draw_row(row: SceneRow, camera: Camera, size: tuple[int, int], shadows: bool) -> np.ndarray:
    model, process = row.model, _process(os.getpid())
    shot = np.nan_to_num(row.poses), place_camera(model, np.nan_to_num(row.poses), camera), size, bool(shadows)
    try:  # The assets are sent only if the process lacks them.
        picture = process.submit(
            _call, "draw", model._replace(meshes=[], textures=[{}] * len(model.textures), terrains=[]), False, *shot
        ).result()
        return process.submit(_call, "draw", model, True, *shot).result() if picture is None else picture
    except BrokenExecutor:
        _process.cache_clear()
        raise Error(f"MuJoCo stopped while it drew a picture of {size[0]} x {size[1]}. Try a smaller size.") from None


def _call(name: str, *arguments: Any) -> Any:
    from . import mujoco_stage

    return getattr(mujoco_stage, name)(*arguments)


@functools.cache
def _process(owner: int) -> Executor:
    """A process in which OpenGL works. `owner` is this process's id, so that a forked child starts its own."""
    from loky import ProcessPoolExecutor

    if importlib.util.find_spec("mujoco") is None:
        raise missing_extra("drawing a scene", "mujoco")
    chosen, causes = os.environ.get("MUJOCO_GL"), []
    for name in [chosen] if chosen or sys.platform != "linux" else ["egl", "osmesa", "glfw"]:
        settings = {"MUJOCO_GL": name or "", "PYOPENGL_PLATFORM": name if name in ("egl", "osmesa") else ""}
        settings["LOKY_MAX_MEMORY_LEAK_SIZE"] = "1e18"  # Textures and meshes are no leak.
        process: Executor = ProcessPoolExecutor(1, timeout=_IDLE_SECONDS, env=settings)
        try:
            process.submit(_call, "check_opengl").result()
            return process
        except Exception as error:
            causes.append(f"{name or 'the default'}: {(str(error).splitlines() or [type(error).__name__])[0]}")
            process.shutdown()
    cure = "Unset MUJOCO_GL, to let rollbook choose." if chosen else _WHAT_TO_INSTALL
    raise Error(f"a scene cannot be drawn, since OpenGL does not start ({'; '.join(causes)}). {cure}")
