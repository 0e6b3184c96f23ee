"""The table of formats, and how an import finds the reader for a path."""

import sys
import types

import numpy as np
import pytest

import rollbook
from rollbook.analysis.exchange import formats
from rollbook.analysis.exchange.source import SourceDataset, SourceEpisode
from support import python, write


def read_rewards(path, opened, findings):
    """A format for these tests: a text file with the rewards of one episode."""
    rewards = np.loadtxt(path)
    steps = np.arange(len(rewards) + 1)
    episode = SourceEpisode(len(rewards), {(): steps}, {(): steps[:-1]}, rewards, terminated=True)
    return SourceDataset(path.stem, {}, {}, 1, iter([episode]))


def test_a_new_import_format_needs_a_reader_and_a_row(db, tmp_path, monkeypatch):
    reader = types.SimpleNamespace(recognises=lambda path: path.suffix == ".rewards", read=read_rewards)
    monkeypatch.setitem(sys.modules, "rollbook.analysis.exchange.rewards", reader)
    row = formats.Format("rewards", "a list of rewards", reader="rewards")
    monkeypatch.setattr(formats, "FORMATS", (*formats.FORMATS, row))
    for name in ("a.rewards", "a.txt"):
        (tmp_path / name).write_text("1 2 3")
    assert db.import_(tmp_path / "a.rewards")[0].total_reward == 6
    with pytest.raises(rollbook.Error, match="a list of rewards"):
        db.import_(tmp_path / "a.txt")


@pytest.mark.parametrize(
    "path", ["", "a", "a/b-v0", "a/b-v0/data", "a/b-v0/data/metadata.json", "a/b-v0/data/main_data.hdf5"]
)
def test_a_dataset_is_found_from_above_and_from_inside(db, tmp_path, path):
    write(db, lengths=[2])
    folder = db.export(tmp_path / "out/a/b-v0", format="minari")
    run = db.import_(tmp_path / "out" / path)
    assert run.name == "b-v0" and run.provenance["source"]["path"] == str(folder.resolve() / "data")


def test_a_folder_must_hold_exactly_one_dataset(db, tmp_path):
    write(db, lengths=[2])
    (folder := tmp_path / "out").mkdir()
    with pytest.raises(rollbook.Error, match="holds no dataset"):
        db.import_(folder)
    db.export(folder / "flat.h5", format="d4rl")
    assert db.import_(folder).name == "flat"
    db.export(folder / "a/b-v0", format="minari", where="run = 'run'")
    with pytest.raises(rollbook.Error, match=r"several datasets: 'a/b-v0', 'flat\.h5'"):
        db.import_(folder)


def test_the_table_loads_no_array_library():
    script = "import rollbook.analysis.exchange.formats, sys; print({'numpy', 'h5py', 'pyarrow'} & set(sys.modules))"
    assert python("-c", script).stdout == "set()\n"
