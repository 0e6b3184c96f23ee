"""What the player needs of one agent in one episode: a header, and the charts and layers that the header names."""

import json
from typing import Literal, TypedDict

import numpy as np

from ....schema.episode import Episode
from ....schema.records import Note
from ....schema.runtime.terminal import printable
from ....schema.scenes.stored import has_scene
from ...episode_data import clock
from . import columns
from .encoding import PackedArray, pack_array
from .findings import text_of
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
    turns: PackedArray | None  # In a turn-based game, who moves on each step, as a position in `agents`.
    replay: Literal["by id", "with env", "no seed"] | None  # How it can get frames, if it has none and no scene.
    scene: SceneHeader | None
    parent: Parent | None
    notes: list[Note]
    annotations: list[tuple[str, str]]
    views: list[ViewHeader]
    charts: list[columns.ChartHeader]
    omissions: list[str]  # Sentences that say what is left out.


class Playback:
    """The parts of an episode that cannot change, and so may be kept.

    `agent` is a position in `episode.agents`. `layout` gives the axes of an ambiguous image observation.
    """

    def __init__(self, episode: Episode, agent: int, layout: str | None = None) -> None:
        self.episode = episode
        self._track = track = episode if episode.agents == [""] else episode.agent(episode.agents[agent])
        self._views, self._omissions, charts = frame_views(episode), ["There is no step to chart."], []
        if len(track):
            firsts = columns.first_rows(track)
            own_views, self._omissions = track_views(track, firsts, layout)
            self._views += own_views
            charts = columns.charts(track, firsts)
        self._chart_headers = [header for header, _ in charts]
        self.uses_layout = any(view.uses_layout for view in self._views)
        self.charts = {header["key"]: chart for header, chart in charts}
        self.layers = {layer.key: layer for view in self._views for _, layers in view.choices for layer in layers}

    def header(self) -> Header:
        """It is made anew each time, since names, notes and annotations change."""
        episode, track = self.episode, self._track
        times = None if track is episode else clock.env_steps(track, len(track) + 1 if len(track) else 0)
        return {
            "run": episode.run.name,
            "episode": episode.index,
            "seed": None if episode.seed is None else str(episode.seed),
            "steps": len(episode),
            "total": episode.total_reward,
            "ending": _ending(episode),
            "fps": episode._snapshot.description["fps"],
            "agents": [printable(name) for name in episode.agents],
            "agent": printable(track.agents[0]),
            "agentTotal": track.total_reward,
            "times": None if times is None else pack_array(times.astype(np.int32)),
            "turns": _turns(episode),
            "replay": _replay(episode),
            "scene": {"tileRows": TILE_ROWS, "gap": (0, 0)} if has_scene(episode) else None,
            "parent": parent_of(episode.run._catalog, episode._snapshot, episode.index),
            "notes": episode._notes(),
            "annotations": [
                (name, f"{value:.6g}" if isinstance(value, float) else text_of(value))
                for name, value in episode.annotations.items()
            ],
            "views": [
                {
                    "title": view.title,
                    "shared": view.shared,
                    "choices": [(label, [layer.key for layer in layers]) for label, layers in view.choices],
                }
                for view in self._views
            ],
            "charts": self._chart_headers,
            "omissions": list(self._omissions),
        }


def _turns(episode: Episode) -> PackedArray | None:
    if len(episode.agents) < 2 or episode._snapshot.description.get("turn_based") is False:
        return None
    moves = [clock.env_steps(track, len(track)) for track in map(episode.agent, episode.agents)]
    if not len(episode) or sum(map(len, moves)) != len(episode):
        return None
    turns = np.zeros(len(episode), np.int32)
    for agent, steps in enumerate(moves):
        turns[steps] = agent
    return pack_array(turns)


def _replay(episode: Episode) -> Literal["by id", "with env", "no seed"] | None:
    run = episode._snapshot.description
    if "frame" in episode or has_scene(episode) or "source" in run:  # Another program made an import.
        return None
    if episode.seed is None:
        return "no seed"
    spec = json.loads(run["env_spec"] or "null")
    return "by id" if spec and not spec["additional_wrappers"] else "with env"


def _ending(episode: Episode) -> str:
    if episode._interrupted:
        return "interrupted"
    return " and ".join(name for name in ("terminated", "truncated") if getattr(episode, name))
