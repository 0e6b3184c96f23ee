"""Learning curves with panels, on a grid, and of logs."""

import numpy as np
import pyarrow as pa
import pytest
from matplotlib.figure import Figure

import rollbook
from rollbook import analysis
from support import real


def runs(steps_by_seed, reward, **labels):
    rows = [
        {"method": "a", **labels, "seed": seed, "step": step, "reward": float(reward(seed, step))}
        for seed, steps in enumerate(steps_by_seed)
        for step in steps
    ]
    return pa.Table.from_pylist(rows)


def draw(rows, **options):
    return analysis.learning_curve(rows, resamples=200, **options)


def points(ax):
    """The points of each line, without the markers of n."""
    return [line.get_xydata().tolist() for line in ax.lines if line.get_linestyle() != "None"]


def texts(artists):
    return [artist.get_text() for artist in artists]


@pytest.mark.parametrize("unit", ["seed", None])
def test_seeds_logged_at_different_steps_share_a_stated_grid(unit):
    [ax] = draw(runs([[100, 200, 300], [110, 190, 310]], lambda seed, step: step + 10 * seed), unit=unit).axes
    assert points(ax) == [[[135, 140], [205, 210], [275, 280]]]
    assert ax.get_xlabel() == "step\n(grid of 3 bins of 70)" and ax.get_title("right").endswith("each seed, n = 2")


def test_a_seed_has_no_value_before_its_first_step_or_after_its_last():
    rows = runs([range(101), range(27, 63)], lambda seed, step: 100 * seed)
    [ax] = draw(rows, unit="seed", bins=10).axes
    assert points(ax) == [[[step, 50 if 27 <= step <= 62 else 0] for step in range(5, 100, 10)]]
    assert [(text.get_text(), text.xy[0]) for text in ax.texts] == [("n = 1", 5), ("n = 2", 35), ("n = 1", 65)]


def test_a_bin_averages_its_episodes():
    rows = {"step": [0, 4, 8, 10, 14, 16], "reward": [1, 9, 2, 0, 3, 9]}
    assert points(draw(rows, by=None, bins=2).axes[0]) == [[[4, 4], [12, 4]]]


def test_seeds_that_only_lack_a_few_steps_keep_their_points():
    [ax] = draw(runs([range(6), range(6), [0, 1, 3, 4, 5]], lambda seed, step: seed), unit="seed").axes
    assert points(ax) == [[[step, 0.5 if step == 2 else 1] for step in range(6)]] and ax.get_xlabel() == "step"
    assert texts(ax.texts) == ["n = 3", "n = 2", "n = 3"]


def test_where_n_changes_too_often_to_write_the_points_are_hollow():
    [ax] = draw(runs([range(15 - seed) for seed in range(14)], lambda seed, step: 2), unit="seed").axes
    assert ax.lines[1].get_xdata().tolist() == list(range(2, 15)) and "hollow" in ax.get_title("right")


def test_a_run_that_no_point_of_the_grid_falls_in_counts_at_the_nearest():
    [ax] = draw(runs([[0, 100], [1, 2]], lambda seed, step: 2 + 4 * seed), unit="seed", bins=2).axes
    assert points(ax) == [[[25, 4], [75, 2]]]


TASKS = pa.concat_tables(
    runs([[1, 2]], lambda seed, step, height=height: height, task=task, method=method)
    for height, (task, method) in enumerate([("walk", "a"), ("walk", "b"), ("run", "b")], 2)
)


def test_a_panel_for_each_task_and_one_legend():
    figure = draw(TASKS, task="task")
    run, walk = figure.axes
    assert [(ax.get_title(), points(ax)) for ax in figure.axes] == [
        ("run", [[[1, 4], [2, 4]]]),
        ("walk", [[[1, 2], [2, 2]], [[1, 3], [2, 3]]]),
    ]
    assert run.lines[0].get_color() == walk.lines[1].get_color() != walk.lines[0].get_color()
    [legend] = figure.legends
    colours = dict(zip(texts(legend.get_texts()), (line.get_color() for line in legend.get_lines()), strict=True))
    assert colours == {"a": walk.lines[0].get_color(), "b": run.lines[0].get_color()} and not run.get_legend()


def test_each_panel_has_enough_ticks_to_give_its_scale():
    rows = pa.concat_tables(runs([[550, 9200]], lambda seed, step: 2, task=task) for task in "ab")
    assert [tick for tick in draw(rows, task="task").axes[0].get_xticks() if 550 < tick < 9200] == [2e3, 4e3, 6e3, 8e3]


def test_panels_on_the_users_axes():
    figure = Figure()
    axes = figure.subplots(2)
    assert draw(TASKS, task="task", ax=axes) is figure and [len(points(ax)) for ax in axes] == [1, 2]
    with pytest.raises(rollbook.Error, match="must be 2 Axes"):
        draw(TASKS, task="task", ax=axes[0])


@pytest.mark.parametrize(
    ("rows", "options", "message"),
    [
        ([], {}, "no rows to draw"),
        (TASKS, {"bins": 0}, "bins"),
        (TASKS, {"task": ["task"]}, "one column"),
        ({"step": [1], "train/reward": [1], "eval/return": [1]}, {}, "value could be 'eval/return', 'train/reward'"),
        ({"_step": [1], "frames": [9], "reward": [1]}, {}, "step could be '_step', 'frames'. '_step' is the logger's"),
        ({"iteration": [1], "reward": [1]}, {}, "Name one of 'iteration'"),
    ],
)
def test_doubt_is_an_error_that_lists_the_choices(rows, options, message):
    with pytest.raises(rollbook.Error, match=message):
        draw(rows, **options)


