"""Creates a run or finds the one to resume, and works out which of its episodes remain to be recorded."""

import collections
import contextlib
import functools
import json
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from ..schema.errors import Error, NotFound, warn
from ..schema.records import RunDescription
from ..schema.run import Run
from ..schema.storage.catalog import Catalog
from ..schema.storage.parts import FIXED_SETTINGS, active_wrappers, job_ids
from ..schema.storage.snapshot import Snapshot
from ..schema.values import NotStorable, equals_stored
from ..schema.write.new_run import create_run
from ..schema.write.run_writer import RunWriter
from .options import RecordOptions
from .policies.identity import policy_change
from .seeding import first_seed

_MAX_SHOWN = 400  # Characters of a setting, in a message.


class RunPlan(NamedTuple):
    """A run that exists in the database, and the episodes that this call is to add to it."""

    run: RunDescription
    numbers: Sequence[int]  # Of the episodes to record.
    exclusive: bool  # This call created the run and no other writes to it, so it may be discarded if empty.


class RunsByName:
    """Finds runs with one reading of every run's name. A sweep looks for thousands."""

    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog

    @functools.cached_property
    def _ids(self) -> dict[str | None, list[str]]:
        run_ids, ids = self._catalog.folder.run_ids(), collections.defaultdict(list)
        for run_id, name in zip(run_ids, self._catalog.folder.current_names(run_ids), strict=True):
            ids[name].append(run_id)
        return ids

    def find(self, name: str | None) -> Snapshot | None:
        if name is None or not self._catalog.folder.exists():
            return None
        run_ids = self._ids[name] or self._catalog.folder.runs_named(name)
        with contextlib.suppress(NotFound):
            if len(run_ids) == 1 and (run := self._catalog.get(run_ids[0])).label["name"] == name:
                return run
        with contextlib.suppress(NotFound):  # Runs that share a name go by NAME@ID.
            return self._catalog.find(name) if run_ids or "@" in name else None
        return None


def plan_run(catalog: Catalog, run: RunDescription, stored: Snapshot | None, options: RecordOptions) -> RunPlan:
    """Create the run, unless `resume` or `part` has found the `stored` one to go on with.

    `run` describes what was requested. Its seed is None if none was given.
    """
    part, parts = options.part or (0, 1)
    if stored is None:
        seed = None if "seeds" in run else first_seed(run["seed"], options.episodes)
        run = run | {"seed": seed, "planned_episodes": options.episodes}
        if options.part is not None:
            run["id"] = _id_for_parts(catalog, run)
        create_run(catalog.folder, run, options.constants, shared=options.part is not None)
        return RunPlan(run, range(part, options.episodes, parts), options.part is None)

    _check_settings(stored, run)
    _warn_of_unused_options(catalog, stored, run, options)
    planned = max(stored.planned or 0, options.episodes)
    if "seeds" not in stored.description:
        first_seed(stored.description["seed"], planned)
    elif planned > len(stored.description["seeds"]):
        raise Error(f"the run {run['name']!r} has a list of seeds, and no more episodes than that. Leave episodes out.")
    run = stored.description | {"planned_episodes": planned}
    if catalog.folder.label(stored.id) is None:  # The process that created the run was killed halfway.
        catalog.folder.write_label(stored.id, stored.label["name"], stored.label["tags"])
    if planned != stored.planned:  # Store the new count first, so that the run shows as incomplete meanwhile.
        RunWriter(catalog.folder, {"kind": "episodes", "run": run}).close(even_if_empty=True)
    missing = np.setdiff1d(np.arange(part, planned, parts), stored.recorded_numbers)
    return RunPlan(run, missing.tolist(), False)


def _settings_as_json(run: RunDescription) -> dict[str, str]:
    settings: dict[str, object] = {key: run.get(key) for key in FIXED_SETTINGS if key != "checkpoint_sha256"}
    settings["wrappers"] = active_wrappers(run)
    return {key: json.dumps(value, sort_keys=True) for key, value in settings.items()}


def _change(key: str, old: str, new: str) -> str:
    """A setting's two values. Of long ones, such as lists of seeds, only the part where they first differ."""
    if max(len(old), len(new)) > _MAX_SHOWN:
        first = next((i for i, pair in enumerate(zip(old, new, strict=False)) if pair[0] != pair[1]), 0)
        start = max(0, first - _MAX_SHOWN // 4)
        old, new = (f"{'...' * bool(start)}{text[start : start + _MAX_SHOWN // 2]}..." for text in (old, new))
    return f"{key} was {old} and is now {new}"


def _check_settings(stored: Snapshot, run: RunDescription) -> None:
    """Refuse to add to a run whose settings differ. Other package versions only cause a warning."""
    before = stored.description
    if "parent" in before:
        raise Error(f"the run {run['name']!r} is a branch, so it cannot be resumed. Choose another name.")
    if before["seed"] is None and not isinstance(before.get("seeds"), list):
        raise Error(f"the run {run['name']!r} was not made by record, so it cannot be resumed. Choose another name.")
    if run["seed"] is None and "seeds" not in run:
        run = run | {"seed": before["seed"]}
        if "seeds" in before:
            run["seeds"] = before["seeds"]
    old, new = _settings_as_json(before), _settings_as_json(run)
    changed = [_change(key, old[key], new[key]) for key in old if old[key] != new[key]]
    if changed := changed + list(filter(None, [policy_change(before, run)])):
        raise Error(
            f"the run {run['name']!r} was recorded with other settings: {'; '.join(changed)}. "
            "Give the same ones, or choose another name."
        )
    versions = [
        f"{package} was {version} and is now {run['versions'][package]}"
        for package, version in before["versions"].items()
        if run["versions"].get(package, version) != version
    ]
    if versions:
        warn(f"the run {run['name']!r} continues with other packages than it was started with: {'; '.join(versions)}.")


def _warn_of_unused_options(catalog: Catalog, stored: Snapshot, run: RunDescription, options: RecordOptions) -> None:
    """Tags, labels and constants are stored when a run is created, so other ones that come later have no effect."""

    def holds(kept: Mapping[str, object], given: Mapping[str, object]) -> bool:
        return all(json.dumps(kept.get(key), sort_keys=True) == json.dumps(given[key], sort_keys=True) for key in given)

    unused = []
    if not holds(stored.description["tags"], run["tags"]) and not holds(stored.label["tags"], run["tags"]):
        unused.append("tags")
    if not holds(stored.description["labels"], run["labels"]):
        unused.append("labels")
    with contextlib.suppress(Error, NotStorable):  # Another part may not have written the constants yet.
        if options.constants and not equals_stored(options.constants, Run(catalog, stored.id).constants):
            unused.append("constants")
    if unused:  # The run is not named, so that a sweep warns once.
        warn(
            f"a run that is continued keeps its {' and '.join(unused)}, so the ones given now have no effect. "
            "Give the same ones, or choose another name. db.tag (rollbook tag) changes tags."
        )


def _id_for_parts(catalog: Catalog, run: RunDescription) -> str:
    """A run id that every `part` computes alike, without coordination. It skips ids of deleted or renamed runs.

    The random id that `run` came with stays in it, as the id of this part.
    """
    run["parts"] = [run["id"]]

    def is_free(run_id: str) -> bool:
        label = catalog.folder.label(run_id)
        return not catalog.folder.was_deleted(run_id) and (label is None or label["name"] == run["name"])

    return next(filter(is_free, job_ids(run)))
