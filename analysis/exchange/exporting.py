"""Writes selected episodes in another tool's format. An export that fails leaves no partial output."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from ...schema.episode import Episode
from ...schema.errors import Error, suggest
from ...schema.layout import row_count
from ...schema.runtime.terminal import progress_bar
from ...schema.storage.files import writing
from ..output_files import PathLike, already_exists, creating, creating_folder, destination, local_path
from .formats import Format, export_formats, load
from .job import NO_PLACE, ExportJob
from .step_table import StepTable


def export(
    episodes: Sequence[Episode],
    path: PathLike,
    format: str,
    overwrite: bool,
    progress: bool | None,
    columns: Mapping[str, str] | None = None,
) -> Path:
    """Export as `Database.export` describes, and return the path of the file or folder."""
    chosen = _checked_format(format, path)
    _check_columns(columns)
    target, writer = local_path(path), load(chosen.writer)
    if hasattr(writer, "output_folder"):
        with writing(target):
            if target.is_file():
                raise Error(f"cannot write {target}: it is a file, and {chosen.description} is a folder.")
            folder = writer.output_folder(target)
            if any(folder.glob("[!.]*")) and not overwrite:
                raise already_exists(target)
        output = creating_folder(folder)
    else:
        output = creating(destination(path, [target.suffix.lower()], overwrite))
    if not episodes:
        raise Error("no episode matches, so there is nothing to export.")

    constants = {run.id: run.constants for run in {episode.run for episode in episodes}}
    job, count = ExportJob(format, StepTable(episodes, columns), constants, target), len(episodes)
    _leave_out_what_has_no_place(job, chosen.holds)
    if "agents" not in chosen.holds and len(job.table.tracks) > count:
        job.note("holds each agent's track as an episode of its own.")
    with progress_bar(progress, target.name, count, lambda: (int(job.done * count), "episodes")), output as job.path:
        writer.write(job)
    job.warn()
    return target


def _check_columns(columns: object) -> None:
    if columns is None:
        return
    if not isinstance(columns, Mapping) or not all(isinstance(source, str) for source in columns.values()):
        raise Error(f"columns must be a dict such as {{'reward': 'derived.v1.r'}}, not {columns!r:.80}.")
    for name, source in columns.items():
        if name not in ("reward", "action"):
            raise Error(f"only 'reward' and 'action' can be taken from another column, and not {name!r}.")
        if row_count(source.partition(".")[0], 2) != 2:
            raise Error(f"{source!r} does not have one row for each step. Make a column of it with db.add_columns.")


def _checked_format(name: str, path: PathLike) -> Format:
    """The format of that name, unless the path's ending belongs to another."""
    formats = export_formats()
    if not isinstance(name, str) or name not in formats:
        raise Error(f"there is no format {name!r}. {suggest(str(name), formats, 'formats')}")
    ending = local_path(path).suffix.lower()
    implied = [format.name for format in formats.values() if ending in format.endings]
    if implied and name not in implied:
        raise Error(f"{path} is named like a {implied[-1]} file, but the format is {name}. Change one of them.")
    return formats[name]


def _leave_out_what_has_no_place(job: ExportJob, holds: tuple[str, ...]) -> None:
    """List what follows from the format's row in the table. Its writer lists the rest."""
    table = job.table
    if table.fields_of("frame") and not ("frames" in holds and table.frames()):
        job.leave_out("frame", "write videos instead")
    for field in table.fields_of("reset_info") if "resets" not in holds else ():
        job.leave_out(field.name, NO_PLACE)
    for run in table.runs:
        for name in sorted(f"constants.{name}" for name in job.constants[run.id]):
            if name not in holds or "source" not in run.description:
                job.leave_out(name, NO_PLACE)
        if run.description.get("reset_options") and "resets" not in holds:
            job.leave_out("reset_options", NO_PLACE)
    for name in table.annotations if "annotations" not in holds else ():
        if name != "success" or name not in holds:
            job.leave_out(name, "an annotation: export as parquet")
