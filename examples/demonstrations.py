"""Records demonstrations, curates them, trains a policy that plans ahead, evaluates it, and exports the data."""

import sys
from pathlib import Path

import numpy as np
import torch

import rollbook
from rollbook import analysis

out = Path(sys.argv[1] if len(sys.argv) > 1 else "demonstrations")
db = rollbook.open(out / "lab")
torch.manual_seed(0)


def driver(observation, context):
    """Rocks the car out of the valley. Like a person at a joystick, it takes a while to start."""
    wait = context.memory.setdefault("wait", context.rng.integers(10, 40))
    if context.t < wait:
        return np.float32([2.5 * np.cos(3 * observation[0]) / 1.5])  # Just what holds the car against gravity.
    return np.float32([1 if observation[1] >= 0 or context.t == wait else -1])


task = "MountainCarContinuous-v0"
demos = db.record(task, driver, episodes=30, seed=0, name="demos")
db.annotate(analysis.quality(demos))
good = db.episodes("run = 'demos' and terminated and longest_pause < 20")
clean = db.copy(good, name="clean", start="active_start", stop="active_stop")
print(f"Kept {sum(map(len, clean)):,} of {sum(map(len, demos)):,} steps.")

stats = analysis.column_stats(clean, "observation")["observation"]
mean, std = (torch.tensor(stats[key], dtype=torch.float32) for key in ("mean", "std"))
net = torch.nn.Sequential(torch.nn.Linear(2, 64), torch.nn.Tanh(), torch.nn.Linear(64, 8), torch.nn.Tanh())
optimiser = torch.optim.Adam(net.parameters(), 0.01)
dataset = rollbook.TorchDataset(clean, {"observation": None, "action": range(8)}, pad=True)
for _ in range(15):
    for batch in torch.utils.data.DataLoader(dataset, batch_size=128, shuffle=True):
        errors = net((batch["observation"] - mean) / std) - batch["action"][..., 0]
        optimiser.zero_grad()
        errors[~batch["action_is_pad"]].square().mean().backward()
        optimiser.step()


@rollbook.batched
@torch.no_grad()
def planner(observations):
    return net((torch.from_numpy(observations) - mean) / std)[..., None]


run = db.record(task, rollbook.chunked(planner, execute=4), episodes=20, seed=1000, num_envs=20, name="clone")
print(f"The clone reaches the goal in {sum(episode.terminated for episode in run)} of {len(run)} episodes.")
analysis.video(run[0], out / "plans.mp4", panels=analysis.Plan())
print("Exported", db.export(out / "lerobot", format="lerobot", where="run = 'clean'"))
