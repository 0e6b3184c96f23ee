"""What every wrapper of `Database.wrap` has in common: its recording state, and its base class."""

import contextlib
import copy
import os
import signal
import threading
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Self

from ...schema.errors import Error, warn
from ...schema.run import Run
from ...schema.trees import Tree
from ...schema.write.flatten import snapshot
from ...schema.write.run_writer import RunWriter
from ..envs.adapter import EnvAdapter
from ..envs.describe import adapter_for
from ..envs.environments import close_env
from ..envs.multi_agent import TurnBasedAdapter
from ..envs.scenes import Scenes
from ..envs.simulator_log import storable_seed
from ..seats import Play


class WrapperSession:
    """Numbers and logs the episodes of one wrapped environment, changing nothing that the user's loop sees.

    Episodes are numbered as they start. A reset that no step follows does not use up a number. The session of a
    copied environment has no writer, and stores nothing.

    A reset or a step runs in `with session.locked(), session`, so that threads take turns. That raises first if the
    step could not be stored. If the block raises, the episodes in progress are interrupted, since their rows may no
    longer line up.
    """

    def __init__(
        self,
        writer: RunWriter | None = None,
        run: Run | None = None,
        with_frames: int = 0,
        autoreset: str | None = None,
        subset: int | None = None,
        scene: bool | None = None,
    ) -> None:
        self.writer = writer  # None once it is closed.
        self.with_frames, self.autoreset, self.subset, self.scene = with_frames, autoreset, subset, scene
        self.play: Play | None = None  # A plain environment's episode in progress.
        self.outputs: dict[Any, dict[str, Tree]] = {}  # What `log` was given for the next step, by agent.
        self.interrupt: Callable[[], None] = self.interrupt_play  # An array simulator's wrapper replaces it.
        self.game: TurnBasedAdapter | None = None  # A turn-based episode may be over without a step that shows it.
        self._is_busy = self._owes_sigterm = False
        self._owner, self._run = writer, run
        self._lock = threading.RLock()
        self._warned: set[str] = set()
        if writer is not None:
            writer.before_close.append(self._end_open_episodes)
            writer.before_sigterm = self._before_sigterm

    def __reduce__(self) -> tuple[Any, ...]:
        return WrapperSession, (None, None, 0, self.autoreset)

    def __enter__(self) -> None:
        if (writer := self.writer) is not None and writer.alert and not writer.closed:
            writer.check()
        self._is_busy = True

    def __exit__(self, kind: type[BaseException] | None, error: object, trace: object) -> None:
        if kind is not None and self.writer is not None:
            self.interrupt()
        self._is_busy = False
        if self._owes_sigterm:
            self._owes_sigterm = False
            os.kill(os.getpid(), signal.SIGTERM)

    @contextlib.contextmanager
    def unchecked(self) -> Iterator[None]:
        """As `with session`, for work that goes on even if storage has failed, such as the second half of a step."""
        with self.locked(), contextlib.ExitStack() as exits:
            exits.push(self)
            self._is_busy = True
            yield

    def locked(self) -> "threading.RLock":
        """The lock to hold while the session is used. In a forked process it raises."""
        if self._owner is not None and self._owner.is_forked:
            raise Error(
                f"the environment that records {self._owner.run['name']!r} was wrapped before this process was "
                "forked, so its episodes would be lost. Call db.wrap in each process, with a name of its own."
            )
        return self._lock

    def run(self) -> Run:
        """The run, after writing out every episode that has ended."""
        if self._owner is None or self._run is None:
            raise Error("this is a copy of a wrapped environment, which records nothing. Ask the original for its run.")
        with self.locked():
            self.end_if_over()
            self._owner.flush()
        return self._run

    def can_begin_episode(self) -> bool:
        if self.writer is None:
            self.warn_once("was closed, so nothing more is recorded")
        return self.writer is not None

    def on_reset(self, adapter: EnvAdapter, seed: int | None, result: Any) -> None:
        """Begin an episode from what `env.reset` returned. One that is in progress is stored as interrupted."""
        self.interrupt_play()
        self.outputs = {}
        if self.can_begin_episode() and (writer := self.writer) is not None:
            number, writer.next_number = writer.next_number, writer.next_number + 1
            self.play = Play(writer.log, number, storable_seed(seed), with_frames=number < self.with_frames)
            writer.log.begin(self.play)
            if not adapter.on_reset(self.play, result):
                self.play = None

    def interrupt_play(self) -> None:
        if (play := self.play) is not None and self.writer is not None:
            if not play.length and play.id in play.log.open:
                self.writer.next_number = play.number
            play.end(interrupted=not (play.terminated or play.truncated))
            self.play = None

    def end_if_over(self) -> None:
        """Store a turn-based game if every agent is done. Many loops stop there, and omit the final steps with None."""
        if self.play is not None and self.game is not None and self.game.is_over():
            with self.unchecked():
                self.game.end_episode()
                self.play = None

    def _before_sigterm(self) -> bool:
        """The signal may have fallen in the middle of a finished game's last steps. It then waits for that call."""
        with contextlib.suppress(Exception):  # The other episodes must still be published.
            if self._is_busy and self.play is not None and self.game is not None and self.game.is_over():
                self._owes_sigterm = True
                return False
            self.end_if_over()
        return True

    def log(self, key: Any, outputs: Mapping[str, Tree]) -> None:
        """Keep a copy of policy outputs, to be stored with the next action."""
        copies = snapshot(outputs)
        self.outputs[key] = self.outputs[key] | copies if key in self.outputs else copies

    def take_outputs(self) -> dict[Any, dict[str, Tree]]:
        outputs, self.outputs = self.outputs, {}
        return outputs

    def on_unrecorded_step(self) -> None:
        self.outputs = {}
        if self.writer is not None:
            self.warn_once("was stepped outside an episode: such steps are left out until the next reset")

    def warn_once(self, what: str) -> None:
        if what not in self._warned and self._owner is not None:
            self._warned.add(what)
            warn(f"the environment that records {self._owner.run['name']!r} {what}.")

    def close(self) -> None:
        if self._owner is not None and not self._owner.is_forked:  # After a fork, the run is the parent's to close.
            with self._lock:
                self._owner.finish()

    def _end_open_episodes(self) -> None:
        with contextlib.ExitStack() as last:
            last.callback(setattr, self, "writer", None)
            last.callback(self.interrupt_play)
            self.end_if_over()


