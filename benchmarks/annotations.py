"""Annotating many episodes from a table, and labelling them one by one through the viewer's server."""

import itertools
import shutil
from collections.abc import Iterator
from pathlib import Path

import httpx
import numpy as np

import rollbook

from .folders import temporary_folder
from .timing import Row, time_interleaved
from .viewer import serving

LABELS_TIMED = 64  # Enough in a row to include those that join earlier labels' files.
VALUES = {"a number": "total_reward * 2", "a label": "if(total_reward > 0, 'good', 'bad')"}


def write_episodes(path: Path, runs: int, each: int) -> None:
    rng = np.random.default_rng(0)
    with rollbook.open(path) as db:
        for run in range(runs):
            with db.writer(f"run {run}") as writer:
                zeros, ended = np.zeros((each // 100, 100), np.int8), np.ones((each // 100, 100), bool)
                rewards = rng.standard_normal(zeros.shape)
                writer.add_rollout(zeros, zeros, rewards, terminated=ended, truncated=~ended, final_observation=zeros)


def measure_table(folder: Path, scale: float) -> Iterator[Row]:
    each = max(100, round(100_000 * scale))
    write_episodes(folder / "many", 10, each)
    with rollbook.open(folder / "many") as db:
        for number, (kind, value) in enumerate(VALUES.items()):
            query = f"select run, episode, {value} as x{number} from episodes"
            table = db.sql(query).to_arrow_table()
            timings = time_interleaved(
                {
                    "query": lambda query=query: db.sql(query).to_arrow_table(),
                    "annotate": lambda table=table: db.annotate(table),
                }
            )
            assert db.sql(f"select count(*) from outcomes where x{number} = {value}").fetchall() == [(len(table),)]
            detail = f"{1000 * timings.median('annotate'):.0f} against {1000 * timings.median('query'):.0f} ms"
            description = f"`annotate`, {kind} for {len(table):,} episodes: time against the query that lists them"
            yield Row(description, timings.ratio("annotate", "query"), 3, True, detail)


def label(client: httpx.Client, number: int) -> None:
    """The requests of one key in a review: the episode's header, and its label."""
    header = client.get("api/episode", params={"run": "run 0", "episode": number}).json()
    origin = {"Origin": str(client.base_url).rstrip("/")}
    client.post(
        f"{header['base']}/annotation", json={"name": "label", "value": "good"}, headers=origin
    ).raise_for_status()


def measure_labels(folder: Path, scale: float) -> Iterator[Row]:
    """Two servers take turns, so that both see the same machine: one from its first label, and one up to its last."""
    count = max(200, round(100 * scale) * 100)
    write_episodes(folder / "few", 1, count)
    shutil.copytree(folder / "few", folder / "labelled")
    with rollbook.open(folder / "few") as few, rollbook.open(folder / "labelled") as many:
        for episode in many.run("run 0")[:-LABELS_TIMED]:
            many.annotate(episode, label="bad")
        with serving(few, "--write") as (_, early, _), serving(many, "--write") as (_, late, _):
            firsts, lasts = itertools.count(), itertools.count(count - LABELS_TIMED)
            label(early, count - 1), label(late, 0)  # Each server imports what it needs.
            turns = {"first": lambda: label(early, next(firsts)), "last": lambda: label(late, next(lasts))}
            first, last = map(np.mean, time_interleaved(turns, LABELS_TIMED).values())
    detail = f"{1000 * last:.1f} against {1000 * first:.1f} ms, each the mean of {LABELS_TIMED}"
    yield Row(f"viewer, the {count:,}th label: time against the first", last / first, 1.2, True, detail)


def measure(scale: float) -> Iterator[Row]:
    with temporary_folder() as folder:
        yield from measure_table(folder, scale)
        yield from measure_labels(folder, scale)
