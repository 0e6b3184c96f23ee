"""The folder format-2 stands for users' stored data, so none of its files is ever written again.

Each function in `RUNS` made the run of its name.
"""

import shutil
from pathlib import Path

import h5py
import numpy as np
import pytest
from gymnasium import spaces

import rollbook
from support import Counter, assert_same, plain_reader, write

GOLDEN = Path(__file__).with_name("format-2")
# The second episode starts inside the first chunk, and ends in the second, which is padded.
PROMPTS = [[f"{t} é→\0" + "go left. " * 1000 for t in range(rows)] for rows in (3, 120)]
OPTIONS = [{"goal": np.float32([[0.1, 2]]), "cell": (1, np.int8(2)), "by": {3: "é"}}, None]
SHARED_OPTIONS = {"flags": np.array([True, False]), "names": np.array(["é", "abc"]), "odd": [{"$type": np.inf}, None]}


class Steered(Counter):
    action_space = spaces.Box(-1, 1, (1,), np.float64)


def text(db):
    with db.writer("text") as writer:
        for prompts in PROMPTS:
            steps = len(prompts) - 1
            info = [{"raw": b"\xff" * t, "words": ["a", ""]} if t % 2 else {} for t in range(steps)]
            writer.add_episode(prompts, [""] * steps, np.ones(steps), info=info, terminated=True, truncated=False)


def plain(db):
    write(db, "plain")


def notes(db):
    episode = write(db, "notes")[0]
    db.note(episode, "first")
    db.note(episode, "é→ second")
    db.note(episode, "removed", step=1)
    db.note(episode, None, step=1)
    db.note(episode, "last step", step=2)


def seeds(db):
    db.record(Counter(), "random", seeds=[2**64 - 1, 0, 7], name="seeds")


def reset_options(db):
    db.record(Counter(), "random", reset_options=OPTIONS, seed=0, name="reset_options")


def branch(db):
    parent = db.record(Counter(), lambda _: 0, seed=4, name="parent of branch")[0]
    db.branch(parent, 1, lambda _: rollbook.Decision(1, sure=0.5), action=2, env=Counter(), seed=9, name="branch")


def without_rewards(db):
    with db.writer("without_rewards") as writer:
        for reward in (None, [1.0, np.nan], [1.0, 2.0]):
            writer.add_episode([0, 1, 2], [5, 6], reward, terminated=True, truncated=False)


def precisions(db):
    options = {"seed": 1, "reset_options": SHARED_OPTIONS, "name": "parent of precisions"}
    parent = db.record(Steered(), lambda _: np.float32([0.1]), **options)[0]
    db.branch(parent, 2, lambda _: np.float64([0.1]), env=Steered(), seed=0, name="precisions")


def additions(db):
    """Every other kind of file, in a run whose files hold a hash of its seeds."""
    constants = {"rules": PROMPTS[1][0] * 10}
    run = db.record(lambda: Counter(size=(2, 2)), lambda _: 0, seeds=[5, 3, 1], constants=constants, name="additions")
    db.derive(run, lambda _: rollbook.Decision(1, reason=PROMPTS[1][0] * 10), name="critic")
    db.render(run[2], lambda: Counter(size=(2, 2)))
    db.note(run[1], "goes with its episode")
    db.delete(run[1])


def rollout(db):
    """Without rewards, a final observation or a final frame, and with a note on its interrupted episode."""
    steps = np.arange(3)[:, None]
    with db.writer("rollout") as writer:
        frames = np.full((3, 1, 2, 2, 3), 7, np.uint8)
        writer.add_rollout(steps, steps + 5, None, terminated=steps == 1, truncated=steps < 0, frame=frames)
    db.note(writer.run.interrupted[0], "cut short")


def closings(db):
    for name in ("job", "deleted job"):
        for part in range(2):
            db.record(Counter(), lambda _: 0, seeds=[8, 9], part=(part, 2), name=name)
    db.rename("job", "closings")
    db.delete("deleted job")


RUNS = (seeds, reset_options, branch, text, plain, notes, without_rewards, precisions, additions, rollout, closings)


@pytest.fixture(scope="module", params=["stored", "stored and compacted", "new"])
def lab(request, tmp_path_factory):
    with rollbook.open(tmp_path_factory.mktemp("format-2") / "lab") as db:
        if request.param == "new":
            for make in RUNS:
                make(db)
        else:
            shutil.copytree(GOLDEN, db.path)
        if "compacted" in request.param:
            db.compact()
        yield db


