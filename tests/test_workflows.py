"""The examples, each analyzed where torch and gymnasium cannot be imported."""

import csv
import ctypes.util
import re
import runpy

import numpy as np
import pytest
from mpe2 import simple_adversary_v3
from PIL import Image, ImageSequence

import rollbook
from support import ROOT, assert_same, example, pictures_in, real


@pytest.fixture
def run(tmp_path):
    def half(script, words, *more):
        return example(f"{script}.py", *words.split(), *more, cwd=tmp_path, laptop=words.startswith("analyze"))

    return half


def test_ensemble(run, db, tmp_path, monkeypatch):
    monkeypatch.setenv("MUJOCO_GL", "osmesa")
    with_frames = bool(ctypes.util.find_library("OSMesa"))
    run("ensemble", "record lab --episodes 2 --max-steps 20" + " --no-frames" * (not with_frames))
    printed = run("ensemble", "analyze lab out")
    stored = db.run("ensemble-toy")
    probs, choice = stored.read("probs"), stored.read("choice")
    assert probs.shape == (40, 5, 3, 11) and stored.read("observation").dtype == np.float64
    assert_same(stored.read("action"), stored.constants["bins"][probs.mean(axis=1).argmax(axis=-1)])
    tallies = (probs.argmax(axis=-1)[..., None] == np.arange(11)).sum(axis=1)
    differs = (tallies.max(axis=-1) > np.take_along_axis(tallies, choice[..., None], -1)[..., 0]).sum(axis=0)
    rows = [line.replace("│", " ").split() for line in printed.splitlines() if "│ ensemble-toy" in line][-3:]
    assert [int(row[3]) for row in rows] == differs.tolist()
    assert {path.stem for path in tmp_path.glob("out/*.png")} == {"thigh", "leg", "foot", "uncertainty"}
    assert pictures_in(tmp_path / "out/ensemble.mp4")[0] == 21


def test_experts_live_and_derived(run, db, tmp_path):
    run("experts", "record lab --episodes 2 --max-steps 15")
    run("experts", "record lab --episodes 2 --max-steps 15 --later")
    assert_same(db.runs()[1].read("derived.experts.membership"), db.runs()[0].read("membership"))
    assert "Top five by membership" in run("experts", "analyze lab out --seconds-per-step 0.5")
    assert pictures_in(tmp_path / "out/experts.mp4")[::2] == (16, 2)
    assert len(np.load(tmp_path / "out/transitions.npz")["next_observation"]) == 30
    assert len((tmp_path / "out/leading.csv").read_text().splitlines()) == 31


def test_experts_on_the_real_weights(run, db):
    run("experts", "record lab --mean --frames 0 --checkpoint", real("metricrl-hopper/weights.npz"))
    [(r, j)] = db.sql("select avg(total_reward), avg(discounted_return) from episodes").fetchall()
    assert (r, j) == pytest.approx((1019.1, 119.1), abs=0.05)
    printed = run("experts", "analyze lab out")
    assert "by membership: [9, 0, 2, 6, 1]" in printed and "by constant weight: [4, 1, 5, 0, 6]" in printed


def test_attention(run, db, tmp_path):
    run("attention", "record lab --episodes 1 --max-steps 30")
    printed = run("attention", "analyze lab out")
    assert "plain-untrained" in printed and db.run("masked-untrained")[0]["mask"].shape == (30, 96, 96)
    assert pictures_in(tmp_path / "out/attention.mp4")[::2] == (31, 40)
    assert len(list(tmp_path.glob("out/snapshots/*.png"))) == 2 * 4


