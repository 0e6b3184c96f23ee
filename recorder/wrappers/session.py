"""The recording state that the wrappers of `Database.wrap` have in common."""

import atexit
import contextlib
import copy
import os
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from ...schema.errors import Error, warn
from ...schema.run import Run
from ...schema.runtime.signals import interrupted_while_storing
from ...schema.values import to_numpy
from ...schema.write.run_writer import RunWriter
from ..agent_state import AgentState
from ..envs.adapter import BaseEnvAdapter
from ..envs.array_store import ArrayStore, storable_seed
from ..envs.simulators.interface import Simulator


class WrapperSession:
    """Numbers and stores the episodes of one wrapped environment, changing nothing that the user's loop sees.

    Episodes are numbered as they start. A reset that no step follows does not use up a number. Threads take turns.
    The session of a copied environment has no writer, and stores nothing.
    """

    def __init__(
        self,
        run_writer: RunWriter | None = None,
        run: Run | None = None,
        with_frames: int = 0,
        autoreset: str | None = None,
        subset: int | None = None,
    ) -> None:
        self.autoreset = autoreset
        self.array_store: ArrayStore | None = None  # An array simulator's, until the run is closed.
        self.has_started = False  # Whether the array simulator has been reset.
        self.adapter: BaseEnvAdapter | None = None  # Any other environment's.
        self._subset = subset
        self._lock = threading.RLock()
        # What `log` was given for the next step, by agent.
        self.pending_outputs: dict[Any, dict[str, Any]] = {}
        # Set by the turn-based wrapper, whose episode may be over without a final step that shows it.
        self.store_if_ended: Callable[[], None] = lambda: None
        self._run_writer = run_writer
        self._run = run
        self._with_frames = with_frames
        self._next_number = 0
        self._warned: set[str] = set()
        self._owner_pid = os.getpid()
        if run_writer is not None:
            atexit.register(self._at_exit)  # Runs before the writer's own hook, which was registered earlier.

    def for_copy(self) -> "WrapperSession":
        return WrapperSession(autoreset=self.autoreset)

    def __reduce__(self) -> tuple[Any, ...]:
        return WrapperSession, (None, None, 0, self.autoreset)

    def add_simulator(self, simulator: Simulator) -> None:
        if self._run_writer is not None:
            self.array_store = ArrayStore(simulator, self._run_writer, self._with_frames, subset=self._subset)

    def locked(self) -> "threading.RLock":
        """The lock to hold while the session is used. In a forked process it raises."""
        if os.getpid() != self._owner_pid and self._run_writer is not None:
            raise Error(
                f"the environment that records {self._run_writer.run['name']!r} was wrapped before this process was "
                "forked, so its episodes would be lost. Call db.wrap in each process, with a name of its own."
            )
        return self._lock

    def run(self) -> Run:
        """The run, after writing out every episode that has ended."""
        if self._run_writer is None or self._run is None:
            raise Error("this is a copy of a wrapped environment, which records nothing. Ask the original for its run.")
        with self.locked():
            self.store_if_ended()
            if self.array_store is not None:
                self.array_store.flush()
            self._run_writer.flush_if_open()
        return self._run

    def can_begin_episode(self) -> bool:
        if self._run_writer is not None and self._run_writer.closed:
            self.warn_once("was closed, so nothing more is recorded")
        return self._run_writer is not None and not self._run_writer.closed

    def on_reset(self, seed: int | None, result: Any) -> None:
        """Begin an episode from what `env.reset` returned. One that is in progress is stored as interrupted."""
        self.pending_outputs = {}
        self.store_episode()
        if not self.can_begin_episode():
            return
        assert self._run_writer is not None and self.adapter is not None
        number, self._next_number = self._next_number, self._next_number + 1
        self.adapter.on_reset(self._run_writer.buffer(number, storable_seed(seed), number < self._with_frames), result)

    def store_episode(self) -> None:
        """Pass the adapter's episode, if it has one, to the writer: as interrupted, unless it has ended."""
        if self.adapter is None or (buffer := self.adapter.buffer) is None:
            return
        self.adapter.buffer = None
        assert self._run_writer is not None
        if not (buffer.length or buffer.ended):
            self._next_number = buffer.number
        with self._run_writer.guard.installed():
            self._run_writer.add(buffer, interrupted=not buffer.ended)

    def log(self, key: Any, outputs: Mapping[str, Any]) -> None:
        """Keep a copy of policy outputs, to be stored with the next action."""
        copies = {name: _copy_output(value) for name, value in outputs.items()}
        with self.locked():
            self.pending_outputs.setdefault(key, {}).update(copies)

    def store_actions(self, agent_states: Iterable[tuple[Any, AgentState]], action_of: Callable[[Any], Any]) -> None:
        """Store the action of each (key, agent) pair, with the outputs that were logged under that key."""
        outputs, self.pending_outputs = self.pending_outputs, {}
        for key, agent_state in agent_states:
            agent_state.decide(action_of(key), outputs.get(key))

    @contextlib.contextmanager
    def storing(self) -> Iterator[None]:
        """Guard a reset or step: if it raises, store the episodes in progress as interrupted.

        They cannot continue, since their rows would no longer line up with the environment's steps.
        """
        with self.locked():
            try:
                yield
            except BaseException as error:
                # Installing a signal handler on every step would cost more than the step. So Ctrl-C can leave a step
                # half stored, and that episode is dropped.
                adapter = self.adapter
                if interrupted_while_storing(error) and adapter and adapter.buffer and not adapter.buffer.ended:
                    adapter.buffer = None
                self._store_open_episodes()
                raise

    def check_published(self) -> None:
        """Raise while episodes cannot be published. Call it outside `storing`, so that the open ones continue."""
        if self._run_writer is not None and not self._run_writer.closed:
            self._run_writer.retry_failed_flush()

    def _at_exit(self) -> None:
        if os.getpid() == self._owner_pid:
            self.store_if_ended()
        self._store_open_episodes()

    def _store_open_episodes(self) -> None:
        if os.getpid() != self._owner_pid:  # A forked child must not store its parent's episodes again.
            return
        with contextlib.suppress(Error):
            self.store_episode()
        if self.array_store is not None:
            with contextlib.suppress(Error):
                self.array_store.interrupt()

    def on_unrecorded_step(self) -> None:
        self.pending_outputs = {}
        if self._run_writer is not None and not self._run_writer.closed:
            self.warn_once("was stepped outside an episode: such steps are left out until the next reset")

    def warn_once(self, what: str) -> None:
        if what not in self._warned and self._run_writer is not None:
            self._warned.add(what)
            warn(f"the environment that records {self._run_writer.run['name']!r} {what}.")

    def close(self) -> None:
        atexit.unregister(self._at_exit)
        if self._run_writer is None or os.getpid() != self._owner_pid:  # The run is the parent's to close.
            return
        with self._lock:
            array_store, self.array_store = self.array_store, None
            if self._run_writer.closed:
                self._run_writer.retry_failed_flush()
                return
            try:
                self.store_if_ended()
                self.store_episode()
                if array_store is not None:
                    array_store.flush()
            finally:
                self._run_writer.finish()


def _copy_output(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _copy_output(item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(_copy_output, value))
    return to_numpy(value).copy() if hasattr(value, "detach") else copy.deepcopy(value)
