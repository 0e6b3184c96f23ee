"""`read_scores` of 1,000 logs, and of one large table, against the library that parses their format."""

import json
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv
from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.summary.writer.record_writer import RecordWriter

from rollbook import analysis

from .folders import temporary_folder
from .timing import Row, time_interleaved

PROGRESS = ["time/total_timesteps", "rollout/ep_rew_mean", *(f"train/loss_{number}" for number in range(10))]


def write_progress(path: Path, rng: np.random.Generator) -> None:
    rows = np.column_stack([2048 * np.arange(500), rng.normal(size=(500, len(PROGRESS) - 1))])
    np.savetxt(path, rows, "%.10g", ",", header=",".join(PROGRESS), comments="")


def write_curve(path: Path, rng: np.random.Generator) -> None:
    rows = np.column_stack([100_000 * np.arange(41), rng.uniform(0, 1000, 41)])
    np.savetxt(path, rows, ["%d", "%.1f"], ",", header="step,reward", comments="")


def write_monitor(path: Path, rng: np.random.Generator) -> None:
    rows = np.column_stack([rng.normal(size=1000), rng.integers(1, 500, 1000), rng.random(1000).cumsum()])
    np.savetxt(path, rows, ["%.6f", "%d", "%.6f"], ",", header='#{"t_start": 1.5, "env_id": "E"}\nr,l,t', comments="")


def write_evaluations(path: Path, rng: np.random.Generator) -> None:
    np.savez(path, timesteps=np.arange(100), results=rng.normal(size=(100, 10)), ep_lengths=np.ones((100, 10), int))


def write_json_lines(path: Path, rng: np.random.Generator) -> None:
    rows = ({"step": step, "return": rng.normal(), "loss": rng.random()} for step in range(200))
    path.write_text("".join(f"{json.dumps(row)}\n" for row in rows))


def write_events(path: Path, rng: np.random.Generator) -> None:
    with path.open("wb") as file:
        for number in range(60):
            summary = {"value": [{"tag": PROGRESS[number % 3], "simple_value": rng.normal()}]}
            RecordWriter(file).write(Event(step=number // 3, summary=summary).SerializeToString())


def parse_csv(path: Path, skip_rows: int = 0) -> object:
    # Arrow's threads only slow it on files this small.
    return pyarrow.csv.read_csv(path, pyarrow.csv.ReadOptions(use_threads=False, skip_rows=skip_rows))


def parse_json_lines(path: Path) -> object:
    return list(map(json.loads, path.read_text().splitlines()))


def parse_npz(path: Path) -> object:
    with np.load(path) as archive:
        return dict(archive)


# For each file name: what the files hold, how to write one, the library, and how it parses one.
FORMATS: dict[str, tuple[str, Callable[[Path, np.random.Generator], None], str, Callable[[Path], object]]] = {
    "progress.csv": ("500 rows", write_progress, "pyarrow.csv", parse_csv),
    "curve.csv": ("41 rows", write_curve, "pyarrow.csv", parse_csv),
    "monitor.csv": ("1,000 episodes", write_monitor, "pyarrow.csv", lambda path: parse_csv(path, 1)),
    "evaluations.npz": ("1,000 episodes", write_evaluations, "NumPy", parse_npz),
    "log.jsonl": ("200 lines", write_json_lines, "json", parse_json_lines),
    "events.out.tfevents.1": (
        "60 scalars", write_events, "tensorboard", lambda path: list(LegacyEventFileLoader(str(path)).Load())
    ),
}  # fmt: skip


def measure(scale: float) -> Iterator[Row]:
    for name in FORMATS:
        yield measure_format(name, max(2, round(1000 * scale)))
    yield from measure_large_tables(max(5000, round(1_000_000 * scale)))


def measure_large_tables(count: int) -> Iterator[Row]:
    row, values = np.arange(count), np.random.default_rng(0).normal(size=count)
    run, position = np.divmod(row, 5000)
    keys = np.array(PROGRESS[1:])[position % 10]
    tables = {
        "a log": {"seed": run, "step": position, "reward": values},
        "a log of restored jobs": {"seed": run, "step": position - 500 * (position > 3000), "reward": values},
        "a log with a row for each key": {"seed": run, "key": keys, "value": values, "step": position // 10},
    }
    with temporary_folder() as folder:
        path = folder / "log.csv"
        for name, columns in tables.items():
            pyarrow.csv.write_csv(pa.table(columns), path)
            timings = time_interleaved(
                {"rollbook": lambda: analysis.read_scores(path), "library": lambda: parse_csv(path)}, 3
            )
            detail = f"{1000 * timings.median('rollbook'):.0f} against {1000 * timings.median('library'):.0f} ms"
            work = f"read_scores of {name}, of {count:,} rows: time against pyarrow.csv"
            yield Row(work, timings.ratio("rollbook", "library"), detail=detail)


def measure_format(name: str, count: int) -> Row:
    size, write, library, parse = FORMATS[name]
    with temporary_folder() as folder:
        write(folder / name, np.random.default_rng(0))
        paths = [folder / f"method{number % 5}" / f"task{number // 50}" / str(number) / name for number in range(count)]
        for path in paths:
            path.parent.mkdir(parents=True)
            path.write_bytes((folder / name).read_bytes())
        timings = time_interleaved(
            {
                "rollbook": lambda: analysis.read_scores(folder / "{method}/{task}/{seed}" / name),
                "library": lambda: [parse(path) for path in paths],
            },
            3,
        )
    detail = f"{1000 * timings.median('rollbook'):.0f} against {1000 * timings.median('library'):.0f} ms"
    work = f"read_scores of {count:,} files {name} of {size}, found by a pattern: time against {library}"
    return Row(work, timings.ratio("rollbook", "library"), 2, True, detail)
