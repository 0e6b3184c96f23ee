"""Writes the report: index.html, and a folder of the scripts, styles and data that it loads."""

import contextlib
import itertools
import os
import shutil
from collections.abc import Iterable, Iterator
from datetime import UTC, datetime
from pathlib import Path
from typing import Protocol, TypedDict

import numpy as np

from ...schema.description import random_id
from ...schema.episode import Episode
from ...schema.errors import Error, warn
from ...schema.runtime.terminal import printable, progress_bar
from ...schema.scenes.stored import has_scene
from ...schema.storage.catalog import Catalog
from ...schema.storage.files import move, writing
from ..episode_data import clock
from ..episode_data.image_layouts import check_layout, warn_of_unused_layout
from ..output_files import PathLike, destination, local_path
from ..sql.engine import Engine
from .episode_table import episode_table
from .player_choice import PlayerChoice, default_players, given_players
from .player_files import write_player
from .resources.runs import overview
from .resources.site import STATIC, page, site
from .scripts import write_script

_PAGE = "index.html"
_FILES = "report_files"
_EPISODE_TABLE = "episodes"  # Its file also marks a folder as a report's: no folder without it is ever replaced.
_SPARKLINE_POINTS = 80
_MAX_OVERVIEWS = 100  # Each is of one grouping and one measure.


class _Database(Protocol):
    """What a report needs of `rollbook.Database`, which `analysis` may not import."""

    _catalog: Catalog

    def _sql_engine(self) -> Engine: ...


class PlayerCard(TypedDict):
    """An episode that has a player."""

    folder: str
    run: str
    episode: int
    agents: list[str]
    steps: int
    total: float | None
    reasons: list[str]  # Why it was chosen, such as "best".
    poster: bool  # Whether the folder has a thumbnail. If not, the card shows `curve`.
    curve: list[float]  # The cumulative reward at evenly spaced steps.


def report(
    db: _Database,
    folder: PathLike,
    *,
    episodes: Iterable[Episode] | Episode | None = None,
    layout: str | None = None,
    overwrite: bool = False,
    progress: bool | None = None,
) -> Path:
    """Write an HTML report that needs no server and no network, and return the path of its index.html.

    The overview covers every run. Nothing in the folder is touched but index.html and report_files.

    Args:
        episodes: The episodes that can be stepped through, at most 1,000: a result of `db.episodes`, a run or a list.
            By default the best, median and worst of each run, up to 60 in all.
        layout: The axes of an image observation, if its shape is ambiguous. See `Picture`.
        overwrite: Replace an earlier report.
        progress: Whether to show a progress bar, by default only in a terminal or a notebook.
    """
    if not hasattr(db, "_sql_engine"):
        raise Error(
            f"a report is of a database, as rollbook.open gives, not of {db!r:.80}. Pass episodes as episodes=."
        )
    check_layout(layout)
    catalog = db._catalog
    runs = catalog.all()  # Read once, so that all parts of the page agree even during a recording.
    index = _checked_page_path(local_path(folder), overwrite)
    players = default_players(catalog, runs) if episodes is None else given_players(episodes, runs)
    for run in runs:
        if not run.complete:
            warn(run.incomplete_message(catalog.names[run.id]))

    with _staging_folder(index) as stage:
        files = stage / _FILES
        unused = [] if any(map(has_scene, players.episodes)) else ["three"]
        shutil.copytree(STATIC, files, ignore=shutil.ignore_patterns("*.sh", *unused), copy_function=shutil.copyfile)
        for copied, _, _ in os.walk(files):  # The package's own folders may be read-only.
            os.chmod(copied, stage.stat().st_mode)
        database = site(catalog, runs)
        pairs = itertools.product([None, *database["tags"]], [None, *database["measures"]])
        overviews = sorted(pairs, key=lambda pair: (pair[1] is not None, pair[0] is not None))[:_MAX_OVERVIEWS]
        for number, (tag, measure) in enumerate(overviews):
            write_script(files, f"overview{number}", overview(db._sql_engine(), catalog, runs, tag, measure))
        write_script(files, _EPISODE_TABLE, episode_table(db._sql_engine(), runs, players.episodes))
        settings = {
            "live": False,
            "database": database["title"],  # For the commands that the page suggests. A report discloses no path.
            "site": database,
            "overviews": overviews,
            "players": _write_players(players, files, layout, progress),
            "rule": players.rule,
            "made": f"{datetime.now(UTC):%Y-%m-%d at %H:%M} UTC",
        }
        (stage / _PAGE).write_text(page(_FILES, random_id()[:8], settings), encoding="utf-8")
    return index


def _write_players(players: PlayerChoice, files: Path, layout: str | None, progress: bool | None) -> list[PlayerCard]:
    """Write each player's folder, and return its card for the overview."""
    cards: list[PlayerCard] = []
    layout_used = False
    with progress_bar(progress, "report", len(players.episodes), lambda: (len(cards), "episodes")):
        for number, (episode, reasons) in enumerate(players.episodes.items()):
            folder = f"player{number}"
            layout_used |= write_player(episode, files / folder, layout)
            poster = (files / folder / "poster.webp").exists()
            cards.append(
                {
                    "folder": folder,
                    "run": episode.run.name,
                    "episode": episode.index,
                    "agents": [printable(name) for name in episode.agents],
                    "steps": len(episode),
                    "total": episode.total_reward,
                    "reasons": reasons,
                    "poster": poster,
                    "curve": [] if poster else _sparkline(episode),
                }
            )
    if layout is not None and not layout_used:
        warn_of_unused_layout(layout)
    return cards


def _sparkline(episode: Episode) -> list[float]:
    if episode.total_reward is None:
        return []
    returns = clock.returns_so_far(episode)
    return returns[np.linspace(0, len(returns) - 1, min(len(returns), _SPARKLINE_POINTS)).astype(int)].tolist()


def _checked_page_path(folder: Path, overwrite: bool) -> Path:
    """The path of index.html in a folder. Raises if the report may not be written there."""
    with writing(folder):
        if not folder.is_dir() and (folder.exists() or folder.suffix.lower() in (".html", ".htm", ".zip")):
            raise Error(f"a report is a folder, and {folder} names a file. Give a folder, such as report.")
        index, files = destination(folder / _PAGE, [".html"], overwrite), folder / _FILES
        if os.path.lexists(files) and (files.is_symlink() or not (files / f"{_EPISODE_TABLE}.js").is_file()):
            raise Error(f"{files} is in the way, and is no part of a report. Move it, or choose another folder.")
        if files.exists() and not overwrite:
            raise Error(f"{files} already exists. Choose another folder, or pass overwrite=True (--overwrite).")
    return index


@contextlib.contextmanager
def _staging_folder(index: Path) -> Iterator[Path]:
    """A temporary folder to build the report in, so that an earlier report is replaced only by a complete one."""
    folder = index.parent
    stage = folder / f".{random_id()[:12]}.tmp"
    with writing(folder):
        new = not folder.exists()
        stage.mkdir(parents=True)
        try:
            yield stage
            if (folder / _FILES).exists():
                move(folder / _FILES, stage / "earlier")
            move(stage / _FILES, folder / _FILES)
            move(stage / _PAGE, index)
        finally:
            shutil.rmtree(stage, ignore_errors=True)
            if new and not any(folder.iterdir()):
                folder.rmdir()
