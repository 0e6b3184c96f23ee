"""What may bias a statistic of recorded episodes: some are left out, are copies, or have another score."""

import collections
import contextlib
import hashlib
import itertools
import pickle
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ...schema.columns import Columns
from ...schema.errors import Error
from ...schema.layout import known_returns, lacks_rewards
from ...schema.storage.snapshot import Snapshot
from ..sql.outcomes import OUTCOME_COLUMNS, outcomes_of
from .columns import Relation, aggregate_by
from .groups import describe_groups
from .results import Bias, first_few

RETURNS = ("total_reward", "discounted_return", "reward_per_step")
_FEWEST_COPIES = 4  # Fewer copies than this are often chance, in a small environment.
_SAMPLES = (8, 48)  # How many episodes are read to compare them: a few, and more if those are not all different.


class Chosen(NamedTuple):
    """Some of a run's finished episodes."""

    run: Snapshot
    name: str
    positions: NDArray[np.intp]  # In `run.finished`.

    def field(self, name: str) -> np.ndarray:
        """A field of EPISODE_ROW."""
        return self.run.finished.rows[name][self.positions]


Groups = Mapping[str, Sequence[Chosen]]  # Each group's episodes, by the group's description.


def chosen_episodes(relation: Relation, by: list[str], runs: Mapping[str, Snapshot]) -> Groups:
    """The finished episodes that each group's rows come from, as far as their runs are known."""
    name = "min(run::VARCHAR)" if "run" in map(str.lower, relation.columns) else "NULL"
    table = aggregate_by(
        relation, by, f"{name} AS name, list(try_cast(episode AS BIGINT)) AS numbers", "run_id::VARCHAR"
    )
    lists, groups = table["numbers"].combine_chunks(), collections.defaultdict(list)
    numbers, ends = lists.flatten().fill_null(-1).to_numpy(), lists.offsets.to_pylist()
    for group, run_id, run_name, start, stop in zip(
        describe_groups(table, by),
        *(table.column(len(by) + at).to_pylist() for at in (0, 1)),
        ends,
        ends[1:],
        strict=False,
    ):
        if run := runs.get(run_id):
            positions = run.positions(numbers[start:stop])
            if stop - start > 1:  # Rows of steps or of agents repeat their episodes.
                positions.sort()
                positions = positions[np.diff(positions, prepend=-1) > 0]
            if len(positions) and positions[0] >= 0:
                groups[group].append(Chosen(run, run_name or run.label["name"], positions))
    return groups


def episode_biases(groups: Groups, value: str, copies: Mapping[str, int]) -> Iterator[Bias]:
    """`value` is the name of the column that is measured, in lower case. `copies` counts each group's."""
    by_run: dict[str, tuple[Chosen, np.ndarray]] = {}
    for part in itertools.chain(*groups.values()):
        if part.run.id not in by_run:
            by_run[part.run.id] = part, np.zeros(len(part.run.numbers), bool)
        by_run[part.run.id][1][part.positions] = True
    runs = [part._replace(positions=np.flatnonzero(is_chosen)) for part, is_chosen in by_run.values()]
    if incomplete := [f"run {name!r}" for run, name, _ in runs if not run.complete]:  # The query has warned of it.
        yield Bias(f"{first_few(incomplete)} {'is' if len(incomplete) == 1 else 'are'} incomplete")
    yield from _interrupted(runs)
    yield from _deleted(runs)
    yield from _identical(groups, copies)
    if value == "success":
        yield from _mixed_success(runs)
    elif value in RETURNS:
        yield from _other_reported_return(runs)
    elif value == "reported_return":  # The cure has been taken.
        yield from (Bias(bias.brief) for bias in _other_reported_return(runs))


def _mixed_success(runs: Sequence[Chosen]) -> Iterator[Bias]:
    if any("success" in run.notes.types for run, _, _ in runs):
        flags = np.concatenate([np.isin(run.numbers[at], run.notes.counted("success").episode) for run, _, at in runs])
        if flags.any() and not flags.all():
            yield Bias(f"success is annotated in {flags.sum():,} episodes, and the environment's in {(~flags).sum():,}")


def _interrupted(runs: Sequence[Chosen]) -> Iterator[Bias]:
    total, biased = 0, []
    for run, name, positions in runs:
        numbers = run.interrupted.rows["episode"][run.interrupted.rows["length"] > 0]
        total += len(numbers)
        # Episodes are numbered as they start. Nothing favours the short ones among those that started before every
        # interrupted one, or in a single loop that was stopped once. An incomplete run has its own warning.
        overtaken = len(numbers) and numbers.min() < run.numbers[positions[-1]]
        if run.complete and (overtaken or (len(numbers) > 1 and len(positions) == len(run.numbers))):
            biased.append(f"run {name!r} ({len(numbers):,}, beside {len(run.numbers):,} finished)")
    if total:
        message = (
            f"interrupted episodes are left out of {first_few(biased)}. Long episodes are the likeliest to be cut off, "
            "so the rest are biased toward short ones. Choose a number N beforehand, step until the first N episodes "
            'have all finished, and keep only those: --where "episode < N".'
        )
        yield Bias(f"interrupted episodes ({total:,}) are left out", message if biased else "")


def _deleted(runs: Sequence[Chosen]) -> Iterator[Bias]:
    if counts := {name: len(run.deleted) for run, name, _ in runs if len(run.deleted)}:
        named = [f"run {name!r} ({count:,})" for name, count in counts.items()]
        yield Bias(
            f"episodes were deleted ({sum(counts.values()):,})",
            f"episodes were deleted from {first_few(named)}. If they were chosen by how they went, the rest are "
            "biased: record the run again under another name.",
        )


