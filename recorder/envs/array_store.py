"""Stores what an array simulator returns, at a cost in Python that does not depend on its size."""

import functools
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from ...schema.values import to_numpy
from ...schema.write.buffer.batches import Sparse
from ...schema.write.buffer.vector import VectorBuffer
from ...schema.write.run_writer import RunWriter
from ..policies.batches import Batch, rows_at
from ..policies.device_transfer import snapshot, to_host
from ..policies.step_blocks import StepBlocks
from .simulators import arrays
from .simulators.infos import action_masks, masks_applied
from .simulators.interface import Reset, Simulator, Step, by_agent, from_agents
from .spaces import raggedness_of

_MAX_SECONDS_ON_DEVICE = 1.0


class ArrayStore:
    """Passes a simulator's results to a `VectorBuffer`: at once from the host, and in blocks from an accelerator.

    Call `on_reset`, and then `on_actions` before each step and `on_step` after it. `numbers` and `with_frames` are as
    for the buffer, and only the first `subset` rows are read.
    """

    def __init__(
        self,
        simulator: Simulator,
        run_writer: RunWriter,
        with_frames: int,
        numbers: Sequence[int] | None = None,
        subset: int | None = None,
    ) -> None:
        spaces = simulator.spaces()
        self._simulator = simulator
        self._agents = list(spaces)
        self._count = min(subset or simulator.num_envs, simulator.num_envs)
        raggedness = {agent: (raggedness_of(own[0]), raggedness_of(own[1])) for agent, own in spaces.items()}
        self.buffer = VectorBuffer(
            run_writer,
            self._count,
            simulator.autoreset,
            numbers=numbers,
            with_frames=with_frames,
            raggedness=raggedness,
        )
        self.masks: dict[str, Batch] = dict.fromkeys(self._agents)  # Of the legal actions, for the next step.
        self._with_frames = with_frames
        self._has_shares = numbers is not None
        self._started = 0  # How many episodes, where they are numbered as they start. Counted only for frames.
        self._blocks = StepBlocks(self._store_block, uninterrupted=functools.partial(run_writer.guard.installed, True))
        self._flushed_at = time.monotonic()
        self._decided: dict[str, Batch] = {}
        self._may_lose_final = simulator.autoreset == "same_step"

    def on_reset(self, reset: Reset) -> None:
        self.flush()
        observation, info = self.kept(self._simulator.read_observations(reset.observation)), self.kept(reset.info)
        rows = self.kept(reset.rows)
        seeds = None if reset.seeds is None else list(map(storable_seed, reset.seeds[: self._count]))
        self.buffer.reset(observation, self._masked(info), rows=rows, seeds=seeds, frame=self._frames())
        before = self.masks
        self._find_masks(observation, info)
        for agent, masks in self.masks.items() if rows is not None and not rows.all() else ():
            if masks is not None or before[agent] is not None:
                choices = to_host(before[agent]), to_host(masks)
                self.masks[agent] = [rows_at(choices[is_new], index) for index, is_new in enumerate(rows.tolist())]

    def on_actions(self, actions: Batch, outputs: Mapping[str, Mapping[str, Batch]]) -> None:
        """Copy the actions, which the simulator may change. `outputs` are by agent: copies, of the kept rows."""
        stored = {}
        for agent, masks in self.masks.items():
            own = outputs.get(agent, {})
            stored[agent] = own if masks is None or "action_mask" in own else {**own, "action_mask": masks}
        self._decided = {"action": _copied(self.kept(actions)), "outputs": from_agents(stored)}

    def on_step(self, step: Step) -> None:
        values = step._asdict()
        values["observation"] = self._simulator.read_observations(step.observation)
        values = self.kept(values) | self._decided
        self._find_masks(values["observation"], values["info"])
        if self._with_frames or not arrays.on_accelerator(step.terminated):
            self._store(self.buffer.step, values | {"frame": self._frames()})
            return
        self._blocks.add(values)
        if time.monotonic() - self._flushed_at > _MAX_SECONDS_ON_DEVICE:
            self.flush()

    def flush(self) -> None:
        """Bring the steps that are still on a device into the buffer."""
        self._blocks.flush()
        self._flushed_at = time.monotonic()

    def interrupt(self) -> None:
        """Store the episodes in progress as interrupted. Each sub-environment records again from its next reset."""
        try:
            self.flush()
        finally:
            self.buffer.interrupt()

    def kept(self, batch: Batch) -> Batch:
        """The rows that are stored."""
        return batch if self._count == self._simulator.num_envs else rows_at(batch, slice(self._count))

    def _store_block(self, block: dict[str, Any], steps: int) -> None:
        try:
            self._store(self.buffer.steps, block)
        except BaseException:  # The blocks behind it must not continue episodes that lack its steps.
            self.buffer.interrupt()
            raise

    def _store(self, add: Callable[..., None], values: dict[str, Any]) -> None:
        """Give the buffer a step or a block."""
        final, has_final = values["final_observation"], values.pop("has_final")
        if final is not None and has_final is not None:
            values["final_observation"] = Sparse(final, to_numpy(has_final))
        values["info"], values["final_info"] = self._masked(values["info"]), self._masked(values["final_info"])
        add(**values)
        if self._may_lose_final and (final is None or has_final is not None):
            done = to_numpy(values["terminated"] | values["truncated"])
            if (done if final is None else done & ~to_numpy(has_final)).any():
                self._may_lose_final = False
                self._simulator.warn_of_lost_final_observation()

    def _masked(self, info: Batch) -> Batch:
        if info is None:
            return None
        return from_agents({agent: masks_applied(own) for agent, own in by_agent(self._agents, info).items()})

    def _find_masks(self, observation: Batch, info: Batch) -> None:
        observations, infos = by_agent(self._agents, observation), by_agent(self._agents, info)
        self.masks = {agent: _copied(action_masks(observations[agent], infos[agent])) for agent in self._agents}

    def _frames(self) -> Any:
        """The frames, if an episode that is in progress or may start now keeps them."""
        if not self._with_frames:
            return None
        numbers = self.buffer.numbers
        self._started = max(self._started, int(numbers.max()) + 1)
        coming = self.buffer.next_numbers() if self._has_shares else np.full_like(numbers, self._started)
        wanted = ((numbers >= 0) & (numbers < self._with_frames)) | ((coming >= 0) & (coming < self._with_frames))
        if not wanted.any():
            return None
        count = int(np.flatnonzero(wanted)[-1]) + 1
        return [*self._simulator.frames(count), *[None] * (self._count - count)]


def storable_seed(seed: object) -> int | None:
    return seed if isinstance(seed, int) and 0 <= seed < 2**64 else None


def _copied(batch: Batch) -> Batch:
    if type(batch) is np.ndarray and batch.dtype != object:
        return batch.copy()
    return None if batch is None else snapshot(batch)
