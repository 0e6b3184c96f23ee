"""Runs the benchmarks behind docs/performance.md, and prints each ratio with its target. Run nothing else meanwhile.

python -m benchmarks.run [NAME ...] [--scale 0.1]
"""

import argparse
import importlib
import os
import warnings

from .timing import Row

NAMES = (
    "recording",
    "small_steps",
    "policies",
    "robots",
    "rollouts",
    "simulators",
    "workers",
    "reading",
    "maintenance",
    "queries",
    "video",
    "scenes",
    "viewer",
    "aggregate",
    "summaries",
    "startup",
    "growth",
    "cost",
    "logs",
    "importing",
    "demonstrations",
    "diff",
    "annotations",
    "predictors",
)
TABLE_HEAD = "| work | ratio | target | met | measured |\n|---|---:|---:|---|---|"


def table_line(row: Row) -> str:
    ratio = f"{row.ratio:,.0f}x" if row.ratio >= 20 else f"{row.ratio:.{1 if row.ratio >= 3 else 2}f}x"
    if row.target is None:
        return f"| {row.description} | {ratio} | | | {row.detail} |"
    met = row.ratio <= row.target if row.at_most else row.ratio >= row.target
    target = f"{'≤' if row.at_most else '≥'} {row.target:g}x"
    return f"| {row.description} | {ratio} | {target} | {'yes' if met else '**no**'} | {row.detail} |"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("names", nargs="*", default=NAMES, metavar="NAME", help=", ".join([*NAMES, "outsize"]))
    parser.add_argument("--scale", type=float, default=1.0, help="the fraction of the full workload to run")
    args = parser.parse_args()
    os.environ |= {
        "OMP_NUM_THREADS": "1",
        "MUJOCO_GL": "osmesa",
        "SDL_VIDEODRIVER": "dummy",
        "SDL_AUDIODRIVER": "dummy",
    }
    warnings.filterwarnings("ignore", module="minari")
    print(TABLE_HEAD)
    for name in args.names:
        for row in importlib.import_module(f"benchmarks.{name}").measure(args.scale):
            print(table_line(row), flush=True)
