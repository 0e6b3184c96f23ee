"""One agent's trajectory in an episode that is in progress."""

import array
import itertools
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from ..errors import Error
from ..layout import NO_RETURN, Node
from ..values import NotStorable, normalise, storable_part
from .buffer.batches import Rows, row_values
from .change_rules import ChangeRule, register_output_name, rule_of_output
from .column_buffer import ColumnBuffer, RewardBuffer
from .context import WriteContext
from .encode import ColumnEncoder
from .episode_arrays import ColumnNodes, EpisodeArrays
from .raggedness import AgentRaggedness

_FLOAT64 = np.dtype("<f8")
_REWARDS_IN_MEMORY = 1 << 13
# An episode without rewards stores a zero byte for each step under this name, and no column refers to them. Readers
# rely on a file's size to bound its steps, and every other column may take no room at all.
STEP_MARKS = "_steps"


class Totals(NamedTuple):
    """The length, returns and end flags of an episode, or of one agent in it."""

    length: int
    total_reward: float
    discounted_return: float
    terminated: bool
    truncated: bool


def _totals_of(rewards: Iterable[float], gamma: float, start: float, terminated: bool, truncated: bool) -> Totals:
    """Sum the rewards onto `start` in order, as a plain evaluation loop does, so that both agree to the last bit."""
    total = discounted = start
    weight, length = 1.0, 0
    for length, reward in enumerate(rewards, 1):  # noqa: B007
        total += reward
        discounted += weight * reward
        weight *= gamma
    return Totals(length, total, discounted, terminated, truncated)


