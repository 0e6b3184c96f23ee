"""A torch module as a policy. torch is imported only when one is made."""

import contextlib
import copy
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from ...schema.errors import Error, missing_extra
from ...schema.records import PolicyFacts
from ...schema.values import to_numpy
from . import distributions
from .batches import Batch, leaves
from .device_transfer import as_kind_of, snapshot, to_host, to_tensors
from .distributions import CHOICE_OUTPUTS, ActionTable, Contexts
from .interface import BatchedPolicy, Context, Decision, policy_name
from .saliency import check_method

if TYPE_CHECKING:
    from torch.types import Device

    from .device_sampling import DeviceSampler
    from .torch_module import ModuleRunner

# The outputs that can determine the action. If a module returns several, the first of these is used.
_ACTION_OUTPUTS = ("action", "logits", "probs", "q_values", "mean", "distribution")


def _require_torch() -> None:
    try:
        import torch  # noqa: F401
    except ImportError:
        raise missing_extra("TorchPolicy", "torch") from None


class TorchPolicy(BatchedPolicy):
    """Runs a module on batches of observations, picks actions, and stores everything that it returned.

    Args:
        module: Runs in eval mode without gradients, and is left as it was found.
        output: What the module returns: "probs", "logits", "q_values" (always greedy), "action", or
            "distribution" for a `torch.distributions` object. For a tuple of results, a name for each:
            ("logits", "value"), or ("mean", "std") for a Gaussian.
        actions: A table whose row i is the action for choice i. The index is stored as `choice`.
        deterministic: Take the most likely choice, or the mean, in place of a sample. With
            output="action", a module that samples is refused.
        preprocess: Gets the batch as a tensor on the device, in its stored dtype. The default casts it
            to the module's dtype, and never rescales.
        device: Where to run, by default where the module is. On any other device, a copy of it runs.
        saliency: Also store a saliency map as `mask`, scaled on each step so that its peak is 1.
            It measures what changes the action, or the lead of the best legal choice over the others.
            "gradient" is the absolute gradient of that. "occlusion" is how much it changes when a patch
            is hidden: 256 more passes, and no gradient needed. Neither changes an action.
    """

    def __init__(
        self,
        module: Callable[..., Any],
        *,
        output: str | Sequence[str],
        actions: Any = None,
        deterministic: bool = False,
        preprocess: Callable[[Any], Any] | None = None,
        device: "Device" = None,
        saliency: str | None = None,
    ) -> None:
        _require_torch()
        if not callable(module):
            raise Error(f"TorchPolicy takes a module, not a {type(module).__name__}. Load the weights into one.")
        self._output_names = (output,) if isinstance(output, str) else tuple(output)
        self._action_output = next((name for name in _ACTION_OUTPUTS if name in self._output_names), "")
        if not self._action_output or (self._action_output == "mean" and "std" not in self._output_names):
            raise Error(
                "output must name 'probs', 'logits', 'q_values', 'action', 'distribution', or 'mean' and 'std', "
                f"not {output!r}."
            )
        if len(set(self._output_names)) < len(self._output_names):
            raise Error(f"output names one result twice: {output!r}.")
        if actions is not None and self._action_output in ("action", "mean"):
            raise Error(f"an action table needs choices to index it, and output={output!r} gives none.")
        check_method(saliency)
        if saliency is not None and "mask" in self._output_names:
            raise Error("the module returns a mask of its own, which saliency= would replace. Give it another name.")
        self._saliency = saliency
        self._module = module
        self._table = None if actions is None else _as_action_table(actions)
        self._table_has_dtype = hasattr(actions, "dtype") or hasattr(next(iter(actions or [0])), "dtype")
        self._deterministic = deterministic or self._action_output == "q_values"
        self._preprocess = preprocess
        self._requested_device = device  # Validated later, since the device may exist only on the workers.
        self._runner: ModuleRunner | None = None  # Set during a recording.

    def __repr__(self) -> str:
        settings = f"output={'+'.join(self._output_names)}, deterministic={self._deterministic}"
        settings += f", saliency={self._saliency}" if self._saliency else ""
        return f"TorchPolicy({policy_name(self._module)}, {settings})"

    def __call__(self, observations: Any, context: Sequence[Context] | None = None) -> Decision:
        if (runner := self._runner) is None:
            with self._prepared():
                return self(observations, context)
        legal = functools.partial(distributions.legal_choices, context, table=self._table)
        batch = to_tensors(observations, runner.device, runner.input_dtype)
        output, outputs, distribution = runner.forward(batch, len(context) if context else None, legal)
        if distribution is not None:
            return self._sample_distribution(distribution, outputs, context)
        outputs = to_host(outputs)
        if output == "action":
            return Decision(outputs.pop("action"), **outputs)
        if output == "mean":
            mean = outputs["mean"]
            outputs["std"] = np.broadcast_to(outputs["std"], mean.shape)
            action, log_prob = distributions.sample_gaussian(mean, outputs["std"], context, self._deterministic)
            return Decision(action, **{"log_prob": log_prob} | outputs)
        space = distributions.action_space_of(context)
        choice, sampled = distributions.choose(output, outputs[output], context, self._table, self._deterministic)
        self._check_choices(output, outputs[output].shape[-1], space)
        return _decision_for_choice(self._to_actions(choice, space), choice, outputs, sampled)

    def _can_open_native(self) -> bool:
        """Whether the actions are arrays of numbers, and no subclass has a `__call__` that would be passed over."""
        if type(self).__call__ is not TorchPolicy.__call__:
            return False
        return self._table is None or (isinstance(self._table, np.ndarray) and self._table.dtype.kind in "biuf")

    @contextlib.contextmanager
    def _open_native(self, space: Any, rng: np.random.Generator) -> Iterator[Callable[..., Decision]]:
        """The action is in the observations' kind of array, and the outputs are tensors on the module's device."""
        with self._prepared() as runner:
            from .device_sampling import DeviceSampler

            table = None if self._table is None else self._to_actions(np.arange(len(self._table)), space)
            sampler = DeviceSampler(runner.device, space, table, self._deterministic, rng)
            yield functools.partial(self._decide_on_device, runner, sampler, space)
            sampler.finish()

    def _decide_on_device(
        self, runner: "ModuleRunner", sampler: "DeviceSampler", space: Any, observations: Batch, action_mask: Any = None
    ) -> Decision:
        example = leaves(observations)[0]
        legal = functools.partial(sampler.legal_choices, action_mask)
        # A copy, since `preprocess` or the module may work in place, and these may be the simulator's own state.
        batch = snapshot(to_tensors(observations, runner.device, runner.input_dtype))
        output, outputs, distribution = runner.forward(batch, len(example), legal)
        outputs = to_tensors(outputs, runner.device)
        if output == "action":
            decision = Decision(outputs.pop("action"), **outputs)
        elif output in CHOICE_OUTPUTS:
            self._check_choices(output, outputs[output].shape[-1], space)
            choice, sampled = sampler.choose(output, outputs[output], action_mask)
            decision = _decision_for_choice(sampler.actions_for(choice), choice, outputs, sampled)
        else:
            if output == "mean":
                outputs["std"] = outputs["std"].broadcast_to(outputs["mean"].shape)
                action, log_prob = sampler.sample_gaussian(outputs["mean"], outputs["std"])
            else:
                action, log_prob = sampler.sample_distribution(distribution)
                if action_mask is not None and not action.is_floating_point():
                    raise Error(distributions.cannot_mask(distribution))
            decision = Decision(action, **{"log_prob": log_prob} | outputs)
        decision.action = as_kind_of(decision.action, example)
        return decision

    def _policy_facts(self) -> PolicyFacts:
        listed = distributions.discrete_actions(self._table)
        return {} if listed is None else {"action_table": listed.tolist()}

    @contextlib.contextmanager
    def _prepared(self) -> Iterator["ModuleRunner"]:
        _require_torch()  # Checked again, since a worker on another machine may not have torch.
        from .torch_module import ModuleRunner

        runner = ModuleRunner(
            self._module,
            self._requested_device,
            self._output_names,
            self._action_output,
            self._preprocess,
            self._saliency,
            needs_choices=self._table is not None,
            must_not_sample=self._deterministic and self._action_output == "action",
        )
        previous, self._runner = self._runner, runner
        try:
            with runner.in_eval_mode():
                yield runner
        finally:
            self._runner = previous

    def _sample_distribution(self, distribution: Any, outputs: dict[str, Any], context: Contexts) -> Decision:
        import torch

        from .torch_distributions import action_shape, choose, draw_rows

        generators = distributions.row_generators(context, action_shape(distribution)[0])
        with torch.no_grad():
            chosen = choose(distribution, None if self._deterministic else functools.partial(draw_rows, generators))
        (action, log_prob), outputs = to_host((chosen, outputs))
        if not np.isfinite(action).all():
            raise Error(distributions.BAD_SAMPLE)
        if action.dtype.kind == "i" and any(row.action_mask is not None for row in context or ()):
            raise Error(distributions.cannot_mask(distribution))
        return Decision(distributions.clipped(action, context), **{"log_prob": log_prob} | outputs)

    def _check_choices(self, output: str, choices: int, space: Any) -> None:
        """Raise unless indices into the module's `choices` scores can be turned into actions."""
        table = self._table
        sizes = len(table) if table is not None else getattr(space, "nvec", getattr(space, "n", choices))
        expected = sizes.max() if isinstance(sizes, np.ndarray) else sizes
        if not (table is None and type(space).__name__ == "MultiBinary") and choices != expected:
            source = "the action table has" if table is not None else f"{space} takes"
            raise Error(f"the module's {output} cover {choices} choices, but {source} {expected}.")
        if table is None and hasattr(space, "low"):
            raise Error(f"{space} takes no index. Give actions=, a table with the action for each choice.")

    def _to_actions(self, choice: np.ndarray, space: Any) -> Any:
        """The environment's actions for indices into the module's scores."""
        table = self._table
        if table is None:
            start = getattr(space, "start", 0)
            return choice + start if (start.any() if isinstance(start, np.ndarray) else start) else choice
        if isinstance(table, list):
            return [copy.deepcopy(table[index]) for index in choice]
        if self._table_has_dtype or not hasattr(space, "low"):
            return table[choice]
        return table[choice].astype(space.dtype)


def _decision_for_choice(action: Any, choice: Any, outputs: dict[str, Any], sampled: dict[str, Any]) -> Decision:
    """The module's own outputs win over those that describe the sampling."""
    added = sampled if action is choice else sampled | {"choice": choice}
    return Decision(action, **outputs, **{name: value for name, value in added.items() if name not in outputs})


def _as_action_table(actions: Any) -> ActionTable:
    """An array if the rows are numbers, otherwise a list of them."""
    if hasattr(actions, "__array__"):
        return to_numpy(actions).copy()
    with contextlib.suppress(ValueError):
        if (array := np.array(actions)).dtype.kind in "biuf":
            return array
    return list(actions)
