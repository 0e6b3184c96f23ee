"""Episodes as a LeRobot dataset of version 3.0 or 2.1. Each episode has a video file of its own for each camera."""

import contextlib
import itertools
import json
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from ....schema.errors import Error
from ..column_stats import PICTURES, field_stats
from ..job import ExportJob
from .naming import COUNTERS, Feature, features_of, source_tasks
from .video_writing import Written, copy_clip, encode

_CHUNK = 1000  # Files in a folder.
_DATA_BYTES = 100 << 20
_DEFAULT_FPS = 30
_PATHS = {
    "v3.0": (
        "data/chunk-{chunk_index:03d}/file-{file_index:03d}.parquet",
        "videos/{video_key}/chunk-{chunk_index:03d}/file-{file_index:03d}.mp4",
    ),
    "v2.1": (
        "data/chunk-{episode_chunk:03d}/episode_{episode_index:06d}.parquet",
        "videos/chunk-{episode_chunk:03d}/{video_key}/episode_{episode_index:06d}.mp4",
    ),
}


def output_folder(target: Path) -> Path:
    """The folder is replaced only if it holds a dataset and nothing else."""
    names = {entry.name for entry in target.glob("*")} - {".DS_Store"}
    if names - {"meta", "data", "videos"} or (names and not (target / "meta/info.json").exists()):
        raise Error(f"{target} holds other files than a LeRobot dataset. Name a new folder.")
    return target


def write(job: ExportJob) -> None:
    _Dataset(job).write()


