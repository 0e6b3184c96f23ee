"""An import that fails halfway."""

import threading

import pytest

import rollbook
from rollbook.analysis.exchange import storing
from rollbook.schema.write.spill import Spill
from support import blocks_of, write


@pytest.mark.parametrize(
    ("owner", "step"), [(storing, "_final_observation"), (Spill, "add")], ids=["reading", "storing"]
)
@pytest.mark.parametrize(("raised", "seen"), [(OSError, rollbook.Error), (KeyboardInterrupt, KeyboardInterrupt)])
def test_a_failure_on_either_thread_leaves_no_run_and_no_thread(db, tmp_path, monkeypatch, owner, step, raised, seen):
    write(db, lengths=(2,) * 8)
    before = set(threading.enumerate())
    db.export(tmp_path / "steps.hdf5", format="d4rl")
    function, calls = getattr(owner, step), iter(range(99))

    def failing(*arguments):
        if next(calls) == 3:
            raise raised
        return function(*arguments)

    monkeypatch.setattr(owner, step, failing)
    with blocks_of(1), pytest.raises(seen):
        db.import_(tmp_path / "steps.hdf5")
    assert len(list(db.path.glob("runs/*"))) == 1
    assert set(threading.enumerate()) <= before
