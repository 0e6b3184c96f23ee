"""`read_scores` on the logs that training leaves behind."""

import ast
import gzip
import json
import math
import sys

import gymnasium as gym
import numpy as np
import pytest

import rollbook
from rollbook import analysis
from support import real


def rows(table, *names):
    return list(zip(*(table[name].to_pylist() for name in names), strict=True))


def monitor(start, *episodes, env="Pong"):
    return f"#{json.dumps({'t_start': start, 'env_id': env})}\nr,l,t\r\n" + "".join(f"{row}\r\n" for row in episodes)


MONITORS = {
    "ppo/0.monitor.csv": monitor(100.0, "1.5,10,1.0", "3.5,30,9.0"),
    "ppo/1.monitor.csv": monitor(104.5, "2.5,20,0.5"),
}
CHART = (
    '"Step","ppo - a - reward","ppo - a - reward__MIN","ppo - a - reward__MAX","sac - reward","sac - reward__MIN",'
    '"sac - reward__MAX"\n"1","0.5","0.5","0.5","","",""\n"2","","","","0","0","0"\n"3","2.5","2.5","2.5","4","4","4"'
)
SAVED = {
    "as written": lambda text: text,
    "by Windows": lambda text: "\ufeff" + text.replace("\r\n", "\n").replace("\n", "\r\n"),
    "with doubled line ends": lambda text: text.replace("\n", "\r\r\n"),
    "with decimal commas": lambda text: (
        text.replace(",", ";").replace(".5", ",5").replace("1.0", "1").replace("9.0", "9")
    ),
    "with blank rows": lambda text: text + "\n,,\n",
}


@pytest.mark.parametrize("form", SAVED)
def test_the_monitor_files_of_a_run_merge_by_the_clock(files, form):
    save = SAVED[form]
    files(
        {
            name: "{}\n{}".format(text.split("\n")[0], save(text.partition("\n")[2]).lstrip("\ufeff"))
            for name, text in MONITORS.items()
        }
    )
    table = analysis.read_scores("ppo")
    assert rows(table, "method", "step", "score") == [("ppo", 10, 1.5), ("ppo", 30, 2.5), ("ppo", 60, 3.5)]


def test_a_monitor_file_whose_first_line_a_spreadsheet_has_quoted(files):
    files(
        MONITORS
        | {"ppo/1.monitor.csv": '\ufeff"#{""t_start"": 104.5"," ""env_id"": ""Pong""}",\r\nr,l,t\r\n2.5,20,0.5\r\n'}
    )
    assert rows(analysis.read_scores("ppo/*.csv"), "step", "r") == [(10, 1.5), (30, 2.5), (60, 3.5)]


def test_a_bad_cell_is_named_and_not_the_first_line_of_a_monitor_file(files):
    files({"monitor.csv": monitor(0, "1,5,1", "2,6,2").replace("r,l,t", " R, L, T")})
    assert rows(analysis.read_scores("monitor.csv"), "step", "score") == [(5, 1), (11, 2)]
    files({"monitor.csv": monitor(0, "1,5,1", "n/a,6,2")})
    with pytest.raises(rollbook.Error, match="'n/a' for r"):
        analysis.read_scores("monitor.csv")


def test_monitor_files_of_different_runs_stay_apart(files):
    files(MONITORS | {"ppo/eval.monitor.csv": monitor(0, "7,70,1")})
    assert rows(analysis.read_scores("ppo/{seed}.monitor.csv"), "seed", "step")[2:] == [("1", 20), ("eval", 70)]
    assert rows(analysis.read_scores("ppo"), "method", "step")[2:] == [("monitor", 60), ("eval.monitor", 70)]
    with pytest.warns(rollbook.DataWarning, match="1.monitor.csv is not read"):
        assert analysis.read_scores("ppo/0.monitor.csv")["step"].to_pylist() == [10, 40]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (monitor(0, "1,1,1", env="Qbert"), "different environments"),
        (monitor(100, "1,1,5", "1,1,2"), "goes back more often in ppo.1"),
        (monitor(100, "1,,5"), "no length"),
        ("r,l,t\n1,1,1\n", "lacks its first lines"),
    ],
)
def test_monitor_files_that_cannot_be_merged(files, text, message):
    files(MONITORS | {"ppo/1.monitor.csv": text})
    with pytest.raises(rollbook.Error, match=message):
        analysis.read_scores("ppo")


