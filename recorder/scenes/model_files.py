"""Loads an MJCF or URDF file as an `MjModel`."""

import os
import re
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import mujoco

from ...schema.errors import Error, listing

_MESH_TYPES = (".stl", ".obj", ".msh")
# Keep every link and its looks, and accept any inertia, since nothing is simulated.
_FOR_DRAWING = {
    "discardvisual": "false",
    "fusestatic": "false",
    "strippath": "false",
    "inertiafromgeom": "false",
    "boundmass": "1e-6",
    "boundinertia": "1e-9",
}


def load_model(source: Any) -> Any:
    if isinstance(source := getattr(source, "ptr", source), mujoco.MjModel):
        return source
    if not isinstance(source, str | os.PathLike):
        raise Error(f"model must be an MJCF or URDF file, or an MjModel, not {source!r:.80}.")
    path = Path(source).expanduser().absolute()
    try:
        with open(path, "rb") as file:
            is_urdf = next(ElementTree.iterparse(file, ["start"]))[1].tag == "robot"
        return _from_urdf(path) if is_urdf else mujoco.MjModel.from_xml_path(str(path))
    except (OSError, ValueError, ElementTree.ParseError) as error:
        raise Error(f"the model {path} cannot be loaded: {str(error).strip()}") from None


def _from_urdf(path: Path) -> Any:
    """A URDF with only the shapes to draw: each link's visual ones, or those for collisions if need be."""
    robot, names = ElementTree.parse(path).getroot(), {}  # type: ElementTree.Element, dict[Path, str]
    for link in robot.iter("link"):
        visual, collision = link.findall("visual"), link.findall("collision")
        shown = visual if visual and (_are_readable(visual) or not collision) else collision
        if not _are_readable(shown):
            raise ValueError(f"its link {link.get('name')!r} has no meshes of the types {listing(_MESH_TYPES)}.")
        for unused in (*(collision if shown is visual else visual), *link.findall("inertial")):
            link.remove(unused)
        for mesh in link.iter("mesh"):
            file = _found(path, mesh.get("filename", ""))
            mesh.set("filename", names.setdefault(file, f"{len(names)}{file.suffix.lower()}"))
    for parent, tag in ((robot, "mujoco"), *((joint, "limit") for joint in robot.iter("joint"))):
        parent[:] = [child for child in parent if child.tag != tag]
    ElementTree.SubElement(ElementTree.SubElement(robot, "mujoco"), "compiler", _FOR_DRAWING)
    meshes = {name: _mesh_data(file) for file, name in names.items()}
    spec = mujoco.MjSpec.from_string(ElementTree.tostring(robot, "unicode"), assets=meshes)
    for added in spec.meshes:  # A flat one has no volume.
        added.inertia = mujoco.mjtMeshInertia.mjMESH_INERTIA_SHELL
    for geom in spec.geoms:
        geom.size = geom.size.clip(1e-6)
    sky = {"type": mujoco.mjtTexture.mjTEXTURE_SKYBOX, "builtin": mujoco.mjtBuiltin.mjBUILTIN_GRADIENT}
    spec.add_texture(name="sky", width=32, height=192, rgb1=[0.5, 0.6, 0.7], rgb2=[0.1, 0.1, 0.15], **sky)
    spec.visual.headlight.ambient, spec.visual.headlight.diffuse = [0.35] * 3, [0.6] * 3
    return spec.compile()


def _mesh_data(file: Path) -> bytes:
    """MuJoCo reads only the first object of an OBJ file, so their boundaries are taken out."""
    data = file.read_bytes()
    return re.sub(rb"(?m)^(o|g|usemtl|mtllib)\b.*$", b"", data) if file.suffix.lower() == ".obj" else data


def _are_readable(shapes: list[ElementTree.Element]) -> bool:
    return all(
        mesh.get("filename", "").lower().endswith(_MESH_TYPES) for shape in shapes for mesh in shape.iter("mesh")
    )


def _found(urdf: Path, name: str) -> Path:
    """A mesh's file. "package://" stands for a folder around the URDF, which may or may not have the package's name."""
    relative = name.removeprefix("file://").removeprefix("package://")
    paths = [relative, relative.partition("/")[2]] if name.startswith("package://") else [relative]
    candidates = [folder / path for folder in urdf.parents for path in paths]
    return next(filter(Path.is_file, candidates), candidates[0])
