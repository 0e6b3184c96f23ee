"""`Database.sweep` and `Database.grid`: a run for each checkpoint or combination of settings, all on the same seeds."""

import copy
import functools
import itertools
import json
import math
import os
import traceback
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ..schema.description import as_json, check_checkpoint, check_name
from ..schema.errors import Error, warn
from ..schema.records import RunDescription
from ..schema.storage.catalog import Catalog
from ..schema.write.new_run import check_new_name
from .checkpoints import Checkpoint, find_checkpoints
from .envs.training_env import TrainingEnv
from .options import RecordOptions
from .policies.dispatch import check_policy
from .policies.interface import Policy
from .record import Recording

_MAX_RUNS = 10_000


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

    def start(run_name: str, checkpoint: Checkpoint, recording: Recording) -> RunDescription:
        check_checkpoint(checkpoint.path)
        own = copy.copy(options)
        own.name, own.tags, own.checkpoint = run_name, {**shared_tags, **checkpoint.tags}, checkpoint.path
        own.sweep, own.checkpoint_step = "/".join([name, *checkpoint.training]), checkpoint.step
        return recording.start(load(checkpoint.path), own)

    points = {key: _Point(str(one.path), functools.partial(start, key, one)) for key, one in found.items()}
    return _record_each(catalog, env, options, points, "sweep", "checkpoint")


def grid(
    catalog: Catalog, env: Any, policy: Policy, settings: Mapping[str, Iterable[Any]], options: RecordOptions
) -> list[RunDescription]:
    """Record as `Database.grid` describes, and return the descriptions of the runs that did not fail."""
    check_policy(policy)
    name, shared_tags, shared_kwargs = check_name(options.name), options.tags or {}, options.env_kwargs or {}
    values = _checked_settings(settings)
    for key in values.keys() & {*shared_tags, *shared_kwargs}:
        raise Error(f"{key!r} is a setting of the grid, so leave it out of tags and env_kwargs.")

    def start(run_name: str, settings: dict[str, Any], recording: Recording) -> RunDescription:
        own = copy.copy(options)
        own.name, own.tags = run_name, {**shared_tags, **as_json(settings)}
        own.env_kwargs = {**shared_kwargs, **copy.deepcopy(settings)}
        recording.training_env = TrainingEnv(env, own.env_kwargs)
        return recording.start(policy, own)

    # A run's name spells its settings as they were first given, perhaps in another order, or 1 for 1.0.
    stored = {
        run.label["name"]: own
        for run in (catalog.all() if options.resume else ())
        if run.label["name"].startswith(f"{name}/")
        for own in [{key: run.label["tags"].get(key) for key in values}]
        if sorted(run.label["name"][len(name) + 1 :].split(",")) == sorted(_label(own).split(","))
    }
    points = {}
    for combination in itertools.product(*values.values()):
        own = dict(zip(values, combination, strict=True))
        run_name, wanted = check_name(f"{name}/{_label(own)}"), as_json(own)
        if run_name not in stored:
            run_name = next((old for old, its in stored.items() if its == wanted and old not in points), run_name)
        own |= {key: old for key, old in stored.get(run_name, {}).items() if type(own[key]) in (int, float)}
        points[run_name] = _Point(_label(own), functools.partial(start, run_name, own))
    return _record_each(catalog, env, options, points, "grid", "combination")


def _label(settings: Mapping[str, Any]) -> str:
    return ",".join(f"{key}={_text(value)}" for key, value in settings.items())


def _text(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(as_json(value), separators=(",", ":"))


def _checked_settings(settings: Any) -> dict[str, list[Any]]:
    if not isinstance(settings, Mapping) or not settings:
        raise Error(f"settings must be a dict of lists, such as {{'gravity': [-5, -10]}}, not {settings!r:.80}.")
    found = {}
    for key, values in settings.items():
        if not isinstance(key, str) or isinstance(values, str | Mapping) or not isinstance(values, Iterable):
            raise Error(f"the setting {key!r} needs a name and a list of values, not {values!r:.80}.")
        listed = itertools.islice(values, _MAX_RUNS + 1)
        found[key] = [one.item() if isinstance(one, np.generic) else one for one in listed]
        if not 0 < len(found[key]) == len(set(map(_text, found[key]))):
            raise Error(f"the setting {key!r} needs at least one value, and none twice. It has {found[key]!r:.80}.")
    if math.prod(map(len, found.values())) > _MAX_RUNS:
        raise Error(f"these settings have over {_MAX_RUNS:,} combinations, which is the limit. Give fewer values.")
    return found


class _Point(NamedTuple):
    label: str  # For messages.
    start: Callable[[Recording], RunDescription]


def _record_each(
    catalog: Catalog, env: Any, options: RecordOptions, points: Mapping[str, _Point], kind: str, noun: str
) -> list[RunDescription]:
    """Record each point under its name. One that fails is named in a warning, unless all do."""
    for run_name in points:
        check_new_name(catalog.folder, None if options.joins else run_name)
    runs: dict[str, RunDescription] = {}
    errors: dict[str, BaseException] = {}
    with Recording(catalog, env, options) as recording:
        if not options.has_seeds:
            stored = filter(None, map(recording.stored.find, points if options.resume else ()))
            options.use_seeds_of(next((run.description for run in stored), None))
        if kind == "sweep":  # Its runs share one environment.
            recording.check_env()
        for position, (run_name, point) in enumerate(points.items(), 1):
            recording.runs_to_follow = len(points) - position
            try:
                runs[run_name] = point.start(recording)
            except Exception as error:
                errors[run_name] = error
        failures = recording.finish()
    errors |= {run_name: failures[run["id"]] for run_name, run in runs.items() if run["id"] in failures}
    reports = [f"{point.label}: {_summarize(errors[key])}" for key, point in points.items() if key in errors]
    if len(errors) == len(points):
        more = f" The other {len(points) - 1} failed too." if len(points) > 1 else ""
        raise Error(f"no {noun} could be recorded. {reports[0]}{more}") from next(iter(errors.values()))
    for report in reports:
        warn(f"the {kind} {options.name!r} goes without {report}")
    return [run for run_name, run in runs.items() if run_name not in errors]


def _summarize(error: BaseException) -> str:
    """An error in a few words: rollbook's own with its notes, and any other with its type and location."""
    if isinstance(error, Error):
        return " ".join([str(error), *getattr(error, "__notes__", ())])
    frames = traceback.extract_tb(error.__traceback__)
    location = f" (at {frames[-1].filename}:{frames[-1].lineno})" if frames and not error.__cause__ else ""
    return f"{type(error).__name__}: {str(error).strip():.300}{location}"