def test_monitor_files_that_a_second_job_appended_to(files):
    files(
        {"ppo/0.monitor.csv": monitor(100, "1,10,1", "3,10,5"), "ppo/1.monitor.csv": monitor(100.5, "2,20,2", "4,20,6")}
    )
    header = monitor(900)  # OpenAI's Baselines writes it again, and Stable-Baselines3 does not.
    for name, text in (("0", "6,10,3\n8,10,9\n"), ("1", f"{header}5,20,1\n7,20,4\n")):
        with open(f"ppo/{name}.monitor.csv", "a", newline="") as file:
            file.write(text)
    steps = [10, 30, 40, 60, 80, 90, 110, 120]
    assert rows(analysis.read_scores("ppo"), "score", "step") == list(enumerate(steps, 1))


@pytest.mark.parametrize("name", ["monitor.csv", "scores.csv"])
@pytest.mark.parametrize("info", ["", ",True"])
def test_a_row_of_numbers_is_no_header(files, name, info):
    files({name: f"1.5,10,0.25{info}\n2.5,20,0.5{info}\n"})
    with pytest.raises(rollbook.Error, match=r"must have a header that names its columns, but starts with '1.5,10"):
        analysis.read_scores(name)


def test_numbered_monitor_files_of_one_training_after_another_are_refused(files):
    files({"ppo_1.monitor.csv": monitor(0, "1,10,5"), "ppo_2.monitor.csv": monitor(6, "2,10,5")})
    with pytest.raises(rollbook.Error, match=r"starts after the last episode of ppo_1.*'ppo_\{seed\}.monitor.csv'"):
        analysis.read_scores("*.csv")
    assert rows(analysis.read_scores("ppo_{seed}.monitor.csv"), "seed", "step") == [(1, 10), (2, 10)]


def test_training_and_evaluation_are_not_averaged(files):
    files({"ppo/1/train.csv": "step,reward\n1,0\n3,2\n", "ppo/1/eval.csv": "step,reward\n2,7\n"})
    with pytest.raises(rollbook.Error, match=r"train.csv and .*eval.csv cover the same steps"):
        analysis.learning_curve(analysis.read_scores("{method}/{seed}"))
    apart = analysis.summary(analysis.read_scores("{method}/{seed}/{part}.csv"), "reward", by="part", unit="seed")
    assert rows(apart, "part", "mean") == [("eval", 7), ("train", 1)]
    files({"ppo/1/eval.csv": "step,reward\n4,7\n"})  # As a resumed run goes on in another file.
    assert rows(analysis.summary(analysis.read_scores("{method}/{seed}"), "reward", by=None, unit="seed"), "mean") == [
        (3,)
    ]


def test_episodes_do_not_count_as_seeds(files):
    files({f"ppo/pong/{seed}.csv": f"step,reward\n9,{seed}\n9,{seed + 2}\n" for seed in (1, 2)})
    logs, options = analysis.read_scores("{method}/{task}/{seed}.csv"), {"by": "method", "task": "task"}
    assert "n = 2" in analysis.paper_table(logs, "reward", resamples=200, **options)
    assert rows(analysis.summary(logs, "reward", by="method"), "n", "min", "max") == [(2, 2, 3)]
    assert rows(analysis.summary(logs, "reward", by="method", unit=[]), "n", "min", "max") == [(4, 1, 4)]
    files({f"sac/pong/{seed}.csv": f"step,reward\n9,{seed + 5}\n9,{seed + 7}\n" for seed in (1, 2)})
    logs, options = analysis.read_scores("{method}/{task}/{seed}.csv"), {"by": "method", "unit": "seed"}
    assert len(analysis.paired_difference(logs, "reward", baseline="ppo", resamples=200, **options)) == 1
    assert len(analysis.probability_of_improvement(logs, "reward", task="task", baseline="ppo", **options)) == 1


