"""Decides whether an environment's scene is recorded, and gives the rows of a vector's sub-environments."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

import numpy as np
from gymnasium.vector import AsyncVectorEnv

from ...schema.errors import Error
from ...schema.trees import Tree, rows_at
from ...schema.write.run_writer import RunWriter
from ..scenes.capture import Models, Row, default_view
from ..scenes.states import StateScenes
from .env_scene import EnvScene, has_physics, no_scene_error
from .layers import env_name, unwrap
from .simulators.interface import Simulator
from .simulators.recognise import simulator_class

_ROWS_BY_DEFAULT = 64  # Of an array simulator.


def check_has_scene(env: Any) -> None:
    """For `scene=True`: refuse an environment that has none."""
    kind = simulator_class(env)
    simulator = None if kind is None else kind(env)
    if simulator is None or (plain := simulator.plain_envs()):
        found = has_physics(env if simulator is None else plain[0])
    elif isinstance(vector := unwrap(env), AsyncVectorEnv):
        found = all(_call_in_sub_envs(vector, has_physics))
    else:
        found = simulator.mujoco_model() is not None
    if not found:
        raise no_scene_error(env)


class Scenes:
    """The scenes of one writer's episodes. `wanted` is the argument `scene`."""

    def __init__(self, writer: RunWriter, wanted: bool | None) -> None:
        self._writer, self._wanted, self._models = writer, wanted, Models(writer.store_asset)

    def of_env(self, env: Any) -> EnvScene | None:
        is_recorded = self._wanted is not False and has_physics(env)
        return EnvScene(env, self._models, functools.partial(self._on_failure, env)) if is_recorded else None

    def of_simulator(self, simulator: Simulator, count: int) -> "VectorScenes | None":
        """For its first `count` sub-environments."""
        if plain := simulator.plain_envs():
            scenes = [scene for env in plain[:count] if (scene := self.of_env(env))]
            return _InProcess(simulator, scenes) if len(scenes) == count else None
        if isinstance(vector := unwrap(simulator.env), AsyncVectorEnv):
            return _InSubprocesses(vector, count, self._writer) if self._wanted else None
        try:
            if self._wanted is not False and (model := simulator.mujoco_model()) is not None:
                states = StateScenes(model, self._models, default_view(model))
                return _FromStates(simulator, states, count if self._wanted else min(count, _ROWS_BY_DEFAULT))
        except Exception as error:
            self._on_failure(simulator.env, error)
        return None

    def _on_failure(self, env: Any, error: Exception) -> None:
        if self._wanted:
            _refuse(env, error)
        problem = f"the scene of {env_name(env)} cannot be read ({error})"
        self._writer.warn(f"{problem}. Its episodes are recorded without one.")


def _refuse(env: Any, error: Exception) -> None:
    raise Error(f"the scene of {env_name(env)} cannot be read ({error}). Record it with scene=False.") from error


class VectorScenes(Protocol):
    """The scenes of the first `count` sub-environments."""

    count: int
    needs_starts: bool = True

    def rows(self, starts: np.ndarray) -> Tree:
        """Their rows now. If it `needs_starts`, that marks the sub-environments that were just reset."""

    def finals(self) -> Tree:
        """Under same-step autoreset, the rows on which the latest step ended episodes, or None if they are lost."""
        return None


class _InProcess(VectorScenes):
    def __init__(self, simulator: Simulator, scenes: Sequence[EnvScene]) -> None:
        self._scenes, self.count = scenes, len(scenes)
        self._finals: dict[int, Row | None] = {}
        simulator.on_last_step = self._keep_final

    def rows(self, starts: np.ndarray) -> Tree:
        return _stacked(list(map(EnvScene.row, self._scenes, starts.tolist())))

    def finals(self) -> Tree:
        finals, self._finals = self._finals, {}
        return list(map(finals.get, range(self.count))) if finals else None

    def _keep_final(self, row: int) -> None:
        if row < self.count:
            self._finals[row] = self._scenes[row].row()


class _InSubprocesses(VectorScenes):
    def __init__(self, vector: AsyncVectorEnv, count: int, writer: RunWriter) -> None:
        self._vector, self.count, self._writer = vector, count, writer
        _call_in_sub_envs(vector, _start_capture)
        vector.set_attr("_rollbook_row", list(range(vector.num_envs)))

    def rows(self, starts: np.ndarray) -> Tree:
        found = self._vector.call("_rollbook_call", _captured, starts.tolist()[: self.count])[: self.count]
        for _, assets in found:
            for key, contents in assets.items():
                self._writer.store_asset(key, contents)
        return _stacked([row for row, _ in found])


class _WithCall:
    """Unpickles as a subclass whose instances can be handed a function. Gymnasium has no other way to send one."""

    def __init__(self, kind: type) -> None:
        self._kind = kind

    def __reduce__(self) -> tuple[Any, ...]:
        return _with_call, (self._kind,)


def _with_call(kind: type) -> type:
    return type(kind.__name__, (kind,), {"_rollbook_call": lambda env, function, *more: function(env, *more)})


def _call_in_sub_envs(vector: AsyncVectorEnv, function: Callable[[Any], Any]) -> Sequence[Any]:
    if not all(vector.call("has_wrapper_attr", "_rollbook_call")):
        vector.set_attr("__class__", list(map(_WithCall, vector.call("__getattribute__", "__class__"))))
    return vector.call("_rollbook_call", function)


def _start_capture(env: Any) -> None:
    env._rollbook_assets = {}
    env._rollbook_scene = EnvScene(env, Models(env._rollbook_assets.__setitem__), functools.partial(_refuse, env))


def _captured(env: Any, starts: list[bool]) -> tuple[Row | None, Mapping[str, Any]]:
    """In a subprocess: its row, and the assets that are new."""
    if (position := env.get_wrapper_attr("_rollbook_row")) >= len(starts):
        return None, {}
    row, assets = env._rollbook_scene.row(starts[position]), env._rollbook_assets.copy()
    env._rollbook_assets.clear()
    return row, assets


class _FromStates(VectorScenes):
    needs_starts = False

    def __init__(self, simulator: Simulator, scenes: StateScenes, count: int) -> None:
        self._simulator, self._scenes, self.count = simulator, scenes, count

    def rows(self, starts: np.ndarray) -> Tree:
        state = self._simulator.mujoco_state()
        return None if state is None else self._scenes.rows(rows_at(state, slice(self.count)))


def _stacked(rows: list[Any]) -> Tree:
    """Rows as one dict of arrays, if they are alike."""
    if len({row and (row["model"].tobytes(), *row) for row in rows}) > 1 or rows[0] is None:
        return rows
    return {name: np.array([row[name] for row in rows]) for name in rows[0]}
