"""Names the files that an analysis writes, checks them before the work starts, and writes them atomically."""

import contextlib
import os
import re
import shutil
import sys
import unicodedata
import zlib
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path

from ..schema.description import random_id
from ..schema.episode import Episode
from ..schema.errors import Error
from ..schema.storage.files import atomic_write, move, url_scheme, writing
from ..schema.storage.windows import resolved, with_long_names

PathLike = str | os.PathLike[str]
# To Windows, "aux.1-episode0.mp4" is the device AUX.
_DEVICE_NAME = re.compile(r"(con|prn|aux|nul|(com|lpt)[\d¹²³])\.", re.IGNORECASE)


def file_stem(episode: Episode) -> str:
    """A file name, without its extension, that no other episode of the database has."""
    name = episode.run.name
    safe = re.sub(r"[^\w@.+=-]+", "_", name).lstrip(".-")[:50]
    # Another name may give the same text, or differ only in case or Unicode form, which some file systems ignore.
    if safe != name or name != _folded(name):
        safe += f"-{episode.run.id[:8]}"
    if sys.platform == "win32" and _DEVICE_NAME.match(safe):
        safe = f"@{safe}-{episode.run.id[:8]}"
    agent = ""
    if episode._agent:
        agent = "-" + re.sub(r"[^\w-]+", "_", episode._agent)[:30]
        if agent[1:] != _folded(episode._agent):
            agent += f"-{zlib.crc32(episode._agent.encode('utf-8', 'surrogatepass')):08x}"
    return f"{safe}-episode{episode.index}{agent}"


def _folded(name: str) -> str:
    return unicodedata.normalize("NFC", name.casefold())


def local_path(path: PathLike) -> Path:
    """The path with `~` expanded. A URL is an error."""
    if not isinstance(path, str | os.PathLike):
        raise Error(f"the place to write must be a path, not {path!r:.80}.")
    if scheme := url_scheme(os.fspath(path)):
        raise Error(f"{scheme}... is a URL. Write to a folder here, and copy the result.")
    return with_long_names(Path(path).expanduser())


def destination(path: PathLike, endings: Collection[str], overwrite: bool, default_name: str | None = None) -> Path:
    """Check and return the file to write. A folder, or a path that ends in a slash, gets a file of the default name."""
    target = local_path(path)
    if default_name is not None and (target.is_dir() or os.fspath(path).endswith(("/", os.sep))):
        target = with_long_names(target / default_name)
    if target.suffix.lower() not in endings:
        raise Error(f"cannot write {target}: the name must end in {', '.join(endings)}.")
    with writing(target):
        if target.is_dir():
            raise Error(f"cannot write {target}: it is a folder.")
        if target.exists() and not overwrite:
            raise already_exists(target)
    return target


def already_exists(target: Path) -> Error:
    return Error(f"{target} already exists. Choose another name, or pass overwrite=True (--overwrite).")


def is_folder(path: str) -> bool:
    """Whether a path names a folder: it is one already, ends in a slash, or has no extension."""
    return not Path(path).suffix or path.endswith(("/", os.sep)) or os.path.isdir(path)


def check_one_episode(episodes: Sequence[Episode], path: str, alternative: str) -> None:
    """Refuse to write several episodes to one file. `alternative` ends the advice in the message."""
    if len(episodes) > 1:
        raise Error(
            f"{len(episodes):,} episodes match, and {path} is one file. "
            f"Choose one with --run and --episode or with --limit 1, {alternative}."
        )


def episode_destinations(
    episodes: Sequence[Episode], path: str, format: str, endings: Collection[str], overwrite: bool
) -> list[Path]:
    """A checked file for each episode: `path` itself for a single one, or files named for the episodes in a folder."""
    if is_folder(path):
        path = os.path.join(path, "")
    else:
        check_one_episode(episodes, path, "or give a folder")
    return [destination(path, endings, overwrite, f"{file_stem(episode)}.{format}") for episode in episodes]


@contextlib.contextmanager
def creating(target: Path) -> Iterator[Path]:
    """Yield a temporary path, which is renamed to `target` if the block succeeds."""
    with writing(target):
        target.parent.mkdir(parents=True, exist_ok=True)
        with atomic_write(target) as temporary:
            yield temporary


@contextlib.contextmanager
def creating_folder(target: Path) -> Iterator[Path]:
    """Yield a temporary folder, which takes the place of `target` if the block succeeds."""
    with writing(target):
        place = resolved(target)
        new, old = (place.with_name(f".{random_id()[:12]}.{ending}") for ending in ("tmp", "old"))
        had_parent = place.parent.exists()
        new.mkdir(parents=True)
        try:
            yield new
            if place.exists():
                move(place, old)
            move(new, place)
            shutil.rmtree(old, ignore_errors=True)
        finally:
            shutil.rmtree(new, ignore_errors=True)
            if old.exists() and not place.exists():
                move(old, place)
            if not had_parent:
                with contextlib.suppress(OSError):  # It is empty only if the block failed.
                    place.parent.rmdir()
