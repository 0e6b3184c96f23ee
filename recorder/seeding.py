"""Derives every source of randomness in an episode from that episode's seed."""

import contextlib
import functools
import hashlib
import pickle
import random
import secrets
import sys
from collections.abc import Iterator
from typing import Any, Self

import numpy as np
from numpy.typing import DTypeLike, NDArray

from ..schema.arguments import MAX_SEED, whole_number
from ..schema.errors import Error
from ..schema.records import RunDescription


class _HashSeedSequence(np.random.bit_generator.ISpawnableSeedSequence):
    """Seeds a generator from a hash, in a third of the time that NumPy's `SeedSequence` takes."""

    def __init__(self, key: bytes) -> None:
        self._key = key
        self._spawned = 0

    def generate_state(self, n_words: int, dtype: DTypeLike = np.uint32) -> NDArray[Any]:
        word = np.dtype(dtype)
        return np.frombuffer(hashlib.shake_128(self._key).digest(n_words * word.itemsize), word)

    def spawn(self, n_children: int) -> list[Self]:
        self._spawned += n_children
        return [type(self)(b"%d of " % i + self._key) for i in range(self._spawned - n_children, self._spawned)]


def first_seed(seed: int | None, episodes: int) -> int:
    """The seed of episode 0: the given one, checked, or a random one. Episode i uses this seed plus i."""
    if seed is None:
        return secrets.randbelow(max(1, 2**31 - episodes))
    seed = whole_number("seed", seed, 0, MAX_SEED)
    if seed + episodes - 1 > MAX_SEED:
        raise Error(f"episode i is reset with seed + i, which must stay below 2**64. Lower the seed {seed}.")
    return seed


def seed_of(run: RunDescription, number: int) -> int:
    """The seed of an episode that `record` is to make."""
    if (seeds := run.get("seeds")) is not None:
        return seeds[number]
    assert run["seed"] is not None
    return run["seed"] + number


def policy_generator(seed: int | None, agent: str) -> np.random.Generator:
    """The generator for one agent's policy in one episode.

    It is not `default_rng(seed)`, which is the same stream that `reset(seed=seed)` gives the environment.
    """
    key = f"policy {secrets.randbits(128) if seed is None else seed} {agent}"
    return np.random.Generator(np.random.PCG64(_HashSeedSequence(key.encode())))  # type: ignore[arg-type]


def seed_global_generators(seed: int) -> None:
    """Seed `random`, NumPy's global generator, and torch's if it has been imported."""
    random.seed(seed)
    # NumPy takes a large seed as 32-bit words. Without the third word, it would produce the same stream as `random`.
    np.random.seed(seed if seed < 2**32 else [seed % 2**32, seed >> 32, 1])
    for generator in _torch_generators():  # torch.manual_seed costs as much as a short episode.
        _own_seed(generator)
        generator.manual_seed(seed)


@contextlib.contextmanager
def global_generators_restored() -> Iterator[None]:
    """On exit, put the global generators back into the state that they had on entry."""
    state = GlobalState()
    try:
        yield
    finally:
        state.restore()


class OwnGlobalGenerators:
    """A second state of the global generators, for a policy whose draws must not change the environment's."""

    def __init__(self, seed: int) -> None:
        with global_generators_restored():
            seed_global_generators(seed)
            self._state = GlobalState()

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        with global_generators_restored():
            self._state.restore()
            yield
            self._state = GlobalState()


class GlobalState:
    """The state of the global generators at one moment."""

    def __init__(self) -> None:
        self._python = random.getstate()
        self._numpy = np.random.get_state(legacy=False)
        self._torch = {generator: generator.get_state() for generator in _torch_generators()}

    def __eq__(self, other: object) -> bool:
        return isinstance(other, GlobalState) and self._as_bytes() == other._as_bytes()

    def _as_bytes(self) -> object:
        return self._python, pickle.dumps(self._numpy), [state.numpy().tobytes() for state in self._torch.values()]

    def restore(self) -> None:
        random.setstate(self._python)
        np.random.set_state(self._numpy)
        _restore_torch(self._torch)


def _torch_generators() -> list[Any]:
    """torch's generator for the CPU, once it is imported, and one for each GPU, once CUDA has started."""
    torch = sys.modules.get("torch")
    return [] if torch is None else [torch.default_generator, *torch.cuda.default_generators]


@functools.cache
def _own_seed(generator: Any) -> int:
    """The seed that a generator had when it was first seen here, before any episode's replaced it."""
    return generator.initial_seed()


def _restore_torch(states: dict[Any, Any]) -> None:
    """A generator that has appeared since the states were taken goes back to how it started."""
    for generator in _torch_generators():
        if generator in states:
            generator.set_state(states[generator])
        else:
            generator.manual_seed(_own_seed(generator))
