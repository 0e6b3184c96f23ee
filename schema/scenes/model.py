"""A scene's model: its fields, and the checks that it passes before any native code reads it."""

from collections.abc import Mapping
from typing import Any, NamedTuple, TypeAlias

import numpy as np

SHAPE_KINDS = ("plane", "terrain", "sphere", "capsule", "ellipsoid", "cylinder", "box", "mesh")
# How a camera or a light moves: with its body, or after the position of its body or of that body's centre of mass, or
# with its body while it looks at the position of its target or at that target's centre of mass.
MOUNTS = ("fixed", "follows", "follows_center", "aims", "aims_center")
TEXTURE_KINDS = ("flat", "cube", "sky")
ASSETS = ("meshes", "textures", "terrains")
ORBIT, TRACK = -1, -2  # The values of `view_camera` that are no row of the table of cameras.
# From this version of MuJoCo on, a finite plane's texture starts at its corner. Before, it was centred.
TILES_FROM_CORNER = 3_012_000

MAX_BYTES = 1 << 30  # Of one file of assets, once it is read.
MAX_SIDE = 8192  # Of a picture.
_MAX_ROWS = {"body": 50_000, "shape": 50_000, "material": 1000, "camera": 1000, "light": 100}
_MAX_TEXTURES, _MAX_TEXTURE_SIDE, _MAX_TERRAIN_SIDE = 1000, 16384, 4096

Fields: TypeAlias = dict[str, np.ndarray]
Asset: TypeAlias = dict[str, np.ndarray]


class Rule(NamedTuple):
    """A field. Its name starts with its table's, such as "shape", unless it is one value for the whole scene.

    A field of integers is below `stop`, which is a number or a table's name, and at least `start`.
    `mujoco` is the attribute of an `MjModel` that has the same values.
    """

    shape: tuple[int, ...] = ()
    mujoco: str | None = None
    stop: int | str | None = None
    start: int = 0


def _mounted(table: str) -> dict[str, Rule]:
    return {
        f"{table}_mount": Rule(stop=len(MOUNTS)),
        f"{table}_body": Rule(stop="body", start=-1),
        f"{table}_target": Rule(stop="body", start=-1),
        f"{table}_aim": Rule((3, 3)),
    }


FIELDS: dict[str, Rule] = {
    "body_parent": Rule(stop="body", start=-1),
    "body_mass": Rule(),
    "body_center": Rule((3,)),
    "shape_kind": Rule(stop=len(SHAPE_KINDS)),
    "shape_body": Rule(stop="body", start=-1),
    "shape_pose": Rule((7,)),
    "shape_size": Rule((3,)),
    "shape_color": Rule((4,)),
    "shape_material": Rule(stop="material", start=-1),
    "shape_asset": Rule(stop=2**31, start=-1),
    "shape_is_marker": Rule(stop=2),
    "material_color": Rule((4,), "mat_rgba"),
    "material_texture": Rule(stop="textures", start=-1),
    "material_repeat": Rule((2,), "mat_texrepeat"),
    "material_repeats_per_metre": Rule((), "mat_texuniform", 2),
    **{f"material_{name}": Rule((), f"mat_{name}") for name in ("emission", "specular", "shininess", "reflectance")},
    **_mounted("camera"),
    "camera_fovy": Rule((), "cam_fovy"),
    "camera_is_orthographic": Rule(stop=2),
    "camera_sensor": Rule((2,), "cam_sensorsize"),
    "camera_intrinsic": Rule((4,), "cam_intrinsic"),
    **_mounted("light"),
    "light_is_on": Rule((), "light_active", 2),
    "light_is_directional": Rule(stop=2),
    "light_casts_shadow": Rule((), "light_castshadow", 2),
    **{f"light_{name}": Rule((3,), f"light_{name}") for name in ("ambient", "diffuse", "specular", "attenuation")},
    **{f"light_{name}": Rule((), f"light_{name}") for name in ("cutoff", "exponent")},
    "headlight_is_on": Rule((), "vis.headlight.active", 2),
    **{f"headlight_{name}": Rule((3,), f"vis.headlight.{name}") for name in ("ambient", "diffuse", "specular")},
    "view_camera": Rule(stop="camera", start=TRACK),
    "view_orbit": Rule((6,)),
    "view_size": Rule((2,), stop=MAX_SIDE + 1, start=1),
    "view_fovy": Rule((), "vis.global_.fovy"),
    "view_is_orthographic": Rule((), "vis.global_.orthographic", 2),
    "track_body": Rule(stop="body", start=-1),
    "track_distance": Rule(),
    "tiles_from_corner": Rule(stop=2),
    "extent": Rule((), "stat.extent"),
    "center": Rule((3,), "stat.center"),
    "near": Rule((), "vis.map.znear"),
    "far": Rule((), "vis.map.zfar"),
    "haze": Rule((), "vis.map.haze"),
    "haze_color": Rule((4,), "vis.rgba.haze"),
    "shadow_clip": Rule((), "vis.map.shadowclip"),
    "shadow_scale": Rule((), "vis.map.shadowscale"),
    "shadow_pixels": Rule((), "vis.quality.shadowsize", 16385),
    "samples": Rule((), "vis.quality.offsamples", 65),
    **{name: Rule((), f"vis.quality.num{name}", 257, 1) for name in ("slices", "stacks", "quads")},
}


