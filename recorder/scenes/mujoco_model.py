"""Describes an `MjModel` as a scene's model.

MuJoCo's world body is left out. Each visible site becomes a body after the others, since tasks move their goals by
writing to a site's position in the data.
"""

import operator
import sys
from typing import Any

import numpy as np

from ...schema.scenes.geometry import IDENTITY, matrices
from ...schema.scenes.model import FIELDS, SHAPE_KINDS, TILES_FROM_CORNER, Asset, Fields

_VISIBLE_GROUPS = 3  # As in MuJoCo's default options.
_MESH, _TERRAIN, _SDF = SHAPE_KINDS.index("mesh"), SHAPE_KINDS.index("terrain"), 8  # MuJoCo's numbers too.
_COLOR_ROLE, _SKY, _SRGB, _DIRECTIONAL, _JOINT_WRAP = 1, 2, 2, 1, 1
_COPIED = {name: operator.attrgetter(rule.mujoco) for name, rule in FIELDS.items() if rule.mujoco}
_SHAPE_SOURCES = {"shape_size": "size", "shape_color": "rgba", "shape_material": "matid", "shape_pose": "pos quat"}
# The fields that can change, and the arrays of the model that each is made of.
SOURCES: dict[str, list[str]] = {
    **{name: [rule.mujoco] for name, rule in FIELDS.items() if rule.mujoco},
    **{
        name: [f"{kind}_{key}" for kind in ("geom", "site") for key in keys.split()]
        for name, keys in _SHAPE_SOURCES.items()
    },
    "body_mass": ["body_mass"],
    "body_center": ["body_ipos"],
    "material_texture": ["mat_texid"],
    "camera_aim": ["cam_pos", "cam_quat"],
    "light_aim": ["light_pos", "light_dir"],
}


