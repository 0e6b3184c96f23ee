"""Turns the `env` argument (an id, a spec, a function or an instance) into checked environments."""

import contextlib
import enum
import importlib
import importlib.util
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import gymnasium
from gymnasium.envs.registration import EnvSpec, load_env_creator, parse_env_id

from ...schema.errors import Error, missing_extra, naming_extras, suggest
from .layers import comes_from, env_name, layers_of, render_mode_problem, unwrap
from .simulators.recognise import simulator_class
from .zoo_wrappers import Wrappers, ZooWrappers, is_applied

# The extra of rollbook that installs what each family of environments needs.
_EXTRAS = {"gymnasium.envs.box2d": "box2d", "gymnasium.envs.mujoco": "mujoco"}


class EnvKind(enum.Enum):
    """The API that an environment follows."""

    SINGLE = enum.auto()  # gymnasium.Env
    VECTOR = enum.auto()  # gymnasium.vector.VectorEnv, or another array simulator
    PARALLEL = enum.auto()  # pettingzoo.ParallelEnv
    TURN_BASED = enum.auto()  # pettingzoo.AECEnv


class Wrapped(NamedTuple):
    """An `env` in any other form, and wrappers of the RL Zoo. A single agent's gets those that it lacks."""

    env: Any
    wrappers: Wrappers


def kind_of(env: Any) -> EnvKind:
    """An environment's API. PettingZoo's are recognised by their attributes, so that it need not be imported."""
    if simulator_class(env) is not None:
        return EnvKind.VECTOR
    if not isinstance(env, gymnasium.Env) and callable(getattr(env, "action_space", None)):
        return EnvKind.TURN_BASED if hasattr(type(env), "agent_iter") else EnvKind.PARALLEL
    return EnvKind.SINGLE


def is_instance(env: Any) -> bool:
    """Whether `env` is an environment, as opposed to an id, spec, class or function that makes one."""
    env = env.env if isinstance(env, Wrapped) else env
    return not (isinstance(env, str | EnvSpec | type) or (callable(env) and not hasattr(env, "step")))


def is_registered(name: str | None) -> bool:
    """Whether `name` is exactly a registered Gymnasium id. No module that it names is imported."""
    with contextlib.suppress(Error):
        return isinstance(name, str) and ":" not in name and _find_spec(name).id == name
    return False


def resolve_id(env: Any) -> Any:
    """Replace an id with its spec, for a process that lacks this one's registrations. Other values pass through."""
    if isinstance(env, Wrapped):
        return env._replace(env=resolve_id(env.env))
    return _find_spec(env) if isinstance(env, str) else env


@contextlib.contextmanager
def opened(env: Any, env_kwargs: Mapping[str, Any] | None, count: int, frames: bool) -> Iterator[list[Any]]:
    """Yield `count` environments, or one array simulator. Those made here are closed on exit; the user's stays open."""
    if env_kwargs is not None and not isinstance(env_kwargs, Mapping):
        raise Error(f"env_kwargs must be a dict, not {env_kwargs!r:.80}.")
    kwargs, (env, wrappers) = dict(env_kwargs or {}), env if isinstance(env, Wrapped) else (env, ())
    with contextlib.ExitStack() as closing:
        if not is_instance(env):
            envs: list[Any] = []
            while len(envs) < count and not (envs and kind_of(envs[0]) is EnvKind.VECTOR):
                made = _make(env, kwargs, frames) if isinstance(env, str | EnvSpec) else env(**kwargs)
                closing.callback(close_env, made)
                check_env(made, frames)
                if any(made is other for other in envs):
                    raise Error("the function given as env returned the same environment twice. Make a new one.")
                envs.append(made)
        elif kwargs:
            raise Error("env_kwargs cannot apply to an environment that is already made. Pass its id instead.")
        elif count > 1 and kind_of(env) is not EnvKind.VECTOR:
            raise Error("num_envs needs an id or a function that makes an environment, not a single instance.")
        else:
            check_env(env, frames)
            envs = [env]
        missing = [wrapper for wrapper in wrappers if not is_applied(wrapper, layers_of(envs[0]))]
        yield [ZooWrappers(one, missing) for one in envs] if missing and kind_of(envs[0]) is EnvKind.SINGLE else envs