def _identical(groups: Groups, copies: Mapping[str, int]) -> Iterator[Bias]:
    if counted := [f"{count:,} of {group}" for group, count in copies.items()]:
        yield Bias(f"episodes that repeat another's seed and course ({first_few(counted)}) add no evidence")
    repeated = []
    for group, parts in groups.items():
        if group not in copies and sum(len(part.positions) for part in parts) > _FEWEST_COPIES:
            different, compared = _count_different(parts) or (0, 0)
            if compared - different >= _FEWEST_COPIES:
                first = "first " * (compared < sum(len(part.positions) for part in parts))
                repeated.append(f"only {different:,} of the {first}{compared:,} episodes of {group} differ")
    if repeated:
        yield Bias(
            first_few(repeated),
            f"{first_few(repeated)}, and the rest are identical. Unless they repeat by chance, they say nothing of "
            "other starts. Vary the start states, or sample the actions.",
        )


def _other_reported_return(runs: Sequence[Chosen]) -> Iterator[Bias]:
    named, column = [], OUTCOME_COLUMNS.index("reported_return")
    for chosen in runs:
        if not any(b'"episode"' in file.forms for file in chosen.run.files):
            continue  # The index shows that there is no info.episode, so no file need be opened.
        try:
            outcomes = outcomes_of(chosen.run)
        except (Error, OSError):  # Returns come from the index, and stay readable where a shard is not.
            continue
        if not (has_return := outcomes.known[chosen.positions, column]).any():
            continue
        rows = chosen.run.finished.rows[chosen.positions]
        known, stored = has_return & ~lacks_rewards(rows), rows["total_reward"]
        reported = outcomes.values[chosen.positions, column][known]
        # Environments sum in single precision, and Stable-Baselines3's Monitor rounds.
        if not np.allclose(reported, stored[known], rtol=1e-4, atol=1e-3, equal_nan=True):
            stored_mean = known_returns(rows).mean()
            named.append(f"run {chosen.name!r} (a mean of {reported.mean():.4g}, against {stored_mean:.4g} stored)")
    if named:
        yield Bias(
            "the environment's own reported_return differs from the stored return",
            f"reported_return differs from the stored return in {first_few(named)}, as where a wrapper clips or scales "
            "rewards, or ends an episode at each life. For the environment's own score, use reported_return of the "
            "table outcomes (--value reported_return).",
        )


def count_copies(parts: Sequence[Chosen]) -> int:
    """How many of these episodes were played again from the same seed, with the same course.

    A branch's episodes all have their parent's seed, and are independent draws even where they are equal.
    """
    if len(parts) == 1 and len(parts[0].positions) == 1:
        return 0
    digests = [
        part.field("digest")[part.field("has_seed") != 0] for part in parts if not part.run.description.get("parent")
    ]
    return sum(map(len, digests)) - _count_digests(digests) if digests else 0


def _count_different(parts: Sequence[Chosen]) -> tuple[int, int] | None:
    """Where half of the episodes or more equal others, and not by chance: how many differ, of how many compared.

    A digest covers the seed, so episodes that an environment repeats under different seeds must be read.
    """
    if all("steps" in part.run.description.get("parent", ()) for part in parts):
        return None  # From a late step, few courses are left. `branch` itself warns if no step has more than one.
    total = sum(len(part.positions) for part in parts)
    totals = np.concatenate([part.field("length") + np.pi * part.field("discounted_return") for part in parts])
    if 2 * _count_numbers(totals.view(np.uint64)) > total:
        return None
    first = [(part.run, position) for part in parts for position in part.positions[: _SAMPLES[-1]]]
    # The files may have been compacted away since the query, which must not stop a statistic.
    with contextlib.suppress(Error, OSError):
        different = _count_digests([part.field("digest") for part in parts])
        for size in _SAMPLES:
            repeats = list(collections.Counter(_content_hash(*episode) for episode in first[:size]).values())
            if max(repeats) == 1 and 2 * different > total:
                return None
        # Chance leaves many episodes that occur once, and copying does not. Real numbers never repeat by chance.
        if not all(_is_discrete(part.run) for part in parts) or 4 * repeats.count(1) < len(repeats):
            counts = [(different, total), (len(repeats), sum(repeats))]
            return next((count for count in counts if 2 * count[0] <= count[1]), None)
    return None


def _count_digests(digests: Sequence[np.ndarray]) -> int:
    """How many differ. Their first 64 bits tell, and are far quicker to sort."""
    joined = np.concatenate(digests)
    return _count_numbers(joined.view(np.uint64)[:: joined.itemsize // 8])


def _count_numbers(numbers: np.ndarray) -> int:
    return int(np.count_nonzero(np.diff(np.sort(numbers)))) + bool(len(numbers))


def _is_discrete(run: Snapshot) -> bool:
    """Whether a run's observation spaces are known, and hold no real numbers."""
    observed = [agent.get("observation") for agent in run.description["spaces"].values()]
    return bool(observed) and all(space and "float" not in space["text"] for space in observed)


def _content_hash(run: Snapshot, position: int) -> bytes:
    """A hash of an episode's actions and its first and last observations. Those between may be large images."""

    def values() -> Iterator[object]:
        for agent in Columns(run, np.array([position]), None).agents:
            columns = Columns(run, np.array([position]), agent or None)
            if columns.has("action"):
                yield columns.read("action", 0, int(columns.counts("action")[0]))
            if columns.has("observation") and (count := int(columns.counts("observation")[0])):
                yield from (columns.read("observation", row, row + 1) for row in (0, count - 1))

    return hashlib.sha256(pickle.dumps(list(values()))).digest()
