"""Makes a scene's rows from joint positions, for simulators that run MuJoCo's models on arrays of their own."""

import copy
import functools
from collections.abc import Mapping
from typing import Any

import numpy as np

from ...schema.trees import Array
from ...schema.values import to_numpy
from ...schema.write.flatten import Later, snapshot
from .capture import Capture, Models, View
from .mujoco_model import SOURCES


class StateScenes:
    """A state has rows of `qpos`, and may have those of other arrays of `MjData`, or of `MjModel`, by their names."""

    def __init__(self, model: Any, models: Models, view: View) -> None:
        import mujoco

        self._model, self._kinematics = copy.copy(model), mujoco.mj_kinematics
        self._data, self.capture = mujoco.MjData(self._model), Capture(models)
        self.capture.begin(self._model, self._data, view)
        self._first = self.capture.row()

    def rows(self, state: Mapping[str, Array]) -> dict[str, Any]:
        """A row of the scene for each of the state's. The writer's thread works them out, so nothing waits."""
        count, state = len(state["qpos"]), snapshot(state)
        varying = {name: self.capture.first[name] for name, own in SOURCES.items() if not state.keys().isdisjoint(own)}
        examples = {**self._first, **varying}
        computed = functools.cache(lambda: self._computed(state, examples, bool(varying)))
        return {
            name: Later(functools.partial(lambda name: computed()[name], name), example.dtype, (count, *example.shape))
            for name, example in examples.items()
        }

    def _computed(
        self, state: Mapping[str, Array], examples: Mapping[str, np.ndarray], varies: bool
    ) -> dict[str, np.ndarray]:
        model, data, count = self._model, self._data, len(state["qpos"])
        targets = {name: getattr(data if hasattr(data, name) else model, name) for name in state}
        pairs = [(own, to_numpy(state[name]).reshape(count, *own.shape)) for name, own in targets.items() if own.size]
        found = {name: np.repeat(example[None], count, 0) for name, example in examples.items()}
        for row in range(count):
            for target, values in pairs:
                target[:] = values[row]
            self._kinematics(model, data)
            for name, value in self.capture.row().items() if varies else [("poses", self.capture.poses())]:
                if name in found:
                    found[name][row] = value
        return found
