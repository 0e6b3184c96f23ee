"""`Database.sweep`: records one run for each checkpoint, all on the same seeds."""

import os
import traceback
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from ..schema.description import check_checkpoint, check_name
from ..schema.errors import Error, warn
from ..schema.records import RunDescription
from ..schema.storage.catalog import Catalog
from ..schema.write.new_run import check_new_name
from .checkpoints import Checkpoint, find_checkpoints
from .options import RecordOptions
from .plan import find_existing_run, names_read_once
from .policies.interface import Policy
from .record import Recording


def sweep(
    catalog: Catalog,
    env: Any,
    load: Callable[[Path], Policy],
    checkpoints: str | os.PathLike[str] | Iterable[str | os.PathLike[str]],
    options: RecordOptions,
) -> list[RunDescription]:
    """Record as `Database.sweep` describes, and return the descriptions of the runs that did not fail."""
    if not callable(load):
        raise Error(f"load must be a function from a checkpoint's path to a policy, not {load!r:.80}.")
    name = check_name(options.name)
    found = {check_name(f"{name}/{checkpoint.label}"): checkpoint for checkpoint in find_checkpoints(checkpoints)}
    shared_tags = options.tags or {}
    for field in next(iter(found.values())).tags.keys() & shared_tags.keys():
        raise Error(f"{field!r} is both a tag and a field of the pattern, which becomes a tag. Rename one.")
    for run_name in found:
        check_new_name(catalog.folder, None if options.joins else run_name)
    if not options.has_seeds:
        with names_read_once(catalog):
            stored = (find_existing_run(catalog, run_name) for run_name in found if options.resume)
            options.use_seeds_of(next((run.description for run in stored if run is not None), None))

    runs: dict[str, RunDescription] = {}
    errors: dict[str, BaseException] = {}
    with names_read_once(catalog), Recording(catalog, env, options, len(found)) as recording:
        recording.check_env()
        for run_name, checkpoint in found.items():
            options.tags = {**shared_tags, **checkpoint.tags}
            try:
                sweep_name = "/".join([name, *checkpoint.training])
                runs[run_name] = _load_and_start(recording, load, checkpoint, run_name, sweep_name)
            except Exception as error:
                errors[run_name] = error
        failures = recording.finish()
    errors |= {run_name: failures[run["id"]] for run_name, run in runs.items() if run["id"] in failures}
    reports = [f"{found[key].path}: {_summarize(errors[key])}" for key in found if key in errors]
    if len(errors) == len(found):
        more = f" The other {len(found) - 1} failed too." if len(found) > 1 else ""
        raise Error(f"no checkpoint could be recorded. {reports[0]}{more}") from next(iter(errors.values()))
    for report in reports:
        warn(f"the sweep {name!r} goes without {report}")
    return [run for run_name, run in runs.items() if run_name not in errors]


def _load_and_start(
    recording: Recording, load: Callable[[Path], Policy], checkpoint: Checkpoint, name: str, sweep: str
) -> RunDescription:
    try:
        check_checkpoint(checkpoint.path)
        policy = load(checkpoint.path)
    except Exception:
        recording.skip()
        raise
    return recording.start(policy, name, checkpoint.path, sweep=sweep, checkpoint_step=checkpoint.step)


def _summarize(error: BaseException) -> str:
    """An error in a few words: rollbook's own with its notes, and any other with its type and location."""
    if isinstance(error, Error):
        return " ".join([str(error), *getattr(error, "__notes__", ())])
    frames = traceback.extract_tb(error.__traceback__)
    location = f" (at {frames[-1].filename}:{frames[-1].lineno})" if frames and not error.__cause__ else ""
    return f"{type(error).__name__}: {str(error).strip():.300}{location}"
