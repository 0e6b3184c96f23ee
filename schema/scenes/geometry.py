"""Places a scene's shapes, cameras and lights, given its bodies' poses.

A pose is a position and then a unit quaternion with w first. An aim is three vectors: a position, the direction of
view, and up. The body -1 is the world.
"""

import numpy as np

from .model import MOUNTS, Fields

IDENTITY = np.array([0.0, 0, 0, 1, 0, 0, 0])


def rotated(quaternions: np.ndarray, vectors: np.ndarray) -> np.ndarray:
    twice = 2 * np.cross(quaternions[..., 1:], vectors)
    return vectors + quaternions[..., :1] * twice + np.cross(quaternions[..., 1:], twice)


def matrices(quaternions: np.ndarray) -> np.ndarray:
    """[..., 3, 3], whose columns are the rotated axes."""
    return rotated(quaternions[..., None, :], np.eye(3)).swapaxes(-1, -2)


def composed(outer: np.ndarray, inner: np.ndarray) -> np.ndarray:
    """The pose of something that has the pose `inner` within what has the pose `outer`."""
    a, u, b, v = outer[..., 3:4], outer[..., 4:], inner[..., 3:4], inner[..., 4:]
    position = outer[..., :3] + rotated(outer[..., 3:], inner[..., :3])
    return np.concatenate([position, a * b - (u * v).sum(-1, keepdims=True), a * v + b * u + np.cross(u, v)], -1)


def with_world(poses: np.ndarray) -> np.ndarray:
    """Poses [..., bodies, 7] with the world's after them."""
    return np.concatenate([poses, np.broadcast_to(IDENTITY, (*poses.shape[:-2], 1, 7))], -2)


def shape_poses(fields: Fields, poses: np.ndarray) -> np.ndarray:
    return composed(with_world(poses)[..., fields["shape_body"], :], fields["shape_pose"])


def center_of_mass(fields: Fields, poses: np.ndarray, body: int) -> np.ndarray:
    """That of a body and all that hang from it. Without any mass, it is the body's position."""
    inside = {body}
    for child, parent in enumerate(fields["body_parent"].tolist()):
        inside |= {child} if parent in inside else set()
    members = sorted(inside - {-1})
    masses, own = fields["body_mass"][members], poses[..., members, :]
    if masses.sum() <= 0:
        return with_world(poses)[..., body, :3]
    return masses @ (own[..., :3] + rotated(own[..., 3:], fields["body_center"][members])) / masses.sum()


def aim_of(fields: Fields, poses: np.ndarray, table: str, row: int) -> np.ndarray:
    """The aim [..., 3, 3] of a row of the table "camera" or "light"."""
    mount, body, target = (int(fields[f"{table}_{name}"][row]) for name in ("mount", "body", "target"))
    how, _, at_center = MOUNTS[mount].partition("_")
    everything, local = with_world(poses), fields[f"{table}_aim"][row]

    def place_of(body: int) -> np.ndarray:
        return center_of_mass(fields, poses, body) if at_center else everything[..., body, :3]

    if how == "follows":
        aim = np.broadcast_to(local, (*poses.shape[:-2], 3, 3)).astype(float)
        aim[..., 0, :] += place_of(body)
        return aim
    aim = rotated(everything[..., body, None, 3:], local)
    aim[..., 0, :] += everything[..., body, :3]
    if how == "aims":
        aim[..., 1, :] = forward = _unit(place_of(target) - aim[..., 0, :])
        aim[..., 2, :] = np.cross(_unit(np.cross(forward, [0, 0, 1])), forward)
    return aim


def _unit(vectors: np.ndarray) -> np.ndarray:
    lengths = np.linalg.norm(vectors, axis=-1, keepdims=True)
    return np.where(lengths > 1e-12, vectors / lengths.clip(1e-12), [1, 0, 0])
