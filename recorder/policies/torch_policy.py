"""A torch module as a policy. torch is imported only when one is made."""

import contextlib
import copy
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from ...schema.errors import Error, missing_extra
from ...schema.records import PolicyFacts
from ...schema.trees import Array, Tree
from ...schema.values import to_numpy
from ...schema.write.flatten import snapshot
from . import sampling
from .device_transfer import as_kind_of
from .interface import BatchedPolicy, Context, call_text, check_saliency, policy_name, rows_for
from .sampling import ActionTable
from .stream import library_of
from .turns import Decide, Decision, Rows, Turn

if TYPE_CHECKING:
    from torch.types import Device

    from .torch_module import ModuleRunner

# The outputs that can determine the action. If a module returns several, the first of these is used.
_ACTION_OUTPUTS = ("action", "logits", "probs", "q_values", "mean", "distribution")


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
        try:
            import torch  # noqa: F401
        except ImportError:
            raise missing_extra("TorchPolicy", "torch") from None
        from .torch_module import Options

        if not callable(module):
            raise Error(f"TorchPolicy takes a module, not a {type(module).__name__}. Load the weights into one.")
        names = (output,) if isinstance(output, str) else tuple(output)
        action_output = next((name for name in _ACTION_OUTPUTS if name in names), "")
        if not action_output or (action_output == "mean" and "std" not in names):
            raise Error(
                "output must name 'probs', 'logits', 'q_values', 'action', 'distribution', or 'mean' and 'std', "
                f"not {output!r}."
            )
        if len(set(names)) < len(names):
            raise Error(f"output names one result twice: {output!r}.")
        if actions is not None and action_output in ("action", "mean"):
            raise Error(f"an action table needs choices to index it, and output={output!r} gives none.")
        check_saliency(saliency)
        if saliency is not None and "mask" in names:
            raise Error("the module returns a mask of its own, which saliency= would replace. Give it another name.")
        self._module, self._saliency = module, saliency
        self._table = None if actions is None else _as_action_table(actions)
        self._table_has_dtype = hasattr(actions, "dtype") or hasattr(next(iter(actions or [0])), "dtype")
        self._deterministic = deterministic = deterministic or action_output == "q_values"
        self._given = Options(names, action_output, preprocess, device, saliency, deterministic, actions is not None)
        self._runner: ModuleRunner | None = None  # Set during a recording.

    def __repr__(self) -> str:
        return call_text("TorchPolicy", policy_name(self._module), self._options())

    def __call__(self, observations: Any, context: Sequence[Context] | None = None) -> Decision:
        if self._runner is None:
            with self._opened():
                return self(observations, context)
        return self._decide(self._runner, observations, rows_for(context))

    @property
    def _function(self) -> Callable[..., Any]:
        return self._module if self._runner is None else self._runner.module

    def _takes_arrays(self) -> bool:
        """Whether the actions are arrays of numbers, and no subclass has a `__call__` that would be passed over."""
        has_numbers = self._table is None or (isinstance(self._table, np.ndarray) and self._table.dtype.kind in "biuf")
        return has_numbers and type(self).__call__ is TorchPolicy.__call__

    def _decide(self, runner: "ModuleRunner", observations: Tree, rows: Rows) -> Decision:
        def legal(scores: Array) -> Array | None:
            return sampling.legal_choices(rows, rows.placed({"": scores})[""], self._table)

        batch, count = runner.inputs(observations), len(rows.seats) or None
        if count is None and isinstance(rows, Turn):
            # A copy, since `preprocess` or the module may work in place, and these may be the simulator's own state.
            batch, count = snapshot(batch), len(rows.steps())
        output, outputs, distribution = runner.forward(batch, count, legal)
        if distribution is not None:
            return self._sample_distribution(distribution, outputs, rows)
        outputs = rows.placed(outputs)
        if output == "action":
            return Decision(outputs.pop("action"), **outputs)
        if output == "mean":
            mean = outputs["mean"]
            outputs["std"] = library_of(mean).broadcast_to(outputs["std"], mean.shape)
            action, log_prob = sampling.sample_gaussian(mean, outputs["std"], rows, self._deterministic)
            return Decision(action, **{"log_prob": log_prob} | outputs)
        choice, sampled = sampling.choose(output, outputs[output], rows, self._table, self._deterministic)
        self._check_choices(output, outputs[output].shape[-1], rows.action_space)
        action = self._to_actions(choice, rows.action_space)
        added = sampled if action is choice else sampled | {"choice": choice}
        return Decision(action, **outputs, **{name: value for name, value in added.items() if name not in outputs})

    def _options(self) -> dict[str, str | bool]:
        saliency = {"saliency": self._saliency} if self._saliency else {}
        return {"output": "+".join(self._given.names), "deterministic": bool(self._deterministic), **saliency}

    def _contents(self) -> object:
        return self._table, (preprocess := self._given.preprocess), preprocess and policy_name(preprocess)

    def _policy_facts(self) -> PolicyFacts:
        listed = sampling.discrete_actions(self._table)
        return {} if listed is None else {"action_table": listed.tolist()}

    @contextlib.contextmanager
    def _opened(self) -> Iterator[Decide]:
        from .torch_module import ModuleRunner

        runner = ModuleRunner(self._module, self._given)
        previous, self._runner = self._runner, runner
        try:
            with runner.in_eval_mode():
                if type(self).__call__ is TorchPolicy.__call__:
                    yield lambda turn: turn.take(self._decide(runner, turn.observations(), turn))
                else:
                    yield self._decide_turn
        finally:
            self._runner = previous

    def _sample_distribution(self, distribution: Any, outputs: dict[str, Array], rows: Rows) -> Decision:
        import torch

        from .torch_distributions import choose, draw_rows

        with torch.no_grad():
            action, log_prob = choose(distribution, None if self._deterministic else functools.partial(draw_rows, rows))
        if not action.is_floating_point() and rows.masks() is not None:
            kind = type(distribution).__name__
            raise Error(f"an action mask cannot be applied to a {kind}. Return a Categorical, or its logits.")
        is_float, outputs = action.is_floating_point(), rows.placed({"action": action, "log_prob": log_prob} | outputs)
        action = outputs.pop("action")
        problem = "the module's distribution gave NaN or infinity. Check its parameters, and the observations."
        rows.require(library_of(action).isfinite(action), problem)
        action = sampling.at_least_float32(action) if is_float else action
        return Decision(sampling.clipped(action, rows.action_space), **outputs)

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

    def _to_actions(self, choice: Array, space: Any) -> Tree:
        """The environment's actions for indices into the module's scores."""
        table = self._table
        if table is None:
            start = getattr(space, "start", 0)
            has_start = start.any() if isinstance(start, np.ndarray) else start
            return choice + as_kind_of(np.asarray(start), choice) if has_start else choice
        if isinstance(table, list):
            return [copy.deepcopy(table[index]) for index in choice]
        table = table if self._table_has_dtype or not hasattr(space, "low") else table.astype(space.dtype)
        return as_kind_of(table, choice)[choice] if table.dtype.kind in "biuf" else table[choice]


def _as_action_table(actions: Any) -> ActionTable:
    """An array if the rows are numbers, otherwise a list of them."""
    if hasattr(actions, "__array__"):
        return to_numpy(actions).copy()
    with contextlib.suppress(ValueError):
        if (array := np.array(actions)).dtype.kind in "biuf":
            return array
    return list(actions)
