"""Why does a LunarLander agent fail in the wind?

    python examples/crashes.py lab LunarLander-v2.zip out

It needs the extras sb3 and box2d, and the agent from https://huggingface.co/sb3/ppo-LunarLander-v2.
"""

import sys
from pathlib import Path

import gymnasium
from gymnasium.envs.box2d.lunar_lander import heuristic

import rollbook
from rollbook import analysis

LANDER = gymnasium.make("LunarLander-v3")


def pilot(observation, context):
    """Gymnasium's own rule for landing, with a random action on one step in ten."""
    return heuristic(LANDER, observation) if context.rng.random() > 0.1 else int(context.rng.integers(4))


db, agent, out = rollbook.open(sys.argv[1]), sys.argv[2], Path(sys.argv[3])

policy, windy = rollbook.load_sb3(agent), {"enable_wind": True, "wind_power": 15.0}
run = db.record("LunarLander-v3", policy, episodes=300, seed=0, env_kwargs=windy, num_envs=32, name="wind")

db.annotate("""
    select run, episode, reward = 100 as success, case
        when success then 'landed'
        when truncated then 'out of time'
        when abs(next_observation[1]) >= 1 then 'flew away'
        else 'crashed' end as ending
    from steps where run = 'wind' and (terminated or truncated)""")
db.sql("select ending, count(*), avg(total_reward) from outcomes group by ending order by 2 desc").show()

print(*analysis.predictors(run, "ending = 'crashed'", until=200).to_pylist()[:3], sep="\n")

[crash] = db.episodes("ending = 'crashed'", limit=1)
steps = range(len(crash) - 45, len(crash), 3)
retries = db.branch(crash, steps, pilot, episodes=16, seed=0, name="retries")
db.annotate(retries, success=lambda episode: episode["reward"][-1] == 100)
tries = db.sql("from outcomes", runs=retries)
analysis.learning_curve(tries, out / "no-return.png", x="branch_step", value="success", by="run")
print("The last step from which it was saved:", *tries.filter("success").max("branch_step").fetchall()[0])

settings = {"wind_power": [0.0, 7.0, 14.0, 20.0], "gravity": [-4.0, -8.0, -11.5]}
runs = db.grid(
    "LunarLander-v3", policy, settings, name="grid", episodes=24, seed=0, env_kwargs={"enable_wind": True}, num_envs=24
)
analysis.grid_plot(db.sql("from outcomes", runs=runs), out / "grid.png", x="wind_power", y="gravity")

crashes = "run = 'wind' and ending = 'crashed'"
db.render(db.episodes(crashes, order_by="length", limit=4))
impacts = db.sql(f"select run, episode, length as t from outcomes where {crashes} and has_frames")
analysis.video(impacts, out / "crashes.mp4", panels="frame", around=60)
