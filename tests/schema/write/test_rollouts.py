"""`Writer.add_rollout`, and what a writer does in threads, forks and copies."""

import copy
import itertools
import os
import pickle
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from gymnasium.vector import AutoresetMode

import rollbook
from rollbook.schema.write import checks, run_writer
from support import blocks_of, data_warnings, wait_until

# Two sub-environments. The observation is 10 * the sub-environment + the step.
OBSERVATION = np.float32([[0, 10], [1, 11], [2, 12], [3, 13], [4, 14]])
TERMINATED = np.array([[0, 0], [1, 0], [0, 0], [0, 1], [1, 0]], bool)


def add(writer, rows=slice(None), convert=np.asarray, **more):
    given = {"observation": OBSERVATION, "action": OBSERVATION.astype(int), "reward": OBSERVATION + 1}
    given |= {"terminated": TERMINATED, "truncated": np.zeros((5, 2)), **more}
    writer.add_rollout(**{k: convert(v[rows]) if isinstance(v, np.ndarray) else v for k, v in given.items()})


def summary(run):
    return {one.index: (np.ma.array(one["observation"]).tolist(), one.total_reward) for one in run}


def interrupted(run):
    return run._current_snapshot().interrupted.rows[["episode", "length"]].tolist()


@pytest.mark.parametrize("split", range(5))
def test_episodes_carry_over_from_call_to_call(db, any_blocks, split):
    with db.writer() as same, db.writer() as following:
        for rows in (slice(split), slice(split, None)):
            add(
                same,
                rows,
                torch.tensor,
                final_observation=-OBSERVATION,
                value=OBSERVATION / 2,
                info={"x": torch.tensor(TERMINATED[rows])},
            )
            add(following, rows, autoreset=AutoresetMode.NEXT_STEP if rows.start else "next_step")
    assert summary(same.run) == {0: ([0, 1, -1], 3), 1: ([10, 11, 12, 13, -13], 50), 2: ([2, 3, 4, -4], 12)}
    assert same.run[2]["value"].tolist() == [1, 1.5, 2] and same.run[2]["info.x"].tolist() == [False, False, True]
    assert interrupted(same.run) == [(3, 1)]
    assert summary(following.run) == {0: ([0, 1, 2], 3), 1: ([10, 11, 12, 13, 14], 50), 2: ([3, 4, None], 9)}
    assert interrupted(following.run) == []


def test_a_rollout_has_the_digests_of_its_episodes(db):
    with db.writer() as rollout, db.writer() as episodes:
        add(rollout, final_observation=-OBSERVATION)
        episodes.add_episode(np.float32([2, 3, 4, -4]), [2, 3, 4], [3, 4, 5], terminated=True, truncated=False)
    assert rollout.run[2]._row["digest"] == episodes.run[0]._row["digest"]


def test_first_pieces_are_interrupted_and_final_states_absent(db):
    with db.writer() as writer:
        add(writer, mid_episode=True, frame=np.ones((5, 2, 40, 40, 3), np.uint8))
    assert summary(writer.run) == {2: ([2, 3, 4, None], 12)}
    assert interrupted(writer.run) == [(0, 2), (1, 4), (3, 1)]
    [episode] = writer.run
    assert np.ma.getmaskarray(episode["frame"]).all(axis=(1, 2, 3)).tolist() == [False, False, False, True]


@pytest.mark.parametrize(
    ("wrong", "message"),
    [
        ({"autoreset": "disabled"}, "autoreset"),
        ({"reward": np.ones((2, 5))}, "'reward' has the shape"),
        ({"terminated": np.zeros(5, bool)}, r"\[T, N"),
        ({"info": {"gravity": np.ones(3)}}, "'info.gravity' has the shape"),
        ({"value": np.ones((5, 2, 3)), "t": OBSERVATION}, "built-in|changed shape"),
        ({"observation": np.full((5, 2), object())}, "cannot be stored"),
    ],
)
def test_a_refused_rollout_changes_nothing(db, wrong, message):
    with db.writer() as writer:
        for rows in (slice(2), slice(2, None)):
            with pytest.raises(rollbook.Error, match=message):
                add(writer, **wrong)
            add(writer, rows, value=OBSERVATION)
    assert summary(writer.run) == {0: ([0, 1, None], 3), 1: ([10, 11, 12, 13, None], 50), 2: ([2, 3, 4, None], 12)}


