"""Looks through an environment's wrappers."""

from typing import Any

import gymnasium


def layers_of(env: Any) -> list[Any]:
    """An environment's wrappers from the outside in, and last the environment itself."""
    layers = [env]
    while (inner := _inner_env(layers[-1])) is not None:
        layers.append(inner)
    return layers


def _inner_env(env: Any) -> Any:
    if isinstance(env, gymnasium.vector.SyncVectorEnv):
        return env.envs[0]
    if isinstance(env, gymnasium.Wrapper | gymnasium.vector.VectorWrapper):
        return env.env
    own = getattr(env, "__dict__", {})
    if "step_wait" in dir(type(env)) and "envs" in own:  # Stable-Baselines3's DummyVecEnv.
        return env.envs[0]
    if unwrap(env) is not env:  # Other libraries' wrappers share no base class.
        return next((own[name] for name in ("env", "aec_env", "venv", "_env") if own.get(name) is not None), None)
    return None


def unwrap(env: Any) -> Any:
    return getattr(env, "unwrapped", env)


def comes_from(value: object, package: str) -> bool:
    """Whether a value's class, or one of its bases, is defined in this package."""
    return any(kind.__module__.partition(".")[0] == package for kind in type(value).__mro__)


def env_name(env: Any) -> str:
    """An environment's id or, failing that, its name or class name."""
    unwrapped = unwrap(env)
    if isinstance(unwrapped, gymnasium.vector.SyncVectorEnv) and unwrapped.spec is None:
        return env_name(unwrapped.envs[0])
    metadata_name = (getattr(env, "metadata", None) or {}).get("name")  # PettingZoo keeps the name here.
    spec = getattr(unwrapped, "spec", None) or getattr(env, "spec", None)
    return getattr(spec, "id", None) or (metadata_name if isinstance(metadata_name, str) else type(unwrapped).__name__)


def render_mode_problem(env: Any) -> str | None:
    """Why an environment cannot give frames, to follow its name in an error, or None if its render_mode allows them."""
    if (mode := getattr(env, "render_mode", None)) == "rgb_array":
        return None
    cure = "Make it with render_mode='rgb_array', or record without frames."
    return f"cannot give frames: its render_mode is {mode!r}. {cure}"
