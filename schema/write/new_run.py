"""Creates a run."""

import contextlib
import functools
from collections.abc import Iterator, Mapping
from typing import Any

from ..arguments import positive_number
from ..errors import Error
from ..records import RunDescription
from ..storage.folder import DatabaseFolder
from .constants import constants_file
from .run_writer import RunWriter


def create_run(
    folder: DatabaseFolder, run: RunDescription, constants: Mapping[str, Any] | None, shared: bool = False
) -> None:
    """Publish a run with no episodes. Other machines may be creating a `shared` one at the same moment."""
    if not shared:
        check_new_name(folder, run["name"])
    if constants is not None and not isinstance(constants, Mapping):
        raise Error(f"constants must be a dict of arrays by name, not a {type(constants).__name__}.")
    header = constants_file(constants or {})
    folder.create_run(run["id"])
    try:
        folder.publish(run["id"], "run", functools.partial(header.write, description={"kind": "run", "run": run}))
        folder.write_label(run["id"], run["name"], run["tags"])
    except BaseException:
        if not shared:
            folder.discard_run(run["id"])
        raise


def start_run(
    folder: DatabaseFolder,
    run: RunDescription,
    constants: Mapping[str, Any] | None,
    flush_every: float = 30.0,
    **options: Any,
) -> RunWriter:
    """Create a run, and open its only writer. `options` are `RunWriter`'s."""
    positive_number("flush_every", flush_every)
    create_run(folder, run, constants)
    return RunWriter(folder, {"kind": "episodes", "run": run}, flush_every, **options)


@contextlib.contextmanager
def creating_run(
    folder: DatabaseFolder, run: RunDescription, constants: Mapping[str, Any] | None
) -> Iterator[RunWriter]:
    """As `start_run`, for a run that is of no use unless it is whole. If the block fails, it is removed."""
    writer = start_run(folder, run, constants)
    try:
        yield writer
    except BaseException:
        try:
            with contextlib.suppress(Error):
                writer.close()
        finally:
            folder.discard_run(run["id"])
        raise


def check_new_name(folder: DatabaseFolder, name: str | None) -> None:
    """Raise unless the database is writable and has no run of this name."""
    folder.check_writable()
    if name is not None and folder.runs_named(name):
        raise Error(
            f"a run named {name!r} already exists in {folder.path}. Choose another name, or resume it if record or "
            "sweep made it."
        )
