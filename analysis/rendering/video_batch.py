"""`analysis.videos`: writes a video for each of many episodes, on a pool of threads."""

import os
import threading
from collections.abc import Iterable
from concurrent.futures import FIRST_EXCEPTION, CancelledError, ThreadPoolExecutor, wait
from pathlib import Path
from typing import Any

from ...schema.arguments import whole_number
from ...schema.episode import Episode
from ...schema.errors import Error, warn
from ...schema.runtime.terminal import progress_bar
from ..episode_data import clips, series
from ..episode_data.image_layouts import warn_of_unused_layout
from ..output_files import PathLike, check_one_episode, destination, file_stem, is_folder, local_path
from .encoders import ENCODERS
from .montage import Montage
from .panels import PanelsArgument
from .video import VideoPath, VideoWriter, frame_rate, video

_MAX_WORKERS = 8  # By default. Each encoder has threads of its own too.


def videos(
    episodes: Iterable[Episode],
    folder: PathLike,
    *,
    panels: PanelsArgument = None,
    start: int | None = None,
    stop: int | None = None,
    fps: float | None = None,
    layout: str | None = None,
    format: str = "mp4",
    workers: int | None = None,
    overwrite: bool = False,
    progress: bool | None = None,
) -> list[Path]:
    """Write a video of each episode into a folder, several at a time, and return the paths in the same order.

    Each is named for its run and episode, and every name is checked before the first is written. After
    an error or Ctrl-C, the videos that were finished stay and no other is left behind.

    Args:
        episodes: What `db.episodes` gives, a run, or any list of episodes.
        format: "mp4", "gif" or "webm".
        workers: How many videos are made at once, by default one for each core, up to 8.

    The rest are as in `video`.
    """
    chosen = series.as_episode_list(episodes)
    if f".{format}" not in ENCODERS:
        raise Error(f"format must be one of {', '.join(ending[1:] for ending in ENCODERS)}, not {format!r:.80}.")
    workers = min(os.cpu_count() or 1, _MAX_WORKERS) if workers is None else whole_number("workers", workers, 1)
    targets = [destination(local_path(folder) / f"{file_stem(one)}.{format}", ENCODERS, overwrite) for one in chosen]
    jobs: dict[Path, Episode] = {}
    for target, episode in zip(targets, chosen, strict=True):
        if jobs.setdefault(target, episode) != episode:
            raise Error(f"two different episodes would both be {target}. Give each database its own folder.")
    total = sum(len(clips.clip_of(episode, start, stop)) + 1 for episode in jobs.values())
    clips.warn_of_late_stop(chosen, stop)

    # Threads, not processes: the encoders and the decompressor release the GIL, while a process would
    # rerun a script that has no `__main__` guard, and could not be sent a lambda.
    montage_lock, cancelled = threading.Lock(), threading.Event()
    in_progress: dict[Path, VideoWriter] = {}
    finished: list[int] = []
    layout_used: list[bool] = []

    def write_one(target: Path, episode: Episode) -> None:
        with montage_lock:  # Neither matplotlib nor a user's function need be thread-safe.
            if cancelled.is_set():
                return
            montage = Montage(episode, panels, layout, start, stop)
            layout_used.append(montage.uses_given_layout)
            writer = in_progress[target] = VideoWriter(montage, cancelled)
        writer.write(target, frame_rate([episode], fps))
        finished.append(in_progress.pop(target).done)

    def status() -> tuple[int, str]:
        done = sum(finished) + sum(writer.done for writer in list(in_progress.values()))
        return done, f"pictures, {len(finished):,} of {len(jobs):,} videos"

    with progress_bar(progress, os.fspath(folder), total, status), ThreadPoolExecutor(workers) as pool:
        try:
            futures = [pool.submit(write_one, *job) for job in jobs.items()]
            running = set(futures)
            while running:  # With a timeout, since on Windows Ctrl-C does not end an endless wait.
                ended, running = wait(running, timeout=0.2, return_when=FIRST_EXCEPTION)
                if any(future.exception() for future in ended):
                    break
        finally:
            cancelled.set()
    for future, episode in zip(futures, jobs.values(), strict=True):
        error = future.exception()
        if error is not None and not isinstance(error, CancelledError):
            error.add_note(f"Stopped at {series.caption(episode)}, with {len(finished):,} of {len(jobs):,} written.")
            raise error
    if layout is not None and not any(layout_used):
        warn_of_unused_layout(layout)
    return [VideoPath(target) for target in targets]


def write_to_file_or_folder(
    episodes: Any, path: str, *, grid: bool, around: int, format: str, workers: int | None, **options: Any
) -> list[Path]:
    """Write a video of each episode into a folder, or one video: of a single episode, or of all or their moments."""
    if is_folder(path) and not grid:
        return videos(episodes, path, format=format, workers=workers, **options)
    if not grid:
        check_one_episode(episodes, path, "give a folder, or play them together with --grid")
    if workers is not None:
        warn("--workers has no effect on one video: it is how many are made at once. Leave it out.")
    target = os.path.join(path, f"grid.{format}") if is_folder(path) else path
    return [video(episodes, target, around=around, **options)]
