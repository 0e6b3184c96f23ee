"""What makes the parts of a `part=` job one run, and keeps them apart from the same job run again.

Parts share no lock and may share no disk, so each computes the run's id from the job: its name, settings, policy and
wrappers. A job that is run again computes the same id. So each part also draws an id of its own, and a file names the
parts that its run had when it was written. A run that is deleted or renamed is closed: it keeps the parts that it had,
and gains no others. docs/format.md has the rules.
"""

import collections
import hashlib
import itertools
import json
from collections.abc import Iterable, Iterator, Sequence
from datetime import UTC, datetime

import numpy as np

from ..layout import abridged
from ..records import Closing, RunDescription, WrapperDescription
from .file_summary import FileSummary

_SETTINGS_IN_SHORT_ID = ("env", "env_kwargs", "seed", "max_steps", "gamma", "checkpoint_sha256")
# These must be the same in every call that adds episodes to a run.
FIXED_SETTINGS = (*_SETTINGS_IN_SHORT_ID, "seeds", "reset_options")
_SHORT_ID_ATTEMPTS = 32
# Gymnasium's wrappers that change nothing in an episode. Their arguments may name a machine.
_PASSIVE_WRAPPERS = {"OrderEnforcing", "PassiveEnvChecker", "RecordVideo", "HumanRendering", "SyncVectorEnv"}
UNPLACED = "{}-unplaced"  # The name of a run for the parts of a job that could belong to either of two runs.


def active_wrappers(run: RunDescription) -> list[WrapperDescription]:
    return [wrapper for wrapper in run.get("wrappers", ()) if wrapper["name"] not in _PASSIVE_WRAPPERS]


def job_of(run: RunDescription) -> str:
    """The second half of a run's id. It leaves out what stored ids do, so that `ids_of_job` finds those too."""
    settings = {key: value for key, value in abridged(run).items() if key in FIXED_SETTINGS and value is not None}
    wrappers = [wrapper["name"] for wrapper in run.get("wrappers", ())]
    return _hash([run["name"], settings, run["policy"], wrappers])[:16]


def is_same_job(first: RunDescription, second: RunDescription) -> bool:
    """Whether two runs' parts may join. Weights are compared only if both state a `policy_digest`."""
    weights = {run["policy_digest"] for run in (first, second) if "policy_digest" in run}
    return len(weights) < 2 and len({_hash([job_of(run), active_wrappers(run)]) for run in (first, second)}) == 1


def job_ids(run: RunDescription, unplaced: bool = False) -> Iterator[str]:
    """The ids for a job's first run, its second, and so on. Those for `unplaced` parts are others."""
    job, details = job_of(run), [active_wrappers(run), run.get("policy_digest")]
    return (_hash([job, details, ~attempt if unplaced else attempt])[:16] + job for attempt in itertools.count())


def ids_of_job(run: RunDescription, run_ids: Iterable[str]) -> list[str]:
    """Those of `run_ids` that a run of this job may have. Stored runs may have ids that ignore policy and wrappers."""
    settings = {key: json.dumps(run.get(key), sort_keys=True) for key in _SETTINGS_IN_SHORT_ID}
    texts = (json.dumps([run["name"], settings, attempt]) for attempt in range(_SHORT_ID_ATTEMPTS))
    short_ids = {hashlib.sha256(text.encode()).hexdigest()[:32] for text in texts}
    job = job_of(run)
    return [run_id for run_id in run_ids if run_id.endswith(job) or run_id in short_ids]


def is_in_parts(run: RunDescription) -> bool:
    """Whether a run's id was computed from its job, and not drawn at random."""
    return bool(ids_of_job(run, [run["id"]]))


def parts_of(file: FileSummary) -> frozenset[str]:
    """The parts that a file shows to be of one run. A part with no id is known by the time at which it was created."""
    run, closing = file.description["run"], file.description.get("closing")
    return frozenset([*run.get("parts", [run["created_at"]]), *(closing.get("parts", ()) if closing else ())])


