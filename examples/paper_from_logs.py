"""From other people's training logs to a paper's figure and table.

    python examples/paper_from_logs.py results out

`results` holds a file {method}/{task}.csv with the columns step, reward and seed, as TD-MPC2 publishes them at
https://github.com/nicklashansen/tdmpc2/tree/main/results. This writes curves.pdf and table.tex in `out`.
"""

import argparse
from pathlib import Path

import duckdb

from rollbook import analysis

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
parser.add_argument("results", type=Path)
parser.add_argument("output", type=Path)
args = parser.parse_args()

logs = analysis.read_scores(args.results / "{method}" / "{task}.csv")
grouping = {"by": "method", "task": "task", "unit": "seed"}
analysis.learning_curve(
    logs, args.output / "curves.pdf", value="reward", x="step", size=(5.5, 2.6), overwrite=True, **grouping
)

final = duckdb.sql("from logs qualify step = max(step) over (partition by method, task, seed)")
table = analysis.paper_table(final, "reward", **grouping)
(args.output / "table.tex").write_text(table, encoding="utf-8")
print(table)
