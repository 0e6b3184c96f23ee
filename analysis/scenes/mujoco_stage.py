"""The process in which MuJoCo draws. Every shape stands in the world body of a new model, and is moved by hand."""

import operator
import os
import pickle
import signal
import sys
from typing import Any

import mujoco
import numpy as np

from ...schema.scenes.geometry import aim_of, matrices, shape_poses
from ...schema.scenes.model import FIELDS, SHAPE_KINDS, TILES_FROM_CORNER, Model
from .cameras import Placed

_MAX_STAGES = 8
_MESH, _TERRAIN = SHAPE_KINDS.index("mesh"), SHAPE_KINDS.index("terrain")
# What MuJoCo compiles, or puts in its context, cannot change afterwards.
_FIXED = (
    "shape_kind",
    "shape_asset",
    "shape_is_marker",
    "light_is_directional",
    "extent",
    "material_texture",
    "material_repeat",
)
_SETTINGS = {name: rule.mujoco for name, rule in FIELDS.items() if rule.mujoco and not name.startswith("camera")}

_stages: dict[tuple[Any, ...], "_Stage"] = {}  # The most recently used comes last.


def serve() -> None:
    """Answer each pickled request for `draw` with its result or its error's text, until the input ends."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # Native code may print.
    context = mujoco.GLContext(1, 1)  # Pictures go to a buffer of MuJoCo's own.
    context.make_current()
    mujoco.MjrContext(mujoco.MjModel.from_xml_string("<mujoco/>"), mujoco.mjtFontScale.mjFONTSCALE_50).free()
    while True:
        request = pickle.load(sys.stdin.buffer)
        try:
            answer = request and draw(*request)
        except (ValueError, mujoco.FatalError) as error:
            answer = str(error)
        pickle.dump(answer, answers)
        answers.flush()


def draw(
    model: Model, has_assets: bool, poses: np.ndarray, camera: Placed, size: tuple[int, int], shadows: bool
) -> np.ndarray | None:
    """The picture, or None if the model's assets are needed and were left out."""
    fields = model.fields
    planes = fields["shape_kind"] == 0
    fixed = [*(fields[name] for name in _FIXED), fields["shape_size"][planes], fields["shape_material"][planes]]
    key = model.key, size, shadows, *(one.tobytes() for one in fixed)
    if key not in _stages and not has_assets:
        return None
    model = _with_tiles_in_place(model)
    _stages[key] = stage = _stages.pop(key, None) or _Stage(model, size, shadows)
    if len(_stages) > _MAX_STAGES:
        del _stages[next(iter(_stages))]
    return stage.draw(model, poses, camera)


def _with_tiles_in_place(scene: Model) -> Model:
    """Give each finite plane a shifted texture, if this MuJoCo would lay its tiles elsewhere than the scene's did."""
    fields, textures = dict(scene.fields), list(scene.textures)
    change = int(fields["tiles_from_corner"]) - (mujoco.mj_version() >= TILES_FROM_CORNER)
    is_plane = (fields["shape_kind"] == 0) & (fields["shape_size"][:, :2] > 0).all(axis=1)
    for shape in np.flatnonzero(is_plane & (fields["shape_material"] >= 0)) if change else ():
        material, materials = fields["shape_material"][shape], [name for name in fields if name.startswith("material_")]
        if (texture := fields["material_texture"][material]) < 0:
            continue
        repeats = fields["material_repeat"][material]
        repeats = repeats * (fields["shape_size"][shape, :2] if fields["material_repeats_per_metre"][material] else 1)
        fields |= {name: np.concatenate([fields[name], fields[name][[material]]]) for name in materials}
        fields["shape_material"] = np.where(
            np.arange(len(is_plane)) == shape, len(fields["material_color"]) - 1, fields["shape_material"]
        )
        fields["material_texture"][-1] = len(textures)
        if (own := textures[texture]) and not own["kind"]:
            shift = np.rint(change * (0.5 - repeats / 2) % 1 * own["pixels"].shape[1::-1]).astype(int)
            own = own | {"pixels": np.roll(own["pixels"], shift, (1, 0))}
        textures.append(own)
    return scene._replace(fields=fields, textures=textures)


