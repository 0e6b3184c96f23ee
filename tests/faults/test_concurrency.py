"""Many processes in one database at once, and copies made meanwhile."""

import shutil

import pytest

import fault_jobs
import rollbook
from fault_jobs import PROCESSES
from support import contents


@pytest.mark.parametrize("compacting", [False, True])
def test_eight_writers_and_two_readers(db, tmp_path, full, compacting):
    each = 50 if full else 5
    start, stop, (ours, theirs) = PROCESSES.Barrier(10, timeout=240), PROCESSES.Event(), PROCESSES.Pipe()
    writers = [PROCESSES.Process(target=fault_jobs.write_part, args=(db.path, i, 8, 8 * each, start)) for i in range(8)]
    readers = [
        PROCESSES.Process(target=fault_jobs.keep_reading, args=(db.path, start, stop, first and compacting, theirs))
        for first in (True, False)
    ]
    for process in writers + readers:
        process.start()
    for process in writers:
        process.join()
    stop.set()
    for process in readers:
        process.join()
    assert [process.exitcode for process in writers + readers] == [0] * 10
    assert db.sql("select count(*), count(distinct run) from episodes").fetchall() == [(16 * each, 9)]
    fault_jobs.record(tmp_path / "alone", "shared", 8 * each)
    assert contents(rollbook.open(tmp_path / "alone")).items() <= contents(db).items() and db.verify() == []
    print(f"\n{16 * each} episodes, beside {ours.recv() + ours.recv()} queries")


def test_a_folder_copied_in_mid_recording_opens(db, tmp_path):
    process = PROCESSES.Process(target=fault_jobs.record, args=(db.path, "run", 60), kwargs={"frames": True})
    process.start()
    copies = []
    while process.is_alive():
        if len(list(db.path.glob("runs/*/*.h5"))) > 10 * len(copies):
            copies.append(tmp_path / f"copy{len(copies)}")
            try:
                shutil.copytree(db.path, copies[-1])
            except shutil.Error as vanished:
                assert all(source.endswith(".tmp") for source, *_ in vanished.args[0])
        process.join(0.002)
    whole = contents(db).items()
    assert len(whole) == 60 and copies
    for copy in copies:
        assert contents(rollbook.open(copy)).items() <= whole
    fault_jobs.record(copies[0], "run", 60, frames=True)
    assert contents(rollbook.open(copies[0])).items() == whole
