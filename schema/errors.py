"""rollbook's exceptions, which all derive from `Error`, its one warning, and helpers for wording messages."""

import contextlib
import contextvars
import difflib
import sys
import warnings
from collections.abc import Iterable, Iterator
from types import FrameType

# The extra that installs each optional package, by its import name.
_EXTRAS = {
    **{name: name for name in ("torch", "pettingzoo", "mujoco", "minari", "tensorboard")},
    **dict.fromkeys(("stable_baselines3", "sb3_contrib", "yaml"), "sb3"),
    **dict.fromkeys(("ale_py", "cv2"), "atari"),
    **dict.fromkeys(("dask", "distributed"), "dask"),
    "Box2D": "box2d",
    "psycopg": "postgres",
    "s3fs": "s3",
}


class Error(Exception):
    """A mistake in what was asked for, or damage in what was stored. The message says what to do."""

    __module__ = "rollbook"


class NotFound(Error, KeyError, IndexError):
    """A run, episode, agent or column that does not exist."""

    __str__ = Exception.__str__  # KeyError would print the message inside quotes.


class Damaged(Error):
    """A stored file that fails its checks."""


class FileRemoved(Error):
    """A file that was listed, and has been removed since. Its one argument is the path."""

    def __str__(self) -> str:
        return f"{self.args[0]} has just been removed, as by compact or delete. Ask the database again."


class FileInUse(Error):
    """A file that Windows does not let go of. Its one argument is the path."""

    def __str__(self) -> str:
        return f"{self.args[0]} is open in another program, or is protected. Close it there, and try again."


class DataWarning(UserWarning):
    """A result is valid, but something was left out of it or is not what it may seem."""

    __module__ = "rollbook"


_collected: contextvars.ContextVar[list[str] | None] = contextvars.ContextVar("collected", default=None)


@contextlib.contextmanager
def collected_warnings() -> Iterator[list[str]]:
    """Collects this thread's messages from `warn`, in place of issuing them. `catch_warnings` affects every thread."""
    messages: list[str] = []
    token = _collected.set(messages)
    try:
        yield messages
    finally:
        _collected.reset(token)


def warn(message: str) -> None:
    """Issue a `DataWarning`, attributed to the nearest caller outside rollbook."""
    if (collected := _collected.get()) is not None:
        return collected.append(message)
    frame: FrameType | None = sys._getframe()
    level = 1
    while frame is not None and frame.f_globals.get("__name__", "").partition(".")[0] == "rollbook":
        frame, level = frame.f_back, level + 1
    warnings.warn(message, DataWarning, stacklevel=level)


def listing(names: Iterable[object], most: int = 12) -> str:
    """Quote the first few names and count the rest."""
    quoted = [repr(name) for name in names]
    more = f" and {len(quoted) - most:,} more" if len(quoted) > most else ""
    return ", ".join(quoted[:most]) + more


def suggest(name: str, known: Iterable[str], plural: str) -> str:
    """One sentence that offers the names nearest to a wrong one, or else lists them."""
    known = list(known)
    folded = {candidate.lower(): candidate for candidate in known}
    near = [folded[match] for match in difflib.get_close_matches(name.lower(), folded)]
    if near:
        return f"Did you mean {' or '.join(map(repr, near))}?"
    return f"The {plural} are {listing(known)}." if known else f"There are no {plural}."


def missing_extra(purpose: str, extra: str) -> Error:
    """The error for an optional dependency that is not installed."""
    return Error(f"{purpose} needs the {extra} extra: pip install 'rollbook[{extra}]'")


@contextlib.contextmanager
def naming_extras(purpose: str) -> Iterator[None]:
    """Name the extra if the block fails to import an optional package, or raises another error from that."""
    try:
        yield
    except Exception as error:
        for cause in (error, error.__cause__):
            if isinstance(cause, ModuleNotFoundError) and (extra := _EXTRAS.get(str(cause.name).partition(".")[0])):
                raise missing_extra(f"{purpose}, which imports {cause.name},", extra) from None
        raise
