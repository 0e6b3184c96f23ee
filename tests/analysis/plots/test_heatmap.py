"""`analysis.heatmap`: colours, labels, marks and legends."""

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


def test_multi_discrete_probs_with_no_labels_get_numbered_rows(db):
    env = Scripted([0] * 3, action_space=spaces.MultiDiscrete([3, 3]))
    episode = db.record(env, lambda _: rollbook.Decision(np.array([0, 2]), probs=PROBS[:2]))[0]
    figure = analysis.heatmap(episode)
    assert [label.get_text() for label in figure.axes[0].get_yticklabels()] == ["0", "1", "2"] * 2
    assert sorted({row for _, row in marks(figure)}) == [0, 5]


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


def labels_of(ax, minor=False):
    return [label.get_text() for label in ax.get_yticklabels(minor=minor)]


def colour_at(figure, t, row):
    figure.canvas.draw()
    x, y = figure.axes[0].transData.transform((t + 0.3, row + 0.3))
    return tuple(np.asarray(figure.canvas.buffer_rgba())[-int(y), int(x), :3])


@pytest.fixture
def ensemble(db):
    """2 heads, 3 dimensions, 4 bins."""
    probs = np.random.default_rng(0).dirichlet(np.ones(4), (2, 2, 3))
    with db.writer("ensemble", labels={"probs": list("abcd")}) as writer:
        ending = {"terminated": True, "truncated": False}
        writer.add_episode([0] * 3, np.zeros((2, 3)), [1, 1], probs=probs, choice=[[0, 1, 2], [3, 3, 0]], **ending)
    return writer.run[0]


def test_heads_and_dimensions_are_groups_of_rows(ensemble):
    figure = analysis.heatmap(ensemble)
    ax = figure.axes[0]
    assert np.array_equal(ax.images[0].get_array().T, ensemble["probs"].reshape(2, 24))
    assert labels_of(ax, minor=True) == [f"head {head}, dim {dim}" for head in range(2) for dim in range(3)]
    assert labels_of(ax) == list("abcd") * 6
    assert marks(figure) == [(0, row) for row in (0, 5, 10, 12, 17, 22)] + [(1, row) for row in (3, 7, 8, 15, 19, 20)]


@pytest.mark.parametrize(
    ("brackets", "expected", "heading", "groups", "chosen"),
    [
        ("[1, 2]", lambda p: p[:, 1, 2], "head 1, dim 2", [], [(0, 2), (1, 0)]),
        ("[mean,-2]", lambda p: (p[:, 0, 1] + p[:, 1, 1]) / 2, "mean of heads, dim 1", [], [(0, 1), (1, 3)]),
        ("[:, 0]", lambda p: p[:, :, 0], "", ["head 0, dim 0", "head 1, dim 0"], [(0, 0), (0, 4), (1, 3), (1, 7)]),
        ("[0, :, 3]", lambda p: p[:, 0, :, 3], "head 0", ["dim 0", "dim 1", "dim 2"], [(1, 0), (1, 1)]),
    ],
)
def test_brackets_pick_heads_and_dimensions(ensemble, brackets, expected, heading, groups, chosen):
    figure = analysis.heatmap(ensemble, column="probs" + brackets)
    ax = figure.axes[0]
    np.testing.assert_allclose(ax.images[0].get_array().T, expected(ensemble["probs"]).reshape(2, -1))
    assert (ax.get_ylabel(), labels_of(ax, minor=True), marks(figure)) == (heading, groups, chosen)
    assert ax.images[0].get_clim() == (0, 1) and set(labels_of(ax)) <= set("abcd")


@pytest.mark.parametrize("column", ["probs[2]", "probs[0,0,0,0]", "probs[0:1]", "probs[]"])
def test_brackets_that_do_not_fit(ensemble, column):
    with pytest.raises(rollbook.Error, match="brackets"):
        analysis.heatmap(ensemble, column=column)


def test_a_remainder_is_one_minus_the_rest(db):
    episode = write(db, membership=lambda _: [[0.5, 0.25], [0, 0], [0.75, 0.25]])[0]
    figure = analysis.heatmap(episode, column="membership", remainder=True, labels=["a", "b"], chosen=[0, 2, 0])
    assert figure.axes[0].images[0].get_array().tolist() == [[0.5, 0, 0.75], [0.25, 0, 0.25], [0.25, 1, 0]]
    assert labels_of(figure.axes[0]) == ["a", "b", "remainder"] and marks(figure) == [(0, 0), (1, 2), (2, 0)]

    def _leading(episode):
        return [0, 2, 0]

    keys = analysis.heatmap(episode, column="membership", remainder=True, chosen=_leading).axes[0].get_legend()
    assert [text.get_text() for text in keys.get_texts()] == ["_leading"]
    with pytest.raises(rollbook.Error, match="sum to at most 1"):
        analysis.heatmap(episode, column=lambda e: e["membership"] * 2, remainder=True)


