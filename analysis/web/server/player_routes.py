"""The routes of the player: an episode's header, its charts, pictures and scene, and its video."""

import functools
import io
import json
import re
import shutil
import tempfile
import threading
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path
from typing import TypeVar

import numpy as np
from PIL import Image
from starlette.background import BackgroundTask
from starlette.requests import Request
from starlette.responses import FileResponse, Response
from starlette.routing import Route

from ....schema.episode import Episode
from ....schema.errors import Error, NotFound
from ....schema.run import Run
from ....schema.runtime.terminal import printable
from ....schema.storage.catalog import Catalog
from ....schema.storage.snapshot import Snapshot
from ...output_files import file_stem
from ...rendering.montage import Montage
from ...rendering.named_panels import NamedPanels
from ...rendering.video import VideoWriter, frame_rate
from ..resources.encoding import key_of
from ..resources.playback import Playback
from ..resources.scenes import scene_asset, scene_tile
from .responses import is_abandoned, json_response

T = TypeVar("T")

_KEPT_PLAYBACKS = 4  # They hold the columns that are being shown, so this bounds the server's memory.
EPISODE_PATH = "/api/episode/{run}/{number:int}/{digest}/{additions}/{agent:int}"
_ROWS = re.compile("[0-9]{1,12}(-[0-9]{1,12}){0,31}")


