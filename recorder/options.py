"""The arguments of `Database.record`, checked before anything is created."""

import collections
import os
from collections.abc import Iterable, Mapping, Sequence, Set
from typing import Any

import numpy as np

from ..schema.arguments import MAX_SEED, positive_number, whole_number
from ..schema.description import check_name, describe_run
from ..schema.errors import Error, listing
from ..schema.records import RunDescription
from ..schema.reset_options import encode_options
from ..schema.write.run_writer import ALL_EPISODES
from .seeding import first_seed
from .workers.runner import check_executor


def episodes_with_frames(frames: bool | int) -> int:
    """The `frames` argument as a count: episodes with a number below it get frames."""
    if isinstance(frames, bool):
        return ALL_EPISODES if frames else 0
    return whole_number("frames", frames, 0)


class RecordOptions:
    """The checked keyword arguments of `Database.record`, which defines their defaults and documents them."""

    def __init__(self, given: Mapping[str, Any]) -> None:
        self.episodes = whole_number("episodes", given["episodes"], 1)
        self.num_envs = whole_number("num_envs", given["num_envs"], 1)
        self.workers = whole_number("workers", given["workers"], 1)
        self.with_frames = episodes_with_frames(given["frames"])
        self.scene = check_scene(given["scene"])
        self.seed = None if given["seed"] is None else whole_number("seed", given["seed"], 0, MAX_SEED)
        self.seeds: list[int] | None = None
        if given["seeds"] is not None:
            self.use_seeds(_check_seeds(given["seeds"]))
        self.reset_options = None if given["reset_options"] is None else _check_reset_options(given["reset_options"])
        if isinstance(self.reset_options, list):
            self._set_episodes("reset_options", len(self.reset_options))
        self.max_steps = None if given["max_steps"] is None else whole_number("max_steps", given["max_steps"], 1)
        self.autoreset: str | None = given["autoreset"]  # Checked with the environment.
        self.flush_every = positive_number("flush_every", given["flush_every"])
        self.sweep = None if given["sweep"] is None else check_name(given["sweep"])
        step = given["checkpoint_step"]
        self.checkpoint_step = None if step is None else whole_number("checkpoint_step", step, 0)
        self.name: str | None = given["name"]
        if self.sweep is not None and self.checkpoint_step is None:
            raise Error("sweep needs checkpoint_step, the training step that places this run on the sweep's curve.")
        if self.sweep is not None and self.name is None:
            self.name = f"{self.sweep}/{self.checkpoint_step}"
        self.tags: Mapping[str, Any] | None = given["tags"]
        self.gamma: float = given["gamma"]
        self.labels: Mapping[str, Sequence[str]] | None = given["labels"]
        describe_run(name=self.name, tags=self.tags, gamma=self.gamma, labels=self.labels)  # It checks these four.
        self.env_kwargs: Mapping[str, Any] | None = given["env_kwargs"]
        self.constants: Mapping[str, Any] | None = given["constants"]
        self.checkpoint: str | os.PathLike[str] | None = given["checkpoint"]
        self.progress: bool | None = given["progress"]
        self.executor = check_executor(given["executor"])
        self.resume = bool(given["resume"])
        if self.resume and self.name is None:
            raise Error("resume needs the name of the run to go on with.")
        self.part = _check_part(given["part"])
        if self.part is not None and (self.name is None or not self.has_seeds):
            raise Error("part needs name and seed (or seeds), the same for every part, so that the parts make one run.")

    def use_seeds(self, seeds: list[int]) -> None:
        """Record one episode for each of these seeds."""
        if self.seed is not None:
            raise Error("give seed, the first of a series, or seeds, the whole list, but not both.")
        self._set_episodes("seeds", len(seeds))
        self.seeds = seeds

    def use_seeds_of(self, earlier: RunDescription | None) -> None:
        """Where no seeds were given, take an earlier run's, or else draw the first."""
        if earlier is not None and isinstance(earlier.get("seeds"), list):
            self.use_seeds(earlier["seeds"])
            if isinstance(self.reset_options, list):
                self._set_episodes("reset_options", len(self.reset_options))
        else:
            self.seed = first_seed(None if earlier is None else earlier["seed"], self.episodes)

    def _set_episodes(self, argument: str, count: int) -> None:
        if self.episodes != count and (self.episodes > 1 or self.seeds is not None):
            asked = "episodes is" if self.seeds is None else "seeds has"
            raise Error(f"{argument} has {count:,} items, one for each episode, but {asked} {self.episodes:,}.")
        self.episodes = count

    @property
    def has_seeds(self) -> bool:
        return self.seed is not None or self.seeds is not None

    @property
    def in_process(self) -> bool:
        """Whether the episodes are recorded in this process, with no workers."""
        return self.workers == 1 and self.executor is None

    @property
    def joins(self) -> bool:
        """Whether episodes may be added to an existing run of this name, as with `resume` and `part`."""
        return self.resume or self.part is not None


def check_scene(scene: object) -> bool | None:
    if scene is not None and not isinstance(scene, bool):
        raise Error(f"scene must be True, False or None, not {scene!r:.80}.")
    return scene


def _check_part(part: object) -> tuple[int, int] | None:
    if part is None:
        return None
    if not isinstance(part, tuple | list) or len(part) != 2:
        raise Error(f"part must be a pair (i, n), for the i-th of n parts from 0, not {part!r:.80}.")
    count = whole_number("the number of parts", part[1], 1)
    return whole_number(f"a part of {count}", part[0], 0, count - 1), count


def _check_seeds(seeds: Any) -> list[int]:
    """The argument `seeds` as plain integers. It may be a column, or the rows of a query with one column."""
    if hasattr(seeds, "fetchall"):  # DuckDB's relation.
        seeds = seeds.fetchall()
    elif hasattr(seeds, "to_pylist"):  # Arrow's.
        seeds = [tuple(row.values()) if isinstance(row, dict) else row for row in seeds.to_pylist()]
    elif hasattr(seeds, "tolist"):
        seeds = seeds.tolist()
    if isinstance(seeds, str | bytes | Mapping) or not isinstance(seeds, Iterable):
        raise Error(f"seeds must be a list of whole numbers, not {seeds!r:.80}. For the first of a series, use seed.")
    found = [seed[0] if isinstance(seed, tuple | list) and len(seed) == 1 else seed for seed in seeds]
    if not found:
        raise Error("seeds is empty, so there is no episode to record.")
    if any(seed is None or seed is np.ma.masked for seed in found):
        raise Error("seeds holds None, as for an episode whose seed is not known. Leave those out.")
    checked = [whole_number("each of seeds", seed, 0, MAX_SEED) for seed in found]
    if repeated := [seed for seed, count in collections.Counter(checked).items() if count > 1]:
        raise Error(f"seeds repeats {listing(repeated)}, which would count the same episode twice. Give each once.")
    return sorted(checked) if isinstance(seeds, Set) else checked


def _check_reset_options(options: Any) -> dict[str, Any] | list[Any]:
    """The argument `reset_options` as a run stores it."""
    if isinstance(options, Mapping):
        return encode_options(options)
    if isinstance(options, list | tuple) and options and all(isinstance(own, Mapping | None) for own in options):
        return encode_options(list(options))
    raise Error(f"reset_options must be a dict, or a list with a dict for each episode, not {options!r:.80}.")
