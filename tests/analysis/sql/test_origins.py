"""Rows lead to their own runs, whatever else the program has queried."""

import gc

import numpy as np
import pytest

import rollbook
from rollbook import analysis
from support import write


def test_the_annotations_of_another_database_do_not_excuse_a_gap(db, tmp_path):
    with rollbook.open(tmp_path / "other") as other:
        other.annotate(write(other, "b"), score=1)
        other.sql("from outcomes")
        write(db, "a", (1, 2))
        rows = db.sql("select run, run_id, nullif(length, 1) as score from outcomes")
        with pytest.warns(rollbook.DataWarning, match="score is missing"):
            assert np.isnan(analysis.summary(rows, "score")["mean"][0].as_py())


def test_a_relation_keeps_its_runs_when_its_database_is_dropped(db):
    db.annotate(write(db, "a", (1, 2, 3)), score=[None, 2, 4])
    rows = rollbook.open(db.path).sql("select run, score from outcomes").filter("run = 'a'")
    gc.collect()
    assert analysis.summary(rows, "score")["mean"].to_pylist() == [3]


def test_the_name_of_a_deleted_run_does_not_pass_to_its_successor(db):
    first = write(db, "a")
    rows = db.sql("select run, episode, 1 as x from episodes")
    db.delete(first)
    second = write(db, "a")
    with pytest.raises(rollbook.Error, match="nothing was annotated"):
        db.annotate(rows)
    assert (repr(first), second[0].annotations) == ("<run 'a': deleted>", {})
