"""`Writer`, the public way to store episodes that were collected outside rollbook."""

import enum
import threading
from collections.abc import Iterable, Iterator
from types import TracebackType
from typing import TYPE_CHECKING, Any, NoReturn, Self, cast

import numpy as np

from ..arguments import MAX_SEED, whole_number
from ..errors import Error
from ..layout import row_count
from ..values import to_numpy
from .buffer.batches import Rows
from .buffer.rollouts import RolloutBuffer, rollout_shape
from .column_buffer import max_plain_rows
from .episode_buffer import EpisodeBuffer
from .rows import counted_column, rows_of
from .run_writer import RunWriter

if TYPE_CHECKING:
    from ..run import Run


class Writer:
    """Adds episodes or rollouts to a new run. Get one from `Database.writer`, and use it in a `with` block.

    Several threads may share one. It cannot be copied, or used in another process.
    """

    def __init__(self, run_writer: RunWriter, run: "Run") -> None:
        self._run_writer = run_writer
        self._run = run
        self._rollouts: RolloutBuffer | None = None
        self._lock = threading.RLock()

    def __reduce__(self) -> NoReturn:
        raise Error(
            f"the writer of {self._run_writer.run['name']!r} cannot be copied or sent to another process. "
            "Share it between threads, or call db.writer in each process."
        )

    @property
    def run(self) -> "Run":
        """The run, with every episode added so far."""
        self._run_writer.flush_if_open()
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
        run_writer = self._run_writer
        seed = None if seed is None else whole_number("seed", seed, 0, MAX_SEED)
        columns = {"observation": observation, "action": action, "info": info, "frame": frame}
        with self._turn():
            buffer = run_writer.buffer(run_writer.next_number, seed)
            try:
                with run_writer.write_context.restored_on_error():
                    _fill_buffer(buffer, reward, columns, outputs, reset_info)
                    track = buffer.tracks[""]
                    track.terminated = _end_flag("terminated", terminated, buffer.length)
                    track.truncated = _end_flag("truncated", truncated, buffer.length)
            except Error as error:
                raise Error(f"run {run_writer.run['name']!r}, episode {buffer.number}: {error}") from None
            with run_writer.guard.installed():
                buffer.number = int(run_writer.take_numbers(1)[0])
                run_writer.take(buffer)
            self._check_published("episode")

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
        values = {
            "observation": observation,
            "action": action,
            "reward": reward,
            "terminated": terminated,
            "truncated": truncated,
            "final_observation": final_observation,
            "info": info,
            "frame": frame,
        }
        with self._turn():
            steps, num_envs = rollout_shape(terminated)
            rollouts = self._rollouts
            if rollouts is None or not rollouts.started:
                rollouts = self._rollouts = RolloutBuffer(self._run_writer, num_envs, autoreset, mid_episode)
            elif (rollouts.num_envs, rollouts.autoreset) != (num_envs, autoreset):
                raise Error(
                    f"the first rollout had {rollouts.num_envs} sub-environments and autoreset={rollouts.autoreset!r}, "
                    f"and this one has {num_envs} and {autoreset!r}. Episodes carry over, so use another writer."
                )
            if steps:
                rollouts.add(steps, values, outputs)
            self._check_published("rollout")

    def close(self) -> None:
        """Publish what remains, and mark the run complete. If that fails, as on a full disk, call it again."""
        if self._run_writer.is_open:
            with self._lock:
                self._run_writer.finish()
        self._run_writer.retry_failed_flush()

    def _check_published(self, added: str) -> None:
        """Raise while episodes cannot be published. It comes last, so that a loop that goes on leaves no gap."""
        try:
            self._run_writer.retry_failed_flush()
        except Error as error:
            raise Error(
                f"{error} The {added} is kept in memory for the next attempt, so do not add it again."
            ) from error

    def _turn(self) -> "threading.RLock":
        """The lock that lets one thread at a time add to the run."""
        if self._run_writer.closed:
            raise Error(f"the writer of {self._run_writer.run['name']!r} is closed, and takes no more episodes.")
        self._run_writer.check_open()  # Before the lock, which a fork may have copied while it was held.
        return self._lock

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        if kind is None:
            self.close()
        elif self._run_writer.is_open:
            with self._lock:
                self._run_writer.abandon()


def _fill_buffer(
    buffer: EpisodeBuffer, reward: Any, columns: dict[str, Any], outputs: dict[str, Any], reset_info: Any
) -> None:
    """Check the number of rows in each column, and append them all to `buffer`."""
    counted = "reward"
    if without_rewards := reward is None:
        action, steps = counted_column(columns["action"])
        columns, reward, counted = {**columns, "action": action}, np.zeros(steps), "action"
    if not isinstance(reward, Iterable) or getattr(reward, "ndim", 1) == 0:
        raise Error(f"'reward' must have a row for each step, but is {reward!r:.80}.")
    outputs = {name: column for name, column in outputs.items() if column is not None}
    rewards: Any = reward if _is_plain(reward) else list(reward)
    length = buffer.length = len(rewards)
    if not length:
        raise Error(f"an episode needs at least one step, and {counted!r} is empty.")

    def rows(name: str, column: Any) -> Iterator[Any]:
        count = row_count(name, length)
        first = "the first state, and " if count > length else ""
        return rows_of(name, column, count, f"{first}one for each of the {length} {counted}s")

    track = buffer.track()
    track.without_rewards = without_rewards
    observations, actions = rows("observation", columns["observation"]), rows("action", columns["action"])
    infos = [None] * length if columns["info"] is None else rows("info", columns["info"])
    output_rows = rows("", outputs)
    required = columns["observation"], columns["action"], rewards
    plain = all(map(_is_plain, (*required, *outputs.values()))) and np.ndim(rewards) == 1
    if plain and columns["info"] is None and reset_info is None:
        track.extend_reset({})
        track.extend_observations(columns["observation"], length + 1)
        track.extend_steps(length, columns["action"], rewards, {}, cast(Rows, outputs))
    else:
        track.begin(next(observations), reset_info)
        for action, step_outputs, step_reward, info, observation in zip(
            actions, output_rows, rewards, infos, observations, strict=True
        ):
            track.act(action, step_outputs)
            track.advance(observation, step_reward, info)
    if columns["frame"] is not None:
        for image in rows("frame", columns["frame"]):
            buffer.frame(image)


def _is_plain(column: Any) -> bool:
    """Whether a column is an array that can be stored whole, with no check of each row."""
    return type(column) is np.ndarray and column.ndim > 0 and max_plain_rows(column.dtype, column.shape[1:]) > 0


def _end_flag(name: str, value: Any, length: int) -> bool:
    """`terminated` or `truncated` as one bool, from either a bool or a flag for each step."""
    flags = to_numpy(value)
    if flags.dtype.kind not in "biuf" or flags.shape not in ((), (length,)) or flags.ravel()[:-1].any():
        raise Error(f"{name} must be True or False, or a flag for each step with only the last one set.")
    return bool(np.ravel(flags)[-1])
