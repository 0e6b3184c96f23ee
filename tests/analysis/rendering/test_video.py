"""Videos of one episode or a grid: what each picture shows, and how it is encoded."""

import base64
import pickle
import re
import tracemalloc
from pathlib import Path

import av
import numpy as np
import pytest
from matplotlib import colormaps
from PIL import Image, ImageSequence

import rollbook
from rollbook import analysis
from rollbook.analysis import Heatmap, Line, Picture
from rollbook.analysis.rendering import text_drawing
from rollbook.analysis.rendering.montage import Montage
from rollbook.analysis.rendering.panels import bind_panels
from support import Counter, write


def decode(path):
    if path.suffix == ".gif":
        with Image.open(path) as gif:
            return [np.asarray(frame.convert("RGB")) for frame in ImageSequence.Iterator(gif)]
    with av.open(str(path)) as container:
        return [frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)]


def centre(picture):
    return picture[picture.shape[0] // 2, picture.shape[1] // 2].astype(int)


def box_of(mask):
    rows, columns = np.flatnonzero(mask.any(axis=1)), np.flatnonzero(mask.any(axis=0))
    return rows[-1] - rows[0] + 1, columns[-1] - columns[0] + 1


@pytest.mark.parametrize("size", [None, (47, 33), (101, 201)])
def test_odd_frames_are_padded_not_stretched(db, tmp_path, size):
    red = np.zeros((5, 33, 47, 3), np.uint8) + np.uint8([255, 0, 0])
    episode = write(db, lengths=(4,), frame=lambda _: red)[0]
    pictures = decode(analysis.video(episode, tmp_path / "v.mp4", panels=[Picture("frame", size=size)]))
    height, width = box_of((pictures[0][..., 1] < 128) & (pictures[0][..., 0] > pictures[0][..., 1] + 60.0))
    assert len(pictures) == 5 and width / height == pytest.approx(47 / 33, rel=0.05)
    assert episode["frame"].shape == (5, 33, 47, 3)


@pytest.mark.parametrize(("ending", "tolerance"), [("mp4", 2), ("webm", 2), ("gif", 0)])
def test_each_picture_is_its_own_step(db, tmp_path, ending, tolerance):
    for episode in db.record(Counter(), "random", episodes=2, seed=0, frames=True):
        pictures = decode(analysis.video(episode, tmp_path / f"{episode.index}.{ending}"))
        expected = [100 * episode.index + 20 * t for t in range(4)]
        assert [centre(picture)[0] for picture in pictures] == pytest.approx(expected, abs=tolerance)
        assert pictures[0].shape == Montage(episode, None).picture(0).shape


def test_captions_name_their_own_step_and_the_return_so_far(db, monkeypatch):
    written = []
    monkeypatch.setattr(text_drawing, "write_readout", lambda strip, text: written.append(text))
    montage = Montage(write(db, reward=lambda _: [1, 10, 100])[0], ["reward"])
    for t in range(len(montage)):
        montage.picture(t)
    assert written[0::3] == [f"step {t} / 3" for t in range(4)]
    assert written[1::3] == ["return 0.00", "return 1.00", "return 11.00", "return 111.00"]
    assert written[2::3] == ["1", "10", "100", "100"]


def test_the_heatmap_shows_the_decisions_up_to_the_current_one(db):
    probs = np.array([[0.3, 0.7], [0.4, 0.6], [0.2, 0.8]])
    montage = Montage(write(db, probs=lambda _: probs)[0], None)
    for t in range(4):
        picture = montage.picture(t)
        areas = [(picture == colormaps["Blues"](p, bytes=True)[:3]).all(axis=2).sum() for p in probs[:, 1]]
        assert [area > 5000 for area in areas] == [step <= t for step in range(3)]
        assert np.argmax(areas) == min(t, 2)  # It is in the "now" strip too.


@pytest.mark.parametrize("length", [12, 5000])
def test_no_picture_depends_on_later_decisions(db, length):
    t, probs = length // 2, np.random.default_rng(0).dirichlet([1, 1, 1], length)
    other = np.concatenate([probs[: t + 1], probs[t + 1 :, ::-1]])
    runs = [write(db, name, (length,), probs=lambda _, p=p: p) for name, p in (("a", probs), ("b", other))]
    first, second = (Montage(run[0], ["probs"]) for run in runs)
    below = 2 * text_drawing.LINE_HEIGHT
    assert (first.picture(t)[below:] != second.picture(t)[below:]).any(axis=2).any(axis=0).sum() <= 1  # The edge.
    assert (first.picture(t + 1)[below:] != second.picture(t + 1)[below:]).any(axis=2).any(axis=0).sum() > 10


@pytest.mark.parametrize(("count", "fps", "milliseconds"), [(26, 30, 870), (7, 24, 290), (2, 4, 500), (9, 50, 180)])
def test_a_gif_of_identical_frames_lasts_to_the_nearest_tick(db, tmp_path, count, fps, milliseconds):
    episode = write(db, lengths=(count - 1,), frame=lambda n: np.zeros((n + 1, 8, 8, 3), np.uint8))[0]
    with Image.open(analysis.video(episode, tmp_path / "v.gif", fps=fps)) as gif:
        durations = [frame.info["duration"] for frame in ImageSequence.Iterator(gif)]
    assert (len(durations), sum(durations)) == (count, milliseconds)


def test_the_rate_is_the_environments_and_the_encoder_takes_our_options(db, tmp_path):
    episode = db.record("CartPole-v1", "random", max_steps=3, frames=True)[0]
    with av.open(str(analysis.video(episode, tmp_path / "v.mp4"))) as container:
        stream = container.streams.video[0]
        assert (stream.average_rate, stream.codec_context.name, stream.pix_fmt) == (50, "h264", "yuv420p")
    assert b"crf=18.0" in (tmp_path / "v.mp4").read_bytes()


def test_a_fast_gif_skips_pictures_to_keep_time(db, tmp_path):
    frames = np.broadcast_to(np.arange(0, 250, 2, dtype=np.uint8)[:, None, None, None], (125, 64, 64, 3))
    [episode] = write(db, lengths=[124], frame=lambda _: frames)
    path = analysis.video(episode, tmp_path / "v.gif", panels=["frame"], fps=125)
    with Image.open(path) as gif:
        assert [frame.info["duration"] for frame in ImageSequence.Iterator(gif)] == [20] * 50
    first, *_, last = (picture[picture.shape[0] // 2, picture.shape[1] // 2, 0] for picture in decode(path))
    assert (first, last) == (0, 248)


def test_episodes_of_two_runs_get_their_own_files_in_one_folder(db, tmp_path):
    (tmp_path / "videos").mkdir()
    runs = [db.record(Counter(1), "random", name=name, frames=True) for name in ("ppo", "PPO", "../a/b", "../a:b")]
    paths = [analysis.video(run[0], tmp_path / "videos") for run in runs]
    assert paths[0].name == "ppo-episode0.mp4" and len({path.name.lower() for path in paths}) == 4
    assert sorted(paths) == sorted((tmp_path / "videos").iterdir())


@pytest.mark.parametrize(
    ("image", "options", "colour"),
    [
        (np.full((40, 50), 70, np.uint8), {}, [70] * 3),
        (np.full((40, 50, 3), 0.2), {}, [51] * 3),
        (np.full((40, 50, 1), 70.0), {}, [70] * 3),
        (np.ones((3, 40, 50)) * np.reshape([1, 0.2, 0], (3, 1, 1)), {}, [255, 51, 0]),
        (np.ones((4, 40, 50), np.uint8) * np.uint8([1, 2, 3, 90])[:, None, None], {"layout": "shw"}, [90] * 3),
        (np.ones((40, 50, 4), np.uint8) * np.uint8([1, 2, 3, 90]), {"layout": "hws"}, [90] * 3),
        (np.ones((4, 40, 50), np.uint8) * np.uint8([1, 2, 3, 90])[:, None, None], {"layout": "chw"}, [1, 2, 3]),
        (np.full((40, 50), np.nan), {}, [246, 236, 212]),
        (np.ones((3, 40, 50), np.uint8) * np.uint8([1, 2, 90])[:, None, None], {"layout": "shw"}, [90] * 3),
        (np.full((40, 50), -1.0), {"vmin": -2, "vmax": 3}, [51] * 3),
        (np.ones((40, 50)), {"cmap": "jet"}, [127, 0, 0]),
    ],
)
def test_image_layouts_and_ranges(db, image, options, colour):
    episode = write(db, observation=lambda n: [image] * (n + 1))[0]
    assert centre(Montage(episode, [Picture("observation", **options)]).picture(3)).tolist() == colour


def test_panels_of_every_kind_together(db, tmp_path):
    episode = write(
        db, frame=lambda n: np.zeros((n + 1, 200, 300, 3), np.uint8), probs=lambda n: np.ones((n, 2, 3)) / 3
    )[0]
    panels = [
        Picture(lambda e: e["frame"][:, ::2], title="half", size=(300, 200)),
        Heatmap(lambda e: e["probs"][:, 0], size=(300, 200), labels=list("abc")),
        Line(np.ma.masked_equal([[1, 2], [0, 0], [3, np.inf]], 0), size=(300, 200), labels=["_x", "$"]),
        Heatmap(size=(300, 200)),
    ]
    pictures = decode(analysis.video(episode, tmp_path / "v.mp4", panels=panels))
    assert [picture.shape for picture in pictures] == [(426, 600, 3)] * 4


def test_webm_is_vp9_at_the_rate_asked_for(db, tmp_path):
    red = np.zeros((5, 33, 47, 3), np.uint8) + np.uint8([200, 30, 90])
    path = analysis.video(write(db, lengths=(4,), frame=lambda _: red)[0], tmp_path / "v.webm", fps=40)
    with av.open(str(path)) as container:
        assert container.streams.video[0].codec_context.name == "vp9"
        assert [frame.time for frame in container.decode(video=0)] == pytest.approx(np.arange(5) / 40)
    assert centre(decode(path)[-1]).tolist() == pytest.approx([200, 30, 90], abs=3)


def test_episodes_in_a_grid_advance_together_and_stay_on_their_last_picture(db, tmp_path):
    run = db.record(Counter(lambda seed: [1, 4, 2, 2][seed]), "random", episodes=4, seed=0, frames=True)
    pictures = decode(analysis.video(run, tmp_path / "v.gif"))
    height, width, _ = pictures[0].shape
    cells = [[picture[height * y // 4, width * x // 4, 0] for picture in pictures] for y in (1, 3) for x in (1, 3)]
    assert cells == [[0, 20, 20, 20, 20], [100, 120, 140, 160, 180], [200, 220, 240, 240, 240], [44, 64, 84, 84, 84]]


def test_charts_in_a_grid_share_their_scale_and_their_time_axis(db):
    run = write(db, lengths=(2, 8), q_values=lambda n: np.arange(n)[:, None] * [1.0, 1.0] + 2)
    picture = Montage(list(run), [Heatmap("q_values", chosen=False, size=(400, 400))]).picture(8)
    first_step = (picture == colormaps["viridis"](0, bytes=True)[:3]).all(axis=2)
    second_step = (picture == colormaps["viridis"](1 / 7, bytes=True)[:3]).all(axis=2)
    widths = [[half[200].sum() for half in np.split(cells, 2, axis=1)] for cells in (first_step, second_step)]
    assert widths[0][0] == pytest.approx(widths[0][1], abs=1) and min(widths[1]) > 25


def test_a_grid_needs_one_rate_and_a_size_that_plays(db, tmp_path):
    episodes = [db.record(env, "random", max_steps=2)[0] for env in ("CartPole-v1", Counter())]
    with pytest.raises(rollbook.Error, match="30 and 50 pictures a second"):
        analysis.video(episodes, tmp_path / "v.mp4")
    with pytest.raises(rollbook.Error, match="too many for one video"):
        analysis.video(episodes * 40, tmp_path / "v.mp4", fps=30)
    with pytest.raises(rollbook.Error, match="a side may be 8,192"):
        analysis.video(episodes * 3, tmp_path / "v.mp4", fps=30, panels=Picture(np.ones((2, 9, 9)), size=(4096, 4096)))
    assert not (tmp_path / "v.mp4").exists()


def test_an_illegal_choice_is_grey_in_the_strip_too(db):
    episode = write(db, probs=lambda n: np.ones((n, 2)), action_mask=lambda _: [[1, 1], [1, 0], [1, 1]])[0]
    montage = Montage(episode, None)
    before, during, after = ((montage.picture(t)[300] == 166).all(axis=1).sum() for t in range(3))
    assert before <= 2 and after > 100 and during - after > 20


def test_a_gaussians_band_reaches_one_std_from_its_mean(db):
    episode = write(db, mean=lambda n: np.full((n, 1), 3.0), std=lambda _: [[1.0], [1.0], [2.0]])[0]
    column = Montage(episode, [Line("mean", vmin=0, vmax=10)]).picture(3)[52:, 200].astype(int)
    blue = np.flatnonzero(column[:, 2] > column[:, 0] + 15)
    top, bottom = np.flatnonzero(column.min(axis=1) < 250)[0], np.flatnonzero(column.max(axis=1) < 60)[0]
    assert 10 * (bottom - blue[[0, -1]]) / (bottom - top) == pytest.approx([4, 2], abs=0.1)

    many = write(db, "many", mean=lambda n: np.zeros((n, 17)), std=lambda n: np.ones((n, 17)))[0]
    assert [(type(bound.panel), bound.name) for bound in bind_panels(many, None)] == [
        (Heatmap, "mean"),
        (Heatmap, "std"),
    ]


@pytest.mark.parametrize(
    ("ending", "tag", "media"),
    [("mp4", "video", "video/mp4"), ("WEBM", "video", "video/webm"), ("gif", "img", "image/gif")],
)
def test_the_path_plays_in_a_notebook_and_is_otherwise_a_plain_path(db, tmp_path, monkeypatch, ending, tag, media):
    monkeypatch.chdir(tmp_path)
    plain = tmp_path / f'<b>"#1.{ending}'
    path = analysis.video(db.record(Counter(1), "random", frames=True)[0], plain, panels="frame")
    assert isinstance(path, Path) and {path, pickle.loads(pickle.dumps(path))} == {plain} and repr(path) == repr(plain)
    shown = path._repr_html_()
    assert base64.b64decode(re.search(f'<{tag} src="data:{media};base64,([^"]*)"', shown)[1]) == plain.read_bytes()
    assert "<b>" not in shown and "&lt;b&gt;&quot;#1" in shown
    assert path.parent._repr_html_() is None and path.with_name("absent.mp4")._repr_html_() is None
    monkeypatch.setattr("rollbook.analysis.rendering.video._MAX_EMBEDDED_BYTES", 10)
    assert f'src="%3Cb%3E%22%231.{ending}"' in path._repr_html_()


def test_frames_stream_from_disk(db, tmp_path):
    episode = db.record(Counter(1200, size=(300, 300)), "random", frames=True)[0]
    analysis.video(write(db)[0], tmp_path / "warm.mp4")
    tracemalloc.start()
    analysis.video(episode, tmp_path / "v.mp4")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1201 * 300 * 300 * 3 / 3


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("v.avi", {}, "must end in .mp4"),
        ("v.mp4", {"panels": ["frame"]}, "has no frames"),
        ("v.mp4", {"panels": ["rewards"]}, "Did you mean 'reward'"),
        ("v.mp4", {"panels": []}, "panels is empty"),
        ("v.mp4", {"panels": [Picture(np.zeros((3, 9, 9, 9)))]}, "cannot tell which axes"),
        ("v.mp4", {"panels": [Line(np.zeros((3, 50)))]}, "Use a Heatmap"),
        ("v.mp4", {"fps": 0}, "fps must be"),
    ],
)
def test_a_mistake_leaves_no_file(db, tmp_path, name, options, message):
    with pytest.raises(rollbook.Error, match=message):
        analysis.video(write(db)[0], tmp_path / "out" / name, **options)
    assert not list(tmp_path.glob("out/*"))
