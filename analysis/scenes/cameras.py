"""Resolves a `camera=` argument to where the camera is on a step, and what lens it has."""

import numbers
from collections.abc import Mapping
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from ...schema.errors import Error, NotFound, suggest
from ...schema.scenes.geometry import aim_of, center_of_mass
from ...schema.scenes.model import ORBIT, TRACK, Model

Camera: TypeAlias = str | Mapping[str, Any] | None

_ANGLES = ("azimuth", "elevation", "distance")
_TRACKING_ELEVATION = -20.0


class Placed(NamedTuple):
    """`aim` is [..., 3, 3]: the position, the direction of view, and up. The rest are as in the table of cameras."""

    aim: np.ndarray
    fovy: float
    is_orthographic: bool
    sensor: Any = (0, 0)
    intrinsic: Any = (0, 0, 0, 0)


def check_camera(camera: object) -> None:
    """Refuse what is no camera in any scene."""
    if camera is None or isinstance(camera, str):
        return
    if not isinstance(camera, Mapping):
        raise Error(f"camera must be a name, or a dict such as {{'azimuth': 90, 'distance': 3}}, not {camera!r:.80}.")
    for key, value in camera.items():
        if key not in (known := (*_ANGLES, "lookat", "body")):
            raise Error(f"a camera has no {key!r}. {suggest(str(key), known, 'keys')}")
        values = list(value) if key == "lookat" and np.shape(value) == (3,) else [value]
        are_numbers = all(isinstance(one, numbers.Real) and np.isfinite(float(one)) for one in values)
        if key != "body" and not (are_numbers and len(values) == (3 if key == "lookat" else 1)):
            raise Error(
                f"a camera's {key} must be {'three numbers' if key == 'lookat' else 'a number'}, not {value!r:.80}."
            )
    if camera.get("distance", 1) <= 0 or {"lookat", "body"} <= camera.keys():
        raise Error("a camera needs a distance above 0, and looks at either a point, lookat, or a body.")


def camera_names(model: Model) -> list[str]:
    return list(dict.fromkeys([*filter(None, model.camera_names), "track"]))


def camera_row(model: Model, camera: Camera) -> int:
    """Its row in the table of cameras, or `ORBIT` or `TRACK`."""
    row = int(model.fields["view_camera"]) if camera is None else ORBIT
    if isinstance(camera, str) or row == TRACK:
        name = "track" if camera is None else str(camera)
        if name not in camera_names(model):
            raise NotFound(f"the scene has no camera {name!r}. {suggest(name, camera_names(model), 'cameras')}")
        row = model.camera_names.index(name) if name in model.camera_names else TRACK
    return row


def place_camera(model: Model, poses: np.ndarray, camera: Camera) -> Placed:
    """The camera for poses [..., bodies, 7]. What a dict leaves out is as in the environment's own free camera."""
    fields, row = model.fields, camera_row(model, camera)
    if row >= 0:
        lens = (fields[f"camera_{name}"][row] for name in Placed._fields[1:])
        return Placed(aim_of(fields, poses, "camera", row), *lens)
    given = camera if isinstance(camera, Mapping) else {}
    azimuth, elevation, distance, *lookat = fields["view_orbit"].tolist()
    if row == TRACK or "body" in given:
        elevation, distance = _TRACKING_ELEVATION, float(fields["track_distance"])
    if "body" in given:
        if (body := given["body"]) not in model.body_names:
            raise NotFound(
                f"the scene has no body {body!r}. {suggest(str(body), filter(None, model.body_names), 'bodies')}"
            )
        target = poses[..., model.body_names.index(body), :3]
    elif row == TRACK:
        target = center_of_mass(fields, poses, int(fields["track_body"]))
    else:
        target = np.broadcast_to(np.array(given.get("lookat", lookat), float), (*poses.shape[:-2], 3))
    turn, tilt = np.radians([given.get("azimuth", azimuth), given.get("elevation", elevation)])
    level = np.array([np.cos(turn), np.sin(turn), 0])
    forward, up = (np.cos(angle) * level + [0, 0, np.sin(angle)] for angle in (tilt, tilt + np.pi / 2))
    aim = np.stack(np.broadcast_arrays(target - given.get("distance", distance) * forward, forward, up), -2)
    return Placed(aim, float(fields["view_fovy"]), bool(fields["view_is_orthographic"]))