def test_the_lengths_of_episodes_do_not_pass_for_the_steps_of_training(files):
    def curve(text, **options):
        files({"a.csv": text})
        return (
            analysis.learning_curve(analysis.read_scores("a.csv", restores=False), resamples=20, **options)
            .axes[0]
            .lines[0]
        )

    lengths = "episode,reward,steps\n0,1,30\n1,2,10\n2,3,20\n"
    with pytest.raises(rollbook.Error, match="steps falls where episode rises"):
        curve(lengths)
    assert curve(lengths, x="steps").get_xydata().tolist() == [[10, 2], [20, 3], [30, 1]]
    for text, message in (
        ("episode,reward,steps\n0,1,200\n1,2,200\n", "the same in every row"),
        ("reward,steps\n1,30\n2,10\n3,20\n", "falls from one row"),
    ):
        with pytest.raises(rollbook.Error, match=f"{message}.*--x"):
            curve(text)
        assert len(curve(text, x="steps").get_xydata())
    assert len(curve("episodes,reward,steps\n9,1,100\n4,2,200\n").get_xydata()) == 2  # Episodes in each iteration.
    totals = "seed,episode,reward,steps\n1,1,2,40\n1,0,1,30\n2,2,3,30\n2,3,4,40\n"
    assert curve(totals).get_xydata().tolist() == [[30, 2], [40, 3]]


def test_the_seeds_of_episodes_do_not_pass_for_training_runs(files):
    files({f"ppo/{run}.csv": f"step,seed,reward\n5,7,{run}\n5,8,{run}\n5,9,{run}\n" for run in (1, 3)})
    logs = analysis.read_scores("{method}/{run}.csv")
    with pytest.raises(rollbook.Error, match=r"by 'run' or by 'seed'.*--unit"):
        analysis.learning_curve(logs)
    with pytest.raises(rollbook.Error, match="by 'seed' or by 'log_file'"):
        analysis.learning_curve(logs.drop_columns("run"))
    assert analysis.learning_curve(logs, unit="run").axes[0].get_title("right").endswith("each run, n = 2")
    figure = analysis.learning_curve(analysis.read_scores("{method}/{task}.csv"))
    assert figure.axes[0].lines[0].get_xydata().tolist() == [[5, 1]]


def test_keys_of_info_do_not_replace_the_step_and_the_score_of_a_monitor(files):
    files({"monitor.csv": monitor(0, "1,5,1,70,4", "2,6,2,80,5").replace("r,l,t", "r,l,t,score,step")})
    with pytest.warns(rollbook.DataWarning, match=r"use the column 'score \(info\)'"):
        assert rows(analysis.read_scores("monitor.csv"), "step", "score", "score (info)") == [(5, 1, 70), (11, 2, 80)]


def test_quoted_cells_may_be_padded_long_or_of_several_lines(files):
    files({"a.csv": f'step;note;reward\n1; "a;b" ;0,5\n2;"c\nd";1,5\n3;{"e" * 200_000};2\n'})
    assert rows(analysis.read_scores("a.csv"), "note", "reward") == [("a;b", 0.5), ("c\nd", 1.5), ("e" * 200_000, 2)]
    files({"a.csv": 'step;note;reward\n1;"a ""b"" ; c" ;0,5\n'})
    assert rows(analysis.read_scores("a.csv"), "note") == [('a "b" ; c',)]


