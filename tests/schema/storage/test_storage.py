"""A database on disk: answers always reflect `runs/`, and damage is never read as data."""

import json
import os
import shutil
import subprocess
import sys
import warnings

import h5py
import numpy as np
import pytest

import rollbook
from support import Counter, assert_same, data_warnings, python, shards, write


def test_nothing_is_created_before_the_first_write(tmp_path):
    db = rollbook.open(tmp_path / "a" / "lab")
    for read in (db.runs, db.episodes, lambda: db.run("x"), lambda: db.sql("select 1")):
        with pytest.raises(rollbook.Error, match="no rollbook database at"):
            read()
    with pytest.raises(rollbook.Error, match="no rollbook database at"):
        rollbook.open(db.path, read_only=True)
    assert not list(tmp_path.iterdir())


def test_paths_that_are_no_database(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    for path, message in [
        (tmp_path, "holds other files"),
        (tmp_path / "notes.txt", "it is a file"),
        (tmp_path / "notes.txt" / "lab", "lies under one"),
        ("ftp://host/lab", "is a URL"),
    ]:
        with pytest.raises(rollbook.Error, match=message):
            rollbook.open(path)


@pytest.mark.skipif(not os.path.isdir("/proc"), reason="needs a folder that even root cannot write in")
def test_a_path_that_cannot_be_written_fails_before_any_step():
    with pytest.raises(rollbook.Error, match="cannot write to /proc/lab"):
        rollbook.open("/proc/lab").record(Counter(), lambda observation: pytest.fail("a step was taken"))


def test_a_newer_format_is_refused(db):
    write(db)
    (db.path / "rollbook.json").write_text('{"format": 4}')
    with pytest.raises(rollbook.Error, match=r"format 4.*Upgrade rollbook"):
        rollbook.open(db.path)


def test_read_only_writes_nothing_in_the_folder(db, user_cache):
    write(db)
    before = sorted(db.path.rglob("*"))
    with rollbook.open(db.path, read_only=True) as reader:
        assert reader.sql("select count(*) from steps").fetchall() == [(3,)]
        with pytest.raises(rollbook.Error, match="read_only"):
            reader.record(Counter(), "random")
    assert sorted(db.path.rglob("*")) == before and list(user_cache.glob("*/index.sqlite"))


def test_a_reader_sees_what_other_processes_add(db):
    write(db, lengths=(1, 1))
    before = db.sql("select count(*) from steps")
    script = "import rollbook; rollbook.open('lab').record('CartPole-v1', 'random', episodes=10, max_steps=2)"
    writers = [subprocess.Popen([sys.executable, "-c", script], cwd=db.path.parent) for _ in range(2)]
    assert [writer.wait() for writer in writers] == [0, 0]
    assert db.sql("select count(*) from steps").fetchall() == [(42,)]
    assert before.fetchall() == [(2,)]


def test_copying_run_folders_in_is_a_merge_and_shared_names_stay_apart(db, tmp_path):
    other = rollbook.open(tmp_path / "other")
    ids = [write(database, "ppo", lengths=(length,)).id for database, length in ((db, 2), (other, 5))]
    db.runs()
    shutil.copytree(other.path / "runs", db.path / "runs", dirs_exist_ok=True)
    names = [f"ppo@{run_id[:8]}" for run_id in ids]
    assert db.sql("select run, sum(reward) from steps group by run order by 2").fetchall() == [
        (names[0], 2),
        (names[1], 5),
    ]
    assert [db.run(key).name for key in (names[1], ids[0], ids[0][:8])] == [names[1], names[0], names[0]]
    with pytest.raises(rollbook.Error, match=names[0]):
        db.run("ppo")
    shutil.rmtree(db.path / "runs" / ids[1])
    assert [run.name for run in db.runs()] == ["ppo"]


def test_an_episode_present_twice_counts_once(db):
    run = write(db, lengths=(2, 3))
    shutil.copy(shards(db)[0], shards(db)[0].with_name("episodes-copy.h5"))
    assert len(run) == 2 and run.read("reward").sum() == 5
    assert db.sql("select count(*) from steps").fetchall() == [(5,)]


def test_a_damaged_shard_is_named_on_every_use_and_the_rest_is_readable(db):
    write(db, "hurt")
    [path] = shards(db)
    whole = path.read_bytes()
    write(db, "fine")
    path.write_bytes(whole[: len(whole) // 2])
    for _ in range(2):
        with data_warnings() as caught:
            assert db.sql("select run from episodes").fetchall() == [("fine",)]
        assert path.name in str(caught[0].message)
    path.write_bytes(whole)
    assert len(db.episodes()) == 2


def test_a_damaged_label_falls_back_to_the_recorded_name(db):
    run = write(db, "ppo")
    (db.path / "runs" / run.id / "run.json").write_text("{")
    with pytest.warns(rollbook.DataWarning, match="run.json is damaged"):
        assert len(db.run("ppo")) == 1


def test_flipped_bits_and_zeroed_blocks_never_give_wrong_values(db):
    rng = np.random.default_rng(0)
    columns = {"frame": rng.integers(4, size=(301, 20, 20, 3), dtype=np.uint8), "probs": rng.random((300, 4))}
    write(db, lengths=(300,), frame=lambda _: columns["frame"], probs=lambda _: columns["probs"])
    [path] = shards(db)
    whole = path.read_bytes()
    with h5py.File(path) as file:
        chunks = [file[name].id.get_chunk_info(0) for name in ("data/probs", "data/frame", "episodes", "offsets")]
    damaged = [whole[: c.byte_offset] + bytes(c.size) + whole[c.byte_offset + c.size :] for c in chunks]
    for position in [*rng.integers(len(whole), size=40), *rng.integers(4000, size=40)]:
        damaged.append(whole[:position] + bytes([whole[position] ^ 1 << position % 8]) + whole[position + 1 :])
    noticed = 0
    for content in damaged:
        path.write_bytes(content)
        with rollbook.open(db.path) as fresh, warnings.catch_warnings():
            warnings.simplefilter("ignore")
            try:
                episode = fresh.run("run")[0]
                assert episode.total_reward == 300
                assert_same({name: episode[name] for name in columns}, columns)
            except rollbook.Error:
                noticed += 1
    assert noticed > len(damaged) / 2


def test_shards_hold_no_variable_length_type_and_hdf5plugin_reads_the_frames(db):
    run = db.record(Counter(40), lambda _: rollbook.Decision(0, note="é"), frames=True, seed=0)
    with h5py.File(shards(db)[0]) as file:
        datasets = []
        file.visititems(lambda _, item: datasets.append(item) if isinstance(item, h5py.Dataset) else None)
        assert not any(dataset.dtype.hasobject or dataset.attrs for dataset in datasets)
        assert all(dataset.compression == "gzip" for dataset in datasets if dataset.name != "/data/frame")
        assert json.loads(file["description"][()].tobytes())["run"]["name"] == run.name
    script = "import hdf5plugin, h5py, sys; print(h5py.File(sys.argv[1])['data/frame'][:41, 0, 0, 0].tolist())"
    assert python("-c", script, shards(db)[0]).stdout.strip() == str([20 * t % 256 for t in range(41)])


def test_narrow_columns_that_compress_well_are_small_and_open_in_stock_h5py(db):
    steps = np.random.default_rng(0).integers(0, 4, 100_000)
    write(db, lengths=[len(steps)], observation=lambda n: np.zeros(n + 1, int), action=lambda _: steps)
    assert shards(db)[0].stat().st_size < steps.nbytes / 6
    script = "import h5py, sys; print(h5py.File(sys.argv[1])['data/action'][()].sum())"
    assert python("-c", script, shards(db)[0]).stdout == f"{steps.sum()}\n"


@pytest.mark.skipif(sys.platform == "win32", reason="needs a limit on file size")
@pytest.mark.parametrize("frames", [False, True])
def test_a_failed_write_is_a_message_and_leaves_earlier_runs_whole(db, frames):
    write(db)
    script = f"""
import resource, rollbook
resource.setrlimit(resource.RLIMIT_FSIZE, (30_000, 30_000))
try:
    rollbook.open('lab').record('CartPole-v1', 'random', episodes=200, name='big', frames={frames})
except rollbook.Error as error:
    print(error)
"""
    assert "cannot write to" in python("-c", script, cwd=db.path.parent).stdout
    assert len(db.run("run")) == 1 and not list(db.path.rglob("*.tmp"))
