"""What may bias a statistic of recorded episodes: some are left out, are copies, or have another score."""

import itertools
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from ...schema.errors import Error
from ...schema.layout import known_returns, lacks_rewards
from ..sql.outcomes import OUTCOME_COLUMNS, outcomes_of
from .repeats import Chosen, count_different
from .results import Bias, first_few

RETURNS = ("total_reward", "discounted_return", "reward_per_step")
_FEWEST_COPIES = 4  # Fewer copies than this are often chance, in a small environment.

Groups = Mapping[str, Sequence[Chosen]]  # Each group's episodes, by the group's description.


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
            different, compared = count_different(parts) or (0, 0)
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
