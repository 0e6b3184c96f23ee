"""verify, merge, compact, delete, rename and tag."""

import os
import shutil

import h5py
import numpy as np
import pytest

import rollbook
from rollbook.schema.storage.disk import DiskStore
from rollbook.schema.storage.folder import DatabaseFolder
from support import Counter, assert_same, assert_same_runs, contents, python, shards, write


def many_shards(db, name="run", episodes=4, **options):
    """A shard for each episode, and columns and frames that were added later."""

    def twice(observation):
        return rollbook.Decision(0, value=2 * observation[0])

    for count in range(1, episodes + 1):
        run = db.record(Counter, "random", episodes=count, seed=0, name=name, resume=True, **options)
        db.derive(run, twice, name="twice")
    db.render(run[:2], Counter)
    return run


def files(db):
    return {path: path.read_bytes() for path in db.path.glob("runs/*/*")}


def test_merge_keeps_both_runs_changes_no_source_and_is_repeatable(db, tmp_path):
    other = rollbook.open(tmp_path / "other")
    db.record(Counter, "random", episodes=2, seed=0, name="same", frames=True)
    other.record(Counter, "random", episodes=2, seed=2, name="same", frames=True)
    source = files(other)
    db.merge(other)
    merged = files(db)
    db.merge(other.path)
    assert (files(other), files(db)) == (source, merged)
    assert [episode["frame"][0, 0, 0, 0] for run in db.runs() for episode in run] == [0, 100, 200, 44]
    assert db.sql("select count(distinct run) from episodes").fetchall() == [(2,)]


def test_merging_a_compacted_copy_adds_nothing_and_a_longer_one_adds_the_rest(db, tmp_path):
    many_shards(db)
    other = rollbook.open(shutil.copytree(db.path, tmp_path / "other"))
    other.compact()
    before = files(db)
    db.merge(other)
    assert files(db) == before
    other.record(Counter, "random", episodes=6, name="run", resume=True)
    db.merge(other)
    assert contents(db) == contents(other) and len(db.run("run")) == 6


def test_compact_changes_no_value_and_keeps_added_columns(db):
    run = many_shards(db)
    before, held = contents(db), run[1]
    db.compact()
    assert sorted(path.name.split("-")[0] for path in db.path.glob("runs/*/*.h5")) == [
        *("derived", "episodes", "frames", "run")
    ]
    assert contents(db) == before and run.complete and db.verify() == []
    assert held["derived.twice.value"].tolist() == [0, 2, 4] and held["frame"][:, 0, 0, 0].tolist()[0] == 100
    assert db.sql("select sum(derived.twice.value) from steps").fetchall() == [(24,)]
    compacted = files(db)
    db.compact()
    assert files(db) == compacted


def test_an_episode_follows_a_compaction_by_another_process(db):
    held, doomed = many_shards(db)[:2]
    with rollbook.open(db.path) as other:
        other.delete(other.run("run")[1])
        other.compact()
    assert held["observation"].ravel().tolist() == [0, 1, 2, 3] and held.reset_info == {}
    with pytest.raises(rollbook.Error, match=r"episode 1 .* has been deleted"):
        doomed["observation"]


def test_deleted_episodes_stay_deleted_and_compact_frees_their_space(db, tmp_path):
    noise = np.random.default_rng(0).integers(0, 256, (4, 200, 200, 3), np.uint8)
    run = write(db, lengths=[3, 3, 3], frame=lambda _: noise)
    backup = shutil.copytree(db.path, tmp_path / "backup")
    db.delete(db.episodes("episode <> 1"))
    db.merge(backup)
    db.compact()
    assert sum(path.stat().st_size for path in shards(db)) < 1.5 * noise.nbytes
    shutil.copytree(backup / "runs", db.path / "runs", dirs_exist_ok=True)
    assert [episode.index for episode in run] == [1] and run.complete
    assert_same(run[1]["frame"], noise)
    assert db.sql("select distinct episode from steps").fetchall() == [(1,)]


