"""What may bias a statistic of recorded episodes: some are left out, are copies, or have another score."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from ...schema.errors import Error
from ...schema.layout import known_returns, lacks_rewards
from ..sql.outcomes import OUTCOME_COLUMNS, outcomes_of
from .repeats import Chosen, count_distinct
from .results import Bias, first_few

RETURNS = ("total_reward", "discounted_return", "reward_per_step")
_FEWEST_COPIES = 4  # Fewer copies than this are often chance, in a small environment.

Groups = Mapping[str, Sequence[Chosen]]  # Each group's episodes, by the group's description.


def episode_biases(groups: Groups, value: str) -> Iterator[Bias]:
    """`value` is the name of the column that is measured, in lower case."""
    by_run: dict[str, list[Chosen]] = {}
    for parts in groups.values():
        for part in parts:
            by_run.setdefault(part.run.id, []).append(part)
    runs = [
        parts[0]._replace(positions=np.unique(np.concatenate([part.positions for part in parts])))
        for parts in by_run.values()
    ]
    yield from _interrupted(runs)
    yield from _deleted(runs)
    yield from _identical(groups)
    if value in RETURNS:
        yield from _other_reported_return(runs)
    elif value == "reported_return":  # The cure has been taken.
        yield from (Bias(bias.brief) for bias in _other_reported_return(runs))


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


def _identical(groups: Groups) -> Iterator[Bias]:
    repeated, serious = [], False
    for group, parts in groups.items():
        total = sum(len(part.positions) for part in parts)
        if total > 1 and (distinct := count_distinct(parts)) < total:
            repeated.append(f"only {distinct:,} of the {total:,} episodes of {group} differ")
            serious |= total - distinct >= max(distinct, _FEWEST_COPIES)
    if repeated:
        message = (
            f"{first_few(repeated)}, and the rest are identical copies. Unless they repeat by chance, n is too large "
            "and the interval too narrow. Vary the start states, or sample the actions."
        )
        yield Bias(first_few(repeated), message if serious else "")


def _other_reported_return(runs: Sequence[Chosen]) -> Iterator[Bias]:
    named, column = [], OUTCOME_COLUMNS.index("reported_return")
    for chosen in runs:
        try:
            outcomes = outcomes_of(chosen.run)
        except (Error, OSError):  # Returns come from the index, and stay readable where a shard is not.
            continue
        known = outcomes.known[chosen.positions, column] & ~lacks_rewards(chosen.rows)
        stored = chosen.rows["total_reward"]
        reported = outcomes.values[chosen.positions, column][known]
        # Environments sum in single precision, and Stable-Baselines3's Monitor rounds.
        if not np.allclose(reported, stored[known], rtol=1e-4, atol=1e-3, equal_nan=True):
            stored_mean = known_returns(chosen.rows).mean()
            named.append(f"run {chosen.name!r} (a mean of {reported.mean():.4g}, against {stored_mean:.4g} stored)")
    if named:
        yield Bias(
            "the environment's own reported_return differs from the stored return",
            f"reported_return differs from the stored return in {first_few(named)}, as where a wrapper clips or scales "
            "rewards, or ends an episode at each life. For the environment's own score, use reported_return of the "
            "table outcomes (--value reported_return).",
        )
