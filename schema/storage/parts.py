"""What makes the parts of a `part=` job one run, and keeps them apart from the same job run again.

Parts share no lock and may share no disk, so each computes the run's id from the job: its name, settings, policy and
wrappers. A job that is run again computes the same id. So a part is known by the time at which it was created, and
deleting or renaming a run stores a `Closing`, which says which parts the run had. docs/format.md has the rules.
"""

import collections
import hashlib
import itertools
import json
from collections.abc import Iterable, Iterator, Sequence
from datetime import UTC, datetime

import numpy as np

from ..description import timestamp
from ..layout import abridged
from ..records import Closing, RunDescription
from .file_summary import FileSummary

_SETTINGS_IN_SHORT_ID = ("env", "env_kwargs", "seed", "max_steps", "gamma", "checkpoint_sha256")
# These must be the same in every call that adds episodes to a run.
FIXED_SETTINGS = (*_SETTINGS_IN_SHORT_ID, "seeds", "reset_options")
_SHORT_ID_ATTEMPTS = 32


def job_of(run: RunDescription) -> str:
    """A hash that the parts of one job have in common. A wrapper's arguments may name a machine, so do not count."""
    settings = {key: value for key, value in abridged(run).items() if key in FIXED_SETTINGS and value is not None}
    wrappers = [wrapper["name"] for wrapper in run.get("wrappers", ())]
    return _hash([run["name"], settings, run["policy"], wrappers])[:16]


def job_ids(run: RunDescription) -> Iterator[str]:
    """The ids for a job's first run, its second, and so on."""
    job = job_of(run)
    return (_hash([job, attempt])[:16] + job for attempt in itertools.count())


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


def part_of(file: FileSummary) -> str:
    """The part that a file came from. One that compaction joined counts as from the earliest."""
    return file.description["run"]["created_at"]


def new_closing(name: str, parts: Iterable[str], numbers: np.ndarray) -> Closing:
    """The `Closing` of a run that has these parts, and episodes with these ascending numbers."""
    ranges = np.split(numbers, np.flatnonzero(np.diff(numbers) != 1) + 1)
    return {
        "at": timestamp(),
        "name": name,
        "parts": sorted(parts),
        "episodes": [[int(some[0]), int(some[-1])] for some in ranges if len(some)],
    }


def closings_in(files: Iterable[FileSummary]) -> list[Closing]:
    """The closings of a run, oldest first. A deletion that stores none counts as made when its file was written."""
    found = []
    for file in files:
        if "closing" in file.description:
            found.append(file.description["closing"])
        elif file.description.get("whole_run"):
            # On S3 a file's version is not a time.
            at = datetime.max if isinstance(file.path, str) else datetime.fromtimestamp(file.key.version / 1e9, UTC)
            found.append({"at": at.isoformat(), "name": "", "parts": [part_of(file)], "episodes": None})
    return sorted(found, key=lambda closing: closing["at"])


def had_episodes(closing: Closing, numbers: np.ndarray) -> np.ndarray:
    """For each number, whether the run is known to have had that episode when it was closed."""
    firsts, lasts = np.array(closing["episodes"] or [], np.int64).reshape(-1, 2).T
    return np.searchsorted(firsts, numbers, "right") > np.searchsorted(lasts, numbers)


def is_run_again(closing: Closing, part: str, numbers: np.ndarray) -> bool:
    """Whether a part that a closed run lacked is of another run: it started later, or repeats an episode."""
    return part > closing["at"] or bool(had_episodes(closing, numbers).any())


def later_files(files: Sequence[FileSummary], closings: Sequence[Closing]) -> list[FileSummary]:
    """Those files that come from running the job again, and so are no part of the closed run."""
    if not closings:
        return []
    numbers: dict[str, list[np.ndarray]] = collections.defaultdict(lambda: [np.empty(0, np.int64)])
    for file in files:
        if file.description["kind"] == "episodes":
            numbers[part_of(file)].append(file.episodes["episode"])
    later = {
        part
        for part in set(map(part_of, files))
        for closing in closings
        # An earlier part may stand for the run's own, in a file that compaction joined.
        if part > max(closing["parts"]) and is_run_again(closing, part, np.concatenate(numbers[part]))
    }
    return [file for file in files if part_of(file) in later]


def _hash(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()
