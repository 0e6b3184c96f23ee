"""The runs of the golden database of format 1 are read whole, as each release stored them."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from golden import IMAGES, ROWS, SEQUENCES, assert_the_plain_reader_agrees, make_format_1

import rollbook
from support import assert_same


@pytest.fixture(params=["format-1", "format-1 compacted", "format-3", "new"])
def lab(request, db):
    if request.param == "new":
        make_format_1(db)
    else:
        shutil.copytree(Path(__file__).with_name(request.param.split()[0]), db.path)
    if "compacted" in request.param:
        db.compact()
    return db


def test_every_value_is_as_it_was_written(lab):
    kinds, sequences, team, later = first = lab.runs()[:4]
    assert [run.name for run in first] == ["kinds", "sequences", "team", "later"] and lab.verify() == []
    assert "gone" not in [run.name for run in lab.runs()]
    for name, rows in ROWS.items():
        assert_same(list(kinds[0]._rows(name)), rows)
    assert_same(kinds[0]["frame"], IMAGES)
    assert_same(kinds.constants, {"c": np.int8([1, -2])})
    assert (kinds.tags, kinds.provenance["fps"], kinds[0].seed) == ({"lr": 0.1}, 12, 2**64 - 1)
    assert sequences[0]["observation"] == SEQUENCES
    assert [team[0].agent(agent)["observation"].tolist() for agent in "ab"] == [[0, 1], [0, 1, 2]]
    assert [(one.index, len(one)) for one in [*later, *later.interrupted]] == [(0, 3), (2, 3), (3, 1)]
    assert later.read("derived.critic.value").tolist() == [0, -1, -2] * 2
    assert later[2]["frame"][:, 0, 0, 0].tolist() == [200, 220, 240, 4] and "frame" not in later[0]
    with pytest.warns(rollbook.DataWarning, match="'later' is incomplete"):
        query = "select run, agent, discounted_return from agent_episodes where run in ('kinds', 'team')"
        found = lab.sql(query, runs=first)
    assert sorted(found.fetchall()) == [("kinds", "", 1.25), ("team", "a", 2.0), ("team", "b", 2 + 2 * 0.99)]


def test_the_reader_in_the_docs_agrees(lab):
    lab.record("CartPole-v1", "random", episodes=5, seed=0)
    assert_the_plain_reader_agrees(lab)
