"""The application, and the server that runs it. Routes are plain functions, so each request has a thread."""

import contextlib
import functools
import mimetypes
import secrets
import socket
from collections.abc import AsyncIterator, Callable
from typing import Any, TypeVar

import uvicorn
from starlette.applications import Starlette
from starlette.middleware import Middleware
from starlette.requests import Request
from starlette.responses import HTMLResponse, Response
from starlette.routing import BaseRoute, Mount, Route
from starlette.staticfiles import StaticFiles

from .... import __version__
from ....schema.errors import Damaged, Error
from ....schema.run import Run
from ....schema.storage.catalog import Catalog
from ....schema.storage.files import retry_if_removed
from ....schema.storage.snapshot import Snapshot
from ...episode_data.image_layouts import check_layout
from ...sql.engine import Engine
from ...sql.restricted import Result
from ...sql.tables import TABLE_NAMES
from ..resources.findings import findings_of
from ..resources.runs import overview
from ..resources.site import STATIC, page, site
from .access import AccessCheck
from .episode_list import QUEUE_ROWS, Listing, first_row
from .player_routes import PlayerRoutes
from .queries import Limits, QueryPool
from .query_process import all_rows, csv_file, result_page
from .responses import error_response, is_abandoned, json_response
from .result_links import result_links
from .run_comparison import RunComparison
from .write_routes import WriteRoutes

T = TypeVar("T")

_MAX_REQUEST_BYTES = 1 << 20  # A query travels in the address.


class _DatabaseRoutes:
    """The page, and the routes about the whole database."""

    def __init__(self, catalog: Catalog, limits: Limits, write: bool) -> None:
        self._catalog, self._write = catalog, write
        self._engine = Engine(catalog)  # Only for the server's own SQL, which therefore never waits for a user's.
        self._queries = QueryPool(catalog.folder.path, limits)
        self._last_comparison = functools.lru_cache(1)(self._compare)

    def routes(self) -> list[Route]:
        return [
            Route("/", self._page),
            Route("/api/site", self._site),
            Route("/api/overview", self._overview),
            Route("/api/episodes", self._episodes),
            Route("/api/queue", self._queue),
            Route("/api/comparison", self._comparison),
            Route("/api/sql", self._sql),
            Route("/api/sql.csv", self._csv),
        ]

    @contextlib.asynccontextmanager
    async def lifespan(self, app: Starlette) -> AsyncIterator[None]:
        try:
            yield
        finally:
            self._queries.close()

    def _page(self, request: Request) -> Response:
        settings = {
            "live": True,
            "write": self._write,
            "database": str(self._catalog.folder.path),
            "tables": list(TABLE_NAMES),
            "limits": self._queries.limits._asdict(),
        }
        return HTMLResponse(page("static", __version__, settings))

    @retry_if_removed
    def _site(self, request: Request) -> Response:
        return json_response(site(self._catalog, self._catalog.all()))

    @retry_if_removed
    def _overview(self, request: Request) -> Response:
        tag, measure = (request.query_params.get(name) or None for name in ("by", "value"))
        return json_response(overview(self._engine, self._catalog, self._catalog.all(), tag, measure))

    @retry_if_removed
    def _episodes(self, request: Request) -> Response:
        runs, fields = self._catalog.all(), request.query_params
        findings = findings_of(*runs)
        listing = Listing(fields, runs, findings)
        try:
            rows = self._listed(request, listing, listing.page_sql(), runs)
        except Damaged:  # The plain list needs no shard. The overview names the file.
            if any(name in ("where", "group") or name.endswith(("_is", "_from", "_to")) for name in fields):
                raise
            findings, listing = [], Listing(fields, runs, [])
            rows = self._listed(request, listing, listing.page_sql(), runs)
        return json_response({**listing.page(rows), "findings": findings})

    @retry_if_removed
    def _queue(self, request: Request) -> Response:
        listing = Listing(request.query_params, runs := self._catalog.all(), findings_of(*runs))
        return json_response(self._listed(request, listing, listing.queue_sql(), runs))

    def _listed(self, request: Request, listing: Listing, query: str, runs: list[Snapshot]) -> list[tuple[Any, ...]]:
        if listing.has_user_sql:
            return self._queries.select(query, listing.params, QUEUE_ROWS, all_rows, lambda: is_abandoned(request))[0]
        table = self._engine.fetch(query, listing.params, runs)
        return list(zip(*(column.to_pylist() for column in table.columns), strict=True))

    def _comparison(self, request: Request) -> Response:
        runs = self._catalog.find_each([request.query_params.get(side, "") for side in "ab"])
        return json_response(self._last_comparison(*runs).page(first_row(request.query_params)))

    def _compare(self, a: Snapshot, b: Snapshot) -> RunComparison:
        return RunComparison(Run(self._catalog, a.id), Run(self._catalog, b.id))

    def _sql(self, request: Request) -> Response:
        rows, remarks = self._select(request, self._queries.limits.shown_rows, result_page)
        links = result_links(rows, self._catalog.all(), self._catalog.names)
        return json_response({**rows, "links": links, "warnings": remarks})

    def _csv(self, request: Request) -> Response:
        content, _ = self._select(request, self._queries.limits.downloaded_rows, csv_file)
        return Response(content, 200, {"Content-Disposition": 'attachment; filename="query.csv"'}, "text/csv")

    def _select(self, request: Request, max_rows: int, read: Callable[[Result, int], T]) -> tuple[T, list[str]]:
        query = request.query_params.get("q", "")
        return self._queries.select(query, None, max_rows, read, lambda: is_abandoned(request))