def test_every_value_is_as_it_was_written(lab):
    assert {run.name for run in lab.runs()} >= {make.__name__ for make in RUNS} and lab.verify() == []
    run = lab.run("text")
    assert [episode["observation"].tolist() for episode in run] == PROMPTS
    assert run.read("action").tolist() == [""] * 121
    assert list(run[1]._rows("info"))[117:] == [{"raw": b"\xff" * 117, "words": ["a", ""]}, {}]
    assert lab.run("plain")[0]["observation"].tolist() == [0, 1, 2, 3]
    found = [(note["step"], note["text"]) for note in lab.run("notes")[0]._notes()]
    assert found == [(None, "é→ second"), (2, "last step")]


def test_seeds_reset_options_and_a_branch_are_as_they_were_written(lab, tmp_path):
    assert [episode.seed for episode in lab.run("seeds")] == lab.run("seeds").provenance["seeds"] == [2**64 - 1, 0, 7]
    given = []

    class Told(Counter):
        def reset(self, *, seed=None, options=None):
            given.append(options)
            return super().reset(seed=seed)

    class ToldAndSteered(Told, Steered):
        pass

    shutil.copytree(lab.path / "runs", tmp_path / "copy/runs")  # Rendering adds files.
    with rollbook.open(tmp_path / "copy") as copy:
        copy.render("reset_options", Told)
        copy.render("precisions", ToldAndSteered)
    assert repr(given) == repr([*OPTIONS, SHARED_OPTIONS])
    assert_same(list(lab.run("precisions")[0]._rows("action")), [np.float32([0.1])] * 2 + [np.float64([0.1])])
    [episode] = run = lab.run("branch")
    assert run.provenance["parent"] == {"run_id": lab.run("parent of branch").id, "episode": 0, "step": 1}
    assert (episode.seed, episode["action"].tolist(), episode["sure"].tolist()) == (4, [0, 2, 1], [None, None, 0.5])


def test_no_return_is_neither_zero_nor_nan(lab):
    run = lab.run("without_rewards")
    assert [str(episode.total_reward) for episode in run] == ["None", "nan", "3.0"]
    assert "reward" not in run[0].columns and run[0]["action"].tolist() == [5, 6]


def test_the_other_kinds_of_file_are_as_they_were_written(lab):
    run, long_text = lab.run("additions"), PROMPTS[1][0] * 10
    assert [(episode.index, episode.seed, "frame" in episode) for episode in run] == [(0, 5, False), (2, 1, True)]
    assert run.constants == {"rules": long_text} and run.read("derived.critic.reason").tolist() == [long_text] * 6
    assert run[2]["frame"][:, 0, 0, 0].tolist() == [100, 120, 140, 160] and not any(one._notes() for one in run)
    [episode] = run = lab.run("rollout")
    assert (episode["observation"].tolist(), episode.total_reward) == ([0, 1, None], None)
    assert episode["frame"][:, 0, 0, 0].tolist() == [7, 7, None]
    assert [(one["action"].tolist(), one._notes()[0]["text"]) for one in run.interrupted] == [([7], "cut short")]
    [closing] = lab.run("closings")._current_snapshot().closings
    assert (closing["name"], closing["episodes"]) == ("closings", [[0, 1]])
    assert [episode.seed for episode in lab.run("closings")] == [8, 9]
    assert "deleted job" not in [run.name for run in lab.runs()]


def test_the_stored_database_has_compressed_text_in_each_kind_of_file():
    kinds = set()
    for path in GOLDEN.glob("runs/*/*.h5"):
        with h5py.File(path, locking=False) as file:
            if any(rows.ndim == 1 and rows.size and not rows.fletcher32 for rows in file.get("data", {}).values()):
                kinds.add(path.name.partition("-")[0])
    assert kinds == {"run", "episodes", "derived"}


def test_the_reader_in_the_docs_agrees(lab):
    reader, runs = plain_reader(), {run.id: run for run in lab.runs()}
    for folder in (lab.path / "runs").iterdir():
        found, run = reader["read_run"](folder), runs.get(folder.name, ())
        assert sorted(found) == [episode.index for episode in run]
        for episode in run:
            assert {name for _, name in found[episode.index]} >= set(episode.columns)
            for (_, name), rows in found[episode.index].items():
                assert_same(rows, list(episode._rows(name)))

    def read(function, name):
        return reader[function](lab.path / "runs" / lab.run(name).id)

    assert read("read_notes", "notes") == {(0, None): "é→ second", (0, 2): "last step"}
    assert (read("read_notes", "rollout"), read("read_notes", "additions")) == ({(1, None): "cut short"}, {})
    assert repr(sorted(read("read_returns", "without_rewards").items())) == "[(0, None), (1, nan), (2, 3.0)]"
    assert read("read_description", "seeds")["seeds"] == [2**64 - 1, 0, 7]
    assert repr(read("read_description", "reset_options")["reset_options"]) == repr(OPTIONS)
    assert repr(read("read_description", "precisions")["reset_options"]) == repr(SHARED_OPTIONS)
