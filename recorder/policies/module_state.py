"""Runs a torch module without leaving a trace on it, or on the global generators."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch

from ...schema.errors import Error
from ...schema.trees import Tree
from ...schema.write.flatten import snapshot
from ..seeding import GlobalState, global_generators_restored, seed_global_generators
from .device_transfer import to_host

_WATCHED_CALLS = 32
_TRIAL_SEEDS = 8


@contextlib.contextmanager
def eval_mode(module: torch.nn.Module) -> Iterator[None]:
    """Switch to eval mode, and afterwards restore the mode of each submodule."""
    modes = {part: part.training for part in module.modules()}
    with contextlib.suppress(NotImplementedError):  # An exported program has only one mode.
        module.eval()
    try:
        yield
    finally:
        with contextlib.suppress(NotImplementedError):
            module.train(modes[module])
        for part, training in modes.items():
            part.training = training


@contextlib.contextmanager
def preserving_state(module: Callable[..., Any] | None, device: torch.device) -> Iterator[None]:
    """Restore torch's generators and the module's attributes and buffers, so that extra passes change no action."""
    submodules = list(module.modules()) if isinstance(module, torch.nn.Module) else []
    states = [
        (attributes, dict(attributes))
        for submodule in submodules
        for attributes in (vars(submodule), submodule._buffers)
    ]
    for attributes, state in states:
        attributes.update({name: value.clone() for name, value in state.items() if type(value) is torch.Tensor})
    try:
        with forked_generators(device):
            yield
    finally:
        for attributes, state in states:
            attributes.clear()
            attributes.update(state)


@contextlib.contextmanager
def forked_generators(device: torch.device) -> Iterator[None]:
    """Restore torch's generators for the CPU and for this device."""
    cpu_state = torch.get_rng_state()
    state = None if device.type == "cpu" else torch.get_device_module(device).get_rng_state(device)
    try:
        yield
    finally:
        torch.set_rng_state(cpu_state)
        if state is not None:
            torch.get_device_module(device).set_rng_state(state, device)


def seed_torch(seed: int, device: torch.device) -> None:
    """Seed the generators that `forked_generators` restores, and not those of other devices."""
    torch.default_generator.manual_seed(seed)
    if device.type != "cpu":
        state = torch.Generator(device).manual_seed(seed).get_state()
        torch.get_device_module(device).set_rng_state(state, device)


class SamplingCheck:
    """Refuses a module whose action is said to be deterministic, but depends on the global generators.

    It watches the first calls of a recording. Drawing numbers is not enough, since a module may return its mean
    beside a sample. So a call that drew some is repeated with other seeds, and the actions are compared.
    """

    def __init__(self, module: Callable[..., Any]) -> None:
        self._module = module
        self._calls_left = _WATCHED_CALLS

    @contextlib.contextmanager
    def watching(self, act: Callable[[Tree], Any], batch: Tree, device: torch.device) -> Iterator[None]:
        """Surround a call of the module on `batch`. `act` makes another such call, and returns the actions."""
        if not self._calls_left:
            yield
            return
        self._calls_left -= 1
        batch, before = snapshot(batch), GlobalState()
        yield
        if GlobalState() == before:
            return
        actions = []
        for seed in range(_TRIAL_SEEDS):
            with global_generators_restored(), preserving_state(self._module, device):
                seed_global_generators(seed)
                actions.append(act(snapshot(batch)))
        first, *others = to_host(tuple(actions))
        # Some GPU kernels round differently from one call to the next.
        if not all(np.allclose(first, other, rtol=1e-4, atol=1e-6, equal_nan=True) for other in others):
            raise Error(
                "deterministic=True cannot be honoured: the module samples its own action. Have it return its "
                "logits, its mean and std, or its distribution, and name that in output=. Or leave deterministic out."
            )