def test_what_stable_baselines3_writes(tmp_path):
    pytest.importorskip("tensorboard")
    logger = pytest.importorskip("stable_baselines3.common.logger").configure(
        str(tmp_path), ["csv", "json", "tensorboard"]
    )
    for step, values in ((8, {"train/loss": 0.25}), (16, {"train/loss": 0.5, "eval/mean_reward": 7.5})):
        for name, value in {"time/total_timesteps": step, **values}.items():
            logger.record(name, value)
        logger.dump(step)
    logger.close()
    for name in ("progress.csv", "progress.json", "*tfevents*"):
        table = analysis.read_scores(tmp_path / name)
        assert rows(table, "time/total_timesteps", "train/loss", "eval/mean_reward") == [
            (8, 0.25, None),
            (16, 0.5, 7.5),
        ]
        assert rows(analysis.summary(table, "eval/mean_reward", by="method"), "n", "mean") == [(1, 7.5)]
    with pytest.raises(rollbook.Error, match="different kinds"):
        analysis.read_scores(tmp_path)

    from stable_baselines3.common.monitor import Monitor

    with Monitor(gym.make("MountainCar-v0", max_episode_steps=3), str(tmp_path / "monitor.csv")) as env:
        for _ in range(2):
            env.reset(seed=0)
            for _ in range(3):
                env.step(0)
    assert rows(analysis.read_scores(tmp_path / "monitor.csv"), "step", "score") == [(3, -3), (6, -3)]


def test_evaluations_have_a_row_for_each_episode(tmp_path):
    path = tmp_path / "evaluations.npz"
    np.savez(
        path, timesteps=[5, 10], results=[[1.0, 2], [3, 4]], ep_lengths=[[6, 7], [8, 9]], successes=[[0, 0], [1, 0]]
    )
    assert rows(analysis.read_scores(path), "step", "episode", "score", "length", "success") == [
        (5, 0, 1, 6, 0), (5, 1, 2, 7, 0), (10, 0, 3, 8, 1), (10, 1, 4, 9, 0),
    ]  # fmt: skip
    for arrays, message in (({"a": [1]}, "has the arrays 'a'"), ({"timesteps": [1], "results": [{}]}, "pickle")):
        np.savez(path, **arrays)
        with pytest.raises(rollbook.Error, match=message):
            analysis.read_scores(path)


def write_events(path, *events):
    from tensorboard.compat.proto.event_pb2 import Event
    from tensorboard.summary.writer.record_writer import RecordWriter

    with path.open("wb") as file:
        for event in events:
            RecordWriter(file).write(Event(**event).SerializeToString())


def scalar(step, value, tag="return"):
    return {"step": step, "summary": {"value": [{"tag": tag, "simple_value": value}]}}


def test_event_files_keep_every_episode_and_honour_a_restart(tmp_path):
    pytest.importorskip("tensorboard")
    write_events(tmp_path / "events.out.tfevents.1", scalar(1, 0), scalar(1, 5), scalar(1, 9, "loss"), scalar(3, 6))
    write_events(tmp_path / "events.out.tfevents.2", {"step": 2, "session_log": {"status": "START"}}, scalar(2, 7))
    assert rows(analysis.read_scores(tmp_path), "event_step", "return", "loss") == [
        (1, 0, 9),
        (1, 5, None),
        (2, 7, None),
    ]
    write_events(tmp_path / "events.out.tfevents.2", scalar(2, 7))
    assert rows(analysis.read_scores(tmp_path, restores=True), "return", "abandoned_rows") == [(0, 1), (5, 1), (7, 1)]


def test_each_tag_of_a_restored_job_has_its_own_steps(tmp_path):
    pytest.importorskip("tensorboard")
    first = [scalar(step, 2) for step in (1000, 2000, 3000, 4000)] + [scalar(n, 9, "loss") for n in (1, 2, 3, 4)]
    write_events(tmp_path / "events.out.tfevents.1", *first)
    write_events(tmp_path / "events.out.tfevents.2", scalar(3000, 10), scalar(3, 8, "loss"), scalar(5000, 10))
    table = analysis.read_scores(tmp_path)
    assert rows(table, "event_step", "loss", "return") == [
        (1, 9, None), (2, 9, None), (3, 8, None), (1000, None, 2), (2000, None, 2), (3000, None, 10), (5000, None, 10),
    ]  # fmt: skip
    line = analysis.learning_curve(table).axes[0].lines[0]
    assert line.get_xydata().tolist() == [[1000, 2], [2000, 2], [3000, 10], [5000, 10]]


