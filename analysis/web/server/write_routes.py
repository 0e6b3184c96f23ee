"""The routes of `rollbook serve --write`, which store an annotation or a note, and nothing else."""

import json
from typing import Any

import anyio.from_thread
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from ....schema.episode import Episode
from ....schema.errors import Error
from ....schema.maintenance.annotations import annotate_episodes
from ....schema.maintenance.notes import note
from ....schema.storage.catalog import Catalog
from ....schema.storage.folder import DatabaseFolder
from .player_routes import EPISODE_PATH, addressed_episode

_MAX_BODY_BYTES = 1 << 20


class WriteRoutes:
    """Only these have the database open for writing. An episode is addressed as in `PlayerRoutes`."""

    def __init__(self, reading: Catalog) -> None:
        self._catalog = Catalog(DatabaseFolder(reading.folder.path), twin=reading)
        self._catalog.folder.check_writable()

    def routes(self) -> list[Route]:
        return [
            Route(EPISODE_PATH + "/annotation", self._annotate, methods=["POST"]),
            Route(EPISODE_PATH + "/note", self._note, methods=["POST"]),
        ]

    def _annotate(self, request: Request) -> Response:
        episode, name, value = self._read(request, "name", "value")
        annotate_episodes(self._catalog, episode, {str(name or ""): [value]})
        return Response(status_code=204)

    def _note(self, request: Request) -> Response:
        note(self._catalog, *self._read(request, "text", "step"))
        return Response(status_code=204)

    def _read(self, request: Request, first: str, second: str) -> tuple[Episode, Any, Any]:
        """The episode, and two keys of the body."""
        # A browser sends the cookie from the pages of this machine's other ports too, but it says which page asks.
        if request.headers.get("origin", "").partition("://")[2] != request.headers["host"]:
            raise HTTPException(403, "Only the viewer's own page may write.")
        if int(request.headers.get("content-length", _MAX_BODY_BYTES)) >= _MAX_BODY_BYTES:
            raise Error(f"a write states its length, which is under {_MAX_BODY_BYTES:,} bytes.")
        try:
            body = json.loads(anyio.from_thread.run(request.body))
            values = body[first], body[second]
        except (ValueError, LookupError, TypeError, RecursionError):
            raise Error(f"a write is a JSON object with the keys {first} and {second}.") from None
        run, number, digest = map(request.path_params.__getitem__, ("run", "number", "digest"))
        return addressed_episode(self._catalog, run, number, digest), *values
