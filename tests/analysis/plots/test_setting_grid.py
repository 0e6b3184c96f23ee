"""A value over two settings."""

import numpy as np
import pytest

import rollbook
from rollbook import analysis
from support import write


def test_each_cell_has_its_mean_and_interval(db):
    for wind, length in [(20, "b"), (5, "b"), (20, "a")]:
        write(db, f"{wind}{length}", (wind, wind + 2 + (length == "a")), {"wind": wind, "length": length})
    rows = db.sql("from outcomes")
    ax = analysis.grid_plot(rows, x="wind", y="length").axes[0]
    np.testing.assert_array_equal(ax.images[0].get_array().filled(np.nan), [[np.nan, 21.5], [6, 21]])
    assert [label.get_text() for label in (*ax.get_xticklabels(), *ax.get_yticklabels())] == ["5", "20", "a", "b"]
    assert [text.get_text() for text in ax.texts if text.xy == (1, 1)] == ["21.0", "8.3 to 33.7"]
    with pytest.raises(rollbook.Error, match=r"tags\.wind"):
        analysis.grid_plot(rows, x="wnid", y="length")


def test_a_rate_has_the_whole_scale_and_a_crowded_grid_no_numbers():
    rows = {"a": np.repeat(range(60), 4), "b": np.tile([0, 0, 1, 1], 60), "success": np.tile([0, 1], 120)}
    ax = analysis.grid_plot(rows, x="a", y="b", value="success").axes[0]
    assert ax.images[0].get_clim() == (0, 1) and not ax.texts
    per_cent = analysis.grid_plot(rows | {"success": 100 * (np.arange(240) < 99)}, x="a", y="b", value="success")
    assert per_cent.axes[0].images[0].get_clim() == (0, 100)
    with pytest.raises(rollbook.Error, match="a has 240 values"):
        analysis.grid_plot(rows | {"a": np.arange(240)}, x="a", y="b", value="success")


def test_a_unit_is_averaged_first():
    rows = {"x": [1] * 4, "y": [2] * 4, "run": ["a", "a", "a", "b"], "score": [0.0, 0.0, 0.0, 8.0]}
    figure = analysis.grid_plot(rows, x="x", y="y", value="score", unit="run")
    assert [*figure.axes[0].images, *figure.axes[0].collections][0].get_array().ravel().tolist() == [4.0]
