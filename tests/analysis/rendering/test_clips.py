"""Clips of videos, snapshots and heatmaps: which steps they show, and what they read."""

import collections

import numpy as np
import pytest
from matplotlib import colormaps
from PIL import Image

import rollbook
from reference_envs import InTurn, Together
from rollbook import analysis
from rollbook.analysis.episode_data.grids import build_grid
from rollbook.analysis.rendering import text_drawing
from rollbook.analysis.rendering.encoders import ENCODERS
from rollbook.analysis.rendering.montage import Montage
from support import pictures_in, write


def episodes_of(db, *lengths, name="run"):
    """Frame t has the grey level t, the reward of step t is t, and its probability of action 0 is t / 1000."""
    return write(
        db,
        name,
        lengths,
        observation=lambda n: np.linspace(0, 1, n + 1)[:, None, None] * np.ones((8, 8)),
        frame=lambda n: np.arange(n + 1).astype(np.uint8)[:, None, None, None] * np.ones((8, 8, 3), np.uint8),
        reward=lambda n: np.arange(n, dtype=float),
        action=lambda n: np.arange(n) % 2,
        action_mask=lambda n: np.ones((n, 2), bool),
        probs=lambda n: np.column_stack([np.arange(n), 1000 - np.arange(n)]) / 1000,
        mask=lambda n: np.full((n, 8, 8), 0.5),
        reply=lambda n: [f"reply {t}" for t in range(n)],
    )


@pytest.fixture
def readouts(monkeypatch):
    written = []
    monkeypatch.setattr(text_drawing, "write_readout", lambda strip, text: written.append(text))
    return written


@pytest.mark.parametrize(("start", "stop", "first", "last"), [(4, 6, 4, 6), (-2, None, 8, 10), (-99, -8, 0, 2)])
def test_a_clips_pictures_are_those_of_the_whole_video(db, start, stop, first, last):
    [episode], panels = episodes_of(db, 10), ["frame", "overlay", "reply"]
    whole, clip = Montage(episode, panels), Montage(episode, panels, None, start, stop)
    assert len(clip) == last - first + 1
    for number in range(len(clip)):
        assert np.array_equal(clip.picture(number), whole.picture(first + number))


def test_captions_and_charts_keep_the_episodes_steps_and_return_so_far(db, readouts):
    montage = Montage(episodes_of(db, 900)[0], ["reward", "probs"], None, 500, 502)
    for number in range(3):
        picture = montage.picture(number)
        blues = [colormaps["Blues"](p, bytes=True)[:3] for p in (0.5, 0.502)]
        assert (picture == blues[0]).all(axis=2).sum() > 10_000
    assert readouts[0::3] == ["step 500 / 900", "step 501 / 900", "step 502 / 900"]
    assert readouts[1::3] == [f"return {sum(range(t)):,}.00" for t in (500, 501, 502)]
    assert readouts[2::3] == ["500", "501", "502"]


@pytest.mark.parametrize(
    ("start", "stop", "steps"), [(5, 7, [(3, 5), (3, 6), (3, 7)]), (-2, None, [(1, 7), (2, 8), (3, 9)])]
)
def test_each_episode_of_a_grid_is_sliced_and_one_that_has_ended_stays(db, readouts, start, stop, steps):
    montage = Montage(list(episodes_of(db, 3, 9)), ["frame", analysis.Heatmap(size=(300, 200))], None, start, stop)
    for number in range(len(montage)):
        montage.picture(number)
    expected = dict.fromkeys(text for short, long in steps for text in (f"step {short} / 3", f"step {long} / 9"))
    assert readouts[0::2] == list(expected)


def test_a_heatmap_keeps_the_episodes_steps(db):
    episode = episodes_of(db, 900)[0]
    ax = analysis.heatmap(episode, start=501, stop=504).axes[0]
    assert ax.get_xlim() == (500.5, 503.5) and list(ax.images[0].get_extent()[:2]) == [500.5, 503.5]
    assert ax.images[0].get_array()[0].tolist() == [0.501, 0.502, 0.503]
    assert ax.lines[0].get_xydata().tolist() == [[501, 1], [502, 0], [503, 1]]
    assert ax.get_title("right") == f"steps 501 to 503 of 900, return so far {sum(range(504)):,}.00"


def test_snapshots_are_named_for_the_episodes_steps(db, tmp_path):
    paths = analysis.snapshots(episodes_of(db, 120)[0], tmp_path, start=7, stop=17, every=5, panels=["frame"])
    assert [path.name for path in paths] == [f"run-episode0-step{t:03}-frame.png" for t in (7, 12)]
    assert [np.asarray(Image.open(path)).max() for path in paths] == [7, 12]


@pytest.mark.parametrize("game", [Together, InTurn])
def test_agents_that_join_leave_or_wait(db, game):
    episode = max(db.record(game("rich"), "random", episodes=4, seed=0), key=len)
    assert len(episode.agents) == 3
    for track in map(episode.agent, episode.agents):
        whole = build_grid(track, "observation.state")
        for start in range(len(episode)):
            clip = build_grid(track, "observation.state", clip=range(start, start + 2))
            np.testing.assert_array_equal(clip.values, whole.values[start : start + 2])
            assert clip.acting.tolist() == whole.acting[start : start + 2].tolist()
    panels = [analysis.Text("t", size=(120, 120)), analysis.Line("reward", agent="c", size=(200, 150))]
    whole = Montage(episode, panels[:1])
    assert np.array_equal(Montage(episode, panels[:1], None, 4, 5).picture(0), whole.picture(4))
    assert len(Montage(episode, panels, None, 0, 1)) == 2  # Agent c has not joined yet.
    assert analysis.heatmap(episode, column="reward", start=1, stop=3).axes[0].get_xlim() == (0.5, 2.5)