def linked(files: Sequence[FileSummary]) -> list[list[FileSummary]]:
    """The files in groups that have no part in common."""
    group_of: dict[str, frozenset[str]] = {}
    for parts in set(map(parts_of, files)):
        joined = parts.union(*{group_of.get(part, parts) for part in parts})
        group_of |= dict.fromkeys(joined, joined)
    groups = collections.defaultdict(list)
    for file in files:
        groups[group_of[min(parts_of(file))]].append(file)
    return [groups[parts] for parts in sorted(groups, key=min)]


def overlapping(ranges: np.ndarray, others: np.ndarray) -> np.ndarray:
    """For each of `others`, whether it has a number in common with any of `ranges`. Both are rows of [first, last]."""
    firsts, lasts = np.sort(ranges, axis=0).T
    return np.searchsorted(firsts, others[:, 1], "right") > np.searchsorted(lasts, others[:, 0])


def contains(ranges: np.ndarray, numbers: np.ndarray) -> np.ndarray:
    """For each number, whether it lies in any of `ranges`."""
    return overlapping(ranges, np.column_stack([numbers, numbers]))


def closes(file: FileSummary) -> bool:
    """Whether a file says that its run was deleted or renamed."""
    return "closing" in file.description or bool(file.description.get("whole_run"))


def closings_in(files: Iterable[FileSummary]) -> list[Closing]:
    """The closings of a run, oldest first. A deletion that stores none counts as made when its file was written."""
    found = []
    for file in filter(closes, files):
        if "closing" in file.description:
            found.append(file.description["closing"])
        else:  # On S3 a file's version is not a time.
            at = datetime.max if isinstance(file.path, str) else datetime.fromtimestamp(file.key.version / 1e9, UTC)
            found.append({"at": at.isoformat(), "name": "", "parts": [*parts_of(file)], "episodes": None})
    return sorted(found, key=lambda closing: (closing.get("number", -1), closing.get("at", "")))


def is_dated(closing: Closing) -> bool:
    """Whether a closing is of the kind in formats 1 and 2, which tell a run's parts by their times."""
    return "at" in closing


def later_files(files: Sequence[FileSummary]) -> list[FileSummary]:
    """Those files in the folder of a closed run that name a part which it did not have."""
    if not (closings := closings_in(files)):
        return []
    if all(map(is_dated, closings)):
        old = {file.key: file for file in files if "parts" not in file.description["run"]}
        in_time = {file.key: file for file in _in_time(list(old.values()), closings)}
        own = frozenset().union(*map(parts_of, in_time.values()))
        return [file for file in files if not (file.key in in_time if file.key in old else parts_of(file) <= own)]
    deleted = frozenset().union(*(parts_of(file) for file in files if file.description.get("whole_run")))
    # Another run's deletion may have been copied in too, and must not take a renamed run with it.
    renamed = [file for file in files if closes(file) and deleted.isdisjoint(parts_of(file))]
    renamed = [file for file in renamed if not is_dated(file.description["closing"])] or renamed
    own = min(map(parts_of, renamed), key=lambda parts: (len(parts), sorted(parts)), default=deleted)
    return [file for file in files if not parts_of(file) <= own]


def _in_time(files: Sequence[FileSummary], closings: Sequence[Closing]) -> Iterator[FileSummary]:
    """The rule of formats 1 and 2: a part is another run's if it started after a closing, or repeats an episode."""
    by_part = collections.defaultdict(list)
    for file in files:
        by_part[file.description["run"]["created_at"]].append(file)
    for part, group in by_part.items():
        shards = (file.episodes["episode"] for file in group if file.kind == "episodes")
        numbers = np.concatenate([np.empty(0, np.int64), *shards])
        if not any(
            part > max(closing["parts"])  # An earlier part may stand for the run's own, in a compacted file.
            and (part > closing["at"] or contains(ranges_in([closing]), numbers).any())
            for closing in closings
        ):
            yield from group


def ranges_in(closings: Iterable[Closing]) -> np.ndarray:
    """The episodes that a run is known to have had when it was closed, as rows of [first, last]."""
    return np.array([pair for closing in closings for pair in closing["episodes"] or ()], np.int64).reshape(-1, 2)


def _hash(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()
