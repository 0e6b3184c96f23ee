"""From "it got worse" to the step that caused it: diff two agents, branch the worst seed, note it, and save a clip.

python examples/debugging.py lab [OLD.zip NEW.zip --env Pendulum-v1]

The zips are Stable-Baselines3 agents. Without them, two small CartPole rules stand in.
"""

import argparse

import rollbook
from rollbook import analysis


def old_rule(observation):
    position, speed, angle, angular_speed = observation
    return int(0.02 * position + 0.1 * speed + angle + 0.3 * angular_speed > 0)


def new_rule(observation):
    """As the old one, but it turns back for the middle once the cart is off centre, and so tips the pole."""
    return int(observation[0] < 0) if abs(observation[0]) > 0.1 else old_rule(observation)


parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
parser.add_argument("database")
parser.add_argument("zips", nargs="*", metavar="ZIP")
parser.add_argument("--env", default="CartPole-v1")
parser.add_argument("--episodes", type=int, default=20)
parser.add_argument("--max-steps", type=int)
parser.add_argument("--clip", default="worst.mp4")
args = parser.parse_args()
if len(args.zips) != 2 and (args.zips or args.env != "CartPole-v1"):
    parser.error("give two zips: the old agent's, and then the new one's.")
if not args.zips:
    print("No zips were given, so two small CartPole rules stand in for the agents.")
old_policy, new_policy = map(rollbook.load_sb3, args.zips) if args.zips else (old_rule, new_rule)

db = rollbook.open(args.database)
settings = {"episodes": args.episodes, "seed": 0, "max_steps": args.max_steps, "resume": True}
old = db.record(args.env, old_policy, name="old", **settings)
new = db.record(args.env, new_policy, name="new", **settings)

# Which seeds got worse, and at which step do the two agents part?
pairs = analysis.diff(old, new).sort_by("difference")
db.sql("from pairs limit 5", tables={"pairs": pairs}).show()
print(f"As a gate in CI: rollbook diff {args.database} old new --margin 5")
worst = pairs.to_pylist()[0]
if worst["difference"] >= 0 or worst["first_difference"] is None:
    print("The new agent did worse on no seed, so there is nothing to look into.")
    raise SystemExit
[episode] = db.episodes("run = 'new' and seed = ?", params=[worst["seed"]])
[reference] = db.episodes("run = 'old' and seed = ?", params=[worst["seed"]])
step = worst["first_difference"]

# Was it that one action? Take the old agent's there, and let the new agent play on.
[forced] = db.branch(episode, step, new_policy, action=reference["action"][step])
# Or does the new agent lose it later? Let the old one take over after the new one's action.
[rescued] = db.branch(episode, step, old_policy, action=episode["action"][step])

finding = (
    f"On seed {worst['seed']} the agents part at step {step}, and the return falls from {reference.total_reward:.6g} "
    f"to {episode.total_reward:.6g}. With the old agent's action there it is {forced.total_reward:.6g}, "
    f"and if the old agent takes over after that step it is {rescued.total_reward:.6g}."
)
db.note(episode, finding, step=step)
print(finding)

db.render([reference, episode])
start, stop = max(0, step - 10), min(step + 30, max(len(reference), len(episode)))
clip = analysis.video([reference, episode], args.clip, start=start, stop=stop, overwrite=True)
print(f"The clip is {clip}. To see the branches and the note: rollbook serve {args.database}")
