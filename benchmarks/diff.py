"""`diff` of two runs, against reading the columns that it compares."""

from collections.abc import Iterator

import rollbook
from rollbook import analysis

from .folders import temporary_folder
from .timing import Row, time_interleaved


def measure(scale: float) -> Iterator[Row]:
    episodes = max(2, round(10_000 * scale))
    with temporary_folder() as folder, rollbook.open(folder / "lab") as db:
        # The two rules agree for most steps, so that most of each episode has to be compared.
        runs = [
            db.record("CartPole-v1", lambda state, at=at: int(state[2] > at), episodes=episodes, seed=0, progress=False)
            for at in (0, 0.001)
        ]
        timings = time_interleaved(
            {
                "diff": lambda: analysis.diff(*runs),
                "read": lambda: [run.read(column) for run in runs for column in ("observation", "action")],
            },
            11,
        )
    detail = f"{1000 * timings.median('diff'):.0f} against {1000 * timings.median('read'):.0f} ms"
    work = f"diff of two runs of {episodes:,} episodes: time against reading their observations and actions"
    yield Row(work, timings.ratio("diff", "read"), 3, True, detail)
