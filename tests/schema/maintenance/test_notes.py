"""Notes on episodes and steps."""

import random
import shutil
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime

import h5py
import pytest

import rollbook
from support import Counter, plain_reader, write


def notes(db):
    return [(one.index, note["step"], note["text"]) for run in db.runs() for one in run for note in one._notes()]


def files(db):
    return sorted(db.path.glob("runs/*/*"))


def test_the_latest_note_in_each_place_counts(db):
    run = write(db, lengths=[3, 3])
    for number, text, step in [(1, "a", 2), (1, "b", None), (0, "c", 0), (1, "it's\né", 2), (0, None, 0), (0, None, 1)]:
        db.note(run[number], text, step=step)
    assert notes(db) == notes(rollbook.open(db.path)) == [(1, None, "b"), (1, 2, "it's\né")]


def test_notes_are_a_table(db):
    write(db, "without")
    run = write(db, lengths=[2, 3], reward=lambda length: [10.0 * t for t in range(length)])
    assert db.sql("from notes").fetchall() == []
    db.note(run[1], "here", step=2)
    db.note(run[0], "whole")
    db.rename(run, "noted")
    rows = db.sql("select run_id, run, episode, step, text, created_at <= now() from notes").fetchall()
    assert rows == [(run.id, "noted", 0, None, "whole", True), (run.id, "noted", 1, 2, "here", True)]
    query = "select text, reward from notes join steps using (run_id, episode) where t = step"
    assert db.sql(query).fetchall() == [("here", 20)]
    assert db.sql("from notes", tables={"notes": {"mine": [1]}}).fetchall() == [(1,)]
    db.delete(run[1])
    assert db.sql("select text from notes").fetchall() == [("whole",)]


def test_a_note_replaces_one_from_a_clock_that_is_ahead(db, monkeypatch):
    class Ahead(datetime):
        @classmethod
        def now(cls, zone):
            return datetime(2999, 1, 1, tzinfo=UTC)

    episode = write(db, lengths=[9])[0]
    with monkeypatch.context() as patch:
        patch.setattr("rollbook.schema.maintenance.notes.datetime", Ahead)
        for step in (5, 3, None, 8, 0, 1, 7, 2, 4):  # The first eight end up in one file.
            db.note(episode, "z", step=step)
    for step in (None, 0, 1, 2, 3, 4, 5, 7, 8):
        db.note(episode, None if step else "a", step=step)
    assert notes(db) == [(0, None, "a"), (0, 0, "a")]


def test_many_notes_make_few_files(db, tmp_path):
    run, rng, expected = write(db, lengths=[30] * 3), random.Random(0), {}
    for count in range(150):
        place = rng.randrange(3), rng.randrange(30)
        expected[place] = None if rng.random() < 0.2 else f"note {999 - count}"
        db.note(run[place[0]], expected[place], step=place[1])
        assert len(list(db.path.glob("runs/*/notes-*"))) < 16
        if count == 40:
            shutil.copytree(db.path, tmp_path / "backup")
    shutil.copytree(tmp_path / "backup/runs", db.path / "runs", dirs_exist_ok=True)
    expected = {place: text for place, text in sorted(expected.items()) if text}
    assert notes(db) == [(*place, text) for place, text in expected.items()]
    assert plain_reader()["read_notes"](db.path / "runs" / run.id) == expected


def test_notes_survive_maintenance_and_removed_ones_stay_removed(db, tmp_path):
    run = write(db, lengths=[3, 3, 3])
    for episode in run:
        db.note(episode, "first")
    backup = rollbook.open(shutil.copytree(db.path, tmp_path / "backup"))
    backup.note(run[1], "from the backup", step=1)
    db.note(run[0], None)
    db.delete(run[2])
    db.rename(run, "other")
    db.compact()
    db.merge(backup)
    backup.merge(db)
    db.compact()
    compacted = files(db)
    db.merge(backup)
    db.compact()
    assert notes(db) == notes(backup) == [(1, None, "first"), (1, 1, "from the backup")]
    reader = plain_reader()
    assert reader["read_notes"](backup.path / "runs" / run.id) == {(1, None): "first", (1, 1): "from the backup"}
    assert files(db) == compacted and len(list(db.path.glob("runs/*/notes-*"))) == 1 and db.verify() == []
    db.delete(run)
    assert not list(db.path.glob("runs/*/notes-*"))


def test_notes_from_many_writers_beside_a_compaction(db):
    episode = write(db, lengths=[8])[0]

    def add(step):
        with rollbook.open(db.path) as own:
            own.note(episode, str(step), step=step)
            own.compact()

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(add, range(8)))
    assert notes(db) == [(0, step, str(step)) for step in range(8)]


def test_a_damaged_note_is_named_and_never_read(db):
    db.note(write(db)[0], "a finding")
    [path] = db.path.glob("runs/*/notes-*")
    with h5py.File(path) as file:
        chunk = file["description"].id.get_chunk_info(0)
    (content := bytearray(path.read_bytes()))[chunk.byte_offset + chunk.size // 2] ^= 1
    path.write_bytes(content)
    with pytest.warns(rollbook.DataWarning, match=path.name):
        assert notes(db) == []


def test_bad_notes_are_refused(db, tmp_path):
    run, elsewhere = db.record(Counter, "random", episodes=2), write(rollbook.open(tmp_path / "other"))
    deleted = run[1]
    db.delete(deleted)
    before = files(db)
    for episode, text, step, message in [
        (run, "x", None, "not an episode"),
        (run[0], 3, None, "a note is text"),
        (run[0], " ", None, "a note is text"),
        (run[0], "\ud800", None, "not text"),
        (run[0], "x", 3, "steps are 0 to 2"),
        (run[0], "x", -1, "whole number"),
        (deleted, "x", None, "is not in"),
        (elsewhere[0], "x", None, "is not in"),
    ]:
        with pytest.raises(rollbook.Error, match=message):
            db.note(episode, text, step=step)
    with pytest.raises(rollbook.Error, match="read_only"):
        rollbook.open(db.path, read_only=True).note(run[0], "x")
    assert files(db) == before
