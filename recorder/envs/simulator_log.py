"""Logs what an array simulator returns, for `record` and `wrap` alike, with no Python call for each sub-environment."""

import functools
from collections.abc import Mapping, Sequence

import numpy as np

from ...schema.layout import SCENE
from ...schema.trees import Array, Tree, rows_at
from ...schema.values import to_numpy
from ...schema.write.episodes import SEEDED, START
from ...schema.write.flatten import Sparse, snapshot
from ...schema.write.log import Batch, joined
from ...schema.write.run_writer import ALL_EPISODES, RunWriter
from ...schema.write.signature import Field
from ...schema.write.vector_log import EVENTS, IS_PARTIAL, IS_TERMINATED, IS_TRUNCATED, PLACE, SEED
from ..policies.device_transfer import to_host
from .scenes import Scenes
from .simulators.infos import action_masks, masks_applied
from .simulators.interface import Reset, Simulator, Step, by_agent
from .spaces import raggedness_of

_field = functools.cache(Field)


class SimulatorLog:
    """Call `on_reset`, and then `on_actions` before each step and `on_step` after it.

    With `numbers`, each step says where among them its episodes are. Only the first `subset` rows are read.
    """

    def __init__(
        self,
        simulator: Simulator,
        writer: RunWriter,
        with_frames: int,
        numbers: Sequence[int] | None = None,
        subset: int | None = None,
        scene: bool | None = None,
    ) -> None:
        spaces = simulator.spaces()
        self._simulator, self._writer, self._with_frames = simulator, writer, with_frames
        self.agents = list(spaces)
        self.count = min(subset or simulator.num_envs, simulator.num_envs)
        simulator.warn = writer.warn
        for agent, (observed, acted) in spaces.items():
            writer.log.raggedness[agent] = raggedness_of(observed), raggedness_of(acted)
        on_lost_final = simulator.warn_of_lost_final_observation
        self.vector = writer.vector_log(self.count, simulator.autoreset, numbers, on_lost_final)
        writer.before_close.append(self.interrupt)
        self.masks: dict[str, Tree] = dict.fromkeys(self.agents)  # Of the legal actions, for the next step.
        self.frame_rows = self.count if with_frames else 0  # Sub-environments from this one on need no frames.
        # Whether the policy may be given another observation than the one that the last step or reset returned.
        self.may_observe_again = False
        self._scenes = Scenes(writer, scene).of_simulator(simulator, self.count)
        self._ended = np.zeros(self.count, bool)  # On the latest step. Only scenes need it.
        self._observed: Tree = None
        self._decided: list[Batch] = []

    def kept(self, batch: Tree) -> Tree:
        """The rows that are stored."""
        return batch if self.count == self._simulator.num_envs else rows_at(batch, slice(self.count))

    def on_reset(self, reset: Reset) -> None:
        rows = np.ones(self.count, bool) if reset.rows is None else self.kept(reset.rows)
        observation, info = self.kept((self._simulator.read_observations(reset.observation), reset.info))
        if rows.any():
            self._log_observed()
            columns = self._returned(observation, "started")
            for agent, own in by_agent(self.agents, info).items():
                columns[_field(agent, "reset_info", "started")] = masks_applied(own)
            columns[EVENTS] = rows * np.uint8(START)
            if reset.seeds is not None:
                seeds = list(map(storable_seed, reset.seeds[: self.count]))
                columns[SEED] = np.array([seed or 0 for seed in seeds], np.uint64)
                columns[EVENTS] |= np.array([seed is not None for seed in seeds]) * np.uint8(SEEDED)
            self._ended = self._ended & ~rows
            self.vector.commit(self._scene_rows("started", rows) + self.vector.prepare(columns))
        elif self.may_observe_again:
            self._returned(observation, "started")
        before = self.masks.copy()
        self._find_masks(observation, info)
        if rows.all() or self.may_observe_again:
            return
        for agent, masks in self.masks.items():  # The rows that were not reset keep their masks.
            if masks is not None or before[agent] is not None:
                choices = to_host(before[agent]), to_host(masks)
                self.masks[agent] = [rows_at(choices[is_new], index) for index, is_new in enumerate(rows.tolist())]

    def on_actions(
        self, actions: Tree, outputs: Mapping[str, Tree], place: Array = None, partial: Array = None
    ) -> None:
        """Copy the decisions. `outputs` has each agent's kept rows: a dict of columns, or a dict for each row."""
        self._log_observed()
        columns: dict[Field, Tree] = {}
        for agent, own in by_agent(self.agents, self.kept(actions)).items():
            masks, stored = self.masks[agent], outputs.get(agent, {})
            if masks is not None and not isinstance(stored, list) and "action_mask" not in stored:
                present = np.array([mask is not None for mask in masks]) if isinstance(masks, list) else None
                stored = {**stored, "action_mask": masks if present is None else Sparse(masks, present)}
            columns[_field(agent, "action", "step")], columns[_field(agent, "outputs", "step")] = own, stored
        if place is not None:
            columns[PLACE] = place
        if partial is not None:
            columns[IS_PARTIAL] = self.kept(partial)
        self._decided = self.vector.prepare(columns)

    def on_step(self, step: Step) -> None:
        mode, agents = self._simulator.autoreset, self.agents
        step = self.kept(step._replace(observation=self._simulator.read_observations(step.observation)))
        columns = self._returned(step.observation, "after")
        # Whose the info is depends on when the simulator resets, and on whether it has a second one.
        has_final_info = mode == "same_step" and step.final_info is not None
        role = "going+started" if has_final_info else "step+started" if mode == "next_step" else "step"
        for agent in agents:
            reward, info = (step.reward[agent], step.info[agent]) if agent else (step.reward, step.info)
            columns[_field(agent, "reward", "step")] = np.array(reward) if isinstance(reward, list | tuple) else reward
            columns[_field(agent, "info", role)] = masks_applied(info) if info else info
        if mode == "same_step":
            final = step.final_observation
            if final is not None and step.has_final is not None:
                final = Sparse(final, step.has_final)
            columns[_field("", "observation", "done")] = final
            if self._with_frames:
                columns[_field("", "frame", "done")] = None
            if has_final_info:
                columns[_field("", "info", "done")] = masks_applied(step.final_info)
        columns[IS_TERMINATED], columns[IS_TRUNCATED] = step.terminated, step.truncated
        self.vector.commit(self._scenes_after(step) + joined(self._decided, self.vector.prepare(columns)))
        self._find_masks(step.observation, step.info)

    def interrupt(self) -> None:
        """Store the episodes in progress as interrupted. Each sub-environment records again from its next start."""
        self._log_observed()
        self.vector.interrupt()

    def find_frame_rows(self) -> None:
        """For episodes that are numbered as they start, stop rendering once the first `with_frames` have ended."""
        if self.frame_rows and self._with_frames != ALL_EPISODES:
            self._writer.catch_up()
            numbers = self.vector.open["episode"]
            wanted = np.flatnonzero((numbers >= 0) & (numbers < self._with_frames))
            if self._writer.next_number >= self._with_frames:
                self.frame_rows = int(wanted.max(initial=-1)) + 1

    def _scenes_after(self, step: Step) -> list[Batch]:
        if (scenes := self._scenes) is None:
            return []
        earlier, mode = self._ended, self._simulator.autoreset
        if scenes.needs_starts:
            self._ended = to_numpy(step.terminated | step.truncated)
        if mode != "same_step":
            return self._scene_rows("after", earlier & (mode == "next_step"))
        finals = self.vector.prepare_first(scenes.count, {_field("", SCENE, "done"): scenes.finals()})
        return finals + self._scene_rows("after", self._ended)

    def _scene_rows(self, role: str, starts: np.ndarray) -> list[Batch]:
        if (scenes := self._scenes) is None:
            return []
        return self.vector.prepare_first(scenes.count, {_field("", SCENE, role): scenes.rows(starts)})

    def _returned(self, observation: Tree, role: str) -> dict[Field, Tree]:
        """The columns of the observation and the frames that a reset or a step has led to."""
        columns = {_field(agent, "observation", role): own for agent, own in by_agent(self.agents, observation).items()}
        if self.may_observe_again:
            self._observed, columns = snapshot(observation), {}
        if self._with_frames:
            frames = self._simulator.frames(self.frame_rows) if self.frame_rows else []
            columns[_field("", "frame", role)] = [*frames, *[None] * (self.count - len(frames))] if frames else None
        return columns

    def _log_observed(self) -> None:
        if (observed := self._observed) is not None:
            self._observed = None
            self.vector.add({_field("", "observation", "before"): observed, EVENTS: np.zeros(self.count, np.uint8)})

    def _find_masks(self, observation: Tree, info: Tree) -> None:
        for agent in self.agents:
            masks = action_masks(observation[agent], info[agent]) if agent else action_masks(observation, info)
            self.masks[agent] = None if masks is None else snapshot(masks)


def storable_seed(seed: object) -> int | None:
    return seed if isinstance(seed, int) and 0 <= seed < 2**64 else None