def test_a_loggers_own_count_is_not_taken_for_steps_unsaid():
    rows = {"_step": [1], "reward": [5], "method": ["a"]}
    with pytest.raises(rollbook.Error, match=r"may be of iterations.*--x"):
        draw(rows)
    assert points(draw(rows, x="_step").axes[0]) == [[[1, 5]]]


def test_evaluation_episodes_do_not_count_as_seeds(tmp_path):
    for seed in (0, 1):
        np.savez(tmp_path / f"{seed}.npz", timesteps=[10], results=[[seed, seed + 2, seed + 4]])
    [ax] = draw(analysis.read_scores(tmp_path / "{seed}.npz")).axes
    assert points(ax) == [[[10, 2.5]]] and ax.get_title("right").endswith("each seed, n = 2")


def test_logs_of_several_environments_are_not_averaged(tmp_path):
    for game, reward in (("pong", 20), ("qbert", 9000)):
        (tmp_path / f"{game}.csv").write_text(f"step,reward,method,env\n1,{reward},a,{reward}\n")
    logs = analysis.read_scores(tmp_path / "{game}.csv")
    assert [(ax.get_title(), points(ax)) for ax in draw(logs).axes] == [("pong", [[[1, 20]]]), ("qbert", [[[1, 9000]]])]
    with pytest.warns(rollbook.DataWarning):
        assert points(draw(logs, task="").axes[0]) == [[[1, 4510]]]
    assert [points(ax) for ax in draw(logs.drop_columns("env"), by="game").axes] == [[[[1, 20]], [[1, 9000]]]]


def test_an_environment_that_only_some_rows_name_is_not_two_tasks(tmp_path):
    (tmp_path / "log.jsonl").write_text('{"step": 1, "reward": 5, "env": "pong"}\n{"step": 2, "reward": 6}\n')
    assert [points(ax) for ax in draw(analysis.read_scores(tmp_path / "log.jsonl")).axes] == [[[[1, 5], [2, 6]]]]


def test_a_gap_in_a_log_is_no_point(tmp_path):
    (tmp_path / "log.csv").write_text("step,train,test\n1,5,\n2,,7\n3,6,\n")
    assert points(draw(analysis.read_scores(tmp_path / "log.csv"), value="train").axes[0]) == [[[1, 5], [3, 6]]]


def test_published_curves():
    figure = draw(analysis.read_scores(real("curves-tdmpc2") / "{method}/{task}.csv"))
    assert [ax.get_title() for ax in figure.axes] == ["cheetah-run", "walker-walk"]
    finals = np.array([line[-1] for line in points(figure.axes[0])])
    assert finals == pytest.approx(np.array([[3.9e6, 757.167], [4e6, 771], [4e6, 895.833]]), abs=5e-4)
    history = analysis.read_scores(real("curves-wandb"))
    [line] = points(draw(history, value="eval/reward/episode_reward_mean", x="counters/total_frames").axes[0])
    assert len(line) == 26 and np.isfinite(line).all()


def test_a_band_stays_inside_the_scores_that_its_line_shows():
    scores = [[10, 100, 500, 500], [12, 300, 500, 480], [30, 490, 200, 499]]
    [ax] = draw(runs([range(4)] * 3, lambda seed, step: scores[seed][step])).axes
    heights = ax.collections[0].get_paths()[0].vertices[:, 1]
    assert (heights.min(), heights.max()) == (0, 500)
    [ax] = draw(runs([range(4)] * 3, lambda seed, step: scores[seed][step] - 11 + seed)).axes
    heights = ax.collections[0].get_paths()[0].vertices[:, 1]
    assert heights.min() < -100 and heights.max() > 700


def test_one_wide_interval_does_not_flatten_a_curve():
    rows = runs([range(50), range(50), range(1, 50)], lambda seed, step: step + seed * (30 if step == 0 else 1))
    [ax] = draw(rows).axes
    assert ax.collections[0].get_paths()[0].vertices[:, 1].max() > 200 and 52 < ax.get_ylim()[1] < 60


def test_each_run_of_branches_has_a_line_with_wilsons_band():
    rows = [
        {"run": run, "sweep": None, "branch_step": step, "success": episode < wins}
        for run, saved in {"early": [10, 0, 0], "late": [10, 8, 0]}.items()
        for step, wins in zip([0, 20, 40], saved, strict=True)
        for episode in range(10)
    ]
    [ax] = analysis.learning_curve(pa.Table.from_pylist(rows), x="branch_step", value="success").axes
    assert points(ax) == [[[0, 1], [20, 0], [40, 0]], [[0, 1], [20, 0.8], [40, 0]]]
    band = np.unique(ax.collections[1].get_paths()[0].vertices[:, 1])
    assert band == pytest.approx([0, 0.2775, 0.4902, 0.7225, 0.9433, 1], abs=1e-4)
    assert texts(ax.get_legend().get_texts()) == ["early", "late"] and "Wilson" in ax.get_title("right")


@pytest.mark.parametrize("bins", [None, 2])
def test_episodes_without_rewards_are_left_out_on_a_grid_too(db, bins):
    for step in (0, 10):
        with db.writer(f"at {step}", tags={"step": step, "method": "a", "trial": 1}) as writer:
            for reward in ([3.0], None):
                writer.add_episode([0, 0], [0], reward, terminated=True, truncated=False)
    with pytest.warns(rollbook.DataWarning, match="have no rewards") as warned:
        [ax] = draw(db.sql("from episodes"), x="tags.step", by="tags.method", unit="tags.trial", bins=bins).axes
    assert len(warned) == 1 and [y for _, y in points(ax)[0]] == [3, 3]
