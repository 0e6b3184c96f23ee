"""Makes episodes of a dataset's rows and pictures. A row holds an observation and the action taken from it."""

import functools
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from ..demonstrations import add_facts, as_rate, split_constants
from ..findings import SOURCE_EPISODE, Findings
from ..source import Arrays, Provenance, Rows, SourceDataset, SourceEpisode, as_rewards, read_json, span
from .features import depth_table, feature_places, value_names
from .listing import ListedEpisode, inside, read_listing
from .tables import StepFile
from .videos import VideoFile


class EpisodeReader:
    """Keeps the latest table, and each camera's latest video, open for the next episode."""

    def __init__(self, root: Path, findings: Findings) -> None:
        self._root, self._findings = root, findings
        self._listing = read_listing(root, self._findings)
        self._features: dict[str, Any] = self._listing.info["features"]
        # By camera that is a video.
        self._depths = {
            name: depth_table(name, feature, self._findings)
            for name, feature in self._features.items()
            if feature.get("dtype") == "video"
        }
        self._numbers = {episode.number for episode in self._listing.episodes}
        self._table: StepFile | None = None
        self._rows: dict[int, tuple[int, int]] = {}
        self._videos: dict[str, VideoFile] = {}

    def dataset(self) -> SourceDataset:
        info, listed, _, splits = self._listing
        provenance: Provenance = {
            "fps": as_rate(info.get("fps")),
            "labels": self._labels(self._open_table(listed[0])) if listed else {},
            "source": {"format": "lerobot", "path": str(self._root), "metadata": info},
        }
        constants = split_constants(splits, sorted(self._numbers))
        if any(name.startswith("annotation.") for name in self._features):  # GR00T's, which index the tasks.
            tasks = self._listing.tasks
            constants["tasks"] = {"index": np.array(list(tasks), np.int64), "text": list(tasks.values())}
        if (modality := self._root / "meta/modality.json").exists():
            constants["modality"] = json.dumps(read_json(modality))
        return SourceDataset(self._root.name, provenance, constants, len(listed), self._episodes())

    def close(self) -> None:
        for file in (self._table, *self._videos.values()):
            if file is not None:
                file.close()

    def _episodes(self) -> Iterator[SourceEpisode]:
        steps = 0
        for listed in self._listing.episodes:
            episode = self._episode(listed)
            steps += episode.length
            yield episode
        self._findings.check_total("total_frames", self._listing.info.get("total_frames"), steps, "steps")

    def _open_table(self, listed: ListedEpisode) -> StepFile:
        if self._table is None or self._table.path != listed.table:
            if self._table is not None:
                self._table.close()
            table = self._table = StepFile(listed.table, self._features, functools.partial(inside, self._root))
            self._rows = table.episode_rows()
            if len(self._rows) == 1 and listed.table.stem == f"episode_{listed.number:06d}":
                # Tools that merge datasets of version 2 often rename the files, and leave the numbers inside them.
                self._rows = {listed.number: self._rows.popitem()[1]}
            unlisted = sorted(self._rows.keys() - self._numbers)
            self._findings.add("left out, as rows of episodes that it does not list: {}.", *unlisted)
            declared = (name for name, feature in self._features.items() if feature.get("dtype") != "video")
            missing = (name for name in declared if name not in table.columns)
            self._findings.add("absent where they are declared but have no column: {}.", *missing)
        return self._table

    def _episode(self, listed: ListedEpisode) -> SourceEpisode:
        table = self._open_table(listed)
        if listed.number not in self._rows:
            raise ValueError(f"{table.path} has no rows of episode {listed.number}, so the dataset is partial")
        start, stop = self._rows[listed.number]
        length = stop - start
        if listed.stated_length not in (None, length):
            self._findings.add("the listed length is wrong for the episodes {}. Every row is imported.", listed.number)
        arrays: dict[str, Any] = {name: span(column, start, stop) for name, column in table.columns.items()}

        def load(name: str) -> np.ndarray | None:
            """A small column that is needed here, and is stored too."""
            if name not in arrays:
                return None
            arrays[name] = np.asarray(arrays[name][:])
            return arrays[name].reshape(length)

        if (order := load("frame_index")) is not None and (np.diff(order.astype(float)) <= 0).any():
            raise ValueError(f"the rows of episode {listed.number} are not in the order of their frame_index")
        timestamps, tasks = load("timestamp"), load("task_index")
        done, cut_short = load("next.done"), load("next.truncated")
        rewards = arrays.pop("next.reward" if "next.reward" in arrays else "reward", None)
        del arrays["episode_index"]
        for camera in listed.clips:
            if pictures := self._pictures(listed, camera, length, timestamps):
                arrays[camera] = pictures

        columns: dict[str, Arrays] = {"observation": {}, "action": {}, "info": {}}
        for name, (column, *keys) in feature_places(tuple(arrays), self._cameras(table)).items():
            columns[column][tuple(keys)] = arrays[name]
        reward = None if rewards is None else self._rewards(rewards[:], listed.number)
        episode = SourceEpisode(length, columns["observation"], columns["action"], reward, info=columns["info"])
        splits = {name: listed.number in numbers for name, numbers in self._listing.splits.items()}
        add_facts(episode, listed.details.get("success"), None if tasks is None else self._task_texts(tasks), splits)
        if cut_short is not None:  # `next.done` alone does not tell an end of the task from a time limit.
            episode.truncated = bool(cut_short[-1])
            episode.terminated = done is not None and bool(done[-1]) and not episode.truncated
        episode.reset_info = listed.details | {SOURCE_EPISODE: listed.number}
        return episode

    def _rewards(self, rows: Any, number: int) -> np.ndarray | None:
        """A dataset that was merged from some with rewards and some without has nulls in their place."""
        if getattr(rows, "dtype", object) != object:  # noqa: E721
            return as_rewards(rows)
        if not (nulls := sum(row is None for row in rows)):
            return as_rewards(list(rows))
        if nulls < len(rows):
            self._findings.add("the rewards of the episodes {} are left out, since some steps have none.", number)
        return None

    def _task_texts(self, indices: np.ndarray) -> np.ndarray:
        texts = self._listing.tasks
        unknown = set(indices.tolist()) - texts.keys()
        self._findings.add("info.task is absent where task_index is {}, which it lists no task for.", *unknown)
        return np.fromiter(map(texts.get, indices.tolist()), object, len(indices))

    def _pictures(self, listed: ListedEpisode, camera: str, length: int, timestamps: np.ndarray | None) -> Rows | None:
        clip = listed.clips[camera]
        if camera in self._videos and self._videos[camera].path != clip.path:
            self._videos.pop(camera).close()
        if camera not in self._videos:
            self._videos[camera] = VideoFile(clip.path, self._depths[camera])
        video = self._videos[camera]
        numbers = video.numbers_in(clip)
        # With as many pictures as steps they pair in order, since some writers' timestamps start a picture late.
        if len(numbers) == length:
            return video.column(numbers)
        # LeRobot's recorder drops pictures when it falls behind, and the later ones then have the wrong times.
        if len(numbers) < length or timestamps is None or (chosen := video.nearest(clip, timestamps)) is None:
            self._findings.add(
                f"{camera!r} is absent from the episodes {{}}, where it has too few or too many pictures, and nothing "
                "says which belongs to which step.",
                listed.number,
            )
            return None
        self._findings.add(
            "the episodes {} have more pictures than steps. Each step has the picture at its timestamp, and the "
            "others are left out.",
            listed.number,
        )
        return video.column(chosen)

    def _cameras(self, table: StepFile) -> frozenset[str]:
        return frozenset([*self._depths, *table.images])

    def _labels(self, table: StepFile) -> dict[str, list[str]]:
        """The names of the joints, where a feature gives one for each of its values."""
        labels, cameras = {}, self._cameras(table)
        for name, place in feature_places(tuple(table.columns), cameras).items():
            if name in cameras or not (names := value_names(self._features.get(name, {}).get("names"))):
                continue
            first = table.columns[name][:1]
            shape = first.shape[1:] if isinstance(first, np.ndarray) else ()
            if shape == (len(names),):
                labels[".".join(place)] = names
            elif len(names) > max(1, len(shape)):  # Fewer are the names of its axes.
                self._findings.add("no labels, since their names are not one for each value: {}.", name)
        return labels