@pytest.mark.parametrize("second", [[(0, 7), (10, 8)], [(5, 1.5), (15, 2.5)]], ids=["from step 0", "at the same time"])
def test_two_trainings_in_one_folder_are_refused_with_a_pattern_that_parts_them(tmp_path, second):
    pytest.importorskip("tensorboard")
    for name, points in (("1.a", [(0, 1), (10, 2), (20, 3)]), ("2.b", second)):
        events = [scalar(step, time) | {"wall_time": time} for step, time in points]
        write_events(tmp_path / f"events.out.tfevents.{name}", *events)
    with pytest.raises(rollbook.Error, match="may be no restore") as refusal:
        analysis.read_scores(tmp_path)
    table = analysis.read_scores(ast.literal_eval(str(refusal.value).rpartition("pattern ")[2][:-1]))
    assert table["run"].to_pylist() == ["1.a"] * 3 + ["2.b"] * 2 and len(table["method"].unique()) == 1


def test_a_tag_that_counts_the_steps_of_each_episode_does_not_block_the_others(tmp_path):
    pytest.importorskip("tensorboard")
    path = tmp_path / "events.out.tfevents.1"
    write_events(path, scalar(5, 1), *(scalar(step, 0, "speed") for step in (0, 1, 0, 1)))
    with pytest.warns(rollbook.DataWarning, match="'speed' .* left out"):
        assert analysis.read_scores(path).column_names[:4] == ["event_step", "wall_time", "return", "method"]
    write_events(path, *(scalar(step, 0) for step in (0, 1, 0, 1)))
    with pytest.raises(rollbook.Error, match=r"falls from 1 to 0.*restores=False"):
        analysis.read_scores(path)
    assert analysis.read_scores(path, restores=False)["event_step"].to_pylist() == [0, 0, 1, 1]


def test_a_sparse_tag_loses_its_abandoned_values(tmp_path):
    pytest.importorskip("tensorboard")
    for job, steps in enumerate([range(1, 8), range(6, 10)]):
        events = [scalar(step, job, tag) for step in steps for tag in ("loss", "return")[: 2 - step % 2]]
        write_events(tmp_path / f"events.out.tfevents.{job}", *events)
    assert rows(analysis.read_scores(tmp_path).drop_null(), "event_step", "return") == [(2, 0), (4, 0), (6, 1), (8, 1)]


@pytest.mark.parametrize("run_name", [None, "a/b", "."])
def test_what_add_hparams_repeats_is_no_point_of_the_curve(tmp_path, run_name):
    tensorboard = pytest.importorskip("torch.utils.tensorboard")
    with tensorboard.SummaryWriter(tmp_path / "ppo" / "1") as writer:
        for step in range(3):
            writer.add_scalar("return", 10 * step, step)
        writer.add_hparams({"lr": 0.1}, {"return": 20, "hparam/return": 20}, run_name=run_name)
    for paths in (tmp_path, tmp_path / "{method}/{seed}"):
        assert rows(analysis.read_scores(paths), "event_step", "return") == [(0, 0), (1, 10), (2, 20)]
    if run_name == "a/b":
        assert analysis.read_scores(tmp_path / "ppo/1/a")["hparam/return"].to_pylist() == [20]


def test_scalars_as_tensorflow_2_writes_them(tmp_path):
    summary = pytest.importorskip("tensorboard.summary")
    writer = summary.Writer(str(tmp_path))
    writer.add_scalar("return", 1.5, 10)
    writer.add_scalar("return", 2.5, 20)
    writer.close()
    text = {"tag": "note", "metadata": {"plugin_data": {"plugin_name": "text"}}, "tensor": {"string_val": [b"a"]}}
    write_events(tmp_path / "z.tfevents.0", {"summary": {"value": [text]}})
    table = analysis.read_scores(tmp_path)
    assert rows(table, "event_step", "return") == [(10, 1.5), (20, 2.5)] and "note" not in table.column_names