def test_a_deleted_run_frees_its_name_and_the_deletion_is_merged(db, tmp_path):
    run, kept = many_shards(db), write(db, "kept")
    backup = rollbook.open(shutil.copytree(db.path, tmp_path / "backup"))
    db.delete("run")
    db.merge(backup)
    backup.merge(db)
    assert db.runs() == backup.runs() == [kept] and len(shards(db)) == len(shards(backup)) == 1
    with pytest.raises(rollbook.Error, match="no longer"):
        len(run)
    assert len(write(db, "run", [1, 1])) == 2 and db.verify() == []


def test_delete_checks_everything_first(db):
    run = write(db)
    for wrong in ([run, "rnu"], [run, 7]):
        with pytest.raises(rollbook.Error):
            db.delete(wrong)
    assert len(run) == 1


def test_rename_and_tag_show_everywhere_and_survive_compaction(db):
    run, taken = many_shards(db, tags={"lr": 0.1, "draft": True}), write(db, "taken")
    db.sql("from steps").fetchall()
    db.rename("run", "it's new")
    db.tag(run, lr=0.2, draft=None, note="é")
    db.compact()
    with pytest.raises(rollbook.Error, match="already exists"):
        db.rename(taken, "it's new")
    for view in (db, rollbook.open(db.path)):
        assert view.run("it's new").tags == {"lr": 0.2, "note": "é"}
        assert view.sql("select distinct run from steps order by 1").fetchall() == [("it's new",), ("taken",)]
        assert view.run("it's new")[0]["derived.twice.value"].tolist() == [0, 2, 4]
    assert len(write(db, "run")) == 1


