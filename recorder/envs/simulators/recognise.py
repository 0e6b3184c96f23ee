"""Finds the convention that an array simulator follows."""

from typing import Any

from ....schema.errors import Error
from ..layers import comes_from, env_name
from .brax import BraxGymWrapper, FunctionalBrax
from .gymnasium_vectors import AleVector, Envpool, GymnasiumVector, Gymnax, SyncOrAsyncVector
from .interface import Simulator, autoreset_named
from .isaac_lab import IsaacLab, RslRl
from .maniskill import ManiSkill
from .pufferlib import PufferLib
from .sb3 import Sb3VecEnv
from .vmas import Vmas

# The first that recognises an environment is used, so each comes before any that would also recognise its own.
SIMULATORS: tuple[type[Simulator], ...] = (
    SyncOrAsyncVector,
    Envpool,
    AleVector,
    Gymnax,
    ManiSkill,
    IsaacLab,
    BraxGymWrapper,
    FunctionalBrax,
    Vmas,
    Sb3VecEnv,
    PufferLib,
    RslRl,
    GymnasiumVector,
)


def simulator_class(env: Any) -> type[Simulator] | None:
    return next((kind for kind in SIMULATORS if kind.recognises(env)), None)


def simulator_for(env: Any) -> Simulator:
    """An array simulator's adapter, which can describe it. `open_simulator` gives one that can also step it."""
    kind = simulator_class(env)
    assert kind is not None
    return kind(env)


def refuse_for_plain_env(env: Any, **options: object) -> None:
    """Refuse any of these options that is given, for an environment that is not an array simulator."""
    for name, value in options.items():
        if value is not None:
            raise Error(f"{name} is for array simulators, which have num_envs, and {env_name(env)} is not one.")


def check_max_steps(simulator: Simulator) -> None:
    if not simulator.has_plain_sub_envs and simulator.autoreset != "disabled":
        raise simulator.error(
            "cannot reset one sub-environment alone, which max_steps needs. Give the environment its own time limit."
        )


def check_can_reset_each(simulator: Simulator, seeds: object, reset_options: object) -> None:
    """Refuse `seeds` or `reset_options` where an episode would begin without them."""
    cure = "Record a plain environment, with num_envs to step several."
    if reset_options is not None:
        raise simulator.error(f"cannot give each episode's reset its options, which reset_options needs. {cure}")
    can_seed = simulator.has_plain_sub_envs and simulator.autoreset != "same_step" and not simulator.may_reset_twice()
    if seeds is not None and not can_seed:
        raise simulator.error(f"cannot seed each episode, which seeds needs. {cure}")


def open_simulator(env: Any, autoreset: object, with_frames: bool, num_envs: int = 1) -> Simulator:
    """The adapter for an array simulator, with its autoreset mode settled. Refuses one that could be misread."""
    simulator = simulator_for(env)
    given = autoreset_named(autoreset) if isinstance(getattr(autoreset, "value", autoreset), str) else None
    if given is None and autoreset is not None:
        raise Error(f"autoreset must be 'same_step', 'next_step' or 'disabled', not {autoreset!r:.80}.")
    if comes_from(env, "skrl"):
        raise Error("skrl's wrapper resets only the first time that it is asked to. Use the environment inside it.")
    if comes_from(env, "rl_games"):
        raise Error(
            "rl_games' wrapper hides the two end flags. Use the environment inside it, and put the wrapper around that."
        )
    simulator.num_envs = simulator.num_envs or num_envs
    if num_envs not in (1, simulator.num_envs):
        raise Error(f"this VectorEnv has {simulator.num_envs} environments of its own. Leave num_envs out.")
    simulator.settle()
    known = simulator.known_autoreset
    if known and given and given != known:
        raise simulator.error(f"has the autoreset mode {known!r}, not {given!r}. Leave autoreset out.")
    mode = known or given or simulator.declared_autoreset
    if mode is None:
        raise simulator.error(
            "does not say when it resets, so a reset could be mistaken for a step. Pass autoreset='same_step' if the "
            "step that ends an episode returns the next one's first observation, 'next_step' if the following step "
            "does, or 'disabled' if only reset does."
        )
    simulator.autoreset = mode
    if with_frames:
        simulator.check_can_render()
    return simulator
