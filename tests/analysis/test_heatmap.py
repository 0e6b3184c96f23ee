import numpy as np
import pytest
from gymnasium import spaces
from matplotlib import colormaps
from matplotlib.figure import Figure
from PIL import Image

import rollbook
from rollbook import analysis
from support import Scripted, write

PROBS = np.array([[0.9, 0.1, 0], [0.2, 0.3, 0.5], [0, 0.6, 0.4]])


@pytest.fixture
def episode(db):
    decisions = iter(rollbook.Decision(action, probs=p) for action, p in zip([5, 7, 7], PROBS, strict=True))
    env = Scripted([0] * 4, action_space=spaces.Discrete(3, start=5))
    return db.record(env, lambda _: next(decisions), name="$a_b$ \\x", labels={"probs": ["up", "$\\nope$", "down"]})[0]


def marks(figure):
    return [tuple(point) for line in figure.axes[0].lines if line.get_marker() == "o" for point in line.get_xydata()]


def test_each_saved_cell_has_the_colour_of_its_probability(episode, tmp_path):
    figure = analysis.heatmap(episode, tmp_path / "h.png")
    ax, pixels = figure.axes[0], np.asarray(Image.open(tmp_path / "h.png"))
    for (t, row), probability in np.ndenumerate(PROBS):
        x, y = ax.transData.transform((t + 0.3, row + 0.3)) * pixels.shape[1] / figure.bbox.width
        assert tuple(pixels[-int(y), int(x)]) == colormaps["Blues"](probability, bytes=True)
    assert [label.get_text() for label in ax.get_yticklabels()] == ["up", "$\\nope$", "down"]
    assert marks(figure) == [(0, 0), (1, 2), (2, 2)]
    assert (ax.get_xlabel(), figure.axes[1].get_ylabel()) == ("step", "probability")
    assert (ax.get_title("left"), ax.get_title("right")) == ("$a_b$ \\x, episode 0", "3 steps, return 3.00")


def test_a_long_episode_is_averaged_and_no_step_is_dropped(db):
    probs = np.zeros((100_000, 2))
    probs[77_777, 1] = 1
    ax = analysis.heatmap(write(db, lengths=(100_000,), probs=lambda _: probs)[0]).axes[0]
    shown = ax.images[0].get_array()
    span = int(ax.get_xlabel().removeprefix("step (means of ").removesuffix(")"))
    assert shown.shape[1] <= ax.bbox.width and ax.get_xlim() == (-0.5, 99_999.5)
    assert np.argwhere(shown).tolist() == [[1, 77_777 // span]] and shown.max() == pytest.approx(1 / span)


def test_the_choice_is_marked_and_not_a_coincidental_action(db):
    columns = {"probs": lambda _: PROBS, "action": lambda _: [0, 0, 0]}
    assert marks(analysis.heatmap(write(db, "a", choice=lambda _: [2, 1, 0], **columns)[0])) == [(0, 2), (1, 1), (2, 0)]
    other_size = db.record(Scripted([0, 0]), lambda _: rollbook.Decision(0, probs=[0.5, 0.5]))[0]
    assert marks(analysis.heatmap(other_size)) == []


def test_arrays_functions_and_axes(episode):
    ax = Figure().subplots(2)[1]
    figure = analysis.heatmap(episode, column=lambda e: e["probs"] * 10 - 1, labels=list("abc"), chosen=True, ax=ax)
    assert figure is ax.figure and ax.images[0].get_clim() == (-1, 8) and len(ax.lines[0].get_xydata()) == 3
    absent = analysis.heatmap(episode, column=np.ma.masked_equal([1, 0, 3], 0), vmax=5, cmap="magma")
    assert absent.axes[0].images[0].get_array().tolist() == [[1, None, 3]] and marks(absent) == []


@pytest.mark.parametrize(("ending", "start"), [("png", b"\x89PNG"), ("PDF", b"%PDF"), ("svg", b"<?xml")])
def test_files_are_not_replaced_unasked(episode, tmp_path, ending, start):
    path = tmp_path / "new" / f"h.{ending}"
    analysis.heatmap(episode, path)
    path.write_bytes(b"mine")
    with pytest.raises(rollbook.Error, match="already exists"):
        analysis.heatmap(episode, path)
    assert path.read_bytes() == b"mine"
    analysis.heatmap(episode, path, overwrite=True)
    assert path.read_bytes().startswith(start)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"column": "prob"}, "Did you mean 'probs'"),
        ({"column": "info"}, "made of fields"),
        ({"column": np.zeros((9, 2))}, "9 rows, but the episode has 3 steps"),
        ({"column": ["a", "b", "c"]}, "must hold numbers"),
        ({"labels": ["a"]}, "list of 3 names"),
        ({"cmap": "blues"}, "Did you mean 'Blues'"),
        ({"vmin": 2}, "vmin must be below vmax"),
        ({"chosen": [0, 1, 3]}, "from 0 to 2"),
        ({"path": "h.txt"}, "must end in"),
    ],
)
def test_mistakes(episode, options, message):
    with pytest.raises(rollbook.Error, match=message):
        analysis.heatmap(episode, **options)
