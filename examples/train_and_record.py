"""Train a policy on CartPole in one flat loop, and record a point of its learning curve every few updates.

python examples/train_and_record.py lab
rollbook serve lab        # In another terminal, to watch the curve grow.
"""

import argparse

import gymnasium as gym
import torch

import rollbook
from rollbook import analysis

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
parser.add_argument("database")
parser.add_argument("--seed", type=int, default=1)
parser.add_argument("--updates", type=int, default=200)
parser.add_argument("--record-every", type=int, default=20, help="in updates; 0 records nothing")
args = parser.parse_args()

db = rollbook.open(args.database)
torch.manual_seed(args.seed)
env = gym.make("CartPole-v1")
env.reset(seed=args.seed)
actor = torch.nn.Sequential(torch.nn.Linear(4, 32), torch.nn.Tanh(), torch.nn.Linear(32, 2))
optimizer = torch.optim.Adam(actor.parameters(), lr=0.005)

global_step = 0
for update in range(1, args.updates + 1):
    # REINFORCE, on one episode for each update.
    observation, _ = env.reset()
    log_probs, rewards, done = [], [], False
    while not done:
        distribution = torch.distributions.Categorical(logits=actor(torch.as_tensor(observation)))
        action = distribution.sample()
        observation, reward, terminated, truncated, _ = env.step(action.item())
        log_probs.append(distribution.log_prob(action))
        rewards.append(reward)
        done = terminated or truncated
    global_step += len(rewards)
    returns = torch.as_tensor(analysis.returns_to_go(rewards, 0.99))
    optimizer.zero_grad()
    (-torch.stack(log_probs) * (returns - returns.mean()) / returns.std()).mean().backward()
    optimizer.step()

    if args.record_every and update % args.record_every == 0:
        policy = rollbook.TorchPolicy(actor, output="logits")
        sweep = f"reinforce/{args.seed}"
        db.record("CartPole-v1", policy, episodes=10, num_envs=10, seed=0, sweep=sweep, checkpoint_step=global_step)

print(f"{global_step} steps; the weights sum to {sum(weights.sum().item() for weights in actor.parameters())!r}")
if args.record_every:
    db.sql("select checkpoint_step, avg(total_reward) from episodes group by all order by all").show()