class Recorded:
    """A mixin for a wrapper whose constructor takes the environment and a session."""

    env: Any
    _session: WrapperSession

    @property
    def run(self) -> Run:
        """The run, with every episode that has ended so far."""
        return self._session.run()

    def close(self, **kwargs: Any) -> None:
        try:
            self._session.close()
        finally:
            close_env(self.env, **kwargs)

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        """A copy of the environment that records nothing, such as a planner tries moves in."""
        return type(self)(copy.deepcopy(self.env, memo), copy.copy(self._session))  # type: ignore[call-arg]

    def __copy__(self) -> Self:
        return self  # A shallow copy would step the same environment, so its steps belong in the same run.

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.env, self._session)


class RecordedPlainEnv(Recorded):
    """The same for an environment that is not an array simulator. `_adapter` logs what it returns."""

    def __init__(self, env: Any, session: WrapperSession) -> None:
        super().__init__(env)  # type: ignore[call-arg]
        self._session = session
        scenes = None if session.writer is None else Scenes(session.writer, session.scene)
        self._adapter: Any = adapter_for(env, None, scenes)

    def log(self, **outputs: Any) -> None:
        """Store these outputs with the action of the next `step`."""
        self._session.log("", outputs)

    def reset(self, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        with self._session.locked():
            self._session.end_if_over()
            with self._session:
                result = self.env.reset(seed=seed, options=options)
                self._session.on_reset(self._adapter, seed, result)
        return result
