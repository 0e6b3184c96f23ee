"""A run for each combination of an environment's settings."""

import gymnasium as gym
import numpy as np
import pytest

import rollbook
from support import assert_same, data_warnings, plain_loop


def push(observation):
    return np.float32([1])


def make(g, limit=3):
    if g < 0:
        raise ValueError("upside down")
    return gym.make("Pendulum-v1", g=g, max_episode_steps=limit)


@pytest.mark.parametrize("workers", [1, 2])
def test_each_run_equals_a_plain_loop_on_the_same_seeds(db, workers):
    settings = {"g": np.linspace(2, 10, 2), "max_episode_steps": range(2, 4)}
    runs = db.grid(
        "Pendulum-v1", lambda seen: np.float32([1]), settings, name="p", episodes=2, tags={"a": 1}, workers=workers
    )
    assert [run.name for run in runs] == [f"p/g={g},max_episode_steps={n}" for g in (2.0, 10.0) for n in (2, 3)]
    for run in runs:
        want = plain_loop(make(run.tags["g"], run.tags["max_episode_steps"]), push, runs[0][0].seed + 1)
        assert_same(run[1]["observation"], want["observation"])
    assert db.sql(
        "select distinct env_kwargs.g, tags.g, tags.a from settings join runs using (run_id) order by 1"
    ).fetchall() == [(2, 2, 1), (10, 10, 1)]


def test_a_function_resumed_and_in_parts(db):
    with data_warnings("the grid 'p' goes without g=-1: ValueError: upside down"):
        assert (
            len(db.grid(make, push, {"g": [1, -1]}, name="p", episodes=3, seed=0, part=(0, 2), env_kwargs={"limit": 2}))
            == 1
        )
    runs = db.grid(make, push, {"g": [1, 2]}, name="p", episodes=3, resume=True, env_kwargs={"limit": 2})
    assert [[(episode.seed, len(episode)) for episode in run] for run in runs] == [[(0, 2), (1, 2), (2, 2)]] * 2


def test_resuming_finds_settings_that_are_spelt_otherwise(db):
    first = db.grid(make, push, {"g": [1, 2], "limit": [3]}, name="p", episodes=1, seed=0)
    again = db.grid(make, push, {"limit": [3], "g": [2.0, 1.0, 4.0]}, name="p", episodes=2, resume=True)
    assert [run.id for run in again[:2]] == [first[1].id, first[0].id] and [len(run) for run in db.runs()] == [2] * 3


@pytest.mark.parametrize(
    ("settings", "options", "message"),
    [
        ({}, {}, "a dict of lists"),
        ({"g": 5}, {}, "a list of values"),
        ({"g": [1, 1]}, {}, "none twice"),
        ({"g": [1]}, {"env_kwargs": {"g": 2}}, "leave it out of tags and env_kwargs"),
        ({"g": range(10**12)}, {}, "over 10,000 combinations"),
        ({"gravity": [1, 2]}, {}, "no combination could be recorded. gravity=1: Pendulum-v1 does not take"),
        ({"g": [1]}, {"episode": 2}, "Did you mean 'episodes'"),
    ],
)
def test_bad_input_records_nothing(db, settings, options, message):
    with pytest.raises(rollbook.Error, match=message):
        db.grid("Pendulum-v1", push, settings, name="p", **options)
    assert not db.path.exists()