def test_a_damaged_event_file_is_reported(tmp_path, monkeypatch):
    pytest.importorskip("tensorboard")
    path = tmp_path / "events.out.tfevents.1"
    write_events(path, scalar(1, 1), scalar(2, 2))
    path.write_bytes(path.read_bytes()[:-6] + b"\1" * 6)
    with pytest.warns(rollbook.DataWarning, match="cut short"):
        assert analysis.read_scores(path)["return"].to_pylist() == [1]
    write_events(path, scalar(1, 1), scalar(2, 2), scalar(3, 3))
    path.write_bytes((data := path.read_bytes())[:50] + b"?" + data[51:])
    with pytest.raises(rollbook.Error, match="damaged after"):
        analysis.read_scores(path)
    path.write_text("step,return\n1,2\n")
    with pytest.raises(rollbook.Error, match="not a TensorBoard event file"):
        analysis.read_scores(path)
    monkeypatch.setitem(sys.modules, "tensorboard.compat.proto.event_pb2", None)
    with pytest.raises(rollbook.Error, match=r"rollbook\[tensorboard\]"):
        analysis.read_scores(path)


@pytest.mark.parametrize("form", SAVED)
def test_a_chart_has_a_row_for_each_run_and_step_and_a_gap_is_not_0(files, form):
    files({"chart.csv": SAVED[form](CHART)})
    assert rows(analysis.read_scores("chart.csv"), "method", "run", "Step", "reward") == [
        ("ppo - a", "ppo - a", 1, 0.5), ("ppo - a", "ppo - a", 3, 2.5), ("sac", "sac", 2, 0), ("sac", "sac", 3, 4),
    ]  # fmt: skip


def test_a_chart_of_groups_is_said_to_hold_means(files):
    files({"chart.csv": CHART.replace('"4","4","4"', '"4","3","5"')})
    with pytest.warns(rollbook.DataWarning, match="'sac - reward' in chart.csv holds means"):
        analysis.read_scores("chart.csv")


def test_json_lines(files):
    text = '{"step": 1, "eval": {"return": 2}, "loss": "NaN"}\r\n\n{"step": 2, "loss": 0.5, "tag": [1]}\n'
    files({"a.jsonl": "\ufeff" + text, "cut.jsonl": text + '{"step": 3, "lo', "bad.jsonl": "step,return\n" + text})
    table = analysis.read_scores("a.jsonl")
    assert rows(table, "step", "eval.return", "tag") == [(1, 2, None), (2, None, "[1]")]
    assert math.isnan(table["loss"][0].as_py()) and table["loss"][1].as_py() == 0.5
    with pytest.warns(rollbook.DataWarning, match="cut short"):
        assert len(analysis.read_scores("cut.jsonl")) == 2
    with pytest.raises(rollbook.Error, match="line 1 of bad"):
        analysis.read_scores("bad.jsonl")


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.csv", 'step,reward,note\n1,5,"a"\n2,6,"b"\n3,7,"[1, 2'),
        ("a.csv", 'step,reward,note\n1,5,"a"\n2,6,"b"\n3,7,"[1\n 2'),
        ("a.csv", '"step","reward"\n"1","5"\n"2","6"\n"3","7'),
        ("a.csv", "step,reward,loss\n1,5,0\n2,6,0\n3,7"),
        ("a.csv", "step,reward\n1,5\n2,0.step,reward\n2,6\n"),
        ("a.jsonl", '{"step": 1, "reward": 5}\n{"step": 2, "rew{"step": 2, "reward": 6}\n'),
    ],
)
def test_a_row_that_a_killed_job_cut_short_is_left_out(files, name, text):
    files({name: text})
    with pytest.warns(rollbook.DataWarning, match="cut short"):
        assert rows(analysis.read_scores(name), "step", "reward") == [(1, 5), (2, 6)]


def test_empty_cells_at_the_end_of_a_row_may_be_left_out_or_added(files):
    files({"a.csv": "step,reward,loss\n1,5\n2,6,0.5,,\n3,7,1\n"})
    assert rows(analysis.read_scores("a.csv"), "reward", "loss") == [(5, None), (6, 0.5), (7, 1)]


