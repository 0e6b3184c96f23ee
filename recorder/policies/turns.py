"""The one protocol of policies: a function that is given a turn, and calls `decide` on it or on each of its seats.

A turn is one agent's rows on one step: a list of seats, or all of an array simulator's rows as its own arrays.
"""

import abc
import contextlib
import secrets
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from ...schema.errors import Error
from ...schema.raggedness import Raggedness
from ...schema.trees import Array, Tree, is_tensor
from ...schema.write.flatten import Sparse, rows_of
from ...schema.write.log import Log
from ...schema.write.signature import Field
from ..seats import NO_OUTPUTS, AgentSpec, Outputs, Seat
from .device_transfer import to_host
from .stream import Draws, stream_key

if TYPE_CHECKING:
    from gymnasium import Space


class Decision:
    """An action, with whatever else the policy wants stored on that step: `Decision(1, probs=p)`."""

    __slots__ = ("action", "outputs")

    def __init__(self, action: Any, **outputs: Any) -> None:
        self.action = action
        self.outputs = outputs

    def __repr__(self) -> str:
        return f"Decision({', '.join([repr(self.action), *(f'{k}={v!r}' for k, v in self.outputs.items())])})"


_ON_HOST = frozenset({np.ndarray, int, float, np.float32, np.float64, np.int64})


class Rows:
    """What sampling needs to know of a batch. This one stands for a batch outside any recording."""

    action_space: "Space[Any] | None" = None
    seats: Sequence[Seat] = ()  # Empty unless the rows are a list of seats.
    has_own_seeds = False  # Whether each row's episode can be played again alone, from its seed.

    def masks(self) -> Tree:
        """The legal actions: None, arrays with a row for each, or a list in which some may be None."""
        return None

    def placed(self, outputs: dict[str, Array]) -> dict[str, Array]:
        """A network's outputs where they are to be sampled: in NumPy, unless the rows live on a GPU."""
        return to_host(outputs)

    def draws(self, like: Array) -> Draws:
        """This step's random numbers, in the library and on the device of an array that `placed` gave."""
        keys = np.frombuffer(secrets.token_bytes(8 * len(like)), np.int64)
        return Draws(keys, np.zeros_like(keys))

    def generator(self) -> np.random.Generator:
        """One generator for all rows, for what the stream cannot give."""
        return np.random.default_rng()

    def require(self, holds: Array, problem: str) -> None:
        """Raise, now or a few steps later, unless `holds` [N, ...] is true throughout the rows that count."""
        if not holds.all():
            raise Error(problem)


class Turn(Rows, abc.ABC):
    """`has_all_rows` says whether every environment has the same row on every step, also while it has no episode."""

    def __init__(self, spec: AgentSpec, has_all_rows: bool) -> None:
        self.spec, self.action_space, self.has_all_rows = spec, spec.action_space, has_all_rows

    @abc.abstractmethod
    def observations(self) -> Tree: ...

    @abc.abstractmethod
    def infos(self) -> Tree: ...

    @abc.abstractmethod
    def steps(self) -> Array:
        """Each row's step in its episode, as int64 [N]."""

    @abc.abstractmethod
    def decide(self, actions: Tree, outputs: Outputs = NO_OUTPUTS) -> None:
        """Take a row of each for every row of the turn."""

    def take(self, result: Any) -> None:
        """Take what a batched policy returned."""
        if isinstance(result, Decision):
            self.decide(result.action, {name: rows for name, rows in result.outputs.items() if rows is not None})
        else:
            self.decide(result)


Decide: TypeAlias = Callable[[Turn], None]


