"""The Text panel."""

import re

import numpy as np
import pytest

import rollbook
from rollbook.analysis import Text
from rollbook.analysis.plots.labels import default_font
from rollbook.analysis.rendering import texts
from rollbook.analysis.rendering.montage import Montage
from rollbook.analysis.rendering.panels import bind_panels
from support import write


@pytest.fixture
def drawn(monkeypatch):
    """The pieces of text that Text panels have given to Pillow."""
    pieces, real = [], texts.ImageDraw.ImageDraw.text

    def text(self, position, piece, *more, **options):
        if options["anchor"] == "ls":
            pieces.append(piece)
        real(self, position, piece, *more, **options)

    monkeypatch.setattr(texts.ImageDraw.ImageDraw, "text", text)
    return pieces


def test_each_step_shows_its_own_text_and_an_absent_one_is_not_an_empty_one(db, drawn):
    episode = write(db, lengths=(4,), reply=lambda _: [None, "", "Привет $x$", "a\x1b\nb"])[0]
    assert [type(bound.panel) for bound in bind_panels(episode, ["reply"])] == [Text]
    montage, shown = Montage(episode, ["reply"]), []
    for t in range(5):
        montage.picture(t)
        shown.append(drawn.copy())
        drawn.clear()
    assert shown == [["no value"], [], ["Привет $x$"], ["a\\x1b", "b"], ["a\\x1b", "b"]]


def test_a_text_observation_has_its_final_row_and_a_function_may_give_the_texts(db, drawn):
    episode = write(db, lengths=(2,), observation=lambda _: ["first", "second", "last"])[0]
    Montage(episode, ["observation", Text(lambda one: [f"r = {r}" for r in one["reward"]]), Text("action")]).picture(2)
    assert drawn == ["last", "r = 1.0", "0"]


@pytest.mark.parametrize("text", ["many short words " * 9, "x" * 150, "αβγ " + "W" * 60 + " end\n\nof it"])
def test_wrapping_loses_nothing_and_stays_inside(text):
    lines = [line for line, _ in texts.fit(text, 200, 400)]
    assert "".join(lines) == text and len(lines) > 3
    assert max(default_font().getlength(line.rstrip()) for line in lines) <= 201
    assert "short" not in text or all(line.endswith(" ") for line in lines)


def test_a_long_text_keeps_its_ends_and_counts_the_rest():
    text = "begin " + "word " * 200_000 + "finish"
    lines = texts.fit(text, 200, 100)
    [remark] = [line for line, is_remark in lines if is_remark]
    kept = "".join(line for line, is_remark in lines if not is_remark)
    assert len(lines) == 5 and kept.startswith("begin") and kept.endswith("finish")
    assert int(re.sub(r"\D", "", remark)) == len(text) - len(kept)


def test_a_character_comes_from_another_font_or_else_is_escaped(db, drawn):
    # matplotlib's STIX fonts have this script letter, and DejaVu Sans has not. No font has the noncharacter.
    montage = Montage(write(db, reply=lambda _: ["a\U0001d49c", "\ufdd0", ""])[0], ["reply"])
    montage.picture(0)
    with pytest.warns(rollbook.DataWarning, match="written as escapes"):
        montage.picture(1)
    assert drawn == ["a", "\U0001d49c", "\\ufdd0"]


@pytest.mark.parametrize(
    ("column", "message"),
    [("replies", "no column 'replies'"), (["one"], "has 1 rows"), (3, "a text for each step"), ("info", "info.said")],
)
def test_mistakes(db, column, message):
    episode = write(db, info=lambda n: [{"said": "x"}] * n, probs=lambda n: np.ones((n, 1)))[0]
    with pytest.raises(rollbook.Error, match=message):
        Montage(episode, [Text(column)])