class _Stage:
    def __init__(self, scene: Model, size: tuple[int, int], shadows: bool) -> None:
        self._model = model = _compiled(scene)
        self._data = mujoco.MjData(model)
        self._apply(scene)
        model.vis.global_.offwidth, model.vis.global_.offheight = size
        if not shadows:
            model.vis.quality.offsamples = model.vis.quality.shadowsize = 0
        self._context = mujoco.MjrContext(model, mujoco.mjtFontScale.mjFONTSCALE_50)
        self._scene = mujoco.MjvScene(model, model.ngeom + model.nsite + 1)
        for flag in (mujoco.mjtRndFlag.mjRND_SHADOW, mujoco.mjtRndFlag.mjRND_REFLECTION):
            self._scene.flags[flag] = shadows
        self._area, self._camera = mujoco.MjrRect(0, 0, *size), mujoco.MjvCamera()
        self._camera.type, self._camera.fixedcamid = mujoco.mjtCamera.mjCAMERA_FIXED, 0

    def draw(self, scene: Model, poses: np.ndarray, camera: Placed) -> np.ndarray:
        model, data, fields = self._model, self._data, scene.fields
        self._apply(scene)
        placed = shape_poses(fields, poses)
        for kind, own in _by_kind(scene).items():
            getattr(data, f"{kind}_xpos")[:] = placed[own, :3]
            getattr(data, f"{kind}_xmat")[:] = matrices(placed[own, 3:]).reshape(-1, 9)
        for light in range(model.nlight):
            data.light_xpos[light], data.light_xdir[light], _ = aim_of(fields, poses, "light", light)
        data.cam_xpos[0], forward, up = camera.aim
        data.cam_xmat[0] = np.column_stack([np.cross(forward, up), up, -forward]).ravel()
        model.cam_fovy[0], model.cam_sensorsize[0] = camera.fovy, camera.sensor
        model.cam_intrinsic[0] = camera.intrinsic
        _either(model, "cam_projection", "cam_orthographic")[0] = camera.is_orthographic
        everything = mujoco.mjtCatBit.mjCAT_ALL
        mujoco.mjv_updateScene(model, data, mujoco.MjvOption(), None, self._camera, everything, self._scene)
        mujoco.mjr_setBuffer(mujoco.mjtFramebuffer.mjFB_OFFSCREEN, self._context)
        mujoco.mjr_render(self._area, self._scene, self._context)
        picture = np.empty((self._area.height, self._area.width, 3), np.uint8)
        mujoco.mjr_readPixels(picture, None, self._area, self._context)
        return picture[::-1].copy()

    def _apply(self, scene: Model) -> None:
        model, fields = self._model, scene.fields
        for name, path in _SETTINGS.items():
            owner, _, attribute = path.rpartition(".")
            value = fields[name] if fields[name].ndim else fields[name].item()
            setattr(operator.attrgetter(owner)(model) if owner else model, attribute, value)
        model.mat_texid[:, mujoco.mjtTextureRole.mjTEXROLE_RGB] = fields["material_texture"]
        for kind, own in _by_kind(scene).items():
            for attribute, name in (("size", "shape_size"), ("rgba", "shape_color"), ("matid", "shape_material")):
                getattr(model, f"{kind}_{attribute}")[:] = fields[name][own]


def _either(model: Any, name: str, older_name: str) -> np.ndarray:
    """An array of the model that MuJoCo has renamed."""
    return getattr(model, name if hasattr(model, name) else older_name)


def _by_kind(scene: Model) -> dict[str, np.ndarray]:
    """Which shapes are MuJoCo's geoms, and which its sites."""
    is_site = (scene.fields["shape_is_marker"] != 0) & ~np.isin(scene.fields["shape_kind"], (0, _MESH, _TERRAIN))
    return {"geom": ~is_site, "site": is_site}


def _compiled(scene: Model) -> Any:
    spec, fields = mujoco.MjSpec(), scene.fields
    for number, texture in enumerate(scene.textures):
        height, width, channels = texture["pixels"].shape
        kind = mujoco.mjtTexture(int(texture["kind"]))
        added = spec.add_texture(name=f"{number}", type=kind, width=width, height=height, nchannel=channels)
        added.data = texture["pixels"].tobytes()
    for number in range(len(fields["material_color"])):
        spec.add_material(name=f"{number}")
    for number, mesh in enumerate(scene.meshes):
        # The compiler would recentre a real mesh, and refuse a flat one. So it gets room, which is filled below.
        corners = max(2, len(mesh["face_vertices"])) * 3
        added = spec.add_mesh(name=f"{number}", inertia=mujoco.mjtMeshInertia.mjMESH_INERTIA_SHELL)
        added.uservert = added.usernormal = np.random.default_rng(0).uniform(1, 2, 3 * corners).tolist()
        added.userface, added.usertexcoord = list(range(corners)), [0.0] * (2 * corners * ("uvs" in mesh))
    for number, terrain in enumerate(scene.terrains):
        rows, columns = terrain["heights"].shape
        spec.add_hfield(
            name=f"{number}", size=terrain["size"], nrow=rows, ncol=columns, userdata=np.zeros(rows * columns)
        )
    for kind, asset, is_site in zip(
        fields["shape_kind"].tolist(), fields["shape_asset"].tolist(), _by_kind(scene)["site"], strict=True
    ):
        shape = {"type": mujoco.mjtGeom(kind), "size": [1, 1, 1]}
        if is_site:
            spec.worldbody.add_site(**shape)
        else:
            names = {_MESH: {"meshname": f"{asset}"}, _TERRAIN: {"hfieldname": f"{asset}"}}.get(kind, {})
            spec.worldbody.add_geom(**shape, **names, contype=0, conaffinity=0)
    for _ in fields["light_aim"]:
        spec.worldbody.add_light()
    spec.worldbody.add_camera()
    model = spec.compile()
    _either(model, "light_type", "light_directional")[:] = fields["light_is_directional"]
    if hasattr(model, "tex_colorspace"):
        model.tex_colorspace[:] = [1 + texture["is_srgb"] for texture in scene.textures]
    for number, mesh in enumerate(scene.meshes):
        for own, name in (("vert", "vertices"), ("normal", "normals"), ("texcoord", "uvs")):
            if name in mesh:
                start, count = (getattr(model, f"mesh_{own}{what}")[number] for what in ("adr", "num"))
                values = mesh[name][mesh[f"face_{name}"].ravel()]
                getattr(model, f"mesh_{own}")[start : start + count] = np.resize(values, (count, values.shape[1]))
    model.hfield_data[:] = np.concatenate([[], *(terrain["heights"].ravel() for terrain in scene.terrains)])
    return model


if __name__ == "__main__":
    serve()
