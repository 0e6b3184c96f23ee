import csv
import math

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.csv
import pytest
from hypothesis import given, settings, strategies as st

import rollbook
from rollbook.analysis import aggregate, performance_profile
from support import real

# Median, mean, IQM and optimality gap, as the notes beside the scores give them.
ATARI = {
    "SPR": (0.395629, 0.615796, 0.336649, 0.577302),
    "DrQ(eps)": (0.312901, 0.464741, 0.279647, 0.630534),
    "SimPLe": (0.134056, 0.331998, 0.129588, 0.728931),
    "CURL": (0.092349, 0.261489, 0.112792, 0.767980),
}


def table(**methods):
    """Each method is a dict from a task to its scores."""
    rows = [(name, task, score) for name, tasks in methods.items() for task in tasks for score in tasks[task]]
    return pd.DataFrame(rows, columns=["method", "task", "score"])


def metrics(rows, **options):
    found = aggregate(rows, "score", **{"by": None, "task": "task", "interval": "percentile"} | options).to_pylist()
    return {row["metric"]: (row["estimate"], row["low"], row["high"]) for row in found}


def plain_metrics(tasks):
    """Repeating scores until every task has as many makes the tasks count equally."""
    size = math.lcm(*map(len, tasks))
    pooled = sorted(score for scores in tasks for score in scores for _ in range(size // len(scores)))
    count = sum(map(len, tasks))
    cut, fine = count // 4 * len(pooled), np.repeat(pooled, count)
    means = [np.mean(scores) for scores in tasks]
    return [np.mean(means), np.median(means), fine[cut : len(fine) - cut].mean(), 1 - np.minimum(pooled, 1).mean()]


def assert_like_a_plain_bootstrap(found, tasks):
    rng = np.random.default_rng(1)
    draws = [
        plain_metrics([[task[i] for i in rng.integers(len(task), size=len(task))] for task in tasks])
        for _ in range(2000)
    ]
    for (_, *ends), (low, high) in zip(found.values(), np.percentile(draws, [2.5, 97.5], axis=0).T, strict=True):
        assert ends == pytest.approx([low, high], abs=(high - low) * 0.06)


def test_atari_100k_to_six_digits():
    scores, reference = (pyarrow.csv.read_csv(real(f"atari100k/{name}.csv")) for name in ("scores", "reference"))
    found = aggregate(scores, "score", by="method", task="game", reference=reference, resamples=10)
    assert found.column_names == ["method", "metric", "estimate", "low", "high"]
    assert {(row["method"], row["metric"]): round(row["estimate"], 6) for row in found.to_pylist()} == {
        (method, metric): number
        for method, numbers in ATARI.items()
        for metric, number in zip(("median", "mean", "iqm", "optimality_gap"), numbers, strict=True)
    }


def test_atari_100k_intervals_agree_with_a_plain_bootstrap():
    scores, reference = (
        csv.reader(real(f"atari100k/{name}.csv").read_text().splitlines()[1:]) for name in ("scores", "reference")
    )
    ends, tasks = {game: (float(random), float(human)) for game, random, human in reference}, {}
    for method, game, _, score in scores:
        if method == "SimPLe":
            tasks.setdefault(game, []).append((float(score) - ends[game][0]) / (ends[game][1] - ends[game][0]))
    assert_like_a_plain_bootstrap(metrics(table(m=tasks)), list(tasks.values()))


@pytest.mark.parametrize("sizes", [(6, 6, 6, 6), (12, 3, 6, 4)])
def test_intervals_agree_with_a_plain_bootstrap(sizes):
    rng = np.random.default_rng(0)
    tasks = [rng.lognormal(-task / 3, 0.5, size).tolist() for task, size in enumerate(sizes)]
    assert_like_a_plain_bootstrap(metrics(table(m=dict(enumerate(tasks)))), tasks)


def test_every_metric_by_hand():
    found = metrics(table(m={"a": [0, 0.2, 0.4], "b": [0.5, 0.5, 2], "c": [0.8, 3, 8.2]}))
    assert {name: estimate for name, (estimate, *_) in found.items()} == pytest.approx(
        {"mean": 5.2 / 3, "median": 1, "iqm": 4.2 / 5, "optimality_gap": 3.6 / 9}
    )


def test_a_task_with_more_runs_counts_no_more():
    assert metrics(table(m={"A": [1, 1, 1, 1], "B": [0, 0]})) == dict.fromkeys(
        ("mean", "median", "iqm", "optimality_gap"), (0.5, 0.5, 0.5)
    )


@settings(max_examples=30)
@given(st.lists(st.lists(st.integers(-8, 16).map(lambda n: n / 8), min_size=2, max_size=6), min_size=1, max_size=4))
def test_estimates_with_any_numbers_of_runs(tasks):
    found = metrics(table(m=dict(enumerate(tasks))), resamples=1)
    assert [estimate for estimate, *_ in found.values()] == pytest.approx(plain_metrics(tasks), abs=1e-12)


def test_the_same_table_and_seed_give_the_same_interval():
    rng = np.random.default_rng(0)
    rows = table(**{method: {task: rng.random(5) for task in "abc"} for method in "xy"})

    def run(rows, seed=0):
        options = {"resamples": 200, "seed": seed, "interval": "percentile"}
        return aggregate(rows, "score", by="method", task="task", **options).to_pylist()

    assert run(rows) == run(rows) == run(rows.sample(frac=1, random_state=0)) != run(rows, seed=1)
    assert run(rows[rows.method == "y"]) == run(rows)[4:]


def test_a_unit_is_averaged_before_anything_is_capped_or_resampled():
    rows = pa.table({"task": ["a"] * 6, "run": [0, 0, 0, 0, 1, 1], "score": [0, 2, 0, 2, 0, 0]})
    found = metrics(rows, unit="run")
    assert found["mean"] == (0.5, 0, 1) and found["optimality_gap"][0] == 0.5
    note = aggregate(rows, "score", by=None, task="task", unit="run").schema.metadata[b"note"]
    assert b"the means of each run within each task (n = 2;" in note


def test_a_reference_is_matched_by_task_and_may_count_down():
    reference = pa.table({"env": ["other", "lap", "pong"], "worst": [0, 100, -20], "best": [0, 60, 20]})
    found = metrics(table(m={"pong": [0, 0], "lap": [90, 90]}), reference=reference)
    assert found["mean"][0] == (0.5 + 0.25) / 2


def test_one_run_of_each_task_has_no_interval():
    assert metrics(table(m={"a": [1], "b": [0]}))["mean"] == (0.5, None, None)
    with pytest.warns(rollbook.DataWarning, match="single score for task 'b', so it has no intervals"):
        assert metrics(table(m={"a": [1, 3], "b": [0]}))["mean"] == (1, None, None)


@pytest.mark.parametrize("bad", [None, math.nan, math.inf, -math.inf])
@pytest.mark.parametrize(("function", "column"), [(aggregate, "estimate"), (performance_profile, "fraction")])
def test_a_bad_score_affects_only_its_own_method_and_is_reported(function, column, bad):
    rows = table(fine={"a": [1, 2], "b": [3, 4]}, hurt={"a": [1, 2], "b": [3, bad]})
    with pytest.warns(rollbook.DataWarning, match="1 of the 2 values for method 'hurt', task 'b'"):
        found = function(rows, "score", by="method", task="task", resamples=10).to_pylist()
    assert {(row["method"], math.isnan(row[column])) for row in found} == {("fine", False), ("hurt", True)}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"rows": table(x={"a": [1], "b": [2]}, y={"a": [1]})}, "method 'y' has no score for task 'b'"),
        ({"rows": table(x={"a": [1]})[:0]}, "no rows"),
        ({"rows": table(x={"a": [1], None: [2]})}, "must be a name or a number in every row"),
        ({"reference": pa.table({"t": ["A"], "lo": [0], "hi": [1]})}, "lacks the task 'a'.*Did you mean 'A'"),
        ({"reference": pa.table({"t": ["a"], "lo": [1], "hi": [1]})}, "two different numbers"),
        ({"reference": pa.table({"t": ["a", "b"], "lo": [None, 0], "hi": [1, 1]})}, "two different numbers"),
        ({"reference": pa.table({"t": ["a", "a"], "lo": [0, 0], "hi": [1, 2]})}, "disagree"),
        ({"reference": pa.table({"t": ["a"], "hi": [1]})}, "three columns"),
        ({"reference": "human.csv"}, "three columns"),
        ({"task": "game"}, "no column 'game'"),
        ({"task": "method"}, "named twice"),
        ({"resamples": 0}, "resamples"),
        ({"seed": -1}, "seed"),
    ],
)
def test_mistakes(options, message):
    with pytest.raises(rollbook.Error, match=message):
        aggregate(**{"rows": table(x={"a": [1, 2]}), "value": "score", "by": "method", "task": "task"} | options)


