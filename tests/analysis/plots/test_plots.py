import math

import numpy as np
import pyarrow as pa
import pytest
from matplotlib.figure import Figure

import rollbook
from rollbook import analysis
from support import write

# One training seed evaluated at steps 10, 20 and 30, and another at 10 and 20, with two episodes each time.
CURVE = pa.table(
    {
        "method": ["_ppo $^$"] * 10,
        "sweep": list("aaaaaabbbb"),
        "checkpoint_step": [10, 10, 20, 20, 30, 30, 10, 10, 20, 20],
        "total_reward": [0, 2, 3, 5, 8, 10, 2, 4, 7, 9],
    }
)
SCORES = pa.table({"method": list("aaaabbbb"), "task": list("xxyy") * 2, "score": [0, 0.5, 1, 1.5, 2, 2, 2, 4]})


def aggregate(function=analysis.aggregate, **options):
    return function(SCORES, "score", by="method", task="task", **options)


def texts(artists):
    return [thing.get_text() for thing in artists]


def test_a_curve_whose_seeds_stop_at_different_steps():
    table = analysis.summary(CURVE, by="checkpoint_step", unit="sweep")
    assert table["n"].to_pylist() == [2, 2, 1]
    [ax] = analysis.learning_curve(CURVE, by="method", unit="sweep").axes
    line, alone = ax.lines
    assert line.get_xydata().tolist() == [[10, 2], [20, 6], [30, 9]] and alone.get_xydata().tolist() == [[30, 9]]
    corners = np.unique(ax.collections[0].get_paths()[0].vertices, axis=0)  # With 1 degree of freedom, t is 12.706.
    assert corners == pytest.approx(np.array([[10, -10.706], [10, 14.706], [20, -19.412], [20, 31.412]]), abs=1e-3)
    assert texts(ax.texts) == ["n = 2", "n = 1"] and texts(ax.get_legend().get_texts()) == ["_ppo $^$"]
    assert ax.get_title("right") == "95% calibrated interval, over the means of each sweep, n = 1 to 2"


@pytest.mark.parametrize(("as_list", "bins"), [(False, None), (False, 2), (True, None)])
def test_a_curve_of_runs_that_are_in_no_sweep(db, as_list, bins):
    write(db, "a", (1, 2, 3, 4, 5))
    write(db, "b", (1, 2, 3, 4, 5), reward=lambda n: np.full(n, 2.0))
    rows = db.sql("from episodes")
    [ax] = analysis.learning_curve([rows] if as_list else rows, x="length", by="run", bins=bins).axes
    lengths = [2, 4] if bins else [1, 2, 3, 4, 5]
    assert [line.get_xydata().tolist() for line in ax.lines] == [[[n, n * pay] for n in lengths] for pay in (1, 2)]


def test_rows_with_no_step_are_reported():
    rows = pa.table({"sweep": ["a", "a", None], "checkpoint_step": [1000, 200, None], "total_reward": [5, 1, 9]})
    with pytest.warns(rollbook.DataWarning, match="1 of the 3 rows have no checkpoint_step"):
        [line] = analysis.learning_curve(rows).axes[0].lines
    assert line.get_xydata().tolist() == [[200, 1], [1000, 5]]


def test_a_distribution_shows_fractions_and_quartiles_and_counts_non_finite_values():
    rows = pa.table({"run": ["a"] * 6, "total_reward": [1, 1, 1, 2, 4, math.inf]})
    with pytest.warns(rollbook.DataWarning, match="1 of the 6 values"):
        [ax] = analysis.return_distribution(rows).axes
    tops, edges, floor = ax.patches[0].get_data()
    assert edges.tolist() == [0.5, 1.5, 2.5, 3.5, 4.5]
    assert (floor - tops) / (floor - tops).sum() == pytest.approx([0.6, 0.2, 0, 0.2])
    assert [segment[:, 0].tolist() for segment in ax.collections[0].get_segments()] == [[1, 4], [1, 2]]
    assert texts(ax.get_yticklabels()) == ["a\nn = 6, 1 not finite"]


def test_intervals_are_drawn_where_the_table_puts_them():
    table = aggregate()
    figure = analysis.interval_plot(table)
    assert [ax.get_title() for ax in figure.axes] == ["Mean", "Median", "IQM", "Optimality gap"]
    assert texts(figure.axes[0].get_yticklabels()) == ["a", "b"]
    for number, ax in enumerate(figure.axes):
        ticks = ax.collections[0].get_segments()
        for row, bar, tick in zip(table.to_pylist()[number::4], ax.patches, ticks, strict=True):
            drawn = bar.get_x(), tick[0, 0], bar.get_x() + bar.get_width()
            assert drawn == pytest.approx((row["low"], row["estimate"], row["high"]))


def test_intervals_of_the_other_results_on_given_axes():
    left, middle, right = Figure().subplots(1, 3)
    analysis.interval_plot(aggregate(analysis.probability_of_improvement, baseline="a"), ax=left)
    analysis.interval_plot(analysis.summary(SCORES, "score", by="method").to_pandas(), ax=middle)
    analysis.interval_plot(aggregate(), ax=right)
    assert texts(left.get_yticklabels()) == ["b vs a"] and left.collections[0].get_segments()[0][0, 0] == 1
    assert [tick[0, 0] for tick in middle.collections[0].get_segments()] == [0.75, 2.5]
    assert texts(right.get_yticklabels())[4:6] == ["IQM: a", "IQM: b"]


def test_a_profile():
    [ax] = analysis.profile_plot(aggregate(analysis.performance_profile, thresholds=[0, 1, 2])).axes
    assert [np.array(line.get_ydata()).tolist() for line in ax.lines] == [[0.75, 0.25, 0], [1, 1, 0.25]]


@pytest.mark.parametrize(("ending", "start"), [("png", b"\x89PNG"), ("svg", b"<?xml"), ("pdf", b"%PDF")])
def test_saving(tmp_path, ending, start):
    path = tmp_path / f"curve.{ending}"
    analysis.learning_curve(CURVE, path, by="method", resamples=10)
    assert path.read_bytes().startswith(start)
    with pytest.raises(rollbook.Error, match="already exists"):
        analysis.return_distribution(CURVE, path, by="method")


@pytest.mark.parametrize(
    ("function", "rows", "options", "message"),
    [
        (analysis.learning_curve, CURVE, {"x": "method"}, "one number in each row"),
        (analysis.learning_curve, CURVE[:0], {}, "no rows"),
        (analysis.learning_curve, CURVE, {"ax": "left"}, "matplotlib Axes"),
        (analysis.learning_curve, CURVE, {"path": "curve.txt"}, "must end in"),
        (analysis.return_distribution, pa.table({"run": range(101), "total_reward": range(101)}), {}, "room for 100"),
        (analysis.interval_plot, SCORES, {}, "not the scores themselves"),
        (analysis.profile_plot, SCORES, {}, "not the scores themselves"),
    ],
)
def test_mistakes(function, rows, options, message):
    with pytest.raises(rollbook.Error, match=message):
        function(rows, **options)
