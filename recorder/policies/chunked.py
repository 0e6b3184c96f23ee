"""`chunked`: a policy from a function that plans several actions at a time."""

import time
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from ...schema.arguments import whole_number
from ...schema.errors import Error
from ...schema.layout import PLAN_SECONDS
from ...schema.trees import Tree, leaves_of, map_leaves
from ...schema.values import to_numpy
from ...schema.write.flatten import rows_of
from ..seats import NO_OUTPUTS, Seat
from .interface import BatchedPolicy, Context, EnvSettings, JointPolicy, MarkedFunction, call_text, policy_name
from .turns import Decision, Turn, off_the_gpu, stack

if TYPE_CHECKING:
    from gymnasium import Space


class Chunked(MarkedFunction, BatchedPolicy):
    """Each seat's `ahead` has the actions to come.

    For an ensemble, each of its items is a list: what each plan so far has for that step, oldest first.
    """

    def __init__(self, function: Callable[..., Any], execute: int | None, ensemble: float | None) -> None:
        super().__init__(function)
        self._execute, self._ensemble = execute, ensemble
        self._inner = function if isinstance(function, BatchedPolicy) else BatchedPolicy()
        self._checkpoint = self._inner._checkpoint

    def __call__(self, observations: Any, context: Any = None) -> Any:
        raise Error("a chunked policy keeps a plan for each episode, so give it to record, and do not call it.")

    def __repr__(self) -> str:
        return call_text("chunked", policy_name(self._function), self._options())

    def _options(self) -> dict[str, str | bool]:
        given = {"execute": self._execute, "ensemble": self._ensemble}
        return {name: str(value) for name, value in given.items() if value is not None}

    def _env_settings(self) -> EnvSettings | None:
        return self._inner._env_settings()

    def _check_spaces(self, observation_space: "Space[Any] | None", action_space: "Space[Any] | None") -> None:
        if self._ensemble is not None and getattr(getattr(action_space, "dtype", None), "kind", "f") != "f":
            raise Error(f"ensemble averages actions, which {action_space} does not allow. Use execute.")

    def _decide_turn(self, turn: Turn) -> None:
        asking = [seat for seat in turn.seats if self._ensemble is not None or not seat.ahead]
        groups = [asking] if asking and self._inner is self._function else [[seat] for seat in asking]
        planned: dict[Seat, dict[str, Tree]] = {}
        for seats in groups:
            try:
                planned |= dict(zip(seats, self._ask(seats), strict=True))
            except Error as error:
                raise seats[0].error_at_step(error) from None
        for seat in turn.seats:
            action = seat.ahead.pop(0)
            if self._ensemble is not None:
                weights = np.exp(-self._ensemble * (np.arange(len(action)) - (self._ensemble < 0) * (len(action) - 1)))
                action = map_leaves(lambda rows: _mean(rows, weights), stack(action))  # noqa: B023
            seat.decide(action, planned.get(seat, NO_OUTPUTS))

    def _ask(self, seats: Sequence[Seat]) -> Iterator[dict[str, Tree]]:
        """Call the function once, queue each seat's actions, and yield its outputs."""
        start, contexts = time.perf_counter(), list(map(Context, seats))
        if self._inner is self._function:
            observations = stack([seat.observation for seat in seats], seats[0].spec.raggedness[0])
            plans, outputs = _on_host(MarkedFunction.__call__(self, observations, contexts))
            why = "a batched policy returns one for each observation"
            rows = zip(rows_of("plan", plans, len(seats), why), rows_of("", outputs, len(seats), why), strict=True)
            results = [_on_host(plan) if isinstance(plan, Decision) else (plan, own) for plan, own in rows]
        else:
            results = [_on_host(MarkedFunction.__call__(self, seats[0].observation, contexts[0]))]
        seconds = time.perf_counter() - start
        for seat, (plan, own) in zip(seats, results, strict=True):
            if taken := own.keys() & {"plan", PLAN_SECONDS}:
                raise Error(f"chunked stores the output {taken.pop()!r} itself. Give yours another name.")
            plan, length = _checked_plan(plan, seat.spec.action_space, self._execute or 1)
            if self._ensemble is None:
                seat.ahead = list(rows_of("plan", plan, length, ""))[: self._execute]
            else:
                seat.ahead = [*seat.ahead, *([] for _ in range(length - len(seat.ahead)))]
                for votes, action in zip(seat.ahead, rows_of("plan", plan, length, ""), strict=False):
                    votes.append(action)
            yield {**own, "plan": plan, PLAN_SECONDS: seconds}


def _on_host(result: Any) -> tuple[Tree, Any]:
    return off_the_gpu(*((result.action, result.outputs) if isinstance(result, Decision) else (result, NO_OUTPUTS)))


def _checked_plan(plan: Tree, space: Any, least: int) -> tuple[Tree, int]:
    """A copy of the plan, as arrays with a row for each action, and its length."""
    if isinstance(plan, list | range) or (isinstance(plan, tuple) and not hasattr(space, "spaces")):
        plan = stack([map_leaves(to_numpy, action) for action in plan]) if plan else np.empty(0)
    plan = map_leaves(lambda rows: np.array(to_numpy(rows)), plan)
    shapes, each = [rows.shape for rows in leaves_of(plan)], getattr(space, "shape", None)
    if len({shape[:1] for shape in shapes}) != 1 or not shapes[0] or each not in (None, shapes[0][1:]):
        wanted = "a row for each action" if each is None else f"the shape {('H', *each)}".replace("'", "")
        raise Error(f"a plan of H actions has {wanted}, and this one has the shape {', '.join(map(str, shapes))}.")
    if shapes[0][0] < least:
        raise Error(f"the plan has {shapes[0][0]} actions, and at least {least} must be taken.")
    return plan, shapes[0][0]


def _mean(rows: np.ndarray, weights: np.ndarray) -> np.ndarray:
    if rows.dtype.kind != "f":
        raise Error(f"ensemble averages actions, so they must be floats, and these are {rows.dtype}.")
    return (np.tensordot(weights, rows, 1) / weights.sum()).astype(rows.dtype)


def chunked(fn: Callable[..., Any], *, execute: int | None = None, ensemble: float | None = None) -> BatchedPolicy:
    """Make a policy of a function that returns a plan of H actions, alone or as a `Decision`'s action.

    `fn` may be `batched`, and then gets only the environments that need a plan. No plan outlasts its episode. The
    steps on which it was asked store `plan` and `plan_seconds`, the time that the call took.

    Args:
        execute: How many actions of a plan to take before asking again. By default, all.
        ensemble: Ask on every step, and average the plans for it as ACT does: the i-th oldest has the weight
            exp(-ensemble * i).
    """
    if isinstance(fn, JointPolicy | Chunked) or getattr(fn, "_is_native", False) is True:
        raise Error("chunked takes a plain or a batched function, and not a joint, native or chunked one.")
    if ensemble is not None and execute is not None:
        raise Error("an ensemble asks on every step, so give either execute or ensemble.")
    is_number = isinstance(ensemble, int | float) and not isinstance(ensemble, bool) and np.isfinite(ensemble)
    if ensemble is not None and not is_number:
        raise Error(f"ensemble must be a number, such as ACT's 0.01, not {ensemble!r:.80}.")
    return Chunked(fn, None if execute is None else whole_number("execute", execute, 1), ensemble)