def test_a_folder_of_spinning_up(files):
    header = "Epoch\tAverageEpRet\tTotalEnvInteracts\n"
    files({f"ppo/ppo_s{seed}/progress.txt": f"{header}0\t{seed}2.125\t4000\n" for seed in (1, 2)})
    files({"ppo/ppo_s1/config.json": "{}", "ppo/notes.txt": "a"})
    assert rows(analysis.read_scores("ppo"), "method", "AverageEpRet") == [("ppo_s1", 12.125), ("ppo_s2", 22.125)]
    line = analysis.learning_curve(analysis.read_scores("{method}/ppo_s{seed}")).axes[0].lines[0]
    assert line.get_xydata().tolist() == [[4000, 17.125]]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("ppo.csv.gz", "step,score\n1,5\n2,6\n"),
        ("ppo.jsonl.gz", '{"step": 1, "score": 5}\n{"step": 2, "score": 6}\n'),
        ("ppo.json.gz", '[{"xs": [1, 2], "ys": [5, 6]}]'),
        ("ppo.json.gz", '{\n "step": [1, 2],\n "score": [5, 6]\n}'),
    ],
)
def test_compressed_logs(tmp_path, name, text):
    (tmp_path / name).write_bytes(data := gzip.compress(text.encode()))
    assert rows(analysis.read_scores(tmp_path), "method", "step", "score") == [("ppo", 1, 5), ("ppo", 2, 6)]
    (tmp_path / name).write_bytes(data[:-10])
    with pytest.raises(rollbook.Error, match=f"cannot read .*{name}"):
        analysis.read_scores(tmp_path)


def test_a_list_of_runs_as_dreamer_publishes_it(files):
    runs = [{"task": "walk", "method": "d", "seed": str(n), "xs": [10, 20], "ys": [n, n + 0.5]} for n in (1, 2)]
    files({"a.json": json.dumps([*runs, runs[0] | {"seed": "3", "xs": [], "ys": []}])})
    [ax] = analysis.learning_curve(analysis.read_scores("a.json")).axes
    assert ax.get_title() == "walk" and ax.lines[0].get_xydata().tolist() == [[10, 1.5], [20, 2]]
    files({"a.json": json.dumps([runs[0], runs[1] | {"ys": [1]}])})
    with pytest.raises(rollbook.Error, match=r"run 2 of a.json must have lists of one length"):
        analysis.read_scores("a.json")


@pytest.mark.parametrize("key", ["key", "Tag", "metric"])
def test_a_row_for_each_value_becomes_a_column_for_each_key(files, key):
    lines = ["a,return,100,1,11", "a,loss,0.5,1,12", "a,return,90,1,13", "b,loss,0.25,1,14", "b,seed,7,2,15"]
    files({"a.csv": "\n".join([f"run_id,{key},value,step,timestamp", *lines])})
    assert rows(analysis.read_scores("a.csv"), "run_id", "step", "return", "loss") == [
        ("a", 1, 100, 0.5), ("a", 1, 90, None), ("b", 1, None, 0.25), ("b", 2, None, None),
    ]  # fmt: skip


TREE = {f"logs/{algo}/seed{seed}/progress.csv": f"step,reward\n1,{seed}.5\n" for algo in ("a", "b") for seed in (2, 10)}


@pytest.mark.parametrize(
    ("paths", "methods"),
    [
        ("logs/{method}/seed{seed}/progress.csv", "a a b b"),
        ("logs/*/seed{seed}", "a/seed a/seed b/seed b/seed"),
        ("logs/a/{run}/progress.csv", "a a"),
        ("logs/a", "seed10 seed2"),
        (["logs/b/seed2/progress.csv", "logs/a/seed2", "logs/b/seed2"], "b/seed2 a/seed2"),
    ],
)
def test_methods_are_named_by_what_tells_their_paths_apart(files, paths, methods):
    files(TREE)
    assert analysis.read_scores(paths)["method"].to_pylist() == methods.split()