class Model(NamedTuple):
    """All of a scene but its poses. Models with equal `key` differ only in their `fields`."""

    key: str
    fields: Fields
    body_names: list[str]
    camera_names: list[str]
    left_out: list[str]  # What the simulator draws, and the scene lacks.
    meshes: list[Asset]
    textures: list[Asset]
    terrains: list[Asset]
    asset_keys: tuple[str, ...] = ()  # Once it is stored: the key of each of `ASSETS`, or "" if it has none.


def check_model(model: Model) -> None:
    """Raise ValueError, TypeError or LookupError unless every size and index is valid."""
    counts = {"body": len(model.body_names), "camera": len(model.camera_names), "textures": len(model.textures)}
    counts |= {
        name.partition("_")[0]: len(model.fields[name]) for name in ("shape_kind", "material_color", "light_aim")
    }
    for table, most in {**_MAX_ROWS, "textures": _MAX_TEXTURES}.items():
        if counts[table] > most:
            raise ValueError(f"its table {table!r} has {counts[table]:,} rows, and the limit is {most:,}")
    if not all(isinstance(name, str) for name in (*model.body_names, *model.camera_names, *model.left_out)):
        raise ValueError("its names are not text")
    for name, rule in FIELDS.items():
        rows = (counts[table],) if (table := name.partition("_")[0]) in _MAX_ROWS else ()
        stop = counts[rule.stop] if isinstance(rule.stop, str) else rule.stop
        _check(name, model.fields[name], (*rows, *rule.shape), stop, rule.start)
    if not (model.fields["extent"] > 0 and 0 < model.fields["near"] < model.fields["far"]):
        raise ValueError("its extent, near or far is out of range")
    if (model.fields["body_parent"] >= np.arange(counts["body"])).any():
        raise ValueError("a body comes before its parent")
    for kind, assets in (("mesh", model.meshes), ("terrain", model.terrains)):
        used = model.fields["shape_asset"][model.fields["shape_kind"] == SHAPE_KINDS.index(kind)]
        _check("shape_asset", used, used.shape, len(assets))


def check_assets(kind: str, assets: list[Asset]) -> None:
    """As `check_model`, for the items of one of `ASSETS`."""
    for asset in assets:
        {"meshes": _check_mesh, "textures": _check_texture, "terrains": _check_terrain}[kind](asset)


def _check_mesh(mesh: Mapping[str, Any]) -> None:
    for name, width in {"vertices": 3, "normals": 3, **({"uvs": 2} if "uvs" in mesh else {})}.items():
        _check(name, mesh[name], (len(mesh[name]), width))
        _check(f"face_{name}", mesh[f"face_{name}"], (max(1, len(mesh["face_vertices"])), 3), len(mesh[name]))


def _check_texture(texture: Mapping[str, Any]) -> None:
    _check("kind", texture["kind"], (), len(TEXTURE_KINDS))
    _check("is_srgb", texture["is_srgb"], (), 2)
    height, width, channels = texture["pixels"].shape
    is_flat = TEXTURE_KINDS[texture["kind"]] == "flat"
    fits = 0 < height <= _MAX_TEXTURE_SIDE if is_flat else height in (width, 6 * width)
    if not (fits and 0 < width <= _MAX_TEXTURE_SIDE and channels in (3, 4) and texture["pixels"].dtype == np.uint8):
        raise ValueError(f"a texture has {texture['pixels'].dtype} pixels of shape {(height, width, channels)}")


def _check_terrain(terrain: Mapping[str, Any]) -> None:
    _check("size", terrain["size"], (4,))
    rows, columns = np.clip(terrain["heights"].shape, 2, _MAX_TERRAIN_SIDE).tolist()
    _check("heights", terrain["heights"], (rows, columns))


def _check(name: str, value: Any, shape: tuple[int, ...], stop: int | None = None, start: int = 0) -> None:
    array = np.asarray(value)
    if array.shape != shape or array.dtype.kind != ("f" if stop is None else "i"):
        raise ValueError(f"its {name} is {array.dtype} of shape {array.shape}, where {shape} is due")
    if not (np.isfinite(array) if stop is None else (start <= array) & (array < stop)).all():
        raise ValueError(f"its {name} is out of range")
