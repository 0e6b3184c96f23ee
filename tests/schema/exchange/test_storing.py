"""The thread that reads a dataset ahead of its storing."""

import contextlib
import threading
import weakref

import numpy as np
import pytest

import rollbook
from rollbook.schema.exchange import storing
from rollbook.schema.exchange.source import SourceEpisode, Span
from support import write


def blocks_of(number, observations):
    length = observations.shape[0]
    return storing._blocks(number, SourceEpisode(length, observations, np.zeros(length), None), None)


def test_the_limit_holds_when_large_episodes_follow_small_ones(monkeypatch):
    monkeypatch.setattr(storing, "_HANDOVER_BYTES", 1)
    monkeypatch.setattr(storing, "_READ_AHEAD_BYTES", 100_000)
    read, second_is_read = [], threading.Event()

    def blocks():
        for number in range(20):
            read.append(number)
            if number == 1:
                second_is_read.set()
            yield from blocks_of(number, np.zeros((1, 200_000 if number else 1), np.uint8))

    with contextlib.closing(storing._read_ahead(blocks())) as ready:
        assert next(ready).number == 0
        second_is_read.wait()
        for block in ready:
            assert read[-1] <= block.number + 1
    assert block.number == 19


def test_a_block_that_waits_does_not_keep_its_source():
    source = Span(np.zeros((3, 2)), 0, 3)
    [block], reference = blocks_of(0, source), weakref.ref(source)
    del source
    assert reference() is None and block.observations.shape == (3, 2)


@pytest.mark.parametrize("step", ["_final_observation", "_extend"], ids=["reading", "storing"])
@pytest.mark.parametrize(("raised", "seen"), [(OSError, rollbook.Error), (KeyboardInterrupt, KeyboardInterrupt)])
def test_a_failure_on_either_thread_leaves_no_run_and_no_thread(db, tmp_path, monkeypatch, step, raised, seen):
    write(db, lengths=(2,) * 8)
    db.export(tmp_path / "steps.hdf5", format="d4rl")
    function, calls = getattr(storing, step), iter(range(8))

    def failing(*arguments):
        if next(calls) == 3:
            raise raised
        return function(*arguments)

    monkeypatch.setattr(storing, step, failing)
    monkeypatch.setattr(storing, "_HANDOVER_BYTES", 1)
    monkeypatch.setattr(storing, "_READ_AHEAD_BYTES", 1)
    with pytest.raises(seen):
        db.import_(tmp_path / "steps.hdf5")
    assert len(list(db.path.glob("runs/*"))) == 1
    assert not any(thread.name.startswith("rollbook-import") for thread in threading.enumerate())
