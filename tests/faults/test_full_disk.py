"""Deleting a run on a file system that is really full."""

import errno
import itertools
import os
import shutil
import subprocess
import sys

import numpy as np
import psutil
import pytest

import rollbook
from support import Counter, contents, python, write

NOISE = np.random.default_rng(0).integers(0, 256, (4, 200, 200, 3), np.uint8)


@pytest.fixture
def disk(tmp_path):
    """An empty file system with room for 4 MB and 200 files."""
    (path := tmp_path / "disk").mkdir()
    if sys.platform != "linux":
        pytest.skip("needs Linux, to mount a small tmpfs")
    mount = subprocess.run(["mount", "-t", "tmpfs", "-o", "size=4m,nr_inodes=200", "tmpfs", path], capture_output=True)
    if mount.returncode:
        pytest.skip(f"cannot mount a small tmpfs, which takes root: {mount.stderr.decode().strip()}")
    yield path
    subprocess.run(["umount", "--lazy", path], check=True)


def fill(disk, what="bytes"):
    with pytest.raises(OSError, match="No space left"):
        for number in itertools.count(len(os.listdir(disk))):
            with open(disk / f"filler{number}", "ab", buffering=0) as file:
                while what == "bytes":
                    file.write(bytes(1 << 16))


def copy_runs(source, target):
    shutil.copytree(source / "runs", target / "runs", dirs_exist_ok=True)


@pytest.mark.parametrize("full_of", ["bytes", "files"])
@pytest.mark.parametrize("index", ["none", "stale", "queried"])
def test_rm_frees_the_space_and_the_run_stays_deleted(disk, tmp_path, full_of, index):
    with rollbook.open(disk / "lab") as db:
        write(db, "kept")
        if index == "stale":
            db.runs()
        write(db, "large", lengths=[3] * 4, frame=lambda _: NOISE)
        if index == "queried":
            db.sql("from steps").fetchall()
    if index == "none":
        (db.path / "index.sqlite").unlink(missing_ok=True)
    copy_runs(db.path, tmp_path / "backup")
    fill(disk, full_of)
    free = shutil.disk_usage(disk).free
    done = python("-m", "rollbook", "rm", db.path, "large", "--yes")
    assert done.stdout.endswith("Deleted.\n") and not done.stderr
    assert shutil.disk_usage(disk).free - free > 3.9 * NOISE.nbytes
    for filler in disk.glob("filler*"):
        filler.unlink()
    with rollbook.open(db.path) as db:
        db.merge(tmp_path / "backup")
        copy_runs(tmp_path / "backup", db.path)
        assert db.sql("select run, count(*) from steps group by run").fetchall() == [("kept", 3)] and db.verify() == []


def test_an_open_database_deletes_runs_that_it_has_read_and_one_with_no_episodes(disk):
    with rollbook.open(disk / "lab") as db:
        large, _, other = write(db, "large", frame=lambda _: NOISE), write(db, "empty", []), write(db, "other", [1, 2])
        assert len(large[0]["frame"]) == 4
        for shard in (db.path / "runs" / db.run("empty").id).glob("episodes-*"):
            shard.unlink()
        fill(disk)
        db.delete("empty")
        fill(disk)
        db.delete([other[0], large])
        assert shutil.disk_usage(disk).free > 0.9 * NOISE.nbytes and list(contents(db)) == [("other", 1)]
        assert len(list(db.path.glob("runs/*/deletion-*"))) == 3


@pytest.mark.parametrize("holder", ["query", "traceback"])
def test_a_closed_database_holds_no_file_open(db, holder):
    """A removed file would go on taking up space."""
    run = write(db, frame=lambda _: NOISE)
    if holder == "query":
        (held := db.sql("from steps")).fetchall()
    else:
        with pytest.raises(rollbook.Error) as held:
            run.read("absent")
    db.close()
    assert held is not None and not [file for file in psutil.Process().open_files() if str(db.path) in file.path]


class Killed(BaseException):
    pass


def test_a_kill_at_any_point_leaves_a_run_that_is_whole_or_incomplete(disk, tmp_path, monkeypatch):
    """Another program takes whatever is freed, so every file has to go. The run was resumed for more episodes."""
    with rollbook.open(tmp_path / "source") as source:
        for count in (2, 3, 6):
            run = source.record(Counter, "random", episodes=count, seed=0, name="run", resume=True)
        source.derive(run, lambda observation: 1, name="one")
        source.delete(run[4])
        before = contents(source)
    unlink, seen = os.unlink, set()

    def unlink_or_die(path, **options):
        unlink(path, **options)
        if "runs" in str(path) and not str(path).endswith(".tmp"):
            fill(disk)
            if not next(removals_left):
                raise Killed

    for removals in range(len(list(source.path.glob("runs/*/*")))):
        for entry in disk.iterdir():
            shutil.rmtree(entry) if entry.is_dir() else entry.unlink()
        copy_runs(source.path, disk / "lab")
        shutil.copy(source.path / "rollbook.json", disk / "lab")
        fill(disk)
        removals_left = itertools.count(removals, -1)
        with monkeypatch.context() as patch, rollbook.open(disk / "lab") as db, pytest.raises(Killed):
            patch.setattr(os, "unlink", unlink_or_die)
            db.delete("run")
        with rollbook.open(disk / "lab") as db:
            found = contents(db)
            seen.add(len(found))
            assert found.items() <= before.items() and (found == before or not any(run.complete for run in db.runs()))
            for filler in disk.glob("filler*"):
                filler.unlink()
            db.delete(db.runs())
            assert len(write(db, "run")) == 1
    assert len(seen) > 2


def test_if_the_marker_never_fits_the_error_says_what_is_left(db, monkeypatch):
    """As for a user who is far over a quota."""
    write(db, "run"), write(db, "kept")

    def over_quota(descriptor):
        raise OSError(errno.EDQUOT, os.strerror(errno.EDQUOT))

    with monkeypatch.context() as patch, pytest.raises(rollbook.Error, match="is removed, but there is still no room"):
        patch.setattr(os, "fsync", over_quota)
        db.delete("run")
    assert [run.name for run in db.runs()] == ["kept"] and len(write(db, "run")) == 1


def test_another_failure_to_write_the_marker_removes_nothing(db, monkeypatch):
    run = write(db)

    def broken(descriptor):
        raise OSError(errno.EIO, os.strerror(errno.EIO))

    with monkeypatch.context() as patch, pytest.raises(rollbook.Error, match="cannot write to"):
        patch.setattr(os, "fsync", broken)
        db.delete("run")
    assert len(run) == 1 and run.complete
