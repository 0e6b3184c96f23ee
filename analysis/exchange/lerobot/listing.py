"""Reads a dataset's folder `meta`: its episodes and tasks, and which files hold each episode."""

import contextlib
import json
import re
from pathlib import Path, PureWindowsPath
from typing import Any, NamedTuple

from ....schema.errors import Error, listing
from ..findings import Findings
from ..source import check_has_data, naming_damage, read_json
from .tables import StepFile, open_table

_TEMPLATE_FIELD = re.compile(r"\{(\w+)(?::(0?[0-9]?d))?\}")
_TABLES = "data/*/[!.]*.parquet"
_NO_STRAY = re.compile(r"images/.*|meta/(tasks\.parquet|episodes/.*|.*(?<!\.parquet))")
# The columns of version 3's table of episodes that only say where their data lies, or summarise it.
_BOOKKEEPING = ("stats/", "videos/", "data/", "meta/", "dataset_", "episode_index", "length")


class Clip(NamedTuple):
    """Where one camera's pictures of an episode are. In version 2 that is a whole file."""

    path: Path
    start: float = 0.0  # In seconds.
    stop: float = float("inf")


class ListedEpisode(NamedTuple):
    number: int
    stated_length: int | None
    table: Path
    clips: dict[str, Clip]  # By camera.
    details: dict[str, Any]  # Whatever else is listed, such as its tasks.


class Listing(NamedTuple):
    info: dict[str, Any]
    episodes: list[ListedEpisode]  # In numeric order.
    tasks: dict[int, str]
    splits: dict[str, range]


def read_listing(root: Path, findings: Findings) -> Listing:
    """Raises unless every file that the episodes need is there, and holds more than a pointer."""
    _require(root, [root / "meta/info.json"])
    info = dict(read_json(root / "meta/info.json"))
    version = str(info.get("codebase_version"))
    if not re.fullmatch(r"v?[23]\.[0-9]+", version):
        raise Error(
            f"{root} is a LeRobot dataset of version {version!r}, and rollbook reads 2.0, 2.1 and 3.0. "
            "Convert an older one with LeRobot's scripts, or upgrade rollbook for a newer one."
        )
    if (storage := info.get("storage_format") or "lerobot") != "lerobot":
        raise Error(
            f"{root} is stored as {storage!r}. rollbook reads LeRobot's default storage, of Parquet and MP4 files."
        )
    is_version_3 = version.lstrip("v").startswith("3")
    entries, tasks = _read_version_3(root) if is_version_3 else _read_version_2(root)
    cameras = [name for name, feature in info["features"].items() if feature.get("dtype") == "video"]
    locate = _locate_version_3 if is_version_3 else _locate_version_2
    episodes = sorted((locate(root, info, entry, cameras) for entry in entries), key=lambda episode: episode.number)
    numbers = [episode.number for episode in episodes]
    if len(set(numbers)) < len(numbers):
        raise ValueError("its folder meta lists an episode twice")
    if is_version_3:
        episodes = _with_true_tables(root, episodes)

    for camera in cameras:
        clips = [episode.clips[camera] for episode in episodes if camera in episode.clips]
        # Version 3 lists a video only once it is written, so one that is listed and missing was not downloaded.
        if not clips or not (is_version_3 or any(clip.path.exists() for clip in clips)):
            findings.add("left out, as cameras that are declared but have no files: {}.", camera)
            for episode in episodes:
                episode.clips.pop(camera, None)
        elif len(clips) < len(episodes):
            findings.add("absent from the episodes that list no video of them: {}.", camera)
    videos = (clip.path for episode in episodes for clip in episode.clips.values())
    needed = list(dict.fromkeys([*(episode.table for episode in episodes), *videos]))
    _require(root, needed)
    findings.add("left out, as files of no episode or camera that it lists: {}.", *_strays(root, needed))
    findings.check_numbering(numbers)
    findings.check_total("total_episodes", info.get("total_episodes"), len(episodes), "episodes")
    splits = _splits(info)
    beyond = [name for name, span in splits.items() if numbers and span.stop > numbers[-1] + 1]
    findings.add("splits that reach past its last episode hold only the episodes that it has: {}.", *beyond)
    return Listing(info, episodes, tasks, splits)


def inside(root: Path, relative: str) -> Path:
    """The path of a file that the dataset names. It may not name one outside its folder."""
    as_on_windows = PureWindowsPath(relative)  # Which knows both separators, and drives.
    if as_on_windows.anchor or ".." in as_on_windows.parts:
        raise Error(f"{root} names the file {relative!r}, which is outside it. Make the paths in the dataset relative.")
    return root / relative


