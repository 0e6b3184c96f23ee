"""Stored steps as a dataset for torch's DataLoader."""

import pickle

import numpy as np
import pytest

import rollbook
from rollbook.analysis.exchange import torch_dataset
from support import Counter, assert_same, data_warnings, write


@pytest.fixture(params=[1 << 28, 0], ids=["cached in memory", "read item by item"], autouse=True)
def cache_size(request, monkeypatch):
    monkeypatch.setattr(torch_dataset, "_CACHE_BYTES", request.param)


def numbered(db, lengths):
    """The observations of episode i count from 100 i."""
    with db.writer("numbered") as writer:
        for i, length in enumerate(lengths):
            steps = 100 * i + np.arange(length + 1)
            writer.add_episode(steps, steps[:-1] % 3, steps[:-1] / 2, terminated=i % 2 == 0, truncated=i % 2 == 1)
    return writer.run


def test_an_episode_may_be_given_more_than_once(db):
    run = numbered(db, (2, 1, 2))
    dataset = rollbook.TorchDataset([run[i] for i in (2, 0, 0, 1, 0, 2, 2)], "observation")
    assert [item["observation"] for item in dataset] == [200, 201, 0, 1, 0, 1, 100, 0, 1, 200, 201, 200, 201]


def test_transitions_never_join_two_episodes(db):
    columns = ["observation", "next_observation", "reward", "terminated", "truncated", "t"]
    dataset = rollbook.TorchDataset(numbered(db, [1, 2]), columns)
    assert [tuple(item.values()) for item in dataset] == [
        (0, 1, 0.0, True, False, 0),
        (100, 101, 50.0, False, False, 0),
        (101, 102, 50.5, False, True, 1),
    ]
    assert dataset[-1]["observation"] == 101


def test_windows_lie_inside_one_episode(db):
    with data_warnings("pad=True"):
        dataset = rollbook.TorchDataset(numbered(db, [2, 3, 5]), ["observation", "next_observation"], window=3)
    starts = [100, 200, 201, 202]
    assert [item["observation"].tolist() for item in dataset] == [[s, s + 1, s + 2] for s in starts]
    assert [item["next_observation"][-1] for item in dataset] == [s + 3 for s in starts]


@pytest.mark.parametrize("start", ["fork", "spawn"])
def test_a_shuffling_loader_with_workers_gives_each_step_once(db, start, cache_size):
    from torch.utils.data import DataLoader

    dataset = rollbook.TorchDataset(db.record(lambda: Counter(20), "random", frames=True, seed=0), ["t", "frame"])
    assert dataset[0]["t"] == 0
    batches = list(DataLoader(dataset, 3, shuffle=True, num_workers=2, multiprocessing_context=start))
    steps = np.concatenate([batch["t"] for batch in batches])
    assert sorted(steps) == list(range(20))
    assert np.concatenate([batch["frame"][:, 0, 0, 0] for batch in batches]).tolist() == (20 * steps % 256).tolist()


def test_nested_columns_keep_their_shape_and_dtype(db):
    pixels = np.random.default_rng(0).integers(0, 256, (41, 40, 40), np.uint8)
    pair = np.arange(41, dtype=np.float16), np.arange(41) > 3
    run = write(db, lengths=[40], observation=lambda _: {"pixels": pixels, "pair": pair}, word=lambda n: ["é"] * n)
    dataset = rollbook.TorchDataset(run, ["next_observation", "observation.pixels", "word"], window=2)
    want = {"pixels": pixels[32:34], "pair": (pair[0][32:34], pair[1][32:34])}
    for copy in (dataset, pickle.loads(pickle.dumps(dataset))):
        assert_same(copy[31], {"next_observation": want, "observation.pixels": pixels[31:33], "word": ["é", "é"]})