def test_finished_episodes_are_published_with_no_further_call(db, monkeypatch):
    with db.writer("run", flush_every=0.01) as writer:
        folder = writer._run_writer._folder
        published, publish = threading.Event(), folder.publish
        monkeypatch.setattr(folder, "publish", lambda *given: (publish(*given), published.set()))
        add(writer)
        assert published.wait(60) and len(db.run("run")) == 3


def test_python_calls_do_not_grow_with_the_sub_environments(db):
    def calls(width):
        events, ends = [], np.arange(20)[:, None] % 5 + np.zeros(width) == 4
        with db.writer() as writer:
            sys.setprofile(lambda frame, event, value: events.append(event))
            writer.add_rollout(
                ends, ends, ends, terminated=ends, truncated=ends, info={"r": np.ma.array(ends, mask=~ends)}
            )
            sys.setprofile(None)
        assert len(writer.run) == 4 * width
        return events.count("call")

    assert calls(8) * 1.1 > calls(512)


def test_threads_share_a_writer(db):
    def add_episode(i):
        writer.add_episode(np.arange(3), np.arange(2), np.array([i, 0]), terminated=True, truncated=False)

    with db.writer() as writer, ThreadPoolExecutor(4) as pool:
        list(pool.map(add_episode, range(800)))
    assert sorted(one.total_reward for one in writer.run) == list(range(800))


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_writer_refuses_copies_and_forks(db):
    with db.writer() as writer:
        add(writer)
        for duplicate in (copy.copy, copy.deepcopy, pickle.dumps):
            with pytest.raises(rollbook.Error, match="cannot be copied"):
                duplicate(writer)
        if not (child := os.fork()):
            try:
                writer.close()
                add(writer)
            except rollbook.Error as error:
                os._exit(7 if "forked" in str(error) else 1)
            finally:
                os._exit(2)
        assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 7
        assert len(db.run(writer._run.name)) == 0
    assert len(writer.run) == 3


def test_an_endless_episode_gets_one_hint(db, monkeypatch):
    monkeypatch.setattr(run_writer, "ENDLESS_STEPS", 1000)
    options = {"episodes": 1, "env_kwargs": {"max_episode_steps": 2500}}
    with blocks_of(10_000), data_warnings("episode 0 has passed 1,000 steps.*max_steps") as caught:
        db.record("MountainCar-v0", lambda observation: 1, **options)
    assert len(caught) == 1
    assert len(db.record("MountainCar-v0", lambda observation: 1, max_steps=1500, **options)[0]) == 1500


def test_the_rewards_of_a_long_episode_leave_memory_and_keep_their_order(db):
    rewards = np.random.default_rng(0).normal(size=(70_000, 1))
    ends = np.arange(70_000)[:, None] == 69_999
    with db.writer() as whole, db.writer() as pieces:
        whole.add_rollout(ends, ends, rewards, terminated=ends, truncated=ends)
        for end, reward in zip(np.split(ends, 7), np.split(rewards, 7), strict=True):
            with blocks_of(50_000):
                pieces.add_rollout(end, end, reward, terminated=end, truncated=end)
    assert pieces.run[0]["reward"].tolist() == rewards[:, 0].tolist()
    assert pieces.run[0].total_reward == whole.run[0].total_reward == rewards.cumsum()[-1]
    assert pieces.run[0]._row["digest"] == whole.run[0]._row["digest"]


def add_step(writer, step, **given):
    ones = np.ones((1, 1))
    given = {"observation": ones * step, "action": ones, "reward": ones} | given
    writer.add_rollout(**given, terminated=ones * (step == 1), truncated=ones * 0)


