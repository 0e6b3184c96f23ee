"""The flags that choose a clip, a size and colours."""

import numpy as np
from PIL import Image

from support import pictures_in, write


def test_a_clip_of_each_kind(db, cli, tmp_path):
    frames = np.arange(10, dtype=np.uint8)[:, None, None, None] * np.ones((8, 8, 3), np.uint8)
    write(db, lengths=(9, 4), frame=lambda n: frames[: n + 1], probs=lambda n: np.full((n, 2), 0.5))
    cli("video lab --run run --episode 0 --panels frame --start -4 --stop 7 -o clip.gif")
    cli("heatmap lab --run run --episode 0 --start 2 --size 4,2 -o clip.png")
    with Image.open(tmp_path / "clip.gif") as gif, Image.open(tmp_path / "clip.png") as png:
        assert (gif.n_frames, png.size) == (3, (800, 400))
    assert cli("snapshots lab --run run --panels frame --start 3 -o stills").out.count("step3-frame.png") == 2
    assert "episode 1, has 4 steps" in cli("snapshots lab --run run --start 6 -o late", fails=True).err
    assert not (tmp_path / "late").exists()


def test_a_plots_size_and_colours(db, cli, tmp_path):
    write(db, lengths=(3, 4))
    cli("plot lab --kind returns --size 3x2 --colors run=#123456 -o returns.svg")
    svg = (tmp_path / "returns.svg").read_text(encoding="utf-8")
    assert 'width="216pt" height="144pt"' in svg and "#123456" in svg
    assert "a width and a height" in cli("plot lab --kind returns --size 3 -o other.svg", fails=True).err


def test_a_video_of_moments(db, cli, tmp_path):
    write(db, lengths=(9, 4), frame=lambda n: np.zeros((n + 1, 8, 8, 3), np.uint8))
    query = "select run, episode, length - 1 as t from episodes"
    cli("video lab --around 3 -o ends.mp4 --sql", query)
    assert pictures_in(tmp_path / "ends.mp4")[0] == 5
    assert "Put the rest in the query" in cli("video lab --limit 1 -o b.mp4 --sql", query, fails=True).err
    assert "--around is for" in cli("video lab --around 3 -o b.mp4", fails=True).err
