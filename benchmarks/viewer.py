"""The live viewer, through a real server: its overview and episodes, the first picture, playback, 3D, and memory."""

import contextlib
import itertools
import os
import shutil
import subprocess
import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import httpx
import numpy as np
import psutil
from playwright.sync_api import sync_playwright

import rollbook
from rollbook import analysis

from .folders import temporary_folder
from .timing import Row, time_interleaved

# The fields of a page's address, and the clauses that give the same rows.
PAGES = {
    "the first page": ({}, "true", "run, episode"),
    "a sort": ({"sort": "total_reward", "order": "descending"}, "true", "total_reward desc, run, episode"),
    "a filter": ({"where": "total_reward > 1"}, "total_reward > 1", "run, episode"),
}
OFFLINE = ["--disable-background-networking", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
# Plays to the end, and gives the number of steps that were shown, and the seconds that it took.
PLAY = """last => new Promise(resolve => {
  const root = document.getElementById("player"), seen = new Set(), start = performance.now();
  new MutationObserver(() => {
    seen.add(Number(root.dataset.step));
    if (seen.has(last)) resolve([seen.size, (performance.now() - start) / 1000]);
  }).observe(root, { attributeFilter: ["data-step"] });
  document.getElementById("play").click();
})"""


@contextlib.contextmanager
def serving(db: rollbook.Database, *flags: str) -> Iterator[tuple[str, httpx.Client, psutil.Process]]:
    """The address of `rollbook serve`, a client that has its cookie, and its process."""
    command = [sys.executable, "-m", "rollbook", "serve", str(db.path), "--port", "0", *flags]
    variables = os.environ | {"XDG_CACHE_HOME": f"{db.path}-cache"}
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, env=variables) as server:
        try:
            address = server.stdout.readline().decode().strip()
            with httpx.Client(base_url=address.partition("?")[0], timeout=120, trust_env=False) as client:
                client.get(address).raise_for_status()
                yield address, client, psutil.Process(server.pid)
        finally:
            server.terminate()


def first_picture(client: httpx.Client, run: str, episode: int) -> dict:
    """Makes the requests that the player needs for its first picture, and returns the episode's header."""
    header = client.get("api/episode", params={"run": run, "episode": episode}).json()
    [(_, [key])] = header["views"][0]["choices"]
    for part in (f"layer-{key}", f"pictures-{key}?rows=0"):
        client.get(f"{header['base']}/{part}").raise_for_status()
    return header