def test_what_a_clip_reads_does_not_grow_with_the_episode(db, tmp_path, monkeypatch):
    rows_read, read = collections.Counter(), rollbook.Episode.read

    def counting(episode, column, start=None, stop=None):
        values = read(episode, column, start, stop)
        rows_read[len(episode), column] += len(values)
        return values

    episodes = episodes_of(db, 40, 4000)
    monkeypatch.setattr(rollbook.Episode, "read", counting)
    for episode in episodes:
        clip = {"start": -12, "stop": -9, "overwrite": True}
        analysis.videos([episode], tmp_path, panels=["frame", "overlay", "reply"], format="gif", **clip)
        analysis.snapshots(episode, tmp_path, panels=["observation"], **clip)
        analysis.heatmap(episode, **clip)
    # The return so far needs the rewards before the clip.
    short, long = ({name: count for (n, name), count in rows_read.items() if n == length} for length in (40, 4000))
    assert short | {"reward": 0} == long | {"reward": 0}
    assert {"frame", "observation", "mask", "probs", "action", "action_mask", "reply"} <= short.keys()


@pytest.mark.parametrize(
    ("clip", "message"),
    [
        ({"start": 5}, "start=5 is past the end: run, episode 0, has 5 steps"),
        ({"start": 3, "stop": 3}, "stop must come after start"),
        ({"start": -1, "stop": 2}, "counts from the end"),
        ({"stop": 2.0}, "stop must be a step's number"),
    ],
)
def test_a_clip_without_steps_is_refused_before_anything_is_written(db, tmp_path, clip, message):
    short, long = episodes_of(db, 5, 9)
    folder = tmp_path / "out"
    for draw, what, path in [
        (analysis.video, short, folder / "v.mp4"),
        (analysis.videos, [long, short], folder),
        (analysis.snapshots, short, folder),
        (analysis.heatmap, short, folder / "h.png"),
    ]:
        with pytest.raises(rollbook.Error, match=message):
            draw(what, path, **clip)
    assert not folder.exists()


def test_a_stop_past_the_end_is_named(db, tmp_path):
    with pytest.warns(rollbook.DataWarning, match="stop=50 is past the end.*has 5 steps"):
        path = analysis.video(episodes_of(db, 5)[0], tmp_path / "v.gif", panels=["frame"], start=3, stop=50)
    with Image.open(path) as gif:
        assert gif.n_frames == 3


def grey_levels(path, monkeypatch, moments, **options):
    """For each picture of a video of moments, the step of each tile's frame."""
    shown = []

    def encode(file, pictures, fps):
        for number in range(len(pictures)):
            pictures.picture(number)
            areas = [tile._placed[0][1] for tile in pictures._montage._tiles]
            shown.append([int(area[len(area) // 2, area.shape[1] // 2, 0]) for area in areas])

    monkeypatch.setitem(ENCODERS, ".mp4", encode)
    analysis.video(moments, path, panels=["frame"], **options)
    return np.transpose(shown).tolist()


@pytest.mark.parametrize(
    ("steps", "expected"),
    [
        ([5, 1, 9], [[3, 4, 5, 6, 7], [0, 0, 1, 2, 3], [7, 8, 9, 10, 10]]),
        ([0, 1], [[0, 0, 1, 2], [0, 1, 2, 3]]),
        ([10], [[8, 9, 10]]),
    ],
)
def test_moments_are_aligned_on_their_step_even_near_the_ends(db, tmp_path, monkeypatch, steps, expected):
    episodes_of(db, 10, name="moments")
    rows = db.sql(f"select run, episode, unnest({steps}) as t from episodes")
    assert grey_levels(tmp_path / "a.mp4", monkeypatch, rows, around=2) == expected


def test_moments_from_a_dataframe_and_those_that_are_refused(db, tmp_path):
    run, path = episodes_of(db, 30, 8, name="twin"), tmp_path / "a.mp4"
    ends = db.sql("select run, run_id, episode, length as t from episodes").df()
    for rows, options, message in [
        (ends.drop(columns="t"), {}, "lack 't'"),
        (ends[:0], {}, "no moments"),
        (ends.assign(t=9), {}, "t is 9 for episode 1"),
        (ends.assign(t=[1, None]), {}, "t must be a whole number"),
        (ends.assign(episode=-1), {}, "episode must be a whole number"),
        (ends.assign(run_id="other"), {}, "no open database has a run 'other'"),
        (db.sql("from steps, range(2)"), {}, "holds 64 moments"),
        (ends, {"start": 1}, "start and stop are for episodes"),
        (ends, {"around": 0}, "around must be"),
        (run, {"around": 3}, "around is for moments"),
    ]:
        with pytest.raises(rollbook.Error, match=message):
            analysis.video(rows, path, **options)
    with rollbook.open(tmp_path / "other") as other:
        episodes_of(other, 40, 40, name="twin")
        with pytest.raises(rollbook.Error, match="several open databases"):
            analysis.video(other.sql("select run, episode, 1 as t from episodes").df(), path)
        assert pictures_in(analysis.video(ends, path))[0] == 21