def check_env(env: Any, frames: bool) -> None:
    """Refuse an environment that cannot be recorded."""
    if kind_of(env) is EnvKind.VECTOR:
        return  # `open_simulator` checks it.
    if comes_from(env, "gym"):
        raise Error("this is an old Gym environment. Step it yourself, and store the episodes with db.writer.")
    if hasattr(env, "step_env") and hasattr(env, "default_params"):
        raise Error(
            "this is a gymnax environment, which is pure functions. Put it in gymnax's GymnaxToVectorGymWrapper, "
            "or store the result of your own scan with db.writer and add_rollout."
        )
    if hasattr(env, "observation_spec") and not hasattr(env, "observation_space"):
        raise Error(
            "this is a dm_env environment. Shimmy makes a Gymnasium one of it: pip install shimmy, and pass "
            "shimmy.DmControlCompatibilityV0(env), or an id such as 'shimmy:dm_control/cartpole-balance-v0'."
        )
    if not all(hasattr(env, name) for name in ("reset", "step", "action_space", "observation_space")):
        raise Error(
            f"env must be a Gymnasium id, an environment, or a function that makes one, not {env!r:.80}. "
            "For another simulator, use db.writer."
        )
    if frames and (problem := render_mode_problem(env)):
        raise Error(f"{env_name(env)} {problem}")


def _make(env: str | EnvSpec, kwargs: dict[str, Any], frames: bool) -> Any:
    spec = _find_spec(env) if isinstance(env, str) else env
    entry_point = str(spec.entry_point)
    try:
        if frames:
            creator = load_env_creator(entry_point) if isinstance(spec.entry_point, str) else spec.entry_point
            modes = getattr(creator, "metadata", {"render_modes": ["rgb_array"]})
            if isinstance(modes, dict) and "rgb_array" not in modes.get("render_modes", ()):
                raise Error(f"{spec.id} cannot render 'rgb_array' frames. Record it without frames.")
            kwargs = {"render_mode": "rgb_array"} | kwargs
        return gymnasium.make(spec, **kwargs)
    except (gymnasium.error.DependencyNotInstalled, ImportError) as error:
        for package, extra in _EXTRAS.items():
            if entry_point.startswith(package):
                raise missing_extra(spec.id, extra) from None
        raise Error(f"{spec.id} cannot be made: {error}") from error
    except TypeError as error:
        if "keyword argument" not in str(error):
            raise
        raise Error(f"{spec.id} does not take these env_kwargs: {str(error).partition(' was raised')[0]}.") from None


def _find_spec(env_id: str) -> EnvSpec:
    """The spec for "Name-v0", "Name" (the latest version) or "module:Name-v0" (which imports the module)."""
    module, _, name = env_id.rpartition(":")
    if module:
        try:
            with naming_extras(env_id):
                importlib.import_module(module)
        except ModuleNotFoundError as error:
            raise Error(f"cannot import {module!r} for the environment {env_id!r}: {error}.") from None
    if name not in gymnasium.registry and importlib.util.find_spec("ale_py"):
        importlib.import_module("ale_py")  # This import registers the Atari environments.
    if name in gymnasium.registry:
        return gymnasium.registry[name]
    if (name.startswith("ALE/") or "NoFrameskip-" in name) and not importlib.util.find_spec("ale_py"):
        raise missing_extra(name, "atari")
    with contextlib.suppress(gymnasium.error.Error):
        namespace, stem, version = parse_env_id(name)
        versions = [spec for spec in gymnasium.registry.values() if (spec.namespace, spec.name) == (namespace, stem)]
        if versions and version is None:
            return max(versions, key=lambda spec: spec.version or 0)
    raise Error(
        f"there is no environment {name!r}. {suggest(name, gymnasium.registry, 'environments')} "
        "For one that a package registers, write 'package:Name-v0'."
    )


def close_env(env: Any, **kwargs: Any) -> None:
    # Brax's Gym wrappers hold nothing to release, and the `close` that the vector inherits raises AttributeError.
    is_brax = type(unwrap(env)).__module__ == "brax.envs.wrappers.gym"
    if hasattr(env, "close") and not is_brax:
        env.close(**kwargs)
