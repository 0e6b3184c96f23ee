"""Ranks what tells an outcome in advance, and tests it against chance by permutation."""

import contextlib
from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa
from numpy.typing import ArrayLike, NDArray

from ...schema.arguments import MAX_SEED, whole_number
from ...schema.errors import Error
from ...schema.run import Run
from ...schema.storage.files import retry_if_removed
from ..sql.engine import Engine
from ..sql.outcomes import joined_with, named_columns
from ..sql.types import quoted
from .batches import Episodes, Part, parts_of
from .columns import Names, names_of
from .features import branch_steps, column_features, setting_features, settings_of
from .formulas import Floats

_PERMUTATIONS = 1999
_DRAWS_AT_ONCE = 1 << 21


def predictors(
    episodes: Episodes, outcome: str = "success", *, columns: Names = None, until: int = 0, seed: int = 0
) -> pa.Table:
    """Rank what tells a 0/1 outcome in advance, best first: the settings, and each number of the start state.

    Returns `feature`, `auc`, `threshold` and `p`. `auc` is the chance that an episode with outcome 1 has a higher
    value than one with outcome 0, so 0.5 tells nothing, and both 0 and 1 tell all. `threshold` parts the two best.
    `p` is the chance that any of the features would stand out as much if none had to do with the outcome. It comes
    from shuffling the outcomes, with those of one seed kept together. Branches also have the feature `branch_step`,
    and the steps that they copied count once.

    Args:
        episodes: A run, what `db.episodes` gives, or any list of episodes.
        outcome: A column of `outcomes`, or SQL over it such as "total_reward < 0". Where it is NULL, an episode
            is left out.
        columns: The columns whose numbers are features, by default the observation. [] leaves only the settings.
        until: Also take the last, least and greatest value over this many steps. Only longer episodes then count,
            so that an ending never predicts itself.
        seed: For the shuffling.
    """
    if not isinstance(outcome, str):
        raise Error(f'outcome is a column or SQL, such as "total_reward < 0", not {outcome!r:.80}.')
    names = ["observation"] if columns is None else names_of(columns)
    rng = np.random.default_rng(whole_number("seed", seed, 0, MAX_SEED))
    return _predictors(parts_of(episodes), outcome, names, whole_number("until", until, 0), rng)


@retry_if_removed
def _predictors(parts: list[Part], outcome: str, columns: list[str], until: int, rng: np.random.Generator) -> pa.Table:
    runs = list(dict.fromkeys(part.run for part in parts))
    snapshots = [run._current_snapshot() for run in runs]
    given = [np.concatenate([part.numbers for part in parts if part.run == run]) for run in runs]
    kept: list[Part] = []
    rows, labels, total, count = [], [], 0, 0
    for run, snapshot, numbers, table in zip(runs, snapshots, given, _outcomes(runs, outcome), strict=True):
        table = table.filter(np.isin(table["episode"], numbers))
        total += len(np.unique(numbers))
        table = table.drop_null()
        own = snapshot.finished.rows[snapshot.positions(table["episode"].to_numpy())]
        rows.append(own[own["length"] > until])
        labels.append(table["outcome"].to_numpy()[own["length"] > until])
        numbers = rows[-1]["episode"]
        for part in parts:
            if part.run == run and len(chosen := np.intersect1d(part.numbers, numbers)):
                kept.append(part._replace(numbers=chosen, places=count + numbers.searchsorted(chosen)))
        count += len(numbers)
    y, sizes = np.concatenate(labels), list(map(len, rows))
    counted = f"{count:,} of the {total:,} episodes " if count < total else f"all {count:,} episodes "
    counted += "have an outcome" + (f" and are longer than {until:,} steps" if until else "")
    if len(other := y[(y != 0) & (y != 1)]):
        raise Error(f"the outcome must be 0 or 1, and {outcome} is {other[0]:g}. Give a condition, such as x > 0.")
    if not 0 < y.sum() < count:
        raise Error(
            f"there is nothing to tell apart: {counted}, and {outcome} is 1 in {y.sum():,.0f} of them. "
            'Choose other episodes, or another outcome (--value) such as "total_reward < 0".'
        )

    settings = [settings_of(snapshot) for snapshot in snapshots]
    features = {name: np.repeat(values, sizes) for name, values in setting_features(settings)}
    steps = np.concatenate([branch_steps(run, own["episode"]) for run, own in zip(snapshots, rows, strict=True)])
    of_columns = column_features(kept, count, columns, until)
    features |= {"branch_step": steps} | of_columns
    scored = {name: score for name, values in features.items() if (score := _auc_and_threshold(values, y))}
    if not scored:
        raise Error("no setting or column differs between these episodes. Give until (--until), or other columns.")

    seeds, has_seed, digests = (np.concatenate([own[key] for own in rows]) for key in ("seed", "has_seed", "digest"))
    is_branch, alone = ~np.isnan(steps), count + np.arange(count)
    by_seed = np.where(has_seed, _numbered(seeds), alone)
    # An episode that was played again is no new evidence. A branch's episodes are independent even if they are equal.
    course = np.where(is_branch | (has_seed == 0), alone, _numbered(digests))
    setup = np.repeat(_numbered(list(map(repr, settings))), sizes)
    tested = np.unique([by_seed, course, setup, y], axis=1, return_index=True)[1]
    ranks = np.array([_centred_ranks(features[name][tested]) for name in scored])
    p = _p_values(ranks, y[tested], by_seed[tested], rng)
    if until and is_branch.any():  # Branches from one step of one episode share their first steps, too.
        parents = [run.description.get("parent") for run in snapshots]
        parent = np.repeat(_numbered([f"{one['run_id']} {one['episode']}" if one else "" for one in parents]), sizes)
        by_prefix = np.where(is_branch, 2 * count + _numbered(np.nan_to_num(steps) * len(runs) + parent), by_seed)
        stricter = np.maximum(p, _p_values(ranks, y[tested], by_prefix[tested], rng))
        p = np.where([name in of_columns for name in scored], stricter, p)

    note = (
        f"{outcome} is 1 in {y.sum():,.0f} of {count:,} episodes{f' ({counted})' if count < total else ''}. An auc "
        "above 0.5 means that values above the threshold go with 1, and below 0.5 with 0. p allows for every feature "
        f"tried, and for episodes that share a seed ({_PERMUTATIONS:,} permutations)."
    )
    made = (file.description for run in snapshots for file in run.files if file.kind == "derived")
    whole = {f"derived.{one['name']}" for one in made if str(one["policy"]).startswith("add_columns(")}
    for name in sorted(whole):
        if any(f"{column}.".startswith(f"{name}.") or column == "derived" for column in columns):
            note += f" {name} was computed from whole episodes, so it tells nothing in advance if it looks ahead."
    auc, threshold = np.transpose(list(scored.values()))
    table = pa.table({"feature": list(scored), "auc": auc, "threshold": threshold, "p": p}, metadata={"note": note})
    return table.take(np.lexsort((p, -np.abs(auc - 0.5).round(12))))


