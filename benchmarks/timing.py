"""How rivals are timed, and what a benchmark reports."""

import gc
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Mapping
from typing import NamedTuple

ROUNDS = 5


class Row(NamedTuple):
    """A ratio and its target. With `at_most`, smaller is better."""

    work: str
    ratio: float
    target: float | None = None
    at_most: bool = False
    detail: str = ""


class Timings(dict[str, list[float]]):
    """Seconds by rival, one for each round."""

    def ratio(self, above: str, below: str) -> float:
        """The median over rounds of one rival's time divided by another's."""
        return statistics.median(a / b for a, b in zip(self[above], self[below], strict=True))

    def median(self, name: str) -> float:
        return statistics.median(self[name])


def in_turns(rivals: Mapping[str, Callable[[], float | None]], rounds: int = ROUNDS) -> Timings:
    """Time each rival once a round, because a machine's speed can swing twofold within minutes.

    A rival that returns a float has timed itself, and that is its seconds for a unit of work common to all.
    """
    timings = Timings({name: [] for name in rivals})
    for _ in range(rounds):
        for name, rival in rivals.items():
            gc.collect()
            start = time.perf_counter()
            own = rival()
            timings[name].append(own if isinstance(own, float) else time.perf_counter() - start)
    return timings


def peak_megabytes(script: str, *arguments: object) -> float:
    """The most memory that a new process takes. ru_maxrss would carry over this one's peak, and VmHWM does not."""
    report = "\nprint(open('/proc/self/status').read().partition('VmHWM:')[2].split()[0])"
    printed = subprocess.check_output([sys.executable, "-c", script + report, *map(str, arguments)])
    return int(printed.split()[-1]) / 1024