class Server:
    """The viewer of one database. It listens from the moment that it is made, and answers once it is run."""

    def __init__(
        self,
        catalog: Catalog,
        host: str,
        port: int,
        layout: str | None = None,
        limits: Limits | None = None,
        write: bool = False,
    ) -> None:
        check_layout(layout)
        token, database = secrets.token_hex(24), _DatabaseRoutes(catalog, limits or Limits(), write)
        routes: list[BaseRoute] = [*database.routes(), *PlayerRoutes(catalog, layout).routes()]
        routes += WriteRoutes(catalog).routes() if write else []
        # Windows takes these from its registry, where other programs may have changed them.
        mimetypes.add_type("text/javascript", ".js")
        mimetypes.add_type("text/css", ".css")
        app = Starlette(
            routes=[*routes, Mount("/static", StaticFiles(directory=STATIC, follow_symlink=True))],
            middleware=[Middleware(AccessCheck, token=token, host=host)],
            exception_handlers={Error: error_response},
            lifespan=database.lifespan,
        )
        config = uvicorn.Config(
            app,
            http="h11",
            ws="none",
            log_level="warning",  # The log of requests would show the token.
            proxy_headers=False,
            timeout_graceful_shutdown=2,
            h11_max_incomplete_event_size=_MAX_REQUEST_BYTES,
        )
        self._server = uvicorn.Server(config)
        self._socket = _listen(host, port)
        name = {"0.0.0.0": "127.0.0.1", "::": "[::1]"}.get(host, f"[{host}]" if ":" in host else host)
        self.address = f"http://{name}:{self._socket.getsockname()[1]}/?token={token}"

    def run(self) -> None:
        """Answer requests until Ctrl-C or `stop`."""
        with self._socket:
            self._server.run([self._socket])

    def stop(self) -> None:
        self._server.should_exit = True


def _listen(host: str, port: int) -> socket.socket:
    if not host:  # To a socket this means every address, and an unset shell variable gives it.
        raise Error("--host is empty. Leave it out, or give an address such as 127.0.0.1.")
    try:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except (OSError, TypeError) as error:
        raise Error(f"cannot listen on {host}, port {port}: {error}. Check --host, or try --port 0.") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)  # Otherwise each small answer waits 40 ms.
    return listener
