"""The commands that show a database in a web browser: serve and report."""

import contextlib
import sys
import warnings
from typing import Annotated

import typer

from .. import analysis
from ..schema.errors import DataWarning
from ..schema.runtime.terminal import printable
from .options import DatabaseArgument, LayoutOption, ProgressOption, open_database
from .selection import Selection


def serve(
    database: DatabaseArgument,
    port: Annotated[int, typer.Option(min=0, max=65535, help="The port to listen on. 0 takes a free one.")] = 8765,
    host: Annotated[str, typer.Option(help="The address to listen on. By default, only this machine.")] = "127.0.0.1",
    layout: LayoutOption = None,
    write: Annotated[bool, typer.Option("--write", help="Let the pages write notes and annotations.")] = False,
) -> None:
    """Browse a database in a web browser, query it, and watch any episode, even during a recording.

    It prints the address to open, with a token that lets you in. Without --write, it only reads.

    Example: `rollbook serve lab`
    """
    from ..analysis.web.server.app import Server
    from ..database import open

    # Not `open_database`, since the viewer leaves even a shared index as it is.
    with open(database, read_only=True) as db, warnings.catch_warnings(), contextlib.suppress(KeyboardInterrupt):
        warnings.simplefilter("ignore", DataWarning)  # The pages say these things, and keep them up to date.
        server = Server(db._catalog, host, port, layout, write=write)
        print(server.address, flush=True)
        print("Open that address in a browser. Ctrl-C stops the viewer.", file=sys.stderr)
        server.run()


def report(
    database: DatabaseArgument,
    output: Annotated[str, typer.Option("--output", "-o", metavar="FOLDER", help="The folder for the site.")],
    selection: Selection,
    layout: LayoutOption = None,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace an earlier report.")] = False,
    progress: ProgressOption = None,
) -> None:
    """Write a site that opens without a server: every run, and a player for some episodes.

    The flags choose the episodes that get a player. By default they are the best, median and worst of each
    run, up to 60 in all.

    Example: `rollbook report lab -o report --order-by total_reward --limit 10`
    """
    with open_database(database) as db:
        chosen = None if selection == Selection() else [] if selection.limit == 0 else selection.episodes(db)
        page = analysis.report(db, output, episodes=chosen, layout=layout, overwrite=overwrite, progress=progress)
    print(printable(str(page)))


COMMANDS = (serve, report)
