"""Records episodes in an array simulator, with a policy that decides for all its sub-environments at once."""

import contextlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium import spaces

from ...schema.errors import Error
from ...schema.runtime.library_random import isolate_library_random
from ...schema.values import to_numpy
from ...schema.write.run_writer import RunWriter
from ..policies.batches import Batch, leaves
from ..policies.device_transfer import as_kind_of, snapshot
from ..policies.interface import Decision, NativeContext, Policy
from ..policies.native import DecideForAll, open_native
from ..seeding import policy_generator, seed_global_generators
from ..starts import seed_of
from .array_store import ArrayStore
from .simulators import arrays
from .simulators.interface import Reset, Simulator, Step, by_agent, from_agents

# On an accelerator, asking whether every episode has ended means waiting for it. Steps after that are not stored.
_STEPS_BETWEEN_WAITS = 32


class ArrayRunner:
    """Of N sub-environments, number j records episodes j, j + N, j + 2N, ...

    One that has finished its episodes keeps stepping, unrecorded, until all have. Taking the first episodes to finish
    would favour short ones.
    """

    def __init__(
        self,
        simulator: Simulator,
        run_writer: RunWriter,
        numbers: Sequence[int],
        with_frames: int,
        max_steps: int | None,
    ) -> None:
        if simulator.may_reset_twice():
            raise simulator.error("cannot be reset reliably for a native policy. Make it with shared_memory=True.")
        seed = seed_of(run_writer.run, numbers[0])
        self._simulator = simulator
        self._run_writer = run_writer
        self._max_steps = max_steps
        self._store = ArrayStore(simulator, run_writer, with_frames, numbers)
        self._action_spaces = {agent: own[1] for agent, own in simulator.spaces().items()}
        self._agents = list(self._action_spaces)
        self._contexts = {agent: NativeContext(agent, policy_generator(seed, agent)) for agent in self._agents}
        count = simulator.num_envs
        # These three lie where the simulator's flags do, so that keeping them up waits for no device.
        self._times: Any = np.zeros(count, np.int64)
        self._ended: Any = np.zeros(count, bool)
        self._episodes_left: Any = (len(numbers) - np.arange(count) + count - 1) // count

    def record(self, policy: Policy) -> None:
        """Record the episodes, and close the writer. On any failure, the steps taken so far are still stored."""
        guard = self._run_writer.guard
        with guard.installed():
            try:
                with contextlib.ExitStack() as exits:
                    self._run({agent: exits.enter_context(self._open(policy, agent)) for agent in self._agents})
                self._store.flush()
            except BaseException:
                with guard.installed(defer=True), contextlib.ExitStack() as exits:
                    exits.callback(self._run_writer.abandon)
                    with contextlib.suppress(Error):
                        self._store.flush()
                raise
            self._run_writer.finish()

    def _open(self, policy: Policy, agent: str) -> contextlib.AbstractContextManager[DecideForAll]:
        own = {str(key): value for key, value in policy.items()}[agent] if isinstance(policy, Mapping) else policy
        return open_native(own, self._action_spaces[agent], self._simulator.num_envs, self._contexts[agent].rng)

    def _run(self, policies: Mapping[str, DecideForAll]) -> None:
        simulator, store, guard = self._simulator, self._store, self._run_writer.guard
        isolate_library_random()
        seeds = self._next_seeds()
        seed_global_generators(seeds[0])
        reset = simulator.reset(seeds)
        store.on_reset(reset)
        observation, info, steps = reset.observation, reset.info, 0
        while True:
            if guard.pending:
                guard.release()
            step = simulator.step(self._decide(policies, observation, info))
            store.on_step(step if self._max_steps is None else self._with_time_limit(step))
            self._run_writer.retry_failed_flush()
            observation, info, steps = step.observation, step.info, steps + 1
            needs_reset = self._advance(step.terminated | step.truncated)
            must_wait = arrays.on_accelerator(step.terminated)
            if not (must_wait and steps % _STEPS_BETWEEN_WAITS) and not (self._episodes_left > 0).any():
                return
            if needs_reset is not None and (reset_now := self._reset(needs_reset)):
                observation, info = reset_now.observation, reset_now.info

    def _decide(self, policies: Mapping[str, DecideForAll], observation: Batch, info: Batch) -> Batch:
        """Ask each agent's policy, have its decisions stored, and return the actions to send."""
        observations, infos = by_agent(self._agents, observation), by_agent(self._agents, info)
        actions, outputs, example = {}, {}, next(iter(leaves(observation)), None)
        for agent, decide in policies.items():
            context = self._contexts[agent]
            context.info, context._times, context._example = infos[agent], self._times, example
            result = decide(observations[agent], self._store.masks[agent], context)
            action, own = (result.action, result.outputs) if isinstance(result, Decision) else (result, {})
            actions[agent] = self._checked(action, self._action_spaces[agent])
            outputs[agent] = snapshot({name: rows for name, rows in own.items() if rows is not None})
        self._store.on_actions(from_agents(actions), outputs)
        return self._simulator.actions_to_send(from_agents(actions), example)

    def _checked(self, actions: Any, space: Any) -> Batch:
        count = self._simulator.num_envs
        actions = np.array(actions) if isinstance(actions, list) else actions
        shape = getattr(space, "shape", None)
        if shape is None:
            fits = arrays.has_rows(actions, count)
        else:
            fits = hasattr(actions, "shape") and tuple(actions.shape) == (count, *shape)
        if not fits:
            found = f"the shape {tuple(actions.shape)}" if hasattr(actions, "shape") else f"{actions!r:.80}"
            wanted = f"{count} rows" if shape is None else f"an array of shape {(count, *shape)}"
            raise Error(f"the policy's actions are {found}, but {count} sub-environments of {space} take {wanted}.")
        if isinstance(space, spaces.Discrete) and "float" in str(actions.dtype):
            raise Error(f"the policy's actions are {actions.dtype}, but {space} takes integers.")
        return actions

    def _with_time_limit(self, step: Step) -> Step:
        """Mark an episode that ends by itself on its last allowed step as truncated too."""
        terminated, truncated = to_numpy(step.terminated), to_numpy(step.truncated)
        is_last = self._times + 1 == self._max_steps
        return step._replace(terminated=terminated, truncated=truncated | (terminated & is_last))

    def _advance(self, done: Any) -> np.ndarray | None:
        """Count a step. Returns the sub-environments to reset explicitly, or None where the simulator resets all."""
        mode = self._simulator.autoreset
        explicit = mode == "disabled" or self._max_steps is not None
        if explicit:
            done = to_numpy(done)
        elif type(self._times) is not type(done):
            state = self._times, self._ended, self._episodes_left
            self._times, self._ended, self._episodes_left = as_kind_of(state, done)
        waited = self._ended
        done = done if mode == "same_step" else done & ~waited
        if mode == "same_step":
            self._times = (self._times + 1) * ~done
        else:
            self._times = (self._times + 1) * ~waited if mode == "next_step" else self._times + 1
            self._ended = done if mode == "next_step" else done | waited
        self._episodes_left = self._episodes_left - done * 1
        if not explicit:
            return None
        at_limit = (self._times == self._max_steps) & ~self._ended
        if at_limit.any():
            self._store.flush()
            self._store.buffer.truncate(at_limit)
            self._episodes_left -= at_limit
        return at_limit | self._ended if mode == "disabled" else at_limit

    def _reset(self, rows: np.ndarray) -> Reset | None:
        """Reset these sub-environments. A simulator that can only reset all of them does so once all have ended."""
        simulator = self._simulator
        if not (rows.any() if simulator.can_reset_rows else rows.all()):
            return None
        self._store.flush()
        seeds = self._next_seeds()
        reset = simulator.reset_rows(seeds, rows) if simulator.can_reset_rows else simulator.reset(seeds)
        self._store.on_reset(reset)
        self._times, self._ended = self._times * ~rows, self._ended & ~rows
        return reset

    def _next_seeds(self) -> list[int]:
        run, numbers = self._run_writer.run, np.maximum(self._store.buffer.next_numbers(), 0)
        if "seeds" in run:
            return [seed_of(run, number) for number in numbers.tolist()]
        return (numbers.astype(object) + seed_of(run, 0)).tolist()  # With no Python call for each sub-environment.
