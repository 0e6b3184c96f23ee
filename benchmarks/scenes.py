"""What scenes cost to record and store, and how fast they are drawn."""

import functools
import itertools
from collections.abc import Iterator

import rollbook
from rollbook import analysis

from .folders import size_of, temporary_folder
from .timing import Row, time_interleaved


def measure(scale: float) -> Iterator[Row]:
    with temporary_folder() as folder, rollbook.open(folder / "lab") as db:
        for env, episodes in (("Hopper-v5", 400), ("Ant-v5", 40)):
            record = functools.partial(db.record, env, "random", episodes=max(1, int(episodes * scale)), seed=0)
            times = time_interleaved({"with": record, "without": functools.partial(record, scene=False)}, 9)
            detail = f"{times.median('with'):.2f} against {times.median('without'):.2f} s"
            yield Row(
                f"record {env} with scenes: time against without", times.ratio("with", "without"), 1.05, True, detail
            )

        def hopping(steps: int, **options: bool) -> rollbook.Run:
            kwargs = {"terminate_when_unhealthy": False, "max_episode_steps": steps}
            return db.record("Hopper-v5", "random", seed=0, env_kwargs=kwargs, **options)

        sizes = [size_of(db.path / "runs" / hopping(1000, scene=scene).id) for scene in (True, False)]
        videos, names = itertools.count(), ("scene", "frames")

        def video(episode: rollbook.Episode, **options: int) -> None:
            panel = "frame" if "frame" in episode else analysis.View(shadows=False)
            analysis.video(episode, folder / f"{next(videos)}.mp4", panels=panel, **options)

        def render_and_video() -> None:
            db.render(framed := unframed.pop())
            video(framed[0])

        unframed, short, long = [hopping(100, scene=False) for _ in range(3)], hopping(100), hopping(10_000)
        run_id, before = unframed[0].id, size_of(db.path / "runs" / unframed[0].id)
        times = time_interleaved(dict(zip(names, (lambda: video(short[0]), render_and_video), strict=True)), 3)
        scene, frames = (sizes[0] - sizes[1]) / 1001, (size_of(db.path / "runs" / run_id) - before) / 101
        yield Row(
            "Hopper's scene, 1,000 steps with its model: times smaller than 480 px frames",
            frames / scene,
            50,
            False,
            f"{scene:,.0f} against {frames:,.0f} bytes a step",
        )
        detail = " against ".join(f"{101 / times.median(name):.0f}" for name in names) + " pictures/s"
        yield Row(
            "a video of a scene without shadows: speed against render and video",
            times.ratio(*names[::-1]),
            3,
            False,
            detail,
        )
        clips = {"long": lambda: video(long[0], start=-50), "short": lambda: video(short[0], start=-50)}
        yield Row(
            "a 50-step clip of a scene: time at 10,000 steps against 100",
            time_interleaved(clips).ratio("long", "short"),
            1.25,
            True,
        )
