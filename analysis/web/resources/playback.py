"""What the player needs of one agent in one episode: a header, and the charts and layers that the header names."""

from typing import TypedDict

import numpy as np

from ....schema.episode import Episode
from ....schema.records import Note
from ....schema.runtime.terminal import printable
from ....schema.scenes.stored import has_scene
from ...episode_data import clock
from . import columns
from .charts import Chart
from .encoding import PackedArray, pack_array
from .findings import text_of
from .layers import Layer
from .provenance import Parent, parent_of
from .scenes import TILE_ROWS
from .views import frame_views, track_views


class ViewHeader(TypedDict):
    title: str
    shared: bool  # As in `View`.
    choices: list[tuple[str, list[str]]]  # The label of each, and the keys of its layers.


class SceneHeader(TypedDict):
    tileRows: int
    gap: tuple[int, int]  # The range of steps that a report leaves out.


class Header(TypedDict):
    """Its size, and the time that it takes, do not grow with the length of a single agent's episode."""

    run: str
    episode: int
    seed: str | None  # As text, because it may be too large for a JavaScript number.
    steps: int
    total: float | None
    ending: str
    fps: float | None
    agents: list[str]
    agent: str
    agentTotal: float | None
    times: PackedArray | None  # The environment's step for each of the agent's rows, unless they are the same.
    canRender: bool  # Whether it has neither frames nor a scene, and `rollbook render` can replay it for frames.
    scene: SceneHeader | None
    parent: Parent | None
    notes: list[Note]
    annotations: list[tuple[str, str]]
    views: list[ViewHeader]
    charts: list[columns.ChartHeader]
    omissions: list[str]  # Sentences that say what is left out.


class Playback:
    """`agent` is a position in `episode.agents`. `layout` gives the axes of an ambiguous image observation."""

    def __init__(self, episode: Episode, agent: int, layout: str | None = None) -> None:
        names = episode.agents
        self.episode = episode
        self.track = track = episode if names == [""] else episode.agent(names[agent])
        views, omissions, charts, times = frame_views(episode), ["There is no step to chart."], [], None
        if len(track):
            firsts = columns.first_rows(track)
            own_views, omissions = track_views(track, firsts, layout)
            views, charts = views + own_views, columns.charts(track, firsts)
        if track is not episode:
            times = pack_array(clock.env_steps(track, len(track) + 1 if len(track) else 0).astype(np.int32))
        self.uses_layout = any(view.uses_layout for view in views)
        self.charts: dict[str, Chart] = {header["key"]: chart for header, chart in charts}
        self.layers: dict[str, Layer] = {
            layer.key: layer for view in views for choice in view.choices for layer in choice.layers
        }
        self.header: Header = {
            "run": episode.run.name,
            "episode": episode.index,
            "seed": None if episode.seed is None else str(episode.seed),
            "steps": len(episode),
            "total": episode.total_reward,
            "ending": _ending(episode),
            "fps": episode._snapshot.description["fps"],
            "agents": [printable(name) for name in names],
            "agent": printable(names[agent]),
            "agentTotal": track.total_reward,
            "times": times,
            "canRender": "frame" not in episode and not has_scene(episode) and episode.seed is not None,
            "scene": {"tileRows": TILE_ROWS, "gap": (0, 0)} if has_scene(episode) else None,
            "parent": parent_of(episode.run._catalog, episode._snapshot, episode.index),
            "notes": episode._notes(),
            "annotations": annotation_texts(episode),
            "views": [
                {
                    "title": view.title,
                    "shared": view.shared,
                    "choices": [(label, [layer.key for layer in layers]) for label, layers in view.choices],
                }
                for view in views
            ],
            "charts": [header for header, _ in charts],
            "omissions": omissions,
        }


def annotation_texts(episode: Episode) -> list[tuple[str, str]]:
    found = episode.annotations.items()
    return [(name, f"{value:.6g}" if isinstance(value, float) else text_of(value)) for name, value in found]


def _ending(episode: Episode) -> str:
    if episode._interrupted:
        return "interrupted"
    return " and ".join(name for name in ("terminated", "truncated") if getattr(episode, name))