def measure_table(folder: Path, scale: float) -> Iterator[Row]:
    count, rng = max(100, round(100_000 * scale)), np.random.default_rng(0)
    with rollbook.open(folder / "many") as db:
        for run in range(10):
            with db.writer(f"run {run}") as writer:
                zeros, ended = np.zeros((count // 100, 100), np.int8), np.ones((count // 100, 100), bool)
                rewards = rng.standard_normal(zeros.shape)
                writer.add_rollout(zeros, zeros, rewards, terminated=ended, truncated=~ended, final_observation=zeros)

        def viewer(fields: dict[str, str]) -> list[tuple[str, int]]:
            rows = client.get("api/episodes", params=fields).json()["rows"]
            return [(row["run"], int(row["episode"])) for row in rows]

        def sql(where: str, order: str) -> list[tuple[str, int]]:
            columns = f"run, episode, seed, length, total_reward, (select count(*) from episodes where {where})"
            rows = db.sql(f"select {columns} from episodes where {where} order by {order} limit 20").fetchall()
            return [row[:2] for row in rows]

        with serving(db) as (_, client, _):
            for name, (fields, *clauses) in PAGES.items():
                assert viewer(fields) == sql(*clauses)
                timings = time_interleaved({"viewer": partial(viewer, fields), "sql": partial(sql, *clauses)})
                detail = f"{1000 * timings.median('viewer'):.0f} against {1000 * timings.median('sql'):.0f} ms"
                description = f"viewer, {name} of {10 * count:,} episodes: time against db.sql"
                yield Row(description, timings.ratio("viewer", "sql"), 2, True, detail)

            candidates = {
                "viewer": lambda: client.get("api/overview").raise_for_status(),
                "summary": lambda: analysis.summary(db.sql("from episodes")),
            }
            timings = time_interleaved(candidates)
            detail = f"{1000 * timings.median('viewer'):.0f} against {1000 * timings.median('summary'):.0f} ms"
            description = f"viewer, the overview of {10 * count:,} episodes: time against analysis.summary"
            yield Row(description, timings.ratio("viewer", "summary"), 2, True, detail)


def measure_episodes(folder: Path, scale: float) -> Iterator[Row]:
    long, viewed, rng = max(400, round(20_000 * scale)), max(20, round(200 * scale)), np.random.default_rng(0)
    with rollbook.open(folder / "lengths") as db:
        for name, length, count in (("long", long, 6), ("short", 200, viewed)):
            shades = np.arange(length + 1).astype(np.uint8)
            frames = np.broadcast_to(shades[:, None, None, None], (length + 1, 64, 64, 3))
            with db.writer(name) as writer:
                for _ in range(count):
                    steps = rng.random((length + 1, 8)), np.zeros(length, int), rng.random(length)
                    writer.add_episode(*steps, terminated=True, truncated=False, frame=frames)

        def view(numbers: range) -> float:
            """Opens some episodes with their charts, and gives the server's memory in MB."""
            for number in numbers:
                header = first_picture(client, "short", number)
                for chart in header["charts"]:
                    client.get(f"{header['base']}/tile-{chart['key']}-0-0").raise_for_status()
            return process.memory_info().rss / 1e6

        with serving(db) as (_, client, process):
            numbers = itertools.cycle(range(6))  # More than the server keeps, so that each is opened anew.
            candidates = {
                name: lambda name=name: first_picture(client, name, next(numbers)) for name in ("long", "short")
            }
            timings = time_interleaved(candidates, 9)
            detail = f"{1000 * timings.median('long'):.0f} against {1000 * timings.median('short'):.0f} ms"
            description = f"viewer, the first picture of {long:,} steps: time against 200 steps"
            yield Row(description, timings.ratio("long", "short"), 1.5, True, detail)

            early, late = view(range(10)), view(range(10, viewed))
            description = f"viewer, the server's memory after {viewed} episodes: against after 10"
            yield Row(description, late / early, 1.1, True, f"{late:.0f} against {early:.0f} MB")


def measure_playback(folder: Path, scale: float) -> Iterator[Row]:
    if not (chromium := shutil.which("chromium")):
        print("Playback is not measured, since the program chromium is missing.", file=sys.stderr)
        return
    with rollbook.open(folder / "racing") as db:
        steps = max(100, round(400 * scale))
        run = db.record("CarRacing-v3", "random", name="racing", seed=0, frames=True, max_steps=steps)
        with serving(db) as (address, _, _), sync_playwright() as playwright:
            page = playwright.chromium.launch(executable_path=chromium, args=OFFLINE).new_page()
            page.goto(f"{address}#run=racing&episode=0")
            page.wait_for_selector("#player[data-step]")
            length, fps = len(run[0]), run.provenance["fps"]
            shown, seconds = page.evaluate(PLAY, length)
    for name, count in (("played", length), ("shown", shown)):
        description = f"viewer, playback of CarRacing: steps {name} against its frame rate"
        yield Row(description, count / seconds / fps, 0.95, False, f"{count / seconds:.1f} against {fps:g} a second")


def measure_scenes(folder: Path, scale: float) -> Iterator[Row]:
    if not (chromium := shutil.which("chromium")):
        return
    long, short = max(400, round(20_000 * scale)), 400
    with rollbook.open(folder / "hoppers") as db:
        for name, length in (("long", long), ("short", short)):
            options = {"terminate_when_unhealthy": False, "max_episode_steps": length}
            run = db.record("Hopper-v5", "random", name=name, seed=0, env_kwargs=options)

        def first_view(name: str) -> None:
            page.goto("about:blank")
            page.goto(f"{address}#run={name}&episode=0")
            page.wait_for_function("() => document.querySelector('.scene .shown')?.textContent")

        with serving(db) as (address, _, _), sync_playwright() as playwright:
            page = playwright.chromium.launch(executable_path=chromium, args=OFFLINE).new_page()
            timings = time_interleaved({name: partial(first_view, name) for name in ("long", "short")})
            first_view("short")
            page.wait_for_selector("#player[data-step]")
            shown, seconds = page.evaluate(PLAY, short)
        fps = run.provenance["fps"]
    detail = f"{1000 * timings.median('long'):.0f} against {1000 * timings.median('short'):.0f} ms, with the page"
    description = f"viewer, the first 3D picture of {long:,} steps: time against {short} steps"
    yield Row(description, timings.ratio("long", "short"), 1.5, True, detail)
    detail = f"{short / seconds:.1f} against {fps:g} a second, in {shown / seconds:.1f} pictures"
    description = "viewer, 3D playback of Hopper: steps played against its frame rate"
    yield Row(description, short / seconds / fps, 0.95, False, detail)


def measure(scale: float) -> Iterator[Row]:
    with temporary_folder() as folder:
        for part in (measure_table, measure_episodes, measure_playback, measure_scenes):
            yield from part(folder, scale)
