"""Every source of randomness in an episode follows from that episode's seed."""

import contextlib
import random
import secrets
import sys
from collections.abc import Iterator

import numpy as np

from ..schema.description import MAX_SEED, whole_number
from ..schema.errors import Error

# `default_rng(seed)` is the very stream that `reset(seed=seed)` gives the environment, so the policy's
# has a spawn key. It is far from the small keys that an environment's own `spawn` hands out.
_POLICY_STREAM = 0x726F6C6C


def first_seed(seed: int | None, episodes: int) -> int:
    if seed is None:
        return secrets.randbelow(max(1, 2**31 - episodes))
    seed = whole_number("seed", seed, 0, MAX_SEED)
    if seed + episodes - 1 > MAX_SEED:
        raise Error(f"episode i is reset with seed + i, which must stay below 2**64. Lower the seed {seed}.")
    return seed


def policy_generator(seed: int | None, agent: str) -> np.random.Generator:
    sequence = np.random.SeedSequence(seed, spawn_key=(_POLICY_STREAM, *agent.encode()))
    return np.random.Generator(np.random.PCG64(sequence))


def seed_global_generators(seed: int) -> None:
    random.seed(seed)
    # NumPy takes 32 bits at a time. Given just the two halves, it would repeat Python's stream.
    np.random.seed(seed if seed < 2**32 else [seed % 2**32, seed >> 32, 1])
    torch = sys.modules.get("torch")
    if torch is not None:
        torch.default_generator.manual_seed(seed)  # torch.manual_seed costs as much as a short episode.
        if torch.cuda.is_initialized():
            torch.cuda.manual_seed_all(seed)


@contextlib.contextmanager
def global_generators_restored() -> Iterator[None]:
    with contextlib.ExitStack() as restore:
        restore.callback(random.setstate, random.getstate())
        restore.callback(np.random.set_state, np.random.get_state(legacy=False))
        torch = sys.modules.get("torch")
        if torch is not None:
            restore.callback(torch.set_rng_state, torch.get_rng_state())
            if torch.cuda.is_initialized():
                restore.callback(torch.cuda.set_rng_state_all, torch.cuda.get_rng_state_all())
        yield
