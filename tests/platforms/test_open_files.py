"""Upkeep while a database's files are open. Windows is strict about that, and `make windows` runs these there."""

import contextlib
import shutil
import sys

import pytest

import rollbook
from rollbook.schema.errors import FileInUse
from rollbook.schema.storage.disk import DiskStore
from support import Counter, contents, shards


def record(db, name="run", episodes=3):
    """A shard for each episode. Episode i has i + 1 steps."""
    for count in range(1, episodes + 1):
        run = db.record(
            lambda: Counter(lambda seed: seed + 1), "random", episodes=count, seed=0, name=name, resume=True
        )
    return run


def steps(db):
    return db.sql("select run, episode, count(*) from steps group by all order by all").fetchall()


@pytest.fixture
def held(monkeypatch):
    """Holds a file as a program does that knows nothing of rollbook. Only on Windows does that need no help."""

    @contextlib.contextmanager
    def holding(path):
        remove = DiskStore.remove

        def refusing(store, name):
            if store.locate(name) == path:
                raise FileInUse(path)
            remove(store, name)

        with path.open("rb"), monkeypatch.context() as patch:
            if sys.platform != "win32":
                patch.setattr(DiskStore, "remove", refusing)
            yield

    return holding


@pytest.mark.parametrize("position", [0, 2])
def test_compact_names_a_file_that_it_cannot_remove_and_every_episode_still_counts_once(db, held, position):
    db.delete(record(db)[1])
    stuck = shards(db)[position]
    other, before = record(db, "other"), contents(db)
    with held(stuck), pytest.raises(rollbook.Error, match=rf"{stuck.name} is open in another program"):
        db.compact()
    assert stuck.exists() and len(list((db.path / "runs" / other.id).glob("episodes-*"))) == 1
    assert contents(db) == before and db.verify() == []
    assert steps(db) == [("other", 0, 1), ("other", 1, 2), ("other", 2, 3), ("run", 0, 1), ("run", 2, 3)]
    db.compact()
    assert contents(db) == before and len(shards(db)) == 2


def test_a_failed_run_that_cannot_be_removed_is_named(db, monkeypatch):
    def refusing(store, name):
        raise FileInUse(store.locate(name))

    monkeypatch.setattr(DiskStore, "remove", refusing)
    with pytest.warns(rollbook.DataWarning, match="part of the failed run remains"), pytest.raises(ZeroDivisionError):
        db.record(Counter, lambda observation: 1 / 0, name="run")
    monkeypatch.undo()
    db.delete("run")
    assert db.runs() == []


def test_a_run_is_deleted_even_if_a_file_of_it_cannot_be_removed(db, held, tmp_path):
    record(db)
    stuck = shards(db)[0]
    record(db, "other", 1)
    with held(stuck), pytest.warns(rollbook.DataWarning, match=rf"'run' is deleted, but .*{stuck.name} is open"):
        db.delete(["run", "other"])
    assert stuck.exists() and db.runs() == [] and db.verify() == []
    with rollbook.open(tmp_path / "backup") as backup:
        backup.merge(db)
        assert backup.runs() == [] and shards(backup) == []
    record(db, episodes=1)
    db.compact()
    assert steps(db) == [("run", 0, 1)] and len(shards(db)) == 1


def test_a_database_can_be_copied_in_mid_recording_and_moved_once_it_is_closed(db, tmp_path):
    record(db)
    with db.writer("live") as writer:
        writer.add_episode(range(100_001), [0] * 100_000, [1.0] * 100_000, terminated=True, truncated=False)
        shutil.copytree(db.path, tmp_path / "copy")
    before = steps(db)
    assert db.run("run")[2]["reward"].sum() == 3
    db.close()
    with rollbook.open(db.path.rename(tmp_path / "moved")) as moved, rollbook.open(tmp_path / "copy") as copy:
        assert steps(moved) == before and len(copy.run("run")) == 3
