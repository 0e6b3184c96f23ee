"""Reading speed, against Minari."""

import contextlib
import io
import itertools
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import h5py
import minari
import numpy as np
from PIL import Image
from torch.utils.data import DataLoader

import rollbook

from .folders import temporary_folder
from .peers import collect_with_minari
from .timing import Row, time_interleaved

STORAGES = ("hdf5", "arrow")
COLUMNS = ["observation", "action", "reward", "next_observation", "terminated"]


class MinariTransitions:
    """Minari's API reads a whole episode for each transition. So this reads just the rows, from its HDF5 file."""

    def __init__(self, dataset: minari.MinariDataset) -> None:
        self._file = h5py.File(dataset.storage.data_path / "main_data.hdf5")
        self._images = len(dataset.observation_space.shape) == 3
        metadata = dataset.storage.get_episode_metadata(range(len(dataset)))
        self._edges = np.cumsum([0, *(episode["total_steps"] for episode in metadata)])

    def __len__(self) -> int:
        return int(self._edges[-1])

    def __getitem__(self, index: int) -> dict[str, Any]:
        number = int(np.searchsorted(self._edges, index, "right")) - 1
        group, t = self._file[f"episode_{number}"], index - self._edges[number]
        rows = group["observations"][t : t + 2]
        observation, next_observation = (
            (np.array(Image.open(io.BytesIO(row.tobytes()))) for row in rows) if self._images else rows
        )
        values = observation, group["actions"][t], group["rewards"][t], next_observation, group["terminations"][t]
        return dict(zip(COLUMNS, values, strict=True))


def batch_time(dataset: Any, count: int, size: int) -> float:
    """Seconds per item when loading shuffled batches."""
    start = time.perf_counter()
    items = sum(len(batch["reward"]) for batch in itertools.islice(DataLoader(dataset, size, shuffle=True), count))
    return (time.perf_counter() - start) / items


def compare(
    description: str, target: float, path: Path, ids: dict[str, str], ours: Any, theirs: Any, fresh: bool
) -> Row:
    """With `fresh`, each side opens its database for every timing. The faster of Minari's formats counts."""
    with rollbook.open(path) as db:
        datasets = {storage: minari.load_dataset(name) for storage, name in ids.items()}

        def our_side() -> Any:
            with rollbook.open(path) if fresh else contextlib.nullcontext(db) as opened:
                return ours(opened)

        def their_side(storage: str) -> Any:
            return theirs(minari.load_dataset(ids[storage]) if fresh else datasets[storage])

        candidates = {"rollbook": our_side, **{storage: partial(their_side, storage) for storage in ids}}
        our_result, *others = (candidate() for candidate in candidates.values())
        if not isinstance(our_result, float):  # A float is a timing. Anything else is an answer, and all must agree.
            for other in others:
                np.testing.assert_array_equal(other, our_result)
        timings = time_interleaved(candidates)
    times = " against ".join(f"{float(f'{1000 * timings.median(side):.3g}'):,g}" for side in timings)
    detail = f"{times} ms" + (" (HDF5, Arrow)" if len(ids) > 1 else " an item")
    return Row(
        f"{description}: speed against Minari",
        timings.ratio(min(ids, key=timings.median), "rollbook"),
        target,
        False,
        detail,
    )


def compare_shuffled(kind: str, target: float, path: Path, ids: dict[str, str], size: int) -> Row:
    def ours(db: rollbook.Database) -> float:
        return batch_time(rollbook.TorchDataset(db.run("run"), COLUMNS), 20, size)

    def theirs(dataset: minari.MinariDataset) -> float:
        return batch_time(MinariTransitions(dataset), 20, size)

    return compare(f"shuffled batches of transitions, {kind}", target, path, {"hdf5": ids["hdf5"]}, ours, theirs, True)


def measure(scale: float) -> Iterator[Row]:
    with temporary_folder() as folder:
        path, episodes = folder / "vectors", max(10, round(1000 * scale))
        ids = {storage: collect_with_minari("CartPole-v1", episodes, storage).id for storage in STORAGES}
        rollbook.open(path).import_(ids["hdf5"], name="run", progress=False)
        jobs = {
            f"read a column of {episodes:,} short episodes": (
                lambda db: db.run("run").read("action"),
                lambda dataset: np.concatenate([episode.actions for episode in dataset]),
            ),
            "filter them by return": (
                lambda db: [episode.index for episode in db.episodes("total_reward > 40")],
                lambda dataset: dataset.filter_episodes(lambda episode: episode.rewards.sum() > 40).episode_indices,
            ),
        }
        for description, sides in jobs.items():
            yield compare(description, 100, path, ids, *sides, fresh=False)
            yield compare("the same, with opening the database", 100, path, ids, *sides, fresh=True)
        yield compare_shuffled("vectors", 10, path, ids, 256)

        # Minari has kept only the JPEG of each image, so its actions are replayed to get lossless ones.
        path, ids = (
            folder / "images",
            {storage: collect_with_minari("ALE/Pong-v5", 2, storage).id for storage in STORAGES},
        )
        actions = iter(np.concatenate([episode.actions for episode in minari.load_dataset(ids["hdf5"])]))
        rollbook.open(path).record(
            "ALE/Pong-v5", lambda _: next(actions), episodes=2, seed=0, name="run", progress=False
        )
        yield compare(
            "read Pong frames in order",
            5,
            path,
            ids,
            lambda db: sum(len(episode["observation"]) for episode in db.run("run")),
            lambda dataset: sum(len(episode.observations) for episode in dataset),
            fresh=True,
        )
        yield compare_shuffled("Pong", 1, path, ids, 32)