def test_a_profile_counts_runs_strictly_above_and_tasks_equally():
    rows = table(m={"a": [0, 1, 1, 2], "b": [1, 3]})
    options = {"thresholds": [3, 1, -1, 0, 2], "interval": "percentile"}
    found = performance_profile(rows, "score", by="method", task="task", **options).to_pydict()
    assert found["threshold"] == [-1, 0, 1, 2, 3]
    assert found["fraction"] == [1, 7 / 8, 3 / 8, 1 / 4, 0]
    assert (found["low"][3], found["high"][3]) == (0, 0.5)


def test_the_band_of_a_profile_is_binomial():
    rows = table(m={"a": np.arange(100.0)})
    [row] = performance_profile(rows, "score", by=None, task="task", thresholds=[49.5]).to_pylist()
    assert (row["low"], row["fraction"], row["high"]) == pytest.approx((0.4, 0.5, 0.6), abs=0.011)


@pytest.mark.parametrize("scores", [[0.1, 0.3, 0.7], [5, 5], [0, 0], [-4e6, 2e6]])
def test_default_thresholds_span_the_scores(scores):
    found = performance_profile(table(m={"a": scores}), "score", by=None, task="task", resamples=10).to_pydict()
    assert found["fraction"] == [np.mean(np.array(scores) > level) for level in found["threshold"]]
    assert (found["fraction"][0], found["fraction"][-1]) == (1, 0) and len(found["fraction"]) < 256