class Track:
    """One agent's columns. Call `begin`, then `act` and `advance` for each step, then `finish`.

    With `without_rewards` set, the rewards that it is given only count the steps, and are not stored.
    """

    __slots__ = (
        "_action",
        "_agent",
        "_early_reward",
        "_info",
        "_last_reward_vector",
        "_observation",
        "_older_rewards",
        "_older_rewards_count",
        "_outputs",
        "_reset_info",
        "_reward_vector",
        "_rewards",
        "_write_context",
        "env_steps",
        "observe",
        "terminated",
        "truncated",
        "without_rewards",
    )

    def __init__(self, agent: str, write_context: WriteContext, raggedness: AgentRaggedness = (None, None)) -> None:
        self._agent = agent
        self._write_context = write_context
        self._observation = ColumnEncoder((agent, "observation"), ChangeRule.OPEN, write_context, raggedness[0])
        self._action = ColumnEncoder((agent, "action"), ChangeRule.OPEN, write_context, raggedness[1])
        self._info = ColumnEncoder((agent, "info"), ChangeRule.LOOSE, write_context)
        self._reset_info = ColumnEncoder((agent, "reset_info"), ChangeRule.LOOSE, write_context)
        self._rewards = array.array("d")  # The latest ones.
        self._older_rewards = RewardBuffer(_FLOAT64, (), write_context.spill_file)
        self._older_rewards_count = 0
        self._reward_vector: ColumnEncoder | None = None
        self._last_reward_vector: np.ndarray | None = None  # Not yet encoded, since `add_reward` may add to it.
        self._early_reward: np.ndarray | None = None  # Received before the agent's first step.
        self._outputs: dict[str, ColumnEncoder] = {}
        # With several agents, the environment's step number for each of this agent's steps.
        self.env_steps = ColumnEncoder((agent, "t"), ChangeRule.FIXED, write_context) if agent else None
        self.observe = self._observation.append
        self.terminated = self.truncated = self.without_rewards = False

    def begin(self, observation: Any, info: Any) -> None:
        """Store what `reset` returned."""
        self.observe(observation)
        self._reset_info.append(
            storable_part({} if info is None else info, "reset_info", self._write_context.warn_left_out)
        )

    def act(self, action: Any, outputs: Mapping[str, Any] | None) -> None:
        """Store an action, and the policy's outputs that came with it."""
        if outputs or self._outputs:
            self._append_outputs(outputs or {}, self._action.rows)
        self._action.append(action)

    def _append_outputs(self, outputs: Mapping[str, Any], row: int) -> None:
        """Store the policy's outputs for step `row`. An output is absent on the steps that lack it."""
        columns = self._outputs
        for name, value in outputs.items():
            (columns.get(name) or self._new_output(name, row)).append(value)
        if len(outputs) != len(columns):
            for name, column in columns.items():
                if name not in outputs:
                    column.append(None)

    def _append_reward(self, reward: Any) -> None:
        if self._early_reward is not None:
            reward, self._early_reward = _sum_rewards(self._early_reward, reward_array(reward)), None
        if self._reward_vector is not None or not isinstance(reward, (float, int, np.floating, np.integer)):
            reward = self._scalar_reward(reward)
        if len(self._rewards) >= _REWARDS_IN_MEMORY:
            self._spill_rewards()
        self._rewards.append(reward)

    def _spill_rewards(self) -> None:
        self._older_rewards.extend(np.frombuffer(self._rewards, _FLOAT64))
        self._older_rewards_count += len(self._rewards)
        self._rewards = array.array("d")

    def advance(self, observation: Any, reward: Any, info: Any) -> None:
        """Store what `step` returned."""
        self._append_reward(reward)
        if type(info) is not dict or info:
            info = {} if info is None else storable_part(info, "info", self._write_context.warn_left_out)
        self._info.append(info)
        self.observe(observation)

    def extend_reset(self, info: Rows) -> None:
        """Store the one row of `reset_info`. The `extend` methods stand in for `begin`, `act` and `advance`."""
        self._reset_info.extend(info, 1)

    def extend_observations(self, observations: Rows, count: int) -> None:
        self._observation.extend(observations, count)

    def extend_steps(self, count: int, actions: Rows, rewards: Rows, infos: Rows, outputs: Rows) -> None:
        """Store `count` steps, apart from their observations. `outputs` is a dict, and `rewards` may be None."""
        if rewards is None:
            self.without_rewards, rewards = True, np.zeros(count)
        row = self._action.rows
        if isinstance(outputs, dict):
            for name, rows in outputs.items():
                (self._outputs.get(str(name)) or self._new_output(str(name), row)).extend(rows, count)
            for name in self._outputs.keys() - outputs.keys():
                self._outputs[name].extend(None, count)
        else:
            for step, step_outputs in enumerate(row_values(outputs, count), row):
                self._append_outputs(step_outputs, step)
        self._action.extend(actions, count)
        if self.env_steps is not None:
            self.env_steps.extend(np.arange(row, row + count, dtype=np.int64), count)
        if isinstance(rewards, np.ndarray) and rewards.ndim == 1 and self._reward_vector is None:
            if len(self._rewards) >= _REWARDS_IN_MEMORY:
                self._spill_rewards()
            self._rewards.frombytes(rewards.astype(_FLOAT64, copy=False).tobytes())
        else:
            for reward in row_values(rewards, count):
                self._append_reward(reward)
        self._info.extend(infos, count)

    def add_reward(self, reward: Any) -> None:
        """Store a reward that follows no action of this agent's.

        It is added to the agent's latest step or, if there is none yet, to its first.
        """
        values = reward_array(reward)
        if not values.any():
            return
        if not self._rewards:
            self._early_reward = (
                values.copy() if self._early_reward is None else _sum_rewards(self._early_reward, values)
            )
        else:
            last = np.asarray(self._rewards[-1]) if self._last_reward_vector is None else self._last_reward_vector
            values = _sum_rewards(last, values)
            self._rewards.pop()
            self._rewards.append(self._scalar_reward(values, replacing=True))

    def complete_steps(self) -> int:
        """How many steps have their action, reward and next observation."""
        return max(0, min(self._action.rows, self._info.rows, self._observation.rows - 1))

    def totals(self, length: int, gamma: float) -> Totals:
        """The totals of the first `length` steps."""
        if self.without_rewards:
            return Totals(length, NO_RETURN, NO_RETURN, self.terminated, self.truncated)
        # An agent that never acted has no rows, but its rewards still count.
        early = 0.0 if self._early_reward is None else float(self._early_reward.sum(dtype=np.float64))
        older = itertools.chain.from_iterable(block.tolist() for block in self._older_rewards.blocks())
        rewards = itertools.islice(itertools.chain(older, self._rewards), length)
        return _totals_of(rewards, gamma, early, self.terminated, self.truncated)

    def finish(self, arrays: EpisodeArrays) -> ColumnNodes:
        """Add the track's arrays to `arrays`, and return its columns."""
        rewards, steps = self._older_rewards, self._older_rewards_count + len(self._rewards)
        rewards.parts.append(self._rewards.tobytes())
        self._older_rewards_count, self._rewards = steps, array.array("d")
        columns = [
            ("observation", self._observation.finish(arrays)),
            ("action", self._action.finish(arrays)),
        ]
        if self.without_rewards:
            marks = ColumnBuffer(np.dtype(np.uint8), (), self._write_context.spill_file)
            marks.extend(np.broadcast_to(np.uint8(0), steps))
            arrays.add((self._agent, STEP_MARKS), marks, steps)
        else:
            columns.append(("reward", Node("array", arrays.add((self._agent, "reward"), rewards, steps))))
        columns += [("info", self._info.finish(arrays)), ("reset_info", self._reset_info.finish(arrays))]
        if self._reward_vector is not None:
            self._reward_vector.append(self._last_reward_vector)
            columns.append(("reward_vector", self._reward_vector.finish(arrays)))
        if self.env_steps is not None:
            columns.append(("t", self.env_steps.finish(arrays)))
        return (*columns, *self.finish_outputs(arrays))

    def finish_outputs(self, arrays: EpisodeArrays) -> ColumnNodes:
        return tuple([(name, column.finish(arrays)) for name, column in self._outputs.items()])

    def _new_output(self, name: str, row: int) -> ColumnEncoder:
        if self._write_context.output_names.get(name.lower()) != name:
            register_output_name(name, self._write_context)
        path, rule = (self._agent, name), rule_of_output(name)
        self._outputs[name] = ColumnEncoder(path, rule, self._write_context, absent_rows=row)
        return self._outputs[name]

    def _scalar_reward(self, reward: Any, replacing: bool = False) -> float:
        """The sum of a reward. A vector is also kept whole, for the column `reward_vector`.

        With `replacing`, the reward replaces that of the latest step.
        """
        values = reward_array(reward)
        if self._reward_vector is not None and not replacing:
            self._reward_vector.append(self._last_reward_vector)
        if values.ndim:
            path = (self._agent, "reward_vector")
            self._reward_vector = self._reward_vector or ColumnEncoder(
                path, ChangeRule.FIXED, self._write_context, absent_rows=self._older_rewards_count + len(self._rewards)
            )
            self._reward_vector.check_shape(values.shape)
        self._last_reward_vector = values.copy() if values.ndim else None
        return float(values.sum(dtype=np.float64))


def _sum_rewards(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Add two rewards. Their shapes may differ only if the one with fewer axes is zero."""
    if first.shape != second.shape and (first if first.ndim < second.ndim else second).any():
        raise Error(f"rewards of the shapes {first.shape} and {second.shape} fall on one row. Give all one shape.")
    return np.asarray(first + second if first.ndim or second.ndim else float(first) + float(second))


def reward_array(reward: Any) -> np.ndarray:
    """A reward as an array of real numbers, or an error."""
    try:
        values = normalise(list(reward) if isinstance(reward, tuple) else reward)
    except NotStorable:
        values = None
    if not isinstance(values, np.ndarray) or values.dtype.kind == "c":
        raise Error(f"a reward must be a number or an array of numbers, not {reward!r:.80}.")
    return values
