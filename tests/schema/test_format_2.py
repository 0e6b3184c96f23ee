"""The runs that format 2 added are read whole, as each release stored them."""

import shutil
from pathlib import Path

import h5py
import numpy as np
import pytest
from golden import OPTIONS, PROMPTS, RUNS, SHARED_OPTIONS, Steered, assert_the_plain_reader_agrees, make_format_2

import rollbook
from support import Counter, assert_same, plain_reader

GOLDEN = Path(__file__).with_name("format-2")


@pytest.fixture(scope="module", params=["format-2", "format-2 compacted", "format-3", "new"])
def lab(request, tmp_path_factory):
    with rollbook.open(tmp_path_factory.mktemp("format-2") / "lab") as db:
        if request.param == "new":
            make_format_2(db)
        else:
            shutil.copytree(GOLDEN.with_name(request.param.split()[0]), db.path)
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
    assert_the_plain_reader_agrees(lab)

    def read(function, name):
        return plain_reader()[function](lab.path / "runs" / lab.run(name).id)

    assert read("read_notes", "notes") == {(0, None): "é→ second", (0, 2): "last step"}
    assert (read("read_notes", "rollout"), read("read_notes", "additions")) == ({(1, None): "cut short"}, {})
    assert repr(sorted(read("read_returns", "without_rewards").items())) == "[(0, None), (1, nan), (2, 3.0)]"
    assert read("read_description", "seeds")["seeds"] == [2**64 - 1, 0, 7]
    assert repr(read("read_description", "reset_options")["reset_options"]) == repr(OPTIONS)
    assert repr(read("read_description", "precisions")["reset_options"]) == repr(SHARED_OPTIONS)