@pytest.mark.parametrize(
    ("column", "first", "second"),
    [
        ("action", np.array([[2**60 + 1]]), np.array([[0.5]])),
        ("value", np.array([[2**60 + 1]]), np.array([[0.5]])),
        ("value", np.array([[[2**60 + 1]]]), np.array([[[0.5, 1.5]]])),
    ],
)
def test_dtypes_that_conflict_are_refused_at_once_and_nothing_is_lost(db, any_blocks, column, first, second):
    with db.writer() as writer:
        add_step(writer, 0, **{column: first})
        with pytest.raises(rollbook.Error, match="no dtype holds both"):
            add_step(writer, 1, **{column: second})
        add_step(writer, 1, **{column: first})
    assert writer.run[0][column].tolist() == [first[0, 0].tolist()] * 2


def test_an_output_that_changes_its_structure_is_kept(db, any_blocks):
    with db.writer() as writer:
        add_step(writer, 0, value=np.array([[1.5]]))
        add_step(writer, 1, value=[["unsure"]])
    assert [np.asarray(row).tolist() for row in writer.run[0]["value"]] == [1.5, "unsure"]


def test_keys_past_the_limit_are_refused(db, monkeypatch):
    monkeypatch.setattr(checks, "MAX_KEYS", 2)
    with db.writer() as writer:
        add_step(writer, 0, info=[[{"a": "x", "b": "y"}]])
        with pytest.raises(rollbook.Error, match="different keys"):
            add_step(writer, 1, info=[[{"a": "x", "c": "y"}]])
        add_step(writer, 1, info=[[{"a": "x"}]])
    assert writer.run[0]["info"]["b"].tolist() == ["y", None] and db.verify() == []


@pytest.mark.parametrize("num_envs", [1, 4])
def test_scalars_of_python_and_numpy_in_one_column_keep_their_places(db, num_envs):
    values = np.arange(6.0 * num_envs).reshape(6, num_envs)
    mixed = [[np.float64(one) if one % 2 else one for one in row] for row in values.tolist()]
    ends = np.tile(np.arange(6)[:, None] % 3 == 2, num_envs)
    with db.writer("w") as writer:
        writer.add_rollout(values, mixed, mixed, terminated=ends, truncated=ends & False, value=mixed)
    want = [values[start : start + 3, row].tolist() for start in (0, 3) for row in range(num_envs)]
    for column in ("action", "reward", "value"):
        assert [episode[column].tolist() for episode in writer.run] == want


def test_a_masked_reward_is_refused_unless_nothing_is_masked(db):
    with db.writer("w") as writer:
        with pytest.raises(rollbook.Error, match="and this is masked"):
            add(writer, convert=np.asanyarray, reward=np.ma.array(OBSERVATION, mask=TERMINATED))
        with pytest.raises(rollbook.Error, match="and this is masked"):
            writer.add_episode([0, 1], [0], np.ma.array([1.0], mask=True), terminated=True, truncated=False)
        rewards = np.ma.array([1.0, 2.0])
        writer.add_episode([0, 1, 2], [0, 0], rewards, terminated=True, truncated=False, value=np.float64([7, 8]))
    assert writer.run.read("reward").tolist() == [1, 2]


def test_threads_that_add_or_read_while_another_closes(db):
    writer, observation = db.writer("w"), np.ones((20_001, 48), np.float32)

    def add_until_closed():
        for added in itertools.count():
            try:
                writer.add_episode(observation, np.zeros(20_000), np.ones(20_000), terminated=True, truncated=False)
            except rollbook.Error as error:
                assert "is closed" in str(error)
                return added
            assert len(writer.run) > added

    with ThreadPoolExecutor(3) as pool:
        counts = [pool.submit(add_until_closed) for _ in range(3)]
        wait_until(lambda: len(writer.run) > 2)
        writer.close()
        assert sum(count.result(30) for count in counts) == len(db.run("w"))
