"""A frame-beside-heatmap video of CarRacing, against a seaborn figure for each step and against the encoder alone."""

import io
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import seaborn
from matplotlib.figure import Figure

import rollbook
from rollbook import analysis
from rollbook.analysis.rendering.encoders import write_mp4
from rollbook.analysis.rendering.montage import Montage

from .timing import Row, peak_megabytes, time_interleaved

STEPS, CHOICES, FPS = 1000, 10, 50
CLIP_STEPS = 50
SEABORN_PICTURES = 8  # Per round, spread over the episode. All of them would take minutes.
PANELS = ["frame", analysis.Heatmap("probs", size=(600, 400))]

VIDEO_SCRIPT = """
import sys, rollbook
db = rollbook.open(sys.argv[1])
rollbook.analysis.video(db.run(sys.argv[2])[0], db.path.with_name(sys.argv[2] + ".mp4"), panels=["frame", "probs"])
"""


class PrerenderedScene(list[np.ndarray]):
    """A montage whose pictures are already in memory, for timing the encoder alone."""

    def picture(self, t: int) -> np.ndarray:
        return self[t]


def driver(observation: np.ndarray, context: rollbook.Context) -> rollbook.Decision:
    """Follows the grey of the road, so that the frames move as in a real race. Its probabilities only drift."""
    road = np.flatnonzero(np.ptp(observation[60], axis=1) < 20)
    steer = np.clip((road.mean() - 48) / 12, -1, 1) if len(road) else 0
    logits = context.memory["logits"] = 0.9 * context.memory.get("logits", 0) + context.rng.normal(size=CHOICES)
    probs = np.exp(logits) / np.exp(logits).sum()
    return rollbook.Decision(np.float32([steer, 0.04, 0]), probs=np.float32(probs), choice=probs.argmax())


def measure(scale: float) -> Iterator[Row]:
    steps = max(10, round(STEPS * scale))
    with tempfile.TemporaryDirectory() as folder, rollbook.open(Path(folder, "lab")) as db:
        episode = db.record("CarRacing-v3", driver, seed=0, name="short", frames=True, max_steps=steps)[0]
        yield from speed(episode, Path(folder, "video.mp4"))
        yield memory(db, episode)
        yield clip(episode, db.run("long")[0], Path(folder, "clip.mp4"))


def speed(episode: rollbook.Episode, path: Path) -> Iterator[Row]:
    montage, probs = Montage(episode, PANELS), episode["probs"]
    pictures = PrerenderedScene(montage.picture(t).copy() for t in range(len(montage)))

    def ours() -> float:
        """The time includes reading, drawing the axes, composing, encoding and writing."""
        start = time.perf_counter()
        analysis.video(episode, path, panels=PANELS, fps=FPS, overwrite=True, progress=False)
        return (time.perf_counter() - start) / len(pictures)

    def encoder() -> float:
        start = time.perf_counter()
        with path.open("w+b") as file:
            write_mp4(file, pictures, FPS)
        return (time.perf_counter() - start) / len(pictures)

    def figures() -> float:
        """Only the heatmaps: it neither reads the frames nor encodes anything."""
        start = time.perf_counter()
        for t in np.linspace(1, len(probs), SEABORN_PICTURES).astype(int):
            figure = Figure(figsize=(6, 4), dpi=100)
            seaborn.heatmap(probs[:t].T, ax=figure.add_subplot(), cmap="Blues", vmin=0, vmax=1)
            figure.savefig(io.BytesIO(), format="png")
        return (time.perf_counter() - start) / SEABORN_PICTURES

    timings = time_interleaved({"rollbook": ours, "encoder": encoder, "seaborn": figures})
    height, width, _ = pictures[0].shape

    def rates(peer: str) -> str:
        mine, theirs = (1 / timings.median(name) for name in ("rollbook", peer))
        return f"{mine:,.0f} against {theirs:,.1f} pictures/s; {len(pictures):,} pictures of {width}x{height}"

    description = "frame-beside-heatmap video"
    yield Row(
        f"{description}: speed against seaborn", timings.ratio("seaborn", "rollbook"), 50, detail=rates("seaborn")
    )
    yield Row(
        f"{description}: time against the encoder", timings.ratio("rollbook", "encoder"), 1.3, True, rates("encoder")
    )


def clip(short: rollbook.Episode, long: rollbook.Episode, path: Path) -> Row:
    """The last steps of an episode, and the same steps at the end of one that is ten times as long."""
    steps = min(CLIP_STEPS, len(short) - 1)

    def seconds(episode: rollbook.Episode) -> float:
        start = time.perf_counter()
        analysis.video(episode, path, panels=PANELS, start=-steps, fps=FPS, overwrite=True, progress=False)
        return time.perf_counter() - start

    timings = time_interleaved({"short": lambda: seconds(short), "long": lambda: seconds(long)})
    detail = f"{steps} steps of {len(short):,} in {timings.median('short'):.2f} s, "
    detail += f"and of {len(long):,} in {timings.median('long'):.2f} s"
    return Row("clip: time at ten times the episode length", timings.ratio("long", "short"), 1.25, True, detail)


def memory(db: rollbook.Database, episode: rollbook.Episode) -> Row:
    steps = 10 * len(episode)
    frames = (episode.read("frame", t % len(episode), t % len(episode) + 1)[0] for t in range(steps + 1))
    with db.writer("long", fps=FPS) as writer:
        repeated = {name: np.concatenate([episode[name]] * 10) for name in ("action", "reward", "probs", "choice")}
        writer.add_episode(np.arange(steps + 1), frame=frames, **repeated, terminated=False, truncated=True)
    short, long = (peak_megabytes(VIDEO_SCRIPT, db.path, name) for name in ("short", "long"))
    detail = f"{short:,.0f} MB at {len(episode):,} steps, {long:,.0f} MB at {steps:,}"
    return Row("video: peak memory at ten times the episode length", long / short, 1.25, True, detail)
