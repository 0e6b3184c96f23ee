"""An array simulator as the loop's `Environments`."""

from collections.abc import Callable, Sequence

import numpy as np
from gymnasium.vector import VectorEnv

from ...schema.trees import Array, Tree, arrays_of, on_accelerator
from ...schema.values import to_numpy
from ...schema.write.episodes import TRUNCATED, after_step
from ...schema.write.run_writer import RunWriter
from ..policies.device_transfer import as_kind_of
from ..policies.dispatch import Needs
from ..policies.turns import Turn
from ..seats import AgentSpec, Play
from ..seeding import seed_global_generators, seed_of
from .array_turns import ArrayTurn, Lanes, SeatRows
from .simulator_log import SimulatorLog
from .simulators.infos import action_masks
from .simulators.interface import Reset, Simulator, Step, by_agent
from .spaces import make_agent_spec

# On an accelerator, asking whether every episode has ended means waiting for it. Steps after that are not stored.
_STEPS_BETWEEN_WAITS = 32
_MAX_STEPS_BEFORE_RESET = 1000


class ArrayEnvs:
    """Of N sub-environments, number j plays the episodes j, j + N, j + 2N, ... of `numbers`, and stores `wanted`.

    One that has finished its episodes keeps stepping, unrecorded, until all have. Taking the first episodes to finish
    would favour short ones.
    """

    def __init__(
        self,
        simulator: Simulator,
        writer: RunWriter,
        numbers: Sequence[int],
        wanted: Sequence[int],
        needs: Callable[[AgentSpec], Needs],
        with_frames: int,
        scene: bool | None,
    ) -> None:
        self._simulator, self._writer, self._max_steps = simulator, writer, writer.run["max_steps"]
        stored = np.where(np.isin(numbers, wanted), numbers, -1)
        self._log = SimulatorLog(simulator, writer, with_frames, stored.tolist(), scene=scene)
        self._last_framed = int(np.flatnonzero((stored >= 0) & (stored < with_frames)).max(initial=-1))
        self._lanes = Lanes(simulator.num_envs, numbers, [seed_of(writer.run, number) for number in numbers])
        self._whole = {
            agent: ArrayTurn(make_agent_spec(agent, *own), self._lanes, simulator.has_plain_sub_envs)
            for agent, own in simulator.spaces().items()
        }
        self._by_seat = {
            agent: SeatRows(turn, needs(turn.spec).all_rows, keeps_kind=isinstance(simulator.env, VectorEnv))
            for agent, turn in self._whole.items()
            if not needs(turn.spec).arrays
        }
        self._plays: dict[int, Play] = {}  # By place, for the seats.
        self._example: Array = None  # One of the simulator's arrays.
        self._steps = 0

    def reset(self) -> Sequence[Turn] | None:
        seed_global_generators(self._lanes.seeds[0])
        if self._simulator.may_reset_twice():
            self._step_until_safe_to_reset()
        self._lanes.place -= self._lanes.count
        self._reset(np.ones(self._lanes.count, bool), everything=True)
        return self._turns()

    def step(self) -> Sequence[Turn] | None:
        simulator, lanes = self._simulator, self._lanes
        for rows in self._by_seat.values():
            rows.collect()
        actions = {agent: turn.action for agent, turn in self._whole.items()}
        actions = actions.get("", actions)
        outputs = {agent: turn.outputs for agent, turn in self._whole.items()}
        self._log.on_actions(simulator.read_actions(actions), outputs, lanes.place)
        step = simulator.step(simulator.actions_to_send(actions, self._example))
        if self._max_steps is not None:  # An episode that ends by itself on its last allowed step is truncated too.
            terminated, truncated = to_numpy(step.terminated), to_numpy(step.truncated)
            at_limit = terminated & (lanes.steps + 1 == self._max_steps)
            step = step._replace(terminated=terminated, truncated=truncated | at_limit)
        self._log.on_step(step)
        needs_reset = self._advance(step)
        self._steps += 1
        if not (on_accelerator(lanes.place) and self._steps % _STEPS_BETWEEN_WAITS):
            for turn in self._whole.values():
                turn.raise_if_failed()
            if (lanes.place + lanes.count * lanes.waiting >= len(lanes.seeds)).all():
                return None
        if needs_reset is not None and (needs_reset.any() if simulator.can_reset_rows else needs_reset.all()):
            self._reset(needs_reset, everything=not simulator.can_reset_rows)
        return self._turns()

    def _turns(self) -> list[Turn]:
        if self._log.frame_rows:
            wanted = np.flatnonzero(to_numpy(self._lanes.place) <= self._last_framed)
            self._log.frame_rows = int(wanted.max(initial=-1)) + 1
        turns: list[Turn] = []
        for agent, whole in self._whole.items():
            turns += self._by_seat[agent].turns() if agent in self._by_seat else [whole]
        return turns

    def _advance(self, step: Step) -> np.ndarray | None:
        """Count a step. Returns the sub-environments to reset explicitly, or None where the simulator resets all."""
        lanes, mode, done = self._lanes, self._simulator.autoreset, step.terminated | step.truncated
        is_explicit = mode == "disabled" or self._max_steps is not None
        if is_explicit or self._by_seat:
            done = to_numpy(done)
        elif type(lanes.steps) is not type(done):
            lanes.place, lanes.steps, lanes.waiting = as_kind_of((lanes.place, lanes.steps, lanes.waiting), done)
        started, lanes.waiting = after_step(mode, lanes.waiting, done)
        lanes.steps, lanes.place = (lanes.steps + 1) * ~started, lanes.place + lanes.count * started
        at_limit = (lanes.steps == self._max_steps) & ~lanes.waiting if is_explicit else None
        if at_limit is not None and at_limit.any():
            self._log.vector.mark(TRUNCATED, at_limit)
            lanes.waiting = lanes.waiting | at_limit
        has_own_info = ~started if mode == "same_step" and step.final_info is None else None
        self._show(step.observation, step.info, None, has_own_info)
        return lanes.waiting if mode == "disabled" else at_limit

    def _reset(self, rows: np.ndarray, everything: bool) -> None:
        simulator, lanes = self._simulator, self._lanes
        lanes.place = lanes.place + lanes.count * rows
        seeds = [lanes.seeds[place if 0 <= place < len(lanes.seeds) else 0] for place in lanes.place.tolist()]
        reset: Reset = simulator.reset(seeds) if everything else simulator.reset_rows(seeds, rows)
        self._example = next(iter(arrays_of(reset.observation)), None)
        if (clocks := simulator.clocks()) is not None and simulator.autoreset == "same_step":
            # Its time limit would cut these first episodes short. Each row's share starts with its next one.
            lanes.place = lanes.place - lanes.count * (rows & (to_numpy(clocks) != 0))
        lanes.steps, lanes.waiting = lanes.steps * ~rows, lanes.waiting & ~rows
        self._log.on_reset(reset)
        self._show(reset.observation, reset.info, rows, None)

    def _show(self, observation: Tree, info: Tree, rows: np.ndarray | None, has_own_info: np.ndarray | None) -> None:
        """Set what the policies are given next. A seat outside `rows` keeps what it has."""
        agents, lanes = self._log.agents, self._lanes
        observations, infos = by_agent(agents, self._simulator.read_observations(observation)), by_agent(agents, info)
        for agent, turn in self._whole.items():
            turn.observation, turn.info, turn.mask = observations[agent], infos[agent], self._log.masks[agent]
        if self._by_seat:
            places = np.where(lanes.idle(), -1, lanes.place).tolist()
            self._plays = {place: self._plays.get(place) or self._new_play(place) for place in places if place >= 0}
            plays = list(map(self._plays.get, places))
            for play, steps in zip(plays, lanes.steps.tolist(), strict=True):
                if play is not None:
                    play.length = steps
            for seats in self._by_seat.values():
                seats.show(plays, rows, has_own_info)

    def _new_play(self, place: int) -> Play:
        return Play(self._writer.log, self._lanes.numbers[place], None, self._lanes.seeds[place])

    def _step_until_safe_to_reset(self) -> None:
        """Step, unrecorded, until no sub-environment has just ended, so that no autoreset undoes the next reset."""
        simulator, rows = self._simulator, SeatRows(self._whole[""], False, False)
        observation, info = simulator.call_reset()[1][:2]
        for _ in range(_MAX_STEPS_BEFORE_RESET):
            rows.whole.observation, rows.whole.info = simulator.read_observations(observation), info
            rows.whole.mask = action_masks(rows.whole.observation, info)
            rows.show([None] * self._lanes.count, None, None)
            rows.collect()
            observation, _, terminated, truncated, info, *_ = simulator.step(rows.whole.action)
            if not (terminated | truncated).any():
                return
        raise simulator.error("cannot be reset reliably. Make it with shared_memory=True.")
