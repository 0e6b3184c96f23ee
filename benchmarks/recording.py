"""Recording, against loops that store nothing and against Minari's DataCollector."""

import time
from collections.abc import Iterator
from functools import partial
from typing import Any

import gymnasium as gym
import numpy as np
import torch

import rollbook

from .peers import bare, collect, minari_time, rollbook_time, scratch, size_of
from .timing import Row, Timings, in_turns

STORAGES = ("hdf5", "arrow")
NUM_ENVS = 64


def measure(scale: float) -> Iterator[Row]:
    def count(full: int) -> int:
        return max(1, round(full * scale))

    yield from at_random("CartPole", "CartPole-v1", count(5000), count(200), 1.2, 15)
    yield from at_random("HalfCheetah", "HalfCheetah-v5", count(20), count(5), 1.1)
    yield from at_random("Pong observations", "ALE/Pong-v5", count(4), 1, 1.1)
    yield pong_on_disk()
    yield from network("untrained MLP, 22-step episodes", mlp(balancing=False), count(6400), count(500), count(150))
    yield from network("MLP that balances, 500-step episodes", mlp(balancing=True), count(320), count(20), count(8))


def rates(timings: Timings, *names: str) -> str:
    return " against ".join(f"{1 / timings.median(name):,.0f}" for name in names) + " steps/s"


def against_minari(work: str, timings: Timings, target: float | None) -> Row:
    """Against whichever of its storages was faster."""
    faster = min(STORAGES, key=timings.median)
    detail = f"{rates(timings, 'rollbook', *STORAGES)} (HDF5, Arrow)"
    return Row(f"{work}: speed against Minari", timings.ratio(faster, "rollbook"), target, detail=detail)


def at_random(
    name: str, env_id: str, episodes: int, few: int, most: float, least: float | None = None
) -> Iterator[Row]:
    rivals = {"bare": partial(bare, env_id, episodes), "rollbook": partial(rollbook_time, env_id, episodes)}
    rollbook_time(env_id, 1)  # Imports are left out on every side.
    timings = in_turns(rivals | {storage: partial(minari_time, env_id, few, storage) for storage in STORAGES})
    ratio, work = timings.ratio("rollbook", "bare"), f"record {name}, random policy"
    yield Row(f"{work}: time against the bare loop", ratio, most, True, rates(timings, "rollbook", "bare"))
    yield against_minari(work, timings, least)


def pong_on_disk() -> Row:
    with scratch() as folder, rollbook.open(folder / "lab") as db:
        dataset = collect("ALE/Pong-v5", 2, "hdf5")
        theirs = size_of(folder / dataset.id) / dataset.total_steps
        run = db.record("ALE/Pong-v5", "random", episodes=2, seed=0, progress=False)
        ours = size_of(db.path / "runs") / sum(map(len, run))
    detail = f"{ours:,.0f} against {theirs:,.0f} bytes a step"
    return Row("Pong observations, lossless: times smaller than Minari's JPEG", theirs / ours, 10, detail=detail)


def mlp(balancing: bool) -> torch.nn.Module:
    torch.manual_seed(0)
    linear, tanh = torch.nn.Linear, torch.nn.Tanh
    net = torch.nn.Sequential(linear(4, 64), tanh(), linear(64, 64), tanh(), linear(64, 2))
    optimiser = torch.optim.Adam(net.parameters(), 0.01)
    for _ in range(300 * balancing):
        states = 0.2 * torch.randn(256, 4)
        optimiser.zero_grad()
        torch.nn.functional.cross_entropy(
            net(states), (states @ torch.tensor([0.02, 0.1, 1, 0.3]) > 0).long()
        ).backward()
        optimiser.step()
    return net.eval()


@torch.no_grad()
def sample(net: torch.nn.Module, observations: Any) -> Any:
    return torch.multinomial(net(torch.as_tensor(observations)).softmax(-1), 1).squeeze(-1).tolist()


def batched_loop(net: torch.nn.Module, episodes: int) -> float:
    """Plays the same seeds on as many environments, and stores nothing."""
    start, steps, seeds = time.perf_counter(), 0, iter(range(episodes))
    envs = [gym.make("CartPole-v1") for _ in range(min(episodes, NUM_ENVS))]
    observations = [env.reset(seed=next(seeds))[0] for env in envs]
    while envs:
        playing, actions = envs, sample(net, np.array(observations))
        envs, observations, steps = [], [], steps + len(playing)
        for env, action in zip(playing, actions, strict=True):
            observation, _, terminated, truncated, _ = env.step(action)
            if terminated or truncated:
                if (seed := next(seeds, None)) is None:
                    continue
                observation, _ = env.reset(seed=seed)
            envs.append(env)
            observations.append(observation)
    return (time.perf_counter() - start) / steps


def network(name: str, net: torch.nn.Module, episodes: int, fewer: int, few: int) -> Iterator[Row]:
    """rollbook also stores the logits, probabilities and log-probability, which Minari does not."""
    policy, act = rollbook.TorchPolicy(net, output="logits"), partial(sample, net)
    timings = in_turns(
        {
            "batched": partial(batched_loop, net, episodes),
            "rollbook": partial(rollbook_time, "CartPole-v1", episodes, policy, num_envs=NUM_ENVS),
            "single": partial(bare, "CartPole-v1", fewer, act),
            **{storage: partial(minari_time, "CartPole-v1", few, storage, act) for storage in STORAGES},
        }
    )
    work = f"record an {name}, {NUM_ENVS} environments"
    ratio, detail = timings.ratio("rollbook", "batched"), rates(timings, "rollbook", "batched")
    yield Row(f"{work}: time against the batched loop", ratio, 1.25, True, detail)
    ratio, detail = timings.ratio("single", "rollbook"), rates(timings, "rollbook", "single")
    yield Row(f"{work}: speed against a one-environment loop", ratio, 7, detail=detail)
    yield against_minari(work, timings, 30)
