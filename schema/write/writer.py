"""`Writer`, the public way to store episodes that were collected outside rollbook."""

import contextlib
import copy
import enum
import itertools
import threading
from collections.abc import Iterable, Iterator, Mapping, Sized
from typing import Any, NoReturn, Self

import numpy as np

from ..arguments import MAX_SEED, whole_number
from ..description import describe_run
from ..errors import Error
from ..layout import row_count
from ..run import Run, created_run
from ..storage.catalog import Catalog
from ..trees import Tree, leaves_of, map_leaves, rows_at
from ..values import as_reward, to_numpy
from .checks import FrameSize
from .flatten import rows_of
from .log import MAX_BLOCK_BYTES, OpenEpisode, fields_of
from .new_run import start_run
from .rollouts import Rollouts, rollout_shape
from .signature import Field


class Writer:
    """Adds episodes or rollouts to a new run. Get one from `Database.writer`, and use it in a `with` block.

    Several threads may share one. It cannot be copied, or used in another process.
    """

    def __init__(
        self, catalog: Catalog, constants: Mapping[str, Any] | None, flush_every: float, **run_fields: Any
    ) -> None:
        if not all(isinstance(run_fields[key], str | None) for key in ("env", "policy")):
            raise Error("a writer's env and policy are names to show, given as text.")
        description = describe_run(**run_fields)
        self._folder = catalog.folder
        self._run_writer = start_run(catalog.folder, description, constants, flush_every)
        self._run = created_run(catalog, description)
        self._rollouts: Rollouts | None = None
        self._lock = threading.RLock()

    def __reduce__(self) -> NoReturn:
        raise Error(
            f"the writer of {self._run_writer.run['name']!r} cannot be copied or sent to another process. "
            "Share it between threads, or call db.writer in each process."
        )

    @property
    def run(self) -> Run:
        """The run, with every episode added so far."""
        if not self._run_writer.is_forked:
            with self._lock:
                self._run_writer.flush()
        return self._run

    def add_episode(
        self,
        observation: Any,
        action: Any,
        reward: Any,
        *,
        terminated: Any,
        truncated: Any,
        frame: Any = None,
        seed: int | None = None,
        info: Any = None,
        reset_info: Any = None,
        **outputs: Any,
    ) -> None:
        """Add an episode of T steps: T + 1 rows of `observation` and `frame`, and T of the rest.

        A column is an array, a list or an iterator of rows, or a dict or tuple of columns. A row that
        is None or masked is absent. With `reward=None` the episode has no rewards, and its return is None.
        An episode that is refused leaves the run as it was.
        """
        writer, log = self._run_writer, self._run_writer.log
        seed = None if seed is None else whole_number("seed", seed, 0, MAX_SEED)
        columns = {"observation": observation, "action": action, "reward": reward, "info": info, "frame": frame}
        columns["outputs"] = {name: column for name, column in outputs.items() if column is not None}
        with self._adding("episode"):
            if self._rollouts is not None:
                writer.catch_up()  # Their episodes are numbered by the writer's thread.
            try:
                with log.whole(OpenEpisode(writer.next_number, seed)) as episode:
                    self._add_columns(episode, columns, reset_info)
                    episode.terminated = _end_flag("terminated", terminated, episode.length)
                    episode.truncated = _end_flag("truncated", truncated, episode.length)
                    writer.next_number += 1
            except Error as error:
                if type(error) is not Error:
                    raise
                raise Error(f"run {writer.run['name']!r}, episode {writer.next_number}: {error}") from None

    def add_rollout(
        self,
        observation: Any,
        action: Any,
        reward: Any,
        *,
        terminated: Any,
        truncated: Any,
        final_observation: Any = None,
        autoreset: str | enum.Enum = "same_step",
        mid_episode: bool = False,
        info: Any = None,
        frame: Any = None,
        **outputs: Any,
    ) -> None:
        """Add T steps of N sub-environments, as `[T, N, ...]` arrays (NumPy, torch, JAX), or dicts and tuples of them.

        `observation[t]` is what `action[t]` was chosen on. Episodes carry over from call to call, and those still open
        at `close` are interrupted. Under `autoreset="same_step"`, the row after an end starts the next episode, and
        `final_observation[t]` is read where an episode ends at t. Under `"next_step"`, the row after an end holds the
        final observation, and is no step. `mid_episode=True` says that the first call does not start at a reset.
        `reward` may be None, in every call or in none. A rollout that is refused leaves the run as it was.
        """
        if isinstance(autoreset, enum.Enum):  # Gymnasium's `AutoresetMode`.
            autoreset = autoreset.name.lower()
        values = {"observation": observation, "action": action, "reward": reward, "info": info, "frame": frame}
        values["outputs"] = {name: column for name, column in outputs.items() if column is not None}
        with self._adding("rollout"):
            steps, num_envs = rollout_shape(terminated)
            rollouts = self._rollouts
            if rollouts is None or not rollouts.started:
                rollouts = self._rollouts = Rollouts(self._run_writer, num_envs, autoreset, mid_episode)
            elif (rollouts.num_envs, rollouts.autoreset) != (num_envs, autoreset):
                raise Error(
                    f"the first rollout had {rollouts.num_envs} sub-environments and autoreset={rollouts.autoreset!r}, "
                    f"and this one has {num_envs} and {autoreset!r}. Episodes carry over, so use another writer."
                )
            if steps:
                rollouts.add(steps, values, terminated, truncated, final_observation)

    def close(self) -> None:
        """Publish what remains, and mark the run complete. If that fails, as on a full disk, call it again."""
        if not self._run_writer.is_forked:
            with self._lock:
                self._run_writer.finish()

    @contextlib.contextmanager
    def _adding(self, added: str) -> Iterator[None]:
        """Let one thread at a time add. An error of the disk comes last, so that a loop that goes on leaves no gap."""
        writer = self._run_writer
        writer.check_open()  # Before the lock too, which a fork may have copied while it was held.
        with self._lock:
            writer.check_open()
            self._check_room(f"The {added} was not added, since no more can wait in memory.")
            fixed = writer.log.checks.fixed
            try:
                yield
            except Error:
                if writer.log.checks.fixed is not fixed:  # What was refused must not fix any shape or name.
                    writer.log.checks.fixed = fixed
                    writer.log.forget_signatures()
                raise
            if writer.alert:
                self._check(f"The {added} is kept in memory for the next attempt, so do not add it again.")

    def _check_room(self, outcome: str) -> None:
        if self._run_writer.alert and not self._run_writer.can_hold_more:
            try:
                self._check(outcome)
            except Error:
                if not self._run_writer.can_hold_more:
                    raise

    def _check(self, outcome: str) -> None:
        try:
            self._run_writer.check()
        except Error as error:
            raise Error(f"{error} {outcome}") from error

    def _add_columns(self, episode: OpenEpisode, columns: dict[str, Tree], reset_info: Any) -> None:
        """Check the number of rows in each column, and log them a piece at a time."""
        counted = "action" if columns["reward"] is None else "reward"
        if counted == "action":
            del columns["reward"]
            columns["action"] = map_leaves(_listed, columns["action"])
        elif not isinstance(reward := columns["reward"], Iterable) or getattr(reward, "ndim", 1) == 0:
            raise Error(f"'reward' must have a row for each step, but is {reward!r:.80}.")
        elif not _is_array(reward):
            columns["reward"] = list(map(as_reward, reward))
        sized = (leaf for leaf in leaves_of(columns[counted]) if isinstance(leaf, Sized))
        lengths = [len(leaf) for leaf in sized if getattr(leaf, "ndim", None) != 0]
        if not (length := max(lengths, default=0)):
            raise Error(f"an episode needs at least one step, and {counted!r} is empty.")
        episode.length, log = length, self._run_writer.log
        if reset_info is not None:
            log.add(episode, fields_of("", "reset_info"), reset_info)
        whole: dict[int, dict[Field, Tree]] = {}
        for name, column in columns.items():
            count = row_count(name, length)
            why = f"{'the first state, and ' if count > length else ''}one for each of the {length} {counted}s"
            if column is None and name == "frame":
                continue
            if column is None and name != "info":
                raise Error(f"{name!r} is the single value None, but must have {count} rows: {why}.")
            if _are_arrays(column, count):
                whole.setdefault(count, {})[Field("", name)] = column
                continue
            fields, size = fields_of("", name), FrameSize()
            for row in rows_of("" if name == "outputs" else name, column, count, why):
                log.add(episode, fields, size.checked(row) if name == "frame" else row)
                self._check_room("It was not added, since no more can wait in memory.")
        for count, arrays in whole.items():
            piece = max(1, count * (MAX_BLOCK_BYTES // 4) // max(1, sum(leaf.nbytes for leaf in leaves_of(arrays))))
            for start, stop in itertools.pairwise([*range(0, count, piece), count]):
                some = arrays if piece >= count else rows_at(arrays, slice(start, stop))
                log.extend(episode.id, stop - start, some, episode.keys_seen)
                self._check_room("It was not added, since no more can wait in memory.")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, error: object, trace: object) -> None:
        if kind is None:
            self.close()
        elif self._run_writer.is_open:
            with self._lock:
                self._run_writer.close()
                if self._run_writer.is_empty:
                    self._folder.discard_run(self._run.id)


def _is_array(value: object) -> bool:
    return hasattr(value, "nbytes") and getattr(value, "ndim", 0) > 0 and not hasattr(value, "iloc")


def _are_arrays(column: Tree, count: int, depth: int = 0) -> bool:
    """Whether a column is arrays of `count` rows, which can be logged whole."""
    if isinstance(column, Mapping | tuple):
        parts = column.values() if isinstance(column, Mapping) else column
        return depth < 8 and all(_are_arrays(part, count, depth + 1) for part in parts)
    return column is None or (_is_array(column) and len(column) == count)


def _listed(column: Any) -> Any:
    """A column whose length can be asked for. A generator may reuse an array, so its rows are copied."""
    return list(map(copy.deepcopy, column)) if isinstance(column, Iterator) else column


def _end_flag(name: str, value: Any, length: int) -> bool:
    """`terminated` or `truncated` as one bool, from either a bool or a flag for each step."""
    flags = to_numpy(value)
    if flags.dtype.kind not in "biuf" or flags.shape not in ((), (length,)) or flags.ravel()[:-1].any():
        raise Error(f"{name} must be True or False, or a flag for each step with only the last one set.")
    return bool(np.ravel(flags)[-1])
