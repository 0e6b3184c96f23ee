import os
import time

import numpy as np
import pandas as pd
import pytest

import rollbook
from support import assert_same, blocks_of, python, shards, wait_until, write

ENDED = {"terminated": True, "truncated": False}


def test_columns_in_every_form(db):
    frames = np.random.default_rng(0).integers(256, size=(3, 33, 47, 3), dtype=np.uint8)
    observation = {"pos": np.float32([[0], [1], [2]]), "pair": (np.arange(3), np.array(["a", "bb", "é"], object))}
    with db.writer("sim", env="Sim", policy="mine", fps=12, gamma=0.5, constants={"c": np.eye(40)}) as writer:
        writer.add_episode(
            observation,
            pd.DataFrame({"x": [1, 2], "y": [3, 4]}),
            (1, 2),
            terminated=[False, True],
            truncated=False,
            frame=iter(frames),
            seed=2**64 - 1,
            info={"lives": np.ma.masked_array([3, 0], [False, True])},
            reset_info={"level": "one"},
            probs=[[0.25, 0.75], [1.0, 0.0]],
        )
    episode = rollbook.open(db.path).run("sim")[0]
    assert_same(episode["observation.pos"], observation["pos"])
    assert episode["observation"]["pair"][1].tolist() == episode["observation.pair.1"].tolist() == ["a", "bb", "é"]
    assert_same(episode["frame"], frames)
    assert episode["action"].tolist() == [[1, 3], [2, 4]]
    assert episode["info.lives"].tolist() == [3, None]
    assert (episode.seed, episode.terminated, episode.reset_info) == (2**64 - 1, True, {"level": "one"})
    assert_same(episode.run.constants, {"c": np.eye(40)})
    assert db.sql("select env, seed, discounted_return, has_frames from episodes").fetchall() == [
        ("Sim", 2**64 - 1, 2.0, True)
    ]


def test_an_unknown_seed_and_final_observation_are_absent(db):
    with db.writer("log") as writer:
        writer.add_episode([[1.0], [2.0], None], [0, 0], [1, 1], **ENDED)
    assert writer.run[0].seed is None
    assert writer.run[0]["observation"].tolist() == [[1], [2], [None]]
    assert db.sql("select seed from episodes").fetchall() == [(None,)]
    assert db.sql("select next_observation from steps").fetchall() == [([2],), (None,)]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"observation": [0, 1]}, "'observation' has 2 rows, but must have 3"),
        ({"observation": {"a": [0, 1, 2], "b": [0]}}, "'observation.b' has 1 rows"),
        ({"action": (0, 1)}, "give rows as a list"),
        ({"action": iter([0, 1, 2])}, "'action' has more than 2 rows"),
        ({"frame": iter(np.zeros((2, 4, 4)))}, "'frame' has 2 rows, but must have 3"),
        ({"value": 1.0}, "'value' is the single value"),
        ({"probs": [[1.0], [0.5, 0.5]]}, "'probs' changed shape"),
        ({"reward": []}, "at least one step"),
        ({"reward": [1, None]}, "a reward must be a number"),
        ({"terminated": [True, True]}, "only the last one set"),
        ({"seed": -1}, "seed must be a whole number"),
        ({"t": [0, 1]}, "built-in column"),
    ],
)
def test_a_refused_episode_leaves_the_run_as_it_was(db, change, message):
    good = {"observation": [0, 1, 2], "action": [0, 1], "reward": [1, 1], "probs": np.ones((2, 3)), **ENDED}
    with db.writer("sim") as writer:
        with pytest.raises(rollbook.Error, match=message):
            writer.add_episode(**good | change)
        writer.add_episode(**good)
    assert [(episode.index, episode["probs"].shape) for episode in writer.run] == [(0, (2, 3))]
    assert writer.run.complete


def test_an_exception_keeps_the_episodes_and_leaves_the_run_incomplete(db):
    with pytest.raises(ZeroDivisionError), db.writer("sim") as writer:
        writer.add_episode([0, 1], [0], [1], **ENDED)
        raise ZeroDivisionError
    assert len(db.run("sim")) == 1 and not db.run("sim").complete
    with pytest.raises(rollbook.Error, match="closed"):
        writer.add_episode([0, 1], [0], [1], **ENDED)


def test_a_writer_that_is_never_closed_still_publishes_at_exit(tmp_path):
    add = "add_episode(np.ones((2, 50, 50)), [0], [1], terminated=True, truncated=False)"
    python("-c", f"import rollbook, numpy as np; rollbook.open('lab').writer('w').{add}", cwd=tmp_path)
    assert_same(rollbook.open(tmp_path / "lab").run("w")[0]["observation"], np.ones((2, 50, 50)))


def test_a_shard_is_published_after_flush_every_with_no_further_call(db):
    with db.writer("slow", flush_every=0.05) as writer:
        writer.add_episode([0, 1], [0], [1], **ENDED)
        deadline = time.monotonic() + 30
        while not shards(db) and time.monotonic() < deadline:
            time.sleep(0.02)
        assert len(db.run("slow")) == 1


def test_full_shards_are_published_and_never_touched_again(db, monkeypatch):
    monkeypatch.setattr("rollbook.schema.write.shard.SHARD_BYTES", 200_000)
    with blocks_of(1), db.writer("big") as writer:
        for number in range(20):
            writer.add_episode(np.full((51, 100), float(number)), np.zeros(50), np.ones(50), **ENDED)
            if number == 14:
                wait_until(lambda: len(shards(db)) > 1)
                early = {path: path.read_bytes() for path in shards(db)}
    assert 1 < len(early) < len(shards(db))
    assert all(path.read_bytes() == content for path, content in early.items())
    assert writer.run.read("observation")[::51, 0].tolist() == list(range(20))


def test_long_narrow_episodes_pass_through_the_spill_file_in_order(db):
    lengths = (5, 30_000, 7, 20_000)
    run = write(db, lengths=lengths, note=lambda n: [str(t) for t in range(n)])
    assert run.read("observation").tolist() == [t for n in lengths for t in range(n + 1)]
    assert run.read("note").tolist() == [str(t) for n in lengths for t in range(n)]


CHAINED = """
import os, signal, rollbook
with rollbook.open("lab").writer("w") as writer:
    writer.add_episode([0, 1], [0], [1], terminated=True, truncated=False)
    earlier = signal.getsignal(signal.SIGTERM)
    signal.signal(signal.SIGTERM, lambda *arguments: callable(earlier) and earlier(*arguments))
    signal.raise_signal(signal.SIGTERM)
    print(len(rollbook.open("lab").run("w")))
"""


def test_a_later_sigterm_handler_that_calls_the_earlier_one_still_decides(tmp_path):
    assert python("-c", CHAINED, cwd=tmp_path).stdout == "1\n"


FORKING = """
import os, signal, sys, time, numpy as np, rollbook
db = rollbook.open("lab")
first = db.record("CartPole-v1", "random", seed=0)
with db.writer("w", flush_every=0.01) as writer:
    for number in range(12):
        info = {f"k{key}": np.ones(300) for key in range(100)}
        writer.add_episode(np.ones(301), np.ones(300), np.ones(300), terminated=True, truncated=False, info=info)
        time.sleep(0.005 * number)
        if not (child := os.fork()):
            signal.alarm(20)
            os._exit(len(first[0]["reward"]) == 0)
        assert os.waitpid(child, 0)[1] == 0
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_child_that_is_forked_while_a_shard_is_written_can_read(tmp_path):
    python("-c", FORKING, cwd=tmp_path)
    assert len(rollbook.open(tmp_path / "lab").run("w")) == 12