class SeatTurn(Turn):
    """With a `log`, the seats are plain `LoggedSeat`s, whose decisions may be logged as one batch."""

    has_own_seeds = True

    def __init__(self, seats: Sequence[Seat], log: Log | None = None, has_all_rows: bool = False) -> None:
        super().__init__(seats[0].spec, has_all_rows)
        self.seats = seats
        self._log = log
        self._keys: np.ndarray | None = None

    def observations(self) -> Tree:
        return stack([seat.observation for seat in self.seats], self.spec.raggedness[0])

    def infos(self) -> Tree:
        return [seat.info for seat in self.seats]

    def steps(self) -> Array:
        return np.array([seat.play.length for seat in self.seats], np.int64)

    def masks(self) -> Tree:
        has_masks = [seat for seat in self.seats if seat.action_mask is not None]
        return [seat.action_mask for seat in self.seats] if has_masks else None

    def draws(self, like: Array) -> Draws:
        if self._keys is None:
            for seat in self.seats:
                if seat.stream_key is None:
                    seat.stream_key = stream_key(seat.play.policy_seed, self.spec.agent)
            self._keys = np.array([seat.stream_key for seat in self.seats], np.int64)
        seat = next(seat for seat in self.seats if not seat.is_idle)
        step, call = seat.draw_calls
        seat.draw_calls = seat.play.length, (call := call + 1 if step == seat.play.length else 0)
        return Draws(self._keys, self.steps(), call)

    def generator(self) -> np.random.Generator:
        return self.seats[0].rng

    def require(self, holds: Array, problem: str) -> None:
        if holds.all():
            return
        for seat, row in zip(self.seats, holds, strict=True):
            if not seat.is_idle and not row.all():
                raise seat.error_at_step(problem)

    def decide(self, actions: Tree, outputs: Outputs = NO_OUTPUTS) -> None:
        seats, spec = self.seats, self.spec
        actions, outputs = off_the_gpu(actions, outputs)
        shape = getattr(self.action_space, "shape", None)
        is_one_array = type(actions) is np.ndarray and shape is not None and actions.shape == (len(seats), *shape)
        try:
            if self._log is not None and is_one_array and actions.dtype.kind in ("iu" if spec.choices else "biuf"):
                self._decide_together(self._log, actions, outputs)
                return
            why = "a batched policy returns one for each observation"
            by_row, own_rows = rows_of("action", actions, len(seats), why), rows_of("", outputs, len(seats), why)
        except Error as error:
            raise seats[0].error_at_step(error) from None
        for seat, action, own in zip(seats, by_row, own_rows, strict=True):
            if isinstance(action, Decision):
                seat.decide(*off_the_gpu(action.action, action.outputs))
            else:
                seat.decide(action, own)

    def _decide_together(self, log: Log, actions: np.ndarray, outputs: Outputs) -> None:
        seats, agent = self.seats, self.spec.agent
        if "action_mask" not in outputs and self.masks() is not None:
            masks = [seat.stored_mask for seat in seats]
            present = np.array([mask is not None for mask in masks])
            outputs = {**outputs, "action_mask": _stacked_if_alike(masks) if present.all() else Sparse(masks, present)}
        columns = {Field(agent, "action"): actions, Field(agent, "outputs"): outputs}
        log.extend(np.array([seat.play.id for seat in seats]), len(seats), columns, None)
        for seat, action in zip(seats, actions.tolist() if self.spec.choices else actions.copy(), strict=True):
            seat.action = action


def _stacked_if_alike(values: list[Tree]) -> Tree:
    alike = all(type(value) is np.ndarray for value in values) and len({(one.dtype, one.shape) for one in values}) == 1
    return np.array(values) if alike else values


def off_the_gpu(action: Tree, outputs: Outputs) -> tuple[Tree, Outputs]:
    """An action and its outputs, with the tensors on a GPU fetched in one wait."""
    for value in (action, *outputs.values()):
        if type(value) not in _ON_HOST and is_tensor(value):
            return to_host((action, outputs))
    return action, outputs


def stack(values: list[Tree], raggedness: Raggedness = None, ragged: Callable[[list[Any]], Any] = list) -> Tree:
    """Stack values into one batch, keeping the structure of dicts and tuples.

    Arrays gain a first axis. Text and values of unequal shapes are collected by `ragged`, as is any part that
    `raggedness`, which is derived from the space, marks as varying in shape.
    """
    first = values[0]
    if isinstance(first, Mapping) and (raggedness is None or type(raggedness) is dict):
        return {key: stack([value[key] for value in values], (raggedness or {}).get(key), ragged) for key in first}
    if type(first) is tuple and (raggedness is None or type(raggedness) is tuple):
        parts = dict(enumerate(raggedness or ()))
        return tuple(stack([value[i] for value in values], parts.get(i), ragged) for i in range(len(first)))
    if raggedness is None and not isinstance(first, str | bytes):
        with contextlib.suppress(ValueError):
            return np.array(values)
    return ragged(values)
