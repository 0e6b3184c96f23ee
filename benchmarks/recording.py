"""Recording, against loops that store nothing and against Minari's DataCollector."""

import time
from collections.abc import Iterator
from functools import partial
from typing import Any

import gymnasium as gym
import numpy as np
import torch

import rollbook

from .folders import size_of, temporary_folder
from .peers import bare_time, collect_with_minari, minari_time, rollbook_time
from .timing import Row, Timings, time_interleaved

STORAGES = ("hdf5", "arrow")
NUM_ENVS = 64


def measure(scale: float) -> Iterator[Row]:
    def count(full: int) -> int:
        return max(1, round(full * scale))

    yield from measure_random("CartPole", "CartPole-v1", count(5000), count(200), 1.25, 15)
    yield from measure_random("HalfCheetah", "HalfCheetah-v5", count(20), count(5), 1.1)
    yield from measure_random("Pong observations", "ALE/Pong-v5", count(4), 1, 1.1)
    yield pong_on_disk()
    yield from measure_network(
        "untrained MLP, 22-step episodes", mlp(balancing=False), count(6400), count(500), count(150)
    )
    yield from measure_network(
        "MLP that balances, 500-step episodes", mlp(balancing=True), count(320), count(20), count(8)
    )


def rates(timings: Timings, *names: str) -> str:
    return " against ".join(f"{1 / timings.median(name):,.0f}" for name in names) + " steps/s"


def against_minari(description: str, timings: Timings, target: float | None) -> Row:
    """Compare with the faster of Minari's storage formats."""
    faster = min(STORAGES, key=timings.median)
    detail = f"{rates(timings, 'rollbook', *STORAGES)} (HDF5, Arrow)"
    return Row(f"{description}: speed against Minari", timings.ratio(faster, "rollbook"), target, detail=detail)


def measure_random(
    name: str, env_id: str, episodes: int, minari_episodes: int, max_overhead: float, min_speedup: float | None = None
) -> Iterator[Row]:
    candidates = {"bare": partial(bare_time, env_id, episodes), "rollbook": partial(rollbook_time, env_id, episodes)}
    rollbook_time(env_id, 1)  # Warm up, so that imports are not timed.
    timings = time_interleaved(
        candidates | {storage: partial(minari_time, env_id, minari_episodes, storage) for storage in STORAGES}
    )
    ratio, description = timings.ratio("rollbook", "bare"), f"record {name}, random policy"
    yield Row(
        f"{description}: time against the bare loop", ratio, max_overhead, True, rates(timings, "rollbook", "bare")
    )
    yield against_minari(description, timings, min_speedup)


def pong_on_disk() -> Row:
    with temporary_folder() as folder, rollbook.open(folder / "lab") as db:
        dataset = collect_with_minari("ALE/Pong-v5", 2, "hdf5")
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
    for _ in range(300 if balancing else 0):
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
    """Seconds per step of a loop that runs the same seeds on as many environments, and stores nothing."""
    start, steps, seeds = time.perf_counter(), 0, iter(range(episodes))
    envs = [gym.make("CartPole-v1") for _ in range(min(episodes, NUM_ENVS))]
    observations = [env.reset(seed=next(seeds))[0] for env in envs]
    while envs:
        active, actions = envs, sample(net, np.array(observations))
        envs, observations, steps = [], [], steps + len(active)
        for env, action in zip(active, actions, strict=True):
            observation, _, terminated, truncated, _ = env.step(action)
            if terminated or truncated:
                if (seed := next(seeds, None)) is None:
                    continue
                observation, _ = env.reset(seed=seed)
            envs.append(env)
            observations.append(observation)
    return (time.perf_counter() - start) / steps


def measure_network(
    name: str, net: torch.nn.Module, episodes: int, single_env_episodes: int, minari_episodes: int
) -> Iterator[Row]:
    """rollbook also stores the logits, probabilities and log-probability, which Minari does not."""
    policy, act = rollbook.TorchPolicy(net, output="logits"), partial(sample, net)
    timings = time_interleaved(
        {
            "batched": partial(batched_loop, net, episodes),
            "rollbook": partial(rollbook_time, "CartPole-v1", episodes, policy, num_envs=NUM_ENVS),
            "single": partial(bare_time, "CartPole-v1", single_env_episodes, act),
            **{storage: partial(minari_time, "CartPole-v1", minari_episodes, storage, act) for storage in STORAGES},
        }
    )
    description = f"record an {name}, {NUM_ENVS} environments"
    ratio, detail = timings.ratio("rollbook", "batched"), rates(timings, "rollbook", "batched")
    yield Row(f"{description}: time against the batched loop", ratio, 1.3, True, detail)
    ratio, detail = timings.ratio("single", "rollbook"), rates(timings, "rollbook", "single")
    yield Row(f"{description}: speed against a one-environment loop", ratio, 7, detail=detail)
    yield against_minari(description, timings, 30)
