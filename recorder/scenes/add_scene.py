"""`Database.add_scene`: gives stored episodes a scene, from their joint positions or their bodies' poses."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ...schema.episode import Episode
from ...schema.errors import Error, suggest
from ...schema.layout import SCENE
from ...schema.run import Run
from ...schema.scenes.geometry import IDENTITY, composed
from ...schema.scenes.model import TRACK
from ...schema.storage.catalog import Catalog
from ...schema.values import to_numpy
from ...schema.write.log import OpenEpisode, fields_of
from ...schema.write.run_writer import RunWriter
from ...schema.write.signature import Field
from ..additions import Episodes, add_visuals, episodes_at, lacking_visuals
from .capture import Models, default_view
from .model_files import load_model
from .mujoco_model import MujocoModel
from .states import StateScenes

Source = str | Callable[[Episode], Any] | None


def add_scene(
    catalog: Catalog,
    episodes: Episodes,
    source: Any,
    qpos: Source,
    poses: Source,
    bodies: Sequence[str] | None,
    overwrite: bool,
    progress: bool | None,
) -> None:
    """Add scenes, as `Database.add_scene` describes."""
    if (qpos is None) == (poses is None):
        raise Error("add_scene takes either qpos, the joints' positions, or poses, the bodies'.")
    if qpos is not None and bodies is not None:
        raise Error("bodies names the rows of poses. With qpos, leave it out.")
    model = load_model(source)
    given = _numbers_of(bodies, model)
    name, shape = ("qpos", (model.nq,)) if poses is None else ("poses", (len(given), 7))

    def add(run: Run, writer: RunWriter, numbers: Sequence[int]) -> None:
        scenes = None  # It stores the model, so it waits for an episode that fits.
        for episode in episodes_at(run, numbers):
            values = _rows(episode, name, poses if qpos is None else qpos, shape)
            scenes = scenes or _scenes_of(model, writer)
            if poses is None:
                rows = {key: np.asarray(own) for key, own in scenes.rows({"qpos": values}).items()}
            else:
                keys = np.tile(scenes.capture.row()["model"], (len(values), 1))
                rows = {"poses": _all_poses(scenes.capture.visible, given, values), "model": keys}
            writer.check()
            with writer.log.whole(OpenEpisode(episode.index, None)) as added:
                writer.log.extend(added.id, len(values), {Field("", SCENE): rows}, None)
                if len(values) == len(episode):
                    writer.log.add(added, fields_of("", SCENE), None)

    add_visuals(lacking_visuals(catalog, episodes, "add_scene", SCENE, overwrite), SCENE, overwrite, add, progress)


def _scenes_of(model: Any, writer: RunWriter) -> StateScenes:
    try:
        return StateScenes(model, Models(writer.store_asset), default_view(model)._replace(camera=TRACK))
    except ValueError as error:
        raise Error(f"this model cannot be stored as a scene, since {error}.") from None


def _numbers_of(bodies: Sequence[str] | None, model: Any) -> list[int]:
    """The named bodies' numbers in the model, or those of all but the world."""
    known = {model.body(body).name: body for body in range(1, model.nbody)}
    if bodies is None:
        return list(range(1, model.nbody))
    if isinstance(bodies, str) or len(set(bodies)) < len(bodies):
        raise Error(f"bodies must be a list that names each body once, not {bodies!r:.200}.")
    for name in bodies:
        if name not in known:
            raise Error(f"the model has no body {name!r}. {suggest(str(name), known, 'bodies')}")
    return [known[name] for name in bodies]


def _rows(episode: Episode, name: str, source: Source, shape: tuple[int, ...]) -> np.ndarray:
    """T + 1 rows of numbers, or T if the last is unknown."""
    if not isinstance(source, str) and not callable(source):
        raise Error(f"{name} must be a column's name, or a function of the episode, not {source!r:.80}.")
    found, steps = _column(episode, source) if isinstance(source, str) else source(episode), len(episode)
    try:
        found = found if isinstance(found, np.ndarray) else to_numpy(found)
        values: Any = np.ma.masked_invalid(np.ma.array(found, float))
    except (TypeError, ValueError):
        raise Error(f"{name} of {episode._title()} is not an array of numbers.") from None
    if values.shape not in ((steps, *shape), (steps + 1, *shape)):
        raise Error(
            f"{name} of {episode._title()} has the shape {values.shape}, "
            f"and the model needs {(steps + 1, *shape)}, or a row less."
        )
    is_unknown = np.ma.getmaskarray(values).reshape(len(values), -1).sum(axis=1) > 0
    if is_unknown[:steps].any():
        raise Error(f"{name} of {episode._title()} is absent or not finite on step {is_unknown.argmax()}.")
    if name == "poses" and not np.allclose(np.linalg.norm(values.data[~is_unknown][..., 3:], axis=-1), 1, atol=0.01):
        raise Error(f"poses of {episode._title()} must be a position and then a unit quaternion, with w first.")
    return values.data[~is_unknown]


def _column(episode: Episode, name: str) -> Any:
    """An info comes after its step, and `reset_info` before the first. Only D4RL's come before their steps."""
    rows = episode[name]
    if name.startswith("info.") and f"reset_{name}" in episode:
        return np.ma.concatenate([episode[f"reset_{name}"], rows])
    if name.startswith("info.") and "source" not in episode._snapshot.description:
        raise Error(
            f"{name!r} holds the state after each step, and the reset's info lacks the first. Give a function of the "
            "episode whose row t is the state before step t."
        )
    return rows


def _all_poses(visible: MujocoModel, given: list[int], values: np.ndarray) -> np.ndarray:
    """Each body that is not given, and each site, stays where the model has it in its parent."""
    model, sites = visible.model, visible.sites
    poses = np.tile(IDENTITY, (len(values), model.nbody, 1))
    poses[:, given] = values
    for body in sorted(set(range(1, model.nbody)) - set(given)):
        in_parent = np.r_[model.body_pos[body], model.body_quat[body]]
        poses[:, body] = composed(poses[:, model.body_parentid[body]], in_parent)
    in_bodies = np.c_[model.site_pos[sites], np.tile(IDENTITY[3:], (len(sites), 1))]
    of_sites = composed(poses[:, model.site_bodyid[sites]], in_bodies)
    return np.concatenate([poses[:, 1:], of_sites], 1, dtype=np.float32)