def test_verify_finds_damage_that_the_index_hides_and_merge_and_compact_skip_it(db, tmp_path):
    noise = np.random.default_rng(0).integers(0, 256, (4, 200, 200, 3), np.uint8)
    write(db, "harmed", frame=lambda _: noise)
    [shard] = shards(db)
    whole = many_shards(db)
    assert db.verify() == []
    data, found = bytearray(shard.read_bytes()), shard.stat()
    data[len(data) // 2] ^= 1
    shard.write_bytes(data)
    os.utime(shard, ns=(found.st_atime_ns, found.st_mtime_ns))
    [problem] = db.verify()
    assert shard.name in problem
    other = rollbook.open(tmp_path / "other")
    with pytest.raises(rollbook.Error, match=shard.name):
        other.merge(db)
    assert_same_runs(other.run("run"), whole)


def test_of_two_different_versions_one_counts_and_verify_names_the_other(db, tmp_path):
    other = rollbook.open(tmp_path / "other")
    for place, action in ((db, 0), (other, 1)):
        place.record(Counter, lambda _, action=action: action, seed=0, name="run", part=(0, 1))
    with pytest.warns(rollbook.DataWarning, match="other versions of episode 0"):
        db.merge(other)
        other.merge(db)
    assert contents(db) == contents(other) and len(db.run("run")) == 1
    [problem] = db.verify()
    assert "second, different version of episode 0" in problem
    db.compact()
    assert db.verify() == [] and contents(db) == contents(other)


def test_leftovers_are_cleared_without_harming_a_live_writer(db):
    with db.writer("live") as writer:
        folder = db.path / "runs" / writer.run.id
        (folder / ".0123456789ab.tmp").write_bytes(b"half a shard")

        def compacting_midway(file):
            file.write(b"{}")
            db.compact()
            assert [path.name for path in folder.glob(".*")] == [os.path.basename(file.name)]

        db._folder.store.put(f"runs/{writer.run.id}/notes.json", compacting_midway)
        writer.add_episode([0, 1], [0], [1.0], terminated=True, truncated=False)
    assert len(db.run("live")) == 1 and (folder / "notes.json").read_text() == "{}"


def test_a_read_only_database_refuses_every_change(db, tmp_path):
    write(db)
    write(rollbook.open(tmp_path / "other"))
    reader, before = rollbook.open(db.path, read_only=True), files(db)
    changes = {"compact": (), "delete": ["run"], "rename": ["run", "x"], "tag": ["run"], "merge": [tmp_path / "other"]}
    for method, arguments in changes.items():
        with pytest.raises(rollbook.Error, match="read_only"):
            getattr(reader, method)(*arguments)
    assert files(db) == before


def test_derived_columns_of_two_policies_are_never_mixed(db, tmp_path):
    def one(observation):
        return rollbook.Decision(0, value=1)

    def two(observation):
        return rollbook.Decision(0, value=2)

    def values(database):
        return database.sql("select distinct episode, derived.d.value from steps order by 1").fetchall()

    db.record(Counter, "random", episodes=2, seed=0, name="r")
    other = rollbook.open(shutil.copytree(db.path, tmp_path / "other"))
    other.record(Counter, "random", episodes=3, name="r", resume=True)
    db.derive("r", two, name="d"), other.derive("r", one, name="d")
    with pytest.raises(rollbook.Error, match=r"derived\.d from another policy"):
        db.merge(other)
    assert values(db) == [(0, 2), (1, 2), (2, None)] and db.verify() == []

    shutil.copytree(db.path / "runs", other.path / "runs", dirs_exist_ok=True)  # As rsync would.
    with pytest.warns(rollbook.DataWarning, match=r"derived\.d from another policy"):
        assert values(other) == [(0, 1), (1, 1), (2, 1)]
    [problem] = other.verify()
    before = files(other)
    with pytest.raises(rollbook.Error, match="another policy"):
        other.compact()
    assert files(other) == before
    os.remove(problem.partition(" holds ")[0])
    assert other.verify() == []


@pytest.mark.parametrize("runs", [None, [], ["a", "b"]])
def test_tag_and_rename_take_one_run(db, runs):
    write(db, "a"), write(db, "b")
    for change in (lambda: db.tag(runs, lr=1), lambda: db.rename(runs, "c")):
        with pytest.raises(rollbook.Error, match="a run is named by text"):
            change()
    assert [(run.name, run.tags) for run in db.runs()] == [("a", {}), ("b", {})]


def test_a_shard_that_is_compacted_away_while_it_opens_is_not_called_damaged(db, monkeypatch):
    for count in (1, 2):
        db.record(Counter, "random", episodes=count, seed=0, name="run", resume=True)
    db.close()
    (db.path / "index.sqlite").unlink()
    opened = h5py.File

    def opening(path, *args, **kwargs):
        if "episodes-" not in str(path):
            return opened(path, *args, **kwargs)
        monkeypatch.setattr(h5py, "File", opened)
        python("-m", "rollbook", "compact", db.path)
        raise OSError("Unable to synchronously open file (can't retrieve stat info for file)")

    monkeypatch.setattr(h5py, "File", opening)
    assert len(db.run("run")) == 2 and h5py.File is opened


def test_a_source_that_is_compacted_during_a_merge_is_merged_whole(db, tmp_path, monkeypatch):
    source = rollbook.open(tmp_path / "source")
    for count in (1, 2):
        source.record(Counter, "random", episodes=count, seed=0, name="run", resume=True)
    copy_out = DiskStore.copy_out

    def compacting_first(store, name, file):
        if "episodes-" in name:
            source.compact()
        copy_out(store, name, file)

    monkeypatch.setattr(DiskStore, "copy_out", compacting_first)
    db.merge(source)
    assert db.run("run").read("reward").tolist() == [1] * 6 and len(shards(db)) == 1


def test_a_second_merge_opens_only_the_new_files(db, tmp_path, monkeypatch):
    for name in "abc":
        write(db, name)
    (backup := rollbook.open(tmp_path / "backup")).merge(db)
    new, opened, open_file = write(db, "d"), [], h5py.File
    monkeypatch.setattr(h5py, "File", lambda path, *args, **kw: opened.append(path) or open_file(path, *args, **kw))
    backup.merge(db)
    assert {path.parent.name for path in opened} == {new.id} and contents(backup) == contents(db)


def test_deleting_many_runs_reads_each_name_a_few_times(db, monkeypatch):
    runs = [write(db, str(number)) for number in range(12)]
    label, reads = DatabaseFolder.label, []
    monkeypatch.setattr(DatabaseFolder, "label", lambda self, run_id: reads.append(run_id) or label(self, run_id))
    db.delete(runs)
    assert reads.count(runs[0].id) < 8 and db.runs() == [] and len(list(db.path.glob("runs/*/*"))) == 12
