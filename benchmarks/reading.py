"""Reading, against Minari. Each side opens its database afresh for every timing."""

import itertools
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import minari
import numpy as np
from torch.utils.data import DataLoader

import rollbook

from .peers import collect, scratch
from .timing import Row, in_turns

STORAGES = ("hdf5", "arrow")
COLUMNS = ["observation", "action", "reward", "next_observation", "terminated"]


class MinariTransitions:
    """Minari's API gives whole episodes, so that is what a transition costs."""

    def __init__(self, dataset: minari.MinariDataset) -> None:
        self._dataset = dataset
        facts = dataset.storage.get_episode_metadata(range(len(dataset)))
        self._edges = np.cumsum([0, *(fact["total_steps"] for fact in facts)])

    def __len__(self) -> int:
        return int(self._edges[-1])

    def __getitem__(self, index: int) -> dict[str, Any]:
        number = int(np.searchsorted(self._edges, index, "right")) - 1
        found, t = self._dataset[number], index - self._edges[number]
        values = found.observations[t], found.actions[t], found.rewards[t], found.observations[t + 1]
        return dict(zip(COLUMNS, (*map(np.array, values), found.terminations[t]), strict=True))


def batches(dataset: Any, count: int, size: int) -> float:
    """Seconds for an item of a shuffled batch."""
    start = time.perf_counter()
    items = sum(len(batch["reward"]) for batch in itertools.islice(DataLoader(dataset, size, shuffle=True), count))
    return (time.perf_counter() - start) / items


def measure(scale: float) -> Iterator[Row]:
    with scratch() as folder:

        def compare(work: str, target: float, ours: Callable[..., Any], theirs: Callable[..., Any], unit: str) -> Row:
            def rollbook_side() -> Any:
                with rollbook.open(folder / name) as db:
                    return ours(db)

            rivals = {storage: partial(lambda s: theirs(minari.load_dataset(ids[s])), storage) for storage in STORAGES}
            answers = [side() for side in (rollbook_side, *rivals.values())]
            if not isinstance(answers[0], float):  # A ratio means nothing unless the answers agree.
                np.testing.assert_array_equal(answers[1], answers[0])
            timings = in_turns({"rollbook": rollbook_side, **rivals})
            times = " against ".join(f"{1000 * timings.median(side):,.3g}" for side in timings)
            ratio = timings.ratio(min(STORAGES, key=timings.median), "rollbook")
            return Row(f"{work}: speed against Minari", ratio, target, detail=f"{times} ms{unit} (HDF5, Arrow)")

        def make(env_id: str, episodes: int) -> dict[str, str]:
            """The same episodes in each. Images are played again, because Minari has kept only their JPEG."""
            made = {storage: collect(env_id, episodes, storage).id for storage in STORAGES}
            with rollbook.open(folder / name) as db:
                if name == "images":
                    actions = [episode.actions for episode in minari.load_dataset(made["hdf5"])]
                    turns = itertools.chain.from_iterable(actions)
                    db.record(env_id, lambda _: next(turns), episodes=episodes, seed=0, name="run", progress=False)
                else:
                    db.import_(made["hdf5"], name="run", progress=False)
            return made

        name, episodes = "vectors", max(10, round(1000 * scale))
        ids = make("CartPole-v1", episodes)
        yield compare(
            f"read a column of {episodes:,} short episodes",
            100,
            lambda db: db.run("run").read("action"),
            lambda dataset: np.concatenate([episode.actions for episode in dataset]),
            "",
        )
        yield compare(
            "filter them by return",
            100,
            lambda db: [episode.index for episode in db.episodes("total_reward > 40")],
            lambda dataset: dataset.filter_episodes(lambda episode: episode.rewards.sum() > 40).episode_indices,
            "",
        )
        yield compare(
            "shuffled batches of transitions, vectors",
            10,
            lambda db: batches(rollbook.TorchDataset(db.run("run"), COLUMNS), 50, 256),
            lambda dataset: batches(MinariTransitions(dataset), 2, 256),
            " an item",
        )

        name = "images"
        ids = make("ALE/Pong-v5", 2)
        yield compare(
            "read Pong frames in order",
            5,
            lambda db: sum(len(episode["observation"]) for episode in db.run("run")),
            lambda dataset: sum(len(episode.observations) for episode in dataset),
            "",
        )
        yield compare(
            "shuffled batches of transitions, Pong",
            1,
            lambda db: batches(rollbook.TorchDataset(db.run("run"), COLUMNS), 10, 32),
            lambda dataset: batches(MinariTransitions(dataset), 1, 4),
            " an item",
        )
