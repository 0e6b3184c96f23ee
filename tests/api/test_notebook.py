"""What a notebook shows of a database, a run and an episode."""

import base64
import io
from xml.etree import ElementTree

import numpy as np
import pytest
from PIL import Image

import rollbook
from support import Counter, write

MARKUP = "</td><script>alert(1)</script>&amp;"


def shown(thing):
    html = thing._repr_html_().replace("<br>", "<br/>").replace('"><br/>', '"/><br/>')
    return ElementTree.fromstring(html)


def rows(thing, table=0):
    return [[cell.text or "" for cell in row] for row in list(shown(thing).iter("table"))[table].iter("tr")]


def words(thing):
    return " ".join(shown(thing).itertext())


def test_a_database_lists_its_runs(db):
    assert "no runs yet" in words(db) and not db.path.exists()
    write(db, "a", lengths=(1000, 2000, 6000), tags={"lr": 0.5})
    write(db, "b", lengths=(4,))
    assert rows(db)[1:] == [
        ["a", "", "3", "9,000", "3,000", "1,000", "6,000", "lr=0.5"],
        ["b", "", "1", "4", "4", "4", "4", ""],
    ]


def test_many_runs_are_cut_to_the_newest(db):
    for number in range(43):
        write(db, f"run {number}")
    assert [row[0] for row in rows(db)[1:]] == [f"run {number}" for number in range(3, 43)]
    assert "3 older runs are not shown" in words(db)


def test_a_run_shows_its_returns_and_columns(db):
    run = db.record(Counter(lambda seed: seed - 9998), "random", episodes=3, seed=10_000, name="a", frames=1)
    facts = dict(rows(run))
    assert [facts[key] for key in ("seed", "episodes", "steps", "mean return", "best")] == ["10000", "3", "9", "3", "4"]
    assert ["observation", "float32", "(1,)"] in rows(run, 1) and ["frame", "uint8", "(48, 64, 3)"] in rows(run, 1)


def test_an_unfinished_run_says_so(db):
    def fails(observation):
        if observation[0] == 1:
            raise ZeroDivisionError
        return 0

    with pytest.raises(ZeroDivisionError):
        db.record(Counter(), fails, episodes=2, name="a")
    assert "0 of 2 episodes" in words(db.run("a"))
    assert rows(db)[1][2] == "0 (incomplete)"
    assert dict(rows(db.run("a").interrupted[0]))["ending"] == "interrupted"


def test_an_episode_shows_frames_from_reset_to_end(db):
    episode = db.record(Counter(8), "random", seed=0, frames=True)[0]
    assert dict(rows(episode)) == {"seed": "0", "steps": "8", "return": "8", "ending": "terminated"}
    sources = [image.get("src").partition(",")[2] for image in shown(episode).iter("img")]
    greys = [np.asarray(Image.open(io.BytesIO(base64.b64decode(source))))[0, 0, 0] for source in sources]
    assert greys == [20 * step for step in (0, 2, 4, 6, 8)]


def test_each_agent_has_its_return_and_columns(db):
    from mpe2 import simple_adversary_v3

    episode = db.record(simple_adversary_v3.parallel_env(max_cycles=3), "random", seed=0)[0]
    assert float(dict(rows(episode))["return of agent_1"]) == pytest.approx(
        episode.agent("agent_1")["reward"].sum(), 1e-5
    )
    assert ["observation", "float32", "(8,)", "adversary_0"] in rows(episode, 1)
    assert ["observation", "float32", "(10,)", "agent_0, agent_1"] in rows(episode.run, 1)
    assert "agent agent_0" in words(episode.agent("agent_0"))


def test_stored_text_stays_text(tmp_path):
    db = rollbook.open(tmp_path / "<i>")
    run = write(db, MARKUP, tags={MARKUP: MARKUP}, info=lambda length: {"<b>": np.zeros(length)})
    for thing in (db, run, run[0]):
        assert MARKUP in words(thing)
        assert not {"script", "b", "i"} & {part.tag for part in shown(thing).iter()}
    assert ["info.<b>", "float64", "()"] in rows(run, 1)


def test_returns_that_are_not_finite_show(db):
    write(db, lengths=(1, 2), reward=lambda length: np.full(length, np.inf if length == 1 else -np.inf))
    assert rows(db)[1][4:7] == ["nan", "-inf", "inf"]
