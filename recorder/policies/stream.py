"""The random numbers that built-in policies sample from.

Each is a hash of the episode's policy seed, the agent, the step and a counter. So it is the same on any device and in
any batch, and a whole batch's are a few operations on arrays.
"""

import math
import sys
from types import ModuleType

import numpy as np
import xxhash

from ...schema.trees import Array, is_tensor


def _signed(number: int) -> int:
    """torch has no arithmetic on uint64, and that of int64 wraps around in the same way."""
    return number - (number >> 63 << 64)


# SplitMix64's increment and multipliers, and a second odd increment for the counter.
_PER_STEP, _PER_DRAW = _signed(0x9E3779B97F4A7C15), _signed(0xD1B54A32D192ED03)
_ROUNDS = (30, _signed(0xBF58476D1CE4E5B9)), (27, _signed(0x94D049BB133111EB))


def stream_key(seed: int, agent: str) -> int:
    return _signed(xxhash.xxh3_64_intdigest(f"{seed} {agent}".encode(errors="surrogatepass")))


def library_of(array: Array) -> ModuleType:
    return sys.modules["torch"] if is_tensor(array) else np


def cast(array: Array, dtype: object) -> Array:
    """`dtype` is the array's own library's, or the name of one."""
    dtype = getattr(library_of(array), dtype) if isinstance(dtype, str) else dtype
    return array.to(dtype) if is_tensor(array) else array.astype(dtype, copy=False)


def arange_like(start: int, stop: int, example: Array) -> Array:
    if is_tensor(example):
        return library_of(example).arange(start, stop, device=example.device)
    return np.arange(start, stop, dtype=np.int64)


class Draws:
    """The numbers of N rows on one step. `keys` and `steps` are int64 [N], in NumPy or torch.

    Each `call` has numbers of its own, so that two policies that sample on one step are independent.
    """

    def __init__(self, keys: Array, steps: Array, call: int = 0) -> None:
        self._states = (keys + steps * _PER_STEP)[:, None]
        self._used = call << 40

    def uniform(self, shape: tuple[int, ...]) -> Array:
        """The next float64 [N, *shape] in [0, 1)."""
        first, self._used = self._used, self._used + math.prod(shape)
        bits = self._states + arange_like(first, self._used, self._states) * _PER_DRAW
        for shift, multiplier in _ROUNDS:
            bits ^= (bits >> shift) & ((1 << 64 - shift) - 1)
            bits *= multiplier
        # SplitMix64's last shift changes only the low bits, which are dropped or count for little here.
        return (cast((bits >> 11) & ((1 << 53) - 1), "float64") * 2.0**-53).reshape(len(bits), *shape)

    def normal(self, shape: tuple[int, ...]) -> Array:
        """The next standard normal float64 [N, *shape], by Box and Muller's method."""
        pairs, xp = self.uniform((2, *shape)), library_of(self._states)
        return xp.sqrt(-2 * xp.log1p(-pairs[:, 0])) * xp.cos(2 * math.pi * pairs[:, 1])
