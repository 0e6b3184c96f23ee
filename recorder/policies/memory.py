"""Policies with a memory of their own, which their `reset` method clears before each episode."""

import contextlib
import functools
import inspect
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from ...schema.errors import Error
from ...schema.trees import Array, arrays_of, is_tensor, on_accelerator
from ..seats import Play
from .device_transfer import as_kind_of, to_tensors
from .turns import Decide, Turn

OPT_OUT = (
    "If reset is not to be called, wrap the policy in a lambda, or a batched one in "
    "rollbook.batched(lambda observations, context: policy(observations, context))."
)
_MASK_NAMES = ("dones", "mask")
_ENV_PACKAGES = {"gymnasium", "gym", "pettingzoo", "dm_env"}


class Memory:
    """An object with a `reset` method. `mask_name` is that method's parameter for the rows that start, if any."""

    def __init__(self, owner: Any) -> None:
        self.owner = owner
        self.name = f"{type(owner).__name__}.reset"
        self._parameters = inspect.signature(owner.reset).parameters
        self.mask_name = next((name for name in _MASK_NAMES if name in self._parameters), None)

    def check(self, num_envs: int, has_fixed_rows: bool, is_batched: bool) -> None:
        """Refuse a recording in which `reset` could not clear just the episodes that start."""
        for name, parameter in self._parameters.items():
            is_variadic = parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
            if parameter.default is parameter.empty and not is_variadic and name != self.mask_name:
                raise Error(
                    f"{self.name} is called before each episode, and rollbook cannot give it {name!r}. "
                    f"Give that a default. {OPT_OUT}"
                )
        if num_envs > 1 and not (self.mask_name and has_fixed_rows and is_batched):
            cure = "use a batched policy whose reset takes the rows that start as dones, " if has_fixed_rows else ""
            raise Error(
                f"the policy has one memory, which {self.name} clears, so it cannot play {num_envs} environments at "
                f"once. Use workers= with one environment each, {cure}or keep the state in context.memory. {OPT_OUT}"
            )

    def before(self, decide: Decide) -> Decide:
        """`decide`, after a call of `reset` wherever an episode starts."""
        plays: Sequence[Play | None] = ()

        def reset_and_decide(turn: Turn) -> None:
            nonlocal plays
            if turn.seats:
                earlier, plays = plays or [None] * len(turn.seats), [seat.play for seat in turn.seats]
                pairs = zip(turn.seats, earlier, strict=True)
                starts = np.array([seat.play is not play and not seat.is_idle for seat, play in pairs])
            else:
                starts = turn.steps() == 0
            if (self.mask_name and on_accelerator(starts)) or starts.any():  # Asking a GPU would mean a wait.
                self._reset(starts, turn)
            decide(turn)

        return reset_and_decide

    def _reset(self, starts: Array, turn: Turn) -> None:
        modules = list(self.owner.modules()) if hasattr(self.owner, "named_modules") else []
        with _grad_mode(modules):
            if self.mask_name is None:
                self.owner.reset()
                return
            if modules and (tensor := next(iter([*self.owner.parameters(), *self.owner.buffers()]), None)) is not None:
                mask = to_tensors(starts, tensor.device)
            elif modules:
                mask = starts if is_tensor(starts) else to_tensors(starts, "cpu")
            else:
                mask = as_kind_of(starts, None if turn.seats else next(iter(arrays_of(turn.observations())), None))
            if self._parameters[self.mask_name].kind is inspect.Parameter.POSITIONAL_ONLY:
                self.owner.reset(mask)
            else:
                self.owner.reset(**{self.mask_name: mask})


def _grad_mode(modules: list[Any]) -> contextlib.AbstractContextManager[object]:
    """No gradients for a torch module. State that training made in inference mode can be changed only in that mode."""
    if not modules:
        return contextlib.nullcontext()
    import torch

    state = tuple(one for module in modules for one in vars(module).values() if isinstance(one, tuple | torch.Tensor))
    was_inference = any(is_tensor(array) and array.is_inference() for array in arrays_of(state))
    return torch.inference_mode() if was_inference else torch.no_grad()


def memory_of(function: object, envs: Collection[object]) -> Memory | None:
    """The memory of a callable object, or of a bound method's object, unless that is an environment."""
    while isinstance(function, functools.partial):
        function = function.func
    owner = function.__self__ if inspect.ismethod(function) else function
    packages = {kind.__module__.partition(".")[0] for kind in type(owner).__mro__}
    is_env = any(owner is env for env in envs) or packages & _ENV_PACKAGES
    has_reset = not isinstance(owner, type) and callable(getattr(owner, "reset", None))
    return Memory(owner) if has_reset and not is_env else None