class _Dataset:
    def __init__(self, job: ExportJob) -> None:
        self._job, self._table, self._fps = job, job.table, _frame_rate(job)
        self._version, self._count = "v2.1" if job.format == "lerobot2" else "v3.0", len(job.table.tracks)
        self._tasks = {text: number for number, text in enumerate(source_tasks(job))}
        self._task = next((one for one in job.table.fields if one.keys == ("info", "task") and one.text), None)
        successes = job.successes()
        self._successes = None if None in successes else successes
        if not self._successes and "success" in job.table.annotations:
            job.leave_out("success", "unknown in some episodes")
        self._features = features_of(job, bool(self._successes), bool(self._tasks))
        self._cameras = {name: one.fields[0] for name, one in self._features.items() if one.fields[0].is_camera}
        flags = (name for name in ("next.success", "is_success") if name in self._features)
        self._success_column = next((name for name in flags if job.is_flag(self._features[name].fields[0])), "")
        self._videos: dict[str, Written] = {}
        self._has_endings = (self._table.tracks["terminated"] | self._table.tracks["truncated"]).any()

    def write(self) -> None:
        episodes: list[dict[str, Any]] = []
        file_number, size = -1, _DATA_BYTES
        with contextlib.ExitStack() as open_file:
            for number in range(self._count):
                rows, steps = self._rows(number), self._steps(number)
                if size >= _DATA_BYTES or self._version == "v2.1":
                    open_file.close()
                    file_number, size = file_number + 1, 0
                    file = open_file.enter_context(pq.ParquetWriter(self._path(file_number), rows.schema))
                file.write_table(rows)
                size += rows.nbytes
                tasks = rows["task_index"].unique().to_pylist()
                listed = {"episode_index": number, "tasks": tasks, "length": len(steps)}
                places: dict[str, float] = {"dataset_from_index": steps.start, "dataset_to_index": steps.stop}
                places |= _place("data", file_number) | _place("meta/episodes", 0)
                for name in self._cameras:
                    first = self._write_video(name, number).first
                    places |= _place(f"videos/{name}", number)
                    places[f"videos/{name}/from_timestamp"] = first / self._fps
                    places[f"videos/{name}/to_timestamp"] = (first + len(steps)) / self._fps
                episodes.append(listed | places if self._version == "v3.0" else listed)
                self._job.done = (number + 1) / self._count
        texts = list(self._tasks)
        named = [episode | {"tasks": [texts[index] for index in episode["tasks"]]} for episode in episodes]
        self._write_meta(named, rows.schema)

    def _steps(self, track: int) -> range:
        return range(*self._table.edges[track : track + 2].tolist())

    def _path(self, number: int, camera: str = "") -> Path:
        """The place of a table, or of a camera's video."""
        chunk, file = divmod(number, _CHUNK)
        numbers = {"chunk_index": chunk, "episode_chunk": chunk, "file_index": file, "episode_index": number}
        path = self._job.path / _PATHS[self._version][bool(camera)].format(video_key=camera, **numbers)
        path.parent.mkdir(parents=True, exist_ok=True)
        return path

    def _rows(self, track: int) -> pa.Table:
        table, steps = self._table, self._steps(track)
        columns, t = {}, np.arange(len(steps))
        for name, feature in self._features.items():
            if name not in self._cameras:
                parts = (table.values(one, steps.start, steps.stop).reshape(len(t), -1) for one in feature.fields)
                values = pa.array(np.hstack(list(parts)).ravel(), pa.string() if feature.fields[0].text else None)
                columns[name] = (
                    pa.FixedSizeListArray.from_arrays(values, feature.width) if feature.width > 1 else values
                )
        if self._has_endings:
            terminated, truncated = table.tracks[["terminated", "truncated"]][track].tolist()
            for name, flag in ("next.done", terminated or truncated), ("next.truncated", truncated):
                columns[name] = pa.array(np.asarray(columns.get(name, 0), bool) | (flag & (t == t[-1])))
        if self._successes:
            earlier = np.nan_to_num(np.asarray(columns.get(self._success_column, 0), float)) != 0
            columns["next.success"] = pa.array(np.where(t == t[-1], bool(self._successes[track]), earlier))
        group = table.groups[table.tracks["group"][track]]
        texts = table.values(self._task, steps.start, steps.stop) if self._task else [None] * len(t)
        default = group.run.description["env"] or group.run_name
        tasks = [self._tasks.setdefault(default if text is None else text, len(self._tasks)) for text in texts]
        counters = t / self._fps, t, np.full(len(t), track), steps.start + t, tasks
        columns |= {name: np.asarray(own, dtype) for (name, dtype), own in zip(COUNTERS.items(), counters, strict=True)}
        return pa.table(columns)

    def _write_video(self, name: str, track: int) -> Written:
        field, path, steps = self._cameras[name], self._path(track, name), self._steps(track)
        clip = self._table.clip(field, track)
        written = clip and copy_clip(path, clip, self._fps, exactly=self._version == "v2.1")
        if not written:
            pictures = itertools.chain.from_iterable(self._table.read(field, steps.start, steps.stop))
            written = encode(path, pictures, field.shape, self._fps)
        if self._videos.setdefault(name, written)[:2] != written[:2]:
            self._job.note(f"has videos of {name} in more than one encoding, and states the first.")
        return written

    def _write_meta(self, episodes: list[dict[str, Any]], schema: pa.Schema) -> None:
        (meta := self._job.path / "meta").mkdir()
        count, source = self._count, self._table.runs[0].description.get("source", {})
        info = {
            "codebase_version": self._version,
            "robot_type": source["metadata"].get("robot_type") if source.get("format") == "lerobot" else None,
            "total_episodes": count,
            "total_frames": self._table.step_count,
            "total_tasks": len(self._tasks),
            "chunks_size": _CHUNK,
            "fps": self._fps,
            "splits": self._splits(),
            "data_path": _PATHS[self._version][0],
            "video_path": _PATHS[self._version][1] if self._cameras else None,
            "features": dict(self._declared(schema)),
        }
        _write_lines(meta / "stats.json", [self._stats(range(self._table.step_count))])
        first, *others = (own.get("modality") for own in self._job.constants.values())
        if isinstance(first, str) and all(other == first for other in others):
            (meta / "modality.json").write_text(first, encoding="utf-8")
        if self._version == "v3.0":
            info |= {"data_files_size_in_mb": _DATA_BYTES >> 20, "video_files_size_in_mb": 200}
            (meta / "episodes/chunk-000").mkdir(parents=True)
            pq.write_table(pa.Table.from_pylist(episodes), meta / "episodes/chunk-000/file-000.parquet")
            tasks = pa.table({"task_index": list(self._tasks.values()), "task": list(self._tasks)})
            # LeRobot reads it with pandas, and expects the text as the index.
            types = {"task_index": ("int64", "int64"), "task": ("unicode", "object")}
            described = [{"name": n, "field_name": n, "pandas_type": a, "numpy_type": b} for n, (a, b) in types.items()]
            pandas = {"index_columns": ["task"], "column_indexes": [], "columns": described}
            pq.write_table(tasks.replace_schema_metadata({"pandas": json.dumps(pandas)}), meta / "tasks.parquet")
        else:
            info |= {"total_videos": count * len(self._cameras), "total_chunks": -(-count // _CHUNK)}
            _write_lines(meta / "episodes.jsonl", episodes)
            _write_lines(meta / "tasks.jsonl", ({"task_index": i, "task": text} for text, i in self._tasks.items()))
            each = (self._stats(self._steps(track), pictures=max(2, PICTURES // count)) for track in range(count))
            _write_lines(meta / "episodes_stats.jsonl", ({"episode_index": i, "stats": s} for i, s in enumerate(each)))
        (meta / "info.json").write_text(json.dumps(info, indent=4), encoding="utf-8")

    def _splits(self) -> dict[str, str]:
        """A split is a range of episodes. One that is not stays only a column."""
        splits, whole = {}, {"train": f"0:{self._count}"}
        for field, flags in self._job.splits().items():
            inside = np.flatnonzero(flags)
            if len(inside) and len(inside) == np.ptp(inside) + 1:
                splits[str(field.keys[-1])] = f"{inside[0]}:{inside[-1] + 1}"
            elif len(inside):
                self._job.note(f"declares no split {field.keys[-1]!r}, whose episodes are not consecutive.")
                whole = {}
        return splits or whole

    def _declared(self, schema: pa.Schema) -> Iterator[tuple[str, dict[str, Any]]]:
        for name, camera in self._cameras.items():
            (height, width, _), (codec, pixel_format, _) = camera.shape, self._videos[name]
            facts = {"height": height, "width": width, "codec": codec, "pix_fmt": pixel_format, "fps": self._fps}
            info = {f"video.{key}": fact for key, fact in (facts | {"channels": 3, "is_depth_map": False}).items()}
            axes = ["height", "width", "channels"]
            yield name, {"dtype": "video", "shape": camera.shape, "names": axes, "info": info | {"has_audio": False}}
        for column in schema:
            kind, width = getattr(column.type, "value_type", column.type), getattr(column.type, "list_size", 1)
            dtype = {"halffloat": "float16", "float": "float32", "double": "float64"}.get(str(kind), str(kind))
            names = self._features.get(column.name, Feature([], None)).names
            yield column.name, {"dtype": dtype, "shape": [width], "names": names}

    def _stats(self, steps: range, **sampling: int) -> dict[str, dict[str, Any]]:
        """Those of the features that a policy takes or gives. A camera's are [3, 1, 1], from 0 to 1."""
        found = {}
        for name, (fields, _) in self._features.items():
            if name.partition(".")[0] in ("observation", "action") and not fields[0].text:
                parts = [field_stats(self._table, field, steps, **sampling) for field in fields]
                joined = {key: np.hstack([part[key].ravel() for part in parts]) for key in parts[0]}
                if fields[0].is_camera:
                    joined |= {key: own.reshape(3, 1, 1) / 255 for key, own in joined.items() if key != "count"}
                found[name] = {key: (own[:1] if key == "count" else own).tolist() for key, own in joined.items()}
        return found


def _place(prefix: str, number: int) -> dict[str, int]:
    return dict(zip((f"{prefix}/chunk_index", f"{prefix}/file_index"), divmod(number, _CHUNK), strict=True))


def _write_lines(path: Path, objects: Iterable[Mapping[str, Any]]) -> None:
    with path.open("w", encoding="utf-8") as file:
        file.writelines(f"{json.dumps(one)}\n" for one in objects)


def _frame_rate(job: ExportJob) -> int:
    rates = {run.description["fps"] for run in job.table.runs}
    if len(rates) > 1:
        raise Error(f"a LeRobot dataset has one frame rate, and these runs have {len(rates)}. Choose with where=.")
    [rate] = rates
    if (fps := max(1, round(rate or _DEFAULT_FPS))) != rate:
        job.note(f"states {fps} steps a second, since it needs a whole number and the run has {rate or 'none'}.")
    return fps
