"""SQL on more steps than this machine's memory holds. It needs more free disk than that."""

import os
from collections.abc import Iterator

import rollbook

from . import queries
from .folders import size_of, temporary_folder
from .timing import Row, peak_megabytes

EPISODES = 2000
# Each column is read, so that the query cannot pass by leaving most of the data on disk.
QUERY = """
import math, sys, rollbook
db = rollbook.open(sys.argv[1])
averages = "avg(observation[1]), avg(next_observation[4]), avg(entropy_of(probs)), avg(value), avg(action)"
found = db.sql(f"select run, count(*), sum(reward), {averages} from steps group by run order by run").fetchall()
known = db.sql("select run, sum(length), sum(total_reward) from episodes group by run order by run").fetchall()
assert all(a[:2] == b[:2] and math.isclose(a[2], b[2]) for a, b in zip(found, known, strict=True))
"""


def measure(scale: float) -> Iterator[Row]:
    memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    with temporary_folder() as folder:
        with rollbook.open(folder / "one") as db:
            queries.write_runs(db, 1, EPISODES)
        runs = int(1.1 * scale * memory / size_of(db.path / "runs")) + 1
        with rollbook.open(folder / "all") as db:
            queries.write_runs(db, runs, EPISODES)
        stored = size_of(db.path / "runs") / 2**20
        peak = peak_megabytes(QUERY, db.path)
        detail = f"{runs * EPISODES * queries.LENGTH:,} steps: {stored:,.0f} MB stored, {peak:,.0f} MB at the peak"
        yield Row(
            f"SQL beyond {memory / 2**20:,.0f} MB of memory: bytes stored against peak memory",
            stored / peak,
            detail=detail,
        )
