"""An episode's scene for the player's 3D view: tiles of consecutive rows, and the assets that they name."""

import itertools
from collections.abc import Sequence
from typing import Any, TypedDict

import numpy as np
from PIL import Image

from ....schema.episode import Episode
from ....schema.errors import NotFound
from ....schema.scenes.geometry import aim_of
from ....schema.scenes.model import ASSETS, MOUNTS, ORBIT, TRACK, Asset, Model
from ....schema.scenes.stored import SceneRow, read_scene
from ...scenes.cameras import Camera, camera_names, camera_row, place_camera
from .encoding import PackedArray, key_of, pack_array

TILE_ROWS = 128
_MAX_TEXTURE_SIDE = 2048  # The most that every WebGL 2 takes.


class SceneTile(TypedDict):
    """A look is all of a row but its poses: the model's fields, names and cameras, and the keys of its assets."""

    looks: list[dict[str, Any] | None]  # For each row, what differs from the look before. None if the row is absent.
    motion: PackedArray  # For each row that is there: the bodies' poses, and the aims of the cameras and the lights.


def scene_tile(episode: Episode, index: int) -> SceneTile:
    rows = read_scene(episode, index * TILE_ROWS, (index + 1) * TILE_ROWS) if index * TILE_ROWS <= len(episode) else []
    looks: list[dict[str, Any] | None] = []
    motion, before = [np.zeros(0)], dict[str, Any]()
    for _, group in itertools.groupby(rows, lambda row: row and _rig(row.model)):
        alike = list(group)
        if not (there := [row for row in alike if row]):
            looks += [None] * len(alike)
            continue
        shared, numbers = _placed(there)
        motion.append(numbers.ravel())
        for row in there:
            look = shared | row.model.fields
            changed = (name for name, value in look.items() if not _is_same(value, before.get(name)))
            looks.append({name: _plain(look[name]) for name in changed})
            before = look
    return {"looks": looks, "motion": pack_array(np.concatenate(motion).astype(np.float32))}


def _rig(model: Model) -> tuple[object, ...]:
    """Rows of which this is equal have their cameras and lights placed in one call."""
    others = (value for name, value in model.fields.items() if not name.startswith(("shape", "material")))
    return model.key, *(value.tobytes() for value in others)


def _is_same(value: Any, other: Any) -> bool:
    return value is other or bool(np.array_equal(value, other) if isinstance(value, np.ndarray) else value == other)


def _plain(value: Any) -> Any:
    if not isinstance(value, np.ndarray):
        return value
    return (value.astype(float).round(7) if value.dtype.kind == "f" else value).tolist()


def _placed(rows: Sequence[SceneRow]) -> tuple[dict[str, Any], np.ndarray]:
    """What a look has besides the fields, and the motion [rows, numbers]. The first camera is the environment's."""
    model, poses = rows[0].model, np.stack([row.poses for row in rows])
    finite, names = np.nan_to_num(poses, posinf=0, neginf=0), [None, *camera_names(model)]
    aims = [place_camera(model, finite, name).aim for name in names]
    aims += [aim_of(model.fields, finite, "light", light) for light in range(len(model.fields["light_aim"]))]
    shared = {
        "bodies": model.body_names,
        "cameras": [{"name": name, "follows": _followed(model, name), **_lens(model, name)} for name in names],
        "firstCamera": names.index(_first_camera(model)),
        "freeLens": _lens(model, {}),
        "assets": _asset_keys(model),
        "leftOut": model.left_out,
    }
    return shared, np.concatenate([part.reshape(len(rows), -1) for part in (poses, *aims)], axis=1)


def _first_camera(model: Model) -> str | None:
    """A robot soon walks out of a free camera's picture. So one of the model's that goes after it is preferred."""
    mounts = zip(model.camera_names, model.fields["camera_mount"].tolist(), strict=True)
    following = (name for name, mount in mounts if name and MOUNTS[mount] == "follows_center")
    return next(following, None) if camera_row(model, None) == ORBIT else None


def _followed(model: Model, camera: Camera) -> str:
    """The name of the body that a camera goes after, or nothing."""
    row, fields = camera_row(model, camera), model.fields
    follows = row >= 0 and MOUNTS[fields["camera_mount"][row]].startswith("follows")
    body = fields["camera_body"][row] if follows else fields["track_body"] if row == TRACK else -1
    return [*model.body_names, ""][int(body)]


def _lens(model: Model, camera: Camera) -> dict[str, Any]:
    """`window` is the picture's left, right, top and bottom, in metres at a distance of one."""
    _, fovy, is_orthographic, sensor, intrinsic = place_camera(model, np.zeros((len(model.body_names), 7)), camera)
    width, height = model.fields["view_size"].tolist()
    half = np.array([width / height, 1]) * (fovy / 2 if is_orthographic else np.tan(np.radians(fovy) / 2))
    x, y = 0, 0
    if sensor[1] and all(intrinsic[:2]):
        half, (x, y) = sensor / intrinsic[:2] / 2, intrinsic[2:] / intrinsic[:2]
    window = np.array([x - half[0], x + half[0], half[1] - y, -half[1] - y])
    return {"window": window.tolist(), "isOrthographic": bool(is_orthographic)}


def _asset_keys(model: Model) -> dict[str, str]:
    return {kind: key_of(kind, key) for kind, key in zip(ASSETS, model.asset_keys, strict=False) if key}


def scene_asset(episode: Episode, row: int, key: str) -> list[dict[str, Any]]:
    """The items of the asset that a row's look names by this key. Equal keys are equal assets, in any run."""
    for found in filter(None, read_scene(episode, row, row + 1) if row <= len(episode) else ()):
        for kind in (kind for kind, own in _asset_keys(found.model).items() if own == key):
            return [_texture(item) if kind == "textures" else _arrays(item) for item in getattr(found.model, kind)]
    raise NotFound("this episode has no such asset in its scene.")


def _arrays(item: Asset) -> dict[str, Any]:
    packed = {
        name: pack_array(array.astype(np.float32 if array.dtype.kind == "f" else np.int32))
        for name, array in item.items()
    }
    return packed | ({"grid": item["heights"].shape} if "heights" in item else {})


def _texture(texture: Asset) -> dict[str, Any]:
    """Its pixels are RGBA, with the faces below each other."""
    pixels, kind = texture["pixels"], int(texture["kind"])
    faces = [Image.fromarray(face) for face in np.split(pixels, len(pixels) // pixels.shape[1] if kind else 1)]
    width, height = (min(side, _MAX_TEXTURE_SIDE) for side in faces[0].size)
    rgba = np.concatenate([np.asarray(face.resize((width, height)).convert("RGBA")) for face in faces])
    size = {"width": width, "height": height}
    return {"kind": kind, "isSrgb": bool(texture["is_srgb"]), **size, "pixels": pack_array(rgba.view("<u4"))}
