"""From training two methods with three seeds each to a paper's figure and table.

    python examples/paper_from_training.py out [--steps 20000]

This needs stable-baselines3. It records the evaluations in out/lab, and writes curves.pdf and table.tex beside it.
"""

import argparse
from pathlib import Path

from stable_baselines3 import A2C, PPO

import rollbook
from rollbook import analysis

ENV = "CartPole-v1"
METHODS = {"A2C": (A2C, {}), "PPO": (PPO, {"n_steps": 64})}

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
parser.add_argument("output", type=Path)
parser.add_argument("--steps", type=int, default=20_000, help="steps of each training")
parser.add_argument("--evaluations", type=int, default=10, help="evaluations of each training")
parser.add_argument("--episodes", type=int, default=10, help="episodes of each evaluation")
args = parser.parse_args()
every = args.steps // args.evaluations

db = rollbook.open(args.output / "lab")
for method, (algorithm, settings) in METHODS.items():
    for seed in (1, 2, 3):
        tags = {"method": method, "seed": seed}
        callback = rollbook.sb3_callback(  # Every training is evaluated on the same episodes, from seed 1000.
            db, ENV, name=f"{method}/{seed}", every=every, tags=tags, episodes=args.episodes, seed=1000
        )
        algorithm("MlpPolicy", ENV, seed=seed, **settings).learn(args.steps, callback=callback)

grouping = {"by": "tags.method", "unit": "sweep"}  # Each training is a sweep, and counts once.
analysis.learning_curve(db.sql("from episodes"), args.output / "curves.pdf", size=(3.25, 2.4), **grouping)

final = db.sql("from episodes where checkpoint_step = $step", {"step": every * args.evaluations})
table = analysis.paper_table(final, "total_reward", task="env", **grouping)
(args.output / "table.tex").write_text(table, encoding="utf-8")
print(table)
