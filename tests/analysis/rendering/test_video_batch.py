"""A video for each of many episodes."""

import threading

import av
import numpy as np
import pytest

import rollbook
from rollbook import analysis
from rollbook.analysis.rendering.video import VideoWriter
from support import LAPTOP, Counter, python, write


def greys(path):
    with av.open(str(path)) as container:
        return [int(frame.to_ndarray(format="rgb24")[200, 190, 0]) for frame in container.decode(video=0)]


@pytest.fixture
def run(db):
    return db.record(Counter(lambda seed: seed + 1), "random", episodes=3, seed=0, name="ppo", frames=True)


@pytest.mark.parametrize("format", ["mp4", "gif", "webm"])
def test_each_episode_gets_its_own_video_in_the_querys_order(db, run, tmp_path, format):
    paths = analysis.videos(db.episodes("seed > 0", order_by="length desc"), tmp_path / "out", format=format)
    assert [path.name for path in paths] == [f"ppo-episode2.{format}", f"ppo-episode1.{format}"]
    assert sorted(paths) == sorted((tmp_path / "out").iterdir())
    assert greys(paths[0]) == pytest.approx([200, 220, 240, 4], abs=2)
    assert greys(paths[1]) == pytest.approx([100, 120, 140], abs=2)


def test_a_script_with_no_guard_may_pass_a_lambda_and_shows_one_bar(run, tmp_path):
    script = """
import rollbook
print("started")
panels = [lambda e: 255 - e["frame"], "reward"]
rollbook.analysis.videos(rollbook.open("lab").run("ppo"), "out", panels=panels, workers=3, progress=True)
"""
    (tmp_path / "script.py").write_text(LAPTOP + script)
    done = python("script.py", cwd=tmp_path)
    assert done.stdout == "started\n" and done.stderr.count("9/9 pictures, 3 of 3 videos") == 1
    assert greys(tmp_path / "out/ppo-episode1.mp4") == pytest.approx([155, 135, 115], abs=2)


def test_videos_are_written_at_the_same_time(run, tmp_path, monkeypatch):
    barrier, real_write = threading.Barrier(3, timeout=60), VideoWriter.write
    monkeypatch.setattr(VideoWriter, "write", lambda *arguments: (barrier.wait(), real_write(*arguments)))
    assert [len(greys(path)) for path in analysis.videos(run, tmp_path / "out", workers=3)] == [2, 3, 4]


def test_every_name_is_checked_first(run, tmp_path):
    (tmp_path / "out").mkdir()
    (tmp_path / "out/ppo-episode2.mp4").write_text("mine")
    with pytest.raises(rollbook.Error, match="already exists"):
        analysis.videos(run, tmp_path / "out")
    assert [path.read_text() for path in (tmp_path / "out").iterdir()] == ["mine"]
    assert len(greys(analysis.videos(run, tmp_path / "out", overwrite=True)[2])) == 4


def test_a_failure_names_its_episode_and_keeps_only_whole_videos(db, run, tmp_path):
    episodes = [run[0], write(db, "blind")[0]]
    with pytest.raises(rollbook.Error, match="'blind' has no frames") as raised:
        analysis.videos(episodes, tmp_path / "out", panels=["frame"], workers=1)
    assert raised.value.__notes__ == ["Stopped at blind, episode 0, with 1 of 2 written."]
    assert [path.name for path in (tmp_path / "out").iterdir()] == ["ppo-episode0.mp4"]
    with pytest.raises(ZeroDivisionError):
        analysis.videos(run, tmp_path / "other", panels=[lambda _: 1 / 0])


def test_ctrl_c_abandons_the_videos_under_way(db, tmp_path, monkeypatch):
    started, picture = threading.Event(), VideoWriter.picture

    def wait_for_stop(writer, t):
        if t == 2:
            started.set()
            writer._cancelled.wait(60)
        return picture(writer, t)

    def interrupt(*_, **__):
        started.wait(60)
        raise KeyboardInterrupt

    monkeypatch.setattr(VideoWriter, "picture", wait_for_stop)
    monkeypatch.setattr("rollbook.analysis.rendering.video_batch.wait", interrupt)
    with pytest.raises(KeyboardInterrupt):
        analysis.videos(write(db, lengths=(5, 5, 5), frame=lambda n: np.zeros((n + 1, 8, 8))), tmp_path / "out")
    assert not list((tmp_path / "out").iterdir())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"episodes": []}, "no episodes to draw"),
        ({"episodes": "ppo"}, "expected episodes"),
        ({"format": "avi"}, "format must be one of mp4, gif, webm"),
        ({"workers": 0}, "workers must be"),
        ({"fps": -1}, "fps must be"),
    ],
)
def test_mistakes(run, tmp_path, options, message):
    with pytest.raises(rollbook.Error, match=message):
        analysis.videos(**{"episodes": run, "folder": tmp_path / "out"} | options)
    assert not (tmp_path / "out").exists()
