"""How often the default 95% intervals hold the true value. It prints tables for docs/performance.md.

python -m benchmarks.calibration FOLDER [--trials 2000]

FOLDER has the scores of Atari 100k: scores.csv (method, game, seed, score) and reference.csv (game, random, human).
A trial draws a few runs of each game from a method's, with replacement. The true value is that of all its runs.
"""

import argparse
import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
from numpy.typing import ArrayLike, NDArray
from scipy import stats

from rollbook import analysis

Floats = NDArray[np.float64]
RATES = np.linspace(0.02, 0.98, 49)
PERCENTILE_TRIALS = 50  # To each seed, since the groups of one call share their resamples.


def holds(result: pa.Table, truth: ArrayLike) -> Floats:
    """Whether each interval [trials, K] holds its true value [K]."""
    low, high = (result[end].to_numpy().reshape(-1, np.size(truth)) for end in ("low", "high"))
    return np.asarray((low - 1e-12 <= truth) & (truth <= high + 1e-12), np.float64)


def as_rows(scores: Floats) -> dict[str, Any]:
    """Scores [trials, games, runs] as a table."""
    trial, game, _ = np.indices(scores.shape).reshape(3, -1)
    return {"trial": trial, "game": game, "score": scores.ravel()}


def atari_lines(folder: Path, trials: int) -> Iterator[str]:
    rows = pd.read_csv(folder / "scores.csv").merge(pd.read_csv(folder / "reference.csv"))
    rows["score"] = (rows.score - rows.random) / (rows.human - rows.random)
    methods = {
        name: own.pivot(index="game", columns="seed", values="score").to_numpy() for name, own in rows.groupby("method")
    }
    rng = np.random.default_rng(0)
    yield "| runs | method | mean | median | IQM | optimality gap | profile | improvement | one game's mean |"
    yield "|---:|---|---:|---:|---:|---:|---:|---:|---:|"
    for runs in (3, 5):
        drawn = {
            name: np.take_along_axis(full[None], rng.integers(full.shape[1], size=(trials, len(full), runs)), 2)
            for name, full in methods.items()
        }
        for name, rival in itertools.pairwise([*methods, next(iter(methods))]):
            shares = _shares(methods[name], drawn[name], methods[rival], drawn[rival])
            yield f"| {runs} | {name} | {' | '.join(f'{share:.1%}' for share in shares)} |"
        parts = enumerate(np.array_split(drawn["SPR"], max(1, trials // PERCENTILE_TRIALS)))
        options: dict[str, Any] = {"interval": "percentile", "resamples": 1000}
        found = [_shares(methods["SPR"], part, None, None, seed=seed, **options) for seed, part in parts]
        cells = [f"{share:.1%}".replace("nan%", "") for share in np.mean(found, axis=0)]
        yield f"| {runs} | SPR, percentile | {' | '.join(cells)} |"


def _shares(full: Floats, drawn: Floats, rival: Floats | None, rival_drawn: Floats | None, **options: Any) -> Floats:
    """The coverage of each estimate. A profile's is the mean over thresholds, and a game's the mean over games."""
    rows, suite = as_rows(drawn), {"by": "trial", "task": "game", **options}
    iqm = stats.trim_mean(np.repeat(full, 4), 0.25)
    metrics = [full.mean(), np.median(full.mean(axis=1)), iqm, 1 - full.clip(max=1).mean()]
    levels = np.unique(np.quantile(full, RATES))
    profile = analysis.performance_profile(rows, "score", thresholds=levels, **suite)
    improvement = np.nan
    if rival is not None and rival_drawn is not None:
        both = pd.concat([pd.DataFrame(rows).assign(side="a"), pd.DataFrame(as_rows(rival_drawn)).assign(side="b")])
        found = analysis.probability_of_improvement(both, "score", by=["side", "trial"], task="game", baseline="b")
        improvement = holds(found, (np.sign(full[:, :, None] - rival[:, None]).mean() + 1) / 2).mean()
    return np.array(
        [
            *holds(analysis.aggregate(rows, "score", **suite), metrics).mean(axis=0),
            holds(profile, (full.reshape(-1, 1) > levels).mean(axis=0)).mean(),
            improvement,
            holds(analysis.summary(rows, "score", by=["trial", "game"], **options), full.mean(axis=1)).mean(),
        ]
    )


def rate_coverage(episodes: int) -> Floats:
    """The exact coverage at each of RATES."""
    wins, episode = np.indices((episodes + 1, episodes)).reshape(2, -1)
    result = analysis.summary({"wins": wins, "won": episode < wins}, "won", by="wins")
    chances = stats.binom.pmf(np.arange(episodes + 1)[:, None], episodes, RATES)
    return np.array([chances[:, at] @ holds(result, rate)[:, 0] for at, rate in enumerate(RATES)])


def paired_rate_coverage(seeds: int) -> Floats:
    """The exact coverage for each pair of a grid of rates, where the two runs succeed independently."""
    counts = np.array([(won, lost, seeds - won - lost) for won in range(seeds + 1) for lost in range(seeds + 1 - won)])
    case, seed = np.indices((len(counts), seeds)).reshape(2, -1)
    won, lost = counts[case, :2].T
    sides = {"a": seed < won, "b": (won <= seed) & (seed < won + lost)}
    rows = pd.concat(pd.DataFrame({"run": run, "case": case, "seed": seed, "x": x}) for run, x in sides.items())
    result = analysis.paired_difference(rows, "x", by=["run", "case"], baseline="b")
    shares = []
    for a, b in itertools.product(RATES[::4], repeat=2):
        chances = stats.multinomial.pmf(counts, seeds, [a * (1 - b), b * (1 - a), a * b + (1 - a) * (1 - b)])
        shares.append(chances @ holds(result, a - b)[:, 0])
    return np.array(shares)


def curve_coverage(seeds: int, trials: int, spread: float) -> Floats:
    """The coverage at each point of a curve whose seeds are logged at different steps, and so are put on a grid.

    The seeds' final scores are normal, or log-normal with this `spread` if it is not 0.
    """
    rng, shares = np.random.default_rng(0), []
    for _ in range(max(1, trials // 25)):
        steps = np.sort(rng.uniform(0, 1, (25, seeds, 200)))
        steps[..., 0], steps[..., -1] = 0, 1
        normal = rng.normal(size=(25, seeds, 1))
        heights = np.exp(spread * normal - spread**2 / 2) if spread else 1 + 0.3 * normal
        method, seed, _ = np.indices(steps.shape).reshape(3, -1)
        reward = heights * steps + rng.normal(0, 0.1, steps.shape)
        rows = {"method": method, "seed": seed, "step": steps.ravel(), "reward": reward.ravel()}
        for band in analysis.learning_curve(rows, unit="seed", bins=10).axes[0].collections:
            x, y = np.transpose(band.get_paths()[0].vertices)
            shares.append([y[x == at].min() <= at <= y[x == at].max() for at in np.unique(x)])
    return np.mean(shares, axis=0)


def other_lines(trials: int) -> Iterator[str]:
    yield "| estimate | n | on average | at worst |\n|---|---:|---:|---:|"
    cases = [("a rate", n, rate_coverage(n)) for n in (10, 30, 100)]
    cases += [("a difference of paired rates", n, paired_rate_coverage(n)) for n in (10, 30, 100)]
    cases += [("a point of a curve, normal seeds", n, curve_coverage(n, trials, 0)) for n in (3, 5)]
    cases += [("the same, log-normal seeds", n, curve_coverage(n, trials, 0.5)) for n in (3, 5)]
    yield from (f"| {name} | {n} | {shares.mean():.1%} | {shares.min():.1%} |" for name, n, shares in cases)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--trials", type=int, default=2000)
    args = parser.parse_args()
    for line in itertools.chain(atari_lines(args.folder, args.trials), [""], other_lines(args.trials)):
        print(line, flush=True)
