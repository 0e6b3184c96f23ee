"""`draw`: a picture of a stored scene.

MuJoCo draws in a process of its own. OpenGL's back end can be chosen only once in a process, and a second context
would spoil the pictures of an environment that the user has open.
"""

import atexit
import contextlib
import functools
import importlib.util
import os
import pickle
import subprocess
import sys
import tempfile
import threading
from typing import Any

import numpy as np

from ...schema.arguments import whole_number
from ...schema.episode import Episode
from ...schema.errors import Error, NotFound, missing_extra, warn
from ...schema.scenes.model import MAX_SIDE, Model
from ...schema.scenes.stored import SceneRow, read_scene
from .cameras import Camera, check_camera, place_camera

_locks: dict[int, threading.Lock] = {}  # By process id, since a forked child may inherit one that is held.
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
    model, poses = row.model, np.nan_to_num(row.poses, nan=0, posinf=0, neginf=0)
    if not np.isfinite(row.poses).all():
        warn("some bodies have no finite pose, as when a simulation diverges. They are drawn at the origin.")
    shot = poses, place_camera(model, poses, camera), size, bool(shadows)
    without_assets = model._replace(meshes=[], textures=[{}] * len(model.textures), terrains=[])
    with _locks.setdefault(os.getpid(), threading.Lock()):
        process = _process(os.getpid())
        try:  # The assets are sent only if the process lacks them.
            picture = _ask(process, without_assets, False, *shot)
            picture = _ask(process, model, True, *shot) if picture is None else picture
        except BaseException as error:  # After Ctrl-C, its answer would be taken for the next picture's.
            _stop(process, os.getpid())
            _process.cache_clear()
            if isinstance(error, EOFError | OSError):
                raise Error(
                    f"MuJoCo stopped while it drew a picture of {size[0]} x {size[1]}. Try a smaller size."
                ) from None
            raise
    if isinstance(picture, str):
        raise Error(f"MuJoCo cannot draw this scene: {picture}")
    return picture


def _ask(process: "subprocess.Popen[bytes]", *arguments: Any) -> Any:
    assert process.stdin is not None and process.stdout is not None
    pickle.dump(arguments, process.stdin)
    process.stdin.flush()
    return pickle.load(process.stdout)


def _stop(process: "subprocess.Popen[bytes]", owner: int) -> None:
    if owner == os.getpid():
        with contextlib.suppress(OSError), process:
            process.kill()


@functools.cache
def _process(owner: int) -> "subprocess.Popen[bytes]":
    """A process in which OpenGL works. `owner` is this process's id, so that a forked child starts its own."""
    if importlib.util.find_spec("mujoco") is None:
        raise missing_extra("drawing a scene", "mujoco")
    chosen, causes = os.environ.get("MUJOCO_GL", ""), []
    for name in [chosen] if chosen or sys.platform != "linux" else ["egl", "osmesa", "glfw"]:
        settings = {"MUJOCO_GL": name, "PYOPENGL_PLATFORM": name if name in ("egl", "osmesa") else ""}
        settings["PYTHONPATH"] = os.pathsep.join(map(str, sys.path))
        command = [sys.executable, "-m", f"{__package__}.mujoco_stage"]
        with tempfile.TemporaryFile("w+", errors="replace") as log:
            pipes: Any = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": log}
            process: subprocess.Popen[bytes] = subprocess.Popen(command, env=os.environ | settings, **pipes)
            with contextlib.suppress(EOFError, OSError):
                _ask(process)
                atexit.register(_stop, process, owner)
                return process
            _stop(process, owner)
            log.seek(0)
            lines = [line.strip() for line in log if "error" in line.lower()]
        causes.append(f"{name or 'the default'}: {(lines or ['it crashed'])[-1]:.200}")
    cure = "Unset MUJOCO_GL, to let rollbook choose." if chosen else _WHAT_TO_INSTALL
    raise Error(f"a scene cannot be drawn, since OpenGL does not start ({'; '.join(causes)}). {cure}")
