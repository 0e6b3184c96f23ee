"""One agent's turns in an array simulator: as the simulator's own arrays, or split into a seat for each row."""

import copy
from collections.abc import Sequence
from typing import Any

import numpy as np
from gymnasium import spaces

from ...schema.errors import Error
from ...schema.trees import Array, Tree, arrays_of, is_tensor, on_accelerator, rows_at
from ...schema.write.flatten import snapshot
from ..policies.device_transfer import as_kind_of, to_host, to_tensors
from ..policies.random_policy import sample_one
from ..policies.stream import Draws, stream_key
from ..policies.turns import SeatTurn, Turn, stack
from ..seats import NO_OUTPUTS, AgentSpec, IdleSeat, Outputs, Play, Seat
from ..seeding import policy_generator
from .simulators.arrays import has_rows
from .simulators.infos import info_at


class Lanes:
    """Where each sub-environment is. The arrays lie where the simulator's flags do, so keeping them waits for nothing.

    Attributes:
        place: Its episode's position in `seeds`. Outside of those, it plays without being recorded.
        steps: That episode's steps so far.
        waiting: Whether the episode has ended, and awaits a reset.
    """

    def __init__(self, count: int, numbers: Sequence[int], seeds: Sequence[int]) -> None:
        self.count, self.numbers, self.seeds = count, numbers, seeds
        self.place: Array = np.arange(count, dtype=np.int64)
        self.steps: Array = np.zeros(count, np.int64)
        self.waiting: Array = np.zeros(count, bool)

    def idle(self) -> Array:
        return self.waiting | (self.place < 0) | (self.place >= len(self.seeds))


class ArrayTurn(Turn):
    """All N rows, for every step. It has the latest `action` and `outputs`."""

    def __init__(self, spec: AgentSpec, lanes: Lanes, has_own_seeds: bool) -> None:
        super().__init__(spec, has_all_rows=True)
        self.has_own_seeds = has_own_seeds
        self._draw_calls = 0  # On this step.
        self.observation: Tree = None
        self.info: Tree = None
        self.mask: Tree = None
        self.action: Tree = None
        self.outputs: Tree = NO_OUTPUTS
        self._lanes = lanes
        self._keys: Array = None
        self._rng = policy_generator(lanes.seeds[0], spec.agent)
        self._failed: dict[str, Array] = {}

    def observations(self) -> Tree:
        observation = self.observation
        return stack(observation, self.spec.raggedness[0]) if isinstance(observation, list) else observation

    def infos(self) -> Tree:
        return self.info

    def masks(self) -> Tree:
        return self.mask

    def steps(self) -> Array:
        return self._lanes.steps

    def generator(self) -> np.random.Generator:
        return self._rng

    def placed(self, outputs: dict[str, Array]) -> dict[str, Array]:
        on_gpu = next((one for one in arrays_of(outputs) if getattr(one, "is_cuda", False)), None)
        return to_tensors(outputs, on_gpu.device) if on_gpu is not None and self._is_on_gpu() else to_host(outputs)

    def _is_on_gpu(self) -> bool:
        return any(map(on_accelerator, arrays_of(self.observation)[:1]))

    def draws(self, like: Array) -> Draws:
        lanes = self._lanes
        like = (lanes.steps if getattr(lanes.steps, "is_cuda", False) else None) if like is None else like
        if self._keys is None:
            self._keys = np.array([stream_key(seed, self.spec.agent) for seed in lanes.seeds], np.int64)
        self._keys, place, steps = as_kind_of((self._keys, lanes.place, lanes.steps), like)
        place, steps = (one.long() if is_tensor(one) else one.astype(np.int64) for one in (place, steps))
        self._draw_calls += 1
        return Draws(self._keys[place.clip(0, len(lanes.seeds) - 1)], steps, self._draw_calls - 1)

    def require(self, holds: Array, problem: str) -> None:
        if is_tensor(holds) or not holds.all():
            failed = (~holds.reshape(len(holds), -1).all(1) & ~as_kind_of(self._lanes.idle(), holds)).any()
            self._failed[problem] = self._failed.get(problem, False) | failed
            if not is_tensor(holds):
                self.raise_if_failed()

    def raise_if_failed(self) -> None:
        """On a GPU, this waits."""
        failures, self._failed = self._failed, {}
        for problem, failed in to_host(failures).items():
            if failed:
                raise Error(problem)

    def decide(self, actions: Tree, outputs: Outputs = NO_OUTPUTS) -> None:
        self.action, self.outputs, self._draw_calls = self._checked(actions), outputs, 0
        if self.spec.agent:  # The next agent's policy may reuse these arrays.
            self.action, self.outputs = snapshot((self.action, outputs))

    def _checked(self, actions: Any) -> Tree:
        count, space = self._lanes.count, self.action_space
        actions = np.array(actions) if isinstance(actions, list) else actions
        shape = getattr(space, "shape", None)
        if shape == () and getattr(actions, "shape", None) == (count, 1):
            actions = actions[:, 0]
        fits = has_rows(actions, count) if shape is None else tuple(getattr(actions, "shape", ())) == (count, *shape)
        if not fits:
            found = f"the shape {tuple(actions.shape)}" if hasattr(actions, "shape") else f"{actions!r:.80}"
            wanted = f"{count} rows" if shape is None else f"an array of shape {(count, *shape)}"
            raise Error(f"the policy's actions are {found}, but {count} sub-environments of {space} take {wanted}.")
        if isinstance(space, spaces.Discrete) and (
            actions.dtype.kind == "f" if type(actions) is np.ndarray else "float" in str(actions.dtype)
        ):
            raise Error(f"the policy's actions are {actions.dtype}, but {space} takes integers.")
        return actions


