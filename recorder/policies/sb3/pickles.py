"""Reads the data in Stable-Baselines3's pickles without importing the classes that they name.

Published checkpoints name the old `gym` package and NumPy generators that current versions cannot load.
Only their arrays matter.
"""

import io
import pickle
from typing import Any, TypeAlias

import numpy as np
from gymnasium import spaces

# A key of a Dict observation, or None for the whole of any other observation.
PartKey: TypeAlias = str | None

# The only globals that are really imported. Every other class is replaced by a `_Placeholder`.
_ALLOWED_GLOBALS = {
    ("_codecs", "encode"),
    ("collections", "OrderedDict"),
    ("numpy", "dtype"),
    ("numpy", "ndarray"),
    ("numpy._core.multiarray", "_reconstruct"),
    ("numpy._core.multiarray", "scalar"),
    ("numpy._core.numeric", "_frombuffer"),
}


class _Placeholder:
    """Replaces an object of any class, and keeps only its attributes."""

    def __init__(self, *arguments: object) -> None:
        pass

    def __setstate__(self, state: object) -> None:
        if isinstance(state, dict):
            vars(self).update(state)


class _DataUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        module = module.replace("numpy.core", "numpy._core")
        if (module, name) in _ALLOWED_GLOBALS:
            return super().find_class(module, name)
        return type(name, (_Placeholder,), {})


def load_data(pickled: bytes) -> Any:
    """Unpickle arrays and containers. Any other object becomes a placeholder with its class name and attributes."""
    return _DataUnpickler(io.BytesIO(pickled)).load()


def as_space(saved: object) -> spaces.Space[Any]:
    """Rebuild a space from the attributes of one that was saved by any version of Gym or Gymnasium."""
    attributes = vars(saved)
    if isinstance(attributes.get("spaces"), dict):
        # Given a dict, Gymnasium would sort the keys. The network's inputs are joined in the saved order.
        return spaces.Dict([(key, as_space(part)) for key, part in attributes["spaces"].items()])
    if "low" in attributes:
        return spaces.Box(attributes["low"], attributes["high"], dtype=np.dtype(attributes["dtype"]).type)
    if "nvec" in attributes:
        return spaces.MultiDiscrete(attributes["nvec"], start=attributes.get("start"))
    if "n" not in attributes:
        raise ValueError(f"Stable-Baselines3 takes no {type(saved).__name__} space")
    if attributes.get("_shape", attributes.get("shape")):
        return spaces.MultiBinary(attributes["n"])
    return spaces.Discrete(int(attributes["n"]), start=int(attributes.get("start", 0)))


def parts_of(value: Any) -> dict[PartKey, Any]:
    """The entries of a Dict space or of a dict of values. Anything else is one part, under the key None."""
    if isinstance(value, spaces.Dict | dict):
        return dict(value.items())
    return {None: value}
