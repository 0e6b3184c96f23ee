"""`predictors` against SciPy's test of each feature. As a script: its false alarms, and the power of `episodes_needed`.

python -m benchmarks.predictors [TRIALS]
"""

import sys
import warnings
from collections.abc import Iterator

import numpy as np
from scipy.stats import mannwhitneyu

import rollbook
from rollbook import analysis

from .folders import temporary_folder
from .timing import Row, time_interleaved


def store(db: rollbook.Database, starts: np.ndarray, wind: int = 0, steps: int = 1) -> rollbook.Run:
    """A run with an episode for each start state [N, F], on the seeds 0 to N - 1."""
    with db.writer(tags={"wind": wind}) as writer:
        for seed, start in enumerate(starts.astype(np.float32)):
            observation, zeros = np.tile(start, (steps + 1, 1)), np.zeros(steps)
            writer.add_episode(observation, zeros, zeros + start[0], terminated=True, truncated=False, seed=seed)
    return writer.run


def measure(scale: float) -> Iterator[Row]:
    episodes = max(50, round(10_000 * scale))
    with temporary_folder() as folder, rollbook.open(folder / "lab") as db:
        run = store(db, np.random.default_rng(0).normal(size=(episodes, 100)), steps=20)

        def by_hand() -> object:
            starts = np.array([episode["observation"][0] for episode in run])
            return mannwhitneyu(starts[starts[:, 0] > 0], starts[starts[:, 0] <= 0])

        timings = time_interleaved({"ours": lambda: analysis.predictors(run, "total_reward > 0"), "scipy": by_hand}, 3)
    work = f"predictors of {episodes:,} episodes of 100 features: time against a loop and SciPy's uncorrected tests"
    detail = f"{timings.median('ours'):.1f} against {timings.median('scipy'):.1f} s"
    yield Row(work, timings.ratio("ours", "scipy"), None, True, detail)


def false_alarms(trials: int) -> None:
    """Each trial's outcome is a hash: a new coin for each episode, for each seed, or for half of the seeds each."""
    print("| episodes | features | the outcome is a coin for | any p < 0.05 |\n|---|---:|---|---:|")
    mixed = "CASE WHEN seed % 2 = 0 THEN '' ELSE run END || seed"
    for name, sizes, features, coin, key, one_in in [
        ("100", [100], 10, "each episode", "seed", 2),
        ("100", [100], 1000, "each episode", "seed", 2),
        ("100", [100], 1000, "each episode, with 1 in 10 a success", "seed", 10),
        ("4 runs on the same 40 seeds", [40] * 4, 1000, "each seed", "seed", 2),
        ("4 runs on 25 to 40 of those", [40, 35, 30, 25], 100, "some seeds, and the others' episodes", mixed, 2),
    ]:
        starts = np.random.default_rng(0).normal(size=(sizes[0], features))
        with temporary_folder() as folder, rollbook.open(folder / "lab") as db:
            for wind, size in enumerate(sizes):
                store(db, starts[:size], wind)
            episodes, found = db.episodes(), 0
            for trial in range(trials):
                outcome = f"md5_number('{trial} ' || {key}) % {one_in} = 0"
                found += min(analysis.predictors(episodes, outcome, seed=trial)["p"].to_pylist()) < 0.05
        print(f"| {name} | {features:,} | {coin} | {found / trials:.1%} |", flush=True)


def power(trials: int) -> None:
    """Plan for 80% from a pilot, and count how often an experiment of that size finds the true difference."""
    print("\n| values | seeds | episodes | power | from a pilot of 30 |\n|---|---|---:|---:|---:|")
    rng = np.random.default_rng(0)
    for name, finish in {
        "normal": lambda x: x,
        "log-normal": lambda x: np.exp(x / 2),
        "rates near 50%": lambda x: x > 0.2,
        "rates near 90%": lambda x: x > -1.6,
    }.items():
        for paired in (False, True):

            def draw(counts: list[int], paired: bool = paired, finish=finish) -> dict[str, np.ndarray]:
                n = sum(counts)
                starts = np.tile(rng.normal(size=n), 2) if paired else rng.normal(size=2 * n)
                return {
                    "run": np.repeat(["new", "old"], n),
                    "trial": np.tile(np.repeat(range(len(counts)), counts), 2),
                    "seed": np.arange(2 * n) % (n if paired else 2 * n),
                    "total_reward": finish(starts + rng.normal(0, 0.7, 2 * n) + np.repeat([0.4, 0], n)) * 1.0,
                }

            def found(counts: list[int], paired: bool = paired) -> float:
                compare = analysis.paired_difference if paired else analysis.difference
                return (compare(draw(counts), baseline="old", by=["run", "trial"])["low"].to_numpy() > 0).mean()

            large = draw([200_000])
            detect = -np.diff(large["total_reward"].reshape(2, -1).mean(axis=1))[0]
            [count] = analysis.episodes_needed(large, baseline="old", detect=detect)["episodes"].to_pylist()
            planned = []
            for _ in range(100):
                try:
                    planned += analysis.episodes_needed(draw([30]), baseline="old", detect=detect)[-1].to_pylist()
                except rollbook.Error:  # The pilot's rate leaves no room for that rise.
                    continue
            shares = found([count] * trials), found(planned * (trials // 100))
            print(f"| {name} | {'shared' if paired else 'separate'} | {count} | {shares[0]:.0%} | {shares[1]:.0%} |")


if __name__ == "__main__":
    warnings.simplefilter("ignore", rollbook.DataWarning)
    count = int(sys.argv[1]) if sys.argv[1:] else 500
    false_alarms(count)
    power(4 * count)
