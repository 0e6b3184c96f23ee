"""`Database.wrap`, and its wrapper for a plain Gymnasium environment."""

from collections.abc import Callable, Mapping
from typing import Any

import gymnasium

from ...schema.arguments import whole_number
from ...schema.description import describe_run
from ...schema.errors import Error
from ...schema.run import created_run
from ...schema.storage.catalog import Catalog
from ...schema.write.new_run import start_run
from ..envs import environments
from ..envs.describe import describe_env, env_modules
from ..envs.environments import EnvKind, kind_of
from ..envs.layers import comes_from
from ..envs.scenes import check_has_scene
from ..envs.simulators.brax import FunctionalBrax
from ..envs.simulators.interface import Simulator
from ..envs.simulators.isaac_lab import RslRl
from ..envs.simulators.recognise import open_simulator, refuse_for_plain_env
from ..envs.simulators.vmas import Vmas
from ..options import check_scene, episodes_with_frames
from ..seats import NO_OUTPUTS
from .session import RecordedPlainEnv, WrapperSession
from .simulators import RecordedBatchedEnv, RecordedRslRlEnv, RecordedSimulator, RecordedVectorEnv, RecordedVmasEnv


def wrap(
    catalog: Catalog,
    env: Any,
    frames: bool | int,
    constants: Mapping[str, Any] | None,
    flush_every: float,
    autoreset: str | None,
    subset: int | None,
    scene: bool | None,
    **run_fields: Any,
) -> Any:
    """Create a run, and wrap `env` so that it records into it, as `Database.wrap` describes."""
    with_frames = episodes_with_frames(frames)
    if not environments.is_instance(env):
        raise Error(f"wrap takes an environment that you have made, not {env!r:.80}.")
    if not isinstance(run_fields["policy"], str | None):
        raise Error("wrap's policy is a name to show, given as text. Your own loop calls the policy itself.")
    environments.check_env(env, with_frames > 0)
    subset = None if subset is None else whole_number("subset", subset, 1)
    if (kind := kind_of(env)) is not EnvKind.VECTOR:
        refuse_for_plain_env(env, autoreset=autoreset, subset=subset)
    if check_scene(scene):
        check_has_scene(env)
    wrapper: Callable[[Any, WrapperSession], Any]
    if kind is EnvKind.VECTOR:
        wrapper = _wrapper_for(open_simulator(env, autoreset, with_frames > 0))
    elif kind is not EnvKind.SINGLE:
        from .multi_agent import RecordedParallelEnv, RecordedTurnBasedEnv

        wrapper = RecordedParallelEnv if kind is EnvKind.PARALLEL else RecordedTurnBasedEnv
    elif isinstance(env, gymnasium.Env):
        wrapper = RecordedEnv
    else:
        raise Error(f"wrap needs a gymnasium.Env, and {type(env).__name__} is not one. Use db.writer.")
    run = describe_run(**run_fields, modules=env_modules(env), **describe_env(env, None))
    writer = start_run(catalog.folder, run, constants, flush_every, with_frames=with_frames)
    return wrapper(env, WrapperSession(writer, created_run(catalog, run), with_frames, autoreset, subset, scene))


def _wrapper_for(simulator: Simulator) -> type[RecordedSimulator]:
    if isinstance(simulator, FunctionalBrax):
        raise simulator.error(
            "is pure functions, whose steps a wrapper cannot see once they are compiled. Use db.record, or wrap "
            "Brax's VectorGymWrapper, or store the result of your own scan with db.writer and add_rollout."
        )
    if comes_from(simulator.env, "stable_baselines3"):
        from .sb3 import RecordedVecEnv

        return RecordedVecEnv
    if isinstance(simulator.env, gymnasium.vector.VectorEnv):
        return RecordedVectorEnv
    if isinstance(simulator.env, gymnasium.Env):
        return RecordedBatchedEnv
    if isinstance(simulator, RslRl):
        return RecordedRslRlEnv
    return RecordedVmasEnv if isinstance(simulator, Vmas) else RecordedSimulator


class RecordedEnv(RecordedPlainEnv, gymnasium.Wrapper[Any, Any, Any, Any]):
    """A `gymnasium.Env` that records its episodes."""

    def step(self, action: Any) -> Any:
        session, adapter = self._session, self._adapter
        with session.locked(), session:
            if session.play is None:
                session.on_unrecorded_step()
                return self.env.step(action)
            adapter.seat.take(action, session.take_outputs()[""] if session.outputs else NO_OUTPUTS)
            result = self.env.step(action)
            if not adapter.on_step(result):
                session.play = None
        return result