def test_fields_become_columns_of_files_that_differ(files):
    files(TREE | {"logs/b/seed2/progress.csv": "Reward;Step;Seed;loss\n7;1;2;0,25\n"})
    assert rows(analysis.read_scores("logs/{algo}/seed{seed}"), "algo", "Seed", "reward", "loss") == [
        ("a", 10, 10.5, None), ("a", 2, 2.5, None), ("b", 10, 10.5, None), ("b", 2, 7, 0.25),
    ]  # fmt: skip


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("step,reward,seed\n1,1,3\n", "has 3 in its column 'seed', and 2 in its path"),
        ("step,reward\n1,1\n2,#NUM!\n", "'#NUM!' for reward"),
        ("step,reward\n1,none\n", "reward holds text in logs/b/seed2"),
        ("step;reward\n1;1,200\n", "may be 1200 or 1.2"),
        ('step,note\n1,"a\n2,b\n3,"c\n', "unclosed quote"),
    ],
)
def test_one_bad_file_among_many_is_named(files, text, message):
    files(TREE | {"logs/b/seed2/progress.csv": text})
    with pytest.raises(rollbook.Error, match=message):
        analysis.read_scores("logs/{method}/seed{seed}")


@pytest.mark.parametrize("name", ["events.out.tfevents.1", "a.jsonl", "monitor.csv"])
def test_an_empty_log_of_any_format_is_named(files, name):
    pytest.importorskip("tensorboard")
    files({name: ""})
    with pytest.raises(rollbook.Error, match=f"{name}' has no rows"):
        analysis.read_scores(name)


@pytest.mark.parametrize("text", ["", "step,reward\n"])
def test_a_run_that_has_logged_nothing_is_reported(files, text):
    files(TREE | {"logs/b/seed2/progress.csv": text})
    with pytest.warns(rollbook.DataWarning, match="no rows in 'logs/b/seed2/progress.csv'"):
        assert len(analysis.read_scores("logs")) == 3


@pytest.mark.parametrize(
    ("paths", "message"), [([], "at least one"), (3, "paths must"), ("x/{a}.csv", "no file matches"), (".", "holds no")]
)
def test_paths_that_lead_to_nothing(files, paths, message):
    with pytest.raises(rollbook.Error, match=message):
        analysis.read_scores(paths)


def test_the_logs_of_a_published_agent():
    folder = real("sb3-trpo-acrobot")
    table = analysis.read_scores(folder / "*monitor.csv")
    assert (len(table), table["step"][-1].as_py()) == (458 + 469, 50_016 + 50_135)
    apart = analysis.summary(analysis.read_scores(folder / "{run}.monitor.csv"), "score")
    assert apart["mean"].to_pylist() == pytest.approx([-108.218, -105.906], abs=5e-4)
    means = analysis.summary(analysis.read_scores(folder / "evaluations.npz"), "score", by="step", resamples=1)
    assert rows(means, "step", "n", "mean")[::9] == [(10_000, 20, -276.75), (100_000, 20, -82.45)]


def test_published_curves_in_folders():
    table = analysis.read_scores(real("curves-tdmpc2") / "{method}/{task}.csv")
    means = analysis.summary(table, "reward", by=["method", "task", "step"], unit="seed", resamples=1)
    final = {(method, task): mean for method, task, mean in rows(means, "method", "task", "mean")}
    assert len(table) == 4 * 123 + 115 + 114
    assert list(final.values()) == pytest.approx([757.167, 903.9, 771, 974.1, 895.833, 981.133], abs=5e-4)


def test_a_published_history_and_event_file():
    table = analysis.read_scores(real("curves-wandb"))
    evaluated = table["eval/reward/episode_reward_mean"].drop_null().to_pylist()
    assert (len(table), len(evaluated), table["counters/total_frames"][-1].as_py()) == (256, 26, 35_389_440)
    assert evaluated[::25] == pytest.approx([-0.0102, 0.0111], abs=5e-5)
    pytest.importorskip("tensorboard")
    table = analysis.read_scores(real("curves-tensorboard"))
    ends = np.array(rows(table, "event_step", "total_timesteps", "ep_reward_mean")[::42])
    assert ends == pytest.approx(np.array([[1, 2048, 20.362], [43, 88_064, 491.470]]), abs=5e-4)
