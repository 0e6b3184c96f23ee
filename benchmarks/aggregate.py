"""`analysis.aggregate` against rliable: four metrics and their intervals, over 26 tasks.

rliable does not import beside pandas 3, so it runs in an environment of its own, made under out/ on first use.
"""

import json
import subprocess
import venv
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from rollbook import analysis

from .timing import Row, time_interleaved

TASKS = 26
RESAMPLES = 50_000
ENVIRONMENT = Path(__file__).parent.parent / "out" / "rliable"

# Times the call alone, without the imports.
RLIABLE_SCRIPT = """
import json, sys, time
import numpy as np
from rliable import library, metrics

scores, resamples = json.load(sys.stdin)
four = metrics.aggregate_mean, metrics.aggregate_median, metrics.aggregate_iqm, metrics.aggregate_optimality_gap
given = {"method": np.array(scores)}
np.random.seed(0)
start = time.perf_counter()
points, ends = library.get_interval_estimates(given, lambda x: np.array([f(x) for f in four]), reps=resamples)
print(json.dumps([time.perf_counter() - start, points["method"].tolist(), ends["method"].tolist()]))
"""


def measure(scale: float) -> Iterator[Row]:
    python = _rliable_python()
    for runs, target in ((5, 15.0), (10, 15.0), (100, None)):
        rng = np.random.default_rng(0)
        scores = rng.lognormal(-1, 1, TASKS) * rng.lognormal(0, 0.4, (runs, TASKS))
        yield _compare(python, scores, max(1000, round(RESAMPLES * scale)), target)


def _compare(python: Path, scores: NDArray[np.float64], resamples: int, target: float | None) -> Row:
    """Scores are [runs, tasks]."""
    table = pa.table({"task": np.indices(scores.shape)[1].ravel(), "score": scores.ravel()})
    results: dict[str, Any] = {}

    def ours() -> None:
        results["ours"] = analysis.aggregate(
            table, "score", by=None, task="task", resamples=resamples, interval="percentile"
        )

    def theirs() -> float:
        given = json.dumps([scores.tolist(), resamples])
        process = subprocess.run(
            [python, "-c", RLIABLE_SCRIPT], input=given, stdout=subprocess.PIPE, text=True, check=True
        )
        seconds, results["points"], results["ends"] = json.loads(process.stdout)
        return float(seconds)

    ours()  # Warm up, so that rollbook's imports are not timed either.
    timings = time_interleaved({"rliable": theirs, "rollbook": ours}, rounds=3)
    # A ratio means nothing unless the two give the same answer.
    estimate, low, high = (results["ours"][name].to_numpy() for name in ("estimate", "low", "high"))
    np.testing.assert_allclose(estimate, results["points"], rtol=1e-12)
    difference = float((abs(np.array([low, high]) - results["ends"]) / (high - low)).max())
    if difference > 5 / resamples**0.5:
        raise AssertionError(f"the ends of the two intervals are {difference:.1%} of their width apart")
    return Row(
        f"aggregate, {len(scores)} runs of {TASKS} tasks, {resamples:,} resamples: speed against rliable",
        timings.ratio("rliable", "rollbook"),
        target if resamples >= RESAMPLES else None,  # With fewer, reading the table is most of the time.
        detail=f"{timings.median('rollbook'):.3f} s against {timings.median('rliable'):.1f} s; "
        f"the intervals' ends agree within {difference:.1%} of their width",
    )


def _rliable_python() -> Path:
    python, ready = ENVIRONMENT / "bin" / "python", ENVIRONMENT / "ready"
    if not ready.exists():
        venv.create(ENVIRONMENT, with_pip=True, symlinks=True)
        subprocess.run([python, "-m", "pip", "install", "--quiet", "rliable==1.2.0", "pandas<3"], check=True)
        ready.touch()
    return python