class SeatRows:
    """A seat for each row of an `ArrayTurn`, for a policy that takes one observation at a time."""

    def __init__(self, whole: ArrayTurn, all_rows: bool, keeps_kind: bool) -> None:
        self.whole = whole
        self._all_rows = all_rows
        self._keeps_kind = keeps_kind  # Whether the rows stay in the simulator's kind of array, unless on a GPU.
        self._seats: list[Seat | None] = []
        self._spare: dict[Any, Any] = {}
        self._idle_action: Tree = None

    def show(self, plays: Sequence[Play | None], rows: np.ndarray | None, has_own_info: np.ndarray | None) -> None:
        """Give these rows, or all, their observations. Where `has_own_info` is false, the info is an earlier step's."""
        whole, self._seats = self.whole, self._seats or [None] * len(plays)
        keeps_kind = self._keeps_kind and not any(map(on_accelerator, arrays_of(whole.observation)))
        observation = whole.observation if keeps_kind else snapshot(to_host(whole.observation))  # A policy may keep it.
        infos = whole.info if isinstance(whole.info, list) else to_host(whole.info)
        for row in range(len(plays)) if rows is None else np.flatnonzero(rows).tolist():
            seat, play = self._seats[row], plays[row]
            if play is None:
                self._seats[row] = None
                continue
            if seat is None or seat.play is not play:
                seat = self._seats[row] = Seat(whole.spec, play)
                play.acting = [*play.acting, seat]
            info = info_at(infos, row)
            if has_own_info is not None and not has_own_info[row]:  # A mask in it is still for the next action.
                info = {key: info[key] for key in info.keys() & {"action_mask"}}
            seat.show(rows_at(observation, row), info)

    def turns(self) -> list[Turn]:
        acting = [seat for seat in self._seats if seat is not None]
        if acting and self._all_rows:
            return [SeatTurn([seat or IdleSeat(acting[0]) for seat in self._seats], has_all_rows=True)]
        return [SeatTurn(acting)] if acting else []

    def collect(self) -> None:
        """Join the seats' decisions.

        A row with no episode still needs an action. It gets a copy of a real one, so that the batch keeps the policy's
        dtype, or a random legal one if it has an action mask.
        """
        whole = self.whole
        self._idle_action = next((seat.action for seat in self._seats if seat is not None), self._idle_action)
        masks = None if all(self._seats) else to_host(whole.mask)
        actions = [
            self._action_for_idle(rows_at(masks, row)) if seat is None else seat.action
            for row, seat in enumerate(self._seats)
        ]
        whole.action = stack(actions, whole.spec.raggedness[1], tuple)
        whole.outputs = [{} if seat is None else seat.outputs for seat in self._seats]

    def _action_for_idle(self, mask: Tree) -> Tree:
        space = self.whole.action_space
        if space is None or (mask is None and self._idle_action is not None):
            return copy.copy(self._idle_action)
        return sample_one(space, mask, self.whole.generator(), self._spare)
