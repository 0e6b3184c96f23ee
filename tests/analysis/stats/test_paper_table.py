"""The table for a paper, against figures worked out by hand and against `summary` and `aggregate`."""

import math
import re
import shutil
import subprocess

import pyarrow as pa
import pytest

import rollbook
from rollbook import analysis
from support import data_warnings

SCORES = {
    "a": {"x": [10, 11, 12], "y": [1, 2, 3]},
    "b": {"x": [9, 10, 11], "y": [20, 21, 22]},
    "c": {"x": [1, 2, 3], "y": [-5, -4, -3]},
}


def rows_of(scores):
    return pa.Table.from_pylist(
        [
            {"method": method, "task": task, "seed": seed, "score": float(score)}
            for method, tasks in scores.items()
            for task, values in tasks.items()
            for seed, score in enumerate(values)
        ]
    )


def table(scores, **options):
    return analysis.paper_table(rows_of(scores), "score", **{"by": "method", "task": "task", "unit": "seed", **options})


def cells(scores, **options):
    """The Markdown table's cells by the title of their row, and its note."""
    text, note = table(scores, format="markdown", **options).split("\n\n")
    header, _, *body = (line[2:-2].split(" | ") for line in text.splitlines())
    return {row[0]: row[1:] for row in (header, *body)}, note


def test_the_best_is_bold_and_so_is_what_overlaps_it():
    found, note = cells(SCORES, digits=2)
    # With 2 degrees of freedom t is 4.303, so three values that are 1 apart have a margin of 4.303 / sqrt(3).
    assert found["task"] == ["a", "b", "c"] and list(found)[1:] == ["x", "y", "Mean", "IQM"]
    assert found["x"] == ["**11.00** [8.52, 13.48]", "**10.00** [7.52, 12.48]", "2.00 [-0.48, 4.48]"]
    assert found["y"] == ["2.00 [-0.48, 4.48]", "**21.00** [18.52, 23.48]", "-4.00 [-6.48, -1.52]"]
    assert [cell.split()[0] for cell in found["Mean"]] == ["6.50", "**15.50**", "-1.00"]
    assert all(
        part in note for part in ("95% calibrated", "each seed (n = 3; Student's t)", "overlaps", "not normalised")
    )


def test_deviations_and_aggregates_that_are_normalised_as_in_aggregate():
    reference = pa.table({"task": ["x", "y"], "random": [0, 30], "human": [10, 10]})  # On y, lower is better.
    found, note = cells(SCORES, spread="std", reference=reference, digits=3, seed=5, resamples=99)
    assert found["y"] == ["2.000 ± 1.000", "21.000 ± 1.000", "**-4.000** ± 1.000"]
    options = {"by": "method", "task": "task", "reference": reference, "seed": 5, "resamples": 99}
    expected = analysis.aggregate(rows_of(SCORES), "score", **options).to_pylist()
    for title, rows in {"Mean": expected[0::4], "IQM": expected[2::4]}.items():
        written = [cell.replace("*", "") for cell in found[f"{title} (normalised)"]]
        assert written == ["{estimate:.3f} [{low:.3f}, {high:.3f}]".format(**row) for row in rows]
    assert found["Mean (normalised)"][0].startswith("**1.250**") and "random is 0 and human is 1" in note


def test_nan_missing_and_fewer_seeds_are_shown():
    scores = {"a": {"x10": [1, 2]}, "b": {"x2": [1, 2], "x10": [9, math.nan]}, "c": {"x2": [7], "x10": [0, 0]}}
    with data_warnings() as warned:
        found, note = cells(scores, interval="percentile")
    assert len(warned) == 2 and "method 'a' has no score for task 'x2'" in str(warned[1].message)
    assert list(found)[1:3] == ["x2", "x10"]
    assert found["x2"] == ["n/a", "1.50 [1.00, 2.00]", "**7.00** (n = 1)"]
    assert found["x10"] == ["**1.50** [1.00, 2.00]", "NaN", "0.00 [0.00, 0.00]"]
    assert found["Mean"][:2] == ["n/a", "NaN"]
    assert all(part in note for part in ("n/a: no scores", "is not ranked", "otherwise, n = 2", "as a point"))


@pytest.mark.parametrize(
    ("first", "second", "expected"),
    [
        ([0.9996], [1], ["0.9996", "**1.0000**"]),
        ([12345.6], [900], ["**12346**", "900"]),
        ([3e-5], [-1e-9], ["**0.0000300**", "0.0000000"]),
        ([0.1 + 0.2], [0.3], ["**0.300**", "**0.300**"]),
        ([500.01, 500.03], [2, 2], ["**500.02** [500.01, 500.03]", "2.00 [2.00, 2.00]"]),
    ],
)
def test_there_are_enough_digits_to_tell_numbers_apart(first, second, expected):
    assert cells({"a": {"x": first}, "b": {"x": second}}, interval="percentile")[0] == {
        "task": ["a", "b"],
        "x": expected,
    }


def test_a_success_rate_gets_wilsons_interval():
    found, note = cells({"a": {"x": [1] * 10}}, digits=3)
    assert found["x"] == ["**1.000** [0.722, 1.000]"] and "Wilson" in note


def test_names_stay_text_and_the_latex_compiles(tmp_path):
    scores = {"a_b & 5%": {"[x]|": [-1, -2], "$y^{2}#\\": [1, 2]}, "*c*": {"[x]|": [-9, -8], "$y^{2}#\\": [1, 3]}}
    assert cells(scores)[0]["task"] == [r"\*c\*", r"a_b \& 5%"]
    latex = table(scores, interval="percentile")
    assert r"task & {*}c{*} & a\_b \& 5\% \\" in latex and latex.count(r"\midrule") == 2
    assert r"{[}x{]}\textbar{} & $-8.50$ {\scriptsize [$-9.00$, $-8.00$]} & \textbf{\boldmath$-1.50$}" in latex
    assert not re.search(r"(?<!\\)%", latex.partition("\n")[2])
    if shutil.which("pdflatex"):
        document = rf"\documentclass{{article}}\usepackage{{booktabs}}\begin{{document}}{latex}\end{{document}}"
        (tmp_path / "table.tex").write_text(document, encoding="utf-8")
        subprocess.run(["pdflatex", "-halt-on-error", "table.tex"], cwd=tmp_path, check=True, capture_output=True)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"format": "html"}, '"latex" or "markdown"'),
        ({"spread": "sem"}, '"interval" or "std"'),
        ({"digits": -1}, "digits must be"),
        ({"task": None}, "task must name"),
        ({"task": "game"}, "no column 'game'"),
    ],
)
def test_mistakes(options, message):
    with pytest.raises(rollbook.Error, match=message):
        table(SCORES, **options)
