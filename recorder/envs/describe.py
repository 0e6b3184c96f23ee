"""Inspects an environment of any kind: its agents' specs, its adapter, and the description that a run stores."""

import contextlib
import json
from collections.abc import Callable, Mapping
from typing import Any

import gymnasium

from ...schema.description import as_json
from ...schema.records import EnvDescription
from ..policies.dispatch import Setting
from ..seats import AgentSpec
from .adapter import EnvAdapter, SingleAgentAdapter
from .environments import EnvKind, kind_of
from .layers import env_name, layers_of
from .multi_agent import AgentSpecs, ParallelAdapter, TurnBasedAdapter
from .scenes import Scenes
from .simulators.recognise import simulator_for
from .spaces import describe_space, make_agent_spec

_ADAPTERS: dict[EnvKind, Callable[[Any, int | None], EnvAdapter]] = {
    EnvKind.SINGLE: SingleAgentAdapter,
    EnvKind.PARALLEL: ParallelAdapter,
    EnvKind.TURN_BASED: TurnBasedAdapter,
}


def agent_specs_of(env: Any) -> dict[Any, AgentSpec]:
    """Each agent's spec, by the environment's id for the agent. A single agent has the id ""."""
    if (kind := kind_of(env)) is EnvKind.SINGLE:
        return {"": make_agent_spec("", env.observation_space, env.action_space)}
    if kind is EnvKind.VECTOR:
        return {agent: make_agent_spec(agent, *own) for agent, own in simulator_for(env).spaces().items()}
    return AgentSpecs(env)


def setting_of(envs: list[Any], num_envs: int) -> Setting:
    """What a policy needs to know of the environments. An array simulator says itself how many it has."""
    is_simulator = kind_of(envs[0]) is EnvKind.VECTOR
    count = (is_simulator and simulator_for(envs[0]).num_envs) or num_envs
    return Setting(list(agent_specs_of(envs[0]).values()), count, layers_of(envs[0]), is_simulator)


def adapter_for(env: Any, max_steps: int | None, scenes: Scenes | None = None) -> EnvAdapter:
    """The adapter for an environment's API. An array simulator has none."""
    adapter = _ADAPTERS[kind_of(env)](env, max_steps)
    adapter.scene = None if scenes is None else scenes.of_env(env)
    return adapter


def describe_env(env: Any, env_kwargs: Mapping[str, Any] | None) -> EnvDescription:
    """The part of a run's description that comes from its environment."""
    layers = layers_of(env)
    innermost = layers[-1]
    spec = getattr(innermost, "spec", None)
    if spec is None and isinstance(innermost, gymnasium.vector.AsyncVectorEnv):
        spec = innermost.get_attr("spec")[0]
    kwargs = {**getattr(spec, "kwargs", getattr(innermost, "_ezpickle_kwargs", {}))}
    kwargs |= env_kwargs or {}
    for setting in ("render_mode", "num_envs", "vectorization_mode", "vector_kwargs"):
        kwargs.pop(setting, None)
    agent_specs = agent_specs_of(env)
    spaces = [(own.agent, own.observation_space, own.action_space) for own in agent_specs.values()]
    description: EnvDescription = {
        "env": getattr(spec, "id", None) or env_name(innermost),
        "env_kwargs": as_json(kwargs),
        "env_spec": _spec_json(env),
        "wrappers": [
            {"name": type(layer).__name__, "kwargs": as_json(vars(layer).get("_saved_kwargs", {}))}
            for layer in reversed(layers[:-1])
        ],
        "spaces": {
            agent: {"observation": describe_space(observed), "action": describe_space(acted)}
            for agent, observed, acted in spaces
        },
        "fps": (getattr(env, "metadata", None) or {}).get("render_fps") or None,
    }
    if "" not in agent_specs:
        description["turn_based"] = kind_of(env) is EnvKind.TURN_BASED
    if kind_of(env) is EnvKind.VECTOR:
        simulator = simulator_for(env)
        description["env"] = simulator.name() or description["env"]
        if seconds := simulator.step_seconds():
            description["fps"] = 1 / seconds
    return description


def env_modules(env: Any) -> list[str]:
    """The modules that define an environment and its wrappers. A run notes the versions of their packages."""
    return [type(layer).__module__ for layer in layers_of(env)]


def kwargs_to_remake(run: EnvDescription) -> dict[str, Any]:
    """The arguments with which `gymnasium.make` recreates a run's environment.

    The stored spec is preferred, since `env_kwargs` may hold the arguments of a function that made the environment.
    """
    kwargs = json.loads(run["env_spec"])["kwargs"] if run["env_spec"] else run["env_kwargs"]
    limits = [wrapper["kwargs"] for wrapper in run["wrappers"] if wrapper["name"] == "TimeLimit"]
    steps = min((limit["max_episode_steps"] for limit in limits if "max_episode_steps" in limit), default=-1)
    return {name: value for name, value in kwargs.items() if name != "render_mode"} | {"max_episode_steps": steps}


def _spec_json(env: Any) -> str | None:
    """The environment's spec as JSON, from which Minari recreates it. None if the spec holds callables, as many do."""
    with contextlib.suppress(AttributeError, TypeError, ValueError):
        return env.spec.to_json() if kind_of(env) is EnvKind.SINGLE else None
    return None