def _numbered(values: ArrayLike) -> NDArray[np.intp]:
    """A number from 0 for each value, equal where the values are."""
    return np.unique(values, return_inverse=True)[1]


def _outcomes(runs: Sequence[Run], outcome: str) -> list[pa.Table]:
    """For each run, `episode` and `outcome` in order. A database's runs are queried together, to share their tags."""
    tables: dict[Run, pa.Table] = {}
    for catalog in {run._catalog for run in runs}:
        own = [run for run in runs if run._catalog is catalog]
        snapshots = [run._current_snapshot() for run in own]
        named = named_columns(snapshots, outcome)
        sql = quoted(outcome) if outcome in named else f"(\n{outcome}\n)"  # An annotation may be named as a keyword is.
        query = f"SELECT run_id, episode, {sql}::DOUBLE AS outcome FROM {joined_with('episodes', named)} ORDER BY 2"
        with contextlib.closing(Engine(catalog)) as engine:
            table = engine.fetch(query, None, snapshots)
        ids = table["run_id"].to_numpy()
        tables |= {run: table.filter(ids == run.id) for run in own}
    return [tables[run] for run in runs]


def _p_values(ranks: Floats, outcomes: Floats, blocks: NDArray[np.intp], rng: np.random.Generator) -> Floats:
    """Each feature's p, from centred ranks [F, N] and outcomes [N]. Each of the `blocks` [N] stays together."""
    y, members = outcomes.copy(), _blocks_by_size(blocks)
    for own in members:  # So that each feature's sum has the mean 0 over all shuffles.
        y[own] -= y[own].mean()
    # The first row is of the outcomes as they are.
    sums = np.concatenate([[ranks @ y], *(rows @ ranks.T for rows in _shuffles(y, members, rng))]).round(6)
    # Westfall and Young's max-T. A feature that varies only between seeds spreads more, so each has its own scale.
    spread = np.sqrt((sums**2).mean(axis=0))
    distance = np.abs(sums) / np.where(spread > 0, spread, 1)
    return (1 - np.sort(distance.max(axis=1)).searchsorted(distance[0] * (1 - 1e-6)) / len(sums)).round(12)


def _auc_and_threshold(values: Floats, y: Floats) -> tuple[float, float] | None:
    """Over the values that are not NaN, or None if they cannot tell anything. The threshold has the best Youden's J."""
    known = ~np.isnan(values)
    levels, at = np.unique(values[known], return_inverse=True)
    ones, zeros = np.bincount(at, y[known]), np.bincount(at, 1 - y[known])
    if len(levels) < 2 or not ones.sum() or not zeros.sum():
        return None
    auc = ones @ (zeros.cumsum() - zeros / 2) / (ones.sum() * zeros.sum())
    gain = (zeros.cumsum() / zeros.sum() - ones.cumsum() / ones.sum())[:-1]
    best = np.argmax(gain if auc >= 0.5 else -gain)
    return float(auc), float(levels[best]) / 2 + float(levels[best + 1]) / 2


def _centred_ranks(values: Floats) -> Floats:
    """Each value's rank less the mean rank. Ties share theirs, and NaN has 0."""
    known, ranks = ~np.isnan(values), np.zeros(len(values))
    _, at, counts = np.unique(values[known], return_inverse=True, return_counts=True)
    ranks[known] = (counts.cumsum() - counts / 2 - known.sum() / 2)[at]
    return ranks


def _blocks_by_size(blocks: NDArray[np.intp]) -> list[NDArray[np.intp]]:
    """For each size of block, the positions [blocks, size] of their members."""
    order = np.argsort(blocks, kind="stable")
    sizes = np.bincount(blocks)[blocks[order]]
    return [order[sizes == size].reshape(-1, size) for size in np.unique(sizes)]


def _shuffles(y: Floats, members: list[NDArray[np.intp]], rng: np.random.Generator) -> Iterator[Floats]:
    """Yield permutations [B, N] of y [N]. Blocks of one size trade places whole, and each is shuffled within."""
    step = max(1, _DRAWS_AT_ONCE // len(y))
    for start in range(0, _PERMUTATIONS, step):
        shuffled = np.empty((min(step, _PERMUTATIONS - start), len(y)))
        for own in members:
            traded = y[own][rng.permuted(np.tile(np.arange(len(own)), (len(shuffled), 1)), axis=1)]
            shuffled[:, own] = rng.permuted(traded, axis=2) if own.shape[1] > 1 else traded
        yield shuffled
