"""How often the intervals of `aggregate` hold the truth. docs/analysis.md quotes the shares."""

import numpy as np
import pytest

from rollbook import analysis
from support import ROOT

TRIALS = 300
SCALES = np.geomspace(0.2, 2, 7)


def scores(rng, runs):
    return SCALES * rng.lognormal(0, 0.4, (runs, len(SCALES)))


@pytest.mark.parametrize(
    ("runs", "least", "most"), [(3, 0.7, 0.92), (5, 0.8, 0.95), (10, 0.87, 0.97), (30, 0.92, 0.98)]
)
def test_coverage(runs, least, most):
    rng = np.random.default_rng(runs)
    pooled, means = np.sort(scores(rng, 400_000), axis=None), SCALES * np.exp(0.4**2 / 2)
    truth = [means.mean(), np.median(means), np.split(pooled, 4)[1:3], 1 - pooled.clip(max=1).mean()]
    truth = np.array([np.mean(value) for value in truth])
    held = np.zeros(4)
    for trial in range(TRIALS):
        table = {"task": np.tile(np.arange(len(SCALES)), runs), "score": scores(rng, runs).ravel()}
        found = analysis.aggregate(table, "score", by=None, task="task", resamples=1000, seed=trial)
        held += (found["low"].to_numpy() <= truth) & (truth <= found["high"].to_numpy())
    shares = held / TRIALS
    assert ((least <= shares) & (shares <= most)).all(), shares
    row = f"| {runs} | {' | '.join(f'{share:.0%}' for share in shares)} |"
    assert row in (ROOT / "docs/analysis.md").read_text(encoding="utf-8"), row