class MujocoModel:
    """What is visible of a model. Its arrays are read anew by each call."""

    def __init__(self, model: Any) -> None:
        self.model = model
        self.geoms = np.flatnonzero((model.geom_group < _VISIBLE_GROUPS) & (model.geom_type <= _SDF))
        self.sites = np.flatnonzero((model.site_group < _VISIBLE_GROUPS) & (model.site_type < _MESH))
        self._kinds = model.geom_type[self.geoms].clip(max=_MESH)
        self._meshes = np.unique(model.geom_dataid[self.geoms][self._kinds == _MESH])
        self._textures = np.union1d(model.mat_texid[:, _COLOR_ROLE], np.flatnonzero(model.tex_type == _SKY))
        self._textures = self._textures[self._textures >= 0]

    def names(self) -> dict[str, list[str]]:
        model = self.model
        is_spatial = model.wrap_type[model.tendon_adr] != _JOINT_WRAP
        has_tendons = (is_spatial & (model.tendon_group < _VISIBLE_GROUPS) & (model.tendon_rgba[:, 3] > 0)).any()
        unusual = {"tendons": has_tendons, "skins": model.nskin, "cloth and soft bodies": model.nflex}
        sites = [f"site:{model.site(site).name}" for site in self.sites]
        return {
            "body_names": [model.body(body).name for body in range(1, model.nbody)] + sites,
            "camera_names": [model.camera(camera).name for camera in range(model.ncam)],
            "left_out": [name for name, is_there in unusual.items() if is_there],
        }

    def fields(self) -> Fields:
        """All but those of the view."""
        model, geoms, sites = self.model, self.geoms, self.sites
        data_ids, none = model.geom_dataid[geoms], np.zeros(len(sites))
        textures = model.mat_texid[:, _COLOR_ROLE]
        assets = np.where(self._kinds == _MESH, self._meshes.searchsorted(data_ids), data_ids)
        # Later versions of MuJoCo have renamed these two.
        projection = model.cam_projection if hasattr(model, "cam_projection") else model.cam_orthographic
        light_type = model.light_type if hasattr(model, "light_type") else model.light_directional
        found = {name: read(model) for name, read in _COPIED.items()} | {
            "body_parent": np.r_[model.body_parentid[1:], model.site_bodyid[sites]] - 1,
            "body_mass": np.r_[model.body_mass[1:], none],
            "body_center": np.r_[model.body_ipos[1:], np.zeros((len(sites), 3))],
            "shape_kind": np.r_[self._kinds, model.site_type[sites]],
            "shape_body": np.r_[model.geom_bodyid[geoms], model.nbody + np.arange(len(sites))] - 1,
            "shape_pose": np.r_[self._geom_poses(), np.c_[np.zeros((len(sites), 3)), model.site_quat[sites]]],
            "shape_size": np.r_[model.geom_size[geoms], model.site_size[sites]],
            "shape_color": np.r_[model.geom_rgba[geoms], model.site_rgba[sites]],
            "shape_material": np.r_[model.geom_matid[geoms], model.site_matid[sites]],
            "shape_asset": np.r_[assets, none - 1],
            "shape_is_marker": np.r_[np.zeros(len(geoms)), none + 1],
            "material_texture": np.where(np.isin(textures, self._textures), self._textures.searchsorted(textures), -1),
            **self._mounts("camera", "cam", _camera_axes(matrices(model.cam_quat)), _camera_axes(model.cam_mat0)),
            **self._mounts("light", "light", _light_axes(model.light_dir), _light_axes(model.light_dir0)),
            **self._tracked(),
            "tiles_from_corner": sys.modules["mujoco"].mj_version() >= TILES_FROM_CORNER,
            "camera_is_orthographic": projection,
            "light_is_directional": light_type == _DIRECTIONAL,
        }
        return {name: typed(name, value) for name, value in found.items()}

    def _geom_poses(self) -> np.ndarray:
        """MuJoCo's kinematics takes short cuts for a geom that was compiled in its body's frame or inertial frame."""
        model, geoms = self.model, self.geoms
        own, bodies = np.c_[model.geom_pos[geoms], model.geom_quat[geoms]], model.geom_bodyid[geoms]
        inertial, how = np.c_[model.body_ipos[bodies], model.body_iquat[bodies]], model.geom_sameframe[geoms, None]
        is_turned = np.arange(7) >= 3
        return np.select(
            [(how == 1) | (how == 3) & is_turned, (how == 2) | (how == 4) & is_turned], [IDENTITY, inertial], own
        )

    def _mounts(self, table: str, prefix: str, axes: np.ndarray, first_axes: np.ndarray) -> Fields:
        mount, body, target, *places = (
            getattr(self.model, f"{prefix}_{name}")
            for name in ("mode", "bodyid", "targetbodyid", "pos", "pos0", "poscom0")
        )
        mount = np.where((mount > 2) & (target < 0), 0, mount)
        position = np.choose(np.where(mount > 2, 0, mount)[:, None], places)
        axes = np.where(np.isin(mount, (1, 2))[:, None, None], first_axes, axes)
        aim = np.concatenate([position[:, None], axes], 1)
        found = {"mount": mount, "body": body - 1, "target": target.clip(0) - 1, "aim": aim}
        return {f"{table}_{name}": value for name, value in found.items()}

    def _tracked(self) -> dict[str, Any]:
        """The heaviest tree of bodies that can move, and a distance from which all of it is in view."""
        model = self.model
        body = int(model.body_rootid[(model.body_subtreemass * (model.body_dofnum > 0)).argmax()])
        reach, inside = np.zeros(model.nbody), np.arange(model.nbody) == body
        for child in range(body + 1, model.nbody):
            parent = model.body_parentid[child]
            inside[child], reach[child] = inside[parent], reach[parent] + np.linalg.norm(model.body_pos[child])
        own = reach[model.geom_bodyid] + np.linalg.norm(model.geom_pos, axis=1) + model.geom_rbound
        return {"track_body": body - 1, "track_distance": 2.5 * own[inside[model.geom_bodyid]].max(initial=0) or 1.0}

    def asset_arrays(self) -> dict[str, list[np.ndarray]]:
        """The model's own arrays that decide each kind of asset."""
        model = self.model
        return {
            "meshes": [self._meshes, model.mesh_vert, model.mesh_face, model.mesh_normal, model.mesh_texcoord],
            "textures": [self._textures, model.tex_type, model.tex_width, model.tex_data],
            "terrains": [model.hfield_nrow, model.hfield_size, model.hfield_data],
        }

    def assets(self, kind: str) -> list[Asset]:
        if kind == "terrains":
            return list(map(self._terrain, range(self.model.nhfield)))
        return list(map(self._mesh, self._meshes) if kind == "meshes" else map(self._texture, self._textures))

    def _mesh(self, mesh: int) -> Asset:
        def own(array: str, counted: str) -> np.ndarray:
            start, count = (getattr(self.model, f"mesh_{counted}{what}")[mesh] for what in ("adr", "num"))
            return getattr(self.model, f"mesh_{array}")[start : start + count].copy()

        found = {"vertices": own("vert", "vert"), "face_vertices": own("face", "face")}
        found |= {"normals": own("normal", "normal"), "face_normals": own("facenormal", "face")}
        if self.model.mesh_texcoordadr[mesh] >= 0:
            found |= {"uvs": own("texcoord", "texcoord"), "face_uvs": own("facetexcoord", "face")}
        return found

    def _texture(self, texture: int) -> Asset:
        model = self.model
        shape = model.tex_height[texture], model.tex_width[texture], model.tex_nchannel[texture]
        pixels = model.tex_data[model.tex_adr[texture] :][: np.prod(shape)].reshape(shape)
        is_srgb = hasattr(model, "tex_colorspace") and model.tex_colorspace[texture] == _SRGB
        pixels = pixels.copy() if shape[2] > 2 else pixels[..., :1].repeat(3, 2)
        kind = np.array(model.tex_type[texture], np.int32)
        return {"kind": kind, "is_srgb": np.array(is_srgb, np.int32), "pixels": pixels}

    def _terrain(self, terrain: int) -> Asset:
        model = self.model
        shape = model.hfield_nrow[terrain], model.hfield_ncol[terrain]
        heights = model.hfield_data[model.hfield_adr[terrain] :][: np.prod(shape)].reshape(shape)
        return {"size": model.hfield_size[terrain].astype(np.float32), "heights": heights.copy()}


def typed(name: str, value: Any) -> np.ndarray:
    """A copy of a field's value, in the dtype that it is stored in."""
    stop = FIELDS[name].stop
    return np.array(np.not_equal(value, 0) if stop == 2 else value, np.float32 if stop is None else np.int32)


def _camera_axes(rotations: np.ndarray) -> np.ndarray:
    """A camera looks along its -z, and its y is up."""
    rotations = rotations.reshape(-1, 3, 3)
    return np.stack([-rotations[..., 2], rotations[..., 1]], 1)


def _light_axes(directions: np.ndarray) -> np.ndarray:
    return np.stack([directions, 0 * directions], 1)
