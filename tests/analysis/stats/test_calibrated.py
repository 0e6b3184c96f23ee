"""The default intervals: against tables and SciPy, and how often they hold the true value."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import rollbook
from rollbook import analysis
from support import real


def bounds(table):
    return np.column_stack([table["low"], table["high"]])


def note(table):
    return table.schema.metadata[b"note"].decode()


def covered(table, truth):
    low, high = bounds(table).reshape(-1, np.size(truth), 2).T
    return ((truth >= low.T) & (truth <= high.T)).mean(axis=0)


def long_table(scores):
    """Scores [trials, tasks, runs] as rows."""
    trial, task, _ = np.indices(np.shape(scores)).reshape(3, -1)
    return {"trial": trial, "task": task, "score": np.ravel(scores)}


def paired(new, old):
    rows = {"run": ["new"] * len(new) + ["old"] * len(old), "seed": [*range(len(new))] * 2, "x": [*new, *old]}
    return bounds(analysis.paired_difference(rows, "x", baseline="old"))[0]


@pytest.mark.parametrize("runs", [3, 5])
@pytest.mark.parametrize("method", ["SPR", "DrQ(eps)", "CURL", "SimPLe"])
def test_a_few_runs_of_atari_100k(method, runs):
    rows = pd.read_csv(real("atari100k/scores.csv")).merge(pd.read_csv(real("atari100k/reference.csv")))
    rows["score"] = (rows.score - rows.random) / (rows.human - rows.random)
    full = rows[rows.method == method].pivot(index="game", columns="seed", values="score").to_numpy()
    iqm = stats.trim_mean(np.repeat(full, 2), 0.25)
    truth = np.array([full.mean(), np.median(full.mean(axis=1)), iqm, 1 - full.clip(max=1).mean()])
    drawn = np.random.default_rng(0).integers(full.shape[1], size=(600, len(full), runs))
    found = analysis.aggregate(long_table(np.take_along_axis(full[None], drawn, 2)), "score", by="trial", task="task")
    assert covered(found, truth).min() >= 0.91  # 93%, less twice the error of so few trials.


@pytest.mark.parametrize("tasks", [1, 5])
def test_three_normal_runs(tasks):
    scores = np.random.default_rng(0).normal(size=(400, tasks, 6))
    first = long_table(scores[..., :3])
    truth = np.array([0, 0, 0, 1.0833])  # The last is the mean of max(1 - x, 0).
    assert covered(analysis.aggregate(first, "score", by="trial", task="task"), truth).min() >= 0.91
    profile = analysis.performance_profile(first, "score", by="trial", task="task", thresholds=[0, 1])
    assert covered(profile, np.array([0.5, 0.1587])).min() >= 0.91
    both = long_table(scores) | {"method": np.tile([0, 0, 0, 1, 1, 1], 400 * tasks)}
    chances = analysis.probability_of_improvement(both, "score", by=["method", "trial"], task="task", baseline=0)
    assert covered(chances, 0.5) >= 0.91


def test_the_mean_of_two_tasks_has_welchs_interval_and_the_median_their_own_bounds():
    a, b, c = [1.0, 2, 4], [-10.0, 11, 12, 19, 30], [50.0, 51, 53]
    rows = {"task": list("aaabbbbb"), "score": a + b}
    welch = stats.ttest_ind(a, np.negative(b), equal_var=False).confidence_interval(0.9)
    found = analysis.aggregate(rows, "score", by=None, task="task", confidence=0.9)
    assert bounds(found)[0] == pytest.approx(np.divide(welch, 2))
    found = analysis.aggregate({"task": list("aaabbbbbccc"), "score": a + b + c}, "score", by=None, task="task")
    own = [stats.ttest_1samp(scores, 0).confidence_interval() for scores in (a, b, c)]
    assert bounds(found)[1] == pytest.approx(np.median(own, axis=0))


@pytest.mark.parametrize(("count", "kept"), [(5, 3), (8, 4), (400, 200)])
def test_the_iqm_has_tukey_and_mclaughlins_interval(count, kept):
    scores = np.random.default_rng(0).standard_t(3, count)
    low, high = bounds(analysis.aggregate(long_table([[scores]]), "score", by=None, task="task"))[2]
    squares = count * np.var(stats.mstats.winsorize(scores, (0.25, 0.25)))
    assert (high - low) / 2 == pytest.approx(stats.t.ppf(0.975, kept - 1) * np.sqrt(squares / kept / (kept - 1)))


def wilson(wins, trials):
    return np.array(stats.binomtest(wins, trials).proportion_ci(method="wilson"))


@pytest.mark.parametrize(("lost", "won"), [(0, 100), (-1, 1)])
def test_a_column_of_any_two_values_is_a_rate(lost, won):
    flags = {"method": np.repeat(["a", "b", "c"], 4), "seed": [0, 1, 2, 3] * 3, "x": np.arange(12) % 11 < 4}
    rows, span = flags | {"x": np.where(flags["x"], won, lost), "task": [0] * 12}, won - lost
    expected = lost + span * np.array([wilson(4, 4), wilson(0, 4), wilson(1, 4)])
    assert bounds(analysis.summary(rows, "x", by="method")) == pytest.approx(expected)
    assert bounds(analysis.aggregate(rows, "x", by="method", task="task"))[::4] == pytest.approx(expected)
    for compare in (analysis.paired_difference, analysis.difference):
        scaled, plain = (bounds(compare(each, "x", by="method", baseline="b")) for each in (rows, flags))
        assert scaled == pytest.approx(span * plain) and scaled[0, 0] < 0.5 * span


def test_equal_values_get_an_interval_on_the_scale_of_their_column():
    rows = {"method": np.repeat(["a", "b", "c"], 4), "x": [0] * 4 + [20, 35, 60, 80] + [50] * 4, "task": [0] * 12}
    unseen = wilson(0, 4)[1]
    expected = np.array([[0, 80 * unseen], [50 - 50 * unseen, 50 + 30 * unseen]])
    assert bounds(analysis.summary(rows, "x", by="method"))[::2] == pytest.approx(expected)
    assert (np.diff(bounds(analysis.aggregate(rows, "x", by="method", task="task"))) > 0).all()
    assert bounds(analysis.difference(rows, "x", by="method", baseline="a"))[1, 0] < 25
    assert bounds(analysis.summary({"x": [500] * 20}, "x", by=None))[0] == pytest.approx(500 * wilson(20, 20))


def test_two_constant_runs_do_not_make_a_rate():
    rows, unseen = {"run": np.repeat(["a", "b"], 5), "x": np.repeat([500, 490], 5)}, wilson(0, 5)[1]
    expected = [-10 - 490 * unseen, -10 + np.hypot(500, 10) * unseen]
    assert bounds(analysis.difference(rows, "x", baseline="a"))[0] == pytest.approx(expected)


def test_a_plateau_of_a_curve_takes_its_scale_from_the_last_point_that_varies():
    rows = {"method": ["a"] * 9, "seed": [0, 1, 2] * 3, "step": np.repeat([1, 2, 3], 3)}
    figure = analysis.learning_curve(rows | {"reward": [9, 20, 30, 480, 490, 500, 500, 500, 500]}, unit="seed")
    x, y = figure.axes[0].collections[0].get_paths()[0].vertices.T
    assert (y[x == 3].min(), y[x == 3].max()) == pytest.approx((500 - 20 * wilson(0, 3)[1], 500))


@pytest.mark.parametrize(
    ("wins", "n", "tabled"), [(10, 10, (0.7225, 1)), (0, 20, (0, 0.1611)), (81, 263, (0.2553, 0.3662))]
)
def test_a_rate_gets_wilsons_interval_everywhere(wins, n, tabled):
    rows, tabled = {"won": np.arange(n) < wins, "task": [0] * n}, pytest.approx(tabled, abs=1e-4)
    result = analysis.summary(rows, "won", by=None)
    assert bounds(result)[0] == tabled and "Wilson" in note(result)
    mean, median, _, gap = bounds(analysis.aggregate(rows, "won", by=None, task="task"))
    assert mean == tabled and median == tabled and 1 - gap[::-1] == tabled
    assert bounds(analysis.performance_profile(rows, "won", by=None, task=None, thresholds=[0.5]))[0] == tabled


def test_each_group_gets_the_interval_that_suits_it(db):
    db.record("FrozenLake-v1", lambda _: 0, episodes=20, seed=0, name="lake")
    run = db.record("CartPole-v1", "random", episodes=20, seed=0, name="pole")
    result = analysis.summary(db.sql("from episodes"))
    student = stats.ttest_1samp([episode.total_reward for episode in run], 0).confidence_interval()
    assert bounds(result) == pytest.approx(np.array([(0, 0.1611), student]), abs=1e-4)
    assert "Student's t or Wilson's" in note(result)


def test_a_mean_has_students_interval_everywhere():
    rows = {"run": list("aaabbb"), "seed": [0, 1, 2] * 2, "step": [1] * 6, "x": [1, 2, 3, 0, 0, 0]}
    expected = pytest.approx(2 + np.array([-1, 1]) * 4.30265 / np.sqrt(3), rel=1e-4)
    assert bounds(analysis.summary(rows, "x"))[0] == expected
    assert bounds(analysis.paired_difference(rows, "x", baseline="b"))[0] == expected
    assert bounds(analysis.aggregate(rows, "x", by="run", task="step"))[0] == expected
    [bar] = analysis.learning_curve(rows, value="x", x="step", by="run").axes[0].collections[1].get_segments()
    assert bar[:, 1] == expected


@pytest.mark.parametrize(("lost", "won"), [(0, 1), (-1, 1), (200, 500)])
def test_four_failures_in_thirty_pairs_show_no_winner(lost, won):
    low, high = paired([won] * 30, [lost] * 4 + [won] * 26) / (won - lost)
    assert low == pytest.approx(4 / 32 - 1.96 * np.sqrt((6 / 32 - (4 / 32) ** 2) / 32), abs=1e-4) and high > 0.26
    assert paired([won] * 30, [lost] * 7 + [won] * 23)[0] > 0


def test_winning_every_time_is_not_certainty():
    assert paired([1] * 8, [0] * 8) == pytest.approx([0.8 - 1.96 * 0.6 / np.sqrt(10), 1], abs=1e-4)
    rows = {"run": ["a"] * 8 + ["b"] * 8, "x": [1] * 8 + [0] * 8}
    found = analysis.probability_of_improvement(rows, "x", by="run", task=None)
    assert bounds(found)[0] == pytest.approx([8 / (8 + 1.96**2), 1], abs=1e-4)


@pytest.mark.parametrize(
    ("name", "values", "unit", "limits"),
    [
        ("won", [1, 1, 1, 0, 0, 0], "seed", (0, 1)),
        ("eval/success_rate", [0.1, 0.9, 1], None, (0, 1)),
        ("length", [8, 9, 500], None, (0, None)),
        ("x", [0, 0, 0, 0, 0, 1, 100], None, (0, None)),
        ("x", [1, 2, 3, 4, 5, 6, 900], None, (0, None)),
        ("x", [500] * 8 + [499, 20], None, (None, 500)),
        ("x", [0.1, 0.9, 1], None, (None, None)),  # These may be normalised scores, which have no limits.
    ],
)
def test_an_interval_stays_inside_the_possible_scores(name, values, unit, limits):
    rows = {name: values, "seed": np.arange(len(values)) // 2, "task": [0] * len(values)}
    means = np.reshape(values, (-1, 2 if unit else 1)).mean(axis=1)
    student = stats.ttest_1samp(means, 0).confidence_interval()
    expected = [end if limit is None else limit for end, limit in zip(student, limits, strict=True)]
    assert bounds(analysis.summary(rows, name, by=None, unit=unit))[0] == pytest.approx(expected)
    mean, median, iqm, gap = bounds(analysis.aggregate(rows, name, by=None, task="task", unit=unit))
    assert mean == pytest.approx(expected) and median == pytest.approx(expected) and gap[0] >= 0
    assert (limits[0] is None or iqm[0] >= limits[0]) and (limits[1] is None or iqm[1] <= limits[1])


def test_the_names_of_the_intervals():
    rows = {"x": [1, 2, 4]}
    assert analysis.summary(rows, "x", by=None, interval="calibrated") == analysis.summary(rows, "x", by=None)
    assert bounds(analysis.summary(rows, "x", by=None, interval="percentile")).tolist() == [[1, 4]]
    with pytest.raises(rollbook.Error, match='"percentile" or "calibrated"'):
        analysis.summary(rows, "x", by=None, interval="bca")
