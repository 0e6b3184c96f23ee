"""Figures fit for print: their size, their fonts, their colours, and the user's own style."""

import re

import matplotlib
import numpy as np
import pyarrow as pa
import pytest
from matplotlib.colors import to_hex, to_rgb
from matplotlib.figure import Figure
from matplotlib.text import Text

import rollbook
from rollbook import analysis
from rollbook.analysis.plots import colours
from support import write


def scores(*methods):
    rows = [
        {"method": method, "task": task, "step": step, "score": number + step + seed / 3}
        for number, method in enumerate(methods)
        for task in "xy"
        for step in (1, 2)
        for seed in range(3)
    ]
    return pa.Table.from_pylist(rows)


def suite(function, rows):
    return function(rows, "score", by="method", task="task", resamples=10)


FIGURES = {
    "curve": lambda rows, **more: analysis.learning_curve(
        rows, value="score", x="step", by="method", resamples=10, **more
    ),
    "returns": lambda rows, **more: analysis.return_distribution(rows, value="score", by="method", **more),
    "intervals": lambda rows, **more: analysis.interval_plot(suite(analysis.aggregate, rows), **more),
    "profile": lambda rows, **more: analysis.profile_plot(suite(analysis.performance_profile, rows), **more),
    "visitation": lambda rows, **more: analysis.visitation_map(rows, x="step", y="score", **more),
}


def colours_of(kind, *methods, **options):
    ax = FIGURES[kind](scores(*methods), **options).axes[0]
    drawn = [line.get_color() for line in ax.lines] if kind in ("curve", "profile") else []
    return dict(zip(methods, map(to_hex, drawn or [patch.get_facecolor() for patch in ax.patches]), strict=True))


@pytest.mark.parametrize("kind", [*FIGURES, "heatmap"])
def test_a_pdf_has_the_chosen_size_and_embedded_truetype_fonts(db, tmp_path, kind):
    options = {"path": tmp_path / "f.pdf", "size": (3.25, 2.5)}
    with matplotlib.rc_context({"savefig.bbox": "tight", "font.size": 8}):
        if kind == "heatmap":
            figure = analysis.heatmap(write(db, probs=lambda n: np.full((n, 2), 0.5))[0], **options)
        else:
            figure = FIGURES[kind](scores("a_b & 5%", "$^$"), **options)
    pdf = options["path"].read_bytes()
    assert re.search(rb"/MediaBox \[ 0 0 234 180 \]", pdf) and b"/FontFile2" in pdf and b"/Type3" not in pdf
    box = figure.get_tightbbox()
    assert box.x0 > -0.02 and box.y0 > -0.02 and box.x1 < 3.27 and box.y1 < 2.52


def test_a_figure_that_the_user_saves_has_no_type_3_font(tmp_path):
    FIGURES["returns"](scores("a")).savefig(tmp_path / "f.pdf")
    assert b"/Type3" not in (tmp_path / "f.pdf").read_bytes()


@pytest.mark.parametrize("style", [{}, {"axes.prop_cycle": matplotlib.cycler(color=["r", "g", "b", "c", "m", "y"])}])
def test_the_colours_of_a_figure_do_not_depend_on_earlier_figures(style):
    figures = [("a2c", "dqn", "ppo", "sac"), ("ars", "ppo", "td3"), ("dqn", "sac", "td3", "trpo")]
    with matplotlib.rc_context(style):
        forward = [colours_of("curve", *methods) for methods in figures]
        assert [colours_of("returns", *methods) for methods in figures[::-1]] == forward[::-1]
    assert not style or [list(found.values())[:2] for found in forward] == [["#ff0000", "#008000"]] * 3


def test_a_method_keeps_its_colour_among_other_methods_and_in_every_kind_of_figure():
    every = colours_of("profile", "dreamerv3", "sac", "tdmpc2")
    assert colours_of("intervals", "sac", "tdmpc2").items() < every.items()


def test_groups_of_one_figure_differ():
    names = [f"method {number}" for number in range(28)]
    assert colours.group_styles(names[::-1]) == colours.group_styles(names)[::-1]
    assert len({tuple(look.values()) for look in colours.group_styles(names)}) == 28


@pytest.mark.parametrize(
    "seen",  # Viénot, Brettel and Mollon (1999), in linear RGB.
    [[[0.1124, 0.8876, 0], [0.1124, 0.8876, 0], [0.004, -0.004, 1]],
     [[0.2928, 0.7072, 0], [0.2928, 0.7072, 0], [-0.0223, 0.0223, 1]]],
    ids=["protanopia", "deuteranopia"],
)  # fmt: skip
def test_colour_blind_readers_can_tell_the_colours_apart(seen):
    def least_distance(palette):
        rgb = (np.array([to_rgb(one) for one in palette]) ** 2.2 @ np.transpose(seen)).clip(0) ** (1 / 2.2)
        return np.linalg.norm(rgb[:, None] - rgb, axis=2)[np.triu_indices(len(rgb), 1)].min()

    ours = [look["color"] for look in colours.group_styles(list("abcdefg"))]
    assert least_distance(ours) > 0.1 > least_distance(matplotlib.colormaps["tab10"].colors[:7])


def test_the_users_colours_come_first_and_no_other_group_takes_them():
    own = colours_of("curve", "a", "b")
    given = colours_of("curve", "a", "b", colors={"a": own["b"], "absent": "red"})
    assert given["a"] == own["b"] != given["b"]
    with pytest.warns(rollbook.DataWarning, match="none of this figure's groups"):
        colours_of("returns", "a", colors={"A": "red"})


def test_the_users_style_is_respected_and_left_as_it_was():
    own = {
        "axes.prop_cycle": matplotlib.cycler(color=["red", "blue"]),
        "figure.figsize": (4, 3),
        "figure.facecolor": "black",
        "font.family": "serif",
        "font.size": 20,
        "xtick.labelsize": 6,
        "lines.linewidth": 4,
        "text.color": "white",
    }
    with matplotlib.rc_context(own):
        before = dict.copy(matplotlib.rcParams)
        figure = FIGURES["curve"](scores("a", "b"))
        assert dict.copy(matplotlib.rcParams) == before
    [ax] = figure.axes
    assert figure.get_size_inches().tolist() == [4, 3] and to_hex(figure.get_facecolor()) == "#000000"
    assert [(line.get_color(), line.get_linewidth()) for line in ax.lines] == [("red", 4), ("blue", 4)]
    assert (ax.get_xticklabels()[0].get_size(), ax.get_yticklabels()[0].get_size()) == (6, 18)
    [caption] = [text for text in figure.findobj(Text) if "interval" in text.get_text()]
    assert (caption.get_size(), caption.get_family(), caption.get_color()) == (15, ["serif"], "white")
    assert ax.spines["top"].get_visible() and not ax.xaxis.get_gridlines()[0].get_visible()


def test_names_and_captions_are_not_given_to_tex():
    with matplotlib.rc_context({"text.usetex": True}):
        figure = FIGURES["profile"](scores("a_b & 5%"))
    assert [text.get_usetex() for text in figure.findobj(Text) if "%" in text.get_text()] == [False, False]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"size": (640, 480)}, "in inches"),
        ({"size": 3}, "in inches"),
        ({"size": (3, float("nan"))}, "in inches"),
        ({"size": (3, 2), "ax": Figure().add_subplot()}, "Leave one of the two out"),
        ({"colors": ["red"]}, "must be a dict"),
        ({"colors": {"a": "reddish"}}, "'reddish'"),
    ],
)
def test_mistakes(options, message):
    with pytest.raises(rollbook.Error, match=message):
        FIGURES["returns"](scores("a"), **options)
