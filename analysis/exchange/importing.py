"""Stores another tool's dataset as a new run. An import that fails leaves no run behind."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType

from ...schema.description import describe_run
from ...schema.errors import Error, listing, warn
from ...schema.records import RunDescription
from ...schema.runtime.terminal import progress_bar
from ...schema.storage.folder import DatabaseFolder
from ...schema.storage.windows import resolved, with_long_names
from ...schema.write.new_run import creating_run
from .findings import Findings
from .formats import describe_importable, readers
from .minari.reader import datasets_root
from .source import check_has_data
from .storing import store_episodes


def import_run(
    folder: DatabaseFolder, source: str | os.PathLike[str], name: str | None, progress: bool | None
) -> RunDescription:
    """Import as `Database.import_` describes, and return the run's description."""
    folder.check_writable()
    findings = Findings()
    with _explaining_errors(source), contextlib.ExitStack() as opened:
        path, reader = _find_dataset(source)
        dataset = reader.read(path, opened, findings)
        if not dataset.episode_count:
            raise Error("\n".join([f"{source} holds no episodes.", *findings.sentences()]))
        name = dataset.name if name is None else name
        if isinstance(name, str) and folder.runs_named(name):
            raise Error(
                f"a run named {name!r} already exists in {folder.path}. Give another name= (--name), "
                "or delete that run if an import was killed before it was complete."
            )
        # With a planned count, the run shows as incomplete if this process is killed.
        run = describe_run(name=name, planned_episodes=dataset.episode_count, **dataset.provenance)
        with creating_run(folder, run, dataset.constants) as run_writer:
            run_writer.show_warning = lambda message: warn(f"{source}: {message}")

            def status() -> tuple[int, str]:
                return run_writer.finished, f"episodes, {run_writer.progress().steps:,} steps"

            with progress_bar(progress, name, dataset.episode_count, status):
                store_episodes(run_writer, dataset.episodes, findings.not_data)
            run_writer.finish()
    for sentence in findings.sentences():
        warn(f"{source}: {sentence}")
    return run


@contextlib.contextmanager
def _explaining_errors(source: str | os.PathLike[str]) -> Iterator[None]:
    """Turn what h5py, Arrow, Pillow, JSON and the readers raise for a damaged file into an `Error`."""
    try:
        yield
    except PermissionError as error:
        raise Error(f"cannot import {source}: no permission to read {error.filename or 'it'}.") from error
    except (OSError, ValueError, LookupError, TypeError, AttributeError, RuntimeError) as error:
        if isinstance(error, Error):
            raise
        cause = str(error)
        if isinstance(error, KeyError):
            cause = f"something that it needs is missing or damaged: {error}"
        raise Error(f"cannot import {source}: {cause}. Nothing was stored. Copy or download it again.") from error


def _find_dataset(source: str | os.PathLike[str]) -> tuple[Path, ModuleType]:
    """The dataset that a path or a Minari id names, and the first reader that recognises it."""
    path = with_long_names(Path(source).expanduser())
    if not path.exists():
        path = datasets_root() / source
        if not (path / "data").is_dir():
            raise Error(
                f"there is no file or folder {source}. Check the path. "
                f"There is no Minari dataset of that id in {datasets_root()}: `minari download` fetches one."
            )
    # Hugging Face's cache links each file to one that is named by its hash, away from the files that belong with it.
    path = path.absolute() if path.is_file() and path.suffix and not resolved(path).suffix else resolved(path)
    if (path / "rollbook.json").exists():
        raise Error(f"{source} is a rollbook database. Use merge to copy its runs.")
    if path.is_dir() and not any(reader.recognises(path) for reader in readers()):
        path = _only_dataset_inside(path, source)
    for reader in readers():
        if reader.recognises(path):
            return path, reader
    check_has_data(path)
    raise Error(f"{path} is not {describe_importable()}. Store other formats with db.writer.")


def _only_dataset_inside(folder: Path, source: str | os.PathLike[str]) -> Path:
    paths = {path for reader in readers() if hasattr(reader, "search") for path in reader.search(folder)}
    if not paths:
        raise Error(f"{source} holds no dataset. Name {describe_importable()}.")
    if len(paths) > 1:
        names = sorted(path.relative_to(folder).as_posix() for path in paths)
        raise Error(f"{source} holds several datasets: {listing(names)}. Name one of them.")
    return paths.pop()