def test_sweep(run, db, tmp_path):
    run("sweep", "record lab --episodes 2 --frames 0")
    assert [found.name for found in db.runs()] == [f"toy/{step}" for step in range(1, 10_000, 1000)]
    episode = db.run("toy/9001")[1]
    assert [episode.agent(agent)["observation"].shape for agent in episode.agents] == [(26, 8), (26, 10), (26, 10)]
    db.render(episode, lambda: simple_adversary_v3.parallel_env(continuous_actions=True, render_mode="rgb_array"))
    for _ in range(2):
        run("sweep", "analyze lab out")
    with (tmp_path / "out/table.csv").open() as file:
        table = list(csv.DictReader(file))
    assert len(table) == 10 and float(table[-1]["1"]) == pytest.approx(episode.agent("adversary_0").total_reward / 25)
    first, _ = tmp_path.glob("out/gifs-*/*.gif")
    with Image.open(first) as gif:
        assert sum(frame.info["duration"] for frame in ImageSequence.Iterator(gif)) == 870  # 26 pictures at 30 fps.
    assert (tmp_path / "out/curve.png").exists()


def test_sweep_on_the_real_checkpoints(run, db):
    pattern = real("maddpg-sweep/models/simple/test/run4/incremental") / "model_ep{step}.pt"
    run("sweep", "record lab --env simple_v3 --frames 0 --checkpoints", pattern)
    means = db.sql("select avg(total_reward) from episodes group by checkpoint_step order by checkpoint_step")
    want = [-34.13, -208.69, -184.07, -164.06, -155.87, -157.52, -156.59, -158.04, -27.10, -21.93, -28.08, -22.69]
    assert [mean for (mean,) in means.fetchall()] == pytest.approx(want, abs=0.006)


def test_the_real_spread_agents(run, db, tmp_path):
    (tmp_path / "model_1.pt").symlink_to(real("maddpg-spread/model.pt"))
    run("sweep", "record lab --env simple_spread_v4 --frames 0 --episodes 20 --checkpoints model_{step}.pt")
    assert db.sql("select avg(total_reward) from agent_episodes").fetchall()[0][0] == pytest.approx(-10.07, abs=0.006)


def test_a_clone_plays_like_its_teacher(run, db):
    run("clone", "lab --episodes 8")
    returns = dict(db.sql("select run, avg(total_reward) from episodes group by run").fetchall())
    assert returns["teacher"] > 450 and returns["clone"] > 400


def test_recording_does_not_disturb_a_training_loop(tmp_path, monkeypatch, capsys):
    printed = []
    for every in (0, 2):
        monkeypatch.setattr("sys.argv", ["", str(tmp_path / "lab"), "--updates", "5", "--record-every", str(every)])
        runpy.run_path(str(ROOT / "examples" / "train_and_record.py"))
        printed.append(capsys.readouterr().out.splitlines()[0])
    assert printed[0] == printed[1]
    assert [run.provenance["sweep"] for run in rollbook.open(tmp_path / "lab").runs()] == ["reinforce/1"] * 2


def test_hopper(run, db, tmp_path):
    run("hopper", "record lab", real("sb3-ppo-hopper/Hopper-v3.zip"))
    [worst] = db.episodes("has_scene and not has_frames", order_by="total_reward", limit=1)
    assert worst.total_reward > 2000 and repr(worst) in run("hopper", "analyze lab worst.mp4")
    assert pictures_in(tmp_path / "worst.mp4")[0] == 101


def test_crashes(run, db, tmp_path):
    printed = run("crashes", "lab", real("sb3-ppo-lunarlander/LunarLander-v2.zip"), "out")
    last_rewards = [episode["reward"][-1] for episode in db.run("wind")]
    assert len(db.episodes("run = 'wind' and ending = 'landed'")) == last_rewards.count(100) > 100
    saved = [episode.annotations["branch_step"] for episode in db.run("retries") if episode["reward"][-1] == 100]
    assert f"it was saved: {max(saved)}\n" in printed and len(db.runs()) == 14
    assert pictures_in(tmp_path / "out/crashes.mp4")[0] > 60 and len(list(tmp_path.glob("out/*.png"))) == 2


def test_the_debugging_page_shows_the_example():
    page, script = ((ROOT / name).read_text(encoding="utf-8") for name in ("docs/debugging.md", "examples/crashes.py"))
    blocks = re.findall(r"^```py\n(.*?)^```$", page, re.M | re.S)
    assert len(blocks) == 6 and all(block in script for block in blocks)
