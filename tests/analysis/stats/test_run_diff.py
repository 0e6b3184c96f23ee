"""`diff`, against a plain loop over the episodes."""

import math

import gymnasium as gym
import numpy as np
import pytest
from mpe2 import simple_adversary_v3
from pettingzoo.classic import tictactoe_v3

import rollbook
from rollbook.analysis import diff
from rollbook.analysis.stats.run_diff import mean_change


def plain_first_difference(a, b):
    for t in range(min(len(a), len(b)) + 1):
        for column in ("observation", "action"):
            ours, theirs = a[column][t : t + 1], b[column][t : t + 1]
            if not np.array_equal(ours, theirs):
                return t
    return None


def rule(threshold):
    return lambda observation: int(observation[2] + 0.3 * observation[3] > threshold)


def store(db, name, episodes):
    """`episodes` has a seed, observations and actions for each. Every step pays 1."""
    with db.writer(name) as writer:
        for seed, observations, actions in episodes:
            rewards = np.ones(len(actions))
            writer.add_episode(observations, actions, rewards, terminated=True, truncated=False, seed=seed)
    return writer.run


def test_cartpole_against_a_plain_loop(db):
    a = db.record("CartPole-v1", rule(0), episodes=12, seed=0, max_steps=12)
    b = db.record("CartPole-v1", rule(0.005), episodes=12, seed=2, max_steps=12, num_envs=3)
    with pytest.warns(rollbook.DataWarning, match="2 episodes of run .* are left out"):
        rows = diff(a, b).to_pylist()
    assert rows == [
        {
            "seed": seed,
            "return_a": a[seed].total_reward,
            "return_b": b[seed - 2].total_reward,
            "difference": b[seed - 2].total_reward - a[seed].total_reward,
            "first_difference": plain_first_difference(a[seed], b[seed - 2]),
        }
        for seed in range(2, 12)
    ]
    assert len({row["first_difference"] for row in rows}) > 2


SHAPES = {
    "numbers": lambda values: np.array(values, float),
    "images": lambda values: np.array(values, float)[:, None, None] * np.ones((40, 40)),
    "dicts": lambda values: {"same": np.zeros(len(values)), "pair": (np.array(values, float), np.ones(len(values)))},
    "text": lambda values: [str(float(value)) for value in values],
    "ragged": lambda values: [np.full(1 + i % 3, float(value)) for i, value in enumerate(values)],
}


@pytest.mark.parametrize("shape", SHAPES.values(), ids=SHAPES)
def test_each_way_to_differ(db, shape):
    states, actions = [*range(40), math.nan], [0] * 40
    changed = {
        None: (states, actions),
        0: ([9, *states[1:]], actions),
        35: ([*states[:35], -1, *states[36:]], actions),
        7: ([*states[:20], -1, *states[21:]], [0] * 7 + [1] * 33),
        40: ([*states[:40], 0], actions),
        5: (states[:6], actions[:5]),
    }
    a = store(db, "a", [(seed, shape(states), actions) for seed in range(len(changed))])
    b = store(db, "b", [(i, shape(s), np.int32(moves)) for i, (s, moves) in enumerate(changed.values())][::-1])
    assert diff(a, b)["first_difference"].to_pylist() == diff(b, a)["first_difference"].to_pylist() == list(changed)
    assert diff(a, b)["difference"].to_pylist() == [0, 0, 0, 0, 0, -35]


def test_an_absent_observation_differs_only_from_a_present_one(db):
    a = store(db, "a", [(0, [1.0, 0.0, None], [0, 0]), (1, [1.0, 0.0, None], [0, 0])])
    b = store(db, "b", [(0, [1, 0, None], [0, 0]), (1, [1, 0, 0], [0, 0])])
    assert diff(a, b)["first_difference"].to_pylist() == [None, 2]


def test_each_repeat_of_a_seed_has_a_row(db):
    big = 2**64 - 1
    a = store(db, "a", [(big, [0, 1, 2], [0, 0]), (3, [0, 1], [0])])
    b = store(db, "b", [(big, [0, 1, 2], [0, 1]), (3, [0, 1], [0]), (big, [0, 1, 2], [1, 0])])
    assert diff(a, b).select(["seed", "first_difference"]).to_pydict() == {
        "seed": [3, big, big],
        "first_difference": [None, 1, 0],
    }


def test_in_a_parallel_game_it_is_the_earliest_of_any_agent(db):
    def policy(changes):
        return lambda observation, context: int(changes.get(context.agent) == context.t)

    a, b = (
        db.record(simple_adversary_v3.parallel_env, policy(changes), episodes=2, seed=0, max_steps=8)
        for changes in ({}, {"agent_1": 4, "adversary_0": 6})
    )
    assert diff(a, b)["first_difference"].to_pylist() == [4, 4]


def test_in_a_turn_based_game_it_counts_the_moves_of_all(db):
    a, b = (
        db.record(tictactoe_v3.env, lambda observation, context, moves=moves: moves[context.t], seed=0)
        for moves in ([0, 3, 1, 4, 2], [0, 3, 1, 5, 2])
    )
    assert diff(a, b)["first_difference"].to_pylist() == [3]


def test_runs_of_unlike_tasks_are_named(db):
    a, b = (db.record("Pendulum-v1", "random", seed=0, max_steps=2, env_kwargs={"g": g}) for g in (9, 10))
    with pytest.warns(rollbook.DataWarning, match="differ in env_kwargs"):
        diff(a, b)
    plain = gym.make("Pendulum-v1")
    a, b = (db.record(env, "random", seed=0, max_steps=2) for env in (plain, gym.wrappers.ClipReward(plain, -1, 1)))
    with pytest.warns(rollbook.DataWarning, match="differ in wrappers"):
        diff(a, b)


def test_mistakes(db):
    a, b, unseeded = (store(db, str(seed), [(seed, [0, 1], [0])]) for seed in (0, 1, None))
    for other in (b, unseeded):
        with pytest.raises(rollbook.Error, match="no seed in common"):
            diff(a, other)
    with pytest.raises(rollbook.Error, match="two runs"):
        diff(a, "1")


def test_equal_returns_leave_room_for_a_rare_change(db):
    a, b = (db.record("CartPole-v1", rule(0), episodes=4, seed=0, max_steps=5) for _ in range(2))
    margin = 1.959964 * 5 * 2**0.5 / 6  # Of four ties, with a win and a loss of the whole return.
    assert mean_change(a, b, diff(a, b)) == pytest.approx((4, 0, -margin, margin))


def test_four_failures_in_thirty_seeds_are_no_regression(db):
    def run(failures):
        with db.writer() as writer:
            for seed in range(30):
                writer.add_episode([0, 0], [0], [float(seed >= failures)], terminated=True, truncated=False, seed=seed)
        return writer.run

    a, b = run(0), run(4)
    assert mean_change(a, b, diff(a, b)) == pytest.approx((30, -4 / 30, -0.2686, 0.0186), abs=1e-4)
