"""Imports buffers that the real d3rlpy dumps. `make simulators` installs it."""

import numpy as np
import pytest

from support import assert_same

d3rlpy = pytest.importorskip("d3rlpy")


@pytest.mark.parametrize("as_tuple", [False, True])
def test_a_dumped_buffer(db, tmp_path, as_tuple):
    rng = np.random.default_rng(0)
    states, images = rng.random((36, 4), np.float32), rng.integers(0, 256, (36, 3, 24, 24), np.uint8)
    ends = np.arange(36) % 3 == 2
    terminals = ends & (np.arange(36) % 2 == 0)
    observations = [states, images] if as_tuple else states
    buffer = d3rlpy.dataset.MDPDataset(
        observations, rng.integers(0, 3, 36), rng.random(36), terminals, ends & ~terminals
    )
    with (tmp_path / "buffer.h5").open("w+b") as file:
        buffer.dump(file)
    run = db.import_(tmp_path / "buffer.h5")
    assert len(run) == 12
    for got, want in zip(run, buffer.episodes, strict=True):
        assert (got.terminated, got.truncated) == (want.terminated, not want.terminated)
        assert got.total_reward == pytest.approx(want.compute_return())
        assert_same(got["action"], want.actions)
        assert_same(got.read("observation", 0, 3), tuple(want.observations) if as_tuple else want.observations)