def _with_true_tables(root: Path, episodes: list[ListedEpisode]) -> list[ListedEpisode]:
    """Find each episode's table by `episode_index`, since tools that edit a dataset can leave `file_index` stale."""
    lengths = {path: _episode_lengths(path) for path in {episode.table for episode in episodes} if path.is_file()}
    found = []
    for episode in episodes:
        own = lengths.get(episode.table, {}).get(episode.number)
        if own is None or own < (episode.stated_length or 0):
            lengths |= {path: _episode_lengths(path) for path in root.glob(_TABLES) if path not in lengths}
            holders = sorted(path for path in lengths if episode.number in lengths[path])
            whole = [path for path in holders if lengths[path][episode.number] == episode.stated_length] or holders
            if len(whole) > 1:
                names = listing(path.relative_to(root).as_posix() for path in whole)
                raise Error(f"{root} has rows of episode {episode.number} in {names}. Keep them in one file.")
            episode = episode._replace(table=whole[0]) if whole else episode
        found.append(episode)
    return found


def _episode_lengths(path: Path) -> dict[int, int]:
    check_has_data(path)
    with contextlib.closing(StepFile(path, {}, Path)) as file:
        return {number: stop - start for number, (start, stop) in file.episode_rows().items()}


def _strays(root: Path, needed: list[Path]) -> list[str]:
    """The files that may hold data, and are not read. Those of `images` are named by the tables."""
    present = {path for path in root.glob("[!.]*/**/[!.]*") if not path.is_dir()} | set(root.glob("[!.]*.parquet"))
    names = (path.relative_to(root).as_posix() for path in present.difference(needed))
    return sorted(name for name in names if not _NO_STRAY.fullmatch(name))


def _require(root: Path, paths: list[Path]) -> None:
    if missing := [path.relative_to(root).as_posix() for path in paths if not path.is_file()]:
        raise ValueError(f"the download is partial, since it lacks {listing(missing, 4)}")
    for path in paths:
        check_has_data(path)


def _read_version_2(root: Path) -> tuple[list[dict[str, Any]], dict[int, str]]:
    paths = [root / "meta/episodes.jsonl", root / "meta/tasks.jsonl"]
    _require(root, paths)
    entries, tasks = map(_read_lines, paths)
    return entries, {int(task["task_index"]): task["task"] for task in tasks}


def _read_lines(path: Path) -> list[dict[str, Any]]:
    with naming_damage(path, ValueError):
        return [json.loads(line) for line in path.read_bytes().splitlines() if line.strip()]


def _read_version_3(root: Path) -> tuple[list[dict[str, Any]], dict[int, str]]:
    paths = sorted(root.glob("meta/episodes/*/[!.]*.parquet")) or [root / "meta/episodes/chunk-000/file-000.parquet"]
    _require(root, [root / "meta/tasks.parquet", *paths])
    entries = [entry for path in paths for entry in _read_rows(path)]
    # The text is the index of a pandas table, whose column has no name unless the writer gave it one.
    tasks = _read_rows(root / "meta/tasks.parquet")
    return entries, {row["task_index"]: row["task"] if "task" in row else row["__index_level_0__"] for row in tasks}


def _read_rows(path: Path) -> list[dict[str, Any]]:
    with open_table(path) as file:
        return file.read([name for name in file.schema_arrow.names if not name.startswith("stats/")]).to_pylist()


def _locate_version_2(root: Path, info: dict[str, Any], entry: dict[str, Any], cameras: list[str]) -> ListedEpisode:
    number = int(entry["episode_index"])
    chunk = number // int(info.get("chunks_size") or 1000)
    # Datasets that were converted from 3.0 keep its `chunk_index` in their templates.
    fields = {"episode_index": number, "episode_chunk": chunk, "chunk_index": chunk}
    videos = info.get("video_path")
    clips = {camera: Clip(_path(root, videos, video_key=camera, **fields)) for camera in cameras if videos}
    return ListedEpisode(number, entry.get("length"), _path(root, info["data_path"], **fields), clips, _details(entry))


def _locate_version_3(root: Path, info: dict[str, Any], entry: dict[str, Any], cameras: list[str]) -> ListedEpisode:
    def path(template: str, prefix: str, **fields: str) -> Path:
        place = {name: int(entry[f"{prefix}/{name}"]) for name in ("chunk_index", "file_index")}
        return _path(root, template, **place, **fields)

    clips = {
        camera: Clip(
            path(info["video_path"], f"videos/{camera}", video_key=camera),
            entry[f"videos/{camera}/from_timestamp"],
            entry[f"videos/{camera}/to_timestamp"],
        )
        for camera in cameras
        if entry.get(f"videos/{camera}/file_index") is not None
    }
    table = path(info["data_path"], "data")
    return ListedEpisode(int(entry["episode_index"]), entry.get("length"), table, clips, _details(entry))


def _details(entry: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in entry.items() if not key.startswith(_BOOKKEEPING)}


def _path(root: Path, template: str, **fields: object) -> Path:
    """Fill in a path's template. `str.format` would let a dataset read attributes, and ask for any width."""
    return inside(root, _TEMPLATE_FIELD.sub(lambda field: format(fields[field[1]], field[2] or ""), template))


def _splits(info: dict[str, Any]) -> dict[str, range]:
    """Each split is stated as "first:stop", in the dataset's own numbers."""
    spans = {name: re.fullmatch("([0-9]+):([0-9]+)", str(span)) for name, span in (info.get("splits") or {}).items()}
    return {name: range(int(span[1]), int(span[2])) for name, span in spans.items() if span}
