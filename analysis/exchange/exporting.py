"""Writes selected episodes in another tool's format. An export that fails leaves no partial output."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from ...schema.episode import Episode
from ...schema.errors import Error, suggest
from ...schema.layout import row_count
from ...schema.runtime.terminal import progress_bar
from ..output_files import PathLike, creating, destination, local_path
from .formats import ExportJob, Format, export_formats
from .omissions import Omissions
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
    target, folder = local_path(path), chosen.load_output_folder()
    if folder is None:
        target = destination(path, [target.suffix.lower()], overwrite)
    else:
        folder.check(target, overwrite)
    if not episodes:
        raise Error("no episode matches, so there is nothing to export.")

    table, omissions = StepTable(episodes, columns), Omissions(format)
    constants = {run.id: run.constants for run in {episode.run for episode in episodes}}
    episodes_done = 0

    def report_progress(fraction: float) -> None:
        nonlocal episodes_done
        episodes_done = int(fraction * len(episodes))

    with (
        progress_bar(progress, target.name, len(episodes), lambda: (episodes_done, "episodes")),
        creating(target) if folder is None else folder.creating(target) as temporary,
    ):
        job = ExportJob(table, constants, temporary, target, omissions, report_progress)
        _list_common_omissions(chosen, job)
        chosen.load_writer()(job)
    omissions.warn()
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


def _list_common_omissions(format: Format, job: ExportJob) -> None:
    """List what follows from the format's row in the table. Its writer lists the rest."""
    table, omissions = job.table, job.omissions
    if table.fields_of("frame") and not (format.is_for_robots and table.frames()):
        omissions.leave_out("frame", "write videos instead")
    if format.steps_only:
        for field in table.fields_of("reset_info"):
            omissions.leave_out(field.name, "not part of a step")
        for name in sorted({name for of_run in job.constants.values() for name in of_run} - {*format.constants}):
            omissions.leave_out(f"constants.{name}", "not part of a step")
        if any(group.run.description.get("reset_options") for group in table.groups):
            omissions.leave_out("reset_options", "not part of a step")
    if format.name != "parquet":
        held = table.identifiers() if format.name in ("csv", "npz", "d4rl") else ["success"] * format.is_for_robots
        for name in sorted(table.annotations().keys() - held):
            omissions.leave_out(name, "an annotation: export as parquet")
    episode_count = table.tracks["order"][-1] + 1
    if not format.multi_agent and len(table.tracks) > episode_count:
        omissions.note("holds each agent's track as an episode of its own.")