def test_illegal_choices_are_grey_and_stay_out_of_the_scale(db):
    q_values = [[0.25, -1e9, 0.5], [0.75, 0.5, -np.inf], [np.nan, 0.5, 0.5]]
    legal = [[1, 0, 1], [1, 1, 0], [1, 1, 1]]
    figure = analysis.heatmap(write(db, q_values=lambda _: q_values, action_mask=lambda _: legal)[0], column="q_values")
    assert figure.axes[0].images[0].get_clim() == (0.25, 0.75) and figure.axes[1].get_ylabel() == "Q-value"
    grey = [(t, row) for t in range(3) for row in range(3) if colour_at(figure, t, row) == (166, 166, 166)]
    assert grey == [(0, 1), (1, 2)] and colour_at(figure, 2, 0) == (246, 236, 212)
    assert [text.get_text() for text in figure.axes[0].get_legend().get_texts()] == ["chosen", "illegal", "no value"]


def test_a_mask_of_actions_greys_no_row_of_a_table_that_is_not_known(db):
    columns = {"probs": lambda _: PROBS, "action_mask": lambda _: [[1, 1, 0]] * 3, "action": lambda _: [1, 1, 1]}
    figure = analysis.heatmap(write(db, choice=lambda _: [1, 1, 1], **columns)[0])
    assert colour_at(figure, 1, 2) == colormaps["Blues"](PROBS[1, 2], bytes=True)[:3]


def test_masks_labels_and_marks_follow_each_action_table(db):
    import torch

    def policy(table):
        scores = torch.tensor([[0.0, 5, 4]])
        return rollbook.TorchPolicy(lambda _: scores, output="logits", actions=table, deterministic=True)

    def drawn(column):
        figure = analysis.heatmap(run[0], column=column)
        grey = [row for row in range(3) if colour_at(figure, 0, row) == (166, 166, 166)]
        return [label.get_text() for label in figure.axes[0].get_yticklabels()], grey, [y for _, y in marks(figure)]

    env = Scripted([0.0] * 2, infos=[{"action_mask": np.array([1, 1, 0])}] * 2, action_space=spaces.Discrete(3))
    run = db.record(env, policy([2, 0, 1]), labels={"probs": ["fire", "left", "right"]})
    db.derive(run, policy(None), name="plain")
    db.derive(run, policy([1, 2, 0]), name="other")
    db.compact()
    assert drawn("probs") == (["fire", "left", "right"], [0], [1])
    assert drawn("action_mask") == drawn("action_mask[:]") == (["0", "1", "2"], [], [0])
    assert drawn("derived.plain.probs") == (["0", "1", "2"], [2], [0])
    assert drawn("derived.other.probs") == (["0", "1", "2"], [1], [])
    for policy_of in ("", "derived.plain.", "derived.other."):
        entropies = (analysis.diagnostics(run, column=policy_of + name)["entropy"][0] for name in ("probs", "logits"))
        assert next(entropies).as_py() == pytest.approx(next(entropies).as_py(), rel=1e-4)


def test_a_large_constant_still_has_a_scale(db):
    low, high = analysis.heatmap(write(db, value=lambda n: [1e17] * n)[0], column="value").axes[0].images[0].get_clim()
    assert low < 1e17 < high


@pytest.mark.parametrize("option", [{"ax": [None]}, {"vmin": "0"}, {"cmap": ["red", "blue"]}])
def test_an_option_of_the_wrong_type_is_named(episode, option):
    with pytest.raises(rollbook.Error, match=f"^{next(iter(option))} "):
        analysis.heatmap(episode, **option)


def test_where_steps_are_averaged_grey_is_as_strong_as_the_share_that_was_illegal(db):
    legal = np.ones((20_000, 2))
    legal[:10_000, 0] = legal[::2, 1] = 0
    episode = write(db, lengths=(20_000,), probs=lambda _: legal * 0.5, action_mask=lambda _: legal)[0]
    values, grey = (image.get_array() for image in analysis.heatmap(episode).axes[0].images)
    assert set(values.compressed()) == {0.5} and grey[0, [0, -1], 3].tolist() == [1, 0]
    assert grey[1, :-1, 3].tolist() == pytest.approx([0.5] * (grey.shape[1] - 1), abs=0.04)


def test_a_gaussians_mean_is_centred_on_zero_and_its_spread_starts_there(db):
    episode = write(db, mean=lambda _: [[-0.2, 0.1], [0.7, 0], [0, 0]], std=lambda n: np.full((n, 2), 0.3))[0]
    mean, std = (analysis.heatmap(episode, column=name).axes[0].images[0] for name in ("mean", "std"))
    assert (mean.get_clim(), mean.cmap.name, std.get_clim()) == ((-0.7, 0.7), "RdBu_r", (0, 0.3))


def test_no_row_is_lost_between_two_pixels(db):
    peaks = np.arange(100, 1000, 101)
    episode = write(db, lengths=(len(peaks),), wide=lambda _: np.eye(1000)[peaks])[0]
    figure = analysis.heatmap(episode, column="wide", chosen=False, size=(4, 2))
    ax, image = figure.axes[0], figure.axes[0].images[0].get_array()
    depth = round(1 / image.max())
    assert len(image) <= ax.bbox.height and ax.get_ylabel() == f"row (means of {depth})"
    assert image.argmax(axis=0).tolist() == (peaks // depth).tolist()