class PlayerRoutes:
    """An episode's parts are addressed by its run's id, its digest and the files that were added to it.

    So what an address gives never changes, and the server and the page may keep it.
    """

    def __init__(self, catalog: Catalog, layout: str | None) -> None:
        self._catalog, self._layout = catalog, layout
        self._cached_playback = functools.lru_cache(_KEPT_PLAYBACKS)(self._open)
        self._video_thread = ThreadPoolExecutor(1)  # One video at a time leaves the other pages room.

    def routes(self) -> list[Route]:
        parts = {
            "chart-{key}": self._chart,
            "tile-{key}-{level:int}-{index:int}": self._tile,
            "layer-{key}": self._layer,
            "pictures-{key}": self._pictures,
            "scene-{index:int}": self._scene,
            "asset-{key}-{row:int}": self._asset,
            "video": self._video,
        }
        return [Route("/api/episode", self._header), *(Route(f"{EPISODE_PATH}/{name}", parts[name]) for name in parts)]

    def _open(self, run: str, number: int, digest: str, additions: str, agent: int) -> Playback:
        episode = addressed_episode(self._catalog, run, number, digest)
        if _additions(episode) != additions or agent >= len(episode.agents):
            raise NotFound("this episode has just changed.")
        return Playback(episode, agent, self._layout)

    def _playback(self, request: Request) -> Playback:
        return self._cached_playback(*map(request.path_params.get, ("run", "number", "digest", "additions", "agent")))

    def _header(self, request: Request) -> Response:
        """Without a number, it is that of the run's first episode."""
        fields = request.query_params
        run = self._catalog.find(fields.get("run", ""))
        number = fields.get("episode") or str(min(run.numbers[:1], default=0))
        if not number.isdecimal() or len(number) > 18:
            raise NotFound(f"an episode is named by its number, not by {number!r:.80}.")
        episode = Run(self._catalog, run.id)[int(number)]
        agents = [printable(name) for name in episode.agents]
        if (agent := fields.get("agent") or agents[0]) not in agents:
            raise NotFound(f"episode {number} has no agent {agent!r}.")
        key = run.id, episode.index, _digest(episode), _additions(episode), agents.index(agent)
        header = {**self._cached_playback(*key).header(), "runId": run.id}
        at = int(run.numbers.searchsorted(episode.index))
        neighbours = [int(run.numbers[i]) if 0 <= i < len(run.numbers) else None for i in (at - 1, at + 1)]
        base = "/".join(map(str, ("api/episode", *key)))
        return json_response({**header, "base": base, "neighbours": neighbours, "related": self._related(episode, run)})

    def _related(self, episode: Episode, run: Snapshot) -> list[dict[str, object]]:
        """Episodes to offer for comparison: the run's best and worst, and those of other runs with the same seed."""
        returns, found = run.finished.rows["total_reward"], []
        if not np.isnan(returns).all():
            found += [(run, np.nanargmax(returns), "best"), (run, np.nanargmin(returns), "worst")]
        others = (self._catalog.latest(run_id) for run_id in reversed(list(self._catalog.names)) if run_id != run.id)
        alike = [one for one in others if one and one.exists and one.description["env"] == run.description["env"]]
        for other in alike if episode._row["has_seed"] else ():
            rows = other.finished.rows
            same = np.flatnonzero((rows["seed"] == episode._row["seed"]) & (rows["has_seed"] != 0))
            found += [(other, position, "same seed") for position in same[:1]]
        return [
            {
                "run": self._catalog.names[one.id],
                "runId": one.id,
                "episode": int(one.numbers[position]),
                "total": Episode(Run(self._catalog, one.id), one, int(position)).total_reward,
                "reasons": [reason],
            }
            for one, position, reason in found
        ]

    def _chart(self, request: Request) -> Response:
        return json_response(_part(self._playback(request).charts, request).description)

    def _tile(self, request: Request) -> Response:
        chart = _part(self._playback(request).charts, request)
        return json_response(chart.tile(request.path_params["level"], request.path_params["index"]))

    def _layer(self, request: Request) -> Response:
        return json_response(_part(self._playback(request).layers, request).description)

    def _pictures(self, request: Request) -> Response:
        """One image, with the rows' pictures below each other. A browser spends more on a file than on its pixels."""
        layer, rows = _part(self._playback(request).layers, request), request.query_params.get("rows", "")
        if not _ROWS.fullmatch(rows):
            raise NotFound(f"there are no pictures in the rows {rows!r:.80}.")
        pictures, (width, height) = [layer.rgb(int(row)) for row in rows.split("-")], layer.description["size"]
        strip = np.concatenate([np.zeros((height, width, 3), np.uint8) if one is None else one for one in pictures])
        Image.fromarray(strip).save(file := io.BytesIO(), "PNG", compress_level=1)
        return Response(file.getvalue(), 200, {"Absent": json.dumps([one is None for one in pictures])}, "image/png")

    def _scene(self, request: Request) -> Response:
        return json_response(scene_tile(self._playback(request).episode, request.path_params["index"]))

    def _asset(self, request: Request) -> Response:
        row, key = request.path_params["row"], request.path_params["key"]
        return json_response(scene_asset(self._playback(request).episode, row, key))

    def _video(self, request: Request) -> Response:
        episode, stop = self._playback(request).episode, threading.Event()
        try:
            camera = json.loads(request.query_params.get("camera", "null"))
        except ValueError:
            raise Error("the video's camera is not JSON.") from None
        panels = NamedPanels([], None, None, None, [camera] if camera else [], True).for_video(episode)
        path = Path(tempfile.mkdtemp(prefix="rollbook-")) / f"{file_stem(episode)}.mp4"
        remove = functools.partial(shutil.rmtree, path.parent, ignore_errors=True)

        def write() -> None:
            VideoWriter(Montage([episode], panels, self._layout), stop).write(path, frame_rate([episode], None))

        job = self._video_thread.submit(write)
        while wait([job], timeout=0.2).not_done:
            if is_abandoned(request):
                stop.set()
        if job.exception() is not None:
            remove()
            if stop.is_set():
                return Response(status_code=204)
            job.result()
        return FileResponse(path, filename=path.name, background=BackgroundTask(remove))


def addressed_episode(catalog: Catalog, run: str, number: int, digest: str) -> Episode:
    """Never another episode that has taken its number."""
    episode = Run(catalog, run)[number] if run in catalog.folder.run_ids() else None
    if episode is None or _digest(episode) != digest:
        raise NotFound("this episode is no longer in the database.")
    return episode


def _additions(episode: Episode) -> str:
    """A hash of the files that hold the frames, scene and derived columns that the episode got after its recording."""
    run, position = episode._location
    files = (run.files[at] for places in (run.scenes, *run.added.values()) if (at := places["file"][position]) >= 0)
    return key_of([file.key for file in files if file.kind != "episodes"])


def _digest(episode: Episode) -> str:
    return bytes(episode._row["digest"]).hex()[:16]


def _part(parts: Mapping[str, T], request: Request) -> T:
    if request.path_params["key"] not in parts:
        raise NotFound("this episode has no such column.")
    return parts[request.path_params["key"]]
