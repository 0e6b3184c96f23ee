"""Saliency of a Stable-Baselines3 agent, over the observation as it is stored."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from ....schema.trees import Tree, map_arrays
from ....schema.values import to_numpy
from ...seats import Seat
from ..saliency import Choices, gradient_saliency, occlusion_saliency
from ..turns import Rows
from .decisions import ActionSelector, Memory
from .inputs import Preprocessor

_SCORES = {"logits": "logits", "q_values": "q_values", "scores": "q_values"}  # Each output, and how it is compared.


class Saliency:
    """The normaliser is part of the function that is probed. Earlier frames and recurrent state are held fixed."""

    def __init__(self, method: str, preprocessor: Preprocessor, greedy: ActionSelector) -> None:
        self._measure = gradient_saliency if method == "gradient" else occlusion_saliency
        self._preprocessor = preprocessor
        self._greedy = greedy

    def masks(self, observations: Any, seats: Sequence[Seat], memories: list[Memory]) -> Any:
        """The mask of each row. `memories` are the seats' after preprocessing, and before the network ran."""
        given = observations if isinstance(observations, dict) else {None: observations}
        rows = []
        for row, memory in enumerate(memories):
            observation = {key: np.asarray(part)[row : row + 1] for key, part in given.items()}
            rows.append(self._mask(observation, seats[row].action_mask if seats else None, memory))
        masks = {key: np.concatenate([to_numpy(row[key]) for row in rows]) for key in rows[0]}
        return masks.get(None, masks)

    def _mask(self, observation: dict[Any, np.ndarray], action_mask: Any, memory: Memory) -> Any:
        def decide(varied: Any) -> dict[str, Any]:
            count = len(next(iter(varied.values())))
            inputs = self._preprocessor.differentiable(varied, observation, memory)
            memories = [dict(memory) for _ in range(count)]
            action, outputs = self._greedy.run(inputs, Rows(), memories, [action_mask] * count)
            return outputs | {"action": action}

        floats = {key: observation[key].astype(np.float32) for key in self._preprocessor.box_keys}
        batch: Tree = map_arrays(lambda array: torch.as_tensor(array, device=self._greedy.device), floats)
        with torch.no_grad():
            outputs = decide(batch)
        name = next(name for name in (*_SCORES, "mean", "action") if name in outputs)
        choices = Choices(_SCORES[name]) if name in _SCORES else None
        return self._measure(lambda varied: decide(varied)[name], batch, choices)
