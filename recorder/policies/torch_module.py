"""Runs the module of a `TorchPolicy` on a batch: names its outputs, and adds a saliency mask."""

import contextlib
import copy
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.types import Device

from ...schema.errors import Error
from ...schema.trees import Array, Tree, arrays_of, is_tensor, map_arrays
from . import torch_distributions
from .device_transfer import resolve_device, to_host, to_tensors
from .module_state import SamplingCheck, eval_mode, preserving_state
from .saliency import Choices, gradient_saliency, no_gradient_error, occlusion_saliency
from .sampling import CHOICE_OUTPUTS

# From the scores to the action masks in their shape, or None.
LegalChoices = Callable[[Array], Array | None]


class Results(NamedTuple):
    """What the module returned for a batch."""

    action_output: str  # The output that determines the action.
    outputs: dict[str, Any]
    distribution: Any = None  # The object, if `action_output` is "distribution".

    def score(self) -> torch.Tensor:
        """The choices' scores, or else the deterministic action."""
        if self.distribution is None:
            return self.outputs[self.action_output]
        return torch_distributions.mode(self.distribution)


class Options(NamedTuple):
    """The arguments of a `TorchPolicy`. The device is checked only as it runs, since only the workers may have it."""

    names: tuple[str, ...]
    action_output: str  # The one of `names` that determines the action.
    preprocess: Callable[[Any], Any] | None
    device: Device
    saliency: str | None
    deterministic: bool
    has_action_table: bool


class ModuleRunner:
    """The module as it runs during a recording: the user's own, or a copy on another device."""

    def __init__(self, module: Callable[..., Any], options: Options) -> None:
        self._options, self._preprocess, device = options, options.preprocess, options.device
        tensors = [*module.parameters(), *module.buffers()] if isinstance(module, torch.nn.Module) else []
        module_device = tensors[0].device if tensors else torch.device("cpu")
        self.device = module_device if device is None else resolve_device(device)
        if isinstance(module, torch.nn.Module) and tensors and self.device != module_device:
            module = copy.deepcopy(module).to(self.device)
        self._follows_observations = device is None and not tensors
        self.module = module
        self._dtype = next((one.dtype for one in tensors if one.is_floating_point()), torch.get_default_dtype())
        self._input_dtype = None if options.preprocess else self._dtype  # None leaves the observations' own.
        must_not_sample = options.deterministic and options.action_output == "action"
        self._sampling_check = SamplingCheck(module) if must_not_sample else None

    def in_eval_mode(self) -> contextlib.AbstractContextManager[None]:
        return eval_mode(self.module) if isinstance(self.module, torch.nn.Module) else contextlib.nullcontext()

    def inputs(self, observations: Tree) -> Tree:
        """The observations as the module takes them. A function with no tensors of its own runs where they lie."""
        if self._follows_observations and type(observations) is not np.ndarray:
            self.device = next((one.device for one in arrays_of(observations) if is_tensor(one)), self.device)
        return to_tensors(observations, self.device, self._input_dtype)

    def forward(self, batch: Tree, count: int | None, legal: LegalChoices) -> Results:
        """Run the module on what `inputs` gave. `count` is the batch size, if it is known."""
        # Saliency comes first, because the pass that picks the action may change the observations or the module.
        mask = self._saliency_mask(batch, legal) if self._options.saliency else None
        with torch.no_grad():
            if self._sampling_check is None:
                results = self._run(batch, count)
            else:
                with self._sampling_check.watching(lambda inputs: self._run(inputs, count).score(), batch, self.device):
                    results = self._run(batch, count)
        if mask is not None:
            results.outputs["mask"] = mask
        return results

    def _run(self, batch: Tree, count: int | None) -> Results:
        """Run the module, and name its outputs."""
        names, output = self._options.names, self._options.action_output
        returned = self.module(self._preprocess(batch) if self._preprocess else batch)
        if isinstance(returned, Mapping) and all(name in returned for name in names):
            returned = [returned[name] for name in names]
        if not isinstance(returned, tuple | list) or (names == ("distribution",) and len(returned) > 1):
            returned = (returned,)
        outputs = dict(zip(names, returned, strict=False))
        distribution: Any = outputs.pop("distribution", None) if output == "distribution" else None
        if len(returned) != len(names) or not all(hasattr(value, "__array__") for value in outputs.values()):
            found = ", ".join(type(value).__name__ for value in returned)
            raise Error(
                f"the module returned ({found}), but output={names!r} calls for a tensor for each name. "
                "Name a torch.distributions object 'distribution', with no other output that gives the action."
            )
        if output == "distribution":  # It stays so if the object has no parameters that the analyzers know.
            output, parameters = torch_distributions.describe(distribution)
            outputs |= parameters
            if self._options.has_action_table and output not in CHOICE_OUTPUTS:
                raise Error(f"an action table needs choices to index it, and a {type(distribution).__name__} has none.")
        is_object = output == "distribution"
        shape = torch_distributions.action_shape(distribution) if is_object else tuple(outputs[output].shape)
        if len(shape) < (2 if output in CHOICE_OUTPUTS else 1) or count not in (None, shape[0]):
            raise Error(f"the module's {output} has shape {shape}. It must keep the batch as its first axis.")
        return Results(output, outputs, distribution if is_object else None)

    def _saliency_mask(self, batch: Tree, legal: LegalChoices) -> Tree:
        if not arrays_of(batch):
            raise Error("saliency needs observations that are arrays of numbers, or dicts or tuples of them.")

        def run(inputs: Tree) -> Results:
            with preserving_state(self.module, self.device):
                return self._run(map_arrays(torch.clone, inputs), len(arrays_of(inputs)[0]))

        def score(inputs: Tree) -> torch.Tensor:
            return run(inputs).score()

        # This pass also raises any error that has nothing to do with gradients, with its own traceback.
        with torch.no_grad():
            results, choices = run(batch), None
        if results.action_output in CHOICE_OUTPUTS:
            choices = Choices(results.action_output, to_tensors(legal(results.score()), self.device))
        if self._options.saliency == "occlusion":
            return occlusion_saliency(score, batch, choices)
        floats = map_arrays(lambda tensor: tensor if tensor.is_floating_point() else tensor.to(self._dtype), batch)
        try:
            if self._preprocess and not all(tensor.is_floating_point() for tensor in arrays_of(batch)):
                self._check_accepts_floats(self._preprocess, batch, floats)
            return gradient_saliency(score, floats, choices)
        except RuntimeError as error:
            raise no_gradient_error(str(error).splitlines()[0].rstrip(".")) from error

    def _check_accepts_floats(self, preprocess: Callable[[Any], Any], batch: Tree, floats: Tree) -> None:
        """Integers have no gradient, so `preprocess` is given floats. Raise if that changes its result."""
        preprocessed = []
        for inputs in (batch, floats):
            with preserving_state(None, self.device), torch.no_grad():
                preprocessed.append(tuple(arrays_of(preprocess(map_arrays(torch.clone, inputs)))))
        for from_integers, from_floats in zip(*to_host(tuple(preprocessed)), strict=True):
            if not np.allclose(from_integers, from_floats, rtol=1e-3, atol=1e-5, equal_nan=True):
                raise no_gradient_error("preprocess gives another result when integers arrive as floats")
