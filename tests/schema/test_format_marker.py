"""Every new file is in the newest format, and the marker never states an older one than a file."""

import contextlib
import json
import shutil
import sqlite3

import h5py
import pytest

import rollbook
from rollbook.schema.storage import index
from rollbook.schema.storage.disk import DiskStore
from support import ROOT, write


def marker(path):
    return json.loads((path / "rollbook.json").read_text())["format"]


def formats(db):
    found = set()
    for path in db.path.glob("runs/*/*.h5"):
        with h5py.File(path, locking=False) as file:
            found.add(json.loads(file["description"][()].tobytes())["format"])
    return found


def old_database(path):
    shutil.copytree(ROOT / "tests/schema/format-1", path)
    return rollbook.open(path)


def test_reading_leaves_an_old_database_in_its_format(tmp_path):
    with old_database(tmp_path / "lab") as db:
        assert db.verify() == [] and sum(map(len, db.runs()))
        assert (marker(db.path), formats(db)) == (1, {1})
        write(db)
        assert (marker(db.path), formats(db)) == (3, {1, 3})


@pytest.mark.parametrize("by_merge", [False, True])
def test_the_marker_is_raised_before_a_file_appears(db, tmp_path, monkeypatch, by_merge):
    write(db)
    put, seen = DiskStore.put, []

    def watching(store, name, write, **options):
        put(store, name, write, **options)
        seen.append((marker(store.path), max(formats(old))))

    with old_database(tmp_path / "old") as old:
        monkeypatch.setattr(DiskStore, "put", watching)
        old.merge(db.path) if by_merge else write(old)
    assert (3, 1) in seen and (1, 3) not in seen and seen[-1] == (3, 3)


def test_an_older_reader_refuses_a_copied_run_even_if_it_is_in_the_index(db, tmp_path, monkeypatch):
    run = write(db)
    with old_database(tmp_path / "old") as old:
        shutil.copytree(db.path / "runs" / run.id, old.path / "runs" / run.id)
        assert len(old.run(run.id)) == 1 and marker(old.path) == 1
    with contextlib.closing(sqlite3.connect(old.path / "index.sqlite")) as connection:
        assert connection.execute("select count(*) from rollbook_files_3 where run_id = ?", [run.id]).fetchone() == (2,)
    monkeypatch.setattr("rollbook.schema.layout.FORMAT", 2)
    monkeypatch.setattr(index, "FORMAT", 2)
    with pytest.raises(rollbook.Error, match="Upgrade rollbook"):
        rollbook.open(old.path).runs()
