"""The jobs into which the fault tests inject failures, and the processes that they run in."""

import errno
import faulthandler
import multiprocessing
import os
import resource
import shutil
import tempfile
import time
import warnings
from pathlib import Path

import numpy as np

import rollbook
from support import Counter, publishing_each_episode

EPISODES = 12

# Each child is forked from one process that has done the imports, and has no threads or open files.
PROCESSES = multiprocessing.get_context("forkserver")
PROCESSES.set_forkserver_preload(["numpy", "h5py", "gymnasium", "pytest", "sqlalchemy", "rollbook.recorder.record"])


class NoisyFrames(Counter):
    """Its frames are noise that follows from the episode's seed."""

    def __init__(self):
        super().__init__(lambda seed: 2 + seed % 5)

    def render(self):
        return self.np_random.integers(0, 256, (24, 24, 3), np.uint8)


def policy(observation, context):
    return rollbook.Decision(int(context.rng.integers(3)), value=context.rng.random())


def slow_policy(observation, context):
    time.sleep(0.05)  # Leaves the cores to the readers, so that their queries fall among the writes.
    return policy(observation, context)


def record(path, name="run", episodes=EPISODES, policy=policy, **options):
    with publishing_each_episode():
        rollbook.open(path).record(NoisyFrames, policy, episodes=episodes, seed=0, name=name, resume=True, **options)


def record_with_frames(path):
    record(path, frames=True)


def merge(path):
    rollbook.open(path).merge(path.parent / "source")


def compact(path):
    rollbook.open(path).compact()


def delete(path):
    db = rollbook.open(path)
    for number in (1, 4, 5, 9):
        db.delete([episode for episode in db.run("run") if episode.index == number])
    db.delete([run for run in db.runs() if run.name == "second"])


def make_source(path):
    """Two runs of many shards, with columns and frames that were added later."""
    record(path, frames=EPISODES // 2)
    record(path, "second", 3)
    with rollbook.open(path) as db:
        db.derive("run", policy, name="again")
        db.render(db.run("run")[-2:], NoisyFrames)


def prepare(job, folder):
    """The database as the job finds it."""
    shutil.rmtree(folder / "lab", ignore_errors=True)
    if job in (compact, delete):
        shutil.copytree(folder / "source", folder / "lab")
    else:
        record(folder / "lab", "earlier", 2)
    return folder / "lab"


def run_and_report(job, path, pipe):
    """Run a job, and tell the parent process when it begins and ends."""
    pipe.send("begun")
    job(path)
    pipe.send("done")


class _FileOnFullDisk:
    """A file on a disk that is full from some write on."""

    def __init__(self, file, calls_left):
        self._file, self._calls_left = file, calls_left

    def write(self, data):
        if next(self._calls_left, None) is None:
            self._file.write(memoryview(data)[: len(data) // 2])
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return self._file.write(data)

    def __getattr__(self, name):
        return getattr(self._file, name)

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self._file.close()


def run_with_failing_writes(job, path, how, amount, pipe):
    """Run a job that is allowed `amount` writes, syncs and renames, or `amount` bytes in any one file."""
    calls_left = iter(range(amount))

    def failing(call):
        def counted(*args):
            if next(calls_left, None) is None:
                raise OSError(errno.EIO, os.strerror(errno.EIO))
            return call(*args)

        return counted

    if how == "bytes":
        resource.setrlimit(resource.RLIMIT_FSIZE, (amount, amount))
    else:
        open_path, temporary_file = Path.open, tempfile.TemporaryFile
        Path.open = lambda self, mode="r", **options: (
            open_path(self, mode, **options)
            if "r" in mode
            else _FileOnFullDisk(open_path(self, mode, **options), calls_left)
        )
        tempfile.TemporaryFile = lambda **options: _FileOnFullDisk(temporary_file(**options), calls_left)
        os.fsync, os.replace = failing(os.fsync), failing(os.replace)
    try:
        job(path)
        pipe.send((None, amount - len(list(calls_left))))
    except rollbook.Error as error:
        pipe.send((str(error), amount))


def write_part(path, part, parts, episodes, start):
    faulthandler.dump_traceback_later(300, exit=True)  # A hang then fails the test, and shows where it is.
    start.wait()
    record(path, "shared", episodes, slow_policy, part=(part, parts))
    record(path, f"own {part}", episodes // parts, slow_policy)


def keep_reading(path, start, stop, compacting, pipe):
    """Queries until told to stop. Every answer must be consistent, and none smaller than the one before."""
    warnings.simplefilter("error", rollbook.DataWarning)
    warnings.filterwarnings("ignore", ".* is incomplete")
    db, counts = rollbook.open(path), [0]
    query = """select count(*), count(*) filter (length <> 2 + seed % 5 or n is distinct from length)
        from episodes left join (select run_id, episode, count(*) n from steps group by all) using (run_id, episode)"""
    faulthandler.dump_traceback_later(300, exit=True)  # A hang then fails the test, and shows where it is.
    start.wait()
    while not stop.is_set() or len(counts) < 3:
        if (path / "rollbook.json").exists():
            [(count, wrong)] = db.sql(query).fetchall()
            assert count >= counts[-1] and not wrong
            counts.append(count)
            for episode in db.episodes(order_by="random()", limit=3):
                assert episode["observation"].ravel().tolist() == list(range(len(episode) + 1))
            if compacting:
                db.compact()
    pipe.send(len(counts) - 1)