def test_steps_that_lack_a_column_are_left_out_and_counted(db):
    run = write(db, lengths=[6], value=lambda _: [0.0, 1.0, None, 3.0, 4.0, 5.0])
    with pytest.warns(rollbook.DataWarning, match="'value' is absent on 1 of 6 steps"):
        dataset = rollbook.TorchDataset(run, "value", window=2)
    assert [item["value"].tolist() for item in dataset] == [[0, 1], [3, 4], [4, 5]]


def test_a_selection_keeps_its_order_and_an_item_is_a_copy(db):
    numbered(db, [1, 2, 3])
    dataset = rollbook.TorchDataset(db.episodes("length > 1", order_by="length desc"), "observation", window=2)
    dataset[0]["observation"][:] = -1
    assert [item["observation"][0] for item in dataset] == [200, 201, 100]


@pytest.mark.parametrize(
    ("columns", "window", "message"),
    [(["acton"], 1, "'action'"), ([], 1, "needs columns"), (["action"], 0, "window"), (["action"], 9, "9 steps")],
)
def test_bad_requests(db, columns, window, message):
    with pytest.raises(rollbook.Error, match=message):
        rollbook.TorchDataset(write(db), columns, window=window)


@pytest.mark.parametrize("episodes", [[], "run", 3])
def test_anything_but_episodes_is_refused(episodes):
    with pytest.raises(rollbook.Error, match="TorchDataset"):
        rollbook.TorchDataset(episodes, ["action"])


def test_a_tuple_keeps_its_order_whichever_item_came_first(db):
    write(db, lengths=[1, 2], pair=lambda n: [(None if n == 1 else 1, 2)] * n)
    with pytest.warns(rollbook.DataWarning, match="absent"):
        assert rollbook.TorchDataset(db.run("run"), "pair")[0] == {"pair": (1, 2)}


def test_offsets_for_each_column(db):
    columns = {"observation": [-2, 0], "next_observation": range(2), "t": None}
    with data_warnings("1 episodes have fewer than 4 steps in a row, and are left out. pad=True"):
        dataset = rollbook.TorchDataset(numbered(db, [3, 5]), columns)
    assert [[np.asarray(value).tolist() for value in item.values()] for item in dataset] == [
        [[100, 102], [103, 104], 2],
        [[101, 103], [104, 105], 3],
    ]


def test_padding_repeats_the_edge_and_marks_it(db):
    pixels = np.random.default_rng(0).integers(0, 256, (6, 40, 40), np.uint8)
    run, offsets = write(db, lengths=[1, 5], observation=lambda n: pixels[: n + 1]), [3, -4, 0, 0]
    dataset = rollbook.TorchDataset(run, {"observation": offsets, "t": range(-1, 2), "reward": None}, pad=True)
    for item, (t, length) in zip(dataset, [(0, 1), *((t, 5) for t in range(5))], strict=True):
        assert list(item) == ["observation", "observation_is_pad", "t", "t_is_pad", "reward"]
        assert_same(item["observation"], pixels[[min(max(t + own, 0), length - 1) for own in offsets]])
        assert item["observation_is_pad"].tolist() == [not 0 <= t + own < length for own in offsets]
        assert item["t"].tolist() == [max(t - 1, 0), t, min(t + 1, length - 1)]
    assert len(rollbook.TorchDataset(run, "t", window=8, pad=True)) == 6


@pytest.mark.parametrize("offsets", [[], [0.1], 3, [[0]], "ab"])
def test_offsets_count_steps(db, offsets):
    with pytest.raises(rollbook.Error, match="count steps"):
        rollbook.TorchDataset(numbered(db, [3]), {"action": offsets})


def test_a_gap_in_one_column_does_not_pad_another(db):
    run = write(db, lengths=[4], value=lambda n: np.ma.masked_array(np.ones(n), np.arange(n) == 2))
    with data_warnings("'value' is absent on 1"):
        dataset = rollbook.TorchDataset(run, {"t": range(3), "value": None}, pad=True)
    assert [item["t"].tolist() for item in dataset] == [[0, 1, 2], [1, 2, 3], [3, 3, 3]]
